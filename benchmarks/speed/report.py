"""The tables, and the description of the machine that goes with them."""

import csv
import importlib.metadata
import platform
import re
from collections import defaultdict
from dataclasses import asdict, fields, replace
from pathlib import Path

import torch

from benchmarks.speed.measure import Peaks, Row
from memarch.version import __version__

PACKAGES = ("torch", "triton", "numba", "fla-core", "transformers")
METHODS = {
    "cpu": "CPU time on one thread, contenders taking turns, float32",
    "cuda": "wall time of one synchronised call, launches included, bfloat16",
}
COLUMNS = {
    "median ms": "median_ms",
    "p10": "p10_ms",
    "p90": "p90_ms",
    "peak MiB": "peak_mib",
    "× roofline": "times_roofline",
    "speed-up over first peer": "speedup",
    "over best peer": "speedup_over_best_peer",
}


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    return (model[1] if model else platform.machine()) + " with AVX-512" * ("avx512f" in text)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def setting(device: str, peaks: Peaks | None) -> dict[str, str]:
    versions = {"memarch": __version__, "python": platform.python_version()}
    versions |= {package: _version(package) for package in PACKAGES}
    rates = peaks and f"matmul {peaks.flops / 1e9:,.0f} GFLOP/s, copy {peaks.bytes / 1e9:,.0f} GB/s"
    return {
        "hardware": torch.cuda.get_device_name() if device == "cuda" else cpu_name(),
        "method": METHODS[device],
        "peaks": rates or "not measured",
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }


def timed_groups(rows: list[Row]) -> dict[str, dict[str, list[Row]]]:
    """Case -> mode -> the rows that have a time."""
    groups: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.status == "ok":
            groups[row.case][row.mode].append(row)
    return groups


def with_speedups(rows: list[Row]) -> list[Row]:
    groups = timed_groups(rows)
    first_peers = {row.case: row.contender for row in reversed(rows) if row.peer}

    def compared(row: Row) -> Row:
        if not row.median_ms:
            return row
        rivals = groups[row.case][row.mode]
        ratios = {
            r.contender: r.median_ms / row.median_ms for r in rivals if r.peer and r.median_ms
        }
        return replace(
            row,
            speedup=ratios.get(first_peers.get(row.case, "")),
            speedup_over_best_peer=min(ratios.values(), default=None),
        )

    return [compared(row) for row in rows]


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def write_csv(path: Path, rows: list[Row], about: dict[str, str]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*(f.name for f in fields(Row)), *about], lineterminator="\n")
        writer.writeheader()
        for row in rows:
            cells = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in asdict(row).items()}
            writer.writerow(cells | about)


def _table(header: list[str], body: list[list[str]]) -> list[str]:
    lines = [header, ["---"] * len(header), *body]
    escaped = ([re.sub(r"([|<\[`*\\])", r"\\\1", cell) for cell in line] for line in lines)
    return [f"| {' | '.join(line)} |" for line in escaped]


def markdown(rows: list[Row], about: dict[str, str]) -> str:
    lines = ["# Kernel speed", "", *(f"- {name}: {text}" for name, text in about.items())]
    for case, modes in timed_groups(rows).items():
        body = [
            [mode, row.contender, *(figure(getattr(row, name)) for name in COLUMNS.values())]
            for mode, group in modes.items()
            for row in group
        ]
        lines += ["", f"## {case}", "", *_table(["pass", "contender", *COLUMNS], body)]
    absent = [[r.case, r.contender, r.status, r.reason] for r in rows if r.status != "ok"]
    if absent:
        lines += ["", "## Not timed", "", *_table(["case", "contender", "status", "why"], absent)]
    return "\n".join(lines) + "\n"

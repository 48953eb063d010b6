"""The columns that are costs, and how each is written."""

from collections.abc import Callable
from typing import NamedTuple

from memarch.results.leaderboard import MISSING, Standing
from memarch.results.panels import Panel
from memarch.results.readable import format_count
from memarch.units import format_bytes

COST_NOTE = "each is the most in any ranked cell, and times depend on the machine and its load"


class Cost(NamedTuple):
    heading: str
    title: str
    unit: str

    def text(self, value: float | None) -> str:
        return MISSING if value is None else UNITS[self.unit](value)


def format_duration(seconds: float) -> str:
    rounded = float(f"{seconds:.3g}")
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if rounded >= size:
            return f"{rounded / size:g} {unit}"
    return f"{rounded * 1e6:g} µs"


UNITS: dict[str, Callable[[float], str]] = {
    "bytes": format_bytes,
    "count": lambda value: format_count(round(value)),
    "seconds": format_duration,
}
COSTS = {
    "bytes": Cost("bytes used", "bytes held", "bytes"),
    "parameters": Cost("params", "parameters", "count"),
    "write_flops": Cost("FLOPs/write", "FLOPs to write a token", "count"),
    "read_flops": Cost("FLOPs/read", "FLOPs to answer a question", "count"),
    "train_seconds": Cost("training", "training time", "seconds"),
    "write_seconds": Cost("write", "time to write a token", "seconds"),
    "read_seconds": Cost("read", "time to answer a question", "seconds"),
    "read_bytes": Cost("bytes/read", "bytes that a question touches", "bytes"),
    "active_parameters": Cost("params/read", "parameters that a question touches", "count"),
    "peak_bytes": Cost("peak", "peak memory", "bytes"),
}
MAIN_COSTS = ("parameters", "write_flops", "read_flops", "train_seconds")


def costs_of(panel: Panel, standing: Standing) -> dict[str, float]:
    """Those that were measured in every cell of the mean. A count of tokens is a cost too."""
    if not standing.rows:
        return {}
    cells = [standing.series.points[cell].measures for cell in panel.shared_cells]
    names = [*COSTS, *sorted(name for name in cells[0] if name.endswith("_tokens"))]
    known = (name for name in names if all(name in cell for cell in cells))
    held = {"bytes": float(standing.bytes)} if standing.bytes else {}
    return held | {name: max(cell[name] for cell in cells) for name in known}


def cost_named(name: str) -> Cost:
    words = name.replace("_", " ")
    return COSTS.get(name, Cost(words, "tokens in all" if name == "all_tokens" else words, "count"))

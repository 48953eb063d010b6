"""The published results of every built-in layer, as a table and as records."""

import json
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd

from memarch.files import write_atomically
from memarch.results.panels import Panel, grouped
from memarch.results.records import Record
from memarch.results.table import DEFAULT, result_rows

CODE = "atlas"
"""The `code_id` of its records. Beside a user's run of the same layer, it shows in the label."""
JOB_COLUMNS = (
    *("task", "format", "update", "layer", "family", "variant", "protocol", "protocol_version"),
    *("budget_bytes", "state_dtype", "seed", "device"),
)
AXES = ("corrections", "asked", "edit_steps", "delay", "interference")
ROW_COLUMNS = (
    *("status", "accuracy", "queries", "state_bytes", "store_bytes", "size", "shape", "lr"),
    *("flags", "chance", "no_memory", "read_flops", "write_flops", "reason"),
)
TEXT = ("shape", "flags", "reason")
DECIMALS = 4
JOB = ["protocol", "task", "format", "layer", "budget_bytes", "seed"]


def shipped() -> Path:
    return Path(str(files("memarch.atlas") / "results.csv"))


def read_atlas(path: Path) -> list[Record]:
    """Without per-episode scores, so they can be ranked and drawn but not paired."""
    about = json.loads(path.with_name("about.json").read_text("utf-8"))
    table = pd.read_csv(path).convert_dtypes()
    rows = [
        {name: value for name, value in row.items() if value is not None}
        for row in table.to_dict("records")
    ]
    jobs = grouped(rows, lambda row: tuple(row.get(name) for name in JOB))
    return [_record(f"{CODE}-{n}", job, about) for n, job in enumerate(jobs.values())]


def update_atlas(path: Path, records: Sequence[Record]) -> None:
    """Add these jobs. Each replaces the rows of the same job, and all other rows stay."""
    table = pd.DataFrame(result_rows(records)).reindex(columns=[*JOB_COLUMNS, *AXES, *ROW_COLUMNS])
    table = table.round(dict.fromkeys(("accuracy", "chance", "no_memory"), DECIMALS))
    if path.exists():
        old = pd.read_csv(path)
        kept = old[~_jobs(old).isin(_jobs(table))]
        table = pd.concat([part.astype(object) for part in (kept, table)])
    table = table.convert_dtypes().sort_values([*JOB, *AXES])
    write_atomically(path, table.to_csv(index=False, lineterminator="\n"))
    about = {name: getattr(records[-1], name) for name in ("finished", "hardware", "versions")}
    write_atomically(path.with_name("about.json"), json.dumps(about, indent=2) + "\n")


def settings(variant: str) -> set[str]:
    return set(variant.split(" ")) - {DEFAULT}


def search_settings(records: Iterable[Record]) -> set[str]:
    """What decides how much tuning a layer got."""
    found = (setting for record in records for setting in settings(record.columns["variant"]))
    return {setting for setting in found if setting.startswith("search.")}


def is_preview(panel: Panel) -> bool:
    return not any("search." in series.variant for series in panel.series)


def _jobs(table: pd.DataFrame) -> pd.Index:
    return pd.MultiIndex.from_frame(table[JOB].astype({"budget_bytes": float}).fillna(0))


def _record(name: str, rows: list[dict[Any, Any]], about: dict[str, Any]) -> Record:
    blank = dict.fromkeys(TEXT, "") | {"extrapolated": False}
    return Record(
        job_id=name,
        config_id=name,
        training_id=name,
        code_id=CODE,
        config={},
        columns={column: rows[0].get(column) for column in JOB_COLUMNS},
        axes=[axis for axis in AXES if axis in rows[0]],
        rows=[blank | row for row in rows],
        seconds=0.0,
        **about,
    )

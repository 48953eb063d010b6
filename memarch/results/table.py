"""The results table: a row for each job and cell."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from memarch.files import write_atomically
from memarch.results.records import Record, read_records

DEFAULT = "default"
"""The variant of a job whose settings are all defaults."""

LEADING_COLUMNS = [
    "job_id",
    "protocol_version",
    "task",
    "format",
    "layer",
    "variant",
    "budget_bytes",
    "state_bytes",
    "store_bytes",
    "state_dtype",
    "size",
    "parameters",
    "seed",
    "lr",
    "delay",
    "interference",
    "extrapolated",
    "accuracy",
    "queries",
    "backend",
    "device",
    "status",
    "reason",
    "flags",
    "chance",
    "no_memory",
    "guess_stored",
    "first_facts",
    "dictionary",
    "family",
    "update",
    "protocol",
    "shape",
    "steps",
    "train_seconds",
]
TEXT_COLUMNS = ("reason", "flags", "shape", "backend")
INTEGER_COLUMNS = [
    "budget_bytes",
    "state_bytes",
    "store_bytes",
    "size",
    "parameters",
    "delay",
    "interference",
    "queries",
    "steps",
]


def load_results(directory: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each job and cell under `directory`. A row that is not `ok` has no accuracy."""
    return results_table(read_records(Path(directory)))


def result_rows(records: Sequence[Record]) -> list[dict[str, Any]]:
    """Each row with its job's columns. `records` are oldest first.

    A cell that two grids share appears once, so that no seed is counted twice.
    """
    variants = _variants(records)
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for record in records:
        job = {**record.columns, "job_id": record.job_id, "variant": variants[record.job_id]}
        series = tuple(
            job[c] for c in ("task", "format", "layer", "variant", "budget_bytes", "seed")
        )
        for row in record.rows:
            key = (*series, *((axis, row[axis]) for axis in record.axes))
            if key not in rows or row["status"] != "failed":
                rows[key] = job | row
    return list(rows.values())


def results_table(records: Sequence[Record]) -> pd.DataFrame:
    table = pd.DataFrame(result_rows(records))
    others = [name for name in table if name not in (*LEADING_COLUMNS, "episodes")]
    table = table.reindex(columns=[*LEADING_COLUMNS, *others])
    table = table.astype(dict.fromkeys(INTEGER_COLUMNS, "Int64") | {"accuracy": float})
    for name in TEXT_COLUMNS:
        table[name] = table[name].astype(object).fillna("").astype(str)
    axes = dict.fromkeys(axis for record in records for axis in record.axes)
    order = ["task", "format", "layer", "variant", "budget_bytes", "seed", *axes]
    return table.sort_values(order, ignore_index=True)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    text = table.copy()
    for name in text.select_dtypes(exclude=["number", "bool"]):
        text[name] = text[name].map(_inert)
    write_atomically(path, text.to_csv(index=False, lineterminator="\n"))


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    runs = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if runs else value


def _variants(records: Sequence[Record]) -> dict[str, str]:
    """Each job's variant. Results of older code get one of their own, so they are never pooled."""
    newest_code = {record.series: record.code_id for record in records}
    variants = {}
    for record in records:
        variant = record.columns["variant"]
        if record.code_id != newest_code[record.series]:
            variant = f"{'' if variant == DEFAULT else variant} code={record.code_id[:8]}".strip()
        variants[record.job_id] = variant
    return variants

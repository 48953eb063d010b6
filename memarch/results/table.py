"""The results table: a row for each job and cell."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from memarch.errors import UsageError
from memarch.files import user_path, write_atomically
from memarch.results.failures import BOUNDS
from memarch.results.labels import labels_of
from memarch.results.records import Record, read_records

Results: TypeAlias = pd.DataFrame | str | os.PathLike[str]
"""A results directory, or rows of the tables that `load_results` and `run` return."""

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
    "causes",
    "diagnosis",
]
SERIES = ("protocol_version", "task", "format", "layer", "variant", "budget_bytes", "seed")
TEXT_COLUMNS = ("reason", "flags", "shape", "backend", "causes", "diagnosis")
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

_loaded: dict[str, Record] = {}
"""The records behind the tables that this process has handed out, which lack episodes' scores."""


def table_for_user(records: Sequence[Record], among: Sequence[Record] = ()) -> pd.DataFrame:
    _loaded.update((record.job_id, record) for record in records)
    return results_table(records, among)


def records_of(results: Results) -> list[Record]:
    """Oldest first. From a table, each record is cut to the rows that the table still has."""
    if not isinstance(results, pd.DataFrame):
        return read_records(user_path(results))
    if results.empty:
        raise UsageError("the table has no rows")
    if "job_id" not in results or not set(results["job_id"]) <= _loaded.keys():
        raise UsageError(
            "pass a results directory, or a table from memarch.run or memarch.load_results "
            "with its job_id column"
        )
    records = []
    for job_id, rows in results.groupby("job_id"):
        record = _loaded[job_id]
        if lacking := [axis for axis in record.axes if axis not in rows]:
            raise UsageError(f"the table needs its {lacking[0]} column")
        cells = {tuple(cell) for cell in rows[record.axes].to_numpy(object)}
        kept = [row for row in record.rows if tuple(row[axis] for axis in record.axes) in cells]
        records.append(replace(record, rows=kept))
    return sorted(records, key=lambda record: record.latest)


def result_rows(records: Sequence[Record], among: Sequence[Record] = ()) -> list[dict[str, Any]]:
    """Each row with its job's columns. `records` are oldest first, and labelled as `among` these.

    A cell that two grids share appears once, so that no seed is counted twice.
    """
    labels = labels_of(among or records)
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for record in records:
        identity = {"job_id": record.job_id, **labels[record.job_id]}
        series = tuple((record.columns | identity)[name] for name in SERIES)
        for row in record.rows:
            key = (*series, *((axis, row[axis]) for axis in record.axes))
            if key not in rows or row["status"] != "failed":
                rows[key] = record.columns | row | identity
    return list(rows.values())


def results_table(records: Sequence[Record], among: Sequence[Record] = ()) -> pd.DataFrame:
    table = pd.DataFrame(result_rows(records, among))
    others = [name for name in table if name not in (*LEADING_COLUMNS, "episodes", BOUNDS)]
    table = table.reindex(columns=[*LEADING_COLUMNS, *others])
    table = table.astype(dict.fromkeys(INTEGER_COLUMNS, "Int64") | {"accuracy": float})
    for name in TEXT_COLUMNS:
        table[name] = table[name].astype(object).fillna("").astype(str)
    axes = dict.fromkeys(axis for record in records for axis in record.axes)
    return table.sort_values([*SERIES, *axes], ignore_index=True)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_atomically(path, csv_text(table))


def csv_text(table: pd.DataFrame) -> str:
    text = table.copy()
    for name in text.select_dtypes(exclude=["number", "bool"]):
        text[name] = text[name].map(_inert)
    return text.to_csv(index=False, lineterminator="\n")


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    runs = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if runs else value

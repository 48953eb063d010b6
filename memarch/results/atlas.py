"""The published results of every built-in layer, as a table and as records."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from memarch.errors import UsageError
from memarch.files import write_atomically
from memarch.results.panels import grouped
from memarch.results.records import Record
from memarch.results.settings import without
from memarch.results.table import result_rows

CODE = "atlas"
"""The `code_id` of its records. Beside a user's run of the same layer, it shows in the label."""
JOB_COLUMNS = (
    *("task", "format", "update", "layer", "family", "variant", "protocol", "protocol_version"),
    *("budget_bytes", "state_dtype", "seed", "device"),
)
AXES = ("corrections", "asked", "edit_steps", "length", "delay", "interference")
SCORES = ("accuracy", "chance", "no_memory", "dictionary")
TIMES = ("train_seconds", "write_seconds", "read_seconds")
ROW_COLUMNS = (
    *("status", *SCORES, "queries", "state_bytes", "store_bytes", "size", "shape", "lr"),
    *("flags", "reason", "ranked", "extrapolated", "stored_facts"),
    *("capacity", "capacity_bound", "half_life", "half_life_bound"),
    *("parameters", "active_parameters", "write_flops", "read_flops", "read_bytes", "peak_bytes"),
    *TIMES,
)
TEXT = ("shape", "flags", "reason", "capacity_bound", "half_life_bound")
DECIMALS = 4
MACHINE = ("hardware", "versions")
PANEL = ["task", "format", "update", "protocol"]
JOB = ["protocol", "task", "format", "layer", "variant", "budget_bytes", "seed"]


def shipped() -> Path:
    return Path(str(files("memarch.atlas") / "results.csv"))


def read_atlas(path: Path) -> list[Record]:
    """Without per-episode scores, so they can be ranked and drawn but not paired."""
    about, table = _about(path), _table(path).convert_dtypes()
    rows = [
        {name: value for name, value in row.items() if value is not None}
        for row in table.to_dict("records")
    ]
    jobs, recipes = grouped(rows, lambda row: tuple(row.get(name) for name in JOB)), _recipes(path)
    return [
        _record(f"{CODE}-{n}", job, about, recipes[_recipe_name(job[0])])
        for n, job in enumerate(jobs.values())
    ]


def update_atlas(path: Path, records: Sequence[Record]) -> None:
    """Add these jobs. Each replaces the rows of the same job, and all other rows stay."""
    table = pd.DataFrame(result_rows(records))
    jobs, table = table.job_id, table.reindex(columns=[*JOB_COLUMNS, *AXES, *ROW_COLUMNS])
    table = table.round(dict.fromkeys(SCORES, DECIMALS))
    table[[*TIMES]] = table[[*TIMES]].map(lambda seconds: float(f"{seconds:.3g}"))
    old = _table(path) if path.exists() else None
    _check_protocol(path, table, old)
    known = machines(path) if path.exists() else []
    numbers = {record.job_id: _number(record, known) for record in records}
    table["machine"] = jobs.map(numbers)
    recipes = _recipes(path) if path.exists() else {}
    for record in records:
        recipe = {"problem": record.problem, "method": without(record.method, ["layer"])}
        if recipes.setdefault(_recipe_name(record.columns), recipe) != recipe:
            _refuse(record.columns["layer"])
    if old is not None:
        _check_fits(table, old)
        kept = old[~_jobs(old).isin(_jobs(table))]
        table = pd.concat([part.astype(object) for part in (kept, table)])
    table = table.convert_dtypes().sort_values([*JOB, *AXES])
    write_atomically(path, table.to_csv(index=False, lineterminator="\n"))
    about = {"finished": records[-1].finished, "machines": known}
    for name, content in (("about.json", about), ("settings.json", recipes)):
        write_atomically(path.with_name(name), json.dumps(content, indent=2) + "\n")


def machines(path: Path) -> list[dict[str, Any]]:
    """The hardware and versions that the column `machine` counts from 0."""
    return _about(path)["machines"]


def _table(path: Path) -> pd.DataFrame:
    # In chunks, a column that is mostly empty would get several types.
    return pd.read_csv(path, low_memory=False)


def _number(record: Record, known: list[dict[str, Any]]) -> int:
    """Its machine's place in the list, which gains it if it is new."""
    if (machine := {name: getattr(record, name) for name in MACHINE}) not in known:
        known.append(machine)
    return known.index(machine)


def _about(path: Path) -> dict[str, Any]:
    return json.loads(path.with_name("about.json").read_bytes())


def _recipes(path: Path) -> dict[str, dict[str, Any]]:
    """The whole settings behind the table's labels."""
    return json.loads(path.with_name("settings.json").read_bytes())


def _recipe_name(columns: Mapping[str, Any]) -> str:
    return ", ".join(str(columns[name]) for name in PANEL)


def _refuse(layer: str) -> NoReturn:
    raise UsageError(f"{layer} ran with other settings or cells than its panel in the atlas")


def _check_protocol(path: Path, new: pd.DataFrame, old: pd.DataFrame | None) -> None:
    versions = {*new.protocol_version}
    if len(versions) > 1:
        raise UsageError("these jobs ran under several protocols, and an atlas holds only one")
    if old is not None and (published := {*old.protocol_version}) != versions:
        raise UsageError(
            f"these jobs ran under protocol {max(versions)}, and the atlas under protocol "
            f"{max(published)}; to start a new atlas, delete {path}"
        )


def _check_fits(new: pd.DataFrame, old: pd.DataFrame) -> None:
    """A job must have its panel's precision and cells, or lesser rows would replace better."""

    def rows(table: pd.DataFrame) -> set[tuple[Any, ...]]:
        columns = table[["state_dtype", *AXES]].astype(object)
        return set(columns.where(columns.notna(), None).itertuples(index=False, name=None))

    published = {key: rows(table) for key, table in old.groupby(PANEL)}
    for key, job in new.groupby([*PANEL, "layer", "variant", "budget_bytes", "seed"], dropna=False):
        if published.get(key[: len(PANEL)], rows(job)) != rows(job):
            _refuse(key[len(PANEL)])


def _jobs(table: pd.DataFrame) -> pd.Index:
    return pd.MultiIndex.from_frame(table[JOB].astype({"budget_bytes": float}).fillna(0))


def _record(
    name: str, rows: list[dict[Any, Any]], about: dict[str, Any], recipe: dict[str, Any]
) -> Record:
    blank = dict.fromkeys(TEXT, "") | {"extrapolated": False}
    settings = (word.partition("=") for word in rows[0]["variant"].split(" "))
    options = {key: value for key, _, value in settings if key.startswith("layer.")}
    return Record(
        job_id=name,
        config_id=name,
        code_id=CODE,
        config={},
        columns={column: rows[0].get(column) for column in JOB_COLUMNS},
        axes=[axis for axis in AXES if axis in rows[0]],
        rows=[blank | without(row, ["machine"]) for row in rows],
        problem=recipe["problem"],
        method=recipe["method"] | options,
        finished=about["finished"],
        **about["machines"][rows[0]["machine"]],
    )

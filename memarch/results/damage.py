"""Telling a whole record from one that was cut short or edited into nonsense."""

import math
from collections.abc import Mapping
from typing import Any

from memarch.results.cards import check_card
from memarch.results.extras import checked

STATUSES = ("failed", "diverged", "failed_to_learn", "ok", "infeasible", "not_applicable")
"""A job has the first of these that any of its rows has."""

Count, Number = int | None, int | float | None
RECORD = {
    **dict.fromkeys(("job_id", "config_id", "training_id", "code_id", "finished"), str),
    **dict.fromkeys(("config", "columns", "versions", "hardware"), dict),
    "axes": list,
    "rows": list,
    "seconds": int | float,
}
COLUMNS = {
    **dict.fromkeys(("task", "format", "layer", "family", "update", "variant", "protocol"), str),
    "state_dtype": str,
    "device": str,
    "budget_bytes": Count,
    "protocol_version": int,
    "seed": int,
}
ROW = {"status": str, "reason": str, "extrapolated": bool}
SCORED_ROW = {"queries": int, "episodes": list, "state_bytes": Count, "store_bytes": Count}
OPTIONAL = {
    **dict.fromkeys(("size", "parameters", "steps", "delay", "interference"), Count),
    "problem": dict | None,
    "method": dict,
    "behaviour": list,
    "trainings": list,
    **dict.fromkeys(("flags", "causes", "diagnosis"), str),
    "state_dtype": str,
    "confirmed": str,
}
SHARES = ("accuracy", "accuracy_low", "accuracy_high", "chance", "no_memory")


def check_content(content: Mapping[str, Any]) -> None:
    """Raises KeyError for a missing key, and ValueError or TypeError for a wrong value."""
    _check_types(content, RECORD)
    _check_types(content["columns"], COLUMNS)
    if not content["rows"]:
        raise ValueError("it has no rows")
    for row in content["rows"]:
        _check_types(row, ROW | dict.fromkeys(content["axes"], str | Number))
        if row["status"] not in STATUSES:
            raise ValueError(f"a row's status is {row['status']!r}")
        if row["status"] == "ok":
            _check_scores(row)
        elif row.get("accuracy") is not None:
            raise ValueError(f"a row that is {row['status']} has an accuracy")
    for extra in content.get("extras", ()):
        checked(extra)
    if card := content.get("card"):
        check_card(card)
    if not all(math.isfinite(a + b) for a, b in content.get("behaviour", ())):
        raise ValueError("its behaviour is not finite")


def _check_scores(row: Mapping[str, Any]) -> None:
    _check_types(row, SCORED_ROW | {"accuracy": int | float})
    if row["queries"] < 1 or not row["episodes"]:
        raise ValueError("a row is scored on no queries")
    extremes = [("an episode's score", end(row["episodes"])) for end in (min, max)]
    for name, value in [*((name, row.get(name)) for name in SHARES), *extremes]:
        if value is not None and not -1e-6 <= value <= 1 + 1e-6:
            raise ValueError(f"{name} is {value}, which is not between 0 and 1")


def _check_types(values: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    optional = ((name, kind) for name, kind in OPTIONAL.items() if name in values)
    for name, kind in (dict(optional) | dict(required)).items():
        if not isinstance(values[name], kind):
            raise TypeError(f"{name} is {str(values[name])[:40]!r}")

"""Whether failed replies, and not the answers, could be behind a verdict.

A failed reply scores zero, but might have been right. So a difference is worked out twice more,
with every failure counted against it and then for it. A verdict stands only if all three agree.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

KINDS = ("malformed", "cut_off", "filtered", "unjudged")
BOUNDS = "episode_bounds"
"""In a row with failed replies: each problem's lowest possible score, then each one's highest."""


def failed_replies(row: Mapping[str, Any]) -> int:
    return sum(row.get(kind, 0) for kind in KINDS) if "replies" in row else 0


def at_extreme(row: Mapping[str, Any], highest: bool) -> dict[str, Any]:
    """The row with its failures counted one way. If it only counts them, they are spread evenly."""
    if not (failed := failed_replies(row)):
        return dict(row)
    spread = (score + highest * failed / row["replies"] for score in row["episodes"])
    scores = row[BOUNDS][highest] if BOUNDS in row else list(spread)
    return {**row, "episodes": scores, "accuracy": min(fmean(scores), 1)}


def doubt(scored: int, least: int, most: int) -> str:
    """From three sides of zero: what to say in place of a verdict, or nothing if it stands."""
    if least == scored == most:
        return ""
    return f"no verdict: failed replies could {'explain the' if scored else 'hide a'} difference"

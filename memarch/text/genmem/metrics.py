"""Scores of one retrieval, of one edit, and of a method's block."""

from collections.abc import Iterable, Sequence
from typing import Any

from memarch.results.statistics import over_seeds, share_interval
from memarch.text.genmem.addresses import Address, shared_levels
from memarch.text.genmem.bank import OPERATIONS
from memarch.text.rows import estimate_columns, scored_row

Event = dict[str, Any]
"""What happened to one task under one method."""
OUTCOMES = (*OPERATIONS, "rejected")
TOP = 5
HITS = {"candidate_hit": "candidate hit", "hit_at_1": "Hit@1", "hit_at_5": "Hit@5"}


def retrieval_scores(
    ranked: Sequence[Address], right: Sequence[Address], depth: int
) -> dict[str, bool]:
    """A prefix hit needs one of the top five to match on every level up to that one."""
    hits = [address in right for address in ranked]
    deepest = max((shared_levels(a, b) for a in ranked[:TOP] for b in right), default=0)
    return {
        "candidate_hit": any(hits),
        "hit_at_1": any(hits[:1]),
        "hit_at_5": any(hits[:TOP]),
        **{f"prefix_hit_{level}": deepest >= level for level in range(1, depth + 1)},
    }


def edit_distance(old: str, new: str) -> float:
    """Levenshtein's, in characters, over the length of the longer text."""
    row = list(range(len(new) + 1))
    for i, before in enumerate(old, 1):
        above, row = row, [i]
        for j, after in enumerate(new):
            row.append(min(above[j] + (before != after), above[j + 1] + 1, row[j] + 1))
    return row[-1] / max(len(old), len(new), 1)


def select(events: Iterable[Event], **wanted: Any) -> list[Event]:
    return [e for e in events if all(e[name] == value for name, value in wanted.items())]


def block_row(events: Sequence[Event], block: int, chance: float | None) -> dict[str, Any]:
    probes, tasks = (select(events, block=block, phase=phase) for phase in ("probe", "stream"))
    columns: dict[str, Any] = {"block": block, "chance": chance}
    columns["bank_entries"] = probes[0]["entries"]
    hits = (name for name in probes[0] if "hit" in name.split("_"))
    shares = {"accuracy": [probe["correct"] for probe in probes]}
    shares |= {name: [probe[name] for probe in probes] for name in hits}
    shares["stream_accuracy"] = [task["correct"] for task in tasks]
    operations = [task["operation"] for task in tasks if "operation" in task]
    shares |= {f"{name}_share": [done == name for done in operations] for name in OUTCOMES}
    for name, outcomes in shares.items():
        columns |= estimate_columns(name, share_interval(outcomes)) if outcomes else {}
    if distances := [task["edit_distance"] for task in tasks if "edit_distance" in task]:
        columns |= estimate_columns("edit_distance", over_seeds(distances))
    columns["supports_cut_off"] = sum(event["support_cut_off"] for event in (*probes, *tasks))
    return scored_row(shares["accuracy"], **columns)

"""The atlas's jobs that faced the same problem as a user's, and the layers most like theirs."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from memarch.errors import UsageError
from memarch.results import atlas
from memarch.results.panels import Row
from memarch.results.records import Record
from memarch.results.scorecard import Column, Score, listed
from memarch.results.settings import TASK_CODE, Settings, changed, spell, without
from memarch.units import format_bytes

ADVICE = "docs/atlas.md lists what is published. To run anything else, give atlas=false."


def among_published(records: Sequence[Record]) -> tuple[list[Record], list[Record], list[str]]:
    """The records that have peers in the atlas, those peers, and why the others have none."""
    published = atlas.read_atlas(atlas.shipped())
    own, peers, refusals = list[Record](), dict[str, Record](), dict[str, None]()
    for record in records:
        try:
            cut, found = with_peers(record, published)
            own.append(cut)
            # A narrower run in the same directory must not cut a wider one's peers.
            peers |= {p.job_id: max(peers.get(p.job_id, p), p, key=_width) for p in found}
        except UsageError as refusal:
            layer, task = record.columns["layer"], record.columns["task"]
            refusals[f"{layer} is not placed on {task}: {refusal}"] = None
    if not own:
        raise UsageError("\n  ".join([*refusals, ADVICE]))
    return own, [*peers.values()], [*refusals]


def with_peers(record: Record, published: Sequence[Record]) -> tuple[Record, list[Record]]:
    """The record and the atlas's jobs of its problem and budget, cut to the cells of both."""
    published = _of_its_problem(record, published)
    budget = record.columns["budget_bytes"]
    budgets = dict.fromkeys(peer.columns["budget_bytes"] for peer in published)
    if budget not in budgets:
        sizes = [format_bytes(size) for size in sorted(filter(None, budgets))]
        known = listed(sizes + ["budget=none"] * (None in budgets))
        raise UsageError(f"its budget is {format_bytes(budget)}, and the atlas has {known}")

    def cell(row: Row) -> tuple[object, ...]:
        return tuple(row.get(axis) for axis in record.axes)

    alike = next(peer for peer in published if peer.columns["budget_bytes"] == budget)
    cells = set(map(cell, record.rows)) & set(map(cell, alike.rows))
    if not cells or any(row.get("ranked", True) for row in record.rows if cell(row) not in cells):
        raise UsageError("it has cells that the atlas lacks; leave the grid as the preset has it")
    own, *peers = (
        replace(job, rows=[row for row in job.rows if cell(row) in cells])
        for job in (record, *published)
        if job.columns["budget_bytes"] in (budget, None)
    )
    return own, peers


def distances(scores: Sequence[tuple[Column, Score]]) -> dict[str, float]:
    """From one layer to each that is ranked wherever it is, nearest first.

    A distance is the gap in recall, averaged over a task's ranked cells and then over the tasks.
    """
    tasks = [
        {
            other.series.label: fmean(
                abs(ours - theirs)
                for ours, theirs in zip(_curve(column, own), _curve(column, other), strict=True)
            )
            for other in column.ranked
            if other is not own
        }
        for column, own in scores
        if own.rank
    ]
    everywhere = (label for task in tasks[:1] for label in task if all(label in t for t in tasks))
    means = {label: fmean(task[label] for task in tasks) for label in everywhere}
    return dict(sorted(means.items(), key=lambda pair: pair[1]))


def _width(record: Record) -> int:
    return len(record.rows)


def _curve(column: Column, score: Score) -> list[float]:
    sample = column.samples[score.series]
    return sample.accuracies(sample.rows).mean(0).tolist()


def _of_its_problem(record: Record, published: Sequence[Record]) -> list[Record]:
    own: Row = record.columns | {"state_dtype": _measured_dtype(record)}
    for column in ("protocol_version", "task", "format", "update", "state_dtype"):
        known = sorted({str(peer.columns[column]) for peer in published})
        if not (published := [peer for peer in published if peer.columns[column] == own[column]]):
            raise UsageError(
                f"nothing in the atlas is comparable: its {column} is {own[column]}, "
                f"and the atlas has {', '.join(known)}"
            )

    def differences(peer: Record) -> tuple[Settings, Settings]:
        ours, theirs = record.problem or {}, peer.problem or {}
        extra, lacking = changed(ours, theirs), changed(theirs, ours)
        # Other settings give other episodes, and records of formats 1 and 2 do not name theirs.
        if len(extra | lacking) > 1 or TASK_CODE not in ours:
            return without(extra, [TASK_CODE]), without(lacking, [TASK_CODE])
        return extra, lacking

    extra, lacking = min(map(differences, published), key=lambda pair: sum(map(len, pair)))
    if extra or lacking:
        raise UsageError(f"it has {spell(extra)}, where the atlas has {spell(lacking)}")
    return [peer for peer in published if not any(differences(peer))]


def _measured_dtype(record: Record) -> str:
    """A layer may keep its state in another precision than the job's setting."""
    scored = (row for row in record.rows if row["status"] == "ok")
    return next(scored, {}).get("state_dtype", record.columns["state_dtype"])

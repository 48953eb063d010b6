"""Paired differences between two layers, on the seeds and episodes that both were tested on."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pandas as pd

from memarch.errors import UsageError, unknown
from memarch.results.pairing import (
    CellDifference,
    Sample,
    cell_differences,
    failure_doubt,
    recall_difference,
    too_few_problems,
)
from memarch.results.panels import (
    Coordinates,
    Panel,
    PanelKey,
    Row,
    Series,
    build_panels,
)
from memarch.results.settings import DEFAULT
from memarch.results.statistics import FEW_PROBLEMS, Estimate
from memarch.results.table import Results, records_of
from memarch.units import format_bytes, parse_budget

Where = Mapping[str, str]
"""A column, and the comma-separated values to keep."""
Rows = dict[tuple[int, Coordinates], Row]
"""One series' rows, by seed and cell."""
NO_DIFFERENCE = "no clear difference"


@dataclass(frozen=True)
class Difference:
    panel: Panel
    first: Series
    second: Series
    seeds: Sequence[int] = ()
    cells: Sequence[Coordinates] = ()
    recalls: Sequence[float] = ()
    estimate: Estimate | None = None
    """First minus second. None if they cannot be paired, and then the notes say why."""
    verdict: str = "not comparable"
    notes: Sequence[str] = ()
    by_cell: Sequence[CellDifference] = ()
    """In the order of `cells`."""

    @property
    def budget(self) -> int | None:
        return self.first.budget or self.second.budget

    @property
    def cells_won(self) -> tuple[int, int]:
        """How many cells each of the two is clearly ahead in."""
        ahead = [cell.first > cell.second for cell in self.by_cell if cell.clear]
        return sum(ahead), len(ahead) - sum(ahead)

    def cell_rows(self) -> Iterator[dict[str, Any]]:
        whole = self.row()
        for cell, (a, b, p_value, clear, doubt) in zip(self.cells, self.by_cell, strict=True):
            better = f"{(self.first if a > b else self.second).label} is better"
            untested = "one seed" if p_value is None else NO_DIFFERENCE
            yield {
                **{name: whole[name] for name in ("task", "budget_bytes", "layer_a", "layer_b")},
                **dict(zip(self.panel.axes, cell, strict=True)),
                "recall_a": a,
                "recall_b": b,
                "difference": a - b,
                "p_value": p_value,
                "verdict": better if clear else doubt or untested,
                **{name: whole[name] for name in ("seeds", "notes", "panel")},
            }

    def row(self) -> dict[str, Any]:
        difference, low, high = self.estimate or (None, None, None)
        recall_a, recall_b = self.recalls or (None, None)
        return {
            "task": self.panel.key.task,
            "budget_bytes": self.budget,
            "layer_a": self.first.label,
            "layer_b": self.second.label,
            "recall_a": recall_a,
            "recall_b": recall_b,
            "difference": difference,
            "low": low,
            "high": high,
            "verdict": self.verdict,
            "seeds": len(self.seeds),
            "cells": len(self.cells),
            "cells_a_better": self.cells_won[0],
            "cells_b_better": self.cells_won[1],
            "notes": "; ".join(self.notes),
            "panel": self.panel.title,
        }


def compare_table(
    results: Results,
    layer_a: str,
    layer_b: str,
    *,
    where: Mapping[str, Any] | None = None,
    variant_a: str | None = None,
    variant_b: str | None = None,
    cells: bool = False,
) -> pd.DataFrame:
    """The recall of `layer_a` minus that of `layer_b`, with its 95% interval and a verdict.

    There is a row for each panel, pair of variants and budget. `results` is a directory or a table
    of results. `where` keeps some values, as in `{"delay": [64, 256], "budget": "4KiB"}`. With
    `cells`, there is a row for each cell, whose verdict allows for the number of cells.
    """

    def text(values: Any) -> str:
        several = isinstance(values, Iterable) and not isinstance(values, str)
        return ",".join(map(str, values)) if several else str(values)

    differences = compare(
        build_panels(records_of(results)),
        (layer_a, layer_b),
        (variant_a, variant_b),
        {key: text(values) for key, values in (where or {}).items()},
    )
    rows = [row for d in differences for row in (d.cell_rows() if cells else [d.row()])]
    numbers = ["recall_a", "recall_b", "difference", *(["p_value"] if cells else ["low", "high"])]
    return pd.DataFrame(rows).astype(dict.fromkeys(numbers, "float64") | {"budget_bytes": "Int64"})


def compare(
    panels: Sequence[Panel],
    layers: tuple[str, str],
    variants: tuple[str | None, str | None] = (None, None),
    where: Where | None = None,
) -> list[Difference]:
    """One difference for each panel, pair of variants and budget. Nothing is pooled across them."""
    where = where or {}
    _check_filters(panels, where)
    sides = [_side(panels, *choice, where) for choice in zip(layers, variants, strict=True)]
    shared = [panel for panel in sides[0] if panel in sides[1]]
    if not shared:
        places = (
            f"{layer} is in {' and '.join(repr(panel.title) for panel in side)}"
            for layer, side in zip(layers, sides, strict=True)
        )
        raise UsageError(f"these layers did not face the same problem: {', but '.join(places)}")
    pairs = [(p, *pair) for p in shared for pair in _pairs(sides[0][p], sides[1][p], where)]
    if not pairs:
        raise UsageError(
            _why_no_pair(layers, [[s for p in shared for s in side[p]] for side in sides])
        )
    differences = [_difference(*pair, where) for pair in pairs]
    if not any(difference.estimate for difference in differences):
        raise UsageError(f"nothing can be paired: {'; '.join(differences[0].notes)}")
    return differences


def _matches(value: Any, wanted: str) -> bool:
    def equal(text: str) -> bool:
        try:
            return text.lower() == str(value).lower() or float(text) == value
        except ValueError:
            return False

    return equal(wanted) or any(equal(part.strip()) for part in wanted.strip("[]").split(","))


def _kept(columns: Mapping[str, Any], where: Where) -> bool:
    return all(_matches(columns[key], wanted) for key, wanted in where.items() if key in columns)


def _check_filters(panels: Sequence[Panel], where: Where) -> None:
    known: dict[str, list[Any]] = {"seed": []}
    for panel in panels:
        for key, values in [
            *panel.axes.items(),
            *((k, [v]) for k, v in panel.key._asdict().items()),
        ]:
            known.setdefault(key, []).extend(values)
        points = (point for series in panel.series for point in series.points.values())
        known["seed"] += sorted({row["seed"] for point in points for row in point.rows})
    for key, wanted in where.items():
        if key == "budget":
            continue
        if key not in known:
            raise unknown("filter", key, [*known, "budget"])
        whole = wanted in map(str, known[key])
        for part in [] if whole else wanted.strip("[]").split(","):
            if not any(_matches(value, part) for value in known[key]):
                listed = ", ".join(map(str, dict.fromkeys(known[key])))
                raise UsageError(f"no result has {key}={part}; there are results for {listed}")


def _side(
    panels: Sequence[Panel], layer: str, variant: str | None, where: Where
) -> dict[Panel, list[Series]]:
    def own(series: Series) -> str:
        return series.label.removeprefix(layer).strip() or DEFAULT

    found = [(p, series) for p in panels for series in p.series if series.layer == layer]
    if not found:
        raise unknown("layer", layer, {series.layer for p in panels for series in p.series})
    if variant is not None:
        choices = {own(series) for _, series in found}
        found = [(p, series) for p, series in found if variant in (series.variant, own(series))]
        if not found:
            raise unknown(f"{layer} variant", variant, choices)
    axes = where.keys() - {*PanelKey._fields, "budget", "seed"}
    side: dict[Panel, list[Series]] = {}
    for panel, series in found:
        if _kept(panel.key._asdict(), where) and axes <= panel.axes.keys():
            side.setdefault(panel, []).append(series)
    if not side:
        raise UsageError(f"no result of {layer} matches the filters")
    return side


def _pairs(
    firsts: list[Series], seconds: list[Series], where: Where
) -> Iterator[tuple[Series, Series]]:
    """Equal budgets meet, and a series with no budget meets every budget that has no equal."""
    wanted = [parse_budget(b) for b in where["budget"].split(",")] if "budget" in where else None
    ran = {(series.label, series.budget) for series in (*firsts, *seconds) if series.scored}
    seen = set()
    for first, second in itertools.product(firsts, seconds):
        budget = first.budget or second.budget
        ceiling = None in (first.budget, second.budget)
        unmatched = not {(first.label, budget), (second.label, budget)} <= ran
        meet = first.budget == second.budget or (ceiling and unmatched)
        fresh = first is not second and (second, first) not in seen
        if meet and fresh and (wanted is None or budget in wanted):
            seen.add((first, second))
            yield first, second


def _why_no_pair(layers: tuple[str, str], sides: list[list[Series]]) -> str:
    if layers[0] == layers[1] and len({series.label for side in sides for series in side}) == 1:
        return f"{layers[0]} can be compared with itself only between two of its variants"
    budgets = (
        f"{layer} ran at {', '.join(dict.fromkeys(format_bytes(s.budget) for s in side))}"
        for layer, side in zip(layers, sides, strict=True)
    )
    return f"there is no budget to compare them at: {'; '.join(budgets)}"


def _difference(panel: Panel, first: Series, second: Series, where: Where) -> Difference:
    sides = [_rows(panel, series, where) for series in (first, second)]
    scored = [{key for key, row in rows.items() if row["status"] == "ok"} for rows in sides]
    notes = [*_left_out(first, sides[0]), *_left_out(second, sides[1])]
    both = scored[0] & scored[1]
    if not both:
        return Difference(
            panel, first, second, notes=notes or [_why_unpaired(first, second, sides)]
        )
    if conflict := _other_episodes(first, second, sides, both):
        return Difference(panel, first, second, notes=[conflict])

    seeds, cells = _full_block(both)
    cells.sort(key=panel.position)
    blocks = [
        [[rows[seed, cell]["episodes"] for cell in cells] for seed in seeds] for rows in sides
    ]
    if any(len(set(map(len, seed))) > 1 for block in blocks for seed in block):
        one = " ".join(f"--where {axis}={x}" for axis, x in zip(panel.axes, cells[0], strict=True))
        note = f"the cells hold different numbers of problems; choose one, as in {one}"
        return Difference(panel, first, second, notes=[note])
    if spare := sorted({seed for keys in scored for seed, _ in keys} - set(seeds)):
        notes.append(f"seed {','.join(map(str, spare))} is left out, as it is not scored for both")
    if spare_cells := {cell for keys in scored for _, cell in keys} - set(cells):
        notes.append(f"{len(spare_cells)} cells are left out, as they are not scored for both")
    if first.budget != second.budget:
        free = second if first.budget else first
        most = format_bytes(max(free.points[cell].bytes or 0 for cell in cells))
        notes.append(f"the bytes are not equal: {free.label} has no budget, and holds up to {most}")
    a, b = (Sample({seed: [rows[seed, c] for c in cells] for seed in seeds}) for rows in sides)
    guessing = [a.at_chance, b.at_chance]
    for series, guesses in zip((first, second), guessing, strict=True):
        flags = {flag for cell in cells for flag in series.points[cell].flags} - {"seeds_lost"}
        flags |= {"extrapolated" for cell in cells if series.points[cell].extrapolated}
        flags |= {"at_chance"} if guesses else set()
        notes += [f"{series.name} is flagged {', '.join(sorted(flags))}"] * bool(flags)
    recalls = [fmean(side.means.values()) for side in (a, b)]
    estimate = recall_difference(a, b)
    scales = [rows[seeds[0], cells[0]].get("scale") for rows in sides]
    counts = sorted({len(seed[0]) for block in blocks for seed in block})
    if scales[0] != scales[1]:
        notes.append(
            f"the task follows the budget, so they are paired by seed only: {first.label} had "
            f"{scales[0]}, and {second.label} {scales[1]}; set these alike to pair episodes"
        )
    elif len(counts) > 1:
        listed = " and ".join(map(str, counts))
        notes.append(f"they were scored on {listed} episodes, so they are paired by seed only")
    if all(guessing):
        verdict = "both at chance"
    elif too_few_problems(a, b):
        verdict = NO_DIFFERENCE
        notes.append(f"with fewer than {FEW_PROBLEMS} problems, the interval is too narrow")
    elif doubt := failure_doubt(a, b):
        verdict = doubt
    elif estimate.side > 0:
        verdict = _lead(first, sides[0], sides[1], cells)
    elif estimate.side < 0:
        verdict = _lead(second, sides[1], sides[0], cells)
    else:
        verdict = NO_DIFFERENCE
    if len(seeds) == 1 and not verdict.startswith(("both at chance", "no verdict:")):
        verdict += f" (for seed {seeds[0]} only)"
    by_cell = cell_differences(a, b)
    return Difference(
        panel, first, second, seeds, cells, recalls, estimate, verdict, notes, by_cell
    )


def _lead(leader: Series, own: Rows, other: Rows, cells: Sequence[Coordinates]) -> str:
    """The verdict on a clear lead, which must not come from leaving out the leader's failures."""
    scored = {cell for (_, cell), row in other.items() if row["status"] == "ok"}
    if bad := {row["status"] for (_, cell), row in own.items() if cell in scored} - {"ok"}:
        return f"no verdict: {leader.label} leads, but is partly {', '.join(sorted(bad))}"
    if scored - {cell for _, cell in own}:
        return f"{leader.label} is better in the {len(cells)} of {len(scored)} cells that both ran"
    return f"{leader.label} is better"


def _other_episodes(
    first: Series, second: Series, sides: list[Rows], keys: Iterable[tuple[int, Coordinates]]
) -> str:
    """Why the same seed did not give both the same episodes, or nothing if it did."""
    for key in keys:
        a, b = (rows[key] for rows in sides)
        if a["device"] != b["device"]:  # each kind of device has its own random generator
            return (
                f"seed {key[0]} ran on {a['device']} for {first.name} and on {b['device']} for "
                f"{second.name}, so they are not the same episodes"
            )
        # This control depends on the episodes alone, so it shows a task that changed between runs.
        as_many = len(a["episodes"]) == len(b["episodes"]) and a.get("scale") == b.get("scale")
        if as_many and a.get("guess_stored") != b.get("guess_stored"):
            return f"{first.name} and {second.name} met different episodes; run both again"
    return ""


def _rows(panel: Panel, series: Series, where: Where) -> Rows:
    """Cells that the task ranks nothing by count only if `where` names one of their values."""
    ranked = {c for other in panel.series for c in other.points} - panel.unranked_cells
    marks = {(axis, x) for cell in ranked for axis, x in zip(panel.axes, cell, strict=True)}
    return {
        (row["seed"], cell): row
        for cell, point in series.points.items()
        if cell in ranked
        or any(
            axis in where and (axis, x) not in marks
            for axis, x in zip(panel.axes, cell, strict=True)
        )
        for row in point.rows
        if _kept({name: row.get(name) for name in (*panel.axes, "seed")}, where)
    }


def _full_block(scored: set[tuple[int, Coordinates]]) -> tuple[list[int], list[Coordinates]]:
    """The largest set of seeds by cells with no hole, so that every seed measures one thing."""
    grids = {s: {c for seed, c in scored if seed == s} for s in sorted({s for s, _ in scored})}

    def seeds(grid: set[Coordinates]) -> list[int]:
        return [seed for seed, own in grids.items() if grid <= own]

    choices = [set.intersection(*grids.values()), *grids.values()]
    best = max(choices, key=lambda grid: len(grid) * len(seeds(grid)))
    return seeds(best), list(best)


def _left_out(series: Series, rows: Rows) -> Iterator[str]:
    bad = {row["status"]: row for row in rows.values() if row["status"] != "ok"}
    survivors = any(row["status"] == "ok" for row in rows.values())
    for status, row in bad.items():
        flatters = "; leaving that out flatters it" if survivors else ""
        yield f"{series.name} has results that are {status} ({row['reason']}){flatters}"


def _why_unpaired(first: Series, second: Series, sides: list[Rows]) -> str:
    seeds = [sorted({seed for seed, _ in rows}) for rows in sides]
    if all(seeds) and not set(seeds[0]) & set(seeds[1]):
        return (
            f"{first.name} has seeds {seeds[0]} and {second.name} has {seeds[1]}; "
            "run both with the same seeds"
        )
    return f"{first.name} and {second.name} share no cell; run both on the same grid and seeds"

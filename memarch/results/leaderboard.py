"""A panel's series summed up, one line each, for the terminal, the report and LaTeX."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from memarch.results.panels import (
    LEAST_RECALL,
    MANY_PARAMETERS,
    Panel,
    Point,
    Row,
    Series,
    at_chance,
    grouped,
    holds_bytes,
    score_title,
)
from memarch.results.readable import format_count
from memarch.results.statistics import (
    FEW_PROBLEMS,
    Estimate,
    bits_per_fact,
    geometric_over_seeds,
    halving_point,
    over_seeds,
)
from memarch.tasks import headlines
from memarch.units import format_bytes

FLAGS = {
    "still_improving": ("T", "still improving when training stopped; raise train.steps"),
    "never_climbed": ("R", "never reached the whole load in so short a run; raise train.steps"),
    "lr_at_edge": ("L", "the best learning rate is at the edge of search.lr"),
    "wider_than_backbone": ("W", "wider than the backbone, which caps it; raise model.d_model"),
    "many_parameters": (
        "P",
        f"over {MANY_PARAMETERS} times the median layer's parameters, which no budget counts",
    ),
    "seeds_disagree": ("D", "seeds disagree in some cell, a sign of failed optimisation"),
    "seeds_lost": (
        "F",
        "some seeds failed, diverged or did not learn; the mean of the survivors flatters it",
    ),
    "at_chance": ("C", "at chance in every cell; it may have failed to learn"),
    "mostly_failed": ("M", "most replies in some cell were malformed, cut off or filtered"),
    "extrapolated": ("X", "has cells outside the training range"),
    "stand_in": ("S", "a stand-in built from a description; its score is not its paper's"),
}
HALVING_AXES = ("interference", "delay")
HEADLINES = {
    "capacity": "capacity: the facts stored when recall is half-way to chance, with no delay",
    "half_life": "half-life: the later writes that halve a layer's own recall above chance, "
    "with no stale values",
}
"""Columns in which a job sums up its curve. Where there is one, it replaces the halving points."""
MISSING = "-"


class Readout(NamedTuple):
    """One cell of a table: what it shows, and what it sorts by."""

    text: str
    value: float | str | None = None


@dataclass(frozen=True)
class Standing:
    series: Series
    recall: Estimate | None
    """Over the panel's shared cells. None if the series is not ranked."""
    survivors: Estimate | None
    """In place of `recall` if some seeds have no score there. It is shown, but never ranked."""
    seeds: int
    planned_seeds: int
    bytes: int | None
    figures: dict[str, Readout]
    """The task's headline, or else the halving points."""
    bits_per_bit: float | None
    flags: list[str]
    problems: list[str]
    rows: dict[int, list[Row]]
    """Those behind the mean: for each seed, one in every shared cell."""

    def entries(self) -> dict[str, Readout]:
        series, bits, seeds = self.series, self.bits_per_bit, self.seeds
        count = series.parameters
        recall = Readout(self.recall.text(), self.recall.mean) if self.recall else self._unranked()
        marks = " ".join(FLAGS[flag][0] if flag in FLAGS else flag for flag in self.flags)
        out_of = f"/{self.planned_seeds}" if seeds < self.planned_seeds else ""
        figures = dict(self.figures)
        figures["bits/bit"] = Readout(MISSING if bits is None else f"{bits:.2g}", bits)
        if "seeds_lost" in self.flags:  # with no value, they sort last
            figures = {name: Readout(entry.text) for name, entry in figures.items()}
        return {
            "layer": Readout(series.label, series.label),
            "budget": Readout(format_bytes(series.budget), series.budget),
            "used": Readout(
                MISSING if self.bytes is None else format_bytes(self.bytes), self.bytes
            ),
            "params": Readout(MISSING if count is None else format_count(count), count),
            "seeds": Readout(f"{seeds}{out_of}", seeds),
            "recall": recall,
            **figures,
            "flags": Readout(marks, marks),
        }

    def _unranked(self) -> Readout:
        if self.survivors:
            return Readout(f"{self.survivors.mean:.3f} (not ranked)")
        statuses = sorted({point.status for point in self.series.points.values()} - {"ok"})
        partly = "partly " if self.series.scored else ""
        return Readout(partly + ", ".join(statuses) if statuses else "other cells")


Boards = dict[Panel, list[Standing]]


def leaderboards(panels: Iterable[Panel]) -> Boards:
    return {each: leaderboard(each) for p in panels for each in (p, *p.on_other_grids())}


def leaderboard(panel: Panel) -> list[Standing]:
    """By budget, and within a budget the best first and the unranked last.

    Where every ranked layer has a capacity, that decides; otherwise mean recall does.
    """
    standings = [_standing(panel, series) for series in panel.series]
    by_capacity = ranks_by_capacity(standings)
    return sorted(
        standings,
        key=lambda s: (
            s.series.budget or math.inf,
            -float(s.figures["capacity"].value or 0) if by_capacity and s.recall else 0,
            -s.recall.mean if s.recall else 1,
            not s.survivors,
        ),
    )


def shown_entries(panel: Panel, standings: Sequence[Standing]) -> dict[Series, dict[str, Readout]]:
    """Conditions and methods hold no bytes, and are seldom run on several seeds."""
    hidden = ["params"] * all(standing.series.parameters is None for standing in standings)
    if not holds_bytes(panel):
        hidden += ["budget", "used", "bits/bit"]
        hidden += ["seeds"] * all(standing.planned_seeds == 1 for standing in standings)
    renamed = {"recall": score_title(panel), "layer": "model" if panel.has_models else "layer"}
    return {
        s.series: {
            renamed.get(name, name): e for name, e in s.entries().items() if name not in hidden
        }
        for s in standings
    }


def over_problems_text(points: Iterable[Point]) -> str:
    """What the intervals of points from one seed are over, or nothing if none has one."""
    if not (counts := sorted({point.over_problems for point in points if point.over_problems})):
        return ""
    span = " to ".join(map(str, sorted({counts[0], counts[-1]})))
    few = f", too narrow with fewer than {FEW_PROBLEMS}" * (counts[0] < FEW_PROBLEMS)
    return f"over {span} problems{few}"


def explanations(panel: Panel, standings: Iterable[Standing]) -> list[str]:
    """What a reader needs beside the table."""
    standings = list(standings)
    scored = [standing for standing in standings if standing.recall or standing.survivors]
    if not scored:
        return []
    count = len(panel.shared_cells)
    cells = "one cell" if count == 1 else f"mean over the same {count} cells"
    lone = [s.series.points[cell] for s in scored if s.seeds == 1 for cell in panel.shared_cells]
    problems = over_problems_text(lone)
    over = ["over seeds"] * any(standing.seeds > 1 for standing in scored)
    if problems and count == 1:
        over.append(f"with one seed, {problems}" if over else problems)
    interval = f" [95% interval {'; '.join(over)}]" if over else ""
    lines = [f"{score_title(panel)}: {cells}{interval}"]
    if any(
        not any(cell in other.scored for other in panel.series) and cell not in panel.unranked_cells
        for s in scored
        for cell in s.series.points
    ):
        lines.append("cells in which nothing was scored are left out of the means")
    if problems and count > 1:
        lines.append("a mean over cells has no interval; the plots give each cell's, over problems")
    if not all(point.over_problems for point in lone):
        again = "sweep seed=0,1,2" if holds_bytes(panel) else "run again with another seed"
        lines.append(f"one seed gives no interval; {again}")
    shown = {name for s in standings for name, entry in s.figures.items() if entry.text != MISSING}
    lines += [text for text in HEADLINES.values() if text.partition(":")[0] in shown]
    if "capacity" in shown:
        order = "capacity" if ranks_by_capacity(standings) else "recall, as some have no capacity"
        lines.append(f"the layers are ordered by {order}")
    if any(name.startswith("half ") for name in shown):
        lines.append("half: where recall above chance halves, interpolated between grid points")
    if panel.unranked_cells:
        lines.append(f"{len(panel.unranked_cells)} more cells are drawn, but rank nothing")
    if any(standing.bits_per_bit is not None for standing in scored):
        lines.append("bits/bit: bits recalled for each bit held, in the best cell")
    raised = {flag for standing in standings for flag in standing.flags}
    return lines + [f"{mark}: {text}" for flag, (mark, text) in FLAGS.items() if flag in raised]


def ranks_by_capacity(standings: Iterable[Standing]) -> bool:
    return all(s.figures.get("capacity", Readout("")).value for s in standings if s.recall)


def _standing(panel: Panel, series: Series) -> Standing:
    points, shared = series.points.values(), panel.shared_cells
    seeds = [[rows[cell] for cell in shared if cell in rows] for rows in series.by_seed()]
    lost = [rows for rows in seeds if any(row["status"] != "ok" for row in rows)]
    whole = [rows for rows in seeds if shared and len(rows) == len(shared) and rows not in lost]
    means = [sum(row["accuracy"] for row in rows) / len(shared) for rows in whole]
    flags = {flag for point in points for flag in point.flags}
    flags |= {"extrapolated" for point in points if point.extrapolated and point.recall}
    if holds_bytes(panel) and series.scored and at_chance(p.scored for p in points if p.scored):
        flags.add("at_chance")
    axes = [axis for axis in HALVING_AXES if axis in panel.varied_axes and panel.is_numeric(axis)]
    figures = {
        name.replace("_", "-"): _headline(seeds, name)
        for name in HEADLINES
        if name in panel.measures
    }
    recall = over_seeds(means) if means else None
    if means and len(shared) == 1:  # which, from one seed, may have an interval over problems
        recall = series.points[shared[0]].recall
    return Standing(
        series=series,
        recall=None if lost else recall,
        survivors=recall if lost else None,
        seeds=len(means),
        planned_seeds=len(seeds),
        bytes=max((point.bytes for point in points if point.bytes is not None), default=None),
        figures=figures or {f"half {axis}": _halving(panel, series, axis) for axis in axes},
        bits_per_bit=_bits_per_bit(panel, series),
        flags=[*(flag for flag in FLAGS if flag in flags), *sorted(flags - FLAGS.keys())],
        problems=_problems(series) + _diagnoses(series),
        rows={rows[0]["seed"]: rows for rows in whole},
    )


def _headline(seeds: list[list[Row]], name: str) -> Readout:
    """The geometric mean over seeds. If one of them is off the grid, it is only a bound."""
    scored = ([row for row in rows if row["status"] == "ok"] for rows in seeds)
    # A seed's cells may come from several jobs, each of which saw only a part of the curve.
    rows: list[Row] = [
        {}
        if any("never_climbed" in row.get("flags", "") for row in own)
        else getattr(headlines, name)(own)
        for own in scored
        if own
    ]
    if not rows or any(name not in row for row in rows):
        return Readout(MISSING)
    mean, low, high = geometric_over_seeds([row[name] for row in rows])
    bounds = {row[f"{name}_bound"] for row in rows} - {""}
    if bounds or low is None:
        return Readout(f"{'~' if len(bounds) > 1 else ''.join(bounds)}{mean:.0f}", mean)
    return Readout(f"{mean:.0f} [{low:.0f}, {high:.0f}]", mean)


def _halving(panel: Panel, series: Series, axis: str) -> Readout:
    if not panel.shared_cells or (start := panel.shared_cells[0]) not in series.scored:
        return Readout(MISSING)
    first = dict(zip(panel.axes, start, strict=True))[axis]
    cells = [(x, panel.moved(start, axis, x)) for x in panel.axes[axis] if x >= first]
    along = ((x, series.points[cell]) for x, cell in cells if cell in series.points)
    points = takewhile(lambda pair: pair[1].recall, along)
    curve = [(x, point.recall.mean) for x, point in points if point.recall]
    chance = series.points[start].measures.get("chance", 0.0)
    if len(curve) < 2 or curve[0][1] - chance < LEAST_RECALL:
        return Readout(MISSING)
    half, last = halving_point(curve, chance), curve[-1][0]
    if half == math.inf:
        return Readout(f">{last}", last + 0.5)
    return Readout(f"~{half:.0f}" if half >= 1 else "<1", half)


def _bits_per_bit(panel: Panel, series: Series) -> float | None:
    ratios = []
    for point in series.points.values():
        facts = _facts_asked(panel, point.rows[0])
        if facts and point.recall and point.bytes and (chance := point.measures.get("chance")):
            ratios.append(facts * bits_per_fact(point.recall.mean, chance) / (8 * point.bytes))
    return max(ratios, default=None)


def _facts_asked(panel: Panel, row: Row) -> int | None:
    """How many facts the cell's queries are spread over, where that is known."""
    facts = row.get("stored_facts", row.get("facts"))
    if facts is None and panel.base_facts is not None and panel.is_delay_by_interference:
        return panel.base_facts + row["interference"]
    return facts


def _problems(series: Series) -> list[str]:
    bad = (
        (cell, row)
        for cell, point in series.points.items()
        for row in point.rows
        if row["status"] != "ok"
    )
    problems = []
    for status, found in grouped(bad, lambda pair: pair[1]["status"]).items():
        cells, total = len({cell for cell, _ in found}), len(series.points)
        where = f" in {cells} of {total} cells" if cells < total else ""
        seeds = ",".join(map(str, sorted({row["seed"] for _, row in found})))
        reasons = list(dict.fromkeys(row["reason"] for _, row in found))
        others = f" (and {len(reasons) - 1} more in results.csv)" if len(reasons) > 1 else ""
        problems.append(f"{status}{where}, seed {seeds}: {reasons[0]}{others}")
    return problems


def _diagnoses(series: Series) -> list[str]:
    """One seed's for each set of causes. A short run of a sound layer has only its flag."""
    rows = [row for point in series.points.values() for row in point.rows if "diagnosis" in row]
    telling = (row for row in rows if row.get("causes") or row["status"] != "ok")
    lines = []
    for found in grouped(telling, lambda row: row.get("causes")).values():
        first = min(found, key=lambda row: row["seed"])
        others = ",".join(map(str, sorted({row["seed"] for row in found} - {first["seed"]})))
        alike = f" (and alike, seed {others})" if others else ""
        lines.append(f"diagnosis of seed {first['seed']}{alike}: {first['diagnosis']}")
    return lines

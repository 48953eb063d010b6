"""Which layer wins at one budget, how sure that is, and at what cost.

Each task is ranked alone, within its panel. There is no rank across tasks.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Literal, NamedTuple

import pandas as pd

from memarch.errors import UsageError
from memarch.results.costs import costs_of
from memarch.results.leaderboard import Boards, Standing, leaderboards, ranks_by_capacity
from memarch.results.pairing import (
    Sample,
    capacity_difference,
    failure_doubt,
    recall_difference,
    shared_seeds,
    too_few_problems,
)
from memarch.results.panels import Panel, Series, build_panels, grouped, score_title
from memarch.results.settings import DEFAULT
from memarch.results.statistics import Estimate, geometric_over_seeds
from memarch.results.table import Results, records_of
from memarch.units import format_bytes, parse_budget

MAIN_TASKS = {
    "forgetting": "forgetting",
    "recall": "capacity",
    "real_text": "real text",
    "state_tracking": "state tracking",
}
"""The tasks that stand side by side, with their headings. The first one orders the rows."""
MOST_NAMED = 4


class Lead(NamedTuple):
    """How far one layer is ahead of another."""

    estimate: Estimate | None
    """A difference in recall, or the log of a ratio of capacities. None if they share no seed."""
    seeds: int
    side: int
    """1 if it ranks ahead, -1 if behind, and 0 for a tie."""
    doubt: str = ""
    """What stands in place of a verdict that failed replies could change. The side is then 0."""

    @property
    def tested(self) -> bool:
        """Whether training again could have contradicted it."""
        return self.seeds > 1 and self.estimate is not None and self.estimate.low is not None


class Verdict(NamedTuple):
    kind: Literal["clear", "tie", "untested", "none"]
    leaders: list["Score"]
    text: str
    rival: "Score | None" = None
    """The nearest layer that ties with the best one, or else the runner-up."""


@dataclass(frozen=True, eq=False)
class Score:
    """One layer on one task."""

    standing: Standing
    estimate: Estimate | None
    """The capacity or the mean recall. None if there is none, and then `text` says why."""
    text: str
    costs: dict[str, float]
    rank: int | None = None
    """One more than the layers clearly ahead of it. None if it is not ranked."""
    last_rank: int | None = None
    """`rank`, plus the layers that it ties with."""
    tested: bool = False
    """False if its rank rests on one seed."""

    @property
    def series(self) -> Series:
        return self.standing.series

    @property
    def place(self) -> str:
        """Such as `1`, `2-3` for a tie, and `4?` from one seed."""
        if self.rank is None:
            return ""
        span = f"{self.rank}-{self.last_rank}" if self.last_rank != self.rank else str(self.rank)
        return span + "?" * (not self.tested)


@dataclass(frozen=True, eq=False)
class Column:
    """One task at one budget. Layers with no budget come last, unranked, as a reference."""

    name: str
    panel: Panel
    budget: int | None
    by_capacity: bool
    standings: list[Standing]
    _leads: dict[tuple[Series, Series], Lead] = field(default_factory=dict, repr=False)

    @property
    def measure(self) -> str:
        return "capacity" if self.by_capacity else score_title(self.panel)

    def reference(self, series: Series) -> str:
        """Why it is only shown beside the others, or nothing if it competes."""
        if (self.panel.key.format, series.layer) == ("text", "oracle"):
            return "uses the answers"
        return "no budget" * (series.budget != self.budget)

    @cached_property
    def samples(self) -> dict[Series, Sample]:
        return {s.series: Sample(s.rows) for s in self.standings if s.recall}

    def lead(self, first: Standing, second: Standing) -> Lead:
        """Both must have a mean. Without an interval, the higher score ranks ahead."""
        if (pair := (first.series, second.series)) not in self._leads:
            self._leads[pair] = self._lead(first, second)
        return self._leads[pair]

    def _lead(self, first: Standing, second: Standing) -> Lead:
        a, b = self.samples[first.series], self.samples[second.series]
        seeds = len(shared_seeds(a, b))
        difference = capacity_difference if self.by_capacity else recall_difference
        estimate = difference(a, b) if seeds else None
        if (a.at_chance and b.at_chance) or too_few_problems(a, b):
            return Lead(estimate, seeds, 0)
        if doubt := failure_doubt(a, b):
            return Lead(estimate, seeds, 0, doubt)
        if estimate and estimate.low is not None:
            return Lead(estimate, seeds, estimate.side)
        gap = self._estimates[first.series].mean - self._estimates[second.series].mean
        return Lead(estimate, seeds, (gap > 0) - (gap < 0))

    def lead_text(self, estimate: Estimate) -> str:
        if not self.by_capacity:
            return estimate.text("+")
        ratio, *ends = (f"{math.exp(end):.2f}" for end in estimate if end is not None)
        return f"×{ratio}" + f" [{', '.join(ends)}]" * bool(ends)

    @cached_property
    def _estimates(self) -> dict[Series, Estimate]:
        if self.by_capacity:
            counts = {series: [*own.capacities.values()] for series, own in self.samples.items()}
            return {series: geometric_over_seeds(own) for series, own in counts.items()}
        return {s.series: s.recall for s in self.standings if s.recall}

    @cached_property
    def scores(self) -> list[Score]:
        """The best first."""
        rivals = [s for s in self.standings if s.recall and not self.reference(s.series)]
        sides: dict[Series, list[int]] = {s.series: [] for s in rivals}
        for first, second in combinations(rivals, 2):
            side = self.lead(first, second).side
            sides[first.series].append(side)
            sides[second.series].append(-side)
        scores = []
        for standing in self.standings:
            series, rank, last_rank = standing.series, None, None
            if series in sides:
                rank = 1 + sides[series].count(-1)
                last_rank = rank + sides[series].count(0)
            shown = "capacity" if self.by_capacity and standing.recall else "recall"
            text, costs = standing.entries()[shown].text, costs_of(self.panel, standing)
            if self.by_capacity and standing.survivors:
                text = "lost seeds"
            estimate, tested = self._estimates.get(series), standing.seeds > 1 or len(rivals) == 1
            scores.append(Score(standing, estimate, text, costs, rank, last_rank, tested))
        return scores

    @property
    def ranked(self) -> list[Score]:
        return [score for score in self.scores if score.rank]

    def ties(self, score: Score) -> list[Score]:
        """The ranked layers that are neither clearly ahead of it nor behind, nearest first."""
        if not score.rank:
            return []
        place, mean = self.ranked.index(score), self._estimates[score.series].mean
        pairs = [(s, s, score) for s in self.ranked[:place]]
        pairs += [(s, score, s) for s in self.ranked[place + 1 :]]
        tied = [other for other, a, b in pairs if not self.lead(a.standing, b.standing).side]
        return sorted(tied, key=lambda other: abs(self._estimates[other.series].mean - mean))

    @cached_property
    def verdict(self) -> Verdict:
        """The best score is a win only if it is clearly ahead of every other."""
        if not self.ranked:
            return Verdict("none", [], "no layer has a score that can be ranked")
        best, *rest = self.ranked
        name = best.series.label
        if all(self.samples[score.series].at_chance for score in self.ranked):
            return Verdict("none", [], "nothing does better than chance")
        if not rest:
            return Verdict("none", [best], f"only {name} is ranked, so nothing is compared")
        leads = [self.lead(best.standing, score.standing) for score in rest]
        tied = [score for score, lead in zip(rest, leads, strict=True) if lead.side <= 0]
        rival = tied[0] if tied else rest[0]
        lead = leads[rest.index(rival)]
        margin = f" by {self.lead_text(lead.estimate)}" if lead.estimate else ""
        ahead = f"{name} leads {rival.series.label}{margin}"
        if tied and all(lead.doubt for lead in leads if lead.side <= 0):
            return Verdict("tie", [best, *tied], f"{lead.doubt}; {ahead}", rival)
        if tied:
            tie = f"no clear winner: {listed([s.series.label for s in (best, *tied)])} tie"
            level = not lead.estimate or not lead.estimate.mean
            return Verdict("tie", [best, *tied], tie if level else f"{tie}; {ahead}", rival)
        if all(lead.tested for lead in leads):
            text = f"{ahead}, and is clearly ahead of every ranked layer"
            return Verdict("clear", [best], text, rival)
        why = "one seed" if all(lead.seeds == 1 for lead in leads) else "too few shared seeds"
        return Verdict("untested", [best], f"{ahead}, but {why} cannot show that it is real", rival)


class Entry(NamedTuple):
    """A row of the scorecard, with a score or None for each column."""

    label: str
    budget: int | None
    scores: list[Score | None]


@dataclass(frozen=True, eq=False)
class Scorecard:
    title: str
    budget: int | None
    columns: list[Column]

    @property
    def panels(self) -> tuple[Panel, ...]:
        return tuple(column.panel for column in self.columns)

    @cached_property
    def entries(self) -> list[Entry]:
        """In the first column's order, and then in the next one's."""
        found = [{(s.series.label, s.series.budget): s for s in c.scores} for c in self.columns]
        keys = dict.fromkeys(key for column in found for key in column)
        entries = [Entry(*key, [column.get(key) for column in found]) for key in keys]
        return sorted(entries, key=lambda entry: entry.budget != self.budget)

    def table(self) -> pd.DataFrame:
        """A row for each layer and task."""
        rows = [
            {
                "task": column.panel.key.task,
                "budget_bytes": score.series.budget,
                "layer": score.series.label,
                "rank": score.rank,
                "last_rank": score.last_rank,
                "place": score.place,
                "measure": column.measure,
                **dict(zip(("score", "low", "high"), score.estimate or (None,) * 3, strict=True)),
                "text": score.text,
                "seeds": score.standing.seeds,
                "flags": " ".join(score.standing.flags),
                **score.costs,
                "panel": column.panel.title,
            }
            for column in self.columns
            for score in column.scores
        ]
        kinds = dict.fromkeys(("budget_bytes", "rank", "last_rank"), "Int64")
        return pd.DataFrame(rows).astype(kinds | dict.fromkeys(("score", "low", "high"), "float64"))


def scorecard(results: Results, budget: int | str | None) -> Scorecard:
    """Of a directory or a table of results. Where it holds several problems, the main one's."""
    wanted, cards = (
        parse_budget(budget),
        scorecards(leaderboards(build_panels(records_of(results)))),
    )
    for card in cards:
        if card.budget == wanted:
            return card
    known = ", ".join(dict.fromkeys(format_bytes(card.budget) for card in cards))
    raise UsageError(f"nothing is ranked at budget={format_bytes(wanted)}; there is {known}")


def scorecards(boards: Boards) -> list[Scorecard]:
    """One for each set of tasks that stand side by side, at each budget, smallest first."""
    cards = []
    for panels in _side_by_side(boards):
        title, names = _headings(panels, boards)
        budgets = {series.budget for panel in panels for series in panel.series}
        # Layers with no budget are a reference on every card, and are ranked only if all are so.
        limits: list[int | None] = [*sorted(filter(None, budgets))]
        for budget in limits or [None]:
            columns = [
                Column(
                    name,
                    panel,
                    budget,
                    _by_capacity(boards[panel]),
                    [s for s in boards[panel] if s.series.budget in (budget, None)],
                )
                for name, panel in zip(names, panels, strict=True)
            ]
            cards.append(Scorecard(title, budget, columns))
    return cards


def rank_notes(columns: Iterable[Column]) -> list[str]:
    columns = [column for column in columns if len(column.ranked) > 1]
    scores = [score for column in columns for score in column.ranked]
    reasons = {column.reference(s.series) for column in columns for s in column.standings} - {""}
    noun = "model" if all(column.panel.has_models for column in columns) else "layer"
    notes = {
        f"rank: a {noun} is behind another only if their paired 95% interval excludes zero": scores,
        "a range of ranks, such as 2-3, is a tie": any(s.rank != s.last_rank for s in scores),
        "?: the rank rests on one seed": not all(score.tested for score in scores),
        f"shown for reference, with no rank: {' or '.join(sorted(reasons))}": reasons,
    }
    return [note for note, needed in notes.items() if needed]


def listed(names: Sequence[str]) -> str:
    if len(names) > MOST_NAMED:
        names = [*names[: MOST_NAMED - 1], f"{len(names) - MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _by_capacity(standings: list[Standing]) -> bool:
    return any(standing.recall for standing in standings) and ranks_by_capacity(standings)


def _side_by_side(boards: Boards) -> list[list[Panel]]:
    """Main tasks of one kind of memory, format and precision. Those of one recipe stay together."""

    def kind(panel: Panel) -> object:
        return panel.key._replace(task="", protocol="")

    main = [p for p in boards if p.key.task in MAIN_TASKS and p.shared_cells and not p.other_grid]
    recipes = grouped(main, lambda panel: (kind(panel), panel.key.protocol)).values()
    groups: list[list[Panel]] = []
    for panels in sorted(recipes, key=lambda own: -sum(len(panel.series) for panel in own)):
        tasks = {panel.key.task for panel in panels}
        for group in groups:
            if kind(group[0]) == kind(panels[0]) and not tasks & {p.key.task for p in group}:
                group += panels
                break
        else:
            groups.append(panels)
    for group in groups:
        group.sort(key=lambda panel: list(MAIN_TASKS).index(panel.key.task))
    return groups + [[panel] for panel in boards if panel not in main]


def _headings(panels: list[Panel], boards: Boards) -> tuple[str, list[str]]:
    """The card's title has what its panels share, and each column's name the rest."""
    if len(panels) == 1:
        task = panels[0].key.task
        plain = task == "recall" and not _by_capacity(boards[panels[0]])
        return panels[0].title, [task if plain else MAIN_TASKS.get(task, task)]
    parts = [panel.title.split(", ")[1:] for panel in panels]
    shared = [part for part in parts[0] if all(part in own for own in parts)]
    names = []
    for panel, own in zip(panels, parts, strict=True):
        rest = [part for part in own if part not in (*shared, DEFAULT)]
        names.append(", ".join([*_headings([panel], boards)[1], *rest]))
    prefix = panels[0].title.partition(panels[0].key.task)[0]
    return ", ".join([prefix + listed([panel.key.task for panel in panels]), *shared]), names

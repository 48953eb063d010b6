"""The scorecards of one set of tasks, as the page's data."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from memarch.report.axes import held_budget
from memarch.report.dashboard.answers import answers
from memarch.results.costs import cost_named
from memarch.results.pairing import recall_difference
from memarch.results.panels import Panel
from memarch.results.scorecard import Column, Score, Scorecard
from memarch.results.statistics import Estimate
from memarch.results.table import csv_text
from memarch.units import format_bytes


def problem_data(cards: Sequence[Scorecard], panels: list[Panel]) -> dict[str, Any]:
    """`cards` has one for each budget."""
    budgets, held = [card.budget for card in cards], held_budget(cards[0].panels[0])
    return {
        "title": cards[0].title,
        "budgets": [
            {"bytes": card.budget, "text": format_bytes(card.budget), "csv": csv_text(card.table())}
            for card in cards
        ],
        "usualBudget": budgets.index(held) if held in budgets else 0,
        "tasks": [
            _task(columns, panels) for columns in zip(*(c.columns for c in cards), strict=True)
        ],
    }


def _task(columns: Sequence[Column], panels: list[Panel]) -> dict[str, Any]:
    costs = dict.fromkeys(name for c in columns for score in c.scores for name in score.costs)
    return {
        "name": columns[0].name,
        "measure": columns[0].measure,
        "panel": panels.index(columns[0].panel),
        "costs": [{"name": name, **cost_named(name)._asdict()} for name in costs],
        "columns": [
            {
                "answers": answers(column, columns),
                "scores": [_score(column, score) for score in column.scores],
                "leads": _leads(column),
            }
            for column in columns
        ],
    }


def _score(column: Column, score: Score) -> dict[str, Any]:
    sample = column.samples.get(score.series)
    by_seed = (sample.capacities if column.by_capacity else sample.means) if sample else {}
    return {
        "series": column.panel.series.index(score.series),
        "rank": score.rank,
        "tied": score.rank != score.last_rank,
        "place": score.place,
        "reference": column.reference(score.series),
        "leader": score in column.verdict.leaders,
        "atChance": bool(sample and sample.at_chance),
        "estimate": score.estimate,
        "text": score.text,
        "bySeed": [(seed, round(value, 6)) for seed, value in by_seed.items()],
        "costs": {name: (x, cost_named(name).text(x)) for name, x in score.costs.items()},
    }


def _leads(column: Column) -> list[list[Any]]:
    """For each pair of the scores with an estimate, in order: the side or doubt, and the gap.

    Where capacity ranks them, the difference in recall follows, as `memarch compare` gives it.
    """

    def rounded(estimate: Estimate, decimals: int) -> list[float | None]:
        return [None if value is None else round(value, decimals) for value in estimate]

    leads = []
    for first, second in combinations([s for s in column.standings if s.recall], 2):
        estimate, _, side, doubt = column.lead(first, second)
        lead: list[Any] = [doubt or side]
        if estimate and column.by_capacity:
            recall = recall_difference(column.samples[first.series], column.samples[second.series])
            lead += [rounded(estimate, 6), rounded(recall, 3)]
        elif estimate:
            lead.append(rounded(estimate, 3))
        leads.append(lead)
    return leads

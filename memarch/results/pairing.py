"""The difference between two layers' scores, seed by seed. Ranks, compare and the page share it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memarch.results.failures import at_extreme, doubt, failed_replies
from memarch.results.panels import Row, at_chance
from memarch.results.statistics import (
    FEW_PROBLEMS,
    Estimate,
    cell_p_values,
    discoveries,
    have_spread,
    paired_difference,
    paired_over_problems,
    student,
    unpaired_difference,
)
from memarch.tasks import headlines


@dataclass(frozen=True, eq=False)
class Sample:
    """One layer's scored rows. Every seed has one for each of the same cells."""

    rows: dict[int, list[Row]]

    @cached_property
    def means(self) -> dict[int, float]:
        return {seed: fmean(row["accuracy"] for row in rows) for seed, rows in self.rows.items()}

    @cached_property
    def at_chance(self) -> bool:
        return at_chance(zip(*self.rows.values(), strict=True))

    @cached_property
    def queries(self) -> list[int]:
        """For each cell, the fewest that any seed was asked."""
        return [
            min(row["queries"] for row in cell) for cell in zip(*self.rows.values(), strict=True)
        ]

    @cached_property
    def capacities(self) -> dict[int, float]:
        return {seed: headlines.capacity(rows)["capacity"] for seed, rows in self.rows.items()}

    @cached_property
    def episodes(self) -> dict[int, NDArray[np.float64]]:
        """Averaged over cells, which keeps the units independent where cells share episodes.

        Empty for the atlas, which keeps no episodes, and where cells hold different numbers.
        """
        scores = {seed: [row.get("episodes", ()) for row in own] for seed, own in self.rows.items()}
        if any(not own[0] or len(set(map(len, own))) > 1 for own in scores.values()):
            return {}
        return {seed: np.mean(own, axis=0) for seed, own in scores.items()}

    @cached_property
    def has_failures(self) -> bool:
        return any(failed_replies(row) for rows in self.rows.values() for row in rows)

    @cached_property
    def extremes(self) -> list["Sample"]:
        """With the lowest scores that its failed replies allow, and with the highest."""
        return [
            Sample(
                {seed: [at_extreme(row, highest) for row in own] for seed, own in self.rows.items()}
            )
            for highest in (False, True)
        ]

    def draw(self, seed: int) -> tuple[object, ...]:
        """What must be equal for a seed to have given two layers the same episodes."""
        first = self.rows[seed][0]
        return first.get("scale"), first["device"], len(self.episodes[seed])

    def accuracies(self, seeds: Iterable[int]) -> NDArray[np.float64]:
        return np.array([[row["accuracy"] for row in self.rows[seed]] for seed in seeds], float)


def shared_seeds(first: Sample, second: Sample) -> list[int]:
    return sorted(first.rows.keys() & second.rows.keys())


def recall_difference(first: Sample, second: Sample) -> Estimate:
    """First minus second, over their shared seeds; over episodes if the seeds have no spread."""
    seeds = shared_seeds(first, second)
    gaps = [first.means[seed] - second.means[seed] for seed in seeds]
    if have_spread(gaps):
        return student(gaps).within(-1, 1)
    if not (first.episodes and second.episodes):
        return Estimate(fmean(gaps))
    if _is_bootstrapped(first, second):
        return _resampled(*(tuple(side.episodes[seeds[0]]) for side in (first, second)))
    a, b = ([side.episodes[seed] for seed in seeds] for side in (first, second))
    alike = all(first.draw(seed) == second.draw(seed) for seed in seeds)
    if alike and len(set(map(len, a))) == 1:
        return paired_difference(np.array(a) - np.array(b))
    return unpaired_difference(np.concatenate(a), np.concatenate(b))


def failure_doubt(first: Sample, second: Sample) -> str:
    """What to say in place of a verdict that failed replies could change, or else nothing."""
    if not (pairs := _against_and_for(first, second)) or not shared_seeds(first, second):
        return ""
    return doubt(*(recall_difference(*pair).side for pair in [(first, second), *pairs]))


def _against_and_for(first: Sample, second: Sample) -> list[tuple[Sample, Sample]]:
    """The pair with failed replies counted against `first`, then for it. Empty if none failed."""
    if not (first.has_failures or second.has_failures):
        return []
    return list(zip(first.extremes, reversed(second.extremes), strict=True))


def is_resampled(row: Row) -> bool:
    """Graded replies have bootstrap intervals, which every difference between them must match."""
    return "replies" in row


def _is_bootstrapped(first: Sample, second: Sample) -> bool:
    seeds = shared_seeds(first, second)
    if len(seeds) != 1 or not (first.episodes and second.episodes):
        return False
    stored = any(is_resampled(row) for side in (first, second) for row in side.rows[seeds[0]])
    return stored and first.draw(seeds[0]) == second.draw(seeds[0])


def too_few_problems(first: Sample, second: Sample) -> bool:
    """Whether their difference's interval is too narrow to show a lead."""
    return _is_bootstrapped(first, second) and min(first.queries) < FEW_PROBLEMS


@lru_cache(maxsize=1024)
def _resampled(first: tuple[float, ...], second: tuple[float, ...]) -> Estimate:
    # Scores are stored to five decimals, so thirds that cancel would leave an end above zero.
    mean, *ends = paired_over_problems(first, second)
    return Estimate(mean, *(end if end is None or abs(end) > 1e-5 else 0.0 for end in ends))


def capacity_difference(first: Sample, second: Sample) -> Estimate:
    """The logarithm of the ratio, on the scale of log(1 + x) that a capacity's interval has."""
    gaps = [
        math.log1p(first.capacities[seed]) - math.log1p(second.capacities[seed])
        for seed in shared_seeds(first, second)
    ]
    return student(gaps)


class CellDifference(NamedTuple):
    first: float
    second: float
    p_value: float | None
    clear: bool
    """Whether the difference survives testing all the cells. With one seed, none is tested."""
    doubt: str = ""
    """What to say in place of a verdict that failed replies could change."""

    @property
    def side(self) -> int:
        return self.clear * (1 if self.first > self.second else -1)


def cell_differences(first: Sample, second: Sample) -> list[CellDifference]:
    """A cell is clear only if it stays so, in the same direction, however failed replies count."""
    cells = _tested(first, second)
    extremes = [_tested(*pair) for pair in _against_and_for(first, second)]
    for index, (least, most) in enumerate(zip(*extremes, strict=True)):
        if said := doubt(cells[index].side, least.side, most.side):
            cells[index] = cells[index]._replace(clear=False, doubt=said)
    return cells


def _tested(first: Sample, second: Sample) -> list[CellDifference]:
    seeds = shared_seeds(first, second)
    a, b = first.accuracies(seeds), second.accuracies(seeds)
    means = a.mean(0).tolist(), b.mean(0).tolist()
    if len(seeds) == 1:
        return [CellDifference(*pair, None, False) for pair in zip(*means, strict=True)]
    p_values = cell_p_values(a, b, np.minimum(first.queries, second.queries))
    tests = p_values.tolist(), discoveries(p_values).tolist()
    return [CellDifference(*cell) for cell in zip(*means, *tests, strict=True)]

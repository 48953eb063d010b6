"""The difference between two layers' scores, seed by seed. Ranks, compare and the page share it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memarch.results.panels import Row, at_chance
from memarch.results.statistics import (
    Estimate,
    cell_p_values,
    difference_by_seed,
    discoveries,
    have_spread,
    paired_difference,
    student,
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
    a, b = ([side.episodes[seed] for seed in seeds] for side in (first, second))
    alike = all(first.draw(seed) == second.draw(seed) for seed in seeds)
    if alike and len(set(map(len, a))) == 1:
        return paired_difference(np.array(a) - np.array(b))
    return difference_by_seed(a, b)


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


def cell_differences(first: Sample, second: Sample) -> list[CellDifference]:
    seeds = shared_seeds(first, second)
    a, b = first.accuracies(seeds), second.accuracies(seeds)
    means = a.mean(0).tolist(), b.mean(0).tolist()
    if len(seeds) == 1:
        return [CellDifference(*pair, None, False) for pair in zip(*means, strict=True)]
    p_values = cell_p_values(a, b, np.minimum(first.queries, second.queries))
    tests = p_values.tolist(), discoveries(p_values).tolist()
    return [CellDifference(*cell) for cell in zip(*means, *tests, strict=True)]

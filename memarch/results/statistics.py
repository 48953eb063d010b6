"""Intervals, and the figures that sum up a curve. Nothing here knows about records."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr, stdtr, stdtrit

TAIL = 0.025
ROUNDING = 2e-6
"""Accuracies are stored to six decimals."""
PROBLEM_RESAMPLES = 20_000
SEED_SPREAD = 0.05
"""Seeds disagree when they lie further apart than this plus what sampling explains."""
FEW_PROBLEMS = 10
"""With fewer, an interval over problems is far too narrow: two lucky problems give [1, 1]."""


class Estimate(NamedTuple):
    mean: float
    low: float | None = None
    high: float | None = None
    """One seed gives no interval."""

    def text(self, sign: str = "") -> str:
        mean = f"{self.mean:{sign}.3f}"
        return mean if self.low is None else f"{mean} [{self.low:{sign}.3f}, {self.high:{sign}.3f}]"

    def within(self, least: float, most: float) -> "Estimate":
        if self.low is None or self.high is None:
            return self
        return Estimate(self.mean, max(self.low, float(least)), min(self.high, float(most)))

    @property
    def side(self) -> int:
        """1 if the whole interval is above zero, -1 if it is below, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return 1 if self.low > 0 else -1 if self.high < 0 else 0


def over_seeds(accuracies: Sequence[float]) -> Estimate:
    """The mean of independent seeds, with its 95% Student-t interval cut to [0, 1]."""
    return student(accuracies).within(0, 1)


def geometric_over_seeds(counts: Sequence[float]) -> Estimate:
    """The same interval for a count, such as a capacity, on the scale of log(1 + x)."""
    logs = np.log1p(counts)
    if len(logs) == 1:
        return Estimate(float(counts[0]))
    half = _t_quantile(len(logs) - 1) * logs.std(ddof=1) / math.sqrt(len(logs))
    return Estimate(*(max(0.0, math.expm1(logs.mean() + side * half)) for side in (0, -1, 1)))


@cache
def _t_quantile(freedom: int) -> float:
    return float(stdtrit(freedom, 1 - TAIL))


def seeds_disagree(accuracies: Sequence[float], queries: int) -> bool:
    mean = sum(accuracies) / len(accuracies)
    sampling = math.sqrt(2 * max(mean * (1 - mean), 0) / queries)
    return max(accuracies) - min(accuracies) > SEED_SPREAD + 4 * sampling


def student(values: Sequence[float]) -> Estimate:
    """The mean of independent values, with its 95% Student-t interval."""
    count = len(values)
    mean = math.fsum(values) / count
    if count == 1:
        return Estimate(mean)
    variance = sum((value - mean) ** 2 for value in values) / (count - 1)
    half = _t_quantile(count - 1) * math.sqrt(variance / count)
    return Estimate(mean, mean - half, mean + half)


def have_spread(means: Sequence[float]) -> bool:
    """One seed, or seeds that tie exactly, say nothing about it. Their episodes still do."""
    return max(means) - min(means) > ROUNDING


def paired_difference(differences: NDArray[np.float64]) -> Estimate:
    """The paired t interval of `[seeds, episodes]` differences, over seeds if those differ."""
    means = differences.mean(1).tolist()
    return student(means if have_spread(means) else differences.ravel().tolist()).within(-1, 1)


def unpaired_difference(first: NDArray[np.float64], second: NDArray[np.float64]) -> Estimate:
    """For scores on different episodes: a t interval, with the smaller sample's freedom."""
    mean = float(first.mean() - second.mean())
    if not (freedom := min(len(first), len(second)) - 1):
        return Estimate(mean)
    half = _t_quantile(freedom) * math.sqrt(sum(s.var(ddof=1) / len(s) for s in (first, second)))
    return Estimate(mean, mean - half, mean + half).within(-1, 1)


def cell_p_values(
    first: NDArray[np.float64], second: NDArray[np.float64], queries: NDArray[np.float64]
) -> NDArray[np.float64]:
    """A paired t test over seeds for each cell of two `[seeds, cells]` accuracies.

    A few seeds often agree by luck, so their variance is never taken to be less than what drawing
    `queries` questions explains. One more right and one more wrong answer keep that above zero.
    """
    seeds, gaps = len(first), first - second
    shares = ((side.mean(0) * queries + 1) / (queries + 2) for side in (first, second))
    variance = np.maximum(gaps.var(0, ddof=1), sum(p * (1 - p) for p in shares) / queries)
    return 2 * stdtr(seeds - 1, -np.abs(gaps.mean(0)) / np.sqrt(variance / seeds))


def discoveries(p_values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Benjamini and Hochberg's rule: of those it picks, at most 5% are expected to be false."""
    rising = np.sort(p_values)
    passed = rising[rising <= 2 * TAIL * np.arange(1, len(rising) + 1) / len(rising)]
    return p_values <= passed.max(initial=-1)


def over_problems(scores: Sequence[float]) -> Estimate:
    """The mean of one score for each problem, with its 95% percentile bootstrap interval."""
    from scipy.stats import bootstrap  # slow to import, and a sweep's workers never need it

    values = np.asarray(scores, dtype=float)
    if len(values) < 2:
        return Estimate(_rounded(values.mean()))
    low, high = bootstrap(
        (values,),
        np.mean,
        n_resamples=PROBLEM_RESAMPLES,
        batch=max(2**22 // len(values), 1),
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(_rounded(values.mean()), _rounded(low), _rounded(high))


def _rounded(value: float) -> float:
    """Without rounding, thirds that cancel leave 1e-17, which would count as above zero."""
    return round(float(value), 6) + 0.0


def paired_over_problems(first: Sequence[float], second: Sequence[float]) -> Estimate:
    return over_problems([a - b for a, b in zip(first, second, strict=True)])


def verdict(difference: Estimate, problems: int) -> str:
    """Where a difference over problems lies."""
    if problems < FEW_PROBLEMS or difference.low is None:
        return "too few problems"
    return {1: "above zero", -1: "below zero", 0: "includes zero"}[difference.side]


def share_interval(outcomes: Sequence[bool]) -> Estimate:
    """The share that is true, with Wilson's 95% interval, which keeps its width at 0 and at 1."""
    from scipy.stats import binomtest

    count, total = sum(outcomes), len(outcomes)
    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return Estimate(count / total, float(low), float(high))


def halving_point(curve: Sequence[tuple[float, float]], chance: float) -> float:
    """Where recall above chance first falls to half of its first value; infinity if never."""
    half = (curve[0][1] + chance) / 2
    for (near, above), (far, below) in pairwise(curve):
        if below <= half:
            share = (above - half) / (above - below)
            return math.expm1((1 - share) * math.log1p(near) + share * math.log1p(far))
    return math.inf


def bits_per_fact(accuracy: float, chance: float) -> float:
    """The least information about a uniform value that this accuracy takes (Fano's inequality)."""
    if accuracy <= chance:
        return 0.0
    return float(rel_entr(accuracy, chance) + rel_entr(1 - accuracy, 1 - chance)) / math.log(2)

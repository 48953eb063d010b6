"""Rank agreement over many tables, with intervals that respect what their pairs share.

A layer that we misjudge spoils its pairs in every table, and a study's tables share their luck. So
each draw of a Bayesian bootstrap weighs layers and studies independently, as in Owen and Eckles
(arXiv 1106.2125), and resamples our seeds. A pair weighs the product of its study's and its two
layers' weights. The interval is for other layers and studies like these.

If every pair were right, every draw would be too. So the lower limit adds one wrong pair, and the
upper one right pair. For independent pairs that makes it Clopper and Pearson's interval.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memarch.results.statistics import TAIL, Estimate

DRAWS = 10_000
Array = NDArray[np.float64]


class Contest(NamedTuple):
    """One table, beside a predictor's scores for its models."""

    study: str
    layers: Sequence[str]
    published: Array
    gap: float
    predicted: Array
    """`[seeds, models]`."""
    counts: Callable[[str, str], bool] = lambda a, b: True
    """Whether a pair of these layers is asked about."""

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Those that are clearly separated, with the better model first."""
        order = np.argsort(-self.published).tolist()
        gaps = (self.published[:, None] - self.published).round(9)
        clear = ((a, b) for a, b in combinations(order, 2) if gaps[a, b] >= self.gap)
        return [(a, b) for a, b in clear if self.counts(self.layers[a], self.layers[b])]


def beats(first: Array, second: Array) -> Array:
    """1 where the first is larger, 0 where it is smaller, and ½ for a tie."""
    return (first > second) + 0.5 * (first == second)


def weighted_spearman(x: Array, y: Array, weights: Array) -> Array:
    """Over the last axis, as if each item came `weights` times. A constant correlates 0."""
    shares = weights / weights.sum(-1, keepdims=True)
    a, b = (
        ((beats(v[..., :, None], v[..., None, :]) - 0.5) * shares[..., None, :]).sum(-1)
        for v in (x, y)
    )
    scale = np.sqrt((shares * a * a).sum(-1) * (shares * b * b).sum(-1))
    return (shares * a * b).sum(-1) / np.where(scale > 0, scale, 1)


class Bootstrap:
    """Its first draw is the data as they are. Predictors of the same tables share its draws."""

    def __init__(self, contests: Sequence[Contest], draws: int = DRAWS, seed: int = 0) -> None:
        random = np.random.default_rng(seed)

        def weights() -> Array:
            return np.append(1, random.exponential(size=draws))

        self.studies = {name: weights() for name in sorted({c.study for c in contests})}
        layers = sorted({name for contest in contests for name in contest.layers})
        self.layers = {name: weights() for name in layers}
        self.uniform = random.random(draws)
        # Layers share a seed's episodes, so they share its count. Drawing one seed fewer than there
        # are gives the mean its whole variance.
        seeds = len(contests[0].predicted)
        counts = random.multinomial(max(seeds - 1, 1), np.full(seeds, 1 / seeds), draws)
        self.seeds = np.vstack([np.ones(seeds), counts])

    def means(self, contest: Contest) -> Array:
        """`[draws, models]`, rounded so that equal scores tie in any order of summation."""
        return (self.seeds @ contest.predicted / self.seeds.sum(1, keepdims=True)).round(9)

    def share(self, contests: Sequence[Contest]) -> Estimate | None:
        """Of the clearly separated pairs, those that are ordered alike."""
        return self._mean(*self._pairs(contests), worst=0)

    def lead(self, ours: Sequence[Contest], theirs: Sequence[Contest]) -> Estimate | None:
        """One predictor's share less another's."""
        (first, weights), (second, _) = self._pairs(ours), self._pairs(theirs)
        return self._mean([a - b for a, b in zip(first, second, strict=True)], weights, worst=-1)

    def spearman(self, contests: Sequence[Contest]) -> Estimate | None:
        """The mean over tables, of which one with n models weighs n − 1: the inverse variance."""
        values, weights = [], []
        for contest in contests:
            own = np.stack([self.layers[name] for name in contest.layers], 1)
            values.append(weighted_spearman(contest.published, self.means(contest), own))
            weights.append(self.studies[contest.study] * (len(contest.layers) - 1))
        return self._mean(values, weights, worst=-1)

    def _pairs(self, contests: Sequence[Contest]) -> tuple[list[Array], list[Array]]:
        values, weights = [], []
        for contest in contests:
            means, own = self.means(contest), [self.layers[name] for name in contest.layers]
            for a, b in contest.pairs:
                values.append(beats(means[:, a], means[:, b]))
                weights.append(self.studies[contest.study] * own[a] * own[b])
        return values, weights

    def _mean(self, values: list[Array], weights: list[Array], worst: int) -> Estimate | None:
        if not values:
            return None
        weight = np.sum(weights, 0)
        means = np.multiply(values, weights).sum(0) / weight
        kept = self.uniform ** (1 / weight[0])  # Beta(n, 1): what n pairs weigh beside one more
        low, high = (kept * means[1:] + (1 - kept) * end for end in (worst, 1))
        limits = np.quantile(low, TAIL), np.quantile(high, 1 - TAIL)
        return Estimate(float(means[0]), *map(float, limits))

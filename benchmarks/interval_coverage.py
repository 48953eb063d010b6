"""How often the 95% intervals hold the truth: python -m benchmarks.interval_coverage."""

import argparse
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from memarch.results.statistics import (
    Estimate,
    cell_p_values,
    discoveries,
    over_seeds,
    paired_difference,
)

QUERIES = 32
TRUE_RECALLS = (0.70, 0.65)
SEED_EFFECTS: dict[str, Callable[[np.random.Generator, int], NDArray[np.float64]]] = {
    "no seed variance": lambda random, seeds: np.zeros(seeds),
    "seeds vary by 0.03": lambda random, seeds: random.normal(0, 0.03, seeds),
    "1 seed in 10 loses 0.3": lambda random, seeds: 0.03 - 0.3 * (random.random(seeds) < 0.1),
}
"""Each has mean zero."""


def coverage(seeds: int, effect: str, trials: int, episodes: int = 128) -> tuple[float, float]:
    """Of a curve's interval and of compare's. Both layers meet the same easy and hard episodes."""

    def holds(estimate: Estimate, truth: float) -> bool:
        _, low, high = estimate
        return low is not None and high is not None and low <= truth <= high

    random, hits = np.random.default_rng(2026), []
    for _ in range(trials):
        ease = random.uniform(-0.1, 0.1, (seeds, episodes))
        first, second = (
            random.binomial(QUERIES, recall + ease + SEED_EFFECTS[effect](random, seeds)[:, None])
            / QUERIES
            for recall in TRUE_RECALLS
        )
        curve = holds(over_seeds(first.mean(1).tolist()), TRUE_RECALLS[0])
        gap = holds(paired_difference(first - second), TRUE_RECALLS[0] - TRUE_RECALLS[1])
        hits.append((curve, gap))
    curves, gaps = np.mean(hits, 0)
    return float(curves), float(gaps)


def cell_errors(seeds: int, gap: float, trials: int) -> tuple[float, float]:
    """The mean share of marked cells that are false, and of differing cells that are marked.

    As for `forgetting`, there are 55 cells of 256 questions. In 20 the layers differ by `gap`.
    A seed moves all of a layer's cells together, by 0.03.
    """
    random, shares = np.random.default_rng(2026), []
    gaps, queries = gap * (np.arange(55) < 20), np.full(55, 256)
    for _ in range(trials):
        first, second = (
            random.binomial(queries, recall + random.normal(0, 0.03, (seeds, 1))) / queries
            for recall in (0.4 + gaps, np.full(55, 0.4))
        )
        marked = discoveries(cell_p_values(first, second, queries))
        shares.append((marked[gaps == 0].sum() / max(marked.sum(), 1), marked[:20].mean()))
    false, found = np.mean(shares, 0)
    return float(false), float(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials, counts = parser.parse_args().trials, (2, 3, 5)
    print("| Curve / compare |", " | ".join(f"{count} seeds" for count in counts), "|")
    for effect in SEED_EFFECTS:
        shares = (coverage(count, effect, trials) for count in counts)
        print(f"| {effect} |", " | ".join(f"{a:.1%} / {b:.1%}" for a, b in shares), "|", flush=True)
    print("| Cells: false / found |", " | ".join(f"{count} seeds" for count in counts), "|")
    for gap in (0, 0.1, 0.3):
        shares = (cell_errors(count, gap, trials) for count in counts)
        print(f"| gap {gap} |", " | ".join(f"{a:.1%} / {b:.1%}" for a, b in shares), "|")


if __name__ == "__main__":
    main()

"""How often the intervals hold the truth, in made-up worlds with the real tables' layout."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.agreement.design import HEADLINE, SEEDS
from benchmarks.agreement.published import Table, tables
from benchmarks.agreement.statistics import Bootstrap, Contest
from memarch.results.statistics import Estimate

DRAWS = 500
GAP = 0.5
"""It separates about three quarters of the pairs."""


class World(NamedTuple):
    """Standard deviations, where the layers' true merit has 1."""

    misjudged: float
    """Our error about a layer, which is the same in every table."""
    luck: float
    """Of a layer in one study. Each table adds half as much again."""
    seeds: float


WORLDS = {
    "nearly right": World(0.2, 0.2, 0.1),
    "misjudged layers": World(1.0, 0.2, 0.1),
    "noisy studies": World(0.2, 1.0, 0.1),
    "noisy seeds": World(0.2, 0.2, 1.5),
    "no relation": World(30, 0.5, 0.5),
}


def simulated(layout: Sequence[Table], world: World, random: np.random.Generator) -> list[Contest]:
    layers = sorted({model.layer for table in layout for model in table.models})
    merit, error = random.normal(size=(2, len(layers)))
    noise = random.normal(size=(len(SEEDS), len(layers)))
    ours = merit + world.misjudged * error + world.seeds * noise
    luck = {table.study: world.luck * random.normal(size=len(layers)) for table in layout}
    contests = []
    for table in layout:
        names = list(dict.fromkeys(model.layer for model in table.models))
        at = [layers.index(name) for name in names]
        theirs = (merit + luck[table.study])[at] + world.luck / 2 * random.normal(size=len(at))
        contests.append(Contest(table.study, names, theirs, GAP, ours[:, at]))
    return contests


class Coverage(NamedTuple):
    truth: float
    held: float
    width: float

    def __str__(self) -> str:
        return f"{self.truth:5.2f}, held by {self.held:.3f} of intervals {self.width:.2f} wide"


def coverage(layout: Sequence[Table], world: World, trials: int) -> dict[str, Coverage]:
    """The truth is the mean of the trials' estimates, each on new layers, studies and seeds."""
    random = np.random.default_rng(0)
    found: dict[str, list[Estimate | None]] = {"share": [], "Spearman": []}
    for trial in range(trials):
        contests = simulated(layout, world, random)
        bootstrap = Bootstrap(contests, DRAWS, trial + 1)
        found["share"].append(bootstrap.share(contests))
        found["Spearman"].append(bootstrap.spearman(contests))
    summaries = {}
    for name, estimates in found.items():
        mean, low, high = np.array([estimate for estimate in estimates if estimate]).T
        held = np.mean((low <= mean.mean()) & (mean.mean() <= high))
        summaries[name] = Coverage(mean.mean(), float(held), np.mean(high - low))
    return summaries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    if trials < 2:
        parser.error("--trials must be at least 2")
    measures = [prediction.measure for prediction in HEADLINE]
    for title, chosen in {"headline": measures, measures[-1]: measures[-1:]}.items():
        layout = [table for table in tables() if table.measure in chosen]
        for name, world in WORLDS.items():
            for statistic, found in coverage(layout, world, trials).items():
                print(f"{title:17} {name:17} {statistic:9} {found}")


if __name__ == "__main__":
    main()

"""Score one cell at long delays, each in a fresh process, and print its time and peak memory."""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import NamedTuple

import torch

from memarch.layers.registry import layer_class
from memarch.tasks.recall import Recall
from memarch.training.footprint import CPU, state_profile
from memarch.training.scoring import Scorer
from memarch.training.settings import ScoreSettings
from memarch.training.setup import Setup

DELAYS = (2**16, 2**18, 2**20)
LAYERS = ("gated_deltanet", "attention")
SIZE, EPISODES = 32, 2


class Figures(NamedTuple):
    seconds: float
    peak_mib: float
    state_bytes: int


def score(layer: str, delay: int) -> Figures:
    torch.set_num_threads(1)
    task = Recall(phases=4)
    setup = Setup(layer=layer_class(layer), task=task, score=ScoreSettings(EPISODES))
    model = setup.build_model(SIZE, {})
    scorer = Scorer(model, setup, task, state_profile(model, task), CPU)
    scorer.score([{"delay": 0, "interference": 0}])  # the first call loads the kernels
    start = time.process_time()
    [row] = scorer.score([{"delay": delay, "interference": 0}])
    seconds = time.process_time() - start
    if isinstance(row, Exception):
        raise row
    if row["status"] != "ok":
        raise RuntimeError(f"delay {delay} is {row['status']}: {row['reason']}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, KiB on Linux
    return Figures(
        seconds, peak / 2 ** (20 if sys.platform == "darwin" else 10), row["state_bytes"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("delays", nargs="*", type=int, default=DELAYS)
    delays = parser.parse_args().delays
    if min(delays) < 1:
        parser.error(f"delays must be at least 1, got {min(delays)}")
    print(f"Untrained layers of size {SIZE}, {EPISODES} episodes, CPU time on one thread.\n")
    print("| layer | delay | seconds | µs an event | peak RSS, MiB | state bytes |")
    print("| --- " * 6 + "|")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for layer, delay in product(LAYERS, delays):
            seconds, peak, held = pool.submit(score, layer, delay).result()
            each = 1e6 * seconds / (delay * EPISODES)
            figures = f"{delay:,} | {seconds:.2f} | {each:.2f} | {peak:.0f} | {held:,}"
            print(f"| {layer} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

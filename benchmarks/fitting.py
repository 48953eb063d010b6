"""Fit each layer to a large budget as a job does, and print its size and the CPU time taken."""

import argparse
import time

import torch

from memarch.layers.registry import BUILT_IN, layer_class
from memarch.sweep.job import JobSpec
from memarch.sweep.kinds.layer import LayerJob
from memarch.sweep.machine import tune_process
from memarch.training.budget import Infeasible, fit_size
from memarch.training.sharing import divided


def fit(layer: str, budget: str) -> str:
    settings = {"layer": {"name": layer}, "budget": budget}
    job = JobSpec.of("layer", settings | {"format": layer_class(layer).card.formats[0]}).open()
    assert isinstance(job, LayerJob)
    *_, task = job.setup.cells_by_task()
    try:
        return f"{fit_size(job.setup, task, divided(job.setup, task, {})).size:,}"
    except Infeasible:
        return "infeasible"


def main() -> None:
    layers = [name for name in BUILT_IN if not layer_class(name).needs_gpu]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fitting", description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=layers, default=layers, metavar="LAYER")
    parser.add_argument("--budget", default="1MiB")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tune_process()
    print(f"Fitting to {options.budget} on `task=recall`, CPU time on one thread.\n")
    print("| layer | size | seconds |\n" + "| --- " * 3 + "|")
    for layer in options.layers:
        start = time.process_time()
        size = fit(layer, options.budget)
        print(f"| {layer} | {size} | {time.process_time() - start:.1f} |", flush=True)


if __name__ == "__main__":
    main()

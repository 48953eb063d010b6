"""Count what the quick sweep would ask of a GPU: ops, launches and compilations. It needs none."""

import argparse
import contextlib
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.dry_run import DryRun, OpCounter, dry_run
from memarch.sweep.compose import composing
from memarch.sweep.job import JobSpec
from memarch.training.runner import run_job
from memarch.training.step import Stepper

STEPS = 16


def quick_sweep(*overrides: str) -> list[JobSpec]:
    """Its jobs of one seed, at their full load from the first step. Seeds share every binary."""
    given = ["+experiment=quick", "seed=0", "device=cpu", "backend=triton", "train.ramp=false"]
    with composing() as composer:
        return composer.sweep(composer.parse([*given, *overrides], False, True), True)[0]


def run_spec(spec: JobSpec) -> None:
    job: Any = spec.open()
    if failure := run_job(job.setup, torch.device("cpu")).traceback:
        raise RuntimeError(f"{job.name} failed:\n{failure}")


@contextlib.contextmanager
def counting_steps(run: DryRun) -> Iterator[list[tuple[int, int]]]:
    """PyTorch's ops and our launches in each step: the loss, its gradients and the optimiser."""
    counts, update = list[tuple[int, int]](), Stepper.update

    def counted(*arguments: Any) -> Any:
        before = run.launched.total()
        with OpCounter() as ops:
            loss = update(*arguments)
        counts.append((ops.count, run.launched.total() - before))
        return loss

    with mock.patch.object(Stepper, "update", counted):
        yield counts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="of each job (%(default)s)")
    parser.add_argument("overrides", nargs="*", help="as for memarch run")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Job | PyTorch ops a step | Our launches a step | New compilations |")
    print("| --- | --- | --- | --- |")
    with dry_run() as run:
        for spec in quick_sweep(f"train.steps={options.steps}", *options.overrides):
            before = len(run.checked | run.unchecked)
            with counting_steps(run) as steps:
                run_spec(spec)
            ops, launches = (statistics.median_low(column) for column in zip(*steps, strict=True))
            new = len(run.checked | run.unchecked) - before
            print(f"| {spec.open().name} | {ops} | {launches} | {new} |", flush=True)
    kernels = Counter(binary.kernel for binary in run.checked | run.unchecked)
    print(f"\n{kernels.total()} compilations, parity checks included: {dict(kernels)}")
    print(f"{len(run.launched)} are launched by jobs, {len(run.unchecked)} of them unchecked")


if __name__ == "__main__":
    main()

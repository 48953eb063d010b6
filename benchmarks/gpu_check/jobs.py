"""One default job of each family, through its JobSpec."""

import contextlib
import io
import logging
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.ledger import Ledger, Result
from benchmarks.gpu_check.worker import work
from memarch.layers.registry import layer_class
from memarch.sweep.job import JobSpec
from memarch.sweep.machine import tune_process
from memarch.training import graphs
from memarch.training.runner import Outcome, run_job

LAYERS = (
    *("gated_deltanet", "ttt_linear", "sliding_window", "knn", "mamba", "moe"),
    *("gla", "head_hybrid", "mom", "memorizing", "product_key", "knn_lm"),
)
"""The first six launch every kernel between them."""
TIMED_LAYER = LAYERS[0]
JOBS_A_WORKER = 2
WARM_UP_STEPS = 4


def families(ledger: Ledger, device: str, size: str) -> None:
    """`size` is "full", "tiny", or "interpreted": tiny, with one job on the Triton kernels."""
    tune_process()
    work(ledger, {layer: partial(timed_job, layer, 0, device, size) for layer in LAYERS})


def seeds(ledger: Ledger, device: str, size: str, workers: str) -> None:
    tune_process()
    count = JOBS_A_WORKER * int(workers)
    job = partial(timed_job, TIMED_LAYER, device=device, size=size)
    work(ledger, {f"{TIMED_LAYER} seed={n}": partial(job, n) for n in range(count)})


def timed_job(layer: str, seed: int, device: str, size: str) -> Result:
    settings = {"layer": layer, "seed": seed} | (_short(layer, 1) if size != "full" else {})
    if size == "interpreted" and layer == TIMED_LAYER:
        settings["backend"] = "triton"
    with warnings.catch_warnings():
        # Or a wrong kernel would be passed over, and the job would look well.
        warnings.filterwarnings("error", ".*auto skips triton")
        warm_up_seconds = _warm_up(layer, device, size)
        began, cpu_began = time.time(), time.process_time()
        with _logged(graphs.log) as why_eager:
            outcome = _run(settings, device)
        ended, cpu_ended = time.time(), time.process_time()
    counts = Counter[str]()
    for training in outcome.trainings:  # an offline layer has one for each size of table
        counts.update(training["graphs"], steps=training["step"])
    rows = [row for row in outcome.rows if row["status"] == "ok" and not row["extrapolated"]]
    return {
        "family": layer_class(layer).card.family,
        "statuses": "+".join(sorted({row["status"] for row in outcome.rows})),
        "accuracy": statistics.fmean(row["accuracy"] for row in rows) if rows else None,
        "backend": rows[0]["backend"] if rows else "",
        "seconds": ended - began if device == "cuda" else cpu_ended - cpu_began,
        "warm_up_seconds": warm_up_seconds,
        "span": [began, ended],
        "why_eager": "\n".join(dict.fromkeys(why_eager.getvalue().splitlines())),
        **counts,
    }


@contextlib.contextmanager
def _logged(log: logging.Logger) -> Iterator[io.StringIO]:
    level, handler = log.level, logging.StreamHandler(text := io.StringIO())
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield text
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@cache
def _warm_up(layer: str, device: str, size: str) -> float:
    """Compile and check the kernels, which a sweep does once for many jobs."""
    began = time.time()
    _run({"layer": layer} | _short(layer, WARM_UP_STEPS if size == "full" else 0), device)
    return time.time() - began


def _short(layer: str, steps: int) -> dict[str, Any]:
    train = {"steps": steps, "batch": 2, "ramp": False}  # a rung's batch is 16 times as large
    settings = {"train": train, "score": {"episodes": 2}, "interference": [0, 8]}
    if layer_class(layer).card.update == "offline":
        return settings
    task = {"name": "recall", "train_delay": 8, "train_interference": 8, "phases": 2}
    return settings | {"task": task, "delay": [1]}


def _run(settings: dict[str, Any], device: str) -> Outcome:
    """With no record and no checkpoint, which would need more packages."""
    if layer_class(settings["layer"]).card.update == "offline":
        settings = settings | {"budget": "128KiB"}
    job: Any = JobSpec.of("layer", settings | {"device": device, "out": Path()}).open()
    torch.set_num_threads(1)
    outcome = run_job(job.setup, torch.device(device))
    if outcome.traceback:
        raise RuntimeError(f"the job failed:\n{outcome.traceback}")
    return outcome

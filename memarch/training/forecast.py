"""What a job will be before it runs: its fitted size, its bytes and parameters, and its time.

The time is that of a layer that learns from its first step, so a job that resumes or never leaves
the first rung may be far quicker. The further training of `edit` and `conversion` is left out.
`python -m benchmarks.forecast_error` sets the estimate beside a real job.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import torch

from memarch.layers.state import store_bytes
from memarch.model.backbone import Backbone
from memarch.tasks.answering import predict, whole_stream
from memarch.tasks.base import Task
from memarch.tasks.episode import Episode
from memarch.training.budget import Fit, Infeasible
from memarch.training.footprint import hardest_episode
from memarch.training.generators import CPU, keeping_random_state
from memarch.training.limits import check_settings_fit, memory_of
from memarch.training.scoring import largest_batch, passes, scoring_draws
from memarch.training.search import fitting_shapes
from memarch.training.setup import Setup
from memarch.training.step import Stepper
from memarch.training.trainer import VALIDATION_BATCH, VALIDATION_BATCHES

FEWEST_STEPS = 20
"""Timing a shorter job would take a good part of the job's own time."""
SAMPLED_EPISODES = 48
ENOUGH_SECONDS, MOST_CALLS = 0.1, 10
PIECES = (64, 256, 1024)
"""Tokens that are written at once to time the scoring. A slow layer stops at a short piece."""
CONTEXT_BYTES = 2**30
"""An allowance for what CUDA itself takes in each process, which PyTorch does not count."""
HEADROOM = 3
"""Graphs keep a second copy of a step's memory, and other shapes and cells are not measured."""


@dataclass(frozen=True)
class Forecast:
    """Of the first shape that fits."""

    size: int
    bytes: int
    parameters: int
    seconds: float | None = None
    pilot_seconds: float = 0.0
    """Spent once for all seeds."""
    per_gpu: int = 1
    """How many such jobs the GPU's free memory holds."""


def forecast(setup: Setup, device: torch.device | None) -> Forecast | str:
    """Or the status of a job that trains nothing. `device` is None for another machine."""
    if setup.why_not_applicable():
        return "not_applicable"
    *_, task = tasks = setup.cells_by_task()
    with keeping_random_state():
        check_settings_fit(setup, task, memory_of(device or CPU))
        try:
            shape, fit = next(fitting_shapes(setup, task))
        except Infeasible:
            return "infeasible"
        model = setup.build_model(fit.size, shape, None if device else "torch")
        model.to(device or model.device)
        task.prepare_model(model)
        held = store_bytes(model.memories) if model.offline else fit.profile.peaks[-1]
        counts = fit.size, held, sum(p.numel() for p in model.memories.parameters())
        if device is None or setup.train.steps < FEWEST_STEPS:
            return Forecast(*counts)
        step, validation = _training_seconds(model, setup, task)
        scoring = _scoring_seconds(model, setup, task)
        per_gpu = _jobs_per_gpu(model, setup, task, fit) if device.type == "cuda" else 1

    shapes, rates = len(setup.candidate_shapes()), len(set(setup.search.lr)) or 1
    in_full, pilots = shapes * rates, 0
    if setup.search.pilot:
        in_full, pilots = min(2, in_full), shapes + rates - 1  # the default, and their choice
    own = in_full * (setup.train.steps * step + validation) + scoring
    shared = pilots * (setup.search.pilot * step + validation)
    return Forecast(*counts, len(tasks) * own, len(tasks) * shared, per_gpu)


def _jobs_per_gpu(model: Backbone, setup: Setup, task: Task, fit: Fit) -> int:
    """From the longest training step, and from that stream at the batch size of scoring."""
    torch.cuda.reset_peak_memory_stats()
    loss = task.training_loss(model.train(), hardest_episode(task, setup.train.batch, model.device))
    if loss.requires_grad:
        loss.backward()
    batch, trained = largest_batch(setup, task), max(1, task.length(task.hardest_cell()))
    with torch.no_grad():
        predict(model.eval(), hardest_episode(task, batch, model.device))
    longest = max(task.length(cell) for cell in setup.cells_by_task()[task])
    grown = 0 if setup.budget else batch * fit.profile.peaks[-1] * longest // trained
    needed = CONTEXT_BYTES + HEADROOM * (torch.cuda.max_memory_allocated() + grown)
    torch.cuda.empty_cache()
    return max(1, torch.cuda.mem_get_info()[0] // needed)


def _training_seconds(model: Backbone, setup: Setup, task: Task) -> tuple[float, float]:
    """Of a mean step, and of a run's two validations. Drawing the episodes counts too."""

    def episode(stage: Task, index: int, batch: int = setup.train.batch) -> Episode:
        return stage.training_episode("train", 0, index, batch, model.device)

    lengths = [
        sum(p.shape[1] for p in episode(task, n, 1).pieces()) for n in range(SAMPLED_EPISODES)
    ]
    mean = statistics.fmean(lengths)
    typical = min(range(SAMPLED_EPISODES), key=lambda n: abs(lengths[n] - mean))
    step = 0.0
    if any(p.requires_grad for p in model.parameters()):
        stepper = Stepper(
            model.train(), setup.train, model.device, partial(task.training_loss, model)
        )
        step = _timed(lambda: stepper(episode(task, typical), 0.0), model.device)
    with torch.no_grad():
        batch = _timed(
            lambda: predict(model.eval(), episode(task, typical, VALIDATION_BATCH)), model.device
        )
    return step, 2 * VALIDATION_BATCHES * batch


@torch.no_grad()
def _scoring_seconds(model: Backbone, setup: Setup, task: Task) -> float:
    """The events of all the scored streams, at the pace of writing one piece."""
    if model.offline:
        return 0.0
    longest = [max(map(task.length, own)) for own in passes(task, setup.cells_by_task()[task])]
    batches = len([*scoring_draws(setup, task, {}, model.device)])
    stream = whole_stream(model, hardest_episode(task, largest_batch(setup, task), model.device))
    tokens_per_event = task.event_tokens() if model.spelled else 1
    for tokens in PIECES:
        ids = stream[:, torch.arange(tokens, device=model.device) % stream.shape[1]]
        seconds = _timed(partial(model.eval().write, ids, None), model.device)
        if seconds > ENOUGH_SECONDS / 4 or tokens >= tokens_per_event * max(longest):
            break
    return batches * sum(longest) * tokens_per_event * seconds / tokens


def _timed(call: Callable[[], object], device: torch.device) -> float:
    """The mean of a few calls, after one that may compile or check a kernel."""
    ends: list[float] = []
    while len(ends) < 2 or (ends[-1] - ends[0] < ENOUGH_SECONDS and len(ends) <= MOST_CALLS):
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        ends.append(perf_counter())
    return (ends[-1] - ends[0]) / (len(ends) - 1)

"""Refusing, before any training, a job that this machine cannot run."""

import math

import torch
from torch import Tensor

from memarch.errors import UsageError
from memarch.layers.registry import default_size
from memarch.layers.state import state_bytes, store_bytes
from memarch.model.backbone import Backbone
from memarch.tasks.answering import token_pieces
from memarch.tasks.base import Task
from memarch.training.footprint import hardest_episode, held_bytes
from memarch.training.scoring import largest_batch
from memarch.training.setup import Setup, Shape
from memarch.units import format_bytes

COPIES_OF_WEIGHTS = 4  # the weights, their gradients and Adam's two moments
COPIES_OF_STATE = 3  # before a write, after it, and its gradient
COPIES_OF_STREAM = 3  # the embedding, its normalised form and a projection
TRUSTED_TREND = 2**22
"""Beyond this many bytes, growth between two sizes is a fair guide to larger ones."""


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    import psutil  # late: scripts/gpu-check runs jobs without it

    return psutil.virtual_memory().total


def check_settings_fit(setup: Setup, task: Task, available: int) -> None:
    """Lower bounds from the settings alone, so that measuring is itself safe."""
    positions = task.length(task.hardest_cell()) + task.queries_per_episode()
    stream = COPIES_OF_STREAM * setup.train.batch * positions * setup.model.d_model * 4
    _require(stream, available, "train.batch, model.d_model or the training range")
    if setup.size is None and setup.budget is not None:
        copies = COPIES_OF_WEIGHTS if setup.offline else COPIES_OF_STATE * setup.train.batch
        _require(copies * setup.budget, available, "budget or train.batch")
    size, before = default_size(setup.layer), 0
    while setup.size is not None and size < setup.size:
        now = _weights_and_state(setup, setup.build_model(size, {}, "torch"), task)
        if before > TRUSTED_TREND:
            projected = now * (now / before) ** math.log2(setup.size / size)
            _require(projected, available, "layer.size or train.batch")
        size, before = 2 * size, now


def check_model_fits(setup: Setup, task: Task, size: int, shape: Shape, available: int) -> None:
    """Measure one episode's activations, and scale them to the batch and the longest cell."""
    model = setup.build_model(size, shape, "torch")
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    resident = _weights_and_state(setup, model, task)
    try:
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            task.training_loss(model, hardest_episode(task, 1, model.device))
    except RuntimeError as error:
        # A layer that uses torch.func cannot run under the hooks. The count is a lower bound.
        if "saved tensor hooks" not in str(error):
            raise
    _require(resident + setup.train.batch * sum(saved.values()), available, "budget or train.batch")

    trained = task.length(task.hardest_cell())
    longest = max(task.length(cell) for cell in setup.cells())
    if setup.budget is None and longest > trained > 1:
        stream = next(token_pieces(model, hardest_episode(task, 1, model.device)))
        growth = _growth(model, stream) / min(trained, stream.shape[1])
        batch = largest_batch(setup, task)
        _require(2 * batch * growth * longest, available, "delay or score.episodes")


@torch.no_grad()
def _growth(model: Backbone, stream: Tensor) -> int:
    once = model.write(stream, None)
    return max(0, state_bytes(model.write(stream, once)) - state_bytes(once))


def _weights_and_state(setup: Setup, model: Backbone, task: Task) -> int:
    held = held_bytes(model, task)
    states = 0 if setup.offline else COPIES_OF_STATE * setup.train.batch * held
    return COPIES_OF_WEIGHTS * store_bytes(model) + states


def _require(needed: float, available: int, knobs: str) -> None:
    if needed > available:
        raise UsageError(
            f"this job needs about {format_bytes(needed)} of memory and the device has "
            f"{format_bytes(available)}; lower {knobs}"
        )

"""Short summaries of what a layer computes and of what a task generates.

They are kept in a record, to tell later whether the job would still come out the same.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from memarch.digests import digest
from memarch.errors import UsageError
from memarch.layers.registry import default_size
from memarch.layers.state import state_bytes, store_bytes
from memarch.model.backbone import Backbone
from memarch.tasks.answering import predict
from memarch.tasks.base import Task
from memarch.tasks.episode import Cell, Draw
from memarch.training.footprint import hardest_episode
from memarch.training.generators import keeping_random_state
from memarch.training.limits import check_settings_fit
from memarch.training.setup import Setup

BATCH = 2
NOISE = 0.05
MOST_BYTES = 2**28
"""Fixed, so that whether a job is probed does not depend on the machine that plans it."""
MOST_GRADIENTS = 60
TRAINING_CELLS = 8


def behaviour(setup: Setup) -> list[list[float]]:
    """What seed 0's untrained model gives on one episode; empty if too big or not for the CPU.

    Each entry is [norm, random projection]: of the logits, the training loss, the bytes held, and
    the gradient of each of the memory's parameters.
    """
    if setup.layer.needs_gpu or setup.why_not_applicable():
        return []
    with keeping_random_state(), _one_thread(), torch.inference_mode(False), torch.enable_grad():
        setup = replace(setup, seed=0, budget=None, train=replace(setup.train, batch=BATCH))
        try:
            check_settings_fit(setup, setup.layer_task, MOST_BYTES)
        except UsageError:  # the job's own check refuses it, unless it runs on a bigger machine
            return []
        model = setup.build_model(setup.size or default_size(setup.layer), {}, "torch")
        _perturb(model)
        return [_summary(values) for values in _observations(model, setup.layer_task)]


@torch.no_grad()
def _perturb(model: Backbone) -> None:
    """A gate that starts at zero would hide everything behind it."""
    draw = Draw("probe", "weights")
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.add_(NOISE * (2 * draw.uniform(parameter.numel()) - 1).view(parameter.shape))


def _observations(model: Backbone, task: Task) -> list[Tensor]:
    episode, held = replace(hardest_episode(task, BATCH), rest=None), [0]
    task.prepare_model(model.eval())
    with torch.no_grad():
        logits = predict(model, episode, observe=lambda state: held.append(state_bytes(state)))
    count = store_bytes(model.memories) if model.offline else max(held)
    # As binary digits: one byte more then shows, and a large count does not dwarf other entries.
    bits = torch.tensor([count >> place & 1 for place in range(64)])
    loss = task.training_loss(model.train(), episode)
    if loss.requires_grad:
        loss.backward()
    gradients = [
        (torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten()
        for p in model.memories.parameters()
        if p.requires_grad
    ]
    groups = min(len(gradients), MOST_GRADIENTS)
    return [logits, loss, bits, *(torch.cat(gradients[n::groups]) for n in range(groups))]


def _summary(values: Tensor) -> list[float]:
    values = values.detach().flatten()
    values = torch.view_as_real(values).flatten() if values.is_complex() else values
    values = values.double().nan_to_num(nan=0.5, posinf=1.5, neginf=-1.5).clamp(-1e100, 1e100)
    direction = 2 * Draw("probe", "direction").uniform(len(values)).double() - 1
    return [float(values.norm()), float(values @ direction)]


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The order of a sum, and so its rounding, depends on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def episodes_digest(task: Task) -> str:
    """Of the vocabulary, and of episodes from the training range and the default grid."""
    axes = task.axes()
    grid: list[Cell] = [
        dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())
    ]
    draws = [Draw("digest", n, phase=n % task.phases) for n in range(TRAINING_CELLS)]
    cases: list[tuple[Task, Cell]] = [(task, task.training_cell(draw)) for draw in draws]
    cases.append((task, task.hardest_cell()))
    for cell in grid:
        with contextlib.suppress(ValueError):  # other settings may rule out a default cell
            task.check_cell(cell)
            cases.append((task.for_cell(cell, 0), cell))
    generated = []
    for index, (form, cell) in enumerate(cases):
        episode = form.episode(Draw("digest", index, phase=index % task.phases), BATCH, cell)
        generated.append({name: _hashed(tensor) for name, tensor in episode.tensors().items()})
    return digest(
        [int(count) for count in task.vocabulary()], generated, task.data_digest(), length=8
    )


def _hashed(tensor: Tensor) -> tuple[list[int], str]:
    content = tensor.detach().double().numpy().tobytes()
    return list(tensor.shape), hashlib.sha256(content).hexdigest()

"""Measuring the bytes that a model holds on the longest stream of its training range."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from memarch.layers.state import state_bytes, store_bytes
from memarch.model.backbone import Backbone
from memarch.tasks.answering import remember, token_pieces
from memarch.tasks.base import Task
from memarch.tasks.episode import Draw, Episode
from memarch.training.generators import CPU

STEPPED_TOKENS = 1024
"""How much of the stream's end is fed a token at a time. Longer cycles are not seen."""
STRETCH = 8
"""A stream that is too short to fill a store is lengthened by this factor at a time."""


@dataclass(frozen=True)
class Profile:
    """The most bytes held by the time the stream has reached each length."""

    lengths: tuple[float, ...] = (0,)
    peaks: tuple[int, ...] = (0,)

    def peak(self, length: int) -> int:
        return self.peaks[bisect.bisect_right(self.lengths, length) - 1]

    def place_of_peak(self) -> float:
        return self.lengths[self.peaks.index(self.peaks[-1])]


def hardest_episode(task: Task, batch: int = 1, device: torch.device = CPU) -> Episode:
    draw = Draw("measure", phase=task.phases - 1, device=device)
    return task.episode(draw, batch, task.hardest_cell())


def _lengthened(task: Task, batch: int, device: torch.device, repeats: int) -> Episode:
    """The hardest episode, with `repeats` streams end to end. Every STRETCH, the content is new."""
    first = hardest_episode(task, batch, device)

    def pieces() -> Iterator[Tensor]:
        episode = first
        for done in range(repeats):
            if done and done % STRETCH == 0:
                draw = Draw("measure", done, phase=task.phases - 1, device=device)
                episode = task.episode(draw, batch, task.hardest_cell())
            yield from episode.pieces()

    return replace(first, stream=None, rest=pieces)


@torch.no_grad()
def held_bytes(model: Backbone, task: Task, repeats: int = 1) -> int:
    """An offline memory's store, or the largest state seen with the stream fed in long pieces."""
    task.prepare_model(model)
    if model.offline:
        return store_bytes(model.memories)
    seen = [0]
    episode = _lengthened(task, 2, model.device, repeats)
    remember(model, episode, observe=lambda state: seen.append(state_bytes(state)))
    return max(seen)


def hardest_stream(model: Backbone, task: Task, repeats: int = 1) -> Tensor:
    """One sequence's tokens, of which a task may have none."""
    pieces = list(token_pieces(model, _lengthened(task, 1, model.device, repeats)))
    return torch.cat(pieces, 1) if pieces else torch.zeros(1, 0)


@torch.no_grad()
def bytes_after(model: Backbone, stream: Tensor, ends: Sequence[int]) -> int:
    """The largest state after these numbers of tokens, which rise."""
    state, peak = None, 0
    for start, end in pairwise([0, *ends]):
        state = model.write(stream[:, start:end], state, start=start)
        peak = max(peak, state_bytes(state))
    return peak


@torch.no_grad()
def state_profile(model: Backbone, task: Task, repeats: int = 1) -> Profile:
    """Token by token, so that every phase of a mini-batch or a chunk is measured."""
    stream = hardest_stream(model, task, repeats)
    if not stream.shape[1]:
        return Profile()
    first_stepped = max(0, stream.shape[1] - STEPPED_TOKENS)
    ends = [*range(STEPPED_TOKENS, first_stepped, STEPPED_TOKENS)]
    ends += range(first_stepped + 1, stream.shape[1] + 1)
    state, peaks = None, [0]
    for start, end in zip([0, *ends], ends, strict=False):
        state = model.write(stream[:, start:end], state, start=start)
        peaks.append(max(peaks[-1], state_bytes(state)))
    assert state is not None
    peaks[-1] = max(peaks[-1], state_bytes(model.consolidate(stream, state)))
    tokens_per_event = stream.shape[1] / (repeats * task.length(task.hardest_cell()))
    return Profile((0, *(end / tokens_per_event for end in ends)), tuple(peaks))

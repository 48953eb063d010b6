"""The few lengths that training streams have, so that a GPU can replay a graph for each."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import torch

from memarch.tasks.base import Task, internal
from memarch.tasks.episode import Draw, Episode

SHAPES = 16
"""Also the chunk within which the lengths end at every offset."""
SAMPLED_CELLS = 64


@dataclass(frozen=True, kw_only=True)
class PaddedTask(Task):
    """Its stream has `Draw.phase` more filler events. Training adds more, up to the next length."""

    padded_to: tuple[int, ...] = internal((), names_checkpoint=False)
    """For a rung: the training lengths of the task that it leads to."""

    @cached_property
    def training_lengths(self) -> tuple[int, ...]:
        """They rise geometrically, so that padding adds a like share to every stream."""
        if self.padded_to:
            return self.padded_to
        cells = (self.training_cell(Draw("shortest", n)) for n in range(SAMPLED_CELLS))
        first, longest = min(map(self.length, cells)), self.length(self.hardest_cell())
        wanted = (first * (longest / first) ** (n / (SHAPES - 1)) for n in range(SHAPES - 1))
        return _at_every_offset(wanted, first - (self.phases - 1), longest)

    def training_episode(
        self, split: str, seed: int, index: int, batch: int, device: torch.device
    ) -> Episode:
        draw = Draw(split, seed, index, phase=index % self.phases, device=device)
        cell = self.training_cell(draw)
        length = self.length(cell) - (self.phases - 1) + draw.phase
        draw.phase += min((n - length for n in self.training_lengths if n >= length), default=0)
        return self.episode(draw, batch, cell)


@cache
def even_lengths(shortest: int, longest: int) -> tuple[int, ...]:
    step = (longest - shortest) / (SHAPES - 1)
    return _at_every_offset((shortest + n * step for n in range(SHAPES - 1)), shortest, longest)


def _at_every_offset(wanted: Iterable[float], shortest: int, longest: int) -> tuple[int, ...]:
    """`longest`, and for each wanted length the closest one whose offset is still free."""
    taken = {longest % SHAPES: longest}
    for target in wanted:
        near = range(max(shortest, int(target) - SHAPES), min(longest, int(target) + SHAPES) + 1)
        if free := [(abs(n - target), n) for n in near if n % SHAPES not in taken]:
            _, closest = min(free)
            taken[closest % SHAPES] = closest
    return tuple(sorted(taken.values()))

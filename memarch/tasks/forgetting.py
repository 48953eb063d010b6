"""A(Δ, I, B) in a stream that never lets up: Δ later writes, after I stale values of the key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from memarch.errors import UsageError, require_between
from memarch.tasks.base import internal
from memarch.tasks.episode import Capacity, Cell, Draw, Episode, Part, Pass
from memarch.tasks.events import FACT, QUERY, EventTask
from memarch.tasks.headlines import half_life
from memarch.tasks.lengths import even_lengths
from memarch.tasks.ramp import RECIPE, WARM_UP_LOAD, doublings
from memarch.tasks.scale import Scale

ROUNDS = 2
"""How many keys with each number of stale values a scored stream is asked about."""
SEGMENT = 32
"""Blocks that are drawn at a time, so that a longer stream begins as a shorter one does."""


class Stream(NamedTuple):
    """`[batch, time]` each. `keys` are numbered in order of their first write."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True, kw_only=True)
class Forgetting(EventTask):
    """Every event is a fact that may be asked, so nothing can be ignored.

    The stream is made of blocks. A block's last write is the last of a key that the block has
    already given 0 to `train_interference` other values, at random places. Every other write has a
    new key. So Δ and I vary over one and the same stream, and each is exact.
    """

    backbone: ClassVar = {"position": "recency"}
    recipe: ClassVar = RECIPE
    scoring_axes = pass_axes = ("delay", "interference")

    facts: int = internal(0)
    queries: int = 64
    train_delay: int = 256
    """The longest training stream. Scored streams have twice as many writes before the first key
    that is asked."""
    train_interference: int = 8
    is_rung: bool = internal(False, names_checkpoint=False)

    def __post_init__(self) -> None:
        self.check_events()
        require_between(1, 2**16, **self.named("train_delay"))
        require_between(0, 2**10, **self.named("train_interference"))

    @classmethod
    def for_budget(cls, scale: Scale, given: Mapping[str, Any]) -> dict[str, Any]:
        writes = scale.load if scale.spelled else max(cls.train_delay, scale.load)
        return super().for_budget(scale, given) | {"task.train_delay": writes}

    @property
    def block(self) -> int:
        """About a third of its writes are rewrites. It is odd, to drift across a layer's chunks."""
        return (3 * self.train_interference // 2 + 1) | 1

    def axes(self) -> dict[str, list[Any]]:
        stale = [n for n in (0, 1, 2, 4, 8) if n <= self.train_interference]
        return {"delay": [2**n for n in range(11)], "interference": stale}

    def hardest_cell(self) -> Cell:
        return {"writes": self.train_delay}

    def training_cell(self, draw: Draw) -> Cell:
        """A rung lasts only a few steps, so it has one length: the mean of its range."""
        shortest, longest = -(-self.train_delay // 4), self.train_delay
        lengths = [(shortest + longest) // 2] if self.is_rung else even_lengths(shortest, longest)
        return {"writes": draw.host.choice(lengths)}

    def rungs(self) -> Sequence["Forgetting | EventTask"]:
        return [
            self.warm_up(n) if n <= WARM_UP_LOAD else replace(self, train_delay=n, is_rung=True)
            for n in doublings(self.train_delay)
        ]

    def extrapolated(self, cell: Cell) -> bool:
        return cell["delay"] >= self.train_delay

    def length(self, cell: Cell) -> int:
        return cell["writes"] if "writes" in cell else self._asked_ends()[-1] + cell["delay"]

    def check_cell(self, cell: Cell) -> None:
        if "writes" not in cell:
            require_between(0, 2**20, delay=cell["delay"], interference=cell["interference"])
            if cell["interference"] > self.train_interference:
                raise UsageError(
                    f"interference={cell['interference']} needs as large a "
                    "task.train_interference, which sets the most stale values that a key has"
                )
        self.check_load(self.length(cell) + self.block, self.keys, filler=False)

    def episode(self, draw: Draw, batch: int, cell: Cell) -> Episode:
        if "writes" not in cell:
            [part] = (shared := self.one_pass(draw, batch, [cell])).parts
            return replace(shared.episode, answers=part.only_scored(shared.episode.answers))
        count, skipped = cell["writes"], draw.host.randrange(self.block)
        keys, values = (part[:, skipped:] for part in self._stream(draw, batch, skipped + count))
        # Each doubling of age is asked equally often. The answer is the key's last value.
        ages = ((count + 1) ** draw.uniform(batch, self.queries)).long().clamp(1, count) - 1
        asked = keys.gather(1, count - 1 - ages)
        times = torch.arange(count, device=draw.device).expand_as(keys)
        last = keys.new_zeros(batch, skipped + count).scatter_reduce(1, keys, times, "amax")
        answers = values.gather(1, last.gather(1, asked))
        return self._spelled(draw, Stream(keys, values), asked, answers)

    def one_pass(self, draw: Draw, batch: int, cells: Sequence[Cell]) -> Pass:
        delays, ends = sorted({cell["delay"] for cell in cells}), self._asked_ends()
        stream = self._stream(draw, batch, ends[-1] + delays[-1])
        last = torch.tensor(ends, device=draw.device) - 1
        asked, answers = stream.keys[:, last], stream.values[:, last]
        earlier = last[:, None] - torch.arange(1, self.block, device=draw.device)
        is_stale = stream.keys[:, earlier] == asked[..., None]
        stale = stream.values[:, earlier].where(is_stale, -1)

        episode = self._spelled(draw, stream, asked, answers)
        assert episode.queries is not None
        newest, parts = stream.keys.cummax(1).values, []
        for cell in cells:
            chosen = (is_stale.sum(-1) != cell["interference"]).int().argsort(stable=True)
            chosen, rows = chosen[:, :ROUNDS], torch.arange(batch, device=draw.device)[:, None]
            newer = newest[:, last + cell["delay"]] - newest[:, last]
            notes = {"stale": stale[rows, chosen], "newer_keys": newer[rows, chosen]}
            own = Episode(None, episode.queries[rows, chosen], answers[rows, chosen], notes=notes)
            columns = chosen + len(ends) * delays.index(cell["delay"])
            parts.append(Part(own, columns, ends[-1] + cell["delay"]))
        return Pass(episode.asked_at([[end + d for end in ends] for d in delays]), parts)

    def controls(self, episode: Episode, capacity: Capacity) -> dict[str, Tensor]:
        """An exact dictionary that drops the key that was written longest ago."""
        held = episode.notes["newer_keys"] < 8 * capacity.bytes // self.bits_per_fact
        return {"dictionary": torch.where(held, 1.0, self.chance())}

    def diagnose(self, episode: Episode, guesses: Tensor) -> dict[str, Tensor]:
        gave_stale = (episode.notes["stale"] == guesses[..., None]).any(-1)
        return {"error_stale": gave_stale & (guesses != episode.answers)}

    def headline(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return half_life(rows)

    def _asked_ends(self) -> list[int]:
        """The number of writes up to and including each key that is asked."""
        first = -(-2 * self.train_delay // self.block) + 1
        count = ROUNDS * (self.train_interference + 1)
        return [self.block * n for n in range(first, first + count)]

    def _stream(self, draw: Draw, batch: int, length: int) -> Stream:
        kinds, block, device = self.train_interference + 1, self.block, draw.device
        start, rewrites, values = draw.integers(kinds, batch, 1), [], []
        for first in range(0, -(-length // block), SEGMENT):
            source = draw.fork(first)
            stale = (start + torch.arange(first, first + SEGMENT, device=device)) % kinds
            earlier = source.permutation(batch, SEGMENT, block - 1) < stale[..., None]
            rewrites.append(torch.cat([earlier, earlier.new_ones(batch, SEGMENT, 1)], -1))
            values.append(source.integers(self.values, batch, SEGMENT * block))
        of_last_key = torch.cat(rewrites, 1)
        is_new = ~of_last_key | (of_last_key.cumsum(-1) == 1)
        numbers = is_new.flatten(1).cumsum(1).view_as(is_new) - 1
        last_key = (numbers * (of_last_key & is_new)).amax(-1, keepdim=True)
        keys = last_key.where(of_last_key, numbers).flatten(1)
        return Stream(keys[:, :length], torch.cat(values, 1)[:, :length])

    def _spelled(self, draw: Draw, stream: Stream, asked: Tensor, answers: Tensor) -> Episode:
        names = self.key_names(draw.fork("keys"), len(asked))
        events = self.events(FACT, names(stream.keys), stream.values)
        return Episode(events, self.events(QUERY, names(asked), None), answers)

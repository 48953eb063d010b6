"""A(Δ, I, B): a few filler events, N + I facts, Δ filler events, then queries on the facts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from memarch.errors import require_at_least, require_between, unknown
from memarch.tasks.episode import Cell, Draw, Episode, Part, Pass
from memarch.tasks.events import FACT, FILLER, MOST_DELAY, QUERY, EventTask, each_in_turn
from memarch.tasks.headlines import capacity
from memarch.tasks.lengths import PaddedTask
from memarch.tasks.ramp import RECIPE, WARM_UP_LOAD, doublings
from memarch.tasks.scale import Scale
from memarch.tasks.table import Table

PIECE = 4096
"""Filler events generated at a time, so that a long delay takes no more memory than a short one."""
FILLERS = ("flagged", "unflagged")


class Writes(NamedTuple):
    """The facts of a batch, as events in order."""

    events: Tensor
    values: Tensor
    """`[batch, facts]`: the value that each fact ends with."""
    notes: dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Recall(EventTask, PaddedTask):
    recipe: ClassVar = RECIPE | {"steps": 900}
    pass_axes: ClassVar[Sequence[str]] = ("delay",)
    episodes: ClassVar[int] = 32

    train_delay: int = 256
    train_interference: int = 248
    filler: str = "flagged"
    """Unflagged filler has a fact's kind. Only its key shows: facts have the lower half of keys."""
    phases: int = 16
    """An episode opens with `phase` filler events, so facts meet every offset within a chunk."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(0, 2**16, **self.named("train_delay", "train_interference"))
        if self.filler not in FILLERS:
            raise unknown("task.filler", self.filler, FILLERS)

    @classmethod
    def for_budget(cls, scale: Scale, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().for_budget(scale, given)
        symbols = given.get("key_symbols", defaults["task.key_symbols"])
        keys = symbols ** min(given.get("key_length", cls.key_length), 20)
        load = min(scale.load, max(64, keys // 4))
        defaults["task.train_interference"] = max(56, load - given.get("facts", cls.facts))
        # Two blocks of attention over 65,536 tokens would take hours.
        return defaults | ({"delay": [0, 16, 256]} if scale.spelled else {})

    def axes(self) -> dict[str, list[Any]]:
        loads = [8 * 2**n - 8 for n in range(9)]
        fitting = [n for n in loads if self.facts + n < self.key_pool({})] or [0]
        return {"delay": [0, 16, 256, 2048, 16384], "interference": fitting}

    def hardest_cell(self) -> Cell:
        return {"delay": self.train_delay, "interference": self.train_interference}

    def training_cell(self, draw: Draw) -> Cell:
        interference = draw.log_between(self.facts, self.facts + self.train_interference)
        return {
            "delay": draw.log_uniform(self.train_delay),
            "interference": interference - self.facts,
        }

    def rungs(self) -> Sequence[EventTask]:
        """The delay grows with the load."""
        top = self.facts + self.train_interference
        return [
            self.warm_up(load)
            if load <= WARM_UP_LOAD
            else replace(
                self,
                facts=min(self.facts, load),
                train_interference=max(0, load - self.facts),
                train_delay=self.train_delay * load // top,
                padded_to=self.training_lengths,
            )
            for load in doublings(top)
        ]

    def count(self, cell: Cell) -> int:
        return self.facts + cell["interference"]

    def length(self, cell: Cell) -> int:
        return self.phases - 1 + self.count(cell) + cell["delay"]

    def key_pool(self, cell: Cell) -> int:
        """How many keys the facts of an episode are drawn from."""
        if self.filler == "flagged":
            return self.keys
        return self.key_symbols // 2 * self.keys // self.key_symbols

    def check_cell(self, cell: Cell) -> None:
        require_between(0, MOST_DELAY, delay=cell["delay"])
        require_at_least(0, **{axis: n for axis, n in cell.items() if not isinstance(n, str)})
        self.check_load(self.count(cell), self.key_pool(cell), filler=self.filler == "flagged")

    def annotations(self, cell: Cell) -> dict[str, float]:
        """Filler past the training range only measures how far a gate has closed."""
        return {"ranked": cell["delay"] <= self.train_delay, "stored_facts": self.count(cell)}

    def one_pass(self, draw: Draw, batch: int, cells: Sequence[Cell]) -> Pass:
        longest = max(cells, key=lambda cell: cell["delay"])
        episode = self._episode(draw, batch, longest, first_piece=0)
        assert episode.stream is not None
        times = [episode.stream.shape[1] + cell["delay"] for cell in cells]
        columns = torch.arange(len(cells) * self.queries, device=draw.device).expand(batch, -1)
        parts = map(Part, [episode] * len(cells), columns.chunk(len(cells), 1), times)
        return Pass(episode.asked_at([[time] * self.queries for time in times]), list(parts))

    def episode(self, draw: Draw, batch: int, cell: Cell) -> Episode:
        return self._episode(draw, batch, cell, first_piece=min(cell["delay"], PIECE))

    def _episode(self, draw: Draw, batch: int, cell: Cell, first_piece: int) -> Episode:
        """`first_piece` filler events follow the facts in `stream`. The others are in `rest`."""
        delay, pool = cell["delay"], self.key_pool(cell)
        keys, unused_keys = self.fact_and_filler_keys(draw, batch, cell)

        def filler(source: Draw, length: int) -> Tensor:
            values = source.integers(self.values, batch, length)
            if self.filler == "unflagged":
                upper_half = pool + source.integers(self.keys - pool, batch, length)
                return self.events(FACT, upper_half, values)
            return self.events(FILLER, unused_keys(source, length), values)

        def rest() -> Iterator[Tensor]:
            for done in range(first_piece, delay, PIECE):
                yield filler(draw.fork(done), PIECE)[:, : delay - done]

        writes = self.write_facts(draw, keys, cell)
        lead = draw.phase + self.length(cell) - (self.phases - 1) - delay - writes.events.shape[1]
        before, after = filler(draw, lead + first_piece).tensor_split([lead], 1)
        chosen = self.asked_facts(cell)
        asked = chosen.start + each_in_turn(draw, batch, len(chosen), self.queries)
        return Episode(
            stream=torch.cat([before, writes.events, after], 1),
            rest=rest if delay > first_piece else None,
            queries=self.events(QUERY, keys.gather(1, asked), None),
            answers=writes.values.gather(1, asked),
            notes={"asked": asked, "values": writes.values, **writes.notes},
        )

    def fact_and_filler_keys(
        self, draw: Draw, batch: int, cell: Cell
    ) -> tuple[Tensor, Callable[[Draw, int], Tensor]]:
        """Each row's facts are a run of one shuffle of the pool, and its filler is the rest."""
        count, pool = self.count(cell), self.key_pool(cell)
        shuffled, start = draw.permutation(pool), draw.integers(pool, batch, 1)
        as_keys = self.pool_to_keys(draw, batch, cell)

        def unused(source: Draw, length: int) -> Tensor:
            places = start + count + source.integers(pool - count, batch, length)
            return as_keys(shuffled[places % pool])

        return as_keys(shuffled[(start + torch.arange(count, device=draw.device)) % pool]), unused

    def pool_to_keys(self, draw: Draw, batch: int, cell: Cell) -> Callable[[Tensor], Tensor]:
        return lambda members: members

    def write_facts(self, draw: Draw, keys: Tensor, cell: Cell) -> Writes:
        values = draw.integers(self.values, *keys.shape)
        return Writes(self.events(FACT, keys, values), values, {})

    def asked_facts(self, cell: Cell) -> range:
        """All of them: scored on the oldest alone, a memory that stops writing looks perfect."""
        return range(self.count(cell))

    def diagnose(self, episode: Episode, guesses: Tensor) -> dict[str, Tensor]:
        """Shares of all answers. With the accuracy they add up to 1."""
        notes, wrong = episode.notes, guesses != episode.answers
        given = notes.get("written", notes["values"])[:, None] == guesses[..., None]
        stale = torch.zeros_like(wrong)
        if "owner" in notes:
            stale = wrong & (given & (notes["owner"][:, None] == notes["asked"][..., None])).any(-1)
        other = wrong & ~stale & given.any(-1)
        return {
            "error_stale": stale,
            "error_other_key": other,
            "error_neither": wrong & ~stale & ~other,
        }

    def headline(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return capacity(rows)

    def offline(self) -> Table | None:
        shared = {f.name: getattr(self, f.name) for f in fields(EventTask) if f.name != "phases"}
        return Table(**shared)


@dataclass(frozen=True, kw_only=True)
class ShortRecall(Recall):
    """The base of tasks that vary something else than the load, and so keep it light."""

    episodes: ClassVar[int] = 128

    train_interference: int = 56

    @classmethod
    def for_budget(cls, scale: Scale, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"model.d_model": scale.d_model}

    def annotations(self, cell: Cell) -> dict[str, float]:
        return {"ranked": super().annotations(cell)["ranked"]}

    def headline(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {}

    def offline(self) -> None:
        return None

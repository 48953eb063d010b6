"""Scoring cells, with their controls, on episodes that every layer shares."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from memarch.layers.state import State, state_bytes, state_tensors, store_bytes
from memarch.model.backbone import Backbone
from memarch.tasks.answering import predict, predict_without_memory, read_on_the_way
from memarch.tasks.base import Task
from memarch.tasks.episode import UNSCORED, Capacity, Cell, Draw, Episode, Pass
from memarch.training.costs import measure_costs
from memarch.training.footprint import Profile, hardest_episode
from memarch.training.generators import seed_generators
from memarch.training.setup import Setup
from memarch.units import format_bytes

MOST_PER_BATCH, FEWEST_PER_BATCH = 128, 8

Row = dict[str, Any]


class _OverBudget(Exception):
    pass


@dataclass
class _Watch:
    """Sees every state on its way to the queries, and stops one that outgrows the budget."""

    budget: int | None
    peak: int = 0
    dtypes: set[str] = field(default_factory=set)
    last: State = None
    crossed: int | None = None

    def __call__(self, state: State) -> None:
        self.peak, self.last = max(self.peak, state_bytes(state)), state
        floats = (t.dtype for t in state_tensors(state) if t.is_floating_point())
        self.dtypes.update(str(dtype).removeprefix("torch.") for dtype in floats)
        if self.budget is not None and self.peak > self.budget:
            raise _OverBudget


@dataclass
class _Tally:
    """One cell's scores, as they come in."""

    cell: Cell
    peak: int
    scores: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    questions: list[Episode] = field(default_factory=list)
    finite: bool = True
    watch: _Watch | None = None
    """As it was when the cell's last query was read."""
    error: Exception | None = None


def _phases_and_episodes(setup: Setup, task: Task) -> tuple[int, int]:
    """Tiny batches are slow, so few episodes take only some of the phases, each with so many."""
    episodes = setup.score.episodes or task.episodes
    count = min(task.phases, max(2, episodes // FEWEST_PER_BATCH))
    return count, math.ceil(episodes / count)


def largest_batch(setup: Setup, task: Task) -> int:
    return min(MOST_PER_BATCH, _phases_and_episodes(setup, task)[1])


def passes(task: Task, cells: Sequence[Cell]) -> list[list[Cell]]:
    """The cells, grouped by the stream that scores them."""
    groups = defaultdict(list)
    for cell in cells:
        groups[repr([item for item in cell.items() if item[0] not in task.pass_axes])].append(cell)
    return [*groups.values()]


def scoring_draws(
    setup: Setup, task: Task, cell: Cell, device: torch.device
) -> Iterator[tuple[Draw, int]]:
    """With their batch sizes. They depend on the seed and the cell alone, so layers are paired."""
    shared = (*task.scoring_axes, *task.pass_axes)
    labels = sorted(item for item in cell.items() if item[0] not in shared)
    count, per_phase = _phases_and_episodes(setup, task)
    for phase in (n * (task.phases - 1) // max(1, count - 1) for n in range(count)):
        for done in range(0, per_phase, MOST_PER_BATCH):
            draw = Draw("test", setup.seed, labels, phase, done, phase=phase, device=device)
            yield draw, min(MOST_PER_BATCH, per_phase - done)


@dataclass
class Scorer:
    model: Backbone
    setup: Setup
    task: Task
    profile: Profile
    device: torch.device
    _costs: dict[str, dict[str, Any]] = field(default_factory=dict)

    @torch.no_grad()
    def score(self, cells: Sequence[Cell]) -> list[Row | Exception]:
        """Cells that share a pass. Those read before the model raises are still scored."""
        self.model.eval()
        seed_generators(self.setup.seed, self.device)  # so that no pass depends on another
        tallies = [_Tally(cell, self.profile.peak(self.task.length(cell))) for cell in cells]
        for draw, batch in scoring_draws(self.setup, self.task, cells[0], self.device):
            budget = self.setup.budget or math.inf
            if alive := [t for t in tallies if t.error is None and t.peak <= budget]:
                shared = self.task.one_pass(draw, batch, [tally.cell for tally in alive])
                self._run(shared, alive)
        return [tally.error or self._caught(tally) for tally in tallies]

    def _run(self, shared: Pass, tallies: list[_Tally]) -> None:
        episode, watch = shared.episode, _Watch(self.setup.budget)
        waiting = sorted(zip(shared.parts, tallies, strict=True), key=lambda pair: pair[0].time)
        guesses = torch.zeros_like(episode.answers)
        finite = torch.ones_like(guesses, dtype=torch.bool)

        def cross(state: State) -> State:
            watch.last, watch.crossed = self.task.cross_boundary(state, tallies[0].cell)
            return watch.last

        def readings() -> Iterator[tuple[float, Tensor | slice, Tensor]]:
            if episode.times is None:
                yield math.inf, slice(None), predict(self.model, episode, None, watch, cross)
            else:
                yield from read_on_the_way(self.model, episode, None, watch, cross)

        try:
            for time, columns, logits in readings():
                guesses[:, columns], finite[:, columns] = (
                    logits.argmax(-1),
                    logits.isfinite().all(-1),
                )
                while waiting and waiting[0][0].time <= time:
                    part, tally = waiting.pop(0)
                    own = (
                        t if part.columns is None else t.gather(1, part.columns)
                        for t in (guesses, finite)
                    )
                    tally.watch = replace(watch)
                    self._add(tally, part.episode, *own)
        except _OverBudget:
            for _, tally in waiting:
                tally.peak, tally.watch = watch.peak, watch
        except Exception as error:
            for _, tally in waiting:
                tally.error = error

    def _add(self, tally: _Tally, episode: Episode, guesses: Tensor, finite: Tensor) -> None:
        assert tally.watch is not None
        tally.peak, tally.finite = (
            max(tally.peak, tally.watch.peak),
            tally.finite and bool(finite.all()),
        )
        room = tally.watch.crossed
        room = self.setup.budget or self._stored or tally.peak if room is None else room
        vector_bytes = self.model.embedding.table.shape[1] * self.model.state_dtype.itemsize
        try:
            per_answer = {
                "accuracy": guesses == episode.answers,
                **self.task.controls(episode, Capacity(room, vector_bytes)),
                **self.task.diagnose(episode, guesses),
            }
        except Exception as error:
            tally.error = error
            return
        for name, values in per_answer.items():
            tally.scores[name].append(episode.mean(values))
        tally.questions.append(episode if episode.positions is not None else _questions(episode))

    @cached_property
    def _stored(self) -> int:
        return store_bytes(self.model.memories) if self.model.offline else 0

    def _caught(self, tally: _Tally) -> Row | Exception:
        try:
            return self._row(tally)
        except Exception as error:
            return error

    def _row(self, tally: _Tally) -> Row:
        watch, scores = tally.watch or _Watch(None), tally.scores
        row: Row = {
            "state_bytes": tally.peak,
            "store_bytes": self._stored,
            "state_dtype": "+".join(sorted(watch.dtypes)) or self.setup.state_dtype,
        }
        if tally.peak > (self.setup.budget or math.inf):
            reason = f"the state reaches {format_bytes(tally.peak)} here"
            return {"status": "infeasible", "reason": reason, **row}
        if not tally.finite:
            return {"status": "diverged", "reason": "the outputs are not finite", **row}
        for blind in _merged(tally.questions):
            correct = predict_without_memory(self.model, blind).argmax(-1) == blind.answers
            scores["no_memory"].append(blind.mean(correct))
        per_episode = {name: torch.cat(parts).cpu().double() for name, parts in scores.items()}
        row |= {name: round(float(values.mean()), 6) for name, values in per_episode.items()}
        queries = sum((episode.answers != UNSCORED).sum() for episode in tally.questions)
        row |= {"chance": self.task.chance(), "queries": int(queries)}
        row |= {} if watch.crossed is None else {"crossed_bytes": watch.crossed}
        row |= self._costs_at(watch.last)
        row["episodes"] = [round(value, 5) for value in per_episode["accuracy"].tolist()]
        return {"status": "ok", "reason": "", **row}

    def _costs_at(self, state: State) -> dict[str, Any]:
        """Measured once for each layout of the state."""
        layout = repr([tensor.shape[1:] for tensor in state_tensors(state)])
        if layout not in self._costs:
            episode = hardest_episode(self.task, device=self.device)
            self._costs[layout] = measure_costs(self.model, episode, state)
        return self._costs[layout]


def _questions(episode: Episode) -> Episode:
    return Episode(None, episode.queries, episode.answers)


def _merged(episodes: list[Episode]) -> Iterator[Episode]:
    """Without their streams, the small batches of several phases can be answered as one."""
    shapes = {(e.stream is None, e.answers.shape[1]) for e in episodes}
    if len(shapes) > 1 or episodes[0].stream is not None:
        yield from episodes
        return
    queries, answers = (
        torch.cat([e.tensors()[name] for e in episodes]).split(MOST_PER_BATCH)
        for name in ("queries", "answers")
    )
    yield from (Episode(None, *batch) for batch in zip(queries, answers, strict=True))

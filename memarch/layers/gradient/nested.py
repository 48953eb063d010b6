from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from memarch.errors import UsageError
from memarch.layers.base import Memory, require_count
from memarch.layers.card import Card
from memarch.layers.gradient import mlp
from memarch.layers.gradient.replay import replay
from memarch.layers.heads import projections
from memarch.layers.state import State, map_tensors
from memarch.layers.tensors import chunks, unit
from memarch.layers.write_sizes import write_sizes


class Level(NamedTuple):
    weights: mlp.Weights
    pending: mlp.Weights
    """Σ η ∇ℓ since the level's last update."""

    def updated(self) -> "Level":
        weights = tuple(w - p for w, p in zip(self.weights, self.pending, strict=True))
        return Level(weights, mlp.zeros_like(weights))

    def stepped(self, gradients: Sequence[mlp.Gradient], rate: Tensor, due: bool) -> "Level":
        sums = zip(self.pending, gradients, strict=True)
        level = Level(self.weights, tuple(p.baddbmm(g.inputs.mT, g.errors * rate) for p, g in sums))
        return level.updated() if due else level


class Continuum(NamedTuple):
    levels: tuple[Level, ...]
    phase: int


class ContinuumMemory(Memory):
    """f = MLP_K ∘ … ∘ MLP_1, each residual. A token reads f(q) − q, and adds its gradient of
    ½‖f(k) − k − v‖² to every level's sum. Level l applies its sum every `periods[l]` tokens.
    """

    card = Card(
        family="test-time training",
        form="explicit",
        horizon="long",
        paper="Nested Learning, arXiv 2512.24695",
        size="width of the chain",
        state="levels · 4 · expansion · size², half of it pending gradients, and the phase; the "
        "tokens of the shortest period replace its gradients where they are fewer numbers",
        trust="stand_in",
        oracle="autograd, token by token",
        departures=(
            "The continuum memory system alone, without Hope's self-modifying Titans before it.",
            "The levels learn an associative loss on projected keys and values; the paper allows "
            "any objective, and uses the model's own.",
            "No official defaults were found. The periods, the plain gradient step, its learned "
            "rate for each token and the zero start of each MLP's last layer are chosen here.",
            "When the stream ends, every level applies its unfinished sum.",
        ),
        cost="Its shortest periods run one after another, with no kernel.",
        shapes=({"periods": [16, 64]}, {"periods": [8, 256]}),
    )
    min_size = 2

    def __init__(
        self, d_model: int, size: int = 32, periods: Sequence[int] = (4, 16), expansion: int = 1
    ) -> None:
        super().__init__(d_model, size)
        require_count(1, expansion=expansion)
        if not isinstance(periods, list | tuple) or not periods:
            raise UsageError(f"periods must be a list such as [16,64], got {periods!r}")
        for period in periods:
            require_count(1, period=period)
        if any(slower % faster for faster, slower in pairwise(periods)):
            raise UsageError(f"each period must be a multiple of the one before, got {periods}")
        self.periods, hidden = tuple(periods), expansion * size
        self.query, self.key, self.value, self.out = projections(d_model, 1, size)
        self.rate = nn.Linear(d_model, len(periods))
        self.first = nn.Parameter(torch.randn(len(periods), 1, size, hidden) * (2 / hidden) ** 0.5)
        self.second = nn.Parameter(torch.zeros(len(periods), 1, hidden, size))
        self.replays = (periods[0] - 1) * (2 * size + len(periods)) < 2 * size * hidden
        self.norm = nn.RMSNorm(size, eps=1e-5)

    def forward(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        outputs, state = self._train(unit(self.query(x)).transpose(1, 2), x, state)
        return self._output(torch.cat(outputs, 2)), state

    def write(self, x: Tensor, state: State) -> State:
        return self._train(None, x, state)[1]

    def read(self, x: Tensor, state: State) -> Tensor:
        q = unit(self.query(x)).transpose(1, 2)
        return self._output(_chain(q, self._opened(x, state).levels)[0])

    def consolidate(self, state: State) -> State:
        levels = self._resumed(state, self.first.dtype).levels
        after = Continuum(tuple(level.updated() for level in levels), 0)
        return self._closed(replay(after, None, state.lessons, 0) if self.replays else after)

    def diagnostics(self, x: Tensor, state: State) -> dict[str, Tensor]:
        def heading_for(state: State) -> list[mlp.Weights]:
            return [level.updated().weights for level in self._opened(x, state).levels]

        return write_sizes(self, x, state, heading_for)

    def _train(self, q: Tensor | None, x: Tensor, state: State) -> tuple[list[Tensor], State]:
        k, v = (unit(project(x)).transpose(1, 2) for project in (self.key, self.value))
        rates = zip(self.rate(x).sigmoid()[:, None].unbind(-1), self.periods, strict=True)
        lessons = k, v, torch.stack([rate / period for rate, period in rates], -1)
        outputs, held, settled = self._learn(q, lessons, self._opened(x, state))
        if not self.replays:
            return outputs, self._closed(held)
        unfinished = held.phase % self.periods[0]
        return outputs, self._closed(replay(settled or state.settled, state, lessons, unfinished))

    def _learn(
        self, q: Tensor | None, lessons: Sequence[Tensor], held: Continuum
    ) -> tuple[list[Tensor], Continuum, Continuum | None]:
        """Also the levels as the last shortest period began, unless that was before `held`."""
        phase, spans = held.phase, chunks(held.phase, lessons[0].shape[2], self.periods[0])

        def pieces(x: Tensor) -> tuple[Tensor, ...]:
            return x.squeeze(1).split([span.stop - span.start for span in spans], 1)

        def with_head(levels: Sequence[Level], phase: int) -> Continuum:
            return Continuum(map_tensors(lambda w: w[:, None], tuple(levels)), phase)

        # The loop is bound by the number of ops, and a product takes fewer without a head axis.
        levels = list(map_tensors(lambda w: w.squeeze(1), held.levels))
        settled = None if phase % self.periods[0] else (levels, phase)
        k, v, rates = lessons
        queries, outputs = q is not None and pieces(q), []
        for index, (keys, values, *shares) in enumerate(
            zip(*map(pieces, (k, v, *rates.split(1, -1))), strict=True)
        ):
            if queries:
                outputs.append(_chain(queries[index], levels)[0][:, None])
            phase = (phase + keys.shape[1]) % self.periods[-1]
            steps = zip(levels, _gradients(keys, values, levels), shares, self.periods, strict=True)
            levels = [
                level.stepped(g, rate, phase % period == 0) for level, g, rate, period in steps
            ]
            settled = settled if phase % self.periods[0] else (levels, phase)
        return outputs, with_head(levels, phase), settled and with_head(*settled)

    def _opened(self, x: Tensor, state: State) -> Continuum:
        if state is not None:
            return self._resumed(state, x.dtype)
        levels = (mlp.for_batch(pair, len(x)) for pair in zip(self.first, self.second, strict=True))
        return Continuum(tuple(Level(weights, mlp.zeros_like(weights)) for weights in levels), 0)

    def _resumed(self, state: State, dtype: torch.dtype) -> Continuum:
        state = map_tensors(lambda tensor: tensor.to(dtype), state)
        if not self.replays:
            return state
        ((weights, _), *slower), phase = state.settled
        begun = Continuum((Level(weights, mlp.zeros_like(weights)), *slower), phase)
        return self._learn(None, state.lessons, begun)[1] if state.phase else begun

    def _closed(self, state: State) -> State:
        if self.replays:  # the fastest level has nothing pending as its period begins
            ((weights, _), *slower), phase = state.settled
            state = state._replace(settled=Continuum((Level(weights, ()), *slower), phase))
        return map_tensors(self.as_state, state)

    def _output(self, o: Tensor) -> Tensor:
        return self.out(self.norm(o.transpose(1, 2).to(self.norm.weight.dtype)))


def _chain(x: Tensor, levels: Sequence[Level]) -> tuple[Tensor, list[mlp.Pass]]:
    """f(x) − x, and each level's activations."""
    passes = [mlp.through(x, levels[0].weights)]
    added = passes[0].sums[-1]
    for level in levels[1:]:
        passes.append(mlp.through(x + added, level.weights))
        added = added + passes[-1].sums[-1]
    return added, passes


def _gradients(k: Tensor, v: Tensor, levels: Sequence[Level]) -> list[list[mlp.Gradient]]:
    added, passes = _chain(k, levels)
    error, found = added - v, list[list[mlp.Gradient]]()
    for level, seen in zip(levels[::-1], passes[::-1], strict=True):
        found.insert(0, mlp.backward(seen, level.weights, error))
        if len(found) < len(levels):
            error = error.baddbmm(found[0][0].errors, level.weights[0].mT)
    return found

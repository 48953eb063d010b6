from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from memarch.errors import require_at_least
from memarch.layers.base import Memory, require_count
from memarch.layers.card import Card
from memarch.layers.gradient import mlp
from memarch.layers.gradient.replay import replay
from memarch.layers.gradient.ttt_linear import DEPARTURES, TTTLinear
from memarch.layers.heads import projections
from memarch.layers.state import State, map_tensors
from memarch.layers.tensors import chunks
from memarch.layers.write_sizes import write_sizes
from memarch.ops.ttt import loss_gradient, normalise


class Learner(NamedTuple):
    weights: mlp.Weights
    """As the mini-batch began."""
    pending: mlp.Weights
    """Σ η_s ∇ℓ_s over the mini-batch so far."""
    phase: int


class TTTMLP(Memory):
    """Trains an MLP g on ℓ_s = ½‖k_s + LN(g(k_s)) − v_s‖², and reads z = q + LN(g(q)).

    Token i of a mini-batch reads W₀ − τ_i Σ_{s ≤ i} η_s ∇ℓ_s(W₀).
    """

    card = Card(
        family="test-time training",
        form="explicit",
        paper=TTTLinear.card.paper,
        size="head width",
        state="heads · (2 · expansion · size² + (expansion + 1) · size), and the smaller of as "
        "much again in pending gradients and heads · (mini_batch − 1) · (2 · size + 1) in the "
        "unfinished mini-batch",
        trust="equations",
        oracle="autograd, token by token",
        departures=(
            *DEPARTURES,
            "The paper's models have `expansion=4` and `mini_batch=16`.",
            "The first layer starts with unit gain, not at 0.02: at these widths it would pass "
            "almost nothing of a key to the second.",
        ),
        cost="Its mini-batches run one after another, with no kernel.",
        shapes=({"mini_batch": 16}, {"expansion": 4, "mini_batch": 16}),
    )
    min_size = 3

    def __init__(
        self,
        d_model: int,
        size: int = 32,
        heads: int = 1,
        expansion: int = 1,
        mini_batch: int = 4,
        base_rate: float = 1.0,
    ) -> None:
        super().__init__(d_model, size)
        require_count(1, expansion=expansion, mini_batch=mini_batch)
        require_at_least(0, base_rate=base_rate)
        self.base_rate, self.mini_batch, hidden = base_rate, mini_batch, expansion * size
        self.query, self.key, self.value, self.out = projections(d_model, heads, size)
        self.rate = nn.Linear(d_model, heads)
        self.tau_offset = nn.Parameter(torch.zeros(mini_batch))
        first = size**-0.5 * torch.randn(heads, size + 1, hidden)
        second = 0.02 * torch.randn(heads, hidden + 1, size)
        first[:, -1], second[:, -1] = 0, 0
        self.initial = nn.ParameterList([first, second])
        self.replays = heads * (mini_batch - 1) * (2 * size + 1) < first.numel() + second.numel()
        self.gain = nn.Parameter(torch.ones(heads, 1, size))
        self.shift = nn.Parameter(torch.zeros(heads, 1, size))
        self.norm = nn.LayerNorm(heads * size, eps=1e-6)
        nn.init.normal_(self.rate.weight, std=0.02)
        nn.init.zeros_(self.rate.bias)

    def forward(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        q = self.query(x).transpose(1, 2)
        outputs, state = self._train(q, x, state)
        return self._output(q, torch.cat(outputs, 2)), state

    def write(self, x: Tensor, state: State) -> State:
        return self._train(None, x, state)[1]

    def read(self, x: Tensor, state: State) -> Tensor:
        held, q = self._opened(x, state), self.query(x).transpose(1, 2)
        k, target, eta = self._lessons(x)
        gradients = _gradients(held.weights, k, target, eta, self.gain, self.shift)
        alone = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        return self._output(q, self._stepped(q, held, gradients, self._tau()[held.phase], alone))

    def diagnostics(self, x: Tensor, state: State) -> dict[str, Tensor]:
        def heading_for(state: State) -> list[Tensor]:
            weights, pending, _ = self._opened(x, state)
            return [w - self._tau()[-1] * p for w, p in zip(weights, pending, strict=True)]

        return write_sizes(self, x, state, heading_for)

    def _train(self, q: Tensor | None, x: Tensor, state: State) -> tuple[list[Tensor], State]:
        lessons = self._lessons(x)
        outputs, held = self._learn(q, lessons, self._opened(x, state))
        kept = replay(held.weights, state, lessons, held.phase) if self.replays else held
        return outputs, map_tensors(self.as_state, kept)

    def _learn(
        self, q: Tensor | None, lessons: Sequence[Tensor], held: Learner
    ) -> tuple[list[Tensor], Learner]:
        batch, heads, time, _ = lessons[0].shape
        lengths = [span.stop - span.start for span in chunks(held.phase, time, self.mini_batch)]

        def pieces(x: Tensor) -> tuple[Tensor, ...]:
            return x.flatten(0, 1).split(lengths, 1)

        # The loop is bound by the number of ops, and a product takes fewer without a head axis.
        held = map_tensors(lambda w: w.flatten(0, 1), held)
        norm = [p.repeat(batch, 1, 1) for p in (self.gain, self.shift)]
        tau, queries, outputs = self._tau(), q is not None and pieces(q), []
        last, nothing = -tau[-1], mlp.zeros_like(held.weights)
        for index, lesson in enumerate(zip(*map(pieces, lessons), strict=True)):
            weights, pending, start = held
            stop, gradients = start + lengths[index], _gradients(weights, *lesson, *norm)
            if queries:
                causal = queries[index].new_ones(stop - start, stop - start).tril()
                z = self._stepped(queries[index], held, gradients, tau[start:stop], causal)
                outputs.append(z.unflatten(0, (batch, heads)))
            sums = tuple(g.inputs.mT.bmm(g.errors) for g in gradients)
            pending = tuple(map(torch.add, pending, sums)) if start else sums
            if stop == self.mini_batch:
                steps = zip(weights, pending, strict=True)
                weights, pending = tuple(w.addcmul(p, last) for w, p in steps), nothing
            held = Learner(weights, pending, stop % self.mini_batch)
        return outputs, map_tensors(lambda w: w.unflatten(0, (batch, heads)), held)

    def _lessons(self, x: Tensor) -> list[Tensor]:
        """Each token's key, target and rate η."""
        k, eta = self.key(x), self.base_rate * self.rate(x).sigmoid()[..., None] / self.size
        return [part.transpose(1, 2) for part in (k, self.value(x) - k, eta)]

    def _stepped(
        self, q: Tensor, held: Learner, gradients: list[mlp.Gradient], tau: Tensor, sees: Tensor
    ) -> Tensor:
        def layer(index: int, inputs: Tensor) -> Tensor:
            step = inputs @ held.pending[index] + gradients[index].seen_by(inputs, sees)
            return inputs @ held.weights[index] - tau * step

        return mlp.run(q, layer, depth=2, bias=True).sums[-1]

    def _opened(self, x: Tensor, state: State) -> Learner:
        state = map_tensors(lambda tensor: tensor.to(x.dtype), state)
        if isinstance(state, Learner):
            return state
        weights = mlp.for_batch([*self.initial], len(x)) if state is None else state.settled
        begun = Learner(weights, mlp.zeros_like(weights), 0)
        return self._learn(None, state.lessons, begun)[1] if state and state.phase else begun

    def _tau(self) -> Tensor:
        return (self.tau_offset.exp() / torch.ones_like(self.tau_offset).cumsum(0))[:, None]

    def _output(self, q: Tensor, g: Tensor) -> Tensor:
        z = (q + normalise(g, self.gain, self.shift)).transpose(1, 2)
        return self.out(self.norm(z.flatten(-2)).view_as(z))


def _gradients(
    weights: mlp.Weights, k: Tensor, target: Tensor, eta: Tensor, gain: Tensor, shift: Tensor
) -> list[mlp.Gradient]:
    seen = mlp.through(k, weights, bias=True)
    return mlp.backward(seen, weights, eta * loss_gradient(seen.sums[-1], target, gain, shift))

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memarch.layers.attention.cache import NARROWEST_HEAD, Cache, SoftmaxHeads
from memarch.layers.card import Card
from memarch.layers.gates import OPEN_RATE, constant_linear, inverse_softplus
from memarch.layers.growing import appended
from memarch.layers.tensors import widened

BIAS_CHANNELS = 3
"""Three numbers of bfloat16's precision add up to one of float32's."""


class GatedCache(NamedTuple):
    cache: Cache
    gates: Tensor
    """log f, `[batch, entries, heads]`. Their running sums would stall in a 16-bit state."""


class ForgettingAttention(SoftmaxHeads):
    """y_t = Σ_{j ≤ t} softmax_j(q_t·k_j / √d + Σ_{j < l ≤ t} log f_l) v_j, with f = σ(w·x + b).

    The sum may run to the newest token in place of t, which moves a query's logits all alike. It
    then depends on j alone, and enters the core as further channels of the key.
    """

    card = Card(
        family="attention",
        paper="Forgetting Transformer, arXiv 2503.02130",
        size="head width",
        state="tokens · heads · (2 · size + 1)",
        trust="outside_code",
        oracle="FLA naive_forgetting_attn",
        departures=(
            "This is FoX (LLaMA), without the Pro block's output gate, norms and shifted keys and "
            "values. No entry is pruned, however far it has faded.",
            "The forget gate starts nearly open (log f = −0.0025), not at ½.",
            "With `model.position=recency`, the latest of the matching entries is favoured, as in "
            "every other cache, on top of the gate.",
        ),
        shapes=({"heads": 2},),
    )
    min_size = NARROWEST_HEAD

    def __init__(self, d_model: int, size: int = 32, heads: int = 1) -> None:
        super().__init__(d_model, size, heads=heads, width=size)
        self.forget_gate = constant_linear(d_model, heads, -inverse_softplus(OPEN_RATE))

    def forward(self, x: Tensor, state: GatedCache | None = None) -> tuple[Tensor, GatedCache]:
        cache, gates = self._appended(x, state)
        o = self.attend(self._queries(x), _biased(cache, _later_sums(gates)), scale=1)
        return self.out(o), self._stored(cache, gates)

    def write(self, x: Tensor, state: GatedCache | None) -> GatedCache:
        return self._stored(*self._appended(x, state))

    def read(self, x: Tensor, state: GatedCache | None) -> Tensor:
        own, gates = self._appended(x, None)
        held = None
        if state is not None:
            cache = state.cache.map(lambda part: part.to(own.keys.dtype))
            held = _biased(cache, _later_sums(state.gates.to(gates.dtype)))
        # A query's gate fades the whole cache, which is to raise its own entry.
        return self.out(self.attend_once(self._queries(x), _biased(own, -gates), held, scale=1))

    def _queries(self, x: Tensor) -> Tensor:
        return F.pad(self.query(x) * self.size**-0.5, (0, BIAS_CHANNELS), value=1.0)

    def _appended(self, x: Tensor, state: GatedCache | None) -> GatedCache:
        cache, gates = state or (None, None)
        new = F.logsigmoid(widened(self.forget_gate(x)))
        return GatedCache(self.entries(x).after(cache), appended(gates, new))

    def _stored(self, cache: Cache, gates: Tensor) -> GatedCache:
        return GatedCache(cache.map(self.as_state), self.as_state(gates))


def _later_sums(gates: Tensor) -> Tensor:
    return F.pad(gates[:, 1:], (0, 0, 0, 1)).flip(1).cumsum(1).flip(1)


def _biased(cache: Cache, bias: Tensor) -> Cache:
    """The bias can be large, so it comes in parts that survive a product in 16 bits or TF32."""
    parts = []
    for _ in range(BIAS_CHANNELS - 1):
        parts.append(bias.detach().bfloat16().to(bias.dtype))
        bias = bias - parts[-1]
    channels = torch.stack([*parts, bias], -1).to(cache.keys.dtype)
    return Cache(torch.cat([cache.keys, channels], -1), cache.values)

"""Softmax attention over a cache of keys and values: what every layer of the family shares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memarch import ops
from memarch.layers.base import Memory
from memarch.layers.growing import appended
from memarch.layers.heads import projections
from memarch.layers.recency import Recency, rate_of

PROTOCOL_POSITIONS = (
    "No rotary encoding: positions are a protocol setting. With `model.position=recency`, the "
    "latest of the matching entries is favoured."
)
NARROWEST_HEAD = 4
"""Narrower heads would fit a budget only by being unable to tell keys apart."""


class Cache(NamedTuple):
    """`[batch, entries, heads, width]` each, oldest first."""

    keys: Tensor
    values: Tensor

    @property
    def length(self) -> int:
        return self.keys.shape[1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Cache":
        return Cache(function(self.keys), function(self.values))

    def span(self, start: int, stop: int | None = None) -> "Cache":
        return self.map(lambda part: part[:, start:stop])

    def after(self, old: "Cache | None") -> "Cache":
        return self if old is None else Cache(*map(appended, old, self))


def attend_once(
    q: Tensor,
    own: Cache,
    cache: Cache | None,
    backend: str,
    scale: float = 0.0,
    recency: Recency | None = None,
    **options: Any,
) -> Tensor:
    """Each query attends to the cache and to its own entry, and to no other query's."""
    if cache is None or cache.length == 0:
        return own.values.expand(*q.shape[:-1], -1)
    scale = scale or q.shape[-1] ** -0.5
    keys, values = cache.map(lambda part: part.to(q.dtype))
    own_logit = (q * own.keys).sum(-1) * scale
    options |= {"recency": rate_of(recency, q), "rival": own_logit}
    o, cache_mass = ops.softmax_attention(
        q, keys, values, causal=False, scale=scale, backend=backend, **options
    )
    own_share = (own_logit - cache_mass).sigmoid()
    return o.lerp(own.values.to(o.dtype), own_share[..., None].to(o.dtype))


class SoftmaxHeads(Memory):
    """The projections, and the dense reads. A subclass decides what the cache holds."""

    def __init__(self, d_model: int, size: int, *, heads: int, width: int) -> None:
        super().__init__(d_model, size)
        self.query, self.key, self.value, self.out = projections(d_model, heads, width)
        self.recency: Recency | None = None

    def add_recency(self) -> None:
        self.recency = Recency(self.query.heads, self.query.weight)

    def entries(self, x: Tensor) -> Cache:
        return Cache(self.key(x), self.value(x))

    def attend(self, q: Tensor, cache: Cache, **sparsity: Any) -> Tensor:
        """Causally, where the cache ends with the queries' own entries."""
        rate = rate_of(self.recency, q)
        return ops.softmax_attention(q, *cache, recency=rate, backend=self.backend, **sparsity)[0]

    def attend_once(self, q: Tensor, own: Cache, cache: Cache | None, **sparsity: Any) -> Tensor:
        return attend_once(q, own, cache, self.backend, recency=self.recency, **sparsity)

    def read_cache(self, x: Tensor, cache: Cache | None) -> Tensor:
        return self.out(self.attend_once(self.query(x), self.entries(x), cache))


class CachedAttention(SoftmaxHeads):
    """A token attends to itself, the `capacity` tokens before it and the first `sinks`."""

    def __init__(
        self,
        d_model: int,
        size: int,
        *,
        heads: int,
        width: int,
        capacity: int | None,
        sinks: int = 0,
    ) -> None:
        super().__init__(d_model, size, heads=heads, width=width)
        self.capacity, self.sinks = capacity, sinks

    def forward(self, x: Tensor, state: Cache | None = None) -> tuple[Tensor, Cache]:
        cache = self.entries(x).after(state)
        window = None if self.capacity is None else self.capacity + 1
        o = self.attend(self.query(x), cache, window=window, sinks=self.sinks)
        return self.out(o), self._evicted(cache)

    def write(self, x: Tensor, state: Cache | None) -> Cache:
        return self._evicted(self.entries(self._kept(x)).map(self.as_state).after(state))

    def read(self, x: Tensor, state: Cache | None) -> Tensor:
        return self.read_cache(x, state)

    def _evicted(self, cache: Cache) -> Cache:
        return cache.map(self._kept).map(self.as_state)

    def _kept(self, tokens: Tensor) -> Tensor:
        if self.capacity is None or tokens.shape[1] <= self.sinks + self.capacity:
            return tokens
        return torch.cat([tokens[:, : self.sinks], tokens[:, -self.capacity :]], 1)

"""Attention over a cache of latents, from which every head's keys and values are linear maps."""

import torch
from einops import einsum
from torch import Tensor, nn

from memarch import ops
from memarch.layers.attention.cache import Cache, attend_once
from memarch.layers.base import Memory
from memarch.layers.growing import appended
from memarch.layers.heads import HeadMerge, HeadProjection
from memarch.layers.recency import Recency, rate_of
from memarch.layers.tensors import joined


class LatentAttention(Memory):
    """k = U_k c and v = U_v c. The state is the latents, `[batch, entries, 1, channels]`.

    Keys and values are never rebuilt: q·U_k c = (U_k' q)·c, and Σ w U_v c = U_v Σ w c.
    """

    def __init__(self, d_model: int, size: int, *, heads: int, width: int, channels: int) -> None:
        super().__init__(d_model, size)
        self.query = HeadProjection(d_model, heads, width)
        self.down = nn.Linear(d_model, channels, bias=False)
        self.key_up = HeadProjection(size, heads, width)
        self.value_up = HeadProjection(size, heads, width)
        self.out = HeadMerge(d_model, heads, width)
        self.scale = width**-0.5
        self.recency: Recency | None = None

    def add_recency(self) -> None:
        self.recency = Recency(self.query.heads, self.query.weight)

    def latent(self, x: Tensor) -> Tensor:
        return self.down(x)

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        q = self._probes(x)
        latents = joined(state, self.latent(x)[:, :, None].to(q.dtype))
        o, _ = ops.softmax_attention(
            q,
            *self._roles(latents),
            scale=self.scale,
            recency=rate_of(self.recency, q),
            backend=self.backend,
        )
        return self._merged(o), self.as_state(latents)

    def write(self, x: Tensor, state: Tensor | None) -> Tensor:
        return appended(state, self.as_state(self.latent(x)[:, :, None]))

    def read(self, x: Tensor, state: Tensor | None) -> Tensor:
        own = self._roles(self.latent(x)[:, :, None])
        cache = None if state is None else self._roles(state)
        return self._merged(
            attend_once(self._probes(x), own, cache, self.backend, self.scale, self.recency)
        )

    @torch.no_grad()
    def start_query_like_key(self) -> None:
        self.query.weight.copy_(self.key_up.weight @ self.down.weight[: self.size])

    def _roles(self, latents: Tensor) -> Cache:
        """Keys come from the first `size` channels and values from the last: perhaps the same."""
        return Cache(latents[..., : self.size], latents[..., -self.size :])

    def _probes(self, x: Tensor) -> Tensor:
        return einsum(self.query(x), _by_head(self.key_up), "b t h d, h d r -> b t h r")

    def _merged(self, o: Tensor) -> Tensor:
        return self.out(einsum(o, _by_head(self.value_up), "b t h r, h d r -> b t h d"))


def _by_head(projection: HeadProjection) -> Tensor:
    return projection.weight.unflatten(0, (projection.heads, -1))

"""Attention that keeps every entry and reads a few blocks of them, found by their mean keys."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from memarch import ops
from memarch.layers.attention.cache import Cache, SoftmaxHeads
from memarch.layers.base import require_count
from memarch.layers.growing import appended
from memarch.layers.state import map_tensors


class BlockCache(NamedTuple):
    cache: Cache
    means: tuple[Tensor, ...]
    """Of each finished block's keys and perhaps values, so that choosing reads no entries."""


class BlockAttention(SoftmaxHeads):
    """Block lists are `[batch, time, heads, n]`, with −1 for none."""

    pools_values: ClassVar[bool] = False

    def __init__(self, d_model: int, size: int, *, heads: int, width: int, block: int) -> None:
        super().__init__(d_model, size, heads=heads, width=width)
        require_count(1, block=block)
        self.block = block

    def appended(self, x: Tensor, state: BlockCache | None) -> BlockCache:
        cache = self.entries(x).after(state and state.cache)
        done, finished = state.means[0].shape[1] if state else 0, cache.length // self.block
        fresh = cache.span(done * self.block, finished * self.block)[: 1 + self.pools_values]
        means = [part.unflatten(1, (finished - done, self.block)).mean(2) for part in fresh]
        return BlockCache(cache, tuple(map(appended, state.means, means) if state else means))

    def cast(self, state: BlockCache) -> BlockCache:
        return map_tensors(self.as_state, state)

    def best_blocks(
        self, q: Tensor, state: BlockCache, count: int, stop: Tensor, start: int = 0
    ) -> Tensor:
        """Those of largest q·mean(k), from `start` to before `stop[t]`, which never decreases."""
        means = state.means[0][:, start:].detach().to(q.dtype)
        if means.shape[1] == 0:
            return torch.full((*q.shape[:-1], count), -1, device=q.device)
        index = torch.arange(start, start + means.shape[1], device=q.device)
        first = torch.searchsorted(stop.contiguous(), index, right=True)
        live = torch.stack([first, torch.full_like(first, q.shape[1])], -1)
        live = live[:, None].expand(*means.shape[:-1], 2)
        _, found = ops.topk_search(q.detach(), means, count, live=live, backend=self.backend)
        return torch.where(found < 0, -1, found + start)

    def attend_blocks(self, q: Tensor, cache: Cache, found: Tensor, forced: Tensor) -> Tensor:
        """`forced` is `[time, n]`: the blocks that a query reads whatever their scores."""
        return self.attend(q, cache, **self._listed(cache, found, forced))

    def read_blocks(
        self, q: Tensor, own: Cache, cache: Cache, found: Tensor, forced: Tensor
    ) -> Tensor:
        return self.attend_once(q, own, cache, **self._listed(cache, found, forced))

    def _listed(self, cache: Cache, found: Tensor, forced: Tensor) -> dict[str, Any]:
        forced = forced.masked_fill(forced * self.block >= cache.length, -1)
        blocks = torch.cat([found.long(), forced[:, None].expand(*found.shape[:-1], -1)], -1)
        return {"blocks": blocks, "block_size": self.block}


def stream_positions(q: Tensor, cache: Cache) -> Tensor:
    """Of queries whose own entries end the cache."""
    return torch.arange(cache.length - q.shape[1], cache.length, device=q.device)


def read_positions(q: Tensor, cache: Cache) -> Tensor:
    """Of queries that each come straight after the cache."""
    return torch.full((q.shape[1],), cache.length, device=q.device)

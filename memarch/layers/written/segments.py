"""Local attention beside a long queue of its own past keys and values, joined by a gate."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from memarch.errors import UsageError
from memarch.layers.attention.cache import Cache, SoftmaxHeads
from memarch.layers.base import require_count


class Queue(NamedTuple):
    cache: Cache
    """The store, then the unfinished segment."""
    phase: int
    """The length of that segment."""


class SegmentStore(SoftmaxHeads):
    """o = γ · recalled + (1 − γ) · attention over the last `segment` tokens, γ = σ(b) for a head.

    A segment joins the store after it has been read, and the store keeps its newest `size` pairs.
    No gradient enters it, so keys and values learn only from the facts that the local attention
    still sees: a short segment trains slowly. A subclass writes `recalled`.
    """

    def __init__(self, d_model: int, size: int, *, heads: int, width: int, segment: int) -> None:
        super().__init__(d_model, size, heads=heads, width=width)
        require_count(1, segment=segment)
        if size < segment:
            raise UsageError(f"size must be at least segment={segment}, got {size}")
        self.segment = segment
        self.gate = nn.Parameter(torch.zeros(heads, 1))

    def queries(self, x: Tensor) -> Tensor:
        return self.query(x)

    def recalled(self, x: Tensor, q: Tensor, store: Cache, live: Tensor) -> Tensor:
        """`live` is `[batch, entries, heads, 2]`: query t sees an entry if live₀ ≤ t < live₁."""
        raise NotImplementedError

    def forward(self, x: Tensor, state: Queue | None = None) -> tuple[Tensor, Queue]:
        q, cache = self.queries(x), self.entries(x).after(state and state.cache)
        phase = state.phase if state else 0
        place = torch.arange(cache.length, device=x.device) - (cache.length - x.shape[1] - phase)
        ends = torch.stack([place, place + self.size], -1) // self.segment + 1
        local = self.attend(q, cache, window=self.segment)
        y = self._mixed(x, q, local, cache, ends * self.segment - phase)
        return y, self._kept(cache, phase + x.shape[1])

    def write(self, x: Tensor, state: Queue | None) -> Queue:
        cache = self.entries(x).after(state and state.cache)
        return self._kept(cache, (state.phase if state else 0) + x.shape[1])

    def read(self, x: Tensor, state: Queue | None) -> Tensor:
        q, own = self.queries(x), self.entries(x)
        cache, phase = state or Queue(own.span(0, 0), 0)
        recent = cache.span(max(0, cache.length - self.segment + 1))
        store = cache.span(0, cache.length - phase).map(lambda part: part.to(q.dtype))
        always = (torch.arange(2, device=x.device) * x.shape[1]).expand(store.length, 2)
        return self._mixed(x, q, self.attend_once(q, own, recent), store, always)

    def _mixed(self, x: Tensor, q: Tensor, local: Tensor, store: Cache, live: Tensor) -> Tensor:
        share = self.gate.sigmoid()
        o = (1 - share) * local
        if store.length >= self.segment:
            live = live[None, :, None].expand(*store.keys.shape[:-1], 2)
            o = o + share * self.recalled(x, q, store.map(Tensor.detach), live)
        return self.out(o)

    def _kept(self, cache: Cache, position: int) -> Queue:
        phase = position % self.segment
        return Queue(cache.span(-self.size - phase).map(self.as_state), phase)

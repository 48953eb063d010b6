import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memarch import ops
from memarch.errors import UsageError
from memarch.layers.attention.cache import PROTOCOL_POSITIONS, Cache, SoftmaxHeads
from memarch.layers.base import require_count
from memarch.layers.card import Card
from memarch.layers.recency import rate_of
from memarch.layers.state import map_tensors
from memarch.layers.tensors import chunks


class Pool(NamedTuple):
    latents: Cache
    """`size` entries, oldest first, or none before the first write."""
    text: Cache
    """The unfinished chunk."""
    waiting: Cache
    """The latents that it has made so far."""
    writes: int


class MemoryLLM(SoftmaxHeads):
    """A token attends to a pool of latent tokens, and to its own chunk so far.

    A write runs [the newest K latents; the chunk] through the layer. Its last K outputs join the
    pool, and K latents chosen at random leave it, with K = `written`.
    """

    card = Card(
        family="activation store",
        form="explicit",
        horizon="long",
        paper="MEMORYLLM, arXiv 2402.04624",
        size="latent tokens in the pool",
        state="2 · (size + chunk + written − 2) · heads · width, and the count of writes",
        trust="equations",
        oracle="the survival law (1 − written / size)ⁿ, and a loop over chunks",
        departures=(
            PROTOCOL_POSITIONS,
            "A latent is held as its key and value, since nothing else of it is ever read. The "
            "authors hold it `d_model` wide.",
            "The stream itself is written, a chunk at a time, and not in a separate call.",
            "The layer that makes latents is this attention with its residual, and no MLP.",
            "The drops are seeded by the count of writes, so all sequences drop the same places.",
        ),
        cost="Each write needs the latents of the one before.",
        shapes=(
            {"chunk": 4, "written": 4},
            {"chunk": 4, "written": 4, "width": 6},
            {"chunk": 4, "written": 4, "width": 16},
        ),
    )

    def __init__(
        self,
        d_model: int,
        size: int = 256,
        heads: int = 1,
        width: int = 8,
        chunk: int = 8,
        written: int = 8,
    ) -> None:
        super().__init__(d_model, size, heads=heads, width=width)
        require_count(1, chunk=chunk, written=written)
        if written > min(chunk, size):
            raise UsageError(f"{written=} must be at most {chunk=} and {size=}")
        self.chunk, self.written = chunk, written

    def forward(self, x: Tensor, state: Pool | None = None) -> tuple[Tensor, Pool]:
        state, outputs = state or self._empty(x), []
        for span in chunks(state.text.length, x.shape[1], self.chunk):
            now = x[:, span]
            seen = self.entries(now).after(state.text).after(state.latents)
            outputs.append(self.attend(self.query(now), seen))
            state = self._advanced(now, state)
        return self.out(torch.cat(outputs, 1)), map_tensors(self.as_state, state)

    def write(self, x: Tensor, state: Pool | None) -> Pool:
        return map_tensors(self.as_state, self._advanced(x, state or self._empty(x)))

    def read(self, x: Tensor, state: Pool | None) -> Tensor:
        return self.read_cache(x, None if state is None else state.text.after(state.latents))

    def survivors(self, places: Sequence[int], write: int) -> list[int]:
        """The places that this write leaves in the pool."""
        left = list(places)
        for index in sorted(random.Random(write).sample(range(self.size), self.written))[::-1]:
            del left[index]
        return left

    def _advanced(self, x: Tensor, state: Pool) -> Pool:
        """Latents are only listed as they come and go, and gathered once at the end."""
        pool, text, waiting, writes = state
        made, count = [pool], pool.length
        places: Sequence[int] = range(count)
        lengths = [span.stop - span.start for span in chunks(text.length, x.shape[1], self.chunk)]
        queries, nothing = self.query(x), text.span(0, 0)
        rate = rate_of(self.recency, queries)
        pieces = (part.split(lengths, 1) for part in (x, queries, *self.entries(x)))
        for now, q, keys, values in zip(*pieces, strict=True):
            first = max(0, self.chunk - self.written - text.length)
            text = Cache(keys, values).after(text if text.length else None)
            if first < now.shape[1]:
                now, q = (now[:, first:], q[:, first:]) if first else (now, q)
                newest = made[-1] if len(made) > 1 else pool.span(-self.written)
                seen = text.after(newest)
                o, _ = ops.softmax_attention(q, *seen, recency=rate, backend=self.backend)
                latents = F.layer_norm(now + self.out(o), (self.d_model,))
                waiting = self.entries(latents.to(x.dtype)).after(
                    waiting if waiting.length else None
                )
            if text.length == self.chunk:
                made.append(waiting)
                new = list(range(count, count := count + self.written))
                places = self.survivors(places, writes) + new if writes else (new * self.size)
                places, writes = places[-self.size :], writes + 1
                text = waiting = nothing
        if len(made) == 1:
            return Pool(pool, text, waiting, writes)
        kept = torch.tensor(places, dtype=torch.long, device=x.device)
        pool = Cache(*(torch.cat(parts, 1) for parts in zip(*made, strict=True)))
        return Pool(pool.map(lambda part: part.index_select(1, kept)), text, waiting, writes)

    def _empty(self, x: Tensor) -> Pool:
        nothing = self.entries(x[:, :0])
        return Pool(nothing, nothing, nothing, 0)

from typing import NamedTuple

import torch
from einops import einsum
from torch import Tensor

from memarch.errors import require_between
from memarch.layers.attention.cache import PROTOCOL_POSITIONS, Cache, SoftmaxHeads
from memarch.layers.card import Card
from memarch.layers.recency import shares
from memarch.ops.arguments import accumulator_dtype

PIECE = 64  # every token of a piece is scored against the cache and the whole piece


class ScoredCache(NamedTuple):
    cache: Cache
    mass: Tensor
    """`[batch, heads, entries]`: the attention that each entry has had so far."""


class H2O(SoftmaxHeads):
    """A token attends to the cache and itself, and adds its weights to each entry's mass c_j.

    If the cache is then over `size`, each head drops its entry of least c_j that is not among
    the newest `recent · size`; on a tie, the oldest.
    """

    card = Card(
        family="attention",
        paper="H2O: Heavy-Hitter Oracle, arXiv 2306.14048",
        size="entries cached: heavy hitters and recent ones together",
        state="size · heads · (2 · width + 1)",
        trust="equations",
        oracle="a list of entries, token by token",
        departures=(
            PROTOCOL_POSITIONS,
            "Trained with the eviction in place; the paper adds it to a trained model. No "
            "gradient passes through the choice of what to evict.",
            "Every token evicts, as in decoding: there is no prompt that is attended to whole.",
            "The stream attends through PyTorch on every backend; only reads call the core.",
        ),
        formats=("tokens",),
        shapes=({"width": 8}, {"width": 16}),
    )
    min_size = 2

    def __init__(
        self, d_model: int, size: int = 64, heads: int = 1, width: int = 6, recent: float = 0.5
    ) -> None:
        super().__init__(d_model, size, heads=heads, width=width)
        require_between(0, 1, recent=recent)
        self.protected = int(recent * size)

    def forward(self, x: Tensor, state: ScoredCache | None = None) -> tuple[Tensor, ScoredCache]:
        outputs = []
        for piece in x.split(PIECE, dim=1):
            q, cache = self.query(piece), self.entries(piece).after(state and state.cache)
            masked, state = self._stream(q, cache, state)
            seen = masked.transpose(0, 1) > -torch.inf
            logits = einsum(q * q.shape[-1] ** -0.5, cache.keys, "b t h d, b s h d -> b t h s")
            weights = shares(logits.masked_fill(~seen, -torch.inf), self.recency)
            outputs.append(einsum(weights, cache.values, "b t h s, b s h d -> b t h d"))
        assert state is not None
        return self.out(torch.cat(outputs, 1)), state

    def write(self, x: Tensor, state: ScoredCache | None) -> ScoredCache:
        for piece in x.split(PIECE, dim=1):
            cache = self.entries(piece).after(state and state.cache)
            _, state = self._stream(self.query(piece), cache, state)
        assert state is not None
        return state

    def read(self, x: Tensor, state: ScoredCache | None) -> Tensor:
        return self.read_cache(x, state and state.cache)

    def _stream(
        self, q: Tensor, cache: Cache, state: ScoredCache | None
    ) -> tuple[Tensor, ScoredCache]:
        """Logits `[time, batch, heads, entries]`, −inf for an entry not seen, and what is left."""
        held, wide = cache.length - q.shape[1], accumulator_dtype(q.dtype)
        logits = einsum(q.detach(), cache.keys.detach(), "b t h d, b s h d -> t b h s")
        logits = (logits.to(wide) * q.shape[-1] ** -0.5).contiguous()
        mass, evicted = torch.zeros_like(logits[0]), torch.zeros_like(logits[0])
        if state is not None:
            mass[..., :held] = state.mass
        j = torch.arange(cache.length, device=q.device)
        logits.masked_fill_(j > j[held:, None, None, None], -torch.inf)
        roomy = max(0, self.size - held)  # these tokens evict nothing, so they need no loop
        mass += logits[:roomy].softmax(-1).sum(0)
        if cache.length <= self.size:
            return logits, ScoredCache(cache.map(self.as_state), self.as_state(mass))
        for length, row in enumerate(logits[roomy:], held + roomy + 1):
            mass += row.add_(evicted).softmax(-1)
            lightest = (mass - evicted)[..., : length - self.protected].argmin(-1, True)
            evicted.scatter_(-1, lightest, -torch.inf)
        kept = evicted.argsort(descending=True, stable=True)[..., : self.size]
        cache = cache.map(lambda part: self.as_state(part.take_along_dim(kept.mT[..., None], 1)))
        return logits, ScoredCache(cache, self.as_state(mass.gather(-1, kept)))

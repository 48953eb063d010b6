from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from memarch import ops
from memarch.layers.attention.cache import SoftmaxHeads
from memarch.layers.base import Memory, require_count
from memarch.layers.card import Card
from memarch.layers.heads import projections
from memarch.layers.recency import Recency, shares
from memarch.layers.state import map_tensors
from memarch.layers.tensors import joined

PIECE = 256  # finding when each entry is evicted compares it with the whole piece
SHARPNESS = 4.0  # at 1, some seeds never learn to rank every fact above every filler event
DISMISSED = -8.0


class Entries(NamedTuple):
    """`[batch, entries, heads, width]`, with a width of 1 for the scores."""

    keys: Tensor
    scores: Tensor
    values: Tensor

    def addresses(self) -> Tensor:
        return torch.cat([self.keys, self.scores], -1)


class KNN(Memory):
    """Keeps the `size` entries with the highest write score s; on a tie the older one stays.

    A token is written, then reads Σ softmax(q·k_j / √d + s_j) v_j over its `top` best entries.
    Being part of the logit is what trains s. With recency, scores above `DISMISSED` tie, and the
    newer entry stays: where every token matters, the store is a queue.
    """

    card = Card(
        family="lookup",
        form="explicit",
        horizon="long",
        paper="none: a baseline, with the top-k read of Memorizing Transformers, arXiv 2203.08913",
        size="entries stored",
        state="size · heads · (2 · width + 1)",
        trust="equations",
        oracle="a heap and faiss IndexFlatIP, token by token",
        departures=(
            "A learned write score decides what stays; search is exact.",
            "With `model.position=recency`, the latest of the matching entries is favoured, and "
            "the oldest entry goes unless one has a very low score. The search comes first, so the "
            "latest of more than `top` values of one key can be missed.",
        ),
        shapes=({"width": 8}, {"width": 8, "top": 8}, {"width": 16, "top": 8}),
    )

    def __init__(
        self, d_model: int, size: int = 64, heads: int = 1, width: int = 6, top: int = 16
    ) -> None:
        super().__init__(d_model, size)
        require_count(1, top=top)
        self.width, self.top = width, min(top, size)
        self.query, self.key, self.value, self.out = projections(d_model, heads, width)
        self.score = nn.Linear(d_model, heads, bias=False)
        self.recency: Recency | None = None

    def add_recency(self) -> None:
        self.recency = Recency(self.query.heads, self.query.weight)
        nn.init.zeros_(self.score.weight)  # or chance would dismiss some facts

    def forward(self, x: Tensor, state: Entries | None = None) -> tuple[Tensor, Entries]:
        outputs = []
        for piece in x.split(PIECE, dim=1):
            entries = self._appended(piece, state)
            live = self._lifetimes(entries.scores[..., 0], new=piece.shape[1])
            logits, indices = self._search(self._probes(piece), entries, live)
            weights = shares(logits, self.recency, indices)
            outputs.append(ops.topk_gather(entries.values, indices, weights, backend=self.backend))
            state = self._best(entries)
        assert state is not None
        return self.out(torch.cat(outputs, 1)), state

    def write(self, x: Tensor, state: Entries | None) -> Entries:
        return self._best(self._appended(x, state))

    def read(self, x: Tensor, state: Entries | None) -> Tensor:
        own = self._appended(x, None)
        if state is None:
            return self.out(own.values)
        stored: Entries = map_tensors(lambda part: part.to(own.keys.dtype), state)
        arrivals = self._ranking(stored.scores)
        stored, count = _taken(stored, arrivals), arrivals.shape[1]
        own_arrival = torch.full_like(own.scores, count, dtype=torch.long)
        if count == self.size:
            # A full store's last place goes to the query's own entry or to its present holder.
            last = stored.scores[:, -1:]
            wins = own.scores >= last.clamp_max(DISMISSED) if self.recency else own.scores > last
            own = Entries(*(a.where(wins, b[:, -1:]) for a, b in zip(own, stored, strict=True)))
            own_arrival = own_arrival.where(wins, arrivals[:, -1:])
            stored = map_tensors(lambda part: part[:, :-1], stored)
            if self.size == 1:
                return self.out(own.values)
        probes = self._probes(x)
        logits, indices = self._search(probes, stored, None)
        own_logit = (probes * own.addresses()).sum(-1, keepdim=True)
        arrivals = rearrange(arrivals, "b s h 1 -> b 1 h s").take_along_dim(
            indices.clamp_min(0), -1
        )
        places = torch.cat([arrivals, own_arrival], -1)
        o = gather_with_own(self, stored.values, indices, logits, own.values, own_logit, places)
        return self.out(o)

    def _appended(self, x: Tensor, state: Entries | None) -> Entries:
        scores = SHARPNESS * F.logsigmoid(SHARPNESS * self.score(x))
        keys = self.key(x)
        new = Entries(keys, scores[..., None].to(keys.dtype), self.value(x))
        return new if state is None else Entries(*map(joined, state, new))

    def _ranking(self, scores: Tensor) -> Tensor:
        """The places along axis 1, from the entry that stays longest to the next to go."""
        if self.recency is None:
            return scores.argsort(dim=1, descending=True, stable=True)
        return scores.clamp_max(DISMISSED).argsort(dim=1, stable=True).flip(1)

    def _best(self, entries: Entries) -> Entries:
        """With recency, the order of arrival is kept, and so costs no bytes."""
        kept = self._ranking(entries.scores)[:, : self.size]
        kept = kept.sort(1).values if self.recency else kept
        return map_tensors(self.as_state, _taken(entries, kept))

    def _lifetimes(self, scores: Tensor, new: int) -> Tensor:
        """An entry lives from its arrival until `size` better ones have arrived."""
        held, order = scores.shape[1] - new, self._ranking(scores).mT
        rank, is_held = order.argsort(), (order < held).int()
        better_held = (is_held.cumsum(-1, dtype=torch.int32) - is_held).gather(-1, rank)
        better_new = (rank[..., None, held:] < rank[..., None]).cumsum(-1, dtype=torch.int32)
        evicted = (better_new < (self.size - better_held)[..., None]).sum(-1)
        arrived = torch.arange(-held, new, device=scores.device).expand_as(evicted)
        return rearrange([arrived, evicted], "end b h s -> b s h end")

    def _probes(self, x: Tensor) -> Tensor:
        return F.pad(self.query(x) * self.width**-0.5, (0, 1), value=1.0)

    def _search(
        self, probes: Tensor, entries: Entries, live: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        addresses = entries.addresses()
        probes = probes.to(addresses.dtype)
        return ops.topk_search(probes, addresses, self.top, live=live, backend=self.backend)


def _taken(entries: Entries, places: Tensor) -> Entries:
    return Entries(*(t.gather(1, places.expand(-1, -1, -1, t.shape[-1])) for t in entries))


def gather_with_own(
    layer: "KNN | SoftmaxHeads",
    values: Tensor,
    found: Tensor,
    logits: Tensor,
    own: Tensor,
    own_logit: Tensor,
    places: Tensor,
) -> Tensor:
    """A softmax read of the entries found. A query's own value replaces the last if it beats it.

    `places` has the order of arrival of those found, and then of the query's own.
    """
    enters = own_logit > logits[..., -1:]
    logits = torch.cat([logits[..., :-1], own_logit.where(enters, logits[..., -1:])], -1)
    places = torch.cat([places[..., :-2], places[..., -1:].where(enters, places[..., -2:-1])], -1)
    weights, last = shares(logits, layer.recency, places).split([logits.shape[-1] - 1, 1], -1)
    weights = torch.cat([weights, last * ~enters], -1)
    o = ops.topk_gather(values, found, weights, backend=layer.backend)
    return o + (last * enters).to(o.dtype) * own

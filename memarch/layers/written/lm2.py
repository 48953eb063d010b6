from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memarch import ops
from memarch.errors import unknown
from memarch.layers.attention.cache import PROTOCOL_POSITIONS, Cache, SoftmaxHeads
from memarch.layers.base import require_count
from memarch.layers.card import Card
from memarch.layers.gates import constant_linear
from memarch.layers.heads import projections
from memarch.layers.recency import rate_of
from memarch.layers.state import map_tensors
from memarch.layers.tensors import chunks, joined

FEEDS = ("attention", "input")


class Bank(NamedTuple):
    slots: Tensor
    """`[batch, size, slot_width]`, in the order in which they were last written."""
    text: Cache
    """The unfinished segment."""
    waiting: Tensor
    """What its tokens' slots will become."""


class Piece(NamedTuple):
    """What the tokens of one segment compute. The last piece's bank is the new state."""

    local: Tensor
    recalled: Tensor
    old: Tensor
    new: Tensor
    bank: Bank


class LM2(SoftmaxHeads):
    """y = e + σ(A W) ⊙ A, where e is self-attention within the segment and A attends from e to
    the slots M. With `feed=input`, the memory is given the layer's input in place of e.

    Token t rewrites slot t mod `size` when its segment ends. With A′ = LN(M + A + e) and
    C = LN(A′ + MLP(A′)): M ← i ⊙ tanh C + φ ⊙ M. The gates i and φ see e and tanh M.
    """

    card = Card(
        family="activation store",
        form="explicit",
        horizon="long",
        paper="LM2: Large Memory Models, arXiv 2502.06049",
        size="slots",
        state="size · slot_width + (segment − 1) · (slot_width + 2 · heads · width)",
        trust="equations",
        oracle="the equations, token by token",
        departures=(
            PROTOCOL_POSITIONS,
            "The released code is not causal: it takes one sequence with a token for each slot, "
            "and a slot's gates see the mean of all of it. Here they see the slot's own token, the "
            "slots change after every `segment` tokens, and self-attention stays within those. "
            "`segment=null` gives a segment a token for each slot.",
            "Slots are `slot_width` wide, between a projection down and one up. The authors' are "
            "`d_model` wide, as with `slot_width=null`, which leaves room for very few.",
            "e joins A′. Otherwise nothing but a gate would carry a token into the slots.",
            "The output gate scales what is read. The paper's scales the slots, and the released "
            "code adds a token's new slot to its output.",
            "Slots are layer-normalised when read, and that read and the MLP start at zero. "
            "Without this, training finds the self-attention and never the slots.",
            "Each block has slots of its own; the released code passes one bank through them all.",
            "It counts as online, since the stream writes its slots. Surveys also list it as "
            "offline.",
        ),
        cost="Each segment reads the slots that the one before wrote.",
        shapes=({"segment": 4}, {"slot_width": 24}, {"feed": "input", "width": 8}),
    )

    def __init__(
        self,
        d_model: int,
        size: int = 32,
        heads: int = 1,
        width: int = 16,
        slot_width: int | None = 16,
        segment: int | None = 8,
        feed: str = "attention",
    ) -> None:
        super().__init__(d_model, size, heads=heads, width=width)
        self.slot_width = wide = d_model if slot_width is None else slot_width
        segment = size if segment is None else segment
        require_count(1, slot_width=wide, segment=segment)
        if feed not in FEEDS:
            raise unknown("feed", feed, FEEDS)
        self.segment, self.feed = min(segment, size), feed
        self.slot_query, self.slot_key, self.slot_value, self.slot_out = projections(
            wide, heads, slot_width or width
        )
        self.output_gate = constant_linear(wide, wide, 0.0)
        self.gates = constant_linear(2 * wide, 2 * wide, 0.0)
        self.mlp = nn.Sequential(nn.Linear(wide, wide), nn.ReLU(), constant_linear(wide, wide, 0.0))
        self.inner_norm, self.outer_norm = nn.LayerNorm(wide), nn.LayerNorm(wide)
        self.down, self.up = (
            nn.Identity() if slot_width is None else nn.Linear(*ends, bias=False)
            for ends in ((d_model, wide), (wide, d_model))
        )
        nn.init.ones_(self.gates.bias[wide:])
        nn.init.zeros_(self.slot_out.weight)

    def forward(self, x: Tensor, state: Bank | None = None) -> tuple[Tensor, Bank]:
        local, recalled, _, _, banks = zip(*self._pieces(x, state), strict=True)
        y = torch.cat(local, 1) + self._gated(torch.cat(recalled, 1))
        return y, map_tensors(self.as_state, banks[-1])

    def write(self, x: Tensor, state: Bank | None) -> Bank:
        *_, last = self._pieces(x, state)
        return map_tensors(self.as_state, last.bank)

    def read(self, x: Tensor, state: Bank | None) -> Tensor:
        slots, text, _ = state or self._empty(x)
        local = self.read_cache(x, text)
        return local + self._gated(
            self._from_slots(*self._probes(self._fed(x, local)), slots.to(x.dtype))
        )

    def diagnostics(self, x: Tensor, state: Bank | None) -> dict[str, Tensor]:
        changes = [piece.new - piece.old for piece in self._pieces(x, state)]
        return {"write size": torch.cat(changes, 1).float().norm(dim=-1)}

    def _pieces(self, x: Tensor, state: Bank | None) -> Iterator[Piece]:
        slots, text, waiting = state or self._empty(x)
        slots = slots.to(x.dtype)
        lengths = [span.stop - span.start for span in chunks(text.length, x.shape[1], self.segment)]
        text = self.entries(x).after(text)
        attended = self._within_segments(self.query(x), text)
        text = text.span(text.length // self.segment * self.segment)
        q, rate = self._probes(fed := self._fed(x, attended))
        parts = (part.split(lengths, 1) for part in (attended, fed, q))
        for local, e, q in zip(*parts, strict=True):
            old = slots.narrow(1, waiting.shape[1], e.shape[1])
            recalled = self._from_slots(q, rate, slots)
            mixed = self.inner_norm(old + recalled + e)
            admit, keep = self.gates(torch.cat([e, old.tanh()], -1)).sigmoid().chunk(2, -1)
            new = admit * self.outer_norm(mixed + self.mlp(mixed)).tanh() + keep * old
            waiting = joined(waiting if waiting.shape[1] else None, new)
            if waiting.shape[1] == self.segment:
                slots, waiting = joined(slots[:, self.segment :], waiting), waiting[:, :0]
            yield Piece(local, recalled, old, new, Bank(slots, text, waiting))

    def _within_segments(self, q: Tensor, text: Cache) -> Tensor:
        """Self-attention needs no slots, so the segments go through it together, as a batch."""
        if text.length <= self.segment:
            return self.out(self.attend(q, text))
        held, spare = text.length - q.shape[1], -text.length % self.segment

        def by_segment(part: Tensor, before: int = 0) -> Tensor:
            return F.pad(part, (0, 0, 0, 0, before, spare)).reshape(-1, self.segment, *q.shape[2:])

        o = self.attend(by_segment(q, held), text.map(by_segment))
        return self.out(o.reshape(len(q), -1, *q.shape[2:])[:, held : text.length])

    def _fed(self, x: Tensor, local: Tensor) -> Tensor:
        return self.down(local if self.feed == "attention" else x)

    def _probes(self, e: Tensor) -> tuple[Tensor, Tensor | None]:
        q = self.slot_query(e)
        return q, rate_of(self.recency, q)

    def _from_slots(self, q: Tensor, rate: Tensor | None, slots: Tensor) -> Tensor:
        slots = F.layer_norm(slots, slots.shape[-1:])
        k, v = self.slot_key(slots), self.slot_value(slots)
        o, _ = ops.softmax_attention(q, k, v, causal=False, recency=rate, backend=self.backend)
        return self.slot_out(o)

    def _gated(self, recalled: Tensor) -> Tensor:
        return self.up(self.output_gate(recalled).sigmoid() * recalled)

    def _empty(self, x: Tensor) -> Bank:
        slots = torch.eye(self.size, self.slot_width, dtype=x.dtype, device=x.device)
        slots = slots.expand(len(x), -1, -1)
        return Bank(slots, self.entries(x[:, :0]), slots[:, :0])

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memarch.errors import UsageError
from memarch.layers.attention.cache import NARROWEST_HEAD, PROTOCOL_POSITIONS, Cache, SoftmaxHeads
from memarch.layers.attention.packing import BITS, Packed, pack, unpack
from memarch.layers.base import require_count
from memarch.layers.card import Card
from memarch.layers.growing import appended
from memarch.layers.straight_through import carrier

OVER_TOKENS, OVER_CHANNELS = 2, 4


class QuantisedCache(NamedTuple):
    keys: Packed
    values: Packed
    tail: Cache
    """The unfinished group, exact."""
    straight_through: Cache | None
    """Zeros that take the gradient back to the packed entries. None outside training."""


class KVQuant(SoftmaxHeads):
    """Full attention, where each finished `group` of tokens is kept as codes of `bits` bits.

    code = round((z − min) / s) with s = (max − min) / (2^bits − 1). A key's range is that of its
    channel over the group; a value's is that of its token over the head's channels.
    """

    card = Card(
        family="attention",
        paper="KIVI, arXiv 2402.02750",
        size="head width",
        state=(
            "per head and packed token, 2 · size codes of `bits` bits and 2 + 2 · size / group "
            "numbers; 2 · size numbers for each token of the unfinished group"
        ),
        trust="equations",
        oracle="FLA naive_parallel_attn, over entries rounded to the nearest of their levels",
        departures=(
            PROTOCOL_POSITIONS,
            "Trained through a straight-through estimator; the paper quantises a trained model. "
            "In training the state holds a path for that gradient, which stores no numbers and "
            "counts as no bytes.",
            "Groups of 16 tokens, not 32, to suit short streams. A value's group is its head.",
            "Values are packed together with their keys; the paper keeps a sliding window of "
            "them exact.",
            "Each range is held in the state's dtype, and a read unpacks the whole cache.",
        ),
        shapes=({"bits": 4}, {"group": 32}),
    )
    min_size = NARROWEST_HEAD

    def __init__(
        self, d_model: int, size: int = 32, heads: int = 1, bits: int = 2, group: int = 16
    ) -> None:
        super().__init__(d_model, size, heads=heads, width=size)
        require_count(1, bits=bits, group=group)
        if bits not in BITS:
            raise UsageError(f"bits must be one of {BITS}, to fill whole bytes; got {bits}")
        if group * bits % 8:
            raise UsageError(f"group must be a multiple of {8 // bits} at bits={bits}, got {group}")
        self.bits, self.group = bits, group

    def forward(
        self, x: Tensor, state: QuantisedCache | None = None
    ) -> tuple[Tensor, QuantisedCache]:
        q, new = self.query(x), self.entries(x)
        exact, state = new.after(state and state.tail), self._stored(new, state)
        coarse = self._unpacked(state).map(lambda part: part.to(q.dtype))
        waiting, packed_before = exact.length - new.length, coarse.length - exact.length
        outputs = []
        for start in range(0, exact.length, self.group):
            stop = start + self.group
            seen = exact.span(start, stop).after(coarse.span(0, packed_before + start))
            outputs.append(self.attend(q[:, max(0, start - waiting) : stop - waiting], seen))
        return self.out(torch.cat(outputs, 1)), state

    def write(self, x: Tensor, state: QuantisedCache | None) -> QuantisedCache:
        return self._stored(self.entries(x), state)

    def read(self, x: Tensor, state: QuantisedCache | None) -> Tensor:
        return self.read_cache(x, state and self._unpacked(state))

    def _stored(self, new: Cache, state: QuantisedCache | None) -> QuantisedCache:
        exact = new.after(state and state.tail)
        groups = exact.length // self.group
        finished = exact.span(0, groups * self.group)
        grouped = finished.map(lambda part: part.unflatten(1, (groups, self.group)))
        keys = pack(grouped.keys, self.bits, OVER_TOKENS, self.as_state)
        values = pack(grouped.values, self.bits, OVER_CHANNELS, self.as_state)
        if state is not None:
            keys = Packed(*map(appended, state.keys, keys))
            values = Packed(*map(appended, state.values, values))
        zeros = None
        if self.training and (exact.keys.requires_grad or exact.values.requires_grad):
            zeros = finished.map(self.as_state).after(state and state.straight_through).map(carrier)
        return QuantisedCache(keys, values, exact.span(finished.length).map(self.as_state), zeros)

    def _unpacked(self, state: QuantisedCache) -> Cache:
        parts = [unpack(state.keys, self.bits), unpack(state.values, self.bits)]
        for index, zeros in enumerate(state.straight_through or ()):
            # Groups packed before training began have no zeros.
            parts[index] += F.pad(zeros, (0, 0, 0, 0, parts[index].shape[1] - zeros.shape[1], 0))
        return state.tail.map(lambda part: part.to(parts[0].dtype)).after(Cache(*parts))

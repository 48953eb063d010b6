"""The buffers and tile sizes of each launch. Sizes follow from the shapes, never from a timing."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from memarch_kernels.common import (
    INTERPRETED,
    block_size,
    empty_like,
    has_warp_group_products,
    shared_memory_bytes,
)
from memarch_kernels.recurrence.gradients import (
    channel_decay_gradients,
    scalar_decay_gradients,
)
from memarch_kernels.recurrence.prepare import (
    WEIGHT_ROWS,
    Prepared,
    prepare_channel_decay,
    prepare_scalar_decay,
)
from memarch_kernels.recurrence.scan import scan_backward, scan_forward
from memarch_kernels.recurrence.step import decode_step
from memarch_kernels.recurrence.tiles import Strided, strided, strided_state

KIB = 1024
SCRATCH_BYTES = 24 * KIB  # for a scan's changes of layout
STEP_VALUES = 32


def chunk_size(d_k: int, dtype: torch.dtype) -> int:
    """As long as shared memory allows. A float32 product keeps two copies of each operand there."""
    longest = 32 if dtype == torch.float32 else 64
    return longest if d_k <= 128 else longest // 2


def scan_values(d_k: int, d_v: int, dtype: torch.dtype) -> int:
    """The value channels whose state one program of a scan keeps in registers."""
    row_bytes = block_size(d_k) * dtype.itemsize
    if has_warp_group_products() and row_bytes <= (256 if dtype == torch.float32 else 512):
        return 64
    # Other tensor cores give every warp its own copy of the block.
    return block_size(d_v, 32 if row_bytes <= 256 else 16)


def scan_stages(elements: int, dtype: torch.dtype) -> int:
    """How many chunks' tiles, of `elements` each, a scan holds in shared memory.

    With three it fetches while it computes. With two it relies on a second program on the same
    multiprocessor for that, which is better than three that leave no room for a second.
    """
    stage = elements * dtype.itemsize * (2 if dtype == torch.float32 else 1)
    paired, alone = shared_memory_bytes() // 2, shared_memory_bytes() - SCRATCH_BYTES
    for room, stages in ((paired, 3), (paired, 2), (alone, 3), (alone, 2)):
        if stages * stage <= room:
            return stages
    return 1


class Call(NamedTuple):
    """The recurrence's tensor arguments, or their gradients."""

    q: Tensor | None
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor | None
    erase: Tensor | None
    state: Tensor | None


class Saved(NamedTuple):
    """What the backward pass takes over from the forward pass."""

    q: Tensor | None
    k: Tensor
    probe: Tensor | None
    """These three are what the scans read: under per-channel decay, decayed copies."""
    written: Tensor
    scores: Tensor | None
    inverse: Tensor | None
    weights: Tensor
    decay: Tensor


class Plan:
    """Runs the launches of one call."""

    def __init__(self, call: Call, scale: float, cu_seqlens: Tensor | None) -> None:
        self.call, self.scale = call, scale
        self.sequences, self.time, self.heads, self.d_v = call.v.shape
        self.d_k = call.k.shape[-1]
        self.decodes = self.time == 1 and cu_seqlens is None and call.q is not None
        self.probe = call.erase if call.beta is None else call.k
        self.per_channel = call.g is not None and call.g.ndim == 4
        self.chunk = chunk_size(self.d_k, call.k.dtype)
        # Wider blocks spill the registers of the kernels that take one chunk each.
        self.block = 16 if call.k.dtype == torch.float32 else 32
        self.key_block = block_size(self.d_k, 16 if self.per_channel else self.block)
        self.scan_values = scan_values(self.d_k, self.d_v, call.k.dtype)
        self.chunks = -(-self.time // self.chunk)
        self.slots = self.sequences * self.heads * self.chunks
        self.packing: dict[str, Any] = {"cu_seqlens": cu_seqlens, "count": None}
        if cu_seqlens is not None:
            self.sequences = self.packing["count"] = len(cu_seqlens) - 1
            self.slots = self.heads * (self.time // self.chunk + self.sequences)

    def step(self) -> tuple[Tensor | None, Tensor]:
        o, final = self._outputs()
        decode_step[self._value_grid(STEP_VALUES)](
            *self._strided(*self.call[:-1]),
            self._state(self.call.state, final),
            strided(o),
            self._state(final),
            self.scale,
            self.heads,
            int(self.call.state is not None),
            PER_CHANNEL=self.per_channel,
            BLOCK_K=block_size(self.d_k),
            BLOCK_V=STEP_VALUES,
        )
        return o, final

    def forward(self, for_backward: bool) -> tuple[Tensor | None, Tensor, Saved]:
        v = self.call.v
        operands, prepared = self._prepare()
        o, final = self._outputs()
        corrected = self.probe is not None
        written = empty_like(v) if corrected and for_backward else v
        scan_forward[self._value_grid(self.scan_values)](
            *self._strided(*operands, v),
            prepared,
            initial=self._state(self.call.state, final),
            o=strided(o),
            final=self._state(final),
            written=strided(written) if corrected else None,
            states=None,
            keep_written=int(for_backward),
            **self._scan_options(queries=o is not None, probes=corrected),
        )
        return o, final, Saved(*operands, written, *prepared)

    def backward(self, saved: Saved, d_o: Tensor | None, d_final: Tensor | None) -> Call:
        call = self.call if d_o is not None else self.call._replace(q=None)
        d = Call(*map(self._for_each_head, call[:2]), *map(empty_like, call[2:]))
        d_u = d.v if call.beta is None else empty_like(call.v)
        prepared = Prepared(saved.scores, saved.inverse, saved.weights, saved.decay)
        states, d_states = (call.k.new_empty(self.slots, self.d_v, self.d_k) for _ in range(2))
        # Once R is known the states follow from plain writes, so they need not be kept.
        scan_forward[self._value_grid(self.scan_values)](
            *self._strided(None, saved.k, None, saved.written),
            prepared._replace(scores=None, inverse=None),
            initial=self._state(call.state, saved.weights),
            o=None,
            final=None,
            written=None,
            states=states,
            keep_written=0,
            **self._scan_options(queries=False, probes=False),
        )
        scan_backward[self._value_grid(self.scan_values)](
            *self._strided(None if d_o is None else saved.q, saved.k, saved.probe),
            prepared,
            d_o=strided(d_o),
            d_final=self._state(d_final, saved.weights),
            d_u=strided(d_u),
            d_initial=self._state(d.state, saved.weights),
            d_states=d_states,
            has_final=int(d_final is not None),
            **self._scan_options(queries=d_o is not None, probes=self.probe is not None),
        )
        kernel = channel_decay_gradients if self.per_channel else scalar_decay_gradients
        kernel[(self.slots,)](
            *self._strided(call.q, call.k, self.probe, call.v, call.g, call.beta),
            *self._strided(d.q, d.k, d.erase, d.v, d.g, d.beta),
            *self._strided(saved.written, d_o, None if self.probe is None else d_u),
            states,
            d_states,
            BLOCK_K=self.key_block,
            BLOCK_V=block_size(self.d_v, self.block),
            **self._chunk_options(),
        )
        return d._replace(q=self._for_each_key_head(d.q), k=self._for_each_key_head(d.k))

    def _prepare(self) -> tuple[tuple[Any, Any, Any], Prepared]:
        q, k, _, g, beta, _, _ = self.call
        square = (self.slots, self.chunk, self.chunk)
        prepared = Prepared(
            scores=None if q is None else k.new_empty(square),
            inverse=None if self.probe is None else k.new_empty(square),
            weights=k.new_empty(self.slots, WEIGHT_ROWS.value, self.chunk, dtype=torch.float32),
            decay=k.new_empty(self.slots, self.d_k if self.per_channel else 1, dtype=torch.float32),
        )
        arguments = (*self._strided(q, k, self.probe, g, beta), prepared)
        if not self.per_channel:
            prepare_scalar_decay[(self.slots,)](*arguments, **self._chunk_options())
            return (q, k, self.probe), prepared
        decayed = self._for_each_head(q), self._for_each_head(k), self._for_each_head(self.probe)
        prepare_channel_decay[(self.slots,)](
            *arguments, *self._strided(*decayed), BLOCK_K=self.key_block, **self._chunk_options()
        )
        return decayed, prepared

    def _strided(self, *sequences: Tensor | None) -> list[Strided | None]:
        return [strided(x, self.heads) for x in sequences]

    def _state(self, x: Tensor | None, stand_in: Any = None) -> Strided:
        """The float32 `stand_in` is never touched. It lends an absent state an address."""
        return strided_state(stand_in if x is None else x, self.heads, self.d_k, self.d_v)

    def _for_each_head(self, x: Tensor | None) -> Any:
        """A buffer like a query or key, but for every value head: no two may write one element."""
        return None if x is None else x.new_empty(*x.shape[:2], self.heads, self.d_k)

    def _for_each_key_head(self, gradient: Tensor | None) -> Any:
        key_heads = self.call.k.shape[2]
        if gradient is None or key_heads == self.heads:
            return gradient
        return gradient.unflatten(2, (key_heads, -1)).sum(3)

    def _outputs(self) -> tuple[Tensor | None, Tensor]:
        q, v = self.call.q, self.call.v
        final = v.new_empty(self.sequences, self.heads, self.d_k, self.d_v, dtype=torch.float32)
        return None if q is None else empty_like(v), final

    def _value_grid(self, values: int) -> tuple[int]:
        return (self.sequences * self.heads * -(-self.d_v // values),)

    def _chunk_options(self) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "time": self.time,
            "heads": self.heads,
            **self.packing,
            "LAG": int(self.call.erase is not None),
            "LEVELS": self.chunk.bit_length() - 1,
            "num_stages": 3 if shared_memory_bytes() > 64 * KIB else 1,
        }

    def _scan_options(self, queries: bool, probes: bool) -> dict[str, Any]:
        probe_is_key = probes and self.call.beta is not None and not self.per_channel
        key_tiles = 1 + queries + (probes and not probe_is_key)
        row = key_tiles * block_size(self.d_k) + (queries + probes) * self.chunk + self.scan_values
        return {
            "has_initial": int(self.call.state is not None),
            "time": self.time,
            # Triton 3.6's interpreter cannot loop up to a run-time bound under NumPy 2.4.
            "chunks": tl.constexpr(self.chunks) if INTERPRETED else self.chunks,
            "heads": self.heads,
            **self.packing,
            "PROBE_IS_KEY": probe_is_key,
            "PER_CHANNEL": self.per_channel,
            "CHUNK": self.chunk,
            "BLOCK_K": block_size(self.d_k),
            "BLOCK_V": self.scan_values,
            "STAGES": scan_stages(self.chunk * row, self.call.k.dtype),
        }

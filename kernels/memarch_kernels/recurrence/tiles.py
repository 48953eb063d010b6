"""Where a chunk's tiles lie in memory, and how two of them are multiplied."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from memarch_kernels.common import block_size
from memarch_kernels.layout import coded_strides, decoded

padded = triton.constexpr_function(block_size)  # callable inside kernels


class Strided(NamedTuple):
    """A `[batch, rows, heads, width]` tensor as one kernel argument. Absent tensors are None."""

    data: Any
    batch_gap: Any
    """The batch stride less that of all rows."""
    row_stride: Any
    head_stride: Any
    column_stride: Any
    width: Any
    group: Any
    """How many consecutive heads of a launch share each head of this tensor."""


class Span(NamedTuple):
    """All the tokens of one head of one sequence. The fields are as in its first `Chunk`."""

    batch: Any
    head: Any
    first: Any
    length: Any
    slot: Any


class Chunk(NamedTuple):
    """Some consecutive tokens of one head of one sequence."""

    batch: Any
    head: Any
    first: Any
    """The first row, counted through the whole batch."""
    valid: Any
    """For each row from `first` on, whether it exists."""
    slot: Any
    """The position in buffers that hold one entry for each chunk."""


def strided(x: Tensor | None, heads: int | None = None) -> Strided | None:
    """An aligned sequence, whose rows are tokens. A gate without channels has width 1.

    `heads` are those of the launch, where `x` may have fewer.
    """
    if x is None:
        return None
    batch, row, head = coded_strides(x)  # only a gate's differ from the plain ones
    gap, width = (batch - x.shape[1] * row) * (len(x) > 1), x.shape[3] if x.ndim == 4 else 1
    group = tl.constexpr(1 if heads is None else heads // x.shape[2])
    return Strided(x, gap, row, head, 1, tl.constexpr(width), group)


def strided_state(x: Tensor, heads: int, d_k: int, d_v: int) -> Strided:
    """A dense state, transposed: kernels hold it with a row for each value channel."""
    size = d_k * d_v
    return Strided(x, heads * size - d_v, 1, size, d_v, tl.constexpr(d_k), tl.constexpr(1))


@triton.jit
def _offset(cu_seqlens: tl.tensor, number: tl.tensor, time: tl.tensor) -> tl.tensor:
    """Kept within the row, since the host cannot check what a replayed CUDA graph is given."""
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + number).to(tl.int64), 0), time)


@triton.jit
def span_of(
    sequence: tl.tensor,
    time: tl.tensor,
    heads: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    CHUNK: tl.constexpr,
) -> Span:
    """`sequence` counts heads, and then batches or the `count` packed sequences.

    Packed sequence n has the slots from start // CHUNK + n on. That leaves room for its chunks and
    at most one spare, so a head needs time // CHUNK + count slots whatever the offsets are.
    """
    number, head = sequence // heads, sequence % heads
    if cu_seqlens is None:
        span = Span(number, head, number * time, time, sequence * tl.cdiv(time, CHUNK))
    else:
        start, stop = _offset(cu_seqlens, number, time), _offset(cu_seqlens, number + 1, time)
        slot = head * (time // CHUNK + count) + start // CHUNK + number
        span = Span(tl.zeros_like(number), head, start, (stop - start).to(tl.int32), slot)
    return span


@triton.jit
def locate(span: Span, index: tl.tensor, CHUNK: tl.constexpr) -> Chunk:
    # A tensor comes first: Triton 3.8's interpreter cannot add one to a constant.
    valid = tl.arange(0, CHUNK) + index * CHUNK < span.length
    return Chunk(span.batch, span.head, span.first + index * CHUNK, valid, span.slot + index)


@triton.jit
def locate_own_chunk(
    time: tl.tensor, heads: tl.tensor, cu_seqlens: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr
) -> Chunk:
    """For a launch with one program a slot. A spare slot has no valid rows."""
    program = tl.program_id(0)
    if cu_seqlens is None:
        chunks = tl.cdiv(time, CHUNK)
        span = span_of((program // chunks).to(tl.int64), time, heads, None, None, CHUNK)
        index = program % chunks
    else:
        slots = time // CHUNK + count
        # Bisect for the last sequence that starts at or before this slot.
        low, high = tl.zeros_like(count), count
        while high - low > 1:
            middle = (low + high) // 2
            reached = _offset(cu_seqlens, middle, time) // CHUNK + middle <= program % slots
            low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
        sequence = low.to(tl.int64) * heads + program // slots
        span = span_of(sequence, time, heads, cu_seqlens, count, CHUNK)
        index = tl.maximum(program - span.slot, 0).to(tl.int32)
    return locate(span, index, CHUNK)


@triton.jit
def locate_own_values(
    heads: tl.tensor, D_V: tl.constexpr, BLOCK_V: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, Chunk]":
    """For a launch with one program a block of value channels.

    Returns its sequence, those channels, and the same as rows of the state.
    """
    blocks = (D_V + BLOCK_V - 1) // BLOCK_V
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    block = tl.program_id(0) % blocks
    values = block * BLOCK_V + tl.arange(0, BLOCK_V)
    return (
        sequence,
        values,
        locate(span_of(sequence, D_V, heads, None, None, BLOCK_V), block, BLOCK_V),
    )


@triton.jit
def _row_pointers(x: Strided, at: Chunk) -> tl.tensor:
    head = at.head // x.group
    step = x.row_stride
    first = at.batch * x.batch_gap + head * x.head_stride + at.first * step
    if x.width == 1:
        first, step = decoded(first, 1), decoded(step, 1)
    return x.data + first + tl.arange(0, at.valid.shape[0]).to(tl.int64) * step


@triton.jit
def _tile(x: Strided, at: Chunk, columns: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    pointers = _row_pointers(x, at)[:, None] + columns.to(tl.int64)[None, :] * x.column_stride
    return pointers, at.valid[:, None] & (columns < x.width)[None, :]


@triton.jit
def load(x: Strided, at: Chunk, columns: tl.tensor) -> tl.tensor:
    """Padding is 0, so tokens past the end neither decay nor write."""
    pointers, mask = _tile(x, at, columns)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store(x: Strided, at: Chunk, columns: tl.tensor, tile: tl.tensor) -> None:
    pointers, mask = _tile(x, at, columns)
    tl.store(pointers, tile.to(x.data.dtype.element_ty), mask)


@triton.jit
def load_gate(x: Strided, at: Chunk, ABSENT: tl.constexpr) -> tl.tensor:
    if x is None:
        gate = tl.full(at.valid.shape, ABSENT, tl.float32)
    else:
        gate = tl.load(_row_pointers(x, at), at.valid, other=0.0).to(tl.float32)
    return gate


@triton.jit
def store_gate(x: Strided, at: Chunk, gate: tl.tensor) -> None:
    tl.store(_row_pointers(x, at), gate.to(x.data.dtype.element_ty), at.valid)


@triton.jit
def only_if(given: tl.tensor, rows: Chunk) -> Chunk:
    """An absent state loads as zeros and is never stored, by the same binary as a given one."""
    return Chunk(rows.batch, rows.head, rows.first, rows.valid & (given != 0), rows.slot)


@triton.jit
def square_of(buffer: tl.tensor, at: Chunk) -> tl.tensor:
    """Pointers to the chunk's entry in a `[slots, chunk, chunk]` buffer."""
    size: tl.constexpr = at.valid.shape[0]
    token = tl.arange(0, size)
    return buffer + at.slot * size * size + (token[:, None] * size + token[None, :])


@triton.jit
def snapshot_of(
    at: Chunk,
    values: tl.tensor,
    channels: tl.tensor,
    D_V: tl.constexpr,
    D_K: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """Offsets into the chunk's entry in a `[slots, d_v, d_k]` buffer, and their mask."""
    offsets = at.slot * D_V * D_K + (values[:, None] * D_K + channels[None, :])
    return offsets, (values < D_V)[:, None] & (channels < D_K)[None, :]


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a b, summed in float32, with `a` rounded to the dtype of `b`."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee" if is_hip() else "tf32x3")


@triton.jit
def token_products(x: Strided, y: Strided, at: Chunk) -> tl.tensor:
    """⟨x_i, y_j⟩ for every pair of tokens."""
    block: tl.constexpr = padded(x.width, 64)
    products = tl.zeros((at.valid.shape[0], at.valid.shape[0]), tl.float32)
    for first in range(0, x.width, block):
        columns = first + tl.arange(0, block)
        products = matmul(load(x, at, columns), tl.trans(load(y, at, columns)), products)
    return products

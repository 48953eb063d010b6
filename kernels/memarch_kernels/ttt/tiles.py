"""What the kernels are given, and where their tiles lie in memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from memarch_kernels.common import program_index
from memarch_kernels.layout import decoded


class Inputs(NamedTuple):
    """Tensors, or their gradients. A kernel sees each as a `View`."""

    q: Any
    k: Any
    target: Any
    eta: Any
    tau: Any
    gain: Any
    shift: Any


class Saved(NamedTuple):
    z: Any
    y: Any
    weights: Any
    """W as each chunk finds it, then the final one, stacked along the rows."""
    pending: Any


class View(NamedTuple):
    """A tensor as `[batch, rows, heads, columns]`, with coded strides: 0 for an axis it lacks."""

    data: Any
    batch_stride: Any
    row_stride: Any
    head_stride: Any


class Shape(NamedTuple):
    """Compile-time constants."""

    d_k: Any
    d_v: Any
    chunk: Any
    block_k: Any
    block_v: Any
    """All of d_v, which the layer norm ties together."""
    precision: Any


class Rows(NamedTuple):
    """Some rows of one head of one sequence."""

    batch: Any
    head: Any
    index: Any
    valid: Any


@triton.jit
def own_chunk(time: tl.tensor, n: Shape) -> "tuple[tl.tensor, tl.tensor]":
    """For a launch with one program a chunk: its sequence, and its index in that sequence."""
    return program_index() // tl.cdiv(time, n.chunk), tl.program_id(0) % tl.cdiv(time, n.chunk)


@triton.jit
def rows_of(
    sequence: tl.tensor, heads: tl.tensor, first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr
) -> Rows:
    row = tl.arange(0, SIZE)
    return Rows(sequence // heads, sequence % heads, tl.cast(first, tl.int64) + row, row < count)


@triton.jit
def state_rows(at: Rows, slot: tl.tensor, first: tl.tensor, n: Shape) -> Rows:
    """A block of the d_k + 1 rows of the `slot`-th matrix in a stack."""
    row = first + tl.arange(0, n.block_k)
    return Rows(at.batch, at.head, tl.cast(slot, tl.int64) * (n.d_k + 1) + row, row <= n.d_k)


@triton.jit
def _row_pointers(x: View, at: Rows, WIDTH: tl.constexpr) -> tl.tensor:
    first = x.data + decoded(at.batch * x.batch_stride + at.head * x.head_stride, WIDTH)
    return first + at.index * decoded(x.row_stride, WIDTH)


@triton.jit
def _tile(
    x: View, at: Rows, columns: tl.tensor, WIDTH: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    pointers = _row_pointers(x, at, WIDTH)[:, None] + columns[None, :]
    return pointers, at.valid[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def load_some_values(x: View, at: Rows, columns: tl.tensor, n: Shape) -> tl.tensor:
    pointers, mask = _tile(x, at, columns, n.d_v)
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def load_values(x: View, at: Rows, n: Shape) -> tl.tensor:
    """Whole rows of width d_v, padded with 0."""
    return load_some_values(x, at, tl.arange(0, n.block_v), n)


@triton.jit
def store_values(x: View, at: Rows, tile: tl.tensor, n: Shape) -> None:
    pointers, mask = _tile(x, at, tl.arange(0, n.block_v), n.d_v)
    tl.store(pointers, tile.to(x.data.dtype.element_ty), mask)


@triton.jit
def load_keys(x: View, at: Rows, first: tl.tensor, n: Shape) -> tl.tensor:
    """A block of the columns of [x, 1]."""
    columns = first + tl.arange(0, n.block_k)
    pointers, mask = _tile(x, at, columns, n.d_k)
    keys = tl.load(pointers, mask, other=0.0).to(tl.float32)
    return tl.where((columns == n.d_k)[None, :], 1.0, keys)


@triton.jit
def store_keys(x: View, at: Rows, first: tl.tensor, tile: tl.tensor, n: Shape) -> None:
    pointers, mask = _tile(x, at, first + tl.arange(0, n.block_k), n.d_k)
    tl.store(pointers, tile.to(x.data.dtype.element_ty), mask)


@triton.jit
def load_column(x: View, at: Rows) -> tl.tensor:
    """One number a row, as `[rows, 1]`."""
    return tl.load(_row_pointers(x, at, 1), at.valid, other=0.0)[:, None]


@triton.jit
def store_column(x: View, at: Rows, column: tl.tensor) -> None:
    tl.store(_row_pointers(x, at, 1)[:, None], column, at.valid[:, None])


@triton.jit
def load_channels(x: View, at: Rows, n: Shape) -> tl.tensor:
    """The head's gain or shift, as `[1, columns]`."""
    columns = tl.arange(0, n.block_v)
    pointers = x.data + decoded(at.head * x.head_stride, n.d_v) + columns
    return tl.load(pointers, columns < n.d_v, other=0.0)[None, :]


@triton.jit
def copy_matrix(
    target: View, to_slot: tl.tensor, source: View, from_slot: tl.tensor, at: Rows, n: Shape
) -> None:
    for first in range(0, n.d_k + 1, n.block_k):
        tile = load_values(source, state_rows(at, from_slot, first, n), n)
        store_values(target, state_rows(at, to_slot, first, n), tile, n)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor, n: Shape) -> tl.tensor:
    """total + a b. `total` may be None."""
    return tl.dot(a, b, total, input_precision=n.precision)


@triton.jit
def overlaps(x: View, k: View, at: Rows, n: Shape) -> tl.tensor:
    """[x_i, 1] · [k_j, 1] for every pair of tokens."""
    total = tl.zeros((n.chunk, n.chunk), tl.float32)
    for first in range(0, n.d_k + 1, n.block_k):
        total = matmul(load_keys(x, at, first, n), tl.trans(load_keys(k, at, first, n)), total, n)
    return total


@triton.jit
def apply_state(
    x: View, state: Saved, slot: tl.tensor, own: tl.tensor, rate: tl.tensor, at: Rows, n: Shape
) -> tl.tensor:
    """own ⊙ [x, 1] W + rate ⊙ [x, 1] P, with a factor of each kind for each token."""
    total = tl.zeros((n.chunk, n.block_v), tl.float32)
    for first in range(0, n.d_k + 1, n.block_k):
        keys, rows = load_keys(x, at, first, n), state_rows(at, slot, first, n)
        total = matmul(own * keys, load_values(state.weights, rows, n), total, n)
        total = matmul(rate * keys, load_values(state.pending, rows, n), total, n)
    return total

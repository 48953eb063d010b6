"""Reading and writing rows of one head of a `[batch, time, heads, width]` tensor."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from memarch_kernels.layout import aligned, coded_strides, decoded


def strided(x: Tensor) -> tuple[Any, ...]:
    """A tensor with its coded batch, time and head strides, as one kernel argument."""
    x = aligned(x)
    return x, *coded_strides(x)


@triton.jit
def head_of(x: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tuple:
    """A tensor, the offset of a head's first row, and the step to the next. Indices are 64-bit."""
    return x[0], batch * x[1] + head * x[3], x[2]


@triton.jit
def row_starts(head: tl.tuple, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return head[0] + decoded(head[1], WIDTH) + rows.to(tl.int64) * decoded(head[2], WIDTH)


@triton.jit
def load_rows(
    head: tl.tuple, rows: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """A `[rows, PADDED]` tile, with zeros past WIDTH and in the rows that are not valid."""
    columns = tl.arange(0, PADDED)[None, :]
    addresses = row_starts(head, rows, WIDTH)[:, None] + columns
    return tl.load(addresses, valid[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def store_rows(
    head: tl.tuple, rows: tl.tensor, valid: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, tile.shape[1])[None, :]
    addresses = row_starts(head, rows, WIDTH)[:, None] + columns
    tl.store(addresses, tile.to(head[0].dtype.element_ty), valid[:, None] & (columns < WIDTH))

"""Which steps each token of a chunk sees, and at what rate."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from memarch_kernels.layout import decoded
from memarch_kernels.ttt.tiles import Rows, Shape, View, load_column, rows_of


class Schedule(NamedTuple):
    group: Any
    """Each token's mini-batch, counted from the one that is open as the chunk starts."""
    groups: Any
    """How many mini-batches the chunk touches."""
    closed: Any
    """How many of them end within it."""
    tau: Any
    """Each token's own τ, as a column."""
    last_tau: Any


@triton.jit
def locate(
    tau: View,
    sequence: tl.tensor,
    index: tl.tensor,
    time: tl.tensor,
    heads: tl.tensor,
    mini_batch: tl.tensor,
    phase: tl.tensor,
    n: Shape,
) -> "tuple[Rows, Schedule]":
    """Chunk `index` of `sequence`, which counts heads and then batches."""
    length = tl.minimum(time - index * n.chunk, n.chunk)
    at = rows_of(sequence, heads, index * n.chunk, length, n.chunk)
    seen = (phase + index * n.chunk) % mini_batch
    position = seen + tl.arange(0, n.chunk)
    own = load_column(tau, Rows(at.batch, at.head, (position % mini_batch).to(tl.int64), at.valid))
    last = tl.load(tau.data + tl.cast(mini_batch - 1, tl.int64) * decoded(tau.row_stride, 1))
    end = seen + length
    return at, Schedule(
        position // mini_batch, tl.cdiv(end, mini_batch), end // mini_batch, own, last
    )


@triton.jit
def earlier(when: Schedule) -> tl.tensor:
    """Whether token j's mini-batch has ended before token i's."""
    return when.group[None, :] < when.group[:, None]


@triton.jit
def alongside(when: Schedule) -> tl.tensor:
    """Whether token j is in token i's mini-batch, and not after it."""
    token = tl.arange(0, when.group.shape[0])
    return (when.group[None, :] == when.group[:, None]) & (token[None, :] <= token[:, None])


@triton.jit
def train_rates(when: Schedule) -> "tuple[tl.tensor, tl.tensor]":
    """a and A: a step is taken from a model that has only the finished mini-batches."""
    return (
        tl.where(when.group[:, None] > 0, when.last_tau, 0.0),
        tl.where(earlier(when), when.last_tau, 0.0),
    )


@triton.jit
def read_rates(when: Schedule) -> "tuple[tl.tensor, tl.tensor]":
    """c and C: a read also sees its own mini-batch so far."""
    return (
        tl.where(when.group[:, None] > 0, when.last_tau, when.tau),
        tl.where(earlier(when), when.last_tau, tl.where(alongside(when), when.tau, 0.0)),
    )


@triton.jit
def write_rates(when: Schedule) -> "tuple[tl.tensor, tl.tensor]":
    """The factor of each token's step in the next W, and in the next P."""
    finished = when.group[:, None] < when.closed
    return tl.where(finished, -when.last_tau, 0.0), tl.where(finished, 0.0, 1.0)

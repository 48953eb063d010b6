"""The last backward kernel: the gradients of q, k and τ, for every chunk at once."""

import triton
import triton.language as tl

from memarch_kernels.common import program_index
from memarch_kernels.ttt.forward import RUNTIME_SIZES
from memarch_kernels.ttt.schedule import (
    alongside,
    earlier,
    locate,
    read_rates,
    train_rates,
    write_rates,
)
from memarch_kernels.ttt.tiles import (
    Inputs,
    Rows,
    Saved,
    Shape,
    View,
    load_keys,
    load_some_values,
    load_values,
    matmul,
    overlaps,
    own_chunk,
    state_rows,
    store_column,
    store_keys,
)


@triton.jit
def _row_sums(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _products(a: View, a_rows: Rows, b: View, b_rows: Rows, n: Shape) -> tl.tensor:
    """a bᵀ, a few value channels at a time: whole rows would not fit in registers."""
    block: tl.constexpr = 32 if n.d_v > 16 else 16
    total = tl.zeros((a_rows.valid.shape[0], b_rows.valid.shape[0]), tl.float32)
    for first in range(0, n.d_v, block):
        columns = first + tl.arange(0, block)
        right = tl.trans(load_some_values(b, b_rows, columns, n))
        total = matmul(load_some_values(a, a_rows, columns, n), right, total, n)
    return total


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def keys_back(
    x: Inputs,
    d: Inputs,
    saved: Saved,
    d_saved: Saved,
    steps: View,
    d_last_tau: tl.tensor,
    time: tl.tensor,
    heads: tl.tensor,
    mini_batch: tl.tensor,
    phase: tl.tensor,
    n: Shape,
) -> None:
    """`d.tau` gets each token's own share. The last τ, which all use, gets one more a chunk."""
    x, d, saved, d_saved = Inputs(*x), Inputs(*d), Saved(*saved), Saved(*d_saved)
    sequence, index = own_chunk(time, n)
    at, when = locate(x.tau, sequence, index, time, heads, mini_batch, phase, n)
    rate, rates = train_rates(when)
    into_weights, into_pending = write_rates(when)
    later, finished = when.group[:, None] > 0, when.group[:, None] < when.closed
    d_coupling = -_products(d_saved.z, at, steps, at, n)
    d_last = _row_sums(tl.where(earlier(when), d_coupling * overlaps(x.k, x.k, at, n), 0.0))
    d_key_pairs = rates * d_coupling + tl.trans(rates * d_coupling)
    if x.q is not None:
        read_rate, pair_rates = read_rates(when)
        d_coupling = -_products(d_saved.y, at, steps, at, n)
        d_rates, d_read_pairs = d_coupling * overlaps(x.q, x.k, at, n), pair_rates * d_coupling
        d_last += _row_sums(tl.where(earlier(when), d_rates, 0.0))
        d_own = _row_sums(tl.where(alongside(when), d_rates, 0.0))

    carried = 0.0
    for first in range(0, n.d_k + 1, n.block_k):
        keys = load_keys(x.k, at, first, n)
        before, after = state_rows(at, index, first, n), state_rows(at, index + 1, first, n)
        pending = load_values(saved.pending, before, n)
        carried += tl.sum(load_values(d_saved.weights, after, n) * pending)

        written = _products(steps, at, d_saved.weights, after, n)
        d_last -= tl.where(finished, _row_sums(keys * written), 0.0)
        d_keys = into_weights * written
        d_keys += into_pending * _products(steps, at, d_saved.pending, after, n)
        via_pending = _products(d_saved.z, at, saved.pending, before, n)
        d_last -= tl.where(later, _row_sums(keys * via_pending), 0.0)
        d_keys += _products(d_saved.z, at, saved.weights, before, n) - rate * via_pending
        d_keys = matmul(d_key_pairs, keys, d_keys, n)
        if x.q is not None:
            queries = load_keys(x.q, at, first, n)
            d_keys = matmul(tl.trans(d_read_pairs), queries, d_keys, n)
            via_pending = _products(d_saved.y, at, saved.pending, before, n)
            d_rate = -_row_sums(queries * via_pending)
            d_last += tl.where(later, d_rate, 0.0)
            d_own += tl.where(later, 0.0, d_rate)
            d_queries = _products(d_saved.y, at, saved.weights, before, n) - read_rate * via_pending
            store_keys(d.q, at, first, matmul(d_read_pairs, keys, d_queries, n), n)
        store_keys(d.k, at, first, d_keys, n)
    if x.q is not None:
        store_column(d.tau, Rows(at.batch, at.head, at.index + phase, at.valid), d_own)
    tl.store(d_last_tau + program_index(), tl.sum(d_last) - tl.where(when.closed > 0, carried, 0.0))

"""The forward kernels."""

import triton
import triton.language as tl

from memarch_kernels.common import program_index
from memarch_kernels.ttt.norm import load_loss, standardise, steps_from
from memarch_kernels.ttt.schedule import locate, read_rates, train_rates, write_rates
from memarch_kernels.ttt.tiles import (
    Inputs,
    Saved,
    Shape,
    View,
    apply_state,
    copy_matrix,
    load_channels,
    load_keys,
    load_values,
    matmul,
    overlaps,
    own_chunk,
    rows_of,
    state_rows,
    store_values,
)

RUNTIME_SIZES = ["time", "heads", "mini_batch", "phase", "slots"]
"""Triton would otherwise compile again when one of these is 1 or a multiple of 16."""


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def train(
    x: Inputs,
    saved: Saved,
    initial: Saved,
    final: Saved,
    slots: tl.tensor,
    time: tl.tensor,
    heads: tl.tensor,
    mini_batch: tl.tensor,
    phase: tl.tensor,
    n: Shape,
) -> None:
    """One program a sequence. With two `slots`, the stack of states keeps only the newest."""
    x, saved, initial, final = Inputs(*x), Saved(*saved), Saved(*initial), Saved(*final)
    sequence, chunks = program_index(), tl.cdiv(time, n.chunk)
    head = rows_of(sequence, heads, 0, 0, 1)
    copy_matrix(saved.weights, 0, initial.weights, 0, head, n)
    copy_matrix(saved.pending, 0, initial.pending, 0, head, n)
    index = 0
    while index < chunks:
        at, when = locate(x.tau, sequence, index, time, heads, mini_batch, phase, n)
        rate, rates = train_rates(when)
        coupling, loss = -rates * overlaps(x.k, x.k, at, n), load_loss(x, at, n)
        tl.debug_barrier()  # other threads stored this chunk's state
        entering = apply_state(x.k, saved, index % slots, 1.0, -rate, at, n)
        z, steps = entering, steps_from(entering, loss, n)
        settled = 1
        while settled < when.groups:
            z = matmul(coupling, steps, entering, n)
            steps = steps_from(z, loss, n)
            settled += 1
        store_values(saved.z, at, z, n)

        into_weights, into_pending = write_rates(when)
        for first in range(0, n.d_k + 1, n.block_k):
            keys, rows = load_keys(x.k, at, first, n), state_rows(at, index % slots, first, n)
            pending = load_values(saved.pending, rows, n)
            weights = load_values(saved.weights, rows, n)
            weights -= tl.where(when.closed > 0, when.last_tau * pending, 0.0)
            pending = tl.where(when.closed > 0, 0.0, pending)
            weights = matmul(tl.trans(into_weights * keys), steps, weights, n)
            pending = matmul(tl.trans(into_pending * keys), steps, pending, n)
            rows = state_rows(at, (index + 1) % slots, first, n)
            store_values(saved.weights, rows, weights, n)
            store_values(saved.pending, rows, pending, n)
        index += 1
    tl.debug_barrier()
    copy_matrix(final.weights, 0, saved.weights, chunks % slots, head, n)
    copy_matrix(final.pending, 0, saved.pending, chunks % slots, head, n)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def read(
    x: Inputs,
    saved: Saved,
    o: View,
    time: tl.tensor,
    heads: tl.tensor,
    mini_batch: tl.tensor,
    phase: tl.tensor,
    n: Shape,
) -> None:
    x, saved = Inputs(*x), Saved(*saved)
    sequence, index = own_chunk(time, n)
    at, when = locate(x.tau, sequence, index, time, heads, mini_batch, phase, n)
    rate, rates = read_rates(when)
    y = apply_state(x.q, saved, index, 1.0, -rate, at, n)
    steps = steps_from(load_values(saved.z, at, n), load_loss(x, at, n), n)
    y = matmul(-rates * overlaps(x.q, x.k, at, n), steps, y, n)
    if saved.y is not None:
        store_values(saved.y, at, y, n)
    norm = standardise(y, n)
    store_values(o, at, load_channels(x.gain, at, n) * norm.unit + load_channels(x.shift, at, n), n)

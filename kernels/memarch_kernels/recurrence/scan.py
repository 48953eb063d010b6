"""The loops over chunks, which carry a block of the state, or of its gradient, in registers.

Everything with a value axis is held transposed, as `[value channel, ·]`. Each result is then the
left operand of the next product, which tensor cores take from registers, and every right operand
is a tile that was fetched ahead into shared memory.
"""

import triton
import triton.language as tl

from memarch_kernels.recurrence.prepare import PROBE, READ, VALUE, WRITE, Prepared, weights_of
from memarch_kernels.recurrence.tiles import (
    Chunk,
    Strided,
    load,
    locate,
    locate_own_values,
    matmul,
    only_if,
    snapshot_of,
    span_of,
    square_of,
    store,
)

RUN_TIME = ["has_initial", "time", "chunks", "heads", "cu_seqlens", "count"]


@triton.jit
def _weights(prepared: Prepared, at: Chunk, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(weights_of(prepared, at, ROW))[None, :]


@triton.jit
def _chunk_decay(
    prepared: Prepared, at: Chunk, channels: tl.tensor, D_K: tl.constexpr, PER_CHANNEL: tl.constexpr
) -> tl.tensor:
    if PER_CHANNEL:
        decay = tl.load(prepared.decay + at.slot * D_K + channels, channels < D_K, other=0.0)[None]
    else:
        decay = tl.load(prepared.decay + at.slot)
    return decay


@triton.jit(do_not_specialize=["keep_written", *RUN_TIME])
def scan_forward(
    q: Strided,
    k: Strided,
    probe: Strided,
    v: Strided,
    prepared: Prepared,
    initial: Strided,
    o: Strided,
    final: Strided,
    written: Strided,
    states: tl.tensor,
    keep_written: tl.tensor,
    has_initial: tl.tensor,
    time: tl.tensor,
    chunks: tl.tensor,
    heads: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    PROBE_IS_KEY: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Fill whichever are given of `o`, `final`, `written` (R) and `states` (entering each chunk).

    `keep_written` is not a constant, so that inference runs the very code that training does.
    """
    dtype: tl.constexpr = k.data.dtype.element_ty
    sequence, values, rows = locate_own_values(heads, v.width, BLOCK_V)
    span = span_of(sequence, time, heads, cu_seqlens, count, CHUNK)
    if cu_seqlens is not None:
        chunks = tl.cdiv(span.length, CHUNK)
    channels = tl.arange(0, BLOCK_K)
    state = load(initial, only_if(has_initial, rows), channels)
    for index in tl.range(chunks, num_stages=STAGES):
        at = locate(span, index, CHUNK)
        keys, entering = load(k, at, channels), state.to(dtype)
        if states is not None:
            offsets, mask = snapshot_of(at, values, channels, v.width, k.width)
            tl.store(states + offsets, entering, mask)

        update = tl.trans(load(v, at, values)).to(tl.float32)
        if probe is not None:
            probes = keys if PROBE_IS_KEY else load(probe, at, channels)
            recalled = matmul(entering, tl.trans(probes)) * _weights(prepared, at, PROBE)
            update = update * _weights(prepared, at, VALUE) - recalled
            update = matmul(update, tl.trans(tl.load(square_of(prepared.inverse, at))))
            if keep_written:
                store(written, at, values, tl.trans(update))
        if q is not None:
            read = matmul(entering, tl.trans(load(q, at, channels))) * _weights(prepared, at, READ)
            read = matmul(update, tl.trans(tl.load(square_of(prepared.scores, at))), read)
            store(o, at, values, tl.trans(read))

        state *= _chunk_decay(prepared, at, channels, k.width, PER_CHANNEL)
        state = matmul(update * _weights(prepared, at, WRITE), keys, state)
    if final is not None:
        store(final, rows, channels, state)


@triton.jit(do_not_specialize=["has_final", *RUN_TIME])
def scan_backward(
    q: Strided,
    k: Strided,
    probe: Strided,
    prepared: Prepared,
    d_o: Strided,
    d_final: Strided,
    d_u: Strided,
    d_initial: Strided,
    d_states: tl.tensor,
    has_final: tl.tensor,
    has_initial: tl.tensor,
    time: tl.tensor,
    chunks: tl.tensor,
    heads: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    PROBE_IS_KEY: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Fill the gradients of U, of the initial state, and of the state leaving each chunk."""
    dtype: tl.constexpr = k.data.dtype.element_ty
    sequence, values, rows = locate_own_values(heads, d_u.width, BLOCK_V)
    span = span_of(sequence, time, heads, cu_seqlens, count, CHUNK)
    if cu_seqlens is not None:
        chunks = tl.cdiv(span.length, CHUNK)
    channels = tl.arange(0, BLOCK_K)
    d_state = load(d_final, only_if(has_final, rows), channels)
    for done in tl.range(chunks, num_stages=STAGES):
        # The tensor comes first, since `chunks` is a constant under the interpreter.
        at = locate(span, -done + chunks - 1, CHUNK)
        keys, d_leaving = load(k, at, channels), d_state.to(dtype)
        offsets, mask = snapshot_of(at, values, channels, d_u.width, k.width)
        tl.store(d_states + offsets, d_leaving, mask)

        d_update = matmul(d_leaving, tl.trans(keys)) * _weights(prepared, at, WRITE)
        d_state *= _chunk_decay(prepared, at, channels, k.width, PER_CHANNEL)
        if q is not None:
            d_read = tl.trans(load(d_o, at, values))
            d_update = matmul(d_read, tl.load(square_of(prepared.scores, at)), d_update)
            d_state = matmul(d_read * _weights(prepared, at, READ), load(q, at, channels), d_state)
        if probe is not None:
            probes = keys if PROBE_IS_KEY else load(probe, at, channels)
            d_update = matmul(d_update, tl.load(square_of(prepared.inverse, at)))
            d_state = matmul(-d_update * _weights(prepared, at, PROBE), probes, d_state)
        store(d_u, at, values, tl.trans(d_update))
    store(d_initial, only_if(has_initial, rows), channels, d_state)

"""One token, for decoding: a single pass over the state, in float32."""

import triton
import triton.language as tl

from memarch_kernels.recurrence.tiles import (
    Chunk,
    Strided,
    load,
    load_gate,
    locate,
    locate_own_values,
    only_if,
    span_of,
    store,
)


@triton.jit
def _row(x: Strided, at: Chunk, columns: tl.tensor) -> tl.tensor:
    return load(x, at, columns).to(tl.float32)


@triton.jit(do_not_specialize=["heads", "has_initial"])
def decode_step(
    q: Strided,
    k: Strided,
    v: Strided,
    g: Strided,
    beta: Strided,
    erase: Strided,
    initial: Strided,
    o: Strided,
    final: Strided,
    scale: float,
    heads: tl.tensor,
    has_initial: tl.tensor,
    PER_CHANNEL: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    sequence, values, rows = locate_own_values(heads, v.width, BLOCK_V)
    channels = tl.arange(0, BLOCK_K)
    at = locate(span_of(sequence, 1, heads, None, None, 1), 0, 1)
    state, key = load(initial, only_if(has_initial, rows), channels), _row(k, at, channels)
    update = tl.reshape(_row(v, at, values), (BLOCK_V,))
    if erase is not None:
        update -= tl.sum(state * _row(erase, at, channels), 1)
    state *= tl.exp(_row(g, at, channels) if PER_CHANNEL else load_gate(g, at, 0.0)[:, None])
    if beta is not None:
        update = load_gate(beta, at, 1.0) * (update - tl.sum(state * key, 1))
    state += update[:, None] * key
    store(final, rows, channels, state)
    store(o, at, values, scale * tl.sum(state * _row(q, at, channels), 1)[None, :])

"""The part of each chunk that does not depend on the state, for all chunks in parallel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from memarch_kernels.recurrence.decay import (
    bounded,
    decay_over,
    pairs_at,
    pairwise_decay,
    running_sum,
    scalar_decays,
    span_from_start,
    span_to_end,
    span_to_middle,
)
from memarch_kernels.recurrence.inverse import invert_unit_lower
from memarch_kernels.recurrence.tiles import (
    Chunk,
    Strided,
    load,
    load_gate,
    locate_own_chunk,
    matmul,
    square_of,
    store,
    token_products,
)

# The rows of `Prepared.weights`.
READ, PROBE, WRITE, VALUE, WEIGHT_ROWS = (tl.constexpr(row) for row in range(5))


class Prepared(NamedTuple):
    """Buffers with an entry for each chunk."""

    scores: Any
    """P, times the scale. None without queries."""
    inverse: Any
    """(I + L)⁻¹. None for plain writes."""
    weights: Any
    """For each token, the factors of its query, probe, key and value."""
    decay: Any
    """e^(G_end): a number, or one for each key channel."""


@triton.jit
def weights_of(prepared: Prepared, at: Chunk, ROW: tl.constexpr) -> tl.tensor:
    size: tl.constexpr = at.valid.shape[0]
    return prepared.weights + (at.slot * WEIGHT_ROWS + ROW) * size + tl.arange(0, size)


@triton.jit(do_not_specialize=["time", "heads", "cu_seqlens", "count"])
def prepare_scalar_decay(
    q: Strided,
    k: Strided,
    probe: Strided,
    g: Strided,
    beta: Strided,
    prepared: Prepared,
    scale: float,
    time: tl.tensor,
    heads: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    LAG: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """One gate a token, or none: decay becomes weights, and the scans read q and k in place."""
    dtype: tl.constexpr = k.data.dtype.element_ty
    at = locate_own_chunk(time, heads, cu_seqlens, count, 1 << LEVELS)
    gates, strength = bounded(load_gate(g, at, 0.0)), load_gate(beta, at, 1.0)
    total = running_sum(gates, dtype)
    from_start, reach, to_end, decay = scalar_decays(total, gates, LAG)
    tl.store(weights_of(prepared, at, READ), scale * from_start)
    tl.store(weights_of(prepared, at, PROBE), strength * reach)
    tl.store(weights_of(prepared, at, WRITE), to_end)
    tl.store(weights_of(prepared, at, VALUE), strength)
    tl.store(prepared.decay + at.slot, decay)

    if q is not None:
        scores = scale * token_products(q, k, at) * pairwise_decay(total, total, 0)
        tl.store(square_of(prepared.scores, at), scores.to(dtype))
    if probe is not None:
        overlap = token_products(probe, k, at) * pairwise_decay(total - LAG * gates, total, 1)
        inverse = invert_unit_lower(strength[:, None] * overlap, LEVELS, dtype)
        tl.store(square_of(prepared.inverse, at), inverse.to(dtype))


@triton.jit(do_not_specialize=["time", "heads", "cu_seqlens", "count"])
def prepare_channel_decay(
    q: Strided,
    k: Strided,
    probe: Strided,
    g: Strided,
    beta: Strided,
    prepared: Prepared,
    decayed_q: Strided,
    decayed_k: Strided,
    decayed_probe: Strided,
    scale: float,
    time: tl.tensor,
    heads: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    LAG: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One gate a channel: the scans read copies of q, k and the probe with the decay applied."""
    dtype: tl.constexpr = k.data.dtype.element_ty
    at = locate_own_chunk(time, heads, cu_seqlens, count, 1 << LEVELS)
    token = tl.arange(0, 1 << LEVELS)
    strength = load_gate(beta, at, 1.0)
    tl.store(weights_of(prepared, at, READ), scale)
    tl.store(weights_of(prepared, at, PROBE), strength)
    tl.store(weights_of(prepared, at, WRITE), 1.0)
    tl.store(weights_of(prepared, at, VALUE), strength)

    scores = tl.zeros((1 << LEVELS, 1 << LEVELS), tl.float32)
    overlap = tl.zeros_like(scores)
    for first in range(0, k.width, BLOCK_K):
        channels = first + tl.arange(0, BLOCK_K)
        gates, keys = bounded(load(g, at, channels)), load(k, at, channels)
        decay = tl.exp(tl.sum(gates, 0))
        tl.store(prepared.decay + at.slot * k.width + channels, decay, channels < k.width)
        store(decayed_k, at, channels, keys * decay_over(span_to_end(token), gates, dtype))
        if q is not None:
            queries = load(q, at, channels)
            from_start = decay_over(span_from_start(token, 0), gates, dtype)
            store(decayed_q, at, channels, queries * from_start)
            own = token[:, None] == token[None, :]
            scores += tl.where(own, matmul(queries, tl.trans(keys)), 0.0)
        if probe is not None:
            probes = keys if beta is not None else load(probe, at, channels)
            reach = decay_over(span_from_start(token, LAG), gates, dtype)
            store(decayed_probe, at, channels, probes * reach)

        for level in range(LEVELS):
            pairs = pairs_at(token, level)
            fade = decay_over(span_to_middle(token, level, 0), gates, dtype)
            faded_keys = tl.trans((keys * fade).to(dtype))
            if q is not None:
                scores += tl.where(pairs, matmul(queries * fade, faded_keys), 0.0)
            if probe is not None:
                if LAG:
                    fade = decay_over(span_to_middle(token, level, LAG), gates, dtype)
                overlap += tl.where(pairs, matmul(probes * fade, faded_keys), 0.0)

    if q is not None:
        tl.store(square_of(prepared.scores, at), (scale * scores).to(dtype))
    if probe is not None:
        inverse = invert_unit_lower(strength[:, None] * overlap, LEVELS, dtype)
        tl.store(square_of(prepared.inverse, at), inverse.to(dtype))

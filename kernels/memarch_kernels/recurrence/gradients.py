"""The gradients of each chunk's inputs, for all chunks in parallel, once the scans have run.

A gate's gradient is summed over exactly the terms that decay through it. The shorter
Σ (q ⊙ dq − k ⊙ dk) would leave only rounding noise under a strong decay.

The arguments are flat because Triton 3.6 loses the constants in nested tuples.
"""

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
    spread_over,
)
from memarch_kernels.recurrence.tiles import (
    Chunk,
    Strided,
    load,
    load_gate,
    locate_own_chunk,
    matmul,
    padded,
    snapshot_of,
    store,
    store_gate,
    token_products,
)


@triton.jit
def _through_state(
    written: Strided,
    d_o: Strided,
    d_u: Strided,
    states: tl.tensor,
    d_states: tl.tensor,
    at: Chunk,
    channels: tl.tensor,
    D_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """dO Sᵀ, R dSᵀ, −dU Sᵀ and Σ S ⊙ dS, for a block of key channels."""
    d_queries = tl.zeros((at.valid.shape[0], channels.shape[0]), tl.float32)
    d_keys, d_probes = tl.zeros_like(d_queries), tl.zeros_like(d_queries)
    d_decay = tl.zeros((BLOCK_V, channels.shape[0]), tl.float32)
    for first in range(0, written.width, BLOCK_V):
        values = first + tl.arange(0, BLOCK_V)
        offsets, mask = snapshot_of(at, values, channels, written.width, D_K)
        state = tl.load(states + offsets, mask, other=0.0)
        d_state = tl.load(d_states + offsets, mask, other=0.0)
        d_decay += state.to(tl.float32) * d_state
        d_keys = matmul(load(written, at, values), d_state, d_keys)
        if d_o is not None:
            d_queries = matmul(load(d_o, at, values), state, d_queries)
        if d_u is not None:
            d_probes = matmul(load(d_u, at, values), state, d_probes)
    return d_queries, d_keys, -d_probes, tl.sum(d_decay, 0)


@triton.jit
def _through_values(
    v: Strided, d_v: Strided, d_u: Strided, at: Chunk, strength: tl.tensor
) -> tl.tensor:
    """Store the gradient of v in U = β v, and return that of β."""
    block: tl.constexpr = padded(v.width, 64)
    terms = tl.zeros((at.valid.shape[0], block), tl.float32)
    for first in tl.static_range(0, v.width, block):
        values = first + tl.arange(0, block)
        d_update = load(d_u, at, values).to(tl.float32)
        terms += d_update * load(v, at, values)
        store(d_v, at, values, strength[:, None] * d_update)
    return tl.sum(terms, 1)


@triton.jit
def _readers_of(token: tl.tensor, LAG: tl.constexpr) -> tl.tensor:
    """`[gate, token]`: the readers that come after each gate."""
    return token[None, :] - LAG >= token[:, None]


@triton.jit
def _gates_between(terms: tl.tensor, LAG: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """For each gate s, the sum of the terms [i, j] with j < s ≤ i − LAG."""
    token = tl.arange(0, terms.shape[0])
    later_readers = matmul(tl.where(_readers_of(token, LAG), 1.0, 0.0), terms.to(DTYPE))
    return tl.sum(tl.where(_readers_of(token, 0), 0.0, later_readers), 1)


@triton.jit(do_not_specialize=["time", "heads", "cu_seqlens", "count"])
def scalar_decay_gradients(
    q: Strided,
    k: Strided,
    probe: Strided,
    v: Strided,
    g: Strided,
    beta: Strided,
    d_q: Strided,
    d_k: Strided,
    d_erase: Strided,
    d_v: Strided,
    d_g: Strided,
    d_beta: Strided,
    written: Strided,
    d_o: Strided,
    d_u: Strided,
    states: tl.tensor,
    d_states: tl.tensor,
    scale: float,
    time: tl.tensor,
    heads: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    LAG: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """`d_u` comes with `probe`. Without β it is `d_v`, which the scan has already filled."""
    dtype: tl.constexpr = k.data.dtype.element_ty
    at = locate_own_chunk(time, heads, cu_seqlens, count, 1 << LEVELS)
    gates, strength = bounded(load_gate(g, at, 0.0)), load_gate(beta, at, 1.0)
    total = running_sum(gates, dtype)
    d_gates, d_strength = tl.zeros_like(gates), tl.zeros_like(gates)
    if beta is not None:
        d_strength = _through_values(v, d_v, d_u, at, strength)

    # Between tokens of the chunk: the gradients of ⟨q_i, k_j⟩ and ⟨probe_i, k_j⟩.
    if q is not None:
        d_scores = scale * token_products(d_o, written, at) * pairwise_decay(total, total, 0)
        if g is not None:
            d_gates += _gates_between(d_scores * token_products(q, k, at), 0, dtype)
        d_scores = d_scores.to(dtype)
    if probe is not None:
        d_overlap = -token_products(d_u, written, at)
        d_overlap *= pairwise_decay(total - LAG * gates, total, 1)
        terms = d_overlap * token_products(probe, k, at)
        d_strength += tl.sum(terms, 1)
        if g is not None:
            d_gates += _gates_between(strength[:, None] * terms, LAG, dtype)
        d_overlap = (strength[:, None] * d_overlap).to(dtype)

    # Between tokens and the state. These three are the gradients of the decays' logarithms.
    d_read, d_reach, d_write = tl.zeros_like(gates), tl.zeros_like(gates), tl.zeros_like(gates)
    from_start, reach, to_end, decay = scalar_decays(total, gates, LAG)
    d_chunk = tl.zeros((BLOCK_K,), tl.float32)
    for first in range(0, k.width, BLOCK_K):
        channels = first + tl.arange(0, BLOCK_K)
        d_queries, d_keys, d_probes, d_decay = _through_state(
            written, d_o, d_u, states, d_states, at, channels, k.width, BLOCK_V
        )
        d_chunk += d_decay
        keys = load(k, at, channels)
        d_keys *= to_end[:, None]
        d_write += tl.sum(d_keys * keys, 1)
        if q is not None:
            queries = load(q, at, channels)
            d_queries *= (scale * from_start)[:, None]
            d_read += tl.sum(d_queries * queries, 1)
            store(d_q, at, channels, matmul(d_scores, keys, d_queries))
            d_keys = matmul(tl.trans(d_scores), queries, d_keys)
        if probe is not None:
            probes = keys if beta is not None else load(probe, at, channels)
            d_probes *= reach[:, None]
            d_reach += tl.sum(d_probes * probes, 1)
            d_keys = matmul(tl.trans(d_overlap), probes, d_keys)
            if beta is not None:
                d_keys = matmul(d_overlap, keys, d_keys + strength[:, None] * d_probes)
            else:
                store(d_erase, at, channels, matmul(d_overlap, keys, d_probes))
        store(d_k, at, channels, d_keys)

    if beta is not None:
        store_gate(d_beta, at, d_strength + d_reach)
    if g is not None:
        token = tl.arange(0, 1 << LEVELS)
        shares = tl.where(_readers_of(token, 0), d_read[None, :], d_write[None, :])
        shares += tl.where(_readers_of(token, LAG), (strength * d_reach)[None, :], 0.0)
        store_gate(d_g, at, d_gates + decay * tl.sum(d_chunk) + tl.sum(shares, 1))


@triton.jit(do_not_specialize=["time", "heads", "cu_seqlens", "count"])
def channel_decay_gradients(
    q: Strided,
    k: Strided,
    probe: Strided,
    v: Strided,
    g: Strided,
    beta: Strided,
    d_q: Strided,
    d_k: Strided,
    d_erase: Strided,
    d_v: Strided,
    d_g: Strided,
    d_beta: Strided,
    written: Strided,
    d_o: Strided,
    d_u: Strided,
    states: tl.tensor,
    d_states: tl.tensor,
    scale: float,
    time: tl.tensor,
    heads: tl.tensor,
    cu_seqlens: tl.tensor,
    count: tl.tensor,
    LAG: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    dtype: tl.constexpr = k.data.dtype.element_ty
    at = locate_own_chunk(time, heads, cu_seqlens, count, 1 << LEVELS)
    token, strength = tl.arange(0, 1 << LEVELS), load_gate(beta, at, 1.0)
    if beta is not None:
        d_strength = _through_values(v, d_v, d_u, at, strength)
    if q is not None:
        d_scores = scale * token_products(d_o, written, at)
        d_own = tl.sum(tl.where(token[:, None] == token[None, :], d_scores, 0.0), 1)[:, None]
        d_scores = d_scores.to(dtype)
    if probe is not None:
        d_overlap = (-token_products(d_u, written, at)).to(dtype)

    for first in range(0, k.width, BLOCK_K):
        channels = first + tl.arange(0, BLOCK_K)

        # Between tokens and the state. `d_probes` leaves out the factor β until the end.
        d_queries, d_keys, d_probes, d_decay = _through_state(
            written, d_o, d_u, states, d_states, at, channels, k.width, BLOCK_V
        )
        gates, keys = bounded(load(g, at, channels)), load(k, at, channels)
        d_gates = tl.zeros_like(gates) + (tl.exp(tl.sum(gates, 0)) * d_decay)[None, :]
        d_keys *= decay_over(span_to_end(token), gates, dtype)
        d_gates = spread_over(span_to_end(token), d_keys * keys, d_gates, dtype)
        if q is not None:
            queries = load(q, at, channels)
            d_queries *= scale * decay_over(span_from_start(token, 0), gates, dtype)
            d_gates = spread_over(span_from_start(token, 0), d_queries * queries, d_gates, dtype)
            d_queries += d_own * keys
            d_keys += d_own * queries
        if probe is not None:
            probes = keys if beta is not None else load(probe, at, channels)
            d_probes *= decay_over(span_from_start(token, LAG), gates, dtype)
            d_reach = strength[:, None] * d_probes * probes
            d_gates = spread_over(span_from_start(token, LAG), d_reach, d_gates, dtype)

        # Between tokens of the chunk, a level at a time.
        for level in range(LEVELS):
            pairs, spans = pairs_at(token, level), span_to_middle(token, level, 0)
            fade = decay_over(spans, gates, dtype)
            faded_keys = (keys * fade).to(dtype)
            d_faded_keys, d_exponent = tl.zeros_like(fade), tl.zeros_like(fade)
            if q is not None:
                d_pairs = tl.where(pairs, d_scores, tl.zeros_like(d_scores))
                d_faded_keys = matmul(tl.trans(d_pairs), (queries * fade).to(dtype))
                d_reader = matmul(d_pairs, faded_keys) * fade
                d_queries += d_reader
                d_exponent = d_reader * queries
            if probe is not None:
                probe_spans = span_to_middle(token, level, LAG)
                probe_fade = decay_over(probe_spans, gates, dtype) if LAG else fade
                d_pairs = tl.where(pairs, d_overlap, tl.zeros_like(d_overlap))
                faded_probes = (strength[:, None] * probes * probe_fade).to(dtype)
                d_faded_keys = matmul(tl.trans(d_pairs), faded_probes, d_faded_keys)
                d_reader = matmul(d_pairs, faded_keys) * probe_fade
                d_probes += d_reader
                if LAG:
                    d_gates = spread_over(probe_spans, d_reader * probes, d_gates, dtype)
                else:
                    d_exponent += strength[:, None] * d_reader * probes
            d_keys += d_faded_keys * fade
            d_gates = spread_over(spans, d_exponent + d_faded_keys * fade * keys, d_gates, dtype)

        if q is not None:
            store(d_q, at, channels, d_queries)
        if beta is not None:
            d_strength += tl.sum(d_probes * probes, 1)
            d_keys += strength[:, None] * d_probes
        elif probe is not None:
            store(d_erase, at, channels, d_probes)
        store(d_k, at, channels, d_keys)
        store(d_g, at, channels, d_gates)
    if beta is not None:
        store_gate(d_beta, at, d_strength)

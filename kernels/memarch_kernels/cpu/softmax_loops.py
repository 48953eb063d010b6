"""Attention for 16 queries at a time, one to a lane, so that sums over keys stay within lanes.

    w = softmax(s),    L_j = Σ_{i > j} w_i,    κ = σ(logsumexp(s) − rival)
    p = softmax(s_j − rate · (1 − κ + κ L_j)),    o = Σ_j p_j v_j

One kernel serves both passes, since the backward one starts by finding p again.
"""

import math
from typing import Any, NamedTuple

from memarch_kernels.cpu.compiling import Kernel, inline
from memarch_kernels.cpu.simd import (
    FLUSH_DENORMALS,
    LANES,
    exp,
    float_mode,
    float_pointers,
    floats,
    fma,
    lane_numbers,
    load,
    reciprocal,
    set_float_mode,
    store,
    total,
    vector_pointers,
    where_less,
    zero,
)
from memarch_kernels.cpu.tiles import blocks, first_token, product, read_turned, write_turned

PIECE = 128
"""Keys that stay in the first-level cache while a product passes over them several times."""
LOWEST = -3e38


class Sizes(NamedTuple):
    time: int
    keys: int
    heads: int
    key_heads: int
    d_k: int
    d_v: int
    k_stride: int
    v_stride: int
    """Floats from one sequence to the next."""
    causal: bool
    window: int
    """Keys at less than this distance are seen, whatever the list says."""
    sinks: int
    block_size: int
    listed: int
    """Blocks of keys, or 0 without a list."""
    scale: float


class Buffers(NamedTuple):
    """The tensors of a call, or their gradients. That of recency is one for each sequence."""

    q: Any = None
    k: Any = None
    v: Any = None
    recency: Any = None
    rival: Any = None
    listed: Any = None
    """`[batch, time, heads, blocks]`: 1 for the blocks in a query's list, and 0 for the rest."""
    o: Any = None
    lse: Any = None


class Scratch(NamedTuple):
    turned: Any
    """A query, an output or a gradient of either, one vector for each channel."""
    rows: Any
    listed: Any
    w: Any
    p: Any
    dp: Any
    dk: Any
    dv: Any


class Tile(NamedTuple):
    """Some queries of one head. They can reach `reach` keys: the sinks, and more after a gap."""

    head: int
    token: int
    queries: int
    position: int
    sinks: int
    gap: int
    reach: int


@inline
def _piece(t: Tile, at: int) -> tuple[int, int]:
    """The `at`-th key in reach, and how many from it on are taken together."""
    if at < t.sinks:
        return at, min(PIECE, t.sinks - at)
    return at + t.gap, min(PIECE, t.reach - at)


@inline
def _dots(t: Tile, result: Any, matrix: Any, stride: int, width: int, turned: Any) -> None:
    """Each key's row of the matrix, times each query's lane of `turned`."""
    at = 0
    while at < t.reach:
        j, count = _piece(t, at)
        product(result + at, count, matrix + j * stride, stride, 1, turned, width, 0)
        at += count


@inline
def _mix(t: Tile, turned: Any, matrix: Any, stride: int, width: int, weights: Any) -> None:
    """For each query, a weighted sum of the keys' rows."""
    at = 0
    while at < t.reach:
        j, count = _piece(t, at)
        product(turned, width, matrix + j * stride, 1, stride, weights + at, count, at)
        at += count


@inline
def _spread(n: Sizes, t: Tile, sums: Any, matrix: Any, width: int, weights: Any, rows: Any) -> None:
    """Add to each key a weighted sum of the queries' rows."""
    for c in range(blocks(width)):
        for i in range(t.queries):
            rows[i] = load(matrix + (t.token + i * n.heads) * width, c, width)
        at = 0
        while at < t.reach:
            j, count = _piece(t, at)
            product(
                sums + (c * n.keys + j), count, floats(weights + at), LANES, 1, rows, t.queries, 1
            )
            at += count


@inline
def _read(n: Sizes, t: Tile, turned: Any, source: Any, width: int) -> Any:
    """The queries' rows, or zeros for a null pointer. Returns their first channel."""
    lanes = t.queries if source else 0
    read_turned(turned, source + t.token * width, n.heads * width, lanes, width)
    return turned[0]


@inline
def _write(n: Sizes, t: Tile, turned: Any, target: Any, width: int) -> None:
    write_turned(turned, target + t.token * width, n.heads * width, t.queries, width)


@inline
def _exponentials(n: Sizes, s: Scratch, t: Tile) -> tuple[Any, Any]:
    """Turn the products in `s.w` into exp(s − max s). Returns that maximum, and their sum."""
    lanes, sums = lane_numbers(s.w), zero(s.w)
    highest = sums + LOWEST
    for at in range(t.reach):
        j = at if at < t.sinks else at + t.gap
        score, distance = n.scale * s.w[at], t.position - j
        if j >= n.sinks and distance + LANES > n.window:
            listed = s.listed[j // n.block_size] if n.listed else sums
            score = where_less(
                lanes, n.window - distance, score, where_less(0, listed, score, -math.inf)
            )
        if n.causal and distance < 0:
            score = where_less(lanes, -distance, -math.inf, score)
        s.w[at], highest = score, where_less(highest, score, score, highest)
    for at in range(t.reach):
        s.w[at] = exp(s.w[at] - highest)
        sums += s.w[at]
    return highest, sums


@inline
def _logits_back(s: Scratch, t: Tile, p: Any, inverse: Any, dlse: Any) -> Any:
    """Normalise p, and turn its gradient in `s.dp` into that of its logits. Returns their sum."""
    mean = sums = zero(p)
    for at in range(t.reach):
        p[at] = p[at] * inverse
        mean = fma(p[at], s.dp[at], mean)
    for at in range(t.reach):
        s.dp[at] = p[at] * (s.dp[at] + (dlse - mean))
        sums += s.dp[at]
    return sums


@inline
def _recency_back(s: Scratch, t: Tile, inverse: Any, rate: float, kept: Any, dlse: Any) -> Any:
    """Add the paths through L and κ to `s.dp`. Returns the gradients of the rate and the rival."""
    earlier = overlap = zero(s.w)
    for at in range(t.reach):
        share, dlogit = s.w[at] * inverse, s.dp[at]
        s.dp[at] = fma(share * earlier, -rate * kept, dlogit)
        overlap, earlier = fma(share, earlier, overlap), earlier + dlogit
    drival = rate * kept * (1 - kept) * (overlap - dlse)
    common = (rate * kept * overlap - drival) * inverse
    for at in range(t.reach):
        s.dp[at] = fma(s.w[at], common, s.dp[at])
    return (kept - 1) * dlse - kept * overlap, drival


@inline
def _attend(n: Sizes, s: Scratch, x: Buffers, d: Buffers, t: Tile, k: Any, v: Any) -> None:
    k_step, v_step = n.key_heads * n.d_k, n.key_heads * n.d_v
    _read(n, t, s.listed, x.listed, n.listed)
    _read(n, t, s.turned, x.q, n.d_k)
    _dots(t, s.w, k, k_step, n.d_k, s.turned)
    highest, sums = _exponentials(n, s, t)
    # The sum is 0 for a query that sees nothing, and otherwise at least 1.
    inverse = reciprocal(where_less(sums, 0.5, 1, sums))
    p, left, kept, rate = s.w, sums, zero(sums) + 1, 0.0
    if x.recency:
        p, left, rate = s.p, zero(sums), x.recency[t.head % n.heads]
        if x.rival:
            kept = reciprocal(fma(exp(_read(n, t, s.turned, x.rival, 1) - highest), inverse, 1))
        later, steepness = left, -rate * kept * inverse
        for at in range(t.reach - 1, -1, -1):
            p[at] = s.w[at] * exp(steepness * later)
            later, left = later + s.w[at], left + p[at]
    normaliser = reciprocal(where_less(sums, 0.5, 1, left))
    if x.o:
        _mix(t, s.turned, v, v_step, n.d_v, p)
        for channel in range(n.d_v):
            s.turned[channel] = s.turned[channel] * normaliser
        _write(n, t, s.turned, x.o, n.d_v)
        s.rows[0], s.rows[1] = fma(rate, kept - 1, highest), left
        for i in range(t.queries):
            x.lse[t.token + i * n.heads] = floats(s.rows)[i] + math.log(floats(s.rows + 1)[i])
        return
    dlse = where_less(sums, 0.5, 0, _read(n, t, s.turned, d.lse, 1))
    _read(n, t, s.turned, d.o, n.d_v)
    _dots(t, s.dp, v, v_step, n.d_v, s.turned)
    dlse = _logits_back(s, t, p, normaliser, dlse)
    if x.recency:
        drate, s.turned[0] = _recency_back(s, t, inverse, rate, kept, dlse)
        d.recency[t.head] += total(drate)
        if x.rival:
            _write(n, t, s.turned, d.rival, 1)
    _mix(t, s.turned, k, k_step, n.d_k, s.dp)
    for channel in range(n.d_k):
        s.turned[channel] = n.scale * s.turned[channel]
    _write(n, t, s.turned, d.q, n.d_k)
    _spread(n, t, s.dk, x.q, n.d_k, s.dp, s.rows)
    _spread(n, t, s.dv, d.o, n.d_v, p, s.rows)


@inline
def _empty_into(n: Sizes, sums: Any, target: Any, sequence: int, width: int, scale: float) -> None:
    first = first_token(sequence, n.keys, n.key_heads)
    for c in range(blocks(width)):
        for j in range(n.keys):
            store(
                target + (first + j * n.key_heads) * width, c, width, scale * sums[c * n.keys + j]
            )
            sums[c * n.keys + j] = zero(sums)


@Kernel
def attend(
    sequences: tuple[int, int], like: Any, n: Sizes, scratch: Any, values: Any, gradients: Any
) -> None:
    """A sequence is one key head's. The pass is the forward one if `values` has room for `o`."""
    s = vector_pointers(scratch, like)
    x, d = float_pointers(values, like), float_pointers(gradients, like)
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    group = n.heads // n.key_heads
    for sequence in range(sequences[0], sequences[1]):
        k = x.k + (sequence // n.key_heads * n.k_stride + sequence % n.key_heads * n.d_k)
        v = x.v + (sequence // n.key_heads * n.v_stride + sequence % n.key_heads * n.d_v)
        for head in range(sequence * group, (sequence + 1) * group):
            for first in range(0, n.time, LANES):
                queries, position = min(LANES, n.time - first), n.keys - n.time + first
                start = 0 if n.listed else max(0, position - n.window + 1)
                stop, sinks = position + queries if n.causal else n.keys, min(n.sinks, start)
                token, gap = first_token(head, n.time, n.heads) + first * n.heads, start - sinks
                _attend(
                    n, s, x, d, Tile(head, token, queries, position, sinks, gap, stop - gap), k, v
                )
        if not x.o:
            _empty_into(n, s.dk, d.k, sequence, n.d_k, n.scale)
            _empty_into(n, s.dv, d.v, sequence, n.d_v, 1.0)
    set_float_mode(mode)

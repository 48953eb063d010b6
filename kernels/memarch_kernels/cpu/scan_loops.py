"""The elementwise scan, token by token over 16 columns of the state at a time.

A state in scratch space is a tile of means, followed by a tile of variances for a Kalman filter.
The backward pass replays the states through checkpoints, so the forward pass keeps nothing.
"""

from typing import Any, NamedTuple

from memarch_kernels.cpu.compiling import Kernel, inline
from memarch_kernels.cpu.simd import (
    FLUSH_DENORMALS,
    exp,
    float_mode,
    float_pointers,
    fma,
    load,
    reciprocal,
    set_float_mode,
    store,
    vector_pointers,
    zero,
)
from memarch_kernels.cpu.tiles import (
    add_outer,
    blocks,
    combine,
    copy,
    first_token,
    multiply_rows,
    read_tile,
    sum_rows,
    write_tile,
)


class Sizes(NamedTuple):
    time: int
    heads: int
    d_k: int
    d_v: int
    state: int
    """Vectors in a state."""
    interval: int
    """Tokens between checkpoints."""
    carry: bool


class Buffers(NamedTuple):
    """The tensors of a call, or their gradients. Those of g and noise are one for each sequence."""

    q: Any
    k: Any
    v: Any
    g: Any
    weight: Any
    noise: Any
    mean: Any
    variance: Any
    o: Any = None
    final_mean: Any = None
    final_variance: Any = None


class Scratch(NamedTuple):
    g: Any
    """For a Kalman filter, exp g."""
    noise: Any
    dg: Any
    dnoise: Any
    products: Any
    history: Any
    checkpoints: Any
    gradient: Any
    """Of the state that a step returns."""
    earlier: Any
    """The gradient of the state that it starts from."""


@inline
def _read_state(n: Sizes, state: Any, mean: Any, variance: Any, sequence: int, c: int) -> None:
    read_tile(state, mean, sequence, n.d_k, n.d_v, c)
    read_tile(state + n.d_k, variance, sequence, n.state - n.d_k, n.d_v, c)


@inline
def _write_state(n: Sizes, state: Any, mean: Any, variance: Any, sequence: int, c: int) -> None:
    write_tile(state, mean, sequence, n.d_k, n.d_v, c)
    write_tile(state + n.d_k, variance, sequence, n.state - n.d_k, n.d_v, c)


@inline
def _begin(n: Sizes, s: Scratch, x: Buffers, state: Any, sequence: int, c: int) -> None:
    _read_state(n, state, x.mean, x.variance, sequence, c)
    read_tile(s.g, x.g, sequence % n.heads, n.d_k, n.d_v, c)
    if x.noise:
        read_tile(s.noise, x.noise, sequence % n.heads, n.d_k, n.d_v, c)
        for i in range(n.d_k):
            s.g[i] = exp(s.g[i])


@inline
def _token(n: Sizes, x: Buffers, token: int, c: int) -> tuple[Any, Any, Any]:
    at = token * n.d_v
    return x.k + token * n.d_k, load(x.v + at, c, n.d_v), load(x.weight + at, c, n.d_v)


@inline
def _filter(a: Any, noise: Any, mean: Any, variance: Any, k: Any, v: Any, w: Any) -> Any:
    """The new mean and variance, and the share of the prediction that they keep."""
    prior, weighted = fma(a * a, variance, noise), k * w
    kept = reciprocal(fma(k * weighted, prior, 1))
    return fma(prior * weighted, v, a * mean) * kept, prior * kept, kept


@inline
def _step(n: Sizes, s: Scratch, x: Buffers, token: int, c: int, before: Any, after: Any) -> None:
    k, v, w = _token(n, x, token, c)
    if x.noise:
        for i in range(n.d_k):
            j = n.d_k + i
            after[i], after[j], _ = _filter(s.g[i], s.noise[i], before[i], before[j], k[i], v, w)
    else:
        for i in range(n.d_k):
            after[i] = fma(exp(w * s.g[i]), before[i], k[i] * (w * v))


@Kernel
def forward(sequences: tuple[int, int], like: Any, n: Sizes, scratch: Any, values: Any) -> None:
    s, x = vector_pointers(scratch, like), float_pointers(values, like)
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    after = s.history if n.carry else s.history + n.state
    for sequence in range(sequences[0], sequences[1]):
        start = first_token(sequence, n.time, n.heads)
        for c in range(blocks(n.d_v)):
            _begin(n, s, x, s.history, sequence, c)
            for token in range(start, start + n.time * n.heads, n.heads):
                _step(n, s, x, token, c, s.history, after)
                if x.q:
                    read = combine(after, x.q + token * n.d_k, n.d_k)
                    store(x.o + token * n.d_v, c, n.d_v, read)
            if n.carry:
                _write_state(n, after, x.final_mean, x.final_variance, sequence, c)
    set_float_mode(mode)


@inline
def _selective_back(n: Sizes, s: Scratch, before: Any, k: Any, v: Any, w: Any) -> tuple[Any, Any]:
    """Returns the gradients of v and w, and leaves that of k in `s.products`."""
    dwritten = dw = zero(v)
    for i in range(n.d_k):
        dmean = s.gradient[i]
        s.gradient[i] = dmean * exp(w * s.g[i])
        dlog = s.gradient[i] * before[i]
        s.dg[i], s.products[i] = fma(dlog, w, s.dg[i]), dmean * (w * v)
        dwritten, dw = fma(k[i], dmean, dwritten), fma(dlog, s.g[i], dw)
    return dwritten * w, fma(dwritten, v, dw)


@inline
def _filter_back(n: Sizes, s: Scratch, before: Any, k: Any, v: Any, w: Any) -> tuple[Any, Any]:
    dv = dw = zero(v)
    for i in range(n.d_k):
        j, a, key = n.d_k + i, s.g[i], k[i]
        mean, variance, kept = _filter(a, s.noise[i], before[i], before[j], key, v, w)
        dmean, dvariance = s.gradient[i], s.gradient[j]
        surprise, narrowing = dmean * (v - key * a * before[i]), dvariance * variance * key
        dv = fma(dmean, variance * key, dv)
        dw = fma(variance * key, surprise * kept - narrowing, dw)
        s.products[i] = variance * w * (dmean * v - 2 * fma(dmean * key, mean, narrowing))
        dprior = kept * kept * fma(surprise, key * w, dvariance)
        dmean, dvariance = a * kept * dmean, a * a * dprior
        s.dg[i] = fma(dmean, before[i], fma(2 * dvariance, before[j], s.dg[i]))
        s.dnoise[i], s.gradient[i], s.gradient[j] = s.dnoise[i] + dprior, dmean, dvariance
    return dv * w, dw


@inline
def _step_back(
    n: Sizes, s: Scratch, x: Buffers, d: Buffers, token: int, c: int, before: Any
) -> None:
    """Take `s.gradient` back over a token. Its new state follows the old one in `before`."""
    at_k, at_v = token * n.d_k, token * n.d_v
    if d.o:
        do = load(d.o + at_v, c, n.d_v)
        add_outer(s.gradient, x.q + at_k, do, n.d_k)
        multiply_rows(s.products, before + n.state, do, n.d_k)
        sum_rows(d.q + at_k, s.products, n.d_k, c)
    k, v, w = _token(n, x, token, c)
    if x.noise:
        dv, dw = _filter_back(n, s, before, k, v, w)
    else:
        dv, dw = _selective_back(n, s, before, k, v, w)
    sum_rows(d.k + at_k, s.products, n.d_k, c)
    store(d.v + at_v, c, n.d_v, dv)
    store(d.weight + at_v, c, n.d_v, dw)


@inline
def _clear(tile: Any, count: int) -> None:
    for i in range(count):
        tile[i] = zero(tile)


@inline
def _tile_back(n: Sizes, s: Scratch, x: Buffers, d: Buffers, sequence: int, c: int) -> None:
    """Without `carry`, every token is a segment of its own that starts at the first checkpoint."""
    start, stride = first_token(sequence, n.time, n.heads), n.state if n.carry else 0
    last = (n.time - 1) // n.interval
    _begin(n, s, x, s.checkpoints, sequence, c)
    for t in range(last * n.interval if n.carry else 0):
        after = s.checkpoints + (t // n.interval + 1) * stride
        before = after if t % n.interval else after + -stride
        _step(n, s, x, start + t * n.heads, c, before, after)
    _read_state(n, s.gradient, d.final_mean, d.final_variance, sequence, c)
    _clear(s.dg, n.d_k)
    _clear(s.dnoise, n.d_k)
    _clear(s.earlier, n.state)
    for segment in range(last, -1, -1):
        length = min(n.interval, n.time - segment * n.interval)
        token = start + segment * n.interval * n.heads
        copy(s.history, s.checkpoints + segment * stride, n.state)
        for t in range(length):
            before = s.history + t * n.state
            _step(n, s, x, token + t * n.heads, c, before, before + n.state)
        for t in range(length - 1, -1, -1):
            _step_back(n, s, x, d, token + t * n.heads, c, s.history + t * n.state)
        if segment == 0 or not n.carry:
            for i in range(n.state):
                s.earlier[i], s.gradient[i] = s.earlier[i] + s.gradient[i], zero(s.gradient)
    _write_state(n, s.earlier, d.mean, d.variance, sequence, c)
    write_tile(s.dg, d.g, sequence, n.d_k, n.d_v, c)
    if x.noise:
        write_tile(s.dnoise, d.noise, sequence, n.d_k, n.d_v, c)


@forward.backward
def backward(
    sequences: tuple[int, int], like: Any, n: Sizes, scratch: Any, values: Any, gradients: Any
) -> None:
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    x, d = float_pointers(values, like), float_pointers(gradients, like)
    for sequence in range(sequences[0], sequences[1]):
        for c in range(blocks(n.d_v)):
            _tile_back(n, vector_pointers(scratch, like), x, d, sequence, c)
    set_float_mode(mode)

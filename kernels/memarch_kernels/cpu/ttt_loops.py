"""TTT-Linear token by token, with W₀ and the pending sum P in cache.

    z = [k, 1] W₀,    P += [k, 1]ᵀ step(z),    y = [q, 1] (W₀ − τ P),    o = norm(y)

The forward pass keeps z, the steps and y. From them the backward pass replays one sequence at a
time, a segment of mini-batches after each checkpoint, so a thread holds O(√T) matrices.
"""

from typing import Any, NamedTuple

from memarch_kernels.cpu.compiling import Kernel, inline
from memarch_kernels.cpu.norm import loss_gradient, project, standardise, step_back
from memarch_kernels.cpu.simd import (
    FLUSH_DENORMALS,
    float_mode,
    float_pointers,
    floats,
    fma,
    load,
    set_float_mode,
    store,
    total,
    vector_pointers,
    zero,
)
from memarch_kernels.cpu.tiles import (
    add_outer,
    blocks,
    combine,
    copy,
    first_token,
    read_matrix,
    sum_rows,
    write_matrix,
)


class Sizes(NamedTuple):
    time: int
    heads: int
    d_k: int
    d_v: int
    mini_batch: int
    phase: int
    groups: int
    """Mini-batches that the call touches."""
    interval: int
    """Mini-batches between checkpoints."""
    matrix: int
    """Vectors in W₀."""


class Buffers(NamedTuple):
    """The tensors of a call, or their gradients: for tau, gain and shift, one a sequence."""

    q: Any
    k: Any
    target: Any
    eta: Any
    tau: Any
    gain: Any
    shift: Any
    weights: Any
    pending: Any
    z: Any = None
    steps: Any = None
    y: Any = None
    o: Any = None
    final_weights: Any = None
    final_pending: Any = None


class Scratch(NamedTuple):
    """A `state` is W₀ followed by P. It holds their gradients on the way back."""

    state: Any
    checkpoints: Any
    history: Any
    products: Any
    gain: Any
    shift: Any
    z: Any
    unit: Any
    error: Any
    gradient: Any
    dgain: Any
    dshift: Any
    dstep: Any
    dz: Any
    dtarget: Any


@inline
def _affine(tile: Any, x: Any, d_k: int) -> Any:
    return combine(tile, x, d_k) + tile[d_k]


@inline
def _add_affine(tile: Any, x: Any, row: Any, d_k: int) -> None:
    add_outer(tile, x, row, d_k)
    tile[d_k] += row


@inline
def _read_state(n: Sizes, state: Any, weights: Any, pending: Any, sequence: int) -> None:
    read_matrix(state, weights, sequence, n.d_k + 1, n.d_v)
    read_matrix(state + n.matrix, pending, sequence, n.d_k + 1, n.d_v)


@inline
def _write_state(n: Sizes, state: Any, weights: Any, pending: Any, sequence: int) -> None:
    write_matrix(state, weights, sequence, n.d_k + 1, n.d_v)
    write_matrix(state + n.matrix, pending, sequence, n.d_k + 1, n.d_v)


@inline
def _read_norm(n: Sizes, s: Scratch, x: Buffers, sequence: int) -> None:
    for c in range(blocks(n.d_v)):
        s.gain[c] = load(x.gain + sequence % n.heads * n.d_v, c, n.d_v)
        s.shift[c] = load(x.shift + sequence % n.heads * n.d_v, c, n.d_v)
        s.dgain[c] = s.dshift[c] = zero(s.gain)


@inline
def _span(n: Sizes, index: int) -> tuple[int, int, int]:
    """Where a mini-batch would start, and which of the call's tokens it holds."""
    origin = index * n.mini_batch - n.phase
    return origin, max(origin, 0), min(origin + n.mini_batch, n.time)


@inline
def _descend(n: Sizes, x: Buffers, after: Any, before: Any) -> None:
    rate = -x.tau[n.mini_batch - 1]
    for i in range(n.matrix):
        after[i], after[n.matrix + i] = fma(rate, before[n.matrix + i], before[i]), zero(after)


@inline
def _step(n: Sizes, s: Scratch, x: Buffers, token: int, tau: float) -> None:
    at_k, at_v, rows = token * n.d_k, token * n.d_v, n.d_k + 1
    for c in range(blocks(n.d_v)):
        s.z[c] = _affine(s.state + c * rows, x.k + at_k, n.d_k)
    loss_gradient(s, floats(s.z), x.target + at_v, n.d_v)
    for c in range(blocks(n.d_v)):
        weights, step = s.state + c * rows, x.eta[token] * s.gradient[c]
        _add_affine(weights + n.matrix, x.k + at_k, step, n.d_k)
        if x.z:
            store(x.z + at_v, c, n.d_v, s.z[c])
            store(x.steps + at_v, c, n.d_v, step)
        if x.q:
            so_far = _affine(weights + n.matrix, x.q + at_k, n.d_k)
            s.z[c] = fma(-tau, so_far, _affine(weights, x.q + at_k, n.d_k))
    if x.q:
        standardise(s.unit, floats(s.z), n.d_v)
        for c in range(blocks(n.d_v)):
            store(x.o + at_v, c, n.d_v, fma(s.gain[c], s.unit[c], s.shift[c]))
            if x.y:
                store(x.y + at_v, c, n.d_v, s.z[c])


@Kernel
def forward(sequences: tuple[int, int], like: Any, n: Sizes, scratch: Any, values: Any) -> None:
    s, x = vector_pointers(scratch, like), float_pointers(values, like)
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    for sequence in range(sequences[0], sequences[1]):
        start = first_token(sequence, n.time, n.heads)
        _read_norm(n, s, x, sequence)
        _read_state(n, s.state, x.weights, x.pending, sequence)
        for index in range(n.groups):
            origin, first, end = _span(n, index)
            for t in range(first, end):
                _step(n, s, x, start + t * n.heads, x.tau[t - origin])
            if end - origin == n.mini_batch:
                _descend(n, x, s.state, s.state)
        _write_state(n, s.state, x.final_weights, x.final_pending, sequence)
    set_float_mode(mode)


@inline
def _read_back(
    n: Sizes, s: Scratch, x: Buffers, d: Buffers, token: int, state: Any, tau: float
) -> float:
    """Set the gradients of y and q, which need this token's P, and return that of its τ."""
    at_k, at_v = token * n.d_k, token * n.d_v
    inverse_std, dtau = standardise(s.unit, x.y + at_v, n.d_v), zero(state)
    for c in range(blocks(n.d_v)):
        do = load(d.o + at_v, c, n.d_v)
        s.dgain[c], s.dshift[c] = fma(do, s.unit[c], s.dgain[c]), s.dshift[c] + do
        s.dz[c] = do * s.gain[c]
    project(s.dz, s.dz, s.unit, inverse_std, n.d_v)
    for c in range(blocks(n.d_v)):
        weights, dy = state + c * (n.d_k + 1), s.dz[c]
        store(d.y + at_v, c, n.d_v, dy)
        dtau -= dy * _affine(weights + n.matrix, x.q + at_k, n.d_k)
        for i in range(n.d_k):
            s.products[i] = dy * fma(-tau, weights[n.matrix + i], weights[i])
        sum_rows(d.q + at_k, s.products, n.d_k, c)
    return total(dtau)


@inline
def _replay(
    n: Sizes, s: Scratch, x: Buffers, d: Buffers, sequence: int, index: int, state: Any, reads: bool
) -> None:
    """Add a mini-batch's steps to P."""
    origin, first, end = _span(n, index)
    start = first_token(sequence, n.time, n.heads)
    for t in range(first, end):
        token = start + t * n.heads
        for c in range(blocks(n.d_v)):
            step = load(x.steps + token * n.d_v, c, n.d_v)
            _add_affine(state + n.matrix + c * (n.d_k + 1), x.k + token * n.d_k, step, n.d_k)
        if reads:
            dtau = _read_back(n, s, x, d, token, state, x.tau[t - origin])
            d.tau[sequence * n.mini_batch + t - origin] += dtau


@inline
def _step_back(
    n: Sizes, s: Scratch, x: Buffers, d: Buffers, token: int, state: Any, tau: float
) -> None:
    at_k, at_v, rows = token * n.d_k, token * n.d_v, n.d_k + 1
    for c in range(blocks(n.d_v)):
        dweights = s.state + c * rows
        if d.o:
            dy = load(d.y + at_v, c, n.d_v)
            _add_affine(dweights, x.q + at_k, dy, n.d_k)
            _add_affine(dweights + n.matrix, x.q + at_k, -tau * dy, n.d_k)
        s.dstep[c] = _affine(dweights + n.matrix, x.k + at_k, n.d_k)
    d.eta[token] = step_back(s, x.z + at_v, x.target + at_v, x.eta[token], n.d_v)
    for c in range(blocks(n.d_v)):
        weights, dweights, dz = state + c * rows, s.state + c * rows, s.dz[c]
        step = load(x.steps + at_v, c, n.d_v)
        store(d.target + at_v, c, n.d_v, s.dtarget[c])
        for i in range(n.d_k):
            s.products[i] = fma(weights[i], dz, dweights[n.matrix + i] * step)
        sum_rows(d.k + at_k, s.products, n.d_k, c)
        _add_affine(dweights, x.k + at_k, dz, n.d_k)


@inline
def _mini_batch_back(
    n: Sizes, s: Scratch, x: Buffers, d: Buffers, sequence: int, index: int, state: Any
) -> None:
    """`state` holds the mini-batch's W₀ and its last P."""
    origin, first, end = _span(n, index)
    start, last = first_token(sequence, n.time, n.heads), n.mini_batch - 1
    if end - origin == n.mini_batch:
        overlap, rate = zero(state), -x.tau[last]
        for i in range(n.matrix):
            overlap += s.state[i] * state[n.matrix + i]
            s.state[n.matrix + i] = rate * s.state[i]
        d.tau[sequence * n.mini_batch + last] -= total(overlap)
    for t in range(end - 1, first - 1, -1):
        _step_back(n, s, x, d, start + t * n.heads, state, x.tau[t - origin])


@forward.backward
def backward(
    sequences: tuple[int, int], like: Any, n: Sizes, scratch: Any, values: Any, gradients: Any
) -> None:
    s = vector_pointers(scratch, like)
    x, d = float_pointers(values, like), float_pointers(gradients, like)
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    size, last = 2 * n.matrix, (n.groups - 1) // n.interval
    for sequence in range(sequences[0], sequences[1]):
        _read_norm(n, s, x, sequence)
        _read_state(n, s.state, x.weights, x.pending, sequence)
        for index in range(last * n.interval):
            if index % n.interval == 0:
                copy(s.checkpoints + index // n.interval * size, s.state, size)
            _replay(n, s, x, d, sequence, index, s.state, False)
            _descend(n, x, s.state, s.state)
        copy(s.checkpoints + last * size, s.state, size)
        _read_state(n, s.state, d.final_weights, d.final_pending, sequence)
        for segment in range(last, -1, -1):
            first = segment * n.interval
            length = min(n.interval, n.groups - first)
            copy(s.history, s.checkpoints + segment * size, size)
            for i in range(length):
                if i:
                    _descend(n, x, s.history + i * size, s.history + (i - 1) * size)
                _replay(n, s, x, d, sequence, first + i, s.history + i * size, bool(d.o))
            for i in range(length - 1, -1, -1):
                _mini_batch_back(n, s, x, d, sequence, first + i, s.history + i * size)
        _write_state(n, s.state, d.weights, d.pending, sequence)
        write_matrix(s.dgain, d.gain, sequence, 1, n.d_v)
        write_matrix(s.dshift, d.shift, sequence, 1, n.d_v)
    set_float_mode(mode)

"""The decay-plus-rank-one recurrence, token by token with the state in cache.

    e_t = v_t − S_{t-1}ᵀ a_t,    S_t = D_t S_{t-1} + k_t (β_t e_t)ᵀ,    o_t = scale · S_tᵀ q_t

The probe a is D k for the delta rule, `erase` if that is given, and otherwise zero. The forward
pass keeps only the errors e. Columns of the state do not interact, so the backward pass replays
16 of them at a time, through checkpoints: a thread holds O(√T) such strips and nothing else. Most
of its sums run over columns, so it keeps a strip turned, with 16 rows to a vector.
"""

from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memarch_kernels.cpu.compiling import Kernel, inline
from memarch_kernels.cpu.launch import dense, launch, needs_gradient, require_cpu, vectors_in
from memarch_kernels.cpu.simd import (
    FLUSH_DENORMALS,
    LANES,
    dots,
    float_mode,
    float_pointers,
    floats,
    fma,
    load,
    prefetch,
    set_float_mode,
    store,
    total,
    vector_pointers,
    within,
    zero,
)
from memarch_kernels.cpu.tiles import (
    blocks,
    combine,
    copy,
    first_token,
    product,
    read_matrix,
    read_turned,
    write_matrix,
    write_turned,
)

HISTORY_VECTORS = 256
"""The states replayed between two checkpoints stay within the first-level cache."""
AHEAD = 4
"""How many tokens early the backward pass asks for its data."""


class Sizes(NamedTuple):
    time: int
    heads: int
    d_k: int
    d_v: int
    per_channel: bool
    interval: int
    """Tokens between checkpoints."""
    scale: float


class Buffers(NamedTuple):
    """The tensors of a call, or their gradients. `decay`'s place holds the gradient of its log."""

    q: Any
    k: Any
    v: Any
    decay: Any
    beta: Any
    erase: Any
    state: Any
    o: Any
    final: Any
    errors: Any = None


class Scratch(NamedTuple):
    memory: Any
    """The state going forward, and one strip of its gradient going back."""
    probe: Any = 0
    checkpoints: Any = 0
    history: Any = 0
    written: Any = 0
    do: Any = 0
    drecall: Any = 0


@inline
def _decay(n: Sizes, x: Buffers, token: int, block: int) -> Any:
    if n.per_channel:
        return load(x.decay + token * n.d_k, block, n.d_k)
    return zero(x.decay) + x.decay[token]


@inline
def _step(n: Sizes, s: Scratch, x: Buffers, token: int) -> None:
    key, probe = x.k + token * n.d_k, x.erase + token * n.d_k
    if x.beta:
        probe = floats(s.probe)
        for block in range(blocks(n.d_k)):
            s.probe[block] = load(key, block, n.d_k) * _decay(n, x, token, block)
    for c in range(blocks(n.d_v)):
        tile = s.memory + c * n.d_k
        error = load(x.v + token * n.d_v, c, n.d_v)
        if x.beta or x.erase:
            error -= combine(tile, probe, n.d_k)
        if x.errors:
            store(x.errors + token * n.d_v, c, n.d_v, error)
        written = error * x.beta[token] if x.beta else error
        if n.per_channel:
            for i in range(n.d_k):
                tile[i] = fma(key[i], written, x.decay[token * n.d_k + i] * tile[i])
        else:
            decay = x.decay[token]
            for i in range(n.d_k):
                tile[i] = fma(key[i], written, decay * tile[i])
        if x.q:
            read = n.scale * combine(tile, x.q + token * n.d_k, n.d_k)
            store(x.o + token * n.d_v, c, n.d_v, read)


@Kernel
def _forward(sequences: tuple[int, int], like: Any, n: Sizes, scratch: Any, values: Any) -> None:
    s, x = vector_pointers(scratch, like), float_pointers(values, like)
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    for sequence in range(sequences[0], sequences[1]):
        start = first_token(sequence, n.time, n.heads)
        read_matrix(s.memory, x.state, sequence, n.d_k, n.d_v)
        for t in range(n.time):
            _step(n, s, x, start + t * n.heads)
        write_matrix(s.memory, x.final, sequence, n.d_k, n.d_v)
    set_float_mode(mode)


@inline
def _add(target: Any, block: int, width: int, value: Any, c: int) -> None:
    """Add strip c's share of a gradient. The first strip's sets it."""
    store(target, block, width, value + load(target, block, width) if c else value)


@inline
def _step_back(
    n: Sizes, s: Scratch, x: Buffers, d: Buffers, token: int, c: int, before: Any
) -> None:
    """Take strip c of the state's gradient back over a token, given that strip of S_{t-1}."""
    at_k, at_v, columns = token * n.d_k, token * n.d_v, min(LANES, n.d_v - c * LANES)
    dg = dv = overlap = zero(before)
    do = n.scale * load(d.o + at_v, c, n.d_v) if d.o else dg
    for block in range(blocks(n.d_k)):
        key = load(x.k + at_k, block, n.d_k)
        dv += dots(s.memory + block * LANES, key)
        if d.o:
            overlap = fma(key, load(x.q + at_k, block, n.d_k), overlap)
    written, dv = load(x.errors + at_v, c, n.d_v), within(fma(total(overlap), do, dv), c, n.d_v)
    if x.beta:
        d.beta[token] = total(dv * written) + d.beta[token] if c else total(dv * written)
        written, dv = written * x.beta[token], dv * x.beta[token]
    store(d.v + at_v, c, n.d_v, dv)
    s.written[0], s.do[0], s.drecall[0] = written, do, -dv
    for block in range(blocks(n.d_k)):
        key, decay = load(x.k + at_k, block, n.d_k), _decay(n, x, token, block)
        query = load(x.q + at_k, block, n.d_k) if d.o else zero(key)
        probe = load(x.erase + at_k, block, n.d_k) if x.erase else zero(key)
        probe = decay * key if x.beta else probe
        gradient, state = s.memory + block * LANES, before + block * LANES
        dq = dk = ddecay = dprobe = zero(key)
        for j in range(columns):
            old, dread, drecall = state[j], floats(s.do)[j], floats(s.drecall)[j]
            column = fma(query, dread, gradient[j])
            dq, dprobe = fma(old, dread, dq), fma(old, drecall, dprobe)
            dk, ddecay = fma(column, floats(s.written)[j], dk), fma(column, old, ddecay)
            gradient[j] = fma(probe, drecall, decay * column)
        if d.o:
            _add(d.q + at_k, block, n.d_k, fma(key, total(written * do), decay * dq), c)
        if x.beta:
            dk, ddecay = fma(decay, dprobe, dk), fma(key, dprobe, ddecay)
        if x.erase:
            _add(d.erase + at_k, block, n.d_k, dprobe, c)
        _add(d.k + at_k, block, n.d_k, dk, c)
        if n.per_channel:
            _add(d.decay + at_k, block, n.d_k, decay * ddecay, c)
        dg = fma(decay, ddecay, dg)
    if not n.per_channel:
        d.decay[token] = total(dg) + d.decay[token] if c else total(dg)


@inline
def _replay(n: Sizes, x: Buffers, token: int, c: int, after: Any, before: Any) -> None:
    errors = x.errors + (token * n.d_v + c * LANES)
    for block in range(blocks(n.d_k)):
        key, decay = load(x.k + token * n.d_k, block, n.d_k), _decay(n, x, token, block)
        key = key * x.beta[token] if x.beta else key
        for j in range(min(LANES, n.d_v - c * LANES)):
            after[block * LANES + j] = fma(key, errors[j], decay * before[block * LANES + j])


@inline
def _leap(n: Sizes, s: Scratch, x: Buffers, first: int, c: int, after: Any, before: Any) -> None:
    """From one checkpoint to the next in one product, each write faded by the later decays."""
    errors, columns = x.errors + (first * n.d_v + c * LANES), min(LANES, n.d_v - c * LANES)
    for block in range(blocks(n.d_k)):
        fade, at = zero(before) + 1, block * LANES
        for t in range(n.interval - 1, -1, -1):
            token = first + t * n.heads
            key = fade * load(x.k + token * n.d_k, block, n.d_k)
            s.history[t] = key * x.beta[token] if x.beta else key
            fade = fade * _decay(n, x, token, block)
        for j in range(at, at + columns):
            after[j] = fade * before[j]
        product(after + at, columns, errors, 1, n.heads * n.d_v, s.history, n.interval, 1)


@inline
def _fetch(n: Sizes, x: Buffers, d: Buffers, token: int, c: int) -> None:
    """The processor does not foresee a walk backwards through so many arrays."""
    prefetch(d.v + (token * n.d_v + c * LANES))
    prefetch(d.o + (token * n.d_v + c * LANES))
    for at in range(token * n.d_k, (token + 1) * n.d_k, LANES):
        prefetch(x.q + at)
        prefetch(d.q + at)
        prefetch(d.k + at)


@inline
def _read_strip(n: Sizes, strip: Any, matrices: Any, sequence: int, c: int) -> None:
    for block in range(blocks(n.d_k)):
        corner = matrices + ((sequence * n.d_k + block * LANES) * n.d_v + c * LANES)
        rows = min(LANES, n.d_k - block * LANES) if matrices else 0
        read_turned(strip + block * LANES, corner, n.d_v, rows, min(LANES, n.d_v - c * LANES))


@inline
def _strip_back(n: Sizes, s: Scratch, x: Buffers, d: Buffers, sequence: int, c: int) -> None:
    start, size = first_token(sequence, n.time, n.heads), LANES * blocks(n.d_k)
    last = (n.time - 1) // n.interval
    _read_strip(n, s.checkpoints, x.state, sequence, c)
    for segment in range(last):
        token, before = start + segment * n.interval * n.heads, s.checkpoints + segment * size
        _leap(n, s, x, token, c, before + size, before)
    _read_strip(n, s.memory, d.final, sequence, c)
    for segment in range(last, -1, -1):
        length = min(n.interval, n.time - segment * n.interval)
        token = start + segment * n.interval * n.heads
        copy(s.history, s.checkpoints + segment * size, size)
        for t in range(length - 1):
            _replay(n, x, token + t * n.heads, c, s.history + (t + 1) * size, s.history + t * size)
        for t in range(length - 1, -1, -1):
            _fetch(n, x, d, token + (t - AHEAD) * n.heads, c)
            _step_back(n, s, x, d, token + t * n.heads, c, s.history + t * size)
    for block in range(blocks(n.d_k) if d.state else 0):
        corner = d.state + ((sequence * n.d_k + block * LANES) * n.d_v + c * LANES)
        rows, columns = min(LANES, n.d_k - block * LANES), min(LANES, n.d_v - c * LANES)
        write_turned(s.memory + block * LANES, corner, n.d_v, rows, columns)


@_forward.backward
def _backward(
    sequences: tuple[int, int], like: Any, n: Sizes, scratch: Any, values: Any, gradients: Any
) -> None:
    s = vector_pointers(scratch, like)
    x, d = float_pointers(values, like), float_pointers(gradients, like)
    mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    for sequence in range(sequences[0], sequences[1]):
        for c in range(blocks(n.d_v)):
            _strip_back(n, s, x, d, sequence, c)
    set_float_mode(mode)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scale: float, training: bool, *inputs: Any) -> tuple[Any, Tensor]:
        q, k, v, g, beta, erase, state = inputs
        batch, time, heads, d_k = k.shape
        d_v = v.shape[-1]
        decay = k.new_ones(batch, time, heads) if g is None else g.exp()
        interval = max(HISTORY_VECTORS // d_k, isqrt(time) // 4, 1)
        n = Sizes(time, heads, d_k, d_v, decay.ndim == 4, min(interval, time), scale)
        corrected = beta is not None or erase is not None
        errors = torch.empty_like(v) if training and corrected else None
        o, final = None if q is None else torch.empty_like(v), k.new_empty(batch, heads, d_k, d_v)
        scratch = Scratch(memory=d_k * vectors_in(d_v), probe=vectors_in(d_k))
        values = Buffers(q, k, v, decay, beta, erase, state, o, final, errors)
        launch(_forward, batch * heads, n, scratch, values)
        ctx.sizes = n
        ctx.save_for_backward(q, k, errors if corrected else v, decay, beta, erase, state)
        ctx.set_materialize_grads(False)
        return o, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor | None, dfinal: Tensor | None) -> tuple[Any, ...]:
        n, saved = ctx.sizes, ctx.saved_tensors
        q, k, errors, decay, beta, erase, state = saved
        dq, *others = (None if x is None else torch.empty_like(x) for x in saved)
        gradients = Buffers._make(
            (None if do is None else dq, *others, dense(do, k.dtype), dense(dfinal, k.dtype), None)
        )
        strip = LANES * vectors_in(n.d_k)
        scratch = Scratch(
            memory=strip,
            checkpoints=-(-n.time // n.interval) * strip,
            history=n.interval * strip,
            written=1,
            do=1,
            drecall=1,
        )
        values = Buffers(q, k, None, decay, beta, erase, state, None, None, errors)
        launch(_backward, len(k) * n.heads, n, scratch, values, gradients)
        wanted = ctx.needs_input_grad[2:]
        return None, None, *(x if w else None for x, w in zip(gradients, wanted, strict=False))


def linear_recurrence(
    *,
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    erase: Tensor | None,
    state: Tensor | None,
    scale: float,
) -> tuple[Tensor | None, Tensor]:
    require_cpu(k)
    wide = torch.promote_types(v.dtype, torch.float32)
    inputs = [dense(x, wide) for x in (q, k, v, g, beta, erase, state)]
    o, final = _Recurrence.apply(scale, needs_gradient(inputs), *inputs)
    return None if o is None else o.to(v.dtype), final

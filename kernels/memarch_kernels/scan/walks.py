"""The two kernels. Each step first loads the next token, or the last again, to hide the wait."""

import triton
import triton.language as tl

from memarch_kernels.scan.rules import Dynamics, load_dynamics, step, step_back
from memarch_kernels.scan.tiles import (
    Inputs,
    Outputs,
    Shape,
    State,
    fetch,
    first_token,
    keep,
    load_matrix,
    load_token,
    own_sequence,
    store_column_sums,
    store_matrix,
    store_row_sums,
)


@triton.jit(do_not_specialize=["time", "heads"])
def walk(
    x: Inputs, y: Outputs, checkpoints: tl.tensor, time: tl.tensor, heads: tl.tensor, n: Shape
) -> None:
    sequence, token = own_sequence(n), first_token(time, heads, n)
    fixed = load_dynamics(x, sequence % heads, n)
    state = State(load_matrix(x.mean, sequence, n), load_matrix(x.variance, sequence, n))
    t = time * 0
    ahead = load_token(x, None, token, n)
    while t < time:
        current, ahead = ahead, load_token(x, None, token + tl.minimum(time - 1 - t, 1) * heads, n)
        if checkpoints is not None:  # noqa: SIM102 (one test is compiled away, and one is run)
            if t % n.interval == 0:
                keep(checkpoints, tl.cdiv(time, n.interval), t // n.interval, state, n)
        new = step(fixed, state, current, n)[0]
        if y.o is not None:
            store_column_sums(y.o, token, current.q * new.mean, n)
        if n.carry:
            state = new
        t, token = t + 1, token + heads
    store_matrix(y.mean, sequence, state.mean, n)
    store_matrix(y.variance, sequence, state.variance, n)


@triton.jit
def _replay(
    x: Inputs,
    fixed: Dynamics,
    state: State,
    history: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    n: Shape,
) -> None:
    """Fill `history` with the states that a segment's tokens start from."""
    tl.debug_barrier()  # the last segment's states have been read
    t = count * 0
    ahead = load_token(x, None, token, n)
    while t < count:
        current, ahead = ahead, load_token(x, None, token + tl.minimum(count - 1 - t, 1) * heads, n)
        keep(history, n.interval, t, state, n)
        state = step(fixed, state, current, n)[0]
        t, token = t + 1, token + heads
    tl.debug_barrier()


@triton.jit(do_not_specialize=["time", "heads"])
def walk_back(
    x: Inputs,
    dx: Inputs,
    dy: Outputs,
    checkpoints: tl.tensor,
    history: tl.tensor,
    time: tl.tensor,
    heads: tl.tensor,
    n: Shape,
) -> None:
    """The gradients of g and noise are one for each sequence."""
    sequence, t = own_sequence(n), time - 1
    token = first_token(time, heads, n) + t.to(tl.int64) * heads
    fixed = load_dynamics(x, sequence % heads, n)
    old = State(load_matrix(x.mean, sequence, n), load_matrix(x.variance, sequence, n))
    d_state = State(load_matrix(dy.mean, sequence, n), load_matrix(dy.variance, sequence, n))
    zeros = tl.zeros((n.block_k, n.block_v), tl.float32)
    dg, d_noise = zeros, zeros
    ahead = load_token(x, dy.o, token, n)
    while t >= 0:
        current, ahead = ahead, load_token(x, dy.o, token - tl.minimum(t, 1) * heads, n)
        if n.carry:
            slot = t % n.interval
            if (t == time - 1) | (slot == n.interval - 1):
                start = fetch(checkpoints, tl.cdiv(time, n.interval), t // n.interval, n)
                _replay(x, fixed, start, history, token - slot * heads, slot + 1, heads, n)
            before = fetch(history, n.interval, slot, n)
            d_fixed, d_state, d = step_back(fixed, before, current, d_state, n)
        else:
            d_fixed, d_old, d = step_back(fixed, old, current, State(zeros, zeros), n)
            d_state = State(d_state.mean + d_old.mean, d_state.variance + d_old.variance)
        dg, d_noise = dg + d_fixed.g, d_noise + d_fixed.noise
        if dx.q is not None:
            store_row_sums(dx.q, token, d.q, n)
        store_row_sums(dx.k, token, d.k, n)
        store_column_sums(dx.v, token, d.v, n)
        store_column_sums(dx.weight, token, d.w, n)
        t, token = t - 1, token - heads
    store_matrix(dx.g, sequence, dg, n)
    store_matrix(dx.noise, sequence, d_noise, n)
    store_matrix(dx.mean, sequence, d_state.mean, n)
    store_matrix(dx.variance, sequence, d_state.variance, n)

"""TTT-Linear's inner loop: mini-batch gradient descent on a layer-normalised linear model."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

from memarch.ops.arguments import accumulator_dtype, check_same_dtype, check_shapes
from memarch.ops.dispatch import Core
from memarch.ops.parity import PROBE_BATCH, PROBE_TIME, Arguments, Draw

NORM_EPSILON = 1e-6
CPU_PROBE_TIME = 27
"""Just past the CPU kernel's first checkpoint. It has no chunks, and the reference is slow."""


class TTTState(NamedTuple):
    weights: Tensor
    """W₀, the weights at the start of the mini-batch: `[batch, heads, d_k + 1, d_v]`, bias last."""
    pending: Tensor
    """Σ η_s ∇ℓ_s(W₀) over the mini-batch's tokens so far, shaped like `weights`."""
    phase: int
    """How many tokens of the mini-batch have been seen."""


def ttt_linear(
    q: Tensor | None,
    k: Tensor,
    target: Tensor,
    *,
    eta: Tensor,
    tau: Tensor,
    gain: Tensor,
    shift: Tensor,
    state: TTTState,
    backend: str = "auto",
) -> tuple[Any, TTTState]:
    """Train f(x; W) = gain ⊙ LN([x, 1] W) + shift on each token, then read it at q.

        ℓ_s(W) = ½ ‖f(k_s; W) − target_s‖²
        W_i = W₀ − τ_i Σ_{s ≤ i} η_s ∇ℓ_s(W₀),    o_i = f(q_i; W_i)

    i counts tokens within a mini-batch of `len(tau)`, whose last W_i is the next one's W₀. `eta`
    is `[batch, time, heads]`; `gain` and `shift` are `[heads, d_v]`. With `q=None` only the state
    is computed, and the outputs are None.
    """
    sizes = check_shapes(
        "ttt_linear",
        k=(k, "batch time heads d_k"),
        q=(q, "batch time heads d_k"),
        target=(target, "batch time heads d_v"),
        eta=(eta, "batch time heads"),
        tau=(tau, "mini_batch"),
        gain=(gain, "heads d_v"),
        shift=(shift, "heads d_v"),
        weights=(state.weights, "batch heads rows d_v"),
        pending=(state.pending, "batch heads rows d_v"),
    )
    check_same_dtype("ttt_linear", q=q, k=k, target=target)
    if sizes["rows"] != sizes["d_k"] + 1:
        raise ValueError(f"ttt_linear: weights need d_k + 1 rows, got {sizes['rows']}")
    if not 0 <= state.phase < len(tau):
        raise ValueError(f"ttt_linear: phase {state.phase} is outside a mini-batch of {len(tau)}")
    wide = accumulator_dtype(k.dtype)
    o, weights, pending = TTT(
        backend,
        q=q,
        k=k,
        target=target,
        eta=eta.to(wide),
        tau=tau.to(wide),
        gain=gain.to(wide),
        shift=shift.to(wide),
        weights=state.weights.to(wide),
        pending=state.pending.to(wide),
        phase=state.phase,
    )
    return o, TTTState(weights, pending, (state.phase + sizes["time"]) % len(tau))


def normalise(z: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return gain * F.layer_norm(z, z.shape[-1:], eps=NORM_EPSILON) + shift


def loss_gradient(z: Tensor, target: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """∂/∂z of ½ ‖normalise(z) − target‖²."""
    centred = z - z.mean(-1, keepdim=True)
    inverse_std = (centred.square().mean(-1, keepdim=True) + NORM_EPSILON).rsqrt()
    unit = centred * inverse_std
    error = gain * (gain * unit + shift - target)
    radial = unit * (error * unit).mean(-1, keepdim=True)
    return inverse_std * (error - error.mean(-1, keepdim=True) - radial)


def with_bias_input(x: Tensor) -> Tensor:
    return F.pad(x, (0, 1), value=1.0)


def reference_ttt(
    *,
    q: Tensor | None,
    k: Tensor,
    target: Tensor,
    eta: Tensor,
    tau: Tensor,
    gain: Tensor,
    shift: Tensor,
    weights: Tensor,
    pending: Tensor,
    phase: int,
) -> tuple[Tensor | None, Tensor, Tensor]:
    def model(x: Tensor, w: Tensor) -> Tensor:
        return einsum(with_bias_input(x.double()), w, "b h k, b h k v -> b h v")

    wide = weights.dtype
    weights, pending, gain, shift = (x.double() for x in (weights, pending, gain, shift))
    outputs = []
    for t in range(k.shape[1]):
        i = (phase + t) % len(tau)
        step = eta[:, t, :, None] * loss_gradient(
            model(k[:, t], weights), target[:, t], gain, shift
        )
        pending = pending + with_bias_input(k[:, t].double())[..., None] * step[:, :, None]
        current = weights - tau[i].double() * pending
        if q is not None:
            outputs.append(normalise(model(q[:, t], current), gain, shift))
        if i == len(tau) - 1:
            weights, pending = current, torch.zeros_like(pending)
    o = None if q is None else torch.stack(outputs, 1).to(k.dtype)
    return o, weights.to(wide), pending.to(wide)


def dual_form_ttt(
    *,
    q: Tensor | None,
    k: Tensor,
    target: Tensor,
    eta: Tensor,
    tau: Tensor,
    gain: Tensor,
    shift: Tensor,
    weights: Tensor,
    pending: Tensor,
    phase: int,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """A mini-batch at a time, reading W_i through a causal matrix of q·k instead of forming it."""
    time, size = k.shape[1], len(tau)
    starts = list(range(size - phase, time, size))
    lengths = [b - a for a, b in zip([0, *starts], [*starts, time], strict=True)]

    def mini_batches(x: Tensor) -> tuple[Tensor, ...]:
        return rearrange(x.to(weights.dtype), "b t h d -> b h t d").split(lengths, dim=2)

    gain, shift = gain[:, None], shift[:, None]
    queries = None if q is None else mini_batches(with_bias_input(q))
    outputs = []
    for index, (keys, targets, rates) in enumerate(
        zip(*map(mini_batches, (with_bias_input(k), target, eta[..., None])), strict=True)
    ):
        steps = rates * loss_gradient(keys @ weights, targets, gain, shift)
        end = phase + keys.shape[2]
        if queries is not None:
            query = queries[index]
            so_far = query @ pending + (query @ keys.mT).tril() @ steps
            outputs.append(query @ weights - tau[phase:end, None] * so_far)
        pending = pending + keys.mT @ steps
        if end == size:
            weights, pending = weights - tau[-1] * pending, torch.zeros_like(pending)
        phase = 0
    if q is None:
        return None, weights, pending
    o = normalise(torch.cat(outputs, 2), gain, shift)
    return o.transpose(1, 2).to(k.dtype), weights, pending


def _variant(call: Arguments) -> Hashable:
    return call["k"].shape[-1], call["target"].shape[-1], len(call["tau"])


def _probe(draw: Draw, call: Arguments) -> Arguments:
    k, wide, size = call["k"], call["weights"], len(call["tau"])
    heads, d_k, d_v = min(k.shape[2], 2), k.shape[-1], call["target"].shape[-1]
    time = CPU_PROBE_TIME if k.is_cpu else PROBE_TIME
    tokens = (PROBE_BATCH, max(time, 2 * size + 3), heads)
    return {
        "q": None if call["q"] is None else draw.unit(*tokens, d_k, like=k),
        "k": draw.unit(*tokens, d_k, like=k),
        "target": draw.normal(*tokens, d_v, like=k),
        "eta": draw.uniform(*tokens, like=wide, high=0.2),
        "tau": draw.uniform(size, like=wide, low=0.1),
        "gain": draw.uniform(heads, d_v, like=wide, low=0.5, high=1.5),
        "shift": draw.normal(heads, d_v, like=wide, std=0.1),
        "weights": draw.normal(PROBE_BATCH, heads, d_k + 1, d_v, like=wide),
        "pending": draw.normal(PROBE_BATCH, heads, d_k + 1, d_v, like=wide, std=0.1),
        "phase": size // 3,
    }


TTT = Core(
    name="ttt_linear",
    reference=reference_ttt,
    batched=dual_form_ttt,
    kernels={
        "triton": "memarch_kernels.ttt:ttt_linear",
        "numba": "memarch_kernels.cpu.ttt:ttt_linear",
    },
    order={"cuda": ("triton",), "cpu": ("numba",)},
    probe=_probe,
    variant=_variant,
)

"""The `fla` backend: flash-linear-attention's kernels, where they compute exactly our op.

That is only the recurrence. FLA's attention returns no log-sum-exp and takes no cache. Its TTT has
no step size for each token and no pending sum, and adds a residual inside the op.
"""

import importlib
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from memarch.ops.packing import sequence_lengths, with_repeated_keys
from memarch.ops.recurrence_chunked import STRONGEST_DECAY
from memarch_kernels.common import block_size, check_supported


class _Call(NamedTuple):
    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any
    erase: Any
    state: Any


def linear_recurrence(
    *, scale: float, cu_seqlens: Tensor | None = None, **tensors: Any
) -> tuple[Tensor | None, Tensor]:
    """Takes q, k, v, g, beta, erase and state, by name."""
    x = _Call(**with_repeated_keys(tensors))  # only some of FLA's ops share key heads
    check_supported(x.k, d_k=x.k.shape[-1], d_v=x.v.shape[-1])
    if x.erase is not None and x.k.dtype == torch.float32:
        raise NotImplementedError("FLA's DPLR kernel, which `erase` needs, is for 16-bit inputs")
    reads = x.q is not None
    x = x._replace(
        q=x.q if reads else torch.zeros_like(x.k),  # FLA always reads
        g=None if x.g is None else x.g.clamp_min(STRONGEST_DECAY),
    )
    if cu_seqlens is not None:
        # FLA caches its chunk lists by the tensor's identity, and would miss a change in place.
        lengths = sequence_lengths(cu_seqlens, x.k.shape[1])
        cu_seqlens = cu_seqlens.new_tensor([0, *accumulate(lengths)])
    d_k, decodes = x.k.shape[-1], x.k.shape[1] == 1 and cu_seqlens is None
    decodes_kda = decodes and x.beta is not None and x.g is not None and x.g.ndim == 4
    if x.erase is not None or decodes_kda:
        x = _with_padded_keys(x, block_size(d_k) - d_k)
    o, state = _Decode.apply(scale, *x) if decodes else _run("chunk", x, scale, cu_seqlens)
    return o.to(x.v.dtype) if reads else None, state[:, :, :d_k].contiguous()


def _with_padded_keys(x: _Call, extra: int) -> _Call:
    """FLA's DPLR kernel, and 0.5's KDA step, read a decay from the lanes past a key's width."""
    if not extra:
        return x
    names = [
        n for n in ("q", "k", "erase", "g") if (t := getattr(x, n)) is not None and t.ndim == 4
    ]
    return x._replace(
        state=None if x.state is None else F.pad(x.state, (0, 0, 0, extra)),
        **{name: F.pad(getattr(x, name), (0, extra)) for name in names},
    )


def _run(
    form: str, x: _Call, scale: float, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`form` is "chunk" or "fused_recurrent". Gates go by position: their names differ by form."""
    per_channel = x.g is not None and x.g.ndim == 4
    named: dict[str, Any] = {"cu_seqlens": cu_seqlens}
    if x.erase is not None:
        g = _no_decay(x.k) if x.g is None else x.g
        op, gates = "dplr_delta_rule", [x.erase, -x.k, g.reshape(*g.shape[:3], -1).expand_as(x.k)]
    elif x.beta is None:
        op, gates = "gla" if per_channel else "simple_gla", [x.g]
    elif x.g is None and x.k.dtype != torch.float32:  # FLA's ungated rule refuses float32
        op, gates = "delta_rule", [x.beta]
    else:
        op, gates = "kda" if per_channel else "gated_delta_rule", []
        named |= {"g": _no_decay(x.k) if x.g is None else x.g, "beta": x.beta}
    function = getattr(importlib.import_module("fla.ops"), f"{form}_{op}")
    return function(
        x.q, x.k, x.v, *gates, **named, scale=scale, initial_state=x.state, output_final_state=True
    )


def _no_decay(k: Tensor) -> Tensor:
    return k.new_zeros(k.shape[:3], dtype=torch.float32)


class _Decode(torch.autograd.Function):
    """One token through FLA's recurrent kernel, with gradients from its chunked one.

    Most recurrent kernels have no backward. Skipping them whenever gradients are needed would
    also hide them from the parity check.
    """

    @staticmethod
    def forward(ctx: Any, scale: float, *tensors: Any) -> tuple[Tensor, Tensor]:
        ctx.scale = scale
        ctx.save_for_backward(*tensors)
        return _run("fused_recurrent", _Call(*tensors), scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        leaves = [None if x is None else x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            outputs = _run("chunk", _Call(*leaves), ctx.scale)
        found = iter(torch.autograd.grad(outputs, [x for x in leaves if x is not None], cotangents))
        return None, *(None if x is None else next(found) for x in leaves)

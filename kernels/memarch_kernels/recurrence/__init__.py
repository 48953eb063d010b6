"""The decay-plus-rank-one recurrence, a chunk of tokens at a time.

With tokens as rows, G the running sum of g in a chunk, S the state entering it, and A the probes
(the keys under the delta rule, or `erase`, which sees G one token late):

    U = β (V − (A ⊙ e^G) S)
    R = (I + L)⁻¹ U                       L_ij = β_i ⟨a_i, k_j e^(G_i − G_j)⟩ for j < i
    O = scale ((Q ⊙ e^G) S + P R)         P_ij = ⟨q_i, k_j e^(G_i − G_j)⟩ for j ≤ i
    S ← e^(G_end) S + (K ⊙ e^(G_end − G))ᵀ R

Forward, `prepare` finds P and (I + L)⁻¹ for every chunk at once, and `scan` walks the chunks.
Backward, `scan` replays the states and walks back, and `gradients` finishes every chunk at once.
No two programs write one element, and none reads what its own launch writes.

A packed sequence's chunks start at its own first token, so no tile holds two sequences. Programs
find their tokens in `cu_seqlens` themselves, and the host never reads it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from memarch_kernels.common import check_supported, needs_gradient, on_device_of
from memarch_kernels.layout import aligned, dense
from memarch_kernels.recurrence.launches import Call, Plan, Saved


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scale: float, for_backward: bool, cu_seqlens: Tensor | None, *tensors: Any
    ) -> tuple[Tensor | None, Tensor]:
        call = Call(*tensors)
        saved: tuple[Tensor | None, ...] = ()
        with on_device_of(call.k):
            plan = Plan(call, scale, cu_seqlens)
            if plan.decodes:
                o, final = plan.step()
            else:
                o, final, saved = plan.forward(for_backward)
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(cu_seqlens, *tensors, *saved)
        return o, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_o: Tensor | None, d_final: Tensor | None) -> tuple[Any, ...]:
        (cu_seqlens, *tensors), count = ctx.saved_tensors, len(Call._fields)
        call = Call(*tensors[:count])
        with on_device_of(call.k):
            plan = Plan(call, ctx.scale, cu_seqlens)
            # A decode step saves nothing, so its token is run again as a chunk.
            saved = plan.forward(True)[2] if plan.decodes else Saved(*tensors[count:])
            return None, None, None, *plan.backward(saved, aligned(d_o), dense(d_final))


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
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor | None, Tensor]:
    """The Triton backend of `memarch.ops.linear_recurrence`."""
    d_k, d_v = k.shape[-1], v.shape[-1]
    check_supported(k, d_k=d_k, d_v=d_v)
    call = Call(q, k, v, g, beta, erase, state)
    if padded := bool(d_k % 16 or d_v % 16):
        call = _padded(call, -d_k % 16, -d_v % 16)
    call = Call._make((*map(aligned, call[:-1]), dense(call.state)))
    offsets = None if cu_seqlens is None else cu_seqlens.contiguous()
    o, final = _Recurrence.apply(scale, needs_gradient(*call), offsets, *call)
    if padded:
        o, final = None if o is None else o[..., :d_v].contiguous(), final[..., :d_k, :d_v]
    return o, final.contiguous()


def _padded(call: Call, keys: int, values: int) -> Call:
    """Channels of zeros change nothing. Rows then load as vectors, and widths share binaries."""

    def pad(x: Any, *amounts: int) -> Any:
        return F.pad(x, amounts) if x is not None and x.ndim == 4 and any(amounts) else x

    by_key = {name: pad(getattr(call, name), 0, keys) for name in ("q", "k", "g", "erase")}
    return call._replace(
        **by_key, v=pad(call.v, 0, values), state=pad(call.state, 0, values, 0, keys)
    )

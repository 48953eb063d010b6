"""TTT-Linear's mini-batch update, a chunk of tokens at a time.

Chunks ignore the edges of mini-batches, so one compiled kernel serves every phase and length.
With tokens as rows that end in the bias's 1, W and P the weights and the pending sum entering a
chunk, and E the steps η ∇ℓ(Z):

    Z = K W − a ⊙ K P − (A ⊙ K Kᵀ) E        the models that the steps are taken from
    Y = Q W − c ⊙ Q P − (C ⊙ Q Kᵀ) E        the models that are read

`schedule.py` gives the rates a, A, c and C. A couples a token only to earlier mini-batches, so Z
and E take one round of substitution for each mini-batch in the chunk.

Forward, `train` walks the chunks, and `read` then takes every chunk at once. Backward, `read_back`
takes every chunk at once, `train_back` walks back, and `loss_back` and `keys_back` finish every
chunk at once. No two programs write one element. The walks hand the state from chunk to chunk
through memory, behind a barrier, because at width 256 it does not fit in registers.

Two habits are for Triton 3.6. Kernels begin by rebuilding their nested tuples, whose constants it
otherwise loses; and they loop with `while`, since its interpreter has no `range` of a tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memarch_kernels.common import check_supported, needs_gradient, on_device_of
from memarch_kernels.ttt.launches import Plan
from memarch_kernels.ttt.tiles import Inputs, Saved


class _TTTLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, phase: int, for_backward: bool, *tensors: Any) -> tuple[Any, ...]:
        *inputs, weights, pending = tensors
        plan = Plan(Inputs(*inputs), phase)
        with on_device_of(weights):
            outputs, saved = plan.forward(weights, pending, for_backward)
        ctx.phase = phase
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *saved)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors, count = ctx.saved_tensors, len(Inputs._fields)
        plan = Plan(Inputs(*tensors[:count]), ctx.phase)
        with on_device_of(plan.inputs.k):
            return None, None, *plan.backward(Saved(*tensors[count:]), *cotangents)


def ttt_linear(
    *, weights: Tensor, pending: Tensor, phase: int, **tensors: Any
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The Triton backend of `memarch.ops.ttt_linear`. `tensors` are the fields of `Inputs`."""
    inputs = Inputs(**tensors)
    check_supported(inputs.k, d_k=inputs.k.shape[-1], d_v=inputs.target.shape[-1])
    everything = (*inputs, weights, pending)
    return _TTTLinear.apply(phase, needs_gradient(*everything), *everything)

"""The elementwise scan. It has no matrix products, so it walks the tokens one by one.

Entries of the state do not interact, so each program holds a few columns of one sequence's state
in registers. For the backward pass `walk` keeps every 32nd state, and `walk_back` replays the
states between two of those into a buffer of its own, behind barriers. No two programs write one
element: PyTorch adds up their shares of the gradients of q, k, g and noise.

The kernels loop with `while`, since Triton 3.6's interpreter has no `range` of a tensor.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from memarch_kernels.common import (
    block_size,
    check_supported,
    empty_like,
    needs_gradient,
    on_device_of,
)
from memarch_kernels.layout import dense, or_zeros
from memarch_kernels.scan.tiles import Inputs, Outputs, Shape
from memarch_kernels.scan.walks import walk, walk_back

INTERVAL = 32
ENTRIES_PER_WARP = 256
"""Eight a thread: a filter's backward step holds about sixteen tiles in registers."""


class _Plan:
    def __init__(self, x: Inputs, carry: bool) -> None:
        self.x = x
        batch, self.time, self.heads, d_k = x.k.shape
        d_v, block_k = x.v.shape[-1], block_size(d_k)
        block_v = block_size(d_v, 32 if block_k <= 64 else 16)
        blocks, filters = triton.cdiv(d_v, block_v), int(x.noise is not None)
        self.n = Shape(d_k, d_v, block_k, block_v, blocks, INTERVAL, filters, carry)
        self.programs = batch * self.heads * blocks

    def states(self, slots: int) -> Tensor | None:
        """Without `carry` every token starts from the given state, and none need be kept."""
        n = self.n
        shape = self.programs, slots, 1 + n.filters, n.block_k, n.block_v
        return self.x.g.new_empty(shape) if n.carry else None

    def shares(self) -> Tensor:
        return self.x.g.new_empty(*self.x.k.shape[:3], self.n.blocks, self.n.d_k)

    def launch(self, kernel: Any, *arguments: Any) -> None:
        warps = min(self.n.block_k * self.n.block_v // ENTRIES_PER_WARP, 8)
        constants = Shape._make(map(tl.constexpr, self.n))
        with on_device_of(self.x.k):
            kernel[(self.programs,)](
                self.x, *arguments, self.time, self.heads, constants, num_warps=warps, num_stages=1
            )


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carry: bool, for_backward: bool, *inputs: Any) -> tuple[Any, ...]:
        x = Inputs(*inputs)
        plan = _Plan(x, carry)
        final = (empty_like(x.mean), empty_like(x.variance)) if carry else (None, None)
        y = Outputs(None if x.q is None else empty_like(x.v), *final)
        checkpoints = plan.states(triton.cdiv(plan.time, INTERVAL)) if for_backward else None
        plan.launch(walk, y, checkpoints)
        ctx.carry = carry
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, checkpoints)
        return tuple(y)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        *inputs, checkpoints = ctx.saved_tensors
        x, (d_o, *d_final) = Inputs(*inputs), map(dense, cotangents)
        if ctx.carry:
            d_final = [*map(or_zeros, d_final, (x.mean, x.variance))]
        dy = Outputs(d_o, *d_final)
        plan = _Plan(x, ctx.carry)
        d = Inputs._make(map(empty_like, x._replace(q=None, k=None, g=x.mean, noise=x.variance)))
        d = d._replace(q=None if dy.o is None else plan.shares(), k=plan.shares())
        plan.launch(walk_back, d, dy, checkpoints, plan.states(INTERVAL))
        dq, dk = (None if s is None else s.sum(3).to(x.k.dtype) for s in (d.q, d.k))
        dg, d_noise = (None if s is None else s.sum(0) for s in (d.g, d.noise))
        return None, None, *d._replace(q=dq, k=dk, g=dg, noise=d_noise)


def elementwise_scan(*, carry: bool, **tensors: Any) -> tuple[Any, Any, Any]:
    """The Triton backend of `memarch.ops.elementwise_scan`. `tensors` are the `Inputs`."""
    x = Inputs(**tensors)
    check_supported(x.k, d_k=x.k.shape[-1])
    return _Scan.apply(carry, needs_gradient(*x), *map(dense, x))

"""Exact top-k search by inner product, and the weighted gather that follows it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memarch_kernels.common import check_supported, on_device_of
from memarch_kernels.layout import dense
from memarch_kernels.topk.search import MAX_COUNT, search
from memarch_kernels.topk.sparse import gather, match, scatter


def topk_search(*, q: Tensor, k: Tensor, count: int, live: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scores and indices, as `memarch.ops.topk_search` defines them. Ties go to the earlier key."""
    check_supported(q, d_k=q.shape[3])
    if count > MAX_COUNT:
        raise NotImplementedError(f"the Triton search finds up to {MAX_COUNT} keys, not {count}")
    with on_device_of(q):
        return _Search.apply(q, k, count, live)


def topk_gather(*, v: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Σ_n weights_n · v[indices_n]. An index outside `v` adds nothing."""
    check_supported(v, d_v=v.shape[3])
    with on_device_of(v):
        return _Gather.apply(v, dense(indices), dense(weights))


class _Search(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, count: int, live: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        scores, indices = search(q, k, count, live)
        ctx.save_for_backward(q, k, indices)
        ctx.mark_non_differentiable(indices)
        ctx.set_materialize_grads(False)  # or backward would be handed zeros for the indices
        return scores, indices

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dscores: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if dscores is None:
            return None, None, None, None
        q, k, indices = ctx.saved_tensors
        dscores = dense(dscores)
        with on_device_of(q):
            dq = gather(k, indices, dscores) if ctx.needs_input_grad[0] else None
            dk = scatter(q, indices, dscores, k.shape[1]) if ctx.needs_input_grad[1] else None
        return dq, dk, None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(v, indices, weights)
        return gather(v, indices, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        v, indices, weights = ctx.saved_tensors
        with on_device_of(v):
            dv = scatter(do, indices, weights, v.shape[1]) if ctx.needs_input_grad[0] else None
            dweights = match(v, indices, do) if ctx.needs_input_grad[2] else None
        return dv, None, dweights

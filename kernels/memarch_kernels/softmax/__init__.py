"""Flash-style softmax attention over a cache, with a window, sinks and block lists."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from memarch_kernels.common import block_size as padded
from memarch_kernels.common import check_supported, dot_precision, is_amd, on_device_of
from memarch_kernels.layout import aligned, dense
from memarch_kernels.rows import strided
from memarch_kernels.softmax.backward import key_value_gradient, query_gradient
from memarch_kernels.softmax.forward import attend
from memarch_kernels.softmax.tiles import Tiling, choose_tilings
from memarch_kernels.softmax.visibility import Visibility


def softmax_attention(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: int | None,
    sinks: int,
    blocks: Tensor | None,
    block_size: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The outputs and their log-sum-exp, as `memarch.ops.softmax_attention` defines them."""
    check_supported(q, d_k=k.shape[3], d_v=v.shape[3])
    visibility = Visibility.of(q.shape[1], k.shape[1], causal, window, sinks, block_size)
    with on_device_of(q):
        bits = None if blocks is None else visibility.pack(blocks)
        o, lse = _Attention.apply(*map(aligned, (q, k, v)), bits, visibility, float(scale))
    return o, lse.transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bits: Tensor | None,
        visibility: Visibility,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        batch, time, heads, _ = q.shape
        o = v.new_empty(batch, time, heads, v.shape[3])
        lse = q.new_empty(batch, heads, time, dtype=torch.float32)
        ctx.visibility, ctx.scale = visibility, scale
        ctx.tilings = choose_tilings(k, v, listed=bits is not None)
        ctx.save_for_backward(q, k, v, o, lse, bits)
        _launch(attend, ctx, ctx.tilings.forward, (q, k, v, o), (lse,), bits)
        return o, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, o, lse, bits = ctx.saved_tensors
        do = aligned(do)
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        handed_on = torch.empty_like(lse), torch.empty_like(lse)
        per_query = lse, dense(dlse), *handed_on
        _, by_query, by_key = ctx.tilings
        with on_device_of(q):
            _launch(query_gradient, ctx, by_query, (q, k, v, o, do, dq), per_query, bits)
            _launch(key_value_gradient, ctx, by_key, (q, k, v, do, dk, dv), handed_on, bits)
        return dq, dk, dv, None, None, None


def _launch(
    kernel: Any,
    ctx: Any,
    tiling: Tiling,
    sequences: tuple[Tensor, ...],
    per_query: tuple[Tensor, ...],
    bits: Tensor | None,
) -> None:
    q, k, v = sequences[:3]
    by_key = kernel is key_value_gradient
    batch, length, heads, _ = (k if by_key else q).shape
    queries, keys = (tiling.streamed, tiling.own) if by_key else (tiling.own, tiling.streamed)
    kernel[(batch * heads * triton.cdiv(length, tiling.own),)](
        *map(strided, sequences),
        *per_query,
        bits=bits,
        visits=ctx.visibility.schedule(bits, queries, keys, by_key),
        scale=ctx.scale,
        heads=q.shape[2],
        group=q.shape[2] // k.shape[2],
        **ctx.visibility.arguments(),
        D_K=k.shape[3],
        D_V=v.shape[3],
        PADDED_K=padded(k.shape[3]),
        PADDED_V=padded(v.shape[3]),
        PRECISION=dot_precision(),
        QUERIES=queries,
        KEYS=keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        # Left to choose its own register limit, ptxas turns a small spill into kilobytes.
        **({} if kernel is attend or is_amd() else {"maxnreg": 255}),
    )

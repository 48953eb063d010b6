"""Attention's fused CPU loops as a differentiable function of tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memarch_kernels.cpu.launch import dense, launch, require_cpu, vectors_in
from memarch_kernels.cpu.simd import LANES
from memarch_kernels.cpu.softmax_loops import Buffers, Scratch, Sizes, attend

INPUTS = Buffers._fields.index("o")


def _launch(n: Sizes, values: Buffers, gradients: Buffers) -> None:
    stored = 0 if gradients.q is None else n.keys
    scratch = Scratch(
        turned=max(n.d_k, n.d_v),
        rows=LANES,
        listed=n.listed + 1,
        w=n.keys,
        p=0 if values.recency is None else n.keys,
        dp=stored,
        dk=stored * vectors_in(n.d_k),
        dv=stored * vectors_in(n.d_v),
    )
    launch(attend, len(values.q) * n.key_heads, n, scratch, values, gradients)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, n: Sizes, *inputs: Any) -> tuple[Tensor, Tensor]:
        q = inputs[0]
        outputs = q.new_empty(*q.shape[:3], n.d_v), q.new_empty(q.shape[:3])
        _launch(n, Buffers._make((*inputs, *outputs)), Buffers())
        ctx.sizes = n
        ctx.save_for_backward(*inputs)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor, dlse: Tensor) -> tuple[Any, ...]:
        n, x = ctx.sizes, Buffers(*ctx.saved_tensors)
        # A hook on saved tensors, such as a checkpoint's, may give them back with other strides.
        x = x._replace(k=_rows(x.k, x.q.dtype), v=_rows(x.v, x.q.dtype))
        d = Buffers(
            q=torch.empty_like(x.q),
            k=x.k.new_empty(x.k.shape),
            v=x.v.new_empty(x.v.shape),
            recency=None if x.recency is None else x.q.new_zeros(len(x.q), n.heads),
            rival=None if x.rival is None else torch.empty_like(x.rival),
            o=dense(do, x.q.dtype),
            lse=dense(dlse, x.q.dtype),
        )
        _launch(n._replace(k_stride=x.k.stride(0), v_stride=x.v.stride(0)), x, d)
        return None, *d._replace(recency=None if x.recency is None else d.recency.sum(0))[:INPUTS]


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As `dense`, but a long cache is not copied only because its sequences lie apart."""
    whole = x.dtype == dtype and not x.is_neg() and (x.is_contiguous() or x[0].is_contiguous())
    return x if whole else dense(x, dtype)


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
    recency: Tensor | None = None,
    rival: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    require_cpu(q)
    wide = torch.promote_types(v.dtype, torch.float32)
    keys, values = _rows(k, wide), _rows(v, wide)
    (_, time, heads, d_k), (_, length, key_heads, d_v) = q.shape, v.shape
    count, listed = 0, None
    if blocks is not None and block_size is not None:
        count = -(-length // block_size)
        places = blocks.long().masked_fill((blocks < 0) | (blocks.long() >= count), count)
        listed = keys.new_zeros(*q.shape[:3], count + 1).scatter_(-1, places, 1)[..., :count]
    far = time + length
    n = Sizes(
        time=time,
        keys=length,
        heads=heads,
        key_heads=key_heads,
        d_k=d_k,
        d_v=d_v,
        k_stride=keys.stride(0),
        v_stride=values.stride(0),
        causal=bool(causal),
        window=min(int(window or (-far if count else far)), far),
        sinks=min(int(sinks), far),
        block_size=min(int(block_size or 1), far),
        listed=count,
        scale=scale,
    )
    others = (dense(x, wide) for x in (recency, None if recency is None else rival, listed))
    o, lse = _Attention.apply(n, dense(q, wide), keys, values, *others)
    return o.to(v.dtype), lse

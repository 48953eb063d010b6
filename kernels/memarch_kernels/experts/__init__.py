"""Routed SwiGLU experts as grouped matrix products, with no host synchronisation or atomics."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from memarch_kernels.common import (
    block_size,
    check_supported,
    dot_precision,
    is_amd,
    needs_gradient,
    on_device_of,
)
from memarch_kernels.experts import products
from memarch_kernels.experts.groups import Groups, count_programs, group_by_expert
from memarch_kernels.layout import dense


def swiglu_experts(*, x: Tensor, route: Tensor, mix: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    """The experts' mixed outputs, as `memarch.ops.swiglu_experts` defines them, at any width."""
    check_supported(x)
    if route.numel() > 2**30:
        raise NotImplementedError(f"the Triton experts take 2³⁰ routes, not {route.numel():,}")
    training = needs_gradient(x, mix, w_in, w_out)
    with on_device_of(x):
        return _Experts.apply(
            *map(dense, (x, route, mix)), *map(_dense_either_way, (w_in, w_out)), training
        )


def _dense_either_way(w: Tensor) -> Tensor:
    """torch.nn.Linear and transformers store their matrices transposed."""
    return dense(w.mT).mT if w.stride(1) < w.stride(2) else dense(w)


def _matrices(w: Tensor) -> tuple[Tensor, int, int, int]:
    """With strides from the shape, since an axis of length 1 may have any."""
    _, rows, columns = w.shape
    return (w, rows * columns, columns, 1) if w.is_contiguous() else (w, rows * columns, 1, rows)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, route: Tensor, mix: Tensor, w_in: Tensor, w_out: Tensor, training: bool
    ) -> Tensor:
        experts, width, _ = w_out.shape
        groups = group_by_expert(route, experts)
        hidden = x.new_empty(route.numel(), width)
        gates, ups = (torch.empty_like(hidden) if training else hidden for _ in range(2))
        tiling = _tiling(x, None, width, x.shape[1], accumulators=2)
        tensors = route, mix, hidden, gates, ups, int(training)
        _launch(products.activate, x, w_in, tensors, groups, width, tiling)
        ctx.save_for_backward(x, mix, w_in, w_out, hidden, gates, ups, *groups)
        return _project(hidden, w_out, groups, len(x))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mix, w_in, w_out, hidden, gates, ups, *rest = ctx.saved_tensors
        groups, dy = Groups(*rest), dense(dy)
        rows, width = hidden.shape
        dx = dw_in = dw_out = None
        with on_device_of(x):
            tiling = _tiling(x, None, width, dy.shape[1], accumulators=4)
            dprojected = x.new_empty(rows, 2 * width)
            dmix_parts = mix.new_empty(*mix.shape, triton.cdiv(width, tiling["COLUMNS"]))
            tensors = mix, gates, ups, dprojected, dmix_parts
            _launch(products.activation_gradient, dy, w_out.mT, tensors, groups, width, tiling)
            if ctx.needs_input_grad[0]:
                dx = _project(dprojected, w_in.mT, groups, len(x))
            if ctx.needs_input_grad[3]:
                dw_in = _weight_gradient(x, dprojected, w_in, groups)
            if ctx.needs_input_grad[4]:
                dw_out = _weight_gradient(dy, hidden, w_out.mT, groups).mT
        return dx, None, _sum_over(dmix_parts, 2), dw_in, dw_out, None


def _tiling(
    like: Tensor, rows: int | None, columns: int, inner: int | None, accumulators: int = 1
) -> dict[str, Any]:
    """Tiles for a `[rows, inner]` by `[inner, columns]` product. None is a group's unknown size.

    `accumulators` is how many float32 tiles of the result's shape the kernel holds at once.
    """
    # Rows that are not aligned load an element at a time, and their addresses fill the registers.
    aligned = all(size % 16 == 0 for size in (rows, columns, inner) if size)
    roomy = aligned and like.element_size() == 2 and not is_amd()
    column_tile = block_size(columns, 256 // accumulators if roomy else 64 // min(accumulators, 2))
    row_tile = block_size(rows or 128, 128 if roomy and column_tile >= 64 else 64)
    return {
        "PRECISION": dot_precision(),
        "ROWS": row_tile,
        "COLUMNS": column_tile,
        "STEP": block_size(inner or 64, 128 // like.element_size()),
        "num_warps": 8 if row_tile == 128 else 4,
        "num_stages": 1 if is_amd() else 3,
    }


def _launch(
    kernel: Any,
    source: Tensor,
    w: Tensor,
    tensors: tuple[Tensor | int, ...],
    groups: Groups,
    columns: int,
    tiling: dict[str, Any],
) -> None:
    programs = count_programs(groups, columns, tiling["ROWS"], tiling["COLUMNS"])
    kernel[(programs,)](
        source, _matrices(w), *tensors, *groups, len(w), w.shape[1], columns, **tiling
    )


def _project(source: Tensor, w: Tensor, groups: Groups, tokens: int) -> Tensor:
    """Each token's sum of its grouped rows times their experts' matrices."""
    _, inner, columns = w.shape
    out = source.new_empty(tokens, len(source) // tokens, columns)
    tiling = _tiling(source, None, columns, inner)
    _launch(products.project, source, w, (out,), groups, columns, tiling)
    return _sum_over(out, 1)


def _weight_gradient(by_token: Tensor, by_row: Tensor, w: Tensor, groups: Groups) -> Tensor:
    experts, height, width = w.shape
    dw, tiling = torch.empty_like(w), _tiling(w, height, width, None)
    # Each step first loads the tokens' indices, and that load takes half of the pipeline.
    tiling["num_stages"] = 2 * tiling["num_stages"] - 1
    tiles = triton.cdiv(height, tiling["ROWS"]) * triton.cdiv(width, tiling["COLUMNS"])
    products.weight_gradient[(experts * tiles,)](
        by_token, by_row, _matrices(dw), groups.tokens, groups.bounds, height, width, **tiling
    )
    return dw


def _sum_over(parts: Tensor, axis: int) -> Tensor:
    return parts.squeeze(axis) if parts.shape[axis] == 1 else parts.sum(axis)

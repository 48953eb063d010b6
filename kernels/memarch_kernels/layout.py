"""Bringing arguments to one layout, so that the binary that was checked is the one that runs.

Triton compiles again whenever an integer turns 1 or a multiple of 16, or an address a multiple of
16 bytes. Lengths and counts opt out with `do_not_specialize`, which does not reach into a tuple.
So every address is aligned, and every stride is passed as a multiple of 16.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def dense(x: Tensor | None) -> Any:
    """`x` itself if it is contiguous and aligned, else a copy that is. None for None."""
    return x if x is None or (x.is_contiguous() and _starts_aligned(x)) else _copy(x)


def aligned(x: Tensor | None) -> Any:
    """As `dense` for `[batch, time, heads]` and maybe a width, but its rows may lie anywhere.

    They must be as well aligned as a contiguous tensor's, as those of a cache or a slice are.
    """
    if x is None:
        return None
    unit, (*sizes, width), (*steps, last) = _unit(x), (*x.shape, 1)[:4], (*x.stride(), 1)[:4]
    apart = any(step % unit for step, size in zip(steps, sizes, strict=True) if size > 1)
    return _copy(x) if apart or (last != 1 and width > 1) or not _starts_aligned(x) else x


def or_zeros(cotangent: Tensor | None, like: Tensor | None) -> Any:
    """An absent argument is compiled in, and a state's gradient is too small to be worth that."""
    return like.new_zeros(like.shape) if cotangent is None and like is not None else cotangent


def coded_strides(x: Tensor) -> list[int]:
    """An aligned tensor's first three strides, in sixteenths of what its width makes certain."""
    factor, sizes, steps = 16 // _unit(x), x.shape, x.stride()
    return [steps[axis] * factor * (sizes[axis] > 1) for axis in range(3)]


@triton.jit
def decoded(offset: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A sum of coded strides, in elements. The product shows the compiler its alignment."""
    return offset // 16 * ((WIDTH | 16) & -(WIDTH | 16))


def _unit(x: Tensor) -> int:
    return math.gcd(x.shape[3], 16) if x.ndim == 4 else 1


def _starts_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and not x.is_neg()


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)

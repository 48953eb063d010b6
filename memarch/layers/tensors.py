"""Small operations on tensors and streams that layers of every family use."""

from itertools import pairwise

import torch
from torch import Tensor

from memarch.ops.arguments import accumulator_dtype


def widened(x: Tensor) -> Tensor:
    return x.to(accumulator_dtype(x.dtype))


def unit(x: Tensor) -> Tensor:
    return (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def joined(old: Tensor | None, new: Tensor) -> Tensor:
    """Along time, in the dtype of the new part."""
    return new if old is None else torch.cat([old.to(new.dtype), new], 1)


def chunks(position: int, length: int, period: int) -> list[slice]:
    """Slices of a piece that starts at `position`. None of them crosses a multiple of `period`."""
    cuts = range(period - position % period, length, period)
    return [slice(start, stop) for start, stop in pairwise([0, *cuts, length])]

"""Min-max quantisation into codes that share bytes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from memarch.layers.tensors import widened
from memarch.ops.arguments import accumulator_dtype

BITS = (1, 2, 4, 8)


class Packed(NamedTuple):
    """A number is low + step · code."""

    codes: Tensor
    """`[batch, groups, tokens · bits / 8, heads, width]` bytes."""
    low: Tensor
    step: Tensor


def pack(numbers: Tensor, bits: int, axis: int, stored: Callable[[Tensor], Tensor]) -> Packed:
    """`[batch, groups, tokens, heads, width]`, with one range along `axis`, cast by `stored`."""
    numbers, top = widened(numbers.detach()), 2**bits - 1
    low, high = numbers.amin(axis, keepdim=True), numbers.amax(axis, keepdim=True)
    low, step = stored(low), stored((high - low) / top)
    codes = ((numbers - low) / step.masked_fill(step == 0, 1)).round().clamp(0, top)
    shifted = codes.to(torch.uint8).unflatten(2, (-1, 8 // bits)) << _shifts(bits, numbers)
    return Packed(shifted.sum(3, dtype=torch.uint8), low, step)


def unpack(packed: Packed, bits: int) -> Tensor:
    """`[batch, groups · tokens, heads, width]`."""
    codes = packed.codes[:, :, :, None] >> _shifts(bits, packed.codes) & (2**bits - 1)
    codes = codes.flatten(2, 3).to(accumulator_dtype(packed.step.dtype))
    return (packed.low + packed.step * codes).flatten(1, 2)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)[:, None, None]

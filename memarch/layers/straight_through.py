"""A way back for the gradient of numbers that are no longer stored."""

from typing import Any

import torch
from torch import Tensor


class Carrier(Tensor):
    """One constant zero, seen at every index. It stores nothing for any sequence.

    Its copy is another carrier. Anything else made from it is a plain tensor, measured as one.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return carrier(result) if func in (Tensor.clone, Tensor.detach) else result

    @property
    def nbytes(self) -> int:
        return 0


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, numbers: Tensor) -> Tensor:
        return numbers.new_zeros(()).expand_as(numbers)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def carrier(numbers: Tensor) -> Tensor:
    """Zeros of the same shape, whose gradient goes to `numbers` unchanged."""
    return _Zeros.apply(numbers).as_subclass(Carrier)

"""A GELU MLP with weights of its own for each sequence, and its gradient for each token.

Activations are `[batch, heads, time, width]` and weights `[batch, heads, inputs, outputs]`. The
first two axes may be merged.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memarch.ops.ttt import with_bias_input

Weights = tuple[Tensor, ...]
"""One matrix a layer. With biases, each has the bias as a last row."""


class Gradient(NamedTuple):
    """Of one layer's weights: token s contributes the outer product inputs_sᵀ errors_s."""

    inputs: Tensor
    errors: Tensor

    def summed(self, shares: Tensor) -> Tensor:
        return self.inputs.mT @ (self.errors * shares)

    def seen_by(self, inputs: Tensor, shares: Tensor) -> Tensor:
        """inputs_t · Σ_s shares[t, s] ∇_s, without forming a matrix for each t."""
        return ((inputs @ self.inputs.mT) * shares) @ self.errors


class Pass(NamedTuple):
    inputs: list[Tensor]
    sums: list[Tensor]
    """Each layer's output before its GELU. The last is the MLP's output."""


def product(a: Tensor, b: Tensor) -> Tensor:
    """`@` records four reshapes beside each product, which at these sizes cost more than it."""
    return a.bmm(b) if a.ndim == b.ndim == 3 else a @ b


def run(x: Tensor, layer: Callable[[int, Tensor], Tensor], depth: int, bias: bool = False) -> Pass:
    """`layer(index, inputs)` applies a layer's weights."""
    inputs, sums = list[Tensor](), list[Tensor]()
    for index in range(depth):
        active = F.gelu(sums[-1], approximate="tanh") if sums else x
        inputs.append(with_bias_input(active) if bias else active)
        sums.append(layer(index, inputs[-1]))
    return Pass(inputs, sums)


def through(x: Tensor, weights: Weights, bias: bool = False) -> Pass:
    return run(x, lambda index, inputs: product(inputs, weights[index]), len(weights), bias)


def backward(seen: Pass, weights: Weights, error: Tensor) -> list[Gradient]:
    """Each layer's gradient, given ∂ℓ/∂output. It is itself differentiable."""
    errors = [error]
    for matrix, z in zip(weights[:0:-1], seen.sums[-2::-1], strict=True):
        above = product(errors[0], matrix.mT)
        above = above if above.shape == z.shape else above[..., :-1]  # the bias has no input
        errors.insert(0, torch.ops.aten.gelu_backward(above.to(z.dtype), z, approximate="tanh"))
    return [Gradient(*pair) for pair in zip(seen.inputs, errors, strict=True)]


def for_batch(parameters: Sequence[Tensor], batch: int) -> Weights:
    return tuple(parameter.expand(batch, *parameter.shape) for parameter in parameters)


def zeros_like(weights: Weights) -> Weights:
    return tuple(map(torch.zeros_like, weights))

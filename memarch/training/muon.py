"""Muon: a matrix moves along its momentum with the singular values levelled."""

from collections import defaultdict

import torch
from torch import Tensor

MOMENTUM = 0.9
NARROWEST = 4
"""A gate or a convolution's taps may be stored as a matrix, but is no map between two spaces."""
QUINTIC, ITERATIONS = (3.4445, -4.775, 2.0315), 5
ADAM_RMS = 0.2
"""Of a typical Adam update, so that one rate serves both (arXiv 2502.16982)."""


def is_map(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= NARROWEST


def muon(
    weights: list[Tensor],
    gradients: list[Tensor],
    momenta: list[Tensor],
    rate: Tensor,
    weight_decay: float,
) -> None:
    """In place, the gradients too. torch's own works in bfloat16, which is slow on most CPUs."""
    if not weights:
        return
    torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
    torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov's look ahead
    torch._foreach_mul_(weights, 1 - rate * weight_decay)
    by_shape = defaultdict(list)
    for weight, ahead in zip(weights, gradients, strict=True):
        pair = (weight.T, ahead.T) if len(weight) > weight.shape[1] else (weight, ahead)
        by_shape[pair[0].shape].append(pair)
    for (_, columns), pairs in by_shape.items():
        steps = levelled(torch.stack([ahead for _, ahead in pairs]))
        steps = steps * (rate * (ADAM_RMS * columns**0.5))
        torch._foreach_sub_([weight for weight, _ in pairs], steps.unbind())


def levelled(x: Tensor) -> Tensor:
    """Newton-Schulz: wide matrices `[n, rows, columns]` with each singular value brought near 1."""
    a, b, c = QUINTIC
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x

"""Gates, and the projections behind them, that start near a chosen value for any input."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memarch.layers.base import require_count
from memarch.layers.tensors import widened

OPEN_RATE = 0.0025
"""−g at the start of training, as in `init.DecayGate`."""


def inverse_softplus(y: float) -> float:
    return math.log(math.expm1(y))


def constant_linear(d_model: int, channels: int, start: float) -> nn.Linear:
    """Wx + b that starts at `start` for any x."""
    linear = nn.Linear(d_model, channels)
    nn.init.zeros_(linear.weight)
    nn.init.constant_(linear.bias, start)
    return linear


class LowRank(nn.Module):
    """U f(Wx) + b as `[..., heads, width]`, in at least float32, starting close to `start`."""

    def __init__(
        self,
        d_model: int,
        heads: int,
        width: int,
        rank: int,
        start: float,
        between: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        require_count(1, rank=rank)
        self.heads, self.between = heads, between or nn.Identity()
        self.down = nn.Linear(d_model, rank, bias=False)
        self.up = nn.Linear(rank, heads * width, bias=False)
        self.bias = nn.Parameter(torch.full((heads * width,), start))
        nn.init.normal_(self.up.weight, std=0.02 * rank**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        z = widened(self.up(self.between(self.down(x)))) + self.bias
        return z.unflatten(-1, (self.heads, -1))


class ChannelDecay(nn.Module):
    """g = −A · softplus(UWx + b), with one A a head and one b a key channel."""

    def __init__(self, d_model: int, heads: int, width: int) -> None:
        super().__init__()
        self.step = LowRank(d_model, heads, width, width, inverse_softplus(OPEN_RATE))
        self.log_scale = nn.Parameter(torch.zeros(heads))

    def forward(self, x: Tensor) -> Tensor:
        return -self.log_scale.exp()[:, None] * F.softplus(self.step(x))


class OutputGate(nn.Linear):
    """SiLU(Wx + b), starting open: a gate of random sign hides the recalled value from training."""

    def __init__(self, d_model: int, channels: int) -> None:
        super().__init__(d_model, channels)
        nn.init.zeros_(self.weight)
        nn.init.ones_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(super().forward(x))


class SigmoidGate(OutputGate):
    """σ(Wx + b), starting open."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias).sigmoid()

"""Mamba's block: a scan over channels, a skip around it, and a gate."""

from typing import Any

import torch
from torch import Tensor, nn

from memarch import init, ops
from memarch.layers.base import Memory, require_count
from memarch.layers.gates import OutputGate
from memarch.layers.heads import HeadMerge, HeadProjection
from memarch.layers.state import State, map_tensors

NO_CONVOLUTION = "No short convolution or its SiLU: the convolution is a protocol setting."
CHANNELS = (
    "There are expand · size channels, not 2 · d_model. A budget can make them narrower than the "
    "input, so everything else is projected from the input and not from the channels."
)


class ScanMemory(Memory):
    """A state of `size` entries for each of `expand · size` channels. A mechanism writes `rule`."""

    def __init__(self, d_model: int, size: int, expand: int) -> None:
        super().__init__(d_model, size)
        require_count(1, expand=expand)
        self.channels = expand * size
        self.query, self.key = (HeadProjection(d_model, 1, size) for _ in range(2))
        init.query_like_key(self.query, self.key)
        self.value = HeadProjection(d_model, 1, self.channels)
        self.skip = nn.Parameter(torch.ones(self.channels))
        self.output_gate = OutputGate(d_model, self.channels)
        self.out = HeadMerge(d_model, 1, self.channels)

    def for_each_entry(self, start: Tensor | float) -> nn.Parameter:
        return nn.Parameter(torch.zeros(1, self.size, self.channels) + start)

    def rule(self, x: Tensor) -> dict[str, Any]:
        """The scan's `g`, `weight` and perhaps `noise`."""
        raise NotImplementedError

    def feature(self, projected: Tensor) -> Tensor:
        """A query or a key, as the scan takes it."""
        return projected

    def forward(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        return self.scan(x, state)

    def write(self, x: Tensor, state: State) -> State:
        return self.scan(x, state, reads=False)[1]

    def read(self, x: Tensor, state: State) -> Tensor:
        return self.scan(x, state, carry=False)[0]

    def scan(
        self, x: Tensor, state: State, reads: bool = True, carry: bool = True
    ) -> tuple[Any, State]:
        q = self.feature(self.query(x)) if reads else None
        k, v = self.feature(self.key(x)), self.value(x)
        o, state = ops.elementwise_scan(
            q, k, v, **self.rule(x), state=state, carry=carry, backend=self.backend
        )
        y = self.out((o + self.skip * v) * self.output_gate(x).view_as(v)) if reads else None
        return y, map_tensors(self.as_state, state)

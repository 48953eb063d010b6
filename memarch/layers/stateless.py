"""Any causal `forward(x) -> y` as a Memory, whose state is its inputs so far."""

import torch
from torch import Tensor, nn

from memarch.layers.base import Memory
from memarch.layers.card import Card
from memarch.layers.tensors import joined
from memarch.layers.wrapping import output_of, require_module

TOKENS_PER_CALL = 4096
"""A read repeats the stream for each query. Calls of about this size keep its memory small."""


class StatelessMemory(Memory):
    """Subclass this, and pass a module that maps `[batch, time, d_model]` to the same shape.

    Every call runs the mixer over the whole stream again, and a read does so for each query,
    since a query must not see another. `python -m benchmarks.stateless_cost` times that. If the
    mixer returns several things, the first is its output.
    """

    card = Card(size="whatever the mixer makes of it", size_buys="reads", state="tokens · d_model")

    def __init__(self, d_model: int, size: int, mixer: nn.Module) -> None:
        super().__init__(d_model, size)
        self.mixer = require_module(mixer)

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        # All of x goes in at once, so a mixer that looks ahead shows it, and fails the check.
        stream = joined(state, x)
        y = output_of(self.mixer, stream)[:, stream.shape[1] - x.shape[1] :]
        return y, self.as_state(stream)

    def write(self, x: Tensor, state: Tensor | None) -> Tensor:
        return self.as_state(joined(state, x))

    def read(self, x: Tensor, state: Tensor | None) -> Tensor:
        past = x[:, :0] if state is None else state
        queries = x.flatten(0, 1)[:, None]
        rows = torch.arange(len(x), device=x.device).repeat_interleave(x.shape[1])
        per_call = max(1, TOKENS_PER_CALL // (past.shape[1] + 1))
        answers = [
            # A slice alone would keep the outputs of the whole stream alive.
            output_of(self.mixer, joined(past.index_select(0, row), query))[:, -1].clone()
            for row, query in zip(rows.split(per_call), queries.split(per_call), strict=True)
        ]
        return torch.cat(answers).view(x.shape)

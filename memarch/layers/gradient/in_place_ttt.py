from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memarch.errors import require_at_least
from memarch.layers.base import Memory, require_count
from memarch.layers.card import Card
from memarch.layers.tensors import joined
from memarch.layers.write_sizes import write_sizes

REACH = 2
"""The convolution that makes a token's target sees this many tokens on each side."""


class Adapted(NamedTuple):
    down: Tensor
    """`[batch, size, d_model]`."""
    pending: Tensor
    """The inputs of the unfinished chunk."""


class InPlaceTTT(Memory):
    """A SwiGLU whose down-projection W is the memory, with Z = SiLU(X W_g) ⊙ X W_u.

    Chunk j reads Z_j W_j, and then writes W_{j+1} = W_j + η Z_jᵀ conv(X_j) P.
    """

    card = Card(
        family="test-time training",
        form="explicit",
        paper="In-Place Test-Time Training, arXiv 2604.06169",
        size="width of the feed-forward network",
        state="(size + chunk − 1) · d_model: the down-projection and the unfinished chunk",
        trust="equations",
        oracle="autograd, chunk by chunk",
        departures=(
            "Targets come from the layer's input, as in the paper's continued training, and no "
            "attention layer stands beside it.",
            "The convolution starts on a token and the next, and P at the identity. The paper "
            "starts at zero, to leave a pretrained model as it was.",
            "When the stream ends, the unfinished chunk is written; the paper drops it.",
        ),
        shapes=({"chunk": 1}, {"chunk": 2}),
    )

    def __init__(self, d_model: int, size: int = 64, chunk: int = 4, rate: float = 0.3) -> None:
        super().__init__(d_model, size)
        require_count(1, chunk=chunk)
        require_at_least(0, rate=rate)
        self.chunk, self.rate = chunk, rate
        self.up = nn.Parameter(torch.randn(d_model, 2 * size) * (3 * d_model) ** -0.5)
        self.initial = nn.Parameter(0.02 * torch.randn(size, d_model))
        self.taps = nn.Parameter(torch.zeros(2 * REACH + 1, d_model))
        self.target = nn.Linear(d_model, d_model, bias=False)
        nn.init.constant_(self.taps[REACH : REACH + 2], 0.5)
        nn.init.eye_(self.target.weight)

    def forward(self, x: Tensor, state: Adapted | None = None) -> tuple[Tensor, Adapted]:
        down, seen = self._opened(x, state)
        z, whole = self._hidden(seen), seen.shape[1] // self.chunk * self.chunk
        steps = self._steps(seen[:, :whole])
        chunk_of = torch.arange(seen.shape[1], device=x.device) // self.chunk
        earlier = chunk_of[:, None] > chunk_of[:whole]
        y = z @ down + ((z @ z[:, :whole].mT) * earlier) @ steps
        down = down + z[:, :whole].mT @ steps
        return y[:, -x.shape[1] :], Adapted(self.as_state(down), self.as_state(seen[:, whole:]))

    def write(self, x: Tensor, state: Adapted | None) -> Adapted:
        down, seen = self._opened(x, state)
        return self._written(down, seen, seen.shape[1] // self.chunk * self.chunk)

    def read(self, x: Tensor, state: Adapted | None) -> Tensor:
        return self._hidden(x) @ self._opened(x, state).down

    def consolidate(self, state: Adapted) -> Adapted:
        down, pending = (part.to(self.initial.dtype) for part in state)
        padded = F.pad(pending, (0, 0, 0, -pending.shape[1] % self.chunk))  # zeros have Z = 0
        return self._written(down, padded, padded.shape[1])

    def diagnostics(self, x: Tensor, state: Adapted | None) -> dict[str, Tensor]:
        return write_sizes(self, x, state, lambda s: (s or self._opened(x, None)).down)

    def _written(self, down: Tensor, seen: Tensor, whole: int) -> Adapted:
        down = down + self._hidden(seen[:, :whole]).mT @ self._steps(seen[:, :whole])
        return Adapted(self.as_state(down), self.as_state(seen[:, whole:]))

    def _opened(self, x: Tensor, state: Adapted | None) -> Adapted:
        if state is None:
            return Adapted(self.initial.expand(len(x), -1, -1), x)
        return Adapted(state.down.to(x.dtype), joined(state.pending, x))

    def _hidden(self, x: Tensor) -> Tensor:
        gate, up = (x @ self.up).chunk(2, -1)
        return F.silu(gate) * up

    def _steps(self, x: Tensor) -> Tensor:
        """η conv(X) P, for whole chunks. The convolution stops at a chunk's edges."""
        padded = F.pad(x.unflatten(1, (x.shape[1] // self.chunk, self.chunk)), (0, 0, REACH, REACH))
        mixed = torch.stack([padded[:, :, i : i + self.chunk] * w for i, w in enumerate(self.taps)])
        return self.rate * self.target(mixed.sum(0).flatten(1, 2))

"""The one interface that every memory architecture implements."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn

from memarch.errors import UsageError, require_at_least
from memarch.layers.card import Card
from memarch.layers.state import State, map_tensors

WRITE_PIECE = 256
"""Tokens that the default `write` scores at a time, since a plain `forward` is often quadratic."""


@dataclass(frozen=True)
class Context:
    """What lies outside a layer. It is passed only to layers whose `forward` takes `context`."""

    token_ids: Tensor
    """`[batch, time, fields]`: the symbols behind each position of `x`. `consolidate` gets none."""
    head: Callable[[Tensor], Tensor]
    """The model's output head, from `[..., d_model]` to logits."""
    residual: Tensor | None = None
    """`[batch, time, d_model]`: the residual stream, to which the layer's output is added."""
    losses: list[Tensor] | None = None
    """In training, a weighted scalar appended here joins the loss."""
    embeddings: Tensor | None = None
    """`[symbols, d_model]`: the model's embedding of each symbol, for a store that holds text."""
    head_rows: Tensor | None = None
    """`[symbols, d_model]`: the direction that raises each of the head's logits."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Context":
        """Apply a function, such as a slice of time, to the tensors that follow the positions."""
        token_ids, residual = map_tensors(function, (self.token_ids, self.residual))
        return replace(self, token_ids=token_ids, residual=residual)


class Memory(nn.Module):
    """A causal layer whose whole memory of a sequence is a value that it takes and returns.

    A subclass calls `super().__init__(d_model, size)` and writes `forward`. `size` is the one
    integer that buys capacity; further constructor arguments need defaults and become options.
    """

    card: ClassVar[Card] = Card()
    min_size: ClassVar[int] = 1
    needs_gpu: ClassVar[bool] = False
    """If True, the layer is checked and measured on the GPU, and a job on the CPU is refused."""
    takes_context: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls):
            cls.takes_context = "context" in inspect.signature(cls.forward).parameters
            # A parent's versions of these follow the parent's forward, not this one.
            for method in ("read", "write", "diagnostics"):
                if method not in vars(cls):
                    setattr(cls, method, getattr(Memory, method))

    def __init__(self, d_model: int, size: int) -> None:
        super().__init__()
        require_count(1, d_model=d_model)
        require_count(self.min_size, size=size)
        self.d_model = d_model
        self.size = size
        self.backend = "auto"
        self.state_dtype = torch.float32

    def forward(self, x: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Map `[batch, time, d_model]` to the same shape and a new state, leaving `state` as is."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(x, state)")

    def read(self, x: Tensor, state: State | None, **context: Context) -> Tensor:
        """One `forward` step from `state` for each position separately. Override for speed."""
        batch, queries, _ = x.shape
        copies = map_tensors(lambda t: t.repeat_interleave(queries, dim=0), state)
        context = {
            name: value.map(lambda t: rearrange(t, "b q f -> (b q) 1 f"))
            for name, value in context.items()
        }
        y, _ = self(rearrange(x, "b q d -> (b q) 1 d"), copies, **context)
        return rearrange(y, "(b q) 1 d -> b q d", b=batch)

    def write(self, x: Tensor, state: State | None, **context: Context) -> State:
        """The state that `forward` returns, when nothing needs its outputs. Override for speed."""
        # Training streams are short, and a narrow state would be rounded again at each cut.
        if torch.is_grad_enabled() or self.state_dtype.itemsize < 4:
            return self(x, state, **context)[1]
        for start in range(0, x.shape[1], WRITE_PIECE):
            piece = itemgetter((slice(None), slice(start, start + WRITE_PIECE)))
            own = {name: value.map(piece) for name, value in context.items()}
            state = self(piece(x), state, **own)[1]
        return state

    def consolidate(self, state: State, **context: Context) -> State:
        """Called once when the stream ends, before the state crosses to the queries."""
        return state

    def auxiliary_loss(self, x: Tensor) -> Tensor | None:
        """A weighted scalar added to the training loss for each input that the layer is given."""
        return None

    def build_index(self, x: Tensor, answers: Tensor) -> None:
        """Offline layers: index the table's keys `[facts, d_model]` and answers `[facts]`.

        An answer is an index into the head's logits. An override that takes `context` gets the
        keys' symbols, `[facts, tokens, fields]`.
        """

    def index_bytes(self) -> int:
        """The size of all that is not held in tensors, if `store_bytes` cannot measure it."""
        return 0

    def diagnostics(self, x: Tensor, state: State | None, **context: Context) -> dict[str, Tensor]:
        """What `forward` decides at each position, by name, for the report.

        A rate is `[batch, time]`; a load over n parts, such as experts, is `[batch, time, n]`.
        """
        return {}

    def for_block(self, index: int, blocks: int) -> "Memory":
        """What goes into block `index` of a backbone, for a mechanism that differs with depth."""
        return self

    def add_recency(self) -> None:
        """Stores of entries: start to tell newer ones from older, at any length of stream.

        Called once for `model.position=recency`, before any input. It must draw no random numbers.
        """

    def as_state(self, tensor: Tensor) -> Tensor:
        """Cast to `state_dtype`. A layer run in float64, as for a gradient check, keeps float64."""
        if tensor.dtype == torch.float64 and self.state_dtype == torch.float32:
            return tensor
        return tensor.to(self.state_dtype)


def context_for(layer: Memory, context: Context) -> dict[str, Context]:
    """The keyword arguments that this layer has opted in to."""
    return {"context": context} if layer.takes_context else {}


def index_context_for(layer: Memory, context: Context) -> dict[str, Context]:
    """The same for `build_index`, which opts in by itself."""
    opted_in = "context" in inspect.signature(layer.build_index).parameters
    return {"context": context} if opted_in else {}


def residual_of(x: Tensor, context: Context) -> Tensor:
    """Outside a backbone there is no residual stream, and the input stands in for it."""
    return x if context.residual is None else context.residual


def require_count(least: int, **values: int) -> None:
    require_at_least(least, **values)
    for name, value in values.items():
        if not isinstance(value, int):
            raise UsageError(f"{name} must be a whole number, got {value!r}")

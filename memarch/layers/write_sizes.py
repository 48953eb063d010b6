"""The size of each write along a stream, for `Memory.diagnostics`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from memarch.layers.base import Context, Memory
from memarch.layers.state import State, state_bytes, state_tensors

SEGMENT = 32
"""A whole number of most layers' chunks, so that segments start from states of one layout."""
MOST_BYTES = 2**22
"""Of the states that step side by side."""


def write_sizes(
    layer: Memory, x: Tensor, state: State, held: Callable[[State], State], **context: Context
) -> dict[str, Tensor]:
    """‖held(state_t) − held(state_{t−1})‖, token by token. `held` also takes None.

    A step costs little more for a larger batch, so segments of the stream step side by side.
    """

    def written(state: State, times: Tensor) -> State:
        """`times` is `[segments, tokens]`."""

        def cut(stream: Tensor) -> Tensor:
            return stream[:, times].transpose(0, 1).flatten(0, 1)

        return layer.write(cut(x), state, **{name: c.map(cut) for name, c in context.items()})

    def segments(state: State) -> Iterator[tuple[Tensor, State]]:
        cuts = range((x.shape[1] - 1) % SEGMENT + 1, x.shape[1], SEGMENT)  # only the first is short
        *earlier, last = torch.arange(x.shape[1], device=x.device).tensor_split([*cuts])
        for times in earlier:
            yield times, state
            state = written(state, times[None])
        yield last, state

    def stepped(times: Sequence[Tensor], states: Sequence[State]) -> Tensor:
        state = tree_map(_stacked, *states)
        sizes, before = [], _flat(held(state))
        for now in torch.stack(list(times)).split(1, 1):
            after = _flat(held(state := written(state, now)))
            sizes.append((after - before).norm(dim=-1))
            before = after
        return torch.cat(torch.stack(sizes, 1).chunk(len(times)), 1)

    found = []
    for (held_bytes, *_), alike in groupby(segments(state), lambda segment: _layout(*segment)):
        while group := list(islice(alike, 1 + MOST_BYTES // max(1, len(x) * held_bytes))):
            found.append(stepped(*zip(*group, strict=True)))
    return {"write size": torch.cat(found, 1)}


def _layout(times: Tensor, state: State) -> tuple[Any, ...]:
    leaves, structure = tree_flatten(state)
    forms = [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return state_bytes(state), len(times), structure, forms


def _stacked(*leaves: Any) -> Any:
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0]


def _flat(state: State) -> Tensor:
    parts = [tensor.flatten(1).float() for tensor in state_tensors(state)]
    return torch.cat(parts, 1) if parts else torch.zeros(())

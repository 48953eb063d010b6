"""Measuring and copying states: pytrees of batch-first tensors and plain ints."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from memarch.layers.store import other_bytes, tensor_bytes

State = Any
"""Tensors and ints, nested in tuples, named tuples, lists and dicts. None is an empty memory."""

INT_BYTES = 8


def state_bytes(state: State) -> int:
    """Bytes per sequence: every element of every tensor, padding included, and 8 for an int."""
    total, batch = 0, None

    def where(index: int) -> str:
        return f"state{keystr(tree_flatten_with_path(state)[0][index][0])}"

    for index, leaf in enumerate(_leaves(state)):
        if isinstance(leaf, Tensor):
            if kind := unusual_kind(leaf):
                raise TypeError(
                    f"{where(index)} is a {kind} tensor, which cannot be measured; hold its "
                    "values, and any indices or scales, in ordinary dense tensors"
                )
            rows = leaf.shape[0] if leaf.ndim else 0
            if rows == 0:
                raise ValueError(
                    f"{where(index)} has shape {list(leaf.shape)}; it needs a batch axis"
                )
            if rows != (batch := batch or rows):
                raise ValueError(
                    f"{where(index)} has {rows} rows where the state's other tensors have "
                    f"{batch}; every tensor must be batch-first"
                )
            total += leaf.nbytes // batch
        elif type(leaf) is int and leaf.bit_length() <= 8 * INT_BYTES:
            total += INT_BYTES
        elif leaf is not None:
            raise TypeError(
                f"{where(index)} is a {type(leaf).__name__}, which cannot be measured; a state "
                "holds only tensors and 64-bit ints, in tuples, lists and dicts"
            )
    return total


def store_bytes(layer: nn.Module) -> int:
    """Bytes that a layer holds: its tensors, and whatever else its attributes lead to.

    Each thing counts once: a number as 8 bytes, a string as UTF-8, and a sparse tensor as its
    values and coordinates. An attribute with at most 128 bytes of numbers and strings is a setting,
    and is free. `index_bytes()`, if larger, replaces what is found outside the layer's tensors.
    """
    modules = list(layer.modules())
    tensors = list({id(t): t for t in state_tensors([vars(m) for m in modules])}.values())
    declared = sum(getattr(module, "index_bytes", int)() for module in modules)
    offline = any(getattr(getattr(m, "card", None), "update", "") == "offline" for m in modules)
    # `index_bytes` describes the same things, so adding the two would count them twice.
    other = max(declared, other_bytes(modules, tensors, strict=offline and not declared))
    return sum(map(tensor_bytes, tensors)) + other


def unusual_kind(tensor: Tensor) -> str | None:
    """Such a tensor has no fixed bytes for each row, or no values to read."""
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return "nested" if tensor.is_nested else "quantised" if tensor.is_quantized else "meta"
    return None if tensor.layout == torch.strided else str(tensor.layout).removeprefix("torch.")


def state_tensors(state: State) -> list[Tensor]:
    return [leaf for leaf in _leaves(state) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], state: State) -> State:
    if isinstance(state, Tensor):
        return function(state)
    if state is None or type(state) is int:
        return state
    if _is_tuple(state):
        return getattr(state, "_make", tuple)([map_tensors(function, part) for part in state])
    return tree_map_only(Tensor, function, state)


def _leaves(state: State) -> list[Any]:
    if state is None or isinstance(state, Tensor):
        return [state]
    if _is_tuple(state):
        return [leaf for part in state for leaf in _leaves(part)]
    return tree_leaves(state)


def _is_tuple(state: State) -> bool:
    """Most states are. Walking them with torch's pytrees would take a tenth of a small job."""
    kind = type(state)
    return kind is tuple or (kind.__base__ is tuple and hasattr(kind, "_make"))

"""Packed sequences and shared key heads, for recurrences that take only plain batches."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

Results = tuple[Tensor | None, Tensor]
Recurrence = Callable[..., Results]

_checked = WeakTensorKeyDictionary()


def sequence_lengths(cu_seqlens: Tensor, time: int) -> list[int]:
    """Read the offsets on the host, and check them."""
    if cu_seqlens.is_meta:  # it holds no values, and any split gives the same shapes
        return [time] + [0] * (len(cu_seqlens) - 2)
    offsets = cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] != time:
        raise ValueError(
            f"linear_recurrence: cu_seqlens must run from 0 to time={time}, "
            f"but runs from {offsets[0]} to {offsets[-1]}"
        )
    for start, stop in pairwise(offsets):
        if stop < start:
            raise ValueError(
                f"linear_recurrence: cu_seqlens must not decrease, but {stop} follows {start}"
            )
    return [stop - start for start, stop in pairwise(offsets)]


def check_offsets_once(cu_seqlens: Tensor, time: int) -> None:
    """Reading stalls a GPU, so all the layers that are given one tensor share one check of it.

    Only the verdict is kept. Every backend takes the offsets from the tensor itself.
    """
    if cu_seqlens.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    stamp = time, None if cu_seqlens.is_inference() else cu_seqlens._version
    if _checked.get(cu_seqlens) != stamp:
        sequence_lengths(cu_seqlens, time)
        _checked[cu_seqlens] = stamp


def with_repeated_keys(call: dict[str, Any]) -> dict[str, Any]:
    """Give each value head a copy of its query and key."""
    group = call["v"].shape[2] // call["k"].shape[2]
    if group == 1:
        return call
    return call | {n: call[n].repeat_interleave(group, 2) for n in "qk" if call[n] is not None}


def with_packing(recurrence: Recurrence) -> Recurrence:
    """`recurrence`, extended to `cu_seqlens` and to more value heads than key heads."""

    def extended(*, cu_seqlens: Tensor | None = None, **call: Any) -> Results:
        call = with_repeated_keys(call)
        if cu_seqlens is None:
            return recurrence(**call)
        return _in_batches(recurrence, sequence_lengths(cu_seqlens, call["k"].shape[1]), **call)

    return extended


def _in_batches(
    recurrence: Recurrence, lengths: list[int], *, state: Tensor | None, scale: float, **tokens: Any
) -> Results:
    """Run one batch for each power of two among the lengths, so padding at most doubles them.

    Padding is zeros, which neither decay nor write. Each sequence has a row of its own: a reset
    gate between neighbours in one row would let a NaN through.
    """
    by_octave: dict[int, list[int]] = {}
    for sequence, length in enumerate(lengths):
        by_octave.setdefault(max(length - 1, 0).bit_length(), []).append(sequence)
    batches = list(by_octave.values())
    counts = [len(batch) for batch in batches]
    widths = [max(1, *(lengths[sequence] for sequence in batch)) for batch in batches]
    sizes = [count * width for count, width in zip(counts, widths, strict=True)]
    order = torch.tensor([sequence for batch in batches for sequence in batch], device="cpu")
    order, places = (
        x.to(tokens["k"].device) for x in (order, _places(lengths, order, widths, counts))
    )

    def padded(x: Tensor) -> list[Tensor]:
        rows = x.new_zeros(sum(sizes), *x.shape[2:]).index_copy_(0, places, x.squeeze(0))
        return [p.unflatten(0, (n, -1)) for p, n in zip(rows.split(sizes), counts, strict=True)]

    parts: dict[str, Any] = {name: padded(x) for name, x in tokens.items() if x is not None}
    if state is not None:
        parts["state"] = state.index_select(0, order).split(counts)
    absent = dict.fromkeys([*tokens, "state"])
    results: list[Any] = [
        recurrence(**absent | dict(zip(parts, batch, strict=True)), scale=scale)
        for batch in zip(*parts.values(), strict=True)
    ]
    final = torch.cat([final for _, final in results]).index_select(0, order.argsort())
    if tokens["q"] is None:
        return None, final
    return torch.cat([o.flatten(0, 1) for o, _ in results]).index_select(0, places)[None], final


def _places(lengths: list[int], order: Tensor, widths: list[int], counts: list[int]) -> Tensor:
    """Where each token lies once the padded sequences are laid end to end, in `order`."""
    length = order.new_tensor(lengths)
    width = order.new_tensor(widths).repeat_interleave(order.new_tensor(counts))
    shift = (width.cumsum(0) - width)[order.argsort()] - (length.cumsum(0) - length)
    return torch.arange(sum(lengths), device="cpu") + shift.repeat_interleave(length)

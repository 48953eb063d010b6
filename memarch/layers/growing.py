"""Appending to a cache that is never trimmed, in time that does not depend on its length."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memarch.layers.tensors import joined

SHORTEST = 256
"""A shorter cache is as quickly copied."""

_room = WeakIdKeyDictionary()
"""Each result that nothing has been appended to yet, and the buffer that it begins, if any."""


def appended(old: Tensor | None, new: Tensor) -> Tensor:
    """As `joined`, but a long stream with no gradient fills a buffer that grows by half.

    `old` keeps its values: only the first to append to it writes past its end, and others copy it.
    """
    if (
        old is None
        or old.shape[1] < SHORTEST
        or old.dtype != new.dtype
        or old.requires_grad
        or new.requires_grad
        or torch.compiler.is_compiling()
    ):
        return joined(old, new)
    held, length = old.shape[1], old.shape[1] + new.shape[1]
    if old not in _room:  # this may be the only call, which should take no more than it needs
        _room[result := joined(old, new)] = None
        return result
    buffer = _room.pop(old, None)
    if buffer is None or buffer.shape[1] < length or buffer.is_inference() != new.is_inference():
        buffer = new.new_empty(len(new), length + length // 2, *new.shape[2:])
        buffer[:, :held] = old
    buffer.data[:, held:length] = new  # unseen by autograd, which may have saved `old`
    _room[result := buffer[:, :length]] = buffer
    return result

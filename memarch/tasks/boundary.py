"""What happens to the state between the stream and the queries, and the bytes that cross."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memarch.layers.state import State, map_tensors, state_bytes, state_tensors

PRECISIONS = {f"{bits}bit": bits for bits in (16, 8, 4, 2, 1)}
BOUNDARIES = ("carry", "reload", *PRECISIONS, "reset")
CLIPPINGS = 12


class Packed(NamedTuple):
    codes: Tensor
    """`[batch, ⌈numbers · bits / 8⌉]` bytes."""
    ends: Tensor
    """`[batch, 2]` float32: the values of the lowest code and the highest."""


def cross(state: State, boundary: str) -> tuple[State, int]:
    """The state that the queries get, and the bytes per sequence that it took to get it there."""
    if boundary == "reset":
        return None, 0
    if boundary == "carry":
        return state, state_bytes(state)
    if boundary == "reload":
        return map_tensors(_reloaded, state), state_bytes(state)
    bits, saved = PRECISIONS[boundary], 0

    def narrowed(tensor: Tensor) -> Tensor:
        nonlocal saved
        if not tensor.is_floating_point() or tensor.numel() == 0:
            return _reloaded(tensor)
        packed = Packed(*map(_reloaded, pack(tensor, bits)))
        saved += state_bytes(tensor) - state_bytes(packed)
        return unpack(packed, bits, tensor.shape).to(tensor.dtype)

    if not all(tensor.isfinite().all() for tensor in state_tensors(state)):
        raise ValueError("the state holds infinities or NaNs, which cannot be quantised")
    return map_tensors(narrowed, state), state_bytes(state) - saved


def pack(tensor: Tensor, bits: int) -> Packed:
    """Evenly spaced levels for each sequence, clipped as far as lowers the squared error."""
    numbers, top = tensor.reshape(len(tensor), 1, -1).float(), 2**bits - 1
    mean = numbers.mean(-1, keepdim=True)
    keep = torch.linspace(1, 1 / CLIPPINGS, CLIPPINGS, device=tensor.device)[:, None]
    low = mean.lerp(numbers.amin(-1, keepdim=True), keep)
    high = mean.lerp(numbers.amax(-1, keepdim=True), keep)
    step = ((high - low) / top).clamp_min(1e-30)
    codes = ((numbers - low) / step).round().clamp(0, top)
    rows, best = (
        torch.arange(len(tensor)),
        (low + codes * step - numbers).square().sum(-1).argmin(1),
    )
    planes = (codes[rows, best].int()[..., None] >> _places(bits, tensor) & 1).flatten(1)
    octets = F.pad(planes, (0, -planes.shape[1] % 8)).unflatten(1, (-1, 8))
    packed = (octets << _places(8, tensor)).sum(-1).to(torch.uint8)
    return Packed(packed, torch.cat([low[rows, best], high[rows, best]], -1))


def unpack(packed: Packed, bits: int, shape: torch.Size) -> Tensor:
    planes = (packed.codes.int()[..., None] >> _places(8, packed.codes) & 1).flatten(1)
    planes = planes[:, : shape[1:].numel() * bits].unflatten(1, (-1, bits))
    codes = (planes << _places(bits, planes)).sum(-1)
    low, high = packed.ends.split(1, -1)
    return (low + codes * (high - low) / (2**bits - 1)).view(shape)


def _places(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def _reloaded(tensor: Tensor) -> Tensor:
    import safetensors.torch  # late: scripts/gpu-check runs jobs without it

    saved = safetensors.torch.save({"state": tensor.cpu().contiguous()})
    return safetensors.torch.load(saved)["state"].to(tensor.device)

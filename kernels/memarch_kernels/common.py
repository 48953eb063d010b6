"""What every Triton kernel shares: guards, the precision of products, and block sizes."""

import contextlib
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
DEVICES: tuple[str, ...] = ("cuda", "meta")
"""Meta tensors are how launches are traced and compiled without a GPU."""
MAX_WIDTH = 256
MIN_DOT_SIZE = 16


def check_supported(tensor: Tensor, **widths: int) -> None:
    """Raise NotImplementedError unless the kernels cover this device, dtype and these widths."""
    if tensor.device.type not in DEVICES and not INTERPRETED:
        raise NotImplementedError(
            f"Triton needs a GPU, or TRITON_INTERPRET=1 for {tensor.device.type} tensors"
        )
    if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise NotImplementedError(
            f"the Triton kernels take float32, bfloat16 and float16, not {tensor.dtype}"
        )
    for name, width in widths.items():
        if width > MAX_WIDTH:
            raise NotImplementedError(
                f"the Triton kernels take widths up to {MAX_WIDTH}, and {name} is {width}"
            )


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, whichever one holds the arguments."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def is_amd() -> bool:
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().backend == "hip"


def has_warp_group_products() -> bool:
    """Whether four warps multiply 64 rows together, as Hopper's wgmma does.

    The interpreter says yes, so that it checks the tile sizes that an H100 runs.
    """
    if INTERPRETED:
        return True
    return not is_amd() and triton.runtime.driver.active.get_current_target().arch // 10 == 9


def shared_memory_bytes() -> int:
    """The most that one program may use on the current device. The interpreter uses none."""
    return 0 if INTERPRETED else _shared_bytes_of(triton.runtime.driver.active.get_current_device())


@cache
def _shared_bytes_of(device: Any) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device)["max_shared_mem"]


def dot_precision() -> str:
    """The `input_precision` that keeps a product of float32 tiles float32-accurate.

    NVIDIA's tensor cores need three TF32 products for that; AMD's multiply float32 directly.
    16-bit operands ignore it.
    """
    return "ieee" if is_amd() else "tf32x3"


def block_size(width: int, most: int = MAX_WIDTH) -> int:
    """The tile side for `width` elements: a power of two that `tl.dot` accepts, up to `most`."""
    return min(max(1 << (width - 1).bit_length(), MIN_DOT_SIZE), most)


@triton.jit
def program_index() -> tl.tensor:
    """The index along the only grid axis that may exceed 65,535, wide enough for any offset."""
    return tl.program_id(0).to(tl.int64)


def needs_gradient(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def empty_like(x: Tensor | None) -> Any:
    """Contiguous, whatever the strides of `x`. None for None."""
    return None if x is None else x.new_empty(x.shape)

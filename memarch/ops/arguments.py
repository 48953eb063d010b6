"""Checks and casts shared by the ops, so that kernels receive only well-formed tensors."""

import torch
from torch import Tensor


def is_traced() -> bool:
    """Whether torch.compile or torch.export is recording this call, which then has no values."""
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()


def check_shapes(op: str, **tensors: tuple[Tensor | None, str]) -> dict[str, int]:
    """Check each tensor against its named axes, such as "batch time", and return their sizes."""
    sizes: dict[str, int] = {}
    device = None
    for name, (tensor, pattern) in tensors.items():
        if tensor is None:
            continue
        axes = pattern.split()
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.ndim != len(axes) or any(
            sizes.setdefault(axis, size) != size
            for axis, size in zip(axes, tensor.shape, strict=True)
        ):
            wanted = ", ".join(f"{a}={sizes[a]}" if a in sizes else a for a in axes)
            raise ValueError(f"{op}: {name} must be [{wanted}], got {list(tensor.shape)}")
        if 0 in tensor.shape:
            empty = axes[tensor.shape.index(0)]
            raise ValueError(f"{op}: {name} is empty along {empty}")
        device = device or tensor.device
        if tensor.device != device:
            raise ValueError(f"{op}: {name} is on {tensor.device}, the other inputs on {device}")
    return sizes


def check_same_dtype(op: str, **tensors: Tensor | None) -> None:
    dtypes = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
    if len(set(dtypes.values())) > 1 or not all(d.is_floating_point for d in dtypes.values()):
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(f"{op}: these inputs must share one floating-point dtype, but {found}")


def holds_integers(x: Tensor) -> bool:
    return not x.is_floating_point() and x.dtype != torch.bool


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of gates, states and log-sum-exps: bfloat16 would round a decay of 0.999 to 1."""
    return torch.promote_types(dtype, torch.float32)

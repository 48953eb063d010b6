"""Compile and list every Triton launch of a call, with no GPU and without running anything.

Triton's own binder sees the real arguments, so kernels are specialised as in a real launch. Pass
meta tensors, in a process without TRITON_INTERPRET. This uses Triton's private API.
"""

import contextlib
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction


class GPU(NamedTuple):
    target: GPUTarget
    name: str
    capability: tuple[int, int]
    shared_bytes: int
    multiprocessors: int


GPUS = {
    "sm80": GPU(GPUTarget("cuda", 80, 32), "NVIDIA A100", (8, 0), 166_912, 108),
    "sm90": GPU(GPUTarget("cuda", 90, 32), "NVIDIA H100", (9, 0), 232_448, 132),
    "gfx942": GPU(GPUTarget("hip", "gfx942", 64), "AMD MI300X", (9, 4), 65_536, 304),
}


@dataclass(frozen=True)
class Launch:
    name: str
    programs: int
    warps: int
    registers: int
    stack_bytes: int
    """For each thread. Spilled registers go here."""
    shared_bytes: int
    matrix_instructions: list[str]
    """Any of wgmma, mma and mfma."""
    code_hash: str
    """Equal for launches that share one compilation."""


def describe(name: str, programs: int, kernel: Any) -> Launch:
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        labels = ("REG", "STACK")
        instructions = re.findall(r"\b(wgmma(?=\.mma_async)|mma(?=\.sync))", kernel.asm["ptx"])
    else:
        usage = kernel.asm["amdgcn"]
        labels = (r"\.vgpr_count", r"\.private_segment_fixed_size")
        instructions = re.findall(r"\bv_(mfma)", usage)
    registers, stack = (int(re.findall(rf"{label}:\s*(\d+)", usage)[0]) for label in labels)
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    used = sorted(set(instructions))
    return Launch(name, programs, warps, registers, stack, shared, used, kernel.hash)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storages_in(tree: Any) -> dict[int, torch.UntypedStorage]:
    return {id(s): s for s in (tensor.untyped_storage() for tensor in tensors_in(tree))}


class Trace(TorchDispatchMode):
    """Holds the launches, and watches the allocations and PyTorch ops made between them."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.torch_ops: list[str] = []
        self._allocated: dict[int, torch.UntypedStorage] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = _storages_in((args, kwargs))
        fresh = {key: s for key, s in _storages_in(result).items() if key not in given}
        self._allocated |= fresh
        if (fresh or op._schema.is_mutable) and "empty" not in op.__name__:
            self.torch_ops.append(op.__name__)
        return result

    def intermediate_bytes(self, results: Any) -> int:
        """Everything allocated so far, freed or not, except the tensors in `results`."""
        returned = _storages_in(results)
        return sum(s.nbytes() for key, s in self._allocated.items() if key not in returned)


def _run_untuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a peer's autotuning, leaving no invented timing in any cache."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = tuner.prune_configs(kwargs)
    config = next((c for c in configs if c.num_warps == 4), configs[0])
    if config.pre_hook:
        config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
    tuner.nargs = None
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def pretending(gpu_name: str) -> contextlib.AbstractContextManager[Any]:
    """Give Triton a driver that describes this GPU."""
    gpu = GPUS[gpu_name]
    properties = {"max_shared_mem": gpu.shared_bytes, "multiprocessor_count": gpu.multiprocessors}
    driver = SimpleNamespace(
        get_current_target=lambda: gpu.target,
        get_current_device=lambda: gpu_name,  # keys Triton's in-memory cache
        get_current_stream=lambda device=None: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    return mock.patch.object(triton.runtime.driver, "_active", driver)


@contextlib.contextmanager
def trace(gpu_name: str) -> Iterator[Trace]:
    """Pretend that a GPU is present. Import libraries that probe for one inside the block."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("unset TRITON_INTERPRET: interpreted kernels cannot be compiled")
    gpu, record, compile_or_run = GPUS[gpu_name], Trace(), JITFunction.run

    def launch(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        kernel = compile_or_run(function, *args, grid=grid, warmup=True, **kwargs)
        if callable(grid):
            defaults = {p.name: p.default for p in function.params if p.has_default}
            grid = grid(defaults | dict(zip(function.arg_names, args, strict=False)) | kwargs)
        if grid[0] >= 2**31 or any(size > 65_535 for size in grid[1:]):
            raise ValueError(f"{function.__name__}: a GPU cannot launch the grid {grid}")
        record.launches.append(describe(function.__name__, math.prod(grid), kernel))
        return kernel

    with (
        pretending(gpu_name),
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(Autotuner, "run", _run_untuned),
        mock.patch.multiple(
            torch.cuda,
            get_device_name=lambda *_: gpu.name,
            get_device_capability=lambda *_: gpu.capability,
            device_count=lambda: 1,
        ),
        record,
    ):
        yield record

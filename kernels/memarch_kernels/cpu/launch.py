"""Running kernels over independent sequences, on torch's number of threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memarch_kernels.cpu.simd import LANES


def require_cpu(x: Tensor) -> None:
    if x.device.type != "cpu":
        raise NotImplementedError(f"the numba kernels take CPU tensors, not {x.device.type} ones")


def dense(x: Tensor | None, dtype: torch.dtype) -> Any:
    """`x` as kernels read it: contiguous, in the dtype they compute in."""
    if x is None or (x.dtype == dtype and x.is_contiguous() and not x.is_neg()):
        return x
    return x.to(dtype).resolve_neg().contiguous()


def needs_gradient(inputs: list[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def vectors_in(width: int) -> int:
    return -(-width // LANES)


def launch(
    function: Callable[..., None], sequences: int, sizes: Any, scratch: Any, *buffers: Any
) -> None:
    """Give each thread a range of the sequences, and zeroed scratch space of its own.

    `buffers` are named tuples of contiguous tensors of one dtype; None becomes a null pointer.
    `scratch` is a named tuple of lengths in vectors. The threads are plain ones that end with the
    call: numba's own pools clash with torch's OpenMP or do not survive a fork.
    """
    threads = min(torch.get_num_threads(), sequences)
    first = next(x for x in buffers[0] if x is not None)
    like = np.float64(0) if first.dtype == torch.float64 else np.float32(0)
    addresses = [g._make([0 if x is None else x.data_ptr() for x in g]) for g in buffers]
    *starts, length = accumulate([size * LANES * like.itemsize for size in scratch], initial=0)
    space = torch.zeros(threads * length, dtype=torch.uint8, device="cpu")

    def run(thread: int) -> None:
        base = space.data_ptr() + thread * length
        own = scratch._make([base + start for start in starts])
        span = thread * sequences // threads, (thread + 1) * sequences // threads
        function(span, like, sizes, own, *addresses)

    if threads == 1:
        return run(0)
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(run, range(1, threads))
        run(0)
        list(others)
    return None

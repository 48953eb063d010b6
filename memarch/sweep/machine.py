"""The device that a worker takes, and the tuning of its process."""

import ctypes
import gc
import itertools
import platform
import re
import socket
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from memarch.errors import UsageError, unknown

SCRATCH = ".running"
"""The folder of locks and progress, under `out`."""


def worker_count(device: str, threads: int) -> int:
    """One worker for each GPU, or as many as the cores can hold."""
    import joblib  # late: scripts/gpu-check runs jobs without it

    if device in ("auto", "cuda") and torch.cuda.is_available():
        return torch.cuda.device_count()
    return 1 if device.startswith("cuda") else max(1, joblib.cpu_count() // max(1, threads))


def check_device_name(setting: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", setting):
        raise unknown("device", setting, ("auto", "cpu", "cuda", "cuda:N"))


def named_device(setting: str) -> torch.device:
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"device={setting}, but torch sees {torch.cuda.device_count()} GPUs")
    return device


def claim_device(setting: str, locks: Path) -> torch.device:
    """Workers that share a directory and a host spread over its GPUs, each keeping its own."""
    device = named_device(setting)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", claim_slot(locks)[0] % torch.cuda.device_count())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@cache
def claim_slot(locks: Path) -> tuple[int, FileLock]:
    """The lowest number that no other live process holds. The cache keeps the lock alive."""
    for slot in itertools.count():
        lock = FileLock(locks / f"{socket.gethostname()}-worker-{slot}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return slot, lock
    raise AssertionError


def gpu_is_broken() -> bool:
    """After an illegal access, every later CUDA call in this process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@cache
def tune_process() -> None:
    """Two costs that are not arithmetic, each a few percent of a small job."""
    gc.freeze()  # the collector would keep walking the objects that importing torch made
    # glibc would return each step's tensors to the system, then fault them in again.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**29)
        libc.mallopt(mmap_threshold, 2**25)

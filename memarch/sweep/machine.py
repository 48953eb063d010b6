"""The device that a worker takes, and the tuning of its process."""

import ctypes
import gc
import itertools
import os
import platform
import re
import socket
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from memarch.errors import UsageError, first_line, unknown

SCRATCH = ".running"
"""The folder of locks and progress, under `out`."""
PCI_DEVICES = Path("/sys/bus/pci/devices")
MOST_PER_GPU = 8
"""Processes take turns on a GPU, so more of them gain only while each waits on its own host."""
WORKER_BYTES = 3 * 2**30
"""An allowance for the host memory of a process that has loaded CUDA's libraries."""


def worker_count(device: str, threads: int, per_gpu: int = 1) -> int:
    """As many as the cores can hold. On GPUs, from one to `per_gpu` for each."""
    import joblib  # late: scripts/gpu-check runs jobs without these
    import psutil

    cores = max(1, joblib.cpu_count() // max(1, threads))
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return cores
    gpus = 1 if ":" in device else max(1, torch.cuda.device_count())
    hosted = min(cores, psutil.virtual_memory().available // WORKER_BYTES)
    return gpus * max(1, min(per_gpu, MOST_PER_GPU, hosted // gpus))


def unusable_gpu() -> str | None:
    """Why `device=auto` takes the CPU although this machine has a card."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or torch.cuda.is_available() or not _has_card():
        return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a build without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return first_line(error)
    return None


def _has_card() -> bool:
    """By its PCI vendor and class, which show even with no driver."""
    found = (
        ((device / "vendor").read_text().strip(), (device / "class").read_text()[:4])
        for device in PCI_DEVICES.glob("*")
    )
    return ("0x10de", "0x03") in found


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

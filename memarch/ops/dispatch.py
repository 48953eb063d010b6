"""Choosing a backend: a named one runs or raises, and `auto` follows a fixed order."""

import contextlib
import importlib
import logging
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from memarch.ops.arguments import is_traced
from memarch.ops.parity import Arguments, ParityError, Probe, check_parity, needs_gradient

BACKENDS = ("auto", "reference", "torch", "triton", "fla", "numba")

T = TypeVar("T")

log = logging.getLogger(__name__)

Observer = Callable[["Core", Arguments], contextlib.AbstractContextManager[Any]]
"""Given a core and a call; the call runs inside what it returns."""
_observer: ContextVar[Observer | None] = ContextVar("core_observer", default=None)
_recorder: ContextVar[set[str] | None] = ContextVar("backends_that_ran", default=None)


class BackendError(RuntimeError):
    """The backend that was asked for cannot run this call, or gives wrong numbers here."""


def check_backend_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def observing(observer: Observer) -> contextlib.AbstractContextManager[Observer]:
    return _setting(_observer, observer)


def record_backends() -> contextlib.AbstractContextManager[set[str]]:
    """Collect the names of the backends that run inside the block."""
    return _setting(_recorder, set())


def note_backend(backend: str) -> None:
    if (ran := _recorder.get()) is not None:
        ran.add(backend)


@cache
def _load(path: str) -> Callable[..., Any]:
    module, name = path.split(":")
    return getattr(importlib.import_module(module), name)


@dataclass(eq=False)
class Core:
    """One operation and its implementations, which all take the same keyword arguments."""

    name: str
    reference: Callable[..., Any]
    batched: Callable[..., Any]
    """The `torch` backend. It runs anywhere, so it ends every order."""
    kernels: Mapping[str, str]
    """Backend name -> "module:function", imported on first use."""
    order: Mapping[str, tuple[str, ...]]
    """Device type -> the kernels that `auto` tries before `torch`."""
    probe: Probe
    variant: Callable[[Arguments], Hashable]
    """The widths and options of a call that select different compiled code."""
    _verdicts: dict[Hashable, Exception | None] = field(default_factory=dict)
    _announced: set[Hashable] = field(default_factory=set)

    def __call__(self, backend: str, **arguments: Any) -> Any:
        check_backend_name(backend)
        if is_traced():  # see library.py
            return getattr(torch.ops.memarch, self.name)(backend, **arguments)
        device = next(a.device for a in arguments.values() if isinstance(a, Tensor))
        # Each backend sets its own precision; autocast would lower that of states and solves.
        with without_autocast(device), contextlib.ExitStack() as watched:
            if backend == "auto":
                backend = self._choose(device, arguments)
            elif backend not in ("reference", "torch"):
                self._require(backend, device, arguments)
            note_backend(backend)
            if observer := _observer.get():
                watched.enter_context(observer(self, arguments))
            return self.implementation(backend)(**arguments)

    def implementation(self, backend: str) -> Callable[..., Any]:
        built_in = {"reference": self.reference, "torch": self.batched}
        return built_in.get(backend) or _load(self.kernels[backend])

    def _choose(self, device: torch.device, arguments: Arguments) -> str:
        chosen, skipped = "torch", []
        for backend in self.order.get(device.type, ()):
            fault = self._fault(backend, device, arguments)
            if fault is None:
                chosen = backend
                break
            skipped.append((backend, fault))
        if (key := (chosen, device, *skipped)) not in self._announced:
            self._announced.add(key)
            for backend, fault in skipped:
                message = f"{self.name}: auto skips {backend} on {device}: {fault}"
                if isinstance(fault, NotImplementedError | ModuleNotFoundError):
                    log.info(message)
                else:
                    warnings.warn(message, RuntimeWarning, stacklevel=4)
            log.info("%s: auto runs %s on %s", self.name, chosen, device)
        return chosen

    def _require(self, backend: str, device: torch.device, arguments: Arguments) -> None:
        if backend not in self.kernels:
            known = ", ".join(("reference", "torch", *self.kernels))
            raise BackendError(f"{self.name} has no {backend} backend; it has {known}")
        if fault := self._fault(backend, device, arguments):
            verdict = "is wrong" if isinstance(fault, ParityError) else "cannot run"
            message = f"{self.name}: backend {backend} {verdict} on {device}: {fault}"
            raise BackendError(message) from fault

    def _fault(self, backend: str, device: torch.device, arguments: Arguments) -> Exception | None:
        """Why this kernel must not run calls like this one, or None. Checked once per variant."""
        dtypes = tuple(getattr(value, "dtype", value is None) for value in arguments.values())
        form = needs_gradient(arguments), _has_one_head(arguments), self.variant(arguments)
        key = (backend, device, dtypes, form)
        if key not in self._verdicts:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise BackendError(
                    f"{self.name}: a CUDA graph cannot hold the parity check; "
                    "make this call once before capturing it"
                )
            try:
                kernel = self.implementation(backend)
                check_parity(kernel, self.reference, self.probe, arguments, device)
                self._verdicts[key] = None
            except Exception as fault:
                if _is_out_of_memory(fault):
                    raise  # says nothing about the kernel, and must not change later choices
                _require_live_device(f"the parity check of {self.name} on {backend}")
                self._verdicts[key] = _without_frames(fault)
        return self._verdicts[key]


def _without_frames(fault: Exception) -> Exception:
    """A verdict lasts for the process, and its frames would keep the caller's tensors and model."""
    fault.add_note("".join(traceback.format_exception(fault)))
    fault.__cause__ = fault.__context__ = None
    return fault.with_traceback(None)


def _is_out_of_memory(fault: Exception) -> bool:
    """Triton's loader and cuBLAS raise a plain RuntimeError for it."""
    said = any(words in str(fault) for words in ("out of memory", "ALLOC_FAILED"))
    return said or isinstance(fault, torch.OutOfMemoryError | MemoryError)


def _require_live_device(work: str) -> None:
    """After an illegal access every CUDA call of the process fails, so no backend can take over."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as fault:
        raise RuntimeError(f"the GPU failed during {work}: {fault}") from fault


def _has_one_head(arguments: Arguments) -> bool:
    """A probe of one head says nothing about how a kernel addresses several."""
    first = next(a for a in arguments.values() if isinstance(a, Tensor))
    return first.ndim == 4 and first.shape[2] == 1


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()

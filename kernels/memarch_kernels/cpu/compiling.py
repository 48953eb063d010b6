"""Compiling kernels and their parts, as quickly as numba allows: a first sweep waits for it."""

import hashlib
import logging
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from filelock import FileLock
from numba import njit, typeof, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
LONGEST_WAIT = 30
"""Seconds, for another process to compile a kernel."""

log = logging.getLogger(__name__)


class _Unfinished(JITCodeLibrary):
    """LLVM code that is only ever linked into a kernel, and so needs no machine code of its own."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def inline(function: Any) -> Any:
    """A part of a kernel. `njit` would optimise and assemble it again at each level of calls."""
    flags = Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.nrt = "numpy", False

    @cache
    def compiled(kinds: tuple[Any, ...]) -> Any:
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _Unfinished(target.codegen(), function.__name__)
        return compile_extra(typing, target, function, kinds, None, flags, {}, library)

    class _Typing(AbstractTemplate):
        key = function

        def generic(self, kinds: Any, _: Any) -> Any:
            return compiled(tuple(map(types.unliteral, kinds))).signature

    infer_global(function, types.Function(_Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        part = compiled(signature.args)
        context.add_linking_libs([part.library])
        return context.call_internal(builder, part.fndesc, signature, values)

    return function


@cache
def _digest_of_sources() -> str:
    sources = [path for path in files(__package__).iterdir() if path.name.endswith(".py")]
    return hashlib.sha256(b"".join(sorted(path.read_bytes() for path in sources))).hexdigest()[:12]


class Kernel:
    """An entry point: `kernel(sequences, like, sizes, scratch, *buffers)`.

    A sweep's workers all start at once, so they share the work of compiling: one that finds a
    kernel taken compiles its backward pass meanwhile, and then loads the other's from the cache.
    """

    def __init__(self, function: Any) -> None:
        self.name = f"{function.__module__}.{function.__name__}"
        self.partner: Kernel | None = None
        # numba files its cache under this name, and watches only the function's own source file.
        function.__qualname__ += f"_{_digest_of_sources()}"
        try:
            self.compiled = njit(cache=True, nogil=True, **_OPTIONS)(function)
        except RuntimeError as fault:  # neither the install nor the user's cache is writable
            log.warning("%s; it compiles in every process until NUMBA_CACHE_DIR is set", fault)
            self.compiled = njit(nogil=True, **_OPTIONS)(function)

    def backward(self, function: Any) -> "Kernel":
        """Its backward pass, which takes gradients of the same type as the last buffers."""
        self.partner = Kernel(function)
        return self.partner

    def __call__(self, *arguments: Any) -> Any:
        if not self.compiled.overloads:
            signature = tuple(map(typeof, arguments))
            if self.partner and not self._compile_alone(signature, patience=0):
                self.partner._compile_alone((*signature, signature[-1]), patience=0)
            self._compile_alone(signature, LONGEST_WAIT)
        return self.compiled(*arguments)

    def _compile_alone(self, signature: tuple[Any, ...], patience: float) -> bool:
        """False if there is no lock to be had. The call itself then compiles, without one."""
        if (folder := self.compiled.stats.cache_path) is None:
            return False
        try:
            with FileLock(Path(folder, f"{self.name}.lock"), timeout=patience):
                self.compiled.compile(signature)
        except (OSError, NotImplementedError):  # it is taken, or the file system has no locks
            return False
        return True

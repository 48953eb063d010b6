"""Follow real work through the Triton backend on a CPU, compiling and launching nothing.

A kernel's host code runs as on a GPU, and Triton's own binder names the binary that each launch
would take. The `torch` backend then fills in the numbers, so a job goes on as usual.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from benchmarks.launch_trace import pretending
from memarch.ops import dispatch, experts, recurrence, scan, softmax, topk, ttt
from memarch.ops.parity import check_parity

CORES = (
    *(recurrence.RECURRENCE, scan.SCAN, ttt.TTT, softmax.SOFTMAX),
    *(topk.SEARCH, topk.GATHER, experts.EXPERTS),
)


class Binary(NamedTuple):
    kernel: str
    key: str
    """What Triton's cache tells compilations apart by."""


@dataclass
class DryRun:
    checked: set[Binary] = field(default_factory=set)
    """Launched by a parity check."""
    launched: Counter[Binary] = field(default_factory=Counter)
    """Launched by anything else."""
    unchecked: set[Binary] = field(default_factory=set)
    """Those of them that no parity check had launched before."""
    checking: bool = False

    def note(self, binary: Binary) -> None:
        if self.checking:
            self.checked.add(binary)
        else:
            self.launched[binary] += 1
            self.unchecked |= {binary} - self.checked


class OpCounter(TorchDispatchMode):
    """PyTorch's ops that compute or copy. Views and bare allocations launch nothing."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (op.is_view or any(w in op.__name__ for w in ("empty", "_unsafe_view")))
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def dry_run(gpu: str = "sm90") -> Iterator[DryRun]:
    """Inside the block, `backend="triton"` takes CPU tensors, and `auto` is `torch`."""
    run = DryRun()

    def launch(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        _, specialization, options = _binder(function, gpu)(*args, **kwargs)
        run.note(Binary(function.fn.__name__, repr((specialization, sorted(options.items())))))

    def check(*arguments: Any) -> None:
        with mock.patch.object(run, "checking", True), _disable_current_modes():
            check_parity(*arguments)

    with contextlib.ExitStack() as stack:
        patches = [pretending(gpu), mock.patch.object(dispatch, "check_parity", check)]
        patches += [mock.patch.object(c, "run", launch) for c in (JITFunction, InterpretedFunction)]
        for core in CORES:
            kernel = _filled_in(core.implementation("triton"), core.batched)
            backends = {"triton": kernel, "torch": core.batched}
            changes = {"implementation": backends.get, "reference": core.batched, "order": {}}
            patches.append(mock.patch.dict(vars(core), changes, _verdicts={}))
        patches.append(mock.patch("memarch_kernels.common.DEVICES", ("cpu",)))
        for name, module in list(sys.modules.items()):
            if name.startswith("memarch_kernels.") and hasattr(module, "INTERPRETED"):
                patches.append(mock.patch.object(module, "INTERPRETED", False))
        for patch in patches:
            stack.enter_context(patch)
        yield run


@cache
def _binder(function: Any, gpu: str) -> Callable[..., Any]:
    if isinstance(function, InterpretedFunction):
        function = JITFunction(function.fn, **function.kwargs)
    return function.create_binder()[-1]


def _filled_in(kernel: Callable[..., Any], truth: Callable[..., Any]) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        names, training = list(arguments), torch.is_grad_enabled()
        outputs = _FilledIn.apply(kernel, truth, names, training, *arguments.values())
        return outputs[0] if len(outputs) == 1 else outputs

    return call


class _FilledIn(torch.autograd.Function):
    """The kernel's own tensors, with their layouts, holding the numbers of `truth`."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Any, truth: Any, names: list[str], training: bool, *values: Any
    ) -> tuple[Any, ...]:
        ctx.wanted = ctx.needs_input_grad[4:]
        leaves = [
            value.detach().requires_grad_(wanted) if isinstance(value, Tensor) else value
            for value, wanted in zip(values, ctx.wanted, strict=True)
        ]

        def run(function: Any) -> tuple[Any, ...]:
            with torch.set_grad_enabled(training):
                outputs = function(**dict(zip(names, leaves, strict=True)))
            return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

        ctx.leaves, ctx.traced = leaves, run(kernel)
        with _disable_current_modes():
            ctx.true = run(truth)
            _fill(ctx.traced, ctx.true)
        ctx.set_materialize_grads(False)
        return tuple(None if x is None else x.detach() for x in ctx.traced)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        inputs = [leaf for leaf, wanted in zip(ctx.leaves, ctx.wanted, strict=True) if wanted]

        def gradients(outputs: Any) -> tuple[Any, ...]:
            pairs = zip(outputs, cotangents, strict=True)
            used = {y: d for y, d in pairs if d is not None and y.requires_grad}
            if not used:
                return (None,) * len(inputs)
            options = {"retain_graph": True, "allow_unused": True}
            return torch.autograd.grad([*used], inputs, [*used.values()], **options)

        traced = gradients(ctx.traced)
        with _disable_current_modes():
            _fill(traced, gradients(ctx.true))
        found = iter(traced)
        return None, None, None, None, *(next(found) if wanted else None for wanted in ctx.wanted)


def _fill(targets: tuple[Any, ...], sources: tuple[Any, ...]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target is not None:
            target.data.zero_() if source is None else target.data.copy_(source.detach())

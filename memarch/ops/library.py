"""The cores as `torch.library` operators, `torch.ops.memarch.*`, for torch.compile and export.

A traced call of a core records one of these. An eager call never comes here, and so keeps its
backend's own autograd graph. The backend is chosen only when the operator runs, and each saves
other tensors, so the backward operator starts from the inputs and runs the forward pass again.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from memarch.ops.arguments import accumulator_dtype
from memarch.ops.experts import swiglu_experts
from memarch.ops.recurrence import linear_recurrence
from memarch.ops.scan import elementwise_scan
from memarch.ops.softmax import softmax_attention
from memarch.ops.topk import topk_gather, topk_search
from memarch.ops.ttt import TTTState, ttt_linear

Function = Callable[..., Any]


def _operator(
    name: str, run: Function, parameters: str, returns: str
) -> Callable[[Function], None]:
    """Register `run` and its backward. The decorated function makes empty outputs like its own.

    Both take the core's arguments, which `parameters` declares, by name. `run` is the public op,
    so a value that tracing could not check is checked when the operator runs.
    """
    parameters = f"str backend, {parameters}"
    names = [parameter.split()[1].partition("=")[0] for parameter in parameters.split(", ")]

    def by_name(function: Function) -> Function:
        # The dispatcher passes every argument by position, and drops trailing defaults.
        return lambda *values: function(**dict(zip(names, values, strict=False)))

    def forward(*values: Any) -> Any:
        outputs = by_name(run)(*values)
        if isinstance(outputs, Tensor):
            return _fresh([outputs], values)[0]
        return tuple(_fresh(outputs, values))

    def backward(cotangents: list[Tensor | None], wanted: list[int], *values: Any) -> list[Tensor]:
        return _fresh(_gradients(by_name(run), values, wanted, cotangents), (*cotangents, *values))

    def register(fake: Function) -> None:
        forward_op = torch.library.custom_op(
            f"memarch::{name}", forward, mutates_args=(), schema=f"({parameters}) -> {returns}"
        )
        backward_op = torch.library.custom_op(
            f"memarch::{name}_backward",
            backward,
            mutates_args=(),
            schema=f"(Tensor?[] cotangents, int[] wanted, {parameters}) -> Tensor[]",
        )
        forward_op.register_fake(by_name(fake))
        backward_op.register_fake(lambda _, wanted, *values: [_like(values[i]) for i in wanted])
        forward_op.register_autograd(_through(backward_op), setup_context=_save_inputs)

    return register


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]


def _through(backward_op: Function) -> Function:
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        values = [y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.others, strict=True)]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        found = iter(backward_op(list(cotangents), wanted, *values))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)

    return backward


def _gradients(
    run: Function, values: Sequence[Any], wanted: list[int], cotangents: list[Tensor | None]
) -> Sequence[Tensor]:
    # An operator runs below autograd, which `enable_grad` alone would not bring back.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [
            x.detach().requires_grad_(i in wanted)
            if isinstance(x, Tensor) and x.is_floating_point()
            else x
            for i, x in enumerate(values)
        ]
        outputs = run(*leaves)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        used = [i for i, d in enumerate(cotangents) if d is not None and outputs[i].requires_grad]
        return torch.autograd.grad(
            [outputs[i] for i in used],
            [leaves[i] for i in wanted],
            [d for i, d in enumerate(cotangents) if d is not None and i in used],
            materialize_grads=True,
        )


def _fresh(outputs: Iterable[Tensor | None], inputs: Iterable[Any]) -> list[Any]:
    """Outputs as the compiler expects them: contiguous, and each at the start of its own memory."""
    taken = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, Tensor)}

    def own(x: Tensor) -> Tensor:
        if not x.is_contiguous() or x.storage_offset() or x.data_ptr() in taken:
            x = x.clone(memory_format=torch.contiguous_format)
        taken.add(x.data_ptr())
        return x

    return [None if x is None else own(x.detach()) for x in outputs]


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _wide(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=accumulator_dtype(like.dtype))


@_operator(
    "linear_recurrence",
    linear_recurrence,
    "Tensor? q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? erase, Tensor? state, "
    "float scale, Tensor? cu_seqlens=None",
    "(Tensor?, Tensor)",
)
def _(q: Any, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, **_: Any) -> Any:
    sequences = k.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return None if q is None else _like(v), _wide(v, sequences, v.shape[2], k.shape[3], v.shape[3])


def _flat_scan(mean: Tensor, variance: Tensor | None, **call: Any) -> tuple[Any, ...]:
    o, state = elementwise_scan(**call, state=mean if variance is None else (mean, variance))
    return (o, *state) if isinstance(state, tuple) else (o, state, None)


@_operator(
    "elementwise_scan",
    _flat_scan,
    "Tensor? q, Tensor k, Tensor v, Tensor g, Tensor weight, Tensor? noise, Tensor mean, "
    "Tensor? variance, bool carry",
    "(Tensor?, Tensor?, Tensor?)",
)
def _(q: Any, v: Tensor, noise: Any, mean: Tensor, carry: bool, **_: Any) -> Any:
    return (
        None if q is None else _like(v),
        _wide(v, *mean.shape) if carry else None,
        _wide(v, *mean.shape) if carry and noise is not None else None,
    )


def _flat_ttt(weights: Tensor, pending: Tensor, phase: int, **call: Any) -> tuple[Any, ...]:
    o, state = ttt_linear(**call, state=TTTState(weights, pending, phase))
    return o, state.weights, state.pending


@_operator(
    "ttt_linear",
    _flat_ttt,
    "Tensor? q, Tensor k, Tensor target, Tensor eta, Tensor tau, Tensor gain, Tensor shift, "
    "Tensor weights, Tensor pending, SymInt phase",
    "(Tensor?, Tensor, Tensor)",
)
def _(q: Any, target: Tensor, weights: Tensor, **_: Any) -> Any:
    o = None if q is None else _like(target)
    return o, _wide(target, *weights.shape), _wide(target, *weights.shape)


@_operator(
    "softmax_attention",
    softmax_attention,
    "Tensor q, Tensor k, Tensor v, bool causal, SymInt? window, SymInt sinks, Tensor? blocks, "
    "SymInt? block_size, float scale, Tensor? recency=None, Tensor? rival=None",
    "(Tensor, Tensor)",
)
def _(q: Tensor, v: Tensor, **_: Any) -> Any:
    return v.new_empty(*q.shape[:3], v.shape[3]), _wide(v, *q.shape[:3])


@_operator(
    "topk_search", topk_search, "Tensor q, Tensor k, SymInt count, Tensor? live", "(Tensor, Tensor)"
)
def _(q: Tensor, count: int, **_: Any) -> Any:
    return _wide(q, *q.shape[:3], count), q.new_empty(*q.shape[:3], count, dtype=torch.int64)


@_operator("topk_gather", topk_gather, "Tensor v, Tensor indices, Tensor weights", "Tensor")
def _(v: Tensor, indices: Tensor, **_: Any) -> Any:
    return v.new_empty(*indices.shape[:3], v.shape[3])


@_operator(
    "swiglu_experts",
    swiglu_experts,
    "Tensor x, Tensor route, Tensor mix, Tensor w_in, Tensor w_out",
    "Tensor",
)
def _(x: Tensor, w_out: Tensor, **_: Any) -> Any:
    return x.new_empty(x.shape[0], w_out.shape[2])

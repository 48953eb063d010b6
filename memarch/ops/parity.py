"""The small check that a kernel passes on the actual device before it may run a real call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

Arguments = Mapping[str, Any]

PROBE_BATCH = 2
PROBE_TIME = 70
"""More than one chunk of every kernel, and a multiple of none."""
PIPELINED_PROBE_TIME = 4 * 64 + 6
"""Enough chunks for a GPU loop that fetches three ahead to reuse its shared memory."""
LOSSES = {
    "": slice(None),
    " with a loss on output 0 alone": slice(1),
    " with a loss on all but output 0": slice(1, None),
}


class ParityError(AssertionError):
    """A kernel's outputs or gradients differ from the reference's."""


class Draw:
    """Seeded random tensors that leave the global generator alone."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, like: Tensor, std: float = 1.0) -> Tensor:
        return self._place(std * torch.randn(shape, generator=self.generator, device="cpu"), like)

    def uniform(self, *shape: int, like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
        values = torch.rand(shape, generator=self.generator, device="cpu")
        return self._place(low + (high - low) * values, like)

    def unit(self, *shape: int, like: Tensor) -> Tensor:
        return torch.nn.functional.normalize(self.normal(*shape, like=like), dim=-1)

    def integers(self, *shape: int, like: Tensor, low: int = 0, high: int) -> Tensor:
        values = torch.randint(low, high, shape, generator=self.generator, device="cpu")
        return self._place(values, like)

    def _place(self, values: Tensor, like: Tensor) -> Tensor:
        return values.to(self.device, like.dtype)


Probe = Callable[[Draw, Arguments], Arguments]
"""Makes a short random call with the widths, dtypes and options of a real one."""


def _outputs(function: Callable[..., Any], arguments: Arguments) -> dict[str, Tensor]:
    tensors = [t for t in tree_leaves(function(**arguments)) if isinstance(t, Tensor)]
    return {f"output {i}": t for i, t in enumerate(tensors)}


def outputs_and_gradients(
    function: Callable[..., Any], arguments: Arguments, in_loss: slice = slice(None)
) -> dict[str, Tensor]:
    """Every output, and each input's gradient under fixed random cotangents of those `in_loss`."""
    return _Forward(function, arguments).with_gradients(in_loss)


class _Forward:
    """One forward pass, which can be differentiated under several losses."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        leaves = tree_map_only(
            Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), dict(arguments)
        )
        self.outputs = _outputs(function, leaves)
        self.inputs = {
            keystr(path).replace("['", "").replace("']", ""): t
            for path, t in tree_flatten_with_path(leaves)[0]
            if isinstance(t, Tensor) and t.requires_grad
        }

    def with_gradients(self, in_loss: slice) -> dict[str, Tensor]:
        draw = Draw(self.outputs["output 0"].device, seed=1)
        # An output may be a constant, as TTT's pending sum is after a whole mini-batch.
        loss = torch.zeros((), device=draw.device, requires_grad=True)
        for t in [*self.outputs.values()][in_loss]:
            if t.is_floating_point():
                loss = loss + (t.masked_fill(t.isinf(), 0) * draw.normal(*t.shape, like=t)).sum()
        gradients = torch.autograd.grad(
            loss, list(self.inputs.values()), retain_graph=True, materialize_grads=True
        )
        return {name: t.detach() for name, t in self.outputs.items()} | {
            f"the gradient of {name}": g for name, g in zip(self.inputs, gradients, strict=True)
        }


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual − expected‖ / ‖expected‖, where equal infinities agree and a NaN never does."""
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = (t.detach().cpu().double() for t in (actual, expected))
    difference = (actual - expected).masked_fill(actual == expected, 0).norm()
    size = expected.masked_fill(expected.isinf(), 0).norm()
    return float((difference / size.clamp_min(1e-30)).nan_to_num(float("inf")))


def error_limit(arguments: Arguments, device: torch.device) -> float:
    """A few roundings at the narrowest precision in the call. GPUs may multiply in TF32."""
    tensors = [t for t in tree_leaves(dict(arguments)) if isinstance(t, Tensor)]
    epsilon = max(torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point())
    return max(4 * epsilon, 1e-4 if device.type == "cpu" else 4 * 2.0**-10)


def check_parity(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    probe: Probe,
    real_arguments: Arguments,
    device: torch.device,
) -> None:
    """Run each form of the call that compiles other code: inference, and each kind of loss.

    A call that needs no gradient has only the first, and so compiles no backward kernel.
    """
    training = needs_gradient(real_arguments)
    # A caller's gradient checkpoint would count the probe's saved tensors among its own.
    apart = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), apart:
        arguments = probe(Draw(device), real_arguments)
        limit = error_limit(arguments, device)
        with torch.set_grad_enabled(training):
            expected = _Forward(reference, arguments)
        several = sum(t.is_floating_point() for t in expected.outputs.values()) > 1
        losses = LOSSES if several else {"": slice(None)}
        for when, in_loss in losses.items() if training else ():
            actual = outputs_and_gradients(kernel, arguments, in_loss)
            _compare(actual, expected.with_gradients(in_loss), limit, when)
        with torch.no_grad():
            _compare(_outputs(kernel, arguments), expected.outputs, limit, " in inference")


def needs_gradient(arguments: Arguments) -> bool:
    tensors = (value for value in arguments.values() if isinstance(value, Tensor))
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _compare(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], limit: float, when: str
) -> None:
    for name, value in expected.items():
        error = relative_error(actual[name], value) if name in actual else float("inf")
        if error > (limit if value.is_floating_point() else 0):
            raise ParityError(
                f"{name} differs from the reference by {error:.1e}{when} (limit {limit:.0e})"
            )

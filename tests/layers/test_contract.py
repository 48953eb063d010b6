"""The contract, over every layer and each shape on its card. A new layer is covered unasked."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import memarch
from memarch.layers.contract.subject import Stream, Subject
from memarch.layers.registry import default_options, layer_class
from memarch.layers.state import state_tensors
from memarch.ops import BackendError
from memarch.ops.dispatch import Core, record_backends
from memarch.ops.parity import relative_error
from memarch.tasks.registry import task_class
from memarch.training.budget import Infeasible, fit_size
from memarch.training.footprint import held_bytes, state_profile
from memarch.training.setup import Setup
from tests.kernels.conftest import device  # noqa: F401

LAYERS = memarch.list_layers()
SHAPES = [
    pytest.param(name, shape, id="-".join([name, *(f"{k}={v}" for k, v in shape.items())]))
    for name in LAYERS
    for shape in ({}, *layer_class(name).card.shapes)
]
OTHER_SHAPES_SLOW = [
    pytest.param(*s.values, id=s.id, marks=[pytest.mark.slow] * bool(s.values[1])) for s in SHAPES
]
CPU = torch.device("cpu")


def small(name, backend="torch", dtype=torch.float32, on=CPU, **options):
    """The layer at its first accepted size from 8, with the same weights for every backend."""
    least = max(8, layer_class(name).min_size)
    for size in range(least, least + 64):
        torch.manual_seed(0)
        try:
            layer = memarch.build(name, 64, size, backend, **options)
        except ValueError:
            continue
        with torch.no_grad():
            for weight in layer.parameters():
                if weight.requires_grad and not weight.any():
                    weight.normal_(std=0.05)
        return Subject(layer, dtype, on)
    raise AssertionError(f"{name} refuses every small size with {options}")


def results(subject, rows=2, length=70, cut=37):
    """Outputs, the final state and every gradient, with a state carried between two calls."""
    stream = subject.stream[:rows, :length]
    stream = Stream(stream.x.clone().requires_grad_(), stream.ids)
    y, state = subject.forward(stream[:, cut:], subject.write(stream[:, :cut]))
    found = {"output": y, "read": subject.read(subject.sequel[:rows, :3], state)}
    found |= {
        f"state {i}": torch.as_tensor(t) for i, t in enumerate(tree_leaves(state)) if t is not None
    }
    loss = sum((t * subject.normal(*t.shape)).sum() for t in (found["output"], found["read"]))
    inputs = [t for t in (stream.x, *subject.layer.parameters()) if t.requires_grad]
    of_input, *of_weights = torch.autograd.grad(loss, inputs, materialize_grads=True)
    found["input gradient"] = of_input
    # Together, since a gradient that is zero by symmetry has no scale of its own.
    found["weight gradients"] = torch.cat([g.flatten() for g in (of_input[:0], *of_weights)])
    return {name: tensor.detach() for name, tensor in found.items()}


def assert_agree(actual, expected, limit):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert relative_error(actual[name], value) <= limit, name


def kernels_called(subject, monkeypatch):
    """The kernel backends that every op of this layer has."""
    offered, call = [], Core.__call__

    def spy(core, backend, **arguments):
        offered.append(set(core.kernels))
        return call(core, backend, **arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Core, "__call__", spy)
        subject.read(subject.sequel, subject.forward(subject.stream)[1])
    return set.intersection(*offered) if offered else set()


@pytest.mark.parametrize(("name", "shape"), OTHER_SHAPES_SLOW)
def test_check(name, shape):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(size buys nothing|only as initialised|never changes)")
        memarch.check(name, longest=0, **shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_check_far_into_a_stream(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not checked")
        memarch.check(name, longest=5000)


@pytest.mark.parametrize(("name", "shape"), SHAPES)
def test_backends_agree(name, shape, monkeypatch):
    def run(backend, dtype):
        return results(small(name, backend, dtype, **shape))

    expected = run("reference", torch.float64)
    assert_agree(run("torch", torch.float64), expected, 1e-9)
    # A state stored in float32 is rounded alike by every backend, and so are discrete choices.
    expected = run("reference", torch.float32)
    numba = {"numba"} & kernels_called(small(name, **shape), monkeypatch)
    for backend in ("auto", *numba):
        try:
            actual = run(backend, torch.float32)
        except BackendError as error:
            if not isinstance(error.__cause__, NotImplementedError):
                raise
        else:
            assert_agree(actual, expected, 1e-4)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_triton_agrees(name, device, monkeypatch):  # noqa: F811
    if "triton" not in kernels_called(small(name), monkeypatch):
        pytest.skip("the layer has no Triton path")
    # The probe of a first call takes seconds under the interpreter; this test makes its own.
    monkeypatch.setattr(Core, "_fault", lambda *_: None)
    tiny = {"rows": 1, "length": 20, "cut": 11}
    with record_backends() as ran:
        actual = results(small(name, "triton", on=device), **tiny)
    assert ran == {"triton"}
    expected = results(small(name, "reference", on=device), **tiny)
    assert_agree(actual, expected, 1e-4 if device == CPU else 4e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_strided_input_and_gradient(name):
    subject = small(name, "auto")
    x = subject.stream.x
    found = []
    time_first_and_interleaved = torch.stack([x.transpose(0, 1)] * 2, -1)[..., 0].transpose(0, 1)
    for laid_out in x.clone(), time_first_and_interleaved:
        laid_out.requires_grad_()
        y, _ = subject.run("forward", laid_out, None, **subject.context(subject.stream.ids))
        cotangent = torch.ones_like(y) if not found else torch.ones(()).expand_as(y)
        found.append(
            {"output": y.detach(), "gradient": torch.autograd.grad(y, laid_out, cotangent)[0]}
        )
    assert not laid_out.is_contiguous()
    assert_agree(found[1], found[0], 1e-4)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_autocast_leaves_the_state_dtype(name, state_dtype):
    subject = small(name, state_dtype=state_dtype)
    x, context = subject.stream.x, subject.context(subject.stream.ids)

    def dtypes():
        _, state = subject.layer(x, subject.layer.write(x, None, **context), **context)
        assert subject.layer.read(x, state, **context).isfinite().all()
        return [tensor.dtype for tensor in state_tensors(state)]

    expected = dtypes()
    with torch.autocast("cpu", torch.bfloat16):
        assert dtypes() == expected
    floats = {dtype for dtype in expected if dtype.is_floating_point}
    assert not floats or getattr(torch, state_dtype) in floats


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_runs_with_bfloat16_weights(name):
    subject = small(name, dtype=torch.bfloat16)
    y, state = subject.forward(subject.stream[:, 19:], subject.write(subject.stream[:, :19]))
    for output in y, subject.read(subject.sequel[:, :2], state):
        assert output.dtype == torch.bfloat16 and output.isfinite().all()


def carried(value):
    """Bytes by a walk of its own, without the pytree library that `state_bytes` uses."""
    if isinstance(value, torch.Tensor):
        return value[0].numel() * value.element_size()
    if isinstance(value, tuple | list | dict):
        return sum(map(carried, value.values() if isinstance(value, dict) else value))
    return 0 if value is None else 8


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_bytes_equal_the_tensors_carried(name, state_dtype):
    has_heads = "heads" in default_options(layer_class(name))
    for options in [{"heads": heads} for heads in (1, 2, 4)] if has_heads else [{}]:
        subject = small(name, state_dtype=state_dtype, **options)
        _, state = subject.forward(subject.stream[:, :21])  # in the middle of a mini-batch
        assert memarch.state_bytes(state) == carried(state)
        assert carried(state) > 0 or subject.layer.card.update == "offline"


@pytest.mark.parametrize(("name", "shape"), OTHER_SHAPES_SLOW)
def test_the_fitted_size_is_the_largest_within_the_budget(name, shape):
    cls = layer_class(name)
    if cls.card.size_buys == "reads":
        pytest.skip("size is not fitted")
    least = small(name, **shape).layer.size
    task = task_class("recall")(train_delay=max(16, 2 * least), train_interference=8)
    settings = {"layer": cls, "task": task, "format": cls.card.formats[0]}
    lesson = next(iter(Setup(**settings).cells_by_task()))

    def peak(size):
        model = Setup(**settings).build_model(size, shape, "torch")
        if cls.card.update == "offline":
            return held_bytes(model, lesson)
        return state_profile(model, lesson).peaks[-1]

    budget = peak(least) + 1
    size = fit_size(Setup(**settings, budget=budget), lesson, shape).size
    assert peak(size) <= budget
    for larger in range(size + 1, size + 65):
        try:
            assert peak(larger) > budget
            break
        except ValueError:
            continue
    with pytest.raises(Infeasible):
        fit_size(Setup(**settings, budget=1), lesson, shape)

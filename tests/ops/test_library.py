"""The ops as `torch.library` operators, and under torch.compile."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config as aot_config
from torch.fx.experimental import _config as shape_config

from memarch import ops
from memarch.ops.dispatch import observing, record_backends
from memarch.ops.parity import Draw, outputs_and_gradients
from tests.ops.calls import packed_call, recurrence_call, ttt_call

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")


@pytest.fixture(autouse=True)
def fresh_compiler():
    # By default, sizes that are equal by chance are tied, and no graph may be retained.
    with shape_config.patch(use_duck_shape=False), aot_config.patch(donated_buffer=False):
        yield
    torch.compiler.reset()


def calls(time=9, dtype=torch.float32):
    """Name -> a public op and its arguments. The first word of the name is its operator's."""
    draw, like = Draw(torch.device("cpu")), torch.zeros((), dtype=dtype)
    normal, uniform = partial(draw.normal, like=like), partial(draw.uniform, like=like)
    integers = partial(draw.integers, like=torch.zeros((), dtype=torch.int64))
    tokens, shape = (2, time, 4), (2, time, 4, 5, 7)
    q, k, v = normal(*tokens, 5), normal(*tokens, 5), normal(*tokens, 7)
    scan = {"q": q, "k": k, "v": v, "g": -uniform(4, 5, 7), "weight": uniform(*tokens, 7)}
    kalman = scan | {"noise": uniform(4, 5, 7), "state": (normal(2, 4, 5, 7), uniform(2, 4, 5, 7))}
    ttt = ttt_call(4, time % 4, shape=shape, dtype=dtype)
    ttt["state"] = ops.TTTState(*map(ttt.pop, ops.TTTState._fields))
    cache = {"q": q, "k": normal(2, time + 3, 2, 5), "v": normal(2, time + 3, 2, 7)}
    packed = packed_call((2, 0, *[1] * (time // 3), time), dtype=dtype)
    arguments = {
        "linear_recurrence packed": packed,
        "linear_recurrence erase": recurrence_call(
            "erase", "channel", shape=shape, dtype=dtype, state=None, scale=None
        ),
        "linear_recurrence writes": recurrence_call(
            "plain", "none", shape=shape, dtype=dtype, q=None
        ),
        "elementwise_scan": scan,
        "elementwise_scan kalman": kalman,
        "elementwise_scan reads": kalman | {"carry": False},
        "ttt_linear": ttt,
        "ttt_linear writes": ttt | {"q": None},
        "softmax_attention": cache | {"window": 4, "sinks": 1},
        "softmax_attention blocks": cache
        | {"blocks": integers(*tokens, 2, low=-1, high=3), "block_size": 2},
        "softmax_attention recency": cache | {"recency": uniform(4), "rival": normal(*tokens)},
        "topk_search": {"q": q, "k": k, "count": 3},
        "topk_gather": {
            "v": v,
            "indices": integers(*tokens, 3, low=-1, high=time),
            "weights": uniform(*tokens, 3),
        },
        "swiglu_experts": {
            "x": normal(time, 5),
            "route": integers(time, 2, high=3),
            "mix": uniform(time, 2),
            "w_in": normal(3, 5, 12),
            "w_out": normal(3, 6, 7),
        },
    }
    return {name: (getattr(ops, name.split()[0]), call) for name, call in arguments.items()}


ONE_OF_EACH = ["linear_recurrence packed", *(name for name in calls() if " " not in name)]


def every_call(quick):
    cases = [name if name in quick else pytest.param(name, marks=slow) for name in calls()]
    return pytest.mark.parametrize("name", cases)


def assert_identical(compiled, eager, call):
    actual, expected = (outputs_and_gradients(f, call) for f in (compiled, eager))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def operator_call(op, call):
    """The arguments that the public op hands to its core, which are its operator's too."""
    seen = {}
    with observing(lambda core, arguments: seen.update(arguments) or torch.no_grad()):
        op(**call, backend="torch")
    return {
        name: x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x
        for name, x in seen.items()
    }


def test_every_op_is_covered():
    functions = {name for name in ops.__all__ if name.islower()} - {"gated_delta_rule"}
    assert {name.split()[0] for name in ONE_OF_EACH} == functions


@every_call(quick=ONE_OF_EACH)
def test_opcheck(name):
    op, call = calls()[name]
    operator = getattr(torch.ops.memarch, op.__name__).default
    torch.library.opcheck(operator, ("auto",), operator_call(op, call))


@slow
@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", calls())
def test_fake_outputs_match_on_other_backends_and_dtypes(name, dtype, backend):
    op, call = calls(dtype=dtype)[name]
    operator, call = getattr(torch.ops.memarch, op.__name__), operator_call(op, call)
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(operator.default, (backend,), call, test_utils=checks)

    outputs = operator(backend, **call)
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    cotangents = [x.detach() if x is not None and x.requires_grad else None for x in outputs]
    names = [argument.name for argument in operator.default._schema.arguments]
    wanted = [i for i, n in enumerate(names) if getattr(call.get(n), "requires_grad", False)]
    backward = getattr(torch.ops.memarch, f"{op.__name__}_backward").default
    with torch.no_grad():
        torch.library.opcheck(backward, (cotangents, wanted, backend), call, test_utils=checks)


@every_call(quick=ONE_OF_EACH)
def test_one_graph_serves_every_length_and_equals_eager(name):
    op, _ = calls()[name]
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(compiled, op, calls(11)[name][1])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(compiled, op, calls(38)[name][1])


class Mixer(torch.nn.Module):
    """Two key heads and four value heads, from one projection, so every input is strided."""

    def __init__(self, backend="auto"):
        super().__init__()
        self.backend = backend
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.into, self.out = torch.nn.Linear(6, 2 * 8 + 4 * 5), torch.nn.Linear(4 * 3, 6)

    def forward(self, x, cu_seqlens=None):
        keys, values = self.into(x).split([2 * 8, 4 * 5], -1)
        q, k = keys.unflatten(-1, (2, 8)).chunk(2, -1)
        values = values.unflatten(-1, (4, 5))
        o, _ = ops.gated_delta_rule(
            q,
            F.normalize(k, dim=-1),
            values[..., :3],
            g=F.logsigmoid(values[..., 3]),
            beta=values[..., 4].sigmoid(),
            cu_seqlens=cu_seqlens,
            backend=self.backend,
        )
        return self.out(o.flatten(2))


def inputs(*offsets):
    x = torch.randn(1, offsets[-1], 6, generator=torch.Generator().manual_seed(0))
    return x, torch.tensor(offsets)


def assert_trains_like(compiled, module, *arguments):
    results = []
    for function in compiled, module:
        y = function(*arguments)
        results.append([y, *torch.autograd.grad(y.square().sum(), module.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_a_module_trains_on_other_packings_without_compiling_again(compiler):
    module = Mixer()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=compiler)
    with record_backends() as ran:
        compiled(*inputs(0, 4, 11))
    assert ran == {"numba"}
    with torch.compiler.set_stance("fail_on_recompile"):
        for offsets in (0, 4, 11), (0, 10, 11), (0, 0, 1, 37, 40):
            assert_trains_like(compiled, module, *inputs(*offsets))
        with pytest.raises(ValueError, match="must not decrease"):
            compiled(*inputs(0, 12, 11))


@slow
def test_static_shapes_with_autocast_a_checkpoint_and_inference():
    module, (x, _) = Mixer("torch"), inputs(0, 11)

    def step(x):
        with torch.autocast("cpu"):
            return torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    results = [torch.autograd.grad(f(x).sum(), module.parameters()) for f in (compiled, step)]
    torch.testing.assert_close(*results)
    with torch.inference_mode():
        torch.testing.assert_close(compiled(x), step(x))


@slow
@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    module, sizes = Mixer(), ({1: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC})
    program = torch.export.export(module, inputs(0, 4, 11), dynamic_shapes=sizes, strict=strict)
    assert "memarch.linear_recurrence" in str(program.graph)
    other = inputs(0, 0, 1, 37, 40)
    torch.testing.assert_close(program.module()(*other), module(*other))


def test_a_route_is_checked_when_the_operator_runs():
    call = calls()["swiglu_experts"][1]
    with pytest.raises(ValueError, match="route must be from 0 to 2, got 3"):
        torch.ops.memarch.swiglu_experts("auto", **call | {"route": call["route"] + 1})


def test_eager_calls_stay_clear_of_the_operators():
    """Their backward pass would run the forward pass again, and has no derivative of its own."""
    call, passes = recurrence_call(), []
    call["k"].requires_grad_()
    with observing(lambda core, _: passes.append(core.name) or torch.enable_grad()):
        o, _ = ops.linear_recurrence(**call, backend="torch")
        [gradient] = torch.autograd.grad(o.sum(), call["k"], create_graph=True)
    assert passes == ["linear_recurrence"] and gradient.requires_grad

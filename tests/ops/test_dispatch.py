import logging
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from memarch.ops import BackendError
from memarch.ops.dispatch import record_backends
from memarch.ops.recurrence import RECURRENCE
from memarch.sweep.machine import gpu_is_broken
from tests.ops.calls import recurrence_call
from tests.training.jobs import rows

HERE = "tests.ops.test_dispatch"
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


def right(**call):
    return RECURRENCE.batched(**call)


def wrong_state(**call):
    o, state = right(**call)
    return o, state * 1.01


def wrong_gradient(**call):
    return right(**call | {"beta": call["beta"].detach() + 0 * call["beta"]})


def wrong_after_one_chunk(**call):
    o, state = right(**call)
    return torch.cat([o[:, :64], o[:, 64:] * torch.nan], 1), state


def wrong_in_inference(**call):
    return right(**call) if torch.is_grad_enabled() else wrong_state(**call)


def wrong_without_a_state_gradient(flipped=False, **call):
    o, state = right(**call)[:: -1 if flipped else 1]
    scale = [2.0]
    if not o.requires_grad:
        return o, state
    o, state = o.clone(), state.clone()  # the later one's hook runs first
    o.register_hook(lambda gradient: scale[0] * gradient)
    state.register_hook(lambda _: scale.insert(0, 1.0))
    return (state, o) if flipped else (o, state)


def wrong_without_an_output_gradient(**call):
    return wrong_without_a_state_gradient(**call, flipped=True)


def wrong_with_several_heads(**call):
    o, state = right(**call)
    return o.flip(2), state


def declines(**call):
    raise NotImplementedError("too wide")


def loses_the_context(**call):
    raise RuntimeError(ILLEGAL_ACCESS)


def finds_no_memory(**call):
    raise RuntimeError("Triton Error [CUDA]: out of memory")


def core_with(kernel):
    kernels = {"triton": f"{HERE}:{kernel}", "numba": f"{HERE}:right"}
    order = {"cpu": ("triton", "numba")}
    return replace(RECURRENCE, kernels=kernels, order=order, _verdicts={}, _announced=set())


def run(backend, kernel, heads=(1,)):
    core = core_with(kernel) if isinstance(kernel, str) else kernel
    with record_backends() as ran:
        for count in heads:
            x, gate = torch.ones(1, 3, count, 4, requires_grad=True), torch.zeros(1, 3, count)
            core(backend, q=x, k=x, v=x, g=gate, beta=gate, erase=None, state=None, scale=1.0)
    return ran


@pytest.mark.parametrize("kernel", ["wrong_state", "wrong_gradient", "wrong_after_one_chunk"])
def test_a_wrong_kernel_never_runs(kernel):
    with pytest.warns(RuntimeWarning, match="auto skips triton .* differs from the reference"):
        assert run("auto", kernel) == {"numba"}
    with pytest.raises(BackendError, match="triton is wrong"):
        run("triton", kernel)


@pytest.mark.parametrize(
    ("kernel", "when"),
    [
        ("wrong_in_inference", "in inference"),
        ("wrong_without_a_state_gradient", "output 0 alone"),
        ("wrong_without_an_output_gradient", "all but output 0"),
    ],
)
def test_the_check_runs_the_forms_that_training_and_scoring_compile(kernel, when):
    with pytest.raises(BackendError, match=when):
        run("triton", kernel)


def test_a_verdict_on_one_head_does_not_cover_several():
    assert run("triton", "wrong_with_several_heads") == {"triton"}
    with pytest.raises(BackendError, match="triton is wrong"):
        run("triton", "wrong_with_several_heads", heads=(1, 2))


def test_the_check_refuses_to_run_inside_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    core = replace(RECURRENCE, _verdicts={})
    with pytest.raises(BackendError, match="once before capturing"):
        core._require("triton", torch.device("cuda"), recurrence_call())
    assert not core._verdicts


def test_auto_takes_the_first_that_passes_and_says_which(caplog):
    caplog.set_level(logging.INFO)
    assert run("auto", "right") == {"triton"}
    assert run("auto", "declines") == {"numba"}
    assert "skips triton on cpu: too wide" in caplog.text and "runs numba" in caplog.text


def test_a_verdict_keeps_its_traceback_and_nothing_of_its_caller():
    def caller():
        model = torch.nn.Identity()
        run("auto", core)
        return weakref.ref(model)

    core = core_with("declines")
    assert caller()() is None
    with pytest.raises(BackendError) as refusal:
        run("triton", core)
    assert "in declines" in refusal.value.__cause__.__notes__[0]


def test_a_named_backend_runs_or_raises():
    with pytest.raises(BackendError, match="cannot run on cpu: too wide"):
        run("triton", "declines")
    with pytest.raises(BackendError, match="no fla backend"):
        run("fla", "right")
    with pytest.raises(ValueError, match="unknown backend"):
        run("fastest", "right")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_checked_alone_and_does_not_vouch_for_training(mode):
    before, core = torch.get_rng_state(), core_with("wrong_gradient")
    with mode():
        assert run("triton", core) == {"triton"}
        with pytest.raises(BackendError, match="in inference"):
            run("triton", "wrong_state")
    with pytest.raises(BackendError, match="gradient of beta"):
        run("triton", core)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_lack_of_memory_is_no_verdict_on_the_kernel():
    core = core_with("finds_no_memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        run("auto", core)
    assert not core._verdicts


def test_an_illegal_access_fails_the_job_and_is_no_verdict_on_the_kernel(monkeypatch):
    core = core_with("loses_the_context")
    monkeypatch.setattr("memarch.ops.recurrence.RECURRENCE", core)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", loses_the_context)
    [row] = rows("gated_deltanet")
    assert row["status"] == "failed" and ILLEGAL_ACCESS in row["reason"]
    assert "parity check of linear_recurrence on triton" in row["reason"]
    assert not core._verdicts and gpu_is_broken()  # on which a sweep's worker exits


@pytest.mark.filterwarnings("error")
def test_the_first_call_may_come_inside_a_checkpoint():
    kernels, order = {"numba": f"{HERE}:right"}, {"cpu": ("numba",)}
    core = replace(RECURRENCE, kernels=kernels, order=order, _verdicts={}, _announced=set())
    call = recurrence_call()
    v = call.pop("v").requires_grad_()
    with record_backends() as ran:
        o = checkpoint(lambda v: core("auto", v=v, **call)[0], v, use_reentrant=False)
    expected = torch.autograd.grad(right(v=v, **call)[0].sum(), v)
    torch.testing.assert_close(torch.autograd.grad(o.sum(), v), expected)
    assert ran == {"numba"}

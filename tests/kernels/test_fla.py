"""The `fla` backend against the float64 reference."""

import importlib.util

import pytest
import torch

from memarch.ops import BackendError, linear_recurrence
from memarch.ops.parity import error_limit, outputs_and_gradients, relative_error
from memarch.ops.recurrence import reference_recurrence
from tests.kernels.harness import run_python
from tests.ops.calls import DECAYS, RULES, packed_call, recurrence_call, with_strided_tensors

if importlib.util.find_spec("fla") is None:
    pytest.skip("flash-linear-attention is not installed", allow_module_level=True)

from memarch.ops import fla

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")

F32, BF16 = torch.float32, torch.bfloat16
ONE_FOR_EACH_KERNEL = [
    ("plain", "scalar", F32),
    ("plain", "channel", F32),
    ("delta", "none", BF16),
    ("delta", "scalar", F32),
    ("delta", "channel", F32),
    ("erase", "scalar", BF16),
]
OTHERS = [
    pytest.param(rule, decay, dtype, marks=pytest.mark.slow)
    for rule in RULES
    for decay in DECAYS
    for dtype in (F32, BF16)
    if (rule, decay, dtype) not in ONE_FOR_EACH_KERNEL and (rule, dtype) != ("erase", F32)
]


@pytest.fixture(autouse=True)
def late_bound_gather(monkeypatch):
    """FLA's DPLR kernels bind `tl.gather` on import, before the interpreter can replace it."""
    if not torch.cuda.is_available():
        tl = importlib.import_module("triton.language")
        for name in "chunk_A_fwd", "chunk_A_bwd", "wy_fast_fwd":
            module = importlib.import_module(f"fla.ops.generalized_delta_rule.dplr.{name}")
            monkeypatch.setattr(module, "gather", lambda *a, **k: tl.gather(*a, **k))


def assert_passes_parity(call, wrap=lambda function: function):
    """The limit that `auto` applies. FLA multiplies float32 in TF32 on a GPU."""
    actual = outputs_and_gradients(wrap(fla.linear_recurrence), call)
    expected = outputs_and_gradients(wrap(reference_recurrence), call)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        assert relative_error(actual[name], value) <= error_limit(call, value.device), name


@pytest.mark.parametrize("time", [1, pytest.param(70, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("rule", "decay", "dtype"), ONE_FOR_EACH_KERNEL + OTHERS, ids=str)
def test_every_mode(device, rule, decay, dtype, time):
    """One token runs the recurrent kernel, then the chunked one for the gradients."""
    shape = (1, time, 1, 20, 24)
    assert_passes_parity(recurrence_call(rule, decay, shape=shape, dtype=dtype, device=device))


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "decay", "dtype"), ONE_FOR_EACH_KERNEL, ids=str)
def test_packed_sequences_and_shared_key_heads(device, rule, decay, dtype):
    call = packed_call((0, 3, 0, 66, 1, 0), rule, decay, heads=(1, 2), dtype=dtype, device=device)
    assert_passes_parity(call)


def test_offsets_may_change_in_place(device):
    call = packed_call((0, 3), "plain", heads=(1, 1), device=device)
    fla.linear_recurrence(**call)
    call["cu_seqlens"][1] = 1
    for actual, expected in zip(
        fla.linear_recurrence(**call), reference_recurrence(**call), strict=True
    ):
        assert relative_error(actual, expected) <= error_limit(call, device)


def test_state_alone_from_an_empty_memory(device):
    assert_passes_parity(
        recurrence_call(shape=(1, 70, 1, 11, 22), device=device, q=None, state=None)
    )


def test_erase_across_chunks_with_an_odd_width(device):
    call = recurrence_call("erase", "channel", shape=(1, 20, 1, 11, 16), dtype=BF16, device=device)
    assert_passes_parity(call)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize(("rule", "decay", "dtype"), ONE_FOR_EACH_KERNEL, ids=str)
def test_strong_decay_stays_finite(device, rule, decay, dtype):
    call = recurrence_call(rule, decay, shape=(1, 65, 1, 16, 16), dtype=dtype, device=device)
    if decay != "none":
        call["g"].fill_(-30)
    assert all(
        x.isfinite().all() for x in outputs_and_gradients(fla.linear_recurrence, call).values()
    )


def test_strided_inputs_and_a_scale(device):
    call = recurrence_call("plain", shape=(2, 9, 2, 16, 16), device=device, scale=2.0)
    assert_passes_parity(call, with_strided_tensors)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")  # in lanes that FLA masks
def test_a_reset_gives_no_nan(device):
    call = recurrence_call("plain", shape=(1, 9, 1, 16, 16), device=device)
    call["g"][:, 4] = -torch.inf
    assert_passes_parity(call)


@pytest.mark.parametrize(
    ("rule", "dtype", "reason"), [("erase", F32, "16-bit"), ("delta", torch.float64, "float64")]
)
def test_says_what_it_does_not_cover(device, rule, dtype, reason):
    with pytest.raises(BackendError, match=reason):
        linear_recurrence(**recurrence_call(rule, dtype=dtype, device=device), backend="fla")


def test_without_a_gpu_it_refuses_before_importing_fla():
    script = """
import sys
from memarch.ops import BackendError, linear_recurrence
from tests.ops.calls import recurrence_call
try:
    linear_recurrence(**recurrence_call(), backend="fla")
except BackendError as error:
    print("needs a GPU" in str(error), "fla" in sys.modules)
"""
    assert run_python("-c", script, interpret=False).strip() == "True False"

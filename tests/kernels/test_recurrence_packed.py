"""Packed sequences and shared key heads in the Triton recurrence and the `fla` backend."""

import importlib

import pytest
import torch

from memarch.ops import linear_recurrence
from memarch.ops.parity import error_limit, outputs_and_gradients, relative_error
from memarch.ops.recurrence import reference_recurrence
from tests.kernels.harness import assert_matches_reference
from tests.ops.calls import DECAYS, RULES, packed_call, sliced, with_strided_tensors
from tests.ops.test_packing import assert_a_fault_stays_in_its_sequence, each_alone
from tests.ops.test_recurrence import SEQUENCES

kernel = pytest.importorskip("memarch_kernels.recurrence").linear_recurrence
fla = pytest.importorskip("memarch.ops.fla")
launches = pytest.importorskip("memarch_kernels.recurrence.launches")

pytestmark = [
    pytest.mark.filterwarnings("ignore:Triton is not supported"),
    pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning"),
]
slow = pytest.mark.slow
F32, BF16 = torch.float32, torch.bfloat16
alone = each_alone(reference_recurrence)


def test_the_gated_delta_rule(device):
    """Chunks are 32 tokens: the long sequence starts off their grid, and leaves a spare slot."""
    call = packed_call((0, 30, 35, 1), heads=(1, 2), device=device)
    assert_matches_reference(kernel, alone, call)


@slow
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("rule", RULES)
def test_every_decay_and_rule(device, rule, decay, dtype):
    call = packed_call((61, 0, 67, 1), rule, decay, heads=(1, 2), dtype=dtype, device=device)
    assert_matches_reference(kernel, alone, call)


@slow
@pytest.mark.parametrize("lengths", [(1,), (0, 1, 0), (32, 32), (31, 2, 0, 0, 31, 1, 0)], ids=str)
def test_one_token_and_the_edges_of_chunks(device, lengths):
    call = packed_call(lengths, heads=(1, 1), device=device)
    call["cu_seqlens"] = call["cu_seqlens"].int()
    assert_matches_reference(kernel, alone, call)


@slow
def test_strided_inputs_with_several_key_heads_and_blocks_of_values(device):
    call = packed_call((3, 33), widths=(20, 70), device=device)
    assert_matches_reference(*map(with_strided_tensors, (kernel, alone)), call)


@slow
def test_state_alone_from_empty_memories(device):
    call = packed_call((3, 0, 33), heads=(1, 2), device=device, q=None, state=None)
    assert_matches_reference(kernel, reference_recurrence, call)


@pytest.mark.parametrize(
    ("decay", "time"),
    [("scalar", 1), *(pytest.param(d, 34, marks=slow) for d in ("scalar", "channel"))],
)
def test_shared_key_heads_in_a_batch(device, decay, time):
    call = packed_call((), decay=decay, device=device)
    call = sliced(call, slice(time), SEQUENCES)
    if time == 1:
        torch.testing.assert_close(kernel(**call), reference_recurrence(**call))
    else:
        assert_matches_reference(kernel, reference_recurrence, call)


@slow
@pytest.mark.parametrize(
    ("backend", "rule", "decay", "fault"),
    [
        (kernel, "delta", "scalar", torch.nan),
        (kernel, "delta", "scalar", 1e30),
        (kernel, "erase", "channel", torch.nan),
        *(
            (fla.linear_recurrence, rule, decay, torch.nan)
            for rule in ("plain", "delta")
            for decay in ("scalar", "channel")
        ),
    ],
)
def test_a_fault_stays_in_its_sequence(device, backend, rule, decay, fault):
    call = packed_call((0, 3, 3, 2), rule, decay, heads=(1, 1), device=device)
    assert_a_fault_stays_in_its_sequence(backend, call, fault)


@pytest.mark.parametrize(
    ("offsets", "owner"), [([-(2**40), 2**40, 1], 0), pytest.param([40, -70, 9], 1, marks=slow)]
)
def test_offsets_that_the_host_never_checked_stay_in_bounds(device, offsets, owner):
    """One sequence is cut to the row, and the other to nothing. The interpreter checks bounds."""
    call = packed_call((2, 3), "plain", "none", heads=(1, 1), device=device)
    o, _ = kernel(**call | {"cu_seqlens": call["cu_seqlens"].new_tensor(offsets)})
    whole = call | {"cu_seqlens": None, "state": call["state"][owner, None]}
    torch.testing.assert_close(o, reference_recurrence(**whole)[0])


def test_buffers_are_linear_in_tokens_and_sequences():
    call = packed_call([4096] + [1] * 1000, heads=(1, 1), device="meta")
    cu_seqlens, scale = call.pop("cu_seqlens"), call.pop("scale")
    plan = launches.Plan(launches.Call(**call), scale, cu_seqlens)
    chunks = 4096 // plan.chunk + 1000
    assert chunks <= plan.slots <= chunks + 1001


@slow
def test_the_host_reads_one_tensor_of_offsets_once(device, monkeypatch):
    call = packed_call((2, 3), heads=(1, 1), device=device)
    cu_seqlens, reads = call["cu_seqlens"], []
    monkeypatch.setattr(
        cu_seqlens, "tolist", lambda: reads.append(1) or torch.Tensor.tolist(cu_seqlens)
    )
    call["v"].requires_grad_()
    for _ in range(2):
        linear_recurrence(**call, backend="triton")[0].sum().backward()
    assert len(reads) == 1
    cu_seqlens[1] = 6
    with pytest.raises(ValueError, match="must not decrease"):
        linear_recurrence(**call, backend="triton")


@slow
@pytest.mark.parametrize(("op", "decay"), [("gated_delta_rule", "scalar"), ("kda", "channel")])
def test_equals_flas_own_op(device, op, decay):
    """FLA gets the offsets and the fewer key heads as they are."""
    pytest.importorskip("fla")

    def theirs(*, erase, state, **call):
        function = getattr(importlib.import_module("fla.ops"), f"chunk_{op}")
        return function(**call, initial_state=state, output_final_state=True)

    call = packed_call((3, 0, 66, 1), decay=decay, widths=(16, 16), device=device)
    expected = outputs_and_gradients(theirs, call)
    for ours in kernel, reference_recurrence:
        for name, value in outputs_and_gradients(ours, call).items():
            assert relative_error(value, expected[name]) <= error_limit(call, device), name


@slow
def test_the_compiled_op_runs_the_kernels(device):
    call = packed_call((2, 3), heads=(1, 1), device=device) | {"backend": "triton"}
    compiled = torch.compile(linear_recurrence, fullgraph=True, backend="aot_eager")
    actual, expected = (outputs_and_gradients(f, call) for f in (compiled, linear_recurrence))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

"""Packed sequences and shared key heads, against each sequence alone in FLA's token loops."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from memarch.ops import BackendError, gated_delta_rule, linear_recurrence
from memarch.ops.dispatch import Core
from memarch.ops.parity import outputs_and_gradients
from memarch.ops.recurrence import RECURRENCE
from memarch.ops.work import work_of
from memarch.training.costs import metered
from tests.kernels.harness import assert_matches_reference
from tests.ops.calls import DECAYS, RULES, packed_call, sliced, with_strided_tensors
from tests.ops.test_recurrence import SEQUENCES, fla_token_loop

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")

LENGTHS = (0, 3, 35, 1, 0, 4, 2, 0)
reference = partial(linear_recurrence, backend="reference")


@pytest.fixture(params=["reference", "torch", "numba"])
def run(request):
    return partial(linear_recurrence, backend=request.param)


def each_alone(recurrence):
    """`recurrence` gets one sequence at a time, and as many key heads as value heads."""

    def run(*, cu_seqlens, **call):
        heads = call["v"].shape[2]
        key_head = torch.arange(heads) // (heads // call["k"].shape[2])
        call |= {name: call[name][:, :, key_head] for name in "qk"}
        outputs, finals = [], []
        for span, state in zip(pairwise(cu_seqlens.tolist()), call["state"][:, None], strict=True):
            if span[0] < span[1]:
                o, state = recurrence(**sliced(call, slice(*span), SEQUENCES) | {"state": state})
                outputs.append(o)
            finals.append(state)
        return torch.cat(outputs, 1), torch.cat(finals)

    return run


def assert_a_fault_stays_in_its_sequence(recurrence, call, fault):
    """Sequence 2 is ruined in every input, and so in every gradient."""
    start, stop = call["cu_seqlens"][2:4].tolist()
    ruined = {name: x.clone() if torch.is_tensor(x) else x for name, x in call.items()}
    for name in SEQUENCES:
        if call[name] is not None:
            ruined[name][:, start:stop] = fault
    ruined["state"][2] = fault
    before, after = (outputs_and_gradients(recurrence, x) for x in (call, ruined))
    assert not after["output 1"][2].isfinite().any()
    for name, value in before.items():
        if name in ("output 1", "the gradient of state"):
            after[name][2] = value[2]
        else:
            after[name][:, start:stop] = value[:, start:stop]
        assert torch.equal(after[name], value), name


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("rule", RULES)
def test_matches_flas_token_loop_on_each_sequence(run, rule, decay):
    assert_matches_reference(run, each_alone(fla_token_loop), packed_call(LENGTHS, rule, decay))


def test_heads_are_shared_as_in_flas_token_loop(run):
    """Of FLA's loops, only KDA's takes fewer key heads itself."""
    assert_matches_reference(run, fla_token_loop, packed_call((), decay="channel", heads=(2, 6)))


@pytest.mark.parametrize("lengths", [(1,), (0, 1, 0), (1, 1, 1), (9,), (4, 4)], ids=str)
def test_few_tokens_and_even_splits(run, lengths):
    call = packed_call(lengths)
    call["cu_seqlens"] = call["cu_seqlens"].int()
    assert_matches_reference(run, each_alone(reference), call)


@pytest.mark.parametrize("rule", ["plain", "delta"])
def test_state_alone_from_empty_memories(run, rule):
    call = packed_call(LENGTHS, rule)
    expected = each_alone(reference)(**call | {"state": torch.zeros_like(call["state"])})[1]
    o, state = run(**call | {"q": None, "state": None})
    assert o is None
    torch.testing.assert_close(state, expected)


def test_an_empty_sequence_returns_its_state_exactly(run):
    call = packed_call(LENGTHS)
    empty = torch.tensor(LENGTHS) == 0
    assert torch.equal(run(**call)[1][empty], call["state"][empty])


def test_strided_bfloat16_inputs(run):
    call = packed_call(LENGTHS, dtype=torch.bfloat16)
    assert_matches_reference(*map(with_strided_tensors, (run, each_alone(reference))), call)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize(("rule", "decay"), [("delta", "scalar"), ("erase", "channel")])
def test_a_fault_stays_in_its_sequence(run, rule, decay, fault):
    assert_a_fault_stays_in_its_sequence(run, packed_call((4, 3, 3, 1, 9), rule, decay), fault)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_memory_is_linear_with_one_long_sequence_among_many_short(backend):
    def peak(lengths):
        call = packed_call(lengths, heads=(1, 1), widths=(4, 4))
        linear_recurrence(**call, backend=backend)  # the parity check
        return metered(lambda: linear_recurrence(**call, backend=backend))[1]

    # Padding all to the longest would take 128 times the memory of the even split.
    assert peak([512] + [2] * 256) < 2 * peak([32] * 32)


def test_gated_delta_rule_passes_the_offsets_on():
    call = packed_call(LENGTHS)
    expected = each_alone(reference)(**call)
    del call["erase"]
    torch.testing.assert_close(gated_delta_rule(**call), expected)


def test_second_derivatives():
    call = packed_call((2, 0, 3), heads=(1, 2), widths=(2, 2), dtype=torch.float64)
    torch.autograd.gradgradcheck(
        lambda k: linear_recurrence(**call | {"k": k}, backend="torch"),
        call["k"].requires_grad_(),
        fast_mode=True,
    )


def test_meta_tensors_give_shapes():
    o, state = linear_recurrence(**packed_call((3, 0, 4), device="meta"))
    assert (o.shape, state.shape) == ((1, 7, 4, 7), (3, 4, 5, 7))


def test_work_is_counted_for_each_value_head():
    shared, own = (packed_call((), heads=(key_heads, 4)) for key_heads in (1, 4))
    assert work_of(RECURRENCE.name, shared) == work_of(RECURRENCE.name, own)


def ignores_the_offsets(*, cu_seqlens=None, **call):
    if cu_seqlens is not None:
        cu_seqlens = cu_seqlens.clone()
        cu_seqlens[1:-1] = cu_seqlens[-1]
    return RECURRENCE.batched(**call, cu_seqlens=cu_seqlens)


def tiles_the_key_heads(**call):
    group = call["v"].shape[2] // call["k"].shape[2]
    return RECURRENCE.batched(**call | {name: call[name].repeat(1, 1, group, 1) for name in "qk"})


@pytest.mark.parametrize(
    ("kernel", "lengths", "heads"),
    [("ignores_the_offsets", (37,), (2, 2)), ("tiles_the_key_heads", (), (2, 4))],
)
def test_a_verdict_on_plain_batches_does_not_cover_these(kernel, lengths, heads):
    parts = {
        n: getattr(RECURRENCE, n) for n in ("name", "reference", "batched", "probe", "variant")
    }
    core = Core(**parts, kernels={"triton": f"{__name__}:{kernel}"}, order={})
    core("triton", **packed_call((), heads=(2, 2)))
    with pytest.raises(BackendError, match="triton is wrong"):
        core("triton", **packed_call(lengths, heads=heads))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cu_seqlens": torch.tensor([1, 3, 7])}, ValueError, "from 0 to time=7, .* from 1 to 7"),
        ({"cu_seqlens": torch.tensor([0, 3, 6])}, ValueError, "from 0 to time=7, .* from 0 to 6"),
        ({"cu_seqlens": torch.tensor([0, 8, 7])}, ValueError, "not decrease, but 7 follows 8"),
        ({"cu_seqlens": torch.tensor([0]), "state": None}, ValueError, "from 0 to 0"),
        ({"cu_seqlens": torch.tensor([0, 7])}, ValueError, "1 sequences, but state holds 2"),
        ({"cu_seqlens": torch.tensor([[0, 3, 7]])}, ValueError, r"cu_seqlens must be \[offsets\]"),
        ({"cu_seqlens": torch.tensor([0.0, 3, 7])}, TypeError, "int32 or int64, got torch.float32"),
        ({"cu_seqlens": [0, 3, 7]}, TypeError, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": torch.tensor([0, 3, 7], device="meta")}, ValueError, "is on meta"),
        (packed_call(()), ValueError, "batch must be 1, got 2"),
        ({"q": None, "k": torch.ones(1, 7, 3, 5)}, ValueError, "v has 4 and k has 3"),
        ({"q": None, "k": torch.ones(1, 7, 8, 5)}, ValueError, "v has 4 and k has 8"),
        ({"q": torch.ones(1, 7, 4, 5)}, ValueError, "q must be .*key_heads=2"),
        ({"beta": torch.ones(1, 7, 2)}, ValueError, "beta must be .* heads=4"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        linear_recurrence(**packed_call((3, 4)) | changes)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_offsets_may_change_in_place(run, mode):
    with mode():
        call = packed_call((3, 4))
        run(**call)
        call["cu_seqlens"][1] = 5
        torch.testing.assert_close(run(**call), each_alone(reference)(**call))
        call["cu_seqlens"][1] = 8
        with pytest.raises(ValueError, match="must not decrease"):
            run(**call)

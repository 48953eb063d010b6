"""The Triton recurrence against the float64 token loop: outputs, final state and gradients."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from memarch.ops import linear_recurrence
from memarch.ops.parity import outputs_and_gradients, relative_error
from memarch.ops.recurrence import reference_recurrence
from tests.kernels.harness import assert_close, assert_matches_reference, run_python

kernel = pytest.importorskip("memarch_kernels.recurrence").linear_recurrence
chunk_size = pytest.importorskip("memarch_kernels.recurrence.launches").chunk_size

FLOAT32, BFLOAT16 = torch.float32, torch.bfloat16
DECAYS, RULES = ("none", "scalar", "channel"), ("plain", "delta", "erase")
SEQUENCES = ("q", "k", "v", "g", "beta", "erase")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def draw(device):
    generator = torch.Generator().manual_seed(0)

    def arguments(decay="scalar", rule="delta", dtype=FLOAT32, *, time=70, **sizes):
        batch, heads, d_k, d_v = ({"batch": 1, "heads": 1, "d_k": 12, "d_v": 20} | sizes).values()
        tokens = (batch, time, heads)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device)

        def uniform(*shape):
            return torch.rand(shape, generator=generator).to(device)

        k = F.normalize(normal(*tokens, d_k), dim=-1)
        gates = {"scalar": -0.1 * uniform(*tokens), "channel": -0.1 * uniform(*tokens, d_k)}
        return {
            "q": normal(*tokens, d_k).to(dtype),
            "k": k.to(dtype),
            "v": normal(*tokens, d_v).to(dtype),
            "g": gates.get(decay),
            "beta": uniform(*tokens).to(dtype) if rule == "delta" else None,
            "erase": (k * uniform(*tokens, d_k)).to(dtype) if rule == "erase" else None,
            "state": normal(batch, heads, d_k, d_v),
            "scale": d_k**-0.5,
        }

    return arguments


def check(arguments, function=kernel):
    assert_matches_reference(function, reference_recurrence, arguments)


def piece(arguments, start, stop):
    given = [name for name in SEQUENCES if arguments[name] is not None]
    return arguments | {name: arguments[name][:, start:stop] for name in given}


@pytest.mark.parametrize("dtype", [BFLOAT16, slow(FLOAT32), slow(torch.float16)], ids=str)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("decay", DECAYS)
def test_every_decay_and_rule(draw, decay, rule, dtype):
    check(draw(decay, rule, dtype))


@pytest.mark.parametrize(("decay", "rule"), [("scalar", "delta"), slow("channel", "erase")])
def test_several_sequences_heads_and_blocks_of_channels(draw, decay, rule):
    check(draw(decay, rule, time=34, batch=2, heads=2, d_k=36, d_v=70))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize(("d_k", "d_v"), [(4, 256), (256, 4), (128, 128), (130, 60)])
@pytest.mark.parametrize(("decay", "rule"), [("scalar", "erase"), ("channel", "delta")])
def test_widths(draw, decay, rule, d_k, d_v, dtype):
    check(draw(decay, rule, dtype, d_k=d_k, d_v=d_v))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize(("d_k", "d_v"), [(4, 256), (256, 4), (128, 128)])
def test_widths_for_one_token(draw, d_k, d_v, dtype):
    # With one head, β's gradient would be a single sum, whose relative error has no bound.
    check(draw("channel", "delta", dtype, time=1, heads=4, d_k=d_k, d_v=d_v))


@pytest.mark.parametrize("dtype", [FLOAT32, slow(BFLOAT16)], ids=str)
@pytest.mark.parametrize(("decay", "rule"), [("scalar", "erase"), slow("channel", "delta")])
def test_a_single_key_channel(draw, decay, rule, dtype):
    arguments = draw(decay, rule, dtype, d_k=1, d_v=3)
    if dtype == BFLOAT16:
        # All keys are parallel. Short ones do not cancel earlier writes, which is tested below.
        arguments["k"] /= 16
    check(arguments)


@pytest.mark.parametrize("dtype", [FLOAT32, slow(BFLOAT16)], ids=str)
@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_lengths_around_one_chunk(draw, dtype, extra):
    check(draw(dtype=dtype, time=chunk_size(12, dtype) + extra) | {"state": None})


@pytest.mark.parametrize(
    ("decay", "rule"), [("none", "plain"), ("scalar", "delta"), ("channel", "erase")]
)
def test_one_token(draw, decay, rule):
    check(draw(decay, rule, time=1, heads=2, d_v=40))


@pytest.mark.parametrize("time", [1, 34])
@pytest.mark.parametrize(("decay", "rule"), [("scalar", "delta"), ("channel", "plain")])
def test_state_only(draw, decay, rule, time):
    check(draw(decay, rule, time=time) | {"q": None})


def test_a_loss_on_the_final_state_alone(draw):
    assert_matches_reference(
        lambda **arguments: kernel(**arguments)[1],
        lambda **arguments: reference_recurrence(**arguments)[1],
        draw(time=34),
    )


@pytest.mark.parametrize("split", [1, 3, 64, 69])
def test_two_pieces_equal_the_whole(draw, split):
    def in_two_pieces(**arguments):
        head, state = kernel(**piece(arguments, 0, split))
        tail, state = kernel(**piece(arguments, split, None) | {"state": state})
        return torch.cat([head, tail], 1), state

    check(draw(), in_two_pieces)


@pytest.mark.parametrize("dtype", [FLOAT32, slow(BFLOAT16)], ids=str)
@pytest.mark.parametrize(
    ("decay", "rule"), [("scalar", "delta"), ("scalar", "erase"), ("channel", "delta")]
)
def test_strong_decay(draw, decay, rule, dtype):
    # float16 could not hold these gradients, which are near e^-30.
    arguments = draw(decay, rule, dtype, time=65)
    check(arguments | {"g": torch.full_like(arguments["g"], -30.0)})


@pytest.mark.parametrize("dtype", [FLOAT32, slow(BFLOAT16)], ids=str)
@pytest.mark.parametrize("decay", ["scalar", "channel"])
def test_weak_gates_after_strong_ones_and_resets(draw, decay, dtype):
    arguments = draw(decay, "erase", dtype, time=40)
    arguments["g"][:, 2:12] = -80.0
    arguments["g"][:, [12, 35]] = -torch.inf
    check(arguments)


def test_a_log_decay_of_zero_is_deltanet(draw):
    arguments = draw(time=512)
    expected = reference_recurrence(**arguments | {"g": None})
    actual = kernel(**arguments | {"g": torch.zeros_like(arguments["g"])})
    for result, reference in zip(actual, expected, strict=True):
        assert_close(result, reference)


def test_a_decay_that_bfloat16_would_round_to_one(draw):
    arguments = draw("channel", "plain", BFLOAT16, time=130)
    g, v = torch.full_like(arguments["g"], -0.001), torch.zeros_like(arguments["v"])
    _, state = kernel(**arguments | {"q": None, "g": g, "v": v})
    assert_close(state, arguments["state"] * g.sum(1).exp()[..., None])


def with_parallel_keys(arguments, spread):
    k = arguments["k"]
    parallel = F.normalize(k[:, :1].float() + spread * k, dim=-1).to(k.dtype)
    return arguments | {"k": parallel, "beta": torch.ones_like(arguments["beta"])}


@pytest.mark.parametrize("spread", [0.0, 0.05])
def test_equal_and_nearly_equal_keys_at_full_strength(draw, spread):
    check(with_parallel_keys(draw("none", time=64), spread))


@pytest.mark.parametrize("dtype", [BFLOAT16, slow(torch.float16)], ids=str)
@pytest.mark.parametrize("time", [64, slow(320)])
def test_equal_keys_in_16_bits_lose_only_one_chunks_roundings(draw, time, dtype):
    # A chunk's 64 writes cancel and their roundings, of up to half an epsilon each, add at random.
    limit = chunk_size(12, dtype) ** 0.5 * torch.finfo(dtype).eps / 2
    arguments = with_parallel_keys(draw("none", dtype=dtype, time=time), 0.05)
    actual, expected = (outputs_and_gradients(f, arguments) for f in (kernel, reference_recurrence))
    for name, value in expected.items():
        assert relative_error(actual[name], value) <= limit, name


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0.0, 0.05])
def test_equal_keys_in_bfloat16_lose_about_as_much_as_in_fla(draw, spread):
    # A read is then a telescoping sum of 64 rounded writes, and both kernels miss `tolerance`.
    pytest.importorskip("fla")
    from memarch.ops.fla import linear_recurrence as fla

    arguments = with_parallel_keys(draw(dtype=BFLOAT16, time=64, d_k=16, d_v=32), spread)
    arguments["g"].zero_()
    expected = outputs_and_gradients(reference_recurrence, arguments)
    ours, theirs = (
        max(map(relative_error, outputs_and_gradients(f, arguments).values(), expected.values()))
        for f in (kernel, fla)
    )
    assert ours <= 2 * theirs < float("inf")


def test_tokens_that_write_nothing_still_have_a_gradient_for_beta(draw):
    arguments = draw(time=20)
    arguments["beta"][:, ::2] = 0
    check(arguments)


def test_later_tokens_do_not_change_earlier_outputs(draw):
    first, second = draw("channel", time=45), draw("channel", time=45)
    for name in ("q", "k", "v", "g", "beta"):
        second[name][:, :37] = first[name][:, :37]
    second["state"] = first["state"]
    assert torch.equal(kernel(**first)[0][:, :37], kernel(**second)[0][:, :37])


@pytest.mark.parametrize("time", [1, 34])
def test_strided_inputs_and_an_expanded_cotangent(draw, time):
    arguments = draw(time=time, batch=2, heads=2)
    fused = torch.cat([arguments[name] for name in "qkv"], -1)
    q, k, _ = fused.split([12, 12, 20], -1)
    views = {
        "q": q,
        "k": k,
        "v": arguments["v"].permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0),
        "g": arguments["g"][:1, :1].expand_as(arguments["g"]),
        "beta": arguments["beta"].mT.contiguous().mT,
        "state": arguments["state"][:1].mT.contiguous().mT.expand_as(arguments["state"]),
    }
    gradients = []
    for function in (kernel, reference_recurrence):
        leaves = {name: view.detach().requires_grad_() for name, view in views.items()}
        function(**arguments | leaves)[0].sum().backward()
        gradients.append(leaves)
    for name in views:
        assert_close(gradients[0][name].grad, gradients[1][name].grad, name=name)


@pytest.mark.parametrize("axis", range(3), ids=["batch", "time", "heads"])
def test_offsets_past_32_bits(draw, device, axis):
    sizes = {"batch": 3 if axis == 0 else 1, "heads": 3 if axis == 2 else 1}
    arguments = draw("none", "plain", BFLOAT16, time=3, d_k=16, **sizes)
    k = arguments["k"]
    strides = list(k.stride())
    strides[axis] = 2**30 + 16  # fits 32 bits, but twice it does not; the gaps are never touched
    far = torch.empty_strided(k.shape, strides, dtype=k.dtype, device=device)
    check(arguments | {"k": far.copy_(k)})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too many programs for the interpreter")
@pytest.mark.parametrize("time", [1, 3])
def test_more_than_65535_sequences(draw, time):
    check(draw(time=time, batch=22_000, heads=3, d_k=4, d_v=4))


@pytest.mark.parametrize("time", [1, 34])
def test_inference_equals_training_and_changes_no_input(draw, time):
    arguments = draw(time=time)
    tensors = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
    copies = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    with torch.inference_mode():
        inferred = kernel(**arguments)
    trained = kernel(**arguments | copies)
    pairs = itertools.chain(
        zip(inferred, trained, strict=True), zip(tensors.values(), copies.values(), strict=True)
    )
    assert all(torch.equal(a, b) for a, b in pairs)


def test_the_public_op_runs_it(draw):
    arguments = draw(time=1)
    o, _ = linear_recurrence(**arguments, backend="triton")
    assert torch.equal(o, kernel(**arguments)[0])


def test_what_it_does_not_cover_is_refused(draw):
    with pytest.raises(NotImplementedError, match="float64"):
        kernel(**draw(dtype=torch.float64))
    with pytest.raises(NotImplementedError, match="d_v is 257"):
        kernel(**draw(d_v=257))


CALL_THROUGH_THE_OP = """
import torch
from memarch.ops import BackendError, linear_recurrence
x = torch.ones(1, 2, 1, 4)
try:
    for g in {gates}:
        linear_recurrence(x, x, x, g=g, beta=x[..., 0], backend="triton")  # checks parity first
    print("ran")
except BackendError as error:
    print(error)
"""


@pytest.mark.parametrize("gates", ["[-x[..., 0]]", slow("[None, -x]")])
def test_float32_runs_under_the_unpatched_interpreter(gates):
    assert run_python("-c", CALL_THROUGH_THE_OP.format(gates=gates), interpret=True) == "ran\n"


@pytest.mark.slow
def test_cpu_tensors_need_the_interpreter():
    printed = run_python("-c", CALL_THROUGH_THE_OP.format(gates="[None]"), interpret=False)
    assert "TRITON_INTERPRET=1" in printed

from functools import partial

import pytest
import torch

from memarch import ops
from memarch.ops.experts import DENSE_UP_TO, EXPERTS
from memarch.ops.parity import Draw
from tests.kernels.harness import assert_matches_reference

each_backend = pytest.mark.parametrize("backend", ["reference", "torch"])
dense_and_grouped = pytest.mark.parametrize("hidden", [1, DENSE_UP_TO])


@each_backend
@dense_and_grouped
@pytest.mark.parametrize("tokens", [2, 40])  # two tokens leave experts empty
def test_matches_mixtral(backend, hidden, tokens):
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    config = mixtral.MixtralConfig(
        hidden_size=16, intermediate_size=hidden, num_local_experts=6, num_attention_heads=8
    )
    config._experts_implementation = "eager"
    block = mixtral.MixtralSparseMoeBlock(config)
    torch.manual_seed(0)
    weights = {name: torch.randn_like(p) / 4 for name, p in block.named_parameters()}

    def theirs(x, weights):
        return torch.func.functional_call(block, weights, x[None])[0]

    def ours(x, weights):
        logits, route = (x @ weights["gate.weight"].T).topk(2)
        w_in, w_out = weights["experts.gate_up_proj"].mT, weights["experts.down_proj"].mT
        return ops.swiglu_experts(
            x, route, logits.softmax(-1), w_in=w_in, w_out=w_out, backend=backend
        )

    assert_matches_reference(ours, theirs, {"x": torch.randn(tokens, 16), "weights": weights})


@pytest.mark.parametrize(("tokens", "chosen"), [(1, 1), (3, 2), (41, 3)])
@pytest.mark.parametrize("d_out", [8, 7], ids=["grouped_mm", "loop"])
def test_groups_of_any_size_and_their_second_derivatives(tokens, chosen, d_out):
    torch.manual_seed(0)
    call = {
        "x": torch.randn(tokens, 4),
        "route": torch.randint(1, 5, (tokens, chosen)),
        "mix": torch.rand(tokens, chosen),
        "w_in": torch.randn(6, 4, 2 * DENSE_UP_TO),
        "w_out": torch.randn(6, DENSE_UP_TO, d_out) / 16,
    }

    def with_gradient(backend, **call):
        y = ops.swiglu_experts(**call, backend=backend)
        return y, *torch.autograd.grad(y.sum(), call["x"], create_graph=True)

    assert_matches_reference(*(partial(with_gradient, b) for b in ("torch", "reference")), call)


def arguments(hidden=4):
    torch.manual_seed(0)
    return {
        "x": torch.randn(5, 6),
        "route": torch.ones(5, 2, dtype=torch.int64),
        "mix": torch.rand(5, 2),
        "w_in": torch.randn(3, 6, 2 * hidden),
        "w_out": torch.randn(3, hidden, 7),
    }


@each_backend
@dense_and_grouped
def test_an_expert_chosen_twice_counts_twice(backend, hidden):
    def by_hand(x, route, mix, w_in, w_out):
        gate, up = x @ w_in[1, :, :hidden], x @ w_in[1, :, hidden:]
        return mix.sum(1, keepdim=True) * (gate * gate.sigmoid() * up) @ w_out[1]

    assert_matches_reference(
        lambda **call: ops.swiglu_experts(**call, backend=backend), by_hand, arguments(hidden)
    )


def test_the_parity_probe_of_a_large_model_is_small_and_laid_out_like_it():
    w_in, w_out = (torch.empty(8, *s, device="meta") for s in [(28680, 4096), (14340, 4096)])
    call = arguments() | {"x": w_in[0], "w_in": w_in.mT, "w_out": w_out}
    probe = EXPERTS.probe(Draw(torch.device("cpu")), call)
    assert sum(x.nbytes for x in probe.values()) < 2**22
    assert EXPERTS.variant(probe) == EXPERTS.variant(call)
    assert probe["w_in"].mT.is_contiguous() and probe["w_out"].shape[1] % 16 == 14340 % 16


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"route": torch.full((5, 2), 3)}, ValueError, "from 0 to 2, got 3"),
        ({"route": torch.full((5, 2), -1)}, ValueError, "from 0 to 2, got -1"),
        ({"route": torch.ones(5, 2)}, TypeError, "route must be integers"),
        ({"route": torch.ones(5, 2).bool()}, TypeError, "route must be integers"),
        ({"mix": torch.ones(5, 3)}, ValueError, "mix must be .*chosen=2"),
        ({"w_in": torch.ones(3, 6, 4)}, ValueError, "needs 8 columns, got 4"),
        ({"w_out": torch.ones(2, 4, 7)}, ValueError, "w_out must be .*experts=3"),
        ({"x": torch.ones(5, 6).bfloat16()}, TypeError, "x is torch.bfloat16"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ops.swiglu_experts(**arguments() | change)

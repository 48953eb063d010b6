"""Shortcuts that save work: that they do, by a count, and that they change nothing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import memarch
from memarch.layers import growing, write_sizes
from memarch.layers.growing import appended
from memarch.layers.registry import BUILT_IN, layer_class
from memarch.layers.state import state_bytes, state_tensors

GROWING = ["attention", "mla", "kv_low_rank", "kv_quant", "forgetting_attention", "moba", "nsa"]


class Copies(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ("cat", "copy_", "clone", "_to_copy"):
            self.numbers += result.numel()
        return result


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float32") for name in GROWING), ("attention", "bfloat16")]
)
@torch.no_grad()
def test_a_growing_cache_copies_in_proportion_to_its_stream(name, dtype, monkeypatch):
    monkeypatch.setattr(growing, "SHORTEST", 1)
    torch.manual_seed(0)
    layer, x = memarch.build(name, 16, state_dtype=dtype).eval(), torch.randn(2, 64 * 64, 16)
    state, copied = None, []
    with Copies() as copies:
        for piece in x.split(64, 1):
            state = layer.write(piece, state)
            copied.append(copies.numbers)
    assert copied[63] < 6 * copied[15]  # copying the cache for each piece makes it 16
    whole = layer.write(x, None)
    assert state_bytes(state) == state_bytes(whole)
    torch.testing.assert_close(layer.read(x[:, :5], state), layer.read(x[:, :5], whole))


def grown(length):
    cache = None
    for piece in torch.arange(2.0 * length).view(2, -1, 1).tensor_split([300, 301], 1):
        cache = appended(cache, piece)
    return cache


def test_two_streams_from_one_cache_do_not_meet():
    cache = grown(310)
    before = cache.clone()
    one, other = (appended(cache, torch.full((2, 3, 1), value)) for value in (-1.0, -2.0))
    assert one.data_ptr() == cache.data_ptr()
    assert torch.equal(cache, before)
    for longer, value in (one, -1), (other, -2):
        assert torch.equal(longer[:, :310], before) and (longer[:, 310:] == value).all()


def test_appending_leaves_a_graph_usable_and_passes_gradients():
    cache, weight = grown(310), torch.ones((), requires_grad=True)
    loss = (cache * weight).sum()
    longer = appended(cache, torch.ones(2, 1, 1))
    (loss + appended(longer, weight.expand(2, 1, 1)).sum()).backward()
    assert weight.grad == cache.sum() + 2


def test_a_cache_from_inference_mode_grows_outside_it():
    with torch.inference_mode():
        cache = grown(310)
    assert torch.equal(appended(cache, cache[:, :2] + 0)[:, 310:], cache[:, :2])


@pytest.mark.parametrize(
    ("name", "options", "most_writes"),
    [
        ("gated_deltanet", {}, 45),
        ("ttt_mlp", {"mini_batch": 4}, 45),
        ("ttt_linear", {"mini_batch": 3}, 140),  # no two neighbours start at one phase
    ],
)
@torch.no_grad()
def test_write_sizes_are_those_of_a_token_loop(name, options, most_writes, monkeypatch):
    torch.manual_seed(0)
    layer, x = memarch.build(name, 16, 8, "torch", **options).double(), torch.randn(3, 133, 16)
    x, write, calls = x.double(), layer.write, []

    def held(state):
        return torch.zeros(()) if state is None else state_tensors(state)[0].flatten(1)

    state, expected = None, []
    for token in x.split(1, 1):
        before, state = held(state), write(token, state)
        expected.append((held(state) - before).norm(dim=-1))
    monkeypatch.setattr(layer, "write", lambda *given: calls.append(1) or write(*given))
    found = write_sizes.write_sizes(layer, x, None, lambda s: s if s is None else held(s))
    torch.testing.assert_close(found["write size"], torch.stack(expected, 1).float())
    assert len(calls) <= most_writes


SIZING_WRITES = [
    name
    for name in BUILT_IN
    if "write_sizes" in layer_class(name).diagnostics.__code__.co_names  # which batches segments
]


@pytest.mark.parametrize("name", SIZING_WRITES)
@torch.no_grad()
def test_each_layers_write_sizes_are_the_same_with_its_segments_side_by_side(name, monkeypatch):
    torch.manual_seed(0)
    layer = memarch.build(name, 16, max(8, layer_class(name).min_size), "torch").double()
    segment = getattr(layer, "chunk", None) or 16  # so that segments start from one layout
    x, rows = torch.randn(2, 3 * segment, 16).double(), torch.randn(9, 16).double()
    ids = torch.randint(9, (*x.shape[:2], 1))
    given = {"context": memarch.Context(ids, lambda h: h @ rows.T)} if name == "ttt_e2e" else {}
    monkeypatch.setattr(write_sizes, "SEGMENT", segment)
    together = layer.diagnostics(x, None, **given)
    monkeypatch.setattr(write_sizes, "MOST_BYTES", 0)
    torch.testing.assert_close(together, layer.diagnostics(x, None, **given))

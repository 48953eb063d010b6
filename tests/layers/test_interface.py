"""Measuring bytes, building layers by name, and what importing memarch costs."""

import sqlite3
from array import array
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import memarch
from memarch.layers import registry
from memarch.layers.recurrent.gated_deltanet import GatedDeltaNet
from tests.kernels.harness import run_python

TOKENS, SIZE, WIDTH = 21, 12, 6
NUMBERS_A_HEAD = {
    "attention": 2 * TOKENS * SIZE,
    "sliding_window": 2 * SIZE * WIDTH,
    "linear_attention": SIZE**2,
    "deltanet": SIZE**2,
    "gated_deltanet": SIZE**2,
    "ttt_linear": SIZE**2 + SIZE,
    "knn": SIZE * (2 * WIDTH + 1),
}


@pytest.mark.parametrize(("state_dtype", "itemsize"), [("float32", 4), ("bfloat16", 2)])
@pytest.mark.parametrize("heads", [1, 2, 4])
@pytest.mark.parametrize("name", NUMBERS_A_HEAD)
def test_measured_bytes_follow_the_cards_formula(name, heads, state_dtype, itemsize):
    layer = memarch.build(name, 16, SIZE, "torch", state_dtype=state_dtype, heads=heads)
    _, state = layer(torch.randn(3, TOKENS, 16))
    assert memarch.state_bytes(state) == heads * NUMBERS_A_HEAD[name] * itemsize


def test_state_bytes_counts_every_leaf_for_one_sequence():
    state = {"a": (torch.zeros(3, 5), None), "b": [torch.zeros(3, 2, dtype=torch.uint8), 7]}
    assert memarch.state_bytes(state) == 5 * 4 + 2 + 8
    assert memarch.state_bytes(torch.zeros(1).expand(3, 10)) == 40
    assert memarch.state_bytes(None) == memarch.state_bytes(()) == 0


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"rate": 0.5}, r"state\['rate'\] is a float"),
        (["fact"], "is a str"),
        ((2**64,), "64-bit"),
        (torch.tensor(1.0), "batch axis"),
        ((torch.zeros(2, 3), torch.zeros(3, 2)), "batch-first"),
    ],
)
def test_state_bytes_refuses_what_it_cannot_measure(state, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        memarch.state_bytes(state)


def test_store_bytes_counts_each_held_tensor_once_and_the_index():
    class Store(memarch.Memory):
        def index_bytes(self):
            return 1000

    store = Store(4, 1)
    store.first = store.tied = nn.Linear(4, 2)
    store.register_buffer("ids", torch.zeros(3, dtype=torch.int64), persistent=False)
    store.loose = [torch.zeros(5, dtype=torch.float16)]
    assert memarch.store_bytes(store) == 10 * 4 + 3 * 8 + 5 * 2 + 1000
    assert memarch.store_bytes(memarch.build("moe", 64, 5)) == 8 * 64 * (3 * 5 + 1) * 4


class Offline(memarch.Memory):
    card = memarch.Card(update="offline")


@dataclass(slots=True)
class Slotted:
    rows: object


def closure_over(rows):
    return lambda index: rows[index]


ROWS = np.ones((100, 4), np.float32)


@pytest.mark.parametrize(
    ("table", "size"),
    [
        (ROWS, 1600),
        ([ROWS, ROWS], 1600),
        (ROWS.tobytes(), 1600),
        (bytearray(1600), 1600),
        (array("f", ROWS.flat), 1600),
        (list(ROWS), 1600),
        (ROWS.tolist(), 3200),
        (np.array(ROWS.tolist(), dtype=object), 3200),
        (dict.fromkeys(range(100), 7), 1600),
        ({(i, i) for i in range(100)}, 1600),
        (deque(["fact"] * 400), 1600),
        (SimpleNamespace(inner=Slotted(torch.ones(400))), 1600),
        (closure_over(ROWS), 1600),
        (partial(np.take, ROWS), 1600),
        (ROWS.take, 1600),
        (torch.eye(80).to_sparse(), 80 * (16 + 4)),
        ({"orders": (2, 3), "activation": torch.tanh, "dtype": torch.float32}, 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_store_bytes_counts_a_table_however_it_is_held(table, size):
    store = Offline(4, 1)
    store.table = table
    assert memarch.store_bytes(store) == size


def test_a_declared_index_is_counted_once_and_an_opaque_one_is_counted_or_refused():
    store = Offline(4, 1)
    store.table, store.index_bytes = ROWS, lambda: 1600
    assert memarch.store_bytes(store) == 1600
    del store.index_bytes
    store.table = sqlite3.connect(":memory:")
    with pytest.raises(ValueError, match=r"self\.table holds a Connection.*index_bytes"):
        memarch.store_bytes(store)
    store.table = pytest.importorskip("faiss").IndexFlatL2(4)
    store.table.add(ROWS)
    assert 1600 < memarch.store_bytes(store) < 2000


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (torch.Tensor.to_sparse, "sparse_coo"),
        (torch.Tensor.to_sparse_csr, "sparse_csr"),
        (lambda t: torch.nested.as_nested_tensor(list(t)), "nested"),
        (lambda t: torch.nested.as_nested_tensor(list(t), layout=torch.jagged), "nested"),
        (lambda t: torch.quantize_per_tensor(t, 1, 0, torch.qint8), "quantised"),
        (lambda t: t.to("meta"), "meta"),
    ],
)
def test_state_bytes_names_a_tensor_that_is_not_dense(change, kind):
    with pytest.raises(TypeError, match=rf"state\[1\] is a {kind} tensor.*dense tensors"):
        memarch.state_bytes((torch.ones(2), change(torch.eye(2))))


class SkipsInit(memarch.Memory):
    def __init__(self, d_model, size):
        nn.Module.__init__(self)


class NeedsOption(memarch.Memory):
    def __init__(self, d_model, size, rank):
        super().__init__(d_model, size)


@pytest.mark.parametrize(
    ("layer", "options", "cause"),
    [
        ("gated_deltnet", {}, "did you mean 'gated_deltanet'"),
        ("knn", {"haeds": 2}, "did you mean 'heads'"),
        ("knn", {"heads": "two"}, "heads must be a number"),
        ("knn", {"heads": 1.5}, "heads must be a whole number"),
        ("knn", {"heads": 0}, "heads must be at least 1"),
        ("knn", {"size": 0}, "size must be at least 1"),
        ("knn", {"size": 2.5}, "size must be a whole number"),
        ("knn", {"d_model": -1}, "d_model must be at least 1"),
        ("knn", {"backend": "cuda"}, "unknown backend 'cuda'"),
        ("knn", {"state_dtype": "int4"}, "unknown state_dtype 'int4'"),
        ("moe", {"experts": 1}, "experts must be at least 2"),
        (nn.Linear, {}, "not a subclass of memarch.Memory"),
        (SkipsInit, {}, r"must call super\(\).__init__"),
        (NeedsOption, {}, "needs a value for its option 'rank'"),
    ],
)
def test_build_names_the_cause(layer, options, cause):
    with pytest.raises(ValueError, match=cause):
        memarch.build(layer, **options)


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(ValueError, match="already uses"):
        registry.register("knn", NeedsOption)


def test_a_card_refuses_an_unknown_value():
    with pytest.raises(ValueError, match="did you mean 'offline'"):
        memarch.Card(update="ofline")


def test_a_new_forward_drops_the_parents_shortcuts():
    class Doubled(GatedDeltaNet):
        def forward(self, x, state=None):
            y, state = super().forward(x, state)
            return 2 * y, state

    layer, x = memarch.build(Doubled, backend="torch"), torch.randn(2, 1, 64)
    torch.testing.assert_close(layer.read(x, None), layer(x)[0])


def test_importing_is_light_and_layers_run_without_triton_or_fla():
    script = """
import sys
import memarch, torch
heavy = {"triton", "fla", "wandb", "transformers", "numba", "pandas"}
print(sorted(heavy & set(sys.modules)))
"""
    without = """
import sys
sys.modules["triton"] = sys.modules["fla"] = None
import memarch, torch
for name in "gated_deltanet", "attention", "knn", "moe":
    memarch.build(name)(torch.randn(2, 5, 64))[0].sum().backward()
print("ran")
"""
    assert run_python("-c", script, interpret=False).strip() == "[]"
    assert run_python("-c", without, interpret=False).strip() == "ran"


class Summing(memarch.Memory):
    def forward(self, x, state=None, *, context):
        self.lengths.append(x.shape[1])
        return x, (x * context.token_ids).sum(1) + (0 if state is None else state)


@pytest.mark.parametrize(
    ("training", "state_dtype", "lengths"),
    [
        (False, torch.float32, [256, 256, 88]),
        (True, torch.float32, [600]),
        (False, torch.bfloat16, [600]),
    ],
)
def test_the_default_write_scores_a_long_stream_in_pieces(training, state_dtype, lengths):
    layer, x = Summing(4, 4), torch.arange(2400.0).view(1, 600, 4) % 7
    layer.lengths, layer.state_dtype, ids = [], state_dtype, torch.arange(600).view(1, 600, 1)
    with torch.set_grad_enabled(training):
        state = layer.write(x, None, context=memarch.Context(ids, nn.Identity()))
    assert torch.equal(state, (x * ids).sum(1)) and layer.lengths == lengths

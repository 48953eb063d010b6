from dataclasses import replace

import pytest
import torch

from memarch.layers.base import Memory
from memarch.layers.state import state_bytes
from memarch.model.embedding import SummedRows
from memarch.model.settings import BackboneSettings
from memarch.tasks.answering import (
    answer_loss,
    predict,
    predict_without_memory,
    remember,
    token_pieces,
)
from memarch.tasks.boundary import cross, pack, unpack
from memarch.tasks.episode import Draw
from memarch.tasks.mad import MadCompression
from memarch.tasks.mqar import MQAR
from memarch.tasks.slices import Persistence
from memarch.tasks.table import Edit
from tests.training import layers
from tests.training.jobs import SHORT, job, rows

DEEP = BackboneSettings(layers=2, conv=4, mlp=True, position="sinusoid")


def episode(batch=3):
    return SHORT.episode(Draw(0, phase=1), batch, SHORT.hardest_cell())


@pytest.mark.parametrize("format", ["events", "tokens"])
def test_a_stream_in_pieces_equals_the_stream_whole(format):
    model, whole = job(format=format, model=DEEP).build_model(8, {}), episode()
    first, *rest = whole.stream.tensor_split([1, 9], dim=1)
    pieces = replace(whole, stream=first, rest=lambda: iter(rest))
    torch.testing.assert_close(predict(model, pieces), predict(model, whole), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("format", ["events", "tokens"])
def test_queries_cannot_see_each_other(format):
    model, asked = job(format=format, model=DEEP).build_model(8, {}), episode()
    state = remember(model, asked)
    together = model.answer(asked.queries, state)
    alone = model.answer(asked.queries[:, 5:6], state)
    torch.testing.assert_close(alone, together[:, 5:6], rtol=1e-4, atol=1e-5)


def test_an_event_query_equals_one_more_position_of_the_stream():
    model, asked = job(model=replace(DEEP, position="none")).build_model(8, {}), episode()
    outputs, _ = model(torch.cat([asked.stream, asked.queries[:, :1]], 1), None)
    expected = model.head(outputs[:, -1])[:, model.first_answer :]
    torch.testing.assert_close(predict(model, asked)[:, 0], expected, rtol=1e-4, atol=1e-5)


def test_the_embedding_has_the_gradient_of_a_plain_lookup():
    table = torch.randn(9, 4, dtype=torch.float64, requires_grad=True)
    ids = Draw(0).integers(9, 20, 5)
    torch.testing.assert_close(SummedRows.apply(ids, table), table[ids].sum(1))
    assert torch.autograd.gradcheck(SummedRows.apply, (ids, table))


def test_tokens_spell_the_key_and_then_the_value():
    model, asked = job(format="tokens").build_model(8, {}), episode()
    [tokens] = token_pieces(model, asked)
    assert torch.equal(tokens[..., 1], asked.stream[..., 1:].flatten(1))
    assert torch.equal(model.query_tokens(asked.queries)[..., 1], asked.queries[..., 1:-1])


def test_answers_within_a_stream_do_not_see_its_future():
    task = MQAR()
    model, asked = job("attention", task).build_model(8, {}), task.episode(Draw(0), 8, {"pairs": 4})
    changed = asked.stream.clone()
    changed[:, 20:] = 1
    before, after = predict(model, asked), predict(model, replace(asked, stream=changed))
    early = asked.positions < 20
    assert early.any() and not torch.allclose(before[~early], after[~early])
    torch.testing.assert_close(before[early], after[early])


@pytest.mark.parametrize("task", [SHORT, MadCompression()])
def test_the_no_memory_control_is_blind_to_the_stream(task):
    model = job("attention", task).build_model(8, {})
    asked = task.episode(Draw(0), 2, task.hardest_cell())
    stream = torch.cat([asked.stream[:, :-8].flip(0), asked.stream[:, -8:]], 1)
    swapped = replace(asked, stream=stream)
    torch.testing.assert_close(
        predict_without_memory(model, swapped), predict_without_memory(model, asked)
    )
    assert not torch.allclose(predict(model, swapped), predict(model, asked))


def test_an_offline_layer_trains_behind_a_frozen_backbone_with_its_balance_loss():
    plan = job("moe", options={"balance": 0.0})
    model, [task] = plan.build_model(4, {}), plan.cells_by_task()
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}
    assert trainable and all(".memory." in name for name in trainable)
    asked = task.episode(Draw(0), 8, {})
    without = answer_loss(model, asked)
    model.memories[0].balance = 1.0
    assert float((answer_loss(model, asked) - without).detach()) >= 2


@pytest.mark.parametrize("format", ["events", "tokens"])
def test_an_index_is_built_counted_and_rebuilt_by_an_edit(format):
    grid = {"asked": ["changed", "untouched"], "edit_steps": [0], "interference": [32]}
    settings = {"grid": grid, "format": format, "model": BackboneSettings(layers=1)}
    for row in rows(layers.Lookup, Edit(), budget=40 * (64 * 4 + 8), **settings):
        assert (row["size"], row["store_bytes"]) == (40, 40 * (64 * 4 + 8))
        assert row["accuracy"] == 1
        assert row["no_memory"] < 0.3


@pytest.mark.parametrize("bits", [16, 8, 4, 2, 1])
def test_lower_precision_is_really_packed(bits):
    tensor = torch.randn(3, 5, 7, generator=torch.Generator().manual_seed(0))
    packed = pack(tensor, bits)
    assert packed.codes.dtype == torch.uint8
    restored = unpack(packed, bits, tensor.shape)
    assert all(len(row.unique()) <= 2**bits for row in restored)
    # No worse than evenly spaced levels across the whole range.
    spacing = (tensor.amax((1, 2)) - tensor.amin((1, 2))) / (2**bits - 1)
    assert ((restored - tensor).square().mean((1, 2)).sqrt() <= spacing / 2).all()

    (crossed, count, ids), size = cross(
        (tensor, 4, torch.ones(3, 2, dtype=torch.int16)), f"{bits}bit"
    )
    assert torch.equal(crossed, restored) and count == 4 and ids.tolist() == [[1, 1]] * 3
    assert size == -(-35 * bits // 8) + 8 + 8 + 4


def test_reset_carries_nothing_and_reload_everything():
    grid = {"boundary": ["carry", "reload", "reset"], "interference": [0]}
    task = Persistence(train_delay=4, train_interference=0, phases=2)
    carry, reload, reset = rows("ttt_linear", task, 150, 32, grid=grid, size=16)
    assert reload["episodes"] == carry["episodes"]
    assert reset["accuracy"] == reset["no_memory"] < carry["accuracy"]
    assert [r["crossed_bytes"] for r in (carry, reload, reset)] == [4 * 16 * 17] * 2 + [0]
    assert carry["dictionary_bytes"] == 18


def test_a_long_delay_streams_in_bounded_pieces():
    model = job().build_model(8, {})
    long = SHORT.episode(Draw(0), 1, {"delay": 65_536, "interference": 0})
    sizes = []
    with torch.no_grad():
        remember(model, long, observe=lambda state: sizes.append(state_bytes(state)))
    assert len(sizes) == 65_536 // 4096 + 1
    assert set(sizes) == {8 * 8 * 4}


def test_consolidation_is_not_shown_the_stream_again():
    class Hindsight(Memory):
        def forward(self, x, state=None, *, context):
            return x, ()

        def consolidate(self, state, *, context):
            return context.token_ids

    [(_, held)] = remember(replace(job(), layer=Hindsight).build_model(1, {}), episode())
    assert held.numel() == 0

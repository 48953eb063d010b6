from unittest.mock import Mock

import pytest
import torch

import memarch
from memarch.errors import UsageError
from memarch.layers import registry
from memarch.model.backbone import Backbone
from memarch.model.settings import BackboneSettings
from memarch.tasks.recall import Recall
from memarch.training.budget import Infeasible, estimate_size, fit_size, forget_fits
from memarch.training.footprint import state_profile
from memarch.training.limits import check_model_fits, check_settings_fit
from memarch.units import format_bytes, parse_budget
from tests.training import layers
from tests.training.jobs import SHORT, job, rows

GIB = 2**30


def fitted(layer, budget, **settings):
    return fit_size(job(layer, budget=budget, **settings), SHORT, {}).size


@pytest.mark.parametrize(
    "text", [4096, "4096", "4KiB", "4kib", "4 KiB", " 4096 B", "0.00390625MiB"]
)
def test_spellings_of_one_budget(text):
    assert parse_budget(text) == 4096
    assert format_bytes(4096) == "4KiB"


@pytest.mark.parametrize("text", ["abc", "", -1, 0, "0.3B", "4KB", "4 KiB extra", True, [1], "1e3"])
def test_bad_budgets_are_refused(text):
    with pytest.raises(UsageError, match="budget"):
        parse_budget(text)


@pytest.mark.parametrize(
    ("layer", "budget", "settings", "size"),
    [
        ("gated_deltanet", 4096, {}, 32),
        ("gated_deltanet", 4095, {}, 31),
        ("gated_deltanet", 4096, {"options": {"heads": 4}}, 16),
        ("gated_deltanet", 2048, {"state_dtype": "bfloat16"}, 32),
        ("gated_deltanet", 8192, {"model": BackboneSettings(layers=2)}, 32),
        ("gated_deltanet", 2 * (4096 + 3 * 64 * 4), {"format": "tokens"}, 32),
        ("gated_deltanet", None, {}, 32),
        ("ttt_linear", 4 * 22 * 23, {}, 22),
        ("ttt_linear", 2 * 4 * 22 * 23 + 8, {"options": {"mini_batch": 16}}, 22),
        ("sliding_window", 1024, {}, 1024 // 48),
        ("sliding_window", 4096, {}, 85),  # longer than the 25 events of any training stream
        ("sliding_window", 2**20, {}, 2**20 // 48),
        ("sliding_window", 48 * 2**24 + 60, {}, 2**24 + 1),
        (layers.Blocks, 4 * 5000, {}, 5000 // 64 * 64),
        (layers.Blocks, 4 * 1000, {"options": {"block": 48}}, 1000 // 48 * 48),
        (layers.Blocks, 2**20, {"options": {"most": 640}}, 640),
        (layers.Chunks, 8 + 4 * 5006, {}, 5000),
        (layers.Padded, 4 * 200, {}, 192),
        (layers.Slots, 8 + 16 * 10, {}, 10),  # the stream ends at a small phase
        (layers.ByEights, 4 * 100, {}, 96),
        (layers.Constant, 4096, {}, 32),
        (layers.Consolidating, 400, {}, 100),
    ],
)
def test_the_largest_size_whose_peak_fits(layer, budget, settings, size):
    assert fitted(layer, budget, **settings) == size


LONG = Recall(train_delay=300, train_interference=8, phases=2)


class Leaking(memarch.Memory):
    """A window of one number a token, beside one number for every 16 tokens of the stream."""

    def forward(self, x, state=None):
        seen = (state[1] if state else 0) + x.shape[1]
        return x, (x.new_zeros(len(x), min(seen, self.size) + seen // 16), seen)


class Late(memarch.Memory):
    """Holds `size` numbers, and twice as many from its 200th token."""

    def forward(self, x, state=None):
        seen = (state[1] if state else 0) + x.shape[1]
        return x, (x.new_zeros(len(x), self.size * (1 + (seen >= 200))), seen)


@pytest.mark.parametrize(
    ("layer", "budget", "size"),
    [
        (Leaking, 8 + 4 * 200, 200 - 317 // 16),
        (Late, 8 + 4 * 200, 100),
        (layers.Slots, 8 + 16 * 10, 10),
        (layers.Consolidating, 400, 100),
        (layers.Blocks, 4 * 5000, 5000 // 64 * 64),
        (layers.Chunks, 8 + 4 * 5006, 5000),
    ],
)
def test_what_the_first_tokens_of_a_stream_hide_still_counts(layer, budget, size):
    assert LONG.length(LONG.hardest_cell()) == 317
    assert fit_size(job(layer, LONG, budget=budget), LONG, {}).size == size


@pytest.mark.parametrize(
    ("layer", "format", "size"),
    [
        ("h2o", "tokens", (2**20 - 2 * 3 * 64 * 4) // (2 * 13 * 4)),
        ("knn", "events", 2**20 // (13 * 4)),
        ("linear_attention", "events", 512),
    ],
)
def test_a_large_budget_is_fitted_with_few_long_streams(layer, format, size, monkeypatch):
    lengths, write = [], Backbone.write

    def counted(model, ids, state, losses=None, start=0):
        if state is None:
            lengths.append(0)
        lengths[-1] += ids.shape[1]
        return write(model, ids, state, losses, start)

    monkeypatch.setattr(Backbone, "write", counted)
    assert estimate_size(job(layer, LONG, budget=2**20, format=format), LONG, {}) == size
    assert max(lengths) <= 4 * 317 and sum(length > 127 for length in lengths) <= 2


@pytest.mark.parametrize(("layer", "budget"), [(Late, 8 + 4 * 200), (layers.Slots, 8 + 16 * 1000)])
def test_a_missed_peak_costs_one_more_pass_token_by_token(layer, budget, monkeypatch):
    passes = Mock(wraps=state_profile)
    monkeypatch.setattr("memarch.training.budget.state_profile", passes)
    forget_fits()
    fit_size(job(layer, LONG, budget=budget), LONG, {})
    assert passes.call_count == 2


@pytest.mark.parametrize(("layer", "settings"), [("attention", {}), ("deltanet", {"size": 16})])
def test_too_small_a_budget_is_infeasible(layer, settings):
    with pytest.raises(Infeasible, match="over the budget"):
        fitted(layer, 512, **settings)
    [row] = rows(layer, budget=512, **settings)
    assert row["status"] == "infeasible"
    assert "accuracy" not in row


def test_a_growing_state_is_infeasible_only_where_it_outgrows_the_budget():
    near, far = rows("attention", budget=4096, grid={"delay": [8, 64], "interference": [0]})
    assert (near["status"], near["extrapolated"], near["size"]) == ("ok", False, 20)
    assert near["state_bytes"] == (1 + 8 + 8) * 2 * 20 * 4
    assert (far["status"], far["extrapolated"]) == ("infeasible", True)
    assert "accuracy" not in far


def test_a_state_wider_than_the_backbone_is_flagged():
    assert "wider_than_backbone" in rows("linear_attention", budget=4 * 65**2)[0]["flags"]
    assert "wider_than_backbone" not in rows("linear_attention", budget=4 * 64**2)[0]["flags"]
    assert "wider_than_backbone" not in rows("knn", size=128)[0]["flags"]


@pytest.mark.parametrize(
    "settings", [{"budget": 4 * GIB}, {"size": 100_000}, {"train": {"batch": 2**20}}]
)
def test_what_cannot_fit_in_memory_is_refused_with_an_estimate(settings):
    with pytest.raises(UsageError, match=r"needs about [\d.e+]+GiB .* has 8GiB"):
        check_settings_fit(job(**settings), SHORT, 8 * GIB)


def test_a_delay_that_a_growing_cache_cannot_hold_is_refused():
    grid = {"delay": [2**24], "interference": [0]}
    with pytest.raises(UsageError, match="lower delay"):
        check_model_fits(job("attention", grid=grid), SHORT, 32, {}, 8 * GIB)
    check_model_fits(job("deltanet", Recall(), grid=grid), Recall(), 32, {}, 8 * GIB)


def test_a_layer_that_uses_torch_func_passes_the_memory_estimate(monkeypatch):
    class Functional(memarch.Memory):
        def __init__(self, d_model, size):
            super().__init__(d_model, size)
            self.gain = torch.nn.Parameter(torch.ones(d_model))

        def forward(self, x, state=None):
            return torch.func.grad(lambda h: (self.gain * h).square().sum())(x), ()

    monkeypatch.setitem(registry.registered, "functional", Functional)
    plan = job("functional")
    check_model_fits(plan, plan.task, 4, {}, 2**30)
    with pytest.raises(UsageError, match="memory"):
        check_model_fits(plan, plan.task, 4, {}, 1)


def test_a_window_longer_than_any_training_stream_holds_a_long_delay():
    grid = {"delay": [1500], "interference": [0]}
    [row] = rows("sliding_window", budget=2**16, episodes=2, grid=grid)
    assert (row["status"], row["state_bytes"]) == ("ok", 2**16 // 48 * 48)

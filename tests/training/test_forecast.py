"""What is said of a job beforehand, against what the job then does."""

import random
from dataclasses import replace

import pytest
import torch

from memarch.tasks.forgetting import Forgetting
from memarch.tasks.recall import Recall
from memarch.training import forecast as module
from memarch.training.forecast import forecast
from memarch.training.runner import run_job
from memarch.training.settings import SearchSettings
from tests.training.jobs import CPU, job, untimed
from tests.training.layers import Constant


class Ticking(Constant):
    """Keeps a clock of its own: a tick for each token, and three if it is trained on."""

    ticks = 0.0

    def forward(self, x, state=None):
        Ticking.ticks += 1e-4 * len(x) * x.shape[1] * (3 if torch.is_grad_enabled() else 1)
        return super().forward(x, state)


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        ("gated_deltanet", {"budget": 1024}),
        ("head_hybrid", {"budget": 2048}),
        ("attention", {"budget": None}),
        ("moe", {"budget": 2**15, "task": Recall(), "grid": {"delay": [0], "interference": [8]}}),
    ],
)
def test_size_bytes_and_parameters_are_those_of_the_job(layer, settings):
    setup = job(layer, **{"grid": {"delay": [8], "interference": [8]}} | settings)
    found, [row] = forecast(setup, CPU), run_job(setup, CPU).rows
    held = row["store_bytes"] or row["state_bytes"]
    assert (found.size, found.bytes, found.parameters) == (row["size"], held, row["parameters"])
    assert found.seconds is None  # three steps are not worth timing


def test_a_job_that_trains_nothing_says_so():
    assert forecast(job("attention", budget=64), CPU) == "infeasible"
    assert forecast(job("h2o", format="events"), CPU) == "not_applicable"


def test_a_job_for_another_machine_is_sized_but_not_timed():
    found = forecast(job(steps=100, budget=1024), None)
    assert (found.size, found.seconds) == (16, None)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 60},
        {"grid": {"delay": [0, 4000], "interference": [0, 8]}},
        {"search": SearchSettings(lr=[0.01, 0.02])},
        {"search": SearchSettings(lr=[0.01, 0.02], pilot=10)},
        {"format": "tokens", "grid": {"delay": [0, 2000], "interference": [0]}},
        {"task": Forgetting(train_delay=16), "grid": {"delay": [1, 3000], "interference": [0, 1]}},
    ],
    ids=["training", "scoring", "search", "pilot", "tokens", "one pass"],
)
def test_the_time_follows_the_work_that_the_job_does(settings, monkeypatch):
    monkeypatch.setattr(module, "perf_counter", lambda: Ticking.ticks)
    # As is usual, the pilots choose something other than the default.
    monkeypatch.setattr("memarch.training.search._score", lambda candidate, *_: candidate.rate)
    setup = job(Ticking, **{"steps": 20, "size": 4, "train": {"ramp": False}} | settings)
    found, Ticking.ticks = forecast(setup, CPU), 0.0
    assert {row["status"] for row in run_job(setup, CPU).rows} == {"ok"}
    assert found.seconds + found.pilot_seconds == pytest.approx(Ticking.ticks, rel=0.2)


def test_a_forecast_changes_no_score_and_no_generator():
    setup = replace(job("gla", steps=20, size=8, train={"batch": 2}), backend="torch")
    [before] = run_job(setup, CPU).rows
    generators = torch.get_rng_state().tolist(), random.getstate()
    assert forecast(setup, CPU).seconds > 0
    assert (torch.get_rng_state().tolist(), random.getstate()) == generators
    assert untimed(run_job(setup, CPU).rows[0]) == untimed(before)

"""What another Hydra sweeper is handed back."""

import json
from dataclasses import replace
from enum import Enum
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from benchmarks.synthetic_records import made_up_record
from memarch.errors import UsageError
from memarch.results.validation import validation_accuracy
from memarch.sweep import hydra_launch
from memarch.sweep.runner import JobsFailed, Sweep
from tests.results.making import ONE_CELL, flat

Direction = Enum("Direction", "minimize maximize")


@pytest.mark.parametrize(
    ("sweeper", "minimised"),
    [
        ({"direction": Direction.minimize}, True),  # Optuna's default
        ({"direction": "maximize"}, False),
        ({"optim": {"maximize": False}}, True),
        ({"ax_config": {"experiment": {"minimize": False}}}, False),
        ({"max_batch_size": None}, None),
    ],
)
def test_the_sweepers_own_direction_is_read(sweeper, minimised):
    assert hydra_launch.minimises(OmegaConf.create(sweeper)) is minimised


@pytest.mark.parametrize(
    ("test_score", "accuracy"),
    [(0.1, 0.8), (0.9, 0.8), ("diverged", 0), ("failed_to_learn", 0), ("infeasible", 0)],
)
def test_the_objective_is_validation_and_never_nan(monkeypatch, test_score, accuracy):
    record = flat(test_score, grid=ONE_CELL)  # its last validation accuracy is 0.8
    sweep = Sweep({"job": [record]}, ["it went wrong"] * (accuracy == 0))
    monkeypatch.setattr(hydra_launch, "run_jobs", lambda *arguments: sweep)
    config = OmegaConf.create({"kind": "layer"})
    assert hydra_launch.objective(config, minimised=False) == accuracy
    assert hydra_launch.objective(config, minimised=True) == 1 - accuracy


def test_a_cell_with_no_score_cannot_help():
    def row(cell):
        return {"status": "infeasible"} if cell["delay"] == 256 else {}

    assert validation_accuracy([made_up_record(row=row, episodes=2)]) == pytest.approx(0.8 * 0.8)
    assert validation_accuracy([replace(flat(0.5), trainings=[])]) is None


def test_a_crash_and_a_search_on_test_scores_are_errors(monkeypatch):
    sweep = Sweep({"job": [flat("failed")]}, ["it crashed"])
    monkeypatch.setattr(hydra_launch, "run_jobs", lambda *arguments: sweep)
    with pytest.raises(JobsFailed, match="it crashed"):
        hydra_launch.objective(OmegaConf.create({"kind": "layer"}), minimised=True)
    with pytest.raises(UsageError, match="only test scores"):
        hydra_launch.objective(OmegaConf.create({"kind": "pretrained"}), minimised=True)
    with pytest.raises(UsageError, match="one objective"):
        hydra_launch.minimises(OmegaConf.create({"direction": ["minimize", "maximize"]}))


@pytest.mark.slow
def test_optuna_finds_the_best_validation_past_a_nan(run):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    result = run("-m", *search, "train.lr=choice(1e30,1e-9,0.01)", "train.steps=60")
    assert result.code == 0, result.err
    records = [json.loads(path.read_text()) for path in Path("results/jobs").glob("*.json")]
    jobs = {record["config"]["train"]["lr"]: record for record in records}
    assert jobs[1e30]["rows"][0]["status"] == "diverged"
    best = OmegaConf.load("results/optimization_results.yaml")
    assert best.best_params["train.lr"] == 0.01
    assert best.best_value == 1 - jobs[0.01]["trainings"][0]["validation"][-1][1]

"""Which of our figures should predict which table. This was fixed before any of its jobs ran."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.agreement.published import Model, layer_of, tables
from memarch.tasks import headlines
from memarch.tasks.registry import task_class
from memarch.tasks.scale import USUAL_BUDGET, scale_of

AIM = 0.85
"""Of the clearly separated pairs in the headline."""
SEEDS = (0, 1, 2)

CLEAR_GAP = {
    # Two papers' scores for the same 1.3B RetNet are 1.95 apart (2409.07146 and 2502.13685), and
    # two trainings of MoM at 340M are 0.6 apart.
    "real text": 2.0,
    # Needles are far noisier. In text, Mamba-3's MIMO leads its SISO by 8 points in 2605.22791, and
    # trails it by 4 in 2603.15569.
    "needle in filler": 10.0,
    "needle in text": 10.0,
    # A model solves it or is at chance.
    "parity": 50.0,
}
"""Two models are clearly separated if their published scores are this many points apart.

Our own scores have no say in it, so a pair that we cannot tell apart still counts.
"""

Rows = Sequence[Mapping[str, Any]]


def mean_accuracy(rows: Rows) -> float:
    return fmean(row["accuracy"] for row in rows if row.get("ranked", True))


def without_interference(rows: Rows) -> float:
    return fmean(row["accuracy"] for row in rows if row["interference"] == 0)


def capacity(rows: Rows) -> float:
    return headlines.capacity(rows)["capacity"]


class Prediction(NamedTuple):
    measure: str
    task: str
    figure: Callable[[Rows], float]

    def __str__(self) -> str:
        return f"{self.measure}, from {self.task} ({self.figure.__name__.replace('_', ' ')})"


HEADLINE = [
    # Both ask what followed a phrase earlier in a document, among skewed and recurring words.
    Prediction("real text", "real_text", mean_accuracy),
    # A needle is written once, and essays or other needles then compete for the state. The tables
    # are averaged over length, and this over Δ.
    Prediction("needle in text", "forgetting", without_interference),
    # One repeated sentence can be ignored, as our filler can. Delays past the training range count
    # here, though they rank nothing elsewhere, since the tables too go past theirs.
    Prediction("needle in filler", "recall", without_interference),
]
"""The tables of pretrained models, each with the one task that should predict it."""
STATED = [*HEADLINE, Prediction("parity", "state_tracking", mean_accuracy)]
CROSSED = [
    Prediction("real text", "forgetting", mean_accuracy),
    Prediction("real text", "recall", capacity),
]
"""How our other leaderboards fare on the real-text tables. Neither may replace the headline."""
PARTS = {"stated": STATED, "crossed": CROSSED}


class Job(NamedTuple):
    """Run once for each seed."""

    task: str
    model: str
    budget: int | None

    @staticmethod
    def of(prediction: Prediction, model: Model) -> "Job":
        return Job(prediction.task, model.name, model.budget)

    @property
    def settings(self) -> dict[str, Any]:
        """Backbone and training range follow the budget, so all are held at those of 4 KiB."""
        if self.budget in (USUAL_BUDGET, None):
            return {}  # it has them already, and stays a default job that any sweep may have run
        return task_class(self.task).for_budget(scale_of(USUAL_BUDGET), {})

    @property
    def is_plain(self) -> bool:
        return self.budget in (USUAL_BUDGET, None) and len(layer_of(self.model)) == 1


def jobs_for(predictions: Sequence[Prediction]) -> list[Job]:
    needed = (
        Job.of(prediction, model)
        for prediction in predictions
        for table in tables()
        if table.measure == prediction.measure
        for model in table.models
    )
    return list(dict.fromkeys(needed))

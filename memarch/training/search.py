"""Choosing the learning rate and the shape on validation episodes, never on test episodes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from memarch.digests import digest
from memarch.model.backbone import Backbone
from memarch.tasks.base import Task
from memarch.training.budget import Fit, Infeasible, fit_size, wider_than_backbone
from memarch.training.setup import Setup, Shape
from memarch.training.sharing import divided
from memarch.training.trainer import Training, train

EDGE_MARGIN = 0.005
"""The best rate counts as at the grid's edge only if it beats its neighbour by this much."""
ABOVE_CHANCE = 0.02
"""Pilots within this of chance have not begun to learn, so they count as tied."""


@dataclass(frozen=True)
class Candidate:
    shape: Shape
    rate: float
    fit: Fit
    training: Training

    def summary(self) -> dict[str, Any]:
        return {
            "shape": dict(self.shape),
            "lr": self.rate,
            "size": self.fit.size,
            "validation": self.training.accuracy,
        }


@dataclass(frozen=True)
class Selection:
    model: Backbone
    best: Candidate
    candidates: list[Candidate]

    def flags(self) -> list[str]:
        raised = {
            "still_improving": self.best.training.still_improving,
            "never_climbed": self.best.training.never_climbed,
            "lr_at_edge": self._rate_at_edge(),
            "wider_than_backbone": any(map(wider_than_backbone, self.model.memories.modules())),
        }
        return [name for name, is_raised in raised.items() if is_raised]

    def _rate_at_edge(self) -> bool:
        line = sorted((c.rate, _score(c)) for c in self.candidates if c.shape == self.best.shape)
        ends = (line[:2], line[:-3:-1]) if len(line) > 1 else ()
        return any(
            rate == self.best.rate and end - inner > EDGE_MARGIN for (rate, end), (_, inner) in ends
        )


class Checkpoints(NamedTuple):
    """Where a job's models are kept, and those of the pilot runs that it shares with others."""

    own: Path | None = None
    pilots: Path | None = None

    def pilots_lock(self) -> contextlib.AbstractContextManager[object]:
        """A second seed's worker waits here, and then finds the pilots trained."""
        if self.pilots is None:
            return contextlib.nullcontext()
        self.pilots.mkdir(parents=True, exist_ok=True)
        return FileLock(self.pilots / ".lock")


def select(
    setup: Setup,
    task: Task,
    device: torch.device,
    checkpoints: Checkpoints,
    report: Callable[[float], None] = lambda share: None,
) -> Selection:
    """The model to score. Ties go to the first candidate."""
    fits, rates = [*fitting_shapes(setup, task)], sorted(set(setup.search.lr or [setup.train.lr]))
    if not setup.search.pilot:
        trials = _Trials(setup, task, device, checkpoints.own, report, len(fits) * len(rates))
        for (shape, fit), rate in itertools.product(fits, rates):
            trials.run(shape, fit, rate)
        return Selection(trials.model, trials.best, trials.candidates)

    pilot = replace(setup, seed=0, train=replace(setup.train, steps=setup.search.pilot))
    pilot_task = dict(zip(setup.cells_by_task(), pilot.cells_by_task(), strict=True))[task]
    floor = pilot_task.chance() + ABOVE_CHANCE
    trials = _Trials(pilot, pilot_task, device, checkpoints.pilots, tied_below=floor)
    middle = rates.pop((len(rates) - 1) // 2)
    with checkpoints.pilots_lock():
        for shape, fit in fits:
            trials.run(shape, fit, middle)
        for rate in rates:
            trials.run(trials.best.shape, trials.best.fit, rate)
    # Short runs favour whatever starts quickly, which can end far behind the default.
    default, winner = trials.candidates[0], trials.best
    finalists = [default] if winner is default else [default, winner]
    final = _Trials(setup, task, device, checkpoints.own, report, len(finalists))
    for finalist in finalists:
        final.run(finalist.shape, finalist.fit, finalist.rate)
    return Selection(final.model, final.best, trials.candidates)


@dataclass
class _Trials:
    """Trains candidates one at a time, and keeps only the best model."""

    setup: Setup
    task: Task
    device: torch.device
    checkpoints: Path | None
    report: Callable[[float], None] = lambda share: None
    planned: int = 1
    tied_below: float = 0.0
    candidates: list[Candidate] = field(default_factory=list)
    model: Backbone = field(init=False)

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda candidate: _score(candidate, self.tied_below))

    def run(self, shape: Shape, fit: Fit, rate: float) -> None:
        def report_share(share: float) -> None:
            self.report((len(self.candidates) + share) / self.planned)

        setup, task = self.setup, self.task
        model = setup.build_model(fit.size, shape)
        path = self.checkpoints and self.checkpoints / checkpoint_name(setup, task, shape, rate)
        training = train(
            model,
            setup,
            task,
            rate,
            self.device,
            path,
            report_share,
            fresh=partial(setup.build_model, fit.size, shape, None),
        )
        self.candidates.append(Candidate(shape, rate, fit, training))
        if self.best is self.candidates[-1]:
            self.model = model


def fitting_shapes(setup: Setup, task: Task) -> Iterator[tuple[Shape, Fit]]:
    """Raises the first refusal if none fits."""
    shapes, refusals = setup.candidate_shapes(), []
    for shape in shapes:
        try:
            shape = divided(setup, task, shape)
            yield shape, fit_size(setup, task, shape)
        except Infeasible as refusal:
            refusals.append(refusal)
    if len(refusals) == len(shapes):
        raise refusals[0]


def _score(candidate: Candidate, least: float = 0.0) -> float:
    accuracy = candidate.training.accuracy
    return -1.0 if accuracy is None else max(accuracy, least)


def checkpoint_name(setup: Setup, task: Task, shape: Shape, rate: float) -> str:
    """Saved models are found by this name, so a task's `repr` must stay as it is."""
    return f"{digest(repr(task), {**setup.options, **shape}, rate, length=12)}.safetensors"

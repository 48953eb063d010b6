"""The one trainer: a fixed number of steps, resumable, and judged on validation episodes."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from memarch.model.backbone import Backbone
from memarch.ops.dispatch import record_backends
from memarch.tasks.answering import predict
from memarch.tasks.base import Objective, Task
from memarch.tasks.episode import derive_seed
from memarch.training.checkpoint import load_checkpoint, save_checkpoint
from memarch.training.generators import restore_random_states, seed_generators
from memarch.training.graphs import GraphedStepper, recorder_for
from memarch.training.ramp import CHECK_BATCH, CHECK_STEPS, Ramp
from memarch.training.setup import Setup
from memarch.training.step import Stepper, one_cycle

CURVE_POINTS = 30
VALIDATION_BATCHES = 16
VALIDATION_BATCH = 16
RELOAD_TOLERANCE = 0.1
"""How far a reloaded model's accuracy may move, since another device draws other episodes."""
STILL_IMPROVING = 0.02
"""A run is flagged if its last third adds more validation accuracy than this."""


@dataclass
class Training:
    step: int = 0
    seconds: float = 0.0
    diverged: bool = False
    losses: list[tuple[int, float]] = field(default_factory=list)
    """(step, mean loss since the point before)."""
    validation: list[tuple[int, float]] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    rungs: int = 0
    """How many easier tasks come before the task itself."""
    reached: list[int] = field(default_factory=list)
    """The step at which each of them was left."""
    restarts: int = 0
    graphs: dict[str, int] = field(default_factory=lambda: {"captures": 0, "replays": 0})

    @property
    def never_climbed(self) -> bool:
        """It did not get to train on the task itself."""
        return len(self.reached) < self.rungs or self.reached[-1:] == [self.step]

    @property
    def accuracy(self) -> float | None:
        return None if self.diverged or not self.validation else self.validation[-1][1]

    @property
    def still_improving(self) -> bool:
        last = [accuracy for _, accuracy in self.validation[-2:]]
        return len(last) == 2 and last[1] - last[0] > STILL_IMPROVING


watcher: ContextVar[Callable[[Training], None]] = ContextVar("watcher", default=lambda run: None)
"""Is shown each training as its curves grow."""


def train(
    model: Backbone,
    setup: Setup,
    task: Task,
    rate: float,
    device: torch.device,
    checkpoint: Path | None = None,
    report: Callable[[float], None] = lambda share: None,
    objective: Objective | None = None,
    fresh: Callable[[int], Backbone] | None = None,
) -> Training:
    """Train in place. With a checkpoint, a killed run continues to exactly the same weights.

    `fresh` builds the model of each restart. Without it the model is taken as trained already,
    and there is no ramp.
    """
    model.to(device)
    steps = setup.train.steps if any(p.requires_grad for p in model.parameters()) else 0
    task.prepare_model(model)
    seed_generators(derive_seed("dropout", setup.seed), device)
    saved = load_checkpoint(checkpoint) if checkpoint else None
    stages = [*(task.rungs() if fresh and setup.train.ramp and steps else ()), task]
    run, ramp = Training(rungs=len(stages) - 1), Ramp(len(stages) - 1, steps)
    if saved:
        run = Training(**saved.progress)
        if fresh and run.restarts:
            _renew(model, fresh(run.restarts))
        model.load_state_dict(saved.weights)
        restore_random_states(saved.random_states, device)

    if run.step < steps and not run.diverged:
        loss = objective or partial(task.training_loss, model)
        stepper = _stepper(model, setup, loss, run)
        for index, moments in saved.moments.items() if saved else ():
            stepper.moments[index] = {name: t.to(device) for name, t in moments.items()}
        validate_at = {2 * steps // 3, steps} - {0}
        stops = {math.ceil(steps * (n + 1) / CURVE_POINTS) for n in range(CURVE_POINTS)}
        stops |= validate_at | set(range(100, steps, 100))
        last_save = time.monotonic()
        while run.step < steps and not run.diverged:
            stage, stop = stages[len(run.reached)], min(s for s in stops if s > run.step)
            if stage is not task:
                stop = min(stop, (run.step // CHECK_STEPS + 1) * CHECK_STEPS)
            _advance(run, stop, stepper, setup, stage, rate)
            if run.diverged:
                break
            if stage is not task and stop % CHECK_STEPS == 0:
                if ramp.climbs(_mastery(model, stage, setup.seed, stop), run.reached, stop):
                    run.reached.append(stop)
                elif fresh and ramp.restarts(run.reached, stop, run.restarts):
                    run = Training(seconds=run.seconds, rungs=run.rungs, restarts=run.restarts + 1)
                    _renew(model, fresh(run.restarts))
                    stepper = _stepper(model, setup, loss, run)
            if run.step in validate_at:
                run.validation.append((stop, validate(model, task, setup.seed, device)))
            due = time.monotonic() - last_save >= setup.train.checkpoint_seconds
            if checkpoint and due and run.step < steps:
                save_checkpoint(checkpoint, model, stepper.moments, asdict(run))
                last_save = time.monotonic()
            report(run.step / steps)
            watcher.get()(run)
    elif saved:
        if run.accuracy is not None:
            again = validate(model, task, setup.seed, device)
            if abs(again - run.accuracy) > RELOAD_TOLERANCE:
                raise RuntimeError(
                    f"the model scored {run.accuracy:.2f} when saved and {again:.2f} reloaded from "
                    f"{checkpoint}; keep every tensor that it learns or draws in a parameter or a "
                    "buffer, and delete that file"
                )
        return run
    else:
        run.validation.append((0, validate(model, task, setup.seed, device)))
    if checkpoint:
        save_checkpoint(checkpoint, model, (), asdict(run))
    return run


@torch.no_grad()
def validate(model: Backbone, task: Task, seed: int, device: torch.device) -> float:
    """Accuracy on fresh episodes from the training range, the same for every layer."""
    model.eval()
    task.prepare_model(model)
    scores = []
    for index in range(VALIDATION_BATCHES):
        episode = task.training_episode("validation", seed, index, VALIDATION_BATCH, device)
        scores.append(episode.mean(predict(model, episode).argmax(-1) == episode.answers).mean())
    return float(torch.stack(scores).mean())


@torch.no_grad()
def _mastery(model: Backbone, rung: Task, seed: int, step: int) -> float:
    episode = rung.training_episode("ramp", seed, step, CHECK_BATCH, model.eval().device)
    return float(episode.mean(predict(model, episode).argmax(-1) == episode.answers).mean())


def _stepper(model: Backbone, setup: Setup, loss: Objective, run: Training) -> Stepper:
    if setup.train.cuda_graph and (recorder := recorder_for(model.device)):
        return GraphedStepper(model, setup.train, loss, recorder, run.graphs)
    return Stepper(model, setup.train, model.device, loss)


def _renew(model: Backbone, fresh: Backbone) -> None:
    """In place, as the caller holds the model. A layer may draw more than its weights."""
    vars(model).update(vars(fresh.to(model.device)))


def _advance(
    run: Training, stop: int, stepper: Stepper, setup: Setup, task: Task, rate: float
) -> None:
    """Train up to `stop`. Reading the loss at the end is the only wait for the device."""
    started, losses, batch = time.perf_counter(), [], setup.train.batch
    stepper.begin()
    with record_backends() as ran:
        for step in range(run.step, stop):
            index = step % (setup.train.examples // batch) if setup.train.examples else step
            episode = task.training_episode("train", setup.seed, index, batch, stepper.rate.device)
            share = one_cycle(step, setup.train.steps, setup.train.decay)
            losses.append(stepper(episode, rate * share))
    loss = float(torch.stack(losses).mean())
    weights = torch.stack([p.detach().norm() for p in stepper.parameters])
    run.diverged = not (math.isfinite(loss) and bool(weights.isfinite().all()))
    if not run.diverged:
        run.losses.append((stop, loss))
    run.step, run.backends = stop, sorted({*run.backends, *ran})
    run.seconds += time.perf_counter() - started


@dataclass(frozen=True)
class FurtherTraining:
    """The `Trainer` that a task's `adapt` is handed."""

    setup: Setup
    rate: float
    device: torch.device

    @property
    def seed(self) -> int:
        return self.setup.seed

    def train(
        self, model: Backbone, task: Task, steps: int, seed: int, loss: Objective | None = None
    ) -> bool:
        setup = replace(self.setup, seed=seed, train=replace(self.setup.train, steps=steps))
        return not train(model, setup, task, self.rate, self.device, objective=loss).diverged

    def validate(self, model: Backbone, task: Task) -> float:
        return validate(model, task, self.seed, self.device)

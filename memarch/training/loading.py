"""A finished job's trained model, from its checkpoint."""

from pathlib import Path
from typing import Any

from memarch.errors import UsageError, unknown
from memarch.model.backbone import Backbone
from memarch.tasks.base import Task
from memarch.training.checkpoint import read_checkpoint
from memarch.training.generators import keeping_random_state
from memarch.training.search import checkpoint_name
from memarch.training.setup import Setup

Entry = dict[str, Any]
"""One of a record's `trainings`."""


def trained_model(
    setup: Setup, folder: Path, trainings: list[Entry], cell: dict[str, Any]
) -> Backbone:
    """In eval mode on the CPU. `cell` has axis values that choose among a job's several models."""
    task = _chosen_task(setup, cell)
    entry = _entries_by_task(setup, folder, trainings).get(task)
    if entry is None:
        raise UsageError("no model was trained here; the job's rows give the status and reason")
    path = folder / checkpoint_name(setup, task, entry["shape"], entry["lr"])
    if not path.is_file():
        raise UsageError(f"the checkpoint {path} is missing; run the job again with force=true")
    saved = read_checkpoint(path)
    if saved.progress["diverged"]:
        raise UsageError(f"training diverged by step {saved.progress['step']}, in {path}")
    if saved.moments or saved.progress["step"] != entry["step"]:
        raise UsageError(
            f"{path} is unfinished, at step {saved.progress['step']} of {entry['step']}"
        )
    with keeping_random_state():
        model = setup.build_model(
            entry["size"], entry["shape"], "auto", entry.get("restarts", 0)
        ).cpu()
        task.prepare_model(model)  # an index gives its buffers their shapes
        try:
            model.load_state_dict(saved.weights)
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise UsageError(f"{path} does not fit the layer as it is now: {cause}") from error
        task.prepare_model(model.eval())  # and depends on the weights
    return model


def _chosen_task(setup: Setup, cell: dict[str, Any]) -> Task:
    groups, cells, task = setup.cells_by_task(), setup.cells(), setup.layer_task
    axes = {axis: list(dict.fromkeys(each[axis] for each in cells)) for axis in cells[0]}
    for axis, value in cell.items():
        if axis not in axes:
            raise unknown("axis", axis, axes)
        if value not in axes[axis]:
            raise UsageError(f"the job has no {axis}={value!r}; choose from {axes[axis]}")
        if axis in task.scoring_axes and type(task).adapt is not Task.adapt:
            raise UsageError(f"only the model from before {axis} acts is saved; leave {axis} out")
    matching = [t for t, own in groups.items() if any(cell.items() <= c.items() for c in own)]
    if len(matching) > 1:
        choices = (
            f"{axis}= one of {values}"
            for axis, values in axes.items()
            if len({frozenset(c[axis] for c in groups[t]) for t in matching}) > 1
        )
        raise UsageError(f"the job trained {len(matching)} models; give {' and '.join(choices)}")
    return matching[0]


def _entries_by_task(setup: Setup, folder: Path, trainings: list[Entry]) -> dict[Task, Entry]:
    """`trainings` has no entry for a task that was infeasible or failed."""
    tasks = list(setup.cells_by_task())
    if len(trainings) == len(tasks):
        return dict(zip(tasks, trainings, strict=True))

    def name(task: Task, entry: Entry) -> str:
        return checkpoint_name(setup, task, entry["shape"], entry["lr"])

    if all("checkpoint" in entry for entry in trainings):
        return {t: e for t in tasks for e in trainings if e["checkpoint"] == name(t, e)}
    # The earliest records name no checkpoints. Their entries are those of the tasks with a file.
    tasks = [t for t in tasks if any((folder / name(t, e)).is_file() for e in trainings)]
    if len(tasks) != len(trainings):
        raise UsageError(
            f"a checkpoint is missing from {folder}; run the job again with force=true"
        )
    return dict(zip(tasks, trainings, strict=True))

"""Count a job's captures and replays without a card: python -m benchmarks.replay "layer=knn".

A tape stands in for each CUDA graph. Like a graph, it repeats the recorded ops on the same memory
and runs none of the layer's Python. It sees only PyTorch's ops, so jobs take `backend=torch`.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.dry_run import OpCounter, dry_run
from memarch.sweep.compose import composing
from memarch.sweep.kinds.layer import LayerJob
from memarch.training import search, trainer
from memarch.training.generators import CPU
from memarch.training.graphs import Recorder
from memarch.training.modes import EagerMode
from memarch.training.scoring import Scorer, passes, scoring_draws

aten = torch.ops.aten


class Tape(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, list[Tensor]]] = []
        self.waits: list[Any] = []
        self.before: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _waits(func, args, kwargs or {}):
            self.waits.append(func)
        # Aliases, since a later op may reshape one of these tensors in place.
        held = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        for storage in (t.untyped_storage() for t in _tensors(held) if func._schema.is_mutable):
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self.calls.append((func, held[0], held[1], [t.detach() for t in _tensors(result)]))
        return result

    @torch.no_grad()
    def replay(self) -> None:
        for func, args, kwargs, outputs in self.calls:
            for output, fresh in zip(outputs, _tensors(func(*args, **kwargs)), strict=True):
                if output.data_ptr() != fresh.data_ptr():
                    output.copy_(fresh)


class TapeRecorder(Recorder):
    def __init__(self) -> None:
        pass

    def rehearse(self, step: Callable[[], Tensor]) -> tuple[Tensor, str | None]:
        tape, tolist = Tape(), Tensor.tolist

        def listed(tensor: Tensor) -> Any:  # on a CPU this is no op that the tape could see
            tape.waits.append(tolist)
            return tolist(tensor)

        with tape, mock.patch.object(Tensor, "tolist", listed):
            return step(), next(map(str, tape.waits), None)

    def capture(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        with Tape() as tape:
            loss = step()
        for storage, content in tape.before.values():  # a capture computes nothing
            storage.copy_(content)
        return tape.replay, loss


def _tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _waits(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a GPU's host would wait: for a value, for a shape, or to copy a list across."""
    if func in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func is aten.lift_fresh.default:
        return args[0].ndim > 0
    unknown = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
    return func is aten._linalg_check_errors.default or bool(
        unknown and not kwargs.get("output_size")
    )


@contextlib.contextmanager
def taped() -> Iterator[None]:
    """Training on the CPU captures and replays, and skips the checks that only a CPU makes."""
    recording = mock.patch.object(trainer, "recorder_for", lambda device: TapeRecorder())
    with recording, mock.patch.object(Tensor, "is_cpu", False):
        yield


def counts(overrides: str) -> dict[str, float]:
    with composing() as composer:
        given = composer.parse(["backend=torch", *overrides.split()], False, True)
        spec = composer.sweep(given, True)[0][0]
    setup = cast(LayerJob, spec.open()).setup
    with taped():
        selection = search.select(setup, setup.task, CPU, search.Checkpoints())
    task, run = setup.task, selection.best.training
    with OpCounter() as drawing:
        task.training_episode("train", 0, 0, setup.train.batch, CPU)
    groups = passes(task, setup.cells())
    fit = selection.best.fit
    scorer = Scorer(setup.build_model(fit.size, {}, "triton"), setup, task, fit.profile, CPU)
    with dry_run(), OpCounter() as scoring:
        for cells in groups:
            scorer.score(cells)
    return {
        "steps": run.step,
        **run.graphs,
        "ops to draw a step's episodes": drawing.count,
        "scored batches": len(groups) * len([*scoring_draws(setup, task, {}, CPU)]),
        "their ops": scoring.count,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", help="each job's overrides, in quotes")
    for job in parser.parse_args().jobs:
        print(f"{job}: {counts(job)}", flush=True)

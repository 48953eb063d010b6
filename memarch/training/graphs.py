"""Replaying optimiser steps from CUDA graphs, for each episode shape whose step allows it."""

import contextlib
import logging
import random
import warnings
from collections import Counter, UserDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from memarch.errors import first_line
from memarch.model.backbone import Backbone
from memarch.tasks.base import Objective
from memarch.tasks.episode import Episode
from memarch.training.generators import CPU, random_states
from memarch.training.modes import EagerMode
from memarch.training.settings import TrainSettings
from memarch.training.step import Stepper

TRIALS = 3
"""A shape's first steps may wait only to compile and check kernels. After these it stays eager."""
MOST_GRAPHS = 64
"""A task from outside may draw a new shape at every step."""
WAIT_WARNING = "called a synchronizing CUDA operation"

log = logging.getLogger(__name__)


class Recorder:
    """All that is particular to CUDA. Its graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def rehearse(self, step: Callable[[], Tensor]) -> tuple[Tensor, str | None]:
        """Run the step on the stream that will capture it, and tell where the host first waited."""
        mode, waits = torch.cuda.get_sync_debug_mode(), []
        with self._own_stream(), warnings.catch_warnings():
            show = warnings.showwarning

            def sort(message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
                if WAIT_WARNING in str(message):
                    waits.append(f"{file}:{line}")
                else:  # such as that a kernel failed its parity check, which is said only once
                    show(message, category, file, line, *rest)

            warnings.showwarning = sort  # type: ignore[assignment]
            warnings.filterwarnings("always", f".*{WAIT_WARNING}")
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return loss, next(iter(waits), None)

    def capture(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Nothing runs. Each replay leaves its loss in the tensor that is returned.

        If it raises, no earlier graph may be replayed: PyTorch frees the cuBLAS workspace that
        they share along with any one of them.
        """
        graph = torch.cuda.CUDAGraph()
        try:
            with self._own_stream(), torch.cuda.graph(graph, self.pool, self.stream):
                return graph.replay, step()
        except Exception:
            graph.reset()
            self._end_broken_capture()
            raise

    def _end_broken_capture(self) -> None:
        """When CUDA aborts a capture, PyTorch's allocator and generator take it to be going on."""
        device = self.stream.device
        with contextlib.suppress(RuntimeError):  # the allocator knows already
            torch._C._cuda_endAllocateToPool(device.index, self.pool)
            torch._C._cuda_releasePool(device.index, self.pool)
        # Only a capture that ends well frees the generator, which until then refuses every draw.
        with self._own_stream(), torch.cuda.graph(torch.cuda.CUDAGraph(), None, self.stream):
            torch.zeros((), device=device)

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(usual)
        with torch.cuda.stream(self.stream):
            yield
        usual.wait_stream(self.stream)


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


class Graph(NamedTuple):
    replay: Callable[[], None]
    loss: Tensor
    inputs: Episode
    read: list[Tensor]
    """A graph holds only addresses, and a layer's cache may drop what lies there."""


class GraphedStepper(Stepper):
    """A shape is captured after an eager step that a replay would have done just as well.

    That step must not have waited for the device, drawn a random number on the host, or changed
    an attribute of the model. Any other step stays eager, so no layer has to declare anything.
    """

    def __init__(
        self,
        model: Backbone,
        settings: TrainSettings,
        objective: Objective,
        recorder: Recorder,
        counts: dict[str, int],
    ) -> None:
        super().__init__(model, settings, model.device, objective)
        self.recorder, self.counts = recorder, counts
        self.graphs: dict[Hashable, Graph] = {}
        self.trials = Counter[Hashable]()
        self.room = MOST_GRAPHS
        self.attributes = _attributes(model)
        self.outdated: list[Graph] = []
        """Kept, since later graphs share their memory pool and their cuBLAS workspace."""

    def begin(self) -> None:
        super().begin()
        self._model_changed()

    def __call__(self, episode: Episode, rate: float) -> Tensor:
        self.rate.fill_(rate)
        tensors = episode.tensors()
        shape = (*((name, t.shape) for name, t in tensors.items()), *(episode.times or ()))
        if episode.rest is None and (graph := self.graphs.get(shape)):
            for name, slot in graph.inputs.tensors().items():
                slot.copy_(tensors[name])
            graph.replay()
            self.counts["replays"] += 1
            return graph.loss.clone()  # the next graph may reuse this memory
        self.trials[shape] += 1
        if episode.rest is None and self.trials[shape] <= TRIALS and self.room:
            return self._rehearse(shape, episode)
        loss = self.update(episode)
        if self.graphs:
            self._model_changed()
        return loss

    def _rehearse(self, shape: Hashable, episode: Episode) -> Tensor:
        self._model_changed()
        before, notes = _host_generators(), _WatchedNotes(episode.notes)
        loss, wait = self.recorder.rehearse(lambda: self.update(replace(episode, notes=notes)))
        found = {
            "changes an attribute of the model": self._model_changed(),
            f"waits for the GPU at {wait}": wait,
            "reads the episode's notes": notes.used,
            "draws a random number on the host": _host_generators() != before,
        }
        if not (obstacles := [what for what, happened in found.items() if happened]):
            self._capture(shape, episode)
        elif self.trials[shape] == TRIALS:
            log.info("a step stays eager, since it %s", " and ".join(obstacles))
        return loss

    def _model_changed(self) -> bool:
        """Since the last call. Every graph is then out of date."""
        before, self.attributes = self.attributes, _attributes(self.model)
        if changed := before != self.attributes:
            self.outdated += self.graphs.values()
            for shape in self.graphs:
                del self.trials[shape]
            self.graphs.clear()
        return changed

    def _capture(self, shape: Hashable, episode: Episode) -> None:
        slots: dict[str, Any] = {name: t.clone() for name, t in episode.tensors().items()}
        inputs, reads = replace(episode, notes={}, **slots), _Reads()

        def step() -> Tensor:
            with reads:
                return self.update(inputs)

        try:
            self.graphs[shape] = Graph(*self.recorder.capture(step), inputs, reads.found)
        except Exception as error:  # the same step has just run eagerly
            # Ending a broken capture raises too, and says only that something went before.
            cause = first_line(error.__context__ or error)
            log.warning("a step cannot be captured (%s), so training runs eagerly", cause)
            self.graphs.clear()
            self.room = 0
            return
        self.counts["captures"] += 1
        self.room -= 1


class _WatchedNotes(UserDict[str, Tensor]):
    """Notes differ in shape between episodes that share a graph, so a graph is given none."""

    used = False

    def __getitem__(self, name: str) -> Tensor:
        self.used = True
        return super().__getitem__(name)


class _Reads(EagerMode):
    """Collects the tensors that a step reads and did not make."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Tensor] = []
        self.known: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found += self._new((args, kwargs))
        self._new(result := func(*args, **(kwargs or {})))
        return result

    def _new(self, values: object) -> list[Tensor]:
        dense = filter(_is_dense, tree_leaves(values))
        new = [t for t in dense if t.untyped_storage().data_ptr() not in self.known]
        self.known.update(t.untyped_storage().data_ptr() for t in new)
        return new


def _is_dense(value: object) -> TypeGuard[Tensor]:
    """Other tensors have no address."""
    return isinstance(value, Tensor) and value.layout == torch.strided


def _host_generators() -> list[list[float]]:
    return [state.tolist() for state in random_states(CPU).values()]


def _attributes(model: Backbone) -> list[object]:
    """What Python may change in a step, and would not change in a replay."""
    values = tree_leaves([vars(module) for module in model.modules()])
    return [_mark(value, model.device) for value in values]


def _mark(value: object, device: torch.device) -> object:
    if _is_dense(value):
        return value.data_ptr(), 0 if value.device == device else value._version
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    return repr(value) if isinstance(value, int | float | str | np.ndarray) else id(value)

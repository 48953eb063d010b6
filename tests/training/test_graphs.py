"""Replayed steps. Without a GPU, a tape of PyTorch's ops stands in for each CUDA graph."""

import contextlib
import random
import warnings
from dataclasses import dataclass
from functools import lru_cache, partial
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.replay import TapeRecorder, taped
from memarch.layers.registry import BUILT_IN, default_size, layer_class
from memarch.tasks import registry
from memarch.tasks.episode import Draw
from memarch.tasks.forgetting import Forgetting
from memarch.tasks.recall import Recall
from memarch.training import graphs
from tests.training import replays
from tests.training.jobs import CPU, job
from tests.training.replays import ONE_SHAPE, QUICK, Scaled

FEW_SHAPES = Forgetting(train_delay=4, train_interference=2, queries=4)
NEVER_TAPED = {
    "memoryllm": "copies a list to the device",
    "explicitlm": "draws from its device's generator, which here is the host's",
    "knn_lm": "takes no steps",
}


def both_ways(*args, **kwargs):
    with taped():
        return replays.both_ways(*args, **kwargs)


@pytest.fixture(autouse=True)
def one_validation_batch(monkeypatch):
    monkeypatch.setattr("memarch.training.trainer.VALIDATION_BATCHES", 1)


@pytest.mark.parametrize("name", QUICK.split())
def test_replays_train_as_eager_steps_do(name):
    assert both_ways(name) == {"captures": 1, "replays": 5}


def test_each_shape_has_a_graph_of_its_own():
    assert both_ways("sliding_window", FEW_SHAPES, 16, size=2) == {"captures": 4, "replays": 12}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_no_layer_trains_otherwise_for_being_captured(name):
    layer = layer_class(name)
    task = Recall(train_delay=0, train_interference=0, phases=1, facts=40)
    counts = both_ways(name, task, 4, default_size(layer), format=layer.card.formats[0])
    assert bool(counts["replays"]) != (name in NEVER_TAPED)


def counting(self, x):
    self.calls += 1
    return self.calls


def listing(self, x):
    self.history.append(1)
    return len(self.history)


def rebinding(self, x):
    self.mean = self.mean + x.detach().abs().mean()
    return self.mean


HOST_WORK = {
    "item": lambda self, x: self.mix.weight.sum().item(),
    "tolist": lambda self, x: self.mix.weight.sum().tolist(),
    "mask": lambda self, x: x[x > 0].mean(),
    "python_random": lambda self, x: random.random(),
    "numpy_random": lambda self, x: np.random.rand(),
    "counter": counting,
    "list": listing,
    "rebound_buffer": rebinding,
}


def test_a_buffer_that_changes_in_place_is_replayed():
    assert both_ways(Scaled)["replays"] == 5


@pytest.mark.parametrize("kind", HOST_WORK)
def test_a_step_that_needs_its_python_stays_eager_and_says_why(kind, caplog):
    caplog.set_level("INFO", graphs.log.name)
    layer = type("Restless", (Scaled,), {"gain": HOST_WORK[kind]})
    assert both_ways(layer) == {"captures": 0, "replays": 0}
    assert caplog.text.count("stays eager, since it") == 1


def test_a_sparse_buffer_is_no_obstacle():
    class Sparse(Scaled):
        def __init__(self, d_model, size):
            super().__init__(d_model, size)
            self.register_buffer("links", torch.eye(3).to_sparse(), persistent=False)

    assert both_ways(Sparse)["replays"] == 5


def test_a_loss_that_reads_the_notes_stays_eager():
    @dataclass(frozen=True, kw_only=True)
    class Noted(Recall):
        def training_loss(self, model, episode):
            return super().training_loss(model, episode) * episode.notes["values"].float().mean()

    task = Noted(train_delay=0, train_interference=0, phases=1)
    assert both_ways(Scaled, task)["captures"] == 0


def test_a_model_that_changes_between_steps_is_captured_again():
    class Annealed(Scaled):
        def train(self, mode=True):
            self.calls += not mode  # at each validation
            return super().train(mode)

        def gain(self, x):
            return 1 + self.calls

    assert both_ways(Annealed) == {"captures": 2, "replays": 4}


def test_a_graph_keeps_what_it_reads_from_a_cache():
    @lru_cache(maxsize=1)
    def table(length):
        return torch.ones(length, 1)

    layer = type("Cached", (Scaled,), {"gain": lambda self, x: table(7).sum()})
    plan = job(layer, ONE_SHAPE)
    model, counts = plan.build_model(8, {}), {"captures": 0, "replays": 0}
    loss = partial(ONE_SHAPE.training_loss, model)
    stepper = graphs.GraphedStepper(model, plan.train, loss, TapeRecorder(), counts)
    table(7)
    with taped():
        stepper(ONE_SHAPE.episode(Draw(0), 2, ONE_SHAPE.hardest_cell()), 0.01)
    [graph] = stepper.graphs.values()
    assert any(tensor is table(7) for tensor in graph.read)


@pytest.mark.parametrize("kind", [RuntimeError, AssertionError])
def test_after_a_failed_capture_no_graph_is_replayed(kind, monkeypatch, caplog):
    replayed, captures, capture = [], [], TapeRecorder.capture

    def refuse_the_third(self, step):
        captures.append(len(replayed))
        if len(captures) == 3:
            raise kind("operation not permitted when stream is capturing")
        replay, loss = capture(self, step)
        return lambda: replayed.append(replay()), loss

    monkeypatch.setattr(TapeRecorder, "capture", refuse_the_third)
    assert both_ways(Scaled, FEW_SHAPES, 16) == {"captures": 2, "replays": captures[2]}
    assert len(captures) == 3 and caplog.text.count("runs eagerly") == 1


@pytest.fixture
def recorder(monkeypatch):
    """The real one, over a made-up torch.cuda."""
    for name in ["CUDAGraph", "graph_pool_handle", "stream", "current_stream", "Stream", "graph"]:
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    for name in "get_sync_debug_mode", "set_sync_debug_mode":
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    for name in "_cuda_endAllocateToPool", "_cuda_releasePool":
        monkeypatch.setattr(torch._C, name, mock.Mock(), raising=False)
    torch.cuda.Stream.return_value.device = CPU
    return graphs.Recorder(CPU)


def test_a_rehearsal_notes_a_wait_and_lets_other_warnings_through(recorder):
    def step():
        warnings.warn("called a synchronizing CUDA operation (Triggered internally)", stacklevel=1)
        warnings.warn("auto skips triton", RuntimeWarning, stacklevel=1)

    with pytest.warns(RuntimeWarning, match="auto skips") as shown:
        assert recorder.rehearse(step)[1].startswith(f"{__file__}:")
    assert len(shown) == 1 and recorder.rehearse(lambda: 1) == (1, None)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        recorder.rehearse(step)


def test_a_capture_that_cuda_aborts_is_ended_for_the_allocator_and_the_generator(recorder):
    ended = []

    @contextlib.contextmanager
    def graph(graph, pool, stream):
        yield
        if pool is recorder.pool:
            raise RuntimeError("operation failed due to a previous error during capture")
        ended.append(graph)

    torch.cuda.graph.side_effect = graph
    with pytest.raises(RuntimeError, match="previous error"):
        recorder.capture(lambda: 1)
    torch._C._cuda_endAllocateToPool.assert_called_once_with(None, recorder.pool)
    assert ended


def shapes_of(task, count):
    episodes = (task.training_episode("train", 0, n, 1, CPU) for n in range(count))
    return {tuple(t.shape for t in episode.tensors().values()) for episode in episodes}


@pytest.mark.parametrize("name", registry.list_tasks())
def test_a_task_trains_on_16_shapes_and_each_rung_adds_at_most_one(name):
    task = registry.task_class(name)()
    task = task.for_cell({axis: values[0] for axis, values in task.axes().items()}, 0)
    if not task.length(task.hardest_cell()):
        assert len(shapes_of(task, 8)) == 1
        return
    own = shapes_of(task, 40)
    allowed = {shape[0][1] for shape in own} | set(getattr(task, "training_lengths", ()))
    assert len(own) <= 16 and len(allowed) <= 16
    for rung in task.rungs():
        assert len([shape for shape in shapes_of(rung, 6) if shape[0][1] not in allowed]) <= 1


@pytest.mark.parametrize(
    "task",
    [
        Recall(),
        Recall(train_interference=56),
        Recall(train_delay=0, train_interference=0),
        Forgetting(),
        Forgetting(train_delay=64),
        registry.task_class("real_text")(),
    ],
)
def test_training_streams_end_at_every_offset_of_a_chunk(task):
    lengths = [shape[0][1] for shape in shapes_of(task, 320)]
    assert sorted(length % 16 for length in lengths) == list(range(16))
    assert max(lengths) == task.length(task.hardest_cell())


@pytest.mark.parametrize(
    "settings",
    [
        {"phases": 1},
        {"phases": 40},
        {"phases": 3, "train_delay": 1, "train_interference": 1},
        {"facts": 10, "train_delay": 9, "train_interference": 0},
    ],
)
@pytest.mark.parametrize("name", ["recall", "corrections", "chain"])
def test_odd_settings_keep_to_16_lengths_within_the_fitted_range(name, settings):
    task = registry.task_class(name)(**settings)
    lengths = {shape[0][1] for shape in shapes_of(task, 40)}
    assert lengths <= set(task.training_lengths) and len(task.training_lengths) <= 16
    on_rungs = [shape[0][1] for rung in task.rungs() for shape in shapes_of(rung, 3)]
    assert max([*lengths, *on_rungs]) <= task.length(task.hardest_cell())


def test_padding_leaves_the_facts_and_the_delay_as_they_were_drawn():
    task, starts = Recall(), set()
    for index in range(160):
        cell = task.training_cell(Draw("train", 0, index))
        kinds = task.training_episode("train", 0, index, 1, CPU).stream[0, :, 0]
        facts = (kinds == 0).nonzero()[:, 0]
        assert (len(facts), len(kinds) - 1 - facts[-1]) == (task.count(cell), cell["delay"])
        starts.add(int(facts[0]) % 16)
    assert len(starts) == 16

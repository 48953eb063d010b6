"""Replayed steps. Without a GPU, a tape of PyTorch's ops stands in for each CUDA graph."""

import random
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pytest
import torch

import memarch
from benchmarks.replay import TapeRecorder, taped
from memarch.layers.registry import BUILT_IN, default_size, layer_class
from memarch.tasks import registry
from memarch.tasks.episode import Draw
from memarch.tasks.forgetting import Forgetting
from memarch.tasks.recall import Recall
from memarch.training import graphs
from memarch.training.trainer import train
from tests.training.jobs import CPU, job

ONE_SHAPE = Recall(train_delay=0, train_interference=0, phases=1)
FEW_SHAPES = Forgetting(train_delay=4, train_interference=2, queries=4)
QUICK = "attention sliding_window linear_attention mamba2 gated_deltanet ttt_linear knn moe"
TINY = {"batch": 2, "ramp": False}


def both_ways(layer, task=ONE_SHAPE, steps=6, size=8, device=CPU, **settings):
    """The counts of a graphed run, whose weights must equal those of an eager one."""
    weights = []
    for graphed in (False, True):
        plan = job(layer, task, steps, train=TINY | {"cuda_graph": graphed}, **settings)
        model = plan.build_model(size, {}, "torch" if device == CPU else "auto")
        with taped() if device == CPU else torch.enable_grad():
            run = train(model, plan, next(iter(plan.cells_by_task())), 0.01, device)
        assert not run.diverged
        weights.append(model.state_dict())
    exact = {"rtol": 0, "atol": 0} if device == CPU else {"rtol": 1e-2, "atol": 1e-3}
    torch.testing.assert_close(*weights, **exact)
    return run.graphs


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
    both_ways(name, task, 4, default_size(layer), format=layer.card.formats[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", QUICK.split())
def test_a_cuda_graph_trains_as_eager_steps_do(name):
    assert both_ways(name, steps=12, size=16, device=torch.device("cuda"))["replays"] >= 9


class Scaled(memarch.Memory):
    def __init__(self, d_model, size):
        super().__init__(d_model, size)
        self.mix = torch.nn.Linear(d_model, d_model)
        self.calls, self.history = 0, []
        self.register_buffer("mean", torch.ones(()))

    def forward(self, x, state=None):
        held = self.mix(x).cumsum(1) + (0 if state is None else state[:, None])
        return held + x * (self.gain(x) if self.training else 1), held[:, -1]

    def gain(self, x):
        return self.mean.lerp_(x.detach().abs().mean(), 0.5).clone()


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
def test_a_step_that_needs_its_python_stays_eager(kind):
    layer = type("Restless", (Scaled,), {"gain": HOST_WORK[kind]})
    assert both_ways(layer) == {"captures": 0, "replays": 0}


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


def test_a_failed_capture_leaves_training_eager(monkeypatch, caplog):
    def refuse(self, step):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(TapeRecorder, "capture", refuse)
    assert both_ways(Scaled) == {"captures": 0, "replays": 0}
    assert caplog.text.count("runs eagerly") == 1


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


def test_padding_leaves_the_facts_and_the_delay_as_they_were_drawn():
    task, starts = Recall(), set()
    for index in range(160):
        cell = task.training_cell(Draw("train", 0, index))
        kinds = task.training_episode("train", 0, index, 1, CPU).stream[0, :, 0]
        facts = (kinds == 0).nonzero()[:, 0]
        assert (len(facts), len(kinds) - 1 - facts[-1]) == (task.count(cell), cell["delay"])
        starts.add(int(facts[0]) % 16)
    assert len(starts) == 16

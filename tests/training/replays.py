"""Training with and without graphs, to the same weights."""

import torch

import memarch
from memarch.tasks.recall import Recall
from memarch.training.trainer import train
from tests.training.jobs import CPU, job

ONE_SHAPE = Recall(train_delay=0, train_interference=0, phases=1)
QUICK = "attention sliding_window linear_attention mamba2 gated_deltanet ttt_linear knn moe"
TINY = {"batch": 2, "ramp": False}


def both_ways(layer, task=ONE_SHAPE, steps=6, size=8, device=CPU, **settings):
    """The counts of a graphed run, whose weights must equal those of an eager one."""
    weights = []
    for graphed in (False, True):
        plan = job(layer, task, steps, train=TINY | {"cuda_graph": graphed}, **settings)
        model = plan.build_model(size, {}, "torch" if device == CPU else "auto")
        run = train(model, plan, next(iter(plan.cells_by_task())), 0.01, device)
        assert not run.diverged
        weights.append(model.state_dict())
    exact = {"rtol": 0, "atol": 0} if device == CPU else {"rtol": 1e-2, "atol": 1e-3}
    torch.testing.assert_close(*weights, **exact)
    return run.graphs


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

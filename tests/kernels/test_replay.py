"""Real CUDA graphs. They are here so that scripts/gpu-check runs them."""

import pytest
import torch

from tests.training.replays import QUICK, Scaled, both_ways

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", QUICK.split())
def test_a_cuda_graph_trains_as_eager_steps_do(name, device):
    assert both_ways(name, steps=12, size=16, device=device)["replays"] >= 9


def test_replays_draw_what_eager_steps_draw(device):
    layer = type("Noisy", (Scaled,), {"gain": lambda self, x: torch.rand_like(x)})
    assert both_ways(layer, device=device)["replays"] >= 3


def test_a_wait_in_the_backward_pass_is_noticed(device, caplog):
    def gain(self, x):
        x.register_hook(lambda gradient: gradient * (1 + gradient.sum().item()))
        return 1

    assert both_ways(type("Waiting", (Scaled,), {"gain": gain}), device=device)["captures"] == 0
    assert "cannot be captured" not in caplog.text


def test_a_capture_that_cuda_aborts_spoils_neither_its_job_nor_the_next(device):
    def gain(self, x):
        torch.cuda.synchronize()  # PyTorch does not report this wait
        return torch.rand_like(x)

    assert both_ways(type("Stalling", (Scaled,), {"gain": gain}), device=device)["captures"] == 0
    assert both_ways(Scaled, device=device)["replays"] >= 3

"""How jobs are placed on GPUs, on a machine whose cards are made up."""

import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import memarch
from memarch.sweep import machine, runner
from memarch.sweep.job import JobSpec
from memarch.sweep.launchers import Launcher, LocalLauncher, SubmititLauncher
from memarch.training import forecast
from memarch.training.budget import fit_size
from tests.sweep.conftest import record_times
from tests.training.jobs import job

GIB = 2**30


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("joblib.cpu_count", lambda: 12)
    host = SimpleNamespace(available=128 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: host)
    return host


def test_workers_share_a_gpu_as_far_as_its_memory_the_cores_and_the_host_allow(two_gpus):
    assert [machine.worker_count("auto", 1, n) for n in (1, 3, 50)] == [2, 6, 12]
    assert machine.worker_count("cuda:1", 1, 50) == machine.MOST_PER_GPU
    assert machine.worker_count("cuda", 4, 50) == 2
    assert machine.worker_count("cpu", 1, 3) == 12
    two_gpus.available = 13 * GIB
    assert machine.worker_count("cuda", 1, 50) == 4


def test_a_launcher_widens_unless_its_workers_were_counted_by_the_user(two_gpus):
    jobs = [JobSpec.of("layer", {"seed": seed}).open() for seed in range(5)]
    for count, per_gpu, expected in ((-1, 2, 4), (-1, 6, 5), (2, 6, 2)):
        launcher = LocalLauncher(count)
        launcher.most = 2
        launcher.widen(jobs, per_gpu)
        assert launcher.most == expected


def test_the_largest_job_of_a_sweep_decides_how_many_share_a_gpu(run, monkeypatch):
    def measured(setup, device):
        if setup.budget > 512:
            raise torch.OutOfMemoryError
        return forecast.Forecast(1, 1, 1, per_gpu=2048 // setup.budget)

    widened = []
    monkeypatch.setattr("memarch.sweep.kinds.layer.forecast", measured)
    monkeypatch.setattr(Launcher, "widen", lambda self, jobs, per_gpu: widened.append(per_gpu))
    assert run("-m", "budget=256,512").code == 0
    run("-m", "budget=256,1024", "seed=1")
    assert widened == [4, 1]


def test_jobs_for_a_gpu_are_counted_from_their_peak_and_a_growing_state(monkeypatch):
    for name in ("reset_peak_memory_stats", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (41 * GIB, 80 * GIB))

    def count(layer, budget, delay):
        plan = job(layer, budget=budget, grid={"delay": [delay], "interference": [0]})
        fit = fit_size(plan, plan.task, {})
        return forecast._jobs_per_gpu(plan.build_model(fit.size, {}), plan, plan.task, fit)

    assert count("gated_deltanet", 256, 2**22) == count("attention", None, 4) == 10
    assert count("attention", None, 2**22) < 5


def test_device_auto_is_the_job_of_the_device_that_it_finds(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run("device=auto").code == 0
    before = record_times("results")
    assert "1 of 1 jobs are already done" in run("device=cpu").err
    assert record_times("results") == before and len(memarch.load_results("results")) == 1


def test_a_cpus_record_does_not_stand_for_auto_on_a_gpu(two_gpus):
    def config_id(device):
        job = JobSpec.of("layer", {"device": device, "task": "order"}).open()
        runner._place([job])
        return job.outline([])[0].config_id

    assert config_id("auto") == config_id("cuda:1") != config_id("cpu")


def test_a_card_that_torch_cannot_use_is_reported(run, monkeypatch, tmp_path):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    (card := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
    (card / "class").write_text("0x030200\n")
    (card / "vendor").write_text("0x8086\n")
    monkeypatch.setattr(machine, "PCI_DEVICES", card.parent)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert machine.unusable_gpu() is None
    (card / "vendor").write_text("0x10de\n")
    assert "without CUDA" in machine.unusable_gpu()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    assert "takes the CPU: RuntimeError: The NVIDIA driver on your system is too old" in run().err
    assert "warning" not in run("device=cpu").err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.unusable_gpu() is None


@pytest.mark.slow
@pytest.mark.parametrize("visible", [None, "2,GPU-8f6c"])
def test_submitits_local_jobs_see_the_gpus_that_the_sweep_sees(visible, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    launcher = SubmititLauncher("local", {"submitit_folder": str(tmp_path)})
    calls = [partial(os.getenv, "CUDA_VISIBLE_DEVICES")] * 2
    assert list(launcher.launch(calls)) == [(0, visible), (1, visible)]

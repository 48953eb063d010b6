"""scripts/gpu-check, with no GPU, in an environment that has only the packages that it names."""

import importlib.metadata
import os
import re
import subprocess
import sys
import time
import venv
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from benchmarks.gpu_check import jobs, worker
from benchmarks.gpu_check.ledger import Ledger
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.stage import Stage
from memarch.layers.registry import BUILT_IN, layer_class

ROOT = Path(__file__).parents[1]
NEEDED = ("torch", "triton", "einops", "pandas", "pytest")


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An interpreter that sees those packages and their requirements, and not memarch."""
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/python*/site-packages")
    waiting, seen = list(NEEDED), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        needs = map(Requirement, package.requires or ())
        waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return folder / "bin/python"


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment = inherited | {"CUDA_VISIBLE_DEVICES": ""} | environment
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_with_no_card_it_says_so_in_one_line(bare_python, tmp_path):
    done = run(ROOT / "scripts/gpu-check", cwd=tmp_path, PYTHON=str(bare_python))
    assert re.fullmatch(r"gpu-check: no usable GPU.* sees none.*\n", done.stdout + done.stderr)
    assert done.returncode == 1 and not any(tmp_path.iterdir())


BARE_SCRIPT = """
import importlib.util, sys, pytest, memarch.cli
from benchmarks.gpu_check import jobs, kernel_tests, timings
assert not any(map(importlib.util.find_spec, ["hydra", "joblib", "numba", "scipy"]))
collected = int(pytest.main(["--collect-only", *kernel_tests.options_for(sys.argv[1])]))
status = jobs.timed_job("gated_deltanet", 0, "cpu", "tiny")["statuses"]
print(collected, status, memarch.cli.main(["run"]), memarch.cli.main(["check"]))
memarch.run()
"""


def test_those_packages_are_enough_and_a_sweep_names_what_it_lacks(bare_python, tmp_path):
    arguments = "-c", BARE_SCRIPT, ROOT / "tests/kernels"
    done = run(bare_python, *arguments, cwd=tmp_path, PYTHONPATH=f"{ROOT}:{ROOT / 'kernels'}")
    assert done.stdout.endswith("\n0 ok 2 2\n"), done.stdout[-3000:] + done.stderr
    assert done.stderr.startswith("memarch: error: memarch run needs the module 'hydra', which is")
    assert "UsageError: memarch.run needs the module" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_rehearsal_goes_through_every_stage(bare_python, tmp_path):
    options = ["--rehearse", "--workers", "1", "--seconds", "3000"]
    done = run(ROOT / "scripts/gpu-check", *options, cwd=tmp_path, PYTHON=str(bare_python))
    assert done.returncode == 0, done.stdout + done.stderr
    page = (tmp_path / "results/gpu-check.md").read_text("utf-8")
    assert page in done.stdout and "0 failed, 1 skipped, 0 unfinished" in page
    for kernel in ("experts", "recurrence_triton", "scan", "softmax", "topk", "ttt"):
        assert f"test_{kernel}.py | 1 |" in page
    assert all(re.search(rf"\| {layer} \|.*\| ok \|", page) for layer in jobs.LAYERS)
    assert "| triton |" in page and "one CPU core's" in page and "| forward+backward |" in page
    assert "No module named 'fla'" in page


def test_every_family_has_one_job():
    families = sorted({layer_class(name).card.family for name in BUILT_IN})
    assert sorted(layer_class(name).card.family for name in jobs.LAYERS) == families


def finished(command, folder, item_seconds=600):
    environment = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    stage = Stage([sys.executable, *command], Ledger(folder), 2, item_seconds, environment)
    stage.start()
    while stage.running:
        time.sleep(0.05)
        stage.tend()
    return stage.results()


def test_a_stage_goes_on_past_a_failure_a_crash_and_a_hang(tmp_path):
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    (tmp_path / "test_some.py").write_text(
        "import os, time, pytest\n@pytest.fixture\ndef device(): ...\n"
        "def test_hangs(device): time.sleep(600)\ndef test_crashes(device): os._exit(0)\n"
        "def test_fails(device): 1 / 0\ndef test_skips(device): pytest.skip()\n"
        "def test_passes(device): ...\ndef test_needs_no_device(): ...\n"
    )
    call = ["benchmarks.gpu_check.kernel_tests:run_tests", tmp_path / "ledger", "cuda", tmp_path]
    results = finished(["-m", worker.__name__, *call], tmp_path / "ledger", item_seconds=4)
    found = {name.rpartition("test_")[2]: result for name, result in results.items()}
    assert found.pop("passes") == {"status": "ok"} and found.pop("skips")["status"] == "skipped"
    causes = {"broken.py": "no_such_module", "hangs": "stopped after 4 s", "crashes": "code 0"}
    for name, cause in (causes | {"fails": "ZeroDivisionError"}).items():
        assert found[name]["status"] == "failed" and cause in found.pop(name)["detail"]
    assert not found


def test_an_item_that_time_cuts_off_is_told_from_one_that_never_began(tmp_path):
    script = (
        "import pathlib, sys, time; from benchmarks.gpu_check.worker import Ledger, work\n"
        "work(Ledger(pathlib.Path(sys.argv[1])), {'hangs': lambda: time.sleep(600), 'next': dict})"
    )
    command = [sys.executable, "-c", script, folder := tmp_path / "ledger"]
    stage = Stage(command, Ledger(folder), 1, 600, {"PYTHONPATH": str(ROOT)})
    stage.start()
    while stage.running and not any(folder.glob("*.claim")):
        time.sleep(0.05)
        stage.tend()
    stage.stop()
    assert [("age" in r, r["status"]) for r in stage.results().values()] == [
        (True, "unfinished"),
        (False, "unfinished"),
    ]


def test_a_job_tells_why_its_steps_were_not_replayed(monkeypatch):
    def run_job(setup, device):
        for _ in range(2):
            jobs.graphs.log.info("it waits")
        return jobs.Outcome()

    monkeypatch.setattr(jobs, "run_job", run_job)
    monkeypatch.setattr(jobs, "_warm_up", lambda *_: 0)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert jobs.timed_job("gla", 0, "cpu", "tiny")["why_eager"] == "it waits"


def test_a_worker_that_cannot_start_is_reported_and_not_started_again(tmp_path):
    [result] = finished(["-c", "import no_such_module"], tmp_path / "ledger").values()
    assert result["status"] == "failed" and "no_such_module" in result["detail"]


def test_a_worker_whose_context_is_lost_fails_that_item_and_takes_no_other(tmp_path, monkeypatch):
    def dead():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", dead)
    with pytest.raises(SystemExit):
        worker.work(ledger := Ledger(tmp_path), {"first": dict, "second": dict})
    first, second = ledger.results().values()
    assert first["status"] == "failed" and "illegal memory" in first["detail"]
    assert second["status"] == "unfinished" and ledger.claim(1)


def test_the_verdict_and_the_ratios():
    ok, job = {"status": "ok"}, {"status": "ok", "statuses": "ok", "accuracy": 0.9}
    report = Report(
        machine={"card": "A card", "versions": ""},
        tests={"a.py::a": ok, "a.py::b": {"status": "unfinished", "age": 90.0}},
        gpu_jobs={"gla": job},
        cpu_jobs={"gla": job | {"accuracy": 0.85, "seconds": 20.0}},
        seeds={"gla seed=0": ok | {"span": [0, 3]}, "gla seed=1": ok | {"span": [1, 4]}},
        timings={
            "call|forward|triton": ok | {"ms": 2.0},
            "call|forward|FLA": ok | {"ms": 3.0},
            "call|backward|triton": ok | {"ms": 5.0},
            "call|backward|FLA": {"status": "failed", "detail": "it hung"},
        },
        workers=2,
    )
    page = report.markdown("")
    assert report.verdict == "INCOMPLETE: 7 ok, 0 failed, 0 skipped, 1 unfinished"
    assert "- a.py::b, after 90 s" in page
    report = replace(report, tests={"a.py::a": ok})
    assert report.passed and report.verdict.startswith("PASSED")
    assert "Jobs an hour: 1,800, from 2 seeds of gla; 10 times one CPU core's 180." in page
    assert "| call | forward | 2 | FLA | 3 | 1.5 |" in page and "FLA are not timed: it hung" in page
    assert replace(report, seeds={}).verdict.startswith("INCOMPLETE")
    failed, eager = {"status": "failed", "detail": "x"}, {"why_eager": "it waits"}
    for change in {"accuracy": 0.7}, {"statuses": "diverged"}, failed, eager:
        worse = replace(report, gpu_jobs={"gla": job | change})
        assert not worse.passed and "## Failures" in worse.markdown("")

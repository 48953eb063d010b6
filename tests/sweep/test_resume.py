import errno
import os
import random
import re
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import memarch
from memarch.digests import essential_code
from memarch.results import records
from memarch.sweep import machine, sources
from memarch.sweep.kinds.layer import LayerJob
from memarch.training import trainer
from memarch.training.checkpoint import load_checkpoint
from memarch.training.runner import Outcome, unscored_rows
from tests.sweep.conftest import IN_TRAINING, command, plugin_source, record_times, run_apart

ROOT = Path(__file__).parents[2]
WORKERS = "hydra.launcher.n_jobs=2"
DYING = "import os\n" + plugin_source("Dies", IN_TRAINING + "os.kill(os.getpid(), 9)")


def accuracies(directory):
    table = memarch.load_results(directory)
    assert set(table.status) == {"ok"}
    return dict(zip(zip(table.job_id, table.delay, strict=True), table.accuracy, strict=True))


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_rerun_does_only_what_is_missing(run):
    run("-m", "seed=0,1,2")
    before, expected = record_times("results"), accuracies("results")
    lost, cut, kept = sorted(before)
    Path("results/jobs", lost).unlink()
    Path("results/jobs", cut).write_bytes(Path("results/jobs", cut).read_bytes()[:200])
    assert len(memarch.load_results("results")) == 1
    assert "1 of 3 jobs are already done" in run("-m", "seed=0,1,2").err
    assert record_times("results")[kept] == before[kept]
    assert accuracies("results") == expected


def test_a_new_grid_reuses_the_trained_model_and_counts_no_cell_twice(run, monkeypatch):
    run("delay=[0,2]")
    monkeypatch.setattr(trainer, "_advance", lambda *_: pytest.fail("trained again"))
    assert run("delay=[2,50]").code == 0
    assert memarch.load_results("results").delay.tolist() == [0, 2, 50]


def test_every_setting_that_can_change_a_number_changes_the_identity(run, monkeypatch):
    monkeypatch.setattr(LayerJob, "probe", lambda job: [])
    monkeypatch.setattr(LayerJob, "check", lambda *_: [])
    monkeypatch.setattr(
        "memarch.sweep.kinds.layer.run_job",
        lambda setup, *_: Outcome(unscored_rows(setup, "infeasible", "")),
    )
    training = (
        "seed=1 budget=1KiB layer.heads=2 layer.size=8 format=tokens backend=torch threads=2 "
    )
    training += "state_dtype=bfloat16 model.conv=2 train.steps=4 train.batch=8 task.values=8"
    scoring = "delay=[1] interference=[1] score.episodes=6 train.lr=0.03 search=standard"
    neither = "wandb.project=x train.checkpoint_seconds=1 model.layers=1 format=events force=true"

    def record(*change):
        assert run(*change, f"out={change}").code == 0
        return records.read_records(Path(str(change)))[0]

    first = record()
    for changes, new_job, new_training in ((training, 1, 1), (scoring, 1, 0), (neither, 0, 0)):
        for change in changes.split():
            last = record(change)
            assert (last.job_id != first.job_id) == new_job, change
            assert (last.config_id != first.config_id) == new_job, change
            assert (last.training_id != first.training_id) == new_training, change


def test_a_cpu_job_depends_on_no_triton_kernel_and_its_training_on_no_scoring(planned):
    [job] = planned()
    job.record()
    training, whole = (
        {path.relative_to(ROOT).as_posix() for path, _ in job.planned[part].files}
        for part in ("training", "all")
    )
    needed = ("training/step", "model/block", "ops/dispatch", "layers/recurrent/block")
    assert {f"memarch/{name}.py" for name in needed} <= training
    assert "memarch/training/scoring.py" in whole - training
    assert {Path(name).parent.name for name in whole if name.startswith("kernels/")} == {"cpu"}
    assert not [name for name in whole if re.match("memarch/(results|report|sweep|cli|text)", name)]


def test_a_triton_kernel_counts_only_for_a_job_that_could_have_run_it(run, monkeypatch):
    run()
    Path("kernel.py").write_text("EDITED = True")
    monkeypatch.setattr(sources, "GPU_KERNELS", [*sources.GPU_KERNELS, Path("kernel.py").resolve()])
    assert "already done" in run().err
    [record] = records.read_records(Path("results"))
    records.write_record(Path("results"), replace(record, kernels_id="of a job on a GPU"))
    assert "already done" not in run().err


def test_messages_are_no_part_of_the_code():
    before = "def f(x):\n    if x:\n        raise ValueError('a')\n    return x"
    after = before.replace("'a'", "f'b {x}'").replace(
        "    if", "    log.info('c'); print(x)\n    if"
    )
    after = f"import logging\nlog = logging.getLogger(__name__)\n{after}"
    assert essential_code(before) == essential_code(after)
    for edit in ("log.add_(1)", "x += 1", "x.info()"):
        assert essential_code(before) != essential_code(
            before.replace("    if", f"    {edit}\n    if")
        )


def test_force_trains_again(run, monkeypatch):
    run("search.lr=[0.01,0.03]", "search.pilot=2")
    before, advance, steps = accuracies("results"), trainer._advance, []
    monkeypatch.setattr(trainer, "_advance", lambda *a: steps.append(a[1]) or advance(*a))
    result = run("search.lr=[0.01,0.03]", "search.pilot=2", "force=true")
    assert "already done" not in result.err and steps == [1, 2, 1, 2, 1, 2, 3]
    assert accuracies("results") == before


@pytest.mark.parametrize(
    ("line", "file", "before", "after"),
    [
        ("import late; x = late.f(x)", "late.py", "def f(x): return x", "def f(x): return 2 * x"),
        # Nothing that the probe reaches is changed, so only the source shows it.
        (f"{IN_TRAINING}import late; x = x * late.N", "late.py", "N = 1", "N = 2"),
        # No source is changed, so only the probe shows it.
        ("x = x * float(open('scale').read())", "scale", "1", "1.01"),
        ("x = x.lerp(x.detach(), float(open('scale').read()))", "scale", "0", "1"),
    ],
)
def test_a_change_in_what_a_layer_computes_retrains_it_and_is_never_pooled(
    run, line, file, before, after
):
    source = plugin_source(line=line).replace(
        "x = x.lerp", "x = self.back(self.into(x)); x = x.lerp"
    )
    Path("mine.py").write_text(source)
    arguments = ["--plugin", "mine.py", "-m", "layer=running_sum", "budget=64", "train.batch=37"]
    Path(file).write_text(before)
    assert run(*arguments, "seed=0,1").code == 0
    assert "2 of 2 jobs are already done" in run(*arguments, "seed=0,1").err
    Path(file).write_text(after)
    result = run(*arguments, "seed=1,2")
    assert result.code == 0 and "already done" not in result.err
    table = memarch.load_results("results").sort_values("seed")
    assert ["code=" in variant for variant in table.variant] == [True, False, False]
    assert len(list(Path("results/models").iterdir())) == 4


def test_behaviour_that_differs_by_rounding_is_the_same(run, monkeypatch):
    run("seed=0")
    probe = LayerJob.probe
    monkeypatch.setattr(
        LayerJob, "probe", lambda job: [[a * (1 + 1e-6), b - 1e-6 * a] for a, b in probe(job)]
    )
    assert "1 of 2 jobs are already done" in run("-m", "seed=0,1").err
    assert memarch.load_results("results").variant.nunique() == 1
    monkeypatch.setattr(trainer, "_advance", lambda *_: pytest.fail("trained again"))
    assert run("seed=0", "delay=[1]").code == 0


def test_a_plugin_that_is_edited_after_the_sweep_began_gives_no_result(run, monkeypatch):
    def edit(*_):
        Path("mine.py").write_text(plugin_source(line="x = 2 * x"))
        sources.read_afresh()  # as a new worker would
        return []

    Path("mine.py").write_text(plugin_source())
    monkeypatch.setattr(LayerJob, "check", edit)
    result = run("--plugin", "mine.py", "layer=running_sum", "budget=64")
    assert result.code == 1 and "edited after the sweep began" in result.err


@pytest.mark.parametrize("place", ["project", "user/site-packages", "target"])
def test_libraries_are_no_part_of_an_identity_wherever_they_are_installed(run, monkeypatch, place):
    name = f"imported_from_{place[:4]}"
    library = Path(place, name, "__init__.py").resolve()
    library.parent.mkdir(parents=True)
    if place == "target":
        Path(place, "it.dist-info").mkdir()
        Path(place, "it.dist-info/RECORD").write_text(
            f"it.dist-info/RECORD,,\n{name}/__init__.py,,\n"
        )
    monkeypatch.syspath_prepend(library.parents[1])
    Path("mine.py").write_text(f"import {name}\n{plugin_source()}")
    for version in ("VERSION = 1", "VERSION = 22"):
        library.write_text(version)
        result = run("--plugin", "mine.py", "layer=running_sum", "budget=64")
    assert ("already done" in result.err) == (place != "project")


def test_editing_a_plugin_reruns_only_that_plugin(run):
    def sweep(first_line, helper="SCALE = 1", seeds="0"):
        Path("helper_of_mine.py").write_text(helper)
        layers = plugin_source("First", first_line) + plugin_source("Second")
        Path("mine.py").write_text(f"import helper_of_mine\n{layers}")
        before = record_times("results")
        arguments = ["-m", "layer=first,second,deltanet", "budget=64", f"seed={seeds}"]
        assert run("--plugin", "mine.py", *arguments).code == 0
        return {n.split("-")[0] for n, t in record_times("results").items() if before.get(n) != t}

    assert sweep("x = x * 1", seeds="0,1") == {"first", "second", "deltanet"}
    assert sweep("x = x * 1; print(end='')  # only a comment") == set()
    assert sweep("x = x * 2") == {"first"}
    first = memarch.load_results("results").query("layer == 'first'")
    assert first.variant.nunique() == 2  # seed 1 is of the older code, and is not pooled
    assert len(list(Path("results/jobs/superseded").iterdir())) == 1
    assert sweep("x = x * 1", seeds="1") == {"first"}  # undone: seed 1's code is current again
    first = memarch.load_results("results").query("layer == 'first'")
    assert ["code=" in variant for variant in first.sort_values("seed").variant] == [True, False]
    assert sweep("x = x * 2", helper="SCALE = 2") == {"first", "second"}


def test_editing_a_layer_that_another_builds_by_name_reruns_both(run):
    wrapper = plugin_source("Wrapper", "memarch.list_layers().index('inner')")
    Path("wrapper.py").write_text(wrapper)
    for line in ("x = x * 1", "x = x * 2"):
        Path("inner.py").write_text(plugin_source("Inner", line))
        arguments = ["--plugin", "inner.py", "--plugin", "wrapper.py", "budget=none"]
        for layer in (["layer=wrapper"], ["layer=memory_caching", "layer.base=inner"]):
            result = run(*arguments, *layer)
            assert result.code == 0 and "already done" not in result.err


def test_plugins_cannot_silently_share_a_helper(run):
    for folder in ("One", "Two"):
        Path(folder).mkdir()
        Path(folder, "same_helper.py").write_text("")
        Path(folder, "mine.py").write_text("import same_helper\n" + plugin_source(folder))
    result = run("--plugin", "One/mine.py", "--plugin", "Two/mine.py")
    assert result.code == 2 and "rename one of them" in result.err


def test_failures_are_all_recorded_and_the_other_jobs_go_on(run):
    Path("mine.py").write_text(
        plugin_source("Raises", IN_TRAINING + "raise RuntimeError('=boom')")
        + plugin_source("Hungry", IN_TRAINING + "torch.empty(2**50)")
        + plugin_source("Nans", IN_TRAINING + "x = x * torch.nan")
    )
    result = run(
        "--plugin",
        "mine.py",
        "-m",
        "layer=raises,hungry,nans,deltanet",
        "budget=64",
        "train.batch=37",
    )
    assert result.code == 1
    assert "3 of 4 jobs went wrong" in result.err and "=boom" in result.err
    table = memarch.load_results("results").set_index("layer")
    assert table.status.to_dict() == {
        "deltanet": "ok",
        "hungry": "failed",
        "nans": "diverged",
        "raises": "failed",
    }
    assert table.accuracy.notna().sum() == 1


def test_a_full_disk_loses_no_finished_job(run, monkeypatch):
    run("seed=0")
    before = accuracies("results")

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        result = run("-m", "seed=0,1")
    assert result.code == 1
    assert "No space left" in result.err
    assert accuracies("results") == before
    assert not list(Path("results").rglob("*.partial"))
    assert run("-m", "seed=0,1").code == 0


def test_ctrl_c_publishes_what_has_finished(run, monkeypatch):
    write = records.write_record

    def write_then_interrupt(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr("memarch.sweep.worker.write_record", write_then_interrupt)
    assert run("-m", "seed=0,1").code == 130
    assert len(Path("results/results.csv").read_text().splitlines()) == 2


def test_workers_take_a_device_each(tmp_path):
    claims = [machine.claim_slot.__wrapped__(tmp_path) for _ in range(3)]
    assert [slot for slot, _ in claims] == [0, 1, 2]
    claims[1][1].release()
    assert machine.claim_slot.__wrapped__(tmp_path)[0] == 1


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_worker_that_is_killed_takes_no_other_job_with_it(tmp_path, workers):
    (tmp_path / "mine.py").write_text(DYING + plugin_source())
    arguments = ["--plugin", "mine.py", "-m", "layer=dies,running_sum,knn", "budget=256"]
    arguments += ["train.batch=37", f"hydra.launcher.n_jobs={workers}"]
    assert run_apart(*arguments, cwd=tmp_path).returncode == 1
    table = memarch.load_results(tmp_path / "results").set_index("layer")
    assert table.status.to_dict() == {"dies": "failed", "knn": "ok", "running_sum": "ok"}
    assert "killed" in table.reason["dies"]


@pytest.mark.slow
def test_a_plugin_that_exits_crashes_or_hangs_in_a_check_fails_alone(tmp_path):
    faults = {"Exits": "os._exit(0)", "Quits": "sys.exit(0)", "Hangs": "time.sleep(999)"}
    # The probe has a batch of two, and the contract's check has others.
    faults |= {"Aborts": "if len(x) != 2: os.kill(os.getpid(), 11)"}
    layers = "".join(plugin_source(*fault) for fault in faults.items())
    (tmp_path / "mine.py").write_text(f"import os, sys, time\n{layers}")
    arguments = ["--plugin", "mine.py", "-m", "layer=hangs,exits,quits,aborts,knn", "budget=256"]
    result = run_apart(*arguments, "check_seconds=15", WORKERS, cwd=tmp_path)
    assert result.returncode == 1 and "4 of 5 jobs went wrong" in result.stderr
    table = memarch.load_results(tmp_path / "results").set_index("layer")
    assert table.status.pop("knn") == "ok"
    causes = {"exits": "exited", "aborts": "crashed", "quits": "SystemExit", "hangs": "hung"}
    assert all(cause in table.reason[layer] for layer, cause in causes.items())


@pytest.mark.slow
def test_two_sweeps_share_a_directory(tmp_path):
    sweeps = [
        subprocess.Popen(
            command("-m", "layer=knn", f"seed={seeds}", "hydra/launcher=basic"), cwd=tmp_path
        )
        for seeds in ("0,1,2", "1,2,3")
    ]
    assert [sweep.wait(600) for sweep in sweeps] == [0, 0]
    assert memarch.load_results(tmp_path / "results").seed.tolist() == [0, 1, 2, 3]
    assert len((tmp_path / "results/results.csv").read_text().splitlines()) == 5


@pytest.mark.slow
def test_submitit_runs_plugins_in_local_mode_and_records_a_lost_job(tmp_path):
    pytest.importorskip("submitit")
    (tmp_path / "mine.py").write_text(DYING + plugin_source())
    arguments = ["--plugin", "mine.py", "-m", "layer=dies,running_sum", "budget=64"]
    result = run_apart(*arguments, "train.batch=37", "hydra/launcher=submitit_local", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert memarch.load_results(tmp_path / "results").status.tolist() == ["failed", "ok"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.py", "results"]


@pytest.mark.slow
def test_a_sweep_killed_at_twenty_random_moments_ends_with_the_same_accuracies(tmp_path):
    sweep = ["-m", "layer=knn,gated_deltanet", "seed=0,1,2,3", "train.steps=600", "delay=[0,4]"]
    sweep += ["train.checkpoint_seconds=0.1", WORKERS]
    assert run_apart(*sweep, "out=calm", cwd=tmp_path).returncode == 0

    def share_trained():
        saved = map(load_checkpoint, (tmp_path / "rough").glob("models/*/*.safetensors"))
        return sum(checkpoint.progress["step"] for checkpoint in saved) / (8 * 600)

    rng = random.Random(0)
    for kill, moment in enumerate(sorted(rng.uniform(0, 0.9) for _ in range(20))):
        target = max(moment, share_trained() + 1e-6)
        process = subprocess.Popen(
            command(*sweep, "out=rough"), cwd=tmp_path, start_new_session=True
        )
        wait_for(lambda: share_trained() >= target)  # noqa: B023
        time.sleep(rng.uniform(0, 0.05))
        assert process.poll() is None
        workers = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if kill % 2 else os.kill)(process.pid, signal.SIGKILL)
        process.wait()
        wait_for(lambda: not any(map(_alive, workers)))  # noqa: B023
    assert run_apart(*sweep, "out=rough", cwd=tmp_path).returncode == 0
    assert accuracies(tmp_path / "rough") == accuracies(tmp_path / "calm")


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("method", "fault", "launcher", "cause"),
    [
        ("episode", "import os; os._exit(0)", "local", "exited"),
        ("episode", "[][0]", "basic", "IndexError"),
        ("check_cell", "raise SystemExit", "basic", "SystemExit"),
        ("axes", "[][0]", "basic", "IndexError"),
    ],
)
def test_a_broken_plugin_task_gets_one_line(run, method, fault, launcher, cause):
    source = (ROOT / "docs/tasks.md").read_text().split("```python\n")[1].split("```")[0]
    Path("mine.py").write_text(f"{source}\n    def {method}(*_):\n        {fault}\n")
    arguments = ["task=first_symbol", "task.phases=2", f"hydra/launcher={launcher}"]
    result = run("--plugin", "mine.py", *arguments)
    [line] = result.err.splitlines()
    assert result.code == 2 and cause in line and not Path("results").exists()


def test_a_passing_failure_of_the_probe_leaves_finished_records_alone(run):
    Path("mine.py").write_text(plugin_source(line="open('data').close()"))
    arguments = ["--plugin", "mine.py", "-m", "layer=running_sum", "budget=64"]
    Path("data").touch()
    run(*arguments)
    before = record_times("results")
    Path("data").unlink()
    result = run(*arguments, "seed=0,1")
    assert result.code == 1 and "2 of 2 jobs" in result.err and "record is kept" in result.err
    assert before.items() < record_times("results").items()
    assert memarch.load_results("results").variant.nunique() == 1
    Path("data").touch()
    assert "1 of 2 jobs are already done" in run(*arguments, "seed=0,1").err

"""The Python interface, and the example notebook."""

import logging
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import memarch
from memarch.errors import UsageError
from memarch.results.records import read_records
from memarch.sweep import launchers, plugins
from memarch.sweep.compose import composing
from memarch.sweep.interactive import Reached
from memarch.sweep.job import JobSpec
from memarch.sweep.overrides import from_python
from memarch.tasks.recall import Recall
from memarch.training.trainer import validate
from tests.sweep.conftest import plugin_source

ROOT = Path(__file__).parents[2]
SMALL = {"train.steps": 3, "task.train_delay": 4, "task.train_interference": 4, "task.phases": 2}
SMALL |= {"score.episodes": 4, "delay": [0], "interference": [0]}
HERE = SMALL | {"hydra/launcher": "basic"}


def cell(source, **namespace):
    namespace = {"__name__": "__main__", **namespace}
    exec(source, namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize("size", ["small", "full"])
def test_the_example_notebook_runs(tmp_path, size):
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))
    book = nbformat.read(ROOT / "examples/new_layer.ipynb", 4)
    code = [cell for cell in book.cells if cell.cell_type == "code"]
    if size == "small":
        code[2].source = f"settings = {SMALL | {'delay': [0, 4], 'backend': 'torch'}}"
    nbclient.NotebookClient(book, resources={"metadata": {"path": tmp_path}}).execute()
    progress = "".join(output.get("text", "") for output in code[3].outputs)
    assert "of 6 jobs" in progress and "[6/6]" in progress and "Warning" not in progress
    compared, drawn, memories, size = (cell.outputs[-1].data for cell in code[4:])
    assert "verdict" in compared["text/plain"] and "image/png" in drawn
    assert "MyMemory" in memories["text/plain"] and size["text/plain"] == "32"
    assert set(memarch.load_results(tmp_path / "mine").status) == {"ok"}


def test_run_leaves_its_caller_as_it_was_and_shares_records_with_the_command_line(run):
    def surroundings():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        handlers = list(logging.getLogger().handlers)
        return Path.cwd(), torch.get_num_threads(), handlers, memarch.list_layers(), generators

    torch.set_num_threads(3)
    Path("mine.py").write_text(plugin_source())
    sys.path.append(str(Path.cwd()))
    from mine import RunningSum

    before = surroundings()
    table = memarch.run(RunningSum, "256", np.arange(2), settings=SMALL | {"train.lr": 2e-2})
    assert memarch.load_model("results", table.job_id[1]).memories[0].size == 64
    assert surroundings() == before
    result = run("--plugin", "mine.py", "-m", "layer=running_sum", "budget=256", "seed=0,1,2")
    assert "2 of 3 jobs are already done" in result.err
    assert table.equals(memarch.load_results("results").query("seed < 2"))


def test_a_class_from_a_cell_is_run_again_only_if_it_has_changed(run, capsys):
    def rerun(line, **values):
        layer = cell(plugin_source(line=line), **values)["RunningSum"]
        assert len(memarch.run(layer, 64, settings=HERE)) == 1
        return "already done" not in capsys.readouterr().err

    line = "x = x * (SCALE if len(x) == 256 else 1)"  # in training alone, which no probe sees
    assert [rerun(line, SCALE=scale) for scale in (1, 1, 2)] == [True, False, True]
    assert rerun(f"{line} + 0", SCALE=2)


def test_what_a_class_reaches_is_followed():
    def parts(helper="return 1", setting="1", other="1"):
        source = (
            f"import functools, types\nconfig = types.SimpleNamespace(n=[{setting}])\n"
            f"@functools.cache\ndef helper():\n    {helper}\nOTHER = {other}\n"
            "class A:\n    @property\n    def f(self):\n        return lambda: helper(config.n)\n"
        )
        return Reached(cell(source)["A"]).parts

    assert parts() == parts(other="2")
    assert parts() not in (parts(helper="return 2"), parts(setting="2"))


def test_classes_may_be_tasks_and_parts_of_a_hybrid(run):
    page = (ROOT / "docs/tasks.md").read_text().split("```python\n")[1].split("```")[0]
    task, part = cell(page)["FirstSymbol"], cell(plugin_source())["RunningSum"]
    settings = {"train.steps": 2, "hydra/launcher": "basic", "layer.parts": [part, "gla"]}
    table = memarch.run("head_hybrid", task=task, settings=settings | {"search": "none"})
    assert set(table.task) == {"first_symbol"} and set(table.status) == {"ok"}
    assert 'layer.parts=["running_sum","gla"]' in table.variant[0]


def test_a_layer_may_be_a_name_with_options(run):
    table = memarch.run([{"name": "knn", "width": 4}, {"name": "gla", "heads": 2}], settings=HERE)
    options = {r.layer: re.findall(r"layer\.\S+", r.variant) for r in table.itertuples()}
    assert options == {"knn": ["layer.width=4"], "gla": ["layer.heads=2"]}


def test_a_failed_job_is_a_row_and_a_warning(run):
    broken = cell(plugin_source(line="1 / 0"))["RunningSum"]
    with pytest.warns(UserWarning, match="running_sum .* ZeroDivisionError"):
        table = memarch.run([broken, "knn"], settings=HERE)
    assert table.status.tolist() == ["ok", "failed"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"layer": "gated_delta"}, "did you mean 'gated_deltanet'"),
        ({"layer": []}, "nothing to run"),
        ({"layer": torch.nn.Linear}, "not a subclass of memarch.Memory"),
        ({"layer": memarch.build("gla")}, "not an instance"),
        ({"seed": 1, "settings": {"seed": 2}}, "both"),
        ({"settings": {"train.stpes": 3}}, "did you mean 'train.steps'"),
        ({"settings": {"train": {"steps": "many"}}}, "train.steps must be a whole number"),
        ({"settings": {"layer.heads": print}}, "layer.heads"),
        ({"budget": "4kB"}, "ambiguous"),
    ],
)
def test_bad_input_is_refused_at_once(run, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        memarch.run(**arguments)
    assert not list(Path().iterdir())


def test_a_spec_is_complete_and_runs_without_hydra(planned):
    [job] = planned("task=order", "layer=knn", "budget=4096")
    assert (
        JobSpec.of("layer", {"task": "order", "layer": "knn"}) == job.spec == job.spec.open().spec
    )
    assert job.spec.settings["train"]["steps"] == 1500 and job.spec.settings["model"]["layers"] == 2
    modules = "memarch.sweep.runner, memarch.sweep.kinds.layer"
    script = f"import sys; sys.modules.update(hydra=None, omegaconf=None); import {modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_released_checkpoints_load_and_score_as_they_did(tmp_path, monkeypatch):
    """That of corrections has a width and a `model.position` that are no longer the defaults."""

    def as_released(task, draw):
        interference = draw.host.randint(0, task.train_interference)
        return {"delay": draw.log_uniform(task.train_delay), "interference": interference}

    monkeypatch.setattr(Recall, "training_cell", as_released)  # the same validation episodes
    for name in ("released", "released_corrections"):
        directory = shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path, dirs_exist_ok=True)
    assert len(read_records(directory)) == 3
    for record in read_records(directory):
        settings = {k: v for k, v in record.config.items() if k not in ("kind", "out")}
        groups = JobSpec.of("layer", settings).open().setup.cells_by_task()
        for (task, cells), training in zip(groups.items(), record.trainings, strict=True):
            model = memarch.load_model(directory, record.job_id, **cells[0])
            again = validate(model, task, 0, torch.device("cpu"))
            assert again == pytest.approx(training["validation"][-1][1], abs=0.002)
    [two_tables] = (record for record in read_records(directory) if len(record.trainings) == 2)
    with pytest.raises(UsageError, match="interference"):
        memarch.load_model(directory, two_tables.job_id)
    with pytest.raises(UsageError, match="has no job 'gone'"):
        memarch.load_model(directory, "gone")


@pytest.mark.parametrize("name", ["gla", "sliding_window", "head_hybrid", "moe"])
def test_build_fills_a_budget(name):
    offline = name == "moe"
    budget = 2**16 if offline else 2**12
    layer = memarch.build(name, 64, budget=budget)
    held = memarch.state_bytes(layer.write(torch.randn(1, 400, 64), None))
    assert 0.85 * budget < (memarch.store_bytes(layer) if offline else held) <= budget


def test_build_refuses_what_cannot_fit():
    with pytest.raises(UsageError, match="attention does not fit"):
        memarch.build("attention", budget=64)
    with pytest.raises(UsageError, match="not both"):
        memarch.build("gla", size=8, budget=64)


@pytest.mark.parametrize(
    "value",
    [
        "argparse.Namespace(n={})",
        "np.int64({})",
        "range({})",
        "collections.deque([{}])",
        "re.compile('{}')",
        "functools.partial(max, {})",
        "pathlib.Path('{}').exists",
        "torch.nn.Dropout(1 / {})",
        "[0, torch.sin, torch.cos][{}]",
    ],
)
def test_the_state_of_a_librarys_object_is_followed(value):
    def parts(number):
        source = "import argparse, collections, functools, pathlib, re\n"
        source += f"VALUE = {value.format(number)}\nclass A:\n    def f(self): return VALUE"
        return Reached(cell(source, np=np, torch=torch)["A"]).parts

    assert parts(1) == parts(1) != parts(2)


def test_a_cached_helper_travels_by_value():
    source = "import functools\n@functools.lru_cache(8)\ndef f(n): return n and n + f(n - 1)"
    helper = cell(source)["f"]
    assert launchers._unpickled_call(launchers._pickled(lambda: helper(3))) == 6


def test_a_job_carries_only_the_classes_that_it_names():
    defined = cell(plugin_source("Inner") + plugin_source("Outer", "memarch.build('inner')"))
    inner, outer = classes = defined["Inner"], defined["Outer"]
    with plugins.forgotten_afterwards():
        layers = from_python("layer", ["knn", *map(plugins.register, classes)])
        with composing(classes=classes) as composer:
            specs, _ = composer.sweep([layers], True)
    assert [spec.classes for spec in specs] == [(), (inner,), (outer, inner)]


def test_a_class_is_fitted_afresh_after_a_global_changes(run):
    source = plugin_source().replace("size), ", "WIDE * size), ")
    defined = cell(source.replace("Linear(size", "Linear(WIDE * size"), WIDE=1)
    layer = defined["RunningSum"]
    for defined["WIDE"] in (1, 2):
        assert memarch.build(layer, budget=64).size == 16 // defined["WIDE"]
    for defined["WIDE"] in (1, 2):
        assert memarch.run(layer, 64, settings=HERE)["size"].item() == 16 // defined["WIDE"]

"""The plug-ins in examples/, each run by the commands in its docstring."""

import ast
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import memarch
from memarch.cli import main
from memarch.layers.contract import examine
from memarch.ops.parity import relative_error
from memarch.report import publish

ROOT = Path(__file__).parents[1]
NAMES = ["qwen3_next", "hf_mamba2", "llama_attention", "stateless", "gru", "titans_memory"]
CHEAP = ["llama_attention", "gru"]
EIGHT_FACTS = "delay=[0] interference=[0]"
SHORT = dict.fromkeys(
    NAMES, f"task.train_delay=0 task.train_interference=0 task.phases=1 {EIGHT_FACTS}"
)
SHORT["gru"] = "task.train_length=8"


def source(name):
    return (ROOT / "examples" / f"{name}.py").read_text(encoding="utf-8")


def layer_in(name):
    defined = runpy.run_path(str(ROOT / "examples" / f"{name}.py")).values()
    return next(c for c in defined if isinstance(c, type) and issubclass(c, memarch.Memory))


def commands(name, settings):
    """Its `run`, with these settings in place of its own, and its `compare`."""
    lines = ast.get_docstring(ast.parse(source(name))).replace("\\\n", " ").splitlines()
    run, compare = (shlex.split(line)[1:] for line in lines if line.startswith("memarch "))
    overrides = f"{settings} backend=torch hydra/launcher=basic".split()
    replaced = {word.partition("=")[0] for word in overrides}
    return [*(word for word in run if word.partition("=")[0] not in replaced), *overrides], compare


def assert_verdict(printed, compare):
    assert re.search(rf"A = {compare[2]}.*, B = {compare[3]}", printed)
    assert re.search(r"\[[-+][\d.]+, [-+][\d.]+\] +\w", printed)


@pytest.mark.parametrize("name", NAMES)
def test_ten_lines_of_code_are_enough(name):
    code = source(name).split('"""')[2].splitlines()
    assert len([line for line in code if line.strip() and line.strip()[0] != "#"]) <= 10


@pytest.mark.parametrize("name", [name for name in NAMES if name not in CHEAP])
def test_it_keeps_the_contract(name):
    report = examine(layer_in(name), d_model=16, longest=0)
    assert (report.failures, report.warnings) == ([], [])


@pytest.mark.parametrize("name", CHEAP)
def test_from_a_module_to_a_verdict(name, tmp_path, monkeypatch, capsys):
    """The run includes the contract check, and fails with it."""
    shutil.copy(ROOT / "examples" / f"{name}.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(publish, "_files", lambda *arguments: ())
    run, compare = commands(name, f"{SHORT[name]} train.steps=2 score.episodes=4 seed=0,1")
    threads = torch.get_num_threads()
    assert not main(run) and not main(compare)
    torch.set_num_threads(threads)
    assert_verdict(capsys.readouterr().out, compare)
    assert set(memarch.load_results("results").status) == {"ok"}


@torch.no_grad()
def test_the_titans_state_is_all_that_the_library_needs():
    torch.manual_seed(0)
    layer = layer_in("titans_memory")(16, 4)
    x, state, outputs = torch.randn(2, 9, 16), None, []
    for piece in x.split([4, 1, 4], 1):
        y, state = layer(piece, state)
        outputs.append(y)
    assert relative_error(torch.cat(outputs, 1), layer.memory(x)[0]) < 1e-5
    assert memarch.state_bytes(state) == 4 * 2 * (2 * 16 * 4 + 16)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The folder that it was unpacked in. It is built from a copy, to leave the checkout clean."""
    sources, unpacked = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("wheel")
    for name in "memarch", "kernels", "conf", "benchmarks":
        shutil.copytree(ROOT / name, sources / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.cfg", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, sources)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=sources, check=True, capture_output=True)
    with zipfile.ZipFile(next(sources.glob("dist/*.whl"))) as archive:
        archive.extractall(unpacked)
    return unpacked


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_learns_from_a_wheel_outside_the_checkout(name, wheel, tmp_path):
    shutil.copy(ROOT / "examples" / f"{name}.py", tmp_path)
    slow_starters = {"qwen3_next": EIGHT_FACTS, "hf_mamba2": SHORT[name]}
    training = slow_starters.get(name, f"{SHORT[name]} train.steps=200")
    run, compare = commands(name, f"{training} seed=0")
    script = (
        f"import sys, memarch.cli; assert memarch.__file__.startswith({str(wheel)!r}); "
        f"sys.exit(memarch.cli.main({run}) or memarch.cli.main({compare}))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(wheel)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    assert f"A = {compare[2]}" in done.stdout
    rows = memarch.load_results(tmp_path / "results").set_index("layer").loc[[compare[2]]]
    assert (rows.accuracy - rows.no_memory).min() > 0.25

"""docs/plugins.md, run as it is written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import memarch

ROOT = Path(__file__).parents[1]
SMALLER = shlex.split(
    "train.steps=200 task.train_delay=8 task.train_interference=8 delay=0 interference=0 "
    "model.d_model=64 score.episodes=32 backend=torch hydra/launcher=basic"
)


def blocks(language):
    page = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def python(directory, *arguments):
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [SMALLER, []], ids=["small", "full"])
def test_from_an_empty_file_to_a_verdict(tmp_path, overrides):
    (tmp_path / "my_layer.py").write_text(blocks("python")[0], encoding="utf-8")
    printed = {}
    for line in "".join(blocks("sh")).splitlines():
        program, command, *arguments = shlex.split(line)
        done = python(tmp_path, "-m", program, command, *arguments, *overrides * (command == "run"))
        assert done.returncode == 0, done.stderr
        assert "warning" not in done.stderr
        printed.setdefault(command, done.stdout)
    assert printed["check"] == blocks("text")[0]
    assert re.search("A = my_memory.*, B = gated_deltanet", printed["compare"])
    assert re.search(r"4KiB +3 .*\[[-+][\d.]+, [-+][\d.]+\]", printed["compare"])
    easiest = memarch.load_results(tmp_path / "results").query(
        "layer == 'my_memory' and delay == 0 and interference == 0"
    )
    assert len(easiest) == 3 and easiest.accuracy.min() >= 0.95
    assert (tmp_path / "results/report.html").exists()


def test_the_quoted_failure_is_the_real_one():
    namespace = {"__name__": __name__}
    exec(blocks("python")[0].replace("state=state", "state=None"), namespace)
    with pytest.raises(memarch.ContractError) as caught:
        memarch.check(namespace["MyMemory"])
    real, quoted = str(caught.value.failures[0]), blocks("text")[1].splitlines()[1].strip()
    assert re.sub(r"\(by .*?\)", "", real) == re.sub(r"\(by .*?\)", "", quoted)


def test_the_test_for_a_users_suite_passes(tmp_path):
    layer, test = (b for b in blocks("python") if "class MyMemory" in b or "test_contract" in b)
    (tmp_path / "my_layer.py").write_text(layer, encoding="utf-8")
    done = python(tmp_path, "-W", "error::UserWarning", "-c", f"{test}\ntest_contract()")
    assert done.returncode == 0, done.stderr

import shutil
from pathlib import Path

import pytest

from memarch.text.genmem import stages

PACKAGE = Path(stages.__file__).parent
NO_EFFECT = {"__init__", "report", "tables", "stages"}
HASHED_AS_DATA = {"generated", "plugins", "reader", "settings", "words"}


def test_every_module_that_can_change_a_result_is_in_a_digest():
    covered = {name for names in stages.SOURCES.values() for name in names.split()}
    assert {path.stem for path in PACKAGE.glob("*.py")} - covered == NO_EFFECT | HASHED_AS_DATA


@pytest.mark.parametrize(("added", "runs"), [("# a comment", 1), ("CHANGED = True", 2)])
def test_a_stage_is_redone_when_its_code_changes(tmp_path, monkeypatch, added, runs):
    code, made = shutil.copytree(PACKAGE, tmp_path / "code"), []
    monkeypatch.setattr(stages, "__file__", str(code / "stages.py"))
    stages.run_stage(tmp_path, "loop", [], made.append)
    with (code / "pipeline.py").open("a") as file:
        file.write(f"{added}\n")
    stages.fingerprint.cache_clear()  # as in a new process
    stages.run_stage(tmp_path, "loop", [], made.append)
    assert len(made) == runs

import shutil
from pathlib import Path

import pytest

from memarch.text.genmem import stages

PACKAGE = Path(stages.__file__).parent


@pytest.mark.parametrize(("added", "runs"), [("# a comment", 1), ("CHANGED = True", 2)])
def test_a_stage_is_redone_when_its_code_changes(tmp_path, monkeypatch, added, runs):
    code, made = shutil.copytree(PACKAGE, tmp_path / "code"), []
    monkeypatch.setattr(stages, "CODE", [code / path.name for path in stages.CODE])
    stages.run_stage(tmp_path, "loop", [], made.append)
    with (code / "pipeline.py").open("a") as file:
        file.write(f"{added}\n")
    stages.fingerprint.cache_clear()  # as in a new process
    stages.run_stage(tmp_path, "loop", [], made.append)
    assert len(made) == runs

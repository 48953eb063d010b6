"""Saved stages, each named by everything that went into it, so that a rerun resumes."""

import contextlib
import json
import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from memarch.digests import digest, fingerprint
from memarch.files import reusable, write_atomically

STAGES = ("codebook", "align", "mid", "rl", "held_out", "loop")
CODE = [
    path
    for path in sorted(Path(__file__).parent.glob("*.py"))
    if path.stem not in ("reader", "settings", "stages", "tables")
]
"""The code that decides a result. What the rest makes is known by its value, or is only shown."""

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    folder: Path
    result: Any
    cpu_seconds: float

    @property
    def id(self) -> str:
        return self.folder.name


def run_stage(out: Path, name: str, inputs: list[Any], make: Callable[[Path], Any]) -> Stage:
    """`make` fills a fresh folder and returns JSON data, whose file marks the stage as done."""
    folder = out / "stages" / f"{name}-{digest(inputs, fingerprint(*CODE), length=12)}"
    marker = folder / "result.json"
    with FileLock(out / ".running" / f"{folder.name}.lock"):
        with contextlib.suppress(ValueError, TypeError):  # damaged
            if reusable(marker):
                stage = Stage(folder, **json.loads(marker.read_bytes()))
                log.info("%s: already done", name)
                return stage
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        log.info("%s: started", name)
        start = time.process_time()
        done = {"result": make(folder), "cpu_seconds": round(time.process_time() - start, 1)}
        text = json.dumps(done, allow_nan=False)
        write_atomically(marker, text)
        # Read back, so that a first run and a resumed one go on with the same values.
        return Stage(folder, **json.loads(text))

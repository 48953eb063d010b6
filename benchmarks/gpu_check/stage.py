"""Keeping a stage's workers going, so that a crash or a hang costs only its own item."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu_check.ledger import UNFINISHED, Ledger, Result

DYING_SECONDS = 2
"""A process that is stuck in the driver may never end, even when killed."""


@dataclass
class Stage:
    command: Sequence[str]
    """A worker. It ends with 0 once every item of the ledger is claimed."""
    ledger: Ledger
    workers: int
    item_seconds: float
    environment: Mapping[str, str] = field(default_factory=dict)
    running: dict[subprocess.Popen[bytes], Path] = field(default_factory=dict)
    """With the file that holds each one's output."""
    lost: dict[str, Result] = field(default_factory=dict)
    """Failures that belong to no item."""

    def start(self) -> None:
        self.ledger.folder.mkdir()
        for _ in range(self.workers):
            self._add_worker()

    def tend(self) -> None:
        for process, log in list(self.running.items()):
            code, held = process.poll(), self._held_by(process)
            if code is None and max(held.values(), default=0) <= self.item_seconds:
                continue
            self._end(process)
            cause = f"its process ended with code {code}"
            cause = f"it was stopped after {self.item_seconds:.0f} s" if code is None else cause
            output = log.read_text(errors="replace")[-2000:]
            failure = {"status": "failed", "detail": f"{output}\n{cause}".strip()}
            for index in held:
                self.ledger.finish(index, failure)
            if code and not self.ledger.claims_of(process.pid):  # another would fail alike
                self.lost["starting a worker"] = failure
            elif code or held:
                self._add_worker()

    def stop(self) -> None:
        for process in list(self.running):
            self._end(process)
            for index, age in self._held_by(process).items():
                self.ledger.finish(index, UNFINISHED | {"age": age})

    def results(self) -> dict[str, Result]:
        return self.ledger.results() | self.lost

    def _held_by(self, process: subprocess.Popen[bytes]) -> dict[int, float]:
        claims = self.ledger.claims_of(process.pid)
        return {index: age for index, age in claims.items() if self.ledger.result(index) is None}

    def _add_worker(self) -> None:
        environment = {**os.environ, **self.environment}
        with tempfile.NamedTemporaryFile(dir=self.ledger.folder, delete=False) as log:
            process = subprocess.Popen(self.command, env=environment, stdout=log, stderr=log)
        self.running[process] = Path(log.name)

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        del self.running[process]
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(DYING_SECONDS)

"""Running one planned job to its records, whatever happens to it."""

import contextlib
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from filelock import FileLock

from memarch.errors import first_line
from memarch.files import redoing_work_before, reusable
from memarch.results import provenance
from memarch.results.records import Record, read_record, timestamp, write_record
from memarch.sweep.job import Job, OnProgress
from memarch.sweep.machine import SCRATCH

REPORT_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class Plan:
    job: Job
    outline: list[Record]
    started: float
    """The Unix time at which its sweep began."""
    alone: bool

    @property
    def progress_path(self) -> Path:
        """Holds the share done while the job runs."""
        return self.job.out / SCRATCH / f"{self.outline[0].config_id}.progress"

    @property
    def forced_at(self) -> float | None:
        return self.started if self.job.settings.force else None

    def stored(self, since: float | None = None) -> list[Record]:
        """The records that these settings and this code gave, or none if any is missing."""
        found = []
        for outline in self.outline:
            with redoing_work_before(since):
                path = outline.path(self.job.out)
                record = read_record(path, quiet=True) if reusable(path) else None
            if not (record and record.has_code_of(outline) and record.problem == outline.problem):
                return []
            found.append(record)
        return found

    @property
    def done(self) -> bool:
        """A job that failed deserves another try."""
        records = self.stored(self.forced_at)
        whole = bool(records) and all(record.status != "failed" for record in records)
        return whole and self.job.is_served_by(records)


def execute(plan: Plan) -> None:
    job, records = plan.job, []
    plan.progress_path.parent.mkdir(parents=True, exist_ok=True)
    # A second sweep in this directory waits here, and then finds the job done.
    with FileLock(plan.progress_path.with_suffix(".lock")):
        if plan.done:
            return
        with (
            _mirroring(plan) as mirrored,
            _reporting(plan.progress_path) as report,
            redoing_work_before(plan.forced_at),
        ):
            started = time.perf_counter()
            try:
                records = list(job.execute(plan.outline, report))
            except (Exception, SystemExit) as error:
                if plan.alone and isinstance(error, job.refusals):
                    raise
                records = failed(plan, first_line(error), traceback.format_exc())
            mirrored += save(plan, records, time.perf_counter() - started)


def _mirroring(plan: Plan) -> contextlib.AbstractContextManager[list[Record]]:
    if (wandb := plan.job.settings.wandb).mode == "disabled":
        return contextlib.nullcontext([])
    from memarch.report.wandb_mirror import mirroring

    return mirroring(plan.outline, plan.job.out, **vars(wandb))


def failed(plan: Plan, reason: str, trace: str = "") -> list[Record]:
    return [
        replace(
            outline,
            rows=[row | {"status": "failed", "reason": reason} for row in outline.rows],
            columns=outline.columns | {"device": "cpu"},
            traceback=trace,
        )
        for outline in plan.outline
    ]


def save(plan: Plan, records: list[Record], seconds: float = 0.0) -> list[Record]:
    stamped = [
        replace(
            record,
            finished=timestamp(),
            seconds=round(record.seconds or seconds / len(records), 3),
            versions=provenance.versions(),
            hardware=provenance.hardware(torch.device(record.columns["device"])),
        )
        for record in records
    ]
    for record in stamped:
        write_record(plan.job.out, record)
    return stamped


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[OnProgress]:
    due = 0.0

    def report(share: float) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + REPORT_SECONDS
            with contextlib.suppress(OSError):  # a progress bar is not worth a job
                path.write_text(f"{share:.3f}")

    report(0.0)
    try:
        yield report
    finally:
        path.unlink(missing_ok=True)

"""Launching a batch so that a job whose process dies is recorded, and takes no other with it."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import Any
from unittest.mock import patch

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

from memarch.errors import first_line
from memarch.results.records import write_record
from memarch.sweep.machine import gpu_is_broken
from memarch.sweep.plan import Plan
from memarch.sweep.worker import (
    current_record,
    execute,
    failure_record,
    finished_record,
    progress_path,
)

Start = Callable[[Sequence[Plan]], Sequence[JobReturn]]
"""Hands plans to Hydra's launcher, and waits for them."""

LOCAL_LAUNCHERS = ("BasicLauncher", "JoblibLauncher", "LocalLauncher")
KILLED = "the process was killed, by a crash or for lack of memory"


def is_local(launcher: Launcher) -> bool:
    return type(launcher).__name__ in LOCAL_LAUNCHERS


def launch(launcher: Launcher, batch: Sequence[Plan], start: Start) -> None:
    if (joblib := getattr(launcher, "joblib", None)) and joblib["n_jobs"] == 1:
        # joblib would run a lone worker's jobs in this process, where one crash ends the sweep.
        joblib.update(n_jobs=2, pre_dispatch="1", batch_size="1")
    if "submitit" in type(launcher).__module__:
        _launch_on_cluster(batch, start)
    else:
        _launch_locally(batch, start)


def execute_as_worker(plan: Plan) -> None:
    """The launcher's end of a job, which may be in a process of its own."""
    if parent := multiprocessing.parent_process():
        _exit_with(parent.pid)
    execute(plan)
    if parent and gpu_is_broken():
        os._exit(1)  # the record is written; the sweep goes on with a new worker


@cache
def _exit_with(parent: int | None) -> None:
    """Otherwise `kill -9` on the sweep would leave its workers running and holding locks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _launch_locally(batch: Sequence[Plan], start: Start) -> None:
    def survives(plans: Sequence[Plan]) -> bool:
        for plan in plans:
            progress_path(plan).unlink(missing_ok=True)
        try:
            _raise_unrecorded(start(plans))
        except BrokenProcessPool:
            return False
        return True

    before = {plan.job_id: current_record(plan) for plan in batch}
    while batch and not survives(batch):
        # One death takes the whole pool with it. Those that were running go again, alone.
        batch = [plan for plan in batch if current_record(plan) == before[plan.job_id]]
        suspects = [plan for plan in batch if progress_path(plan).exists()] or batch[:1]
        for plan in suspects:
            if not survives([plan]):
                _record_death(plan, KILLED)
        batch = [plan for plan in batch if plan not in suspects]


def _launch_on_cluster(batch: Sequence[Plan], start: Start) -> None:
    """Hydra's submitit launcher raises at the first lost job, and stops waiting for the rest."""
    from submitit.core.core import Job
    from submitit.core.utils import FailedJobError, UncompletedJobError

    results = Job.results

    def results_or_loss(job: Job[Any]) -> list[Any]:
        try:
            return results(job)
        except UncompletedJobError as loss:
            return [f"{first_line(loss)} See {job.paths.stderr}"]

    with patch.object(Job, "results", results_or_loss):
        try:
            outcomes: Sequence[JobReturn | str] = start(batch)
        except FailedJobError as refusal:
            last_line = str(refusal).strip().rpartition("\n")[2]
            raise OSError(f"the cluster refused the jobs: {last_line}") from refusal
    for plan, outcome in zip(batch, outcomes, strict=True):
        if isinstance(outcome, str) and not finished_record(plan):
            _record_death(plan, outcome)
    _raise_unrecorded([outcome for outcome in outcomes if not isinstance(outcome, str)])


def _raise_unrecorded(returns: Sequence[JobReturn]) -> None:
    """A job records its own failure, so one that raises could not write, as on a full disk."""
    for job_return in returns:
        job_return.return_value  # noqa: B018


def _record_death(plan: Plan, reason: str) -> None:
    progress_path(plan).unlink(missing_ok=True)
    write_record(plan.out, failure_record(plan, reason))

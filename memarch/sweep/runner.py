"""The one runner: plan every job, skip what is done, check, launch, then publish."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from memarch.errors import UsageError, first_line
from memarch.files import check_writable
from memarch.results.labels import labels_of
from memarch.results.records import (
    Record,
    behave_alike,
    read_record,
    read_records,
    timestamp,
    write_record,
)
from memarch.results.settings import flatten, spell
from memarch.sweep.announcement import announce
from memarch.sweep.job import Job, JobSpec
from memarch.sweep.launchers import Launcher, Lost
from memarch.sweep.machine import named_device, unusable_gpu
from memarch.sweep.progress import Progress, counting
from memarch.sweep.worker import Plan, execute, failed, save
from memarch.training.forecast import Forecast


class JobsFailed(Exception):
    """Some jobs failed or diverged. The others, and the report, are complete."""


@dataclass(frozen=True)
class Sweep:
    records: dict[Job, list[Record]]
    problems: list[str]

    def raise_for_problems(self) -> None:
        if self.problems:
            count = f"{len(self.problems)} of {len(self.records)} jobs went wrong"
            raise JobsFailed("\n  ".join([count, *self.problems]))


def run_jobs(specs: Sequence[JobSpec], launcher: Launcher) -> Sweep:
    """Raises UsageError for a bad setting, before any job has begun."""
    jobs = [spec.open() for spec in dict.fromkeys(specs)]
    for job in jobs:
        check_writable(job.out)
        job.meet(jobs)
    if launcher.runs_here:
        _place(jobs)
    with launcher.ready_for(jobs):
        _rehearse([job for job in jobs if job.rehearsed], launcher)
        plans, broken = _plan(jobs, launcher)
        for kind in {type(job) for job in jobs}:
            kind.admit({plan.job: plan.outline for plan in plans if type(plan.job) is kind})
        missing = [plan for plan in plans if plan.job in broken or not plan.done]
        broken |= _check([plan.job for plan in missing if plan.job not in broken], launcher)
        if done := [plan for plan in plans if plan not in missing]:
            print(f"{len(done)} of {len(plans)} jobs are already done", file=sys.stderr)
            _confirm(done)
        labels = _labels(jobs)
        _announce([plan.job for plan in missing if plan.job not in broken], launcher, labels)
        try:
            _launch(missing, broken, launcher, labels)
        except KeyboardInterrupt:
            _publish(plans)
            raise
    _publish(plans)
    records = {plan.job: plan.stored() for plan in plans}
    problems = {job: _problem(job, found, broken.get(job)) for job, found in records.items()}
    whole = {job: found for job, found in records.items() if not problems[job]}
    for kind in {type(job) for job in whole}:
        kind.conclude({job: found for job, found in whole.items() if type(job) is kind})
    return Sweep(records, [problem for problem in problems.values() if problem])


def _place(jobs: list[Job]) -> None:
    """A job is the same whether its device was named or found."""
    found = named_device("auto").type
    for job in jobs:
        job.auto_device = found
    chosen = (value for job in jobs for key, value in flatten(job.config) if key.endswith("device"))
    if "auto" in chosen and (cause := unusable_gpu()):
        message = f"this machine has a GPU, but device=auto takes the CPU: {cause}"
        print(f"memarch: warning: {message}", file=sys.stderr)


def _rehearse(jobs: list[Job], launcher: Launcher) -> None:
    """A job with no outline has no record to fail in, so it stops the sweep."""
    found = _once_each(jobs, lambda j: j.check_key, lambda j: partial(j.outline, []), launcher)
    for job, result in found.items():
        if isinstance(result, Lost):
            raise UsageError(f"the task of {_label(job)} failed: {result.reason}")


def _plan(jobs: list[Job], launcher: Launcher) -> tuple[list[Plan], dict[Job, str]]:
    """Each distinct job once, and why the code of some cannot run."""
    started, plans = time.time(), dict[Any, Plan]()
    probed = [job for job in jobs if job.probe_key is not None]
    found = _once_each(probed, lambda job: job.probe_key, lambda job: job.probe, launcher)
    broken = {job: result.reason for job, result in found.items() if isinstance(result, Lost)}
    stored = {out: _stored(out) for out in {job.out for job in probed}}
    for job in jobs:
        if job in broken:
            outline = job.outline(_last_behaviour(job.outline([])[0], stored[job.out]))
        else:
            outline = job.outline(_as_stored(found.get(job, []), stored.get(job.out, [])))
        plan = Plan(job, outline, started, alone=len(jobs) == 1)
        paths = tuple(record.path(job.out) for record in outline)
        if plans.setdefault(paths, plan).outline[0].code_id != outline[0].code_id:
            name = outline[0].columns["layer"]
            raise UsageError(f"two different layers are both called {name}; give each its own name")
    return list(plans.values()), broken


def _stored(out: Path) -> list[Record]:
    return [r for path in sorted(out.glob("jobs/*.json")) if (r := read_record(path, quiet=True))]


def _as_stored(behaviour: list[list[float]], stored: list[Record]) -> list[list[float]]:
    """Its exact numbers name the checkpoints, and another CPU may have rounded them otherwise."""
    alike = [record.behaviour for record in stored if behave_alike(record.behaviour, behaviour)]
    return alike[0] if alike and behaviour not in alike else behaviour


def _last_behaviour(outline: Record, stored: list[Record]) -> list[list[float]]:
    """A probe that fails, perhaps only this once, is no sign that the behaviour has changed."""
    same = [r for r in stored if (r.code_id, r.method) == (outline.code_id, outline.method)]
    same.sort(key=lambda record: (record.config_id == outline.config_id, record.latest))
    return same[-1].behaviour if same else []


def _check(jobs: list[Job], launcher: Launcher) -> dict[Job, str]:
    def call(job: Job) -> Callable[[], Any]:
        return partial(job.check, launcher.runs_here)

    found = _once_each(jobs, lambda job: job.check_key, call, launcher)
    warnings = (text for result in found.values() if isinstance(result, list) for text in result)
    for warning in dict.fromkeys(warnings):
        print(f"memarch: warning: {warning}", file=sys.stderr)
    return {job: result.reason for job, result in found.items() if isinstance(result, Lost)}


def _announce(jobs: list[Job], launcher: Launcher, labels: dict[Job, str]) -> None:
    def call(job: Job) -> Callable[[], Any]:
        return partial(_forecast, job, launcher.runs_here)

    if jobs := [job for job in jobs if job.forecast_key is not None]:
        found = _once_each(jobs, lambda job: job.forecast_key, call, launcher)
        # A job that could not be measured may have run out of memory. A status trains nothing.
        training = (each for each in found.values() if not isinstance(each, str))
        room = (each.per_gpu if isinstance(each, Forecast) else 1 for each in training)
        launcher.widen(jobs, min(room, default=1))
        announce(found, labels, workers=max(1, launcher.most))


def _forecast(job: Job, runs_here: bool) -> Any:
    """Even a bad setting is left for the job itself to report."""
    try:
        return job.forecast(runs_here)
    except UsageError as refusal:
        return Lost(str(refusal))


def _once_each(
    jobs: list[Job],
    key: Callable[[Job], object],
    call: Callable[[Job], Callable[[], Any]],
    launcher: Launcher,
) -> dict[Job, Any]:
    """Make the call for one job of each key, and give its result to all that share the key."""
    chosen = list({key(job): job for job in jobs}.values())
    seconds = max((job.settings.check_seconds for job in jobs), default=None)
    calls = [partial(_caught, call(job)) for job in chosen]
    finished = counting(launcher.check(calls, seconds), len(calls))
    results = {key(chosen[index]): result for index, result in finished}
    return {job: results[key(job)] for job in jobs}


def _caught(call: Callable[[], Any]) -> Any:
    """A broken layer is not a bad setting: its jobs are recorded as failed, and the rest go on."""
    try:
        return call()
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        return Lost(first_line(error))


def _launch(
    plans: list[Plan], broken: dict[Job, str], launcher: Launcher, labels: dict[Job, str]
) -> None:
    runnable = [plan for plan in plans if plan.job not in broken]
    with Progress({plan: labels[plan.job] for plan in plans}) as progress:
        for plan in plans:
            plan.progress_path.unlink(missing_ok=True)
            if plan.job in broken:
                records = failed(plan, broken[plan.job])
                if all(record.status == "failed" for record in plan.stored()):
                    save(plan, records)
                progress.finish(plan, records)
        for index, result in launcher.launch([partial(execute, plan) for plan in runnable]):
            plan = runnable[index]
            if isinstance(result, Lost) and not plan.stored(plan.started):
                plan.progress_path.unlink(missing_ok=True)
                save(plan, failed(plan, result.reason))
            progress.finish(plan, plan.stored())


def _labels(jobs: list[Job]) -> dict[Job, str]:
    """Without the settings that every job shares."""
    changes = {job: job.changes for job in jobs}
    first = changes[jobs[0]].items()
    shared = {
        key for key, value in first if all((key, value) in c.items() for c in changes.values())
    }
    own = {job: {k: v for k, v in changes[job].items() if k not in shared} for job in jobs}
    return {job: f"{job.name} {spell(own[job])}" if own[job] else job.name for job in jobs}


def _confirm(done: list[Plan]) -> None:
    """Mark these jobs' code as the current one, where an edit to it has been undone."""
    for out in {plan.job.out for plan in done}:
        labels = labels_of(read_records(out))
        for record in (r for plan in done if plan.job.out == out for r in plan.stored()):
            if "code=" in labels[record.job_id]["variant"]:
                write_record(out, replace(record, confirmed=timestamp()))


def _publish(plans: list[Plan]) -> None:
    from memarch.report.publish import publish_directory  # pandas is slow to import

    jobs = {p.job.out: p.job for p in plans if p.outline[0].path(p.job.out).exists()}
    for out, job in jobs.items():
        wandb = job.settings.wandb
        publish_directory(out, None if wandb.mode == "disabled" else vars(wandb))


def _label(job: Job) -> str:
    return f"{job.name} {spell(job.changes)}" if job.changes else job.name


def _problem(job: Job, records: list[Record], broken: str | None) -> str | None:
    label = _label(job)
    for record in records:
        if record.status in ("failed", "diverged", "failed_to_learn"):
            trace = f" (traceback in {record.path(job.out)})" if record.traceback else ""
            causes = next((row["causes"] for row in record.rows if row.get("causes")), "")
            likely = f" (likely: {', '.join(causes.split()).replace('_', ' ')})" if causes else ""
            return f"{label}: {record.status}: {record.reason}{likely}{trace}"
    if broken:
        return f"{label}: failed: {broken} (its earlier record is kept)"
    return None if records else f"{label}: another sweep has replaced its record"

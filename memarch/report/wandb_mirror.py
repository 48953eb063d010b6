"""Mirroring records to wandb: a run for each job, and one that sums up the sweep.

A run's id comes from its record, and DIR/wandb/sent remembers the runs that were closed, so
nothing is sent twice.
"""

import hashlib
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from memarch.errors import first_line
from memarch.files import write_atomically
from memarch.report import wandb_charts
from memarch.report.charts import charts
from memarch.report.styles import usual_styles
from memarch.report.wandb_workspace import build_workspace
from memarch.results.leaderboard import Boards
from memarch.results.panels import LOST
from memarch.results.records import Record
from memarch.results.settings import flatten
from memarch.results.table import results_table
from memarch.units import format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    out: Path
    mode: Literal["online", "offline", "disabled"]
    project: str
    entity: str | None = None
    group: str | None = None

    @property
    def group_name(self) -> str:
        return self.group or self.out.resolve().name

    @property
    def folder(self) -> Path:
        return self.out.resolve() / "wandb"

    def once(self, identity: str, send: Callable[[], object]) -> bool:
        """Send something unless it has been sent to this project. Says whether it was new."""
        mark = self.folder / "sent" / _digest(identity, self.mode, self.entity, self.project)
        with FileLock(self.out / ".running" / f"wandb-{mark.name}.lock"):
            if mark.exists():
                return False
            send()
            write_atomically(mark, identity)
        return True


@contextmanager
def failure_as_warning(out: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(
            "wandb failed (%s). The results are safe; `memarch report %s --wandb` sends the rest",
            first_line(error),
            out,
        )


def log_job(record: Record, out: Path, **settings: Any) -> None:
    """`settings` are mode, project, entity and group. A failure is only a warning."""
    destination = Destination(out, **settings)
    if destination.mode != "disabled":
        with failure_as_warning(out), _service(destination):
            destination.once(_run_id(record), partial(_send_job, destination, record))


def log_sweep(records: Sequence[Record], boards: Boards, out: Path, **settings: Any) -> None:
    """Send the jobs that wandb lacks, then the summary of them all."""
    destination = Destination(out, **settings)
    if destination.mode == "disabled":
        return
    identity = _digest(*sorted(map(_run_id, records)), "summary")
    with _service(destination):
        new = [destination.once(_run_id(r), partial(_send_job, destination, r)) for r in records]
        summary = partial(_send_summary, destination, identity, records, boards)
        new.append(destination.once(identity, summary))
        if destination.mode == "online":
            save_workspace(destination)
    place = destination.folder if destination.mode == "offline" else destination.project
    print(f"wandb: {len(new)} runs in {place}, {sum(new)} of them added now")


def save_workspace(destination: Destination) -> None:
    if find_spec("wandb_workspaces") is None:
        print("wandb: for a saved workspace, install memarch[workspace]")
        return

    def save() -> None:
        import wandb

        entity = destination.entity or wandb.Api().default_entity
        workspace = build_workspace(entity, destination.project, destination.group_name)
        print(f"wandb: workspace at {workspace.save().url}")

    destination.once(f"workspace {destination.group_name}", save)


@contextmanager
def _service(destination: Destination) -> Iterator[None]:
    """wandb's helper process reads these when it starts, and is stopped afterwards."""
    folders = ("DATA", "CACHE", "ARTIFACT")
    wanted = {f"WANDB_{name}_DIR": str(destination.folder / name.lower()) for name in folders}
    wanted |= {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": destination.mode}
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)
    try:
        import wandb

        try:
            yield
        finally:
            wandb.teardown()
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _run(destination: Destination, failed: bool = False, **identity: Any) -> Iterator[Any]:
    import wandb

    run = wandb.init(
        dir=destination.folder.parent,
        mode=destination.mode,
        project=destination.project,
        entity=destination.entity,
        group=destination.group_name,
        # The job is over, so this process's output, code and load would not describe it.
        settings=wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
        ),
        **identity,
    )
    exit_code = 1
    try:
        yield run
        exit_code = int(failed)
    finally:
        run.finish(exit_code=exit_code)


def _send_job(destination: Destination, record: Record) -> None:
    columns = record.columns
    settings = {key: value for key, value in record.config.items() if key != "wandb"}
    flat = flatten(settings | {"versions": record.versions, "hardware": record.hardware})
    config = {key: json.dumps(value) if isinstance(value, list) else value for key, value in flat}
    # `layer` and `task` would clash with the prefixes of `layer.name` and `task.name`.
    config |= {key: value for key, value in columns.items() if key not in settings}
    name = f"{columns['layer']} {format_bytes(columns['budget_bytes'])} seed={columns['seed']}"
    with _run(
        destination,
        failed=record.status in LOST,
        id=_run_id(record),
        name=name,
        job_type="job",
        tags=[record.status],
        config=config | {"job_id": record.job_id},
    ) as run:
        for step, metrics in sorted(_curves(record).items()):
            run.log(metrics, step=step)
        scored = [row for row in record.rows if row["status"] == "ok"]
        summary = {"status": record.status, "reason": record.reason, "seconds": record.seconds}
        for row in scored:
            cell = ",".join(f"{axis}={row[axis]}" for axis in record.axes)
            summary[f"cell/{cell}"] = row["accuracy"]
        if len(scored) == len(record.rows):  # a mean over the easier cells alone would flatter
            summary["mean_recall"] = sum(row["accuracy"] for row in scored) / len(scored)
        run.summary.update(summary)


def _curves(record: Record) -> dict[int, dict[str, float]]:
    """An offline memory is trained once for each table, and its curves are numbered."""
    steps: dict[int, dict[str, float]] = defaultdict(dict)
    for number, training in enumerate(record.trainings):
        prefix = f"train_{number}" if len(record.trainings) > 1 else "train"
        for metric, key in (("loss", "losses"), ("validation", "validation")):
            for step, value in training[key]:
                steps[step][f"{prefix}/{metric}"] = value
    return steps


def _send_summary(
    destination: Destination, identity: str, records: Sequence[Record], boards: Boards
) -> None:
    import wandb

    table = results_table(records)
    for name in {axis for record in records for axis in record.axes}:
        if table[name].dtype == object:  # wandb refuses a column of both numbers and words
            table[name] = table[name].map(str, na_action="ignore")
    plain = json.loads(table.to_json(orient="split", index=False))
    wandb.Table.MAX_ROWS = wandb.Table.MAX_ARTIFACT_ROWS = max(len(table), 200_000)
    logged: dict[str, Any] = {"results": wandb.Table(columns=plain["columns"], data=plain["data"])}
    for number, (panel, styles) in enumerate(usual_styles(boards).items(), 1):
        section = "recall" if number == 1 else f"recall_{number}"
        for chart in charts(panel, styles):
            key = f"{section}/{chart.x.name}"
            key = key if key not in logged else f"{key}_{len(logged)}"
            logged[key] = wandb.Plotly(wandb_charts.plotly_figure(chart, panel.title))
            logged[f"{key}_table"] = wandb.Table(*wandb_charts.table(chart))
    name = f"summary of {len(records)} jobs"
    with _run(destination, id=identity, name=name, job_type="summary") as run:
        run.log(logged)


def _run_id(record: Record) -> str:
    """A failed job that is tried again gets a new run."""
    return _digest(record.job_id, record.finished)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

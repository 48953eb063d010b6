"""Mirroring records to wandb: a run for each job, and one that sums up the sweep.

wandb never takes an id twice, even after its run is deleted, so every run gets a new one.
DIR/wandb/sent and the server's own list keep a record from being sent twice.
"""

import hashlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from memarch.digests import digest
from memarch.errors import first_line
from memarch.files import write_atomically
from memarch.report import wandb_content as content
from memarch.report.wandb_client import Client, connect
from memarch.results.leaderboard import Boards
from memarch.results.records import Record
from memarch.results.validation import validation_accuracy
from memarch.training.trainer import Training, watcher

REST_SECONDS = 600
"""After a failure a worker leaves wandb alone this long, so that not every job waits for it."""

log = logging.getLogger(__name__)
_resting_until: dict["Destination", float] = {}


@dataclass(frozen=True)
class Destination:
    out: Path
    mode: Literal["online", "offline", "disabled"]
    project: str
    entity: str | None = None
    group: str | None = None

    @property
    def folder(self) -> Path:
        return self.out.resolve() / "wandb"

    @property
    def place(self) -> dict[str, Any]:
        group = self.group or self.out.resolve().name
        return {"entity": self.entity, "project": self.project, "group": group}

    def connect(self) -> AbstractContextManager[Client]:
        return connect(self.folder, self.mode)

    def once(
        self, identity: str, send: Callable[[], str], stands: Callable[[str], bool] = bool
    ) -> bool:
        """Send something, unless its mark, which is what `send` returned, still `stands`."""
        server = [os.environ.get(name) for name in ("WANDB_BASE_URL", "WANDB_ENTITY")]
        mark = self.folder / "sent" / digest(identity, self.mode, self.place, server)
        with FileLock(self.out / ".running" / f"wandb-{mark.name}.lock"):
            if stands(mark.read_text() if mark.exists() else ""):
                return False
            write_atomically(mark, send())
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


@contextmanager
def mirroring(outline: Sequence[Record], out: Path, **settings: Any) -> Iterator[list[Record]]:
    """Around a job, whose curves are sent as it trains. Add its saved records to the list.

    `settings` are mode, project, entity and group. A failure is only a warning.
    """
    destination, saved = Destination(out, **settings), list[Record]()
    if time.monotonic() < _resting_until.get(destination, 0):
        yield saved
        return
    with ExitStack() as stack:
        client, live, curve = None, "", content.LiveCurve()
        with failure_as_warning(out):
            client = stack.enter_context(destination.connect())

        def send_points(training: Training) -> None:
            nonlocal live
            if client and len(outline) == 1:
                live = live or _open_job(client, destination, outline[0])
                client.tell("log", rows=curve.new_points(training))

        stack.callback(watcher.reset, watcher.set(send_points))
        yield saved
        if client:
            _resting_until[destination] = time.monotonic() + REST_SECONDS
            with failure_as_warning(out):
                for record in saved:
                    send = partial(_send_job, client, destination, record, live)
                    destination.once(record_id(record), send, lambda mark: bool(mark and not live))
                del _resting_until[destination]


def log_sweep(
    records: Sequence[Record], boards: Boards, out: Path, restore: bool = False, **settings: Any
) -> None:
    """Send the jobs that wandb lacks, then the summary. `restore` sends deleted runs again."""
    destination = Destination(out, **settings)
    # Each trial of `wandb agent` is a sweep of its own, and would add a summary.
    if destination.mode == "disabled" or ("WANDB_SWEEP_ID" in os.environ and not restore):
        return
    online = destination.mode == "online"
    with destination.connect() as client:
        held = set(client.ask("held", **destination.place) if online else ())

        def once(identity: str, send: Callable[[], str]) -> bool:
            # The server may be slow to list a run that has just ended, so a sweep trusts its marks.
            def stands(mark: str) -> bool:
                return identity in held or (mark in held if online and restore else bool(mark))

            return destination.once(identity, send, stands)

        new = [once(record_id(r), partial(_send_job, client, destination, r)) for r in records]
        identity = digest(sorted(map(record_id, records)), "summary")
        new.append(
            once(identity, partial(_send_summary, client, destination, identity, records, boards))
        )
        place = destination.project if online else destination.folder
        print(f"wandb: {len(new)} runs in {place}, {sum(new)} of them added now")
        if online:
            save_workspace(client, destination)


def save_workspace(client: Client, destination: Destination) -> None:
    def save() -> str:
        url = client.ask("workspace", **destination.place)
        print(f"wandb: workspace at {url}")
        return str(url)

    if find_spec("wandb_workspaces") is None:
        print("wandb: for a saved workspace, install memarch[workspace]")
    else:
        destination.once("workspace", save)


def log_trial(records: Sequence[Record], out: Path, mode: str) -> None:
    """Answer `wandb agent` in the run that it named, whether the jobs ran now or earlier."""
    if mode == "disabled":
        log.warning("wandb agent gets no result without wandb.mode=online")
    elif (accuracy := validation_accuracy(records)) is None:
        log.warning("wandb agent gets no result: these jobs have no validation accuracy")
    else:
        # A sweep minimises its metric unless it is told otherwise.
        metrics = {"validation_accuracy": accuracy, "validation_error": 1 - accuracy}
        with failure_as_warning(out), connect(out.resolve() / "wandb", mode, True) as client:
            client.tell("open", job_type="trial")
            client.tell("log", rows=[metrics])
            jobs = {"job_ids": " ".join(record.job_id for record in records)}
            client.ask("close", summary=metrics | jobs, config={}, tags=[], failed=False)


def record_id(record: Record) -> str:
    """A failed job that is tried again gets a new one. Older runs have it as their own id."""
    return hashlib.sha256(repr((record.job_id, record.finished)).encode()).hexdigest()[:16]


def _open(client: Client, destination: Destination, **about: Any) -> str:
    run_id = uuid.uuid4().hex[:16]
    client.tell("open", id=run_id, **destination.place, **about)
    return run_id


def _open_job(client: Client, destination: Destination, record: Record) -> str:
    name, config = content.run_name(record), content.config(record)
    return _open(client, destination, name=name, job_type="job", config=config)


def _send_job(client: Client, destination: Destination, record: Record, live: str = "") -> str:
    run_id, outcome = live or _open_job(client, destination, record), content.outcome(record)
    client.tell("log", rows=content.curves(record))
    outcome["summary"]["record_id"] = record_id(record)
    client.ask("close", **outcome)
    return run_id


def _send_summary(
    client: Client,
    destination: Destination,
    identity: str,
    records: Sequence[Record],
    boards: Boards,
) -> str:
    shown, verdicts = content.shown(records, boards)
    run_id = _open(client, destination, name=f"summary of {len(records)} jobs", job_type="summary")
    client.tell("show", **shown)
    summary = verdicts | {"record_id": identity}
    client.ask("close", summary=summary, config={}, tags=[], failed=False)
    return run_id

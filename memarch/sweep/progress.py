"""Progress bars for jobs that run in other processes, read from the files that they write."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from memarch.results.records import Record
from memarch.sweep.plan import Plan
from memarch.sweep.worker import current_record, progress_path

POLL_SECONDS = 0.4


class _Watcher:
    def __init__(self, plans: Sequence[Plan], labels: Mapping[str, str], bars: Progress) -> None:
        self.labels, self.bars, self.total = labels, bars, len(plans)
        self.waiting = {plan.job_id: (plan, _modified(plan)) for plan in plans}
        self.overall = bars.add_task("", total=len(plans))
        self.running: dict[str, TaskID] = {}

    def poll(self) -> None:
        partial = 0.0
        for job_id, (plan, before) in list(self.waiting.items()):
            if _modified(plan) != before and (record := current_record(plan)):
                del self.waiting[job_id]
                if job_id in self.running:
                    self.bars.remove_task(self.running.pop(job_id))
                self._announce(self.labels[job_id], record)
            elif (share := _share(plan)) is not None:
                if job_id not in self.running:
                    self.running[job_id] = self.bars.add_task(self.labels[job_id], total=1)
                self.bars.update(self.running[job_id], completed=share)
                partial += share
        done = self.total - len(self.waiting)
        text = f"{done} of {self.total} jobs"
        self.bars.update(self.overall, completed=done + partial, description=text, refresh=True)

    def _announce(self, label: str, record: Record) -> None:
        row = record.rows[0]
        if record.status == "ok":
            detail = f"size {row['size']}, {row['backend']} on {record.columns['device']}, "
            detail += f"{record.seconds:.1f} s"
        else:
            detail = f"{record.status}: {record.reason}"
        count = f"[{self.total - len(self.waiting)}/{self.total}]"
        self.bars.console.print(f"{count} {label}: {detail}", markup=False, soft_wrap=True)


@contextlib.contextmanager
def watching(plans: Sequence[Plan], labels: Mapping[str, str]) -> Iterator[None]:
    """Bars on a terminal; in a log, one line for each finished job."""
    bars = _bars()
    stop = threading.Event()
    with bars:
        watcher = _Watcher(plans, labels, bars)

        def keep_polling() -> None:
            while not stop.wait(POLL_SECONDS):
                watcher.poll()

        thread = threading.Thread(target=keep_polling, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            watcher.poll()


@contextlib.contextmanager
def counting(what: str, total: int) -> Iterator[tuple[Callable[[], None], Callable[[str], None]]]:
    """One bar for work in this process. Gives functions that advance it and print above it."""
    with _bars() as bars:
        task = bars.add_task(f"{total} {what}", total=total)
        say = functools.partial(bars.console.print, markup=False, soft_wrap=True)
        yield functools.partial(bars.update, task, advance=1, refresh=True), say


def _bars() -> Progress:
    console = Console(stderr=True, highlight=False, emoji=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    return Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )


def _modified(plan: Plan) -> int:
    try:
        return plan.record_path.stat().st_mtime_ns
    except OSError:
        return 0


def _share(plan: Plan) -> float | None:
    try:
        return float(progress_path(plan).read_text())
    except (OSError, ValueError):
        return None

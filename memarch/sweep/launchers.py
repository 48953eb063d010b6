"""Where calls run: in this process, in workers on this machine, or on a cluster."""

import contextlib
import io
import logging
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass
from functools import _lru_cache_wrapper, lru_cache, partial
from typing import Any, NamedTuple

import cloudpickle
import joblib
from joblib.externals.loky import ProcessPoolExecutor, process_executor

from memarch.errors import LOG_FORMAT, UsageError, first_line
from memarch.sweep.interactive import is_interactive
from memarch.sweep.job import Job
from memarch.sweep.machine import gpu_is_broken, tune_process

Call = Callable[[], Any]
Finished = Iterator[tuple[int, Any]]
"""Each call's index with its result or a `Lost`, as they end."""

KILLED = "its process ended early: it crashed, exited, or was killed for lack of memory"
ONE_THREAD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
SUBMITIT_SHARED = (
    *("timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes"),
    *("name", "stderr_to_stdout"),
)


class Lost(NamedTuple):
    reason: str


class Launcher:
    """Runs everything in this process, one call after another, as a debugger needs."""

    runs_here = True
    most = 0
    """The worker processes on this machine."""

    def ready_for(self, jobs: Sequence[Job]) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def widen(self, jobs: Sequence[Job], per_gpu: int) -> None:
        """Now that the jobs are measured, let so many share a GPU."""

    def check(self, calls: Sequence[Call], seconds: float | None) -> Finished:
        """Short calls, which always run on this machine."""
        return ((index, call()) for index, call in enumerate(calls))

    def launch(self, calls: Sequence[Call]) -> Finished:
        return self.check(calls, None)


@dataclass
class _Worker:
    executor: ProcessPoolExecutor
    ready: Future[Any]
    """Ends once the process has imported memarch, which no time limit should count."""
    index: int = 0
    deadline: float = math.inf


class LocalLauncher(Launcher):
    """Each worker is a pool of one process, so a call that dies or hangs takes no other with it."""

    def __init__(self, count: int = -1, spare_caller: bool = False) -> None:
        """`count` is -1 for as many as the jobs ask for. `spare_caller` runs nothing in here."""
        self.count, self.spare_caller, self.most = count, spare_caller, 0
        self.idle: list[_Worker] = []
        self.busy: dict[Future[Any], _Worker] = {}

    @contextlib.contextmanager
    def ready_for(self, jobs: Sequence[Job]) -> Iterator[None]:
        wanted = self.count if self.count > 0 else min(job.workers() for job in jobs)
        wanted = max(1, joblib.cpu_count() + 1 + self.count) if self.count < -1 else wanted
        apart = len(jobs) > 1 or jobs[0].isolated or self.spare_caller
        self.most = min(wanted, len(jobs)) if apart else 0
        self.idle = [_started_worker() for _ in range(self.most)]
        try:
            yield
        finally:
            for worker in (*self.idle, *self.busy.values()):
                worker.executor.shutdown(kill_workers=True)
            self.idle, self.busy = [], {}

    def widen(self, jobs: Sequence[Job], per_gpu: int) -> None:
        if self.most and self.count == -1:
            wanted = min(len(jobs), *(job.workers(per_gpu) for job in jobs))
            self.most = max(self.most, wanted)

    def check(self, calls: Sequence[Call], seconds: float | None) -> Finished:
        if not self.most:
            yield from super().check(calls, seconds)
            return
        waiting = list(enumerate(map(_pickled, calls)))
        while waiting or self.busy:
            while waiting and len(self.busy) < self.most:
                worker = self.idle.pop() if self.idle else _started_worker()
                (worker.index, call), worker.deadline = waiting.pop(0), math.inf
                try:
                    self.busy[worker.executor.submit(_in_worker, call)] = worker
                except BrokenExecutor:  # it was killed while idle
                    waiting.insert(0, (worker.index, call))
            wait(self.busy, 0.2, FIRST_COMPLETED)
            for future, worker in list(self.busy.items()):
                if seconds and worker.ready.done():
                    worker.deadline = min(worker.deadline, time.monotonic() + seconds)
                if future.done() or time.monotonic() > worker.deadline:
                    yield worker.index, self._collect(future, seconds)

    def _collect(self, future: Future[Any], seconds: float | None) -> Any:
        worker = self.busy.pop(future)
        if future.done() and not isinstance(future.exception(), BrokenExecutor):
            self.idle.append(worker)
            return future.result()
        hung = f"it hung in the check before the sweep, which may take check_seconds={seconds}"
        reason = KILLED if future.done() else hung
        worker.executor.shutdown(kill_workers=True)
        return Lost(reason)


class SubmititLauncher(LocalLauncher):
    """Takes the settings of Hydra's submitit launchers, which give up at the first lost job."""

    def __init__(self, cluster: str, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.cluster, self.settings, self.runs_here = cluster, dict(settings), cluster == "local"

    def launch(self, calls: Sequence[Call]) -> Finished:
        """On this machine submitit starts every job at once, so they go a few at a time."""
        at_once = max(1, self.most if self.runs_here else len(calls))
        for first in range(0, len(calls), at_once):
            yield from ((first + n, end) for n, end in self._submit(calls[first:][:at_once]))

    def _submit(self, calls: Sequence[Call]) -> Finished:
        import submitit
        from submitit.core.utils import FailedJobError, UncompletedJobError

        # Asked for no GPUs, its local executor would hide them all.
        unhides = self.runs_here and not self.settings.get("gpus_per_node")
        visible = os.environ.get(VISIBLE_GPUS)

        class Requeued(submitit.helpers.Checkpointable):
            def __call__(self, call: bytes) -> Any:
                if unhides:
                    del os.environ[VISIBLE_GPUS]
                    os.environ.update({} if visible is None else {VISIBLE_GPUS: visible})
                return _unpickled_call(call)

        named = {
            key if key in SUBMITIT_SHARED else f"{self.cluster}_{key}": value
            for key, value in self.settings.items()
        }
        folder = named.pop(f"{self.cluster}_submitit_folder")
        retries = {key: named.pop(key) for key in list(named) if key.endswith("max_num_timeout")}
        executor = submitit.AutoExecutor(folder, self.cluster, **retries)
        executor.update_parameters(**named)
        try:
            jobs = executor.map_array(Requeued(), list(map(_pickled, calls)))
        except FailedJobError as refusal:
            last_line = str(refusal).strip().rpartition("\n")[2]
            raise OSError(f"the cluster refused the jobs: {last_line}") from refusal
        for job in submitit.helpers.as_completed(jobs, poll_frequency=1):
            try:
                result = job.results()[0]
            except UncompletedJobError as loss:
                result = Lost(f"{first_line(loss)} See {job.paths.stderr}")
            yield jobs.index(job), result


def _started_worker() -> _Worker:
    threads = {name: os.environ.get(name, "1") for name in ONE_THREAD}
    executor = ProcessPoolExecutor(1, initializer=partial(_begin, os.getpid()), env=threads)
    return _Worker(executor, executor.submit(int))


def _begin(parent: int) -> None:
    def exit_with_parent() -> None:
        """Otherwise `kill -9` on the sweep would leave its workers running and holding locks."""
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep hears Ctrl-C, and ends its workers
    threading.Thread(target=exit_with_parent, daemon=True).start()
    logging.basicConfig(format=LOG_FORMAT)
    # loky takes a worker that has grown by 300 MB, as by loading a model, to leak, and ends it.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    tune_process()


def _in_worker(call: bytes) -> Any:
    result = _unpickled_call(call)
    if gpu_is_broken():
        os._exit(1)  # the record is written; the sweep goes on with a new worker
    return result


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """cloudpickle sends a cached function by its name, which a worker could not look up."""
        if isinstance(value, _lru_cache_wrapper) and is_interactive(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)


def _pickled(call: Call) -> bytes:
    """A class from a notebook's cell travels by value, with the globals that it uses."""
    try:
        _Pickler(file := io.BytesIO()).dump(call)
        return file.getvalue()
    except (pickle.PicklingError, TypeError) as error:
        cause = first_line(error)
        raise UsageError(f"a class uses something that no worker can be sent: {cause}") from error


def _unpickled_call(call: bytes) -> Any:
    """Opening a job loads its plug-ins, which may have been broken since the sweep began."""
    try:
        opened = pickle.loads(call)
    except Exception as error:
        return Lost(first_line(error))
    return opened()

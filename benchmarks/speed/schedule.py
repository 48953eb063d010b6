"""Measuring in a second process, so that a slow autotuner or a crash costs only its own rows."""

import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.speed.cases import cases_for
from benchmarks.speed.measure import Bench, Peaks, Row, measure_peaks, refusal, untimed
from memarch.ops.parity import ParityError

SHORTEST_TURN = 30
"""Seconds. One contender may take this or half of the time left, whichever is more."""
EVERYONE = "all, in turns"


def rows_or_reason(bench: Bench, contender: str) -> list[Row]:
    try:
        return bench.rows(contender)
    except Exception as fault:
        wrong = isinstance(fault, ParityError) or isinstance(fault.__cause__, ParityError)
        reason = " ".join(f"{type(fault).__name__}: {fault}".split())[:300]
        return [untimed(bench.case, contender, "wrong" if wrong else "missing", reason)]


def _serve(pipe: Connection, device_name: str, peaks: Peaks | None) -> None:
    device, cases, bench = torch.device(device_name), cases_for(device_name), None
    if device.type == "cpu":
        torch.set_num_threads(1)
    peaks = peaks or measure_peaks(device)
    while True:
        index, contender = pipe.recv()
        if bench is None or bench.case is not cases[index]:
            bench = None  # frees the last case's inputs first
            bench = Bench(cases[index], device, peaks)
        rows = bench.in_turns() if contender == EVERYONE else rows_or_reason(bench, contender)
        pipe.send((peaks, rows))


class Schedule:
    def __init__(self, device: str, deadline: float) -> None:
        self.device, self.deadline, self.cases = device, deadline, cases_for(device)
        self.peaks: Peaks | None = None
        self._worker: Any = None

    def run(self, cores: list[str]) -> list[Row]:
        rows = []
        try:
            for index, case in enumerate(self.cases):
                if case.core.name in cores:
                    print(case.name, file=sys.stderr, flush=True)
                    rows += self._case(index)
        finally:
            self._stop()
        return rows

    def _case(self, index: int) -> list[Row]:
        case, rows = self.cases[index], []
        for contender in case.contenders():
            refused = refusal(case, contender, self.device)
            rows += [refused] if refused else self._measure(index, contender)
        if self.device != "cpu" or self._worker is None:
            return rows
        again = {(row.contender, row.mode): row for row in self._measure(index, EVERYONE)}
        rows = [again.pop((row.contender, row.mode), row) for row in rows]
        return [*rows, *again.values()]  # what is left says why there were no turns

    def _measure(self, index: int, contender: str) -> list[Row]:
        case, left = self.cases[index], self.deadline - time.monotonic()
        if left <= 0:
            return [untimed(case, contender, "skipped", "the time budget was spent")]
        if self._worker is None:
            self._start()
        turn = min(left, max(left / 2, SHORTEST_TURN))
        try:
            self._pipe.send((index, contender))
            if not self._pipe.poll(turn):
                self._stop()
                return [untimed(case, contender, "skipped", f"not done in its {turn:.0f} s")]
            self.peaks, rows = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._stop()
            return [untimed(case, contender, "missing", "its process died; see the error output")]
        if any("CUDA" in row.reason or "HIP" in row.reason for row in rows):
            self._stop()  # a device error breaks every later call of its process
        return rows

    def _start(self) -> None:
        os.environ["TRITON_INTERPRET"] = "0"
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._worker = context.Process(target=_serve, args=(far_end, self.device, self.peaks))
        self._worker.start()
        far_end.close()

    def _stop(self) -> None:
        if self._worker is not None:
            self._worker.kill()
            self._worker.join()
            self._worker = None

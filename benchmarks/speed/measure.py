"""Time, memory and distance from the roofline, for one contender on one case."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.speed.cases import LONGEST_TOKEN_LOOP, Case
from benchmarks.speed.peers import Prepared, differentiable
from memarch.ops.parity import ParityError, error_limit, relative_error
from memarch.ops.work import work_of

FORWARD, TRAINING, DECODE = "forward", "forward+backward", "decode"
SAMPLING_SECONDS, FEWEST_SAMPLES = 0.15, 5
ROUNDS = 7
"""On a CPU the contenders take turns, so that a spell of other load slows them all alike."""
LONGEST_WARMED = 0.01
"""Seconds. A call that takes longer has little to gain from the caches that an earlier one left."""
COMPARED_NUMBERS = 2**20


@dataclass(frozen=True)
class Row:
    core: str
    case: str
    contender: str
    peer: bool
    mode: str = ""
    status: str = "ok"
    """ok; missing, if it cannot run here; wrong; or skipped."""
    reason: str = ""
    median_ms: float | None = None
    p10_ms: float | None = None
    p90_ms: float | None = None
    samples: int | None = None
    peak_mib: float | None = None
    times_roofline: float | None = None
    error: float | None = None
    speedup: float | None = None
    """The first peer's time over this one's."""
    speedup_over_best_peer: float | None = None


class Peaks(NamedTuple):
    flops: float
    bytes: float
    """Both are rates a second."""


def untimed(case: Case, contender: str, status: str, reason: str) -> Row:
    peer = contender in case.peers
    return Row(case.core.name, case.name, contender, peer, status=status, reason=reason)


def refusal(case: Case, contender: str, device: str) -> Row | None:
    """The row of a contender that is not even tried."""
    if contender in ("triton", "fla") and device != "cuda":
        return untimed(case, contender, "missing", "needs a GPU; the interpreter is never timed")
    if contender == "numba" and device != "cpu":
        return untimed(case, contender, "missing", "runs on a CPU only")
    if contender == "reference" and case.time > LONGEST_TOKEN_LOOP:
        return untimed(case, contender, "skipped", "too long for a float64 token loop")
    return None


def sample_seconds(run: Callable[[], Any], device: torch.device) -> list[float]:
    run()
    return _samples(run, device, SAMPLING_SECONDS, FEWEST_SAMPLES)


def _samples(
    run: Callable[[], Any], device: torch.device, seconds: float, fewest: int
) -> list[float]:
    def clock() -> float:
        if device.type == "cpu":
            return time.process_time()  # time that other processes take does not count
        torch.cuda.synchronize(device)
        return time.perf_counter()

    samples, spent = list[float](), 0.0
    while len(samples) < fewest or spent < seconds:
        start = clock()
        run()
        samples.append(clock() - start)
        spent += samples[-1]
    return samples


def peak_bytes(run: Callable[[], Any], device: torch.device) -> int:
    """The most that torch's allocator holds during a call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    assert profile.kineto_results is not None
    events: list[Any] = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def measure_peaks(device: torch.device) -> Peaks:
    """The best rates of a large matrix product, and of a copy that outgrows the caches."""
    on_gpu = device.type == "cuda"
    side, dtype = (8192, torch.bfloat16) if on_gpu else (768, torch.float32)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    product = torch.empty_like(matrix)
    source, target = torch.ones(2, 2**27 if on_gpu else 2**25, device=device)
    multiplying = sample_seconds(lambda: torch.mm(matrix, matrix, out=product), device)
    copying = sample_seconds(lambda: target.copy_(source), device)
    return Peaks(2 * side**3 / min(multiplying), 2 * source.nbytes / min(copying))


def _tail(x: Tensor) -> Tensor:
    return x.flatten()[-COMPARED_NUMBERS:].cpu()


def _bytes(tree: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(tree) if isinstance(x, Tensor))


class Bench:
    """One case's inputs, which all its contenders share."""

    def __init__(self, case: Case, device: torch.device, peaks: Peaks) -> None:
        self.case, self.device, self.peaks = case, device, peaks
        self.call = case.arguments(device)
        with torch.no_grad():
            results = case.core("torch", **self.call)
        self.expected, self.written = _tail(tree_leaves(results)[0]), _bytes(results)
        self.timed: list[tuple[Row, Callable[[], Any]]] = []

    @cached_property
    def least_seconds(self) -> tuple[float, float]:
        """For the forward pass's arithmetic, and for its unavoidable traffic."""
        work = work_of(self.case.core.name, self.call)
        unread = sum(x.nbytes * (1 - float(mask.float().mean())) for x, mask in work.reads)
        traffic = _bytes(dict(self.call)) - unread + self.written
        return work.flops / self.peaks.flops, traffic / self.peaks.bytes

    def prepare(self, contender: str) -> Prepared:
        if contender in self.case.peers:
            return self.case.peers[contender](self.call)

        def run() -> Tensor:  # through the dispatcher, so a kernel passes its parity check first
            results = self.case.core(contender, **self.call)
            return results if isinstance(results, Tensor) else results[0]

        return run, differentiable(self.call)

    def rows(self, contender: str) -> list[Row]:
        run, inputs = self.prepare(contender)
        with torch.no_grad():
            output = run()
            error = relative_error(_tail(output), self.expected)
            if error > error_limit(self.call, self.device):
                raise ParityError(f"its output differs from the torch backend's by {error:.1e}")
            row = replace(untimed(self.case, contender, "ok", ""), error=error)
            forward = self._timed(row, FORWARD if self.case.time > 1 else DECODE, run)
        if forward.mode == DECODE:
            return [forward]
        cotangent = torch.randn_like(output)

        def train() -> None:
            torch.autograd.grad(run(), inputs, cotangent, allow_unused=True)

        return [forward, self._timed(row, TRAINING, train)]

    def in_turns(self) -> list[Row]:
        """The rows so far, timed again in turns. No ratio is taken to the slow reference."""
        timed = [
            (row, run, list[float]()) for row, run in self.timed if row.contender != "reference"
        ]
        for row, run, samples in ROUNDS * timed:
            with torch.set_grad_enabled(row.mode == TRAINING):
                if (row.median_ms or 0) < 1e3 * LONGEST_WARMED:
                    run()
                samples += _samples(run, self.device, SAMPLING_SECONDS / ROUNDS, 1)
        return [self._with_times(row, samples) for row, _, samples in timed]

    def _timed(self, row: Row, mode: str, run: Callable[[], Any]) -> Row:
        on_cpu = self.device.type == "cpu"  # where `in_turns` takes most of the samples
        samples = _samples(run, self.device, 0, 3) if on_cpu else sample_seconds(run, self.device)
        row = replace(row, mode=mode, peak_mib=peak_bytes(run, self.device) / 2**20)
        self.timed.append((row := self._with_times(row, samples), run))
        return row

    def _with_times(self, row: Row, samples: list[float]) -> Row:
        deciles = statistics.quantiles(samples, n=10, method="inclusive")
        arithmetic, traffic = self.least_seconds
        if row.mode == TRAINING:
            # Backward has two products for each forward one, and moves every tensor's gradient.
            arithmetic, traffic = 3 * arithmetic, 2 * traffic
        return replace(
            row,
            median_ms=1e3 * deciles[4],
            p10_ms=1e3 * deciles[0],
            p90_ms=1e3 * deciles[8],
            samples=len(samples),
            times_roofline=deciles[4] / max(arithmetic, traffic),
        )

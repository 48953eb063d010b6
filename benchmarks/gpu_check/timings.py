"""Our kernels beside their peers, on the calls of `python -m benchmarks.speed`."""

import statistics
from functools import lru_cache, partial
from typing import Any

import torch

from benchmarks.gpu_check.ledger import Ledger, Result
from benchmarks.gpu_check.worker import work
from benchmarks.speed import cases, peers
from benchmarks.speed.measure import sample_seconds
from memarch.ops.parity import Arguments, ParityError, error_limit, relative_error

OURS = "triton"
COMPARED_NUMBERS = 2**20


def time_kernels(ledger: Ledger, device: str) -> None:
    tiny = cases.recurrence((1, 3, 1, 4), {"FLA": peers.fla("fla.ops", "chunk_gated_delta_rule")})
    chosen, items = cases.cases_for(device) if device == "cuda" else [tiny], {}
    calls = lru_cache(1)(lambda index: _call_and_output(chosen[index], torch.device(device)))

    def run(index: int, contender: str, mode: str) -> Result:
        try:
            return _timed(chosen[index], *calls(index), contender, mode)
        except Exception as fault:
            if contender == OURS:
                raise
            return {"status": "skipped", "detail": f"{type(fault).__name__}: {fault}"}

    for index, case in enumerate(chosen):
        # Apart, since FLA may run forward and refuse backward.
        for mode in ("forward", "forward+backward") if case.time > 1 else ("decode",):
            for contender in (OURS, *case.peers):
                items[f"{case.name}|{mode}|{contender}"] = partial(run, index, contender, mode)
    work(ledger, items)


def _call_and_output(case: cases.Case, device: torch.device) -> tuple[Arguments, torch.Tensor]:
    call = case.arguments(device)
    with torch.no_grad():
        return call, _tail(_first(case.core("torch", **call)))


def _timed(
    case: cases.Case, call: Arguments, expected: torch.Tensor, contender: str, mode: str
) -> Result:
    if contender == OURS:  # through the dispatcher, as a layer calls it
        forward, inputs = lambda: _first(case.core(OURS, **call)), peers.differentiable(call)
    else:
        forward, inputs = case.peers[contender](call)
    with torch.no_grad():
        output = forward()
    if (error := relative_error(_tail(output), expected)) > error_limit(call, output.device):
        raise ParityError(f"its output differs from the torch backend's by {error:.1e}")
    cotangent = torch.randn_like(output)

    def train() -> None:
        torch.autograd.grad(forward(), inputs, cotangent, allow_unused=True)

    with torch.set_grad_enabled(training := mode == "forward+backward"):
        samples = sample_seconds(train if training else forward, output.device)
    return {"ms": 1e3 * statistics.median(samples)}


def _first(results: Any) -> torch.Tensor:
    return results if isinstance(results, torch.Tensor) else results[0]


def _tail(x: torch.Tensor) -> torch.Tensor:
    return x.flatten()[-COMPARED_NUMBERS:].cpu()

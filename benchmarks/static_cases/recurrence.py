"""The decay-plus-rank-one recurrence."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.static_cases import Case, meta
from memarch_kernels.recurrence import linear_recurrence

LARGE = (8, 4096, 16, 128, 128)
SMALL = (256, 256, 2, 32, 32)


def in_fla(op: str) -> Callable[..., Any]:
    def call(*, erase: None, state: Any, **arguments: Any) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        function = getattr(importlib.import_module("fla.ops"), op)
        return function(**given, initial_state=state, output_final_state=True)

    return call


def case(
    shape: tuple[int, int, int, int, int],
    decay: str,
    rule: str,
    dtype: torch.dtype = torch.bfloat16,
    *,
    state: bool = False,
    read: bool = True,
    grad: bool = True,
    fla: str | None = None,
) -> Case:
    batch, time, heads, d_k, d_v = shape

    def sequence(*width: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return meta(batch, time, heads, *width, dtype=dtype, grad=grad)

    gate_width = (d_k,) if decay == "channel" else ()
    arguments = {
        "q": sequence(d_k) if read else None,
        "k": sequence(d_k),
        "v": sequence(d_v),
        "g": None if decay == "no" else sequence(*gate_width, dtype=torch.float32),
        "beta": sequence() if rule == "delta" else None,
        "erase": sequence(d_k) if rule == "erase" else None,
        "state": meta(batch, heads, d_k, d_v, dtype=torch.float32, grad=grad) if state else None,
        "scale": d_k**-0.5,
    }
    name = (
        f"{rule} rule, {decay} decay, B={batch} T={time} H={heads} d_k={d_k} d_v={d_v}, "
        f"{str(dtype).removeprefix('torch.')}{'' if read else ', state only'}"
    )
    return Case(name, linear_recurrence, arguments, in_fla(fla) if fla else None)


def packed(time: int, sequences: int, decay: str) -> Case:
    """The delta rule on one row of packed sequences, with two value heads to a key head."""
    plain = case((1, time, *LARGE[2:]), decay, "delta")
    heads, d_k = LARGE[2:4]
    arguments = {name: meta(1, time, heads // 2, d_k, dtype=torch.bfloat16) for name in "qk"}
    arguments["cu_seqlens"] = meta(sequences + 1, dtype=torch.int32, grad=False)
    name = f"{plain.name}, {sequences} packed, {heads // 2} key heads"
    return Case(name, linear_recurrence, {**plain.arguments, **arguments})


HEADLINE = [
    case(LARGE, "scalar", "delta", fla="chunk_gated_delta_rule"),
    case(SMALL, "scalar", "delta", fla="chunk_gated_delta_rule"),
    case(LARGE, "channel", "plain", fla="chunk_gla"),
    case(LARGE, "channel", "delta", fla="chunk_kda"),
    case((64, 1, 16, 128, 128), "scalar", "delta", state=True, grad=False),
]

QUICK = [HEADLINE[0], case((6000, 77, 16, 128, 128), "scalar", "delta"), HEADLINE[-1]]

# Widths at each change of chunk size or stages. Per-channel `erase` takes the most shared memory.
MATRIX = [
    case((2, time, 2, d_k, d_v), decay, rule, dtype, state=True, read=read)
    for dtype in (torch.bfloat16, torch.float32)
    for time, d_k, d_v, decay, rule, read in (
        (100, 256, 256, "channel", "erase", True),
        (100, 128, 128, "channel", "erase", True),
        (100, 256, 256, "scalar", "delta", True),
        (100, 64, 64, "scalar", "erase", True),
        (100, 4, 256, "no", "delta", False),
        (1, 24, 4, "channel", "plain", True),
    )
] + [packed(32768, 16, "scalar"), packed(77, 1, "scalar"), packed(32768, 16, "channel")]

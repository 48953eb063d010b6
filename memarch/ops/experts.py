"""Routed SwiGLU experts, with no token dropped."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from memarch.ops.arguments import (
    accumulator_dtype,
    check_same_dtype,
    check_shapes,
    holds_integers,
    is_traced,
)
from memarch.ops.dispatch import Core
from memarch.ops.parity import PROBE_TIME, Arguments, Draw

DENSE_UP_TO = 256
"""Total hidden units below which running every expert is cheaper than sorting the tokens."""


def swiglu_experts(
    x: Tensor,
    route: Tensor,
    mix: Tensor,
    *,
    w_in: Tensor,
    w_out: Tensor,
    backend: str = "auto",
) -> Tensor:
    """y = Σ_n mix_n · (SiLU(x W_gate[e]) ⊙ x W_up[e]) W_out[e], where e = route_n.

    `x` is `[tokens, d_in]`; `route` and `mix` are `[tokens, chosen]`. `w_in` is
    `[experts, d_in, 2 · hidden]`, gate columns first, and `w_out` is `[experts, hidden, d_out]`.
    A route that names no expert raises on a CPU. Checking would stall a GPU, so there the kernel
    gives that token NaN.
    """
    sizes = check_shapes(
        "swiglu_experts",
        x=(x, "tokens d_in"),
        route=(route, "tokens chosen"),
        mix=(mix, "tokens chosen"),
        w_in=(w_in, "experts d_in both"),
        w_out=(w_out, "experts hidden d_out"),
    )
    check_same_dtype("swiglu_experts", x=x, w_in=w_in, w_out=w_out)
    if sizes["both"] != 2 * sizes["hidden"]:
        raise ValueError(
            f"swiglu_experts: w_in needs {2 * sizes['hidden']} columns, got {sizes['both']}"
        )
    if not holds_integers(route):
        raise TypeError(f"swiglu_experts: route must be integers, got {route.dtype}")
    if route.is_cpu and not is_traced():
        low, high = map(int, route.aminmax())
        if low < 0 or high >= sizes["experts"]:
            raise ValueError(
                f"swiglu_experts: route must be from 0 to {sizes['experts'] - 1}, "
                f"got {low if low < 0 else high}"
            )
    mix = mix.to(accumulator_dtype(x.dtype))
    return EXPERTS(backend, x=x, route=route.long(), mix=mix, w_in=w_in, w_out=w_out)


def _swiglu(projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, dim=-1)
    return F.silu(gate) * up


def reference_experts(
    *, x: Tensor, route: Tensor, mix: Tensor, w_in: Tensor, w_out: Tensor
) -> Tensor:
    into, out_of = w_in.double().unbind(), w_out.double().unbind()
    outputs = []
    for token, experts, shares in zip(x.double(), route.tolist(), mix.double(), strict=True):
        outputs.append(
            shares @ torch.stack([_swiglu(token @ into[e]) @ out_of[e] for e in experts])
        )
    return torch.stack(outputs).to(x.dtype)


def grouped_experts(
    *, x: Tensor, route: Tensor, mix: Tensor, w_in: Tensor, w_out: Tensor
) -> Tensor:
    experts, hidden, _ = w_out.shape
    tokens, into, out_of = (t.to(mix.dtype) for t in (x, w_in, w_out))
    # Group sizes would have to be read on the host, which a CUDA graph cannot do.
    if experts * hidden <= DENSE_UP_TO or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        shares = mix.new_zeros(len(x), experts).scatter_add(1, route, mix)
        gate, up = (tokens @ w.transpose(0, 1).flatten(1) for w in into.chunk(2, dim=-1))
        active = (F.silu(gate) * up).view(-1, experts, hidden) * shares[..., None]
        return (active.flatten(1) @ out_of.flatten(0, 1)).to(x.dtype)
    order = route.flatten().argsort(stable=True)
    owners, counts = order // route.shape[1], route.flatten().bincount(minlength=experts)
    rows = tokens.index_select(0, owners)
    if _suits_grouped_mm(into) and _suits_grouped_mm(out_of):
        ends = counts.cumsum(0, dtype=torch.int32)
        outputs = F.grouped_mm(_swiglu(F.grouped_mm(rows, into, offs=ends)), out_of, offs=ends)
    else:
        groups = zip(rows.split(counts.tolist()), into, out_of, strict=True)
        outputs = torch.cat([_swiglu(g @ a) @ b for g, a, b in groups])
    shares = mix.flatten().index_select(0, order)[:, None]
    y = outputs.new_zeros(len(x), outputs.shape[1])
    return y.index_add_(0, owners, outputs * shares).to(x.dtype)


def _suits_grouped_mm(weights: Tensor) -> bool:
    """On a CPU it takes float32 rows that start at multiples of 16 bytes."""
    return (
        weights.is_cpu
        and weights.dtype == torch.float32
        and weights.is_contiguous()
        and not any(count % 4 for count in (*weights.shape[1:], weights.storage_offset()))
    )


def _probe_widths(call: Arguments) -> tuple[int, ...]:
    """d_in, hidden and d_out, cut to just over the widest tile. Their alignment is kept."""
    widths = call["x"].shape[1], *call["w_out"].shape[1:]
    return tuple(min(width, 272 + width % 16) for width in widths)


def _is_transposed(weights: Tensor) -> bool:
    return weights.stride(1) < weights.stride(2)


def _variant(call: Arguments) -> Hashable:
    return _probe_widths(call), _is_transposed(call["w_in"]), _is_transposed(call["w_out"])


def _probe(draw: Draw, call: Arguments) -> Arguments:
    """Two experts with more than a tile of 128 rows each, and an empty one between them."""
    d_in, hidden, d_out = _probe_widths(call)
    picks = (2 * PROBE_TIME, 2)

    def weights(rows: int, columns: int, like: Tensor) -> Tensor:
        drawn = draw.normal(3, rows, columns, like=like, std=rows**-0.5)
        return drawn.mT.contiguous().mT if _is_transposed(like) else drawn

    return {
        "x": draw.normal(picks[0], d_in, like=call["x"]),
        "route": 2 * draw.integers(*picks, like=call["route"], high=2),
        "mix": draw.uniform(*picks, like=call["mix"]),
        "w_in": weights(d_in, 2 * hidden, call["w_in"]),
        "w_out": weights(hidden, d_out, call["w_out"]),
    }


EXPERTS = Core(
    name="swiglu_experts",
    reference=reference_experts,
    batched=grouped_experts,
    kernels={"triton": "memarch_kernels.experts:swiglu_experts"},
    order={"cuda": ("triton",)},
    probe=_probe,
    variant=_variant,
)

"""Exact top-k search by inner product, and the weighted gather that follows it."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

from memarch.ops.arguments import accumulator_dtype, check_same_dtype, check_shapes, holds_integers
from memarch.ops.dispatch import Core
from memarch.ops.parity import PROBE_BATCH, PROBE_TIME, Arguments, Draw

SCORES_PER_CHUNK = 2**24


def topk_search(
    q: Tensor, k: Tensor, count: int, *, live: Tensor | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The `count` largest q·k of each query, best first, and their keys' indices.

    Both are `[batch, time, heads, count]`, and the scores are differentiable. `live` is
    `[batch, keys, heads, 2]`: query t sees a key if live[0] ≤ t < live[1]. Where fewer than `count`
    keys are visible, the score is −inf and the index −1. Backends may order exact ties differently.
    """
    check_shapes(
        "topk_search",
        q=(q, "batch time heads d_k"),
        k=(k, "batch keys heads d_k"),
        live=(live, "batch keys heads ends"),
    )
    check_same_dtype("topk_search", q=q, k=k)
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"topk_search: count must be an int of at least 1, got {count!r}")
    if live is not None and (live.shape[-1] != 2 or not holds_integers(live)):
        raise ValueError("topk_search: live must hold an integer start and stop for each key")
    return SEARCH(backend, q=q, k=k, count=count, live=live)


def topk_gather(v: Tensor, indices: Tensor, weights: Tensor, *, backend: str = "auto") -> Tensor:
    """Σ_n weights_n · v[indices_n], as `[batch, time, heads, d_v]`.

    An index outside `v`, such as the search's −1, adds nothing whatever its weight.
    """
    check_shapes(
        "topk_gather",
        v=(v, "batch keys heads d_v"),
        indices=(indices, "batch time heads count"),
        weights=(weights, "batch time heads count"),
    )
    check_same_dtype("topk_gather", v=v)
    if not holds_integers(indices):
        raise TypeError(f"topk_gather: indices must be integers, got {indices.dtype}")
    return GATHER(
        backend, v=v, indices=indices.long(), weights=weights.to(accumulator_dtype(v.dtype))
    )


def reference_search(
    *, q: Tensor, k: Tensor, count: int, live: Tensor | None
) -> tuple[Tensor, Tensor]:
    found = []
    for t in range(q.shape[1]):
        scores = einsum(q[:, t].double(), k.double(), "b h d, b s h d -> b h s")
        if live is not None:
            visible = (live[..., 0] <= t) & (t < live[..., 1])
            scores = scores.masked_fill(~visible.mT, -torch.inf)
        found.append(F.pad(scores, (0, count), value=-torch.inf).sort(descending=True, stable=True))
    scores, indices = (torch.stack(part, 1)[..., :count] for part in zip(*found, strict=True))
    return scores.to(accumulator_dtype(q.dtype)), indices.masked_fill(scores == -torch.inf, -1)


def chunked_search(
    *, q: Tensor, k: Tensor, count: int, live: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Search in bounded pieces without a graph, then rescore the winners for their gradient."""
    batch, time, heads, _ = q.shape
    q, k = (x.to(accumulator_dtype(x.dtype)) for x in (q, k))
    step = max(1, SCORES_PER_CHUNK // (batch * heads * k.shape[1]))
    found = []
    with torch.no_grad():
        for start in range(0, time, step):
            scores = einsum(q[:, start : start + step], k, "b t h d, b s h d -> b h t s")
            if live is not None:
                t = torch.arange(start, start + scores.shape[2], device=q.device)[:, None]
                first, stop = rearrange(live, "b s h end -> end b h 1 s")
                scores.masked_fill_((t < first) | (t >= stop), -torch.inf)
            best, where = scores.topk(min(count, k.shape[1]))
            found.append(where.masked_fill(best == -torch.inf, -1))
    indices = torch.cat(found, 2).transpose(1, 2)
    indices = F.pad(indices, (0, count - indices.shape[-1]), value=-1)
    scores = (q[:, :, :, None] * _rows(k, indices)).sum(-1)
    return scores.masked_fill(indices < 0, -torch.inf), indices


def reference_gather(*, v: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    outputs = []
    for t in range(indices.shape[1]):
        chosen = indices[:, t, :, :, None] == torch.arange(v.shape[1], device=v.device)
        mix = weights[:, t, :, :, None].double().where(chosen, 0).sum(2)
        outputs.append(einsum(mix, v.double(), "b h s, b s h d -> b h d"))
    return torch.stack(outputs, 1).to(v.dtype)


def batched_gather(*, v: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    weights = weights.masked_fill((indices < 0) | (indices >= v.shape[1]), 0)
    return (weights[..., None] * _rows(v.to(weights.dtype), indices)).sum(3).to(v.dtype)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """table[b, indices[b, t, h, n], h] as [b, t, h, n, d]; outside it, the nearest row."""
    batch, rows, heads, width = table.shape
    b = torch.arange(batch, device=table.device)[:, None, None, None]
    h = torch.arange(heads, device=table.device)[:, None]
    flat = (b * rows + indices.clamp(0, rows - 1)) * heads + h
    return table.reshape(-1, width).index_select(0, flat.flatten()).view(*indices.shape, width)


def _search_variant(call: Arguments) -> Hashable:
    return call["q"].shape[-1], call["count"]


def _search_probe(draw: Draw, call: Arguments) -> Arguments:
    """Inputs in sixteenths, whose scores are exact in float32, so rounding cannot swap two keys.

    Exact ties go to the earlier key, in the reference and the kernels.
    """
    q, live = call["q"], call["live"]
    heads, width = min(q.shape[2], 2), q.shape[-1]
    time, length = PROBE_TIME, 2 * PROBE_TIME + call["count"]
    if live is not None:
        first = draw.integers(PROBE_BATCH, length, heads, like=live, high=time)
        live = torch.stack([first, first + time // 2], -1)
    return {
        "q": draw.integers(PROBE_BATCH, time, heads, width, like=q, low=-32, high=33) / 16,
        "k": draw.integers(PROBE_BATCH, length, heads, width, like=q, low=-32, high=33) / 16,
        "count": call["count"],
        "live": live,
    }


def _gather_variant(call: Arguments) -> Hashable:
    return call["v"].shape[-1], call["indices"].shape[-1]


def _gather_probe(draw: Draw, call: Arguments) -> Arguments:
    v, indices = call["v"], call["indices"]
    heads = min(v.shape[2], 2)
    picks = (PROBE_BATCH, PROBE_TIME, heads, indices.shape[-1])
    return {
        "v": draw.normal(PROBE_BATCH, PROBE_TIME, heads, v.shape[-1], like=v),
        "indices": draw.integers(*picks, like=indices, low=-1, high=PROBE_TIME),
        "weights": draw.uniform(*picks, like=call["weights"]),
    }


SEARCH = Core(
    name="topk_search",
    reference=reference_search,
    batched=chunked_search,
    kernels={"triton": "memarch_kernels.topk:topk_search"},
    order={"cuda": ("triton",)},
    probe=_search_probe,
    variant=_search_variant,
)
GATHER = Core(
    name="topk_gather",
    reference=reference_gather,
    batched=batched_gather,
    kernels={"triton": "memarch_kernels.topk:topk_gather"},
    order={"cuda": ("triton",)},
    probe=_gather_probe,
    variant=_gather_variant,
)

"""Softmax attention over a cache, with a window, sinks and block lists."""

from collections.abc import Hashable

import torch
from einops import einsum
from torch import Tensor

from memarch.ops.arguments import accumulator_dtype, check_same_dtype, check_shapes, holds_integers
from memarch.ops.dispatch import Core, check_backend_name
from memarch.ops.parity import PROBE_BATCH, PROBE_TIME, Arguments, Draw

QUERY_CHUNK = 128
FEW_QUERIES, LARGE_CACHE = 4, 2**17
"""The CPU kernel takes 16 queries at a time, so `torch` is faster for so few on so many numbers."""


def softmax_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    sinks: int = 0,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    scale: float | None = None,
    recency: Tensor | None = None,
    rival: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return the outputs, and the log-sum-exp `[batch, time, heads]` that lets branches merge.

    `k` and `v` hold the cache followed by the new tokens, so query i has position
    p = keys − time + i, and sees keys j ≤ p (every key, without `causal`). `window` or `blocks`
    narrows that to the union of p − j < window, j < sinks, and j // block_size in the query's
    list. `blocks` is `[batch, time, heads, n]`; negative entries are padding. Query heads may
    share key heads. A query that sees nothing gets 0, with a log-sum-exp of −inf.

    `recency` is `[heads]`: a logit falls by it times the share that later keys have in the plain
    softmax. `rival` is `[batch, time, heads]`, the logit of a still later key that only takes part
    in those shares. No GPU kernel has either, so there `torch` runs such a call.
    """
    sizes = check_shapes(
        "softmax_attention",
        q=(q, "batch time heads d_k"),
        k=(k, "batch keys key_heads d_k"),
        v=(v, "batch keys key_heads d_v"),
        blocks=(blocks, "batch time heads n"),
        recency=(recency, "heads"),
        rival=(rival, "batch time heads"),
    )
    check_same_dtype("softmax_attention", q=q, k=k, v=v)
    for name, value in {"window": window, "sinks": sinks, "block_size": block_size}.items():
        if value is not None and not isinstance(value, int):
            raise TypeError(f"softmax_attention: {name} must be an int, got {value!r}")
    faults = {
        "heads must be a multiple of key heads": sizes["heads"] % sizes["key_heads"],
        "causal attention needs a key for each query": causal and sizes["keys"] < sizes["time"],
        "a window needs causal=True": window is not None and not causal,
        "window must be at least 1": window is not None and window < 1,
        "sinks must not be negative": sinks < 0,
        "blocks and block_size go together": (blocks is None) != (block_size is None),
        "block_size must be at least 1": block_size is not None and block_size < 1,
        "blocks must be integers": blocks is not None and not holds_integers(blocks),
    }
    for message, found in faults.items():
        if found:
            raise ValueError(f"softmax_attention: {message}")
    ordered = {} if recency is None else {"recency": recency, "rival": rival}
    check_backend_name(backend)
    if ordered and (backend in ("triton", "fla") or (backend == "auto" and not q.is_cpu)):
        backend = "torch"
    if backend == "auto" and q.is_cpu and sizes["time"] < FEW_QUERIES and k.numel() > LARGE_CACHE:
        backend = "torch"
    return SOFTMAX(
        backend,
        **ordered,
        q=q,
        k=k,
        v=v,
        causal=causal,
        window=window,
        sinks=sinks,
        blocks=blocks,
        block_size=block_size,
        scale=sizes["d_k"] ** -0.5 if scale is None else float(scale),
    )


def reference_attention(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: int | None,
    sinks: int,
    blocks: Tensor | None,
    block_size: int | None,
    scale: float,
    recency: Tensor | None = None,
    rival: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    time, group = q.shape[1], q.shape[2] // k.shape[2]
    keys, values = (x.double().repeat_interleave(group, dim=2) for x in (k, v))
    j = torch.arange(k.shape[1], device=q.device)
    outputs, totals = [], []
    for t in range(time):
        position = k.shape[1] - time + t
        seen = (j < sinks) | (window is None and blocks is None)
        if window is not None:
            seen = seen | (position - j < window)
        if blocks is not None and block_size is not None:
            seen = seen | (blocks[:, t, :, :, None] == j // block_size).any(2)
        if causal:
            seen = seen & (j <= position)
        scores = scale * einsum(q[:, t].double(), keys, "b h d, b s h d -> b h s")
        weights, total = _masked_softmax(scores, seen)
        if recency is not None:
            left = 1 if rival is None else (total - rival[:, t]).sigmoid()[..., None]
            later = 1 - left * weights.cumsum(-1)
            weights, total = _masked_softmax(scores - recency[:, None] * later, seen)
        outputs.append(einsum(weights, values, "b h s, b s h d -> b h d"))
        totals.append(total)
    return torch.stack(outputs, 1).to(v.dtype), torch.stack(totals, 1).to(
        accumulator_dtype(v.dtype)
    )


def chunked_attention(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: int | None,
    sinks: int,
    blocks: Tensor | None,
    block_size: int | None,
    scale: float,
    recency: Tensor | None = None,
    rival: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A block of queries at a time, against only the keys that their windows can reach."""
    time, length, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    wide = accumulator_dtype(v.dtype)
    queries, keys, values = (x.to(wide).transpose(1, 2) for x in (q, k, v))
    if group > 1:
        keys, values = (x.repeat_interleave(group, dim=1) for x in (keys, values))
    outputs, totals = [], []
    for index, chunk in enumerate((queries * scale).split(QUERY_CHUNK, dim=2)):
        rows = slice(index * QUERY_CHUNK, index * QUERY_CHUNK + chunk.shape[2])
        first, last = length - time + rows.start, length - time + rows.stop
        start = max(0, first - window + 1) if window and blocks is None else 0
        reach = min(sinks, start), start, last if causal else length
        seen = None
        if causal or window or blocks is not None:
            j = _reachable(torch.arange(length, device=q.device), 0, *reach)
            distance = torch.arange(first, last, device=q.device)[:, None] - j
        if window is not None:
            seen = (j < sinks) | (distance < window)
        if blocks is not None and block_size is not None:
            listed = (blocks[:, rows].transpose(1, 2)[..., None] == j // block_size).any(-2)
            seen = listed | ((j < sinks) if seen is None else seen)
        if causal:
            seen = distance >= 0 if seen is None else seen & (distance >= 0)
        scores = chunk @ _reachable(keys, 2, *reach).mT
        if seen is None or blocks is not None:
            weights, total = _masked_softmax(scores, seen)
        else:  # a causal query sees at least itself
            bias = torch.zeros_like(distance, dtype=wide).masked_fill(~seen, -torch.inf)
            weights, total = _masked_softmax(scores + bias, None)
        if recency is not None:
            against = None if rival is None else rival[:, rows].mT
            weights, total = _favouring_later(weights, total, recency.to(wide)[:, None], against)
        outputs.append(weights @ _reachable(values, 2, *reach))
        totals.append(total)
    return torch.cat(outputs, 2).transpose(1, 2).to(v.dtype), torch.cat(totals, 2).transpose(1, 2)


def _favouring_later(
    weights: Tensor, total: Tensor, rate: Tensor, rival: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The rival's share lowers every logit alike. Kept out of the weights, lest they vanish."""
    taken = torch.zeros_like(total) if rival is None else (rival - total).sigmoid()
    weights = weights * ((rate * (1 - taken))[..., None] * (weights.cumsum(-1) - 1)).exp()
    left = weights.sum(-1).masked_fill(total == -torch.inf, 1)
    return weights / left[..., None], total + left.log() - rate * taken


def _reachable(x: Tensor, axis: int, sinks: int, start: int, stop: int) -> Tensor:
    recent = x if stop - start == x.shape[axis] else x.narrow(axis, start, stop - start)
    return torch.cat([x.narrow(axis, 0, sinks), recent], axis) if sinks else recent


def _masked_softmax(scores: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and log-sum-exp over the last axis, with finite gradients for empty rows."""
    if seen is None:
        weights = scores.softmax(-1)
        best = scores.argmax(-1, keepdim=True)  # cheaper than a second pass of exponentials
        return weights, (scores.gather(-1, best) - weights.gather(-1, best).log()).squeeze(-1)
    empty = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & ~empty, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True).masked_fill(empty, -torch.inf)
    return scores.softmax(-1).masked_fill(empty, 0), total.squeeze(-1)


def _variant(call: Arguments) -> Hashable:
    q, k, v = call["q"], call["k"], call["v"]
    options = q.shape[2] > k.shape[2], call["causal"], call["sinks"] > 0, call["block_size"]
    return q.shape[-1], v.shape[-1], options


def _probe(draw: Draw, call: Arguments) -> Arguments:
    """Long enough for tiles of 128 (on a CPU, 16) that are skipped, partly and wholly seen."""
    q, v, blocks = call["q"], call["v"], call["blocks"]
    time, cache, window = (19, 120, 30) if q.is_cpu else (2 * PROBE_TIME, 270, 210)
    length = time + cache
    heads = min(q.shape[2], 2)
    key_heads = 1 if q.shape[2] > v.shape[2] else heads
    if blocks is not None:
        count = -(-length // call["block_size"])
        blocks = draw.integers(PROBE_BATCH, time, heads, 3, like=blocks, low=-1, high=count)
    if call.get("recency") is not None:
        call = {**call, "recency": draw.uniform(heads, like=call["recency"], high=8)}
    if call.get("rival") is not None:
        call = {**call, "rival": draw.normal(PROBE_BATCH, time, heads, like=call["rival"], std=4)}
    return {
        **call,
        "q": draw.normal(PROBE_BATCH, time, heads, q.shape[-1], like=q),
        "k": draw.normal(PROBE_BATCH, length, key_heads, q.shape[-1], like=q),
        "v": draw.normal(PROBE_BATCH, length, key_heads, v.shape[-1], like=v),
        "window": call["window"] and (window if blocks is None else 21),
        "sinks": call["sinks"] and 5,
        "blocks": blocks,
        "scale": q.shape[-1] ** -0.5,
    }


SOFTMAX = Core(
    name="softmax_attention",
    reference=reference_attention,
    batched=chunked_attention,
    kernels={
        "triton": "memarch_kernels.softmax:softmax_attention",
        "numba": "memarch_kernels.cpu.softmax:softmax_attention",
    },
    order={"cuda": ("triton",), "cpu": ("numba",)},
    probe=_probe,
    variant=_variant,
)

"""The work that each core's definition needs for a call, whichever backend runs it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from memarch.ops.parity import Arguments


class Work(NamedTuple):
    flops: int
    reads: Sequence[tuple[Tensor, Tensor]] = ()
    """Inputs of which only a part may be needed, each with a mask of it over its leading axes."""


def work_of(core: str, call: Arguments) -> Work:
    return FORMULAS[core](call)


def _recurrence(call: Arguments) -> Work:
    corrects = call["beta"] is not None or call["erase"] is not None
    per_element = 2 + (call["g"] is not None) + 2 * corrects + 2 * (call["q"] is not None)
    return Work(per_element * call["v"].numel() * call["k"].shape[-1])


def _scan(call: Arguments) -> Work:
    # Mamba's rule forms a decay (2), applies it and writes (3). A filter predicts (3), finds its
    # new variance (4) and gain (2), and corrects (4).
    per_element = (5 if call["noise"] is None else 13) + 2 * (call["q"] is not None)
    return Work(per_element * call["k"].numel() * call["v"].shape[-1])


def _attention(call: Arguments) -> Work:
    q, k, v, blocks, window = (call[name] for name in ("q", "k", "v", "blocks", "window"))
    (batch, time, heads, _), length = q.shape, k.shape[1]
    j = torch.arange(length, device=q.device)
    distance = torch.arange(length - time, length, device=q.device)[:, None, None] - j
    seen = (j < call["sinks"]) | (window is None and blocks is None)
    if window is not None:
        seen = seen | (distance < window)
    if blocks is not None:
        seen = seen | (blocks[..., None] == j // call["block_size"]).any(-2)
    if call["causal"]:
        seen = seen & (distance >= 0)
    seen = seen.expand(batch, time, heads, length)
    needed = seen.unflatten(2, (k.shape[2], -1)).any(3).any(1).mT
    return Work(
        int(seen.sum()) * (2 * k.shape[-1] + 2 * v.shape[-1] + 1), [(k, needed), (v, needed)]
    )


def _ttt(call: Arguments) -> Work:
    # Predict, accumulate the gradient and, with a query, read the weights and the pending sum.
    products = 2 if call["q"] is None else 4
    return Work((2 * products * (call["k"].shape[-1] + 1) + 12) * call["target"].numel())


def _search(call: Arguments) -> Work:
    keys = call["k"].shape[1]
    if (live := call["live"]) is not None:
        time = call["q"].shape[1]
        pairs = (live[..., 1].clamp(0, time) - live[..., 0].clamp(0, time)).clamp_min(0).sum()
        return Work(2 * int(pairs) * call["q"].shape[-1])
    return Work(2 * call["q"].numel() * keys)


def _gather(call: Arguments) -> Work:
    v, indices = call["v"], call["indices"]
    rows = v.shape[1]
    valid = (indices >= 0) & (indices < rows)
    fetched = torch.zeros(len(v), rows + 1, v.shape[2], dtype=torch.bool, device=v.device)
    fetched.scatter_(1, indices.where(valid, rows).transpose(2, 3).flatten(1, 2), True)
    return Work(2 * int(valid.sum()) * v.shape[-1], [(v, fetched[:, :rows])])


def _experts(call: Arguments) -> Work:
    weights, route = (call["w_in"], call["w_out"]), call["route"]
    chosen = route.flatten().bincount(minlength=len(call["w_in"])) > 0
    flops = 2 * route.numel() * sum(w[0].numel() for w in weights)
    return Work(flops, [(w, chosen) for w in weights])


FORMULAS: dict[str, Callable[[Arguments], Work]] = {
    "linear_recurrence": _recurrence,
    "elementwise_scan": _scan,
    "softmax_attention": _attention,
    "ttt_linear": _ttt,
    "topk_search": _search,
    "topk_gather": _gather,
    "swiglu_experts": _experts,
}

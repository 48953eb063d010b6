"""Seeded calls to the recurrence and to TTT, as the keyword arguments that their backends take."""

from itertools import accumulate

import torch

from memarch.ops.parity import Draw

RULES = ("plain", "delta", "erase")
DECAYS = ("none", "scalar", "channel")


def recurrence_call(
    rule="delta",
    decay="scalar",
    *,
    shape=(2, 37, 2, 11, 22),
    dtype=torch.float32,
    device="cpu",
    **changes,
):
    batch, time, heads, d_k, d_v = shape
    draw, tokens = Draw(torch.device(device)), (batch, time, heads)
    like = torch.zeros((), dtype=dtype)
    wide = like.to(torch.promote_types(dtype, torch.float32))
    k = draw.unit(*tokens, d_k, like=like)
    gate = (*tokens, d_k) if decay == "channel" else tokens
    return {
        "q": draw.normal(*tokens, d_k, like=like),
        "k": k,
        "v": draw.normal(*tokens, d_v, like=like),
        "g": None if decay == "none" else draw.uniform(*gate, like=wide, low=-0.1, high=0),
        "beta": draw.uniform(*tokens, like=like) if rule == "delta" else None,
        "erase": k * draw.uniform(*tokens, d_k, like=like) if rule == "erase" else None,
        "state": draw.normal(batch, heads, d_k, d_v, like=wide),
        "scale": d_k**-0.5,
        **changes,
    }


def packed_call(lengths, rule="delta", decay="scalar", *, heads=(2, 4), widths=(5, 7), **changes):
    """One row of sequences, with `heads` key heads and value heads. No lengths: a plain batch."""
    key_heads, value_heads = heads
    rows = (1, sum(lengths)) if lengths else (2, 37)
    call = recurrence_call(rule, decay, shape=(*rows, value_heads, *widths), **changes)
    for name in "qk":
        if call[name] is not None:
            call[name] = call[name][:, :, :: value_heads // key_heads].contiguous()
    if lengths:
        device = call["k"].device
        call["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], device=device)
        if call["state"] is not None:
            shape = len(lengths), value_heads, *widths
            call["state"] = Draw(device, seed=2).normal(*shape, like=call["state"])
    return call


def ttt_call(
    mini_batch=8, phase=3, *, shape=(2, 37, 2, 11, 22), dtype=torch.float32, device="cpu", **changes
):
    batch, time, heads, d_k, d_v = shape
    draw, tokens = Draw(torch.device(device)), (batch, time, heads)
    like = torch.zeros((), dtype=dtype)
    wide = like.to(torch.promote_types(dtype, torch.float32))
    return {
        "q": draw.unit(*tokens, d_k, like=like),
        "k": draw.unit(*tokens, d_k, like=like),
        "target": draw.normal(*tokens, d_v, like=like),
        "eta": draw.uniform(*tokens, like=wide, high=0.2),
        "tau": draw.uniform(mini_batch, like=wide, low=0.1),
        "gain": draw.uniform(heads, d_v, like=wide, low=0.5, high=1.5),
        "shift": draw.normal(heads, d_v, like=wide, std=0.1),
        "weights": draw.normal(batch, heads, d_k + 1, d_v, like=wide),
        "pending": draw.normal(batch, heads, d_k + 1, d_v, like=wide, std=0.1),
        "phase": phase,
        **changes,
    }


def sliced(call, tokens, names):
    return {
        name: x[:, tokens] if name in names and x is not None else x for name, x in call.items()
    }


def with_strided_tensors(function):
    """`function` on inputs whose axes lie in reverse order with gaps, under expanded cotangents."""

    def spread(x):
        if not torch.is_tensor(x):
            return x
        axes = list(reversed(range(x.ndim)))
        return torch.stack([x.permute(axes)] * 2, -1)[..., 0].permute(axes)

    def call(**arguments):
        outputs = function(**{name: spread(x) for name, x in arguments.items()})
        return [x.sum(1) for x in outputs if x is not None]

    return call


def only_output(index, function):
    """As in training, where the loss uses the outputs or the state but not both."""
    return lambda **arguments: function(**arguments)[index]

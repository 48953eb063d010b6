"""The decay-plus-rank-one recurrence behind linear attention and the delta rules."""

from collections.abc import Hashable
from itertools import accumulate, pairwise
from typing import Any

import torch
from einops import einsum
from torch import Tensor

from memarch.ops.arguments import accumulator_dtype, check_same_dtype, check_shapes, is_traced
from memarch.ops.dispatch import Core
from memarch.ops.packing import check_offsets_once, sequence_lengths, with_packing
from memarch.ops.parity import PIPELINED_PROBE_TIME, PROBE_BATCH, PROBE_TIME, Arguments, Draw
from memarch.ops.recurrence_chunked import chunked_recurrence


def linear_recurrence(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    erase: Tensor | None = None,
    state: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Any, Tensor]:
    """Decay the state, add one outer product, read; return the outputs and the final state.

        S_t = D_t S_{t-1} + k_t r_tᵀ,    D_t = Diag(exp g_t),    o_t = scale · S_tᵀ q_t

        r_t = v_t                                 by default
        r_t = β_t (v_t − (D_t S_{t-1})ᵀ k_t)      with `beta`: the delta rule
        r_t = v_t − S_{t-1}ᵀ erase_t              with `erase`: any other rank-one correction

    `g` is `[batch, time, heads]` or `[batch, time, heads, d_k]`. With `q=None` only the state is
    computed, and the outputs are None. The state is float32, or float64 for float64 inputs.

    `q` and `k` may have fewer heads than the rest: head h then uses key head h // (heads / key
    heads). With `cu_seqlens`, the batch is one row of packed sequences, of which number n holds the
    tokens from cu_seqlens[n] up to cu_seqlens[n + 1], and has state n. An empty one keeps its
    state, and a NaN stays in its own sequence. The offsets are int32 or int64, on the inputs'
    device. Every backend but Triton's reads them on the host in each call.
    """
    per_channel = isinstance(g, Tensor) and g.ndim == 4
    sizes = check_shapes(
        "linear_recurrence",
        k=(k, "batch time key_heads d_k"),
        q=(q, "batch time key_heads d_k"),
        v=(v, "batch time heads d_v"),
        g=(g, "batch time heads d_k" if per_channel else "batch time heads"),
        beta=(beta, "batch time heads"),
        erase=(erase, "batch time heads d_k"),
        state=(state, "batch heads d_k d_v" if cu_seqlens is None else "sequences heads d_k d_v"),
        cu_seqlens=(cu_seqlens, "offsets"),
    )
    if sizes["heads"] % sizes["key_heads"]:
        raise ValueError(
            f"linear_recurrence: v's heads must be a multiple of k's, "
            f"but v has {sizes['heads']} and k has {sizes['key_heads']}"
        )
    packing = {}
    if cu_seqlens is not None:
        _check_packing(cu_seqlens, sizes)
        packing["cu_seqlens"] = cu_seqlens
    check_same_dtype("linear_recurrence", q=q, k=k, v=v, erase=erase)
    if beta is not None and erase is not None:
        raise ValueError("linear_recurrence: give beta or erase, not both")
    if backend == "auto" and k.is_cpu and q is None and beta is None and erase is None:
        backend = "torch"  # one matrix product, which beats any loop over tokens
    wide = accumulator_dtype(k.dtype)
    return RECURRENCE(
        backend,
        q=q,
        k=k,
        v=v,
        g=None if g is None else g.to(wide),
        beta=beta,
        erase=erase,
        state=None if state is None else state.to(wide),
        scale=k.shape[-1] ** -0.5 if scale is None else float(scale),
        **packing,
    )


def _check_packing(cu_seqlens: Tensor, sizes: dict[str, int]) -> None:
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"linear_recurrence: cu_seqlens must be int32 or int64, got {cu_seqlens.dtype}"
        )
    if sizes["batch"] != 1:
        raise ValueError(
            f"linear_recurrence: with cu_seqlens the batch must be 1, got {sizes['batch']}; "
            "lay the sequences end to end along time"
        )
    if not is_traced():
        check_offsets_once(cu_seqlens, sizes["time"])
    if "sequences" in sizes and sizes["sequences"] != sizes["offsets"] - 1:
        raise ValueError(
            f"linear_recurrence: cu_seqlens marks {sizes['offsets'] - 1} sequences, "
            f"but state holds {sizes['sequences']}"
        )


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """S_t = α_t S_{t-1} + β_t k_t (v_t − α_t S_{t-1}ᵀ k_t)ᵀ with α = exp g; o_t = scale · S_tᵀ q_t.

    Keys are not normalised here; the rule is stable while β‖k‖² ≤ 2. Shapes, shared key heads and
    `cu_seqlens` are as in `linear_recurrence`.
    """
    return linear_recurrence(
        q, k, v, g=g, beta=beta, state=state, scale=scale, cu_seqlens=cu_seqlens, backend=backend
    )


def reference_recurrence(
    *,
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    erase: Tensor | None,
    state: Tensor | None,
    scale: float,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor | None, Tensor]:
    def recall(memory: Tensor, key: Tensor) -> Tensor:
        return einsum(memory, key.double(), "b h k v, b h k -> b h v")

    batch, time, heads, d_v = v.shape
    if (group := heads // k.shape[2]) > 1:
        k = k.double().repeat_interleave(group, 2)
        q = None if q is None else q.double().repeat_interleave(group, 2)
    lengths = [time] if cu_seqlens is None else sequence_lengths(cu_seqlens, time)
    if state is None:
        state = k.new_zeros(batch * len(lengths), heads, k.shape[-1], d_v)
    outputs, finals = [], []
    spans = pairwise(accumulate(lengths, initial=0))
    for span, memory in zip(spans, state.double().split(batch), strict=True):
        for t in range(*span):
            written = v[:, t].double()
            if erase is not None:
                written = written - recall(memory, erase[:, t])
            if g is not None:
                decay = g[:, t].double().exp()
                memory = memory * (decay[..., None] if g.ndim == 4 else decay[..., None, None])
            if beta is not None:
                written = beta[:, t, :, None].double() * (written - recall(memory, k[:, t]))
            memory = memory + k[:, t, :, :, None].double() * written[:, :, None, :]
            if q is not None:
                outputs.append(scale * recall(memory, q[:, t]))
        finals.append(memory)
    o = None if q is None else torch.stack(outputs, dim=1).to(v.dtype)
    return o, torch.cat(finals).to(accumulator_dtype(v.dtype))


def _variant(call: Arguments) -> Hashable:
    k, v, packed = call["k"], call["v"], call.get("cu_seqlens") is not None
    gate_axes = None if call["g"] is None else call["g"].ndim
    form = "packed" if packed else "step" if k.shape[1] == 1 else "batch"
    return k.shape[-1], v.shape[-1], v.shape[2] // k.shape[2], gate_axes, form


def _probe(draw: Draw, call: Arguments) -> Arguments:
    k, v, g = call["k"], call["v"], call["g"]
    key_heads, d_k, d_v = min(k.shape[2], 2), k.shape[-1], v.shape[-1]
    group = v.shape[2] // k.shape[2]
    time = PROBE_TIME if k.is_cpu else PIPELINED_PROBE_TIME
    rows, sequences = (PROBE_BATCH, 1 if k.shape[1] == 1 else time), PROBE_BATCH
    if (cu_seqlens := call.get("cu_seqlens")) is not None:
        # Empty and one-token sequences, and a long one that starts off every chunk grid.
        offsets = list(accumulate((0, 5, 1, time, 0, 7), initial=0))
        rows, sequences = (1, offsets[-1]), len(offsets) - 1
        call = {**call, "cu_seqlens": cu_seqlens.new_tensor(offsets)}
    tokens = (*rows, key_heads * group)
    keys = draw.unit(*rows, key_heads, d_k, like=k)
    makers = {
        "q": lambda: draw.normal(*keys.shape, like=k),
        "k": lambda: keys,
        "v": lambda: draw.normal(*tokens, d_v, like=v),
        "g": lambda: draw.uniform(*tokens, *g.shape[3:], like=g, low=-0.1, high=0),
        "beta": lambda: draw.uniform(*tokens, like=call["beta"]),
        "erase": lambda: keys.repeat_interleave(group, 2) * draw.uniform(*tokens, d_k, like=k),
        "state": lambda: draw.normal(sequences, tokens[2], d_k, d_v, like=call["state"]),
    }
    return {**call, **{name: make() for name, make in makers.items() if call[name] is not None}}


RECURRENCE = Core(
    name="linear_recurrence",
    reference=reference_recurrence,
    batched=with_packing(chunked_recurrence),
    kernels={
        "triton": "memarch_kernels.recurrence:linear_recurrence",
        "fla": "memarch.ops.fla:linear_recurrence",
        "numba": "memarch.ops.numba:linear_recurrence",
    },
    order={"cuda": ("triton", "fla"), "cpu": ("numba",)},
    probe=_probe,
    variant=_variant,
)

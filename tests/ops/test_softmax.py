from functools import partial

import pytest
import torch
import torch.nn.functional as F

from memarch import ops
from memarch.ops.softmax import SOFTMAX
from tests.kernels.harness import assert_close, assert_matches_reference

each_backend = pytest.mark.parametrize("backend", ["reference", "torch", "numba"])


def inputs(time, keys, dtype=torch.float32):
    """Four query heads share two key heads."""
    torch.manual_seed(0)
    shapes = {"q": (time, 4, 8), "k": (keys, 2, 8), "v": (keys, 2, 5)}
    return {name: torch.randn(2, *shape, dtype=dtype) for name, shape in shapes.items()}


def outputs_of(**options):
    return lambda **tensors: ops.softmax_attention(**tensors, **options)[0]


def sdpa(q, k, v, mask, scale=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    o = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return o.transpose(1, 2)


@each_backend
@pytest.mark.parametrize(
    ("options", "sees"),
    [
        ({}, lambda p, j: j <= p),
        ({"causal": False}, lambda p, j: True),
        ({"window": 7}, lambda p, j: p - 7 < j <= p),
        ({"window": 7, "sinks": 3}, lambda p, j: p - 7 < j <= p or j < 3),
        ({"window": 2, "sinks": 40}, lambda p, j: j <= p and (j >= p - 1 or j < 40)),
    ],
)
def test_matches_sdpa_over_a_cache(backend, options, sees):
    mask = torch.tensor([[sees(p, j) for j in range(150)] for p in range(15, 150)])
    assert_matches_reference(
        outputs_of(**options, scale=0.7, backend=backend),
        partial(sdpa, mask=mask, scale=0.7),
        inputs(135, 150),
    )


@each_backend
def test_blocks_add_to_the_window_and_the_sinks(backend):
    arguments = inputs(135, 150)
    blocks = torch.tensor([5, -1, 5, 99]).expand(2, 135, 4, 4)
    sees = [
        [j <= p and (j == 0 or j > p - 3 or 50 <= j < 60) for j in range(150)] for p in range(150)
    ]
    assert_matches_reference(
        outputs_of(blocks=blocks, block_size=10, window=3, sinks=1, backend=backend),
        partial(sdpa, mask=torch.tensor(sees[15:])),
        arguments,
    )


@each_backend
@pytest.mark.parametrize("window", [None, 9])
def test_matches_fla(backend, window):
    naive = pytest.importorskip("fla.ops.attn.naive").naive_parallel_attn
    assert_matches_reference(
        outputs_of(window=window, backend=backend),
        lambda **tensors: naive(**tensors, window_size=window)[0],
        {name: x[..., :5] for name, x in inputs(135, 135).items()},  # FLA 0.5 needs d_v = d_k
    )


@each_backend
def test_block_lists_match_fla(backend):
    naive = pytest.importorskip("fla.ops.nsa.naive").naive_nsa_selection
    arguments = {name: x[:, :, :2, :5] for name, x in inputs(40, 40).items()}
    # A query's own block and another: FLA counts repeats, and gives NaN where nothing is seen.
    own = (torch.arange(40) // 8)[:, None].expand(2, 40, 2)
    blocks = torch.stack([own, (own + torch.randint(1, 5, own.shape)) % 5], -1)
    assert_matches_reference(
        outputs_of(blocks=blocks, block_size=8, backend=backend),
        partial(naive, block_indices=blocks, block_size=8),
        arguments,
    )


@each_backend
def test_the_log_sum_exp_merges_two_branches(backend):
    def merged(q, k, v):
        attend = partial(ops.softmax_attention, q, backend=backend)
        old, old_lse = attend(k[:, :7], v[:, :7], causal=False)
        new, new_lse = attend(k[:, 7:], v[:, 7:])
        return torch.lerp(old, new, (new_lse - old_lse).sigmoid()[..., None])

    mask = torch.ones(20, 27, dtype=torch.bool).tril(7)
    assert_matches_reference(merged, partial(sdpa, mask=mask), inputs(20, 27))


@each_backend
def test_equal_scores_give_the_log_of_the_count(backend):
    x = torch.ones(1, 6, 1, 4)
    _, lse = ops.softmax_attention(x, x, x, backend=backend)
    assert_close(lse.flatten(), 2 + torch.arange(1.0, 7).log())


@each_backend
def test_a_query_that_sees_nothing(backend):
    tensors = [x.requires_grad_() for x in inputs(5, 5).values()]
    blocks = torch.full((2, 5, 4, 1), -1)
    o, lse = ops.softmax_attention(*tensors, blocks=blocks, block_size=2, backend=backend)
    assert (o == 0).all() and (lse == -torch.inf).all()
    cotangents = torch.ones_like(o), torch.full_like(lse, torch.nan)
    assert all((g == 0).all() for g in torch.autograd.grad((o, lse), tensors, cotangents))


@each_backend
def test_bfloat16_keeps_a_float32_log_sum_exp(backend):
    o, lse = ops.softmax_attention(**inputs(5, 5, torch.bfloat16), backend=backend)
    assert (o.dtype, lse.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("ignored", [{"sinks": 0}, {"window": 10**6}, {"causal": False}])
def test_the_parity_check_catches_a_kernel_that_ignores_an_option(monkeypatch, ignored):
    def careless(**arguments):
        return SOFTMAX.batched(**arguments | ignored)

    monkeypatch.setattr(SOFTMAX, "_verdicts", {})
    monkeypatch.setattr(SOFTMAX, "implementation", lambda backend: careless)
    with pytest.raises(ops.BackendError, match="is wrong"):
        ops.softmax_attention(**inputs(3, 3), window=4096, sinks=1024, backend="triton")


BLOCKS = torch.zeros(2, 5, 4, 1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(2, 5, 3, 8)}, ValueError, "multiple of key heads"),
        ({"q": torch.ones(2, 6, 4, 8)}, ValueError, "a key for each query"),
        ({"q": torch.ones(2, 0, 4, 8)}, ValueError, "empty along time"),
        ({"k": torch.ones(2, 5, 2, 7)}, ValueError, "k must be .*d_k=8"),
        ({"v": torch.ones(2, 5, 2, 5).double()}, TypeError, "v is torch.float64"),
        ({"window": 3, "causal": False}, ValueError, "needs causal"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 2.5}, TypeError, "window must be an int"),
        ({"sinks": -1}, ValueError, "sinks must not be negative"),
        ({"blocks": BLOCKS}, ValueError, "go together"),
        ({"blocks": BLOCKS, "block_size": 0}, ValueError, "block_size must be at least 1"),
        ({"blocks": BLOCKS.float(), "block_size": 2}, ValueError, "must be integers"),
        ({"blocks": BLOCKS.bool(), "block_size": 2}, ValueError, "must be integers"),
        ({"backend": "fla"}, ops.BackendError, "has no fla backend"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ops.softmax_attention(**inputs(5, 5) | change)


@each_backend
@pytest.mark.parametrize("rivalled", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"causal": False}, {"window": 7, "sinks": 3}, {"block_size": 4}], ids=str
)
def test_recency_lowers_a_logit_by_the_share_of_later_keys(backend, options, rivalled):
    time, keys = 131, 150
    leaves = inputs(time, keys, torch.float64)
    leaves["recency"] = 20 * torch.rand(4, dtype=torch.float64)
    q, k, v, rate = (x.requires_grad_() for x in leaves.values())
    rival = 3 * q.sum(-1) if rivalled else None
    p, j = torch.arange(keys - time, keys)[:, None], torch.arange(keys)
    seen = (j <= p) | ("causal" in options)
    if "window" in options:
        seen = seen & ((p - j < 7) | (j < 3))
    if "block_size" in options:
        blocks = torch.cat([p // 4, p // 8], 1)
        seen = seen & (blocks[..., None] == j // 4).any(1)
        options = {**options, "blocks": blocks[:, None].expand(2, -1, 4, -1)}
    logits = torch.einsum("bthd,bshd->bhts", q, k.repeat_interleave(2, 2)) / 8**0.5
    logits = logits.masked_fill(~seen, -torch.inf)
    everyone = torch.cat([logits, rival.mT[..., None]], -1) if rivalled else logits
    later = everyone.softmax(-1) @ (torch.arange(everyone.shape[-1])[:, None] > j).double()
    logits = logits - rate[:, None, None] * later
    o = torch.einsum("bhts,bshd->bthd", logits.softmax(-1), v.repeat_interleave(2, 2))

    def with_gradients(o, total):
        loss = o.sin().sum() + total.sin().sum()
        return o, total, *torch.autograd.grad(loss, (q, k, v, rate), retain_graph=True)

    actual = ops.softmax_attention(**leaves, **options, rival=rival, backend=backend)
    torch.testing.assert_close(with_gradients(*actual), with_gradients(o, logits.logsumexp(-1).mT))

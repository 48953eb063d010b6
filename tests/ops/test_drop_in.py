"""The stand-in for FLA's function that docs/ops.md shows."""

import re
from pathlib import Path

import pytest
import torch


@pytest.fixture
def chunk_gated_delta_rule():
    page = (Path(__file__).parents[2] / "docs/ops.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names["chunk_gated_delta_rule"]


@pytest.mark.filterwarnings("ignore:Triton is not supported")
def test_it_serves_qwen3_next(chunk_gated_delta_rule, monkeypatch):
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    for gpu_only in "FusedRMSNormGated", "chunk_gated_delta_rule", "causal_conv1d_fn":
        monkeypatch.setattr(qwen, gpu_only, None, raising=False)
    config = qwen.Qwen3NextConfig(
        hidden_size=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
    )
    torch.manual_seed(0)
    layer, x = qwen.Qwen3NextGatedDeltaNet(config, layer_idx=0), torch.randn(2, 70, 16)

    def results():
        y = layer(x)
        return y, torch.autograd.grad(y.square().sum(), layer.parameters())

    expected, calls = results(), []

    def ours(*args, **kwargs):
        calls.append(args)
        return chunk_gated_delta_rule(*args, **kwargs)

    layer.chunk_gated_delta_rule = ours
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 1

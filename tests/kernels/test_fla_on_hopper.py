"""FLA refuses its gated backward on Hopper with Triton below 3.7.1, and the error says so."""

import pytest
import torch

from memarch import ops
from memarch.ops.recurrence import RECURRENCE

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")


def test_training_names_the_cause_and_inference_still_runs(device, monkeypatch):
    module = pytest.importorskip("fla.ops.common.chunk_o")
    monkeypatch.setattr(module, "IS_NVIDIA_HOPPER", True)
    monkeypatch.setattr(module, "TRITON_ABOVE_3_7_1", False)
    monkeypatch.setattr(RECURRENCE, "_verdicts", {})
    x = torch.ones(1, 2, 1, 16, device=device, requires_grad=True)
    g = torch.zeros(1, 2, 1, device=device)
    with pytest.raises(ops.BackendError, match=r"fla cannot run.*3\.7\.1 on Hopper"):
        ops.linear_recurrence(x, x, x, g=g, backend="fla")
    with torch.no_grad():
        o, _ = ops.linear_recurrence(x, x, x, g=g, backend="fla")
    assert o[0, :, 0, 0].tolist() == pytest.approx([4, 8], rel=1e-2)

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from memarch.model.settings import BackboneSettings
from memarch.training.costs import Meter, _flops, metered
from tests.training.jobs import rows, untimed

aten = torch.ops.aten


def fused_flops(op, output, *arguments):
    """These ops do not run on a CPU."""
    return _flops(op.default, arguments, output)


def cost(layer, delay=8, **settings):
    [row] = rows(layer, steps=0, grid={"delay": [delay], "interference": [0]}, **settings)
    return row


def test_products_are_counted_as_torch_counts_them():
    x, w = torch.ones(2, 5, 6), torch.ones(7, 6)

    def products():
        y = torch.nn.functional.linear(x, w, w[:, 0])
        return torch.nn.functional.conv1d(y @ y.mT, torch.ones(5, 1, 3), groups=5)

    with FlopCounterMode(display=False) as theirs:
        products()
    with Meter() as ours:
        products()
    assert theirs.get_total_flops() <= ours.flops <= theirs.get_total_flops() + 2 * 5 * 7


@pytest.mark.parametrize("weight", [None, torch.ones(5, 7)])
def test_a_gpus_fused_rms_norm_costs_what_a_cpus_plain_one_does(weight):
    x = torch.ones(2, 3, 5, 7)
    plain = metered(lambda: torch.nn.functional.rms_norm(x, (5, 7), weight))[0]
    assert fused_flops(aten._fused_rms_norm, x, x, [5, 7], weight, None) == plain > 0


@pytest.mark.parametrize(
    ("cell", "fused"),
    [(nn.GRUCell, aten._thnn_fused_gru_cell), (nn.LSTMCell, aten._thnn_fused_lstm_cell)],
)
def test_so_do_its_fused_recurrent_cells(cell, fused):
    cell, x, hidden = cell(7, 5), torch.ones(3, 7), torch.ones(3, 5)
    products = 2 * len(x) * (cell.weight_ih.numel() + cell.weight_hh.numel())
    assert products + fused_flops(fused, hidden) == metered(lambda: cell(x))[0]


def test_a_whole_lstm_and_the_other_norms_are_counted():
    x, lstm, cell = torch.ones(4, 3, 7), nn.LSTM(7, 5), nn.LSTMCell(7, 5)
    with torch.no_grad():
        assert metered(lambda: lstm(x))[0] == 4 * metered(lambda: cell(x[0]))[0]
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled
    for norm in nn.LayerNorm(7), nn.GroupNorm(1, 3), nn.BatchNorm1d(3).eval():
        assert metered(partial(norm, x))[0] == x.numel()


def test_the_meter_follows_live_memory():
    with Meter() as meter:
        kept = torch.zeros(1000)
        for _ in range(5):
            torch.zeros(500).view(5, 100).add_(1)
    assert (meter.peak, meter.live) == (6000, kept.nbytes)


def test_attention_costs_grow_with_the_stream_and_a_recurrent_state_does_not():
    near, far = cost("attention", 8), cost("attention", 108)
    assert far["read_bytes"] - near["read_bytes"] == 100 * 2 * 32 * 4
    assert far["read_flops"] - near["read_flops"] == 100 * (4 * 32 + 1)
    assert far["write_flops"] - near["write_flops"] == 100 * (4 * 32 + 1)
    near, far = cost("gated_deltanet", 8), cost("gated_deltanet", 108)
    assert all(near[k] == far[k] for k in ("read_bytes", "read_flops", "write_flops", "peak_bytes"))
    assert near["write_seconds"] > 0 and near["read_seconds"] > 0


def test_gradient_steps_taken_when_the_stream_ends_count_as_writing():
    one, two, three = (
        cost("gdwm", format="tokens", options={"steps": steps})["write_flops"]
        for steps in (1, 2, 3)
    )
    assert two > one
    assert three - two == pytest.approx(two - one, abs=1)


def test_sparse_reads_save_reads_and_not_storage():
    moe = cost("moe", size=16)
    router, expert = 8 * 64, 3 * 64 * 16
    assert (moe["parameters"], moe["active_parameters"]) == (
        router + 8 * expert,
        router + 2 * expert,
    )
    assert (moe["store_bytes"], moe["read_bytes"]) == (
        4 * moe["parameters"],
        4 * (router + 2 * expert),
    )
    knn = cost("knn", 100, size=64)
    assert knn["state_bytes"] == 4 * 64 * 13
    assert knn["read_bytes"] == 4 * (64 * 7 + (16 + 1) * 6)  # every key; 16 values and the last's


def test_an_entry_that_any_branch_reads_is_read():
    narrow, wide = (cost("nsa", 100, options={"window": n}) for n in (8, 256))
    assert narrow["read_bytes"] < wide["read_bytes"] / 2
    assert wide["read_bytes"] == pytest.approx(wide["state_bytes"], abs=16)


def test_a_spelled_query_pays_for_each_of_its_tokens():
    two_layers = cost("deltanet", model=BackboneSettings(layers=2))["read_flops"]
    # Three key tokens in the first layer, and the last of them in the second.
    assert cost("deltanet", format="tokens")["read_flops"] == pytest.approx(2 * two_layers, rel=0.1)


@pytest.mark.parametrize("layer", ["gated_deltanet", "ttt_linear"])
def test_counts_do_not_depend_on_the_backend(layer):
    fast, plain = (untimed(cost(layer, backend=backend)) for backend in ("auto", "reference"))
    assert all(fast[k] == plain[k] for k in ("read_flops", "write_flops", "read_bytes"))

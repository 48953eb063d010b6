"""What the gated delta rule launches on an H100, traced without one."""

import pytest

from tests.kernels.harness import static_figures

pytest.importorskip("triton")

FLA_FORWARD_MIB, FLA_TOTAL_MIB = 770, 1924  # flash-linear-attention 0.6.2, at the same shape
H100_MULTIPROCESSORS = 132


def traced(shape):
    rows = static_figures("recurrence", "quick", "sm80", "sm90", "gfx942")
    [row] = [row for row in rows if row["gpu"] == "sm90" and shape in row["case"]]
    return row


@pytest.mark.slow
def test_the_gated_delta_rule_meets_its_targets():
    row = traced("delta rule, scalar decay, B=8 T=4096 H=16 d_k=128 d_v=128, bfloat16")
    assert 0 < row["forward_launches"] <= 2
    assert row["forward_launches"] < len(row["launches"]) <= 6
    assert row["torch_ops"] == []
    assert row["forward_mib"] <= FLA_FORWARD_MIB / 2
    assert row["total_mib"] <= FLA_TOTAL_MIB / 2
    for launch in row["launches"]:
        assert "wgmma" in launch["matrix_instructions"], launch
        assert launch["stack_bytes"] <= 256, launch
        assert launch["programs"] >= H100_MULTIPROCESSORS, launch


def test_more_than_65535_sequences_fit_the_grid():
    # Tracing raises on a grid that a GPU would refuse.
    assert all(launch["programs"] >= 6000 * 16 for launch in traced("B=6000")["launches"])


def test_another_length_and_batch_reuse_the_compiled_code():
    first, second = (
        [launch["code_hash"] for launch in traced(shape)["launches"]]
        for shape in ("T=4096", "T=77")
    )
    assert first == second


def test_decoding_is_one_launch_and_allocates_only_its_results():
    row = traced("T=1 ")
    assert (len(row["launches"]), row["total_mib"], row["torch_ops"]) == (1, 0, [])


@pytest.mark.slow
def test_packed_calls_share_their_compiled_code_and_prepare_nothing_on_the_host():
    rows = static_figures("recurrence", "matrix", "sm90")
    many, one = (row for row in rows if "packed" in row["case"] and "scalar" in row["case"])
    assert [x["code_hash"] for x in many["launches"]] == [x["code_hash"] for x in one["launches"]]
    assert (many["forward_launches"], len(many["launches"])) == (2, 5)
    assert many["torch_ops"] == ["sum.dim_IntList"] * 2  # the shared heads' gradients

"""Every binary that a job launches has been launched by a parity check before."""

import pytest
import torch

from memarch.layers.registry import BUILT_IN, layer_class
from memarch.training.runner import run_job
from tests.training.jobs import CPU, job

pytest.importorskip("triton")
from benchmarks import counts
from benchmarks.dry_run import CORES, dry_run
from benchmarks.speed import cases

KERNELS = {
    "ttt_linear": {"train", "read", "train_back", "loss_back", "keys_back"},
    "knn": {"_search", "_gather", "_match", "_scatter"},
    "sliding_window": {"attend", "query_gradient", "key_value_gradient"},
    "gated_deltanet": {"scan_forward", "scan_backward", "scalar_decay_gradients"},
    "mamba": {"walk", "walk_back"},
    "moe": {"activate", "project", "activation_gradient", "weight_gradient"},
}


def traced_job(layer, **settings):
    with dry_run() as run:
        setup = job(layer, steps=2, episodes=2, backend="triton", train={"batch": 3}, **settings)
        outcome = run_job(setup, CPU)
    assert {row["status"] for row in outcome.rows} == {"ok"}, outcome.traceback
    return run


@pytest.fixture(autouse=True)
def short_validation(monkeypatch):
    monkeypatch.setattr("memarch.training.trainer.VALIDATION_BATCHES", 2)


@pytest.mark.parametrize("layer", KERNELS)
def test_a_job_launches_only_what_was_checked(layer):
    run = traced_job(layer, size=11)
    assert {binary.kernel for binary in run.launched} >= KERNELS[layer]
    assert not run.unchecked


@pytest.mark.slow
@pytest.mark.parametrize("layer", BUILT_IN)
def test_so_does_a_job_of_every_layer(layer):
    assert not traced_job(layer, format=layer_class(layer).card.formats[0]).unchecked


def test_a_stride_that_reaches_triton_as_it_is_would_be_noticed(monkeypatch):
    monkeypatch.setattr("memarch_kernels.rows.coded_strides", lambda x: x.stride()[:3])
    assert traced_job("sliding_window", size=11).unchecked


def shifted(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def reversed_axes(x):
    axes = list(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


LAYOUTS = (
    shifted,
    reversed_axes,
    lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    lambda x: x[:1].expand_as(x),
)
CASES = {
    "recurrence": lambda shape: cases.recurrence(shape, {}),
    "per-channel": lambda shape: cases.recurrence(shape, {}, per_channel=True),
    "scan": lambda shape: cases.scan(shape, 3),
    "ttt": cases.ttt,
    "attention": lambda shape: cases.attention(shape, cache=shape[0], blocks=2),
    "search": lambda shape: cases.search_and_gather(shape, shape[1], 3)[0],
    "gather": lambda shape: cases.search_and_gather(shape, shape[1], 3)[1],
    "experts": lambda shape: cases.experts(*shape[:2], shape[2] + 1, shape[3], 1),
}


@pytest.mark.parametrize("width", [6, 16])
@pytest.mark.parametrize("name", CASES)
def test_no_batch_length_head_count_layout_or_loss_compiles_other_code(name, width):
    sizes = (3, 5, 3), (1, 16, 16), (16, 1, 2), (2, 2, 1)
    with dry_run() as run:
        for size, layout in zip(sizes, LAYOUTS, strict=True):
            case = CASES[name]((*size, width))
            drawn = case.arguments(CPU)
            call = {key: layout(x) if torch.is_tensor(x) else x for key, x in drawn.items()}
            outputs = case.core("triton", **call)
            for y in [outputs] if torch.is_tensor(outputs) else outputs:
                if y is not None and y.is_floating_point():
                    y.backward(layout(torch.ones_like(y)), retain_graph=True)
            with torch.no_grad():
                case.core("triton", **call)
    assert run.launched and not run.unchecked


def test_every_core_is_traced():
    assert {make((1, 1, 1, 1)).core for make in CASES.values()} == set(CORES)
    assert set(CORES) == {case.core for case in cases.cases_for("cuda")}


def test_a_steps_ops_and_launches_are_counted():
    with dry_run() as run, counts.counting_steps(run) as steps:
        run_job(job(steps=3, episodes=2, backend="triton"), CPU)
    ops, launches = zip(*steps, strict=True)
    assert launches == (5, 5, 5)  # prepare and scan; replay, scan back and the gradients
    assert ops[0] == ops[1] > 5  # the first step's parity check is left out


@pytest.mark.slow
def test_the_quick_sweep_needs_at_most_60_compilations():
    with dry_run() as run:
        for spec in counts.quick_sweep("train.steps=2", "score.episodes=4"):
            counts.run_spec(spec)
    assert not run.unchecked and 0 < len(run.checked) <= 60

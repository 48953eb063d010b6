"""What is particular to the numba kernels. tests/ops holds their checks against other oracles."""

import multiprocessing
import shutil
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import joblib
import numba
import pytest
import torch
from filelock import FileLock

from memarch.ops.parity import outputs_and_gradients
from memarch.ops.recurrence import reference_recurrence
from memarch.ops.softmax import reference_attention
from memarch.ops.ttt import reference_ttt
from memarch_kernels.cpu import compiling, launch, recurrence, simd
from memarch_kernels.cpu.recurrence import linear_recurrence
from memarch_kernels.cpu.softmax import softmax_attention
from memarch_kernels.cpu.ttt import ttt_linear
from tests.kernels.conftest import poisoned
from tests.kernels.harness import ROOT, assert_matches_reference, run_python
from tests.ops.calls import RULES, only_output, recurrence_call, ttt_call

KERNELS = {
    "recurrence": (linear_recurrence, reference_recurrence, recurrence_call),
    "ttt": (ttt_linear, reference_ttt, ttt_call),
}
both = pytest.mark.parametrize(("kernel", "reference", "make"), KERNELS.values(), ids=KERNELS)


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(monkeypatch):
    for owner, name in (torch, "empty_like"), (torch.Tensor, "new_empty"):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@both
@pytest.mark.parametrize("widths", [(1, 15), (3, 16), (16, 17), (17, 45), (45, 32), (130, 70)])
def test_widths_around_a_vector(kernel, reference, make, widths):
    assert_matches_reference(kernel, reference, make(shape=(1, 19, 2, *widths)))


@pytest.mark.parametrize("time", [47, 48, 49])
@pytest.mark.parametrize("rule", RULES)
def test_recurrence_across_checkpoints(rule, time):
    assert recurrence.HISTORY_VECTORS // 32 == 8
    call = recurrence_call(rule, "channel", shape=(2, time, 2, 32, 20))
    assert_matches_reference(linear_recurrence, reference_recurrence, call)


@pytest.mark.parametrize(("mini_batch", "phase", "time"), [(1, 0, 48), (1, 0, 49), (3, 2, 150)])
def test_ttt_across_checkpoints(mini_batch, phase, time):
    call = ttt_call(mini_batch, phase, shape=(2, time, 1, 6, 20))
    assert_matches_reference(ttt_linear, reference_ttt, call)


def attention_call(time, keys, d_k, d_v, **options):
    """Four query heads share two key heads."""
    torch.manual_seed(0)
    call = {
        "q": torch.randn(2, time, 4, d_k),
        "k": torch.randn(2, keys, 2, d_k),
        "v": torch.randn(2, keys, 2, d_v),
        "recency": 20 * torch.rand(4),
        "rival": 3 * torch.randn(2, time, 4),
    }
    plain = {"causal": True, "window": None, "sinks": 0, "blocks": None, "block_size": None}
    return call | plain | {"scale": d_k**-0.5} | options


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 2, 1, 1), {}),
        ((16, 129, 3, 16), {"causal": False}),
        ((17, 17, 17, 45), {"window": 1, "sinks": 2}),
        ((33, 300, 70, 6), {"window": 140, "sinks": 131}),
        ((3, 40, 6, 6), {"window": 2**70, "sinks": 2**40}),
    ],
)
def test_attention_around_a_tile(sizes, options):
    call = attention_call(*sizes, **options)
    plain = {"window": None, "sinks": 0} if options.get("sinks", 0) > 2**31 else {}
    assert_matches_reference(softmax_attention, lambda **c: reference_attention(**c | plain), call)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_to_blocks_of_which_some_are_missing(causal):
    call = attention_call(20, 50, 5, 7, causal=causal, block_size=6, rival=None)
    call["blocks"] = torch.randint(-8, 12, (2, 20, 4, 2), dtype=torch.int8)
    assert softmax_attention(**call)[1].isinf().any()
    assert_matches_reference(softmax_attention, reference_attention, call)


def test_attention_takes_any_strides():
    call = attention_call(5, 30, 8, 8)
    call |= {"k": call["k"][:, 3:20], "v": call["v"][:1, :17].expand(2, -1, -1, -1)}
    assert_matches_reference(softmax_attention, reference_attention, call)
    call |= {name: call[name].mT.contiguous().mT for name in ("q", "k", "rival")}
    assert_matches_reference(softmax_attention, reference_attention, call)


def test_attention_keeps_a_nan_to_the_queries_that_see_it():
    call = attention_call(20, 20, 4, 4, window=3)
    call["k"][0, 9, 0] = torch.nan
    o, lse = softmax_attention(**call)
    expected = torch.zeros(2, 20, 4, dtype=torch.bool)
    expected[0, 9:12, :2] = True
    assert torch.equal(lse.isnan(), expected) and torch.equal(o.isnan().all(-1), expected)


def test_a_process_that_finds_a_kernel_taken_compiles_its_backward_pass(tmp_path, monkeypatch):
    def forward(x):
        return x + 1

    def backward(x, dx):
        return dx

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "LONGEST_WAIT", 0.1)
    for taken in False, True:
        kernel = compiling.Kernel(forward)
        partner = kernel.backward(backward)
        lock = FileLock(Path(kernel.compiled.stats.cache_path, f"{kernel.name}.lock"))
        with lock if taken else nullcontext():
            assert kernel(1) == 2  # a holder that never lets go only delays it
        assert len(partner.compiled.signatures) == taken


@both
@pytest.mark.parametrize("index", [0, 1], ids=["outputs", "state"])
def test_a_loss_on_one_output(kernel, reference, make, index):
    assert_matches_reference(only_output(index, kernel), only_output(index, reference), make())


@both
def test_inference_equals_training(kernel, reference, make):
    trained = outputs_and_gradients(kernel, make())
    with torch.inference_mode():
        for index, output in enumerate(kernel(**make())):
            assert torch.equal(output, trained[f"output {index}"])


@pytest.mark.slow
@both
def test_float64_is_exact(kernel, reference, make):
    call = make(dtype=torch.float64)
    actual, expected = (outputs_and_gradients(f, call) for f in (kernel, reference))
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)


@both
def test_results_do_not_depend_on_the_thread_count(kernel, reference, make, set_threads):
    results = []
    for threads in 1, 2, 5, 32:
        set_threads(threads)
        results.append(outputs_and_gradients(kernel, make(shape=(7, 20, 3, 11, 22))))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
def test_launch_uses_torchs_number_of_threads(threads, set_threads):
    set_threads(threads)
    together, seen = threading.Barrier(threads, timeout=30), {}

    def record(span, *_):
        together.wait()
        seen[threading.get_ident()] = range(*span)

    buffers = recurrence.Buffers(*[torch.zeros(1)] * 9)
    launch.launch(record, 7, None, recurrence.Scratch(1), buffers)
    assert len(seen) == threads
    assert sorted(sequence for span in seen.values() for sequence in span) == list(range(7))


@pytest.mark.skipif(not simd.IS_X86, reason="only x86 is slow on denormals")
def test_denormals_are_flushed_inside_the_kernel_only():
    call = recurrence_call("plain", shape=(1, 2, 1, 4, 4), v=torch.zeros(1, 2, 1, 4))
    call["g"].fill_(-46)
    assert reference_recurrence(**call)[1].any()
    assert not linear_recurrence(**call)[1].any()
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_joblib_workers_agree_with_their_parent():
    call = partial(linear_recurrence, **recurrence_call())
    expected = call()
    for actual in joblib.Parallel(n_jobs=2)([(call, (), {})] * 2):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    joblib.externals.loky.get_reusable_executor().shutdown()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_still_work_after_a_fork(set_threads):
    set_threads(2)
    call = recurrence_call(decay="none")
    expected = linear_recurrence(**call)[1]

    def compare():
        assert torch.equal(linear_recurrence(**call)[1], expected)

    child = multiprocessing.get_context("fork").Process(target=compare, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_new_process_compiles_nothing():
    outputs_and_gradients(linear_recurrence, recurrence_call())
    script = """
from memarch.ops.parity import outputs_and_gradients
from memarch_kernels.cpu import recurrence
from tests.ops.calls import recurrence_call
outputs_and_gradients(recurrence.linear_recurrence, recurrence_call("erase", "channel"))
print([len(f.compiled.stats.cache_hits) for f in (recurrence._forward, recurrence._backward)])
"""
    assert run_python("-c", script, interpret=False).strip() == "[1, 1]"


def test_numbas_cache_follows_edits_and_needs_no_writable_install(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    package = tmp_path / "memarch_kernels/cpu"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "kernels/memarch_kernels/cpu", package, ignore=ignore)
    (package.parent / "__init__.py").touch()
    (package / "__pycache__").touch()  # a file in its place stops root too, as permissions do not
    (package / "probe.py").write_text(
        "from .compiling import Kernel\nfrom .tiles import MARK\n@Kernel\ndef mark(): return MARK\n"
    )
    script = (
        "from memarch_kernels.cpu.probe import mark\n"
        "print(mark(), len(mark.compiled.stats.cache_hits))"
    )
    tiles = (package / "tiles.py").read_text("utf-8")

    def mark_and_hits(mark, home):
        (package / "tiles.py").write_text(f"{tiles}\nMARK = {mark}\n", "utf-8")
        for name in "HOME", "XDG_CACHE_HOME":
            monkeypatch.setenv(name, str(home))
        return run_python("-c", script, interpret=False, cwd=tmp_path).strip()

    assert mark_and_hits(1, tmp_path) == "1 0"
    assert mark_and_hits(1, tmp_path) == "1 1"
    assert mark_and_hits(2, tmp_path) == "2 0"
    assert mark_and_hits(2, package / "__pycache__") == "2 0"  # nowhere to write at all

"""The benchmarks' bookkeeping. No test asserts a time."""

import csv
import os
import subprocess
import sys
from dataclasses import replace
from itertools import groupby
from xml.etree import ElementTree

import pandas as pd
import pytest
import torch

from benchmarks import fitting, shapes, streaming
from benchmarks.speed import ROOT, cases, measure, report
from benchmarks.speed.schedule import Schedule, rows_or_reason
from memarch.ops.work import FORMULAS

CPU = torch.device("cpu")
PEAKS = measure.Peaks(1e9, 1e9)


def python(*arguments, cwd=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(measure, "SAMPLING_SECONDS", 0)


@pytest.mark.slow
def test_a_bare_checkout_runs_and_names_what_is_missing(tmp_path):
    absent = ["numpy", "numba", "fla", "transformers", "matplotlib", "hydra"]
    absent += ["pandas", "psutil", "safetensors", "scipy"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n"
        "sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in f.__module__]\n"
    )
    arguments = ["--cores", "linear_recurrence", "--out", tmp_path, "--seconds", 600]
    python("-m", "benchmarks.speed", *arguments, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    rows = list(csv.DictReader((tmp_path / "speed.csv").read_text("utf-8").splitlines()))
    timed = [row for row in rows if row["status"] == "ok"]
    assert {row["contender"] for row in timed} == {"torch", "reference"}
    assert {row["mode"] for row in timed} == {"forward", "forward+backward", "decode"}
    reasons = {row["contender"]: row["reason"] for row in rows if not row["median_ms"]}
    assert "interpreter" in reasons["triton"] and "interpreter" in reasons["fla"]
    assert "No module named 'fla" in reasons["FLA naive_chunk"]
    assert "import of num" in reasons["numba"]
    assert reasons["triton"] in (tmp_path / "speed.md").read_text("utf-8")
    labels = [node.text for node in ElementTree.parse(tmp_path / "speed.svg").iter()]
    assert labels.count("torch") + labels.count("reference") == len(timed)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_core_is_timed_on_a_sequence_and_on_one_token(device):
    covered = {(case.core.name, case.time == 1) for case in cases.cases_for(device)}
    assert covered == {(core, decode) for core in FORMULAS for decode in (False, True)}


def test_the_gpu_cases_are_whole_calls():
    on_cpu = {case.core: set(case.arguments(CPU)) for case in cases.cases_for("cpu")}
    for case in cases.cases_for("cuda"):
        assert set(case.arguments(torch.device("meta"))) == on_cpu[case.core]


@pytest.mark.parametrize("options", [{}, {"window": 3}])
@pytest.mark.parametrize("time", [1, 12])
def test_sdpa_computes_our_op(time, options):
    case = cases.attention((2, time, 2, 8), cache=9 * (time == 1), **options)
    assert all(row.error < 1e-5 for row in measure.Bench(case, CPU, PEAKS).rows("SDPA"))


def test_a_wrong_or_failing_peer_gets_a_reason_and_no_time():
    def failing(call):
        raise RuntimeError("a | b")

    rivals = {"wrong": lambda call: (lambda: call["v"], []), "failing": failing}
    bench = measure.Bench(cases.recurrence((2, 4, 1, 8), rivals), CPU, PEAKS)
    rows = [row for name in rivals for row in rows_or_reason(bench, name)]
    assert [(row.status, row.median_ms) for row in rows] == [("wrong", None), ("missing", None)]
    assert r"| RuntimeError: a \| b |" in report.markdown(rows, {})


def test_contenders_are_timed_in_turns():
    order = []

    def noted(name):
        def prepare(call):
            run, inputs = cases.peers.sdpa(call)
            return lambda: order.append(name) or run(), inputs

        return prepare

    case = replace(cases.attention((1, 1, 1, 8)), peers={name: noted(name) for name in "ab"})
    bench = measure.Bench(case, CPU, PEAKS)
    bench.rows("a"), bench.rows("b"), order.clear()
    assert [row.samples for row in bench.in_turns()] == [measure.ROUNDS] * 2
    assert [name for name, _ in groupby(order)] == ["a", "b"] * measure.ROUNDS


def test_a_spent_budget_reports_what_it_skipped():
    rows = Schedule("cuda", deadline=0).run(["linear_recurrence"])
    assert len(rows) == 4 * 6
    assert all("budget" in row.reason for row in rows if row.contender in ("triton", "FLA"))


def test_speedups_are_to_the_first_peer_and_the_fastest():
    times = {"ours": 1.0, "default": 12.0, "tuned": 6.0}
    rows = [measure.Row("", "a", n, n != "ours", median_ms=ms) for n, ms in times.items()]
    ours = report.with_speedups(rows)[0]
    assert (ours.speedup, ours.speedup_over_best_peer) == (12, 6)
    rows[1] = replace(rows[1], status="missing", median_ms=None)
    assert report.with_speedups(rows)[0].speedup is None


def test_the_roofline_and_peak_memory_match_a_count_by_hand():
    bench = measure.Bench(cases.recurrence((1, 4, 1, 8), {}), CPU, measure.Peaks(1, 1))
    assert bench.least_seconds == (7 * 4 * 8 * 8, 4 * (4 * 32 + 2 * 4 + 64))
    assert measure.peak_bytes(lambda: [len(torch.empty(n)) for n in (100, 300, 200)], CPU) == 1200


def test_streaming_scores_a_delay_of_several_pieces():
    threads = torch.get_num_threads()
    try:
        assert streaming.score("gated_deltanet", 2100).state_bytes == 4 * streaming.SIZE**2
    finally:
        torch.set_num_threads(threads)


def test_fitting_reports_a_size_or_that_there_is_none():
    assert fitting.fit("sliding_window", "1MiB") == f"{2**20 // 48:,}"
    assert fitting.fit("attention", "64B") == "infeasible"


def test_the_default_shapes_are_those_that_the_search_chose():
    table = pd.read_csv(ROOT / "benchmarks/results/shapes.csv")
    assert shapes.better_shapes(table).empty
    for name, rows in table.groupby("layer"):
        listed = shapes.candidates(name)
        assert rows["shape"].tolist() == [shapes.label(options, listed) for options in listed], name
        assert rows.default.tolist() == [True] + [False] * (len(listed) - 1)
    worse = table.assign(validation=table.validation.mask(table.default, 0))
    assert "titans" in set(shapes.better_shapes(worse).layer)

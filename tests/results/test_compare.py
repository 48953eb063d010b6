import numpy as np
import pandas as pd
import pytest

import memarch
from benchmarks.synthetic_records import made_up_record
from memarch import load_results
from memarch.cli import main
from memarch.results.comparison import compare, compare_table
from memarch.results.panels import build_panels
from tests.results.making import ONE_CELL, flat, stored


@pytest.fixture
def run(tmp_path, capsys):
    def run(records, *arguments, code=0):
        assert main(["compare", str(stored(tmp_path, records)), *arguments]) == code
        captured = capsys.readouterr()
        return " ".join((captured.err if code else captured.out).split())

    return run


def seeds(accuracies, layer, budget=4096, **options):
    return [flat(a, layer, budget, seed, **options) for seed, a in enumerate(accuracies)]


def test_pairing_finds_a_gap_that_the_spread_of_seeds_would_hide(run):
    records = seeds([0.31, 0.612, 0.908], "a") + seeds([0.3, 0.6, 0.9], "b")
    records += seeds([0.5, 0.7, 0.6], "a", 1024) + seeds([0.6, 0.5, 0.6], "b", 1024)
    small, large = run(records, "a", "b").split("4KiB", 1)
    assert "no clear difference" in small
    # The paired t interval is 0.010 ± 4.303 × 0.002 / √3.
    assert large.startswith(" 3 20 0.610 0.600 +0.010 [+0.005, +0.015] a is better")
    assert "-0.010 [-0.015, -0.005] a is better" in run([], "b", "a")


def test_one_seed_pairs_episodes_and_says_what_it_covers():
    random = np.random.default_rng(0)
    shared = random.uniform(0.1, 0.9, 128)

    def record(layer, gain):
        scores = shared + gain + random.normal(0, 0.01, 128)
        given = {"episodes": scores.tolist(), "accuracy": float(scores.mean())}
        return made_up_record(layer, seed=7, grid=ONE_CELL, row=lambda cell: given)

    (difference,) = compare(build_panels([record("a", 0), record("b", 0.01)]), ("a", "b"))
    assert difference.verdict == "b is better (for seed 7 only)"


def test_an_opponent_with_no_budget_meets_every_budget(run):
    records = [flat(0.4, "a", 1024), flat(0.7, "a", 4096), flat(1.0, "b", None)]
    printed = run(records, "a", "b")
    assert "1KiB 1 20 0.400 1.000" in printed
    assert "4KiB 1 20 0.700 1.000" in printed
    assert "the bytes are not equal: b has no budget, and holds up to 160KiB" in printed
    assert "1KiB" not in run([], "a", "b", "--where", "budget=4kib")


def test_cells_can_be_chosen(run):
    def row(cell):
        return {"accuracy": 0.9 if cell["delay"] < 64 else 0.1}

    fading = made_up_record("a", row=row, episodes=8)
    printed = run([fading, flat(0.5, "b")], "a", "b", "--where", "delay=64,256")
    assert "4KiB 1 8 0.100 0.500 -0.400" in printed


def test_the_cells_where_two_layers_differ_are_marked(run, tmp_path):
    def crossing(seed):
        def row(cell):
            gain = {0: 0.3, 256: -0.2}.get(cell["delay"], 0.001)
            return {"accuracy": 0.5 + gain + (cell["delay"] in (0, 256)) * seed / 100}

        return made_up_record(seed=seed, row=row, episodes=8)

    printed = run([*map(crossing, range(3)), *seeds([0.5] * 3, "b")], "a", "b")
    assert "of 20 cells A is clearly ahead in 4, and B in 4" in printed
    assert "0 * +0.310 * +0.310 * +0.310 * +0.310 4 +0.001 +0.001" in printed
    (whole,) = memarch.compare(tmp_path, "b", "a", where={"delay": [0, 4]}).itertuples()
    assert (whole.cells, whole.cells_a_better, whole.cells_b_better) == (8, 0, 4)
    cells = memarch.compare(tmp_path, "a", "b", cells=True)
    assert cells.groupby("verdict").delay.agg(set).to_dict() == {
        "a is better": {0},
        "b is better": {256},
        "no clear difference": {4, 16, 64},  # although every seed agrees on +0.001
    }
    lone = memarch.compare(tmp_path, "a", "b", where={"seed": 0}, cells=True)
    assert set(lone.verdict) == {"one seed"}


def test_variants_are_compared_one_by_one(run):
    records = [flat(0.2), flat(0.8, variant="layer.heads=2"), flat(0.5, "b")]
    both = run(records, "a", "b")
    assert "0.200 0.500" in both
    assert "A = a layer.heads=2, B = b" in both
    assert "0.200" not in run([], "a", "b", "--variant-a", "layer.heads=2")
    assert run([], "a", "a").count("is better") == 1


def test_lost_seeds_are_reported(run):
    printed = run(seeds([0.9, 0.9, "diverged"], "a") + seeds([0.5, 0.5, 0.1], "b"), "a", "b")
    assert "4KiB 2 20 0.900 0.500" in printed
    assert "a budget=4KiB has results that are diverged (made up); leaving that out" in printed
    assert "no verdict: a leads, but is partly diverged" in printed
    assert "is better" not in printed + run([], "b", "a")
    assert "c is better" in run(seeds([1.0, 1.0, 1.0], "c"), "a", "c")


def test_a_lead_in_the_easy_cells_is_not_a_win(run):
    def row(cell):
        return {"status": "infeasible"} if cell["delay"] else {"accuracy": 1.0}

    records = [made_up_record("a", row=row, episodes=8), flat(0.5, "b")]
    assert "no verdict: a leads, but is partly infeasible" in run(records, "a", "b")
    assert "a is better" in run([], "a", "b", "--where", "delay=0")
    printed = run([flat(1.0, "c", grid=ONE_CELL)], "c", "b")
    assert "c is better in the 1 of 20 cells that both ran" in printed


def test_two_layers_at_chance_get_no_verdict(run):
    printed = run([flat(0.03, "a"), flat(0.01, "b"), flat(0.5, "c")], "a", "b")
    assert "both at chance" in printed and "is better" not in printed
    printed = run([], "a", "c")
    assert "c is better" in printed and "a budget=4KiB is flagged at_chance" in printed


def test_different_numbers_of_episodes_are_paired_by_seed(run):
    def longer(seed, accuracy):
        given = {"accuracy": accuracy, "guess_stored": 0.3}
        return made_up_record(seed=seed, row=lambda cell: given, episodes=16)

    records = [longer(*pair) for pair in enumerate([0.31, 0.612, 0.908])]
    printed = run(records + seeds([0.3, 0.6, 0.9], "b"), "a", "b")
    assert "0.610 0.600 +0.010 [+0.005, +0.015] a is better" in printed
    assert "8 and 16 episodes, so they are paired by seed only" in printed


def test_the_table_of_differences_counts_only_the_given_rows(tmp_path):
    a = stored(tmp_path / "a", seeds([0.7, 0.8, 0.1], "a") + seeds([0.2], "a", 1024))
    b = stored(tmp_path / "b", seeds([0.5, 0.6, 0.9], "b") + seeds([0.3], "b", 1024))
    table = pd.concat([load_results(a), load_results(b)])
    assert list(compare_table(table, "a", "b").budget_bytes) == [1024, 4096]
    where = {"delay": np.array([64, 256]), "budget": "4KiB"}
    (row,) = compare_table(table[table.seed < 2], "a", "b", where=where).itertuples()
    assert (row.difference, row.low, row.high) == pytest.approx((0.2, 0.2, 0.2))
    assert (row.verdict, row.seeds, row.cells) == ("a is better", 2, 8)
    stored(a, seeds([0.3], "b", 1024))
    assert list(compare_table(str(a), "a", "b").difference) == pytest.approx([-0.1])


@pytest.mark.parametrize(
    ("other", "arguments", "cause"),
    [
        (flat(0.5, "b", seed=1), [], "run both with the same seeds"),
        (flat(0.5, "b", 1024), [], "a ran at 4KiB; b ran at 1KiB"),
        (flat(0.5, "b", update="offline"), [], "did not face the same problem"),
        (flat(0.5, "b", device="cuda"), [], "not the same episodes"),
        (flat(0.5, "b", grid={"delay": [1], "interference": [0]}), [], "share no cell"),
        (made_up_record("b", episodes=8, row=lambda c: {"guess_stored": 0}), [], "run both again"),
        (flat("infeasible", "b"), [], "infeasible (made up)"),
        (flat(0.5, "bb"), [], "unknown layer 'b'; did you mean 'bb'?"),
        (flat(0.5, "b"), ["--where", "delay=64,65"], "no result has delay=65"),
        (flat(0.5, "b"), ["--where", "dealy=64"], "did you mean 'delay'?"),
        (flat(0.5, "b"), ["--where", "delay"], "--where takes KEY=VALUES"),
        (flat(0.5, "b"), ["--variant-b", "x"], "unknown b variant 'x'"),
    ],
)
def test_what_cannot_be_paired_is_refused(run, other, arguments, cause):
    assert cause in run([flat(0.5), other], "a", "b", *arguments, code=2)

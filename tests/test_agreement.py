"""The agreement benchmark, on made-up scores. Only the slow rehearsal trains."""

import sys
from collections import Counter
from itertools import combinations
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest, kendalltau, spearmanr

from benchmarks.agreement import __main__ as command
from benchmarks.agreement import coverage, design, report, scores
from benchmarks.agreement.design import CROSSED, HEADLINE, SEEDS, STATED, Job, jobs_for
from benchmarks.agreement.published import DATA, budgets, layer_of, tables
from benchmarks.agreement.scores import Score
from benchmarks.agreement.statistics import Bootstrap, Contest, weighted_spearman
from memarch.layers.registry import layer_class
from memarch.sweep.compose import composing
from memarch.sweep.overrides import from_python

EVERY_JOB = jobs_for(STATED + CROSSED)
PRINTED = [table for trained in DATA["models"] for table in trained["tables"]]


def contest(published, predicted, layers=None, study="one", gap=1):
    layers = layers or "abcdefghijkl"[: len(published)]
    return Contest(study, layers, np.array(published, float), gap, np.atleast_2d(predicted))


def share(*contests):
    return Bootstrap(contests).share(contests)


def width(estimate):
    return estimate.high - estimate.low


def made_up(value):
    return {
        (job, prediction.figure.__name__, seed): Score(value(job))
        for prediction in STATED + CROSSED
        for job in jobs_for([prediction])
        for seed in SEEDS
    }


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["agreement", *map(str, arguments)])
    command.main()


def test_rows_give_the_means_that_their_papers_print():
    with_means = [table for table in PRINTED if "means" in table]
    assert len(with_means) == 7
    for table in with_means:
        means = [fmean(row) for row in table["rows"].values()]
        assert means == pytest.approx(table["means"], abs=0.06), table["source"]


def test_tables_are_whole_and_no_row_counts_twice():
    for table in PRINTED:
        assert len(table["rows"]) >= 3 and table["source"].startswith("arXiv ")
        assert len({len(row) for row in table["rows"].values()}) == 1
        assert table["checked"] in ("paper", "authors", "paper and authors", "second-hand")
    for trained in DATA["models"]:
        named = {name for table in trained["tables"] for name in table["rows"]}
        assert set(trained.get("assumed", [])) <= set(trained["state"]) == named - {"attention"}
    rows = Counter(tuple(r) for t in PRINTED for r in t["rows"].values() if set(r) != {100})
    assert max(rows.values()) == 1
    assert sorted({t.measure for t in tables()}) == sorted(p.measure for p in STATED)


def test_years_are_those_of_the_cards():
    for name in DATA["years"].keys() - DATA["variants"].keys():
        assert f"arXiv {DATA['years'][name] % 100}" in layer_class(name).card.paper, name


def test_budgets_keep_the_ratios_to_a_power_of_two():
    found = budgets({"a": 64, "b": 128, "c": 256, "d": 1280})
    assert found == {"a": 1024, "b": 2048, "c": 4096, "d": 16384}
    assert budgets({"a": 100, "b": 141, "c": 200}) == {"a": 4096, "b": 4096, "c": 8192}


def test_every_job_resolves_and_faces_the_same_task_and_backbone():
    setups = {}
    for job in EVERY_JOB:
        setup = scores.resolved(job).setup
        options = dict(layer_of(job.model))
        assert setup.budget == job.budget and setup.layer is layer_class(options.pop("name"))
        assert options.items() <= setup.options.items()
        faced = setup.task, setup.model, setup.grid, setup.train
        assert faced == setups.setdefault(job.task, faced), job
    assert len(SEEDS) * sum(not job.is_plain for job in EVERY_JOB) <= 150


def test_a_plain_job_is_the_one_that_a_default_sweep_runs():
    with composing() as composer:
        given = [from_python("layer", ["gla"]), from_python("task", ["forgetting"])]
        [spec] = composer.sweep(given, True).specs
    assert scores.resolved(Job("forgetting", "gla", 4096)).spec == spec


def test_pairs_by_hand():
    # Right: a > b, a > d and c > d. Wrong: a > c. Tied: b > d. Too close to count: b > c.
    table = contest([10, 7, 6.5, 2], [[0.5, 0.1, 0.9, 0.1]], gap=2)
    assert table.pairs == [(0, 1), (0, 2), (0, 3), (1, 3), (2, 3)]
    assert share(table).mean == pytest.approx(3.5 / 5)
    assert share(table, contest([1, 5], [[2, 1]], study="two")).mean == pytest.approx(3.5 / 6)
    assert share(contest([1, 1.5], [[0, 1]])) is None
    assert contest([0.3, 2.3], [[0, 1]], gap=2).pairs == [(1, 0)]


def test_the_share_of_all_pairs_is_kendalls_tau():
    x, y = np.random.default_rng(0).normal(size=(2, 12))
    assert share(contest(x, y, gap=1e-6)).mean == pytest.approx((1 + kendalltau(x, y)[0]) / 2)


def test_weighted_spearman_is_scipys_on_repeated_items():
    random = np.random.default_rng(0)
    for _ in range(20):
        (x, y), counts = random.integers(6, size=(2, 9)), random.integers(1, 4, 9)
        expected = spearmanr(x.repeat(counts), y.repeat(counts))[0]
        assert weighted_spearman(x, y, counts) == pytest.approx(expected)
    assert weighted_spearman(x, np.ones(9), counts) == 0


def test_spearman_over_tables_and_the_lead_by_hand():
    ours = [contest([1, 2, 3, 4], [[1, 2, 4, 3]]), contest([1, 2], [[2, 1]], study="two")]
    bootstrap = Bootstrap(ours)
    assert bootstrap.spearman(ours).mean == pytest.approx((3 * 0.8 - 1) / 4)
    ties = [table._replace(predicted=np.ones_like(table.predicted)) for table in ours]
    assert bootstrap.lead(ours, ties).mean == pytest.approx(5 / 7 - 0.5)


@pytest.mark.parametrize("right", [0, 7, 10])
def test_independent_pairs_get_clopper_and_pearsons_interval(right):
    pairs = [contest([0, 1], [[0.5, n < right]], study=str(n)) for n in range(10)]
    bootstrap = Bootstrap(pairs, draws=40_000)
    bootstrap.layers = dict.fromkeys("ab", np.ones(40_001))
    expected = binomtest(right, 10).proportion_ci()
    assert bootstrap.share(pairs)[1:] == pytest.approx(expected, abs=0.01)


def test_repeating_a_study_or_its_layers_gives_little_certainty():
    def copies(study, layers):
        tables = [([0, 1, 2], [[0, 1, 2] if n % 2 else [2, 1, 0]]) for n in range(40)]
        return share(*(contest(*t, layers(n), study(n)) for n, t in enumerate(tables)))

    def own(n):
        return [f"{name}{n}" for name in "abc"]

    independent = width(copies(str, own))
    assert width(copies(lambda n: str(n % 2), own)) > 1.4 * independent
    assert width(copies(str, lambda n: own(n % 2))) > 1.4 * independent


def test_seeds_that_disagree_widen_the_interval():
    rising = np.arange(8.0)
    steady, unsteady = (
        share(contest(rising, np.outer(slopes, rising))) for slopes in ([1, 1, 1], [5, -1, -1])
    )
    assert steady.mean == unsteady.mean == 1
    assert steady.low > 0.6 and unsteady.low == 0


def test_the_intervals_cover_in_a_simulation():
    layout = [table for table in tables() if table.measure == "real text"]
    for found in coverage.coverage(layout, coverage.WORLDS["misjudged layers"], 60).values():
        assert found.held >= 0.9 and found.width < 1.2


def test_figures_and_statuses_by_hand():
    def record(*accuracies, status="ok"):
        cells = [(0, 0), (0, 8), (2048, 0), (2048, 8)]
        rows = [
            {"delay": d, "interference": i, "stored_facts": 8 + i, "ranked": d == 0}
            | {"status": status, "accuracy": accuracy}
            for (d, i), accuracy in zip(cells, accuracies, strict=True)
        ]
        return SimpleNamespace(rows=rows)

    text, _, filler = HEADLINE
    learnt, unlearnt = record(1, 0.625, 0.5, 0), record(*[None] * 4, status="failed_to_learn")
    assert scores.score_of(learnt, text, 0.25) == (0.8125, "ok")
    assert scores.score_of(learnt, filler, 0.25) == (0.75, "ok")
    assert scores.score_of(learnt, CROSSED[1], 0.25) == (16, "ok")
    assert scores.score_of(unlearnt, text, 0.25) == (0.25, "failed_to_learn")
    assert scores.score_of(record(*[None] * 4, status="failed"), text, 0.25) is None


def test_the_report_lists_each_miss_and_prints_again_from_the_file(tmp_path, monkeypatch, capsys):
    def value(job):
        return round((job.budget or 2**15) / 2**15 + len(job.model) / 1000, 6)

    found = made_up(value)
    monkeypatch.setattr(command, "SAVED", tmp_path / "agreement.csv")
    monkeypatch.setattr(report, "Bootstrap", lambda contests: Bootstrap(contests, 50))
    monkeypatch.setattr(scores, "collect", lambda directory: found)
    run_command(monkeypatch, tmp_path, "--save")
    first = capsys.readouterr().out
    assert scores.load(command.SAVED) == found
    run_command(monkeypatch)
    assert capsys.readouterr().out == first and "INCOMPLETE" not in first

    credits = {"all models": [], "without attention": []}
    for table in (table for table in tables() if table.measure != "parity"):
        for a, b in combinations(sorted(table.models, key=lambda m: -m.score), 2):
            if a.score - b.score >= design.CLEAR_GAP[table.measure] - 1e-9:
                ours = [value(Job("", m.name, m.budget)) for m in (a, b)]
                credit = (np.sign(ours[0] - ours[1]) + 1) / 2
                credits["all models"].append(credit)
                credits["without attention"] += [credit] * ("attention" not in (a.name, b.name))
    for subset, own in credits.items():
        lines = first.partition(f"\n{subset}: ")[2].splitlines()
        assert lines[0].startswith(f"{len(own)} clearly")
        assert lines[2].split()[:2] == ["memarch", f"{fmean(own):.3f}"]
    listed = first.partition("== parity")[0].count(" seeds\n")
    assert listed == sum(credit < 1 for credit in credits["all models"]) > 0
    assert (
        "DeltaNet 340M: gla (4KiB) over retnet (16KiB), 18.7 to 14.6; ours 0.128 to 0.506" in first
    )


def test_the_readmes_headline_is_the_saved_scores():
    found = report.scored(scores.load(scores.SAVED), design.HEADLINE, report.SUBSETS["all models"])
    assert [each.table for each in found] == [
        table for p in design.HEADLINE for table in tables() if table.measure == p.measure
    ]
    ours = [each.contest() for each in found]
    share, low, high = (bootstrap := Bootstrap(ours)).share(ours)
    size = bootstrap.share([each.contest(report.NAIVE["state size"]) for each in found]).mean
    readme = " ".join((scores.SAVED.parents[2] / "README.md").read_text("utf-8").split())
    assert f"orders {share:.0%} of" in readme and f"interval {low:.0%} to {high:.0%}" in readme
    assert f"State size alone gets {size:.0%}" in readme
    for found in report.by_kinship(scores.load(scores.SAVED)).values():
        ours = [each.contest() for each in found]
        assert f"{Bootstrap(ours, 2).share(ours).mean:.0%}" in readme


def test_pairs_are_split_by_their_layers_families():
    split = {
        name: {
            frozenset((contest.layers[a], contest.layers[b]))
            for contest in (each.contest() for each in found)
            for a, b in contest.pairs
        }
        for name, found in report.by_kinship(made_up(lambda job: 0.5)).items()
    }
    between, within = split.values()
    assert {"gla", "retnet"} in within and {"gated_deltanet", "mamba2"} in between
    assert not between & within and not any("attention" in pair for pair in between)


def test_saving_some_scores_keeps_the_others(tmp_path, monkeypatch):
    saved = made_up(lambda job: 0.5)
    scores.save(saved, path := tmp_path / "agreement.csv")
    new = {next(iter(saved)): scores.Score(0.25)}
    monkeypatch.setattr(command, "SAVED", path)
    monkeypatch.setattr(report, "sections", lambda found: [])
    monkeypatch.setattr(scores, "collect", lambda directory: new)
    run_command(monkeypatch, tmp_path, "--save")
    assert scores.load(path) == saved | new != saved


def test_a_model_that_lacks_a_seed_is_left_out_and_said_to_be():
    found = {k: v for k, v in made_up(lambda job: 0.5).items() if k[0].task == "state_tracking"}
    del found[Job("state_tracking", "deltanet_negative", 4096), "mean_accuracy", 1]
    parity = "\n".join(report.sections(found)).partition("== parity")[2]
    assert "INCOMPLETE: 1 of 24 jobs" in parity and "all models: 2 clearly" in parity


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "To get them"),
        (["."], "no results"),
        (["stated"], "give a directory"),
        ([".", "gone"], "no part"),
        (["--save"], "needs"),
    ],
)
def test_without_scores_it_says_how_to_get_them(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "SAVED", tmp_path / "agreement.csv")
    with pytest.raises(SystemExit) as stop:
        run_command(monkeypatch, *arguments)
    assert stop.value.code and message in capsys.readouterr().err


@pytest.mark.slow
def test_a_rehearsal_runs_and_is_found_again(tmp_path, monkeypatch):
    monkeypatch.setattr(scores, "SEEDS", (1,))
    short = {"train.steps": 2, "score.episodes": 4}
    jobs = [
        Job("real_text", "mom", 16384),
        Job("real_text", "attention", None),
        Job("forgetting", "mamba", 1024),
        Job("recall", "deltanet", 2048),
        Job("state_tracking", "mamba3_siso", 4096),
    ]
    scores.run(jobs, tmp_path, short)
    found = scores.collect(tmp_path, short)
    assert {(job, seed) for job, _, seed in found} == {(job, 1) for job in jobs}
    assert len(found) == len(jobs) + 1  # recall's job gives two figures
    assert scores.collect(tmp_path) == {}  # short runs are not the real ones

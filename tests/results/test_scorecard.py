import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.synthetic_records import made_up_record
from memarch.errors import UsageError
from memarch.report import ranking
from memarch.report.terminal import print_summary
from memarch.results.comparison import compare
from memarch.results.panels import build_panels
from memarch.results.scorecard import scorecard, scorecards
from memarch.results.statistics import paired_over_problems
from memarch.tasks import headlines
from tests.results.making import boards_of, condition, flat, stored


def seeds(layer, accuracies, budget=4096, **options):
    return [flat(a, layer, budget, seed, **options) for seed, a in enumerate(accuracies)]


def column_of(records):
    ((column,),) = (card.columns for card in scorecards(boards_of(records)))
    return column


def places(column):
    return [(score.series.label, score.place) for score in column.scores]


def holding(layer, capacities):
    """Recall is exactly half-way to chance at each seed's capacity."""

    def record(seed, capacity):
        def row(cell):
            facts = 8 + cell["interference"]
            share = 0.5 - 0.1 * (math.log1p(facts) - math.log1p(capacity))
            return {"accuracy": 1 / 64 + 63 / 64 * share, "stored_facts": facts}

        made = made_up_record(layer, seed=seed, row=row, episodes=8)
        return replace(made, rows=[row | headlines.capacity(made.rows) for row in made.rows])

    return [record(*pair) for pair in enumerate(capacities)]


def test_ranks_are_paired_and_agree_with_compare():
    records = seeds("a", [0.31, 0.612, 0.908]) + seeds("b", [0.3, 0.6, 0.9])
    records += seeds("c", [0.2, 0.21, 0.1]) + seeds("d", [0.1, 0.1, 0.2])
    records += seeds("e", [0.9, 0.9, "diverged"]) + seeds("f", [1.0, 1.0, 1.0], None)
    column = column_of(records[:6])
    assert places(column) == [("a", "1"), ("b", "2")]
    expected = stats.ttest_rel([0.31, 0.612, 0.908], [0.3, 0.6, 0.9]).confidence_interval()
    assert column.lead(*column.standings).estimate[1:] == pytest.approx(tuple(expected))
    assert column.verdict.kind == "clear"
    assert "a leads b by +0.010 [+0.005, +0.015]" in column.verdict.text

    column = column_of(records)
    assert places(column) == [
        *(("a", "1-3"), ("b", "2-4"), ("c", "1-4"), ("d", "1-4")),
        *(("e", ""), ("f", "")),
    ]
    assert [score.series.label for score in column.verdict.leaders] == ["a", "c", "d"]
    for other in column.standings[1:4]:
        (difference,) = compare(build_panels(records), ("a", other.series.label))
        assert column.lead(column.standings[0], other).estimate == difference.estimate


def test_one_seed_is_ordered_but_wins_nothing():
    column = column_of([flat(0.9), flat(0.5, "b"), flat(0.5, "c")])
    assert places(column) == [("a", "1?"), ("b", "2-3?"), ("c", "2-3?")]
    assert column.verdict.kind == "untested"
    assert column_of([*seeds("a", [0.9, 0.91]), flat(0.5, "b", seed=5)]).verdict.kind == "untested"


def test_layers_at_chance_tie_and_none_wins():
    column = column_of(seeds("a", [0.04, 0.0401]) + seeds("b", [0.02, 0.02]))
    assert places(column) == [("a", "1-2"), ("b", "1-2")]
    assert column.verdict[:2] == ("none", [])


def test_the_oracle_of_a_text_experiment_is_shown_but_cannot_win():
    column = column_of([condition("oracle", 0.8), condition("first", 0.5), condition("b", 0.3)])
    assert places(column) == [("oracle", ""), ("first", "1?"), ("b", "2?")]


def test_capacities_are_compared_as_a_ratio():
    a, b = [40, 44, 50], [20, 21, 25]
    column = column_of(holding("a", a) + holding("b", b))
    assert (column.name, places(column)) == ("capacity", [("a", "1"), ("b", "2")])
    low, high = np.exp(stats.ttest_rel(np.log1p(a), np.log1p(b)).confidence_interval())
    assert f"[{low:.2f}, {high:.2f}]" in column.verdict.text
    assert column.scores[1].estimate.mean == pytest.approx(stats.gmean(np.add(b, 1)) - 1)


def test_the_ranking_figure_shows_what_the_scorecard_ranks_by(monkeypatch):
    monkeypatch.setattr(ranking, "encoded", lambda picture: picture)
    (axes,) = ranking.render(boards_of(holding("a", [20]) + holding("b", [40]))).axes
    low, high = axes.get_xlim()
    assert 8 < low < 20 and 40 < high < 128
    assert axes.xaxis.get_major_formatter()(32) == "32"
    assert [text.get_text() for text in axes.get_yticklabels()] == ["b", "a"]
    assert [line.get_xdata()[0] for line in axes.lines] == pytest.approx([40, 20], abs=0.1)
    assert axes.get_xlabel().startswith("capacity") and not axes.texts


def test_the_ranking_figure_says_when_a_capacity_is_only_a_bound(monkeypatch):
    monkeypatch.setattr(ranking, "encoded", lambda picture: picture)
    (axes,) = ranking.render(boards_of(holding("a", [20]) + holding("b", [5000]))).axes
    assert [(text.get_text(), text.xy[1]) for text in axes.texts] == [("or more", 0)]


@pytest.mark.parametrize(("copies", "expected"), [(2, ["1?", "2?"]), (1, ["1-2?", "1-2?"])])
def test_a_stored_difference_over_problems_keeps_its_interval_and_verdict(copies, expected):
    scores = {"trace_as_state": [1, 1, 1, 0, 1] * copies, "first": [0, 0, 0, 0, 1 / 3] * copies}
    gap = paired_over_problems(*scores.values())
    records = []
    for layer, own in scores.items():
        made = condition(layer, sum(own) / len(own), problems=len(own))
        columns = {"episodes": [round(x, 5) for x in own], "replies": len(own)}
        records.append(replace(made, rows=[made.rows[0] | columns]))
    column = column_of(records)
    (difference,) = compare(build_panels(records), tuple(scores))
    for estimate in (column.lead(*column.standings).estimate, difference.estimate):
        assert estimate == pytest.approx(gap, abs=1e-5) and gap.low > 0
    assert [score.place for score in column.scores] == expected
    assert ("is better" in difference.verdict) == (copies == 2)


def test_main_tasks_stand_side_by_side_and_other_problems_apart(tmp_path, capsys):
    longer = {"protocol": "train.steps=9", "variant": "train.steps=9"}
    records = seeds("a", [0.9, 0.91], task="forgetting") + seeds("b", [0.3, 0.3], task="forgetting")
    records += [*holding("b", [40, 41]), flat(0.5, "c", task="real_text", **longer)]
    records += [flat(1.0, "d", task="forgetting", state_dtype="float16"), flat(1.0, task="mqar")]
    names = [[column.name for column in card.columns] for card in scorecards(boards_of(records))]
    main = ["forgetting", "capacity", "real text, train.steps=9"]
    assert names == [main, ["forgetting"], ["mqar"]]
    card = scorecard(stored(tmp_path, records), "4KiB")
    assert {entry.label: [s and s.place for s in entry.scores] for entry in card.entries} == {
        "a": ["1", None, None],
        "b": ["2", "1", None],
        "c": [None, None, "1"],
    }
    assert list(card.table().score) == pytest.approx([0.905, 0.3, 40.5, 0.5], abs=0.01)
    with pytest.raises(UsageError, match="budget=1KiB; there is 4KiB"):
        scorecard(tmp_path, 1024)
    print_summary(boards_of(records), [])
    printed = " ".join(capsys.readouterr().out.split())
    assert "b 4KiB #2 0.300 [0.300, 0.300] #1 40 [" in printed
    assert "forgetting: at 4KiB, a leads b by +0.605" in printed
    assert "capacity: the facts stored" in printed
    assert "ordered by capacity" not in printed and "capacity, recall: mean" not in printed

"""The description says what the records say, and each drawing of it says the same."""

import html
import json
import math
from itertools import chain

import numpy as np
import pytest
from matplotlib.colors import to_hex
from plotly.graph_objects import Figure

from benchmarks.synthetic_records import made_up_record
from memarch.report import figure, wandb_charts
from memarch.report.charts import Y_LIMITS, chart, charts
from memarch.report.styles import PALE, PALETTE, chosen_styles, usual_styles
from tests.results.making import (
    MARKUP,
    ONE_CELL,
    boards_of,
    condition,
    far_ceiling,
    flat,
    order_records,
)

MATPLOTLIB = {"circle": "o", "square": "s", "diamond": "D", "triangle-up": "^", "star": "*"}


def accuracy(layer, budget, seed, cell):
    rest = cell["delay"] / 1000 + cell["interference"] / 500 + (budget or 0) / 1e5 + seed / 100
    return len(layer) / 100 + rest


def awkward():
    """Two budgets and none, a gap, a lost seed, extrapolated cells and a hostile name."""

    def record(layer, budget, seed):
        def row(cell):
            if layer == "gap" and (cell["delay"] == 64 or (cell["delay"], seed) == (4, 0)):
                return {"status": "diverged"}
            outside = cell["delay"] == 256
            return {"accuracy": accuracy(layer, budget, seed, cell), "extrapolated": outside}

        return made_up_record(layer, budget, seed, row=row, episodes=2)

    runs = [(layer, b) for layer in ("a", "gap", MARKUP) for b in (1024, 4096)] + [("top", None)]
    return [record(*run, seed) for run in runs for seed in range(3)]


@pytest.fixture(scope="module", params=["awkward", "names", "side by side"])
def described(request):
    side_by_side = [condition("first", 0.5), condition("second", 0.75)]
    names = [*order_records(), flat(0.3, "b", 64, task="order", grid={"order": ["late", "early"]})]
    boards = boards_of({"awkward": awkward(), "names": names}.get(request.param, side_by_side))
    ((panel, styles),) = usual_styles(boards).items()
    return boards, panel, styles, charts(panel, styles)


def numbers(values):
    return pytest.approx(np.array(values, dtype=float), nan_ok=True, abs=1e-4)


def test_a_chart_holds_the_slice_that_was_asked_for():
    ((panel, styles),) = usual_styles(boards_of(awkward())).items()
    made = chart(panel, chosen_styles(["top", "gap"], styles), "delay", (None, 8), 1024)
    assert (made.title, made.held) == ("I = 8, B = 1KiB", {"interference": 8, "budget": 1024})
    assert made.x.ticks == ((0, "0"), (2, "4"), (4, "16"), (6, "64"), (8, "256"))
    top, gap = made.lines
    assert (top.label, top.style.marker, gap.style) == ("top (no budget)", "star", styles["gap"])
    means = [0.03 + delay / 1000 + 0.016 + 0.01024 + 0.01 for delay in (0, 4, 16, 64, 256)]
    expected = [means[0], means[1] + 0.005, means[2], None, means[4]]
    assert np.array([mark.mean for mark in gap.marks], dtype=float) == numbers(expected)
    assert gap.marks[0].high - means[0] == pytest.approx(4.3027 * 0.01 / math.sqrt(3), abs=1e-5)
    assert [m.flags for m in gap.marks] == [(), ("seeds_lost",), (), (), ("extrapolated",)]
    controls = {control.name: control for control in made.controls}
    assert controls["chance"].strokes == [[(end, 1 / 64) for end in made.x.limits]]
    assert {y for _, y in controls["first_facts"].values} == {1024 / 512 / 16}  # not top's


def test_a_far_layer_with_no_budget_stands_beyond_a_break_in_the_axis():
    boards = boards_of(far_ceiling())
    ((panel, styles),) = usual_styles(boards).items()
    made = charts(panel, styles)[-1]
    ticks, (start, end) = dict(made.x.ticks), made.x.limits
    limited, (free,) = (line.marks for line in made.lines)
    assert [ticks[m.place] for m in (*limited, free)] == ["64B", "128B", "256B", "24KiB"]
    assert limited[-1].place < made.x.cut < free.place < end
    assert limited[-1].place - limited[0].place > (end - start) / 2
    assert max(x for c in made.controls for path in c.strokes for x, _ in path) == end
    (drawn,) = (line for line in figure.draw(boards).axes[-1].lines if line.get_label() == "break")
    assert drawn.get_xdata()[0] == made.x.cut
    assert wandb_charts.plotly_figure(made, "")["layout"]["xaxis"]["ticktext"][-2] == "//"
    assert [math.log2(24 * 1024), "top (no budget)"] in [r[:2] for r in wandb_charts.table(made)[1]]


def test_matplotlib_draws_the_description(described):
    boards, *_, drawn = described
    for axes, made in zip(figure.draw(boards).axes, drawn, strict=True):
        assert (axes.get_title(), axes.get_xlabel()) == (made.title, made.x.title)
        assert (axes.get_xlim(), axes.get_ylim()) == (made.x.limits, Y_LIMITS)
        texts = [label.get_text() for label in axes.get_xticklabels()]
        assert set(zip(axes.get_xticks(), texts, strict=True)) == set(made.x.ticks)
        expected = [(c.label, c.style, path) for c in made.controls for path in c.strokes]
        bars = {each.get_label(): each.get_segments() for each in axes.collections}
        for line in made.lines:
            marks = [(mark, mark.place + line.shift) for mark in line.marks]
            expected.append((line.label, line.style, [(x, mark.mean) for mark, x in marks]))
            for flag in ("extrapolated", "seeds_lost"):
                if path := [(x, mark.mean) for mark, x in marks if flag in mark.flags]:
                    expected.append((f"{line.label}: {flag}", None, path))
            assert [bar.tolist() for bar in bars[line.label] if len(bar)] == [
                [[x, mark.low], [x, mark.high]] for mark, x in marks if mark.low is not None
            ]
        expected += [(None, None, [(place, 0), (place, 1)]) for place, _ in made.bounds]
        for artist, (label, style, path) in zip(axes.lines, expected, strict=True):
            assert artist.get_xydata() == numbers(path)
            assert label in (None, artist.get_label())
            if style:
                assert to_hex(artist.get_color()) == style.colour
                assert artist.get_marker() == MATPLOTLIB.get(style.marker, "")
                joined = made.x.scale != "names" or not style.marker
                assert artist.is_dashed() == (joined and bool(style.dash))


def test_wandb_draws_the_description(described):
    for made in described[-1]:
        drawn = json.loads(Figure(wandb_charts.plotly_figure(made, "heading")).to_json())
        axis, traces = (
            drawn["layout"]["xaxis"],
            {html.unescape(t["name"]): t for t in drawn["data"]},
        )
        assert tuple(zip(axis["tickvals"], axis["ticktext"], strict=True)) == made.x.ticks
        assert tuple(axis["range"]) == made.x.limits
        assert not any(set("<$") & set(trace["name"]) for trace in drawn["data"])
        for control in made.controls:
            path = zip(traces[control.label]["x"], traces[control.label]["y"], strict=True)
            assert [pair for pair in path if None not in pair] == [*chain(*control.strokes)]
        for place, text in made.bounds:
            assert traces[text]["x"] == [place, place]
        for line in made.lines:
            trace = traces[line.label]
            y, bars = np.array(trace["y"], dtype=float), trace["error_y"]
            down, up = (np.array(bars[side], dtype=float) for side in ("arrayminus", "array"))
            expected = [(m.place + line.shift, m.mean, m.low, m.high) for m in line.marks]
            assert numbers(expected) == np.array([trace["x"], y, y - down, y + up]).T
            assert trace["line"]["color"] == line.style.colour
            assert (trace["line"]["dash"] != "solid") == bool(line.style.dash)
            assert trace["marker"]["symbol"] == [
                line.style.marker + "-open" * ("extrapolated" in m.flags) for m in line.marks
            ]


def test_a_chosen_layer_keeps_its_style_and_a_pale_one_gets_its_own():
    boards = boards_of([flat(n / 20, f"l{n:02}", grid=ONE_CELL) for n in range(14)])
    (usual,) = usual_styles(boards).values()
    assert [label for label, style in usual.items() if style == PALE] == [
        "l00",
        "l01",
        "l02",
        "l03",
    ]
    chosen = chosen_styles(["l00", "l13", "l04", "l01"], usual)
    assert list(chosen.values()) == [PALETTE[1], usual["l13"], usual["l04"], PALETTE[2]]


def test_a_picked_layer_has_one_style_in_every_panel_however_many_layers_there_are():
    names = {"first": "abcdefghijkl", "second": "opqrstuvwxyz"}
    records = [flat(0.5, name, task=task) for task in names for name in [*names[task], "mine"]]
    styles = usual_styles(boards_of(records), ["mine"]).values()
    assert [[n for n, style in own.items() if style == PALETTE[0]] for own in styles] == [
        ["mine"]
    ] * 2

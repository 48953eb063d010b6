import math

import numpy as np
import pytest

from benchmarks.synthetic_records import made_up_record
from memarch.report import figure
from tests.results.making import ONE_CELL, TABLE, boards_of, condition, flat, order_records


def drawn(records):
    return figure.draw(boards_of(records))


def coloured(axes):
    return [line for line in axes.lines if line.get_color() in figure.COLOURS]


def legend(picture):
    return [text.get_text() for text in picture.legends[0].get_texts()]


def caption(picture):
    return " ".join(text.get_text().replace("\n", " ") for text in picture.texts)


def test_each_plot_shows_the_slice_that_its_title_names():
    def record(budget):
        def row(cell):
            return {"accuracy": cell["delay"] / 1000 + cell["interference"] / 100 + budget / 1e6}

        return made_up_record(budget=budget, row=row)

    delay, interference, size = drawn([record(b) for b in (1024, 4096, 16384)]).axes
    assert delay.get_title() == "I = 24, B = 4KiB"
    assert coloured(delay)[0].get_ydata() == pytest.approx(
        np.array([0, 4, 16, 64, 256]) / 1000 + 0.244096
    )
    assert interference.get_title() == "Δ = 16, B = 4KiB"
    assert coloured(interference)[0].get_ydata() == pytest.approx(
        np.array([0, 8, 24, 56]) / 100 + 0.020096
    )
    assert size.get_title() == "Δ = 16, I = 24"
    assert list(coloured(size)[0].get_xdata()) == [10, 12, 14]


def test_intervals_need_two_seeds():
    def bars(picture):
        return [s[:, 1] for s in picture.axes[0].collections[-1].get_segments() if len(s)]

    one, two = drawn([flat(0.5)]), drawn([flat(0.5), flat(0.52, seed=1)])
    assert not bars(one)
    assert "One seed: no intervals" in caption(one)
    assert bars(two)[0] == pytest.approx([0.51 - 0.12706, 0.51 + 0.12706], abs=1e-4)


def test_one_seed_shows_its_own_interval_over_problems():
    picture = drawn([condition("first", 0.5)])
    (bar,) = picture.axes[0].collections[-1].get_segments()
    assert list(bar[:, 1]) == [0.25, 0.625]
    assert "95% intervals over 12 problems." in caption(picture)
    assert "no interval" not in caption(picture)
    assert "too narrow" in caption(drawn([condition("first", 0.5, problems=3)]))
    two = drawn([condition("first", 0.5), condition("first", 0.52, seed=1)])
    assert "Student-t" in caption(two) and "problems." not in caption(two)


def test_a_long_title_is_whole_and_inside_the_picture():
    with figure.house_style():
        picture = drawn([condition("first", 0.5)])
        assert all(text.get_window_extent().x1 < picture.bbox.x1 for text in picture.texts)
    assert "needle, text metric=exact_match model=SmolLM2-135M-Instruct@" in caption(picture)


def test_a_cell_that_is_not_ok_is_a_gap_with_a_reason():
    def row(cell):
        return {"status": "diverged"} if cell["delay"] == 64 else {"accuracy": 0.5}

    picture = drawn([made_up_record(row=row)])
    assert list(np.isnan(coloured(picture.axes[0])[0].get_ydata())) == [0, 0, 0, 1, 0]
    assert "diverged in 4 of 20 cells, seed 0: made up" in caption(picture)


def test_bytes_are_measured_for_the_ceiling_and_for_stores():
    store = flat(0.7, "store", update="offline", grid=TABLE)
    picture = drawn([flat(0.5), flat(1.0, "ceiling", None), store])
    *_, online, _, offline = picture.axes
    assert len(picture.axes) == 5  # a store has no plot against delay
    assert [2 ** line.get_xdata()[0] for line in coloured(online)] == pytest.approx(
        [4096, 512 * 48]
    )
    assert 2 ** coloured(offline)[0].get_xdata()[0] == pytest.approx(3584)
    assert legend(picture)[1:] == [
        "ceiling (no budget)",
        "exact dictionary",
        "first facts that fit",
        "guess a stored value",
        "no memory",
        "chance",
    ]


def test_named_conditions_each_get_their_bound():
    _, late, early = drawn(order_records()).axes
    assert (late.get_title(), early.get_title()) == ("order = late", "order = early")
    (label,) = late.texts
    assert (label.get_text(), label.xy[0]) == ("bound 24B", math.log2(24))
    assert early.texts[0].get_text() == "bound 0.375B"


def test_a_panel_with_no_score_is_only_its_reasons():
    picture = drawn([flat("not_applicable")])
    assert not picture.axes
    assert "a budget=4KiB: not_applicable, seed 0: made up" in caption(picture)


def test_fifty_layers_keep_a_short_legend_of_the_best():
    picture = drawn([flat(n / 50, f"_{n:02}", grid=ONE_CELL) for n in range(50)])
    assert legend(picture)[:11] == [*(f"_{n}" for n in range(40, 50)), "40 others"]


def test_a_layer_that_lost_seeds_takes_no_colour_from_a_ranked_one():
    records = [flat(0.5, f"_{n}", grid=ONE_CELL) for n in range(10)]
    records += [flat(a, "lucky", seed=n, grid=ONE_CELL) for n, a in enumerate([0.9, "diverged"])]
    assert "lucky" not in legend(drawn(records))

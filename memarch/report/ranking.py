"""ranking.png: the scorecards, with a line for every layer and a mark for each budget."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from memarch.report.axes import held_budget
from memarch.report.charts import STAND_IN
from memarch.report.figure import COLOURS, MARKERS, encoded, house_style
from memarch.report.plot import shortened
from memarch.results.leaderboard import Boards
from memarch.results.panels import Panel, grouped
from memarch.results.scorecard import Column, Score, scorecards
from memarch.units import format_bytes

# In inches.
LINE, LABELS, PLOT, MARGIN, ABOVE, BELOW = 0.145, 1.75, 2.7, 0.25, 0.6, 0.65
COLUMNS = 3
DOUBTS = {"still_improving", "seeds_disagree", "seeds_lost", "at_chance"}
"""Flags that say a result may understate or flatter the layer."""
BOUNDS = {">": "or more", "<": "or less"}
"""Beside a capacity that lies off the grid."""
BESIDE: dict[str, Any] = {"textcoords": "offset points", "va": "center", "size": 6}
Styles = dict[int | None, dict[str, Any]]


def render(boards: Boards, picked: Sequence[str] = ()) -> bytes:
    """The `picked` layers are shaded."""
    columns = grouped((c for card in scorecards(boards) for c in card.columns), lambda c: c.panel)
    orders = {panel: _best_first(own) for panel, own in columns.items()}
    panels = sorted(
        boards, key=lambda panel: (-len(orders[panel]), not panel.is_delay_by_interference)
    )
    rows = [panels[start : start + COLUMNS] for start in range(0, len(panels), COLUMNS)]
    heights = [ABOVE + LINE * (max(len(orders[p]) for p in row) + 1) + BELOW for row in rows]
    width, height = len(rows[0]) * (LABELS + PLOT + MARGIN), sum(heights)
    styles = _styles(panels)
    with house_style():
        figure, top = Figure(figsize=(width, height)), height
        for row, row_height in zip(rows, heights, strict=True):
            for column, panel in enumerate(row):
                left, tall = column * (LABELS + PLOT + MARGIN), LINE * (len(orders[panel]) + 1)
                box = (left + LABELS) / width, (top - ABOVE - tall) / height, PLOT / width
                axes = figure.add_axes((*box, tall / height))
                _draw(axes, columns[panel][0], orders[panel], picked, styles)
                title = textwrap.fill(shortened(panel.title, 140), 70)
                place = {"transform": figure.dpi_scale_trans, "va": "top", "weight": "bold"}
                figure.text(left + 0.1, top - 0.12, title, place, size=7.5)
            top -= row_height
        return encoded(figure)


def _styles(panels: Sequence[Panel]) -> Styles:
    """A budget has the same mark in every plot."""
    budgets = {series.budget for panel in panels for series in panel.series if series.scored}
    rising = sorted(budgets, key=lambda budget: budget or math.inf)
    return {
        budget: {"color": colour, "marker": marker, "markersize": 3.6, "linestyle": ""}
        for budget, colour, marker in zip(rising, cycle(COLOURS), cycle(MARKERS))
    }


def _best_first(columns: Sequence[Column]) -> dict[str, list[Score]]:
    """As ranked at the budget that most layers fit. The rest follow, by their best."""
    budget = held_budget(columns[0].panel)

    def merit(label: str) -> tuple[float, float]:
        means = {s.series.budget: s.estimate.mean for s in layers[label] if s.estimate}
        return means.get(budget, -1), max(means.values(), default=-1)

    scores = {score.series: score for column in columns for score in column.scores}
    layers = grouped(scores.values(), lambda score: score.series.label)
    return {label: layers[label] for label in sorted(layers, key=merit, reverse=True)}


def _draw(
    axes: Axes,
    column: Column,
    layers: dict[str, list[Score]],
    picked: Sequence[str],
    styles: Styles,
) -> None:
    scored = {series.budget for series in column.panel.series if series.scored}
    styles = {budget: style for budget, style in styles.items() if budget in scored}
    crossed = bounded = False
    for line, (label, scores) in enumerate(layers.items()):
        if label in picked:
            axes.axhspan(line - 0.5, line + 0.5, color="#ffe9a8", linewidth=0)
        if not any(score.estimate for score in scores):
            lost = any(score.standing.survivors for score in scores)
            why = "lost seeds" if lost else scores[-1].text.replace("_", " ")
            place = {"transform": axes.get_yaxis_transform(), "va": "center"}
            axes.text(0.02, line, why, place, size=6.5, color="#666666")
        for score in scores:
            if score.estimate:
                (mean, low, high), style = score.estimate, styles[score.series.budget]
                if low is not None and high is not None:
                    axes.plot([low, high], [line] * 2, color=style["color"], lw=1, alpha=0.6)
                face = "white" if DOUBTS.intersection(score.standing.flags) else style["color"]
                axes.plot(mean, line, **style, markerfacecolor=face, markeredgewidth=0.8)
                if bound := BOUNDS.get(score.text[0]):
                    axes.annotate(bound, (mean, line), (4, 0), **BESIDE, color=style["color"])
                    bounded = True
            elif (survivors := score.standing.survivors) and not column.by_capacity:
                colour, crossed = styles[score.series.budget]["color"], True
                axes.plot(survivors.mean, line, "x", color=colour, ms=3.6, mew=0.8)
    marks = {label: STAND_IN * own[0].series.stand_in for label, own in layers.items()}
    names = [shortened(label, 28 - len(mark)) + mark for label, mark in marks.items()]
    axes.set_yticks(range(len(layers)), names, size=7)
    axes.set(ylim=(len(layers), -1))
    if column.by_capacity:
        held = [s.estimate.mean for own in layers.values() for s in own if s.estimate]
        axes.set_xscale("log", base=2)
        axes.set_xlim(max(min(held), 1) / 1.5, (3 if bounded else 1.5) * max(*held, 1))
        axes.xaxis.set_major_formatter("{x:g}")  # the house style does not typeset TeX
        measure = "capacity, in facts"
    else:
        axes.set_xlim(0, 1.02)
        measure = f"{column.measure}, mean of {len(column.panel.shared_cells)} cells"
    axes.set_xlabel(
        f"{measure}, with 95% intervals\nhollow: still improving, unstable or at chance"
        + "\ncross: lost seeds, so not ranked" * crossed
    )
    axes.tick_params(axis="y", length=0)
    axes.grid(color="#eeeeee", linewidth=0.5)
    axes.set_axisbelow(True)
    axes.legend(
        [Line2D([], [], **style) for style in styles.values()],
        [format_bytes(budget) if budget else "no budget" for budget in styles],
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=4,
        handletextpad=0,
        columnspacing=0.6,
    )

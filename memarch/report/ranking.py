"""ranking.png: every layer on a line of its own, with a mark and an interval for each budget."""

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
from memarch.results.leaderboard import Boards, Standing
from memarch.results.panels import Panel, grouped
from memarch.units import format_bytes

# In inches.
LINE, LABELS, PLOT, MARGIN, ABOVE, BELOW = 0.145, 1.55, 2.7, 0.25, 0.8, 0.65
COLUMNS = 2
DOUBTS = {"still_improving", "seeds_disagree", "seeds_lost", "at_chance"}
"""Flags that say a result may understate or flatter the layer."""
Styles = dict[int | None, dict[str, Any]]


def render(boards: Boards, picked: Sequence[str] = ()) -> bytes:
    """The `picked` layers are shaded."""
    orders = {panel: _best_first(panel, standings) for panel, standings in boards.items()}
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
                _draw(axes, panel, orders[panel], picked, styles)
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


def _best_first(panel: Panel, standings: list[Standing]) -> dict[str, list[Standing]]:
    """By recall at the budget that most layers fit. The rest follow, by their best."""
    budget = held_budget(panel)

    def merit(label: str) -> tuple[float, float]:
        recalls = {s.series.budget: s.recall.mean for s in layers[label] if s.recall}
        return recalls.get(budget, -1), max(recalls.values(), default=-1)

    layers = grouped(standings, lambda standing: standing.series.label)
    return {label: layers[label] for label in sorted(layers, key=merit, reverse=True)}


def _draw(
    axes: Axes,
    panel: Panel,
    layers: dict[str, list[Standing]],
    picked: Sequence[str],
    styles: Styles,
) -> None:
    scored = {series.budget for series in panel.series if series.scored}
    styles = {budget: style for budget, style in styles.items() if budget in scored}
    for line, (label, standings) in enumerate(layers.items()):
        if label in picked:
            axes.axhspan(line - 0.5, line + 0.5, color="#ffe9a8", linewidth=0)
        for standing in standings:
            if standing.survivors:
                colour = styles[standing.series.budget]["color"]
                axes.plot(standing.survivors.mean, line, "x", color=colour, ms=3.6, mew=0.8)
        if not any(standing.recall for standing in standings):
            why = standings[-1].entries()["recall"].text.replace("_", " ")
            why = "lost seeds" if any(standing.survivors for standing in standings) else why
            axes.text(0.02, line, why, va="center", size=6.5, color="#666666")
        for standing in standings:
            if standing.recall:
                (mean, low, high), style = standing.recall, styles[standing.series.budget]
                if low is not None and high is not None:
                    axes.plot([low, high], [line] * 2, color=style["color"], lw=1, alpha=0.6)
                face = "white" if DOUBTS.intersection(standing.flags) else style["color"]
                axes.plot(mean, line, **style, markerfacecolor=face, markeredgewidth=0.8)
    marks = {label: STAND_IN * own[0].series.stand_in for label, own in layers.items()}
    names = [shortened(label, 28 - len(mark)) + mark for label, mark in marks.items()]
    axes.set_yticks(range(len(layers)), names, size=7)
    axes.set(xlim=(0, 1.02), ylim=(len(layers), -1))
    axes.set_xlabel(
        f"recall, mean of {len(panel.shared_cells)} cells, with 95% intervals\n"
        "hollow: still improving, unstable or at chance"
        + "\ncross: lost seeds, so not ranked"
        * any(s.survivors for own in layers.values() for s in own)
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

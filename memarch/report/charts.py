"""The one description of a chart. The figure, the page and wandb only draw what it says."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from memarch.report.axes import (
    BYTES,
    LAYERS,
    Axis,
    bytes_axis,
    bytes_text,
    grid_axis,
    held_budget,
    held_cell,
)
from memarch.report.styles import CONTROL_STYLES, Style, Styles, starred
from memarch.results.panels import (
    CONTROLS,
    Coordinates,
    Panel,
    Series,
    grouped,
    holds_bytes,
    score_title,
)
from memarch.units import format_bytes

SYMBOLS = {"delay": "Δ", "interference": "I"}
Y_LIMITS = (-0.03, 1.04)
MOST_FACETS = 3
STAND_IN, NO_BUDGET = " (stand-in)", " (no budget)"
MEANINGS = {
    "mostly_failed": "At some points most replies were malformed, cut off or filtered, "
    "and score 0.",
    "unbounded": "Stars have no budget; against B they stand at their measured bytes.",
    "extrapolated": "Hollow points lie outside the training range.",
    "seeds_lost": "Ringed points lost seeds to failure or divergence.",
    "still_improving": "Some layers were still improving when training stopped.",
}
"""What a caption says if any mark has this flag."""


class Mark(NamedTuple):
    """One cell of one series. With no mean it is a gap in its line."""

    x: Any
    place: float
    cell: Coordinates
    budget: int | None
    mean: float | None
    low: float | None
    high: float | None
    seeds: int
    problems: int | None
    """How many problems the interval is over, if it is not over seeds."""
    bytes: int | None
    status: str
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Line:
    layer: str
    """The label of its series."""
    suffix: str
    """What follows the layer's name in a legend."""
    style: Style
    marks: list[Mark]
    shift: float = 0.0
    """Added to each place, so that marks on an axis of names stand side by side."""
    alias: str = ""
    """The reader's own name for the layer."""

    @property
    def label(self) -> str:
        return (self.alias or self.layer) + self.suffix

    @property
    def scored(self) -> list[Mark]:
        return [mark for mark in self.marks if mark.mean is not None]


@dataclass(frozen=True)
class Control:
    name: str
    label: str
    style: Style
    values: list[tuple[Any, float]]
    strokes: list[list[tuple[float, float]]]
    """The lines to draw, each through its (place, value) pairs."""


@dataclass(frozen=True)
class Chart:
    x: Axis
    y_title: str
    title: str
    held: dict[str, Any]
    """The value of each other axis, and the "budget" unless the chart is against bytes."""
    lines: list[Line]
    """Their marks are joined unless the scale is "names"."""
    controls: list[Control]
    bounds: list[tuple[float, str]]
    """Labelled vertical lines: the least bytes that can solve the cell."""


Stop = tuple[Any, float, Series, Coordinates]
"""A value along the axis, its place, and the series and cell that stand there."""


def series_name(panel: Panel, series: Series) -> str:
    return series.name if holds_bytes(panel) else series.label


def charts(panel: Panel, styles: Styles) -> list[Chart]:
    """Those of recall.png: one for each axis that varies, then against B where that adds to it.

    Empty if nothing was scored, and for a further leaderboard, whose curves the first one has.
    """
    if not panel.shared_cells or panel.other_grid:
        return []
    budget = held_budget(panel)
    return on_one_scale(
        panel,
        [
            chart(panel, styles, axis, cell, budget)
            for axis in usual_axes(panel)
            for cell in facets(panel, axis)
        ],
    )


def usual_axes(panel: Panel) -> list[str]:
    if not holds_bytes(panel):
        return panel.varied_axes or [LAYERS]
    one_budget = len({series.budget for series in panel.series} - {None}) < 2
    if panel.varied_axes and one_budget and not panel.is_delay_by_interference:
        return panel.varied_axes
    return [*panel.varied_axes, BYTES]


def facets(panel: Panel, along: str) -> list[Coordinates]:
    """The held cell, or one for each named condition, since names have no middle value."""
    cell = held_cell(panel)
    cells = [cell]
    if along in panel.axes and not panel.is_numeric(along):
        return cells
    for axis in panel.varied_axes:
        if not panel.is_numeric(axis) and len(cells) * len(panel.axes[axis]) <= MOST_FACETS:
            cells = [panel.moved(cell, axis, value) for value in panel.axes[axis]]
    return cells


def on_one_scale(panel: Panel, drawn: list[Chart]) -> list[Chart]:
    """Charts against bytes that stand side by side get the same axis."""
    against_bytes = [chart for chart in drawn if chart.x.name == BYTES]
    marks = [mark for chart in against_bytes for line in chart.lines for mark in line.marks]
    free = {mark.x for mark in marks if mark.budget is None}
    limited = {mark.x for mark in marks if mark.budget}
    limited |= {x for c in against_bytes for each in c.controls for x, _ in each.values} - free
    bounds = [place for chart in against_bytes for place, _ in chart.bounds]
    axis = bytes_axis(panel, [*map(math.log2, limited), *bounds], [*map(math.log2, free)])

    def placed(chart: Chart) -> Chart:
        at = axis.place_of_bytes
        lines = [
            replace(line, marks=[mark._replace(place=at(mark.x)) for mark in line.marks])
            for line in chart.lines
        ]
        controls = [
            replace(c, strokes=_strokes(c.name, [(at(x), y) for x, y in c.values], axis))
            for c in chart.controls
        ]
        return replace(chart, x=axis, lines=lines, controls=controls)

    return [placed(chart) if chart.x.name == BYTES else chart for chart in drawn]


def chart(panel: Panel, styles: Styles, along: str, cell: Coordinates, budget: int | None) -> Chart:
    """The layers in `styles` along an axis, BYTES or LAYERS, with the rest held at `cell`.

    Layers with no budget are drawn at every budget. Controls come from all of the panel's layers.
    """
    sized = holds_bytes(panel)
    hidden = (along, "delay") if panel.offline else (along,)
    held = {axis: value for axis, value in zip(panel.axes, cell, strict=True) if axis not in hidden}
    title = [f"{SYMBOLS.get(axis, axis)} = {value}" for axis, value in held.items()]
    bounds = []
    if along == BYTES:
        stops, spent = _byte_stops(panel, styles, cell)
        least = {row.get("bound_bytes") for *_, s, c in spent for row in s.points[c].rows}
        bounds = [(math.log2(n), f"bound {bytes_text(n)}") for n in sorted(filter(None, least))]
        axis = bytes_axis(panel, [], [])  # until on_one_scale has seen the marks
    else:
        axis, stops = _grid_stops(panel, styles, along, cell, budget)
        spent = [stop for stop in stops if stop[2].budget == budget]
        if sized:
            held["budget"] = budget
            limit = f"B {'≤' if panel.offline else '='} {format_bytes(budget)}"
            title.append(limit if budget else "no budget")
    lines = _lines(stops, styles, sized)
    if axis.scale == "names" and along != LAYERS:
        step = 0.6 / max(len(lines), 1)
        lines = [replace(line, shift=(n + 0.5) * step - 0.3) for n, line in enumerate(lines)]
    controls = _controls(spent, axis)
    made = Chart(axis, score_title(panel), ", ".join(title), held, lines, controls, bounds)
    return on_one_scale(panel, [made])[0] if along == BYTES else made


def _grid_stops(
    panel: Panel, styles: Styles, along: str, cell: Coordinates, budget: int | None
) -> tuple[Axis, list[Stop]]:
    present = [series for series in panel.series if series.budget in (budget, None)]
    if along == LAYERS:
        values = [label for label in styles if any(s.label == label for s in present)]
        where = [(x, s, cell) for x in values for s in present if s.label == x]
    else:
        values = panel.axes[along]
        cells = {x: panel.moved(cell, along, x) for x in values}
        where = [(x, series, cells[x]) for x in values for series in present]
    axis = grid_axis(panel, along, values)
    places = {x: place for x, (place, _) in zip(values, axis.ticks, strict=True)}
    return axis, [(x, places[x], series, at) for x, series, at in where if at in series.points]


def _byte_stops(panel: Panel, styles: Styles, cell: Coordinates) -> tuple[list[Stop], list[Stop]]:
    """Where the layers stand, and where the controls do.

    Controls stand at the budget, since they may use all of it even if a store does not.
    """
    stops, spent = [], []
    for series in (series for series in panel.series if cell in series.points):
        measured = None if (held := series.points[cell].bytes) is None else max(held, 1)
        if limit := series.budget or measured:
            x = measured if panel.offline and measured else limit
            stops += [(x, math.log2(x), series, cell)] * (series.label in styles)
            spent.append((limit, math.log2(limit), series, cell))
    drawn = {limit for limit, _, series, _ in spent if series.label in styles}
    return stops, sorted((stop for stop in spent if stop[0] in drawn), key=lambda stop: stop[0])


def _lines(stops: Sequence[Stop], styles: Styles, sized: bool) -> list[Line]:
    groups = grouped(stops, lambda stop: (stop[2].label, sized and not stop[2].budget))
    lines = []
    for layer, style in styles.items():
        for unbounded in (False, True):
            if marks := [_mark(*stop, unbounded) for stop in groups.get((layer, unbounded), [])]:
                stand_in = any("stand_in" in mark.flags for mark in marks)
                suffix = NO_BUDGET * unbounded + STAND_IN * stand_in
                lines.append(Line(layer, suffix, starred(style) if unbounded else style, marks))
    return lines


def _mark(x: Any, place: float, series: Series, cell: Coordinates, unbounded: bool) -> Mark:
    point = series.points[cell]
    mean, low, high = point.recall or (None, None, None)
    flags = sorted(point.flags) + ["extrapolated"] * point.extrapolated + ["unbounded"] * unbounded
    about = len(point.scored), point.over_problems, point.bytes, point.status, tuple(flags)
    return Mark(x, place, cell, series.budget, mean, low, high, *about)


def _controls(stops: Sequence[Stop], axis: Axis) -> list[Control]:
    """The highest over the layers, so that one backbone that leaks cannot hide in a mean."""
    measured = [((x, place), series.points[cell].measures) for x, place, series, cell in stops]
    controls = []
    for name, label in CONTROLS.items():
        known = grouped((pair for pair in measured if name in pair[1]), lambda pair: pair[0])
        if highest := {at: max(own[name] for _, own in all_) for at, all_ in known.items()}:
            values = [(x, y) for (x, _), y in highest.items()]
            strokes = _strokes(name, [(place, y) for (_, place), y in highest.items()], axis)
            controls.append(Control(name, label, CONTROL_STYLES[name], values, strokes))
    return controls


def _strokes(
    name: str, path: list[tuple[float, float]], axis: Axis
) -> list[list[tuple[float, float]]]:
    left, right = axis.limits
    if name == "chance" and len({y for _, y in path}) == 1:
        return [[(left, path[0][1]), (right, path[0][1])]]
    if len(path) > 1 and axis.scale != "names":
        return [path]
    # One value says nothing about its neighbours, so it gets a short stroke.
    reach = 0.4 if axis.scale == "names" else 0.12 * (right - left)
    return [[(max(place - reach, left), y), (min(place + reach, right), y)] for place, y in path]


def legend(drawn: Iterable[Chart]) -> list[Line]:
    """One line for each entry."""
    lines = {line.label: line for chart in drawn for line in chart.lines if line.scored}
    return list(lines.values())

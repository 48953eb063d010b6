"""A chart's horizontal axis, and the values at which the other axes are held."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from memarch.results.panels import Coordinates, Panel
from memarch.units import format_bytes

BYTES = "bytes"
LAYERS = "layer"
"""The axis of a chart in which only the layer varies."""
TITLES = {"delay": "delay Δ", "interference": "interference I", LAYERS: ""}
MOST_BYTE_TICKS = 6
CUT_WIDTH = 0.5
"""The room for a break in the axis, as a share of the part before it."""


@dataclass(frozen=True)
class Axis:
    """Everything is drawn on a linear scale of places, so that no two drawings can differ in it."""

    name: str
    title: str
    scale: Literal["linear", "log", "names"]
    """On "log" a place is the value's log2, with zero one step to the left of the rest."""
    ticks: tuple[tuple[float, str], ...]
    limits: tuple[float, float]
    cut: float = 0.0
    skipped: float = 0.0
    """An axis of bytes leaves out this many empty powers of two at the place `cut`."""

    def place_of_bytes(self, count: float) -> float:
        power = math.log2(count)
        return power - self.skipped * (power > self.cut)


def axis_title(panel: Panel, axis: str) -> str:
    if axis == BYTES:
        return "store bytes B" if panel.offline else "state bytes B"
    return TITLES.get(axis, axis)


def grid_axis(panel: Panel, name: str, values: Sequence[Any]) -> Axis:
    """It has a tick for each of the values, in their order."""
    scale: Literal["linear", "log", "names"]
    if name == LAYERS or not panel.is_numeric(name):
        scale, places = "names", [float(place) for place in range(len(values))]
    elif is_log_spaced(values):
        first, second, *_ = (math.log2(value) for value in values if value > 0)
        zero = first - max(second - first, 1)
        scale, places = "log", [math.log2(value) if value else zero for value in values]
    else:
        scale, places = "linear", list(map(float, values))
    ticks = tuple(zip(places, map(str, values), strict=True))
    margin = 0.5 if scale == "names" else 0.05 * (places[-1] - places[0]) or 1
    limits = places[0] - margin, places[-1] + margin
    return Axis(name, axis_title(panel, name), scale, ticks, limits)


def bytes_axis(panel: Panel, limited: Sequence[float], free: Sequence[float]) -> Axis:
    """Over powers of two. It is broken if the layers with no budget would squeeze the others."""
    top = max(limited, default=math.inf)
    near, far = [*limited, *(n for n in free if n <= top)], sorted(n for n in free if n > top)
    span = top - min(near, default=0)
    if not far or span < 1 or far[0] - top <= span + 1:
        return _whole_bytes_axis(panel, [*near, *far])
    axis = _whole_bytes_axis(panel, near)
    (start, _), end = axis.limits, max(top, axis.ticks[-1][0])
    room = CUT_WIDTH * span
    skipped = far[0] - end - room
    ends = far[:1] + far[-1:] * (far[-1] - far[0] > room)
    ticks = tuple((n - skipped, bytes_text(2**n)) for n in ends)
    limits = start, far[-1] - skipped + room / 4
    return replace(
        axis, ticks=axis.ticks + ticks, limits=limits, cut=end + room / 2, skipped=skipped
    )


def _whole_bytes_axis(panel: Panel, places: Sequence[float]) -> Axis:
    low, high = min(places, default=10), max(places, default=10)
    if high - low < 1:
        low, high = low - 1, high + 1
    powers = range(math.floor(low), math.ceil(high) + 1)
    # Ticks start from a whole power, which is where budgets usually lie.
    first = min((place for place in places if place.is_integer()), default=powers[0])
    step = math.ceil(len(powers) / MOST_BYTE_TICKS)
    shown = [n for n in powers if (n - first) % step == 0 and low - 1 < n < high + 1]
    low, high = min(low, shown[0]), max(high, shown[-1])
    limits = low - 0.05 * (high - low), high + 0.05 * (high - low)
    ticks = tuple((float(n), bytes_text(2**n)) for n in shown)
    return Axis(BYTES, axis_title(panel, BYTES), "log", ticks, limits)


def bytes_text(count: float) -> str:
    """A task's bound may be a part of a byte."""
    return f"{count:.3g}B" if count < 1000 else format_bytes(count)


def is_log_spaced(values: Sequence[Any]) -> bool:
    positive = [value for value in values if value > 0]
    return values[0] >= 0 and len(positive) > 2 and positive[-1] >= 16 * positive[0]


def held_cell(panel: Panel) -> Coordinates:
    """The middle of the shared grid, within the training range."""
    outside = {c for series in panel.series for c, p in series.points.items() if p.extrapolated}
    cells = panel.shared_cells or list(panel.series[0].points)
    cells = [cell for cell in cells if cell not in outside] or cells
    for index, axis in enumerate(panel.axes):
        values = list(dict.fromkeys(cell[index] for cell in cells))
        middle = values[len(values) // 2 if panel.is_numeric(axis) else 0]
        cells = [cell for cell in cells if cell[index] == middle]
    return cells[0]


def held_budget(panel: Panel) -> int | None:
    """The middle one of the budgets at which the most layers have results."""
    scored = [series for series in panel.series if series.scored] or panel.series
    counts = Counter(series.budget for series in scored if series.budget is not None)
    best = sorted(budget for budget, count in counts.items() if count == max(counts.values()))
    return best[len(best) // 2] if best else None

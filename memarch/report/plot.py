"""One chart on one set of matplotlib axes. Lengths are in inches, and type is in points."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from memarch.report.axes import Axis
from memarch.report.charts import Y_LIMITS, Chart, Line
from memarch.report.styles import BOUND, PALE, Style
from memarch.report.terminal import printable

SYMBOLS = {
    "": "",
    "circle": "o",
    "square": "s",
    "diamond": "D",
    "cross": "P",
    "x": "X",
    "star": "*",
    "triangle-up": "^",
    "triangle-down": "v",
    "triangle-left": "<",
    "triangle-right": ">",
    "pentagon": "p",
}
TYPE, SMALL_TYPE = 8, 7
LONGEST_TICK = 24
SLANT = 35


def shortened(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"


def width_of(text: str, size: float, weight: str = "normal") -> float:
    font = FontProperties(size=size, weight=weight)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def wrapped(text: str, room: float, size: float, weight: str = "normal") -> str:
    """Broken between words, but never at " = ", and inside a word only if it cannot fit."""

    def fits(line: str) -> bool:
        return width_of(line, size, weight) <= 0.97 * room  # a PNG's hinted letters are wider

    def pieces(word: str) -> Iterator[str]:
        while len(word) > 1 and not fits(word):
            end = next((n for n in range(2, len(word) + 1) if not fits(word[:n])), 2) - 1
            yield word[:end]
            word = word[end:]
        yield word

    if fits(text := printable(text)):
        return text
    lines: list[str] = []
    for word in text.replace(" = ", "\N{NBSP}=\N{NBSP}").split(" "):
        if lines and fits(f"{lines[-1]} {word}"):
            lines[-1] += f" {word}"
        else:
            lines += pieces(word)
    return "\n".join(lines).replace("\N{NBSP}", " ")


def line_properties(style: Style) -> dict[str, Any]:
    return {
        "color": style.colour,
        "linestyle": (0, style.dash) if style.dash else "-",
        "linewidth": style.width,
        "marker": SYMBOLS[style.marker],
        "markersize": style.size,
        "markeredgewidth": 0.6,
    }


def draw_chart(axes: Axes, chart: Chart) -> None:
    for control in chart.controls:
        for stroke in control.strokes:
            places, values = zip(*stroke, strict=True)
            axes.plot(places, values, label=control.label, **line_properties(control.style))
    for line in chart.lines:
        _draw_line(axes, line, joined=chart.x.scale != "names")
    for place, text in chart.bounds:
        axes.axvline(place, **line_properties(BOUND))
        left = place > sum(chart.x.limits) / 2
        axes.annotate(
            text,
            (place, 0.5),
            (-2 if left else 3, 0),
            textcoords="offset points",
            color=BOUND.colour,
            size=SMALL_TYPE,
            rotation=90,
            ha="right" if left else "left",
            va="center",
        )
    if chart.x.skipped:
        _draw_break(axes, chart.x.cut)
    if not any(line.scored for line in chart.lines):
        axes.text(0.5, 0.5, "no results", transform=axes.transAxes, ha="center", color="#777777")
    axes.set(xlim=chart.x.limits, ylim=Y_LIMITS, yticks=np.linspace(0, 1, 6), axisbelow=True)
    axes.grid(axis="y", color="#ececec", linewidth=0.5)


def _draw_break(axes: Axes, place: float) -> None:
    above: dict[str, Any] = {"clip_on": False, "zorder": 4}
    axes.axvline(place, color="white", linewidth=3, label="break", **above)
    for side in (-1.5, 1.5):
        foot: dict[str, Any] = {"xycoords": axes.get_xaxis_transform(), "ha": "center"}
        axes.annotate(
            "/", (place, 0), (side, 0), textcoords="offset points", va="center", **foot, **above
        )


def _draw_line(axes: Axes, line: Line, joined: bool) -> None:
    numbers = [(mark.place + line.shift, mark.mean, mark.low, mark.high) for mark in line.marks]
    places, means, lows, highs = np.array(numbers, dtype=float).T  # None becomes NaN, a gap
    pale, colour = line.style == PALE, line.style.colour
    properties: dict[str, Any] = line_properties(line.style) | {"zorder": 1 if pale else 3}
    apart: dict[str, Any] = properties | {"linestyle": ""}
    axes.plot(places, means, label=line.label, **properties if joined else apart)
    if pale:
        return
    axes.vlines(places, lows, highs, color=colour, linewidth=0.7, label=line.label)
    overlays: dict[str, dict[str, Any]] = {
        "extrapolated": {"markerfacecolor": "white"},
        "seeds_lost": {"marker": "o", "markersize": 9, "fillstyle": "none"},
    }
    for flag, changes in overlays.items():
        if own := [n for n, mark in enumerate(line.marks) if flag in mark.flags]:
            axes.plot(places[own], means[own], label=f"{line.label}: {flag}", **apart | changes)


def draw_ticks(axes: Axes, axis: Axis, width: float, left: float) -> float:
    """On a plot of this width, with `left` of room beside it. Returns the height of their text."""
    scale = width / (axis.limits[1] - axis.limits[0])
    ticks = {place: shortened(text, LONGEST_TICK) for place, text in axis.ticks}
    widest = max((width_of(text, SMALL_TYPE) for text in ticks.values()), default=0)
    line = 1.2 * SMALL_TYPE / 72
    if axis.scale != "names":
        named: list[float] = []
        for place in ticks:
            if not named or (place - named[-1]) * scale > widest + 0.03:
                named.append(place)
        axes.set_xticks(named, [ticks[place] for place in named])
        axes.set_xticks([place for place in ticks if place not in named], minor=True)
        return line
    if widest + 0.04 < scale:
        axes.set_xticks(list(ticks), list(ticks.values()))
        return line
    angle = math.radians(SLANT)
    if widest * math.cos(angle) > left + scale / 2 or scale * math.sin(angle) < line:
        axes.set_xticks(list(ticks), list(ticks.values()), rotation=90)
        return widest
    slanted: dict[str, Any] = {"rotation": SLANT, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(list(ticks), list(ticks.values()), **slanted)
    return widest * math.sin(angle) + line

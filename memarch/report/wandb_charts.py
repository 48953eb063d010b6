"""A chart as wandb shows it: a plotly figure, and a table of its numbers.

wandb's own line chart has no intervals, no logarithmic axis and no choice of style.
"""

import html
import math
from typing import Any

from memarch.report.axes import BYTES, LAYERS
from memarch.report.charts import Y_LIMITS, Chart, Line
from memarch.report.styles import BOUND, PALE, Style

PIXELS = 1.6
"""For each point of a style's lengths."""


def table(chart: Chart) -> tuple[list[str], list[list[Any]]]:
    """Its columns and rows."""
    rows: list[list[Any]] = [
        [mark.x, line.label, mark.mean, mark.low, mark.high]
        for line in chart.lines
        for mark in line.scored
    ]
    rows += [[x, c.name, y, None, None] for c in chart.controls for x, y in c.values]
    columns = [chart.x.name, "layer", "recall", "low", "high"]
    if chart.x.name == BYTES:
        return ["log2 bytes", *columns[1:]], [[math.log2(x), *rest] for x, *rest in rows]
    if chart.x.scale != "names":
        return columns, rows
    return columns[1:], [
        [name if chart.x.name == LAYERS and name.startswith(x) else f"{name}, {columns[0]}={x}", *r]
        for x, name, *r in rows
    ]


def plotly_figure(chart: Chart, heading: str) -> dict[str, Any]:
    traces: list[dict[str, Any]] = []
    for control in chart.controls:
        path = [pair for stroke in control.strokes for pair in (*stroke, (None, None))][:-1]
        x, y = zip(*path, strict=True)
        look = {"mode": "lines", "line": _stroke(control.style), "hoverinfo": "name+y"}
        traces.append({"x": x, "y": y, "name": control.label, **look})
    for place, text in chart.bounds:
        look = {"mode": "lines", "line": _stroke(BOUND), "hoverinfo": "name"}
        traces.append({"x": [place] * 2, "y": Y_LIMITS, "name": text, **look})
    for line in sorted(chart.lines, key=lambda line: line.style != PALE):
        traces += _traces(line, chart)
    ticks = sorted([*chart.x.ticks, *[(chart.x.cut, "//")] * bool(chart.x.skipped)])
    x_axis = {
        "title": {"text": _text(chart.x.title)},
        "tickvals": [place for place, _ in ticks],
        "ticktext": [_text(text) for _, text in ticks],
        "range": chart.x.limits,
        "zeroline": False,
    }
    layout = {
        "title": {"text": "<br>".join(_text(part) for part in (heading, chart.title) if part)},
        "xaxis": x_axis,
        "yaxis": {"title": {"text": chart.y_title}, "range": Y_LIMITS},
        "template": "none",
    }
    return {"data": traces, "layout": layout}


def _traces(line: Line, chart: Chart) -> list[dict[str, Any]]:
    style, marks, name = line.style, line.marks, _text(line.label)

    def reach(mean: float | None, end: float | None) -> float | None:
        return None if mean is None or end is None else abs(end - mean)

    shared = {"x": [mark.place + line.shift for mark in marks], "legendgroup": name}
    symbols = [style.marker + "-open" * ("extrapolated" in mark.flags) for mark in marks]
    trace = {
        "y": [mark.mean for mark in marks],
        "name": name,
        "mode": "markers" if chart.x.scale == "names" else "lines+markers",
        "line": _stroke(style),
        "marker": {"color": style.colour, "size": PIXELS * style.size, "symbol": symbols},
        "text": [_text(f"{chart.x.name} = {mark.x}") for mark in marks],
        "hoverinfo": "name+y+text",
        "error_y": {
            "array": [reach(mark.mean, mark.high) for mark in marks],
            "arrayminus": [reach(mark.mean, mark.low) for mark in marks],
            "thickness": 1,
            "visible": style != PALE,
        },
    }
    rings = {
        "y": [mark.mean if "seeds_lost" in mark.flags else None for mark in marks],
        "name": "lost seeds",
        "mode": "markers",
        "marker": {"color": style.colour, "size": PIXELS * 9, "symbol": "circle-open"},
        "showlegend": False,
    }
    return [shared | trace, *[shared | rings] * any("seeds_lost" in m.flags for m in marks)]


def _stroke(style: Style) -> dict[str, Any]:
    width = PIXELS * style.width
    dash = ",".join(f"{length * width:.1f}px" for length in style.dash)
    return {"color": style.colour, "width": width, "dash": dash or "solid"}


def _text(text: str) -> str:
    """plotly reads tags, %{templates} and $formulas$ in a label."""
    return html.escape(text, quote=False).replace("%{", "&#37;{").replace("$", "&#36;")

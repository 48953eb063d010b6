"""Every chart of a panel as compact JSON, so that a page chooses among them and computes nothing.

`packed(panel, styles)` has these keys. A number in capitals is an index into that list.

    yTitle   text
    opening  the CHARTS of recall.png
    layers   {label: the index of its usual style in `look()["palette"]`, or null if it is pale}
    cells    [[a value for each of the panel's axes]]
    flags    [[flag]]
    points   [[CELL, budget, mean, low, high, seeds, problems, bytes, status, FLAGS]]
    axes     [{name, title, scale, ticks: [[place, text]], limits}]
    places   [[place]]
    names    [[layer, suffix, has no budget]]
    charts   [{x: AXIS, title, held, bounds, controls: {name: strokes},
               lines: [[NAME, shift, PLACES, [POINT]]]}]

A point is stored once however many charts show it. Any subset of the layers is a subset of the
lines, with nothing else changed.
"""

from collections.abc import Hashable, Iterator
from dataclasses import asdict
from typing import Any

from memarch.report.axes import BYTES, LAYERS
from memarch.report.charts import MEANINGS, Y_LIMITS, Chart, Line, Mark, chart, charts
from memarch.report.styles import BOUND, CONTROL_STYLES, PALE, PALETTE, STAR, Styles
from memarch.results.panels import CONTROLS, Panel, holds_bytes, score_title

DIGITS = 4
TABLES = ("cells", "flags", "points", "axes", "places", "names")


def look() -> dict[str, Any]:
    """What is the same for every panel."""
    controls = {name: asdict(s) | {"label": CONTROLS[name]} for name, s in CONTROL_STYLES.items()}
    return {
        "palette": list(map(asdict, PALETTE)),
        "pale": asdict(PALE),
        "star": STAR,
        "bound": asdict(BOUND),
        "controls": controls,
        "yLimits": Y_LIMITS,
        "meanings": MEANINGS,
    }


def every_chart(panel: Panel, styles: Styles) -> Iterator[Chart]:
    """Along each axis that varies and against B, at every held value that some layer ran."""
    cells = sorted({cell for series in panel.series for cell in series.points}, key=panel.position)
    budgets = sorted({series.budget for series in panel.series}, key=lambda b: (not b, b))
    last = [BYTES] if holds_bytes(panel) else [] if panel.varied_axes else [LAYERS]
    for axis in [*panel.varied_axes, *last]:
        firsts = {panel.moved(cell, axis, None): cell for cell in cells}
        for cell in firsts.values():
            for budget in [None] if axis == BYTES else budgets:
                yield chart(panel, styles, axis, cell, budget)


def packed(panel: Panel, styles: Styles) -> dict[str, Any]:
    tables: dict[str, dict[Any, int]] = {name: {} for name in TABLES}

    def index(table: str, row: Hashable) -> int:
        return tables[table].setdefault(row, len(tables[table]))

    def point(mark: Mark) -> int:
        recall = map(_short, (mark.mean, mark.low, mark.high))
        about = mark.seeds, mark.problems, mark.bytes, mark.status, index("flags", mark.flags)
        return index("points", (index("cells", mark.cell), mark.budget, *recall, *about))

    def line(own: Line) -> list[Any]:
        name = index("names", (own.layer, own.suffix, "unbounded" in own.marks[0].flags))
        places = index("places", tuple(_short(mark.place) for mark in own.marks))
        return [name, _short(own.shift), places, list(map(point, own.marks))]

    def strokes(own: Chart) -> dict[str, Any]:
        return {
            control.name: [[list(map(_short, pair)) for pair in path] for path in control.strokes]
            for control in own.controls
        }

    # An offline memory's delay is never held, so that several cells give the same chart.
    every = {_key(own): own for own in every_chart(panel, styles)}
    opening = {_key(own): own for own in charts(panel, styles)}
    every |= opening
    stored = [
        {
            "x": index("axes", own.x),
            "title": own.title,
            "held": own.held,
            "bounds": own.bounds,
            "controls": strokes(own),
            "lines": list(map(line, own.lines)),
        }
        for own in every.values()
    ]
    return {name: list(table) for name, table in tables.items()} | {
        "yTitle": score_title(panel),
        "opening": list(map(list(every).index, opening)),
        "layers": {label: None if s == PALE else PALETTE.index(s) for label, s in styles.items()},
        "axes": list(map(asdict, tables["axes"])),
        "charts": stored,
    }


def _key(own: Chart) -> tuple[Any, ...]:
    return own.x.name, *own.held.values()


def _short(value: float | None) -> float | None:
    return value if value is None else int(value) if value % 1 == 0 else round(value, DIGITS)

"""Every chart that the page can be asked for, from the description that the figure draws."""

from collections.abc import Hashable
from dataclasses import asdict
from typing import Any

from memarch.report.axes import BYTES, LAYERS
from memarch.report.captions import about_points
from memarch.report.charts import Chart, chart
from memarch.report.styles import Styles
from memarch.results.panels import Coordinates, Panel, holds_bytes


def chart_data(panel: Panel, styles: Styles, cells: list[Coordinates]) -> dict[str, Any]:
    """A mark is sent as its series and cell, and what charts share is sent once."""
    along = [*panel.varied_axes, *[BYTES] * holds_bytes(panel)] or [LAYERS]
    budgets = {series.budget for series in panel.series}
    drawn: dict[str, Chart] = {}
    for axis in along:
        for budget in [None] if axis == BYTES else sorted(budgets, key=lambda b: b or 0):
            for cell in cells:
                held = zip(panel.axes, panel.position(cell), strict=True)
                key = ",".join("" if name == axis else str(at) for name, at in held)
                if (key := f"{along.index(axis)}|{budget or ''}|{key}") not in drawn:
                    drawn[key] = chart(panel, styles, axis, cell, budget)
    series = {(s.label, s.budget): index for index, s in enumerate(panel.series)}
    cell_numbers = {cell: index for index, cell in enumerate(cells)}
    axes, paths = dict[Any, int](), dict[Any, int]()

    def once(known: dict[Any, int], value: Hashable) -> int:
        return known.setdefault(value, len(known))

    def encoded(each: Chart) -> dict[str, Any]:
        lines = []
        for line in each.lines:
            path = tuple((round(mark.place, 4), cell_numbers[mark.cell]) for mark in line.marks)
            own = [series[line.layer, mark.budget] for mark in line.marks]
            lines.append([own[:1] if len(set(own)) == 1 else own, once(paths, path), line.shift])
        controls = [
            [c.name, [[(round(x, 4), round(y, 6)) for x, y in stroke] for stroke in c.strokes]]
            for c in each.controls
        ]
        about = {"x": once(axes, each.x), "title": each.title, "bounds": each.bounds}
        return about | {"lines": lines, "controls": controls}

    return {
        "along": along,
        "charts": {key: encoded(each) for key, each in drawn.items()},
        "xAxes": [asdict(axis) for axis in axes],
        "paths": list(paths),
        "caption": " ".join(about_points(panel, [*drawn.values()])),
    }

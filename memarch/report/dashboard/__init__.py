"""report.html: the page, its scripts, plotly.js and the numbers, in one file.

Every statistic is computed here. The scripts only choose slices and draw them.
"""

import json
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from memarch.report.axes import (
    BYTES,
    axis_title,
    held_budget,
    held_cell,
    is_log_spaced,
)
from memarch.report.figure import COLOURS
from memarch.results.extras import merged
from memarch.results.leaderboard import (
    Boards,
    Readout,
    Standing,
    explanations,
    over_problems_text,
    shown_entries,
)
from memarch.results.panels import CONTROLS, Coordinates, Panel, Point, holds_bytes, score_title
from memarch.results.records import Record
from memarch.version import __version__

SCRIPTS = ("plots.js", "extras.js", "page.js")


def render(name: str, records: Sequence[Record], boards: Boards, picked: Sequence[str] = ()) -> str:
    machines = {str(r.hardware.get("gpu") or r.hardware.get("cpu")) for r in records}
    jobs = "One job" if len(records) == 1 else f"{len(records):,} jobs"
    report = {
        "name": name,
        "about": f"{jobs} on {', '.join(sorted(machines))}. "
        f"Newest: {records[-1].finished[:16].replace('T', ' ')} UTC. memarch {__version__}.",
        "colours": COLOURS,
        "picked": picked,
        "controls": CONTROLS,
        "panels": [_panel(panel, standings, records) for panel, standings in boards.items()],
    }
    here = files(__name__)
    parts = {
        "style": (here / "page.css").read_text("utf-8"),
        "plotly": (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
        # With no "<" in it, no name can close the script element that holds the data.
        "data": json.dumps(report, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "scripts": "\n".join((here / script).read_text("utf-8") for script in SCRIPTS),
    }
    page = (here / "page.html").read_text("utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], page)


def _panel(panel: Panel, standings: list[Standing], records: Sequence[Record]) -> dict[str, Any]:
    points = [point for series in panel.series for point in series.points.values()]
    jobs = {row["job_id"] for point in points for row in point.rows}
    measures = sorted({name for point in points for name in point.measures})
    cells = {cell for series in panel.series for cell in series.points}
    keys = {cell: ",".join(map(str, panel.position(cell))) for cell in cells}
    entries = shown_entries(panel, standings)
    return {
        "title": panel.title,
        "offline": panel.offline,
        "sized": holds_bytes(panel),
        "scoreTitle": score_title(panel),
        "bytesTitle": axis_title(panel, BYTES),
        "axes": [
            {
                "name": axis,
                "title": axis_title(panel, axis),
                "values": values,
                "varied": axis in panel.varied_axes,
                "numeric": panel.is_numeric(axis),
                "log": panel.is_numeric(axis) and is_log_spaced(values),
            }
            for axis, values in panel.axes.items()
        ],
        "held": panel.position(held_cell(panel)),
        "budget": held_budget(panel),
        "shared": [keys[cell] for cell in panel.shared_cells],
        "measures": measures,
        "headings": list(entries[standings[0].series]),
        "overProblems": over_problems_text(points),
        "explanations": explanations(panel, standings),
        "extras": merged(extra for r in records if r.job_id in jobs for extra in r.extras),
        "series": [_series(s, entries[s.series], keys, measures) for s in standings],
    }


def _series(
    standing: Standing,
    entries: dict[str, Readout],
    keys: dict[Coordinates, str],
    measures: list[str],
) -> dict[str, Any]:
    series = standing.series
    return {
        "label": series.label,
        "name": series.name,
        "family": series.family,
        "standIn": series.stand_in,
        "budget": series.budget,
        "bytes": standing.bytes,
        "recall": standing.recall,
        "entries": list(entries.values()),
        "problems": standing.problems,
        "points": {keys[cell]: _point(point, measures) for cell, point in series.points.items()},
    }


def _point(point: Point, measures: list[str]) -> dict[str, Any]:
    def short(value: float | None) -> float | None:
        return value if value is None else int(value) if value % 1 == 0 else float(f"{value:.5g}")

    if point.recall is None:
        return {"status": point.status}
    return {
        "recall": list(map(short, point.recall)),
        "seeds": len(point.scored),
        "bytes": point.bytes,
        "flags": sorted(point.flags) + ["extrapolated"] * point.extrapolated,
        "measures": [short(point.measures.get(name)) for name in measures],
    }

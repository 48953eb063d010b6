"""A panel's series and their points, as the page's data. Lists run over the panel's cells."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from memarch.report.axes import axis_title, held_cell
from memarch.report.charts import NO_BUDGET, STAND_IN, SYMBOLS, series_name
from memarch.report.dashboard.chart_data import chart_data
from memarch.report.dashboard.guide import DIAGNOSTICS, MEASURES, guide_of, noun_of, terms_of
from memarch.report.styles import PALE, PALETTE, Styles
from memarch.results.costs import cost_named
from memarch.results.extras import merged
from memarch.results.leaderboard import HEADLINES, MISSING, Standing, explanations
from memarch.results.pairing import Sample, is_resampled
from memarch.results.panels import (
    CONTROLS,
    Coordinates,
    Panel,
    Point,
    grouped,
    holds_bytes,
    score_title,
)
from memarch.results.records import Record

CHOSEN = ("size", "shape", "lr", "d_model", "steps", "restarts")
"""Columns that describe a trained model, for its card."""
NOT_CURVES = {*CHOSEN, *HEADLINES, *CONTROLS, "parameters", "train_seconds", "bound_bytes"}


def panel_data(
    panel: Panel, standings: list[Standing], styles: Styles, records: Sequence[Record]
) -> dict[str, Any]:
    cells = sorted({cell for series in panel.series for cell in series.points}, key=panel.position)
    points = [point for series in panel.series for point in series.points.values()]
    measures = [
        n for n in sorted(panel.measures - NOT_CURVES) if any(p.measures.get(n) for p in points)
    ]
    by_series, sized = {s.series: s for s in standings}, holds_bytes(panel)
    chances = [s.points[c].measures.get("chance") for s in panel.series for c in s.scored]
    return {
        "title": panel.title,
        "task": panel.key.task,
        "sized": sized,
        "noun": noun_of(panel),
        "scoreTitle": score_title(panel),
        "chance": chances[0] if len(set(chances)) == 1 else None,
        "resampled": any(is_resampled(row) for point in points for row in point.scored),
        "terms": terms_of(panel),
        "guide": guide_of(panel)._asdict(),
        "axes": [
            {
                "name": axis,
                "title": axis_title(panel, axis),
                "symbol": SYMBOLS.get(axis, axis),
                "values": list(map(str, values)),
                "varied": axis in panel.varied_axes,
            }
            for axis, values in panel.axes.items()
        ],
        "cells": [panel.position(cell) for cell in cells],
        "shared": [cells.index(cell) for cell in panel.shared_cells],
        "held": panel.position(held_cell(panel)),
        "measures": [_measure(name) for name in measures],
        "styles": [(label, -1 if s == PALE else PALETTE.index(s)) for label, s in styles.items()],
        "notes": _notes(panel, standings),
        "series": [_series(panel, by_series[s], sized, cells, measures) for s in panel.series],
        **chart_data(panel, styles, cells),
        **_extras(panel, records),
    }


def _measure(name: str) -> dict[str, str]:
    unit = next((unit for unit in ("bytes", "seconds") if name.endswith(f"_{unit}")), "count")
    return {"name": name, "title": MEASURES.get(name, cost_named(name).title), "unit": unit}


def _notes(panel: Panel, standings: list[Standing]) -> list[str]:
    """The page explains flags beside their marks, and shows the order."""
    lines = explanations(panel, standings)
    return [line for line in lines if line[1] != ":" and not line.startswith("the layers are")]


def _series(
    panel: Panel, standing: Standing, sized: bool, cells: list[Coordinates], measures: list[str]
) -> dict[str, Any]:
    series, entries, sample = standing.series, standing.entries(), Sample(standing.rows)
    points = [series.points.get(cell) for cell in cells]
    scored = [row for point in series.points.values() for row in point.scored]
    unbounded = sized and not series.budget
    figures = [*standing.figures, "bits/bit"]
    chosen = {name: dict.fromkeys(str(row.get(name, "")) for row in scored) for name in CHOSEN}
    return {
        "label": series.label,
        "layer": series.layer,
        "name": series_name(panel, series),
        "suffix": NO_BUDGET * unbounded + STAND_IN * series.stand_in,
        "family": series.family,
        "standIn": series.stand_in,
        "budget": series.budget,
        "unbounded": unbounded,
        "seeds": entries["seeds"].text,
        "recall": entries["recall"].text,
        "figures": [(name, *entries[name]) for name in figures if entries[name].text != MISSING],
        "chosen": [(name, " / ".join(own)) for name, own in chosen.items() if any(own)],
        "flags": standing.flags,
        "problems": standing.problems,
        "points": [point and _point(point) for point in points],
        "measures": [_once([p and _short(p.measures.get(n)) for p in points]) for n in measures],
        # For cells.js, over the shared cells.
        "accuracies": _accuracies(sample),
        **({"extremes": [*map(_accuracies, sample.extremes)]} if sample.has_failures else {}),
        "queries": _once(sample.queries),
    }


def _accuracies(sample: Sample) -> list[tuple[int, list[float]]]:
    return [(seed, sample.accuracies([seed])[0].tolist()) for seed in sample.rows]


def _point(point: Point) -> list[Any] | str:
    """The mean, its interval, the seeds and any flags; or else the status."""
    if point.recall is None:
        return point.status
    flags = sorted(point.flags - {"stand_in"}) + ["extrapolated"] * point.extrapolated
    ends = (None if value is None else _rounded(value) for value in point.recall)
    return [*ends, len(point.scored), *flags]


def _rounded(score: float) -> float:
    """To six decimals, unless rounding twice would show another figure than the terminal does."""
    short = round(score, 6)
    return short if all(round(short, n) == round(score, n) for n in (2, 3)) else score


def _short(value: float | None) -> float | None:
    return value if value is None else int(value) if value % 1 == 0 else float(f"{value:.4g}")


def _once(values: list[Any]) -> list[Any]:
    """One value stands for all, if they are equal."""
    return values[:1] if len(set(values)) == 1 else values


def _extras(panel: Panel, records: Sequence[Record]) -> dict[str, Any]:
    """A line or a row that a job names after its layer belongs to that job's series."""
    jobs = {
        row["job_id"]: index
        for index, series in enumerate(panel.series)
        for point in series.points.values()
        for row in point.rows
    }
    own = [record for record in records if record.job_id in jobs]
    owners = defaultdict(set)
    for record in own:
        for extra in record.extras:
            for label in [
                *extra.get("lines", ()),
                *(row[0] for row in extra.get("rows", ()) if row),
            ]:
                if re.match(rf"{re.escape(record.columns['layer'])}($|[ ,])", str(label)):
                    owners[label].add(jobs[record.job_id])
    extras = merged(extra for record in own for extra in record.extras)
    for extra in (extra for extra in extras if "rows" in extra):
        # Jobs end in any order, which would scatter one layer's rows.
        named = grouped(extra["rows"], lambda row: row[0] if row and row[0] in owners else id(row))
        extra["rows"] = [row for rows in named.values() for row in rows]
    for extra in (extra for extra in extras if "lines" in extra):
        extra["lines"] = [_packed(line["label"], line["points"]) for line in extra["lines"]]
        if meaning := DIAGNOSTICS.get(extra["y"]):
            extra["text"] = f"{meaning} {extra['text']}"
    return {
        "extras": extras,
        "owners": [(label, sorted(series)) for label, series in owners.items()],
    }


def _packed(label: str, points: list[dict[str, Any]]) -> dict[str, Any]:
    """Diagnostics have hundreds of points for each job, at x = 0, 1, 2 and so on."""
    xs = [point["x"] for point in points]
    return {
        "label": label,
        "x": None if xs == list(range(len(xs))) else xs,
        "y": [point["y"] for point in points],
        "intervals": _once([tuple(point["interval"]) for point in points]),
        "jobs": _once([point.get("jobs") for point in points]),
    }

"""What a job's run and a sweep's summary hold, as plain data under keys that wandb accepts."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from memarch.report import wandb_charts
from memarch.report.charts import charts
from memarch.report.styles import usual_styles
from memarch.results.leaderboard import HEADLINES, Boards, leaderboard
from memarch.results.panels import LOST, build_panels
from memarch.results.records import Record
from memarch.results.scorecard import scorecards
from memarch.results.settings import DEFAULT
from memarch.results.table import results_table
from memarch.results.validation import validation_accuracy
from memarch.training.trainer import Training
from memarch.units import format_bytes

LONGEST_NAME = 128
Rows = list[dict[str, float]]


def run_name(record: Record) -> str:
    """The job's id tells apart what the rest cannot: two grids, or two versions of the code."""
    own = record.columns
    start = own["layer"] + f" {own['variant']}" * (own["variant"] != DEFAULT)
    budget = f" {format_bytes(own['budget_bytes'])}" * bool(own["budget_bytes"])
    end = f" {own['task'][:40]}{budget} seed={own['seed']} {record.job_id[:6]}"
    room = LONGEST_NAME - len(end)
    return (start if len(start) <= room else f"{start[: room - 1]}…") + end


def config(record: Record) -> dict[str, Any]:
    """Nested, which wandb shows as `layer.name`. A key itself may hold no dot."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key.replace(".", "_"): plain(item) for key, item in value.items()}
        return json.dumps(value) if isinstance(value, list) else value

    settings = {key: value for key, value in record.config.items() if key != "wandb"}
    about = {"job_id": record.job_id, "versions": record.versions, "hardware": record.hardware}
    return dict(plain(record.columns | settings | about))


def curves(record: Record) -> Rows:
    """Those of the chosen training. An offline memory has a numbered section for each table."""
    count = len(record.trainings)
    sections = [f"train_{number}" for number in range(count)] if count > 1 else ["train"] * count
    return [
        row
        for section, own in zip(sections, record.trainings, strict=True)
        for row in _points(section, own["losses"], own["validation"])
    ]


class LiveCurve:
    """Every training of a job, end to end: its search's candidates and its restarts too."""

    def __init__(self) -> None:
        self.training: Training | None = None
        self.before = self.sent = 0

    def new_points(self, training: Training) -> Rows:
        if training is not self.training:
            self.training, self.before, self.sent = training, self.before + self.sent, 0
        losses, validation = (
            [(self.before + step, value) for step, value in curve if step > self.sent]
            for curve in (training.losses, training.validation)
        )
        self.sent = training.step
        return _points("live", losses, validation)


def _points(section: str, losses: Sequence[Any], validation: Sequence[Any]) -> Rows:
    points: dict[int, dict[str, float]] = {}
    for metric, curve in (("loss", losses), ("validation", validation)):
        for step, value in curve:
            points.setdefault(step, {f"{section}/step": step})[f"{section}/{metric}"] = value
    return [points[step] for step in sorted(points)]


def outcome(record: Record) -> dict[str, Any]:
    """How the job's run is closed."""
    flags = [
        flag for panel in build_panels([record]) for s in leaderboard(panel) for flag in s.flags
    ]
    summary: dict[str, Any] = {
        "status": record.status,
        "reason": record.reason,
        "flags": " ".join(flags),
        "seconds": record.seconds,
    }
    scored = [row for row in record.rows if row["status"] == "ok"]
    for row in scored:
        cell = [part for axis in record.axes for part in (axis, row[axis])]
        summary[_free_key("cell", cell, summary)] = row["accuracy"]
        summary |= {k: v for k, v in row.items() if k.removesuffix("_bound") in HEADLINES}
    if len(scored) == len(record.rows):  # a mean over the easier cells alone would flatter
        summary["mean_recall"] = sum(row["accuracy"] for row in scored) / len(scored)
    if (accuracy := validation_accuracy([record])) is not None:
        summary["validation_accuracy"] = accuracy
    tags, failed = [record.status, *flags], record.status in LOST
    return {"summary": summary, "config": config(record), "tags": tags, "failed": failed}


def shown(records: Sequence[Record], boards: Boards) -> tuple[dict[str, Any], dict[str, str]]:
    """The sweep's tables and figures, and its verdicts."""
    results, cards = results_table(records), scorecards(boards)
    for name in {axis for record in records for axis in record.axes}:
        if results[name].dtype == object:  # wandb refuses a column of both numbers and words
            results[name] = results[name].map(str, na_action="ignore")
    scorecard = pd.concat([card.table() for card in cards])
    # A layer with no budget stands on each budget's card.
    scorecard = scorecard.drop_duplicates(["panel", "layer", "budget_bytes"])
    tables = {"results": _table(results), "scorecard": _table(scorecard)}
    figures: dict[str, Any] = {}
    for number, (panel, styles) in enumerate(usual_styles(boards).items(), 1):
        for chart in charts(panel, styles):
            key = _free_key(
                "recall" if number == 1 else f"recall_{number}", [chart.x.name], figures
            )
            figures[key] = wandb_charts.plotly_figure(chart, panel.title)
            tables[f"{key}_table"] = wandb_charts.table(chart)
    verdicts: dict[str, str] = {}
    for column in (column for card in cards for column in card.columns):
        parts = [column.panel.key.task, *[format_bytes(column.budget)] * bool(column.budget)]
        verdicts[_free_key("verdict", parts, verdicts)] = (
            f"{column.panel.title}: {column.verdict.text}"
        )
    return {"tables": tables, "figures": figures}, verdicts


def _table(frame: pd.DataFrame) -> tuple[list[str], list[list[Any]]]:
    plain = json.loads(frame.to_json(orient="split", index=False))
    return plain["columns"], plain["data"]


def _free_key(section: str, parts: Iterable[Any], taken: Iterable[str]) -> str:
    """wandb sorts and filters only by names of letters, digits and underscores, in any case."""
    name = re.sub(r"\W", "_", "_".join(map(str, parts)), flags=re.ASCII)
    wanted = f"{section}/{name if name[:1].isalpha() else f'_{name}'}"
    used = {key.lower() for key in taken}
    keys = (wanted + f"_{n}" * (n > 1) for n in range(1, len(used) + 2))
    return next(key for key in keys if key.lower() not in used)

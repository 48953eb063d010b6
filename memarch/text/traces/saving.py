"""A task's results as records, and every reply as a line of JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

from memarch.digests import digest, fingerprint
from memarch.files import write_atomically
from memarch.results.extras import Extra
from memarch.text.models import LanguageModel
from memarch.text.problems.generation import TASKS
from memarch.text.recording import save_results
from memarch.text.traces.cells import Suite
from memarch.text.traces.conditions import RANDOM, Arm
from memarch.text.traces.exhibits import condition_exhibits, curve_chart, curve_exhibits
from memarch.text.traces.experiment import Experiment, Outcome, arms
from memarch.text.traces.settings import Settings
from memarch.text.traces.summary import Summary

NO_DONOR = "a random trace must come from another problem, and there is only one"
TEXT = Path(__file__).parents[1]
SOURCES = sorted([*TEXT.glob("problems/*.py"), *TEXT.glob("traces/*.py")])


def save_records(experiment: Experiment, suite: Suite, summaries: Sequence[Summary]) -> None:
    """A record for each condition. The trace-count curve is saved as a task of its own."""
    settings, model = experiment.settings, experiment.asker.model
    found = {(summary.arm, summary.length): summary for summary in summaries}
    lengths = [cell.length for cell in suite.cells]
    axes = ["length"] if lengths[0] else []
    # A record names its own task, and is the same job wherever it is written.
    kept = {k: v for k, v in asdict(settings).items() if k not in ("task", "out", "cache", "wandb")}
    config = json.loads(json.dumps(kept, default=str)) | {"identity": model.identity}

    def save(task: str, own: list[Arm], axes: list[str], shown: list[Extra]) -> None:
        rows = []
        for arm, length in ((arm, length) for arm in own for length in lengths):
            place = {"traces": arm.n, "prompt": arm.layout} | ({"length": length} if length else {})
            summary = found.get((arm, length))
            absent = {"status": "not_applicable", "reason": NO_DONOR, "accuracy": None}
            rows.append(place | (summary.row() if summary else absent))
        save_results(
            settings.out,
            task=task,
            layer=own[0].condition,
            rows=rows,
            config=config,
            axes=axes,
            protocol=_protocol(experiment, suite),
            seed=settings.seed,
            columns={"model": model.name},
            extras=shown,
            code_id=fingerprint(*SOURCES),
            device=str(getattr(model, "device", "cpu")),
        )

    for condition in dict.fromkeys(arm.condition for arm in arms(settings)):
        curve = sorted(arm for arm in arms(settings) if arm.condition == condition)
        points = [summary for summary in summaries if summary.arm in curve]
        points.sort(key=lambda summary: summary.arm)
        whole = [summary for summary in points if summary.arm == curve[-1]]
        shown = [extra for s in whole for extra in condition_exhibits(s, settings.seed)]
        if len(curve) > 1:
            shown = [*map(curve_chart, points), *shown]
            along = [extra for s in points for extra in curve_exhibits(s, settings.seed)]
            save(f"{suite.task}_by_traces", curve, ["traces", *axes], along)
        save(suite.task, curve[-1:], axes, shown)


def save_replies(experiment: Experiment, suite: Suite, outcomes: Sequence[Outcome]) -> Path:
    settings = experiment.settings
    run = digest(suite.task, _protocol(experiment, suite), settings.seed, arms(settings), length=12)
    path = settings.out / "replies" / f"{run}.jsonl"
    write_atomically(path, "".join(f"{json.dumps(line)}\n" for line in _lines(suite, outcomes)))
    return path


def _lines(suite: Suite, outcomes: Sequence[Outcome]) -> Iterator[dict[str, Any]]:
    for cell, outcome in zip(suite.cells, outcomes, strict=True):
        for index, problem in enumerate(cell.problems):
            given = (own[index].traces for arm, own in outcome.items() if arm.condition != RANDOM)
            traces = next((found.usable for found in given if found), [])
            yield {
                "task": suite.task,
                "problem": problem.name,
                "question": problem.question,
                "answers": problem.answers,
                "traces": [text for _, text in traces],
                "replies": [
                    {"condition": arm.condition, "traces": arm.n, "text": reply.text}
                    | {"failure": grade.failure, **grade.scores}
                    for arm, attempts in outcome.items()
                    for own in [attempts[index]]
                    for reply, grade in zip(own.replies, own.grades, strict=True)
                ],
            }


def _protocol(experiment: Experiment, suite: Suite) -> str:
    """Every setting that can change a score, so that unlike runs are never pooled or replaced."""
    settings, default = experiment.settings, Settings()
    named: dict[str, Any] = {"metric": suite.metrics[0]}
    named |= _model("model", experiment.asker.model)
    if experiment.judge:
        named |= _model("judge", experiment.judge)
    if settings.file:
        problems = [problem for cell in suite.cells for problem in cell.problems]
        records = [(p.fingerprint, p.answers, repr(p.grader)) for p in problems]
        named["records"] = digest(records, length=8)
    own = [f"difficulty.{name}" for name in (() if settings.file else TASKS[suite.task].settings)]
    own += [f"traces.{name}" for name in vars(settings.traces)]
    own += ["problems", "repeats", "temperature", "max_tokens", "judge_tokens", "model.tokenizer"]
    for key in own:
        if (value := attrgetter(key)(settings)) != attrgetter(key)(default):
            named[key] = value
    if not settings.file:
        named["problems"] = len(suite.cells[0].problems)
    elif settings.seed:
        # Every seed meets a file's same problems, so an interval over seeds would be too narrow.
        named["seed"] = settings.seed
    if settings.lengths:
        named["length"] = ",".join(map(str, settings.lengths))
    return " ".join(f"{key}={value}" for key, value in named.items())


def _model(key: str, model: LanguageModel) -> dict[str, str]:
    """The digest tells apart one name's revisions, precisions and servers."""
    return {key: f"{Path(model.name).name}@{digest(model.identity, length=6)}"}

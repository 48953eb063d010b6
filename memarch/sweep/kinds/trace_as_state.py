"""`memarch trace-as-state`: does a model answer better with its traces before the context?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from memarch.results.records import Record
from memarch.results.settings import Settings, flatten
from memarch.sweep.kinds.evaluate import EvaluateJob, Filled, named
from memarch.sweep.settings import RunSettings
from memarch.text.problems.generation import TASKS
from memarch.text.problems.problem import Problem
from memarch.text.traces.cells import Suite
from memarch.text.traces.conditions import Arm, needs
from memarch.text.traces.experiment import Attempt, Outcome
from memarch.text.traces.settings import ExperimentSettings

if TYPE_CHECKING:
    from memarch.report.terminal import Printer

CURVE = "_by_traces"
NO_DONOR = "a random trace must come from another problem, and there is only one"


@dataclass
class TraceAsStateSettings(ExperimentSettings, RunSettings):
    check_seconds: float = 86400.0
    """The most that counting every prompt's tokens may take, before a sweep."""


class TraceAsStateJob(EvaluateJob):
    """Score a model on long-context problems as [x, q], then again with its own traces T
    after the context, [x, T, q], and before it, [T, x, q], beside the paper's controls.
    Replies are cached, so the same command continues a run that was stopped.
    """

    kind, command, schema = "trace_as_state", "memarch trace-as-state", TraceAsStateSettings
    advice = "Lower length, max_tokens or traces.chars"

    @cached_property
    def design(self) -> ExperimentSettings:
        return self.settings

    def is_served_by(self, records: list[Record]) -> bool:
        """A row holds its differences from the other conditions that ran with it."""
        own = set(self.design.conditions), self.design.curve
        alike = all((set(r.config["conditions"]), r.config["curve"]) == own for r in records)
        return alike and super().is_served_by(records)

    def _reply_limit(self, problem: Problem) -> int:
        """A longer reply would make longer traces, which might not fit."""
        return problem.max_tokens

    def _outlines(self, suite: Suite) -> Iterator[Record]:
        """A record for each condition, and one for its curve, which is a task of its own."""
        s, (problem, defaults) = self.design, self._problem(suite)
        knobs = () if s.file else TASKS[suite.task].settings
        keys = ["model.tokenizer", *(f"difficulty.{knob}" for knob in knobs)]
        problem |= {k: v for k, v in flatten(self.config) if k in keys or k.startswith("traces.")}
        problem |= {"model": named(self._unplaced.asker.model), "max_tokens": suite.limits[-1]}
        defaults["max_tokens"] = None if s.max_tokens else suite.limits[-1]
        for name in dict.fromkeys(arm.condition for arm in s.arms):
            arms = sorted(arm for arm in s.arms if arm.condition == name)
            cells = [{"traces": arm.n, "prompt": arm.layout} for arm in arms]
            yield (whole := self._outline(suite, name, cells[-1:], problem, defaults))
            if len(arms) > 1:
                curve = {"task": suite.task + CURVE, "axes": ["traces", *whole.axes]}
                yield self._outline(suite, name, cells, problem, defaults, **curve)

    def _cell(self, name: str, place: Settings, outcome: Outcome, metrics: list[str]) -> Filled:
        from memarch.text.rows import status_row
        from memarch.text.traces.summary import summarise_condition

        if (arm := Arm(name, place["traces"])) not in outcome:
            return status_row("not_applicable", NO_DONOR) | {"accuracy": None}, []
        summary = summarise_condition(outcome, arm, metrics, self.design.traces.chars)
        return summary.shown({"condition": name} | place)

    def _said(self, attempts: dict[Arm, Attempt]) -> dict[str, Any]:
        own = next((a.given for arm, a in attempts.items() if needs(arm.condition) == "T"), None)
        replies = [
            {"condition": arm.condition, "traces": arm.n} | reply
            for arm, attempt in attempts.items()
            for reply in attempt.written()
        ]
        traces = own.texts(self.design.traces.count).values() if own else ()
        return {"traces": list(traces), "replies": replies}

    def _print(self, printer: "Printer", rows: list[Settings]) -> None:
        from memarch.text.traces.printing import print_conditions

        for suite in self.suites:
            for length in suite.cells:
                by_arm = {
                    (row["layer"], row["traces"]): row
                    for task in (suite.task, suite.task + CURVE)
                    for row in rows
                    if (row["task"], row.get("length", 0), row["status"]) == (task, length, "ok")
                }
                if by_arm:
                    print_conditions(printer, list(by_arm.values()))

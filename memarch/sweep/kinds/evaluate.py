"""`memarch evaluate`: a model's score on a file. Trace as State adds conditions to this runner."""

import contextlib
import json
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tqdm import tqdm

from memarch import text
from memarch.digests import digest, fingerprint
from memarch.errors import UsageError
from memarch.files import check_writable, write_atomically
from memarch.results.extras import Extra
from memarch.results.records import Record, outline_record
from memarch.results.settings import Settings, spell
from memarch.sweep.job import Job, OnProgress
from memarch.sweep.settings import REQUIRED, RunSettings
from memarch.text import models
from memarch.text.models import LanguageModel, ModelSettings, PromptTooLong, Reply, Request
from memarch.text.problems.problem import Problem
from memarch.text.traces.asking import Asker, usage
from memarch.text.traces.cells import Suite, load_suites
from memarch.text.traces.conditions import FIRST, Arm
from memarch.text.traces.experiment import Attempt, Experiment, Outcome
from memarch.text.traces.settings import ExperimentSettings, ScoringSettings

if TYPE_CHECKING:  # it imports SciPy and pandas, which are slow to load
    from memarch.report.terminal import Printer

Filled = tuple[Settings, list[Extra]]
"""A row, and its lines in the tables of report.html."""
PLAIN = Arm(FIRST, 0)
REPLY_LIMITS = (4096, 2048, 1024, 512)
"""The first that the context has room for. Many servers refuse a request for more."""
LOCAL_BATCH = 96
"""Replies between two lines of progress. An endpoint takes more, to keep its requests in flight."""
CODE = models.MODEL_CODE + [
    path
    for folder in ("problems", "traces")
    for path in sorted(Path(text.__file__).with_name(folder).glob("*.py"))
    if path.stem not in ("method", "settings", "printing")
]


@dataclass
class EvaluateSettings(ScoringSettings, RunSettings):
    file: Path | None = Path(REQUIRED)
    model: ModelSettings = field(default_factory=lambda: ModelSettings(REQUIRED))
    check_seconds: float = 86400.0
    """The most that counting every prompt's tokens may take, before a sweep."""


class EvaluateJob(Job):
    """Score a model on every record of a file, and give each set's score with an interval.
    Replies are cached, so the same command continues a run that was stopped.
    """

    kind, command = "evaluate", "memarch evaluate"
    schema: ClassVar[type] = EvaluateSettings
    refusals = (UsageError, models.TransportError)
    advice = "Lower max_tokens, or give length=N to leave out the records of over N tokens"

    def __init__(self, values: Mapping[str, Any], classes: tuple[type, ...] = ()) -> None:
        super().__init__(values, classes)
        self.design.validate()
        self.cache = self.settings.cache or self.out / "cache"

    @cached_property
    def design(self) -> ExperimentSettings:
        if not self.settings.file:
            raise UsageError("file=... is required")
        shared = {each.name: getattr(self.settings, each.name) for each in fields(ScoringSettings)}
        return ExperimentSettings(**shared, conditions=[FIRST])

    @cached_property
    def suites(self) -> list[Suite]:
        return load_suites(self.design, self._unplaced.asker.model, self._reply_limit)

    def outline(self, behaviour: list[list[float]]) -> list[Record]:
        check_writable(self.cache, "cache")
        return [record for suite in self.suites for record in self._outlines(suite)]

    def is_served_by(self, records: list[Record]) -> bool:
        return all(self._replies(suite, records).is_file() for suite in self.suites)

    def check(self, runs_here: bool) -> list[str]:
        experiment = self._experiment() if runs_here else self._unplaced
        with self._advising():
            experiment.check([problem for suite in self.suites for problem in suite.problems])
        return []

    def execute(self, outline: list[Record], report: OnProgress) -> Iterator[Record]:
        if [record.config_id for record in self.outline([])] != [r.config_id for r in outline]:
            raise UsageError("the file or a model has changed since the sweep began; run it again")
        arms = self.design.arms
        each = self.design.repeats * len(arms) + 2 * max(arm.n for arm in arms)
        most = each * sum(len(suite.problems) for suite in self.suites)

        def progress(replies: int) -> None:
            tqdm.write(f"memarch: {replies:,} replies so far", sys.stderr)
            report(replies / most)

        experiment = self._experiment()
        experiment.asker.progress = progress
        device = getattr(experiment.asker.model, "device", None)
        for suite in self.suites:
            with self._advising():
                outcomes = {length: experiment.run(cell) for length, cell in suite.cells.items()}
            write_atomically(self._replies(suite, outline), "".join(self._lines(suite, outcomes)))
            for record in self._outlines(suite):
                columns = record.columns | {"device": device.type if device else "cpu"}
                yield replace(self._filled(record, suite, outcomes), columns=columns)
        print(_bill("model", experiment.asker.replies.values()), flush=True)
        if experiment.judge:
            print(_bill("judge", experiment.judge_replies.values()), flush=True)

    @classmethod
    def conclude(cls, jobs: Mapping[Job, list[Record]]) -> None:
        from memarch.report.terminal import Printer

        printer = Printer()
        for job, records in jobs.items():
            assert isinstance(job, cls)
            printer.line()
            if len(jobs) > 1:
                printer.line(f"{job.name} {spell(job.changes)}", "bold")
            job._print(printer, [r.columns | row for r in records for row in r.rows])
            for suite in job.suites:
                printer.line(f"every reply to {suite.task} is in {job._replies(suite, records)}")

    def _reply_limit(self, problem: Problem) -> int:
        """A limit at which a benchmark scores the reply so far is a part of its rule."""
        for limit in () if problem.grader.scores_cut_off else REPLY_LIMITS:
            with contextlib.suppress(PromptTooLong):
                self._unplaced.asker.model.check_fits(Request(problem.messages, limit))
                return max(limit, problem.max_tokens)
        return problem.max_tokens

    def _outlines(self, suite: Suite) -> Iterator[Record]:
        """Models that met the same records are ranked together."""
        model, (problem, defaults) = self._unplaced.asker.model, self._problem(suite)
        whole = str(Path(model.name).parent / named(model))  # tells a/final from b/final
        method = {"model": whole, "model.context": model.context, "limits": suite.limits}
        name = Path(model.name).name or model.name
        yield self._outline(suite, name, [{}], problem, defaults | method, method=method)

    def _cell(self, name: str, place: Settings, outcome: Outcome, metrics: list[str]) -> Filled:
        from memarch.text.traces.summary import summarise

        return summarise(outcome, PLAIN, metrics).shown({"model": name} | place)

    def _said(self, attempts: dict[Arm, Attempt]) -> dict[str, Any]:
        """What a problem's line of the file of replies ends with."""
        return {"replies": attempts[PLAIN].written()}

    def _print(self, printer: "Printer", rows: list[Settings]) -> None:
        from memarch.text.traces.printing import print_sets

        print_sets(printer, rows)

    def _problem(self, suite: Suite) -> tuple[Settings, Settings]:
        """Every setting that can change a score, and the values that a label need not name."""
        s, judge = self.design, self._unplaced.judge
        problem: Settings = {
            **{key: getattr(s, key) for key in ("repeats", "max_tokens")},
            "temperature": s.temperature if s.model.send_temperature else "unsent",
            "problems": max(map(len, suite.cells.values())),
            "metric": suite.metrics[0],
        }
        if judge:
            problem |= {"judge": named(judge), "judge_tokens": s.judge_tokens}
        if s.lengths:
            problem["length"] = ",".join(map(str, s.lengths))
        if s.file:
            # Every seed meets the same problems, so an interval over seeds would be too narrow.
            records = [(p.fingerprint, p.answers, repr(p.grader)) for p in suite.problems]
            bins = {str(length): len(cell) for length, cell in suite.cells.items()}
            problem |= {"records": digest(records, bins, length=8), "seed": s.seed}
        whole_file = s.file and not s.problems
        return problem, self.defaults | {"problems": problem["problems"] if whole_file else None}

    def _outline(
        self,
        suite: Suite,
        name: str,
        cells: list[Settings],
        problem: Settings,
        defaults: Settings,
        **more: Any,
    ) -> Record:
        s, model = self.design, self._unplaced.asker.model
        tokenizer = s.model.tokenizer and ModelSettings(s.model.tokenizer).identity()
        lengths = [{"length": length} if length else {} for length in suite.cells]
        usual: dict[str, Any] = {"task": suite.task, "axes": [*lengths[0]]}
        return outline_record(
            **usual | more,
            layer=name,
            seed=s.seed,
            device="cpu" if s.model.endpoint else self.placed(s.model.device),
            # A record names its own task.
            config={k: v for k, v in self.config.items() if k != "task"}
            | {"identity": model.identity},
            problem=problem,
            defaults=defaults,
            cells=[cell | length for cell in cells for length in lengths],
            code_id=digest(fingerprint(*CODE), tokenizer),
            model=model.name,
        )

    def _filled(self, record: Record, suite: Suite, outcomes: dict[int, Outcome]) -> Record:
        rows, tables = [], []
        for cell in record.rows:
            length = cell.get("length", 0)
            place: Settings = {key: cell[key] for key in ("traces", "length") if key in cell}
            place["seed"] = self.design.seed
            row, own = self._cell(record.columns["layer"], place, outcomes[length], suite.metrics)
            rows.append(cell | row | {"limit": max(p.max_tokens for p in suite.cells[length])})
            tables += own
        return replace(record, rows=rows, extras=tables)

    def _lines(self, suite: Suite, outcomes: dict[int, Outcome]) -> Iterator[str]:
        for length, outcome in outcomes.items():
            for i, problem in enumerate(suite.cells[length]):
                line = {"task": suite.task, "problem": problem.name}
                asked = {"question": problem.question, "answers": problem.answers}
                said = self._said({arm: attempts[i] for arm, attempts in outcome.items()})
                yield json.dumps(line | asked | said) + "\n"

    def _replies(self, suite: Suite, records: list[Record]) -> Path:
        ids = [record.config_id for record in records if record.columns["task"] == suite.task]
        return self.out / "replies" / f"{digest(ids, self.design.curve, length=12)}.jsonl"

    @cached_property
    def _unplaced(self) -> Experiment:
        """For counting tokens, on a machine that may lack the job's GPU."""
        return self._experiment("cpu")

    def _experiment(self, device: str | None = None) -> Experiment:
        s = self.design
        model = models.open_model(s.model.on(device), self.cache)
        with models.named_as("judge"):
            judge = models.open_model(s.judge.on(device), self.cache) if s.judge else None
        batch = 64 * s.model.concurrency if s.model.endpoint else LOCAL_BATCH
        return Experiment(s, Asker(model, s.temperature, s.seed, batch), judge)

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except PromptTooLong as error:
            raise UsageError(f"{error}. {self.advice}") from error


def named(model: LanguageModel) -> str:
    """The digest tells apart one name's revisions, precisions and servers."""
    return f"{Path(model.name).name}@{digest(model.identity, length=6)}"


def _bill(who: str, replies: Collection[Reply]) -> str:
    new = usage(reply for reply in replies if not reply.cached)
    return (
        f"{who}: {len(replies) - new['calls']:,} cached replies and {new['calls']:,} new ones, "
        f"which took {new['prompt']:,} prompt and {new['completion']:,} completion tokens"
    )

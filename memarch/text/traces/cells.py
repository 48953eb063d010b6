"""The problems of a run, sorted into cells: one for each task and length."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from memarch.errors import UsageError, unknown
from memarch.text.models import LanguageModel
from memarch.text.problems import generate_problems, read_problems
from memarch.text.problems.grading import FreeText
from memarch.text.problems.problem import Problem
from memarch.text.traces.settings import PROBLEMS, ExperimentSettings

JUDGE = "judge"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Suite:
    """One task, whose cells share their metrics."""

    task: str
    metrics: list[str]
    """The one that is ranked comes first."""
    cells: dict[int, list[Problem]]
    """By length, which is 0 for a file without bins."""

    @property
    def problems(self) -> list[Problem]:
        return [problem for cell in self.cells.values() for problem in cell]

    @property
    def limits(self) -> list[int]:
        return sorted({problem.max_tokens for problem in self.problems})


def load_suites(
    settings: ExperimentSettings, model: LanguageModel, reply_limit: Callable[[Problem], int]
) -> list[Suite]:
    if settings.model.endpoint and not settings.model.tokenizer and settings.lengths:
        log.warning("lengths are estimated from characters; model.tokenizer gives true counts")
    found: dict[str, dict[int, list[Problem]]] = defaultdict(lambda: defaultdict(list))
    for length, problem in (_read if settings.file else _generated)(settings, model):
        limit = settings.max_tokens or reply_limit(problem)
        found[problem.task][length].append(replace(problem, max_tokens=limit))
    if not found:
        raise UsageError(
            f"every record of {settings.file} is longer than length={max(settings.length)}"
        )
    return [
        Suite(task, _metrics(cells, settings), dict(sorted(cells.items())))
        for task, cells in found.items()
    ]


def _generated(s: ExperimentSettings, model: LanguageModel) -> Iterator[tuple[int, Problem]]:
    if model.context is not None and s.lengths[-1] > model.context:
        raise UsageError(
            f"length={s.lengths[-1]} exceeds the {model.context:,}-token context of {model.name}"
        )
    generate = partial(generate_problems, seed=s.seed, difficulty=s.difficulty)
    for task, length in itertools.product(s.tasks, s.lengths):
        for problem in generate(task, s.problems or PROBLEMS, length, model.count_tokens):
            yield length, problem


def _read(s: ExperimentSettings, model: LanguageModel) -> Iterator[tuple[int, Problem]]:
    assert s.file is not None
    seen, left_out = Counter[tuple[str, int | None]](), Counter[str]()
    for problem in read_problems(s.file):
        length = _bin(problem.text, s.lengths, model.count_tokens) if s.lengths else 0
        seen[problem.task, length] += 1
        if length is None:
            left_out[f"longer than length={s.lengths[-1]}"] += 1
        elif s.problems and seen[problem.task, length] > s.problems:
            left_out[f"beyond problems={s.problems}"] += 1
        else:
            yield length, problem
    for reason, count in left_out.items():
        log.warning("%d of %d records are %s, and are left out", count, seen.total(), reason)


def _bin(text: str, bins: list[int], count_tokens: Callable[[str], int]) -> int | None:
    # The start of a very long record is enough to rule it out.
    start = text[: 16 * bins[-1]]
    if start != text and count_tokens(start) > 2 * bins[-1]:
        return None
    tokens = count_tokens(text)
    return next((length for length in bins if tokens <= length), None)


def _metrics(cells: dict[int, list[Problem]], settings: ExperimentSettings) -> list[str]:
    first, *others = itertools.chain(*cells.values())
    if odd := [problem for problem in others if type(problem.grader) is not type(first.grader)]:
        raise UsageError(
            f"{odd[0].name} is in another format than {first.name}, so their scores cannot be "
            "averaged; give each format its own file"
        )
    if settings.judge and not isinstance(first.grader, FreeText):
        raise UsageError(f"a judge marks free-text answers, and {first.task} has an exact grader")
    metrics = [*[JUDGE] * bool(settings.judge), *first.grader.metrics]
    if settings.metric == JUDGE and not settings.judge:
        raise UsageError("metric=judge needs a judge; give judge.name")
    if settings.metric not in (None, *metrics):
        raise unknown(f"{first.task} metric", settings.metric, metrics)
    return sorted(metrics, key=lambda metric: metric != settings.metric)

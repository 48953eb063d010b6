"""Running every condition on one cell's problems, and grading the replies."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, NamedTuple

from memarch.digests import digest
from memarch.errors import UsageError
from memarch.text.models import LanguageModel, Reply
from memarch.text.problems.grading import Grade, failed, grade
from memarch.text.problems.judge import judge_answers
from memarch.text.problems.problem import Problem
from memarch.text.traces.asking import Asker, Call
from memarch.text.traces.cells import JUDGE
from memarch.text.traces.conditions import FIRST, RANDOM, SELECTIONS, Arm, needs
from memarch.text.traces.settings import ExperimentSettings
from memarch.text.traces.sources import Traces, first_pass, sample_traces, second_pass

UNJUDGED = "unjudged"
log = logging.getLogger(__name__)


class Attempt(NamedTuple):
    """One problem under one condition."""

    replies: list[Reply]
    grades: list[Grade]
    """One for each reply, then the vote's if there is one."""
    given: Traces | None
    """What its prompt holds of the first pass."""

    def written(self) -> list[dict[str, Any]]:
        pairs = zip(self.replies, self.grades, strict=False)
        return [{"text": reply.text, "failure": own.failure, **own.scores} for reply, own in pairs]


Outcome = dict[Arm, list[Attempt]]
"""In the order of the problems."""


@dataclass
class Experiment:
    settings: ExperimentSettings
    asker: Asker
    judge: LanguageModel | None
    judge_replies: dict[tuple[str, tuple[str, ...], str], Reply] = field(default_factory=dict)

    def check(self, problems: Sequence[Problem]) -> None:
        """Before anything is paid for: each prompt must fit, even with no traces in it yet."""
        empty = Traces("notes", []).block(0, 1)
        asked = {a.condition: a for a in self.settings.arms if _asks_again(a)}.values()
        self.asker.check(first_pass(problem, 1) for problem in problems)
        self.asker.check(second_pass(p, arm, empty, 1) for p in problems for arm in asked)

    def run(self, problems: Sequence[Problem]) -> Outcome:
        """An arm that these problems do not allow is left out."""
        s, count = self.settings, self.settings.traces.count
        needed = set(map(needs, s.conditions))
        samples = max(s.repeats * (FIRST in s.conditions), count * ("a" in needed))
        first = self.asker.ask(first_pass(problem, samples) for problem in problems)
        _warn_of_cuts(problems, first)
        parts = {"a": [Traces("answers", replies[:count]) for replies in first]}
        if needed & {"T", "T_other"}:
            parts["T"] = sample_traces(self.asker, problems, s.traces)
            parts["T_other"] = [parts["T"][donor] for donor in _donors(problems, s.seed)]
        arms = [arm for arm in s.arms if arm.condition != RANDOM or parts["T_other"]]
        # A problem's conditions go together, since their prompts share prefixes.
        places = list(itertools.product(range(len(problems)), arms))
        fresh = [(i, arm) for i, arm in places if _asks_again(arm)]
        given = {(i, arm): parts[part][i] for i, arm in fresh if (part := needs(arm.condition))}

        def calls() -> Iterator[Call]:
            for i, arm in fresh:
                block = given[i, arm].block(arm.n, s.traces.chars) if arm.n else ""
                yield second_pass(problems[i], arm, block, s.repeats)

        self.asker.check(calls())
        replies = {(i, arm): first[i][: arm.n or s.repeats] for i, arm in places}
        replies.update(zip(fresh, self.asker.ask(calls()), strict=True))
        graded = [(problems[i], _grades(problems[i], arm, replies[i, arm])) for i, arm in places]
        outcome: Outcome = {arm: [] for arm in arms}
        for (i, arm), grades in zip(places, self._judged(graded), strict=True):
            outcome[arm].append(Attempt(replies[i, arm], grades, given.get((i, arm))))
        return outcome

    def _judged(self, graded: list[tuple[Problem, list[Grade]]]) -> list[list[Grade]]:
        if self.judge is None:
            return [grades for _, grades in graded]
        # Sorted, so that not even the order of the requests tells the condition.
        asked = {(p.question, p.answers, g.answer): p for p, grades in graded for g in grades}
        keys = sorted(key for key in asked if key[2] is not None)
        marks = judge_answers(
            self.judge, [(asked[key], key[2]) for key in keys], self.settings.judge_tokens
        )
        if marks and all(verdict is None for verdict, _ in marks):
            raise UsageError(
                f"the judge {self.judge.name} never ended a reply with a verdict (it wrote "
                f"{marks[0][1].text[:60]!r}); raise judge_tokens, or choose a stronger judge"
            )
        verdicts = {key: verdict for key, (verdict, _) in zip(keys, marks, strict=True)}
        self.judge_replies |= {key: reply for key, (_, reply) in zip(keys, marks, strict=True)}

        def marked(problem: Problem, own: Grade) -> Grade:
            verdict = verdicts.get((problem.question, problem.answers, own.answer), False)
            failure = UNJUDGED if verdict is None else own.failure
            return replace(own, scores=own.scores | {JUDGE: float(bool(verdict))}, failure=failure)

        return [[marked(problem, own) for own in grades] for problem, grades in graded]


def _asks_again(arm: Arm) -> bool:
    return arm.condition not in (FIRST, *SELECTIONS)


def _grades(problem: Problem, arm: Arm, replies: list[Reply]) -> list[Grade]:
    grades = [grade(problem.grader, reply, problem.answers) for reply in replies]
    if arm.condition != "majority":
        return grades
    # Failed replies abstain. If all do, that is a zero, and not a vote for the empty set.
    if not (answers := [own.answer for own in grades if own.failure is None]):
        return [*grades, failed(problem.grader, None)]
    answer = problem.grader.vote(answers)
    return [*grades, Grade(problem.grader.score(answer, problem.answers), answer)]


def _donors(problems: Sequence[Problem], seed: int) -> list[int]:
    """For each problem, another whose traces it borrows; empty if there is only one problem.

    Another question about the same document would still be about it, so that comes last.
    """
    several, kinds = len({digest(problem.context) for problem in problems}) > 1, defaultdict(list)
    for index, problem in enumerate(problems):
        kinds[digest(problem.context) if several else problem.fingerprint].append(index)
    groups, random = list(kinds.values()), Random(seed)
    random.shuffle(groups)
    pairs = itertools.pairwise([*groups, groups[0]])
    donors = {index: random.choice(following) for group, following in pairs for index in group}
    return [donors[index] for index in range(len(problems))] if len(groups) > 1 else []


def _warn_of_cuts(problems: Sequence[Problem], first: list[list[Reply]]) -> None:
    """Early, since all that follows would be paid for in vain."""
    pairs = zip(problems, first, strict=True)
    cut = [(p, reply) for p, replies in pairs for reply in replies if reply.finish == "length"]
    lost = sum(grade(p.grader, reply, p.answers).failure is not None for p, reply in cut)
    if 2 * lost > sum(map(len, first)):
        log.warning("%s: most replies are cut off; raise max_tokens", problems[0].task)

"""Graders: each reads an answer out of a reply, scores it, and can take a vote of several."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any, ClassVar

from memarch.text.models import Reply
from memarch.text.problems import measures
from memarch.text.problems.choices import read_choice

FAILURES = ("malformed", "cut_off", "filtered")
Part = Callable[[str], str | None]


@dataclass(frozen=True, kw_only=True)
class Grader(ABC):
    scores_cut_off: bool = False
    """Most benchmarks stop a reply at a limit, and score what it has said by then."""
    metrics: ClassVar[tuple[str, ...]]
    """The first is the headline."""

    @abstractmethod
    def parse(self, text: str) -> Any:
        """The answer, or None if the reply holds none in the form asked for."""

    @abstractmethod
    def score(self, answer: Any, references: Sequence[str]) -> dict[str, float]: ...

    def vote(self, answers: Sequence[Any]) -> Any:
        """The most frequent answer; of equally frequent ones, the earliest."""
        return Counter(answers).most_common(1)[0][0]


@dataclass(frozen=True)
class Grade:
    scores: dict[str, float]
    answer: Any = None
    failure: str | None = None


def grade(grader: Grader, reply: Reply, references: Sequence[str]) -> Grade:
    """A reply that is filtered, malformed or, for most graders, cut off scores zero."""
    if reply.finish == "filtered":
        return failed(grader, "filtered")
    whole = reply.finish == "stop"
    readable = reply.text.strip() and (whole or grader.scores_cut_off)
    if not readable or (answer := grader.parse(reply.text)) is None:
        return failed(grader, "malformed" if whole else "cut_off")
    return Grade(grader.score(answer, references), answer)


def failed(grader: Grader, failure: str | None) -> Grade:
    return Grade(dict.fromkeys(grader.metrics, 0.0), failure=failure)


class SetGrader(Grader):
    metrics: ClassVar[tuple[str, ...]] = ("exact_match", "set_f1")

    def score(self, answer: frozenset[str], references: Sequence[str]) -> dict[str, float]:
        gold = frozenset(references)
        sizes = len(answer) + len(gold)
        f1 = 2 * len(answer & gold) / sizes if sizes else 1.0
        return {"exact_match": float(answer == gold), "set_f1": f1}

    def vote(self, answers: Sequence[frozenset[str]]) -> frozenset[str]:
        return _in_most(answers)


@dataclass(frozen=True)
class NodeSet(SetGrader):
    """GraphWalks: the last line holds `Final Answer: [a, b]`."""

    def parse(self, text: str) -> frozenset[str] | None:
        last_line = text.rstrip().rpartition("\n")[2]
        if not (found := re.search(r"Final Answer:.*?(\[.*\])", last_line)):
            return None
        return frozenset(filter(None, map(str.strip, found[1].strip("[]").split(","))))


@dataclass(frozen=True)
class Mentions(SetGrader):
    """Generated needles: the answer is everything in the reply that looks like one.

    Naming every needle gets full marks under RULER's rule, `found`, so that is not the headline.
    """

    pattern: str
    metrics: ClassVar[tuple[str, ...]] = ("exact_match", "set_f1", "found")

    def parse(self, text: str) -> frozenset[str] | None:
        ungrouped = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
        return frozenset(re.findall(self.pattern, ungrouped.upper())) or None

    def score(self, answer: frozenset[str], references: Sequence[str]) -> dict[str, float]:
        found = len(answer.intersection(references)) / len(references)
        return super().score(answer, references) | {"found": found}


@dataclass(frozen=True)
class Labels(SetGrader):
    """BABILong: the answer is every label that the reply's first sentence contains."""

    labels: tuple[str, ...]

    def parse(self, text: str) -> frozenset[str]:
        sentence = re.split(r"\.|<context>|<example>", text.lower())[0]
        return frozenset(label for label in self.labels if label in sentence)


@dataclass(frozen=True)
class Prefixed(Grader):
    """MRCR: the prefix, then the text. Whitespace counts, as in the published grader."""

    prefix: str
    metrics: ClassVar[tuple[str, ...]] = ("sequence_ratio", "exact_match")

    def parse(self, text: str) -> str | None:
        return text.removeprefix(self.prefix) if text.startswith(self.prefix) else None

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        gold = references[0].removeprefix(self.prefix)
        ratio = SequenceMatcher(None, answer, gold).ratio()
        return {"sequence_ratio": ratio, "exact_match": float(answer == gold)}


@dataclass(frozen=True)
class Substrings(Grader):
    """RULER: the share of references that the reply contains, in any case."""

    any_one: bool
    """Its question-answering tasks list alternatives, so one is enough."""
    metrics: ClassVar[tuple[str, ...]] = ("found",)

    def parse(self, text: str) -> str:
        return measures.plain(text)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        hits = [measures.plain(reference) in answer for reference in references]
        return {"found": float(any(hits)) if self.any_one else sum(hits) / len(hits)}

    def vote(self, answers: Sequence[str]) -> str:
        if self.any_one:
            return FreeText().vote(answers)
        # Whole sentences seldom agree, but the values in them do.
        return " ".join(sorted(_in_most([frozenset(re.findall(r"[\w-]+", a)) for a in answers])))


@dataclass(frozen=True)
class FreeText(Grader):
    """A part of the reply, measured against the best of the references once both are normalised."""

    metrics: tuple[str, ...] = ("token_f1", "exact_match")  # type: ignore[misc]
    """Functions of `measures`."""
    # A function's repr holds its address, and a grader's repr identifies stored results.
    normalised: Callable[[str], str] = field(default=measures.words_and_numbers, repr=False)
    part: Part = field(default=str.strip, repr=False)

    def parse(self, text: str) -> str | None:
        return self.part(text)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        said, golds = self.normalised(answer), [*map(self.normalised, references)]
        return {m: max(getattr(measures, m)(said, gold) for gold in golds) for m in self.metrics}

    def vote(self, answers: Sequence[str]) -> str:
        votes = Counter(map(self.normalised, answers))
        return max(answers, key=lambda answer: votes[self.normalised(answer)])


@dataclass(frozen=True)
class Classes(Grader):
    """LongBench's classification: the classes named on the first line share one point."""

    classes: tuple[str, ...] = ()
    metrics: ClassVar[tuple[str, ...]] = ("class_share",)

    def parse(self, text: str) -> frozenset[str]:
        return frozenset(name for name in self.classes if name in measures.first_line(text))

    def score(self, answer: frozenset[str], references: Sequence[str]) -> dict[str, float]:
        # A class whose name lies within the right one is no second guess.
        guesses = [1 + sum(name not in gold for name in answer) for gold in answer & {*references}]
        return {"class_share": 1 / min(guesses) if guesses else 0.0}


@dataclass(frozen=True)
class Choice(Grader):
    """The letter of one of the options."""

    options: tuple[str, ...] = ("",) * 4
    metrics: ClassVar[tuple[str, ...]] = ("exact_match",)

    def parse(self, text: str) -> str | None:
        return read_choice(text, self.options)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return {"exact_match": float(answer in references)}


def _in_most(answers: Sequence[frozenset[str]]) -> frozenset[str]:
    votes = Counter(element for answer in answers for element in answer)
    return frozenset(element for element, count in votes.items() if 2 * count > len(answers))

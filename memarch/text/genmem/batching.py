"""Asking a model each question only once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Question = TypeVar("Question", bound=Hashable)
Answer = TypeVar("Answer")


def in_batches(items: list[Answer], size: int) -> list[list[Answer]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def remembered(
    ask: Callable[[list[Question]], Iterable[Answer]], batch: int | None = None
) -> Callable[[Sequence[Question]], list[Answer]]:
    """Methods that put the same question get the same answer, so their comparison is paired."""
    known: dict[Question, Answer] = {}

    def answer(questions: Sequence[Question]) -> list[Answer]:
        new = [question for question in dict.fromkeys(questions) if question not in known]
        for part in in_batches(new, batch or len(new) or 1):
            known.update(zip(part, ask(part), strict=True))
        return [known[question] for question in questions]

    return answer

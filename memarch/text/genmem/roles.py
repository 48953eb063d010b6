"""The retriever's rewrite, the executor's answer and the evolver's edit, by any model."""

from collections.abc import Callable, Sequence
from functools import cache

from memarch.errors import UsageError, blaming
from memarch.text.genmem import prompts
from memarch.text.genmem.bank import Edit
from memarch.text.genmem.batching import remembered
from memarch.text.genmem.policy import PolicyModel
from memarch.text.genmem.tasks import Task, gives_away
from memarch.text.models import LanguageModel, Request

Writer = Callable[[Sequence[str]], list[str | None]]
"""A reply to each prompt, or None where it was cut off."""
Executor = Callable[[Sequence[Task], Sequence[str]], list[str]]
"""An answer to each task, given a support that may be empty."""
BATCH = 32


def policy_writer(policy: PolicyModel, max_tokens: int) -> Writer:
    def write(asked: list[str]) -> list[str | None]:
        return [policy.decode(s.target) for s in policy.write(asked, max_tokens, sample=False)]

    return remembered(write, BATCH)


def model_writer(model: LanguageModel, brief: str, max_tokens: int) -> Writer:
    def write(asked: list[str]) -> list[str | None]:
        replies = model.generate([request(f"{brief}\n\n{text}", max_tokens) for text in asked])
        return [reply.text if reply.finish == "stop" else None for reply in replies]

    return remembered(write)


def model_executor(model: LanguageModel, max_tokens: int) -> Executor:
    def write(asked: list[str]) -> list[str]:
        return [r.text.strip() for r in model.generate([request(t, max_tokens) for t in asked])]

    answer = remembered(write)
    return lambda tasks, supports: answer(list(map(prompts.execute, tasks, supports)))


def function_executor(function: Callable[[str, str, str], object]) -> Executor:
    """The function is given the query, the context and the support, and never the answer."""

    @cache
    def call(query: str, context: str, support: str) -> str:
        with blaming(f"executor.plugin on {query!r}"):
            response = function(query, context, support)
        if not isinstance(response, str):
            raise UsageError(f"executor.plugin must return text, not {type(response).__name__}")
        return response

    return lambda tasks, supports: [
        call(task.query, task.context, own) for task, own in zip(tasks, supports, strict=True)
    ]


def rewrites(
    retriever: Writer, tasks: Sequence[Task], entries: Sequence[str | None]
) -> list[str | None]:
    """The retriever's reply for each entry, and an empty one where there is none."""
    asked = [prompts.rewrite(t.query, e) for t, e in zip(tasks, entries, strict=True) if e]
    replies = iter(retriever(asked))
    return [next(replies) if entry else "" for entry in entries]


def screened(reply: str | None, entry: str | None, task: Task, longest: int) -> Edit | str:
    """The evolver's edit of `entry`, or why it may not be applied."""
    edit = None if reply is None else prompts.parse_edit(reply)
    if edit is None:
        return "cut off" if reply is None else "malformed"
    if entry is None and edit.operation not in ("insert", "retain"):
        return "no entry"
    if gives_away(edit.text, task.answer):
        return "holds the answer"
    if edit.text and len(edit.applied_to(entry) or "") > longest:
        return "too long"
    return Edit("retain") if (edit.operation, edit.text) == ("revise", entry) else edit


def request(prompt: str, max_tokens: int) -> Request:
    return Request([{"role": "user", "content": prompt}], max_tokens)

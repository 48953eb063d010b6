"""The calls of both passes, and the block T that the first hands to the second."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memarch.errors import UsageError, require_at_least, unknown
from memarch.text.models import Reply
from memarch.text.problems.problem import Problem, compose
from memarch.text.traces.asking import Asker, Call
from memarch.text.traces.conditions import Arm, arrange

SOURCES = ("auto", "reasoning", "notes")
NOTES = "Do not answer yet. Write a note of one short sentence on what the text says about this."
CAUTION = "These {} come from earlier tries at this task and may be wrong. Check them before use."


@dataclass
class TraceSettings:
    count: int = 5
    """Traces to sample, and the n of majority and oracle."""
    chars: int = 50_000
    """Each trace is cut to this many characters."""
    source: str = "auto"
    """reasoning: the model's reasoning field or <think> text. notes: a separate call that asks for
    notes, for a model that shows no reasoning. auto: reasoning, if a first reply has any."""
    note_tokens: int | None = None
    """The longest that notes may be. By default, as long as a reply."""
    note_prompt: str = NOTES
    """The request for notes, which follows the question."""

    def validate(self, temperature: float) -> None:
        counts = {f"traces.{k}": n for k, n in vars(self).items() if isinstance(n, int)}
        require_at_least(1, **counts)
        if self.source not in SOURCES:
            raise unknown("traces.source", self.source, SOURCES)
        if temperature == 0 and self.count > 1:
            raise UsageError(
                f"at temperature=0 all {self.count} traces are the same; raise temperature, "
                "or set traces.count=1"
            )


class Traces(NamedTuple):
    source: str
    """Either "reasoning", "notes" or, for the controls that get no traces, "answers"."""
    replies: list[Reply]

    def texts(self, count: int) -> dict[int, str]:
        """The first that are neither empty nor filtered, whole, by the number of their sample."""
        usable = [
            (sample, text)
            for sample, reply in enumerate(self.replies)
            if (text := (reply.reasoning if self.source == "reasoning" else reply.text).strip())
            and reply.finish != "filtered"
        ]
        return dict(usable[:count])

    def spent_on(self, count: int) -> list[Reply]:
        """The samples that it took to get `count` traces, the unusable ones included."""
        texts = self.texts(count)
        return self.replies[: max(texts) + 1] if len(texts) == count else self.replies

    def block(self, count: int, chars: int) -> str:
        answers = self.source == "answers"
        label, tag = ("Answer", "answers") if answers else ("Trace", "reasoning_traces")
        lines = [
            f"[{label} {number}] {text[:chars]}{'...' if len(text) > chars else ''}"
            for number, text in enumerate(self.texts(count).values(), 1)
        ]
        caution = CAUTION.format(f"{label.lower()}s")
        return "\n".join([caution, f"<first_run_{tag}>", *lines, f"</first_run_{tag}>"])


def first_pass(problem: Problem, samples: int) -> Call:
    return Call(problem, "first", problem.messages, samples, problem.max_tokens)


def second_pass(problem: Problem, arm: Arm, block: str, samples: int) -> Call:
    messages = arrange(arm.condition, problem, block)
    return Call(problem, "second", messages, samples, problem.max_tokens, f", as {arm.layout}")


def sample_traces(
    asker: Asker, problems: Sequence[Problem], settings: TraceSettings
) -> list[Traces]:
    """All the problems get one kind of trace, so that their scores can be averaged."""
    # One sample each tells whether the model reasons, and is reused if it does.
    probes = asker.ask(first_pass(p, 1) for p in problems if settings.source != "notes")
    if any(reply.reasoning.strip() for (reply,) in probes):
        source, calls = "reasoning", [first_pass(problem, settings.count) for problem in problems]
    elif settings.source == "reasoning":
        raise UsageError(f"{asker.model.name} shows no reasoning; use the source 'notes'")
    else:
        source, calls = "notes", [_notes(problem, settings) for problem in problems]
        asker.check(calls)
    traces = [Traces(source, replies) for replies in asker.ask(calls)]
    if not any(found.texts(1) for found in traces):
        raise UsageError(f"every trace from {asker.model.name} is empty or filtered")
    return traces


def _notes(problem: Problem, settings: TraceSettings) -> Call:
    messages = compose(problem.messages, settings.note_prompt)
    limit = settings.note_tokens or problem.max_tokens
    return Call(problem, "notes", messages, settings.count, limit, ", asked for notes")

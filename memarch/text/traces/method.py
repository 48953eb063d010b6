"""Trace as State for one prompt."""

from dataclasses import dataclass

from memarch.errors import UsageError, require_at_least
from memarch.text.models import LanguageModel, Messages, Reply
from memarch.text.problems.grading import FreeText
from memarch.text.problems.problem import Problem
from memarch.text.traces.asking import Asker, usage
from memarch.text.traces.conditions import STATE, Arm
from memarch.text.traces.sources import TraceSettings, sample_traces, second_pass


@dataclass(frozen=True)
class Answer:
    reply: Reply
    """To [T, x, q]. Its `finish` says whether it was cut off or filtered."""
    traces: list[str]
    """Whole, before the cap."""
    source: str
    """What the traces are: "reasoning" or "notes"."""
    prompt_tokens: int
    completion_tokens: int
    """Both count every call that was made."""

    @property
    def text(self) -> str:
        return self.reply.text


def trace_as_state(
    model: LanguageModel,
    context: str | Messages,
    question: str,
    *,
    traces: int = 5,
    chars: int = 50_000,
    source: str = "auto",
    max_tokens: int = 512,
    temperature: float = 0.7,
    seed: int = 0,
) -> Answer:
    """Sample traces on [context, question], then answer [traces, context, question].

    `context` is a text or a list of chat messages. `source` is "reasoning", "notes" for a model
    that shows no reasoning, or "auto". `max_tokens` holds for each call, reasoning included.
    """
    require_at_least(1, traces=traces, chars=chars, max_tokens=max_tokens)
    settings = TraceSettings(traces, chars, source)
    settings.validate(temperature)
    if not context or not question.strip():
        raise UsageError("trace_as_state needs a context and a question, and one of them is empty")
    problem = Problem(context, question, (), FreeText(), max_tokens, name="the prompt")
    asker = Asker(model, temperature, seed)
    (sampled,) = sample_traces(asker, [problem], settings)
    call = second_pass(problem, Arm(STATE, traces), sampled.block(traces, chars), 1)
    asker.check([call])
    ((reply,),) = asker.ask([call])
    spent, texts = usage(asker.replies.values()), list(sampled.texts(traces).values())
    return Answer(reply, texts, sampled.source, spent["prompt"], spent["completion"])

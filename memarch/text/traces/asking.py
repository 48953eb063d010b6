"""Sampling replies: seeded, in batches of bounded size, and each paid for once."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from memarch.digests import digest
from memarch.text.models import LanguageModel, Messages, PromptTooLong, Reply, Request
from memarch.text.problems.problem import Problem

BATCH_CHARACTERS = 2**27
"""Every condition's prompt for a hundred million-token problems would not fit in memory."""


@dataclass(frozen=True)
class Call:
    """Several samples of one prompt."""

    about: Problem
    stage: str
    """With `about`, it decides the seeds: conditions of one stage share their random numbers."""
    messages: Messages
    samples: int
    max_tokens: int
    manner: str = ""
    """Follows the problem's name in an error."""


@dataclass
class Asker:
    model: LanguageModel
    temperature: float
    seed: int
    batch: int = 512
    progress: Callable[[int], None] = lambda _: None
    replies: dict[tuple[str, int], Reply] = field(default_factory=dict)

    def check(self, calls: Iterable[Call]) -> None:
        for call in calls:
            try:
                self.model.check_fits(Request(call.messages, call.max_tokens))
            except PromptTooLong as error:
                raise PromptTooLong(f"{call.about.name}{call.manner}: {error}") from error

    def ask(self, calls: Iterable[Call]) -> list[list[Reply]]:
        keys: list[list[tuple[str, int]]] = []
        waiting: dict[tuple[str, int], Request] = {}
        characters = 0
        for call in calls:
            content = digest(call.messages, call.max_tokens, length=64)
            keys.append([(content, self._seed(call, sample)) for sample in range(call.samples)])
            for key in keys[-1]:
                if key not in self.replies:
                    waiting[key] = Request(call.messages, call.max_tokens, self.temperature, key[1])
            characters += sum(len(message["content"]) for message in call.messages)
            if len(waiting) >= self.batch or characters >= BATCH_CHARACTERS:
                self._send(waiting)
                waiting, characters = {}, 0
        self._send(waiting)
        return [[self.replies[key] for key in samples] for samples in keys]

    def _send(self, waiting: dict[tuple[str, int], Request]) -> None:
        if waiting:
            self.replies.update(zip(waiting, self.model.generate([*waiting.values()]), strict=True))
            self.progress(len(self.replies))

    def _seed(self, call: Call, sample: int) -> int:
        """Below 2³¹, which every server takes. One problem's samples never share a seed."""
        first = int(digest(self.seed, call.stage, call.about.fingerprint, length=64), 16)
        return (first + sample) % 2**31


def usage(replies: Iterable[Reply]) -> Counter[str]:
    spent: Counter[str] = Counter()
    for reply in replies:
        spent.update(calls=1, prompt=reply.prompt_tokens, completion=reply.completion_tokens)
    return spent

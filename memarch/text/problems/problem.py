"""A context x, a question q and the right answers, and how such parts join into a prompt."""

from dataclasses import dataclass
from functools import cached_property

from memarch.digests import digest
from memarch.errors import require_between
from memarch.text.models import Messages
from memarch.text.problems.grading import Grader

MOST_PLANTED = 1000


@dataclass(frozen=True)
class Prompt:
    context: str | Messages
    """A document, or the earlier turns of a conversation."""
    question: str

    @property
    def messages(self) -> list[dict[str, str]]:
        """[x, q]."""
        return compose(self.context, self.question)

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.messages, length=64)


@dataclass(frozen=True)
class Problem(Prompt):
    answers: tuple[str, ...]
    grader: Grader
    max_tokens: int
    """Room for an answer, without reasoning. It never depends on this problem's own answer."""
    task: str = ""
    name: str = ""
    """Where it came from, such as "dev.jsonl line 3"."""


@dataclass
class Difficulty:
    keys: int = 6
    """multi_key: needles, of which one is asked for."""
    values: int = 4
    """multi_value: values of the one key."""
    hops: int = 4
    """variable_tracking: copies in each chain."""
    chains: int = 2
    """variable_tracking: chains, of which one is asked for."""
    depth: int = 2
    """graphwalks_bfs: the distance asked for."""
    degree: int = 2
    """graphwalks_bfs and graphwalks_parents: edges per node."""
    needles: int = 2
    """mrcr: how often the request recurs."""

    def validate(self) -> None:
        named = {f"difficulty.{name}": value for name, value in vars(self).items()}
        require_between(1, MOST_PLANTED, **named)
        variables = {"difficulty.chains × (difficulty.hops + 1)": self.chains * (self.hops + 1)}
        require_between(1, 10 * MOST_PLANTED, **variables)


def compose(*parts: str | Messages) -> list[dict[str, str]]:
    """The parts in order, as one conversation. Text is the user's; a system message stays first.

    Where two parts meet in user turns they merge, since many templates refuse two in a row.
    """
    system: list[dict[str, str]] = []
    turns: list[dict[str, str]] = []
    for part in filter(None, parts):
        fresh = [{"role": "user", "content": part}] if isinstance(part, str) else [*map(dict, part)]
        leading = []
        while fresh and fresh[0]["role"] in ("system", "developer"):
            leading.append(fresh.pop(0))
        system = system or leading
        if fresh and turns and turns[-1]["role"] == fresh[0]["role"] == "user":
            # A published prompt is split after a line break, and so joins back byte for byte.
            gap = "" if turns[-1]["content"].endswith("\n") else "\n\n"
            turns[-1]["content"] += gap + fresh.pop(0)["content"]
        turns += fresh
    return system + turns

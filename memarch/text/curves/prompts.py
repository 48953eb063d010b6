"""An episode as tokens, split where the cache crosses, and the choice of an answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from torch import Tensor

from memarch.errors import UsageError
from memarch.text.curves.task import Question
from memarch.text.curves.words import PLACES
from memarch.text.local import LocalModel

Tokens = list[int]


@dataclass(frozen=True)
class TokenPrompt:
    context: Tokens
    """All that is read before the cache is bounded. It holds nothing of a question."""
    questions: list[Tokens]
    values: list[Tokens]
    """Each place as it follows a question, with its full stop, so none is a prefix of another."""

    @property
    def length(self) -> int:
        return len(self.context) + max(map(len, self.questions)) + max(map(len, self.values))


class Prompter:
    def __init__(self, model: LocalModel) -> None:
        self.model = model
        # A tokenizer may mark the start of a text, so pieces are cut out of a longer one.
        self.values = [self._after("lives in", f" {place}.") for place in PLACES]
        if len(set(map(tuple, self.values))) < len(PLACES):
            raise UsageError(f"the tokenizer of {model.name} cannot tell the answers apart")

    def prompt(self, context: str, questions: Sequence[Question]) -> TokenPrompt:
        names = [" ".join(question.key) for question in questions]
        if self.model.chat:
            marker = "<the question>"
            whole = self.model.render([{"role": "user", "content": context + marker}])
            head, _, tail = whole.partition(marker)
            tokens = self.model.encode(head, special=False)
            asked = [f"Where does the {name} live?{tail}The {name} lives in" for name in names]
        else:
            tokens = self.model.encode(context, special=True)
            if tokens[-1] == self.model.tokenizer.eos_token_id:
                tokens.pop()
            # Without the cue, a model that continues the list would rightly invent a new place.
            asked = [f"As noted above, the {name} lives in" for name in names]
        return TokenPrompt(tokens, [self._after(".\n", text) for text in asked], self.values)

    def _after(self, start: str, text: str) -> Tokens:
        before, whole = (self.model.encode(t, special=False) for t in (start, start + text))
        if whole[: len(before)] != before:
            return self.model.encode(text, special=False)
        return whole[len(before) :]


def choose(prompt: TokenPrompt, next_logits: Callable[[list[Tokens]], Tensor]) -> list[str]:
    """Greedy decoding, held to the tokens that still spell one of the places."""
    values = prompt.values
    open_to = [list(range(len(values))) for _ in prompt.questions]
    while undecided := [i for i, options in enumerate(open_to) if len(options) > 1]:
        stems = [_shared([values[option] for option in open_to[i]]) for i in undecided]
        branches = [prompt.questions[i] + stem for i, stem in zip(undecided, stems, strict=True)]
        for i, stem, logits in zip(undecided, stems, next_logits(branches), strict=True):
            following = [values[option][len(stem)] for option in open_to[i]]
            best = following[int(logits[following].argmax())]
            open_to[i] = [option for option in open_to[i] if values[option][len(stem)] == best]
    return [PLACES[option] for (option,) in open_to]


def _shared(spellings: list[Tokens]) -> Tokens:
    columns = zip(*spellings, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]

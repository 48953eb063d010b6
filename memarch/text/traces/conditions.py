"""The conditions: where each puts the context x, the question q and what the first pass left."""

from typing import NamedTuple

from memarch.text.problems.problem import Prompt, compose

FIRST, STATE, APPEND, RANDOM = "first", "trace_as_state", "trace_append", "random_trace"
LAYOUTS = {
    FIRST: ("x", "q"),
    APPEND: ("x", "T", "q"),
    STATE: ("T", "x", "q"),
    "question_first": ("q", "x", "q"),
    "reread": ("x", "q", "x", "q"),
    "answer_feedback": ("a", "x", "q"),
    RANDOM: ("T_other", "x", "q"),
    "trace_only": ("T", "q"),
}
SELECTIONS = ("majority", "oracle")
"""These choose among the first pass's answers, and ask nothing new."""
CONDITIONS = (*LAYOUTS, *SELECTIONS)


class Arm(NamedTuple):
    condition: str
    n: int
    """How many of the first pass's traces or answers it is given."""

    @property
    def layout(self) -> str:
        if self.condition in SELECTIONS:
            return f"{self.n} × [x, q]"
        return f"[{', '.join(LAYOUTS[self.condition])}]"


def needs(condition: str) -> str | None:
    """What it takes from the first pass: "T", "T_other", the answers "a", or nothing."""
    return next((part for part in LAYOUTS.get(condition, ["a"]) if part not in ("x", "q")), None)


def arrange(condition: str, prompt: Prompt, block: str = "") -> list[dict[str, str]]:
    """`block` stands wherever the layout has something other than x and q."""
    parts = {"x": prompt.context, "q": prompt.question}
    return compose(*(parts.get(part, block) for part in LAYOUTS[condition]))

"""What a task stream holds, how an answer is checked, and what the evolver may see of a task."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from memarch.errors import UsageError
from memarch.text.genmem.bank import Edit

HIDDEN = "[answer]"


@dataclass(frozen=True)
class Experience:
    """An entry of the first bank."""

    id: str
    text: str
    description: str = ""


@dataclass(frozen=True)
class Task:
    query: str
    answer: str
    topic: str = ""
    """The id of the experience that it needs. A stream may bring new topics."""
    context: str = ""
    """Data for the executor alone."""
    feedback: str = ""
    """What the environment says once the task has been scored."""
    hint: str = ""
    """Training only: the support to write from the right entry. By default, the entry itself."""
    edit: Edit | None = None
    """Training only: what the feedback should do to the right entry."""


@dataclass(frozen=True)
class Stream:
    experiences: Sequence[Experience]
    train: Sequence[Task]
    blocks: Sequence[Sequence[Task]]
    probes: Sequence[Sequence[Task]]
    """The same queries before the first block and after each, with the answers of that time."""
    chance: float | None = None
    """The accuracy of guessing, where it is known."""

    def validate(self) -> None:
        self._validate_types()
        for name in ("experiences", "train", "blocks", "probes"):
            if not getattr(self, name):
                raise UsageError(f"the stream has nothing in {name}")
        if not all((*self.blocks, *self.probes)):
            raise UsageError("the stream has an empty block or an empty set of probes")
        ids = Counter(experience.id for experience in self.experiences)
        if (most := ids.most_common(1)[0])[1] > 1:
            raise UsageError(f"two experiences have the id {most[0]!r}")
        for experience in self.experiences:
            if not (experience.id and experience.text.strip()):
                raise UsageError(f"the experience {experience.id!r} needs an id and a text")
        seen = [*self.train, *(task for block in self.blocks for task in block)]
        for task in (*seen, *(task for probes in self.probes for task in probes)):
            if not (task.query.strip() and normalised(task.answer)):
                raise UsageError(f"the task {task.query!r} needs a query and an answer")
        for task in self.train:
            if task.topic not in ids:
                raise UsageError(
                    f"the training task {task.query!r} has the topic {task.topic!r}, "
                    "which is the id of no experience"
                )
        self._validate_probes(seen, set(ids))

    def _validate_types(self) -> None:
        """A plug-in builds its stream without a reader's checks."""
        _require_list("experiences", self.experiences, Experience)
        _require_list("train", self.train, Task)
        for name, lists in (("blocks", self.blocks), ("probes", self.probes)):
            if not isinstance(lists, Sequence):
                raise UsageError(f"the stream's {name} must be a list of lists of Task")
            for tasks in lists:
                _require_list(f"each item of {name}", tasks, Task)
        chance = self.chance
        if chance is not None and not (isinstance(chance, int | float) and 0 <= chance <= 1):
            raise UsageError(f"the stream's chance must be a share from 0 to 1, not {chance!r}")

    def _validate_probes(self, seen: list[Task], ids: set[str]) -> None:
        asked = {tuple((t.query, t.topic) for t in probes) for probes in self.probes}
        if len(self.probes) != len(self.blocks) + 1 or len(asked) > 1:
            raise UsageError("a stream needs the same probes before its first block and after each")
        repeats = Counter((normalised(task.query), task.context) for task in self.probes[0])
        (query, _), count = repeats.most_common(1)[0]
        if count > 1:
            raise UsageError(
                f"the probe {query!r} is given twice with the same context, "
                "which would make the intervals too narrow"
            )
        queries = {normalised(task.query) for task in seen}
        topics = (ids | {task.topic for task in seen}) - {""}
        for task in self.probes[0]:
            if normalised(task.query) in queries:
                raise UsageError(
                    f"the probe {task.query!r} is also a training or stream task; "
                    "probes must be held out"
                )
            if task.topic not in topics:
                raise UsageError(
                    f"the probe {task.query!r} has the topic {task.topic!r}, which no experience "
                    "or stream task has"
                )
        if not any(task.topic in ids for task in self.probes[0]):
            raise UsageError("no probe has the topic of an experience, so none can score a policy")


@dataclass(frozen=True)
class Trajectory:
    """All that the evolver is given. Make one with `observe`."""

    query: str
    response: str
    success: bool
    feedback: str

    @property
    def cue(self) -> str:
        """What the entry to write is found by."""
        return f"{self.query} {self.feedback}".strip()


def observe(task: Task, response: str, success: bool) -> Trajectory:
    # The query is left whole: a gap in a list of choices would point at the answer.
    hide = _mention(task.answer).sub
    response, feedback = (hide(HIDDEN, _composed(text)) for text in (response, task.feedback))
    return Trajectory(task.query, response, success, feedback)


def outdates(task: Task) -> bool:
    """Whether a training task follows another rule than the first bank's."""
    return task.edit is not None and task.edit.operation in ("insert", "revise")


def gives_away(text: str, answer: str) -> bool:
    return bool(_mention(answer).search(_composed(text)))


def is_right(response: str, answer: str, match: str) -> bool:
    if match == "exact":
        return normalised(response) == normalised(answer)
    # 5 is not in -5, 1.5 or 5,000.
    inside = r"(?<=[-−.])\d|(?<=\d,)\d"
    whole = rf"(?!{inside}){_mention(answer).pattern}(?!(?<=\d)[.,]\d)"
    return bool(re.search(whole, _composed(response), re.IGNORECASE))


def normalised(text: str) -> str:
    return " ".join(_composed(text).lower().split()).rstrip(".").strip("\"' ").rstrip(".")


def _require_list(where: str, items: object, kind: type) -> None:
    if not isinstance(items, Sequence) or not all(isinstance(item, kind) for item in items):
        raise UsageError(f"{where} must be a list of {kind.__name__}")
    owner = "a Task" if kind is Task else "an Experience"
    for name, value in (field for item in items for field in vars(item).items()):
        if not isinstance(value, Edit | None if name == "edit" else str):
            wanted = "an Edit or None" if name == "edit" else "text"
            raise UsageError(f"the {name} of {owner} in {where} must be {wanted}, not {value!r}")


def _composed(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _mention(answer: str) -> re.Pattern[str]:
    # \b would never match inside a script that is written without spaces.
    words = r"\s+".join(map(re.escape, normalised(answer).split()))
    return re.compile(rf"(?<![0-9a-z]){words}(?![0-9a-z])", re.IGNORECASE)

"""A JobSpec, which is a job's settings and nothing else, and what a kind of job supplies."""

import json
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from memarch.errors import UsageError, blaming, unknown
from memarch.results.records import Record
from memarch.results.settings import HOUSEKEEPING, Settings, changed, flatten, without
from memarch.sweep.settings import UnknownSetting, defaults_of, described, plain, typed
from memarch.training.forecast import Forecast

KINDS = {
    "layer": "memarch.sweep.kinds.layer:LayerJob",
    "pretrained": "memarch.sweep.kinds.pretrained:PretrainedJob",
    "trace_as_state": "memarch.sweep.kinds.trace_as_state:TraceAsStateJob",
    "evaluate": "memarch.sweep.kinds.evaluate:EvaluateJob",
    "genmem": "memarch.sweep.kinds.genmem:GenMemJob",
}
OnProgress = Callable[[float], None]
"""Takes the share of a job that is done."""


@dataclass(frozen=True)
class JobSpec:
    """Every setting of one job, defaults included. It does not say who asked for it."""

    kind: str
    encoded: str
    """The settings as JSON, so that they cannot change."""
    classes: tuple[type, ...] = ()
    """Layers and tasks that were given as objects, and not by a name or a file."""

    @staticmethod
    def of(kind: str, values: Mapping[str, Any], classes: Sequence[type] = ()) -> "JobSpec":
        """Fill in the defaults. Raises UsageError for anything that is wrong with the values."""
        try:
            with blaming("checking the settings"):
                return kind_of(kind)(plain(values), tuple(classes)).spec
        except UnknownSetting as error:
            task, axis = values.get("task"), error.key.removeprefix("task.")
            if isinstance(task, Mapping) and axis in (task.get("grid") or ()):
                raise UsageError(f"{axis} is an axis of the task: set task.grid.{axis}") from error
            others = [o for o in map(kind_of, KINDS) if error.key in _keys(o.schema)]
            if not others:
                raise
            key, ours, theirs = error.key.removesuffix(".name"), kind_of(kind), others[0]
            message = f"{key} does not apply to {ours.command}; it is for {theirs.command}"
            raise UsageError(message) from error

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.encoded)

    def open(self) -> "Job":
        return kind_of(self.kind)(self.settings, self.classes)


class Job(ABC):
    """A JobSpec made ready to run. The runner calls these methods in the order that they stand.

    `probe`, `check`, `forecast` and `execute` may each run in another process, on a job opened
    afresh from its spec. Only `planned` travels with it.
    """

    kind: ClassVar[str]
    command: ClassVar[str]
    schema: ClassVar[type]
    """A dataclass that extends RunSettings."""
    refusals: ClassVar[tuple[type[Exception], ...]] = ()
    """Errors of `execute` that a lone job ends on with one line, and no record."""
    isolated = False
    """Whether it runs a user's code, and so gets a process of its own even when it is alone."""
    rehearsed = False
    """Whether even `outline` runs a user's code, and so is tried in another process first."""
    auto_device = "auto"
    """What `device=auto` takes. The runner sets it, unless the job goes to another machine."""

    def __init__(self, values: Mapping[str, Any], classes: tuple[type, ...] = ()) -> None:
        """A subclass goes on to refuse bad settings. It opens no model and builds no layer."""
        self.settings: Any = typed(self.schema, values)
        self.settings.out = self.settings.out.absolute()
        self.classes = classes
        self.planned: dict[str, Any] = {}

    @cached_property
    def spec(self) -> JobSpec:
        return JobSpec(self.kind, json.dumps(plain(self.settings), default=_refuse), self.classes)

    @property
    def out(self) -> Path:
        return self.settings.out

    @property
    def config(self) -> dict[str, Any]:
        """What a record stores, and so what must hold no secret."""
        return {"kind": self.kind, **json.loads(self.spec.encoded, parse_constant=str)}

    @property
    def defaults(self) -> Settings:
        return dict(flatten(defaults_of(self.schema)))

    @property
    def name(self) -> str:
        """In lines of progress, followed by the `changes` that not all jobs share."""
        return f"{self.kind} seed={self.settings.seed}"

    @property
    def changes(self) -> Settings:
        return without(changed(dict(flatten(self.config)), self.defaults), (*HOUSEKEEPING, "seed"))

    def placed(self, device: str) -> str:
        """A device setting as a record names it."""
        return self.auto_device if device == "auto" else device

    def workers(self, per_gpu: int = 1) -> int:
        """How many such jobs this machine should run at once, if a GPU holds so many."""
        return 1

    def meet(self, jobs: Sequence["Job"]) -> None:  # noqa: B027
        """See the whole sweep, to note in `planned` any work that its jobs can share."""

    @property
    def probe_key(self) -> object:
        """Jobs with an equal key share one `probe`. None needs none."""
        return None

    def probe(self) -> list[list[float]]:
        """What the job's untrained model computes."""
        return []

    @abstractmethod
    def outline(self, behaviour: list[list[float]]) -> list[Record]:
        """The records that it will write, from `outline_record`. If they exist, the job is done."""

    def is_served_by(self, records: list[Record]) -> bool:
        """Whether stored records of its outline will do, though another job may have left them."""
        return True

    @property
    def check_key(self) -> object:
        """Jobs with an equal key share one `check`."""
        return self.spec

    def check(self, runs_here: bool) -> list[str]:
        """Return warnings. UsageError stops the sweep; any other error fails only this job."""
        return []

    @property
    def forecast_key(self) -> object:
        """Jobs with an equal key share one `forecast`. None has none."""
        return None

    def forecast(self, runs_here: bool) -> Forecast | str:
        """What to announce before it runs, or the status that it is bound to end with."""
        raise NotImplementedError

    @abstractmethod
    def execute(self, outline: list[Record], report: OnProgress) -> Iterable[Record]:
        """Each record of the outline with its rows, and with the device that ran in `columns`."""

    @classmethod  # noqa: B027
    def admit(cls, outlines: Mapping["Job", list[Record]]) -> None:
        """Before any job begins: raise UsageError if `conclude` would refuse their results."""

    @classmethod  # noqa: B027
    def conclude(cls, jobs: Mapping["Job", list[Record]]) -> None:
        """After the report is written: whatever else these jobs print or draw."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.spec.open, (), {"planned": self.planned}


def kind_of(name: str) -> type[Job]:
    if name not in KINDS:
        raise unknown("kind", name, KINDS)
    return pkgutil.resolve_name(KINDS[name])


def _refuse(value: object) -> None:
    raise UsageError(f"a setting must be a number, text or a list of them, and not {value!r}")


def _keys(schema: type) -> set[str]:
    keys = {key for key, *_ in described(schema)}
    return keys | {f"{key}.name" for key in keys & {"layer", "task"}}

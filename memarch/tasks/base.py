"""A task: its vocabulary, grid and episodes, and how a model is trained and scored on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from memarch.errors import UsageError, require_between
from memarch.layers.base import Memory
from memarch.layers.state import State
from memarch.model.backbone import Backbone
from memarch.model.embedding import Vocabulary
from memarch.tasks.answering import answer_loss
from memarch.tasks.episode import Capacity, Cell, Draw, Episode, Part, Pass
from memarch.tasks.scale import Scale

Objective = Callable[[Episode], Tensor]
"""The loss to minimise on an episode."""


class Trainer(Protocol):
    """What `Task.adapt` can do with a model, under the job's own training settings."""

    @property
    def seed(self) -> int: ...

    def train(
        self, model: Backbone, task: "Task", steps: int, seed: int, loss: Objective | None = None
    ) -> bool:
        """Train in place. False if it diverged."""

    def validate(self, model: Backbone, task: "Task") -> float: ...


class Adapted(NamedTuple):
    """The model and the task to score a cell with."""

    model: Backbone
    task: "Task"
    columns: Mapping[str, Any] = {}
    diverged: str | None = None
    """The reason, if the model cannot be scored."""


def internal(default: Any, names_checkpoint: bool = True) -> Any:
    """A field that `for_cell` or `rungs` fills in, and that is not a `task.*` setting."""
    return field(default=default, repr=names_checkpoint, metadata={"internal": True})


@dataclass(frozen=True, kw_only=True)
class Task:
    """A frozen dataclass whose fields are its `task.*` settings.

    A subclass writes `vocabulary`, `axes` and `episode`. It then trains on its default grid.
    """

    formats: ClassVar[Sequence[str]] = ("events",)
    """The default first. Given both, positions are (kind, key symbols..., value) to be spelled."""
    backbone: ClassVar[Mapping[str, Any]] = {}
    """The `model.*` settings that this task needs where the user sets none."""
    recipe: ClassVar[Mapping[str, Any]] = {}
    """Likewise the `train.*` settings."""
    decodes: ClassVar[bool] = False
    """Whether episodes have both positions and queries, and so need the decoder."""
    scoring_axes: ClassVar[Sequence[str]] = ()
    """Axes along which the episodes stay the same."""
    pass_axes: ClassVar[Sequence[str]] = ()
    """Cells that differ only along these are scored together, by `one_pass`."""
    episodes: ClassVar[int] = 128
    """Test episodes in each cell, unless `score.episodes` is given."""

    phases: int = 1
    """Batches cycle through this many values of `Draw.phase`, to vary a stream's length."""

    def __post_init__(self) -> None:
        require_between(1, 2**12, **self.named("phases"))

    @classmethod
    def for_budget(cls, scale: Scale, given: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults that follow the budget, under dotted keys. `given` has the user's `task.*`."""
        return {}

    def vocabulary(self) -> Vocabulary:
        raise NotImplementedError

    def axes(self) -> dict[str, list[Any]]:
        """The default scoring grid."""
        raise NotImplementedError

    def episode(self, draw: Draw, batch: int, cell: Cell) -> Episode:
        raise NotImplementedError

    def one_pass(self, draw: Draw, batch: int, cells: Sequence[Cell]) -> Pass:
        """A cell's part must be the same whichever other cells there are."""
        episode = self.episode(draw, batch, *cells)
        return Pass(episode, [Part(episode)])

    def rungs(self) -> Sequence["Task"]:
        """Easier tasks with the same vocabulary, which training climbs through to this one."""
        return ()

    def training_cell(self, draw: Draw) -> Cell:
        return {axis: draw.host.choice(values) for axis, values in self.axes().items()}

    def hardest_cell(self) -> Cell:
        """The far corner of the training range. `size` is fitted to its streams."""
        return {axis: values[-1] for axis, values in self.axes().items()}

    def length(self, cell: Cell) -> int:
        """The longest stream of this cell, over all phases."""
        episode = self.episode(Draw("length", phase=self.phases - 1), 1, cell)
        return sum(piece.shape[1] for piece in episode.pieces())

    def queries_per_episode(self) -> int:
        """For estimating memory before any episode is generated; 0 if unknown."""
        return 0

    def check_cell(self, cell: Cell) -> None:
        """Raise ValueError for a cell that cannot be generated."""

    def check_grid(self, cells: Sequence[Cell]) -> None:
        """Raise ValueError unless the task can be trained, and then scored on these cells."""
        for cell in cells:
            self.check_cell(cell)
        try:
            self.check_cell(self.hardest_cell())
        except ValueError as error:
            raise UsageError(f"in the training range, {error}") from error

    def check_model(self, model: Backbone) -> None:
        """Raise UsageError, before any training, for a model that `adapt` could not use."""

    def why_not_applicable(self, layer: type[Memory]) -> str | None:
        return (
            "the task has no form for offline memories" if layer.card.update == "offline" else None
        )

    def training_episode(
        self, split: str, seed: int, index: int, batch: int, device: torch.device
    ) -> Episode:
        """Batch number `index` of a split, from the training range."""
        draw = Draw(split, seed, index, phase=index % self.phases, device=device)
        return self.episode(draw, batch, self.training_cell(draw))

    def training_loss(self, model: Backbone, episode: Episode) -> Tensor:
        return answer_loss(model, episode)

    def prepare_model(self, model: Backbone) -> None:
        """Called before a model is measured, trained or validated."""

    def adapt(self, model: Backbone, choice: Cell, trainer: Trainer) -> Adapted:
        """What to score in place of the trained model, which must be left as it is.

        `choice` holds values of the `scoring_axes`. All cells with those values share the result.
        """
        return Adapted(model, self)

    def cross_boundary(self, state: State, cell: Cell) -> tuple[State, int | None]:
        """The state that the queries read, and the bytes that crossed if the task counts them."""
        return state, None

    def extrapolated(self, cell: Cell) -> bool:
        limits = self.hardest_cell().items()
        return any(not isinstance(most, str) and cell.get(a, most) > most for a, most in limits)

    def for_cell(self, cell: Cell, seed: int) -> "Task":
        """The task to train on for this cell. Each distinct one gets a model of its own."""
        return self

    def solve(self, episode: Episode) -> Tensor:
        """The answers, found from what a model is shown and nothing else."""
        raise NotImplementedError

    def chance(self) -> float:
        return 1 / self.vocabulary().answers

    def controls(self, episode: Episode, capacity: Capacity) -> dict[str, Tensor]:
        """The expected score of each answer, `[batch, asked]`, under each simple strategy."""
        return {}

    def diagnose(self, episode: Episode, guesses: Tensor) -> dict[str, Tensor]:
        """Further columns, as `[batch, asked]` figures to average: kinds of error, for example."""
        return {}

    def annotations(self, cell: Cell) -> dict[str, float]:
        """Further columns that follow from the cell alone, such as an exact bound."""
        return {}

    def headline(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Further columns that sum up all the scored rows of a job."""
        return {}

    def data_digest(self) -> str:
        """Of any file that episodes are made from."""
        return ""

    def offline(self) -> "OfflineTask | None":
        """The same question for memories that the stream cannot write, if it has one."""
        return None

    def spelled(self, format: str) -> bool:
        """Whether the events reach the model as key tokens, then a value token."""
        return format == "tokens" and "events" in self.formats

    def event_tokens(self) -> int:
        stream = self.episode(Draw("fields"), 1, self.hardest_cell()).stream
        assert stream is not None
        return stream.shape[-1] - 1

    def named(self, *fields: str) -> dict[str, Any]:
        """Fields under their config keys, for error messages."""
        return {f"task.{name}": getattr(self, name) for name in fields}


@dataclass(frozen=True, kw_only=True)
class OfflineTask(Task):
    """A fixed table to learn by training or indexing. There is no stream."""

    def length(self, cell: Cell) -> int:
        return 0

    def offline(self) -> "OfflineTask":
        return self

    def table(self, device: torch.device) -> Episode:
        """Every fact once, as the queries of a single episode."""
        raise NotImplementedError

    def check_grid(self, cells: Sequence[Cell]) -> None:
        for cell in cells:  # each cell has its own table, so there is no training range
            self.check_cell(cell)

    def why_not_applicable(self, layer: type[Memory]) -> str | None:
        update = layer.card.update
        return None if update == "offline" else f"the task has no form for {update} memories"

    def prepare_model(self, model: Backbone) -> None:
        table = self.table(model.device)
        assert table.queries is not None
        model.build_index(table.queries[0], table.answers[0])

"""What a layer's job trains and scores: one layer, task, budget and seed, and a grid."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from memarch.layers.base import Memory
from memarch.layers.parts import favouring_each, parts_of
from memarch.layers.registry import build
from memarch.model.backbone import Backbone
from memarch.model.settings import BackboneSettings
from memarch.tasks.base import Task
from memarch.tasks.episode import Cell, derive_seed
from memarch.training.generators import seed_generators
from memarch.training.settings import ScoreSettings, SearchSettings, TrainSettings

Shape = Mapping[str, Any]
"""Constructor options that override the layer's own, to spend a budget another way."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    layer: type[Memory]
    task: Task
    size: int | None = None
    """Fixed by the user; otherwise fitted to the budget."""
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: Sequence[Shape] = ()
    format: str = "events"
    budget: int | None = None
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The axes that differ from the task's default grid."""
    seed: int = 0
    backend: str = "auto"
    state_dtype: str = "float32"
    model: BackboneSettings = field(default_factory=BackboneSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    score: ScoreSettings = field(default_factory=ScoreSettings)

    @property
    def offline(self) -> bool:
        return self.layer.card.update == "offline"

    @property
    def layer_task(self) -> Task:
        """The task as this layer gets it: an offline memory gets a table in place of a stream."""
        return (self.task.offline() if self.offline else None) or self.task

    @property
    def completed_model(self) -> BackboneSettings:
        """The backbone's settings, with the task's and the format's defaults filled in."""
        defaults = {"layers": 1, "conv": 0, "mlp": False, "position": "none"}
        if self.format == "tokens":  # the convolution spans one event
            conv = self.task.event_tokens() if self.task.spelled(self.format) else 4
            defaults |= {"layers": 2, "conv": conv}
        chosen = {name: value for name, value in vars(self.model).items() if value is not None}
        return BackboneSettings(**{**defaults, **self.task.backbone, **chosen})

    def why_not_applicable(self) -> str | None:
        unfit = _unfit_format(self.layer, self.options, self.format)
        return unfit or self.layer_task.why_not_applicable(self.layer)

    def cells(self) -> list[Cell]:
        axes = {**self.layer_task.axes(), **self.grid}
        return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]

    def cells_by_task(self) -> dict[Task, list[Cell]]:
        """Each task that needs a model trained on it, with the cells that it answers."""
        task, groups = self.layer_task, dict[Task, list[Cell]]()
        for cell in self.cells():
            groups.setdefault(task.for_cell(cell, self.seed), []).append(cell)
        return groups

    def candidate_shapes(self) -> list[Shape]:
        others = self.shapes if self.search.shapes else ()
        if (parts := parts_of(self.layer, self.options)) and others == self.layer.card.shapes:
            others = favouring_each(len(parts))  # the card's shapes assume two parts
        return [{}, *(s for s in others if {**self.options, **s} != self.options)]

    def build_model(
        self, size: int, shape: Shape, backend: str | None = None, restart: int = 0
    ) -> Backbone:
        """A fresh model, on the CPU unless the layer needs a GPU. Reseeds the global generators."""

        def make_memory() -> Memory:
            return build(
                self.layer,
                self.model.d_model,
                size,
                backend or self.backend,
                state_dtype=self.state_dtype,
                **{**self.options, **shape},
            )

        seed_generators(derive_seed("weights", self.seed, *[restart] * bool(restart)))
        spelled, next_token = self.task.spelled(self.format), self.train.next_token
        model = Backbone(
            make_memory,
            self.task.vocabulary(),
            self.completed_model,
            spelled=spelled,
            decodes=self.task.decodes,
            next_token=0.1 * spelled if next_token is None else next_token,
            next_latent=self.train.next_latent,
        )
        return model.cuda() if self.layer.needs_gpu and torch.cuda.is_available() else model


def _unfit_format(layer: type[Memory], options: Shape, format: str) -> str | None:
    if format not in layer.card.formats:
        return f"the layer needs format={' or '.join(layer.card.formats)}"
    for part in parts_of(layer, options):
        if reason := _unfit_format(part.layer, part.options, format):
            return reason.replace("the layer", f"its part {part.name}")
    return None

"""Fitting a language model's layer to a budget, as the protocol fits any other."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from memarch.errors import UsageError
from memarch.hf.options import Options, as_arguments, as_data
from memarch.layers import registry
from memarch.model.embedding import Vocabulary
from memarch.tasks.base import Task
from memarch.tasks.episode import Cell, Draw, Episode
from memarch.training.budget import Infeasible, fit_size, forget_fits
from memarch.training.generators import keeping_random_state
from memarch.training.setup import Setup
from memarch.training.sharing import divided

if TYPE_CHECKING:
    from memarch.hf.config import MemarchConfig


@dataclass(frozen=True, kw_only=True)
class RandomText(Task):
    """A stream to measure a state on. Nothing is asked about it."""

    formats = ("tokens",)

    symbols: int
    tokens: int

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.symbols, self.symbols)

    def axes(self) -> dict[str, list[Any]]:
        return {}

    def episode(self, draw: Draw, batch: int, cell: Cell) -> Episode:
        stream = draw.integers(self.symbols, batch, self.tokens, 1)
        return Episode(stream, None, stream[:, :0, 0])


def fitted(config: "MemarchConfig") -> tuple[int, Options]:
    """The largest size within the budget, and the options with the sizes of a hybrid's parts."""
    layer = registry.layer_class(config.layer)
    setup = Setup(
        layer=layer,
        task=RandomText(symbols=config.vocab_size, tokens=config.budget_tokens),
        options=as_arguments(layer, config.layer_options),
        format="tokens",
        budget=config.budget,
        state_dtype=config.state_dtype,
        model=replace(config.backbone_settings(), mlp=False),  # an MLP holds no state
    )
    forget_fits()  # a global that the class reads may have changed
    try:
        with keeping_random_state(), torch.device("cpu"):
            shape = divided(setup, setup.task, {})
            size = fit_size(setup, setup.task, shape).size
    except Infeasible as refusal:
        raise UsageError(f"{config.layer} does not fit: {refusal}") from refusal
    return size, config.layer_options | as_data(shape)

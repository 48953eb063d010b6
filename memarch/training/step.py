"""One optimiser step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from memarch.model.backbone import Backbone
from memarch.tasks.base import Objective
from memarch.tasks.episode import Episode
from memarch.training.muon import is_map, muon
from memarch.training.settings import TrainSettings

WARM_UP = 0.1
GRADIENT_NORM = 1.0
BETA2 = {"adamw": 0.999, "muon": 0.95}
"""Beside Muon, a long memory of the first rungs' gradients would stall the gates on later ones."""


def one_cycle(step: int, steps: int, decay: str = "cosine") -> float:
    """The share of the peak learning rate: a linear rise, then a fall to zero."""
    rise = max(1, round(WARM_UP * steps))
    if step < rise:
        return (step + 1) / rise
    done = (step + 1 - rise) / (steps + 1 - rise)
    return (1 + math.cos(math.pi * done)) / 2 if decay == "cosine" else (1 - done) ** 2


class Stepper:
    """AdamW or Muon, with clipped gradients. Nothing in a step reads a tensor on the host.

    It calls the functional AdamW: the optimiser class costs 2 s of imports and 5% of a small step.
    """

    def __init__(
        self, model: Backbone, settings: TrainSettings, device: torch.device, objective: Objective
    ) -> None:
        self.model, self.settings, self.objective = model, settings, objective
        trainable = (p for p in model.parameters() if p.requires_grad)
        self.parameters = sorted(trainable, key=lambda p: p.ndim <= 1)
        self.rate = torch.zeros((), device=device)
        self.moments = [
            {"step": self.rate.clone(), "exp_avg": zeros, "exp_avg_sq": zeros.clone()}
            for zeros in map(torch.zeros_like, self.parameters)
        ]
        # The fused kernel needs each gradient laid out like its parameter, and shared with none.
        self.gradients = [torch.empty_like(p) for p in self.parameters]

    def begin(self) -> None:
        """Before steps that follow other use of the model."""
        self.model.train()

    def __call__(self, episode: Episode, rate: float) -> Tensor:
        self.rate.fill_(rate)
        return self.update(episode)

    def update(self, episode: Episode) -> Tensor:
        loss = self.objective(episode)
        found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        self._descend(found)
        return loss.detach()

    @torch.no_grad()
    def _descend(self, found: Sequence[Tensor]) -> None:
        gradients = {n: self.gradients[n] for n, each in enumerate(found) if each is not None}
        torch._foreach_copy_([*gradients.values()], [found[index] for index in gradients])
        norm = torch.stack(torch._foreach_norm([*gradients.values()])).norm()
        torch._foreach_div_([*gradients.values()], (norm / GRADIENT_NORM).clamp_min(1))
        if self.settings.optimizer == "muon":
            maps = [index for index in gradients if is_map(self.parameters[index])]
            muon(
                [self.parameters[i] for i in maps],
                [gradients.pop(i) for i in maps],
                [self.moments[i]["exp_avg"] for i in maps],
                self.rate,
                self.settings.weight_decay,
            )
        for is_matrix in (True, False):
            group = [i for i in gradients if (self.parameters[i].ndim > 1) == is_matrix]
            adamw(
                [self.parameters[i] for i in group],
                [gradients[i] for i in group],
                [self.moments[i]["exp_avg"] for i in group],
                [self.moments[i]["exp_avg_sq"] for i in group],
                [],
                [self.moments[i]["step"] for i in group],
                fused=True,
                capturable=self.rate.is_cuda,
                lr=self.rate,
                weight_decay=self.settings.weight_decay * is_matrix,
                beta1=0.9,
                beta2=BETA2[self.settings.optimizer],
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )

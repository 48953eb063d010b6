"""The optimiser, and supervised training on pools of examples."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from random import Random
from statistics import median
from typing import TypeVar

import torch

from memarch.errors import UsageError
from memarch.text.genmem.batching import in_batches
from memarch.text.genmem.examples import Pools
from memarch.text.genmem.policy import PolicyModel, Segment
from memarch.text.genmem.settings import AlignSettings, MidSettings

Item = TypeVar("Item")
Curves = dict[str, list[tuple[int, float]]]
WARM_UP, COOL_DOWN = 0.05, 0.4
SORTED_TOGETHER = 3
SLOWEST = 0.05

log = logging.getLogger(__name__)


class Optimiser:
    """Adam, with longer steps for the address tokens, which start from nothing.

    Weights that are smaller than most take shorter steps. T5's query matrices are a tenth the size
    of its others, and a rate that suits those would overwrite them.
    """

    def __init__(self, policy: PolicyModel, token_lr_scale: float, stage: str) -> None:
        fixed = set(map(id, policy.token_matrices))
        body = [w.requires_grad_() for w in policy.network.parameters() if id(w) not in fixed]
        sizes = {w: w.detach().square().mean().sqrt().item() for w in body}
        usual = median(size for w, size in sizes.items() if w.ndim > 1)
        groups = [{"params": [w], "scale": min(max(sizes[w] / usual, SLOWEST), 1)} for w in body]
        groups.append({"params": policy.code_rows, "scale": token_lr_scale})
        self.weights, self.stage = [*body, *policy.code_rows], stage
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)

    def step(self, lr: float) -> None:
        if not torch.nn.utils.clip_grad_norm_(self.weights, 1.0).isfinite():
            raise UsageError(f"training diverged; lower {self.stage}.lr")
        for group in self.adam.param_groups:
            group["lr"] = lr * group["scale"]
        self.adam.step()
        self.adam.zero_grad()


def fit(
    policy: PolicyModel,
    pools: Pools,
    settings: AlignSettings | MidSettings,
    optimiser: Optimiser,
    seed: int,
) -> Curves:
    """`settings.mix` has a share for each pool. A batch is from one, to spare padding."""
    random = Random(seed)
    shares = {name: s for name, s in zip(pools, settings.mix, strict=True) if s and pools[name]}
    if not shares:
        raise UsageError(f"{optimiser.stage}.mix gives no share to anything that the stream has")
    examples = {name: batches(pools[name], settings.batch, random) for name in shares}
    curves: Curves = {name: [] for name in shares}
    for step in range(1, settings.steps + 1):
        name = min(shares, key=lambda name: (len(curves[name]) + 0.5) / shares[name])
        loss = -torch.cat(policy.log_probs(next(examples[name]))).mean()
        loss.backward()
        left = settings.steps - step + 1
        ramp = min(step / (WARM_UP * settings.steps), left / (COOL_DOWN * settings.steps), 1)
        optimiser.step(settings.lr * ramp)
        curves[name].append((step, round(loss.item(), 4)))
        if step % 20 == 0:
            losses = ", ".join(f"{n} {curve[-1][1]:.2f}" for n, curve in curves.items() if curve)
            log.info("%s %d/%d, loss: %s", optimiser.stage, step, settings.steps, losses)
    return curves


def batches(pool: Sequence[list[Segment]], size: int, random: Random) -> Iterator[list[Segment]]:
    """A few are drawn at once and sorted by length, so that little of each is padding."""
    examples = ((len(own[0].prompt), one) for own in endless(pool, random) for one in own)
    while True:
        drawn = sorted(islice(examples, SORTED_TOGETHER * size), key=itemgetter(0))
        yield from random.sample(in_batches([one for _, one in drawn], size), SORTED_TOGETHER)


def endless(items: Sequence[Item], random: Random) -> Iterator[Item]:
    """Every item once before any comes again."""
    while True:
        yield from random.sample(items, len(items))

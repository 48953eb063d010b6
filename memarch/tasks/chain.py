"""Integration: follow a chain of facts that lie scattered through the stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from memarch.errors import UsageError, require_between
from memarch.model.embedding import Vocabulary
from memarch.tasks.episode import Capacity, Cell, Draw, Episode
from memarch.tasks.events import BLANK, FACT, FILLER, MARKERS, QUERY, each_in_turn
from memarch.tasks.lengths import PaddedTask
from memarch.tasks.ramp import doublings


@dataclass(frozen=True, kw_only=True)
class Chain(PaddedTask):
    """Each of N + I chains is `links` facts "a leads to b", through one entity of each level.

    A query names an entity `hops` links from its chain's end, and asks for that end. The facts
    come in shuffled order among `delay` filler events. A layer reads once, so give the backbone
    as many layers as there are links.
    """

    backbone: ClassVar = {"layers": 2}
    recipe: ClassVar = {"steps": 1000, "lr": 0.003}  # at 0.01, most runs never find the second hop
    scoring_axes = ("hops",)

    facts: int = 4
    """The base number of chains."""
    links: int = 2
    entities: int = 16
    """At each level."""
    queries: int = 16
    train_delay: int = 32
    train_interference: int = 8
    phases: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(1, 2**12, **self.named("facts", "links", "entities", "queries"))

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(MARKERS + (self.links + 1) * self.entities, self.entities, MARKERS)

    def axes(self) -> dict[str, list[Any]]:
        return {"hops": list(range(1, self.links + 1)), "delay": [16], "interference": [0, 4, 8]}

    def queries_per_episode(self) -> int:
        return self.queries

    def hardest_cell(self) -> Cell:
        return {
            "hops": self.links,
            "delay": self.train_delay,
            "interference": self.train_interference,
        }

    def training_cell(self, draw: Draw) -> Cell:
        """No `hops`: a batch asks from every level, because short questions speed up learning."""
        interference = draw.host.randint(0, self.train_interference)
        return {"delay": draw.log_uniform(self.train_delay), "interference": interference}

    def length(self, cell: Cell) -> int:
        return self.links * (self.facts + cell["interference"]) + cell["delay"] + self.phases - 1

    def rungs(self) -> Sequence["Chain"]:
        top = self.facts + self.train_interference
        return [
            replace(
                self,
                facts=min(self.facts, load),
                train_interference=max(0, load - self.facts),
                train_delay=self.train_delay * load // top,
                padded_to=self.training_lengths,
            )
            for load in doublings(top)
        ]

    def check_cell(self, cell: Cell) -> None:
        require_between(0, 2**16, delay=cell["delay"], interference=cell["interference"])
        require_between(1, self.links, hops=cell["hops"])
        if (count := self.facts + cell["interference"]) >= self.entities:
            raise UsageError(f"more facts than keys: {count} chains need task.entities > {count}")

    def episode(self, draw: Draw, batch: int, cell: Cell) -> Episode:
        count, noise = self.facts + cell["interference"], draw.phase + cell["delay"]
        first = MARKERS + self.entities * torch.arange(self.links + 1, device=draw.device)
        symbols = first[:, None] + draw.permutation(batch, self.links + 1, self.entities)
        chains, rows = symbols[..., :count], torch.arange(batch, device=draw.device)[:, None]

        level = draw.integers(self.links, batch, noise)
        unused = symbols[rows, level, count + draw.integers(self.entities - count, batch, noise)]
        anywhere = symbols[rows, level + 1, draw.integers(self.entities, batch, noise)]
        facts = _events(FACT, chains[:, :-1].flatten(1), chains[:, 1:].flatten(1))
        events = torch.cat([facts, _events(FILLER, unused, anywhere)], 1)

        asked = each_in_turn(draw, batch, count, self.queries)
        level = draw.integers(self.links, *asked.shape)
        if "hops" in cell:
            level.fill_(self.links - cell["hops"])
        return Episode(
            stream=events[rows, draw.permutation(*events.shape[:2])],
            queries=_events(QUERY, chains[rows, level, asked], torch.full_like(asked, BLANK)),
            answers=chains[rows, -1, asked] - first[-1],
            notes={"ends": chains[:, -1]},
        )

    def solve(self, episode: Episode) -> Tensor:
        assert episode.stream is not None and episode.queries is not None
        answers = []
        for events, queries in zip(episode.stream.tolist(), episode.queries.tolist(), strict=True):
            leads_to = {source: target for _, source, target in events}
            for _, entity, _ in queries:
                while entity in leads_to:
                    entity = leads_to[entity]
                answers.append(entity - MARKERS - self.links * self.entities)
        return episode.answers.new_tensor(answers).view_as(episode.answers)

    def controls(self, episode: Episode, capacity: Capacity) -> dict[str, Tensor]:
        share = 1 / episode.notes["ends"].shape[1]
        return {"guess_stored": torch.full_like(episode.answers, share, dtype=torch.float32)}


def _events(kind: int, sources: Tensor, targets: Tensor) -> Tensor:
    return torch.stack([torch.full_like(sources, kind), sources, targets], -1)

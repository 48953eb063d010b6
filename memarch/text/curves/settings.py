"""What a job of `+experiment=pretrained` is. Importing this loads no model library."""

import json
from dataclasses import dataclass, field
from typing import Any

from memarch.text.curves.task import Episode, TextRecall
from memarch.text.models import ModelSettings

FULL = "full_cache"
PRESSES = {
    "streaming_llm": "StreamingLLMPress",
    "keydiff": "KeyDiffPress",
    "knorm": "KnormPress",
    "snapkv": "SnapKVPress",
    "tova": "TOVAPress",
    "expected_attention": "ExpectedAttentionPress",
    "random": "RandomPress",
}
"""kvpress policies that really shrink the cache, equally in each layer, and download nothing."""


@dataclass(frozen=True)
class Policy:
    name: str
    budget: int | None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return json.dumps([self.name, self.budget, self.options], sort_keys=True)


@dataclass(frozen=True)
class Trial:
    """What jobs share if they differ only in policy and budget: each context is read once."""

    model: ModelSettings
    task: TextRecall
    delay: list[int]
    interference: list[int]
    episodes: int
    seed: int
    threads: int

    def cells(self) -> list[tuple[int, int]]:
        return [(delay, load) for delay in self.delay for load in self.interference]

    def episodes_at(self, *cell: int) -> list[Episode]:
        return [self.task.episode(self.seed, number, *cell) for number in range(self.episodes)]

"""The settings of the trainer, the search and the scorer, with their defaults."""

from dataclasses import dataclass, field

from memarch.errors import UsageError, require_at_least, require_between, unknown

CHOICES = {"optimizer": ("adamw", "muon"), "decay": ("cosine", "quadratic")}


@dataclass
class TrainSettings:
    steps: int = 300
    batch: int = 32
    lr: float = 0.01
    decay: str = "cosine"
    """How the rate falls after its warm-up."""
    weight_decay: float = 0.01
    optimizer: str = "adamw"
    """`muon` trains the matrices with Muon, and the rest with AdamW."""
    next_token: float | None = None
    """The weight of the next-token loss. None is 0.1 for events spelled as tokens, and else 0."""
    next_latent: float = 0.0
    """The weight of next-latent prediction on the stream."""
    examples: int | None = None
    """Cycle through this many training episodes. None draws fresh ones at every step."""
    ramp: bool = True
    """Climb to the task's load from a light one, if it has a load."""
    cuda_graph: bool = True
    """On a GPU, replay each step that allows it from a CUDA graph."""
    checkpoint_seconds: float = 60.0

    def __post_init__(self) -> None:
        require_at_least(0, **{"train.steps": self.steps, "train.weight_decay": self.weight_decay})
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(f"train.{name}", getattr(self, name), choices)
        require_between(1, 2**20, **{"train.batch": self.batch})
        require_at_least(0, **{"train.next_token": self.next_token or 0})
        require_at_least(0, **{"train.next_latent": self.next_latent})
        if self.examples is not None:
            require_at_least(self.batch, **{"train.examples": self.examples})
        _require_rate("train.lr", self.lr)


@dataclass
class SearchSettings:
    lr: list[float] = field(default_factory=list)
    """Learning rates to try in place of `train.lr`."""
    shapes: bool = False
    """Also try each of `layer.shapes`."""
    pilot: int = 0
    """Choose on runs of this many steps, which all seeds share. 0 trains each candidate in full."""

    def __post_init__(self) -> None:
        require_at_least(0, **{"search.pilot": self.pilot})
        for rate in self.lr:
            _require_rate("search.lr", rate)


@dataclass
class ScoreSettings:
    episodes: int | None = None
    """Test episodes in each cell, rounded up to whole batches. None takes the task's number."""

    def __post_init__(self) -> None:
        if self.episodes is not None:
            require_between(1, 2**20, **{"score.episodes": self.episodes})


def _require_rate(name: str, rate: float) -> None:
    if not 0 < rate < float("inf"):
        raise UsageError(f"{name} must be positive and finite, got {rate}")

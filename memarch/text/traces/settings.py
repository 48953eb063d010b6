"""The settings that `memarch evaluate` and `memarch trace-as-state` share, and the latter's own."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from memarch.errors import UsageError, require_at_least, unknown
from memarch.text.models import ModelSettings, named_as
from memarch.text.problems import Difficulty
from memarch.text.problems.generation import TASKS
from memarch.text.traces.conditions import APPEND, CONDITIONS, STATE, Arm, needs
from memarch.text.traces.sources import TraceSettings

TASK, PROBLEMS, LENGTH = "multi_key", 80, 160
"""What a 135M model can partly do, in a quarter of an hour on two cores."""


@dataclass
class ScoringSettings:
    file: Path | None = None
    """A benchmark's records, or your own with a context, a question and an answer, as JSONL, a
    JSON array or Parquet."""
    model: ModelSettings = field(default_factory=lambda: ModelSettings(batch=16))
    length: list[int] = field(default_factory=list)
    """Sorts the records into bins of up to so many tokens, and leaves out the longer ones."""
    problems: int | None = None
    """Score only the first so many records of each set and bin."""
    repeats: int = 1
    """Replies to each prompt."""
    temperature: float = 0.0
    max_tokens: int | None = None
    """The longest reply, reasoning included. By default the benchmark's own limit, if its score
    depends on one; otherwise 4096, or less where the model's context is too short."""
    metric: str | None = None
    """The metric that is ranked; by default the set's first, or judge. All are reported."""
    seed: int = 0
    cache: Path | None = None
    """The folder of cached replies; by default OUT/cache."""
    judge: ModelSettings | None = None
    judge_tokens: int = 512
    """The longest reply of the judge, a model that marks free-text answers."""


@dataclass
class ExperimentSettings(ScoringSettings):
    length: list[int] = field(default_factory=list)
    """Tokens of context and question; 160 by default. For a file, the upper ends of bins."""
    problems: int | None = None
    """For each task and length; 80 by default. For a file, the first so many; all by default."""
    temperature: float = 0.3
    max_tokens: int | None = None
    """The longest reply, reasoning included. Each task's default leaves no room for reasoning."""
    task: list[str] = field(default_factory=list)
    """Generated tasks: needle, multi_key, multi_value, variable_tracking, graphwalks_bfs,
    graphwalks_parents, mrcr. With neither task nor file: multi_key."""
    conditions: list[str] = field(default_factory=lambda: list(CONDITIONS))
    """majority votes on each element of a set, or else on a whole text."""
    curve: bool = True
    """Also run trace_as_state and trace_append with every smaller number of traces."""
    traces: TraceSettings = field(default_factory=lambda: TraceSettings(count=3))
    difficulty: Difficulty = field(default_factory=Difficulty)

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(self.task)) or ([] if self.file else [TASK])

    @property
    def lengths(self) -> list[int]:
        return sorted(set(self.length)) or ([] if self.file else [LENGTH])

    @property
    def arms(self) -> list[Arm]:
        """Each condition with all the traces, then the rest of the trace-count curve."""
        count, chosen = self.traces.count, [c for c in CONDITIONS if c in self.conditions]
        curves = [name for name in chosen if name in (STATE, APPEND) and self.curve]
        whole = [Arm(name, count if needs(name) else 0) for name in chosen]
        return whole + [Arm(name, fewer) for name in curves for fewer in range(1, count)]

    def validate(self) -> None:
        if not self.conditions:
            raise UsageError(f"conditions is empty; choose from {', '.join(CONDITIONS)}")
        if wrong := [name for name in self.conditions if name not in CONDITIONS]:
            raise unknown("condition", wrong[0], CONDITIONS)
        if wrong := [name for name in self.task if name not in TASKS]:
            raise unknown("task", wrong[0], TASKS)
        if self.task and self.file:
            raise UsageError("give task or file, not both; two runs can share one out")
        counts = {name: getattr(self, name) for name in ("problems", "repeats", "max_tokens")}
        require_at_least(1, **{name: n for name, n in counts.items() if n is not None})
        require_at_least(1, length=min(self.length, default=1), judge_tokens=self.judge_tokens)
        require_at_least(0, temperature=self.temperature, seed=self.seed)
        if math.isinf(self.temperature):
            raise UsageError("temperature must be finite")
        self.traces.validate(self.temperature if any(map(needs, self.conditions)) else 1)
        self.model.validate()
        if self.judge:
            with named_as("judge"):
                self.judge.validate()
        self.difficulty.validate()
        read = {name for task in self.tasks for name in TASKS[task].settings}
        for name, value in vars(self.difficulty).items():
            if name not in read and value != getattr(Difficulty, name):
                users = " and ".join(task for task in TASKS if name in TASKS[task].settings)
                raise UsageError(f"difficulty.{name} would change nothing here; it is for {users}")

"""The settings of `memarch genmem`."""

import math
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from memarch.errors import UsageError, require_at_least, require_between, unknown
from memarch.text.genmem.addresses import AddressSpace
from memarch.text.models import ModelSettings, named_as

SMALL_MODEL = "google/flan-t5-small"
ABLATIONS = ("frozen_bank", "greedy", "no_rl", "reranked")
BASELINES = ("tfidf", "embedding", "frozen_keys", "labelled_keys")
METHODS = ("genmem", *ABLATIONS, *BASELINES, "no_memory")
ROLES = ("executor", "retriever", "evolver")
MAPPINGS = ("query", "trajectory", "experience", "to_experience", "to_description")
TRACE_STEPS = ("read_address", "rewrite", "write_address", "edit")
LEAST = {
    0: "align.steps mid.steps rl.steps rl.kl rl.partial",
    1: "threads stream.blocks stream.block_tasks stream.probes codebook.iterations "
    "codebook.restarts policy.token_lr_scale align.batch mid.batch rl.contexts rl.updates "
    "loop.answer_tokens loop.text_tokens loop.entry_characters",
    2: "stream.topics rl.group",
    5: "loop.candidates",
}
SHARES = "stream.drift stream.reworded codebook.weight mid.wrong_entries rl.clip loop.doubt"


@dataclass
class StreamSettings:
    file: Path | None = None
    """Your own stream, as JSONL. Without it or a plug-in, a stream is generated."""
    plugin: str | None = None
    """FILE.py:FUNCTION or MODULE:FUNCTION. It takes the seed and returns a Stream, always the
    same for one seed."""
    blocks: int = 4
    """The probes are scored before the first block and after each."""
    match: str = "exact"
    """exact, or contains for an executor that answers in sentences. Case is ignored."""
    topics: int = 96
    """Generated: rules in the first bank."""
    block_tasks: int = 24
    """Generated: tasks in a block."""
    probes: int = 96
    """Generated: held-out tasks, at most two for each topic."""
    drift: float = 0.5
    """Generated: the share of tasks that change, add, extend or withdraw a rule."""
    reworded: float = 0.5
    """Generated: the share of new rules that name their topic in other words."""


@dataclass
class CodebookSettings:
    levels: list[int] = field(default_factory=lambda: [48, 16, 8, 8])
    """The codes at each level of an address. There must be as many experiences as the largest."""
    weight: float = 0.5
    """The cosine's share of the distance. 0 is Euclidean."""
    iterations: int = 20
    restarts: int = 3


@dataclass
class PolicySettings:
    name: str = SMALL_MODEL
    """The language model, causal or encoder-decoder, that is trained to generate addresses. It
    runs here, and needs an attention cache."""
    token_lr_scale: float = 10.0
    """How much faster than the other weights the new tokens learn."""


@dataclass
class AlignSettings:
    steps: int = 150
    batch: int = 16
    lr: float = 1.5e-3
    mix: list[float] = field(default_factory=lambda: [14.0, 3.0, 1.0, 1.0, 1.0])
    """Shares of the steps: from a query, a trajectory and an experience to the address, and from
    the address to the experience and to its description."""


@dataclass
class MidSettings:
    steps: int = 100
    batch: int = 12
    lr: float = 1e-3
    mix: list[float] = field(default_factory=lambda: [2.0, 2.0, 1.0, 5.0])
    """Shares of the steps: the retriever's address and rewrite, the evolver's address and edit."""
    wrong_entries: float = 0.25
    """The share of tasks that are also shown with another topic's entry, here and in GRPO."""


@dataclass
class RlSettings:
    steps: int = 8
    contexts: int = 16
    """Tasks in a step, for the retriever and the evolver in turn."""
    group: int = 8
    """Rollouts of each task."""
    updates: int = 1
    """Updates on each step's rollouts. The clipping acts from the second."""
    lr: float = 2e-4
    clip: float = 0.2
    kl: float = 0.04
    partial: float = 0.5
    """The outcome reward when a task succeeds both with and without memory."""


@dataclass
class LoopSettings:
    candidates: int = 8
    """The beam's width, and the entries that each baseline finds."""
    doubt: float = 0.05
    """A write's lookup returns no entry if it is less confident than for all but this share of
    the training tasks' new rules. With 0 it always returns one."""
    answer_tokens: int = 8
    """The longest reply of the executor."""
    text_tokens: int = 32
    """The longest support or edit."""
    entry_characters: int = 1000
    """A write that would make an entry longer is rejected."""


@dataclass
class ExecutorSettings(ModelSettings):
    name: str = SMALL_MODEL
    """A Hugging Face name or a folder; with an endpoint, the name that the server knows."""
    batch: int = 32
    """Replies that a local model writes at once."""
    plugin: str | None = None
    """FILE.py:FUNCTION or MODULE:FUNCTION, in place of a model. It takes the query, the context
    and the support, and returns the answer."""


@dataclass
class PipelineSettings:
    seed: int = 0
    methods: list[str] = field(default_factory=lambda: list(METHODS))
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """Embeds texts for the codebooks and for the embedding baselines."""
    reranker: str | None = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """A cross-encoder. With null, every method keeps its own order of the candidates."""
    rerank: list[str] = field(default_factory=lambda: ["tfidf"])
    """Which of genmem and the baselines use the reranker. frozen_bank and no_rl follow genmem."""
    device: str = "auto"
    """Of the policy, the encoder and the reranker."""
    threads: int = 1
    """Fixed, not taken from the machine, since the thread count can change the rounding."""
    stream: StreamSettings = field(default_factory=StreamSettings)
    codebook: CodebookSettings = field(default_factory=CodebookSettings)
    policy: PolicySettings = field(default_factory=PolicySettings)
    align: AlignSettings = field(default_factory=AlignSettings)
    mid: MidSettings = field(default_factory=MidSettings)
    rl: RlSettings = field(default_factory=RlSettings)
    loop: LoopSettings = field(default_factory=LoopSettings)
    executor: ExecutorSettings = field(default_factory=ExecutorSettings)
    retriever: ModelSettings | None = None
    evolver: ModelSettings | None = None

    def validate(self) -> None:
        for least, names in LEAST.items():
            require_at_least(least, **self._finite(names))
        require_between(0, 1, **self._finite(SHARES))
        require_between(1e-12, 1, **self._finite("align.lr mid.lr rl.lr"))
        require_between(0, 2**32 - 1, seed=self.seed)
        AddressSpace(tuple(self.codebook.levels))
        for name, parts in (("align.mix", MAPPINGS), ("mid.mix", TRACE_STEPS)):
            mix = attrgetter(name)(self)
            if len(mix) != len(parts) or min(mix) < 0 or not 0 < sum(mix) < math.inf:
                raise UsageError(f"{name} needs a share for each of {', '.join(parts)}")
        if self.reranker is None:  # it would be genmem under another name
            self.methods = [method for method in self.methods if method != "reranked"]
        if not self.methods or len(set(self.methods)) < len(self.methods):
            raise UsageError("methods must name at least one method, and each only once")
        for kind, value, known in (
            *(("method", method, METHODS) for method in self.methods),
            *(("method to rerank", method, ("genmem", *BASELINES)) for method in self.rerank),
            ("stream.match", self.stream.match, ("exact", "contains")),
        ):
            if value not in known:
                raise unknown(kind, value, known)
        self._validate_sources()

    def _validate_sources(self) -> None:
        if self.stream.file and self.stream.plugin:
            raise UsageError("give stream.file or stream.plugin, not both")
        if self.stream.file or self.stream.plugin:
            unused = ["topics", "block_tasks", "probes", "drift", "reworded"]
            for name in unused + ["blocks"] * bool(self.stream.plugin):
                if getattr(self.stream, name) != getattr(StreamSettings, name):
                    raise UsageError(f"stream.{name} has no effect on your own stream")
        if self.executor.plugin and self.executor != ExecutorSettings(plugin=self.executor.plugin):
            raise UsageError("give executor.plugin or an executor model, not both")
        for name in ("encoder", "reranker", "policy.name"):
            if (value := attrgetter(name)(self)) is not None and not value.strip():
                raise UsageError(f"{name} is empty; give a Hugging Face name or a folder")
        for role in ROLES:
            if model := getattr(self, role):
                with named_as(role):
                    model.validate()

    def _finite(self, names: str) -> dict[str, float]:
        values = {name: attrgetter(name)(self) for name in names.split()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise UsageError(f"{name} must be a finite number, got {value}")
        return values

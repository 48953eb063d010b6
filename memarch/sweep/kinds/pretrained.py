"""`+experiment=pretrained`: a released model's recall, under one policy and budget."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock

from memarch.digests import digest, fingerprint
from memarch.errors import UsageError, require_at_least, require_between, unknown
from memarch.layers import registry
from memarch.results import extras
from memarch.results.records import Record, outline_record
from memarch.results.settings import Settings, problem_and_method, without
from memarch.sweep import sources
from memarch.sweep.grids import resolve_grid
from memarch.sweep.job import Job, OnProgress
from memarch.sweep.machine import SCRATCH, check_device_name, named_device
from memarch.sweep.plugins import load_plugin, locate
from memarch.sweep.settings import RunSettings
from memarch.text import curves
from memarch.text.curves.settings import FULL, PRESSES, Policy, Trial
from memarch.text.curves.task import TextRecall
from memarch.text.models import MODEL_CODE, ModelSettings, require_extra
from memarch.units import format_bytes, parse_budget

if TYPE_CHECKING:
    from memarch.text.curves.answers import Answerer

TASK, AXES = "text_recall", ("delay", "interference")
CODE = sorted({*Path(curves.__file__).parent.glob("*.py"), *MODEL_CODE})
METHOD = (
    "A model reads the facts and Δ sentences of filler, its cache is cut to B bytes, and only then "
    "is each question asked, alone. An answer is the model's greedy choice among 64 places. "
    "Eviction follows the reading, so the whole cache (full_cache_bytes) exists for a moment."
)

log = logging.getLogger(__name__)


@dataclass
class PretrainedModel:
    """The settings of `memarch.text.models.ModelSettings` that apply where a cache is measured."""

    name: str = ModelSettings.name
    dtype: str = ModelSettings.dtype
    context: int | None = None
    chat: bool = False


@dataclass
class PretrainedScore:
    episodes: int = 5


@dataclass
class PretrainedSettings(RunSettings):
    model: PretrainedModel = field(default_factory=PretrainedModel)
    policy: str = FULL
    press: dict[str, Any] = field(default_factory=dict)
    """For each policy, options of its kvpress class."""
    budget: Any = "none"
    task: TextRecall = field(default_factory=TextRecall)
    delay: Any = field(default_factory=lambda: [0, 8, 32])
    interference: Any = field(default_factory=lambda: [0, 4, 12])
    score: PretrainedScore = field(default_factory=PretrainedScore)
    seed: int = 0
    device: str = "auto"
    threads: int = 1
    check_seconds: float = 86400.0
    """The check before the sweep downloads and loads the weights."""
    plugins: list[str] = field(default_factory=list)
    """Files or modules with the layers of a model from `memarch.hf`."""


class PretrainedJob(Job):
    """Score a released model's recall, with its cache cut to a budget."""

    kind, command, schema = "pretrained", "+experiment=pretrained", PretrainedSettings
    refusals = (UsageError,)
    settings: PretrainedSettings

    def __init__(self, values: Mapping[str, Any], classes: tuple[type, ...] = ()) -> None:
        super().__init__(values, classes)
        s = self.settings
        s.plugins = list(map(locate, s.plugins))
        for plugin in s.plugins:
            load_plugin(plugin)
        for name, options in s.press.items():
            if name not in PRESSES or not isinstance(options, dict):
                example = "+press.snapkv.window_size=16"
                raise UsageError(f"press.{name} is no policy's options; write them as {example}")
        if s.policy not in (FULL, *PRESSES):
            raise unknown("policy", s.policy, (FULL, *PRESSES))
        check_device_name(s.device)
        require_at_least(0, seed=s.seed)
        require_between(1, 1024, threads=s.threads)
        require_between(1, 2**16, **{"score.episodes": s.score.episodes})
        usual = {axis: self.defaults[axis] for axis in AXES}
        grid = usual | resolve_grid({axis: getattr(s, axis) for axis in AXES}, usual, TASK)
        s.delay, s.interference = (grid[axis] for axis in AXES)
        s.budget = parse_budget(s.budget)
        model = ModelSettings(**vars(s.model), device=s.device)
        model.validate()
        s.task.validate()
        episodes = s.score.episodes
        self.trial = Trial(model, s.task, s.delay, s.interference, episodes, s.seed, s.threads)
        for cell in self.trial.cells():
            s.task.check_cell(*cell)
        self.policy = Policy(s.policy, s.budget, s.press.get(s.policy, {}))

    @property
    def config(self) -> dict[str, Any]:
        return super().config | {"press": {self.policy.name: self.policy.options}}

    @property
    def name(self) -> str:
        budget = format_bytes(self.policy.budget)
        return f"{self.policy.name} budget={budget} seed={self.trial.seed}"

    @property
    def changes(self) -> Settings:
        return without(super().changes, ("policy", "budget"))

    def meet(self, jobs: Sequence[Job]) -> None:
        own = [job for job in jobs if isinstance(job, PretrainedJob)]
        same = (job for job in own if (job.out, job.trial) == (self.out, self.trial))
        self.planned["companions"] = [job.policy for job in same]
        if self is own[0]:
            named = {name for job in own for name in job.settings.press}
            for name in sorted(named - {job.policy.name for job in own}):
                log.warning("press.%s has no effect, since no job has policy=%s", name, name)

    def outline(self, behaviour: list[list[float]]) -> list[Record]:
        require_extra("transformers", "kvpress")
        identity, model = self._answerer("cpu").model.identity, self.trial.model
        weights = identity.get("files") or identity["revision"]
        layers = [identity["layers"]] if "layers" in identity else []
        problem, method = problem_and_method(self.kind, self.config)
        # An option that is not given takes kvpress's default, which may change with its version.
        library = version("kvpress") if self.policy.name != FULL else None
        record = outline_record(
            task=TASK,
            layer=self.policy.name,
            seed=self.trial.seed,
            device=self.placed(model.device),
            config=self.config | {"weights": weights},
            problem=problem,
            method=method,
            defaults=self.defaults,
            axes=AXES,
            cells=[dict(zip(AXES, cell, strict=True)) for cell in self.trial.cells()],
            # Other weights under the same name are never pooled with these, as other code is not.
            code_id=digest(fingerprint(*CODE), weights, library, *layers),
            budget_bytes=self.policy.budget,
            state_dtype=model.dtype,
            model=model.name,
        )
        return [record]

    @property
    def check_key(self) -> object:
        return digest(self.trial, self.planned["companions"])

    def check(self, runs_here: bool) -> list[str]:
        from memarch.text.curves.eviction import make_press
        from memarch.text.curves.scoring import check_fits

        answerer = self._answerer(self.settings.device if runs_here else "cpu")
        check_fits(self.trial, answerer.model)
        for policy in self.planned["companions"]:
            if policy.name != FULL:
                make_press(policy)
        if runs_here:
            _ = answerer.reader  # refuses a model whose cache cannot be measured
        return []

    def execute(self, outline: list[Record], report: OnProgress) -> Iterator[Record]:
        from memarch.text.curves.scoring import score

        torch.set_num_threads(self.trial.threads)
        answerer = self._answerer(self.settings.device)
        # The trial's first job answers for its companions, which wait here and find that stored.
        with FileLock(self.out / SCRATCH / f"trial-{digest(self.trial)}.lock"):
            scores = score(self.trial, answerer, self.policy, self.planned["companions"], report)
        (record,), model = outline, self.trial.model
        ran = {"device": answerer.model.device.type, "state_dtype": scores.dtype or model.dtype}
        models = [[model.name, record.config["weights"], model.dtype]]
        table = extras.table("Models", ["model", "revision", "dtype"], models)
        yield replace(
            record,
            rows=scores.rows,
            columns=record.columns | ran,
            extras=[extras.note("Method", METHOD), table],
            seconds=scores.seconds,
        )

    @classmethod
    def conclude(cls, jobs: Mapping[Job, list[Record]]) -> None:
        _opened.cache_clear()  # a notebook gets its memory back

    def _answerer(self, device: str) -> "Answerer":
        model = self.trial.model.on(str(named_device(device)))
        key = digest(model.identity()), *registry.registered.values()
        return _opened(self.out / "answers", key, **vars(model))


@lru_cache(maxsize=1)
def _opened(folder: Path, _key: object, **model: Any) -> "Answerer":
    """The jobs that a process runs share one model, until its files or plug-ins change."""
    from memarch.hf import MemarchConfig
    from memarch.hf.plugins import with_plugins
    from memarch.text.curves.answers import Answerer
    from memarch.text.local import LocalModel

    opened = LocalModel(ModelSettings(**model), None)
    if isinstance(config := opened.config, MemarchConfig):
        # Its code is ours or the user's, so no library's version says when that has changed.
        with with_plugins():
            code = sources.of_layer(config.layer_class(), sources.strings_in(config.layer_options))
        opened.identity["layers"] = (code | sources.of_module("memarch.hf")).digest()
    return Answerer(opened, folder)

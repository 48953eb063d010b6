"""`memarch run`: train one layer at one budget and seed, and score it on a grid."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from memarch.digests import digest
from memarch.errors import UsageError, require_at_least, require_between, unknown
from memarch.layers import registry
from memarch.layers.base import Memory
from memarch.layers.card import FORMATS
from memarch.layers.contract import ContractError
from memarch.layers.parts import holds_stand_in
from memarch.model.settings import BackboneSettings
from memarch.ops.dispatch import BACKENDS
from memarch.results.cards import card_of
from memarch.results.records import Record, outline_record
from memarch.results.settings import (
    GRID,
    NO_EFFECT,
    TASK_CODE,
    Settings,
    changed,
    flatten,
    problem_and_method,
    without,
)
from memarch.sweep import machine, sources
from memarch.sweep.grids import resolve_grid
from memarch.sweep.job import Job, OnProgress
from memarch.sweep.kinds.choices import (
    TOP_LEVEL_AXES,
    built_task,
    given_settings,
    layer_defaults,
    resolve_layer,
    resolve_task,
    task_defaults,
    without_open_training,
)
from memarch.sweep.kinds.diagnostics import diagnostic_extras
from memarch.sweep.plugins import load_plugin, locate, register
from memarch.sweep.settings import RunSettings, plain
from memarch.tasks.base import Task
from memarch.tasks.registry import BUILT_IN
from memarch.tasks.scale import scale_of
from memarch.training import probe
from memarch.training.checks import check_runs, check_settings
from memarch.training.forecast import Forecast, forecast
from memarch.training.runner import run_job, unscored_rows
from memarch.training.settings import ScoreSettings, SearchSettings, TrainSettings
from memarch.training.setup import Setup
from memarch.units import format_bytes, parse_budget

NOT_TRAINING = (*GRID, "score", "search", "train.lr", "layer.shapes")
"""The rate and the shape name a checkpoint within its folder."""


@dataclass
class ModelKeys(BackboneSettings):
    d_model: int | None = None  # type: ignore[assignment]
    """null follows the budget."""

    def __post_init__(self) -> None:
        """They are checked once the width is known."""


@dataclass
class LayerSettings(RunSettings):
    layer: Any = "gated_deltanet"
    task: Any = "recall"
    format: str | None = None
    """null takes the task's own."""
    budget: Any = "4KiB"
    delay: Any = None
    """A number or a list; null takes the task's grid. Likewise `interference`."""
    interference: Any = None
    seed: int = 0
    backend: str = "auto"
    device: str = "auto"
    threads: int = 1
    """Fixed, not taken from the machine, since the thread count can change the rounding."""
    state_dtype: str = "float32"
    model: ModelKeys = field(default_factory=ModelKeys)
    train: TrainSettings = field(default_factory=TrainSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    score: ScoreSettings = field(default_factory=ScoreSettings)
    atlas: bool = False
    """After the run, set its layers among the published results."""
    plugins: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, value, choices in (
            ("format", self.format or "events", FORMATS),
            ("backend", self.backend, BACKENDS),
            ("state_dtype", self.state_dtype, registry.STATE_DTYPES),
        ):
            if value not in choices:
                raise unknown(key, value, choices)
        machine.check_device_name(self.device)
        require_at_least(0, seed=self.seed)
        require_between(1, 1024, threads=self.threads)


class LayerJob(Job):
    kind, command, schema = "layer", "memarch run", LayerSettings
    settings: LayerSettings

    def __init__(self, values: Mapping[str, Any], classes: tuple[type, ...] = ()) -> None:
        super().__init__(values := without_open_training(values), classes)
        s = self.settings
        s.plugins = list(map(locate, s.plugins))
        for plugin in s.plugins:
            load_plugin(plugin)
        for given in classes:
            register(given)
        layer, s.layer = resolve_layer(s.layer)
        task, s.task = resolve_task(s.task)
        given_train = values.get("train", {})
        recipe = Setup(layer=layer, task=task).layer_task.recipe
        s.train = replace(s.train, **{k: v for k, v in recipe.items() if k not in given_train})
        s.budget, s.format = parse_budget(s.budget), s.format or task.formats[0]
        if s.format not in task.formats:
            raise UsageError(f"task {s.task['name']} takes format={' or '.join(task.formats)}")
        self.setup = self._setup_at(s.budget, layer, type(task))
        self.usual_setup = self._setup_at(None, layer, type(task))
        """Stands for the job where its budget must make no difference."""
        check_settings(self.setup)
        s.score.episodes = s.score.episodes or self.setup.layer_task.episodes
        s.model = replace(ModelKeys(**vars(self.setup.model)), d_model=s.model.d_model)
        axes = dict(self.setup.grid)
        s.delay, s.interference = (axes.pop(axis, None) for axis in TOP_LEVEL_AXES)
        s.task["grid"] = axes
        named = sources.strings_in(s.layer) & set(registry.list_layers())
        self.rehearsed = type(task) not in BUILT_IN
        self.isolated = bool(
            self.rehearsed or "_target_" in s.layer or named - registry.BUILT_IN.keys()
        )

    def _setup_at(self, budget: int | None, layer: type[Memory], kind: type[Task]) -> Setup:
        """With each setting that is null, and follows the budget, at its value for this one."""
        s = self.settings
        given = given_settings(kind, without(s.task, ("name", "grid")))
        scaled = kind.for_budget(scale_of(budget, s.format == "tokens"), given)
        scaled = {} if layer.card.update == "offline" else scaled  # it has no stream
        own = {
            key[len("task.") :]: value for key, value in scaled.items() if key.startswith("task.")
        }
        width = scaled.get("model.d_model", BackboneSettings.d_model)
        width = width if s.model.d_model is None else s.model.d_model
        setup = Setup(
            layer=layer,
            task=built_task(kind, own | given),
            size=s.layer["size"],
            options=without(s.layer, ("name", "size", "shapes", "_target_")),
            shapes=s.layer["shapes"],
            model=BackboneSettings(**vars(replace(s.model, d_model=width))),
            **{key: getattr(s, key) for key in ("format", "budget", "seed", "backend")},
            **{key: getattr(s, key) for key in ("state_dtype", "train", "search", "score")},
        )
        axes = setup.layer_task.axes()
        axes |= {axis: scaled[axis] for axis in axes if axis in scaled}
        wanted = {axis: getattr(s, axis) for axis in TOP_LEVEL_AXES} | s.task["grid"]
        grid = axes | resolve_grid(wanted, axes, s.task["name"])
        return replace(setup, grid=grid, model=setup.completed_model)

    @property
    def defaults(self) -> Settings:
        s, setup = self.settings, self.setup
        own = {
            "layer": layer_defaults(s.layer["name"], setup.layer),
            "task": task_defaults(s.task["name"]),
            "model": vars(replace(setup, model=BackboneSettings()).completed_model)
            | {"d_model": None},
            "score": {"episodes": setup.layer_task.episodes},
            "train": TrainSettings(**setup.layer_task.recipe),
        }
        return super().defaults | dict(flatten(plain(own)))

    @property
    def name(self) -> str:
        s = self.settings
        return f"{s.layer['name']} budget={format_bytes(s.budget)} seed={s.seed}"

    @property
    def changes(self) -> Settings:
        problem, method = problem_and_method(self.kind, self.config)
        usual = self.defaults | {"format": self.setup.task.formats[0]}
        own = changed(problem | method | {"format": self.settings.format}, usual)
        return own | {"task": self.settings.task["name"]}

    def workers(self, per_gpu: int = 1) -> int:
        return machine.worker_count(self.settings.device, self.settings.threads, per_gpu)

    @property
    def probe_key(self) -> object:
        return self._key("seed", "budget", "train.steps", *NOT_TRAINING), self.setup.layer

    def probe(self) -> list[list[float]]:
        torch.set_num_threads(1)
        return probe.behaviour(self.usual_setup)

    def outline(self, behaviour: list[list[float]]) -> list[Record]:
        s, setup = self.settings, self.setup
        task_sources = sources.of_class(type(setup.task))
        own = sources.of_layer(setup.layer, sources.strings_in(s.layer)) | task_sources
        training = own | sources.of_module("memarch.training.search")
        self.planned = {"training": training, "all": own | sources.of_module(run_job.__module__)}
        problem, method = problem_and_method(self.kind, self.config)
        # Editing a built-in task's controls or comments must not part its rows from older ones.
        task_code = [] if type(setup.task) in BUILT_IN else [task_sources.users_part().digest()]
        problem[TASK_CODE] = digest(
            probe.episodes_digest(self.usual_setup.layer_task), *task_code, length=8
        )
        record = outline_record(
            task=s.task["name"],
            layer=s.layer["name"],
            config=self.config,
            problem=problem,
            method=method,
            defaults=self.defaults,
            axes=list(setup.grid),
            cells=unscored_rows(setup, "failed", ""),
            code_id=self.planned["all"].digest(),
            behaviour=behaviour,
            family=setup.layer.card.family,
            update=setup.layer.card.update,
            **_stated_trust(s.layer["name"], setup.layer, setup.options),
            budget_bytes=s.budget,
            device=self.placed(s.device),
            **{key: getattr(s, key) for key in ("seed", "format", "state_dtype")},
        )
        kernels_id = sources.of_files(sources.GPU_KERNELS).digest()
        card = {} if s.layer["name"] in registry.BUILT_IN else card_of(setup.layer)
        return [replace(record, kernels_id=kernels_id, card=card)]

    @property
    def check_key(self) -> object:
        return self._key("seed", "train.lr"), self.setup.layer

    def check(self, runs_here: bool) -> list[str]:
        torch.set_num_threads(1)  # the probes are tiny, and idle threads would only spin
        device = machine.named_device(self.settings.device) if runs_here else None
        try:
            return check_runs(self.setup, self.settings.layer["name"], device)
        except ContractError as breach:
            raise AssertionError(" ".join(str(breach).split())) from breach

    @property
    def forecast_key(self) -> object:
        return self._key("seed"), self.setup.layer

    def forecast(self, runs_here: bool) -> Forecast | str:
        torch.set_num_threads(self.settings.threads)
        return forecast(self.setup, self._claimed_device() if runs_here else None)

    def execute(self, outline: list[Record], report: OnProgress) -> Iterator[Record]:
        [record], s = outline, self.settings
        if self.planned["all"].digest() != record.code_id:
            raise UsageError("its code was edited after the sweep began; run the sweep again")
        torch.set_num_threads(s.threads)
        device = self._claimed_device()
        kernels_id = record.kernels_id * (device.type != "cpu" or s.backend in ("triton", "fla"))
        code = self.planned["training"].digest(), kernels_id, record.behaviour
        training_id, pilots_id = (
            digest(
                self._key(*NOT_TRAINING, device=device.type, **changes),
                record.problem and record.problem[TASK_CODE],
                code,
            )
            for changes in ({}, {"seed": 0, "train.steps": s.search.pilot})
        )
        models = self.out / "models"
        outcome = run_job(self.setup, device, models / training_id, report, models / pilots_id)
        label = " ".join([self.name.removesuffix(f" seed={s.seed}"), record.columns["variant"]])
        yield replace(
            record,
            training_id=training_id,
            kernels_id=kernels_id,
            columns=record.columns | {"device": device.type},
            rows=outcome.rows,
            trainings=outcome.trainings,
            extras=[*diagnostic_extras(self.setup, record, label, outcome.diagnostics)],
            traceback=outcome.traceback,
        )
        if device.type == "cuda" and not machine.gpu_is_broken():
            torch.cuda.empty_cache()

    @classmethod
    def admit(cls, outlines: Mapping[Job, list[Record]]) -> None:
        if records := [record for job, [record] in outlines.items() if job.settings.atlas]:
            from memarch.results.peers import among_published

            for refusal in among_published(records)[2]:
                print(refusal, file=sys.stderr)

    @classmethod
    def conclude(cls, jobs: Mapping[Job, list[Record]]) -> None:
        for out in {job.out for job in jobs if job.settings.atlas}:
            from memarch.report.placement import place

            place(out)

    def _claimed_device(self) -> torch.device:
        return machine.claim_device(self.settings.device, self.out / machine.SCRATCH)

    def _key(self, *ignored: str, **changes: Any) -> str:
        settings = dict(flatten(self.config), device=self.settings.device.partition(":")[0])
        return digest(without(settings | changes, (*NO_EFFECT, *ignored)))


def _stated_trust(name: str, cls: type[Memory], options: Mapping[str, Any]) -> dict[str, Any]:
    """A report can look up a built-in layer's card, but not a plug-in's or those of its parts."""
    if holds_stand_in(cls, options):
        return {"trust": "stand_in"}
    trust = None if name in registry.BUILT_IN else registry.trust_of(cls)
    return {"trust": trust} if trust else {}

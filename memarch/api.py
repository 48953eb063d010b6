"""The Python interface: what the command line does, as functions."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from memarch.errors import UsageError, needing_packages
from memarch.files import user_path
from memarch.layers import registry
from memarch.layers.base import Memory
from memarch.tasks.base import Task
from memarch.units import parse_budget

# Hydra, pandas and matplotlib are imported late, so that a layer's own file imports quickly.
if TYPE_CHECKING:
    from pandas import DataFrame

    from memarch.model.backbone import Backbone
    from memarch.report.figure import StyledFigure
    from memarch.results.table import Results

Layer = str | type[Memory]
Budget = int | str | None
Directory = str | os.PathLike[str]
DEFAULT: Any = type("Default", (), {"__repr__": lambda self: "default"})()
"""An argument that is left to the preset or the default."""


def run(
    layer: Layer | Mapping[str, Any] | Sequence[Layer | Mapping[str, Any]] = DEFAULT,
    budget: Budget | Sequence[Budget] = DEFAULT,
    seed: int | Sequence[int] = DEFAULT,
    task: str | type[Task] | Sequence[str | type[Task]] = DEFAULT,
    settings: Mapping[str, Any] | None = None,
    out: Directory = DEFAULT,
) -> "DataFrame":
    """Train and score, on all cores, and return the rows of these jobs.

    A list given to `layer`, `budget`, `seed` or `task` is swept. `settings` takes the command
    line's keys, as in {"train.steps": 1000, "search": "standard"}. Finished jobs are not run again.
    """
    with needing_packages("memarch.run"):
        from memarch.results.records import read_records
        from memarch.results.table import table_for_user
        from memarch.sweep import plugins
        from memarch.sweep.compose import composing
        from memarch.sweep.hydra_launch import launcher_for
        from memarch.sweep.overrides import from_python, literal
        from memarch.sweep.runner import run_jobs
        from memarch.sweep.settings import coerced, plain
        from memarch.training.budget import forget_fits
        from memarch.training.checks import forget_reports

    named = {"layer": layer, "budget": budget, "seed": seed, "task": task}
    named["out"] = out if out is DEFAULT else literal(os.fspath(out))
    values = {key: plain(value) for key, value in named.items() if value is not DEFAULT}
    swept = {key: value if isinstance(value, list) else [value] for key, value in values.items()}
    if twice := swept.keys() & (settings := plain(settings or {})):
        raise UsageError(f"{twice.pop()} is given both as an argument and in settings")
    # Workers are new at each call, but the basic launcher measures classes in this process.
    forget_fits()
    forget_reports()
    classes = dict[type, None]()
    with plugins.forgotten_afterwards():
        for plugin in coerced(list[str], settings.get("plugins", []), "plugins"):
            plugins.load_plugin(plugin)

        def by_name(value: Any) -> Any:
            if isinstance(value, Memory | Task):
                raise UsageError(f"pass the class {type(value).__name__}, not an instance of it")
            if isinstance(value, dict):
                return {key: by_name(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(by_name, value))
            if isinstance(value, type):
                classes[value] = None
                return plugins.register(value)
            return value

        given = by_name(swept | {key: [value] for key, value in settings.items()})
        with composing(classes=list(classes)) as composer:
            specs, config = composer.sweep([from_python(*item) for item in given.items()], True)
            sweep = run_jobs(specs, launcher_for(composer, config, spare_caller=True))
    for problem in sweep.problems:
        warnings.warn(problem, stacklevel=2)
    # Labels are worked out over a whole directory, so these rows read as they do in its table.
    directories = dict.fromkeys(job.out for job in sweep.records)
    own = [record for records in sweep.records.values() for record in records]
    return table_for_user(own, among=[r for path in directories for r in read_records(path)])


def load_results(directory: Directory) -> "DataFrame":
    """A row for each job and cell under `directory`. A row that is not `ok` has no accuracy."""
    from memarch.results.records import read_records
    from memarch.results.table import table_for_user

    return table_for_user(read_records(user_path(directory)))


def compare(
    results: "Results",
    layer_a: Layer,
    layer_b: Layer,
    *,
    where: Mapping[str, Any] | None = None,
    variant_a: str | None = None,
    variant_b: str | None = None,
    cells: bool = False,
) -> "DataFrame":
    """The paired `difference` A − B and a `verdict`, at each budget or in each of its `cells`.

    `where` keeps some values, as in {"delay": [64, 256]}; an unranked cell counts only if named.
    A row also has `task`, `budget_bytes`, `layer_a`, `layer_b`, `recall_a`, `recall_b`, `seeds`,
    `notes` and `panel`. A budget's adds `low`, `high`, `cells`, `cells_a_better` and
    `cells_b_better`, and a cell's adds its axes and an unadjusted `p_value`. A table given as
    `results` needs its `job_id` and axis columns. Raises ValueError if nothing can be paired.
    """
    from memarch.results.comparison import compare_table

    a, b = (n if isinstance(n, str) else registry.name_of(n) for n in (layer_a, layer_b))
    return compare_table(
        results, a, b, where=where, variant_a=variant_a, variant_b=variant_b, cells=cells
    )


def plot(
    results: "Results",
    x: str | Sequence[str] | None = None,
    *,
    task: str | None = None,
    layers: Layer | Sequence[Layer] | None = None,
    where: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    controls: str | Sequence[str] | None = None,
    width: str | float | None = None,
    font: str | None = None,
    out: Directory | Sequence[Directory] = (),
) -> "StyledFigure":
    """Recall against each `x`: an axis, "budget" or "layer". By default, against all that vary.

    `where` holds the others, as in {"delay": 64, "budget": ["1KiB", "4KiB"]}. `labels` renames
    layers, axes and controls. `width` is "single", "double", inches, or a length such as "89mm".
    `out` names .pdf, .svg or .png files for the figure, and a .tex file for tables. With a `width`,
    the caption is left out of the picture, and kept in `figure.caption`.
    """
    from memarch.report.paper import Paper

    given = [layers] if isinstance(layers, str | type) else layers
    names = (
        given
        if given is None
        else [registry.name_of(n) if isinstance(n, type) else n for n in given]
    )
    paper = Paper(results, x, task, names, where or {}, labels or {}, controls, width, font)
    figure = paper.figure
    paper.write([out] if isinstance(out, str | os.PathLike) else out)
    return figure


def load_model(directory: Directory, job_id: str, **cell: Any) -> "Backbone":
    """A job's trained model, whose layers are `model.memories`.

    Where a job trained several, name a cell of the one to load, as in interference=1016. It is on
    the CPU, in eval mode. A warning says if its class no longer behaves as it did.
    """
    from memarch.sweep.loading import load_model

    return load_model(user_path(directory), job_id, cell)


def build(
    name: Layer,
    d_model: int = 64,
    size: int | None = None,
    backend: str = "auto",
    *,
    budget: Budget = DEFAULT,
    state_dtype: str | torch.dtype = "float32",
    **options: Any,
) -> Memory:
    """Construct a layer from its name or class, with a `size` or the largest that fits `budget`.

    With neither it has its default size. It is fitted alone, on the default task's streams.
    """
    cls = registry.layer_class(name)
    if budget is not DEFAULT and "budget" in registry.default_options(cls):
        options["budget"] = budget  # the layer's own option
    elif budget is not DEFAULT and (limit := parse_budget(budget)):
        if size is not None:
            raise UsageError("give size or budget, not both")
        size, options = _fitted(cls, d_model, limit, state_dtype, options)
    return registry.build(cls, d_model, size, backend, state_dtype=state_dtype, **options)


def _fitted(
    cls: type[Memory], d_model: int, budget: int, state_dtype: Any, options: dict[str, Any]
) -> tuple[int, dict[str, Any]]:
    """The size, and the options with those of a hybrid's parts added."""
    from memarch.model.settings import BackboneSettings
    from memarch.tasks.recall import Recall
    from memarch.training.budget import Infeasible, fit_size, forget_fits
    from memarch.training.generators import keeping_random_state
    from memarch.training.setup import Setup
    from memarch.training.sharing import divided

    setup = Setup(
        layer=cls,
        task=Recall(),
        options=options,
        format=cls.card.formats[0],
        budget=budget,
        state_dtype=str(state_dtype).removeprefix("torch."),
        model=BackboneSettings(d_model, layers=1, conv=0),
    )
    forget_fits()  # a global that the class reads may have changed
    *_, task = setup.cells_by_task()
    try:
        with keeping_random_state():
            registry.build(cls, d_model, state_dtype=state_dtype, **options)  # refuses bad options
            shape = divided(setup, task, {})
            return fit_size(setup, task, shape).size, {**options, **shape}
    except Infeasible as refusal:
        raise UsageError(f"{registry.name_of(cls)} does not fit: {refusal}") from refusal

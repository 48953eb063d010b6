"""The `layer` and `task` settings: their defaults, and the classes that they name."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from memarch.errors import UsageError, require_between, unknown
from memarch.layers import registry
from memarch.layers.base import Memory
from memarch.results.settings import (
    without,
)
from memarch.sweep.settings import REQUIRED, UnknownSetting, coerced, like, plain
from memarch.tasks.base import Task
from memarch.tasks.registry import task_class, task_settings
from memarch.tasks.scale import scale_of
from memarch.training.budget import MAX_SIZE
from memarch.training.settings import TrainSettings

TOP_LEVEL_AXES = ("delay", "interference")


def layer_defaults(name: str, cls: type[Memory]) -> dict[str, Any]:
    """Its constructor's options, as far as settings can hold them."""
    options = {
        option: REQUIRED if default is inspect.Parameter.empty else plain(default)
        for option, default in registry.default_options(cls).items()
        if default is inspect.Parameter.empty or _is_plain(default)
    }
    return {"name": name, "size": None, **options, "shapes": plain(cls.card.shapes)}


def task_defaults(name: str) -> dict[str, Any]:
    """Its settings, and under `grid` each axis that has no key of its own."""
    cls = task_class(name)
    grid = {axis: None for axis in cls().axes() if axis not in TOP_LEVEL_AXES}
    return {"name": name, **plain(task_settings(cls)), **_following(cls), "grid": grid}


def train_defaults(name: str) -> dict[str, Any]:
    """The task's recipe. What differs for an offline layer is null, and follows the layer."""
    task = task_class(name)()
    own, offline = task.recipe, (task.offline() or task).recipe
    shared = {key: value for key, value in own.items() if offline.get(key) == value}
    return dict.fromkeys([*own, *offline]) | shared


def without_open_training(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A `train.*` setting that is null, and has no meaning as null, is left to the recipe."""
    if not isinstance(train := values.get("train"), dict):
        return values
    required = {key for key, value in vars(TrainSettings()).items() if value is not None}
    given = {key: value for key, value in train.items() if value is not None or key not in required}
    return {**values, "train": given}


def _following(cls: type[Task]) -> dict[str, None]:
    """The task's settings that follow the budget. They are null, and so equal at every budget."""
    keys = cls.for_budget(scale_of(None), {})
    return {key.removeprefix("task."): None for key in keys if key.startswith("task.")}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    finite = isinstance(value, float) and math.isfinite(value)
    return value is None or finite or type(value) in (bool, int, str)


def resolve_layer(node: Any) -> tuple[type[Memory], dict[str, Any]]:
    node = {"name": node} if isinstance(node, str) else node
    if not isinstance(node, dict) or not ("name" in node or "_target_" in node):
        raise UsageError("layer needs a name or a _target_; choose one with layer=NAME")
    if "_target_" in node:
        cls = registry.import_layer_class(str(node["_target_"]))
    elif node["name"] in registry.list_layers():
        cls = registry.layer_class(node["name"])
    else:
        refusal = unknown("layer", node["name"], registry.list_layers())
        raise UsageError(f"{refusal} (a layer config with a new name needs a _target_)")
    name = str(node.get("name", registry.snake_case(cls.__name__)))
    if name in registry.BUILT_IN and cls is not registry.layer_class(name):
        raise UsageError(
            f"{node['_target_']} cannot use the built-in name {name!r}; set layer.name"
        )
    defaults = layer_defaults(name, cls)
    given = {key: like(defaults.get(key), value) for key, value in node.items()}
    layer = {k: v for k, v in (defaults | given).items() if v != REQUIRED} | {"name": name}
    if (size := coerced(int | None, layer["size"], "layer.size")) is not None:
        require_between(cls.min_size, MAX_SIZE, **{"layer.size": size})
    if not isinstance(layer["shapes"], list) or any(type(s) is not dict for s in layer["shapes"]):
        raise UsageError("layer.shapes must be a list of options, such as [{heads: 2}]")
    options = without(layer, ("name", "size", "shapes", "_target_"))
    for shape in (dict[str, Any](), *layer["shapes"]):
        registry.check_options(cls, options | shape)
    return cls, layer | {"size": size}


def resolve_task(node: Any) -> tuple[Task, dict[str, Any]]:
    node = {"name": node} if isinstance(node, str) else node
    if not isinstance(node, dict) or "name" not in node:
        raise UsageError("task needs a name; choose one with task=NAME")
    cls = task_class(node["name"])
    defaults = task_settings(cls)
    settings = defaults | _following(cls)
    for key, value in without(node, ("name", "grid")).items():
        if key not in settings:
            raise UnknownSetting(f"task.{key}", [f"task.{name}" for name in settings])
        default, value = defaults[key], _hashable(like(defaults[key], value))
        follows = value is None and settings[key] is None
        if default is not None and type(value) is not type(default) and not follows:
            kind = "list" if isinstance(default, tuple) else type(default).__name__
            raise UsageError(f"task.{key} must be of type {kind}, got {value!r}")
        settings[key] = value
    if not isinstance(grid := node.get("grid") or {}, dict):
        raise UsageError("task.grid must map each axis to its values")
    task = built_task(cls, given_settings(cls, settings))
    return task, {"name": node["name"], **settings, "grid": grid}


def given_settings(cls: type[Task], settings: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in settings.items() if v is not None or k not in _following(cls)}


def built_task(cls: type[Task], settings: dict[str, Any]) -> Task:
    try:
        return cls(**settings)
    except ValueError as refusal:
        raise UsageError(str(refusal)) from refusal


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value

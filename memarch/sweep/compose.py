"""From overrides and presets to JobSpecs. Hydra chooses the config files; memarch checks values.

Nothing that a JobSpec needs in order to run imports Hydra.
"""

import contextlib
import copy
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from memarch.errors import UsageError, blaming, unknown
from memarch.layers.registry import layer_class, list_layers
from memarch.sweep.job import KINDS, JobSpec, kind_of
from memarch.sweep.kinds.choices import layer_defaults, task_defaults, train_defaults
from memarch.sweep.overrides import Override, parse
from memarch.sweep.plugins import named_among
from memarch.sweep.settings import UnknownSetting, defaults_of
from memarch.tasks.registry import list_tasks

OURS = Path(str(files("memarch.conf")))
GLOBAL_GROUPS = ("experiment", "panel")
"""Their files set top-level keys, whether or not Hydra can see a '# @package _global_' line."""


class Composed(NamedTuple):
    specs: list[JobSpec]
    config: DictConfig
    """With all that is not swept, and Hydra's own settings."""


class Composer:
    def __init__(self, config_name: str, config_dir: Path | None, classes: Sequence[type]) -> None:
        search_path = create_config_search_path("pkg://memarch.conf")
        if config_dir:
            if not config_dir.is_dir():
                raise UsageError(f"--config-dir {config_dir} is not a folder")
            search_path.prepend("command-line", f"file://{config_dir.absolute()}", "schema")
        loader = ConfigLoaderImpl(search_path)
        self.hydra, self._repository = Hydra("memarch", loader), loader.repository
        self.config_name, self.classes = config_name, classes
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        self._options: dict[str, list[str]] = {}

    def parse(
        self, arguments: Iterable[str], as_text: bool = False, multirun: bool = True
    ) -> list[Override]:
        overrides = [parse(text, self.hydra.config_loader, as_text, multirun) for text in arguments]
        groups = [o for o in overrides if self._is_group(o) and not o.key.startswith("hydra")]
        for a, b in itertools.combinations(groups, 2):
            if a.key == b.key and a.values != b.values:
                both = f"{a.text},{b.text.partition('=')[2]}"
                raise UsageError(f"{a.key} is given twice; to run both, write -m {both}")
        return overrides

    def sweep(self, overrides: Sequence[Override], multirun: bool) -> Composed:
        """Every combination of each of the preset's grids, with `overrides` laid over it."""
        given = {override.key: override for override in overrides}
        presets = given["experiment"].each() if "experiment" in given else [None]
        specs, config = [], DictConfig({})
        for preset in presets:
            chosen = given | ({"experiment": preset} if preset else {})
            config = self.config([o for o in chosen.values() if len(o.values) == 1])
            sweeper = config.hydra.sweeper
            if (sweeps := config.hydra.mode == RunMode.MULTIRUN) and not sweeper:
                sweeper = {}
            shared: Any = OmegaConf.to_container(sweeper.get("params") or DictConfig({}))
            grids = [{**shared, **grid} for grid in sweeper.get("grids") or [{}]]
            sweeps |= config.hydra.mode is None and any(grids)
            for override in overrides:
                if len(override.values) > 1 and not (
                    multirun or (sweeps and preset is not override)
                ):
                    raise UsageError(
                        f"{override.text} has several values: add -m to sweep them, "
                        "or write a list as [a,b]"
                    )
            for grid in grids if sweeps or multirun else [{}]:
                if needed := [k for k, v in grid.items() if v == MISSING and k not in chosen]:
                    raise UsageError(f"this preset needs {needed[0]}=NAME")
                own = {o.key: o for o in self.parse(f"{k}={v}" for k, v in grid.items())} | chosen
                for combination in itertools.product(*(o.each() for o in own.values())):
                    specs.append(self.spec(self.config(combination, with_hydra=False)))
        if not specs:
            raise UsageError("the sweep has no jobs")
        return Composed(specs, config)

    def config(self, overrides: Sequence[Override], with_hydra: bool = True) -> DictConfig:
        """Composing takes a fifth of a second, so jobs that differ only in values share it."""
        chosen = tuple(self.spelled(o) for o in overrides if self._is_hydras(o))
        if chosen not in self._composed:
            self._composed[chosen] = self.hydra.config_loader.load_configuration(
                self.config_name, list(chosen), RunMode.MULTIRUN
            )
            _refuse_shadowed(self._composed[chosen], self.config_name)
        whole = self._composed[chosen]
        keys = [str(key) for key in whole if with_hydra or key != "hydra"]
        config = copy.deepcopy(OmegaConf.masked_copy(whole, keys))
        with open_dict(config):
            for override in overrides:
                if not self._is_hydras(override):
                    key, [value] = override.key, override.values
                    # A layer given by name and options takes none of the default layer's.
                    whole_layer = key == "layer" and isinstance(value, dict) and "name" in value
                    OmegaConf.update(config, key, value, merge=not whole_layer, force_add=True)
        return config

    def spec(self, config: DictConfig) -> JobSpec:
        values: Any = OmegaConf.to_container(config, resolve=True)
        classes = named_among(self.classes, [values.get("layer"), values.get("task")])
        try:
            return JobSpec.of(values.pop("kind", "layer"), values, classes)
        except UnknownSetting as error:
            group = error.key.partition(".")[0]
            if group not in values or group in error.groups or not self._choices(group):
                raise
            advice = f"make '# @package _global_' the first line of that {group} file"
            raise UsageError(f"unknown setting {error.key!r}; {advice}") from error

    def spelled(self, override: Override) -> str:
        """As Hydra should get it."""
        if not self._is_group(override):
            return override.text
        key, choices = override.key, self._choices(override.key)
        for value in override.values:
            if isinstance(value, list):
                example = ",".join(map(str, value))
                raise UsageError(f"{key} takes one name; to run several, write -m {key}={example}")
            if key == "layer" and value in list_layers():
                layer_class(value)  # an entry point that failed to import says why
            if value not in choices and value is not None and "/" not in str(value):
                raise unknown(key, str(value), choices)
        names = ",".join("null" if value is None else value for value in override.values)
        if key in GLOBAL_GROUPS:
            return f"+{key}@_global_={names}"
        return f"{override.prefix}{key}={names}"

    def _is_hydras(self, override: Override) -> bool:
        own = override.key.startswith("hydra") or override.prefix == "~" or "@" in override.key
        return own or self._is_group(override)

    def _is_group(self, override: Override) -> bool:
        # The other commands have keys, such as task, that are no groups for them.
        applies = self.config_name not in KINDS or override.prefix or "/" in override.key
        named = not any(isinstance(value, dict) for value in override.values)
        return bool(applies and named and override.prefix != "~" and self._choices(override.key))

    def _choices(self, group: str) -> list[str]:
        if group not in self._options:
            known = self._repository.get_group_options  # the loader's copies every config first
            self._options[group] = known(group) if re.fullmatch(r"[\w/-]+", group) else []
        return self._options[group]


@contextlib.contextmanager
def composing(
    config_name: str = "config", config_dir: Path | None = None, classes: Sequence[type] = ()
) -> Iterator[Composer]:
    """Hydra's errors leave as one line. A caller's own Hydra application is left as it was."""
    store, version = ConfigStore.instance(), hydra.version.VersionBase.instance()
    base = version.getbase()
    hydra.version.setbase("1.3")
    try:
        composer = Composer(config_name, config_dir, classes)  # Hydra's plug-ins fill the store
        repo, store.repo = (
            store.repo,
            {k: v for k, v in store.repo.items() if "hydra" in k or k[0] == "_"},
        )
        try:
            _store_groups(store, config_name)
            yield composer
        finally:
            store.repo = repo
    except UnicodeDecodeError as error:
        raise UsageError(f"a file in {config_dir} is not UTF-8: save it as UTF-8") from error
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = "invalid YAML: " * isinstance(error, YAMLError)
        text = str(error).partition("\nConfig search path")[0]
        raise UsageError(cause + " ".join(text.split())) from error
    finally:
        version.version_base = base


def _store_groups(store: ConfigStore, config_name: str) -> None:
    """The groups that are generated from classes. They are plain, so Hydra checks no value."""
    for kind in (config_name,) if config_name in KINDS else ("layer", "pretrained"):
        node = {"kind": kind} | defaults_of(kind_of(kind).schema)
        if kind == "layer":
            del node["layer"], node["task"]
        store.store(group="schema", name=kind, node=node, package="_global_")
    if config_name in KINDS:
        store.store(config_name, {"defaults": [{"schema": config_name}, "launching", "_self_"]})
        return
    for name in list_layers():
        with contextlib.suppress(UsageError):  # a broken entry point matters only once chosen
            store.store(group="layer", name=name, node=layer_defaults(name, layer_class(name)))
    for name in list_tasks():
        with blaming(f"task {name}"):
            node = {"task": task_defaults(name), "train": train_defaults(name)}
        store.store(group="task", name=name, node=node, package="_global_")


def _refuse_shadowed(config: DictConfig, config_name: str) -> None:
    """Hydra takes memarch's file where the user has one of the same name."""
    runtime = config.hydra.runtime
    folders = [Path(source.path) for source in runtime.config_sources if source.schema == "file"]
    choices: Mapping[str, str | None] = runtime.choices
    chosen = (f"{group.partition('@')[0]}/{choice}" for group, choice in choices.items())
    names = (config_name.removesuffix(".yaml"), "launching", *chosen)
    for name, folder in itertools.product(names, folders):
        ours, theirs = OURS / f"{name}.yaml", folder / f"{name}.yaml"
        if ours.is_file() and theirs.is_file() and ours.read_bytes() != theirs.read_bytes():
            raise UsageError(f"{theirs} has the name of memarch's own {ours}; rename yours")

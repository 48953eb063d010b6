"""The launcher that a config names, and other Hydra plug-ins: launchers and sweepers."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from memarch.errors import UsageError
from memarch.results.validation import validation_accuracy
from memarch.sweep.compose import Composer
from memarch.sweep.job import JobSpec
from memarch.sweep.launchers import Call, Finished, Launcher, LocalLauncher, SubmititLauncher
from memarch.sweep.overrides import quoted
from memarch.sweep.runner import run_jobs

log = logging.getLogger(__name__)


def launcher_for(composer: Composer, config: DictConfig, spare_caller: bool = False) -> Launcher:
    if config.hydra.callbacks or config.hydra.job.chdir:
        raise UsageError("hydra.callbacks and hydra.job.chdir have no effect on memarch's jobs")
    os.environ.update({name: str(value) for name, value in config.hydra.job.env_set.items()})
    settings: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
    package, _, name = settings.pop("_target_").rpartition(".")
    if name == "BasicLauncher":
        return Launcher()
    if name == "JoblibLauncher":
        return LocalLauncher(settings["n_jobs"], spare_caller)
    if "submitit" in package:
        return SubmititLauncher(name.removesuffix("Launcher").lower(), settings)
    return PluginLauncher(composer, config)


class PluginLauncher(LocalLauncher):
    """Any other of Hydra's launchers, such as Ray's. Each of its jobs makes one of the calls."""

    runs_here = False

    def __init__(self, composer: Composer, config: DictConfig) -> None:
        super().__init__()
        self.context = HydraContext(composer.hydra.config_loader, Callbacks(config))
        self.config = config

    def launch(self, calls: Sequence[Call]) -> Finished:
        launcher = Plugins.instance().instantiate_launcher(
            self.context, lambda config: calls[config.call](), self.config
        )
        out = f"out={quoted(str(self.config.out))}"
        returns = launcher.launch([[f"+call={n}", out] for n in range(len(calls))], 0)
        return enumerate(each.return_value for each in returns)


def minimises(sweeper: DictConfig) -> bool | None:
    """What Optuna's, Ax's or Nevergrad's settings say. None for a sweeper that only enumerates."""
    if (direction := sweeper.get("direction")) is not None:
        if not isinstance(name := getattr(direction, "name", direction), str):
            raise UsageError("a job has one objective, so hydra.sweeper.direction takes one value")
        return name.lower() == "minimize"
    if (maximize := OmegaConf.select(sweeper, "optim.maximize")) is not None:
        return not maximize
    return OmegaConf.select(sweeper, "ax_config.experiment.minimize")


def objective(config: DictConfig, minimised: bool | None) -> float | None:
    """For another Hydra sweeper: one job's validation accuracy, or its error if that is minimised.

    A job that diverges, does not learn or does not fit is the worst. Only a crash is an error.
    """
    values: Any = OmegaConf.to_container(config, resolve=True)
    if (kind := values.pop("kind")) != "layer" and minimised is not None:
        raise UsageError(f"a {kind} job has only test scores, which no search may optimise")
    sweep = run_jobs([JobSpec.of(kind, values)], Launcher())
    [records] = sweep.records.values()
    if minimised is None or not records or any(record.status == "failed" for record in records):
        sweep.raise_for_problems()
    for problem in sweep.problems:
        log.warning("%s", problem)
    accuracy = validation_accuracy(records)
    return 1 - accuracy if minimised and accuracy is not None else accuracy

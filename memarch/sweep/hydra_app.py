"""What Hydra calls: the task function for one job, and the sweep over many."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from memarch.errors import UsageError
from memarch.results.records import Record
from memarch.sweep.launching import execute_as_worker, is_local, launch
from memarch.sweep.plan import Plan
from memarch.sweep.pretrained import is_pretrained, run_pretrained
from memarch.sweep.resolve import resolve
from memarch.sweep.session import run_plans
from memarch.sweep.worker import current_record, execute

SWEEPER = "hydra_plugins.memarch_sweeper.GridSweeper"


class PastHydra(BaseException):
    """Carries its cause past Hydra, which would print the job's overrides above the message."""


def task_function(config: DictConfig) -> float:
    """Run one job, and return its mean accuracy for sweepers that optimise."""
    try:
        return _run_job(config)
    except Exception as error:
        if HydraConfig.get().mode == RunMode.RUN:
            raise PastHydra from error
        raise


def _run_job(config: DictConfig) -> float:
    hydra = HydraConfig.get()
    if is_pretrained(config):
        return _mean_accuracy(*run_pretrained([config], Path(hydra.runtime.cwd)))
    plan = resolve(config, Path(hydra.runtime.cwd))
    if hydra.mode == RunMode.MULTIRUN and hydra.sweeper._target_ == SWEEPER:
        execute_as_worker(plan)
    else:
        run_plans([plan], lambda missing: execute(plan))
    return _mean_accuracy(current_record(plan))


def _mean_accuracy(record: Record | None) -> float:
    scores = [row["accuracy"] for row in record.rows if row["status"] == "ok"] if record else []
    return fmean(scores) if scores else float("nan")


def sweep(
    context: HydraContext,
    config: DictConfig,
    launcher: Launcher,
    grids: Sequence[Mapping[str, object]],
    arguments: Sequence[str],
) -> None:
    """Run every combination of each grid, with the command line's overrides on top."""
    overrides: dict[tuple[Path, str], list[str]] = {}
    plans, taken = [], set[Path]()
    compose = _composer(context, config)
    combinations = _combinations(context, grids, arguments)
    runs_here = is_local(launcher)
    if is_pretrained(config):
        if not runs_here:
            raise UsageError("pretrained jobs share one model, and take no cluster launcher")
        run_pretrained(list(map(compose, combinations)), Path(config.hydra.runtime.cwd))
        return
    for combination in combinations:
        plan = resolve(compose(combination), Path(config.hydra.runtime.cwd))
        if (plan.out, plan.job_id) not in overrides:
            if plan.record_path in taken:
                raise UsageError(
                    f"two different layers are both called {plan.layer_name}; "
                    "give each config a name"
                )
            taken.add(plan.record_path)
            overrides[plan.out, plan.job_id] = list(combination)
            plans.append(plan)

    def start(batch: Sequence[Plan]) -> Sequence[JobReturn]:
        return launcher.launch([overrides[plan.out, plan.job_id] for plan in batch], 0)

    run_plans(plans, lambda batch: launch(launcher, batch, start), runs_here=runs_here)


def _composer(context: HydraContext, config: DictConfig) -> Callable[[Sequence[str]], DictConfig]:
    """Composing takes Hydra a fifth of a second, so jobs that differ in plain values share it."""
    parser = OverridesParser.create(config_loader=context.config_loader)

    @cache
    def composed(overrides: tuple[str, ...]) -> DictConfig:
        whole = context.config_loader.load_sweep_config(config, list(overrides))
        return OmegaConf.masked_copy(whole, [str(key) for key in whole if key != "hydra"])

    def compose(overrides: Sequence[str]) -> DictConfig:
        plain = [o for o in overrides if o.startswith(("seed=", "budget="))]
        values = {o.key_or_group: o.value() for o in parser.parse_overrides(plain)}
        merged = OmegaConf.merge(composed(tuple(o for o in overrides if o not in plain)), values)
        assert isinstance(merged, DictConfig)
        return merged

    return compose


def _combinations(
    context: HydraContext, grids: Sequence[Mapping[str, object]], arguments: Sequence[str]
) -> list[tuple[str, ...]]:
    parser = OverridesParser.create(config_loader=context.config_loader)
    combinations: list[tuple[str, ...]] = []
    for grid in grids:
        choices: dict[str, list[str]] = {}
        for override in parser.parse_overrides(
            [*(f"{k}={v}" for k, v in grid.items()), *arguments]
        ):
            key = override.get_key_element()
            if not override.is_sweep_override():
                choices[key] = [str(override.input_line)]
            elif override.is_discrete_sweep():
                choices[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
            else:
                raise UsageError(f"{override.input_line} is not a list of values to sweep")
        combinations += itertools.product(*choices.values())
    if not combinations:
        raise UsageError("the sweep has no jobs")
    return list(dict.fromkeys(combinations))

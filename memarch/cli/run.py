"""`memarch run`, and each command that is one kind of job: Hydra's command line, and `--plugin`."""

import argparse
import inspect
import os
import sys
import textwrap
from collections.abc import Sequence
from functools import partial
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import DictConfig

from memarch.errors import UsageError
from memarch.files import user_path
from memarch.sweep import plugins
from memarch.sweep.compose import Composer, composing
from memarch.sweep.hydra_launch import launcher_for, minimises, objective
from memarch.sweep.job import Job, kind_of
from memarch.sweep.machine import tune_process
from memarch.sweep.overrides import Override, quoted
from memarch.sweep.runner import JobsFailed, Sweep, run_jobs
from memarch.sweep.settings import REQUIRED, described

OUR_SWEEPER = "memarch"


def main(arguments: list[str], kind: str | None = None) -> int:
    """`kind` is that of a command of its own. `memarch run` takes it from the config."""
    parser = get_args_parser()
    parser.prog, parser.allow_abbrev = kind_of(kind or "layer").command, False
    parser.add_argument("--plugin", action="append", default=[], help="a file or module of layers")
    flags, rest = parser.parse_known_intermixed_args(arguments)
    if kind and flags.help:
        print(_help(kind_of(kind)))
        return 0
    if flags.experimental_rerun or flags.config_path:
        raise UsageError("use --config-dir for your own configs, and force=true to run again")
    folder = flags.config_dir and user_path(flags.config_dir)
    located = list(map(plugins.locate, flags.plugin))
    with plugins.forgotten_afterwards():
        for plugin in located:
            plugins.load_plugin(plugin)
        with composing(flags.config_name or kind or "config", folder) as composer:
            try:
                given = [*flags.overrides, *rest]
                if located:
                    given.append(f"plugins=[{','.join(map(quoted, located))}]")
                _run(composer, parser, flags, given, as_text=bool(kind))
            except JobsFailed as failures:
                print(f"memarch: {failures}", file=sys.stderr)
                return 1
    return 0


def _run(
    composer: Composer,
    parser: argparse.ArgumentParser,
    flags: argparse.Namespace,
    arguments: Sequence[str],
    as_text: bool,
) -> None:
    overrides = composer.parse(arguments, as_text, flags.multirun)
    hydra, name = composer.hydra, composer.config_name
    fixed = [override for override in overrides if len(override.values) == 1]

    def for_hydra(chosen: Sequence[Override]) -> list[str]:
        return [composer.spelled(override) for override in chosen]

    if flags.help or flags.hydra_help:
        flags.overrides = for_hydra(fixed)
        (hydra.app_help if flags.help else hydra.hydra_help)(name, parser, flags)
    elif flags.cfg:
        hydra.show_cfg(name, for_hydra(fixed), flags.cfg, flags.package, flags.resolve)
    elif flags.info:
        hydra.show_info(flags.info, name, for_hydra(fixed))
    elif flags.shell_completion:
        hydra.shell_completion(name, list(arguments))
    elif _is_for_another_sweeper(own := composer.config(fixed).hydra, flags.multirun):
        job = partial(objective, minimised=minimises(own.sweeper))
        hydra.multirun(name, job, for_hydra(overrides), with_log_configuration=False)
    else:
        specs, config = composer.sweep(overrides, flags.multirun)
        tune_process()
        sweep = run_jobs(specs, launcher_for(composer, config))
        if "WANDB_SWEEP_ID" in os.environ:
            _answer_agent(sweep)
        else:
            sweep.raise_for_problems()


def _answer_agent(sweep: Sweep) -> None:
    """`wandb agent` gives up after a few runs that exit with an error, so only a crash does."""
    from memarch.report.wandb_mirror import log_trial

    records = [record for own in sweep.records.values() for record in own]
    if any(record.status == "failed" for record in records):
        sweep.raise_for_problems()
    job = next(iter(sweep.records))
    log_trial(records, job.out, job.settings.wandb.mode)


def _is_for_another_sweeper(hydra: DictConfig, multirun: bool) -> bool:
    sweeps = multirun or hydra.mode == RunMode.MULTIRUN
    return sweeps and hydra.runtime.choices["hydra/sweeper"] != OUR_SWEEPER


def _help(kind: type[Job]) -> str:
    lines = [f"usage: {kind.command} [-m] [KEY=VALUE ...]", "", inspect.getdoc(kind) or "", ""]
    lines += [
        "-m sweeps values such as seed=0,1,2; hydra/launcher=NAME says where.",
        "",
        "settings:",
    ]
    for key, default, doc in described(kind.schema):
        lines.append(f"  {key}={_shown(default)}")
        lines += textwrap.wrap(doc, 96, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_shown, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return "(required)" if value == REQUIRED else str(value)

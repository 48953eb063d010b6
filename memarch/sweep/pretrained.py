"""`+experiment=pretrained`: its jobs run in this process, since they share one model."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock
from omegaconf import DictConfig

from memarch.digests import digest, fingerprint
from memarch.errors import UsageError, require_between, unknown
from memarch.results import extras
from memarch.results.panels import grouped
from memarch.results.records import Record, flatten
from memarch.sweep.config import GRID_KEYS, PretrainedConfig, WandbSettings
from memarch.sweep.machine import named_device
from memarch.sweep.plan import spell
from memarch.sweep.preflight import check_writable
from memarch.sweep.progress import counting
from memarch.sweep.resolve import check_shared_settings, resolve_grid, typed_config
from memarch.sweep.session import raise_for
from memarch.sweep.worker import SCRATCH
from memarch.text import recording
from memarch.text.curves.settings import FULL, PRESSES, Policy, Trial
from memarch.text.models import ModelSettings, require_extra
from memarch.units import format_bytes, parse_budget

if TYPE_CHECKING:
    from memarch.text.curves.scoring import Scores

TASK = "text_recall"
METHOD = (
    "A model reads the facts and Δ sentences of filler, its cache is cut to B bytes, and only then "
    "is each question asked, alone. An answer is the model's greedy choice among 64 places. "
    "Eviction follows the reading, so the whole cache (full_cache_bytes) exists for a moment."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    trial: Trial
    policy: Policy
    config: dict[str, Any]
    """Resolved and normalised, without the settings that cannot change a number."""
    out: Path
    wandb: WandbSettings

    @property
    def label(self) -> str:
        budget = format_bytes(self.policy.budget)
        return f"{self.policy.name} budget={budget} seed={self.trial.seed}"

    def changed(self, *prefixes: str) -> str:
        defaults = dict(flatten(asdict(PretrainedConfig())))
        settings = ((k, v) for k, v in sorted(flatten(self.config)) if k.startswith(prefixes))
        return spell({k: v for k, v in settings if k not in defaults or defaults[k] != v})


def is_pretrained(composed: DictConfig) -> bool:
    return "policy" in composed and "train" not in composed


def run_pretrained(configs: Sequence[DictConfig], cwd: Path) -> list[Record]:
    """Check every job, run what is missing, then publish."""
    resolved = (_resolve(config, cwd) for config in configs)
    jobs = list({repr((job.out, job.config)): job for job in resolved}.values())
    for job in jobs:
        check_writable(job.out)
    for name in sorted({str(n) for c in configs for n in c.press} - {c.policy for c in configs}):
        log.warning("press.%s has no effect, since no job has policy=%s", name, name)
    require_extra("transformers", "kvpress")
    records: list[tuple[Job, Record]] = []
    try:
        _run(jobs, records)
    except KeyboardInterrupt:
        _publish(records)
        raise
    _publish(records)
    problems = [f"{j.label}: failed: {r.reason}" for j, r in records if r.status == "failed"]
    raise_for(problems, len(jobs))
    return [record for _, record in records]


def _resolve(composed: DictConfig, cwd: Path) -> Job:
    config = typed_config(PretrainedConfig, composed)
    for name in config.press:
        if name not in PRESSES or not isinstance(config.press[name], dict):
            raise UsageError(
                f"press.{name} is no policy's options; write them as +press.snapkv.window_size=16"
            )
    if config.policy not in (FULL, *PRESSES):
        raise unknown("policy", config.policy, (FULL, *PRESSES))
    check_shared_settings(config)
    require_between(1, 2**16, **{"score.episodes": config.score.episodes})
    defaults = {axis: getattr(PretrainedConfig(), axis) for axis in GRID_KEYS}
    grid = defaults | resolve_grid({a: getattr(config, a) for a in GRID_KEYS}, defaults, TASK)
    model = ModelSettings(**vars(config.model), device=str(named_device(config.device)))
    model.validate()
    episodes, seed, threads = config.score.episodes, config.seed, config.threads
    trial = Trial(model, config.task, grid["delay"], grid["interference"], episodes, seed, threads)
    config.task.validate()
    for cell in trial.cells():
        config.task.check_cell(*cell)
    policy = Policy(config.policy, parse_budget(config.budget), config.press.get(config.policy, {}))
    own = {"budget": policy.budget, "press": {policy.name: policy.options}, **grid}
    settings = {k: v for k, v in (asdict(config) | own).items() if k not in ("out", "wandb")}
    return Job(trial, policy, settings, cwd / Path(config.out).expanduser(), config.wandb)


def _run(jobs: list[Job], records: list[tuple[Job, Record]]) -> None:
    # Imported late, so that a bad setting is refused before transformers has loaded.
    from memarch.text.curves.answers import Answerer
    from memarch.text.curves.scoring import Scorer
    from memarch.text.local import LocalModel

    def scorers(same_model: list[Job]) -> list[tuple[list[Job], Scorer]]:
        first = same_model[0]
        answerer = Answerer(LocalModel(first.trial.model, None), first.out / "answers")
        groups = grouped(same_model, lambda job: repr(job.trial)).values()
        return [(g, Scorer(g[0].trial, [job.policy for job in g], answerer)) for g in groups]

    models = grouped(jobs, lambda job: repr((job.out, job.trial.model))).values()
    pending = [pair for same_model in models for pair in scorers(same_model)]
    done = 0
    for group, scorer in pending:
        torch.set_num_threads(scorer.trial.threads)
        done += len(group) * scorer.check()
    if done:
        print(f"{done} of {len(jobs)} jobs are already done", file=sys.stderr)
    total = sum(len(scorer.trial.cells()) * scorer.trial.episodes for _, scorer in pending)
    with counting("episodes", total) as (advance, say):
        while pending:
            group, scorer = pending.pop(0)  # lets go of a model once its jobs are done
            torch.set_num_threads(scorer.trial.threads)
            (group[0].out / SCRATCH).mkdir(parents=True, exist_ok=True)
            # A second sweep in this directory waits here, and then finds the answers stored.
            with FileLock(group[0].out / SCRATCH / "pretrained.lock"):
                for job, scores in zip(group, scorer.score(advance), strict=True):
                    record = _save(job, scores, scorer.answerer.model.identity)
                    records.append((job, record))
                    status = "" if record.status == "ok" else f", {record.status}: {record.reason}"
                    say(f"[{len(records)}/{len(jobs)}] {job.label}: {record.seconds:.1f} s{status}")


def _save(job: Job, scores: "Scores", identity: dict[str, Any]) -> Record:
    model, folder = job.trial.model, Path(recording.__file__).parent
    weights = identity.get("files") or identity["revision"]
    sources = fingerprint(folder / "local.py", *sorted(folder.glob("curves/*.py")))
    return recording.save_results(
        job.out,
        task=TASK,
        layer=job.policy.name,
        rows=scores.rows,
        config=job.config | {"wandb": asdict(job.wandb), "weights": weights},
        axes=GRID_KEYS,
        protocol=job.changed("task.", "score."),
        variant=job.changed("task.", "score.", "model.", "press.", "threads"),
        seed=job.trial.seed,
        columns={
            "budget_bytes": job.policy.budget,
            "state_dtype": scores.dtype or model.dtype,
            "model": model.name,
        },
        extras=[
            extras.note("Method", METHOD),
            extras.table(
                "Models", ["model", "revision", "dtype"], [[model.name, weights, model.dtype]]
            ),
        ],
        seconds=scores.seconds,
        device=model.device,
        grid={axis: job.config[axis] for axis in GRID_KEYS},
        # Other weights under the same name are never pooled with these, as other code is not.
        code_id=digest(sources, weights),
    )


def _publish(records: list[tuple[Job, Record]]) -> None:
    for out, wandb in {job.out: job.wandb for job, _ in records}.items():
        recording.publish(out, asdict(wandb))

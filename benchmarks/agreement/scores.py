"""Run the jobs, find their figures among a directory's records, and keep those in a CSV file."""

import csv
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

import memarch
from benchmarks.agreement.design import CROSSED, SEEDS, STATED, Job, Prediction, jobs_for
from benchmarks.agreement.published import layer_of
from memarch.files import write_atomically
from memarch.results.records import Record, read_records
from memarch.results.settings import NO_EFFECT, flatten, spell, without
from memarch.sweep.job import JobSpec
from memarch.sweep.kinds.layer import LayerJob

SAVED = Path(__file__).parents[1] / "results" / "agreement.csv"
UNLEARNT = {"failed_to_learn", "diverged"}
"""Such a seed scores chance: leaving it out would hide a prediction that a user would have met."""


class Score(NamedTuple):
    value: float
    status: str = "ok"


Scores = dict[tuple[Job, str, int], Score]
"""By job, the name of the figure, and seed."""


def run(jobs: Sequence[Job], directory: Path, changes: Mapping[str, Any] = {}) -> None:
    sweeps = defaultdict(list)
    for job in jobs:
        sweeps[job.task, job.budget].append(job)
    for (task, budget), alike in sweeps.items():
        layers = [layer_of(job.model) for job in alike]
        memarch.run(layers, budget, list(SEEDS), task, {**alike[0].settings, **changes}, directory)


def resolved(job: Job, changes: Mapping[str, Any] = {}) -> LayerJob:
    """Its first seed, with every setting checked and filled in."""
    values = OmegaConf.create({"layer": layer_of(job.model), "task": {"name": job.task}})
    for key, value in {"budget": job.budget, **job.settings, **changes}.items():
        OmegaConf.update(values, key, value)
    given: Any = OmegaConf.to_container(values)
    return LayerJob(JobSpec.of("layer", given).settings)


def collect(directory: Path, changes: Mapping[str, Any] = {}) -> Scores:
    """Only records with a job's very settings count, so the directory may hold any other sweep."""
    records = {(_identity(r.config), r.config.get("seed")): r for r in read_records(directory)}
    scores = {}
    for prediction in [*STATED, *CROSSED]:
        for job in jobs_for([prediction]):
            planned = resolved(job, changes)
            chance, identity = planned.setup.task.chance(), _identity(planned.config)
            for seed in SEEDS:
                record = records.get((identity, seed))
                if record and (score := score_of(record, prediction, chance)):
                    scores[job, prediction.figure.__name__, seed] = score
    return scores


def score_of(record: Record, prediction: Prediction, chance: float) -> Score | None:
    """A job that crashed or did not fit says nothing about its layer, and has none."""
    if not {row["status"] for row in record.rows} <= {"ok", *UNLEARNT}:
        return None
    rows = [
        row | {"chance": chance} | ({"accuracy": chance} if row["status"] in UNLEARNT else {})
        for row in record.rows
    ]
    status = next((row["status"] for row in rows if row["status"] in UNLEARNT), "ok")
    return Score(round(prediction.figure(rows), 6), status)


def _identity(config: Mapping[str, Any]) -> str:
    return spell(without(dict(flatten(config)), (*NO_EFFECT, "seed", "device")))


def save(scores: Scores, path: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["task", "model", "budget", "figure", "seed", "value", "status"])
    writer.writerows([*job, figure, seed, *score] for (job, figure, seed), score in scores.items())
    write_atomically(path, text.getvalue())


def load(path: Path) -> Scores:
    scores = {}
    for row in csv.DictReader(path.read_text("utf-8").splitlines()):
        job = Job(row["task"], row["model"], int(row["budget"]) if row["budget"] else None)
        scores[job, row["figure"], int(row["seed"])] = Score(float(row["value"]), row["status"])
    return scores

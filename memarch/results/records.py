"""One JSON file for each job, under DIR/jobs. Everything else in DIR can be rebuilt from them."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from memarch.digests import digest
from memarch.errors import UsageError
from memarch.files import write_atomically
from memarch.results.damage import STATUSES, check_content
from memarch.results.settings import (
    TASK_CODE,
    Settings,
    changed,
    problem_and_method,
    spell,
    without,
)
from memarch.version import PROTOCOL_VERSION

RECORD_VERSION = 3
ROUNDING, NOISE_FLOOR = 1e-4, 1e-6
"""Behaviours agree to the first share of each entry's norm, plus the second of the largest."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Record:
    """docs/results.md describes each field."""

    job_id: str
    config_id: str
    training_id: str = ""
    code_id: str
    kernels_id: str = ""
    behaviour: list[list[float]] = field(default_factory=list)
    config: dict[str, Any]
    problem: Settings | None = None
    """None if the record is too old to hold its whole settings."""
    method: Settings = field(default_factory=dict)
    columns: dict[str, Any]
    axes: list[str]
    rows: list[dict[str, Any]]
    trainings: list[dict[str, Any]] = field(default_factory=list)
    extras: list[dict[str, Any]] = field(default_factory=list)
    card: dict[str, Any] = field(default_factory=dict)
    """A plug-in's. A report looks up those of the built-in layers."""
    traceback: str = ""
    finished: str = ""
    confirmed: str = ""
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return min((row["status"] for row in self.rows), key=STATUSES.index)

    @property
    def reason(self) -> str:
        return next(row["reason"] for row in self.rows if row["status"] == self.status)

    @property
    def latest(self) -> str:
        """When a sweep last found this record's code current."""
        return self.confirmed or self.finished

    def path(self, directory: Path) -> Path:
        layer = re.sub(r"[^A-Za-z0-9_]", "_", self.columns["layer"])[:60]
        return directory / "jobs" / f"{layer}-{self.config_id}.json"

    def has_code_of(self, other: "Record") -> bool:
        """A job that could run no Triton kernel goes with any version of them."""
        kernels = {self.kernels_id, other.kernels_id} - {""}
        same_source = self.code_id == other.code_id and len(kernels) < 2
        return same_source and behave_alike(self.behaviour, other.behaviour)


def outline_record(
    *,
    task: str,
    layer: str,
    seed: int,
    device: str,
    config: dict[str, Any],
    problem: Settings,
    defaults: Settings,
    axes: Sequence[str],
    cells: Sequence[Mapping[str, Any]],
    code_id: str,
    method: Settings | None = None,
    behaviour: Sequence[list[float]] = (),
    **columns: Any,
) -> Record:
    """The record that a job will write, with its identities but no scores. Every kind uses it.

    Between them `problem` and `method` hold every setting that can change a score. Records with
    an equal `problem` are ranked together. The labels name what differs from `defaults`.
    """
    method = method or {}
    settings = without(problem, [TASK_CODE])
    own = {
        "protocol_version": PROTOCOL_VERSION,
        "task": task,
        "format": "text",
        "layer": layer,
        "family": "pretrained",
        "update": "online",
        "variant": spell(changed(settings | method, defaults)),
        "protocol": spell(changed(settings, defaults)),
        "budget_bytes": None,
        "state_dtype": "",
        "seed": seed,
        "device": device.partition(":")[0],
        **columns,
    }
    named = ("protocol_version", "task", "format", "layer", "budget_bytes", "seed", "device")
    grid = [[cell[axis] for axis in axes] for cell in cells]
    config_id = digest([own[name] for name in named], settings, method, grid)
    return Record(
        job_id=digest(config_id, code_id, behaviour, problem.get(TASK_CODE)),
        config_id=config_id,
        code_id=code_id,
        behaviour=list(behaviour),
        config=config,
        problem=problem,
        method=method,
        columns=own,
        axes=list(axes),
        rows=[{"extrapolated": False, **cell} for cell in cells],
    )


def behave_alike(first: Sequence[list[float]], second: Sequence[list[float]]) -> bool:
    """Each entry is a tensor's norm, then a random projection of it."""
    floor = NOISE_FLOOR * max((entry[0] for entry in first), default=0)
    return len(first) == len(second) and all(
        abs(a - b) <= ROUNDING * ours[0] + floor
        for ours, theirs in zip(first, second, strict=True)
        for a, b in zip(ours, theirs, strict=False)
    )


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def write_record(directory: Path, record: Record) -> None:
    """An earlier run's scores for the same settings are kept under jobs/superseded."""
    path = record.path(directory)
    previous = read_record(path, quiet=True)
    if previous and previous.finished != record.finished:
        kept = path.parent / "superseded" / f"{previous.job_id}.json"
        if any(row["status"] == "ok" for row in previous.rows):
            write_atomically(kept, path.read_bytes())
    content = {"format_version": RECORD_VERSION, **vars(record)}
    write_atomically(path, json.dumps(content, allow_nan=False, separators=(",", ":")))


def read_record(path: Path, quiet: bool = False) -> Record | None:
    """None if the file is missing or damaged, in which case its job counts as not run."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content.pop("format_version")) <= RECORD_VERSION:
            check_content(content)
            return Record(**content if version == RECORD_VERSION else _migrated(content))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        if not quiet:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            log.warning("%s is damaged (%s) and is left out; run its sweep again", path, cause)
        return None
    raise UsageError(f"{path} has record format {version}; upgrade memarch to read it")


def read_records(directory: Path) -> list[Record]:
    """The current records, with those of the most recent code last."""
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory")
    paths = sorted((directory / "jobs").glob("[!.]*.json"))
    records = [record for path in paths if (record := read_record(path))]
    if not records:
        cause = "every record in its jobs folder is damaged" if paths else "it has no jobs/*.json"
        raise UsageError(f"{directory} holds no results: {cause}")
    return sorted(records, key=lambda record: record.latest)


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 hold whole settings only for layers and pretrained models, in `config`."""
    config = content["config"]
    kind = "layer" if "train" in config else "pretrained" if "press" in config else None
    if kind is None:
        return content
    problem, method = problem_and_method(kind, config)
    return content | {"problem": problem, "method": method}

"""One JSON file for each job, under DIR/jobs. Everything else in DIR can be rebuilt from them."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from memarch.errors import UsageError
from memarch.files import write_atomically
from memarch.results.extras import checked

RECORD_VERSION = 2
"""Format 2 adds `extras`. A record without any is still written in format 1."""
STATUSES = ("failed", "diverged", "ok", "infeasible", "not_applicable")
"""A job has the first of these that any of its rows has."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Record:
    job_id: str
    """The resolved config and the code behind it."""
    config_id: str
    """The resolved config alone. A directory has one current record for each."""
    training_id: str
    code_id: str
    """The layer's source and the shared code."""
    config: dict[str, Any]
    columns: dict[str, Any]
    """The table's columns that are the same in every row of this job."""
    axes: list[str]
    rows: list[dict[str, Any]]
    """One for each cell. `episodes` lists the accuracy of each test episode."""
    trainings: list[dict[str, Any]] = field(default_factory=list)
    extras: list[dict[str, Any]] = field(default_factory=list)
    """Notes, tables and charts for report.html, made by `memarch.results.extras`."""
    traceback: str = ""
    finished: str
    """ISO 8601, in UTC."""
    confirmed: str = ""
    """When a sweep last found this code current, if other code had run since `finished`."""
    seconds: float
    versions: dict[str, str]
    hardware: dict[str, Any]

    @property
    def series(self) -> tuple[str, ...]:
        return tuple(self.columns[name] for name in ("task", "format", "layer", "variant"))

    @property
    def status(self) -> str:
        return min((row["status"] for row in self.rows), key=STATUSES.index)

    @property
    def reason(self) -> str:
        return next(row["reason"] for row in self.rows if row["status"] == self.status)


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested config's values, under dotted keys."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def record_path(directory: Path, layer: str, config_id: str) -> Path:
    return directory / "jobs" / f"{re.sub(r'[^A-Za-z0-9_]', '_', layer)[:60]}-{config_id}.json"


def write_record(directory: Path, record: Record) -> None:
    """A record made by other code for the same config is kept under jobs/superseded."""
    path = record_path(directory, record.columns["layer"], record.config_id)
    previous = read_record(path, quiet=True)
    if previous and previous.job_id != record.job_id:
        write_atomically(path.parent / "superseded" / f"{previous.job_id}.json", path.read_bytes())
    content = {"format_version": RECORD_VERSION, **asdict(record)}
    if not record.extras:
        del content["extras"]
        content["format_version"] = 1
    write_atomically(path, json.dumps(content, allow_nan=False, separators=(",", ":")))


def confirm_records(directory: Path, job_ids: set[str]) -> None:
    """Mark these jobs' code as the current one, as when an edit has been undone."""
    records = read_records(directory)
    latest = {record.series: record.code_id for record in records}
    for record in records:
        if record.job_id in job_ids and record.code_id != latest[record.series]:
            write_record(directory, replace(record, confirmed=timestamp()))


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def read_record(path: Path, quiet: bool = False) -> Record | None:
    """None if the file is missing or damaged, in which case its job counts as not run."""
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format_version")
        if version <= RECORD_VERSION:
            record = Record(**content)
            record.status  # noqa: B018 (raises unless the rows are whole)
            for extra in record.extras:
                checked(extra)
            return record
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        if not quiet:
            log.warning("%s is damaged and is left out; run its sweep again to replace it", path)
        return None
    raise UsageError(f"{path} has record format {version}; upgrade memarch to read it")


def read_records(directory: Path) -> list[Record]:
    """The current records, with those of the most recent code last."""
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory")
    paths = sorted((directory / "jobs").glob("[!.]*.json"))
    records = [record for path in paths if (record := read_record(path))]
    if not records:
        raise UsageError(f"{directory} holds no results: there are no records in its jobs folder")
    return sorted(records, key=lambda record: record.confirmed or record.finished)

"""Reading a user's records from JSONL, a JSON array or Parquet."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memarch.errors import UsageError, first_line
from memarch.files import user_path
from memarch.text.models import require_extra

Located = tuple[str, dict[str, Any]]
"""Where a record is, such as "tasks.jsonl line 3", and the record."""

FORMS = "give JSONL with one record on each line, a JSON array or Parquet"


def read_records(path: str | os.PathLike[str]) -> Iterator[Located]:
    """The format is told from the content. JSONL and Parquet are read a little at a time."""
    path = user_path(path)
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    where = None
    for where, record in _parquet(path) if start == b"PAR1" else _json(path, start):
        if not isinstance(record, dict):
            shown = json.dumps(record, ensure_ascii=False)[:40]
            raise UsageError(f"{where}: a record must be a JSON object, {{...}}, not {shown}")
        yield where, record
    if where is None:
        raise UsageError(f"{path} holds no records")


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    require_extra("pyarrow")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(16) for row in batch.to_pylist())
            yield from ((f"{path} row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not a whole Parquet file: {first_line(error)}") from error


def _json(path: Path, start: bytes) -> Iterator[tuple[str, Any]]:
    lines = _lines(path, json.detect_encoding(start))
    for index, (number, line) in enumerate(pair for pair in lines if pair[1].strip()):
        if index == 0 and (line.strip() == "{" or line.lstrip().startswith("[")):
            whole = _parse(path, line + "".join(rest for _, rest in lines), number)
            records = enumerate(whole if isinstance(whole, list) else [whole], 1)
            yield from ((f"{path} record {count}", record) for count, record in records)
        else:
            yield f"{path} line {number}", _parse(path, line.rstrip(), number)


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                yield number, line.lstrip("\ufeff")  # joined files have a mark at each start
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)
        raise UsageError(
            f"{path} line {number}: the byte {error.object[error.start]:#04x} is not "
            f"{error.encoding.upper()} text; save the file as UTF-8, or unpack it if compressed"
        ) from error


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        near = text[error.pos : error.pos + 30].partition("\n")[0]
        raise UsageError(
            f"{path} line {line + error.lineno - 1}: not valid JSON at column {error.colno}, "
            f"{repr(near) if near else 'where it ends'}: {error.msg.removesuffix(' at')}; {FORMS}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} from line {line}: {first_line(error)}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record and record[key] != value:
            raise UsageError(f"the field {key!r} is given twice, with different values")
        record[key] = value
    return record

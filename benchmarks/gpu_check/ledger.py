"""A folder in which the workers of one stage claim its items and leave their results."""

import json
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]
"""Its `status` is ok, failed, skipped or unfinished. The last three come with a `detail`."""
UNFINISHED: Result = {"status": "unfinished", "detail": "time ran out"}


@dataclass(frozen=True)
class Ledger:
    folder: Path

    def announce(self, names: Iterable[str]) -> None:
        self._write("names.json", list(names))

    def claim(self, index: int) -> bool:
        """False if another worker has it. Making a link is atomic, and it names its maker."""
        try:
            (self.folder / f"{index}.claim").symlink_to(str(os.getpid()))
        except FileExistsError:
            return False
        return True

    def finish(self, index: int, result: Result) -> None:
        self._write(f"{index}.json", result)

    def claims_of(self, pid: int) -> dict[int, float]:
        """The seconds since this process claimed each of its items."""
        links = (link for link in self.folder.glob("*.claim") if link.readlink().name == str(pid))
        return {int(link.stem): time.time() - link.lstat().st_mtime for link in links}

    def result(self, index: int) -> Result | None:
        return self._read(f"{index}.json")

    def results(self) -> dict[str, Result]:
        names = self._read("names.json") or []
        return {name: self.result(index) or UNFINISHED for index, name in enumerate(names)}

    def _read(self, name: str) -> Any:
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else None

    def _write(self, name: str, value: Any) -> None:
        draft = self.folder / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(value))
        draft.replace(self.folder / name)

"""The text bank: one text for each occupied address, and every write so far, in SQLite."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from memarch.errors import UsageError, unknown
from memarch.text.genmem.addresses import Address, AddressSpace

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"GMem")
OPERATIONS = ("insert", "revise", "retain", "merge", "clear")
WITH_TEXT = ("insert", "revise", "merge")
SCHEMA = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE space (levels TEXT NOT NULL)",
    "CREATE TABLE slots (address TEXT PRIMARY KEY, text TEXT NOT NULL, first_text TEXT NOT NULL)",
    "CREATE TABLE history (step INTEGER PRIMARY KEY, address TEXT NOT NULL,"
    " operation TEXT NOT NULL, old_text TEXT, new_text TEXT)",
)


@dataclass(frozen=True)
class Edit:
    operation: str
    text: str = ""

    def __post_init__(self) -> None:
        if self.operation not in OPERATIONS:
            raise unknown("operation", self.operation, OPERATIONS)
        if bool(self.text.strip()) != (self.operation in WITH_TEXT):
            needs = "needs a" if self.operation in WITH_TEXT else "takes no"
            raise UsageError(f"{self.operation} {needs} text")

    def __str__(self) -> str:
        return f"{self.operation}: {self.text}" if self.text else self.operation

    def applied_to(self, old: str | None) -> str | None:
        """What the slot holds afterwards."""
        if self.operation == "merge":
            return f"{old} {self.text}"
        return old if self.operation == "retain" else self.text or None


class Write(NamedTuple):
    address: Address
    operation: str
    old_text: str | None
    new_text: str | None


class Bank:
    """A write that has returned is on disk. Nothing here computes an address from a text."""

    def __init__(self, path: str | os.PathLike[str], levels: Sequence[int] | None = None) -> None:
        """With `levels`, a missing bank is created."""
        self.path = Path(path)
        space = None if levels is None else AddressSpace(tuple(levels))
        if space is None and not self.path.is_file():
            raise UsageError(f"there is no bank at {self.path}")
        with self._errors():
            self._db = sqlite3.connect(self.path, isolation_level=None, timeout=60)
        try:
            with self._errors():
                self.space = self._open(space)
        except BaseException:
            self._db.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def entries(self) -> dict[Address, str]:
        return self._texts("SELECT address, text FROM slots")

    def first_texts(self) -> dict[Address, str]:
        """What each entry said when it was inserted."""
        return self._texts("SELECT address, first_text FROM slots")

    def history(self) -> list[Write]:
        query = "SELECT address, operation, old_text, new_text FROM history ORDER BY step"
        with self._errors():
            return [Write(_address(key), *rest) for key, *rest in self._db.execute(query)]

    def write(self, address: Address, edit: Edit) -> Write:
        return self.write_all({address: edit})[0]

    def write_all(self, edits: Mapping[Address, Edit]) -> list[Write]:
        """All of them or none."""
        with self._errors(), self._transaction():
            return [self._apply(address, edit) for address, edit in edits.items()]

    @contextlib.contextmanager
    def read_only(self) -> Iterator[None]:
        self._db.execute("PRAGMA query_only = ON")
        try:
            yield
        finally:
            self._db.execute("PRAGMA query_only = OFF")

    def _apply(self, address: Address, edit: Edit) -> Write:
        self.space.check(address)
        key, run = ".".join(map(str, address)), self._db.execute
        (old,) = run("SELECT text FROM slots WHERE address = ?", (key,)).fetchone() or (None,)
        if (old is None) != (edit.operation == "insert"):
            state = "empty" if old is None else "occupied"
            raise UsageError(f"cannot {edit.operation} at {address}: it is {state}")
        new = edit.applied_to(old)
        if old is None:
            run("INSERT INTO slots VALUES (?, ?, ?)", (key, new, new))
        elif new is None:
            run("DELETE FROM slots WHERE address = ?", (key,))
        else:
            run("UPDATE slots SET text = ? WHERE address = ?", (new, key))
        run("INSERT INTO history VALUES (NULL, ?, ?, ?, ?)", (key, edit.operation, old, new))
        return Write(address, edit.operation, old, new)

    def _open(self, space: AddressSpace | None) -> AddressSpace:
        run = self._db.execute
        run("PRAGMA synchronous = FULL")
        if space is not None:
            with self._transaction():
                if not run("SELECT 1 FROM sqlite_master").fetchone():
                    for statement in SCHEMA:
                        run(statement)
                    run("INSERT INTO space VALUES (?)", (json.dumps(space.levels),))
        if run("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise UsageError(f"{self.path} is not a GenMem bank")
        if (version := run("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
            raise UsageError(f"{self.path} has bank format {version}; upgrade memarch to read it")
        own = AddressSpace(tuple(json.loads(run("SELECT levels FROM space").fetchone()[0])))
        if space not in (None, own):
            raise UsageError(f"{self.path} was made with other levels, {list(own.levels)}")
        return own

    def _texts(self, query: str) -> dict[Address, str]:
        with self._errors():
            return dict(sorted((_address(key), text) for key, text in self._db.execute(query)))

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        # The lock is taken before the old text is read, so that two writers cannot lose a merge.
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise OSError(f"{self.path}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise UsageError(f"{self.path} is not a whole GenMem bank: {error}") from error


def _address(key: str) -> Address:
    return tuple(map(int, key.split(".")))

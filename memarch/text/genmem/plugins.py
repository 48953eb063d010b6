"""A user's executor or stream, named as FILE.py:FUNCTION or MODULE:FUNCTION."""

import ast
import importlib
import runpy
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from memarch.digests import digest, essential_code
from memarch.errors import UsageError, blaming
from memarch.files import user_path


def load_function(setting: str, name: str) -> Callable[..., Any]:
    where, function, path = _located(setting, name)
    with blaming(f"{setting}: loading {where}"):
        names = runpy.run_path(str(path)) if path else vars(importlib.import_module(where))
    if not callable(names.get(function)):
        raise UsageError(f"{setting}: {where} has no function {function!r}")
    return names[function]


def function_digest(setting: str, name: str) -> str:
    """Of its file and of what that imports from its own folder. The file is read, and not run."""
    where, function, path = _located(setting, name)
    folder, code = path.parent if path else Path.cwd(), dict[Path, str]()
    with blaming(f"{setting}: loading {where}"):
        if not path and not (spec := find_spec(where)):
            raise ModuleNotFoundError(f"No module named {where!r}")
        pending = [path or Path(str(spec and spec.origin))]
        while pending:
            if (file := pending.pop()) not in code and file.suffix == ".py" and file.is_file():
                code[file] = essential_code(file.read_bytes())
                pending += _imported(file, folder)
    return digest(function, sorted(code.values()), length=12)


def _imported(file: Path, folder: Path) -> Iterator[Path]:
    """Where each import would be, if it is the user's own."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                place = file.parents[level - 1] if level else folder
                parts = (f"{package}.{alias.name}" if package else alias.name).split(".")
                for part in parts if parts[0] != "memarch" else ():
                    place /= part
                    yield from (place.with_suffix(".py"), place / "__init__.py")


def _located(setting: str, name: str) -> tuple[str, str, Path | None]:
    where, _, function = name.rpartition(":")
    if not (where and function.isidentifier()):
        raise UsageError(f"{setting} must be FILE.py:FUNCTION or MODULE:FUNCTION, got {name!r}")
    path = user_path(where).resolve() if where.endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"{setting}: the file {where} does not exist")
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    return where, function, path

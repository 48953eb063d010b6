"""A user's executor or stream, named as FILE.py:FUNCTION or MODULE:FUNCTION."""

import hashlib
import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from memarch.errors import UsageError, first_line


def load_function(setting: str, name: str) -> tuple[Callable[..., Any], str]:
    """With a digest of its file, so that an edit is not answered with saved results."""
    where, _, function = name.rpartition(":")
    if not (where and function.isidentifier()):
        raise UsageError(f"{setting} must be FILE.py:FUNCTION or MODULE:FUNCTION, got {name!r}")
    path = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"{setting}: the file {where} does not exist")
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        names = runpy.run_path(str(path)) if path else vars(importlib.import_module(where))
    except Exception as error:  # a plug-in raises what it likes
        raise UsageError(f"{setting}: {where} failed to load: {first_line(error)}") from error
    if not callable(names.get(function)):
        raise UsageError(f"{setting}: {where} has no function {function!r}")
    source = Path(names["__file__"]).read_bytes() if names.get("__file__") else b""
    return names[function], hashlib.sha256(function.encode() + source).hexdigest()[:12]

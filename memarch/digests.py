"""Short names for data and code. Job ids, seeds and the names of stored files come from them."""

import ast
import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any


def digest(*parts: Any, length: int = 16) -> str:
    """Of JSON data, in up to 64 hexadecimal digits."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:length]


@cache
def fingerprint(*sources: Path) -> str:
    """Of Python files. Comments and layout do not count."""
    return digest([ast.unparse(ast.parse(path.read_bytes())) for path in sources])

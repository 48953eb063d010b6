"""`key=value` arguments as a dataclass of settings, for the commands that do not sweep."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from memarch.errors import UsageError, unknown

Settings = TypeVar("Settings")
EXPECTED = {int: "a whole number", float: "a number", bool: "true or false"}


@dataclass(frozen=True)
class Key:
    name: str
    kind: Any
    doc: str


def parse_settings(
    schema: type[Settings], arguments: Sequence[str], command: str, description: str
) -> Settings:
    """`--help` lists the keys, with the docstring under each field, and exits.

    A field whose default is `omegaconf.MISSING` must be given. A nested dataclass that may be
    None stays None until one of its keys is given.
    """
    config = OmegaConf.structured(schema)
    keys = {key.name: key for key in _keys(schema)}
    if {"-h", "--help"} & set(arguments):
        print(_help(config, list(keys.values()), command, description))
        raise SystemExit(0)
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or name.startswith("-"):
            shown = f"{name}=..." if equals else name  # the value may be a secret
            raise UsageError(
                f"settings are written key=value, not {shown!r}; see memarch {command} --help"
            )
        if name not in keys:
            inside = [key for key in keys if key.startswith(f"{name}.")]
            if inside:
                raise UsageError(f"{name} is a group of settings; did you mean {inside[0]}={text}?")
            raise unknown("setting", name, keys)
        _assign(config, schema, keys[name], text)
    if missing := sorted(OmegaConf.missing_keys(config)):
        raise UsageError(f"{missing[0]}=... is required; see memarch {command} --help")
    return cast(Settings, OmegaConf.to_object(config))


def _assign(config: DictConfig, schema: type, key: Key, text: str) -> None:
    *groups, leaf = key.name.split(".")
    for group in groups:
        schema = _required(get_type_hints(schema)[group])
        if config[group] is None:
            config[group] = OmegaConf.structured(schema)
        config = config[group]
    kind = _required(key.kind)
    many = get_origin(kind) in (list, tuple)
    item = get_args(kind)[0] if many else kind
    if not text.strip() and item is not str:
        raise UsageError(f"{key.name} is empty; give it a value")
    # Not read as YAML, which would turn a folder named 010 or 1e3 into a number.
    # The escape keeps OmegaConf from expanding ${...}.
    plain = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    try:
        if text == "null" and kind is not key.kind:
            config[leaf] = None
        elif many:
            items = plain.strip().removeprefix("[").removesuffix("]").split(",")
            config[leaf] = [part.strip().strip("'\"") for part in items if part.strip()]
        else:
            config[leaf] = Path(plain).expanduser() if kind is Path else plain
    except OmegaConfBaseException as error:
        if item not in EXPECTED:
            raise UsageError(f"{key.name}: {str(error).splitlines()[0]}") from error
        expected = f"a list, each item {EXPECTED[item]}" if many else EXPECTED[item]
        raise UsageError(f"{key.name} must be {expected}, got {text!r}") from error


def _keys(schema: type, prefix: str = "") -> Iterator[Key]:
    kinds, docs = get_type_hints(schema), _docs(schema)
    for field in fields(schema):
        name, kind = prefix + field.name, kinds[field.name]
        if is_dataclass(_required(kind)):
            yield from _keys(_required(kind), f"{name}.")
        else:
            yield Key(name, kind, docs.get(field.name, ""))


def _required(kind: Any) -> Any:
    """`X` for `X | None`."""
    options = get_args(kind)
    return next(o for o in options if o is not type(None)) if type(None) in options else kind


def _docs(schema: type) -> dict[str, str]:
    """The string under each field, which Python itself does not keep."""
    docs = {}
    for owner in filter(is_dataclass, reversed(schema.__mro__)):
        definition = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        for first, second in pairwise(cast(ast.ClassDef, definition).body):
            match first, second:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(doc))):
                    docs[name] = " ".join(doc.split())
    return docs


def _help(config: DictConfig, keys: list[Key], command: str, description: str) -> str:
    lines = [f"usage: memarch {command} [KEY=VALUE ...]", "", description, "", "settings:"]
    defaults = OmegaConf.to_container(config)
    for key in keys:
        value: Any = defaults
        for part in key.name.split("."):
            value = None if value is None else value[part]
        lines.append(f"  {key.name}={_shown(value)}")
        lines += textwrap.wrap(key.doc, 96, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_shown, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return "(required)" if value == MISSING else str(value)

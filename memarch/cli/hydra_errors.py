"""Hydra's and YAML's errors as one line that names the cause."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from memarch.errors import UsageError, unknown
from memarch.layers.registry import layer_class, list_layers
from memarch.results.records import flatten
from memarch.sweep.config import Config, PretrainedConfig


def explain(error: Exception, config_dir: Path | None) -> UsageError:
    return UsageError("; ".join([_cause(error), *_encoding_faults(config_dir)]))


def _cause(error: Exception) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "layer" and name in list_layers():
            layer_class(name)  # an entry point that failed to import says why
        return str(unknown(group, name, error.options))
    if isinstance(error, OverrideParseException):
        return f"cannot parse {error.override!r}; quote a value that holds special characters"
    if match := re.match(r"Ambiguous value for argument '(.*)'", message):
        return f"{match[1]} has several values: add -m to sweep them, or write a list as [a,b]"
    if match := re.match(r"Could not override '([\w.]+)'\.\nTo append", message):
        return _unknown_setting(match[1])
    if re.match(r"Could not override 'experiment'|unknown setting 'experiment'", message):
        return _unknown_setting("experiment")
    if isinstance(error, YAMLError):
        return f"invalid YAML: {' '.join(message.split())}"
    lines = [message.splitlines()[0]]
    if match := re.search(r"composing config:\n(.*)\n\s*full_key: (.*)", message):
        fault = _unknown_setting(match[2]) if " not in '" in match[1] else f"{match[2]}: {match[1]}"
        return f"{message.partition(':')[0]}: {fault}"
    if isinstance(cause := error.__cause__ or error.__context__, OmegaConfBaseException):
        key = cause.full_key and f"{cause.full_key}: "
        detail = str(cause).splitlines()[0]
        if " not in '" in detail and cause.full_key:
            return _unknown_setting(str(cause.full_key))
        if detail not in message:
            lines.append(f"{key or ''}{detail}")
    return ": ".join(line.rstrip(".:") for line in lines)


def _unknown_setting(key: str) -> str:
    layers, pretrained = (dict(flatten(asdict(kind()))) for kind in (Config, PretrainedConfig))
    if key == "model.endpoint":
        return "memarch run takes no model.endpoint: a cache is measured in a model that runs here"
    if key == "task.name" or (key not in pretrained and key in {*layers, *vars(Config())}):
        return f"{key.removesuffix('.name')} does not apply to +experiment=pretrained"
    if key in pretrained and key not in layers and not key.startswith("task."):
        return f"{key} needs +experiment=pretrained"
    if key.startswith(("layer.", "task.")):
        group = key.partition(".")[0]
        return f"unknown setting {key!r} for this {group}; --cfg job lists the ones it has"
    if key == "experiment":
        return "add a preset as +experiment=NAME, and start its file with '# @package _global_'"
    return str(unknown("setting", key, layers | pretrained))


def _encoding_faults(config_dir: Path | None) -> Iterator[str]:
    for path in sorted(config_dir.rglob("*.yaml")) if config_dir else ():
        content = path.read_bytes()
        if re.match(re.escape(codecs.BOM_UTF8) + rb"\s*#\s*@package", content):
            yield (
                f"{path} starts with a byte-order mark, which hides its '# @package' line from "
                "Hydra: save it as UTF-8 without one"
            )
        try:
            content.decode()
        except UnicodeDecodeError:
            yield f"{path} is not UTF-8: save it as UTF-8"

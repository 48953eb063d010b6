"""`memarch check`: test a layer against the Memory contract."""

import argparse
import sys
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from memarch.errors import UsageError
from memarch.layers.contract import ContractError, examine
from memarch.ops import BackendError
from memarch.sweep.plugins import forgotten_afterwards, load_plugin


@forgotten_afterwards()
def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="memarch check", description="Test a layer against the Memory contract."
    )
    parser.add_argument("--plugin", action="append", default=[], help="a file or module of layers")
    parser.add_argument("layer", help="a name from `memarch list`")
    parser.add_argument(
        "options",
        nargs="*",
        metavar="option=value",
        help="size, d_model, backend, state_dtype, one of the layer's own options, or longest: "
        "the tokens in the longest stream to test",
    )
    given = parser.parse_intermixed_args(arguments)
    for plugin in given.plugin:
        load_plugin(plugin)
    try:
        report = examine(given.layer, **dict(map(_option, given.options)))
    except BackendError as error:
        raise UsageError(str(error)) from error
    for warning in report.warnings:
        print(f"memarch: warning: {report.layer}: {warning}", file=sys.stderr)
    if report.failures:
        print(ContractError(report.layer, report.failures))
        return 1
    print(f"{report.layer} keeps the Memory contract")
    return 0


def _option(text: str) -> tuple[str, Any]:
    """Read as `memarch run` reads it, with or without the `layer.` in front."""
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise UsageError(f"cannot parse {text!r}; write an option as name=value") from error
    if override.is_sweep_override() or override.is_delete():
        raise UsageError(f"{text} must give the option one value")
    name, value = override.key_or_group.removeprefix("layer."), override.value()
    if name in ("size", "d_model") and type(value) is not int:
        raise UsageError(f"{name} must be a whole number, got {value!r}")
    if name in ("name", "layer"):
        raise UsageError(f"{name} is not an option; give the layer's name on its own")
    return name, value

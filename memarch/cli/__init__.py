"""The `memarch` program. Each command is a module with a `main(arguments) -> exit code`."""

import importlib
import logging
import os
import sys

from memarch.errors import LOG_FORMAT, UsageError, needing_packages, unknown
from memarch.version import __version__

COMMANDS = {
    "run": ("run", "train and score layers; a Hydra application"),
    "list": ("listing", "list the layers"),
    "check": ("check", "test a layer against the Memory contract"),
    "report": ("report", "rebuild a directory's table, plots and dashboard"),
    "plot": ("plot", "a figure and LaTeX tables for a paper"),
    "compare": ("compare", "the paired difference between two layers"),
    "select": ("select", "compare layers at a fixed time, FLOP count or other cost"),
    "atlas": ("atlas", "set a run's layers among the published results"),
    "evaluate": ("run", "score a language model on a file of problems"),
    "trace-as-state": ("run", "put a model's reasoning before or after its context"),
    "genmem": ("run", "train and score a memory with generated addresses"),
}
KINDS = {"evaluate": "evaluate", "trace-as-state": "trace_as_state", "genmem": "genmem"}
"""Commands that are `run` with a kind of job of their own."""
USAGE = "\n".join(
    [
        "usage: memarch COMMAND [--help] ...\n",
        *(f"  {name:16}{summary}" for name, (_, summary) in COMMANDS.items()),
        "\nStart with: memarch run +experiment=quick out=results",
    ]
)
BAD_INPUT, INTERRUPTED = 2, 130


def main(arguments: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if command in ("", "-h", "--help", "--version"):
        print(f"memarch {__version__}" if command == "--version" else USAGE)
        return 0 if command else BAD_INPUT
    logging.basicConfig(format=LOG_FORMAT)
    full_errors = os.environ.get("HYDRA_FULL_ERROR") == "1"
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        with needing_packages(f"memarch {command}"):
            module = importlib.import_module(f"memarch.cli.{COMMANDS[command][0]}")
        return module.main(rest, KINDS[command]) if command in KINDS else module.main(rest)
    except (UsageError, OSError) as error:
        if full_errors:
            raise
        print(f"memarch: error: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("memarch: interrupted; run the same command again to continue", file=sys.stderr)
        return INTERRUPTED

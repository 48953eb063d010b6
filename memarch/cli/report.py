"""`memarch report`: rebuild a directory's files from its records, and publish them if asked."""

import argparse
import sys
from pathlib import Path

from memarch.errors import first_line
from memarch.report.publish import rebuild

PLACES = ("project", "entity", "group")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="memarch report",
        description="Rebuild results.csv, recall.png, recall.pdf, tables.tex and report.html.",
    )
    parser.add_argument("directory", type=Path, help="the `out` of a run")
    parser.add_argument(
        "--wandb",
        nargs="?",
        const="online",
        choices=("online", "offline"),
        help="also send wandb the jobs that it lacks, and a summary (default: online)",
    )
    for place in PLACES:
        parser.add_argument(f"--{place}", help=f"default: the newest job's wandb.{place}")
    options = parser.parse_args(arguments)
    given = {place: value for place in PLACES if (value := getattr(options, place))}
    if given and not options.wandb:
        parser.error(f"--{next(iter(given))} needs --wandb")

    records, boards = rebuild(options.directory)
    if not options.wandb:
        return 0
    from memarch.report.wandb_mirror import log_sweep

    settings = {"project": "memarch", **records[-1].config.get("wandb", {}), **given}
    settings["mode"] = options.wandb
    try:
        log_sweep(records, boards, options.directory, restore=True, **settings)
    except Exception as error:
        print(f"memarch: error: wandb failed: {first_line(error)}", file=sys.stderr)
        return 1
    return 0

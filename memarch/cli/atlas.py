"""`memarch atlas`: the published results, alone or around a directory's own."""

import argparse
from pathlib import Path

from memarch.files import user_path
from memarch.report.placement import place, write_atlas
from memarch.report.terminal import print_summary
from memarch.results.atlas import read_atlas, shipped
from memarch.results.leaderboard import leaderboards
from memarch.results.panels import build_panels


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="memarch atlas",
        description="Set a run's layers among the published results of the built-in ones, in "
        "DIR/atlas. With out=DIR, write the page of all those results there. With neither, "
        "print them.",
    )
    parser.add_argument("directory", nargs="?", metavar="DIR | out=DIR")
    directory = parser.parse_args(arguments).directory
    if directory is None:
        print_summary(leaderboards(build_panels(read_atlas(shipped()))), ())
    elif directory == "out=":
        parser.error("out= needs a directory, as in out=atlas")
    elif directory.startswith("out="):
        write_atlas(user_path(directory.removeprefix("out=")))
    else:
        place(Path(directory))
    return 0

"""`memarch plot`: a figure and its tables for a paper."""

import argparse
import re
from pathlib import Path

from memarch.errors import UsageError
from memarch.report.choice import several
from memarch.report.paper import Paper
from memarch.report.terminal import Printer

FILES = ("paper/figure.pdf", "paper/tables.tex")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="memarch plot",
        description="A figure at a column's width, and LaTeX tables of the same selection.",
    )
    parser.add_argument("directory", type=Path, help="the `out` of a run")
    parser.add_argument("--task", help="its name, or words of a panel's title")
    for flags, form, text in (
        (["--layers"], "A,B", "up to ten, in the legend's order; default: all, ten in colour"),
        (["-x", "--x"], "AXIS", "such as delay, interference, budget or layer; default: each"),
        (["--where"], "KEY=VALUES", "hold an axis or the budget, as in budget=1KiB,4KiB"),
        (["--label"], "NAME=TEXT", "rename a layer, an axis or a control"),
        (["--controls"], "A,B", "such as chance, or none; default: all"),
        (["-o", "--out"], "FILE", f".pdf, .svg, .png or .tex; default: DIR/{' and '.join(FILES)}"),
    ):
        parser.add_argument(*flags, action="append", metavar=form, help=text)
    parser.add_argument(
        "--width",
        help="single, double or a length such as 5.5in or 89mm; default: single for one -x",
    )
    parser.add_argument("--font", help="an installed font, such as STIXGeneral")
    options = parser.parse_args(arguments)
    where: dict[str, list[str]] = {}
    for key, values in (_pair("--where", text) for text in options.where or ()):
        where.setdefault(key, []).append(values)
    paper = Paper(
        options.directory,
        x=options.x,
        task=options.task,
        layers=options.layers,
        where=where,
        labels=dict(_pair("--label", text) for text in options.label or ()),
        controls=options.controls,
        width=options.width or ("single" if len(several(options.x or ())) == 1 else "double"),
        font=options.font,
    )
    written = paper.write(options.out or [options.directory / name for name in FILES])
    printer = Printer()
    if any(path.suffix.lower() != ".tex" for path in written):
        for line in paper.figure.caption.splitlines():
            printer.line(line)
    for path in written:
        printer.line(f"wrote {path}")
    return 0


def _pair(flag: str, text: str) -> tuple[str, str]:
    """A variant's label has its own "=", as in `gla layer.heads=2=Two heads`."""
    match = re.fullmatch(r"([^ =]+(?: [^ =]+=[^ =]*)*?)=(.+)", text, re.DOTALL)
    if not match:
        raise UsageError(f"{flag} takes a name, '=' and a value; got {text!r}")
    return match[1], match[2]

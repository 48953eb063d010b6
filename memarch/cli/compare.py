"""`memarch compare`: is one layer better than another, at each budget?"""

import argparse
from pathlib import Path

from memarch.errors import UsageError
from memarch.report.terminal import Printer
from memarch.results.comparison import Difference, compare
from memarch.results.panels import build_panels, grouped
from memarch.results.records import read_records
from memarch.units import format_bytes

HEADINGS = ("budget", "seeds", "cells", "A", "B", "A - B [95% interval]", "verdict")
MANY_CELLS = (
    "* marks a clear difference in a cell, allowing for the number of cells: on average at most "
    "5% of the marks are false. Few seeds find only large differences."
)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="memarch compare",
        description="The paired difference in recall between two layers, at each budget. A layer "
        "with no budget meets the other at each. An unranked cell counts only if --where names it.",
    )
    parser.add_argument("directory", type=Path, help="the `out` of a run")
    parser.add_argument("layer_a")
    parser.add_argument("layer_b")
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="KEY=VALUES",
        help="keep these values of an axis, budget, seed, task or format, as in delay=64,256",
    )
    for side in "ab":
        parser.add_argument(f"--variant-{side}", help=f"one variant of layer_{side}, or 'default'")
    options = parser.parse_args(arguments)
    where = _filters(options.where)
    differences = compare(
        build_panels(read_records(options.directory)),
        (options.layer_a, options.layer_b),
        (options.variant_a, options.variant_b),
        where,
    )
    printer = Printer()
    tables = grouped(differences, lambda d: (d.panel, d.first.label, d.second.label))
    for (panel, first, second), rows in tables.items():
        printer.line(f"A = {first}, B = {second}", "bold")
        printer.line(", ".join([panel.title, *(f"{k}={v}" for k, v in where.items())]))
        printer.table(HEADINGS, [map(_row, rows)])
        for difference in rows:
            _print_cells(printer, difference)
        for note in dict.fromkeys(note for row in rows for note in row.notes):
            printer.line(note, "yellow")
        printer.line()
    if any(any(difference.cells_won) for difference in differences):
        printer.line(MANY_CELLS, "dim")
    if any(len(d.seeds) == 1 and not d.panel.is_from_file for d in differences):
        printer.line("With one seed the interval covers test episodes only; sweep seed=0,1,2.")
    return 0


def _filters(texts: list[str]) -> dict[str, str]:
    where: dict[str, str] = {}
    for text in texts:
        key, _, values = text.partition("=")
        if not key or not values:
            raise UsageError(f"--where takes KEY=VALUES, as in delay=64,256; got {text!r}")
        where[key] = f"{where[key]},{values}" if key in where else values
    return where


def _print_cells(printer: Printer, difference: Difference) -> None:
    """A - B in every cell, with the axis that has the most values running down."""
    cells, axes = difference.cells, list(difference.panel.axes)
    if len(difference.seeds) < 2 or len(cells) < 2:
        return
    at = f"at {format_bytes(difference.budget)}, " if difference.budget else ""
    first, second = difference.cells_won
    printer.line()
    doubtful = sum(bool(cell.doubt) for cell in difference.by_cell)
    if not (first or second or doubtful):
        printer.line(f"{at}none of the {len(cells)} cells shows a clear difference")
        return
    printer.line(
        f"{at}of {len(cells)} cells A is clearly ahead in {first}, and B in {second}; A - B:"
    )
    counts = [len(set(values)) for values in zip(*cells, strict=True)]
    varied = [index for index, count in enumerate(counts) if count > 1]
    across = [min(varied, key=counts.__getitem__)] if len(varied) > 1 else []
    down = [index for index in varied if index not in across]
    table: dict[tuple[str, ...], dict[str, str]] = {}
    for cell, (a, b, _, clear, doubt) in zip(cells, difference.by_cell, strict=True):
        heading = "".join(f"{axes[index]}={cell[index]}" for index in across) or "A - B"
        row = table.setdefault(tuple(str(cell[index]) for index in down), {})
        row[heading] = "* " * clear + "? " * bool(doubt) + f"{a - b:+z.3f}"
    headings = list(dict.fromkeys(heading for row in table.values() for heading in row))
    # The axis is named once, in the first of its columns.
    short = [headings[0], *(heading.partition("=")[2] for heading in headings[1:])]
    rows = ([*place, *(row.get(name, "") for name in headings)] for place, row in table.items())
    printer.table([*(axes[index] for index in down), *short], [rows])
    if doubtful:
        printer.line("? marks a cell in which failed replies leave no verdict", "yellow")


def _row(difference: Difference) -> list[str]:
    numbers = ["-"] * 5
    if difference.estimate:
        counts = [str(len(difference.seeds)), str(len(difference.cells))]
        numbers = [
            *counts,
            *(f"{r:.3f}" for r in difference.recalls),
            difference.estimate.text("+"),
        ]
    return [format_bytes(difference.budget), *numbers, difference.verdict]

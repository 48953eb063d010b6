"""A user's results set among the atlas's: the files, and the scorecard that a preview ends with."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from memarch.errors import UsageError
from memarch.files import check_writable, write_atomically
from memarch.report.terminal import Printer
from memarch.results import atlas
from memarch.results.leaderboard import FLAGS, Boards, leaderboards
from memarch.results.panels import Panel, Series, build_panels, grouped
from memarch.results.peers import among_published, distances
from memarch.results.records import Record, read_records
from memarch.results.scorecard import Column, Score, listed, rank_notes, scorecards
from memarch.results.table import results_table, write_csv
from memarch.tasks.scale import USUAL_BUDGET
from memarch.units import format_bytes

LEADERS, NEIGHBOURS, NEAREST = 3, 2, 3
CEILING = "attention"
PREVIEWED = ("forgetting", "recall", "real_text")
SEARCHED = (
    "The atlas's layers all have the task's rate, so a small lead that only the search brings "
    "may be tuning."
)
UNSEARCHED = "Like the atlas's layers, yours had no search. To try other rates, and its shapes:"
Place = tuple[Column, Score]
"""One of the user's layers, on one task."""


def place(directory: Path) -> None:
    """Write DIR/atlas, and print where each layer of DIR stands."""
    from memarch.report import dashboard, figure, ranking

    own, peers, refusals = among_published(read_records(directory))
    records, printer = [*peers, *own], Printer()
    boards = leaderboards(map(_naming_the_search, build_panels(records)))
    picked = sorted({s.label for panel in boards for s in panel.series if not _is_published(s)})
    places = _places(boards)
    landmarks = [label for label in _landmarks(places) if label not in picked]
    folder = directory / "atlas"
    write_csv(results_table(records), folder / "results.csv")
    write_atomically(folder / "ranking.png", ranking.render(boards, picked))
    write_atomically(folder / "recall.png", figure.render(boards, [*picked, *landmarks])["png"])
    write_atomically(folder / "report.html", dashboard.render("atlas", records, boards, picked))

    _print_places(printer, places)
    printer.line()
    for refusal_text in refusals:
        printer.line(refusal_text, "yellow")
    printer.line(f"wrote {folder / 'report.html'}, beside ranking.png, recall.png and results.csv")
    searched = {_search_command(r, directory) for r in own if "search." in r.columns["variant"]}
    if searched:
        printer.line(SEARCHED, "dim")
    if commands := sorted({_search_command(record, directory) for record in own} - searched):
        printer.line(UNSEARCHED)
        for command in commands:
            printer.line(f"  {command}")


def write_atlas(directory: Path) -> None:
    """The page and the table of the whole atlas."""
    from memarch.report import dashboard

    if (directory / "jobs").exists():
        raise UsageError(
            f"{directory} holds a run, whose report this would replace; choose another directory, "
            f"or set that run among the published results with: memarch atlas {directory}"
        )
    check_writable(directory)
    records = atlas.read_atlas(atlas.shipped())
    boards = leaderboards(build_panels(records))
    write_csv(results_table(records), directory / "results.csv")
    write_atomically(directory / "report.html", dashboard.render("atlas", records, boards))
    Printer().line(f"wrote {directory}: report.html and results.csv")


def _is_published(series: Series) -> bool:
    return next(iter(series.points.values())).rows[0]["job_id"].startswith(atlas.CODE)


def _naming_the_search(panel: Panel) -> Panel:
    """One word stands for a search's settings, unless they are needed to tell two apart."""
    pattern = re.compile(r"( search\.\S+)+")
    if len({found[0] for s in panel.series if (found := pattern.search(s.label))}) > 1:
        return panel
    named = [replace(s, label=pattern.sub(" (searched)", s.label)) for s in panel.series]
    return replace(panel, series=named)


def _search_command(record: Record, directory: Path) -> str:
    columns = record.columns
    plugins = [part for plugin in record.config["plugins"] for part in ("--plugin", plugin)]
    options = [s for s in columns["variant"].split(" ") if s.startswith("layer.")]
    layer = [f"layer={columns['layer']}", *options]
    if (budget := columns["budget_bytes"]) != USUAL_BUDGET:
        layer.append(f"budget={budget or 'none'}")
    panel = "table" if columns["update"] == "offline" else columns["task"]
    if (panel := panel + "_tokens" * (columns["format"] == "tokens")) not in PREVIEWED:
        layer.append(f"+panel={panel}")
    return shlex.join(
        ["memarch", "run", *plugins, "+experiment=placement", *layer, f"out={directory}"]
    )


def _places(boards: Boards) -> list[Place]:
    return [
        (column, score)
        for card in scorecards(boards)
        for column in card.columns
        for score in column.scores
        if score.series.budget == column.budget and not _is_published(score.series)
    ]


def _by_layer(places: Sequence[Place]) -> list[list[Place]]:
    return [*grouped(places, lambda place: (place[1].series.label, place[0].budget)).values()]


def _landmarks(places: Sequence[Place]) -> list[str]:
    """The curves worth naming beside the user's: the nearest, each task's leader, the ceiling."""
    nearest = (label for own in _by_layer(places) for label in [*distances(own)][:NEAREST])
    leaders = (score.series.label for column, _ in places for score in column.ranked[:1])
    return [*dict.fromkeys([*nearest, *leaders, CEILING])]


def _print_places(printer: Printer, places: Sequence[Place]) -> None:
    columns, raised = [*dict.fromkeys(column for column, _ in places)], set[str]()
    for column in columns:
        raised |= _print_neighbours(printer, column)
    printer.line()
    marks = [f"{mark}: {text}" for flag, (mark, text) in FLAGS.items() if flag in raised]
    if raised & {"still_improving", "wider_than_backbone"}:
        marks.append("a run with other training settings cannot be placed, and needs atlas=false")
    for note in ["[low, high] is a 95% interval over seeds", *rank_notes(columns), *marks]:
        printer.line(note, "dim")
    for own in _by_layer(places):
        _print_scorecard(printer, own)


def _print_neighbours(printer: Printer, column: Column) -> set[str]:
    """The leaders, and the layers on either side of the user's. Returns the flags that it shows."""
    scores = [score for score in column.scores if score.series.budget == column.budget]
    own = [n for n, score in enumerate(scores) if not _is_published(score.series)]
    ceiling = [s for s in column.scores if s.series.label == CEILING and s not in scores]
    shown = {
        n: score
        for n, score in enumerate(scores)
        if n < LEADERS or min(abs(n - place) for place in own) <= NEIGHBOURS
    } | dict(enumerate(ceiling, len(scores)))
    names = ["layer", "used", "params", "capacity" if column.by_capacity else "recall", "flags"]
    printer.line()
    printer.line(f"{column.panel.title}; {format_bytes(column.budget)}", "bold")
    rows = [
        ["→" * (n in own), score.place, *(score.standing.entries()[name].text for name in names)]
        for n, score in shown.items()
    ]
    printer.table(["", "rank", *names], [rows])
    return {flag for score in shown.values() for flag in score.standing.flags}


def _print_scorecard(printer: Printer, places: Sequence[Place]) -> None:
    series = places[0][1].series
    printer.line()
    printer.line(f"{series.label}, at {format_bytes(series.budget)}", "bold")
    rows = [
        [
            column.panel.key.task,
            score.text + " facts" * (column.by_capacity and bool(score.estimate)),
            score.standing.entries()["seeds"].text,
            f"{score.place} of {len(column.ranked)}" if score.rank else "not ranked",
            listed([other.series.label for other in column.ties(score)]),
        ]
        for column, score in places
    ]
    printer.table(["task", "score", "seeds", "rank", "ties with"], [rows])
    if nearest := [f"{label} ({gap:.3f})" for label, gap in distances(places).items()]:
        printer.line(f"Nearest, by the mean gap between recall curves: {listed(nearest[:NEAREST])}")

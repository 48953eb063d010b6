"""The summary that a run ends with."""

import math
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from memarch.report.charts import series_name
from memarch.results.costs import COST_NOTE, COSTS, MAIN_COSTS
from memarch.results.leaderboard import MISSING, Boards, Standing, explanations, shown_entries
from memarch.results.panels import grouped
from memarch.results.scorecard import MAIN_TASKS, Column, Scorecard, rank_notes, scorecards
from memarch.units import format_bytes

SHORT_HEADINGS = {"half interference": "half I"}
LEAST_NEEDED = ("used", "bits/bit", "half delay", "half interference", "params")
LEFT_ALIGNED = (
    *("layer", "model", "task", "recall", "score", "flags", "verdict", "ties with"),
    *MAIN_TASKS.values(),
)


class Printer:
    """Prints text as text: no markup, no escape sequences, nothing the terminal cannot encode."""

    def __init__(self) -> None:
        self.console = Console(
            highlight=False,
            markup=False,
            emoji=False,
            force_jupyter=False,
            # Jupyter sets FORCE_COLOR, which would make it a terminal of 80 columns.
            force_terminal=False if "ipykernel" in sys.modules else None,
        )
        if not self.console.is_terminal:
            self.console.width = 200

    def line(self, text: str = "", style: str = "") -> None:
        self.console.print(self._plain(text, style), soft_wrap=True)

    def table(self, headings: Sequence[str], sections: Iterable[Iterable[Sequence[str]]]) -> None:
        table = Table(box=None, pad_edge=False)
        for heading in headings:
            left = heading in LEFT_ALIGNED
            table.add_column(
                self._plain(heading), justify="left" if left else "right", overflow="fold"
            )
        for number, rows in enumerate(sections):
            for row in rows:
                table.add_row(*map(self._plain, row), style="cyan" if number % 2 else "")
        self.console.print(table)

    def _plain(self, text: str, style: str = "") -> Text:
        encoding = self.console.encoding
        return Text(printable(text).encode(encoding, "replace").decode(encoding), style)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def print_summary(boards: Boards, written: Iterable[object]) -> None:
    """Tasks stand side by side where the terminal is wide enough, and otherwise one by one."""
    printer, notes = Printer(), dict[str, None]()
    for cards in grouped(scorecards(boards), lambda card: card.panels).values():
        if together := len(cards[0].columns) > 1 and _print_side_by_side(printer, cards):
            shown = [column for card in cards for column in card.columns]
            notes[f"cost: on the first task; {COST_NOTE}"] = None
        else:
            by_panel = grouped((c for card in cards for c in card.columns), lambda c: c.panel)
            for columns in by_panel.values():
                _print_task(printer, columns, boards[columns[0].panel])
            shown = [column for columns in by_panel.values() for column in columns]
        notes |= dict.fromkeys(rank_notes(shown))
        for panel in cards[0].panels:
            notes |= dict.fromkeys(explanations(panel, boards[panel], figures=not together)[1:])
    printer.line()
    for note in notes:
        printer.line(note, "dim")
    for path in written:
        printer.line(f"wrote {path}")


def _print_task(printer: Printer, columns: Sequence[Column], standings: list[Standing]) -> None:
    panel = columns[0].panel
    entries = shown_entries(panel, standings)
    # A layer with no budget is in every column, and is listed once, at the end.
    scores = {score.series: score for column in columns for score in column.scores}
    rows = {
        series: {"rank": score.place, **{name: e.text for name, e in entries[series].items()}}
        for series, score in sorted(scores.items(), key=lambda pair: pair[0].budget or math.inf)
    }
    shown = _columns(list(rows.values()), printer.console.width)
    printer.line()
    printer.line(panel.title, "bold")
    printer.table(
        [SHORT_HEADINGS.get(name, name) for name in shown],
        (
            [[rows[series][name] for name in shown] for series in section]
            for section in grouped(rows, lambda series: series.budget).values()
        ),
    )
    _print_findings(printer, columns, standings)


def _print_side_by_side(printer: Printer, cards: Sequence[Scorecard]) -> bool:
    """False, with nothing printed, if the table would not fit."""
    sections: dict[int | None, dict[str, dict[str, str]]] = {}
    for card in cards:
        for entry in card.entries:
            row = {"layer": entry.label, "budget": format_bytes(entry.budget)}
            for column, score in zip(card.columns, entry.scores, strict=True):
                marks = score.standing.entries()["flags"].text if score else ""
                parts = (score.place and f"#{score.place}", score.text, marks) if score else ()
                row[column.name] = " ".join(filter(None, parts))
            costs = entry.scores[0].costs if entry.scores[0] else {}
            row |= {COSTS[name].heading: COSTS[name].text(costs.get(name)) for name in MAIN_COSTS}
            sections.setdefault(entry.budget, {})[entry.label] = row
    tables = [[*sections[b].values()] for b in sorted(sections, key=lambda b: b or math.inf)]
    rows = [row for table in tables for row in table]
    shown = _columns(rows, printer.console.width)
    if _width(rows, shown) > printer.console.width:
        return False
    printer.line()
    printer.line(cards[0].title, "bold")
    printer.table(shown, ([[row[name] for name in shown] for row in table] for table in tables))
    for columns in zip(*(card.columns for card in cards), strict=True):
        standings = {s.series: s.standing for column in columns for s in column.scores}
        _print_findings(printer, columns, [*standings.values()], f"{columns[0].name}: ")
    return True


def _print_findings(
    printer: Printer, columns: Sequence[Column], standings: list[Standing], task: str = ""
) -> None:
    panel = columns[0].panel
    shows_recall = not (task and columns[0].by_capacity)
    for line in explanations(panel, standings)[:1] if shows_recall else ():
        printer.line(task.replace(":", ",") + line, "dim")
    for column in columns:
        if len(column.ranked) > 1:
            at = f"at {format_bytes(column.budget)}, " if column.budget else ""
            printer.line(task + at + column.verdict.text)
    for standing in standings:
        for problem in standing.problems:
            printer.line(f"{task}{series_name(panel, standing.series)}: {problem}", "yellow")


def _columns(rows: list[dict[str, str]], room: int) -> list[str]:
    """Those with something to say. A narrow terminal leaves the least needed to the report."""
    names = [name for name in rows[0] if any(row[name] not in ("", MISSING) for row in rows)]
    for name in LEAST_NEEDED:
        if name in names and _width(rows, names) > room:
            names.remove(name)
    return names


def _width(rows: list[dict[str, str]], names: list[str]) -> int:
    headings = {name: SHORT_HEADINGS.get(name, name) for name in names}
    return sum(2 + max(len(row[name]) for row in (headings, *rows)) for name in names) - 2

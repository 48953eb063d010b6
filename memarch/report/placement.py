"""A user's results set among the atlas's, where both faced the same problem."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from memarch.errors import UsageError
from memarch.files import check_writable, write_atomically
from memarch.report.terminal import Printer
from memarch.results import atlas
from memarch.results.leaderboard import Boards, leaderboards
from memarch.results.panels import Panel, Row, Series, build_panels
from memarch.results.records import Record, read_records
from memarch.results.scorecard import rank_notes, scorecards
from memarch.results.settings import TASK_CODE, Settings, changed, spell, without
from memarch.results.table import results_table, write_csv
from memarch.units import format_bytes

LEADERS, NEIGHBOURS = 3, 2
SHOWN = ("layer", "used", "params", "recall", "flags")
PREVIEW = "This is a preview: every layer in it had a short training and no search."


def place(directory: Path) -> None:
    """Write DIR/atlas, and print where each layer of DIR stands."""
    from memarch.report import dashboard, figure, ranking

    everything, published = read_records(directory), atlas.read_atlas(atlas.shipped())
    if not _versions(everything) & _versions(published):
        ours, theirs = (max(_versions(records)) for records in (everything, published))
        Printer().line(
            f"There is nothing to compare with: the atlas was measured under protocol {theirs}, "
            f"and {directory} under protocol {ours}. Run a built-in layer beside yours, as in "
            "-m layer=my_memory,gated_deltanet, and use memarch compare.",
            "bold",
        )
        return
    own, peers, refusals = list[Record](), dict[str, Record](), dict[str, None]()
    for record in everything:
        try:
            peers |= {peer.job_id: peer for peer in peers_of(record, published)}
            own.append(record)
        except UsageError as refusal:
            refusals[f"{record.columns['layer']} is not placed: {refusal}"] = None
    if not own:
        raise UsageError("\n  ".join(refusals))
    records, printer = [*peers.values(), *own], Printer()
    boards = leaderboards(map(_labelled, build_panels(records)))
    jobs = {record.job_id for record in own}

    def is_own(series: Series) -> bool:
        return any(row["job_id"] in jobs for point in series.points.values() for row in point.rows)

    preview = all(map(atlas.is_preview, boards))
    picked = sorted({series.label for panel in boards for series in panel.series if is_own(series)})
    folder, name = directory / "atlas", "atlas preview" if preview else "atlas"
    write_csv(results_table(records), folder / "results.csv")
    write_atomically(folder / "ranking.png", ranking.render(boards, picked))
    write_atomically(folder / "recall.png", figure.render(boards, picked)["png"])
    write_atomically(folder / "report.html", dashboard.render(name, records, boards, picked))

    _print_places(printer, boards, picked)
    for refusal_text in refusals:
        printer.line(refusal_text, "yellow")
    printer.line(f"wrote {folder}: ranking.png, recall.png, report.html and results.csv")
    if preview:
        printer.line(f"{PREVIEW} For the full placement:", "bold")
        for command in dict.fromkeys(_full_command(record, directory) for record in own):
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
    boards = leaderboards(map(_labelled, build_panels(records)))
    write_csv(results_table(records), directory / "results.csv")
    write_atomically(directory / "report.html", dashboard.render("atlas", records, boards))
    Printer().line(f"wrote {directory}: report.html and results.csv")


def peers_of(record: Record, published: Sequence[Record]) -> list[Record]:
    """The atlas's jobs of this problem and budget, cut to the cells that the record has."""
    own: Row = record.columns | {"state_dtype": _measured_dtype(record)}
    for column in ("protocol_version", "task", "format", "update", "state_dtype"):
        known = sorted({str(peer.columns[column]) for peer in published})
        if not (published := [peer for peer in published if peer.columns[column] == own[column]]):
            raise UsageError(
                f"nothing in the atlas is comparable: its {column} is {own[column]}, "
                f"and the atlas has {', '.join(known)}"
            )

    def differences(peer: Record) -> tuple[Settings, Settings]:
        ours, theirs = ((r.problem or {}) | atlas.search_settings(r) for r in (record, peer))
        extra, lacking = changed(ours, theirs), changed(theirs, ours)
        # Other settings give other episodes, and records of formats 1 and 2 do not name theirs.
        if len(extra | lacking) > 1 or TASK_CODE not in ours:
            return without(extra, [TASK_CODE]), without(lacking, [TASK_CODE])
        return extra, lacking

    extra, lacking = min(map(differences, published), key=lambda pair: sum(map(len, pair)))
    if extra or lacking:
        raise UsageError(f"it ran with {spell(extra)}, where the atlas has {spell(lacking)}")
    published = [peer for peer in published if not any(differences(peer))]
    budgets = dict.fromkeys(peer.columns["budget_bytes"] for peer in published)
    if own["budget_bytes"] not in budgets:
        known = list(map(format_bytes, budgets))
        ran = format_bytes(own["budget_bytes"])
        raise UsageError(f"its budget is {ran}, and the atlas has {', '.join(known)}")
    cells = {_cell(record, row) for row in record.rows}
    if not cells <= {_cell(record, row) for row in published[0].rows}:
        raise UsageError("it has cells that the atlas lacks; leave the grid as the preset has it")
    return [
        replace(peer, rows=[row for row in peer.rows if _cell(record, row) in cells])
        for peer in published
        if peer.columns["budget_bytes"] in (own["budget_bytes"], None)
    ]


def _versions(records: Sequence[Record]) -> set[int]:
    return {record.columns["protocol_version"] for record in records}


def _measured_dtype(record: Record) -> str:
    """A layer may keep its state in another precision than the job's setting."""
    scored = (row for row in record.rows if row["status"] == "ok")
    return next(scored, {}).get("state_dtype", record.columns["state_dtype"])


def _full_command(record: Record, directory: Path) -> str:
    columns = record.columns
    plugins = [part for plugin in record.config["plugins"] for part in ("--plugin", plugin)]
    options = [s for s in columns["variant"].split(" ") if s.startswith("layer.")]
    layer = [f"layer={columns['layer']}", *options]
    return shlex.join(
        ["memarch", "run", *plugins, "+experiment=placement", *layer, f"out={directory}"]
    )


def _labelled(panel: Panel) -> Panel:
    return replace(panel, title=f"Preview: {panel.title}") if atlas.is_preview(panel) else panel


def _cell(record: Record, row: Row) -> tuple[object, ...]:
    return tuple(row.get(axis) for axis in record.axes)


def _print_places(printer: Printer, boards: Boards, picked: Sequence[str]) -> None:
    columns = [column for card in scorecards(boards) for column in card.columns]
    for column in columns:
        scores = [score for score in column.scores if score.series.budget == column.budget]
        if not (own := [n for n, score in enumerate(scores) if score.series.label in picked]):
            continue
        budget, shown = format_bytes(column.budget), [*SHOWN]
        shown[-1:-1] = ["capacity"] * column.by_capacity
        printer.line()
        printer.line(f"{column.panel.title}; {budget}, {len(column.ranked)} layers ranked", "bold")
        rows = [
            [
                "→" * (n in own),
                score.place,
                *(score.standing.entries()[name].text for name in shown),
            ]
            for n, score in enumerate(scores)
            if n < LEADERS or min(abs(n - place) for place in own) <= NEIGHBOURS
        ]
        printer.table(["", "rank", *shown], [rows])
    printer.line()
    printer.line(
        "recall: mean over the cells [95% interval over seeds]; flags as in report.html", "dim"
    )
    for note in rank_notes(columns):
        printer.line(note, "dim")

"""tables.tex: each panel's leaderboard, for \\input into a paper."""

import unicodedata
from collections.abc import Mapping, Sequence

from memarch.report.terminal import LEFT_ALIGNED, printable
from memarch.results.leaderboard import MISSING, Boards, Standing, explanations, shown_entries
from memarch.results.panels import Panel, grouped
from memarch.results.scorecard import Column, scorecards

GREEK = {
    letter: unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
SYMBOLS = {c: name.lower() if c.islower() else name.title() for c, name in GREEK.items()}
SYMBOLS |= {"≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"}
ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-`"}  # \\[, \\* and ligatures
    | {character: rf"\ensuremath{{\{name}}}" for character, name in SYMBOLS.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\N{MINUS SIGN}": r"\ensuremath{-}",
    }
)
MOST_FLOATING_ROWS = 45
LONGEST_NAME = 28
"""A longtable cannot be shrunk to fit, so it wraps its layers' names if one is longer."""
NARROW = 5
"""In inches. A narrower table keeps only the columns that it ranks by."""
SMALL = r"\footnotesize\setlength{\tabcolsep}{4pt}"
SHRUNK = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


def escape(text: str) -> str:
    return printable(text).translate(ESCAPES)


def latex_tables(
    boards: Boards, labels: Mapping[str, str] | None = None, width: float | None = None
) -> str:
    """With a `width` in inches they are floats, since a longtable cannot stand in two columns."""
    ranked = grouped((c for card in scorecards(boards) for c in card.columns), lambda c: c.panel)
    tables = [_table(p, board, ranked[p], labels or {}, width) for p, board in boards.items()]
    needs = {"booktabs": r"\toprule", "graphicx": SHRUNK, "longtable": r"\begin{longtable}"}
    packages = ",".join(name for name, use in needs.items() if any(use in t for t in tables))
    return "\n".join([f"% Needs \\usepackage{{{packages}}}.\n", *tables])


def _table(
    panel: Panel,
    standings: list[Standing],
    ranked: Sequence[Column],
    labels: Mapping[str, str],
    width: float | None,
) -> str:
    entries, measure = shown_entries(panel, standings), ranked[0].measure
    every = list(entries[standings[0].series])
    kept = (every[0], "budget", measure, "flags") if width and width < NARROW else every
    empty = [h for h in every if all(row[h].text in ("", MISSING) for row in entries.values())]
    headings = [heading for heading in every if heading in kept and heading not in empty]
    verdicts = [column.verdict for column in ranked if column.verdict.kind != "none"]
    leaders = {score.series for verdict in verdicts for score in verdict.leaders}

    def cell(standing: Standing, heading: str) -> str:
        text = entries[standing.series][heading].text
        text = escape(str(labels.get(text, text)) if heading == every[0] else text)
        return rf"\textbf{{{text}}}" if heading == measure and standing.series in leaders else text

    head = [r"\toprule", " & ".join(escape(str(labels.get(h, h))) for h in headings) + r" \\"]
    body = []
    for section in grouped(standings, lambda standing: standing.series.budget).values():
        body += [r"\midrule", *(" & ".join(cell(s, h) for h in headings) + r" \\" for s in section)]
    dropped = {heading.split()[0] for heading in every if heading not in headings}
    notes = [n for n in explanations(panel, standings) if n.partition(":")[0] not in dropped]
    if verdicts:
        each = " at each budget" * (len(ranked) > 1)
        notes.append(
            f"bold: the best{each}, and any that it does not beat by a paired 95% interval"
        )
    if any(verdict.text.startswith("no verdict:") for verdict in verdicts):
        notes.append("failed replies leave no verdict between those in bold")
    if any(verdict.kind == "untested" for verdict in verdicts):
        notes.append("a lead that rests on one seed may not be real")
    caption = rf"\caption{{{escape('. '.join([panel.title, *notes]))}.}}"
    alignment = "".join("l" if heading in LEFT_ALIGNED else "r" for heading in headings)
    if width and len(standings) <= MOST_FLOATING_ROWS:
        kind = "table" if width < NARROW else "table*"
        start = [rf"\begin{{{kind}}}", caption, r"\smallskip\centering" + SMALL, SHRUNK + "{%"]
        start += [rf"\begin{{tabular}}{{{alignment}}}", *head]
        end = [r"\end{tabular}}", rf"\end{{{kind}}}"]
    else:
        if max(len(standing.series.label) for standing in standings) > LONGEST_NAME:
            alignment = r"p{0.26\linewidth}" + alignment[1:]
            body = [row if row == r"\midrule" else rf"\raggedright {row}" for row in body]
        start = ["{" + SMALL, rf"\begin{{longtable}}{{{alignment}}}", caption + r" \\"]
        start += [*head, r"\endfirsthead", *head, r"\midrule", r"\endhead"]
        end = [r"\end{longtable}}"]
    return "\n".join([*start, *body, r"\bottomrule", *end, ""])

"""What a reader needs to be told under a panel's charts."""

from collections.abc import Sequence

from memarch.report.charts import MEANINGS, Chart, series_name
from memarch.results.leaderboard import Standing, over_problems_text
from memarch.results.panels import Panel

MOST_PROBLEMS = 4


def caption(panel: Panel, standings: Sequence[Standing], drawn: Sequence[Chart]) -> list[str]:
    """A paragraph about the marks, then one for each reason that a layer lacks scores."""
    flags = {flag for c in drawn for line in c.lines for mark in line.scored for flag in mark.flags}
    meanings = [meaning for flag, meaning in MEANINGS.items() if flag in flags]
    problems = [f"{series_name(panel, s.series)}: {text}" for s in standings for text in s.problems]
    if (more := len(problems) - MOST_PROBLEMS + 1) > 1:
        problems[MOST_PROBLEMS - 1 :] = [f"{more} more are in report.html."]
    return [" ".join([*about_points(panel, drawn), *meanings]), *problems]


def about_points(panel: Panel, drawn: Sequence[Chart]) -> list[str]:
    marks = [mark for chart in drawn for line in chart.lines for mark in line.scored]
    said = []
    if several := sorted({mark.seeds for mark in marks if mark.seeds > 1}):
        seeds = " to ".join(map(str, sorted({several[0], several[-1]})))
        said.append(f"Means of {seeds} seeds, with 95% Student-t intervals.")
    series = {(s.label, s.budget): s for s in panel.series}
    if over := over_problems_text(
        series[line.layer, mark.budget].points[mark.cell]
        for chart in drawn
        for line in chart.lines
        for mark in line.scored
    ):
        said.append(f"Bars from one seed are 95% intervals {over}.")
    if any(mark.low is None for mark in marks):
        said.append("A point from one seed has no interval." if said else "One seed: no intervals.")
    if marks and panel.offline and "delay" in panel.axes:
        said.append("Delay does not affect an offline memory.")
    return said

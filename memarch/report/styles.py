"""How each line looks, in terms that matplotlib and plotly can both draw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from memarch.report.axes import held_budget
from memarch.results.leaderboard import Boards, Standing
from memarch.results.panels import Panel


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str = ""
    """plotly's name for it."""
    dash: tuple[float, ...] = ()
    """Lengths on and off, in line widths. Empty is solid."""
    width: float = 1.2
    size: float = 4.0
    """The line's width and the marker's size, in points."""


DASHED, DOTTED, DASH_DOT = (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2)
# The first six colours are Okabe and Ito's, and the rest lie as far apart to colour-blind eyes.
# In grey, the marker and the dash tell lines apart.
PALETTE = (
    Style("#0072b2", "circle"),
    Style("#d55e00", "square", size=3.6),
    Style("#009e73", "diamond", DASHED, size=3.6),
    Style("#cc79a7", "triangle-up", DASH_DOT, size=4.4),
    Style("#e69f00", "triangle-down", size=4.4),
    Style("#56b4e9", "cross", DOTTED, size=4.8),
    Style("#332288", "triangle-left", DASHED, size=4.4),
    Style("#4d3000", "x", DASH_DOT, size=4.6),
    Style("#882255", "triangle-right", DOTTED, size=4.4),
    Style("#9a6bff", "pentagon", size=4.4),
)
PALE = Style("#c4c4c4", "circle", width=0.6, size=1.2)
"""For the layers beyond the palette. They have no intervals and one entry in the legend."""
CONTROL_STYLES = {
    "dictionary": Style("#222222", dash=(12, 3), width=0.7),
    "first_facts": Style("#555555", dash=(8, 2, 1.5, 2, 1.5, 2), width=0.7),
    "guess_stored": Style("#777777", dash=(3, 3), width=0.7),
    "no_memory": Style("#222222", dash=(1, 3), width=0.7),
    "chance": Style("#999999", width=0.7),
}
BOUND = Style("#b2182b", width=0.7)
STAR = {"marker": "star", "size": 6.5, "width": 0.9}
"""What changes for a layer that ran with no budget."""

Styles = Mapping[str, Style]
"""The layers to draw, by label, in the legend's order."""


def starred(style: Style) -> Style:
    return style if style == PALE else replace(style, **STAR)  # type: ignore[arg-type]


def usual_styles(boards: Boards, picked: Sequence[str] = ()) -> dict[Panel, Styles]:
    """Every layer of each panel. The `picked` and the best take the palette, in order of name."""
    best = {p: sorted(best_first(p, boards[p], picked)[: len(PALETTE)]) for p in boards}
    # A layer keeps its style from panel to panel, as long as there are enough.
    everyone = sorted({label for panel in best if not panel.other_grid for label in best[panel]})
    styles: dict[Panel, Styles] = {}
    for panel, own in best.items():
        # If there are not, the picked ones still do.
        first = [label for label in picked if label in own]
        order = everyone if len(everyone) <= len(PALETTE) else [*dict.fromkeys([*first, *own])]
        lit = {label: PALETTE[order.index(label)] for label in own}
        styles[panel] = lit | {s.label: PALE for s in panel.series if s.label not in lit}
    return styles


def chosen_styles(labels: Sequence[str], usual: Styles) -> Styles:
    """A chosen layer keeps its usual style, and a pale one takes the first that is free."""
    kept = {usual[label] for label in labels}
    free = (style for style in PALETTE if style not in kept)
    return {label: next(free, PALE) if usual[label] == PALE else usual[label] for label in labels}


def best_first(panel: Panel, standings: list[Standing], picked: Sequence[str] = ()) -> list[str]:
    """The labels that have scores, by mean recall at the held budget.

    Beside budgets, one layer with none shows the ceiling, and more would only hide each other.
    """
    budget = held_budget(panel)
    unbounded = (s.series for s in standings if s.recall and not s.series.budget)
    ceiling = min(unbounded, key=lambda series: series.label not in picked, default=None)

    def merit(standing: Standing) -> tuple[bool, bool, float]:
        series, recall = standing.series, standing.recall
        elsewhere = series.budget != budget and series is not ceiling
        return series.label not in picked, elsewhere, -recall.mean if recall else 1

    ranked = (s.series.label for s in sorted(standings, key=merit) if s.series.scored)
    return list(dict.fromkeys(ranked))

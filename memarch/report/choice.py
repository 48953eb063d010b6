"""The task, layers and values that a reader asks for, found among a directory's panels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memarch.errors import UsageError
from memarch.results.leaderboard import HEADLINES, Boards, leaderboard, leaderboards
from memarch.results.panels import Panel, holds_bytes
from memarch.units import format_bytes, parse_budget

BUDGET = "budget"
Values = Mapping[str, Sequence[Any]]
"""Some values of an axis, or of the budget."""


@dataclass(frozen=True)
class Choice:
    """What is asked of one panel."""

    panel: Panel
    layers: list[str]
    """Labels, in the order asked for. Empty is all of them."""
    where: Values

    def boards(self) -> Boards:
        """Its leaderboards, over the chosen cells. Leaving a layer out changes no other's mean."""
        boards = {}
        for panel in leaderboards([cut(self.panel, self.where)]):
            if series := [s for s in panel.series if s.label in (self.layers or [s.label])]:
                own = replace(panel, series=series, other_grid=frozenset(panel.shared_cells))
                boards[own] = leaderboard(own)
        return boards


def choose(
    panels: Sequence[Panel], task: str | None, layers: Any, where: Mapping[str, Any]
) -> list[Choice]:
    """A panel that lacks the task, every one of the layers or some key of `where` is left out."""
    panels = _of_task(panels, task) if task is not None else panels
    labels = _labels(panels, layers)
    panels = [p for p in panels if not labels or any(s.label in labels for s in p.series)]
    kept: dict[Panel, dict[str, list[Any]]] = {panel: {} for panel in panels}
    for key, wanted in where.items():
        offered = {panel: _offered(panel) for panel in kept}
        if not (having := {panel: own[key] for panel, own in offered.items() if key in own}):
            raise lacking("axis", key, (name for own in offered.values() for name in own))
        values = _values(key, wanted, [value for own in having.values() for value in own])
        found = {panel: [v for v in values if v in own] for panel, own in having.items()}
        kept = {panel: kept[panel] | {key: own} for panel, own in found.items() if own}
    return [
        Choice(panel, [label for label in labels if label in {s.label for s in panel.series}], own)
        for panel, own in kept.items()
    ]


def cut(panel: Panel, where: Values) -> Panel:
    """With only these values. Layers with no budget stay, as a reference."""
    axes = {a: [v for v in values if v in where.get(a, values)] for a, values in panel.axes.items()}
    # A job's capacity or half-life sums up its whole curve, so it says nothing of a part.
    dropped = HEADLINES if axes != panel.axes else ()
    series = []
    for own in panel.series:
        points = {
            cell: replace(p, measures={k: v for k, v in p.measures.items() if k not in dropped})
            for cell, p in own.points.items()
            if all(value in values for value, values in zip(cell, axes.values(), strict=True))
        }
        if points and own.budget in (None, *where.get(BUDGET, [own.budget])):
            series.append(replace(own, points=points))
    named = [f"{a}={','.join(map(str, v))}" for a, v in axes.items() if v != panel.axes[a]]
    return replace(panel, title=", ".join([panel.title, *named]), axes=axes, series=series)


def lacking(kind: str, name: object, known: Iterable[object]) -> UsageError:
    names = list(dict.fromkeys(map(str, known)))
    listed = ("; " if any("," in name for name in names) else ", ").join(names)
    return UsageError(f"these results have no {kind} {name!r}; they have {listed or 'none'}")


def several(given: Any, known: Iterable[object] = ()) -> list[Any]:
    """One value, a list, or text with commas. A known name may itself have commas."""
    whole = set(map(str, known))
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    found = []
    for item in items:
        split = isinstance(item, str) and item not in whole
        found += [part.strip() for part in item.strip("[]").split(",")] if split else [item]
    return found


def _of_task(panels: Sequence[Panel], task: str) -> list[Panel]:
    """A task's name, or some parts of a panel's title, as in "recall, offline memories"."""

    def parts(title: str) -> set[str]:
        return {word.rstrip(",") for word in title.split()}

    exact = [panel for panel in panels if panel.title == task]
    if found := exact or [panel for panel in panels if parts(task) <= parts(panel.title)]:
        return found
    one_word = len(task.split()) == 1
    raise lacking("task", task, (p.key.task if one_word else p.title for p in panels))


def _labels(panels: Sequence[Panel], layers: Any) -> list[str]:
    """A name that is no line's whole label stands for each of that layer's variants."""
    known = {series.label: series.layer for panel in panels for series in panel.series}
    labels = []
    for name in several(layers, known) if layers is not None else ():
        own = [name] if name in known else [label for label in known if known[label] == name]
        if not own:
            raise lacking("layer", name, sorted(known))
        labels += own
    return list(dict.fromkeys(labels))


def _offered(panel: Panel) -> dict[str, list[Any]]:
    budgets = sorted({series.budget for series in panel.series}, key=lambda b: (not b, b))
    return panel.axes | ({BUDGET: budgets} if holds_bytes(panel) else {})


def _values(key: str, wanted: Any, known: list[Any]) -> list[Any]:
    def equal(given: Any, value: Any) -> bool:
        if key == BUDGET:
            return parse_budget(given) == value
        try:
            return str(given).lower() == str(value).lower() or float(given) == value
        except (TypeError, ValueError):
            return False

    values = []
    for given in several(wanted, known) or [wanted]:
        if not (own := [value for value in known if equal(given, value)]):
            raise lacking(key, given, map(format_bytes, known) if key == BUDGET else known)
        values += own
    return list(dict.fromkeys(values))

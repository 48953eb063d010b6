"""A figure and tables of the reader's choosing, at a column's width."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from matplotlib import font_manager

from memarch.errors import UsageError
from memarch.files import check_writable, user_path, write_atomically
from memarch.report.axes import BYTES, LAYERS, held_budget
from memarch.report.captions import caption
from memarch.report.charts import Chart, chart, facets, legend, on_one_scale, usual_axes
from memarch.report.choice import BUDGET, Choice, choose, cut, lacking, several
from memarch.report.figure import FONT, MOST_PANELS, Band, StyledFigure, encoded, lay_out
from memarch.report.latex import latex_tables
from memarch.report.styles import PALETTE, Styles, chosen_styles, usual_styles
from memarch.results.leaderboard import Boards, leaderboard
from memarch.results.panels import CONTROLS, Panel, build_panels, holds_bytes, score_title
from memarch.results.table import Results, records_of
from memarch.units import format_bytes

WIDTHS = {"single": 3.25, "double": 6.75}
INCHES = {"": 1, "in": 1, "cm": 1 / 2.54, "mm": 1 / 25.4, "pt": 1 / 72.27}  # TeX's point
NARROWEST, WIDEST = 2, 20
SUFFIXES = ("pdf", "svg", "png", "tex")
PRINT_DPI = 600

log = logging.getLogger(__name__)


@dataclass
class Paper:
    """`memarch.plot` describes the arguments."""

    results: Results
    x: Any = None
    task: str | None = None
    layers: Any = None
    where: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    controls: Any = None
    width: str | float | None = None
    font: str | None = None

    def __post_init__(self) -> None:
        for name in ("where", "labels"):
            if not isinstance(getattr(self, name), Mapping):
                raise UsageError(f"{name} takes a dict, not {getattr(self, name)!r}")
        self.inches = None if self.width is None else inches_of(self.width)
        self.panels = build_panels(records_of(self.results))
        self.choices = choose(self.panels, self.task, self.layers, self.where)
        self._check_labels()

    def write(self, paths: Sequence[Any]) -> list[Path]:
        """Each file's suffix says what it holds. None is written unless all can be made."""
        files = [user_path(path) for path in paths]
        for path in files:
            if path.suffix[1:].lower() not in SUFFIXES:
                raise UsageError(f"{path} must end in one of .{', .'.join(SUFFIXES)}")
            check_writable(path.parent, "the place of a figure")
        contents = [self._content(path.suffix[1:].lower()) for path in files]
        for path, content in zip(files, contents, strict=True):
            write_atomically(path, content)
        return files

    @cached_property
    def figure(self) -> StyledFigure:
        """At a given width it leaves its caption to the paper, and a lone panel's heading too."""
        bands = self._bands()
        self._check_font(bands)
        said = "\n".join(text for band in bands for text in (band.heading, *band.caption) if text)
        if self.inches:
            bands = [Band(band.heading * (len(bands) > 1), band.charts) for band in bands]
        figure = lay_out(bands, self.inches, self.font)
        figure.caption = said
        return figure

    def _content(self, suffix: str) -> bytes | str:
        if suffix != "tex":
            return encoded(self.figure, suffix, PRINT_DPI)
        boards: Boards = {p: b for choice in self.choices for p, b in choice.boards().items()}
        shown = {series.label for panel in boards for series in panel.series}
        self._check_present(shown)
        if not boards:
            raise UsageError("no layer ran at all of these values together")
        return latex_tables(boards, self.labels, self.inches)

    def _bands(self) -> list[Band]:
        axes = self._axes()
        if len(axes) > MOST_PANELS:
            titles = "; ".join(panel.title for panel in axes)
            raise UsageError(f"{len(axes)} panels are too many; give one as the task: {titles}")
        boards = {panel: leaderboard(panel) for panel in self.panels}
        usual, bands = usual_styles(boards), []
        for choice in (choice for choice in self.choices if choice.panel in axes):
            panel, layers = choice.panel, choice.layers
            if len(layers) > len(PALETTE):
                raise UsageError(
                    f"a figure can tell {len(PALETTE)} layers apart, not {len(layers)}"
                )
            styles = chosen_styles(layers, usual[panel]) if layers else usual[panel]
            drawn = [each for axis in axes[panel] for each in _charts(choice, styles, axis)]
            drawn = [self._labelled(each) for each in on_one_scale(panel, drawn)]
            notes = caption(panel, [s for s in boards[panel] if s.series.label in styles], drawn)
            if absent := sorted(styles.keys() - {line.layer for line in legend(drawn)}):
                notes.append(f"No score here: {', '.join(absent)}.")
            bands.append(Band(panel.title, drawn, notes))
        self._check_present({line.layer for band in bands for line in legend(band.charts)})
        return bands

    def _axes(self) -> dict[Panel, list[str]]:
        """What to plot each panel against. One in which an axis varies displaces the others."""
        panels = [choice.panel for choice in self.choices]
        if self.x is None:
            return {panel: usual_axes(panel) if panel.shared_cells else [] for panel in panels}
        offered = {p: [*p.axes, *[BUDGET] * holds_bytes(p), LAYERS] for p in panels}
        axes: dict[Panel, list[str]] = {}
        for name in several(self.x) or [self.x]:
            name = BUDGET if name == BYTES else name
            if not (having := [panel for panel in panels if name in offered[panel]]):
                raise lacking("axis", name, itertools.chain(*offered.values()))
            for panel in [panel for panel in having if name in panel.varied_axes] or having:
                axes.setdefault(panel, []).append(BYTES if name == BUDGET else name)
        return axes

    def _labelled(self, made: Chart) -> Chart:
        labels, axis = {key: str(text) for key, text in self.labels.items()}, made.x
        if axis.name == LAYERS:
            axis = replace(axis, ticks=tuple((at, labels.get(n, n)) for at, n in axis.ticks))
        return replace(
            made,
            x=replace(
                axis, title=labels.get(BUDGET if axis.name == BYTES else axis.name, axis.title)
            ),
            y_title=labels.get(made.y_title, made.y_title),
            lines=[replace(line, alias=labels.get(line.layer, "")) for line in made.lines],
            controls=[
                replace(control, label=labels.get(control.name, control.label))
                for control in made.controls
                if control.name in self._controls
            ],
        )

    @cached_property
    def _controls(self) -> list[str]:
        names = list(CONTROLS) if self.controls is None else several(self.controls)
        for name in names:
            if name not in (*CONTROLS, "none"):
                raise UsageError(
                    f"unknown control {name!r}; choose from {', '.join(CONTROLS)}, none"
                )
        return names

    def _check_labels(self) -> None:
        layers = sorted({series.label for panel in self.panels for series in panel.series})
        axes = [name for panel in self.panels for name in (*panel.axes, BUDGET, score_title(panel))]
        for key in self.labels:
            if key not in (known := [*layers, *axes, *CONTROLS]):
                raise lacking("layer, axis or control", key, known)
        for choice in self.choices:
            own = choice.layers or dict.fromkeys(series.label for series in choice.panel.series)
            for first, second in itertools.combinations(own, 2):
                if (text := self.labels.get(first, first)) == self.labels.get(second, second):
                    raise UsageError(f"{first} and {second} would both be labelled {text!r}")

    def _check_present(self, shown: set[str]) -> None:
        """A layer that was asked for by name is never left out in silence."""
        for choice in self.choices:
            for label in (label for label in choice.layers if label not in shown):
                scored = [s for s in choice.panel.series if s.label == label and s.scored]
                cells = sorted({c for s in scored for c in s.scored}, key=choice.panel.position)
                has: dict[str, Sequence[Any]] = {BUDGET: [format_bytes(s.budget) for s in scored]}
                has |= dict(zip(choice.panel.axes, zip(*cells, strict=True), strict=False))
                there = (f"{k}={','.join(map(str, dict.fromkeys(v)))}" for k, v in has.items())
                rest = f"it has scores at {' '.join(there)}" if scored else "it has none at all"
                raise UsageError(f"{label} has no score at the values held; {rest}")

    def _check_font(self, bands: Sequence[Band]) -> None:
        installed = sorted({font.name for font in font_manager.fontManager.ttflist})
        if self.font and self.font not in installed:
            raise UsageError(f"no font is called {self.font!r}; there are {', '.join(installed)}")
        letters = set("".join(line.label for band in bands for line in legend(band.charts)))
        letters.update(*map(str, self.labels.values()))
        for name in filter(None, (self.font, FONT)):
            path = font_manager.findfont(font_manager.FontProperties(family=[name]))
            letters -= set(map(chr, font_manager.get_font(path).get_charmap()))
        if missing := "".join(sorted(filter(str.isprintable, letters))):
            log.warning("the font lacks %s; choose one that has them", missing)


def _charts(choice: Choice, styles: Styles, along: str) -> list[Chart]:
    """One for each combination of held values. One value never cuts its own axis to a point."""
    panel, where, own = choice.panel, choice.where, BUDGET if along == BYTES else along
    cells = facets(panel, along)
    for axis in (axis for axis in panel.axes if axis in where and axis != along):
        cells = [*dict.fromkeys(panel.moved(c, axis, v) for c in cells for v in where[axis])]
    usual = held_budget(replace(panel, series=[s for s in panel.series if s.label in styles]))
    budgets = [None] if along == BYTES else where.get(BUDGET, [usual])
    shown = cut(panel, {own: where[own]}) if len(where.get(own, ())) > 1 else panel
    return [chart(shown, styles, along, cell, budget) for budget in budgets for cell in cells]


def inches_of(width: str | float) -> float:
    text = str(WIDTHS.get(str(width), width))
    match = re.fullmatch(r"(\d+(?:\.\d*)?) *(in|cm|mm|pt|)", text)
    if not match or not NARROWEST <= (inches := float(match[1]) * INCHES[match[2]]) <= WIDEST:
        raise UsageError(
            f"width is single, double, or a length from {NARROWEST} to {WIDEST} inches such as "
            f"5.5in, 89mm or 397pt; got {width!r}"
        )
    return inches

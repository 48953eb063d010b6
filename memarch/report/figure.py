"""Charts laid out as a figure of an exact width: recall.png, and figures for a paper."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D, ScaledTranslation

from memarch.report.captions import caption
from memarch.report.charts import Chart, charts, legend
from memarch.report.plot import (
    SMALL_TYPE,
    SYMBOLS,
    TYPE,
    draw_chart,
    draw_ticks,
    line_properties,
    shortened,
    width_of,
    wrapped,
)
from memarch.report.styles import PALE, PALETTE, Style, usual_styles
from memarch.results.leaderboard import Boards

COLOURS = [style.colour for style in PALETTE]
MARKERS = [SYMBOLS[style.marker] for style in PALETTE]
STYLE: dict[Any, Any] = {
    "font.size": TYPE,
    "axes.titlesize": TYPE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.labelpad": 3,
    **{f"{axis}tick.labelsize": SMALL_TYPE for axis in "xy"},
    **{f"{axis}tick.major.{key}": 2.5 for axis in "xy" for key in ("size", "pad")},
    **{f"{axis}tick.{kind}.width": 0.6 for axis in "xy" for kind in ("major", "minor")},
    "xtick.minor.size": 1.5,
    "legend.frameon": False,
    "legend.fontsize": SMALL_TYPE,
    "pdf.fonttype": 42,  # TrueType: many publishers refuse the default, Type 3
    "ps.fonttype": 42,
    "svg.hashsalt": "memarch",
    "text.parse_math": False,  # a $ in a layer's name is a dollar sign
}
FONT = "DejaVu Sans"
"""matplotlib's own, which also supplies the letters that another font lacks."""
UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
MOST_PANELS, MOST_COLUMNS = 8, 3
DPI, GREY = 200, "#444444"
# In inches. A fixed layout draws in half the time of a solved one.
EDGE, LEFT, RIGHT, GAP, SPACE = 0.03, 0.42, 0.14, 0.2, 0.06
NARROWEST_PLOT, TALLEST_PLOT, TALLEST_STACKED, REPORT_COLUMN = 1.6, 2.0, 1.35, 2.7
HANDLE, HANDLE_GAP, COLUMN_GAP = 3.2, 0.5, 1.2
"""A legend's lengths, in multiples of its type size."""


class Band(NamedTuple):
    """One panel's part of a figure."""

    heading: str
    charts: Sequence[Chart]
    caption: Sequence[str] = ()


@contextmanager
def house_style() -> Iterator[None]:
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class StyledFigure(Figure):
    """It keeps its size and its kind of font wherever it is saved, and shows in a notebook."""

    caption = ""
    """What a reader needs to be told about it."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with house_style():
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        return encoded(self)


def encoded(figure: Figure, suffix: str = "png", dpi: int = DPI) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix, dpi=dpi, metadata=UNDATED.get(suffix))
    return buffer.getvalue()


def render(boards: Boards, picked: Sequence[str] = ()) -> dict[str, bytes]:
    """recall.png and recall.pdf, by suffix. The `picked` layers always get a colour."""
    figure = draw(boards, picked)
    return {suffix: encoded(figure, suffix) for suffix in ("png", "pdf")}


def draw(boards: Boards, picked: Sequence[str] = ()) -> Figure:
    panels, styles = [p for p in boards if not p.other_grid], usual_styles(boards, picked)
    bands = []
    for panel in panels[:MOST_PANELS]:
        drawn = charts(panel, styles[panel])
        notes = caption(panel, boards[panel], drawn)
        if panel is panels[:MOST_PANELS][-1] and panel is not panels[-1]:
            notes.append(f"{len(panels) - MOST_PANELS} more panels are in report.html.")
        bands.append(Band(panel.title, drawn, notes))
    return lay_out(bands)


def lay_out(
    bands: Sequence[Band], width: float | None = None, font: str | None = None
) -> StyledFigure:
    """The height follows from the content. With no `width`, so does that."""
    most = min(max(len(band.charts) for band in bands), MOST_COLUMNS)
    with house_style():
        if font:
            mpl.rcParams["font.family"] = [font, FONT]
        sheet = _Sheet(width or LEFT + REPORT_COLUMN * max(most, 2), margin=EDGE if width else 0.12)
        for number, band in enumerate(bands):
            sheet.top += 3 * SPACE * (number > 0)
            problem, *settings = re.split(r", (?=[^ ]+=)", shortened(band.heading, 300), maxsplit=1)
            sheet.write(problem, TYPE + 1, weight="bold")
            sheet.write("".join(settings), SMALL_TYPE, colour=GREY)
            sheet.add_charts(band.charts)
            sheet.add_legend(band.charts)
            for number, paragraph in enumerate(band.caption):
                text = shortened(paragraph, 240) if number else paragraph
                sheet.write(text, SMALL_TYPE, colour=GREY)
        return sheet.finished()


class _Sheet:
    """Filled from the top down, so that nothing covers anything else."""

    def __init__(self, width: float, margin: float) -> None:
        self.figure = figure = StyledFigure(figsize=(width, 1), dpi=DPI)
        self.width, self.margin, self.room, self.top = width, margin, width - 2 * margin, margin
        corner = ScaledTranslation(0, 1, figure.transFigure)  # type: ignore[arg-type]
        self.from_top = Affine2D().scale(1, -1) + figure.dpi_scale_trans + corner
        self.boxes: dict[Axes, tuple[float, float, float, float]] = {}

    def write(self, text: str, size: float, weight: str = "normal", colour: str = "black") -> None:
        if text:
            lines = wrapped(text, self.room, size, weight)
            look: dict[str, Any] = {"size": size, "weight": weight, "color": colour, "va": "top"}
            written = self.figure.text(
                self.margin, self.top, lines, transform=self.from_top, **look
            )
            self.top += written.get_window_extent().height / DPI + SPACE

    def add_charts(self, drawn: Sequence[Chart]) -> None:
        if not drawn:
            return
        room = self.room - LEFT - RIGHT + GAP
        fit = min(max(int(room / (NARROWEST_PLOT + GAP)), 1), MOST_COLUMNS)
        columns = math.ceil(len(drawn) / math.ceil(len(drawn) / fit))
        width = room / columns - GAP
        height = min(0.72 * width, TALLEST_PLOT if len(drawn) == columns else TALLEST_STACKED)
        for start in range(0, len(drawn), columns):
            self._add_row(drawn[start : start + columns], width, height)

    def _add_row(self, row: Sequence[Chart], width: float, height: float) -> None:
        def height_of(texts: list[str]) -> float:
            return max(text.count("\n") + 1 if text else 0 for text in texts) * 1.25 * TYPE / 72

        titles = [wrapped(shortened(chart.title, 120), width, TYPE) for chart in row]
        names = [wrapped(shortened(chart.x.title, 120), width, TYPE) for chart in row]
        self.top += height_of(titles) + 0.04
        ticks = []
        for column, chart in enumerate(row):
            axes, left = self.figure.add_axes((0, 0, 1, 1)), self.margin + LEFT
            self.boxes[axes] = left + column * (width + GAP), self.top, width, height
            draw_chart(axes, chart)
            ticks.append(draw_ticks(axes, chart.x, width, GAP if column else LEFT))
            axes.set_title(titles[column], y=1.0, pad=4)
            axes.set_xlabel(names[column])
            if column:
                axes.tick_params(labelleft=False)
            else:
                axes.set_ylabel(_within(chart.y_title, height + 0.2))
        self.top += height + 0.11 + max(ticks) + height_of(names) + SPACE

    def add_legend(self, drawn: Sequence[Chart]) -> None:
        lines = legend(drawn)
        entries = [
            ((line.alias or shortened(line.layer, 80)) + line.suffix, line.style)
            for line in lines
            if line.style != PALE
        ]
        if others := {line.layer for line in lines if line.style == PALE}:
            entries.append((f"{len(others)} other{'s' * (len(others) > 1)}", PALE))
        entries += dict.fromkeys((c.label, c.style) for chart in drawn for c in chart.controls)
        if not entries:
            return
        em = SMALL_TYPE / 72
        handle = (HANDLE + HANDLE_GAP) * em
        labels = [wrapped(label, self.room - handle, SMALL_TYPE) for label, _ in entries]
        widths = np.array([max(width_of(n, SMALL_TYPE) for n in t.split("\n")) for t in labels])

        def fits(columns: int) -> bool:
            text = sum(column.max() for column in np.array_split(widths, columns)) / 0.97
            return bool(text + columns * handle + (columns - 1) * COLUMN_GAP * em <= self.room)

        def sample(style: Style) -> Line2D:
            line = Line2D([], [], **line_properties(style))
            if style.marker and all(chart.x.scale == "names" for chart in drawn):
                line.set_linestyle("")
            return line

        fitting = filter(fits, range(1, len(labels) + 1))
        made = self.figure.legend(
            [sample(style) for _, style in entries],
            [" "] * len(labels),  # set below, since a legend drops a label that starts with "_"
            ncols=min(fitting, key=lambda columns: math.ceil(len(labels) / columns), default=1),
            loc="upper center",
            bbox_to_anchor=(self.width / 2, self.top),
            bbox_transform=self.from_top,
            borderpad=0,
            borderaxespad=0,
            labelspacing=0.3,
            handlelength=HANDLE,
            handletextpad=HANDLE_GAP,
            columnspacing=COLUMN_GAP,
        )
        for text, label in zip(made.get_texts(), labels, strict=True):
            text.set_text(label)
        self.top += made.get_window_extent().height / DPI + 1.5 * SPACE

    def finished(self) -> StyledFigure:
        total = self.top - SPACE + self.margin
        self.figure.set_size_inches(self.width, total)
        for axes, (left, top, width, height) in self.boxes.items():
            bottom = 1 - (top + height) / total
            axes.set_position((left / self.width, bottom, width / self.width, height / total))
        return self.figure


def _within(text: str, room: float) -> str:
    """Shortened to one line of this length."""
    lengths = range(len(text), 1, -1)
    return next((s for n in lengths if width_of(s := shortened(text, n), TYPE) <= room), text[:1])

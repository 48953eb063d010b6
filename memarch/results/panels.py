"""Rows sorted into what may be compared: panels of series, each with a point for every cell."""

import pkgutil
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from operator import itemgetter
from pathlib import PurePath
from statistics import median_low
from typing import Any, NamedTuple, TypeVar

from memarch.layers.card import FORMATS
from memarch.layers.registry import BUILT_IN
from memarch.results.damage import STATUSES
from memarch.results.records import Record
from memarch.results.settings import DEFAULT
from memarch.results.statistics import Estimate, over_seeds, seeds_disagree
from memarch.results.table import result_rows
from memarch.units import format_bytes

Row = dict[str, Any]
Coordinates = tuple[Any, ...]
"""A value for each of a panel's axes."""
Grid = frozenset[Coordinates]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

LOST = ("failed", "diverged", "failed_to_learn")
LEAST_RECALL = 0.05
"""Closer to chance than this counts as at chance."""
MANY_PARAMETERS = 10
"""A layer is flagged if it has more than this many times its peers' median."""
CONTROLS = {
    "dictionary": "exact dictionary",
    "first_facts": "first facts that fit",
    "guess_stored": "guess a stored value",
    "no_memory": "no memory",
    "chance": "chance",
}
TUNING = ("model.", "score.", "train.lr=", "train.cuda_graph=", "backend=", "threads=")
"""Settings that may differ within a panel, and say nothing about the layer itself."""
INTERVAL = ("accuracy_low", "accuracy_high")
"""A row's own 95% interval, over its problems."""
NOT_MEASURES = ("accuracy", *INTERVAL, "seed", "protocol_version", "budget_bytes", "queries")


class PanelKey(NamedTuple):
    task: str
    format: str
    update: str
    state_dtype: str
    protocol: str
    protocol_version: int


@dataclass(frozen=True)
class Point:
    """One cell of one series, over its seeds."""

    rows: list[Row]
    scored: list[Row]
    recall: Estimate | None
    measures: dict[str, float]
    """The mean of every other numeric column: controls, costs, kinds of error."""
    bytes: int | None
    extrapolated: bool
    flags: frozenset[str]

    @property
    def status(self) -> str:
        return "ok" if self.scored else min((r["status"] for r in self.rows), key=STATUSES.index)

    @property
    def over_problems(self) -> int | None:
        """How many problems its interval is over. None if it is over seeds, or there is none."""
        return self.scored[0]["queries"] if _has_own_interval(self.scored) else None


@dataclass(frozen=True, eq=False)
class Series:
    """One layer, variant and budget."""

    layer: str
    variant: str
    label: str
    """The layer, with the part of its variant that the panel's title does not give."""
    family: str
    budget: int | None
    points: dict[Coordinates, Point]

    @property
    def name(self) -> str:
        return f"{self.label} budget={format_bytes(self.budget)}"

    @property
    def stand_in(self) -> bool:
        return any("stand_in" in point.flags for point in self.points.values())

    @cached_property
    def parameters(self) -> int | None:
        """The most of any seed, as a search may give each another shape."""
        counts = (row.get("parameters") for point in self.points.values() for row in point.rows)
        return max((count for count in counts if count is not None), default=None)

    @cached_property
    def scored(self) -> Grid:
        return frozenset(cell for cell, point in self.points.items() if point.recall)

    def by_seed(self) -> list[dict[Coordinates, Row]]:
        seeds: dict[int, dict[Coordinates, Row]] = defaultdict(dict)
        for cell, point in self.points.items():
            for row in point.rows:
                seeds[row["seed"]][cell] = row
        return list(seeds.values())


@dataclass(frozen=True, eq=False)
class Panel:
    """Series that faced the same problem. Nothing is ranked across panels."""

    key: PanelKey
    title: str
    axes: dict[str, list[Any]]
    """Numbers in rising order, and other values in the order that the task gave them."""
    series: list[Series]
    base_facts: int | None
    """The task's `facts` setting, N."""
    other_grid: Grid | None = None
    """Set in a copy that stands for a further leaderboard, over these cells."""

    @property
    def is_delay_by_interference(self) -> bool:
        """The protocol's own A(Δ, I, B), in which a cell asks about N + I facts."""
        return self.axes.keys() == {"delay", "interference"}

    @cached_property
    def has_models(self) -> bool:
        """Whether its series are whole models, as those of `memarch evaluate` are."""
        rows = (point.rows[0] for series in self.series for point in series.points.values())
        return all(PurePath(row.get("model") or "").name == row["layer"] for row in rows)

    @property
    def is_from_file(self) -> bool:
        """Its seeds would share their problems, so they are never pooled."""
        return any(word.startswith("records=") for word in self.key.protocol.split())

    @property
    def offline(self) -> bool:
        return self.key.update == "offline"

    @property
    def varied_axes(self) -> list[str]:
        flat = ("delay",) if self.offline else ()
        return [axis for axis, values in self.axes.items() if len(values) > 1 and axis not in flat]

    def is_numeric(self, axis: str) -> bool:
        return all(map(_is_number, self.axes[axis]))

    def moved(self, cell: Coordinates, axis: str, value: Any) -> Coordinates:
        return tuple(value if a == axis else v for a, v in zip(self.axes, cell, strict=True))

    @cached_property
    def measures(self) -> set[str]:
        return {name for s in self.series for point in s.points.values() for name in point.measures}

    @cached_property
    def unranked_cells(self) -> Grid:
        """Those that the task shows but ranks nothing by, unless no other cell was scored."""
        points = [(cell, p) for series in self.series for cell, p in series.points.items()]
        cells = {cell for cell, point in points if point.rows[0].get("ranked") is False}
        return frozenset(cells if any(p.recall and c not in cells for c, p in points) else ())

    @cached_property
    def grids(self) -> list[Grid]:
        """The grids that get a leaderboard, with the one that the most layers ran first.

        They are the grids that jobs asked for, less the cells that nobody scored. They are never
        intersected, so a layer that lacks cells cannot shrink the test for the others.
        """
        scored = frozenset().union(*(series.scored for series in self.series))
        scored -= self.unranked_cells
        ran, whole = defaultdict(set), set()
        for series in self.series:
            for rows in series.by_seed():
                grid = scored.intersection(rows)
                if grid and all(rows[cell]["status"] == "ok" for cell in grid):
                    ran[grid].add(series)
                    if grid == rows.keys() - self.unranked_cells:
                        whole.add(grid)

        def precedence(grid: Grid) -> tuple[int, bool, int]:
            return len({series.label for series in ran[grid]}), grid in whole, len(grid)

        # One series on a part of another's grid is not ranked on those easier cells.
        kept = [g for g in ran if len(ran[g]) > 1 or not any(g < other for other in whole)]
        return sorted(kept, key=precedence, reverse=True) or [scored]

    @cached_property
    def shared_cells(self) -> list[Coordinates]:
        """The cells that means are taken over. A series that lacks one of them gets no mean."""
        return sorted(self.other_grid or self.grids[0], key=self.position)

    def on_other_grids(self) -> list["Panel"]:
        """A copy for each further leaderboard, with the series that ran all of its cells."""
        copies = []
        for grid in self.grids[1:]:
            cells = sorted(grid, key=self.position)
            values = (",".join(map(str, dict.fromkeys(axis))) for axis in zip(*cells, strict=True))
            named = " ".join(f"{axis}={v}" for axis, v in zip(self.axes, values, strict=True))
            title = f"{self.title}, over {named}"
            series = [series for series in self.series if grid.issubset(series.points)]
            copies.append(replace(self, title=title, series=series, other_grid=grid))
        return copies

    def position(self, cell: Coordinates) -> list[int]:
        return [values.index(v) for values, v in zip(self.axes.values(), cell, strict=True)]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def build_panels(records: Sequence[Record]) -> list[Panel]:
    """Online panels come before offline ones, larger before smaller, and empty ones last."""
    jobs = {record.job_id: record for record in records}
    own = itemgetter("protocol_version", "task", "format", "layer", "variant", "budget_bytes")
    by_series = grouped(result_rows(records), own)
    by_panel = grouped(by_series.values(), _panel_key)
    versions = len({key.protocol_version for key in by_panel}) > 1
    panels = [_panel(key, _title(key, versions), rows, jobs) for key, rows in by_panel.items()]
    return sorted(
        panels, key=lambda p: (not p.shared_cells, p.key.task, p.offline, -len(p.series), p.key)
    )


def _panel_key(rows: list[Row]) -> PanelKey:
    # The dtype is measured while scoring, so a seed that failed takes it from the other seeds.
    measured = [row for row in rows if row["status"] == "ok"] or rows
    dtypes = sorted({dtype for row in measured for dtype in row["state_dtype"].split("+")})
    return PanelKey(*(rows[0][name] for name in PanelKey._fields))._replace(
        state_dtype="+".join(dtypes)
    )


def _title(key: PanelKey, with_version: bool) -> str:
    # Text conditions are recorded as online, but hold no state: do not call them memories.
    stateless = (key.format, key.update, key.state_dtype) == ("text", "online", "")
    parts = [key.task, f"{key.update} memories" * (not stateless), key.format, key.state_dtype]
    parts += [key.protocol] * (key.protocol != DEFAULT)
    parts += [f"protocol {key.protocol_version}"] * with_version
    return ", ".join(filter(None, parts))


def _panel(key: PanelKey, title: str, groups: list[list[Row]], jobs: dict[str, Record]) -> Panel:
    rows = [row for group in groups for row in group]
    records = [jobs[job] for job in dict.fromkeys(row["job_id"] for row in rows)]
    axes = {}
    for axis in dict.fromkeys(axis for record in records for axis in record.axes):
        values: list[Any] = list(dict.fromkeys(row.get(axis) for row in rows))
        axes[axis] = sorted(values) if all(map(_is_number, values)) else values
    # Settings that every series shares go in the title, to keep the labels short.
    common = set.intersection(*(set(group[0]["variant"].split(" ")) for group in groups))
    search = sorted(setting for setting in common if setting.startswith("search."))
    problem = key.protocol.split(" ")
    tuning = sorted(s for s in common if s.startswith(TUNING) and s not in problem)
    title += f", {' '.join(tuning)}" * bool(tuning) + ", searched" * bool(search)
    series = [_series([*problem, *tuning, *search], key, list(axes), g) for g in groups]
    series.sort(key=lambda s: (s.label, s.budget is None, s.budget))
    if key.update == "online":  # an offline memory's parameters are its store, and cost bytes
        series = [_flagged(s, "many_parameters") if _outweighs(s, series) else s for s in series]
    return Panel(key, title, axes, series, records[0].config.get("task", {}).get("facts"))


def _outweighs(series: Series, panel: list[Series]) -> bool:
    """Parameters grow with the budget, so the peers are those of its budget, if there are any.

    Of two middle values the lower counts, or the larger of two layers could never be flagged.
    """
    others = [s for s in panel if s.label != series.label and s.parameters is not None]
    peers = [s for s in others if s.budget == series.budget] or others
    counts = [s.parameters or 0 for s in (series, *peers)]
    return counts[0] > MANY_PARAMETERS * median_low(counts)


def _flagged(series: Series, flag: str) -> Series:
    points = {cell: replace(p, flags=p.flags | {flag}) for cell, p in series.points.items()}
    return replace(series, points=points)


def _series(in_title: list[str], key: PanelKey, axes: list[str], rows: list[Row]) -> Series:
    first = rows[0]
    own = f" {first['variant']} "
    for setting in (DEFAULT, *in_title):
        own = own.replace(f" {setting} ", " ", 1)
    cells = grouped(rows, lambda row: tuple(row.get(axis) for axis in axes))
    held = "store_bytes" if key.update == "offline" else "state_bytes"
    return Series(
        layer=first["layer"],
        variant=first["variant"],
        label=f"{first['layer']} {own.strip()}".strip(),
        family=first["family"],
        budget=first["budget_bytes"],
        points={cell: _point(seeds, axes, held) for cell, seeds in cells.items()},
    )


def _has_own_interval(scored: list[Row]) -> bool:
    return len(scored) == 1 and all(_is_number(scored[0].get(end)) for end in INTERVAL)


def _recall(scored: list[Row]) -> Estimate:
    if _has_own_interval(scored):
        return Estimate(*(scored[0][name] for name in ("accuracy", *INTERVAL)))
    return over_seeds([row["accuracy"] for row in scored])


def _point(rows: list[Row], axes: list[str], held: str) -> Point:
    scored = [row for row in rows if row["status"] == "ok"]
    accuracies = [row["accuracy"] for row in scored]
    flags = {flag for row in rows for flag in row.get("flags", "").split()}
    if scored and any(row["status"] in LOST for row in rows):
        flags.add("seeds_lost")
    if scored and seeds_disagree(accuracies, scored[0]["queries"]):
        flags.add("seeds_disagree")
    if any(map(_is_stand_in, rows)):
        flags.add("stand_in")
    columns = defaultdict(list)
    for row in scored:
        for name, value in row.items():
            if _is_number(value) and name not in NOT_MEASURES and name not in axes:
                columns[name].append(value)
    return Point(
        rows=rows,
        scored=scored,
        recall=_recall(scored) if scored else None,
        measures={name: sum(values) / len(values) for name, values in columns.items()},
        bytes=max((row[held] for row in scored if row[held] is not None), default=None),
        extrapolated=any(row["extrapolated"] for row in rows),
        flags=frozenset(flags),
    )


def _is_stand_in(row: Row) -> bool:
    """A plug-in's or a hybrid's level is stored. A text condition may share a layer's name."""
    built_in = row["layer"] in BUILT_IN and row["format"] in FORMATS
    return "stand_in" in (row.get("trust"), built_in and _built_in_trust(row["layer"]))


@cache
def _built_in_trust(layer: str) -> str | None:
    return pkgutil.resolve_name(BUILT_IN[layer]).card.trust


def at_chance(cells: Iterable[Sequence[Row]]) -> bool:
    """Whether every cell, given as its scored rows, is within `LEAST_RECALL` of chance."""
    return all(
        all(row.get("chance") for row in rows)
        and sum(row["accuracy"] - row["chance"] for row in rows) / len(rows) < LEAST_RECALL
        for rows in cells
    )


def holds_bytes(panel: Panel) -> bool:
    """False where the series are conditions or methods, whose bytes nobody measured."""
    return any(s.budget or any(p.bytes for p in s.points.values()) for s in panel.series)


def score_title(panel: Panel) -> str:
    return "recall" if holds_bytes(panel) else "score"

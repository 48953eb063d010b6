"""Notes, tables and small charts that a record adds to report.html, as plain JSON data.

Extras of one kind and title are shown as one, so that each job can add its own rows or lines.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

Extra = dict[str, Any]
Value = str | int | float | None


def note(title: str, text: str) -> Extra:
    return checked({"kind": "note", "title": title, "text": text})


def table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[Value]], *, text: str = ""
) -> Extra:
    cells = [[_plain(value) for value in row] for row in rows]
    return checked(
        {"kind": "table", "title": title, "text": text, "columns": [*columns], "rows": cells}
    )


def chart(
    title: str,
    lines: Mapping[str, Iterable[Sequence[Value]]],
    *,
    x: str,
    y: str,
    kind: Literal["line", "bar"] = "line",
    text: str = "",
) -> Extra:
    """`lines` holds each label's points: (x, y), or (x, y, low, high) with an interval."""
    points = {label: [[*map(_plain, point)] for point in line] for label, line in lines.items()}
    return checked({"kind": kind, "title": title, "text": text, "x": x, "y": y, "lines": points})


def checked(extra: Extra) -> Extra:
    """Raises ValueError, KeyError or TypeError unless the report can show it."""
    kind, title = extra["kind"], extra["title"]
    texts = [title, extra["text"]]
    if kind == "table":
        texts += extra["columns"]
        width = len(extra["columns"])
        if not all(len(row) == width and all(map(_is_value, row)) for row in extra["rows"]):
            raise ValueError(f"every row of the table {title!r} needs {width} numbers or texts")
    elif kind in ("line", "bar"):
        texts += [extra["x"], extra["y"], *extra["lines"]]
        if not all(_is_point(*point) for line in extra["lines"].values() for point in line):
            raise ValueError(f"a point of the chart {title!r} is (x, y) or (x, y, low, high)")
    elif kind != "note":
        raise ValueError(f"{title!r} is of the unknown kind {kind!r}")
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"the titles and labels of {title!r} must be text")
    return extra


def merged(extras: Iterable[Extra]) -> list[Extra]:
    """In order of first appearance. What several records repeat exactly is shown once."""
    groups: dict[tuple[Any, ...], list[Extra]] = {}
    for extra in extras:
        extra = extra | {"title": extra["title"].removesuffix(", ")}  # as older diagnostics end
        key = (extra["kind"], extra["title"], extra.get("x"), extra.get("y"))
        groups.setdefault((*key, *extra.get("columns", ())), []).append(extra)
    return [_joined(group) for group in groups.values()]


def _joined(group: list[Extra]) -> Extra:
    joined = dict(group[0])
    joined["text"] = "\n".join(dict.fromkeys(extra["text"] for extra in group if extra["text"]))
    if "rows" in joined:
        joined["rows"], seen = [], set[tuple[Value, ...]]()
        for extra in group:
            joined["rows"] += [row for row in extra["rows"] if tuple(row) not in seen]
            seen.update(map(tuple, extra["rows"]))
    if "lines" in joined:
        found: dict[str, dict[Value, list[list[Any]]]] = {}
        for extra in group:
            for label, line in extra["lines"].items():
                for point in line:
                    found.setdefault(label, {}).setdefault(point[0], []).append(point)
        # A list, since JavaScript would reorder keys that look like numbers.
        joined["lines"] = [
            {"label": label, "points": [_pooled(points) for points in at.values()]}
            for label, at in found.items()
        ]
    return joined


def _pooled(points: list[list[Any]]) -> dict[str, Any]:
    """Jobs that differ at one x are averaged, and no interval of theirs fits the mean."""
    x, y, *interval = points[0]
    if all(point == points[0] for point in points):
        return {"x": x, "y": y, "interval": interval if None not in interval else []}
    known = [point[1] for point in points if point[1] is not None]
    mean = float(f"{math.fsum(known) / len(known):.5g}") if known else None
    return {"x": x, "y": mean, "interval": [], "jobs": len(known)}


def _is_value(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)


def _is_point(x: Any, *heights: Any) -> bool:
    numbers = all(_is_value(height) and not isinstance(height, str) for height in heights)
    return len(heights) in (1, 3) and numbers and x is not None and _is_value(x)


def _plain(value: Any) -> Value:
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value

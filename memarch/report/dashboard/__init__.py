"""report.html: the page, its scripts and the numbers, in one file.

The scripts choose slices and draw them. Their one statistic is in cells.js. The address holds the
view, so that it can be shared. `python -m benchmarks.report_speed` times writing and opening it.
"""

import json
import re
from collections.abc import Sequence
from importlib.resources import files

from memarch.report.charts import MEANINGS, Y_LIMITS
from memarch.report.dashboard.guide import CONTROL_MEANINGS, layer_cards
from memarch.report.dashboard.panel_data import panel_data
from memarch.report.dashboard.scorecard_data import problem_data
from memarch.report.styles import BOUND, CONTROL_STYLES, PALE, PALETTE, STAR, usual_styles
from memarch.results.costs import COST_NOTE, MAIN_COSTS
from memarch.results.leaderboard import FLAGS, Boards
from memarch.results.panels import CONTROLS, grouped
from memarch.results.records import Record
from memarch.results.scorecard import scorecards
from memarch.version import __version__

SCRIPTS = (
    *("dom", "text", "view", "marks", "axes", "legend", "save", "readout", "plot", "maps", "table"),
    *("cells", "bar", "answer", "columns", "scorecard", "compare", "curves", "costs", "grid"),
    *("extras", "problems", "card", "page"),
)


def render(name: str, records: Sequence[Record], boards: Boards, picked: Sequence[str] = ()) -> str:
    """The `picked` layers are marked as the reader's own."""
    styles, panels = usual_styles(boards, picked), list(boards)
    problems = grouped(scorecards(boards), lambda card: card.panels).values()
    report = {
        "name": name,
        "about": _about(records),
        "picked": picked,
        "styles": {
            "palette": [vars(style) for style in PALETTE],
            "pale": vars(PALE),
            "star": STAR,
            "bound": vars(BOUND),
        },
        "yLimits": Y_LIMITS,
        "markMeanings": MEANINGS,
        "controls": {
            name: {
                "label": label,
                "meaning": CONTROL_MEANINGS[name],
                "style": vars(CONTROL_STYLES[name]),
            }
            for name, label in CONTROLS.items()
        },
        "flags": [[flag, mark, f"{mark}: {text}"] for flag, (mark, text) in _raised(boards)],
        "mainCosts": MAIN_COSTS,
        "costNote": COST_NOTE,
        "cards": layer_cards(panels, records),
        "panels": [panel_data(panel, boards[panel], styles[panel], records) for panel in panels],
        "problems": [problem_data(cards, panels) for cards in problems],
    }
    here = files(__name__)
    parts = {
        "style": (here / "page.css").read_text("utf-8"),
        # With no "<" in it, no name can close the script element that holds the data.
        "data": json.dumps(report, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "scripts": "\n".join((here / f"{script}.js").read_text("utf-8") for script in SCRIPTS),
    }
    page = (here / "page.html").read_text("utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], page)


def _raised(boards: Boards) -> list[tuple[str, tuple[str, str]]]:
    raised = {flag for standings in boards.values() for s in standings for flag in s.flags}
    return [(flag, meaning) for flag, meaning in FLAGS.items() if flag in raised]


def _about(records: Sequence[Record]) -> str:
    machines = sorted({str(r.hardware.get("gpu") or r.hardware.get("cpu")) for r in records})
    versions = sorted({str(record.columns["protocol_version"]) for record in records})
    jobs = "One job" if len(records) == 1 else f"{len(records):,} jobs"
    return (
        f"{jobs} of protocol {' and '.join(versions)}, on {', '.join(machines)}. "
        f"Newest: {records[-1].finished[:16].replace('T', ' ')} UTC. memarch {__version__}."
    )

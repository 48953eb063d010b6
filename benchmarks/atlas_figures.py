"""python -m benchmarks.atlas_figures: redraw the atlas's plots, and print the findings' tables."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import memarch
from benchmarks.agreement.report import overview
from benchmarks.agreement.scores import SAVED, load
from benchmarks.closed_form import outer_product_capacity
from memarch.report import figure, ranking
from memarch.results import atlas
from memarch.results.costs import COSTS
from memarch.results.leaderboard import Boards, leaderboards
from memarch.results.panels import build_panels
from memarch.results.records import Record
from memarch.results.scorecard import Score, scorecards
from memarch.results.table import table_for_user
from memarch.tasks.scale import USUAL_BUDGET
from memarch.units import format_bytes

IMAGES = Path(__file__).parents[1] / "docs/images"
TASKS = ("forgetting", "real_text", "recall")
BUDGETS = (1024, 4096, 16384)
DRAWN = ("sliding_window", "gated_deltanet", "mamba2", "linear_attention")
TABULATED = (
    *("sliding_window", "memorizing", "gated_deltanet", "gated_deltanet2", "head_hybrid"),
    *("ttt_linear", "titans", "gla", "mamba2", "linear_attention"),
)
Scores = dict[tuple[str, str, int | None], Score]
"""By task, layer and budget."""


def main_boards(records: Sequence[Record]) -> Boards:
    main = {"format": "events", "update": "online"}.items()
    own = [r for r in records if r.columns["task"] in TASKS and main <= r.columns.items()]
    return leaderboards(build_panels(own))


def draw(records: Sequence[Record]) -> None:
    curves = memarch.plot(
        table_for_user(records),
        x=["delay", "interference"],
        task="forgetting",
        layers=DRAWN,
        where={"budget": USUAL_BUDGET},
        controls="chance",
        width="double",
    )
    print(curves.caption, end="\n\n")
    (IMAGES / "forgetting.png").write_bytes(figure.encoded(curves))
    (IMAGES / "atlas.png").write_bytes(ranking.render(main_boards(records)))


def tables(records: Sequence[Record]) -> list[str]:
    scores = {
        (column.panel.key.task, score.series.label, score.series.budget): score
        for card in scorecards(main_boards(records))
        for column in card.columns
        for score in column.scores
    }
    return [_by_budget(scores), _by_layer(scores), overview(load(SAVED))]


def _by_budget(scores: Scores) -> str:
    rows = [
        [f"`{layer}`", *(_shown(scores["recall", layer, budget]) for budget in BUDGETS)]
        for layer in DRAWN[:3]
    ]
    widths = (math.isqrt(budget // 4) for budget in BUDGETS)
    rows.append(
        [
            "A sum of outer products, in theory",
            *(f"{outer_product_capacity(w):.0f}" for w in widths),
        ]
    )
    return _markdown(["Capacity, in facts", *map(format_bytes, BUDGETS)], rows)


def _by_layer(scores: Scores) -> str:
    costs = ("parameters", "write_flops")

    def row(layer: str) -> list[str]:
        own = [scores[task, layer, USUAL_BUDGET] for task in TASKS]
        return [f"`{layer}`", *map(_shown, own), *(COSTS[c].text(own[0].costs[c]) for c in costs)]

    header = ["At 4KiB", "`forgetting`", "`real_text`", "Capacity", "Parameters", "FLOPs a write"]
    return _markdown(header, map(row, TABULATED))


def _shown(score: Score) -> str:
    return score.text + " T" * ("still_improving" in score.standing.flags)


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


if __name__ == "__main__":
    published = atlas.read_atlas(atlas.shipped())
    draw(published)
    print(*tables(published), sep="\n\n")

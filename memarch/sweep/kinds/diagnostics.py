"""A job's diagnostics as the report's tables and charts."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from memarch.results import extras
from memarch.results.records import Record
from memarch.results.settings import DEFAULT
from memarch.training.diagnostics import EPISODES, Diagnostic
from memarch.training.setup import Setup

RATES = (
    f"Means over {EPISODES} episodes of one cell, which open with no filler. Seeds are averaged."
)
LOADS = "The share that each expert or slot takes, busiest first. Seeds are averaged."


def diagnostic_extras(
    setup: Setup, record: Record, who: str, found: Sequence[Diagnostic]
) -> Iterator[extras.Extra]:
    who = who.removesuffix(f" {DEFAULT}")
    for each in found:
        skipped = setup.layer_task.scoring_axes
        cell = " ".join(f"{axis}={v}" for axis, v in each.cell.items() if axis not in skipped)
        label = f"{who}, block {each.block}" if setup.model.layers != 1 else who
        where = ", ".join(filter(None, [record.columns["task"], setup.format, cell]))
        title = f"{each.name.capitalize()}: {where}"
        if each.load:
            line = {label: enumerate(each.load, 1)}
            yield extras.chart(title, line, x="rank", y="share", text=LOADS)
            continue
        if each.along:
            line = {label: enumerate(each.along)}
            yield extras.chart(title, line, x="position in the stream", y=each.name, text=RATES)
        on_stream = float(f"{fmean(each.along):.3g}") if each.along else None
        yield extras.table(
            "Diagnostics",
            ["layer", "seed", "cell", "measure", "on the stream", "at a query"],
            [[label, setup.seed, cell, each.name, on_stream, each.at_query]],
        )

from dataclasses import replace

from benchmarks.synthetic_records import made_up_record
from memarch.results import extras
from memarch.results.leaderboard import leaderboards
from memarch.results.panels import build_panels
from memarch.results.records import write_record

ONE_CELL = {"delay": [0], "interference": [0]}
TABLE = {"delay": [0, 64], "interference": [248, 1016]}
MARKUP = '</script><b id="x">$\\frac{$ & [red]%{y}_'


def flat(accuracy, layer="a", budget=4096, seed=0, **options):
    """A record with the same accuracy in every cell, or with a status in place of one."""
    given = {"status": accuracy} if isinstance(accuracy, str) else {"accuracy": accuracy}
    return made_up_record(layer, budget, seed, row=lambda cell: given, episodes=8, **options)


def boards_of(records):
    return leaderboards(build_panels(records))


def lines_of(records):
    """The leaderboard of a lone panel, as it is shown, by layer."""
    (standings,) = boards_of(records).values()
    return {s.series.label: {k: entry.text for k, entry in s.entries().items()} for s in standings}


def stored(directory, records):
    for record in records:
        write_record(directory, record)
    return directory


def order_records():
    """A task with a named axis, a bound and a column of its own."""

    def row(cell):
        return {"bound_bytes": {"early": 0.375, "late": 24}[cell["order"]], "stale": 0.25}

    grid = {"order": ["late", "early"]}
    return [made_up_record(budget=b, task="order", grid=grid, row=row) for b in (16, 64)]


def far_ceiling():
    """Three small budgets, and a layer with none that holds 24 KiB in the held cell."""
    limited = [flat(b / 1000, budget=b, task="far") for b in (64, 128, 256)]
    return [*limited, flat(1.0, "top", None, task="far")]


def condition(layer, score, lengths=(160,), seed=0, problems=12):
    """As trace-as-state writes it: no state, and in each row an interval over problems."""
    made = flat(score, layer, None, seed, grid={"length": list(lengths)}, task="needle")
    own = {"state_bytes": None, "store_bytes": None, "queries": problems}
    own |= {"accuracy_low": score - 0.25, "accuracy_high": score + 0.125}
    protocol = "metric=exact_match model=SmolLM2-135M-Instruct@9531c5 problems=12 length=160"
    columns = {"format": "text", "state_dtype": "", "protocol": protocol, "variant": protocol}
    return replace(made, rows=[row | own for row in made.rows], columns=made.columns | columns)


def unsized_records(name="second"):
    """Conditions that hold no bytes, as a text experiment writes them, each with extras."""

    def record(label, score):
        added = [
            extras.note(name, name),
            extras.table("Tokens", ["condition", name], [[label, round(100 * score)]]),
            extras.chart("Passes", {label: [(1, 0.1), (2, score, 0, 1)]}, x=name, y="score"),
            extras.chart("Kinds", {label: [(name, score)]}, x="kind", y=name, kind="bar"),
        ]
        made = flat(score, label, None, grid={}, task="text")
        rows = [row | {"state_bytes": 0} for row in made.rows]
        return replace(made, rows=rows, extras=added)

    return [record("first", 0.25), record(name, 0.75)]

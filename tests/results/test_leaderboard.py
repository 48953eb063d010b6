import sys
from functools import partial

import pytest

from benchmarks.synthetic_records import made_up_record
from memarch.report import ranking
from memarch.report.latex import latex_tables
from memarch.report.terminal import Printer, print_summary
from memarch.results.panels import build_panels
from memarch.results.scorecard import scorecards
from tests.results.making import TABLE, boards_of, condition, flat, lines_of


@pytest.mark.parametrize(
    "other",
    [
        {"task": "mqar"},
        {"format": "tokens"},
        {"update": "offline"},
        {"state_dtype": "bfloat16"},
        {"protocol": "train.steps=9", "variant": "train.steps=9"},
        {"protocol_version": 1},
    ],
)
def test_different_problems_get_different_panels(other):
    panels = build_panels([flat(0.5), flat(0.5, "b", **other)])
    assert len({panel.title for panel in panels}) == 2


def test_one_layer_under_two_protocols_is_not_pooled():
    boards = boards_of([flat(0.2, protocol_version=1), flat(0.8)])
    assert [[s.recall.mean for s in board] for board in boards.values()] == [
        pytest.approx([0.2]),
        pytest.approx([0.8]),
    ]


def test_variants_are_not_pooled():
    common = {"protocol": "train.steps=9"}
    lines = lines_of(
        [
            flat(0.2, variant="train.steps=9", **common),
            flat(0.8, seed=1, variant="layer.heads=2 train.steps=9", **common),
        ]
    )
    assert {k: line["recall"] for k, line in lines.items()} == {
        "a": "0.200",
        "a layer.heads=2": "0.800",
    }


def test_tuning_that_every_layer_shares_is_said_once_in_the_title():
    records = [
        flat(0.2, variant="backend=torch layer.heads=2 train.lr=0.04"),
        flat(0.8, "b", variant="layer.heads=2 train.lr=0.04"),
    ]
    (panel,) = build_panels(records)
    assert panel.title.endswith("float32, train.lr=0.04")
    assert [s.label for s in panel.series] == ["a backend=torch layer.heads=2", "b layer.heads=2"]


def test_a_lost_seed_is_marked_and_is_not_a_zero():
    # The survivor's precision is measured; the failed seed has only the configured one.
    survivor = made_up_record(row=lambda cell: {"accuracy": 0.8, "state_dtype": "float16"})
    line = lines_of([survivor, flat("failed", seed=1)])["a"]
    assert (line["recall"], line["seeds"], line["flags"]) == ("0.800 (not ranked)", "1/2", "F")


def test_flags_of_rows_and_of_seeds_are_shown():
    flagged = {"accuracy": 0.9, "flags": "still_improving novel", "extrapolated": True}
    records = [made_up_record(row=lambda cell: flagged), made_up_record(seed=1)]
    assert lines_of(records)["a"]["flags"] == "T D X novel"


def test_a_layer_is_marked_only_if_it_is_at_chance_in_every_cell():
    def briefly(cell):
        return {"accuracy": 0.02 if cell["delay"] else 0.2, "chance": 1 / 64}

    never = made_up_record("never", row=lambda cell: {"accuracy": 0.04, "chance": 1 / 64})
    lines = lines_of([never, made_up_record("briefly", row=briefly), flat("infeasible", "unfit")])
    flags = {layer: line["flags"] for layer, line in lines.items()}
    assert flags == {"never": "C", "briefly": "", "unfit": ""}


WIDE = {"delay": [0, 4, 16, 64, 256, 1024], "interference": [0, 8, 24, 56]}
SHORT = {"delay": [0, 4, 16, 64], "interference": [0, 8, 24, 56]}


def fading(layer, seed=0, hard=None, **options):
    """0.6 over the usual grid. With `hard`, 1.0 up to delay 64 and that status after."""

    def row(cell):
        if hard:
            return {"status": hard} if cell["delay"] == 256 else {"accuracy": 1.0}
        return {"accuracy": 0.5 if cell["delay"] else 1.0}

    return made_up_record(layer, seed=seed, row=row, episodes=8, **options)


def recalls(records):
    """Each leaderboard's lines, in order."""
    boards = boards_of(records).values()
    return [[(s.series.label, s.entries()["recall"].text) for s in board] for board in boards]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("status", ["infeasible", "not_applicable", "failed", "diverged"])
def test_layers_that_lack_the_hard_cells_change_no_mean(status, count):
    others = [fading(f"easy{n}", hard=status) for n in range(count)]
    assert recalls([fading("usual"), *others]) == [
        [("usual", "0.600"), *((f"easy{n}", f"partly {status}") for n in range(count))]
    ]


def test_a_smaller_grid_changes_no_mean():
    short = [flat(1.0, layer, grid=SHORT) for layer in "ab"]
    assert recalls([fading("usual"), short[0]]) == [[("usual", "0.600"), ("a", "other cells")]]
    assert recalls([fading("usual"), fading("usual2"), *short]) == [
        [("usual", "0.600"), ("usual2", "0.600"), ("a", "other cells"), ("b", "other cells")],
        [("a", "1.000"), ("b", "1.000"), ("usual", "0.625"), ("usual2", "0.625")],
    ]


def test_a_larger_grid_gets_a_further_leaderboard():
    records = [fading("a"), fading("b"), fading("b", seed=1, grid=WIDE)]
    first, further = recalls(records)
    assert [(label, text[:5]) for label, text in first] == [("a", "0.600"), ("b", "0.600")]
    assert further == [("b", "0.583")]
    assert "over delay=0,4,16,64,256,1024 interference=0,8,24,56" in [*boards_of(records)][1].title
    for odd in (flat("failed", "odd", grid=WIDE), fading("odd", hard="infeasible", grid=WIDE)):
        assert recalls([fading("a"), odd])[0][0] == ("a", "0.600")


def test_cells_that_nothing_scored_are_left_out_and_it_says_so():
    records = [fading("a", hard="infeasible")]
    assert recalls(records) == [[("a", "1.000")]]
    assert "nothing was scored are left out" in latex_tables(boards_of(records))


@pytest.mark.parametrize("lost", [partial(flat, "diverged"), partial(fading, hard="failed")])
def test_a_layer_that_lost_seeds_is_shown_after_the_ranked_ones(lost):
    records = [flat(0.9, "lucky"), *(lost("lucky", seed=seed) for seed in (1, 2)), flat(0.2, "z")]
    assert recalls(records) == [[("z", "0.200"), ("lucky", "0.900 (not ranked)")]]
    ((_, lucky),) = boards_of(records).values()
    sorted_by = {name: entry.value for name, entry in lucky.entries().items()}
    assert [sorted_by[name] for name in ("recall", "half delay", "bits/bit")] == [None] * 3
    (card,) = scorecards(boards_of(records))  # the page's ranks and frontiers use the estimate
    assert list(ranking._best_first(card.columns)) == ["z", "lucky"]
    assert [bool(score.estimate) for score in card.columns[0].scores] == [True, False]


def test_summary_figures_of_a_memory_that_keeps_eight_facts():
    def row(cell):
        return {"accuracy": 1 / 64 + 63 / 64 * 8 / (8 + cell["interference"])}

    line = lines_of([made_up_record(budget=12, row=row)])["a"]
    assert (line["half interference"], line["half delay"]) == ("~8", ">256")
    assert line["bits/bit"] == "0.5"  # 8 values of 6 bits, in 96 bits


def test_bits_need_a_known_number_of_facts():
    assert (
        lines_of([flat(1.0, budget=12, task="load", grid={"facts": [4]})])["a"]["bits/bit"]
        == "0.25"
    )
    assert (
        lines_of([flat(1.0, budget=12, task="chain", grid={"hops": [2]})])["a"]["bits/bit"] == "-"
    )


def test_a_curve_at_chance_has_no_halving_point():
    line = lines_of([flat(1 / 64)])["a"]
    assert (line["half interference"], line["half delay"], line["bits/bit"]) == ("-", "-", "0")


def test_offline_memories_are_measured_by_their_store_and_have_no_delay_figure():
    line = lines_of([flat(1.0, update="offline", grid=TABLE)])["a"]
    assert line["used"] == "3.5KiB"
    assert "half delay" not in line
    assert float(line["bits/bit"]) == pytest.approx(1024 * 6 / (8 * 3584), abs=0.005)


def test_problems_name_their_seeds_and_reasons():
    ((standing,),) = boards_of([flat(0.5), flat("diverged", seed=3)]).values()
    assert standing.problems == ["diverged, seed 3: made up"]


def test_conditions_are_listed_without_budgets_and_say_what_their_interval_is_over(capsys):
    def shown(*records):
        boards = boards_of(records)
        print_summary(boards, [])
        return capsys.readouterr().out + latex_tables(boards)

    one = shown(condition("first", 0.5))
    assert one.count("0.250, 0.625") == 2
    assert "score: one cell [95% interval over 12 problems]" in one
    assert not [word for word in ("budget", "seed", "recall", "memories", ", ,") if word in one]
    cells = shown(condition("first", 0.5, lengths=(160, 320)))
    assert "0.625" not in cells and "a mean over cells has no interval" in cells
    mixed = shown(condition("a", 0.5), condition("a", 0.5, seed=1), condition("b", 0.5))
    assert "over seeds; with one seed, over 12 problems" in mixed


def test_a_notebook_gets_plain_text(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as Jupyter's kernel does
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    printer = Printer()
    printer.line("[red]a", "bold")
    printer.table(["[b]x"], [[[":smile:"]]])
    assert capsys.readouterr().out.split() == ["[red]a", "[b]x", ":smile:"]

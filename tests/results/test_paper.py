"""`memarch plot` and `memarch.plot`."""

import itertools
import re
import shutil
import struct
import subprocess

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.text import Text

import memarch
from benchmarks.synthetic_records import made_up_record
from memarch.cli import main
from memarch.errors import UsageError
from memarch.report import figure
from memarch.report.latex import latex_tables
from memarch.report.paper import Paper, inches_of
from memarch.report.styles import CONTROL_STYLES, PALETTE
from memarch.results.scorecard import scorecard
from tests.results.making import MARKUP, ONE_CELL, boards_of, condition, flat, order_records, stored

GRID = {"delay": [0, 16, 256], "interference": [0, 8]}
LEVELS = {"best": (0.50, 0.60, 0.55), "tie": (0.58, 0.50, 0.54), "behind": (0.40, 0.51, 0.44)}
"""By seed. `behind` overlaps `best`, but loses on every seed."""
VARIANT = "tie layer.parts=[a,b]"


def accuracy(layer, budget, seed, delay, interference):
    late = 0.3 * (layer == "behind" and delay == 256) - 0.15 * (layer == "behind" and delay < 256)
    return LEVELS[layer][seed] + late + budget / 1e5 - delay / 5000 - interference / 200


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    def record(layer, budget, seed):
        def row(cell):
            return {"accuracy": accuracy(layer, budget, seed, **cell)}

        return made_up_record(layer, budget, seed, grid=GRID, row=row, episodes=2)

    records = [record(*job) for job in itertools.product(LEVELS, (1024, 4096), range(3))]
    records += [flat(0.1, "tie", 1024, n, grid=GRID, variant="layer.parts=[a,b]") for n in range(3)]
    records += [
        flat(0.9, "top", None, grid=GRID),
        flat(0.3, "best", task="mqar", grid={"pairs": [4, 8]}),
    ]
    return stored(tmp_path_factory.mktemp("results"), records)


def curves(axes):
    return {line.get_label(): list(line.get_ydata()) for line in axes.lines}


def mean(layer, budget, delay, interference):
    return np.mean([accuracy(layer, budget, seed, delay, interference) for seed in range(3)])


def legend(picture):
    return [text.get_text().replace("\n", " ") for text in picture.legends[0].get_texts()]


def test_the_figure_shows_what_was_chosen(results):
    settings = mpl.rcParams.copy()
    picture = memarch.plot(
        results,
        "delay",
        layers=["tie", "best"],
        where={"interference": 0, "budget": ["1KiB", 4096], "delay": [0, 256]},
        labels={"best": "_Ours $5 & $6", "delay": "writes", "recall": "kept", "chance": "luck"},
        controls="chance",
        width="double",
    )
    assert [axes.get_title() for axes in picture.axes] == ["I = 0, B = 1KiB", "I = 0, B = 4KiB"]
    assert legend(picture) == ["tie", "_Ours $5 & $6", "luck"]
    assert not any(text.get_parse_math() for text in picture.findobj(Text))
    for axes, budget in zip(picture.axes, (1024, 4096), strict=True):
        expected = [mean("best", budget, delay, 0) for delay in (0, 256)]
        assert curves(axes)["_Ours $5 & $6"] == pytest.approx(expected)
    assert (picture.axes[0].get_xlabel(), picture.axes[0].get_ylabel()) == ("writes", "kept")
    assert not picture.texts and "Means of 3 seeds" in picture.caption
    assert dict.items(mpl.rcParams) == dict.items(settings)


def test_a_layer_looks_the_same_in_every_selection(results):
    def look(**selection):
        axes = memarch.plot(results, "budget", **selection).axes[0]
        (line,) = (line for line in axes.lines if line.get_label() == "tie")
        return line.get_color(), line.get_marker(), list(line.get_ydata())

    assert look(layers="tie") == look(task="recall")
    assert look(layers="tie", where={"delay": 0})[2] == pytest.approx(
        [mean("tie", budget, 0, 8) for budget in (1024, 4096)]
    )


def test_a_table_counts_only_its_own_rows(results):
    table = memarch.load_results(results).query("seed == 0 and delay < 64 and task == 'recall'")
    picture = memarch.plot(table, x="delay")
    (axes,) = picture.axes
    assert axes.get_title() == "I = 8, B = 1KiB"
    assert curves(axes)["best"] == pytest.approx([accuracy("best", 1024, 0, d, 8) for d in (0, 16)])
    assert picture._repr_png_().startswith(b"\x89PNG")


def test_the_command_writes_each_format_at_its_exact_width(results, tmp_path, capsys):
    files = [f"--out={tmp_path}/new/figure.{suffix}" for suffix in ("pdf", "svg", "png", "tex")]
    chosen = ["--layers", "best", "--layers", VARIANT, "--label", f"{VARIANT}=Two parts, k=2"]
    with mpl.rc_context({"savefig.bbox": "tight", "pdf.fonttype": 3}):
        assert main(["plot", str(results), "-x", "delay", "--width=8.89cm", *chosen, *files]) == 0
    pdf, svg, png, tex = (path.read_bytes() for path in map(type(tmp_path), (f[6:] for f in files)))
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(3.5 * 72)
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"CreationDate" not in pdf
    assert b'width="252pt"' in svg and b"<!-- Two parts, k=2 -->" in svg
    assert struct.unpack(">I", png[16:20])[0] == pytest.approx(3.5 * 600, abs=1)
    assert b"Two parts, k=2 & 1KiB" in tex and b"behind" not in tex
    assert "95% Student-t intervals" in capsys.readouterr().out


def test_widths():
    given = ["single", "double", 5.5, "5.5in", "127mm", "361.35pt"]
    assert list(map(inches_of, given)) == pytest.approx([3.25, 6.75, 5.5, 5.5, 5, 5])


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"task": "recal"}, "no task 'recal'; they have mqar, recall"),
        ({"task": "recall offline"}, "they have mqar, online memories.*; recall, online"),
        ({"layers": "best,bets"}, r"no layer 'bets'; they have behind; best; tie; tie layer"),
        (
            {"x": "dealy", "task": "recall"},
            "no axis 'dealy'; they have delay, interference, budget",
        ),
        ({"where": {"dealy": 1}}, "no axis 'dealy'; they have pairs, budget, delay, interference"),
        ({"where": {"delay": 5}}, "no delay 5; they have 0, 16, 256"),
        ({"where": {"delay": []}}, r"no delay \[\]"),
        ({"where": {"budget": "2KiB"}}, "they have 4KiB, 1KiB, none"),
        ({"where": "delay=16"}, "where takes a dict"),
        (
            {"x": "delay", "layers": [VARIANT, "top"], "where": {"budget": 4096}},
            "budget=1KiB delay=0",
        ),
        ({"labels": {"bets": "x"}}, "no layer, axis or control 'bets'; they have behind"),
        ({"labels": {"best": "tie"}}, "best and tie would both be labelled 'tie'"),
        ({"controls": "luck"}, "choose from dictionary"),
        ({"width": "wide"}, "single, double, or a length"),
        ({"width": 300}, "from 2 to 20 inches"),
        ({"font": "Gone"}, "there are .*DejaVu Sans"),
        ({"out": "figure.jpg", "x": "pairs"}, r"one of \.pdf, \.svg"),
    ],
)
def test_a_bad_selection_is_told_what_there_is(results, selection, message):
    with pytest.raises(UsageError, match=message):
        memarch.plot(results, **selection)


def test_what_a_figure_cannot_show_is_not_passed_over(tmp_path, caplog):
    names = [f"l{n}" for n in range(11)]
    stored(tmp_path, [flat(0.5, name, grid=ONE_CELL) for name in names])
    with pytest.raises(UsageError, match="10 layers apart, not 11"):
        memarch.plot(tmp_path, layers=names)
    memarch.plot(tmp_path, layers="l0", labels={"l0": "記憶 Δ"})
    assert "the font lacks 憶記;" in caplog.text


def crowded():
    names = [MARKUP, "w" * 90, *(f"layer_with_a_long_name_{n}" for n in range(9))]
    wide = {"delay": [0, *(2**n for n in range(15))], "interference": [0, 8]}
    return [flat(0.9 - n / 20, name, grid=wide) for n, name in enumerate(names)]


@pytest.mark.parametrize(
    ("records", "x", "width"),
    [
        (crowded, "delay", "single"),
        (crowded, None, "double"),
        (crowded, "layer", 2),
        (order_records, None, "single"),
        (lambda: [condition(f"a long condition {n}", 0.5) for n in range(3)], None, None),
    ],
)
def test_no_text_is_small_clipped_or_over_anything(tmp_path, records, x, width):
    picture = memarch.plot(stored(tmp_path, records()), x, width=width)
    with figure.house_style():
        picture.draw_without_rendering()
    texts = [*picture.texts, *picture.legends[0].get_texts()]
    for axes in picture.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
        texts += [*axes.get_xticklabels(), *axes.get_yticklabels()]
    texts = [text for text in texts if text.get_text()]
    assert min(text.get_fontsize() for text in texts) >= 7
    boxes = [(thing, thing.get_window_extent()) for thing in (*texts, *picture.axes)]
    for thing, box in [*boxes, ("legend", picture.legends[0].get_window_extent())]:
        assert all(picture.bbox.contains(*corner) for corner in box.corners()), thing
    for (first, a), (second, b) in itertools.combinations(boxes, 2):
        slanted = all(isinstance(t, Text) and t.get_rotation() % 90 for t in (first, second))
        assert slanted or not a.overlaps(b), (first, second)


def test_styles_differ_in_grey_and_to_colour_blind_eyes():
    styles = [*PALETTE, *CONTROL_STYLES.values()]
    assert len({style.marker or style.dash for style in styles}) == len(styles)
    # Machado, Oliveira and Fernandes's protanopia, deuteranopia and tritanopia, seen in Oklab.
    eyes = [
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
    ]
    cones = np.array([[0.412, 0.536, 0.051], [0.212, 0.681, 0.107], [0.088, 0.282, 0.630]])
    lab = np.array([[0.210, 0.794, -0.004], [1.978, -2.429, 0.451], [0.026, 0.783, -0.809]])
    light = np.array([to_rgb(style.colour) for style in PALETTE]).T ** 2.2
    for eye in eyes:
        seen = (lab @ np.cbrt(cones @ np.clip(eye @ light, 0, 1))).T
        least = min(np.linalg.norm(a - b) for a, b in itertools.combinations(seen, 2))
        assert least > 3 * 0.02  # three just noticeable differences


def rows_of(tex):
    rows = (
        line.removesuffix(r" \\").split(" & ")
        for line in tex.splitlines()
        if "KiB & " in line and "none" not in line
    )
    return {(row[0], row[1]): next(cell for cell in row if "{[}" in cell) for row in rows}


def tables(results, tmp_path, **selection):
    (path,) = Paper(results, task="recall", **selection).write([tmp_path / "tables.tex"])
    return path.read_text()


def bold(tex):
    return {key for key, cell in rows_of(tex).items() if cell.startswith(r"\textbf")}


def test_tables_mark_the_best_and_the_rankings_ties(results, tmp_path):
    whole = tables(results, tmp_path)
    assert bold(whole) == set(itertools.product(["best", "tie"], ["1KiB", "4KiB"]))
    (column,) = scorecard(results, "4KiB").columns
    assert [score.series.label for score in column.verdict.leaders] == ["best", "tie"]
    assert r"top & none & " in whole and r"\textbf{0.900" not in whole

    some = tables(results, tmp_path, layers="behind,best", where={"budget": "1KiB"}, width="single")
    assert rows_of(some) == {
        key: rows_of(whole)[key] for key in [("best", "1KiB"), ("behind", "1KiB")]
    }
    assert r"layer & budget & recall \\" in some and "bits/bit" not in some

    late = tables(results, tmp_path, where={"delay": 256, "budget": 4096})
    # `best` trails by 0.2 on every seed, and `tie` by anything from 0.12 to 0.31.
    assert bold(late) == {("behind", "4KiB"), ("tie", "4KiB")}
    assert "delay=256. recall: mean over the same 2" in late
    expected = (mean("best", 4096, 256, 0) + mean("best", 4096, 256, 8)) / 2
    assert rows_of(late)["best", "4KiB"].startswith(f"{expected:.3f}")


def test_a_table_has_no_empty_column():
    tex = latex_tables(boards_of([flat(0.5, task="chain", grid={"hops": [2]})]))
    assert r"seeds & recall \\" in tex


def test_nothing_is_bold_at_chance_or_alone():
    for records in ([flat(0.5)], [flat(0.02), flat(0.03, "b")]):
        assert "bold" not in (tex := latex_tables(boards_of(records))) and r"\textbf" not in tex
    assert "rests on one seed" in latex_tables(boards_of([flat(0.5), flat(0.7, "b")]))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_tables_and_figures_compile_within_the_margins(results, tmp_path, columns):
    labels = {"best": "Gated Δ-Net ≤ λ, é", "tie": MARKUP, "behind": "[*] ~^|#!` 100% long " * 2}
    parts = []
    for width, star in [("single", ""), ("double", "*")]:
        paper = Paper(results, task="recall", labels=labels, width=width)
        paper.write([tmp_path / f"{width}.tex", tmp_path / f"{width}.pdf"])
        picture = rf"\begin{{figure{star}}}\includegraphics{{{width}}}\end{{figure{star}}}"
        parts += [rf"\input{{{width}}}", picture]
    if columns == "onecolumn":
        many = [flat(n / 80, f"l_{n}", seed=s, grid=GRID) for n in range(80) for s in (0, 1)]
        many += [flat("failed", MARKUP, grid=GRID), condition("first", 0.5)]
        (tmp_path / "tables.tex").write_text(latex_tables(boards_of(many)))
        parts.append(r"\input{tables}")
    start = rf"\documentclass[{columns}]{{article}}\usepackage[textwidth=6.76in]{{geometry}}"
    start += r"\usepackage{booktabs,graphicx,longtable}\begin{document}Text."
    (tmp_path / "paper.tex").write_text("\n".join([start, *parts, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    for _ in range(2):  # a longtable finds its widths in the first run
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
        )
        assert done.returncode == 0, done.stdout[-2000:]
    assert not re.findall(
        "Overfull.*|Missing character.*|Float too large.*",
        (tmp_path / "paper.log").read_text("latin1"),
    )

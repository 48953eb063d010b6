"""report.html in a real browser, opened from a file."""

import csv
import re
import shutil
from dataclasses import replace
from urllib.parse import urlencode
from xml.etree import ElementTree

import pytest
from scipy import stats

from benchmarks.synthetic_records import main_task_record
from memarch import Card
from memarch.cli.compare import _print_cells
from memarch.report import dashboard
from memarch.report.axes import BYTES
from memarch.report.charts import chart
from memarch.report.styles import usual_styles
from memarch.report.terminal import Printer
from memarch.results import extras
from memarch.results.cards import card_of
from memarch.results.comparison import compare
from memarch.results.scorecard import scorecards
from tests.results.making import (
    MARKUP,
    boards_of,
    condition,
    far_ceiling,
    flat,
    order_records,
    unsized_records,
)

FLAGS = ["gpu", "quic", "background-networking", "component-update", "sync"]
LAYERS = ["gated_deltanet", "knn", "nested", "mine"]
ODD = f"=../{MARKUP}#&a=b\x1b"
RECORDS = [
    main_task_record(task, layer, budget, seed)
    for task in ("forgetting", "recall")
    for layer in LAYERS
    for budget in (1024, 4096)
    for seed in range(6 if layer in LAYERS[:2] else 5)
]
RECORDS = [replace(r, rows=[row | {"lr": 0.02} for row in r.rows]) for r in RECORDS]
RECORDS += [
    flat(n / 100 + seed / 100, f"layer_{n:02}", seed=seed, family=f"kind{n % 2}", task="crowd")
    for n in range(10, 40)
    for seed in (0, 1)
]
RECORDS += [flat(a, "lucky", seed=n, task="crowd") for n, a in enumerate([0.9, "diverged"])]
RECORDS += [flat(0.9, ODD, family=MARKUP, task="zoo"), flat(0.2, "__proto__", task="zoo")]
RECORDS += [*order_records(), *unsized_records(MARKUP), condition("first", 0.5)]
RECORDS += [flat("failed", budget=None, task="broken"), flat(0.5, grid={}, task="mqar")]
MINE = type("Mine", (), {"__doc__": "It adds.", "card": Card(departures=MARKUP)})
RECORDS = [replace(r, card=card_of(MINE)) if r.columns["layer"] == "mine" else r for r in RECORDS]
RECORDS += far_ceiling()
RECORDS += [
    replace(
        flat(0.5, layer, seed=seed, task="sizes"),
        extras=[
            extras.chart("Size", {layer: [(0, size), (1, 2 * size)]}, x="x", y="write size"),
            extras.table("Rows", ["layer", "seed"], [[layer, seed]]),
        ],
    )
    for seed in (0, 1)
    for layer, size in (("small", 0.1), ("large", 100))
]
RECORDS += [
    replace(made, rows=[row | {"replies": 100, "cut_off": cut} for row in made.rows])
    for layer, score, cut in (("whole", 0.9, 0), ("cut", 0.3, 65), ("wrong", 0.2, 1))
    for seed in range(4)
    for made in [flat(score + seed * (100 - cut) / 1e4, layer, seed=seed, task="failing")]
]
BOARDS = boards_of(RECORDS)
PANELS = {panel.key.task: panel for panel in BOARDS}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("the report is tested in Chromium, and there is no chromium on PATH")
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(dashboard.render(MARKUP, RECORDS, BOARDS, ["mine"]), "utf-8")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, args=[f"--disable-{flag}" for flag in FLAGS]
        )
        page, events = browser.new_page(offline=True, viewport={"width": 1400, "height": 900}), []
        page.set_default_timeout(60_000)
        page.on("pageerror", events.append)
        page.on("console", lambda message: message.type == "error" and events.append(message.text))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or events.append(r.url))
        page.goto(path.as_uri())
        yield page, events
        browser.close()


@pytest.fixture
def show(opened):
    page, events = opened

    def show(problem=None, width=1400, **address):
        page.set_viewport_size({"width": width, "height": 900})
        page.mouse.move(0, 0)  # or an earlier test may have left a tooltip open
        address |= {"problem": PANELS[problem].title} if problem else {}
        go = (
            "hash => { history.replaceState(null, '', `#${hash}`); openAddress(); scrollTo(0, 0); }"
        )
        page.evaluate(go, urlencode(address, doseq=True))
        return page

    yield show
    found = [*events]
    events.clear()
    assert not found  # no script error and no request


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def values(page, selector, attribute):
    read = "(nodes, name) => nodes.map(node => node.getAttribute(name))"
    return page.locator(selector).evaluate_all(read, attribute)


def drawn(page, plot="curve-0"):
    return sorted(values(page, f"#{plot} [data-line]", "data-line"))


def saved(page, button):
    with page.expect_download() as waiting:
        page.click(button)
    return waiting.value.suggested_filename, waiting.value.path().read_text("utf-8")


def words_of(picture):
    return [node.text for node in ElementTree.fromstring(picture).iter() if node.text]


def test_the_first_screen_says_what_was_measured_who_won_and_how_surely(show):
    for card in scorecards(BOARDS)[:2]:
        for column in card.columns:
            page = show(task=column.name, budget=f"{card.budget // 1024}KiB")
            names = [score.series.label for score in column.scores]
            assert texts(page, "#scorecard .name") == names
            places = [score.place.replace("-", "–") for score in column.scores]
            assert texts(page, "#scorecard td.rank") == places
            assert all(s.series.label in page.inner_text("h1") for s in column.verdict.leaders)
            real = "The lead is real." in page.inner_text("#sure")
            assert real == (column.verdict.kind == "clear")
    page = show()
    assert "4 layers were tested on 5 to 6 seeds with at most 4KiB" in page.inner_text(".lede")
    assert all(term in page.inner_text(".episode") for term in ("Δ = 3", "I = 2", "Budget B"))
    outside = sum(delay > 256 for delay, _ in PANELS["forgetting"].shared_cells)
    assert f"{outside} of them outside" in page.inner_text(".lede")
    assert "X" not in texts(page, "#scorecard .flag")  # every layer has it
    assert "Your mine ranks 3 of 4." in page.inner_text("#wins")
    assert "stand-in" in page.inner_text("#scorecard tr:has-text('nested')")
    assert page.locator("#scorecard tbody").evaluate("t => t.getBoundingClientRect().bottom") < 900


@pytest.mark.parametrize(
    ("task", "a", "b", "differ"),
    [
        ("forgetting", "gated_deltanet", "knn", False),
        ("forgetting", "nested", "mine", True),
        ("forgetting", "knn", "mine", True),  # knn has a seed more
        ("recall", "mine", "gated_deltanet", True),
    ],
)
def test_two_layers_get_the_terminals_verdict_and_cells(show, task, a, b, differ):
    (expected,) = compare([PANELS[task]], (a, b), where={"budget": "1KiB"})
    page = show(task={"recall": "capacity"}.get(task, task), budget="1KiB")
    for side, layer in (("#first", a), ("#second", b)):
        page.select_option(side, label=layer + " (stand-in)" * (layer == "nested"))
    assert expected.estimate.text("+") in page.inner_text("#compare").replace("−", "-")
    if task == "forgetting":
        assert page.inner_text("#verdict") == expected.verdict
    marks = values(page, "#difference [data-cell]", "data-clear")
    assert [mark == "true" for mark in marks] == [cell.clear for cell in expected.by_cell]
    assert set(marks) == ({"true", None} if differ else {None})
    p_values = page.evaluate(
        """([a, b, seeds]) => cellDifferences(...[a, b].map(
          name => view.panel.series.find(s => s.name === name)), seeds).map(cell => cell.p)""",
        [expected.first.name, expected.second.name, expected.seeds],
    )
    assert p_values == pytest.approx([cell.p_value for cell in expected.by_cell], abs=1e-12)


@pytest.mark.parametrize("rival", ["cut", "wrong"])
def test_failed_replies_withhold_the_verdict_and_the_cells_marks(show, rival, capsys):
    (expected,) = compare([PANELS["failing"]], ("whole", rival))
    page, clear = show("failing"), rival == "wrong"
    page.select_option("#second", label=rival)
    assert page.inner_text("#verdict") == expected.verdict
    assert expected.verdict.startswith("whole is better" if clear else "no verdict: failed")
    assert {cell.clear for cell in expected.by_cell} == {clear}
    assert {row["verdict"] for row in expected.cell_rows()} == {expected.verdict}
    assert ("failed replies leave no verdict in" in page.text_content("#compare")) != clear
    _print_cells(Printer(), expected)
    assert ("? +" in capsys.readouterr().out) != clear
    assert set(values(page, "#difference [data-cell]", "data-clear")) == {"true" if clear else None}
    assert "failed replies leave no verdict between whole and cut" in page.inner_text("#answer")


def test_the_pages_t_distribution_and_rounding_are_pythons(show):
    cases = [(t, freedom) for t in (0, -0.7, 2.5, 40) for freedom in (1, 2, 3, 4, 9, 30)]
    page = show()
    tails = page.evaluate("cases => cases.map(each => studentTails(...each))", cases)
    assert tails == pytest.approx([2 * stats.t.sf(abs(t), n) for t, n in cases], abs=1e-12)
    numbers = [n / 256 for n in range(257)] + [0.0005, 0.1235, 0.9995]
    shown = page.evaluate("numbers => numbers.map(n => fixed(n, 3))", numbers)
    assert shown == [f"{number:.3f}" for number in numbers]


@pytest.mark.parametrize(("number", "axis"), [(0, "delay"), (1, "interference"), (2, BYTES)])
def test_the_curves_are_the_figures_charts(show, number, axis):
    panel = PANELS["forgetting"]
    expected = chart(panel, usual_styles(BOARDS, ["mine"])[panel], axis, (64, 4), 1024)
    page = show(budget="1KiB", **{"at.delay": 64, "at.interference": 4})
    assert page.inner_text(f"#curve-{number} figcaption span") == expected.title
    assert drawn(page, f"curve-{number}") == sorted(line.label for line in expected.lines)
    for line in expected.lines:
        path = page.locator(f"#curve-{number} [data-line='{line.label}'] > path").first
        assert path.get_attribute("stroke") == line.style.colour
        heights = [float(y) for y in re.findall(r" ([\d.]+)", path.get_attribute("d"))]
        fit = stats.linregress([mark.mean for mark in line.marks], heights)
        assert (fit.slope, fit.intercept) == pytest.approx((-258 / 1.07, 258.8), rel=0.02)
    page.focus(f"#curve-{number}-values")
    page.keyboard.press("End")
    readout = page.inner_text(f"#curve-{number} .readout")
    assert readout.startswith("Δ = {}, I = {}".format(*expected.lines[0].marks[-1].cell))
    for *_, mark in (line.marks for line in expected.lines):
        assert f"{mark.mean:.3f} [{mark.low:.3f}, {mark.high:.3f}]" in readout


def test_a_crowd_is_cut_short_and_any_set_can_be_chosen(show):
    page = show("crowd")
    assert (len(drawn(page)), len(texts(page, "#scorecard .name"))) == (31, 12)
    assert len(values(page, "#cells [data-map]", "data-map")) == 10
    page.click("#all-rows")
    assert "0.900 (not ranked)" in texts(page, "#scorecard tbody tr")[-1]
    assert "lucky budget=4KiB: diverged, seed 1: made up" in page.inner_text("#problems")
    page.click("#sort-score")
    page.click("#sort-score")
    assert texts(page, "#scorecard .name")[::30] == ["layer_10", "lucky"]
    page.select_option("#second", label="lucky")
    assert page.inner_text("#verdict").startswith("no verdict: lucky")

    page.click("#pick")
    page.keyboard.type("*_1*3, er_25 LUCK\n")
    assert drawn(page) == ["layer_13", "layer_25", "lucky"]
    assert len(set(values(page, "#curve-0 [data-line] > path:first-child", "stroke"))) == 3
    page.fill("#search", "")
    page.click("#set-all")
    page.get_by_role("button", name="kind1").click()
    assert drawn(page) == [f"layer_{n}" for n in range(11, 40, 2)]
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.id") == "pick"


def test_a_view_survives_a_reload_and_a_wrong_address_is_harmless(show):
    page = show()
    usual = page.inner_text("body")
    for button in ("#task-1", "#budget-0", "#draw-2", "#gap-3", "#controls"):
        page.click(button)
    page.select_option("#held-0", "256")
    page.select_option("#cost-choice", label="parameters")
    page.click("#name-1")
    changed = page.inner_text("body")
    page.reload()
    assert page.inner_text("body") == changed != usual
    wrong = dict.fromkeys(["task", "budget", "layer", "a", "card", "sort", "at.delay"], MARKUP)
    assert show(**wrong).inner_text("body") == usual


def test_a_card_opens_from_the_keyboard_and_gives_the_focus_back(show):
    page = show()
    name = page.locator("#scorecard").get_by_role("button", name="nested")
    name.press("Enter")
    card = page.inner_text("#card")
    assert all(part in card for part in ("2512.24695", "stand-in built", "capacity, 1KiB"))
    page.keyboard.press("Escape")
    page.wait_for_function("() => !location.hash.includes('card')")
    assert name.evaluate("button => button === document.activeElement")
    own = show(card="mine").inner_text("#card")
    assert "It adds." in own and MARKUP in own and page.locator("#x").count() == 0
    assert "no description" in show("crowd", card="lucky").inner_text("#card")


def test_the_focus_stays_put_and_is_never_under_the_bar(show):
    page = show(width=800)
    top = "document.activeElement.getBoundingClientRect().top"
    for control, key in [("draw-1", "Space"), ("second", "ArrowDown"), ("held-1", "ArrowDown")]:
        page.focus(f"#{control}")
        before, address = page.evaluate(top), page.evaluate("location.hash")
        page.keyboard.press(key)
        assert page.evaluate("location.hash") != address
        assert page.evaluate("document.activeElement.id") == control
        assert page.evaluate(top) == pytest.approx(before, abs=1)
    for _ in range(10):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(f"{top} >= byId('bar').getBoundingClientRect().bottom")


@pytest.mark.parametrize("width", [800, 1400])
def test_every_problem_is_drawn_with_nothing_clipped(show, width):
    clipped = """[document.documentElement, ...document.querySelectorAll('.scroll, .legend')]
        .filter(node => node.scrollWidth > node.clientWidth).length"""
    for task in PANELS:
        page = show(task, width)
        assert not page.evaluate(clipped), task
        assert not re.search(r"NaN|undefined|Infinity|\[object", page.inner_html("main")), task


def test_costs_and_other_measures_have_units_and_one_scale(show):
    page = show(show="read_seconds")
    assert all(
        re.fullmatch(r"[\d.]+ [µm]s\*?", text) for text in texts(page, "[data-cell] text")[55:]
    )
    assert page.locator("#cells .colour-bar").count() == 1
    assert "lr" not in texts(page, "#cost-choice option, #show option")
    assert len(drawn(page, "frontier")) == len(drawn(page, "by-bytes")) == 4
    assert "bound 24B" in show("order").text_content("#curves")
    assert "bound 0.375B" in show("order", **{"at.order": "early"}).text_content("#curves")


def test_a_far_layer_with_no_budget_squeezes_no_plot(show):
    page = show("far")
    for plot in ("curve-2", "by-bytes"):
        line, whole = (
            page.locator(f"#{plot}{part}").bounding_box() for part in (" [data-line=a]", "")
        )
        assert line["width"] > 0.4 * whole["width"] and page.locator(f"#{plot} .break").count()
    page.focus("#curve-2-values")
    page.keyboard.press("End")
    assert "B = 24KiB" in page.inner_text("#curve-2 .readout")
    assert "Stars" in page.inner_text("#curves")
    assert "Stars" not in saved(show("far", layer="a"), "#curve-2-save")[1]


def test_diagnostics_are_explained_and_a_large_one_flattens_no_other(show):
    page = show("sizes")
    assert "How much one token changes" in page.inner_text("#extras")
    small, large = (
        page.locator(f"#extra-0 [data-line={name}]").bounding_box() for name in ("small", "large")
    )
    assert small["height"] == pytest.approx(large["height"], abs=3)
    assert texts(page, "#extras td:first-child") == ["small", "small", "large", "large"]
    page.focus("#extra-0-values")
    assert texts(page, "#extra-0 .readout td:last-child") == ["0.1", "100"]


def test_a_saved_plot_names_its_layers_and_what_is_held(show):
    page = show(layer=["knn", "nested"])
    name, picture = saved(page, "#curve-0-save")
    assert name.endswith("_forgetting_recall_by_delay_I=2-B=4KiB.svg")
    words = words_of(picture)
    assert {"knn", "nested (stand-in)", "chance"} <= set(words) and "mine" not in words


def test_names_stay_text(show):
    page, shown = show("zoo"), ODD.replace("\x1b", " ")
    page.click("#draw-0")
    page.reload()
    assert page.title() == f"memarch: {MARKUP}"
    assert texts(page, "#scorecard .name") == [shown, "__proto__"] and drawn(page) == [shown]
    name, picture = saved(page, "#difference-save")
    assert re.fullmatch(r"\w[\w=-]+\.svg", name) and "<b" not in picture
    assert shown in words_of(saved(page, "#curve-0-save")[1])
    rows = csv.DictReader(saved(page, "#save-scorecard")[1].splitlines())
    assert [row["layer"] for row in rows] == [f"'{ODD}", "__proto__"]
    page.click("#name-0")
    assert page.locator("#x").count() == 0


def test_one_seed_shows_its_own_interval_over_problems(show):
    page = show("needle")
    assert "0.500 [0.250, 0.625]" in page.inner_text("#scorecard")
    assert page.locator("#curve-0 .interval").count() == 1
    assert "over 12 problems" in page.inner_text("#curves")
    assert not re.search("budget|layer|train", "".join(texts(page, "#answer, #scorecard .note")))


def test_extras_are_text_and_follow_the_chosen_layers_in_their_colours(show):
    assert show("order").locator("#extras").is_hidden()
    page = show("text")
    assert texts(page, "#extras :is(h3, figcaption b)") == ["Passes", "Kinds", MARKUP, "Tokens"]
    assert texts(page, "#extras td") == ["first", "25", MARKUP, "75"]
    assert drawn(page, "extra-2") == drawn(page, "extra-3") == sorted(["first", MARKUP])
    page = show("text", layer=MARKUP)
    assert (drawn(page, "extra-2"), texts(page, "#extras td")) == ([MARKUP], [MARKUP, "75"])
    own = "[data-line] > :first-child"
    assert values(page, f"#extra-2 {own}", "stroke") == values(page, f"#curve-0 {own}", "stroke")
    assert page.locator("#x").count() == 0

"""What the four headline tasks ask, checked by reading their streams back in plain Python."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

import memarch
from benchmarks.closed_form import outer_product_recall
from memarch.errors import UsageError
from memarch.results.leaderboard import leaderboard
from memarch.results.panels import build_panels
from memarch.results.records import read_records
from memarch.sweep.kinds.layer import LayerJob
from memarch.tasks.answering import predict
from memarch.tasks.episode import UNSCORED, Capacity, Draw, Episode
from memarch.tasks.forgetting import Forgetting
from memarch.tasks.headlines import capacity, half_life
from memarch.tasks.real_text import RealText
from memarch.tasks.recall import Recall
from memarch.tasks.state_tracking import StateTracking
from memarch.training.checks import check_runs
from tests.training.jobs import CPU, job, rows, untimed


def pairs(task, events):
    return [(tuple(event[1:-1]), event[-1] - task.first_value) for event in events.tolist()]


def grid(**axes):
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def test_forgetting_sets_delay_and_interference_exactly_in_a_steady_state():
    task = Forgetting()
    cells = grid(**task.axes())
    episode, parts = task.one_pass(Draw("test"), 3, cells)
    streams = [pairs(task, events) for events in episode.stream]
    for cell, part in zip(cells, parts, strict=True):
        for row, columns in enumerate(part.columns.tolist()):
            for column, answer in zip(columns, part.episode.answers[row].tolist(), strict=True):
                told = streams[row][: episode.times[column]]
                key = tuple(episode.queries[row, column, 1:-1].tolist())
                places = [place for place, (other, _) in enumerate(told) if other == key]
                assert len(places) - 1 == cell["interference"]
                assert len(told) - 1 - places[-1] == cell["delay"]
                assert told[places[-1]][1] == answer
                assert places[0] >= 2 * task.train_delay - task.block


def test_every_write_of_forgetting_may_be_asked_in_training():
    task = Forgetting(train_delay=32, queries=2000)
    episode = task.episode(Draw("train"), 1, {"writes": 32})
    asked = {key for key, _ in pairs(task, episode.queries[0])}
    assert asked == {key for key, _ in pairs(task, episode.stream[0])}
    assert len(set(episode.stream[0, :, 0].tolist())) == 1


SHARED = {
    "recall": (Recall(train_delay=8, train_interference=8), {"delay": [0, 3, 1100]}),
    "forgetting": (Forgetting(train_delay=16, train_interference=2), {"delay": [0, 3, 40]}),
}


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("layer", ["gated_deltanet", "sliding_window"])
def test_reading_on_the_way_equals_stopping_there(name, layer):
    task, axes = SHARED[name]
    episode, _ = task.one_pass(Draw("test"), 2, grid(**axes, interference=[1]))
    model, stream = job(layer, task).build_model(8, {}).eval(), torch.cat([*episode.pieces()], 1)
    with torch.no_grad():
        together = predict(model, episode)
        for time in set(episode.times):
            own = torch.tensor(episode.times) == time
            alone = Episode(stream[:, :time], episode.queries[:, own], episode.answers[:, own])
            torch.testing.assert_close(together[:, own], predict(model, alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", SHARED)
def test_a_cell_scores_the_same_whatever_else_is_in_the_grid(name):
    task, axes = SHARED[name]
    whole = rows(task=task, size=8, grid={**axes, "interference": [0, 2]})
    [alone] = rows(task=task, size=8, grid={"delay": [3], "interference": [2]})
    [same] = (untimed(row) for row in whole if (row["delay"], row["interference"]) == (3, 2))
    assert untimed(alone).items() <= same.items()


def test_real_text_asks_what_its_cell_says():
    task = RealText()
    for cell in grid(**task.axes()):
        episode = task.episode(Draw("test"), 16, cell)
        rivals_in_range = []
        for events, query, [answer] in zip(
            episode.stream, episode.queries, episode.answers.tolist(), strict=True
        ):
            [(key, _)] = pairs(task, query)
            told = [(256 - n, v) for n, (k, v) in enumerate(pairs(task, events)) if k == key]
            assert any(v == answer and cell["delay"] / 4 < age <= cell["delay"] for age, v in told)
            rivals = len({value for _, value in told} - {answer})
            assert rivals <= cell["interference"]
            rivals_in_range.append(rivals > cell["interference"] / 4 or not cell["interference"])
        assert sum(rivals_in_range) >= 10  # two words may draw the same value


def test_the_dictionary_is_perfect_without_rivals_and_not_with_them():
    task = RealText()

    def score(interference):
        episode = task.episode(Draw("test"), 128, {"delay": 16, "interference": interference})
        return task.controls(episode, Capacity(0, 1))["dictionary"].float().mean()

    assert score(0) == 1
    assert 0.2 < score(4) < 0.9


def test_a_training_question_counts_only_if_its_pair_was_told():
    task = RealText()
    episode = task.episode(Draw("train"), 8, {"words": 250})
    for events, queries, answers in zip(
        episode.stream, episode.queries, episode.answers, strict=True
    ):
        asked = zip((key for key, _ in pairs(task, queries)), answers.tolist(), strict=True)
        scored = {pair for pair in asked if pair[1] != UNSCORED}
        assert scored and scored <= set(pairs(task, events))


def prose():
    source, words = random.Random(0), ["café", "naïve", *(f"w{n}" for n in range(10))]
    return "\n".join(" ".join(source.choices(words, k=9)) + "." for _ in range(150))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.upper().replace(" ", "\N{NO-BREAK SPACE}").encode(),
        lambda text: text.replace("é", "e\N{COMBINING ACUTE ACCENT}").encode(),
    ],
)
def test_a_text_gives_the_same_episodes_however_it_was_saved(saved, tmp_path):
    (tmp_path / "clean.txt").write_bytes(prose().encode())
    (tmp_path / "saved.txt").write_bytes(saved(prose()))
    clean, other = (RealText(file=str(tmp_path / f"{n}.txt"), words=32) for n in ("clean", "saved"))
    episodes = (
        t.episode(Draw("test"), 4, {"delay": 16, "interference": 1}) for t in (clean, other)
    )
    assert torch.equal(*(episode.stream for episode in episodes))
    assert clean.data_digest() == other.data_digest() != RealText().data_digest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read task.file"),
        (b"", "too short|longer text"),
        (b"a few words", "too short|longer text"),
        (prose().encode("utf-16"), "not UTF-8"),
        (prose().encode("cp1252"), "not UTF-8"),
    ],
    ids=["missing", "empty", "short", "utf-16", "cp1252"],
)
def test_a_text_that_cannot_serve_is_refused_with_the_cause(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        LayerJob({"task": {"name": "real_text", "file": str(tmp_path / "text.txt")}})


@pytest.mark.parametrize(("group", "things"), [("parity", 2), ("s3", 3), ("s5", 5)])
def test_state_tracking_is_the_product_of_permutation_matrices(group, things):
    matrices = torch.eye(things)[torch.tensor([*itertools.permutations(range(things))])]
    episode = StateTracking(group=group).episode(Draw("test"), 16, {"length": 77})
    for elements, answer in zip(episode.stream[:, 1:, 0] - 1, episode.answers, strict=True):
        assert torch.equal(torch.linalg.multi_dot([*matrices[elements]]), matrices[answer.item()])


@pytest.mark.parametrize("negative", [True, False])
def test_parity_past_the_training_length_needs_negative_eigenvalues(negative):
    task, options = StateTracking(train_length=16), {"negative_eigenvalues": negative}
    [row] = rows(task=task, steps=250, episodes=256, size=8, options=options, grid={"length": [32]})
    assert row["accuracy"] >= 0.95 if negative else row["accuracy"] < 0.62


def test_a_trained_window_returns_the_latest_value_inside_its_reach():
    task, cells = Forgetting(train_delay=32), {"delay": [1, 8, 16], "interference": [0, 8]}
    found = rows("sliding_window", task, 400, 32, size=16, options={"width": 16}, grid=cells)
    for row in found:
        assert row["accuracy"] > 0.9 if row["delay"] < 16 else row["accuracy"] < 0.1


def curve(axis, points, **held):
    return [{axis: x, "accuracy": y, "chance": 0.0, **held} for x, y in points.items()]


def test_headlines_interpolate_and_say_when_they_are_only_bounds():
    loads = curve("stored_facts", {7: 1.0, 63: 0.75, 255: 0.25}, delay=0)
    later = curve("stored_facts", {7: 0.0, 63: 0.0, 255: 0.0}, delay=16)
    assert capacity(later + loads) == {"capacity": 127, "capacity_bound": ""}
    assert capacity(loads[:2]) == {"capacity": 63, "capacity_bound": ">"}
    assert capacity(later) == {}
    assert capacity([row | {"delay": 0} for row in later])["capacity_bound"] == "<"
    assert half_life(curve("delay", {1: 0.8, 3: 0.2}, interference=8)) == {}
    assert half_life(curve("delay", {16: 0.8, 64: 0.2}, interference=0)) == {}
    assert half_life(curve("delay", {1: 0.8, 3: 0.6, 15: 0.2}, interference=0))["half_life"] == 7
    assert half_life(curve("delay", {1: 0.03, 3: 0.0}, interference=0)) == {}


@pytest.mark.parametrize(("width", "facts"), [(32, 64), (32, 200), (64, 700)])
def test_the_closed_form_matches_a_simulated_outer_product(width, facts):
    torch.manual_seed(0)
    codes = torch.nn.functional.normalize(torch.linalg.qr(torch.randn(64, width)).Q, dim=-1)
    keys = torch.nn.functional.normalize(torch.randn(40, facts, width), dim=-1)
    values = torch.randint(64, (40, facts))
    guesses = (keys @ (keys.mT @ codes[values]) @ codes.T).argmax(-1)
    simulated = float((guesses == values).float().mean())
    assert outer_product_recall(facts, width) == pytest.approx(simulated, abs=0.04)


def test_width_and_range_follow_the_budget_unless_they_are_given():
    for budget in (2**10, 2**12, 2**14, 2**16):
        setup = LayerJob({"budget": budget}).setup
        assert setup.model.d_model >= 2 * math.sqrt(budget / 4)
        assert setup.task.count(setup.task.hardest_cell()) == min(budget // 16, 1024)
        other = LayerJob({"budget": budget, "layer": "knn"}).setup
        assert (
            replace(other, layer=setup.layer, options=setup.options, shapes=setup.shapes) == setup
        )
    task = {"name": "recall", "train_interference": 5}
    setup = LayerJob({"budget": 2**16, "model": {"d_model": 48}, "task": task}).setup
    assert (setup.model.d_model, setup.task.train_interference) == (48, 5)


def test_forgetting_needs_no_stale_values():
    task = Forgetting(train_interference=0, train_delay=8)
    episode, _ = task.one_pass(Draw("test"), 2, [{"delay": 3, "interference": 0}])
    assert torch.equal(task.solve(episode), episode.answers)


def test_a_short_text_gets_the_cells_that_it_can_fill(tmp_path):
    source, words = random.Random(0), [f"w{n}" for n in range(300)]
    weights = [1 / rank for rank in range(1, 301)]
    (tmp_path / "text.txt").write_text(" ".join(source.choices(words, weights, k=6000)))
    setup = LayerJob({"task": {"name": "real_text", "file": str(tmp_path / "text.txt")}}).setup
    assert 2 <= len(setup.cells()) < 16
    assert min(setup.task.annotations(cell)["places"] for cell in setup.cells()) >= 16


def test_no_rung_of_parity_can_be_mastered_from_the_current_symbol():
    episode = StateTracking().rungs()[0].training_episode("ramp", 0, 0, 1000, CPU)
    current = episode.stream[..., 0].gather(1, episode.positions) - 1
    assert 0.45 < (current == episode.answers).float().mean() < 0.55


class Store(memarch.Memory):
    def __init__(self, d_model, size=8):
        super().__init__(d_model, size)
        self.query, self.recency = torch.nn.Linear(d_model, d_model), None

    def forward(self, x, state=None):
        held = x if state is None else torch.cat([state, x], 1)
        q, keys = self.query(x)[:, :, None], held[:, :, None]
        rate = self.recency and self.recency.rate
        o, _ = memarch.ops.softmax_attention(q, keys, keys, window=self.size + 1, recency=rate)
        return o[:, :, 0], held[:, -self.size :]


class OrderedStore(Store):
    def add_recency(self):
        self.recency = memarch.Recency(heads=1, like=self.query.weight)


@pytest.mark.parametrize("layer", [Store, OrderedStore])
def test_a_plugin_with_no_sense_of_order_is_told_so(layer):
    setup = job(task=Forgetting(train_delay=8), grid={"delay": [1], "interference": [0]}, size=8)
    warnings = check_runs(replace(setup, layer=layer), "mine", CPU)
    assert any("add_recency" in warning for warning in warnings) == (layer is Store)


TINY = {"train.ramp": False, "train.steps": 0, "score.episodes": 8, "hydra/launcher": "basic"}


def test_capacity_is_read_off_all_of_a_seeds_cells(tmp_path, monkeypatch):
    monkeypatch.setattr("memarch.report.publish._files", lambda *arguments: ())
    settings = TINY | {"delay": 0, "task.train_delay": 0, "task.train_interference": 8}
    for loads in ([56, 120], [0, 8]):
        memarch.run("knn", settings=settings | {"interference": loads}, out=tmp_path)
    records = read_records(tmp_path)
    for row in (row for record in records for row in record.rows):
        row["accuracy"] = {0: 1.0, 8: 1.0, 56: (1 + row["chance"]) / 2, 120: 0.1}[
            row["interference"]
        ]
    whole = [replace(records[0], rows=[row for record in records for row in record.rows])]
    for some in (whole, records):
        [[standing]] = map(leaderboard, build_panels(some))
        assert standing.figures["capacity"].value == pytest.approx(64)


@pytest.mark.parametrize("task", ["recall", "forgetting"])
def test_jobs_whose_tasks_followed_other_budgets_are_paired_by_seed(task, tmp_path, monkeypatch):
    monkeypatch.setattr("memarch.report.publish._files", lambda *arguments: ())
    settings = TINY | {"delay": 1, "interference": 0, "task.train_delay": 8}
    for layer, budget in (("sliding_window", "16KiB"), ("attention", None)):
        memarch.run(layer, budget, task=task, settings=settings, out=tmp_path)
    [found] = memarch.compare(tmp_path, "sliding_window", "attention").itertuples()
    assert found.verdict != "not comparable" and "task.key_symbols=32" in found.notes

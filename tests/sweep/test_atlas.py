"""The atlas's presets, and a user's layer among its results."""

import csv
import shlex
import warnings
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from omegaconf import OmegaConf

import memarch
from benchmarks import atlas_figures, check_atlas
from benchmarks.synthetic_records import main_task_record
from memarch.cli import main
from memarch.errors import UsageError
from memarch.layers.registry import layer_class
from memarch.report import placement
from memarch.results import atlas, peers
from memarch.results.costs import MAIN_COSTS
from memarch.results.leaderboard import leaderboard
from memarch.results.panels import build_panels
from memarch.results.records import read_records
from memarch.results.settings import problem_and_method, without
from memarch.tasks import headlines
from tests.results.making import flat, lines_of, stored
from tests.sweep.conftest import plugin_source

SEARCHED = "search.lr=[0.01,0.02] search.pilot=200"
PRESET = Path(__file__).parents[2] / "conf/experiment/atlas.yaml"


def made(accuracy, layer, budget=4096, seed=0, **columns):
    record = flat(accuracy, layer, budget, seed)
    columns = record.columns | columns
    named = dict(each.split("=") for each in columns["variant"].split() if "=" in each)
    problem, method = problem_and_method("layer", {"train.steps": "300", "train.lr": 1} | named)
    config = {"plugins": ["my layer.py"]}
    return replace(record, columns=columns, config=config, problem=problem, method=method)


def publish(path, records):
    atlas.update_atlas(path, [replace(r, job_id=str(n)) for n, r in enumerate(records)])


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A small atlas at 4 KiB, with one layer at 1 KiB too."""
    path = tmp_path / "published" / "results.csv"
    scores = {"low": 0.25, "high": 0.75, "huge": "infeasible"}
    records = [made(s, name, seed=seed) for name, s in scores.items() for seed in (0, 1)]
    publish(path, [*records, made(0.125, "low", 1024)])
    monkeypatch.setattr(atlas, "shipped", lambda: path)
    # tests/test_docs.py draws the pictures, which are most of a placement's time.
    monkeypatch.setattr("memarch.report.ranking.render", lambda *_: b"")
    monkeypatch.setattr("memarch.report.figure.render", lambda *_: {"png": b""})
    return path


@pytest.fixture(scope="module")
def shipped():
    with warnings.catch_warnings(action="error"):  # every preview would print them
        return atlas.read_atlas(atlas.shipped())


def test_the_table_gives_back_the_leaderboard_and_a_rerun_replaces_only_its_rows(tmp_path):
    path = tmp_path / "results.csv"
    records = [flat(0.5 + seed / 8, "a", None, seed) for seed in (0, 1)] + [flat("infeasible", "b")]
    atlas.update_atlas(path, records)
    shown = ("used", "seeds", "recall", "flags")

    def lines(records):
        return {name: [line[k] for k in shown] for name, line in lines_of(records).items()}

    assert lines(atlas.read_atlas(path)) == lines(records)
    atlas.update_atlas(path, [again := flat(0.25, "a", None, 1)])
    assert lines(atlas.read_atlas(path)) == lines([records[0], again, records[2]])


def test_a_lesser_job_cannot_replace_published_rows(published):
    before = published.read_bytes()
    few_episodes = made(0.5, "low", variant="score.episodes=4")
    few_cells = replace(low := made(0.5, "low"), rows=low.rows[:1])
    for record in (made(0.5, "low", variant=SEARCHED), few_episodes, few_cells):
        with pytest.raises(UsageError, match="low ran with other settings or cells"):
            atlas.update_atlas(published, [record])
    assert published.read_bytes() == before


def test_rows_from_another_machine_do_not_relabel_the_rest(published):
    before = atlas.read_atlas(published)[0].hardware
    atlas.update_atlas(published, [replace(made(0.5, "new"), hardware={"cpu": "other"})])
    found = {r.columns["layer"]: r.hardware for r in atlas.read_atlas(published)}
    assert found == {"new": {"cpu": "other"}, **dict.fromkeys(("low", "high", "huge"), before)}


def test_a_layers_options_make_a_line_of_their_own(published):
    publish(published, [made(0.5, "low", variant="layer.gain=2")])
    lines = lines_of([r for r in atlas.read_atlas(published) if r.columns["budget_bytes"] == 4096])
    assert [lines[name]["recall"][:4] for name in ("low", "low layer.gain=2")] == ["0.25", "0.50"]


def test_a_preview_prints_the_command_for_a_search_whose_result_is_then_marked(
    published, tmp_path, capsys
):
    out = stored(tmp_path / "mine", [made(0.5, "my_memory", variant="layer.gain=2")])
    assert main(["atlas", str(out)]) == 0
    printed = capsys.readouterr().out
    assert [line.split()[:4] for line in printed.splitlines() if "→" in line] == [
        ["→", "2?", "my_memory", "layer.gain=2"]
    ]
    assert shlex.split(printed.splitlines()[-1]) == [
        *("memarch", "run", "--plugin", "my layer.py", "+experiment=placement"),
        *("layer=my_memory", "layer.gain=2", f"out={out}"),
    ]
    table = pd.read_csv(out / "atlas/results.csv")
    assert set(table.layer) == {"low", "high", "huge", "my_memory"}
    assert set(memarch.load_results(out).layer) == {"my_memory"}

    placement.place(stored(out, [made(0.6, "my_memory", variant=f"layer.gain=2 {SEARCHED}")]))
    printed = capsys.readouterr().out
    assert "may be tuning" in printed and "+experiment=placement" not in printed
    assert "my_memory layer.gain=2 (searched)" in (out / "atlas/report.html").read_text("utf-8")


def test_the_scorecard_has_each_tasks_rank_and_ties_and_the_nearest_curves(
    published, tmp_path, capsys
):
    def seeds(layer, task, mean, spread=0.01):
        records = (made(mean + spread * (s - 1), layer, seed=s, task=task) for s in (0, 1, 2))
        return [replace(r, job_id=r.job_id + task, config_id=r.job_id + task) for r in records]

    published.unlink()
    # `noisy` is further from the user's layer than `near`, but its seeds leave that in doubt.
    field = {"top": (0.9, 0.9), "near": (0.52, 0.25), "noisy": (0.45, 0.1), "last": (0.1, 0.05)}
    records = [
        record
        for layer, means in field.items()
        for task, mean in zip(("forgetting", "real_text"), means, strict=True)
        for record in seeds(layer, task, mean, -0.04 if layer == "noisy" else 0.011)
    ]
    publish(published, [*records, *seeds("twin", "forgetting", 0.5, 0.012)])
    own = seeds("mine", "forgetting", 0.5) + seeds("mine", "real_text", 0.3)
    placement.place(stored(tmp_path / "mine", own))
    card = capsys.readouterr().out.partition("mine, at 4KiB\n")[2].splitlines()
    assert [" ".join(line.split()) for line in card[1:4]] == [
        "forgetting 0.500 [0.475, 0.525] 3 3-5 of 6 twin and noisy",
        "real_text 0.300 [0.275, 0.325] 3 2 of 5",
        "Nearest, by the mean gap between recall curves: "
        "near (0.035), noisy (0.125) and last (0.325)",
    ]
    assert card[5].startswith(f"wrote {tmp_path / 'mine/atlas/report.html'}")


def test_a_layer_that_did_not_learn_gets_no_rank_and_no_neighbours(published, tmp_path, capsys):
    placement.place(stored(tmp_path / "mine", [made("failed_to_learn", "mine")]))
    printed = capsys.readouterr().out
    assert "failed_to_learn    0/1  not ranked" in printed and "Nearest" not in printed


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"task": "chain"}, "task is chain, and the atlas has recall"),
        ({"state_dtype": "bfloat16"}, "state_dtype is bfloat16"),
        ({"variant": "train.steps=50"}, "has train.steps=50, where the atlas has train.steps=300"),
        ({"variant": "model.d_model=128"}, "it has model.d_model=128"),
        ({"budget_bytes": 2048}, "on recall: its budget is 2KiB, and the atlas has 1KiB and 4KiB"),
        ({"protocol_version": 1}, "protocol_version is 1, and the atlas has 2"),
    ],
)
def test_another_problem_is_refused(published, tmp_path, columns, message):
    out = stored(tmp_path / "mine", [made(0.5, "my_memory", **columns)])
    with pytest.raises(UsageError, match=message):
        placement.place(out)
    assert not (out / "atlas").exists()


def test_the_whole_atlas_is_written_as_a_page_but_never_over_a_run(published, tmp_path, capsys):
    out = tmp_path / "whole"
    assert main(["atlas", f"out={out}"]) == 0
    assert "4KiB of memory, high scores highest" in (out / "report.html").read_text("utf-8")
    assert len(pd.read_csv(out / "results.csv")) == len(pd.read_csv(published))
    run = stored(tmp_path / "mine", [made(0.5, "my_memory")])
    assert main(["atlas", f"out={run}"]) == 2
    assert "holds a run" in capsys.readouterr().err and not (run / "report.html").exists()


def test_the_table_keeps_the_lengths_of_state_tracking(tmp_path):
    records = [main_task_record("state_tracking", "a", 4096, seed) for seed in (0, 1)]
    atlas.update_atlas(path := tmp_path / "results.csv", records)
    again, before = (lines_of(each)["a"] for each in (atlas.read_atlas(path), records))
    assert again["recall"][:4] == before["recall"][:4] and "X" in again["flags"]
    assert build_panels(atlas.read_atlas(path))[0].axes == build_panels(records)[0].axes


def test_a_job_that_cannot_be_placed_does_not_stop_the_others(published, tmp_path, capsys):
    records = [made(0.5, "my_memory", protocol_version=99), made(0.5, "comparable")]
    placement.place(out := stored(tmp_path / "mine", records))
    assert "my_memory is not placed on recall" in capsys.readouterr().out
    assert "my_memory" not in set(pd.read_csv(out / "atlas/results.csv").layer)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("layer=gla budget=2KiB", "its budget is 2KiB"),
        ("layer=gla train.steps=7", "steps=7"),
        ("", "layer=NAME"),
    ],
)
def test_a_preview_that_cannot_be_placed_is_refused_before_it_trains(
    tmp_path, capsys, setting, cause
):
    out = tmp_path / "mine"
    preview = ["+experiment=preview", "+panel=forgetting", "seed=0", "hydra/launcher=basic"]
    assert main(["run", *preview, *setting.split(), f"out={out}"]) == 2
    assert cause in capsys.readouterr().err and not list(out.glob("jobs/*"))


def test_an_atlas_never_holds_two_protocols(published, tmp_path):
    before = published.read_bytes()
    other = made(0.5, "new", protocol_version=99, task="chain")
    with pytest.raises(UsageError, match="under protocol 99, and the atlas under"):
        atlas.update_atlas(published, [other])
    assert published.read_bytes() == before
    with pytest.raises(UsageError, match="several protocols"):
        atlas.update_atlas(tmp_path / "fresh.csv", [made(0.5, "new"), other])


def test_the_table_keeps_what_the_ranking_rests_on(tmp_path):
    def record(layer, undelayed, delayed):
        rows = [
            row
            | {"accuracy": delayed if row["delay"] else undelayed, "ranked": row["delay"] < 64}
            | {"stored_facts": 8 + row["interference"]}
            for row in flat(0.0, layer).rows
        ]
        return replace(made(0.0, layer), rows=[row | headlines.capacity(rows) for row in rows])

    records = [record("a", 0.25, 1.0), record("b", 0.75, 0.0)]
    atlas.update_atlas(path := tmp_path / "results.csv", records)
    again = atlas.read_atlas(path)
    shown = [(name, line["capacity"]) for name, line in lines_of(again).items()]
    assert shown == [("b", ">64"), ("a", "<8")]
    assert build_panels(again)[0].unranked_cells == build_panels(records)[0].unranked_cells != set()


def test_a_run_is_refused_by_its_settings_and_measurements_whatever_its_labels_say(published):
    record = made(0.5, "my_memory")
    narrow = replace(record, rows=[row | {"state_dtype": "bfloat16"} for row in record.rows])
    for odd, message in [
        (narrow, "nothing in the atlas is comparable: its state_dtype is bfloat16"),
        (replace(record, problem={"train.steps": "400"}), "it has train.steps=400"),
    ]:
        with pytest.raises(UsageError, match=message):
            peers.with_peers(odd, atlas.read_atlas(published))


def test_a_rerun_of_a_published_layer_is_ranked_beside_it_and_not_pooled(
    published, tmp_path, capsys
):
    out = stored(tmp_path / "mine", [made(0.5, "high", seed=seed) for seed in (0, 1)])
    placement.place(out)
    table = pd.read_csv(out / "atlas/results.csv").query("layer == 'high'")
    assert table.groupby("variant").accuracy.mean().to_dict() == {
        "code=atlas": 0.75,
        "default": 0.5,
    }
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if " high " in line]
    assert [line[:3] for line in lines[:2]] == [["1", "high", "code=atlas"], ["→", "2", "high"]]


def test_cells_that_the_atlas_lacks_are_refused(published):
    record = replace(made(0.5, "a"), rows=flat(0.5, grid={"delay": [3], "interference": [0]}).rows)
    with pytest.raises(UsageError, match="cells that the atlas lacks"):
        peers.with_peers(record, atlas.read_atlas(published))


def test_further_cells_that_rank_nothing_are_left_out(published):
    record = made(0.5, "a")
    longer = replace(record, rows=[*record.rows, record.rows[0] | {"delay": 999, "ranked": False}])
    assert peers.with_peers(longer, atlas.read_atlas(published))[0].rows == record.rows


def test_the_atlas_preset_has_every_layer_in_a_format_that_it_takes():
    preset = OmegaConf.load(PRESET)
    listed = {
        (name.strip(), "tokens" if "tokens" in grid.get("+panel", "") else "events")
        for grid in preset.hydra.sweeper.grids
        for name in grid.layer.split(",")
    }
    assert {name for name, _ in listed} == set(memarch.list_layers())
    assert all(format in layer_class(name).card.formats for name, format in listed)


def test_the_preview_is_the_placement_without_its_search(planned):
    def settings(*arguments):
        return [without(job.config, ["search"]) for job in planned(*arguments, "layer=gla")]

    preview = settings("+experiment=preview")
    assert preview == settings("+experiment=placement")
    assert [(job["task"]["name"], job["seed"]) for job in preview if job["seed"] == 2] == [
        (task, 2) for task in placement.PREVIEWED
    ]
    assert settings("+experiment=preview", "task=forgetting") == preview[::3]


@pytest.fixture
def table_of(planned, tmp_path):
    """An atlas of what these commands plan, with made-up scores."""

    def table(*commands):
        records = [plan.record() for each in commands for plan in planned(*each.split(), "seed=0")]
        scored = {"status": "ok", "accuracy": 0.5, "queries": 32, "state_bytes": 256}
        records = [replace(r, rows=[row | scored for row in r.rows]) for r in records]
        atlas.update_atlas(path := tmp_path / "planned/results.csv", records)
        return path

    return table


@pytest.mark.parametrize(
    "arguments",
    [
        "--plugin mine.py +experiment=preview layer=running_sum",
        "--plugin mine.py +experiment=placement layer=running_sum budget=1KiB",
        "--plugin mine.py layer=running_sum",
        "+experiment=preview layer=attention budget=none",
    ],
)
def test_todays_jobs_find_their_peers_in_the_shipped_atlas(planned, shipped, tmp_path, arguments):
    (tmp_path / "mine.py").write_text(plugin_source())
    for job in planned(*arguments.split(), "seed=0"):
        own, found = peers.with_peers(job.record(), shipped)
        [panel] = build_panels([*found, own])
        assert {series.budget for series in panel.series} == {job.setup.budget, None}
        again = shlex.split(placement._search_command(own, Path("mine")))[2:]
        assert any(
            (other.setup.budget, other.record().problem) == (job.setup.budget, own.problem)
            for other in planned(*again, "seed=0")
        )


def test_every_layer_has_three_seeds_and_its_costs(shipped):
    standings = [s for panel in build_panels(shipped) for s in leaderboard(panel)]
    assert {s.series.layer for s in standings} == set(memarch.list_layers())
    assert {standing.planned_seeds for standing in standings} == {3}
    scored = [row for record in shipped for row in record.rows if row["status"] == "ok"]
    for row in scored:
        unwritten = {"write_flops"} if row["update"] == "offline" else set()  # training writes them
        assert {*MAIN_COSTS, "read_bytes", "peak_bytes"} - row.keys() == unwritten


@pytest.mark.slow
def test_the_atlas_preset_plans_the_published_jobs(planned, shipped):
    def identity(record):
        cells = sorted(tuple(row[axis] for axis in sorted(record.axes)) for row in record.rows)
        return *(record.columns[name] for name in atlas.JOB), *cells

    jobs = {identity(job.record()) for job in planned("+experiment=atlas", "seed=0")}
    assert jobs == {identity(record) for record in shipped if record.columns["seed"] == 0}


def test_a_rows_columns_plan_its_job_again(planned, table_of):
    table = table_of(
        "+experiment=preview layer=gla",
        "+experiment=preview +panel=state_tracking layer=kda layer.negative_eigenvalues=true",
        "+experiment=placement +panel=recall_tokens,corrections_tokens layer=gla budget=16KiB",
        "+experiment=placement +panel=table,edit,table_tokens layer=moe budget=128KiB",
    )
    with table.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    kinds = {(r["task"], r["format"], r["update"], r["variant"]): r for r in rows}
    assert len(kinds) == 9
    for row in kinds.values():
        [plan] = planned(*check_atlas.overrides(row))
        columns = {
            name: str(value) for name, value in plan.record().columns.items() if value is not None
        }
        del columns["device"]
        assert columns.items() <= row.items()
        assert any(
            {(a, str(v)) for a, v in cell.items()} <= row.items() for cell in plan.setup.cells()
        )


def test_a_rerun_row_agrees_until_the_table_is_wrong(run, published, tmp_path, capsys):
    assert run("layer=sliding_window", "budget=1KiB", "backend=torch", "out=tiny").code == 0
    published.unlink()
    atlas.update_atlas(published, read_records(tmp_path / "tiny"))
    assert check_atlas.main(["2"]) == 0
    table = pd.read_csv(published)
    table.assign(accuracy=table.accuracy + 0.001).to_csv(published, index=False)
    assert check_atlas.main(["2"]) == 1
    assert capsys.readouterr().out.endswith("they differ\n")


def test_the_findings_tables_are_the_shipped_atlass(shipped):
    page = (Path(__file__).parents[2] / "docs/findings.md").read_text("utf-8")
    for table in atlas_figures.tables(shipped):
        assert table in page


def test_the_gpu_preset_runs_at_a_tiny_size(run, tmp_path):
    tiny = ["layer=gla", "seed=0", "budget=1KiB", "train.batch=2", "model.d_model=16"]
    tiny += ["task.key_symbols=8"]
    result = run("+experiment=atlas_gpu", *tiny, "out=gpu")
    assert result.code == 0, result.err
    assert set(memarch.load_results(tmp_path / "gpu").status) == {"ok"}


def test_a_preview_names_the_jobs_that_it_cannot_place_before_it_trains(planned, capsys):
    arguments = "+experiment=preview +panel=forgetting layer=gla seed=0 budget=2KiB,4KiB"
    jobs = planned(*arguments.split())
    type(jobs[0]).admit({job: [job.record()] for job in jobs})
    assert "gla is not placed on forgetting: its budget is 2KiB" in capsys.readouterr().err

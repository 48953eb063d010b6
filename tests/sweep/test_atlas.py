"""The atlas's presets, and a user's layer among its results."""

import csv
import json
import shlex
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
from memarch.results import atlas
from memarch.results.leaderboard import leaderboard
from memarch.results.panels import build_panels
from memarch.results.records import read_records
from memarch.results.settings import problem_and_method, without
from memarch.tasks import headlines
from tests.results.making import flat, lines_of, stored
from tests.sweep.conftest import plugin_source

SEARCHED = "search.pilot=200 train.steps=1000"
PRESET = Path(__file__).parents[2] / "conf/experiment/atlas.yaml"
UNPUBLISHED = {"based", "forgetting_attention", "gsa", "hgrn2", "lact", "mesa", "mlstm"}


def made(accuracy, layer, budget=4096, seed=0, **columns):
    record = flat(accuracy, layer, budget, seed)
    columns = record.columns | columns
    named = dict(each.split("=") for each in columns["variant"].split() if "=" in each)
    problem, method = problem_and_method("layer", {"train.steps": "300"} | named)
    config = {"plugins": ["my layer.py"]}
    return replace(record, columns=columns, config=config, problem=problem, method=method)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A small atlas, with a preview at 4 KiB and longer runs at 1 and 4 KiB."""
    path = tmp_path / "published" / "results.csv"
    scores = {"low": 0.25, "high": 0.75, "huge": "infeasible"}
    longer = {"variant": SEARCHED, "protocol": "train.steps=1000"}
    records = [made(score, name, seed=seed) for name, score in scores.items() for seed in (0, 1)]
    records += [made(1.0, "low", budget, **longer) for budget in (1024, 4096)]
    atlas.update_atlas(path, [replace(r, job_id=str(n)) for n, r in enumerate(records)])
    monkeypatch.setattr(atlas, "shipped", lambda: path)
    return path


@pytest.fixture(scope="module")
def shipped():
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
    unsearched = made(0.5, "low", variant="train.steps=1000", protocol="train.steps=1000")
    for record in (unsearched, replace(low := made(0.5, "low"), rows=low.rows[:1])):
        with pytest.raises(UsageError, match="low ran with other settings or cells"):
            atlas.update_atlas(published, [record])
    assert published.read_bytes() == before


def test_rows_from_another_machine_do_not_relabel_the_rest(published):
    before = atlas.read_atlas(published)[0].hardware
    atlas.update_atlas(published, [replace(made(0.5, "new"), hardware={"cpu": "other"})])
    about = json.loads(published.with_name("about.json").read_text("utf-8"))
    assert about["hardware"] == atlas.read_atlas(published)[0].hardware == before
    assert [(e["layer"], e["hardware"]) for e in about["elsewhere"]] == [("new", {"cpu": "other"})]


def test_a_preview_meets_only_runs_of_its_length_and_prints_the_full_command(
    published, tmp_path, capsys
):
    out = stored(tmp_path / "mine", [made(0.5, "my_memory", variant="layer.gain=2")])
    assert main(["atlas", str(out)]) == 0
    printed = capsys.readouterr().out
    assert "Preview: recall" in printed
    assert [line.split()[:3] for line in printed.splitlines() if "→" in line] == [
        ["→", "2?", "my_memory"]
    ]
    assert shlex.split(printed.splitlines()[-1]) == [
        *("memarch", "run", "--plugin", "my layer.py", "+experiment=placement"),
        *("layer=my_memory", "layer.gain=2", f"out={out}"),
    ]
    table = pd.read_csv(out / "atlas/results.csv")
    assert set(table.protocol) == {"default"}
    assert set(table.layer) == {"low", "high", "huge", "my_memory"}
    assert "Preview: recall" in (out / "atlas/report.html").read_text("utf-8")
    assert set(memarch.load_results(out).layer) == {"my_memory"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"task": "chain"}, "task is chain, and the atlas has recall"),
        ({"state_dtype": "bfloat16"}, "state_dtype is bfloat16"),
        ({"variant": "train.steps=50"}, "with train.steps=50, where the atlas has train.steps=300"),
        ({"variant": "model.d_model=128"}, "ran with model.d_model=128"),
        ({"variant": "search.shapes=true"}, "ran with search.shapes=true"),
        ({"budget_bytes": 1024}, "budget is 1KiB, and the atlas has 4KiB"),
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


def test_a_run_under_another_protocol_has_nothing_to_compare_with(published, tmp_path, capsys):
    out = stored(tmp_path / "mine", [made(0.5, "my_memory", protocol_version=99)])
    assert main(["atlas", str(out)]) == 0
    assert "nothing to compare with" in capsys.readouterr().out
    assert not (out / "atlas").exists()
    placement.place(stored(out, [made(0.5, "comparable")]))
    assert "my_memory is not placed" in capsys.readouterr().out
    assert "my_memory" not in set(pd.read_csv(out / "atlas/results.csv").layer)


@pytest.mark.parametrize("preset", ["preview", "placement"])
def test_the_presets_say_that_the_shipped_atlas_is_of_another_protocol(run, preset):
    result = run(f"+experiment={preset}", "seed=0", "budget=1KiB", "+panel=recall", "search=none")
    assert result.code == 0, result.err
    assert "nothing to compare with: the atlas was measured under protocol 1" in result.out
    assert not Path("results/atlas").exists()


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
        (replace(record, problem={"train.steps": "400"}), "ran with train.steps=400"),
    ]:
        with pytest.raises(UsageError, match=message):
            placement.peers_of(odd, atlas.read_atlas(published))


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
    assert [line[:3] for line in lines] == [["1", "high", "code=atlas"], ["→", "2", "high"]]


def test_cells_that_the_atlas_lacks_are_refused(published):
    record = replace(made(0.5, "a"), rows=flat(0.5, grid={"delay": [3], "interference": [0]}).rows)
    with pytest.raises(UsageError, match="cells that the atlas lacks"):
        placement.peers_of(record, atlas.read_atlas(published))


def test_the_atlas_preset_has_every_layer_in_a_format_that_it_takes():
    preset = OmegaConf.load(PRESET)
    listed = {
        (name.strip(), "tokens" if "tokens" in grid.get("+panel", "") else "events")
        for grid in preset.hydra.sweeper.grids
        for name in grid.layer.split(",")
    }
    assert {name for name, _ in listed} == set(memarch.list_layers())
    assert all(format in layer_class(name).card.formats for name, format in listed)


def test_the_presets_for_one_layer_plan_the_atlass_own_jobs(planned):
    def settings(*arguments):
        return [without(plan.config, ["atlas"]) for plan in planned(*arguments, "seed=1")]

    jobs = settings("+experiment=atlas", "layer=gla")
    for arguments, count in [
        (["+experiment=placement", "layer=gla"], 4),
        (["+experiment=preview", "layer=gla"], 1),
        (["+experiment=placement", "+panel=recall_tokens", "layer=gla", "budget=16KiB"], 1),
    ]:
        own = settings(*arguments)
        assert len(own) == count
        assert all(job in jobs for job in own)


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


def test_a_plug_ins_preview_and_placement_find_their_peers(planned, table_of, tmp_path):
    published = atlas.read_atlas(table_of("-m +experiment=preview,placement layer=gla"))
    (tmp_path / "mine.py").write_text(plugin_source())
    for preset in ("preview", "placement"):
        mine = ("--plugin", "mine.py", f"+experiment={preset}", "layer=running_sum", "seed=0")
        for plan in planned(*mine):
            [panel] = build_panels(placement.peers_of(plan.record(), published))
            assert atlas.is_preview(panel) == (preset == "preview")
            peers = {(series.layer, series.budget) for series in panel.series}
            assert peers == {("gla", plan.setup.budget)}


def test_the_preview_covers_every_online_layer_that_takes_events():
    [grid] = [g for g in OmegaConf.load(PRESET).hydra.sweeper.grids if g.get("search") == "none"]
    cards = {name: layer_class(name).card for name in memarch.list_layers()}
    comparable = {
        n for n, card in cards.items() if card.update == "online" and "events" in card.formats
    }
    assert {name.strip() for name in grid.layer.split(",")} == comparable


def test_every_layer_has_searched_scores_on_three_seeds(shipped):
    panels = [panel for panel in build_panels(shipped) if not atlas.is_preview(panel)]
    ranked = [s for panel in panels for s in leaderboard(panel) if s.recall]
    assert {standing.series.layer for standing in ranked} == set(
        memarch.list_layers()
    ) - UNPUBLISHED
    assert {standing.seeds for standing in ranked} == {3}


def test_a_rows_columns_plan_its_job_again(planned, table_of):
    table = table_of(
        "-m +experiment=preview,placement layer=gla budget=4KiB",
        "+experiment=placement +panel=recall_tokens,corrections_tokens layer=gla budget=16KiB",
        "+experiment=placement +panel=table,edit,table_tokens layer=moe budget=128KiB",
    )
    with table.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    kinds = {(r["task"], r["format"], r["update"], r["variant"]): r for r in rows}
    assert len(kinds) == 8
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


def test_a_row_of_another_protocol_is_not_rerun(capsys):
    with pytest.raises(SystemExit):
        check_atlas.main(["2"])
    printed = capsys.readouterr()
    assert "measured under protocol 1" in printed.err and not printed.out


def test_the_findings_tables_are_the_shipped_atlass(shipped):
    page = (Path(__file__).parents[2] / "docs/findings.md").read_text("utf-8")
    assert atlas_figures.cost_table(shipped) in page
    assert atlas_figures.length_table(shipped) in page


def test_the_gpu_preset_runs_at_a_tiny_size(run, tmp_path):
    tiny = ["layer=gla", "seed=0", "budget=1KiB", "train.batch=2", "model.d_model=16"]
    tiny += ["task.key_symbols=8"]
    result = run("+experiment=atlas_gpu", *tiny, "out=gpu")
    assert result.code == 0, result.err
    assert set(memarch.load_results(tmp_path / "gpu").status) == {"ok"}

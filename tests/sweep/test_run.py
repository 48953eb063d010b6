import codecs
import csv
import json
from pathlib import Path

import pytest
import yaml

import memarch
from memarch.cli import main
from memarch.layers.registry import BUILT_IN
from memarch.sweep.hydra_launch import PluginLauncher
from memarch.sweep.launchers import Launcher
from memarch.training import trainer
from memarch.training.settings import TrainSettings
from tests.sweep.conftest import plugin_source

COLUMNS = (
    "job_id protocol_version task format layer variant budget_bytes state_bytes store_bytes "
    "state_dtype size parameters seed lr delay interference extrapolated accuracy queries backend "
    "device status"
)
CARD_FIELDS = ("Paper", "State", "Backends", "Trust", "Oracle", "Departures")
PRESETS = sorted(path.stem for path in (Path(__file__).parents[2] / "conf/experiment").iterdir())


def test_a_sweep_writes_a_row_for_each_job_and_cell(run):
    result = run("-m", "layer=attention,deltanet", "budget=256,1KiB", "delay=[0,9]", "out=o")
    assert result.code == 0
    table = memarch.load_results("o")
    assert set(COLUMNS.split()) <= set(table)
    assert (
        len(table) == 8 == len(list(csv.DictReader(Path("o/results.csv").read_text().splitlines())))
    )
    assert table.accuracy.notna().tolist() == (table.status == "ok").tolist()
    assert set(table[table.layer == "attention"].status) == {"ok", "infeasible"}
    assert (
        table[table.status == "ok"].state_bytes <= table[table.status == "ok"].budget_bytes
    ).all()
    assert table.extrapolated.tolist() == (table.delay == 9).tolist()
    assert " deltanet budget=1KiB seed=0: size 16" in result.err  # no setting that all jobs share
    assert "[4/4]" in result.err and "deltanet" in result.out
    assert [path.name for path in Path().iterdir()] == ["o"]


def test_a_job_alone_equals_the_job_in_a_sweep(run):
    run("-m", "layer=knn,gated_deltanet", "seed=0,1", "out=sweep")
    run("seed=1", "out=alone")
    alone, swept = (
        memarch.load_results(name).filter(regex="(?<!seconds)$") for name in ("alone", "sweep")
    )
    assert alone.equals(swept[swept.job_id == alone.job_id[0]].reset_index(drop=True))


def test_spellings_of_a_budget_are_one_job(run):
    assert run("-m", "budget=4096,4KiB,4kib,'4 KiB'").code == 0
    assert "1 of 1 jobs are already done" in run("budget=4 KiB").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["layer=gated_delta"], "unknown layer 'gated_delta'; did you mean 'gated_deltanet'?"),
        (["-m", "layer=knn,nope"], "unknown layer 'nope'"),
        (["format=tokens", "model.conv=0"], "cannot see a query's 3 key tokens"),
        (["task=order", "task.phases=0"], "task.phases"),
        (["task=mqar", "task.train_mix=[[64,0,1]]"], "task.train_mix"),
        (["-m", "layer=glob(zz*)"], "matches nothing"),
        (["layer=gla", "layer=knn"], "-m layer=gla,knn"),
        (["+experiment=quick", "+experiment=order"], "-m +experiment=quick,order"),
        (["layer=3"], "unknown layer '3'"),
        (["layer=[linear_attention,gla]"], "-m layer=linear_attention,gla"),
        (["-m", "task=[recall,load]"], "-m task=recall,load"),
        (["seed=[0,1]"], "-m seed=0,1"),
        (["budget=[1KiB,4KiB]"], "-m budget=1KiB,4KiB"),
        (["-m", "budget=4,096"], "thousands separator"),
        (["-m", "budget=16,384"], "write 16384"),
        (["-m", "budget=12,288"], "write 12288"),
        (["-m", "train.steps=12,500"], "write 12500"),
        (["budget='4,096'"], "thousands separator"),
        (["-m", "train.steps=1,500"], "thousands separator"),
        (["delay=[0,1,024]"], "thousands separator"),
        (["train.steps=1.5"], "train.steps must be a whole number"),
        (["train=3"], "train is a group of settings"),
        (["policy=keydiff"], "it is for +experiment=pretrained"),
        (["task=state_tracking", "length=[8]"], "set task.grid.length"),
        (["task=state_tracking", "task.length=[8]"], "set task.grid.length"),
        (["out=~no_such_user"], "write ~/no_such_user"),
        (["--config-dir", "nowhere"], "not a folder"),
        (["--gone"], "key=value"),
        (["train.stpes=10"], "unknown setting 'train.stpes'; did you mean 'train.steps'?"),
        (["+train.stpes=10"], "train.stpes"),
        (["+layer.haeds=2"], "option 'haeds'; did you mean 'heads'?"),
        (["+task.fatcs=2"], "task.fatcs"),
        (["layer.width=2"], "option 'width'"),
        (["budget=abc"], "budget 'abc'"),
        (["-m", "budget=1KiB,abc"], "budget 'abc'"),
        (["budget=1KiB,4KiB"], "add -m"),
        (["budget=1000GiB"], "needs about"),
        (["layer=gla", "layer.size=1048576"], "needs about"),
        (["delay=[-1]"], "delay must be at least 0"),
        (["delay=[1.5]"], "delay must be"),
        (["delay=[]"], "delay must be"),
        (["interference=[5000]"], "more facts than keys"),
        (["task.train_interference=5000"], "in the training range, more facts than keys"),
        (["train.steps=many"], "train.steps"),
        (["train.lr=-1"], "train.lr"),
        (["layer.heads=0"], "heads must be at least 1"),
        (["layer.size=0"], "layer.size"),
        (["backend=cuda"], "unknown backend"),
        (["layer=moe", "budget=16KiB", "backend=numba"], "has no numba backend"),
        (["device=cuda:99"], "device=cuda:99"),
        (["task=mqar", "format=events"], "takes format=tokens"),
        (["task=mqar", "delay=[4]"], "has no delay axis"),
        (["task=persistence", "task.grid.boundary=[3bit]"], "unknown boundary"),
        (["wandb.mode=on"], "wandb.mode"),
        (["+experiment=quik"], "did you mean 'quick'?"),
        (["--plugin", "missing.py"], "missing.py does not exist"),
        (["--plugin", "json"], "defines no subclass"),
        (["out=/dev/null/results"], "out must be a folder"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(run, monkeypatch, arguments, cause):
    monkeypatch.setattr(trainer, "_advance", lambda *_: pytest.fail("trained"))
    result = run(*arguments)
    assert result.code == 2
    [line] = result.err.splitlines()
    assert cause in line
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        ("import memarch\n1 / 0\n", [], "at line 2: ZeroDivisionError"),
        ("import sys\nsys.exit(0)\n", [], "SystemExit"),
        ("def broken(:\n", [], "SyntaxError"),
        (plugin_source("Attention"), [], "rename the class"),
        (plugin_source(), ["layer=running_sum", "backend=numba"], "does not reach"),
        (plugin_source(), ["layer=running_sum", "state_dtype=bfloat16"], "does not reach"),
    ],
)
def test_a_bad_plugin_gets_one_line(run, source, arguments, cause):
    Path("mine.py").write_text(source)
    result = run("--plugin", "mine.py", *arguments)
    assert result.code == 2
    assert cause in result.err.splitlines()[-1]


def test_a_plugin_and_its_options_are_swept_beside_a_built_in_layer(run):
    folder = Path("thèse de l'été, v2")
    folder.mkdir()
    (folder / "mine.py").write_bytes(
        codecs.BOM_UTF8 + plugin_source().replace("\n", "\r\n").encode()
    )
    common = ["-m", "--plugin", folder / "mine.py", "budget=256", f"out={folder}/[out]"]
    assert run("layer=running_sum,deltanet", *common).code == 0
    result = run("layer=running_sum", "layer.gain=1,0.5", *common)
    assert result.code == 0 and "seed=0 layer.gain=0.5: size 64" in result.err
    table = memarch.load_results(folder / "[out]")
    assert table["size"].tolist() == [8, 64, 64]
    assert ["layer.gain=0.5" in variant for variant in table.variant] == [False, True, False]


def test_a_task_plugs_in_like_a_layer(run):
    page = (Path(__file__).parents[2] / "docs/tasks.md").read_text()
    Path("mine.py").write_text(page.split("```python\n")[1].split("```")[0])
    arguments = ["task=first_symbol", "task.symbols=4", "task.grid.length=[3,99]", "train.steps=60"]
    assert run("--plugin", "mine.py", *arguments).code == 0
    table = memarch.load_results("results")
    assert (table.length.tolist(), table.extrapolated.tolist()) == ([3, 99], [False, True])
    assert table.accuracy[0] > 0.9 and table.chance[0] == 0.25


def test_hydra_flags_work(run):
    config = yaml.safe_load(run("--cfg", "job", "layer=knn", "layer.top=3").out)
    assert (config["layer"]["top"], config["train"]["next_latent"]) == (3, 0.0)
    assert config["train"]["lr"] is None  # it follows the layer: an offline one has another recipe
    assert "sliding_window" in run("--help").out
    assert not list(Path().iterdir())


def test_any_hydra_launcher_can_make_the_calls(run, monkeypatch):
    monkeypatch.setattr(PluginLauncher, "ready_for", Launcher.ready_for)
    monkeypatch.setattr("memarch.cli.run.launcher_for", PluginLauncher)
    assert run("-m", "seed=0,1", "out=o").code == 0
    assert memarch.load_results("o").status.tolist() == ["ok", "ok"]
    assert [path.name for path in Path().iterdir()] == ["o"]


def test_hydras_own_sweeper_works_too(run):
    assert run("-m", "hydra/sweeper=basic", "seed=0,1").code == 0
    assert memarch.load_results("results").seed.tolist() == [0, 1]


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(name, marks=[pytest.mark.slow] * name.startswith("atlas"))
        for name in PRESETS
        if name != "pretrained"
    ],
)
def test_every_preset_resolves(preset, planned):
    layer = ["layer=gla"] if preset in ("preview", "placement") else []
    jobs = planned(f"+experiment={preset}", "seed=0", *layer)
    assert len(jobs) > (preset != "conversion")  # it sweeps only seeds
    assert not any(job.setup.why_not_applicable() for job in jobs)


USER_YAML = "# @package _global_\ndefaults:\n  - override /layer: knn\ntrain:\n  lr: {lr}\n"


def save_experiment(folder, content):
    (Path(folder) / "experiment").mkdir(parents=True)
    (Path(folder) / "experiment/mine.yaml").write_bytes(content)
    return ["--config-dir", folder, "+experiment=mine"]


def test_yaml_as_people_save_it_gives_the_same_job(run):
    assert run(*save_experiment("clean", USER_YAML.format(lr="0.001").encode())).code == 0
    [record] = Path("results/jobs").iterdir()
    assert json.loads(record.read_text())["config"]["train"]["lr"] == 0.001
    messy = USER_YAML.format(lr="1e-3  # réglé").replace("\n", "\r\n").encode()
    assert "already done" in run(*save_experiment("mes réglages", messy)).err
    clean = USER_YAML.format(lr="0.001")
    for number, text in enumerate([f"---\n{clean}", f"\ufeff{clean}", clean.partition("\n")[2]]):
        assert "already done" in run(*save_experiment(f"c{number}", text.encode())).err


def test_whole_numbers_may_be_written_with_an_exponent(planned):
    keys = ("train.steps", "seed", "delay", "task.train_delay", "layer.size", "layer.top", "budget")
    plain, exponent = (planned("layer=knn", *(f"{k}={n}" for k in keys)) for n in ("1000", "1e3"))
    assert plain[0].spec == exponent[0].spec


def test_an_offline_layer_gets_the_recipe_of_its_table_and_not_of_the_stream(planned):
    online, offline = planned("-m", "layer=gla,moe", "budget=64KiB")
    assert (online.setup.train.optimizer, online.setup.train.steps) == ("muon", 900)
    assert offline.setup.train == TrainSettings()
    assert online.record().columns["variant"] == offline.record().columns["variant"] == "default"
    [given] = planned("layer=moe", "budget=64KiB", "train.optimizer=muon")
    assert given.setup.train == TrainSettings(optimizer="muon")


def test_values_that_only_look_like_a_grouped_number_are_swept(planned):
    jobs = planned("-m", "budget=256,512", "delay=[0,128,256]", "train.steps=100,300")
    assert {(job.setup.budget, job.setup.train.steps) for job in jobs} == {
        (budget, steps) for budget in (256, 512) for steps in (100, 300)
    }
    assert [job.setup.budget for job in planned("-m", "budget=64, 128")] == [64, 128]


def test_a_preset_with_swept_values_is_a_sweep_without_saying_so(planned):
    preset = save_experiment("conf", b"hydra:\n  sweeper:\n    params:\n      seed: 0,1,2\n")
    assert [job.setup.seed for job in planned(*preset)] == [0, 1, 2]
    assert len(planned(*preset, "hydra.mode=RUN")) == 1
    alike = ("atlas=false", "+panel=recall", "layer=gla")
    assert len(planned("-m", *preset[:2], "+experiment=mine,preview", *alike)) == 3


@pytest.mark.parametrize("name", ["experiment/order", "search/pilot"])
def test_a_users_config_with_the_name_of_one_of_ours_is_refused(run, name):
    Path("conf", name).parent.mkdir(parents=True)
    Path(f"conf/{name}.yaml").write_text("seed: 5")
    result = run("--config-dir", "conf", "+experiment=order", "search=pilot")
    assert result.code == 2 and result.err.count(f"{name}.yaml") == 2
    assert run("--config-dir", "conf").code == 0  # it matters only once chosen


def test_a_users_own_primary_config_is_refused(run):
    Path("config.yaml").write_text("seed: 5")
    result = run("--config-dir", ".")
    assert result.code == 2 and "rename yours" in result.err


def test_a_preset_may_refer_to_a_swept_value(planned):
    preset = save_experiment("conf", b"out: runs/${layer.name}-${seed}")
    jobs = planned(*preset, "-m", "layer=knn", "seed=3,4")
    assert [job.out for job in jobs] == [Path("runs", f"knn-{n}").absolute() for n in (3, 4)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (USER_YAML.format(lr=0.1).encode("utf-16"), "not UTF-8"),
        (USER_YAML.format(lr="0.1  # réglé").encode("cp1252"), "not UTF-8"),
        (USER_YAML.format(lr="0.1").replace("  lr", "\tlr").encode(), "invalid YAML"),
        (USER_YAML.format(lr="0,1").encode(), "train.lr"),
        (b"train:\n  stpes: 1\n", "did you mean 'train.steps'?"),
    ],
)
def test_yaml_that_cannot_be_read_names_the_cause(run, content, cause):
    result = run(*save_experiment("conf", content))
    assert result.code == 2
    [line] = result.err.splitlines()
    assert cause in line


def test_list_shows_every_layer_and_its_card(capsys):
    assert main(["list"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert listed >= set(memarch.list_layers())
    assert main(["list", "moe"]) == 0
    assert "Mixtral" in capsys.readouterr().out
    assert main(["lsit"]) == 2


def test_the_catalogue_page_is_what_the_cards_say(capsys):
    assert main(["list", "--markdown", *sorted(BUILT_IN)]) == 0
    page = (Path(__file__).parents[2] / "docs/layers.md").read_text()
    assert capsys.readouterr().out == page, "run: memarch list --markdown > docs/layers.md"
    assert all(page.count(f"**{field}:**") == len(BUILT_IN) for field in CARD_FIELDS)
    assert "unknown" not in page


def test_a_job_for_a_bigger_machine_is_not_run_while_it_is_planned(planned):
    [job] = planned("layer=gla", "layer.size=32768", "budget=none", "task.train_delay=4")
    assert job.probe() == job.check(runs_here=False) == []


def test_a_glob_sweeps_a_group(planned):
    preset = save_experiment("conf", b"hydra: {sweeper: {params: {layer: glob(knn*)}}}")
    for arguments in (["-m", "layer=glob(knn*)"], preset):
        assert [job.settings.layer["name"] for job in planned(*arguments)] == ["knn", "knn_lm"]


def test_a_preset_may_bring_its_own_sweeper(run, monkeypatch):
    seeds = []
    monkeypatch.setattr("memarch.cli.run.objective", lambda config, **_: seeds.append(config.seed))
    preset = b"defaults: [override /hydra/sweeper: basic]\n"
    preset += b"hydra: {mode: MULTIRUN, sweeper: {params: {seed: '3,4'}}}"
    assert run(*save_experiment("conf", preset)).code == 0 and seeds == [3, 4]

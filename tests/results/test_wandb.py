"""wandb's real client, offline or against a server on the loopback address."""

import contextlib
import json
import os
import re
import struct
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from memarch.cli import main
from memarch.report import publish, wandb_charts, wandb_content, wandb_mirror
from memarch.report.charts import charts
from memarch.report.styles import usual_styles
from memarch.sweep import worker
from memarch.training.trainer import Training
from tests.results.making import ONE_CELL, boards_of, condition, flat, order_records, stored
from tests.results.wandb_server import Server
from tests.sweep import conftest

OFFLINE = {"mode": "offline", "project": "trial", "entity": None, "group": None}
ONLINE = OFFLINE | {"mode": "online"}
BLOCK, HEADER = 32768, 7
SORTABLE = re.compile(r"(\w+/)?[_a-zA-Z][_a-zA-Z0-9]*", re.ASCII)
"""wandb's rule for a metric's name, after its section."""
command = conftest.run


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    """With no pictures, and none of the developer's own wandb settings."""
    monkeypatch.setattr(publish, "_files", lambda *arguments: ())
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture
def server(monkeypatch):
    server = Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    monkeypatch.setenv("WANDB__FILE_STREAM_TRANSMIT_INTERVAL", "1")
    yield server
    server.close()


def log_job(record, out, settings):
    with wandb_mirror.mirroring([record], out, **settings) as saved:
        saved.append(record)


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def messages(raw):
    """A .wandb file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    position, parts = HEADER, b""
    while position + HEADER <= len(raw):
        if 0 < (padding := -position % BLOCK) < HEADER:
            position += padding
            continue
        _, length, kind = struct.unpack_from("<IHB", raw, position)
        parts += raw[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def read_runs(out):
    def values(items):
        return {
            item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    runs = []
    for path in out.glob("wandb/offline-run-*/*.wandb"):
        run = SimpleNamespace(folder=path.parent, config={}, summary={}, history=[], exit=None)
        run.steps = {}
        for message in messages(path.read_bytes()):
            match message.WhichOneof("record_type"):
                case "run":
                    run.about = message.run
                    run.config |= values(message.run.config.update)
                case "config":
                    run.config |= values(message.config.update)
                case "summary":
                    run.summary |= values(message.summary.update)
                case "history":
                    run.history.append(values(message.history.item))
                case "metric":
                    run.steps[message.metric.glob_name] = message.metric.step_metric
                case "exit":
                    run.exit = message.exit.exit_code
        runs.append(run)
    return runs


def table(run, name):
    (path,) = run.folder.glob(f"files/media/table/{name}_*table.json")
    content = json.loads(path.read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def keys_of(value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (key, *keys_of(item))


def test_a_sweep_becomes_closed_runs_and_a_summary(tmp_path):
    records = [
        flat(a + seed / 100, n, seed=seed) for n, a in [("a", 0.5), ("b", 0.7)] for seed in (0, 1)
    ]
    records += [flat("failed", "c"), flat(0.5, task="zoo", grid={"precision": ["carry", 8, -0.5]})]
    records[2] = replace(records[2], config=records[2].config | {"model": {"Phi-3.5": 1}})
    out, before = stored(tmp_path / "sweep", records), dict(os.environ)
    publish.publish_directory(out, wandb=OFFLINE)
    assert os.environ == before and not any(p.is_file() for p in tmp_path.glob("home/**/*"))

    runs = read_runs(out)
    assert [(run.about.project, run.about.run_group) for run in runs] == [("trial", "sweep")] * 7
    jobs = {run.config.get("job_id"): run for run in runs}
    job, failed, summary = jobs[records[2].job_id], jobs[records[4].job_id], jobs[None]
    assert [run for run in runs if run.exit != 0] == [failed] and failed.exit == 1
    assert (failed.summary["status"], "mean_recall" in failed.summary) == ("failed", False)
    assert (job.config["budget"], job.config["task"], job.config["layer"]) == (
        4096,
        {"facts": 8},
        {"name": "b"},
    )
    assert job.summary["cell/delay_64_interference_8"] == 0.7
    losses = [[point["train/step"], point["train/loss"]] for point in job.history]
    assert losses == records[2].trainings[0]["losses"] and job.steps["train/*"] == "train/step"
    assert job.history[-1]["train/validation"] == job.summary["validation_accuracy"] == 0.8
    for each in runs:
        assert not [key for key in keys_of(each.config | {"_wandb": 0}) if "." in key]
        # A table's own fields are read as further parts of its key.
        assert all(SORTABLE.fullmatch("/".join(key.split("/")[:2])) for key in each.summary)

    rows = table(summary, "results")
    assert len(rows) == 103 and {row["precision"] for row in rows} == {"carry", "8", "-0.5", None}
    scores = [(r["layer"], r["rank"], r["score"]) for r in table(summary, "scorecard")]
    assert scores[:3] == [("b", 1, 0.705), ("a", 2, 0.505), ("c", None, None)]
    assert "b leads a by +0.200" in summary.summary["verdict/recall_4KiB"]
    panel, styles = next(iter(usual_styles(boards_of(records)).items()))
    for chart in charts(panel, styles):
        (path,) = summary.folder.glob(f"files/media/plotly/recall/{chart.x.name}_*.json")
        described = wandb_charts.plotly_figure(chart, panel.title)["data"]
        sent = json.loads(path.read_text())["data"]
        assert [trace | {"type": 0} for trace in json.loads(json.dumps(described))] == [
            trace | {"type": 0} for trace in sent
        ]
    means = [row["recall"] for row in table(summary, "recall/delay") if row["layer"] == "b"]
    assert means == [0.705] * 5


def test_a_charts_table_names_its_bars():
    def first_row(records):
        return wandb_content.shown(records, boards_of(records))[0]["tables"]

    assert first_row(order_records()[:1])["recall/order_table"][1][0][0] == "a, order=late"
    bars = first_row([condition("first", 0.5)])["recall/layer_table"]
    assert (bars[0], bars[1][0]) == (
        ["layer", "recall", "low", "high"],
        ["first", 0.5, 0.25, 0.625],
    )


def test_cells_keep_keys_of_their_own():
    record = flat(0.5, grid={"2nd, kind": ["a b", "a-b", "A.B", "é"]})
    keys = [key for key in wandb_content.outcome(record)["summary"] if key.startswith("cell/")]
    assert len({key.lower() for key in keys}) == 4 and all(map(SORTABLE.fullmatch, keys))


def test_every_job_has_its_own_name_and_its_flags():
    records = [flat(0.5), flat(0.5, variant="layer.heads=2"), flat(0.5, task="mqar")]
    records += [
        flat(0.5, grid=ONE_CELL),
        flat(0.5, variant="x" * 300),
        flat(0.5, variant="x" * 301),
    ]
    names = list(map(wandb_content.run_name, records))
    assert len(set(names)) == 6 and max(map(len, names)) == 128
    assert names[1].startswith("a layer.heads=2 recall 4KiB seed=0 ")
    poor = flat(1 / 64, "nested")
    poor = replace(poor, rows=[row | {"flags": "still_improving"} for row in poor.rows])
    closed = wandb_content.outcome(poor)
    assert closed["tags"] == ["ok", "still_improving", "at_chance", "stand_in"]
    assert closed["summary"]["flags"] == "still_improving at_chance stand_in"


def test_a_restart_or_a_second_candidate_continues_the_live_curve():
    curve, first = wandb_content.LiveCurve(), Training(step=10, losses=[(5, 3.0), (10, 2.0)])
    assert [point["live/step"] for point in curve.new_points(first)] == [5, 10]
    first.step, first.losses, first.validation = 15, [*first.losses, (15, 1.0)], [(15, 0.5)]
    assert curve.new_points(first) == [{"live/step": 15, "live/loss": 1.0, "live/validation": 0.5}]
    second = Training(step=5, losses=[(5, 4.0)])
    assert curve.new_points(second) == [{"live/step": 20, "live/loss": 4.0}]


def test_a_job_is_live_and_the_agent_gets_validation_accuracy(
    command, server, monkeypatch, tmp_path
):
    def save(*arguments, original=worker.save):
        def points():
            return [point for job in server.runs.values() for point in job.history]

        soon(lambda: len(points()) == 3)
        before_the_end.extend(points())
        return original(*arguments)

    before_the_end = []
    monkeypatch.setattr(worker, "save", save)
    (tmp_path / "chosen.yaml").write_text("train.lr: {value: 0.01}")
    agent = {"SWEEP_ID": "s1", "RUN_ID": "r1", "PROJECT": "p1", "SWEEP_PARAM_PATH": "chosen.yaml"}
    for name, value in agent.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert command("train.lr=0.01", "wandb.mode=online").code == 0

    (path,) = tmp_path.glob("results/jobs/*.json")
    (training,) = json.loads(path.read_text())["trainings"]
    assert [[p["live/step"], p["live/loss"]] for p in before_the_end] == training["losses"]
    job, trial = server.runs.values()
    assert (job.sweep, job.project, job.exit, len(job.history)) == (None, "memarch", 0, 6)
    assert (trial.id, trial.sweep, trial.project, trial.exit) == ("r1", "s1", "p1", 0)
    accuracy = training["validation"][-1][1]
    assert (trial.summary["validation_accuracy"], trial.summary["validation_error"]) == (
        accuracy,
        1 - accuracy,
    )


def test_publishing_again_sends_what_the_server_lacks(server, tmp_path, capsys):
    def publish(*flags):
        assert main(["report", str(out), "--wandb", *flags]) == 0
        return re.search(r"(\d+) of them added", capsys.readouterr().out)[1]

    out = stored(tmp_path / "sweep", [flat(0.5, grid=ONE_CELL)])
    assert publish() == "2"
    job, _ = server.runs.values()
    server.delete(job)
    assert publish() == "1"
    assert [run.jobType for run in server.runs.values()] == ["summary", "job"]
    assert publish("--group", "new") == "2"
    assert [run.group for run in server.runs.values()] == ["sweep"] * 2 + ["new"] * 2
    if find_spec("wandb_workspaces"):
        assert len(server.views) == 2
        for part in ('"value":"new"', "recall/bytes", "scorecard", "live/loss"):
            assert part in server.views[1]["spec"]


@pytest.mark.slow
def test_neither_a_copy_nor_a_sweeps_end_sends_a_job_twice(server, tmp_path):
    records = [flat(0.5, grid=ONE_CELL)]
    log_job(records[0], tmp_path / "a" / "sweep", ONLINE)
    for place in "ab":
        publish.publish_directory(stored(tmp_path / place / "sweep", records), ONLINE)
    assert [run.jobType for run in server.runs.values()] == ["job", "summary"]


@pytest.mark.parametrize(
    ("silent_from", "seconds"),
    [
        ("the start", 1),
        *(
            pytest.param(request, 12, marks=pytest.mark.slow)
            for request in ("UpsertBucket", "file_stream", "CreateRunFiles")
        ),
    ],
)
def test_a_silent_server_costs_one_wait(
    server, tmp_path, monkeypatch, caplog, silent_from, seconds
):
    server.silent_from, record = silent_from, flat(0.5, grid=ONE_CELL)
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", str(seconds))
    own, started = psutil.Process(), set()
    earlier = set(own.children(recursive=True))
    server.on_silence = lambda: started.update(set(own.children(recursive=True)) - earlier)
    for _ in range(3):
        log_job(record, tmp_path, ONLINE)
    assert caplog.text.count(f"no answer in {seconds} s") == 1
    assert not list(tmp_path.glob("wandb/sent/*"))
    assert silent_from == "the start" or len(started) >= 2  # our process, and wandb's helper
    assert soon(lambda: not any(map(is_running, started)))


def test_a_failure_is_a_warning_after_a_run_and_an_error_in_a_report(
    tmp_path, monkeypatch, caplog, capsys
):
    (tmp_path / "wandb.py").write_text("raise ConnectionError('no route')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    out = stored(tmp_path / "sweep", [flat(0.5, grid=ONE_CELL)])
    publish.publish_directory(out, wandb=OFFLINE)
    assert "ConnectionError: no route" in caplog.text and (out / "results.csv").exists()
    assert main(["report", str(out), "--wandb", "offline"]) == 1
    assert "no route" in capsys.readouterr().err
    assert not list(out.glob("wandb/sent/*"))


@pytest.mark.slow
def test_the_callers_own_run_stays_open(tmp_path):
    script = """if True:
        import wandb
        from tests.results.test_wandb import OFFLINE, Path, flat, log_job
        own = wandb.init(mode="offline", dir=OUT, config={"own": True})
        log_job(flat(0.5), Path(OUT), OFFLINE)
        own.log({"later": 1})
        own.finish()
    """.replace("OUT", repr(str(tmp_path)))
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
    histories = {"own" in run.config: run.history for run in read_runs(tmp_path)}
    assert (len(histories[True]), len(histories[False])) == (1, 30)


def test_disabled_starts_nothing(command, monkeypatch, tmp_path):
    monkeypatch.setattr(wandb_mirror, "connect", None)
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert command().code == 0 and not (tmp_path / "results" / "wandb").exists()

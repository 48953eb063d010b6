import json
import os
import struct
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from memarch.cli import main
from memarch.report.publish import publish_directory
from memarch.report.wandb_mirror import Destination, log_job, save_workspace
from tests.results.making import condition, flat, order_records, stored

OFFLINE = {"mode": "offline", "project": "trial", "entity": None, "group": None}
BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True)
def no_error_reports(monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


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
                case "exit":
                    run.exit = message.exit.exit_code
        runs.append(run)
    return runs


def table(run, name):
    (path,) = run.folder.glob(f"files/media/table/{name}_*table.json")
    content = json.loads(path.read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def test_a_sweep_becomes_closed_runs_and_a_summary_once(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    records = [flat(0.5), flat(0.7, "b"), flat("failed", "c")]
    out = stored(tmp_path / "sweep", records)
    log_job(records[0], out, **OFFLINE)
    publish_directory(out, wandb=OFFLINE)
    assert main(["report", str(out), "--wandb", "offline", "--project", "trial"]) == 0

    runs = read_runs(out)
    assert [(run.about.project, run.about.run_group) for run in runs] == [("trial", "sweep")] * 4
    jobs = {run.config.get("layer.name"): run for run in runs}
    assert {name: run.exit for name, run in jobs.items()} == {"a": 0, "b": 0, "c": 1, None: 0}
    assert (jobs["c"].summary["status"], "mean_recall" in jobs["c"].summary) == ("failed", False)
    job = jobs["b"]
    assert (job.config["budget"], job.config["task.facts"]) == (4096, 8)
    assert [key for key, value in job.config.items() if isinstance(value, dict)] == ["_wandb"]
    assert job.summary["cell/delay=64,interference=8"] == 0.7
    losses = [[point["_step"], point["train/loss"]] for point in job.history]
    assert losses == records[1].trainings[0]["losses"]
    assert job.history[-1]["train/validation"] == 0.8

    summary = jobs[None]
    shown = {
        key.removesuffix("/_type") for key, v in summary.history[0].items() if v == "plotly-file"
    }
    assert shown == {"recall/delay", "recall/interference", "recall/bytes"}
    rows = table(summary, "results")
    assert len(rows) == 60
    assert {(r["layer"], r["accuracy"]) for r in rows} == {("a", 0.5), ("b", 0.7), ("c", None)}
    assert [r["recall"] for r in table(summary, "recall/delay") if r["layer"] == "b"] == [0.7] * 5
    assert not [path for path in home.rglob("*") if path.is_file()]
    assert "WANDB_DATA_DIR" not in os.environ


def test_named_and_mixed_axes_are_logged(tmp_path):
    mixed = flat(0.5, task="zoo", grid={"precision": ["carry", 8]})
    publish_directory(stored(tmp_path, [order_records()[0], mixed]), wandb=OFFLINE)
    (summary,) = (run for run in read_runs(tmp_path) if run.about.job_type == "summary")
    assert table(summary, "recall/order")[0]["layer"] == "a, order=late"
    assert {row["precision"] for row in table(summary, "results")} == {"carry", "8", None}


def test_conditions_side_by_side_are_logged_with_their_intervals(tmp_path):
    publish_directory(stored(tmp_path, [condition("first", 0.5)]), wandb=OFFLINE)
    (summary,) = (run for run in read_runs(tmp_path) if run.about.job_type == "summary")
    bar = {"layer": "first", "recall": 0.5, "low": 0.25, "high": 0.625}
    assert table(summary, "recall/layer")[0] == bar


def test_a_failure_is_a_warning_and_can_be_made_up_for(tmp_path, monkeypatch, caplog, capsys):
    def refuse(**settings):
        raise ConnectionError("no route")

    record = replace(flat(0.5), config={"wandb": OFFLINE})
    out = stored(tmp_path, [record])
    with monkeypatch.context() as broken:
        broken.setattr("wandb.init", refuse)
        log_job(record, out, **OFFLINE)
        publish_directory(out, wandb=OFFLINE)
        assert caplog.text.count("wandb failed (ConnectionError: no route)") == 2
        assert (out / "report.html").exists()
        assert main(["report", str(out), "--wandb", "offline"]) == 1
        assert "no route" in capsys.readouterr().err
    log_job(record, out, **OFFLINE)
    assert len(read_runs(out)) == 1


def test_disabled_never_imports_wandb(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    log_job(flat(0.5), tmp_path, **OFFLINE | {"mode": "disabled"})
    assert not caplog.text
    assert not list(tmp_path.iterdir())


def test_the_workspace_is_saved_once_and_shows_the_sweep(tmp_path, monkeypatch):
    workspaces = pytest.importorskip("wandb_workspaces.workspaces")
    saved = []

    def save(workspace):
        saved.append(workspace._to_model().model_dump_json(by_alias=True))
        return SimpleNamespace(url="saved")

    monkeypatch.setattr(workspaces.Workspace, "save", save)
    for _ in range(2):
        save_workspace(Destination(tmp_path, "online", "trial", "team", "monday"))
    (view,) = saved
    for part in ('"value":"monday"', "recall/bytes", "train/loss"):
        assert part in view

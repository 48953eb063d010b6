import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest

import memarch
from benchmarks.synthetic_records import made_up_record, main_task_record
from memarch.cli import main
from memarch.report import figure
from memarch.report.latex import escape
from memarch.report.publish import publish_directory
from memarch.report.terminal import print_summary
from memarch.results.records import read_record
from tests.results.making import MARKUP, ONE_CELL, boards_of, flat, lines_of, stored

FIXTURE = Path(__file__).parents[1] / "fixtures" / "record_v1"
FILES = ("results.csv", "tables.tex", "recall.png", "recall.pdf", "report.html")


def test_format_1_opens_whole(tmp_path, capsys):
    paths = sorted(FIXTURE.glob("jobs/*.json"))
    contents = [json.loads(path.read_text()) for path in paths]
    assert [content.pop("format_version") for content in contents] == [1, 1, 1]
    for path, content in zip(paths, contents, strict=True):
        assert content.items() <= asdict(read_record(path)).items()

    out = shutil.copytree(FIXTURE, tmp_path / "résultats 1")
    assert main(["report", str(out)]) == 0
    printed = capsys.readouterr().out
    assert all(f"wrote {out / name}" in printed and (out / name).exists() for name in FILES)
    assert (out / "recall.pdf").read_bytes().startswith(b"%PDF")
    table = memarch.load_results(out).set_index(["job_id", "delay", "interference"])
    for content in contents:
        for row in content["rows"]:
            loaded = table.loc[content["job_id"], row.pop("delay"), row.pop("interference")]
            row.pop("episodes", None)
            assert {name: loaded[name] for name in row} == row
    csv = pd.read_csv(out / "results.csv")
    assert list(csv.accuracy.isna()) == list(csv.status != "ok")
    assert set(csv.status) == {"ok", "infeasible"}


def test_text_stays_text(tmp_path, capsys):
    failed = made_up_record("=1+1", row=lambda cell: {"status": "failed", "reason": "\x1b[2Jgone"})
    publish_directory(stored(tmp_path, [flat(0.5, MARKUP, grid=ONE_CELL), failed]))
    printed = capsys.readouterr().out
    assert MARKUP in printed
    assert "\x1b" not in printed
    assert "=1+1 budget=4KiB: failed, seed 0:  [2Jgone" in printed
    assert set(pd.read_csv(tmp_path / "results.csv").layer) == {MARKUP, "'=1+1"}
    assert f"{escape(MARKUP)} & 4KiB & 4KiB & 1 & 0.500 &" in (tmp_path / "tables.tex").read_text()
    assert escape("a_b\\x{$&%#}~^") == (
        r"a\_b\textbackslash{}x\{\$\&\%\#\}\textasciitilde{}\textasciicircum{}"
    )


@pytest.mark.parametrize(
    "records",
    [
        [flat("failed", budget=None)],
        [flat(0.5, grid={}, task="mqar")],
        [flat(0.5, grid={"precision": ["carry", 8, 1], "similarity": [0.0, 0.5]}, task="kept")],
        [flat(0.5, grid={"hops": [2, 3]}), flat(0.5, "b", None, grid={"age": [1, 2]})],
    ],
    ids=["nothing ok", "no axes", "mixed axis", "different axes"],
)
def test_odd_directories_are_published(tmp_path, records):
    publish_directory(stored(tmp_path, records))
    assert len(pd.read_csv(tmp_path / "results.csv")) == sum(len(r.rows) for r in records)
    assert (tmp_path / "recall.png").read_bytes().startswith(b"\x89PNG")


def test_a_narrow_terminal_keeps_each_result_on_one_line(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # as a notebook's test leaves it
    records = [main_task_record("forgetting", "gated_deltanet", 4096, seed) for seed in range(3)]
    print_summary(boards_of(records), [])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "gated_deltanet" in line)
    assert all(
        lines_of(records)["gated_deltanet"][name] in line for name in ("recall", "half-life")
    )
    assert len(line) <= 80


def test_the_table_is_written_before_any_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(figure, "render", lambda boards: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        publish_directory(stored(tmp_path, [flat(0.5)]))
    assert len(pd.read_csv(tmp_path / "results.csv")) == 20


@pytest.mark.parametrize(("name", "cause"), [("missing", "not a directory"), ("", "no results")])
def test_a_wrong_directory_is_refused_and_left_alone(tmp_path, capsys, name, cause):
    assert main(["report", str(tmp_path / name)]) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())

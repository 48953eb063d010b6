import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from memarch.cli import main
from memarch.errors import UsageError
from memarch.layers.registry import layer_class
from memarch.report.charts import charts
from memarch.report.styles import usual_styles
from memarch.results import extras
from memarch.results.cards import card_of
from memarch.results.records import read_record, read_records
from tests.results.making import boards_of, flat, lines_of, stored, unsized_records

FIXTURE = Path(__file__).parents[1] / "fixtures" / "record_v2"


def test_format_2_opens_whole_beside_format_1(tmp_path):
    out = shutil.copytree(FIXTURE, tmp_path / "both")
    shutil.copytree(FIXTURE.with_name("record_v1"), out, dirs_exist_ok=True)
    assert main(["report", str(out)]) == 0
    page = (out / "report.html").read_text("utf-8")
    kinds = set()
    for path in FIXTURE.glob("jobs/*.json"):
        content = json.loads(path.read_text())
        assert content.pop("format_version") == 2
        assert content.items() <= asdict(read_record(path)).items()
        for extra in content.get("extras", []):
            assert f'"kind":"{extra["kind"]}","title":"{extra["title"]}"' in page
            kinds.add(extra["kind"])
    assert kinds == {"note", "table", "line", "bar"}


def test_format_3_opens_whole():
    folder = FIXTURE.with_name("record_v3")
    [path], [record] = folder.glob("jobs/*.json"), read_records(folder)
    content = json.loads(path.read_text())
    assert content.pop("format_version") == 3 and content["behaviour"]
    assert content.items() <= asdict(record).items()
    assert lines_of([record])


def test_records_are_read_back_and_a_newer_format_is_refused(tmp_path):
    records = [flat(0.5), *unsized_records()]
    paths = sorted(stored(tmp_path, records).glob("jobs/*.json"))
    assert read_records(tmp_path) == records
    paths[0].write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UsageError, match="record format 99"):
        read_records(tmp_path)


def test_a_record_with_a_damaged_extra_is_left_out(tmp_path, caplog):
    path = min(stored(tmp_path, unsized_records()).glob("jobs/*.json"))
    path.write_text(path.read_text().replace("[1,0.1]", '[1,"high"]'))
    assert [record.columns["layer"] for record in read_records(tmp_path)] == ["second"]
    assert f"{path} is damaged" in caplog.text


@pytest.mark.parametrize("wrong", [{"rule": "text"}, {"paper": 3}, {"departures": [None]}])
def test_a_record_with_a_damaged_card_is_left_out(tmp_path, wrong):
    cards = {"a": card_of(object), "b": card_of(object) | wrong}
    stored(tmp_path, [replace(flat(0.5, name), card=card) for name, card in cards.items()])
    assert [record.card for record in read_records(tmp_path)] == [cards["a"]]


def test_a_subclass_claims_nothing_of_its_parents_card():
    parent = layer_class("gla")
    assert all(card_of(parent).values())
    assert not any(card_of(type("Heir", (parent,), {})).values())


def test_extras_of_one_title_are_joined():
    def job(y, row):
        return [
            extras.note("About", "the same"),
            extras.table("Rows", ["a"], [["shared"], [row]]),
            extras.chart("Line", {"2": [(0, y, 0, 1), (1, 0.5, 0, 1)], "1": []}, x="x", y="y"),
        ]

    note, table, chart = extras.merged(job(np.float32(0.25), np.int64(1)) + job(0.75, float("nan")))
    assert note["text"] == "the same"
    assert table["rows"] == [["shared"], [1], [None]]
    differing, repeated = chart["lines"][0]["points"]
    assert differing == {"x": 0, "y": 0.5, "interval": [], "jobs": 2}
    assert repeated == {"x": 1, "y": 0.5, "interval": [0, 1]}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: extras.table("t", ["a", "b"], [[1]]), "needs 2 numbers or texts"),
        (lambda: extras.table("t", ["a"], [[[1]]]), "needs 1 numbers or texts"),
        (lambda: extras.chart("t", {"a": [(1, 2, 3)]}, x="x", y="y"), "a point of the chart"),
        (lambda: extras.chart("t", {1: [(1, 2)]}, x="x", y="y"), "must be text"),
        (lambda: extras.chart("t", {}, x="x", y="y", kind="pie"), "unknown kind 'pie'"),
    ],
)
def test_what_cannot_be_shown_is_refused_when_it_is_made(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_series_without_bytes_stand_side_by_side():
    ((panel, styles),) = usual_styles(boards_of(unsized_records())).items()
    (chart,) = charts(panel, styles)
    drawn = [(mark.x, mark.mean) for line in chart.lines for mark in line.marks]
    assert drawn == [("first", 0.25), ("second", 0.75)]

"""How far each layer can be trusted: on its card, in the README, and wherever it is reported."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import memarch
from memarch.cli import main
from memarch.errors import UsageError
from memarch.layers.card import TRUST
from memarch.layers.registry import BUILT_IN, layer_class, trust_of
from memarch.report import dashboard, figure, ranking
from memarch.report.latex import latex_tables
from memarch.report.terminal import print_summary
from memarch.results import atlas
from memarch.results.panels import build_panels
from memarch.results.records import read_records
from tests.results.making import ONE_CELL, boards_of, flat, lines_of
from tests.sweep.conftest import plugin_source, run  # noqa: F401

LEVELS = {name: trust_of(layer_class(name)) for name in BUILT_IN}
STAND_INS = {name for name, level in LEVELS.items() if level == "stand_in"}
NOTE = "S: a stand"


@pytest.fixture(scope="module")
def records():
    return [flat(0.5, name, grid=ONE_CELL) for name in ("gla", "nested")]


def test_the_readme_counts_the_layers_of_each_level():
    readme = " ".join((Path(__file__).parents[2] / "README.md").read_text("utf-8").split())
    phrases = {
        "outside_code": "match outside code in a test",
        "equations": "follow their papers' equations",
        "stand_in": "are stand-ins",
    }
    stated = {level: int(re.search(rf"(\d+) {phrases[level]}", readme)[1]) for level in TRUST}
    assert stated == Counter(LEVELS.values())
    assert f"There are {len(BUILT_IN)} layers" in readme


def test_a_layer_that_matches_outside_code_names_it():
    packages = ("FLA ", "transformers", "product_key_memory")
    for name in (name for name, level in LEVELS.items() if level == "outside_code"):
        assert layer_class(name).card.oracle.startswith(packages), name


def test_a_plug_in_has_no_level_unless_it_states_one():
    class Heir(layer_class("gla")):
        pass

    class Stated(Heir):
        card = memarch.Card(trust="equations")

    assert [trust_of(cls) for cls in (memarch.Memory, Heir, Stated)] == [None, None, "equations"]
    with pytest.raises(UsageError, match="card trust"):
        memarch.Card(trust="total")


def test_the_listing_marks_stand_ins(capsys, monkeypatch):
    monkeypatch.setattr("memarch.layers.catalogue.backends", lambda cls: [])  # runs every layer
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {line.split()[0] for line in lines if "stand-in" in line} == STAND_INS
    assert main(["list", "nested"]) == 0
    assert TRUST["stand_in"] in capsys.readouterr().out


def test_leaderboards_mark_a_stand_in(records, capsys):
    assert {name: line["flags"] for name, line in lines_of(records).items()} == {
        "gla": "",
        "nested": "S",
    }
    boards = boards_of(records)
    print_summary(boards, [])
    page = dashboard.render("results", records, boards)
    assert all(NOTE in text for text in (capsys.readouterr().out, latex_tables(boards), page))
    [panel] = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["panels"]
    assert {s["label"]: s["standIn"] for s in panel["series"]} == {"gla": False, "nested": True}
    assert NOTE not in latex_tables(boards_of(records[:1]))


def test_figures_mark_a_stand_in(records, monkeypatch):
    boards, names = boards_of(records), {"gla", "nested (stand-in)"}
    assert names <= {text.get_text() for text in figure.draw(boards).legends[0].get_texts()}
    monkeypatch.setattr(ranking, "encoded", lambda picture: picture)
    assert {text.get_text() for text in ranking.render(boards).axes[0].get_yticklabels()} == names


def test_a_text_condition_is_not_taken_for_the_layer_of_its_name(records):
    condition = replace(records[1], columns=records[1].columns | {"format": "text"})
    assert lines_of([condition])["nested"]["flags"] == ""


def test_the_shipped_atlas_marks_its_stand_ins():
    firsts = {record.columns["layer"]: record for record in atlas.read_atlas(atlas.shipped())}
    series = [s for panel in build_panels([*firsts.values()]) for s in panel.series]
    assert {s.layer for s in series if s.stand_in} == STAND_INS & firsts.keys() != set()


def test_a_plug_ins_record_keeps_its_level(run, tmp_path):  # noqa: F811
    source = plugin_source() + '    card = memarch.Card(trust="stand_in", paper="Sums")\n'
    (tmp_path / "mine.py").write_text(source)
    assert run("--plugin", "mine.py", "layer=running_sum", "layer.size=4", "out=o").code == 0
    assert set(memarch.load_results("o").trust) == {"stand_in"}
    [line] = lines_of(read_records(tmp_path / "o")).values()
    assert "S" in line["flags"].split()
    assert read_records(tmp_path / "o")[0].card["paper"] == "Sums"


def test_a_hybrid_that_holds_a_stand_in_is_marked_as_one(run, tmp_path):  # noqa: F811
    inner = "{name:head_hybrid,size:4,parts:[{name:gla,size:4},nested]}"
    for out, part, marked in ("a", "{name:gla,size:4}", False), ("b", inner, True):
        hybrid = "layer=head_hybrid", f"layer.parts=[{part},gla]", "layer.size=4"
        assert run(*hybrid, "model.d_model=8", "backend=torch", f"out={out}").code == 0
        [line] = lines_of(read_records(tmp_path / out)).values()
        assert ("S" in line["flags"].split()) == marked

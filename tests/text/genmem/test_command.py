import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import binomtest

pytest.importorskip("transformers")

from memarch.cli import main
from memarch.results.panels import build_panels
from memarch.results.records import read_record, read_records
from memarch.sweep.kinds.genmem import GenMemSettings
from memarch.text.genmem import Bank
from memarch.text.genmem.inputs import Inputs, function_digest
from memarch.text.genmem.pipeline import Pipeline
from memarch.text.genmem.settings import METHODS
from tests.text.genmem.making import LEVELS, SMALL_STREAM

DOCS = Path(__file__).parents[3] / "docs" / "genmem.md"
SMALL = (
    "codebook.levels=[4,3,2] align.steps=5 mid.steps=5 rl.steps=1 rl.group=2 rl.contexts=2"
    " loop.text_tokens=12"
)
STREAM = "stream.topics=8 stream.blocks=2 stream.block_tasks=3 stream.probes=6"
STAGES = ["codebook", "align", "mid", "rl", "held_out", "loop"]


@pytest.fixture
def genmem(models, tmp_path, caplog):
    def run(extra, out="out", stream=STREAM):
        """The exit code, and the stages that ran."""
        names = {"policy.name": "t5", "encoder": "encoder", "reranker": "reranker"}
        chosen = [f"{key}={models[kind]}" for key, kind in names.items()]
        caplog.clear()
        settings = f"{SMALL} {stream} {extra}".split()
        code = main(["genmem", f"out={tmp_path / out}", *chosen, *settings])
        return code, re.findall(r"(\w+): started", caplog.text)

    return run


def events(out):
    (path,) = out.glob("stages/loop-*/events.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_whole_pipeline_reports_every_method(genmem, models, tmp_path, monkeypatch):
    monkeypatch.setattr("memarch.report.figure.render", lambda boards: {})  # slow, and not ours
    assert genmem(f"executor.name={models['llama']} loop.answer_tokens=2") == (0, STAGES)
    out = tmp_path / "out"
    table = pd.read_csv(out / "results.csv")
    assert sorted(zip(table.layer, table.block, strict=True)) == [
        (method, block) for method in sorted(METHODS) for block in range(3)
    ]
    rows = table.set_index(["layer", "block"])
    probes = pd.DataFrame(events(out)).query("phase == 'probe'").groupby(["method", "block"])
    for column in ("candidate_hit", "hit_at_1", "hit_at_5", "prefix_hit_1"):
        expected = probes[column].apply(lambda hits: hits.astype(float).mean())
        assert list(rows[column]) == pytest.approx(list(expected), abs=1e-6, nan_ok=True)
    (panel,) = build_panels([read_record(path) for path in out.glob("jobs/*.json")])
    for series in panel.series:
        for (block,), point in series.points.items():
            right = probes.get_group((series.layer, block)).correct
            wilson = binomtest(right.sum(), len(right)).proportion_ci(method="wilson")
            assert point.recall == pytest.approx((right.mean(), *wilson), abs=1e-6)
            assert point.over_problems == 6
    assert (rows.hit_at_5_low < rows.hit_at_5_high).drop("no_memory").all()
    assert rows.loc["greedy"].candidate_hit.equals(rows.loc["greedy"].hit_at_1)
    shares = rows.filter(regex="_share$").sum(axis=1).xs(1, level="block")
    assert set(shares.index[shares == 0]) == {"frozen_bank", "no_memory"}
    page = (out / "report.html").read_text()
    assert all(title in page for title in ("held-out queries", "leaf use", "edit distance"))


@pytest.mark.slow
def test_a_rerun_resumes_repeats_and_notices_every_change(genmem, tmp_path, unpublished):
    plugin = tmp_path / "mine.py"
    plugin.write_text("def answer(query, context, support):\n    return 'Oslo'\n")
    own = f"executor.plugin={plugin}:answer methods=[genmem]"
    assert genmem(own) == (0, STAGES)
    assert genmem(own) == (0, [])
    assert genmem(own, out="again") == (0, STAGES)
    for name in ("rl-*/policy/model.safetensors", "loop-*/events.jsonl"):
        assert len({path.read_bytes() for path in tmp_path.glob(f"*/stages/{name}")}) == 1
    for pattern in ("stages/loop-*/result.json", "jobs/*.json"):  # as a kill leaves it
        next(tmp_path.glob(f"out/{pattern}")).unlink()
    assert genmem(own) == (0, ["loop"])
    assert genmem(f"{own} loop.candidates=6") == (0, STAGES[4:])
    assert genmem(f"{own} reranker=null") == (0, STAGES[4:])
    plugin.write_text("def answer(query, context, support):\n    return 'Lima'\n")
    assert genmem(own) == (0, STAGES[3:])
    assert len(list(tmp_path.glob("out/jobs/*.json"))) == 4


@pytest.fixture
def baseline(tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text("def answer(query, context, support):\n    return 'Oslo'\n")
    return (
        f"executor.plugin={plugin}:answer methods=[no_memory] align.steps=1 mid.steps=1 rl.steps=0"
    )


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({}, {"reranked", *GenMemSettings().rerank}),
        ({"rerank": ["genmem"]}, {"genmem", "frozen_bank", "no_rl", "reranked"}),
        ({"reranker": None}, set()),
    ],
)
def test_the_reranker_serves_only_the_methods_that_ask(models, tmp_path, first, extra, expected):
    settings = GenMemSettings(stream=SMALL_STREAM, encoder=str(models["encoder"]))
    settings.policy.name = settings.executor.name = str(models["t5"])
    settings.codebook.levels = list(LEVELS)
    settings = replace(settings, **{"reranker": str(models["reranker"]), **extra})
    pipeline = Pipeline(Inputs(settings, tmp_path), tmp_path, print)
    pipeline.first = first
    assert {m for m in METHODS if pipeline._memory(m, None, None, None).reranker} == expected
    assert "genmem" not in GenMemSettings().rerank


def test_a_sweep_is_skipped_when_done_and_redone_by_force(genmem, baseline, unpublished, capsys):
    sweep = f"{baseline} -m seed=0,1 hydra/launcher=basic"
    assert genmem(sweep) == (0, STAGES * 2)
    tables = capsys.readouterr().out
    assert tables.count("Task accuracy") == 2
    assert genmem(sweep) == (0, [])
    again = capsys.readouterr()
    assert "2 of 2 jobs are already done" in again.err and again.out == tables
    assert genmem(f"{baseline} force=true") == (0, STAGES)


def test_a_changed_default_splits_the_panel(genmem, baseline, unpublished, tmp_path, monkeypatch):
    assert genmem(baseline)[0] == 0
    field = GenMemSettings.__dataclass_fields__["loop"]
    changed = replace(field.default_factory(), candidates=6)
    monkeypatch.setattr(field, "default_factory", lambda: changed)
    assert genmem(baseline) == (0, STAGES[4:])
    panels = build_panels(read_records(tmp_path / "out"))
    assert sorted("loop.candidates=8" in panel.title for panel in panels) == [False, True]


def test_a_released_record_is_not_pooled_with_the_same_command(
    models, tmp_path, monkeypatch, unpublished
):
    (tmp_path / "jobs").mkdir()
    stored = shutil.copy(
        Path(__file__).with_name("data") / "record-format-2.json", tmp_path / "jobs"
    )
    released = read_record(Path(stored))
    typed = released.columns["variant"].split()
    monkeypatch.chdir(models["t5"].parent)
    assert main(["genmem", f"out={tmp_path}", "methods=[genmem]", *typed]) == 0
    records = read_records(tmp_path)
    assert released in records
    panels = build_panels(records)
    assert [len(panel.series) for panel in panels] == [1, 1]
    assert panels[0].title != panels[1].title
    assert any(released.columns["protocol"] in panel.title for panel in panels)


@pytest.mark.slow
def test_seeds_are_swept_on_a_cluster(genmem, baseline, unpublished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert genmem(f"{baseline} -m seed=0,1 hydra/launcher=submitit_local") == (0, [])
    (panel,) = build_panels(read_records(tmp_path / "out"))
    assert len(panel.series[0].by_seed()) == 2


def test_a_plugin_is_known_by_its_own_imports_without_being_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text("from own.rules import answer\nraise SystemExit\n")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/rules.py").write_text("from . import cities\n")
    digests = []
    for source in ("BEST = 'Oslo'", "BEST = 'Oslo'  # a comment", "BEST = 'Lima'"):
        (tmp_path / "own/cities.py").write_text(source)
        digests.append(function_digest("executor.plugin", f"{tmp_path}/mine.py:answer"))
    assert digests[0] == digests[1] != digests[2]


def test_out_is_required(capsys):
    assert main(["genmem"]) == 2
    assert "out=... is required" in capsys.readouterr().err


@pytest.mark.slow
def test_own_stream_and_other_models_in_each_role(genmem, models, tmp_path, unpublished):
    plugin = tmp_path / "mine.py"
    plugin.write_text(re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[0])
    roles = f"retriever.name={models['llama']} evolver.name={models['t5']}"
    own = f"executor.plugin={plugin}:answer {roles} methods=[frozen_keys] loop.text_tokens=20"
    assert (
        genmem(f"{own} policy.name={models['llama']}", stream=f"stream.plugin={plugin}:stream")[0]
        == 0
    )
    asked = [e for e in events(tmp_path / "out") if e["phase"] == "stream"]
    assert len(list(tmp_path.glob("out/replies/*.json"))) > len(asked) > 0
    with Bank(next(tmp_path.glob("out/stages/loop-*/frozen_keys.sqlite"))) as bank:
        assert bank.space.levels == (4, 3, 2)


def test_the_docs_records_are_a_stream(tmp_path):
    from memarch.text.genmem.reader import read_stream

    path = tmp_path / "tasks.jsonl"
    path.write_text(re.search(r"```json\n(.*?)```", DOCS.read_text(), re.DOTALL)[1])
    read_stream(path, blocks=1).validate()


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("align.stpes=3", "did you mean 'align.steps'"),
        ("methods=[genmem,tfdif]", "did you mean 'tfidf'"),
        ("rerank=[greedy]", "unknown method to rerank 'greedy'"),
        ("loop.doubt=2", "loop.doubt must be at most 1"),
        ("rl.group=1", "rl.group must be at least 2"),
        ("rl.kl=inf", "rl.kl must be a finite number"),
        ("codebook.weight=2", "codebook.weight must be at most 1"),
        ("codebook.levels=[48,2]", "8 experiences are too few for a level of 48"),
        ("stream.probes=99", "lower stream.probes"),
        ("codebook.levels=[]", "at least 2 codes"),
        ("align.mix=[1,1]", "align.mix needs a share for each"),
        ("loop.text_tokens=4", "raise loop.text_tokens"),
        ("evolver.dtype=int4", "unknown evolver.dtype"),
        ("stream.file=tasks.jsonl", "stream.topics has no effect"),
        ("policy.name=/no/such/model", "there is no such folder"),
        ("executor.plugin=missing.py:answer", "missing.py does not exist"),
        ("executor.plugin=json:nothing", "has no function 'nothing'"),
        ("executor.plugin=json:loads executor.name=x", "not both"),
        ("out={llama}/config.json/out", "out must be a folder"),
        ("wandb.mode=ofline", "did you mean 'offline'"),
        ("executor.name={llama} executor.context=12", "do not fit"),
        ("executor.name={llama} reranker={encoder}", "is not a cross-encoder"),
    ],
)
def test_bad_input_is_refused_before_any_training(genmem, models, capsys, extra, cause):
    assert genmem(extra.format(**models)) == (2, [])
    assert cause in capsys.readouterr().err


def test_a_text_that_the_policy_cannot_spell_is_refused(genmem, tmp_path, capsys):
    path = tmp_path / "tasks.jsonl"
    records = [{"split": "experience", "id": n, "text": "File by 北京"} for n in range(4)]
    records += [
        {"split": s, "query": s, "answer": "a", "topic": 0} for s in ("train", "stream", "probe")
    ]
    path.write_text("\n".join(map(json.dumps, records)))
    assert genmem("", stream=f"stream.file={path} stream.blocks=1") == (2, [])
    assert "outside its vocabulary" in capsys.readouterr().err


@pytest.mark.slow
def test_the_default_policy_is_far_above_chance(tmp_path):
    assert main(["genmem", f"out={tmp_path}", "methods=[no_memory]"]) == 0
    (path,) = tmp_path.glob("stages/held_out-*/result.json")
    hits = [probe["hit_at_5"] for probe in json.loads(path.read_text())["result"]["rl"]]
    assert sum(hits) / len(hits) > 0.5  # chance is 5 in 96

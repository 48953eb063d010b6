"""`memarch trace-as-state` against a server whose score in each condition is known."""

import json
import re
from collections import Counter

import pandas as pd
import pytest

from memarch import load_results
from memarch.cli import main
from memarch.results.panels import build_panels
from memarch.results.records import read_records
from memarch.sweep.kinds.trace_as_state import TraceAsStateSettings
from memarch.text.problems import formats
from memarch.text.traces.sources import TraceSettings
from tests.text.servers import completion, serving

pytest.importorskip("httpx")

PARTS = {"x": r"DOC\d+", "q": r"ASK\d+", "T": "<first_run_reasoning_traces>", "a": r"\[Answer 1\]"}


def prompt_of(body):
    return "\n".join(message["content"] for message in body["messages"])


def layout(text):
    pattern = "|".join(f"(?P<{name}>{part})" for name, part in PARTS.items())
    return "".join(found.lastgroup for found in re.finditer(pattern, text))


def scripted(body):
    text = prompt_of(body)
    number, kind = int(re.search(r"ASK(\d+)", text)[1]), layout(text)
    thoughts = [int(owner) for owner in re.findall(r"thought(\d+)", text)]
    right, usage = f"gold{number}", (100 * len(kind), 7)
    if kind == "xq":  # three samples in a row hold one right answer
        said = "wrong" if body["seed"] % 3 else right
        return completion(said, usage=usage, reasoning=f"thought{number} {body['seed']}")
    if kind in ("qxq", "xqxq"):
        return completion(right, "length" if kind == "qxq" else "content_filter", usage)
    if kind == "axq":
        return completion("", usage=usage, reasoning="no answer follows")
    solved = {"Txq": 3 * len(thoughts), "xTq": 2, "Tq": 5}[kind] if number in thoughts else 0
    return completion(right if number < solved else "wrong", usage=usage)


def write(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return f"file={path}"


def questions(count, document=lambda i: f"DOC{i}"):
    return [
        {"context": document(i), "question": f"ASK{i}", "answer": f"gold{i}"} for i in range(count)
    ]


def command(server, out, *settings):
    endpoint = ["model.name=m", f"model.endpoint={server.url}", "model.retries=0"]
    return main(["trace-as-state", f"out={out}", *endpoint, *settings])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    file = write(out / "=<b>set.jsonl", questions(10))
    with serving(scripted) as server:
        assert command(server, out, file, "repeats=3") == 0
    table = pd.read_csv(out / "results.csv")
    curve = table.task.str.endswith("_by_traces")
    return out, [*map(prompt_of, server.seen)], table[~curve].set_index("layer"), table[curve]


@pytest.fixture
def run(tmp_path, unpublished):
    with serving(scripted) as server:

        def run(*settings, records=None):
            file = [write(tmp_path / "set.jsonl", records)] if records else []
            return command(server, tmp_path / "out", *file, *settings)

        run.server, run.results = server, lambda: load_results(tmp_path / "out")
        yield run


def test_each_condition_gets_its_known_score(whole):
    _, _, rows, curve = whole
    known = {"first": 1 / 3, "majority": 0, "oracle": 1, "trace_as_state": 0.9, "trace_append": 0.2}
    known |= {"trace_only": 0.5, "random_trace": 0}
    known |= {"question_first": 0, "reread": 0, "answer_feedback": 0}
    assert rows.accuracy.to_dict() == pytest.approx(known, abs=1e-6)
    assert curve.pivot(index="layer", columns="traces", values="accuracy").T.to_dict("list") == {
        "trace_append": [0.2, 0.2, 0.2],
        "trace_as_state": [0.3, 0.6, 0.9],
    }


def test_differences_are_paired_over_problems_and_not_over_repeats(whole):
    _, _, rows, curve = whole
    append = rows.loc["trace_append"]
    # Seven of ten differ: the 2.5% point of that binomial is 4, and of 21 in 30 it would be 16.
    assert (append.state_lead, append.state_lead_low, append.queries) == (0.7, 0.4, 10)
    assert append.minus_first == pytest.approx(0.2 - 1 / 3, abs=1e-6)
    assert curve[curve.layer == "trace_append"].state_lead.tolist() == [0.1, 0.4, 0.7]


def test_failures_are_counted_by_kind(whole):
    rows = whole[2]
    counts = rows[["cut_off", "filtered", "malformed"]].stack()
    assert counts[counts > 0].to_dict() == {
        ("question_first", "cut_off"): 30,
        ("reread", "filtered"): 30,
        ("answer_feedback", "malformed"): 30,
    }
    assert set(rows.replies) == {30}
    assert set(rows["flags"].dropna().index) == {"question_first", "reread", "answer_feedback"}


def test_tokens_are_the_cost_of_one_answer(whole):
    _, _, rows, curve = whole
    source = 200 + 7
    assert rows.all_tokens["first"] == source
    assert rows.all_tokens["reread"] == 407
    assert rows.all_tokens["majority"] == rows.all_tokens["oracle"] == 3 * source
    assert rows.all_tokens["answer_feedback"] == 3 * source + 307
    state = curve[curve.layer == "trace_as_state"]
    assert state.all_tokens.tolist() == [n * source + 307 for n in (1, 2, 3)]
    assert state.calls.tolist() == [2, 3, 4]


def test_both_placements_get_the_same_nested_traces_and_no_answer(whole):
    prompts = whole[1]
    sent = {"xq": 30, "qxq": 30, "xqxq": 30, "axq": 30, "Tq": 30, "xTq": 90, "Txq": 120}
    assert Counter(map(layout, prompts)) == sent
    own = [text for text in prompts if "ASK4" in text and "thought4" in text]
    blocks = {
        kind: sorted(
            {re.search("(?s)These.*</first.*?>", t)[0] for t in own if layout(t) == kind}, key=len
        )
        for kind in ("Txq", "xTq")
    }
    assert blocks["Txq"] == blocks["xTq"]
    one, two, three = (re.findall(r"thought.*", block) for block in blocks["Txq"])
    assert (one, two, len(set(three))) == (three[:1], three[:2], 3)
    assert not [
        text for text in prompts if "T" in layout(text) and re.search(r"gold|\] wrong", text)
    ]
    assert all("gold" in text and "thought" not in text for text in prompts if "a" in layout(text))


def test_the_report_holds_the_tables_and_a_files_name_stays_text(whole):
    out, _, rows, _ = whole
    page = (out / "report.html").read_text("utf-8")
    assert "<b>set" not in page
    assert set(rows.task) == {"'=<b>set"}
    assert re.search(r'\["trace_append",3,0,"\+0\.700 \[\+0\.400, \+[\d.]+\] above zero"', page)
    assert all(f'"{title}"' in page for title in ("Failures", "Tokens", "Traces"))
    (path,) = (out / "replies").iterdir()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(len(line["traces"]), len(line["replies"])) for line in lines] == [(3, 42)] * 10


def test_a_transport_failure_is_never_scored_and_the_rerun_pays_only_for_the_rest(run, capsys):
    settings = (
        "conditions=first,trace_as_state",
        "curve=false",
        "model.concurrency=1",
        "repeats=2",
    )
    run.server.script = [scripted] * 7 + [(500, "down")]
    assert run(*settings, records=questions(2)) == 1
    with pytest.raises(ValueError, match="holds no results"):
        run.results()
    assert run(*settings, records=questions(2)) == 0
    assert len(run.server.seen) == 2 * (3 + 2) + 1
    assert "7 cached replies and 3 new ones, which took 900 prompt" in capsys.readouterr().out
    assert run.results().set_index("layer").accuracy["trace_as_state"] == 1


def test_a_rerun_is_skipped_but_prints_its_tables_and_force_asks_again(run, capsys):
    settings = ("conditions=first,trace_as_state,trace_append", "traces.count=2")
    assert run(*settings, records=questions(2)) == 0
    asked, (bill, tables) = len(run.server.seen), capsys.readouterr().out.split("\n", 1)
    assert "0 cached replies" in bill and "trace_as_state minus trace_append: +0.000" in tables
    assert run(*settings, "model.timeout=9", records=questions(2)) == 0
    again = capsys.readouterr()
    assert "1 of 1 jobs are already done" in again.err
    assert (again.out, len(run.server.seen)) == (tables, asked)
    assert run(*settings, "force=true", records=questions(2)) == 0
    assert len(run.server.seen) == 2 * asked


def test_conditions_that_ran_apart_share_a_panel_and_are_paired_once_run_together(run, tmp_path):
    sweep = ("-m", "hydra/launcher=basic", "conditions=[first],[first,reread],[oracle]")
    assert run(*sweep, records=questions(2)) == 0
    (panel,) = build_panels(read_records(tmp_path / "out"))
    assert [series.label for series in panel.series] == ["first", "oracle", "reread"]
    asked = len(run.server.seen)
    assert run("conditions=first,oracle", records=questions(2)) == 0
    assert run.results().set_index("layer").minus_first["oracle"] > 0
    assert len(run.server.seen) == asked


@pytest.mark.parametrize("launcher", [None, pytest.param("submitit_local", marks=pytest.mark.slow)])
def test_seeds_are_swept_in_other_processes(run, capsys, monkeypatch, tmp_path, launcher):
    monkeypatch.chdir(tmp_path)
    run.server.answer = completion("It is 11111.", usage=(200, 5))
    sweep = ["-m", "seed=0,1", "conditions=first", "problems=2"]
    assert run(*sweep, *[f"hydra/launcher={launcher}"] * bool(launcher)) == 0
    assert run.results().seed.tolist() == [0, 1]
    assert capsys.readouterr().out.count("every reply to multi_key is in") == 2


@pytest.mark.parametrize(
    ("default", "label"), [("note_tokens", "note_tokens=null"), ("max_tokens", "max_tokens=")]
)
def test_a_changed_default_splits_the_panel(run, tmp_path, monkeypatch, default, label):
    assert run("conditions=first", records=questions(1)) == 0
    if default == "note_tokens":
        field = TraceAsStateSettings.__dataclass_fields__["traces"]
        monkeypatch.setattr(field, "default_factory", lambda: TraceSettings(3, note_tokens=9))
    else:
        monkeypatch.setattr(formats, "SHORT_REPLY", 7)
    assert run("conditions=first", records=questions(1)) == 0
    panels = build_panels(read_records(tmp_path / "out"))
    assert len(panels) == 2 and any(label in panel.title for panel in panels)


def test_a_key_given_as_its_variables_name_reaches_no_file_or_message(run, tmp_path, capsys):
    assert run("-m", "hydra/launcher=basic", "seed=0,1", "model.api_key_env=sk-secret") == 2
    assert "sk-secret" not in "".join(capsys.readouterr())
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"sk-secret" in p.read_bytes()]


def test_the_plain_condition_alone_asks_once_for_each_problem(run):
    run.server.answer = completion("It is 11111.", usage=(200, 5))
    settings = ("conditions=first", "repeats=1", "temperature=0", "problems=2")
    assert run(*settings, "task=needle,mrcr", "length=300,200") == 0
    table = run.results()
    assert table[["task", "layer", "length", "accuracy", "malformed"]].values.tolist() == [
        [task, "first", length, 0, malformed]
        for task, malformed in (("mrcr", 2), ("needle", 0))
        for length in (200, 300)
    ]
    assert len(run.server.seen) == 8


@pytest.mark.slow
def test_runs_that_differ_stay_apart_and_a_rerun_replaces_itself(run):
    changes = ["seed=0", "seed=0", "seed=1", "repeats=2", "temperature=1", "max_tokens=9"]
    changes += ["metric=exact_match", "model.name=other", "length=500", "traces.chars=5"]
    for change in changes:
        assert run("conditions=first", change, records=questions(1)) == 0
    assert run("conditions=first", records=[questions(1)[0] | {"answer": "edited"}]) == 0
    assert len(run.results()) == len(changes)


def test_seeds_are_pooled_only_if_each_draws_its_own_problems(run, tmp_path):
    for seed in ("seed=0", "seed=1"):
        run.server.answer = scripted
        assert run("conditions=first", seed, records=questions(2)) == 0
        run.server.answer = completion("It is 11111.", usage=(200, 5))
        assert run("conditions=first", seed, "problems=2") == 0
    panels = build_panels(read_records(tmp_path / "out"))
    seeds = [(p.key.task, len(q.rows)) for p in panels for q in p.series[0].points.values()]
    assert seeds == [("multi_key", 2), ("set", 1), ("set", 1)]


def test_bins_of_unequal_sizes_are_compared_one_at_a_time(run, tmp_path, capsys):
    records = questions(5, lambda i: f"DOC{i} " + "x" * 1000 * (i > 2))
    assert run("conditions=first,oracle", "length=100,500", records=records) == 0
    compare = ["compare", str(tmp_path / "out"), "oracle", "first"]
    assert main(compare) == 2
    assert "--where length=100" in capsys.readouterr().err
    assert main([*compare, "--where", "length=100"]) == 0


def test_a_key_is_in_no_file_that_a_run_writes(tmp_path, monkeypatch, capfd):
    key = "sk-0123456789abcdef"
    monkeypatch.setenv("TEST_KEY", key)
    settings = ["conditions=first", "model.api_key_env=TEST_KEY", "wandb.mode=offline"]
    settings.append(write(tmp_path / "set.jsonl", questions(2)))
    with serving(completion(f"Your key is {key}", usage=(200, 5))) as server:
        assert command(server, tmp_path / "out", *settings) == 0
    assert set(server.keys) == {f"Bearer {key}"}
    assert len(list(tmp_path.glob("out/wandb/sent/*"))) == 2  # the job and the summary
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if key.encode() in path.read_bytes()]
    assert key not in "".join(capfd.readouterr())


def test_a_files_records_are_binned_by_length_and_the_left_out_are_counted(run, caplog):
    sizes = [100, 1000, 100, 100, 9000, 400_000]
    records = questions(6, lambda i: f"DOC{i} " + "x" * sizes[i])
    assert (
        run("conditions=first", "repeats=1", "length=100,500", "problems=2", records=records) == 0
    )
    assert run.results()[["length", "queries"]].values.tolist() == [[100, 2], [500, 1]]
    assert sorted(re.search(r"ASK(\d)", prompt_of(b))[1] for b in run.server.seen) == [*"012"]
    assert "2 of 6 records are longer than length=500" in caplog.text
    assert "1 of 6 records are beyond problems=2" in caplog.text


def test_a_random_trace_is_about_another_document_or_there_is_none(run):
    settings = ("conditions=random_trace", "traces.count=1", "repeats=1")
    assert run(*settings, records=questions(6, lambda i: f"DOC{i // 3}")) == 0
    pairs = [re.findall(r"(?:thought|ASK)(\d)", prompt_of(body)) for body in run.server.seen[6:]]
    assert [int(donor) // 3 + int(asked) // 3 for donor, asked in pairs] == [1] * 6
    assert run(*settings, records=questions(1)) == 0
    lone = run.results().query("status == 'not_applicable'")
    assert len(lone) == 1 and lone.accuracy.isna().all()


def test_failed_replies_abstain_and_never_vote_for_the_empty_set(run):
    graph = {"prompt": "a -> b\nOperation: one", "problem_type": "bfs"}
    records = [graph | {"answer_nodes": ["b"]}, {**graph, "prompt": "x\nOperation:", "answer": []}]
    run.server.script = [completion("Final Answer: [b]")]
    run.server.answer = completion("No idea.")
    assert run("conditions=majority", "model.concurrency=1", records=records) == 0
    assert run.results()[["accuracy", "malformed"]].values.tolist() == [[0.5, 5]]


def test_the_judge_sees_only_the_question_the_references_and_the_answer(run, capsys):
    def judging(body):
        text = prompt_of(body)
        if "ASK2" in text:
            return completion('End with the line "Verdict: yes" or "Verdict: no"')
        # The opposite of token F1, so that the two cannot be confused.
        return completion(f"Hm.\n**Verdict:** {'yes' if 'wrong' in text else 'No.'}")

    with serving(judging) as judge:
        judge.answer = lambda body: (200, judging(body)[1] | {"usage": None})
        settings = [
            "conditions=trace_as_state,trace_append",
            "curve=false",
            "traces.count=1",
            "repeats=2",
        ]
        settings += ["judge.name=j", f"judge.endpoint={judge.url}"]
        assert run(*settings, records=questions(4)) == 0
        rows = run.results().set_index("layer")
        assert rows.accuracy.to_dict() == {"trace_append": 0.25, "trace_as_state": 0.25}
        assert rows.token_f1.to_dict() == {"trace_append": 0.5, "trace_as_state": 0.75}
        assert set(rows.unjudged) == {2} and set(rows["flags"]) == {"unjudged"}
        assert [layout(prompt_of(body)) for body in judge.seen] == ["q"] * 5
        assert not re.search("(?i)trace|thought", json.dumps(judge.seen))
        judge.answer = completion("Perhaps.", usage=None)
        assert run(*settings, "judge.name=weak", records=questions(4)) == 2
        assert "never ended a reply with a verdict" in capsys.readouterr().err


def test_a_folder_that_cannot_be_made_is_refused_before_anything_is_paid_for(run, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted" / "disk")
    assert run(f"cache={tmp_path}/link/cache", records=questions(1)) == 2
    assert not run.server.seen


def test_a_prompt_that_cannot_fit_is_refused_before_any_is_sent(run, capsys):
    records = questions(2, lambda i: f"DOC{i} " + "x" * 2000 * i)
    assert run("model.context=1000", "max_tokens=10", records=records) == 2
    assert re.search(r"line 2, as \[x, q, x, q\]: .* never cut", capsys.readouterr().err)
    assert not run.server.seen


@pytest.mark.parametrize(
    ("settings", "records", "message"),
    [
        ("conditions=frist", None, "did you mean 'first'"),
        ("conditions=[]", None, "conditions is empty"),
        ("task=graphwalks", None, "unknown task 'graphwalks'"),
        ("temperature=0", None, "all 3 traces are the same"),
        ("temperature=nan", None, "temperature must be at least 0"),
        ("repeats=0", None, "repeats must be at least 1"),
        ("model.timeout=inf", None, "model.timeout must be at most"),
        ("length=5", None, "raise length"),
        ("length=900 model.context=800", None, "exceeds the 800-token context"),
        ("difficulty.depth=3", None, "would change nothing here; it is for graphwalks_bfs"),
        ("metric=token_f1", None, "unknown multi_key metric"),
        ("metric=judge", questions(1), "needs a judge"),
        ("judge.endpoint=nowhere", questions(1), "judge.endpoint must be a URL"),
        ("model.tokenizer=~nobody-here/x", None, "names no user's home"),
        ("task=needle", questions(1), "task or file, not both"),
        ("length=1", questions(1), "every record .* is longer than length=1"),
        (
            "",
            [*questions(1), {"prompt": "a\nOperation:", "answer_nodes": []}],
            "line 2 is in another",
        ),
        (f"out={__file__}/below", None, "out must be a folder"),
    ],
)
def test_bad_input_is_named_and_costs_nothing(run, capsys, settings, records, message):
    assert run(*settings.split(), records=records) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not run.server.seen


@pytest.mark.slow
def test_a_local_model_runs_and_gives_the_same_replies_again(tiny_model, tmp_path, unpublished):
    settings = [f"model.name={tiny_model}", "task=needle", "length=200", "problems=2"]
    settings += ["max_tokens=4", "conditions=first,trace_as_state", "curve=false"]
    logs = []
    for out in (tmp_path / "one", tmp_path / "two"):
        assert main(["trace-as-state", f"out={out}", *settings]) == 0
        logs += [path.read_text() for path in (out / "replies").iterdir()]
    assert logs[0] == logs[1]
    assert len(set(json.loads(logs[0].splitlines()[0])["traces"])) == 3
    assert load_results(out).trace_source.dropna().tolist() == ["notes"]

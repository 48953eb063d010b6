"""`memarch evaluate`, against a server whose answers are known."""

import json
import re

import pytest

import memarch
from memarch.cli import main
from tests.text.servers import completion, serving
from tests.text.test_trace_command import prompt_of, questions, write

pytest.importorskip("httpx")

JARGON = r"(?i)trace(?!back)|condition|\[x, q\]|first.pass"


def answering(body):
    """Of every four records it gets one right, or all if it is the model called big."""
    number = int(re.search(r"ASK(\d+)", prompt_of(body))[1])
    right = body["model"] == "big" or number % 4 == 0
    finish = "length" if number == 1 and not right else "stop"
    return completion(f"gold{number}" if right else "wrong", finish, usage=(300, 5))


@pytest.fixture
def run(tmp_path):
    with serving(answering) as server:

        def run(records, *settings):
            given = [write(tmp_path / "dev.jsonl", records), f"out={run.out}", "model.name=m"]
            return main(["evaluate", *given, f"model.endpoint={server.url}", *settings])

        run.server, run.out = server, tmp_path / "out"
        yield run


def test_each_set_gets_its_score_and_nothing_speaks_of_another_command(run, capsys):
    records = [r | {"dataset": "few" if i >= 100 else "many"} for i, r in enumerate(questions(102))]
    assert run(records) == 0
    printed = "".join(capsys.readouterr())
    # The 2.5% point of 100 draws at a quarter is 17.
    assert re.search(r"dev/many +100 +token_f1 +0.250 \[0.170, 0.3\d+\] +1 cut off", printed)
    assert re.search(r"dev/few +2 +token_f1 +0.500 .* none", printed)
    assert "1 replies reached their limit (max_tokens, here up to 4096)" in printed
    assert {(b["max_tokens"], b["temperature"]) for b in run.server.seen} == {(4096, 0)}
    assert len(run.server.seen) == 102
    replies = [*run.out.glob("replies/*")]
    lines = [json.loads(line) for path in replies for line in path.read_text().splitlines()]
    assert sum(line["replies"][0]["token_f1"] for line in lines) == 26
    files = [*replies, *run.out.glob("jobs/*"), run.out / "results.csv", run.out / "tables.tex"]
    assert main(["evaluate", "--help"]) == 0
    for text in (printed, capsys.readouterr().out, *(path.read_text() for path in files)):
        assert not re.search(JARGON, text)


def test_a_stopped_run_pays_only_for_the_rest_and_a_finished_one_for_nothing(
    run, unpublished, capsys
):
    run.server.script = [answering] * 3 + [(500, "down")]
    settings = "model.concurrency=1", "model.retries=0"
    assert [run(questions(5), *settings) for _ in range(3)] == [1, 0, 0]
    assert len(run.server.seen) == 5 + 1
    printed = capsys.readouterr()
    assert "already done" in printed.err and printed.out.count("0.400 [") == 2


def test_models_on_one_file_can_be_compared(run, unpublished):
    assert run(questions(12), "-m", "hydra/launcher=basic", "model.name=org/m,big") == 0
    (row,) = memarch.compare(run.out, "big", "m").itertuples()
    assert row.difference == 0.75 and row.verdict.startswith("big is better")


def test_the_limit_yields_to_the_context_the_benchmark_and_the_user(run, unpublished):
    def limits(records, *settings):
        run.server.seen.clear()
        assert run(records, *settings) == 0
        return sorted(body["max_tokens"] for body in run.server.seen)

    records = questions(2, lambda i: "x" * 8000 * i + ".")
    run.server.answer = completion("gold0", "length", usage=None)
    assert limits(records, "model.context=3200") == [1024, 2048]
    assert limits(records, "max_tokens=9") == [9, 9]
    longbench = {"context": "DOC", "input": "ASK0", "answers": ["gold0"], "dataset": "hotpotqa"}
    longbench |= {"length": 1, "language": "en", "all_classes": None, "_id": "a"}
    assert limits([longbench]) == [32]
    row = memarch.load_results(run.out).set_index("task").loc["dev/hotpotqa"]
    assert (row.accuracy, row.cut_off, row.at_limit, row.limit) == (1, 0, 1, 32)


def test_a_record_that_cannot_fit_is_refused_and_then_left_out_aloud(run, unpublished, capsys):
    records = questions(3, lambda i: "x" * 8000 * (i == 1) + ".")
    assert run(records, "model.context=1000") == 2
    error = capsys.readouterr().err
    assert re.search(r"line 2: .* never cut.* length=N", error) and not re.search(JARGON, error)
    assert not run.server.seen
    assert run(records, "model.context=1000", "length=500") == 0
    assert memarch.load_results(run.out).queries.tolist() == [2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.name=m", "file=... is required"),
        ("model.name=m file=null", "file=... is required"),
        ("file=dev.jsonl", "model.name=... is required"),
        ("file=dev.jsonl model.name=m curve=true", "curve does not apply to memarch evaluate"),
    ],
)
def test_what_is_missing_or_foreign_is_named(capsys, settings, message):
    assert main(["evaluate", *settings.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_local_model_is_scored(tiny_model, tmp_path, unpublished):
    file, out = write(tmp_path / "dev.jsonl", questions(3)), tmp_path / "out"
    assert main(["evaluate", file, f"model.name={tiny_model}", "max_tokens=3", f"out={out}"]) == 0
    table = memarch.load_results(out)
    assert table[["layer", "queries", "completion_tokens"]].values.tolist() == [["tiny-chat", 3, 3]]


def test_a_result_without_a_temperature_is_not_recorded_as_greedy(run):
    assert run(questions(2)) == run(questions(2), "model.send_temperature=false") == 0
    assert [body.get("temperature") for body in run.server.seen] == [0, 0, None, None]
    labels = memarch.load_results(run.out).protocol
    assert sorted("temperature=unsent" in label for label in labels) == [False, True]


def test_the_rows_are_called_models_and_no_more_seeds_are_advised(run, capsys):
    assert run(questions(12)) == run(questions(12), "model.name=big") == 0
    assert main(["compare", str(run.out), "big", "m"]) == 0
    printed = capsys.readouterr().out
    assert re.search("rank +model +score", printed) and "layer" not in printed
    assert "model & score" in (run.out / "tables.tex").read_text()
    page = (run.out / "report.html").read_text("utf-8")
    assert "2 models were tested" in page
    assert "sweep seed" not in printed and "on more seeds" not in page


def test_two_records_show_no_lead(run, unpublished):
    records = questions(4)[2:]
    assert run(records) == run(records, "model.name=big") == 0
    (row,) = memarch.compare(run.out, "big", "m").itertuples()
    assert row.difference == 1 and row.verdict.startswith("no clear difference")


def test_models_whose_names_end_alike_are_told_apart(run, unpublished):
    assert run(questions(2), "model.name=a/final") == run(questions(2), "model.name=b/final") == 0
    assert re.search("model=[ab]/final@", memarch.compare(run.out, "final", "final").layer_b[0])

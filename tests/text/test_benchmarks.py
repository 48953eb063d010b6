"""Each benchmark's rule, worked by hand on made-up records with its fields."""

import sys
from pathlib import Path

import pytest

from memarch import load_results
from memarch.cli import main
from memarch.digests import fingerprint
from memarch.errors import UsageError
from memarch.text.models import Reply
from memarch.text.problems import grade, measures
from tests.text.servers import completion, serving
from tests.text.test_formats import read, score

CLASSES = ["City", "Country", "Other", "Other place"]
OPTIONS = ["mill", "barn", "shed", "pond"]
LISTED = "".join(f"\n ({letter}) {text}" for letter, text in zip("ABCD", OPTIONS, strict=True))


def longbench(name, answer):
    record = {"input": "ASK", "context": "DOC", "answers": ["zzz 0", answer], "dataset": name}
    return record | {"all_classes": CLASSES, "language": "en", "length": 1}


def infinitebench(answer, options=()):
    return {"id": 0, "context": "DOC", "input": "ASK", "answer": answer, "options": list(options)}


def scrolls(answer, question="ASK"):
    return {"id": "1", "pid": "1_0", "input": f"{question}\n\nDOC", "output": answer}


def zeroscrolls(answer, question="ASK"):
    return scrolls(answer) | {"input": f"DOC\n\n{question}\n\nAnswer:", "query_start_index": 5}


def scored(tmp_path, name, record, reply):
    """The reply is cut off, as a base model's always is."""
    (problem,) = read(tmp_path, record, name=name)
    assert "DOC" in problem.context and "DOC" not in problem.question
    return pytest.approx(score(problem, reply, "length"), abs=1e-6)


@pytest.mark.parametrize(
    ("names", "answer", "reply", "expected"),
    [
        ("narrativeqa qasper multifieldqa_en", "the old mill", "A mill.\nOr barn", 0.4),
        ("hotpotqa hotpotqa_e 2wikimqa musique", "1.5", "15", 1),
        ("triviaqa", "Oslo", "\nOslo\nPassage:\nMore", 1),
        ("trec lsht", "City", "Type: City\nQuestion: Which Country?", 1),
        ("trec", "City", "City or Country", 0.5),
        ("trec", "City", "city", 0),
        ("trec", "Other place", "Other place", 1),
        ("trec", "Other", "Other place", 0.5),
        ("passage_count", "12", "12 of 30, so 12", 2 / 3),
        ("passage_retrieval_en", "Paragraph 7", "Paragraph 17 or 7", 0.5),
        ("passage_retrieval_zh", "段落7", "段落7", 1),
        ("lcc repobench-p", "  x = 1", "\n```python\n# set x\n  x = 2\ny = 3", 0.86),
        ("lcc", "  x = 1", "x = 1", 0.83),
        ("gov_report multi_news qmsum", "a b c d", "a a c\nx", 4 / 7),
        ("samsum", "a b c d", "a a c\nx", 2 / 3),
        ("qmsum", "a b", "...", 0),
    ],
)
def test_longbench(tmp_path, names, answer, reply, expected):
    for name in names.split():
        assert scored(tmp_path, "any", longbench(name, answer), reply) == expected


def test_a_longbench_set_names_its_task_once_and_keeps_its_limit(tmp_path):
    (trec,) = read(tmp_path, longbench("trec", "City"), name="trec")
    (code,) = read(tmp_path, longbench("lcc", "x") | {"input": "", "all_classes": None})
    assert (trec.task, trec.max_tokens, code.task) == ("trec", 64, "set/lcc")
    assert trec.question.endswith("ASK")


@pytest.mark.parametrize(
    ("names", "answer", "reply", "expected"),
    [
        ("passkey number_string", ["714"], "It is 714, not 9.", 1),
        ("passkey", "714", "Of 2 keys, 714.", 0),
        ("kv_retrieval", "ab-12", 'The value is "ab-12".', 1),
        ("kv_retrieval", "ab-12", "ab-123", 0),
        ("longbook_qa_eng", ["old mill"], "The mill.", 2 / 3),
        ("longbook_qa_chn", ["北京大学"], "北京。", 2 / 3),
        ("longbook_sum_eng", ["a b\nc d"], "c d\na b", 1),
        ("longdialogue_qa_eng", ["ANN", "BO"], "It is Ann.", 1),
        ("longdialogue_qa_eng", ["ANN", "BO"], "Bo", 0),
        ("math_find", 88, "88, then 87", 1),
        ("math_find", [88], "88.5", 0),
        ("code_run", -3, "5 - 8, so it is: `-3`.", 1),
        ("code_run", -3, "3", 0),
    ],
)
def test_infinitebench(tmp_path, names, answer, reply, expected):
    for name in names.split():
        assert scored(tmp_path, name, infinitebench(answer), reply) == expected


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("longbook_choice_eng", infinitebench(["barn"], OPTIONS)),
        ("code_debug", infinitebench(["barn", "B"], OPTIONS)),
        ("renamed", infinitebench(["barn"], OPTIONS)),
        ("quality/validation", scrolls("barn", f"ASK\n{LISTED}\n")),
        ("quality/validation", zeroscrolls("barn", f"ASK\n{LISTED}")),
        ("renamed", zeroscrolls("B", f"ASK\n{LISTED}")),
    ],
)
def test_options_reach_the_prompt_and_are_graded_as_a_choice(tmp_path, name, record):
    (problem,) = read(tmp_path, record, name=name)
    assert problem.question.count("(B) barn\n") == problem.question.count("ASK") == 1
    replies = ("(B) barn", "B", "barn", "(A) mill")
    assert [score(problem, reply) for reply in replies] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("names", "record", "reply", "expected"),
    [
        ("qasper narrative_qa", scrolls("Zoë Li"), "Zoe Li.", 0.5),
        ("qasper narrative_qa musique", zeroscrolls("Zoë Li"), "Zoe Li.", 1),
        ("contract_nli", scrolls("Not mentioned"), "not mentioned.", 1),
        ("contract_nli", scrolls("Not mentioned"), "mentioned", 0),
        ("qmsum gov_report summ_screen_fd", scrolls("a b c d"), "A a, c", 4 / 7),
        ("qmsum gov_report summ_screen_fd squality", zeroscrolls("a b c d"), "A a, c", 4 / 7),
        ("space_digest", zeroscrolls("60%"), "Of 50 reviews, 80.0%", 0.25),
        ("space_digest", zeroscrolls("60%"), "60", 0),
        ("book_sum_sort", zeroscrolls("2, 1, 3"), "Order: 2, 3, 1.", 2 / 3),
        ("book_sum_sort", zeroscrolls("2, 1, 3"), "2, 1", 0),
    ],
)
def test_scrolls_and_zeroscrolls(tmp_path, names, record, reply, expected):
    for name in names.split():
        assert scored(tmp_path, f"{name}/validation", record, reply) == expected


def test_scrolls_merges_references_and_zeroscrolls_keeps_its_prompt(tmp_path):
    records = scrolls("a b c"), scrolls("x"), scrolls("y") | {"id": "2"}
    one, two = read(tmp_path, *records, name="qmsum/validation")
    assert (one.task, one.answers, two.answers) == ("qmsum", ("a b c", "x"), ("y",))
    scores = grade(one.grader, Reply("c a b", "", "stop", 0, 0), one.answers).scores
    assert scores == pytest.approx({"rouge_l": 2 / 3, "rouge_1": 1, "rouge_2": 0.5})
    assert read(tmp_path, zeroscrolls("x"), name="musique")[0].text == zeroscrolls("x")["input"]


@pytest.mark.parametrize(
    ("name", "question", "target", "reply", "expected"),
    [
        ("qa1/4k", "Where is Al?", "garden", "Al is in the Garden. Bo is in the office.", 1),
        ("qa1/4k", "Where is Al?", "garden", "The garden or the office", 0),
        ("qa1/4k", "Where is Al?", "garden", "The garden by the park", 1),
        ("4k/qa14-00000", "Where was Al?", "office", "The office by the park", 0),
        ("qa3/4k", "Where before the office?", "garden", "Before the office, the garden", 1),
        ("qa5/0k", "Who gave the milk?", "Fred", "Fred gave the milk", 1),
        ("qa8/0k", "What has Al?", "milk,apple", "apple and milk", 1),
        ("qa8/0k", "What has Al?", "milk,apple", "milk", 0),
        ("qa19/0k", "How to go?", "n,e", "n,e", 1),
        ("renamed", "Where is Al?", "garden", "In the garden.", 1),
    ],
)
def test_babilong(tmp_path, name, question, target, reply, expected):
    record = {"input": "DOC", "question": question, "target": target}
    assert scored(tmp_path, name, record, reply) == expected
    assert read(tmp_path, record, name=name)[0].task == name


@pytest.mark.parametrize(
    ("name", "record", "message"),
    [
        ("any", longbench("dureader", "x"), "LongBench's dureader is not read: .*jieba"),
        ("any", longbench("vcsum", "x"), "LongBench's vcsum is not read"),
        ("any", longbench("multifieldqa_zh", "x"), "LongBench's multifieldqa_zh is not read"),
        ("any", longbench("hotpot_mixup", "x"), "'hotpot_mixup' is none of them"),
        ("any", longbench("trec", "x") | {"all_classes": None}, "all_classes is missing"),
        ("math_calc", infinitebench([1, 2]), "InfiniteBench's math_calc is not read"),
        ("renamed", infinitebench("714"), "InfiniteBench's fields.* name the file .*passkey"),
        ("code_debug", infinitebench("f"), "options is an empty list"),
        ("renamed", scrolls("x"), "SCROLLS's fields.* name the file"),
        ("renamed", zeroscrolls("x"), "ZeroSCROLLS's fields.* name the file"),
        ("qasper/test", zeroscrolls(None), "output is missing or null"),
        ("space_digest", zeroscrolls("most"), "cannot read the answer"),
        ("qa1/4k", {"input": "x", "question": "y", "target": "Oslo"}, "no answer of qa1"),
    ],
)
def test_a_set_that_cannot_be_matched_is_refused_by_name(tmp_path, name, record, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, record, name=name)


def test_a_result_of_an_earlier_rule_is_graded_again_from_the_cache(
    tmp_path, monkeypatch, unpublished
):
    read(tmp_path, {"context": "DOC", "question": "ASK", "answer": "5"})
    source, read_bytes = Path(measures.__file__), Path.read_bytes
    with serving(completion("-5", usage=(50, 1))) as server:
        command = ["trace-as-state", "conditions=first", "repeats=1", f"out={tmp_path / 'out'}"]
        command += [f"file={tmp_path / 'files/set.jsonl'}", f"model.endpoint={server.url}"]
        with monkeypatch.context() as earlier:
            rule = b"\nMEANINGFUL = '(?!)'\n"
            earlier.setattr(Path, "read_bytes", lambda p: read_bytes(p) + rule * (p == source))
            earlier.setattr(measures, "MEANINGFUL", "(?!)")
            fingerprint.cache_clear()  # as in another process
            status = main(command)
            fingerprint.cache_clear()
        assert status == 0
        assert load_results(tmp_path / "out").accuracy.tolist() == [1]
        assert main(command) == 0
    assert load_results(tmp_path / "out").accuracy.tolist() == [0]
    assert len(server.seen) == 1


def test_a_missing_metric_is_named_before_any_reply_is_paid_for(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rouge", None)
    with pytest.raises(UsageError, match=r"needs rouge.*pip install"):
        read(tmp_path, longbench("qmsum", "x"))

"""Made-up records with the fields of the published ones."""

import json

import pytest

from memarch.errors import UsageError
from memarch.text.models import Reply
from memarch.text.problems import grade, read_problems

GRAPH = "Example\nOperation:\nParents of y.\n\nEdges:\nab -> cd\n\n\nOperation:\nParents of cd."
TURNS = [
    {"role": "user", "content": "a poem"},
    {"role": "assistant", "content": "Zoë sings"},
    {"role": "user", "content": "Prepend k9 to the first poem."},
]
GRAPHWALKS = {"prompt": GRAPH, "answer_nodes": ["ab"], "problem_type": "parents"}
MRCR = {
    "prompt": json.dumps(TURNS),
    "answer": "k9Zoë sings",
    "random_string_to_prepend": "k9",
    "n_needles": 2,
}
NEEDLE = "Hay.\nWhat is this?\n11 and 22.\nWhat are all the special magic numbers for x?"
RULER = {"index": 0, "input": NEEDLE, "outputs": ["11", "22"], "answer_prefix": " They are"}
PLAIN = {"context": "Zoë lives in Oslo.", "question": "Where?", "answer": "Oslo"}
CHOICES = {f"choice_{letter}": f"town {letter}" for letter in "ABCD"}


def read(tmp_path, *records, name="set"):
    path = tmp_path / "files" / f"{name}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return list(read_problems(path))


def score(problem, text, finish="stop"):
    scores = grade(problem.grader, Reply(text, "", finish, 0, 0), problem.answers).scores
    return scores[problem.grader.metrics[0]]


def test_graphwalks_splits_at_the_last_operation_and_joins_back(tmp_path):
    card = {"prompt": GRAPH, "answer": [], "problem_type": "bfs"}
    problem, empty = read(tmp_path, GRAPHWALKS, card)
    assert (problem.task, empty.task) == ("set/parents", "set/bfs")
    assert problem.question == "Operation:\nParents of cd."
    assert problem.messages == [{"role": "user", "content": GRAPH}]
    assert score(problem, "Final Answer: [ab]") == score(empty, "Final Answer: []") == 1


def test_mrcr_keeps_its_turns(tmp_path):
    for problem in read(tmp_path, MRCR, MRCR | {"prompt": TURNS}):
        assert (problem.messages, problem.task) == (TURNS, "set/2_needles")
        assert problem.question == TURNS[-1]["content"]
        assert (score(problem, "k9Zoë sings"), score(problem, "Zoë sings")) == (1, 0)


def test_ruler_in_its_three_layouts(tmp_path):
    joined = {"input": f"{NEEDLE} They are", "outputs": ["11", "22"]}
    context, question = NEEDLE.rsplit("\n", 1)
    split = {"context": f"{context}\n", "question": question, "answer_prefix": "They are"}
    split |= {"answer": ["11", "22"], "task": "niah_multivalue"}
    for problem in read(tmp_path, RULER, joined, split):
        assert (problem.text, problem.context) == (joined["input"], f"{context}\n")
        assert score(problem, "22") == 0.5


def test_rulers_example_stays_in_the_context_and_its_questions_take_any_answer(tmp_path):
    question = "Question: Find all variables that hold {}."
    tracked = f"A = 1\n{question.format(1)} A\n\nB = 2\n{question.format(2)}"
    asked = "A document.\n\nGive no other words.\n\nQuestion: who?"
    records = ({"input": text, "outputs": ["B", "C"]} for text in (tracked, asked))
    tracking, answering = read(tmp_path, *records)
    assert tracking.question == question.format(2)
    assert (score(tracking, "b"), score(answering, "b")) == (0.5, 1)


def test_a_ruler_task_is_named_by_its_folder_and_a_users_file_by_itself(tmp_path, monkeypatch):
    assert read(tmp_path, RULER, name="niah_single_1/validation")[0].task == "niah_single_1"
    monkeypatch.chdir(tmp_path / "files" / "niah_single_1")
    assert next(read_problems("validation.jsonl")).task == "niah_single_1"
    assert read(tmp_path, PLAIN, name="mine/dev")[0].task == "dev"


@pytest.mark.parametrize(
    "record",
    [
        PLAIN,
        {"input": "Where?", "context": PLAIN["context"], "answers": ["Norway", "Oslo"]},
        {
            "document": {"text": PLAIN["context"], "summary": {"text": "Short."}},
            "question": {"text": "Where?", "tokens": ["Where"]},
            "answers": [{"text": "Norway"}, {"text": "Oslo"}],
        },
        {"context": PLAIN["context"], "question": "Where?", "answers": {"text": ["Oslo"]}},
    ],
    ids=["plain", "renamed", "narrativeqa", "squad"],
)
def test_question_answer_records_give_one_problem(tmp_path, record):
    (problem,) = read(tmp_path, record)
    assert problem.context == PLAIN["context"]
    assert problem.question.startswith("Question: Where?\n")
    assert (score(problem, "oslo."), score(problem, "in Oslo")) == (1, 2 / 3)


@pytest.mark.parametrize("field", ["options", "choices"])
@pytest.mark.parametrize("answer", ["Oslo", "C", "c", "(C) Oslo", ["Oslo", "C"]])
def test_a_users_options_are_shown_and_graded_as_a_choice(tmp_path, field, answer):
    (problem,) = read(tmp_path, PLAIN | {field: ["Rome", "Bern", "Oslo"], "answer": answer})
    assert "(A) Rome\n(B) Bern\n(C) Oslo\n" in problem.question
    assert [score(problem, text) for text in ("C", "oslo.", "B", "D")] == [1, 1, 0, 0]


def test_choices_and_numbers(tmp_path):
    choice, year, zero = read(
        tmp_path,
        PLAIN | CHOICES | {"answer": "A"},
        PLAIN | {"answer": 1984.0},
        PLAIN | {"answer": 0},
    )
    assert "(D) town D" in choice.question
    assert (score(choice, "(A)"), score(choice, "B")) == (1, 0)
    assert (year.answers, zero.answers) == (("1984",), ("0",))


@pytest.mark.parametrize("record", [GRAPHWALKS, MRCR, RULER, PLAIN])
def test_parquet_and_a_windows_array_give_the_same_problem(tmp_path, record):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist([record]), tmp_path / "set.parquet")
    array = json.dumps([record], indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "set.json").write_bytes(array.encode("utf-8-sig"))
    (clean,) = read(tmp_path, record)
    for name in ("set.parquet", "set.json"):
        (other,) = read_problems(tmp_path / name)
        assert (other.messages, other.answers, other.grader) == (
            clean.messages,
            clean.answers,
            clean.grader,
        )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "x", "label": 1}, "the fields 'text', 'label' fit no known format"),
        (PLAIN | {"answer": None}, "the field answers or answer .* is missing or null"),
        (PLAIN | {"context": None}, "the field context or document is missing or null"),
        (GRAPHWALKS | {"answer_nodes": ["AB"]}, "answer_nodes holds 'AB', which is not in"),
        (PLAIN | {"answer": []}, "answer is an empty list"),
        (PLAIN | {"answer": float("nan")}, "answer must be text, not NaN"),
        (PLAIN | {"question": " "}, "question is empty"),
        (PLAIN | {"context": {"a": 1}}, "context must be text"),
        (PLAIN | {"context": "cut \ud83d"}, "context holds half of an escaped character"),
        (PLAIN | CHOICES, "answer must be one option's text or letter, A to D"),
        (PLAIN | {"options": ["Rome", "Oslo"], "answer": 1}, '.* "1" is neither'),
        (PLAIN | {"options": ["B", "A"], "answer": "A"}, '.* "A" is both'),
        (PLAIN | {"options": "Rome|Oslo"}, "a choice needs a list of 2 to 26 options"),
        (PLAIN | {"choice_A": "x", "choice_C": "y"}, "the field choice_B is missing"),
        (PLAIN | {"option_a": "Oslo"}, "the field 'option_a' belongs to a format that is not"),
        (PLAIN | {"all_classes": ["Oslo"]}, "the field 'all_classes' belongs"),
        (PLAIN | {"answer_prefix": "In", "task": "trec"}, "task 'trec' is none of RULER's"),
        (GRAPHWALKS | {"prompt": "a -> b"}, "a GraphWalks prompt needs .* 'Operation:'"),
        (GRAPHWALKS | {"answer_nodes": "['ab' 'cd']"}, "answer_nodes must be a list"),
        (MRCR | {"prompt": "hello"}, "an MRCR prompt is a JSON list"),
        (MRCR | {"prompt": TURNS[:2]}, "the last message of prompt must be the user's"),
        (MRCR | {"prompt": [{"content": "x"}, *TURNS]}, "message 1 of prompt needs a role"),
        (MRCR | {"answer": "Zoë sings"}, "answer does not start with"),
        (RULER | {"input": "Just hay."}, ".* but input has none of its questions"),
        (RULER | {"input": "Sums.\nQuestion: 2 + 2?"}, ".* but input has none of its questions"),
        (RULER | {"input": "Sums.\nQuestion: 1?", "instructions": ["2?"]}, "L-Eval's sets are not"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(tmp_path, record, message):
    with pytest.raises(UsageError, match=rf"set\.jsonl line 2: {message}"):
        read(tmp_path, PLAIN, record)

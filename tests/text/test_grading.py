import unicodedata
from random import Random

import pytest

from memarch.text.models import Reply
from memarch.text.problems import grade
from memarch.text.problems.grading import Choice, FreeText, NodeSet, Prefixed, Substrings
from memarch.text.problems.needles import NUMBER, VARIABLE


def graded(grader, text, references, finish="stop"):
    result = grade(grader, Reply(text, "", finish, 0, 0), references)
    return (*result.scores.values(), result.failure)


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("So.\r\nFinal Answer: [b,a , a]\r\n\n", "ab", (1, 1, None)),
        ("**Final Answer: [a]**", "a", (1, 1, None)),
        ("Final Answer: [a, b, c]", "ad", (0, 0.4, None)),
        ("Final Answer: [c]", "ab", (0, 0, None)),
        ("Final Answer: []", "", (1, 1, None)),
        ("Final Answer: [ ]", "a", (0, 0, None)),
        ("Final Answer: [a]\nFinal Answer: [b]", "b", (1, 1, None)),
        ("Final Answer: [a]\nHope that helps.", "a", (0, 0, "malformed")),
        ("Final Answer: [a]. No other node points to it.", "a", (1, 1, None)),
        ("**Final Answer:** [a]", "a", (1, 1, None)),
        ("Final Answer: [a] or [b]", "a", (0, 0, None)),
        ("Final Answer: a", "a", (0, 0, "malformed")),
        ("There are none.", "", (0, 0, "malformed")),
    ],
)
def test_graphwalks(text, gold, expected):
    assert graded(NodeSet(), text, list(gold)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Xy1abcd", (1, 1, None)),
        ("Xy1bcde", (0.75, 0, None)),  # the example in difflib's manual
        ("Xy1 abcd", (8 / 9, 0, None)),
        ("Xy1", (0, 0, None)),
        (" Xy1abcd", (0, 0, "malformed")),
        ("abcd", (0, 0, "malformed")),
    ],
)
def test_mrcr(text, expected):
    assert graded(Prefixed("Xy1"), text, ["Xy1abcd"]) == expected


def test_ruler_needs_every_reference_except_in_question_answering():
    references = ["ABCDE", "123", "Paris", "x-y"]
    assert graded(Substrings(False), "abcde, 91234 and more", references) == (0.5, None)
    assert graded(Substrings(True), "In paris.", references) == (1, None)
    assert graded(Substrings(True), "In Rome.", references) == (0, None)


def test_needles_are_read_out_of_a_sentence():
    assert graded(NUMBER, "1. It is 12,345.\n2. 67890,11111", ["12345", "67890", "11111"])[0] == 1
    assert graded(NUMBER, "It is 123456.", ["12345"]) == (0, 0, 0, None)
    assert graded(NUMBER, "I cannot say.", ["12345"]) == (0, 0, 0, "malformed")
    assert graded(VARIABLE, "k012 and B300 hold 12345", ["K012", "B300"]) == (1, 1, 1, None)


@pytest.mark.slow
def test_token_f1_and_exact_match_equal_squads():
    squad = pytest.importorskip("transformers.data.metrics.squad_metrics")
    random, pool = (
        Random(0),
        ["The", "a", "cat", "Cat,", "cat's", "35", "-", "theatre", "Zoë", "an"],
    )

    def phrase():
        return " ".join([*random.choices(pool, k=random.randrange(5)), random.choice(pool[2:6])])

    for _ in range(500):
        said, golds = phrase(), [phrase(), phrase()]
        expected = [max(f(g, said) for g in golds) for f in (squad.compute_f1, squad.compute_exact)]
        assert graded(FreeText(), said, golds)[:2] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("said", "gold", "f1"),
    [
        (unicodedata.normalize("NFD", "“Zoë’s”"), "Zoë's", 1),
        ("北京。", "北京大学", 2 / 3),
        ("The cat, the cat!", "a cat sat", 0.5),
        ("the", "A", 0),
        ("a.", "A", 1),
        ("...", "?", 0),
    ],
)
def test_token_f1_by_hand(said, gold, f1):
    assert graded(FreeText(), said, [gold])[0] == f1


@pytest.mark.parametrize(
    "pair",
    [
        *("-5 5", "−5 5", "-$5 $5", "15 1.5", "1,5 15", ".5 5", "-.5 .5", "1/2 12", "3:45 345"),
        *("10-12 1012", "<5 >5", "3.10 3.1", "2.0.1 2.1", "C++ C", "C# C", "A+ A-", "कि का"),
        *("1e-5 1e5", "-€5 €5", "<=5 5", "<=5 >=5", "<-5 -5"),
    ],
)
def test_in_a_users_file_a_mark_that_changes_the_answer_counts(pair):
    one, other = pair.split()
    assert graded(FreeText(), one, [other]) == graded(FreeText(), other, [one]) == (0, 0, None)


@pytest.mark.parametrize(
    "pair",
    ["5. 5", "**-5** −5", "1,000 1000", "5.0 5", "$5 5", "(1.5) 1.5", "10–12 10-12", "B-52 B52"],
)
def test_in_a_users_file_a_mark_that_changes_nothing_is_ignored(pair):
    one, other = pair.split()
    assert graded(FreeText(), one, [other]) == (1, 1, None)


def test_a_space_after_a_comparison_changes_nothing():
    scores = [graded(FreeText(), "< 5", [gold])[1] for gold in ("<5", "> 5", "5")]
    assert scores == [1, 0, 0]


def test_a_right_answer_scores_zero_if_cut_off_or_filtered():
    assert graded(FreeText(), "yes", ["yes"], "length") == (0, 0, "cut_off")
    assert graded(FreeText(), "yes", ["yes"], "filtered") == (0, 0, "filtered")
    assert graded(FreeText(), " \n", ["yes"]) == (0, 0, "malformed")


def test_a_benchmark_that_scores_cut_off_replies_still_counts_those_without_an_answer():
    choice = Choice(scores_cut_off=True)
    assert graded(choice, "B, because the", ["B"], "length") == (1, None)
    assert graded(choice, "Let me see", ["B"], "length") == (0, "cut_off")
    assert graded(choice, "B", ["B"], "filtered") == (0, "filtered")


def test_votes():
    assert NodeSet().vote([*map(frozenset, ["abx", "acy", "bcx", "abz"])]) == {"a", "b"}
    assert FreeText().vote(["Rome", "the Mill", "mill.", "Oslo"]) == "the Mill"
    assert Prefixed("p").vote(["first", "second"]) == "first"
    assert Substrings(False).vote(["it is 11 and 22", "22, 33", "11 or 22"]) == "11 22"

"""No verdict is given, anywhere, that failed replies could have decided."""

import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import memarch
from memarch.cli import main
from memarch.report.latex import latex_tables
from memarch.results.leaderboard import leaderboards
from memarch.results.panels import build_panels
from memarch.results.records import read_records
from memarch.results.scorecard import scorecards
from memarch.results.statistics import paired_over_problems
from memarch.text.problems.grading import Grade
from memarch.text.traces.conditions import Arm
from memarch.text.traces.experiment import Attempt
from memarch.text.traces.summary import _difference, _scores
from tests.text.servers import completion, serving
from tests.text.test_trace_command import command, layout, prompt_of, questions, write

RELEASED = Path(__file__).parents[1] / "fixtures/released_traces"
EXPLAIN = "no verdict: failed replies could explain the difference"
HIDE = "no verdict: failed replies could hide a difference"
GRADES = {"1": Grade({"m": 1.0}), "0": Grade({"m": 0.0}), "?": Grade({"m": 0.0}, None, "cut_off")}


def scores(problems, condition="first"):
    """A text for each problem, with a mark for each grade: right, wrong, or ? for failed."""
    attempts = [Attempt([], [GRADES[mark] for mark in marks], None) for marks in problems]
    return _scores({Arm(condition, 0): attempts}, Arm(condition, 0), "m")


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ("111111111111", "000000001111", "above zero"),
        ("111111111111", "0000000?1111", "above zero"),
        ("111111111111", "0??????01111", EXPLAIN),
        ("0??????01111", "111111111111", EXPLAIN),
        # The leader's own failures only understate its lead.
        ("11111111????", "000000000000", "above zero"),
        ("00000000001?", "111111111111", "below zero"),
        ("??????111111", "000000111111", HIDE),
        ("?10101010101", "101010101010", "includes zero"),
        # Its lead is over the share that failed, but not clearly once those count as right.
        ("1" * 20 + "0" * 80, "0" * 89 + "?" * 11, EXPLAIN),
        ("111", "???", "too few problems"),
    ],
)
def test_a_verdict_stands_only_if_the_failures_cannot_change_it(a, b, verdict):
    assert _difference(scores(a), scores(b))[1] == verdict


def test_the_two_extremes_stand_for_every_way_to_count_the_failures():
    random, withheld = np.random.default_rng(0), set()
    for _ in range(6):
        marks = random.choice([*"0111"], 24)
        marks[12:] = random.choice([*"0001"], 12)
        marks[random.choice(24, 3, replace=False)] = "?"
        sides = set()
        for guesses in itertools.product("01", repeat=3):
            filled = [*map(float, "".join(marks).replace("?", "{}").format(*guesses))]
            sides.add(paired_over_problems(filled[:12], filled[12:]).side)
        in_doubt = _difference(scores(marks[:12]), scores(marks[12:]))[1].startswith("no verdict")
        assert in_doubt == (len(sides) > 1)
        withheld.add(in_doubt)
    assert withheld == {True, False}


@pytest.mark.parametrize(
    ("condition", "marks", "score_least_most"),
    [
        ("first", "10??", [0.25, 0.25, 0.75]),
        ("oracle", "00?", [0, 0, 1]),
        ("oracle", "1??", [1, 1, 1]),
        ("majority", "10?1", [1, 0, 1]),  # the last mark is the vote's
        ("majority", "1101", [1, 1, 1]),
    ],
)
def test_bounds_follow_how_a_condition_combines_its_replies(condition, marks, score_least_most):
    assert scores([marks], condition)[:, 0].tolist() == score_least_most


def test_an_unjudged_answer_casts_doubt_only_on_the_judges_score():
    arm, grade = Arm("first", 0), Grade({"m": 0.5, "judge": 0.0}, "Oslo", "unjudged")
    outcome = {arm: [Attempt([], [grade], None)]}
    assert _scores(outcome, arm, "m")[:, 0].tolist() == [0.5, 0.5, 0.5]
    assert _scores(outcome, arm, "judge")[:, 0].tolist() == [0, 0, 1]


def losing(body):
    """Two conditions lose the same nine problems: one is cut off, and the other is wrong."""
    number, kind = int(re.search(r"ASK(\d+)", prompt_of(body))[1]), layout(prompt_of(body))
    finish = "length" if kind == "Txq" and number < 9 else "stop"
    said = "wrong" if kind == "xqxq" and number < 9 else f"gold{number}"
    return completion(said, finish, (200, 5), reasoning="hm")


def test_the_terminal_the_files_and_compare_all_withhold_it(tmp_path, capsys):
    settings = ["conditions=first,reread,trace_as_state,trace_append", "traces.count=1"]
    with serving(losing) as server:
        assert command(server, tmp_path, write(tmp_path / "s.jsonl", questions(12)), *settings) == 0
    assert re.search(rf"minus trace_append: -0.750 \[.*\], {EXPLAIN}", capsys.readouterr().out)
    table = pd.read_csv(tmp_path / "results.csv").set_index("layer")
    assert table.minus_first_verdict[["reread", "trace_as_state"]].tolist() == [
        "below zero",
        EXPLAIN,
    ]
    assert table.state_lead_verdict["trace_append"] == EXPLAIN and "episode_bounds" not in table
    page = (tmp_path / "report.html").read_text("utf-8")
    assert re.search(rf'\["trace_append",1,0,"-0.750 \[.*?\] {EXPLAIN}', page)
    assert main(["compare", str(tmp_path), "trace_as_state", "trace_append"]) == 0
    assert EXPLAIN in (printed := capsys.readouterr().out) and "better" not in printed
    assert memarch.compare(tmp_path, "reread", "first").verdict[0].startswith("first is better")


def test_released_records_keep_their_labels_and_get_no_unearned_verdict(tmp_path, unpublished):
    out = shutil.copytree(RELEASED, tmp_path / "out")
    labels = {record.job_id: record.columns["variant"] for record in read_records(out)}
    assert memarch.compare(out, "reread", "first").verdict.tolist() == [EXPLAIN]
    ((column,),) = (
        card.columns for card in scorecards(leaderboards(build_panels(read_records(out))))
    )
    assert column.verdict.text.startswith(f"{EXPLAIN}; first leads reread by +0.750")
    boards = leaderboards(build_panels(read_records(out)))
    assert "failed replies leave no verdict between those in bold" in latex_tables(boards)
    with serving(losing) as server:
        file = write(tmp_path / "set.jsonl", questions(12))
        assert command(server, out, file, "conditions=first,reread") == 0
    table = memarch.load_results(out).set_index("job_id")
    assert table.variant[[*labels]].to_dict() == labels
    assert memarch.compare(out, "reread", "first").panel.nunique() == 2

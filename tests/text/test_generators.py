"""Each generator is solved again from its prompt's text alone."""

import re
from collections import Counter

import networkx
import pytest

from memarch.errors import UsageError
from memarch.text.models import Reply
from memarch.text.problems import Difficulty, generate_problems, grade
from memarch.text.problems.generation import TASKS


def words(text):
    return len(text.split())


def solve_needles(problem):
    key = re.search(r"of the (.*)\?", problem.question)[1]
    return ", ".join(re.findall(rf"of the {key} is (\d+)\.", problem.context))


def solve_variables(problem):
    values = {}
    for name, source in re.findall(r"^Set (\w+) to (\w+)\.$", problem.context, re.MULTILINE):
        assert name not in values
        values[name] = source if source.isdigit() else values[source]
    asked = re.search(r"\d+", problem.question)[0]
    return " and ".join(name for name, value in values.items() if value == asked)


def graph_of(problem):
    edges = re.findall(r"^(\w+) -> (\w+)$", problem.context, re.MULTILINE)
    assert len(set(edges)) == len(edges)
    return networkx.DiGraph(edges)


def solve_graph(problem):
    graph, node = graph_of(problem), re.search(r"node (\w+)", problem.question)[1]
    assert not networkx.number_of_selfloops(graph)
    if depth := re.search(r"exactly (\d+)", problem.question):
        nodes = networkx.descendants_at_distance(graph, node, int(depth[1]))
    else:
        nodes = graph.predecessors(node)
    return f"Final Answer: [{', '.join(nodes)}]"


def mrcr_needles(problem):
    form, topic = re.search(r"out (.*) number \d+ about the (\w+)", problem.question).groups()
    texts = [turn["content"] for turn in problem.context]
    return [
        texts[i + 1] for i, text in enumerate(texts) if text == f"Write a {form} about the {topic}."
    ]


def solve_mrcr(problem):
    number, prefix = re.search(r"number (\d+).*Put (\w+) ", problem.question).groups()
    return prefix + mrcr_needles(problem)[int(number) - 1]


SOLVERS = dict.fromkeys(("needle", "multi_key", "multi_value"), solve_needles) | {
    "variable_tracking": solve_variables,
    "graphwalks_bfs": solve_graph,
    "graphwalks_parents": solve_graph,
    "mrcr": solve_mrcr,
}
HARD = Difficulty(keys=9, values=7, hops=5, chains=3, depth=7, degree=5, needles=4)


def scores(problem, text):
    return grade(problem.grader, Reply(text, "", "stop", 0, 0), problem.answers).scores


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("length", "difficulty"), [(130, None), (160, HARD), (1500, HARD)])
def test_a_solver_scores_one_and_another_problems_answer_does_not(task, length, difficulty):
    problems = generate_problems(task, 12, length, words, difficulty=difficulty)
    solutions = [SOLVERS[task](problem) for problem in problems]
    for index, problem in enumerate(problems):
        assert problem.answers
        assert set(scores(problem, solutions[index]).values()) == {1.0}
        assert scores(problem, solutions[index - 1])["exact_match"] == 0
        assert not any(answer in problem.question for answer in problem.answers)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("length", [700, 60_000])
def test_a_problem_fills_its_length_after_a_few_counts(task, length):
    counted = []
    (problem,) = generate_problems(task, 1, length, lambda text: counted.append(1) or len(text))
    assert min(0.99 * length, length - 170) <= len(problem.text) <= length
    assert len(counted) <= 8


@pytest.mark.parametrize("task", TASKS)
def test_the_seed_and_each_setting_decide_the_problems(task):
    def texts(count=3, seed=0, **changed):
        found = generate_problems(
            task, count, 200, words, seed=seed, difficulty=Difficulty(**changed)
        )
        return [problem.text for problem in found]

    assert texts() == texts(4)[:3]
    assert len({*texts(), *texts(seed=1)}) == 6
    for name, value in vars(Difficulty()).items():
        assert (texts(**{name: value + 1}) != texts()) == (name in TASKS[task].settings)


def test_the_settings_count_what_they_name():
    def one(task):
        return generate_problems(task, 1, 3000, words, difficulty=HARD)[0]

    assert len(set(re.findall(r"number of the (.*) is", one("multi_key").context))) == 9
    assert len(one("multi_value").answers) == 7
    assert (len(one("variable_tracking").answers), one("variable_tracking").text.count("Set ")) == (
        6,
        18,
    )
    assert len(set(mrcr_needles(one("mrcr")))) == 4
    graph = graph_of(one("graphwalks_parents"))
    assert graph.number_of_edges() / graph.number_of_nodes() == pytest.approx(5, abs=0.1)


def test_position_does_not_give_the_answer_away():
    keyed = generate_problems("multi_key", 200, 100, words, difficulty=Difficulty(keys=4))
    ranks = Counter(re.findall(r"\d+", p.context).index(p.answers[0]) for p in keyed)
    assert all(30 <= ranks[rank] <= 70 for rank in range(4))
    single = generate_problems("needle", 200, 200, words)
    quarters = Counter(4 * p.context.index(p.answers[0]) // len(p.context) for p in single)
    assert all(25 <= quarters[quarter] <= 75 for quarter in range(4))


def test_naming_every_needle_passes_only_rulers_rule():
    (problem,) = generate_problems("multi_key", 1, 100, words, difficulty=Difficulty(keys=4))
    assert scores(problem, problem.context) == {"exact_match": 0, "set_f1": 0.4, "found": 1}


@pytest.mark.parametrize(
    ("task", "length", "difficulty", "message"),
    [
        ("mrcr", 20, None, r"takes \d+ tokens with no filler; raise length"),
        ("neddle", 200, None, "did you mean 'needle'"),
        ("multi_key", 200, Difficulty(keys=0), "difficulty.keys must be at least 1"),
        ("multi_key", 200, Difficulty(keys=5000), "difficulty.keys must be at most"),
        ("variable_tracking", 200, Difficulty(hops=999, chains=99), "chains × .* at most"),
    ],
)
def test_an_impossible_problem_is_refused(task, length, difficulty, message):
    with pytest.raises(UsageError, match=message):
        generate_problems(task, 1, length, words, difficulty=difficulty)

"""Long-context problems, generated from a seed or read from a file, each with its grader."""

from memarch.text.problems.formats import read_problems
from memarch.text.problems.generation import generate_problems
from memarch.text.problems.grading import grade
from memarch.text.problems.problem import Difficulty

__all__ = ["Difficulty", "generate_problems", "grade", "read_problems"]

"""Needles in filler, after RULER: one, one of several keys, several values, and variable chains."""

import itertools
import string
from random import Random

from memarch.text.problems.grading import Mentions
from memarch.text.problems.problem import Difficulty, Problem
from memarch.text.problems.words import ADJECTIVES, THINGS, sentence

KEYS = [" ".join(pair) for pair in itertools.product(ADJECTIVES, THINGS)]
NUMBERS = range(10_000, 100_000)
# Shorter runs of digits are the numbering of a list; a miscopied number is a wrong answer.
NUMBER = Mentions(r"\d{3,}")
VARIABLE = Mentions(r"\b[A-Z]\d{3}\b")
ROOM = 128
"""Tokens of a reply beside its answers, so that only one that rambles is cut off."""


def single(random: Random, filler: int, difficulty: Difficulty) -> Problem:
    return _keyed(random, filler, keys=1, values=1)


def multi_key(random: Random, filler: int, difficulty: Difficulty) -> Problem:
    return _keyed(random, filler, keys=difficulty.keys, values=1)


def multi_value(random: Random, filler: int, difficulty: Difficulty) -> Problem:
    return _keyed(random, filler, keys=1, values=difficulty.values)


def variable_tracking(random: Random, filler: int, difficulty: Difficulty) -> Problem:
    size, count = difficulty.hops + 1, difficulty.chains
    codes = random.sample(range(26 * 1000), size * count)
    names = [f"{string.ascii_uppercase[code // 1000]}{code % 1000:03}" for code in codes]
    chains = [names[start : start + size] for start in range(0, len(names), size)]
    numbers = random.sample(NUMBERS, count)
    steps = [
        (f"Set {name} to {source}." for name, source in zip(chain, sources, strict=False))
        for chain, number in zip(chains, numbers, strict=True)
        for sources in [[str(number), *chain]]
    ]
    # The chains interleave, and each keeps its order, so a variable is set before it is copied.
    lines = [next(chain) for chain in random.sample(steps * size, size * count)]
    question = f"Which variables end up with the value {numbers[0]}? Name them all, and no others."
    context = "Some lines of this text set variables.\n\n" + _hidden(random, lines, filler)
    return Problem(context, question, tuple(chains[0]), VARIABLE, ROOM + 16 * size)


def _keyed(random: Random, filler: int, keys: int, values: int) -> Problem:
    chosen = random.sample(KEYS, keys)
    numbers = [str(number) for number in random.sample(NUMBERS, keys * values)]
    article = "The" if values == 1 else "One"
    lines = [
        f"{article} ticket number of the {chosen[index // values]} is {number}."
        for index, number in enumerate(numbers)
    ]
    random.shuffle(lines)
    asked = "is the ticket number" if values == 1 else "are all the ticket numbers"
    # Without this request a small model often talks on, and never gives a number.
    request = f"Give the number{'s' * (values > 1)} in one short sentence."
    question = f"What {asked} of the {chosen[0]}? {request}"
    context = "Some lines of this text give ticket numbers.\n\n" + _hidden(random, lines, filler)
    return Problem(context, question, tuple(numbers[:values]), NUMBER, ROOM + 16 * values)


def _hidden(random: Random, needles: list[str], filler: int) -> str:
    """The needles, in their order, at uniformly random depths among `filler` sentences."""
    depths = sorted(random.random() for _ in needles)
    lines = [sentence(random) for _ in range(filler)]
    for depth, needle in reversed([*zip(depths, needles, strict=True)]):
        lines.insert(int(depth * (filler + 1)), needle)
    return "\n".join(lines)

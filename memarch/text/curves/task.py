"""An episode in text: N + I facts, their corrections, Δ filler sentences, then questions."""

import random
from dataclasses import dataclass
from itertools import product

from memarch.errors import UsageError, require_between
from memarch.text.curves.words import ADJECTIVES, ANIMALS, OBJECTS, PLACES, SUBJECTS, VERBS

OPENING = "Remember where each animal lives.\n"
FACT, FILLER = "The {} {} lives in {}.\n", "A {} {} some {}.\n"
MOST_FACTS = len(ADJECTIVES) * len(ANIMALS) // 2
MOST_DELAY = 2**17

Key = tuple[str, str]


@dataclass(frozen=True)
class Question:
    key: Key
    answer: str
    stale: str | None
    """The value that a correction replaced."""
    lookalike: bool
    """Another fact is about the same kind of animal."""


@dataclass(frozen=True)
class Episode:
    context: str
    questions: list[Question]
    values: list[str]
    """What each fact ends with."""


@dataclass
class TextRecall:
    facts: int = 4
    """The base load N."""
    lookalikes: float = 0.5
    """The share of the I further facts whose key differs from a base fact's in one word."""
    corrections: float = 0.125
    """The share of all facts that a later sentence gives a new value."""
    queries: int = 8
    """Questions an episode, or as many as it has facts."""

    def validate(self) -> None:
        require_between(1, MOST_FACTS, **{"task.facts": self.facts, "task.queries": self.queries})
        shares = {"task.lookalikes": self.lookalikes, "task.corrections": self.corrections}
        require_between(0, 1, **shares)

    def check_cell(self, delay: int, interference: int) -> None:
        require_between(0, MOST_DELAY, delay=delay)
        require_between(0, MOST_FACTS - self.facts, interference=interference)
        room = min(self.facts, len(ANIMALS)) * len(ADJECTIVES) // 2 - self.facts
        if round(self.lookalikes * interference) > room:
            raise UsageError(
                f"{self.facts} base facts have at most {room} look-alikes, too few for "
                f"interference={interference}; raise task.facts or lower task.lookalikes"
            )

    def episode(self, seed: int, number: int, delay: int, interference: int) -> Episode:
        """Every delay has the same facts and questions, so a curve's points are paired."""
        rng = random.Random(f"{seed} {number} {interference}")
        keys = self._keys(rng, interference)
        rng.shuffle(keys)
        first = {key: rng.choice(PLACES) for key in keys}
        corrected = {
            key: rng.choice([place for place in PLACES if place != first[key]])
            for key in rng.sample(keys, round(self.corrections * len(keys)))
        }
        values, animals = first | corrected, [animal for _, animal in keys]
        questions = [
            Question(
                key,
                answer=values[key],
                stale=first[key] if key in corrected else None,
                lookalike=animals.count(key[1]) > 1,
            )
            for key in rng.sample(keys, min(self.queries, len(keys)))
        ]
        lines = [FACT.format(*key, place) for key, place in first.items()]
        lines += ["Correction: " + FACT.format(*key, place) for key, place in corrected.items()]
        lines += [FILLER.format(*map(rng.choice, (SUBJECTS, VERBS, OBJECTS))) for _ in range(delay)]
        return Episode(OPENING + "".join(lines), questions, list(values.values()))

    def _keys(self, rng: random.Random, interference: int) -> list[Key]:
        adjectives, animals = (rng.sample(words, len(words)) for words in (ADJECTIVES, ANIMALS))
        count = len(adjectives)
        lookalikes = round(self.lookalikes * interference)
        # Other keys share no word until the words run out.
        keys = [
            (adjectives[i % count], animals[(i + i // count) % len(animals)])
            for i in range(self.facts + interference - lookalikes)
        ]
        taken, fresh = set(keys), adjectives[len(keys) :]
        free = [key for key in product(adjectives, animals[: self.facts]) if key not in taken]
        rng.shuffle(free)
        for _ in range(lookalikes):
            adjective = fresh.pop() if fresh else None
            keys.append(next(key for key in free if adjective in (None, key[0])))
            free.remove(keys[-1])
        return keys

"""The ways of finding entries. They are all that differs between GenMem and its baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from memarch.text.genmem import prompts
from memarch.text.genmem.addresses import Address
from memarch.text.genmem.bank import Bank
from memarch.text.genmem.codebook import Matrix
from memarch.text.genmem.encoders import Embedder
from memarch.text.genmem.search import AddressSearch

Similarity = Callable[[Sequence[str], Sequence[list[str]]], Matrix]
"""[cues, keys]. A key is an entry's text, and any queries that are known to need it."""


@dataclass(frozen=True)
class GeneratedIndex:
    search: AddressSearch
    width: int

    def candidates(self, bank: Bank, cues: Sequence[str], writing: bool) -> list[list[Address]]:
        """Occupied addresses for each cue, the best first."""
        asked = list(map(prompts.write_address if writing else prompts.read_address, cues))
        beams = self.search.beams(asked, bank.space.occupied(bank.entries()), self.width)
        return [list(beam) for beam in beams]

    def confidence(self, bank: Bank, cues: Sequence[str]) -> list[float]:
        """How well each write's cue fits its first candidate. The bank is not empty."""
        best = [found[0] for found in self.candidates(bank, cues, writing=True)]
        return self.search.certainty(list(zip(map(prompts.write_address, cues), best, strict=True)))

    def place(self, bank: Bank, cue: str) -> Address:
        """A free address for a new entry. The bank has one."""
        free = bank.space.free(bank.entries())
        return next(iter(self.search.beams([prompts.write_address(cue)], free, self.width)[0]))


@dataclass(frozen=True)
class ContentIndex:
    """An ordinary store, to which an address is only a stable id."""

    similarity: Similarity
    width: int
    frozen_keys: bool = False
    queries: dict[Address, list[str]] | None = None
    """The labelled queries of each entry. A new entry has the cue that it was inserted for."""

    def candidates(self, bank: Bank, cues: Sequence[str], writing: bool) -> list[list[Address]]:
        ids = list(bank.entries())
        if not ids:
            return [[] for _ in cues]
        best = np.argsort(-self._scores(bank, cues), axis=1, kind="stable")[:, : self.width]
        return [[ids[i] for i in row] for row in best]

    def confidence(self, bank: Bank, cues: Sequence[str]) -> list[float]:
        return self._scores(bank, cues).max(1).tolist()

    def place(self, bank: Bank, cue: str) -> Address:
        held = bank.entries()
        address = next(a for a in product(*map(range, bank.space.levels)) if a not in held)
        if self.queries is not None:
            self.queries[address] = [cue]
        return address

    def _scores(self, bank: Bank, cues: Sequence[str]) -> Matrix:
        texts, queries = (
            bank.first_texts() if self.frozen_keys else bank.entries(),
            self.queries or {},
        )
        return self.similarity(cues, [[text, *queries.get(a, ())] for a, text in texts.items()])


Index = GeneratedIndex | ContentIndex


def embedding_similarity(embed: Embedder) -> Similarity:
    def similarity(cues: Sequence[str], keys: Sequence[list[str]]) -> Matrix:
        starts = np.cumsum([0, *map(len, keys[:-1])])
        sums = np.add.reduceat(embed([text for key in keys for text in key]), starts)
        return embed(cues) @ normalize(sums).T

    return similarity


def tfidf_similarity(cues: Sequence[str], keys: Sequence[list[str]]) -> Matrix:
    vectoriser, vectors = _tfidf(tuple(map(" ".join, keys)))
    return (vectoriser.transform(cues) @ vectors.T).toarray()


@lru_cache(maxsize=1)
def _tfidf(keys: tuple[str, ...]) -> tuple[Any, Any]:
    # The default pattern drops words of one character, such as the 7 of "branch 7".
    vectoriser = TfidfVectorizer(token_pattern=r"\w+")
    return vectoriser, vectoriser.fit_transform(keys)

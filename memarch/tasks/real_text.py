"""Which word follows? Real text brings skewed frequencies, bursts and conflicting successors."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from memarch.errors import UsageError, require_between
from memarch.tasks.base import internal
from memarch.tasks.corpus import SPLITS, Text, indexed, read_words
from memarch.tasks.episode import UNSCORED, Capacity, Cell, Draw, Episode
from memarch.tasks.events import FACT, QUERY, EventTask
from memarch.tasks.ramp import RECIPE, WARM_UP_LOAD, doublings

BIN = 4
"""A cell's value x stands for the whole numbers above x / BIN, up to x."""
FEWEST_PLACES = 16
DICTIONARY_HALF_LIFE = 128
"""In words. No other power of two, nor plain counts, scores higher on the training documents."""


@dataclass(frozen=True, kw_only=True)
class RealText(EventTask):
    """Each event tells one word's successor. The next word is then read, and never written.

    Every episode gives each word a fresh key and a fresh value, so weights can learn nothing about
    the language. A question counts only if its pair of words has occurred in the stream.
    """

    backbone: ClassVar = {"position": "recency"}
    recipe: ClassVar = RECIPE | {"steps": 700, "batch": 32}  # its answers are noisy
    episodes = 256

    facts: int = internal(0)
    file: str | None = None
    """A UTF-8 text file, in place of Python's documentation."""
    words: int = 256
    """In a stream."""
    queries: int = 32
    """Training asks about so many of the words that come next. A scored episode asks about one."""

    def __post_init__(self) -> None:
        self.check_events()
        require_between(2, 2**16, **self.named("words"))
        if not isinstance(self.file, str | None):
            raise UsageError(f"task.file must be the path of a text file, got {self.file!r}")

    def axes(self) -> dict[str, list[Any]]:
        delays = [n for n in (4, 16, 64, 256) if n // BIN < self.words]
        axes = {"delay": delays, "interference": [0, 1, 4, 16]}
        return axes if self == RealText() else self._fillable(axes)

    def _fillable(self, axes: dict[str, list[int]]) -> dict[str, list[int]]:
        """Another text may lack some cells. The values with the most of those go first."""
        while True:
            cells = [dict(zip(axes, point, strict=True)) for point in product(*axes.values())]
            lacking = [cell for cell in cells if len(self._places(cell)) < FEWEST_PLACES]
            shares = {
                (axis, x): sum(cell[axis] == x for cell in lacking) * len(values)
                for axis, values in axes.items()
                for x in values
                if len(values) > 1
            }
            if not lacking or not shares:
                return axes
            axis, x = max(shares, key=shares.__getitem__)
            axes[axis].remove(x)

    def annotations(self, cell: Cell) -> dict[str, float]:
        return {"places": len(self._places(cell))}

    def hardest_cell(self) -> Cell:
        return {"words": self.words}

    def training_cell(self, draw: Draw) -> Cell:
        return {"words": self.words - draw.host.randrange(min(16, self.words // 2))}

    def rungs(self) -> Sequence[EventTask]:
        """Short stretches of text repeat too few pairs to learn from."""
        return [self.warm_up(load) for load in doublings(min(self.words, 4 * WARM_UP_LOAD))]

    def extrapolated(self, cell: Cell) -> bool:
        return False

    def length(self, cell: Cell) -> int:
        return cell.get("words", self.words)

    def data_digest(self) -> str:
        return self._corpus.digest

    def check_cell(self, cell: Cell) -> None:
        self.check_load(self.words + self.queries + 1, self.keys, filler=False)
        if "words" in cell:
            if min(len(self._anchors(split)) for split in SPLITS[:2]) < FEWEST_PLACES:
                raise UsageError(f"{self._source} is too short for streams of {self.words} words")
            return
        require_between(1, BIN * self.words - 1, delay=cell["delay"])
        require_between(0, 2**16, interference=cell["interference"])
        if (found := len(self._places(cell))) < FEWEST_PLACES:
            raise UsageError(
                f"the test part of {self._source} has {found} places for delay={cell['delay']} "
                f"with interference={cell['interference']}, and needs {FEWEST_PLACES}; give a "
                "longer text, or leave delay and interference out, for the cells that it can fill"
            )

    def episode(self, draw: Draw, batch: int, cell: Cell) -> Episode:
        if "words" in cell:
            split = "validation" if draw.labels[0] == "validation" else "train"
            places, told, asked = self._anchors(split), cell["words"], self.queries
        else:
            split, places, told, asked = "test", self._places(cell), self.words, 1
        places, text = _on(places, draw.device), _on(self._text(split).words, draw.device)
        ends = places[draw.integers(len(places), batch, 1)]
        words = _renumbered(text[ends + torch.arange(-told, asked + 1, device=draw.device)])
        keys = self.key_names(draw, batch)(words[:, :-1])
        values = draw.integers(self.values, *words.shape).gather(1, words[:, 1:])
        pairs = words[:, :-1] * words.shape[1] + words[:, 1:]
        was_told = (pairs[:, told:, None] == pairs[:, None, :told]).any(-1)
        return Episode(
            self.events(FACT, keys[:, :told], values[:, :told]),
            self.events(QUERY, keys[:, told:], None),
            values[:, told:].where(was_told, UNSCORED),
            notes={"keys": keys, "values": values[:, :told]},
        )

    def solve(self, episode: Episode) -> Tensor:
        """The best exact dictionary: each value that followed the key votes, the latest most."""
        assert episode.stream is not None and episode.queries is not None
        stream, queries = episode.stream, episode.queries
        same_key = (queries[:, :, None, 1:-1] == stream[:, None, :, 1:-1]).all(-1)
        ages = torch.arange(stream.shape[1], 0, -1, device=stream.device)
        votes = same_key * 0.5 ** (ages.double() / DICTIONARY_HALF_LIFE)
        return (votes @ F.one_hot(stream[..., -1] - self.first_value, self.values).double()).argmax(
            -1
        )

    def controls(self, episode: Episode, capacity: Capacity) -> dict[str, Tensor]:
        told = episode.notes["values"][:, None] == episode.answers[..., None]
        return {
            "dictionary": self.solve(episode) == episode.answers,
            "guess_stored": told.float().mean(-1),
        }

    @property
    def _source(self) -> str:
        return self.file or "the shipped corpus"

    @cached_property
    def _corpus(self) -> "_Corpus":
        return _Corpus(self.file)

    def _text(self, split: str) -> Text:
        return _indexed(self._corpus, split, self.words)

    def _anchors(self, split: str) -> Tensor:
        return _anchors(self._text(split), self.words, self.queries)

    def _places(self, cell: Cell) -> Tensor:
        return _places(self._text("test"), self.words, cell["delay"], cell["interference"])


class _Corpus:
    """Equal if its words are, so that an edited file is indexed again."""

    def __init__(self, file: str | None) -> None:
        self.splits = read_words(file)
        self.digest = hashlib.sha256(b"".join(map(bytes, self.splits.values()))).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Corpus) and self.digest == other.digest


@lru_cache(maxsize=6)
def _indexed(corpus: _Corpus, split: str, context: int) -> Text:
    return indexed(corpus.splits[split], context)


@lru_cache(maxsize=6)
def _anchors(text: Text, words: int, queries: int) -> Tensor:
    """Places to end a training stream at, such that it asks at least one question that counts."""
    place = torch.arange(len(text.since))
    recent = (text.since > 0) & (text.since <= words - min(15, words // 2))
    return place[recent & (place >= words) & (place < len(place) - queries)]


@lru_cache(maxsize=64)
def _places(text: Text, words: int, delay: int, interference: int) -> Tensor:
    place, fewest = torch.arange(len(text.since)), interference // BIN + (interference > 0)
    in_delay = (text.since > delay // BIN) & (text.since <= delay)
    in_rivals = (text.rivals >= fewest) & (text.rivals <= interference)
    return place[in_delay & in_rivals & (place >= words)]


@lru_cache(maxsize=32)
def _on(tensor: Tensor, device: torch.device) -> Tensor:
    """Copied once, since each copy to a GPU waits for the step before it."""
    return tensor.to(device)


def _renumbered(words: Tensor) -> Tensor:
    """Each row's words as 0, 1, 2 and so on, in the order of their old numbers."""
    ordered, order = words.sort(1)
    numbers = F.pad((ordered.diff(dim=1) > 0).cumsum(1), (1, 0))
    return torch.empty_like(words).scatter_(1, order, numbers)

"""A layer's card as plain text, which a record can hold and the report can show."""

import inspect
from collections.abc import Mapping
from typing import Any

from memarch.layers.card import TRUST, Card

TEXTS = ("paper", "trust", "oracle", "size", "state")
LISTS = ("rule", "departures")


def card_of(cls: type) -> dict[str, Any]:
    """Only what the class itself states: its parent's rule, paper and tests are not its own."""
    card: Card = vars(cls).get("card", Card())
    paragraphs = inspect.cleandoc(cls.__doc__ or "").split("\n\n")
    departures = [card.departures] if isinstance(card.departures, str) else card.departures
    return {name: str(getattr(card, name) or "") for name in TEXTS} | {
        "trust": TRUST.get(card.trust or "", ""),
        "rule": [" ".join(paragraph.split()) for paragraph in paragraphs if paragraph],
        "departures": [str(text) for text in departures or ()],
    }


def check_card(card: Mapping[str, Any]) -> None:
    """Raises KeyError or TypeError unless the report can show it."""
    lists = [[card[name] for name in TEXTS], *(card[name] for name in LISTS)]
    if not all(isinstance(own, list) and all(isinstance(t, str) for t in own) for own in lists):
        raise TypeError("its card is not text")

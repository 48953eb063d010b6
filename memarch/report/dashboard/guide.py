"""What the page tells a newcomer about each task, control and layer."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from memarch.layers.card import FORMATS, TRUST
from memarch.layers.registry import BUILT_IN, layer_class
from memarch.results.panels import Panel


class Guide(NamedTuple):
    asks: str
    """It follows "Each", as in "Each reads a stream"."""
    episode: str = ""
    """Events, each with a role after a colon if it has one."""
    question: str = ""
    answer: str = ""
    roles: dict[str, str] = {}  # noqa: RUF012
    axes: dict[str, str] = {}  # noqa: RUF012


GUIDES = {
    "forgetting": Guide(
        "reads a long stream of writes, and is then asked for one key's latest value",
        "P=5 A=3:rival Q=1 A=7:rival A=2:answer R=9:later S=4:later T=6:later",
        "A?",
        "2",
        {
            "answer": "The latest value of A is the answer.",
            "later": "Delay Δ counts the writes after it. Here Δ = 3.",
            "rival": "Interference I counts A's stale values. Here I = 2.",
        },
        {"delay": "later writes", "interference": "stale values"},
    ),
    "recall": Guide(
        "reads distinct facts and then filler, and is asked for one key's value",
        "A=3 B=1 C=8:answer D=5 E=2 F=7 G=4 H=9 J=6:rival ·:later ·:later ·:later",
        "C?",
        "8",
        {
            "answer": "Any of the facts may be asked.",
            "later": "Delay Δ counts the filler after them. Here Δ = 3.",
            "rival": "Interference I counts the facts beyond a base load, eight by default. "
            "Here I = 1.",
        },
        {"delay": "filler after the facts", "interference": "further facts"},
    ),
    "real_text": Guide(
        "reads a text in which every word is relabelled, and is asked which word comes next",
        "the=cat:answer cat=sat:later sat=on:later on=the:later the=mat:rival mat=and:later "
        "and=the:later",
        "the?",
        "cat",
        {
            "answer": "The text goes on with “cat”, as it did once before.",
            "later": "Delay Δ counts the words since then. Here Δ = 7.",
            "rival": "Interference I counts the other words that have followed “the”. Here I = 1. "
            "Even a perfect memory may pick one, so the ceiling is below 1.",
        },
        {"delay": "words since the pair", "interference": "other successors"},
    ),
    "state_tracking": Guide(
        "reads a stream of symbols, and is asked for the product of them all",
        "start 1:answer 0:later 1:answer 1:answer 0:later",
        "odd?",
        "1",
        {
            "answer": "For parity, the product says whether the ones are odd.",
            "later": "Length counts every symbol. Here it is 5. Only lengths beyond those of "
            "training are ranked.",
        },
    ),
    "load": Guide("reads a number of facts, and is asked for them"),
    "age": Guide("is asked for facts that have a given number of later facts behind them"),
    "earlier_later": Guide("is asked for facts that have others before and after them"),
    "persistence": Guide("is asked for facts after its state is carried, reset or rounded"),
    "similar_keys": Guide("is asked for facts whose keys share some of their symbols"),
    "corrections": Guide("reads facts that are overwritten, and is asked for the last values"),
    "edit": Guide("learns a table, has some facts changed, and is asked for both kinds"),
    "chain": Guide("reads links such as “a leads to b”, and is asked where a chain ends"),
    "mqar": Guide("reads key-value pairs, and is then asked for each key once"),
}
TABLE = Guide(
    "learns a fixed table of facts by training or indexing, and is asked for them",
    axes={"interference": "further facts"},
)
CONTROL_MEANINGS = {
    "dictionary": "a plain table of what was written, with nothing to learn",
    "first_facts": "keeps one vector for each fact until the budget is full",
    "guess_stored": "picks any value that the episode holds",
    "no_memory": "the trained model with its writes turned off",
    "chance": "a blind guess",
}


def has_layers(panel: Panel) -> bool:
    """Otherwise its series are a released model's conditions, methods or cache policies."""
    return panel.key.format in FORMATS


def guide_of(panel: Panel) -> Guide:
    task, plain = panel.key.task, Guide(f"is scored on the task {panel.key.task}")
    if not has_layers(panel):
        return plain
    return TABLE if panel.offline and task == "recall" else GUIDES.get(task, plain)


def layer_cards(panels: Iterable[Panel]) -> list[dict[str, Any]]:
    """Of the built-in layers. A plug-in's card is not in its records."""
    names = {series.layer for panel in panels if has_layers(panel) for series in panel.series}
    cards = []
    for name in sorted(names & BUILT_IN.keys()):
        cls = layer_class(name)
        card = cls.card
        paragraphs = (inspect.getdoc(cls) or "").split("\n\n")
        cards.append(
            {
                "layer": name,
                "rule": [" ".join(paragraph.split()) for paragraph in paragraphs],
                "paper": card.paper,
                "trust": TRUST.get(card.trust or "", ""),
                "oracle": card.oracle,
                "size": card.size,
                "state": card.state,
                "departures": card.departures,
            }
        )
    return cards

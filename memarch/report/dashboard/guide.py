"""What the page tells a newcomer about each task, control and layer."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from memarch.layers.card import FORMATS
from memarch.layers.registry import BUILT_IN, layer_class
from memarch.results.cards import card_of
from memarch.results.panels import Panel
from memarch.results.records import Record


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
MEASURES = {
    "error_stale": "share of answers that are stale values",
    "error_other_key": "share of answers that are another key's",
    "error_neither": "share of answers wrong in another way",
}
DIAGNOSTICS = {
    "write size": "How much one token changes the memory. Each layer has its own unit, so compare "
    "positions, not layers."
}
TERMS = {
    "online": "An online memory is written as the stream passes.",
    "offline": "An offline memory is written by training or indexing.",
    "events": "With events, a position holds a whole key and its value.",
    "tokens": "With tokens, a key and its value take several positions.",
}


def has_layers(panel: Panel) -> bool:
    """Otherwise its series are a released model's conditions, methods or cache policies."""
    return panel.key.format in FORMATS


def noun_of(panel: Panel) -> str:
    return "layer" if has_layers(panel) else "model" if panel.has_models else "method"


def terms_of(panel: Panel) -> str:
    """What the words of its title mean."""
    words = panel.key.update, panel.key.format
    return " ".join(TERMS[word] for word in words if word in TERMS) * has_layers(panel)


def guide_of(panel: Panel) -> Guide:
    task, plain = panel.key.task, Guide(f"is scored on the task {panel.key.task}")
    if not has_layers(panel):
        return plain
    return TABLE if panel.offline and task == "recall" else GUIDES.get(task, plain)


def layer_cards(panels: Iterable[Panel], records: Iterable[Record]) -> list[dict[str, Any]]:
    """A plug-in's is that of its newest record."""
    names = {series.layer for panel in panels if has_layers(panel) for series in panel.series}
    cards = {name: card_of(layer_class(name)) for name in names & BUILT_IN.keys()}
    cards |= {record.columns["layer"]: record.card for record in records if record.card}
    return [card | {"layer": name} for name, card in sorted(cards.items())]

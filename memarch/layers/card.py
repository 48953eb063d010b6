"""What a layer is, in the terms that listings, the protocol and the docs use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from memarch.errors import unknown

FORMATS = ("events", "tokens")
TRUST = {
    "outside_code": "matches outside code in a test",
    "equations": "follows the paper's equations",
    "stand_in": "a stand-in built from a description",
}
"""How far a layer can be taken for its paper's mechanism, from the most to the least."""


@dataclass(frozen=True, kw_only=True)
class Card:
    """Set as a layer's `card` class attribute. The defaults describe a plain online layer."""

    family: str = "plug-in"
    form: Literal["implicit", "explicit"] = "implicit"
    update: Literal["online", "offline"] = "online"
    """An online memory is written by the stream; an offline one by training or an index build."""
    horizon: Literal["short", "long"] = "short"
    paper: str = ""
    size: str = ""
    """What `size` means."""
    size_buys: Literal["storage", "reads"] = "storage"
    state: str = ""
    """The numbers held, as a formula for readers. Results use measured bytes."""
    trust: Literal["outside_code", "equations", "stand_in"] | None = None
    """One of `TRUST`. Outside code must compute what sets the layer apart, not a common part.

    Reports mark a stand-in. A subclass of the layer does not inherit this.
    """
    oracle: str = ""
    """The independent implementation that the tests compare with."""
    departures: Sequence[str] = ()
    cost: str = ""
    """Why a job takes over four times as long as `gated_deltanet`'s on a CPU, if it does."""
    formats: Sequence[str] = FORMATS
    """The formats that give the mechanism its signal; other pairings are `not_applicable`."""
    shapes: Sequence[Mapping[str, Any]] = ()
    """Other ways to spend a budget, as constructor options, for the shape search."""

    def __post_init__(self) -> None:
        for field, values, allowed in (
            ("form", [self.form], ("implicit", "explicit")),
            ("update", [self.update], ("online", "offline")),
            ("horizon", [self.horizon], ("short", "long")),
            ("size_buys", [self.size_buys], ("storage", "reads")),
            ("trust", [] if self.trust is None else [self.trust], tuple(TRUST)),
            ("format", self.formats, FORMATS),
        ):
            for value in values:
                if value not in allowed:
                    raise unknown(f"card {field}", value, allowed)

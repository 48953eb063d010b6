"""The tables of published.toml, and the budget at which each of their models is imitated."""

import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median_high
from typing import Any

from memarch.tasks.scale import USUAL_BUDGET

DATA = tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Model:
    name: str
    score: float
    factors: tuple[int, ...]
    """Of its state. Attention has none."""
    budget: int | None
    assumed: bool

    @property
    def layer(self) -> str:
        return layer_of(self.name)["name"]

    @property
    def state(self) -> float:
        return math.prod(self.factors) if self.factors else math.inf

    @property
    def year(self) -> int:
        return DATA["years"][self.name]


@dataclass(frozen=True)
class Table:
    name: str
    study: str
    measure: str
    source: str
    checked: str
    models: tuple[Model, ...]


def layer_of(model: str) -> dict[str, Any]:
    """Its layer's name and options."""
    return DATA["variants"].get(model, {"name": model})


def budgets(states: dict[str, int]) -> dict[str, int]:
    """The median state gets 4 KiB, and each other one its ratio to that, as a power of two.

    Rounding lets tables share jobs, and errs by at most √2. Of two medians the larger is taken,
    since a state much above 4 KiB outgrows the backbone that all are given.
    """
    median = median_high(states.values())
    doublings = {name: round(math.log2(state / median)) for name, state in states.items()}
    return {name: int(USUAL_BUDGET * 2**count) for name, count in doublings.items()}


def tables() -> list[Table]:
    found = []
    for trained in DATA["models"]:
        factors, assumed = trained["state"], trained.get("assumed", [])
        budget = budgets({name: math.prod(each) for name, each in factors.items()})
        for table in trained["tables"]:
            models = tuple(
                Model(name, fmean(row), (), None, False)
                if name == "attention"
                else Model(name, fmean(row), tuple(factors[name]), budget[name], name in assumed)
                for name, row in table["rows"].items()
            )
            about = table["measure"], table["source"], table["checked"]
            found.append(Table(trained["name"], trained["study"], *about, models))
    return found

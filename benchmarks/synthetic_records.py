"""Made-up records in the real format, for timing and testing what is built from records."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from memarch.results import extras
from memarch.results.records import Record
from memarch.tasks import headlines
from memarch.version import PROTOCOL_VERSION

GRID = {"delay": [0, 4, 16, 64, 256], "interference": [0, 8, 24, 56]}
MAIN_GRIDS: dict[str, dict[str, list[Any]]] = {
    "forgetting": {"delay": [2**n for n in range(11)], "interference": [0, 1, 2, 4, 8]},
    "recall": {
        "delay": [0, 16, 256, 4096, 16384],
        "interference": [2**n - 8 for n in range(3, 12)],
    },
    "real_text": {"delay": [4, 16, 64, 256], "interference": [0, 1, 4, 16]},
    "state_tracking": {"length": [16, 32, 48, 64, 96, 128]},
}
CHANCE, QUERIES = 1 / 64, 32
FAMILIES = ("attention", "recurrent", "gradient", "lookup", "hybrid")


def made_up_record(
    layer: str = "a",
    budget: int | None = 4096,
    seed: int = 0,
    *,
    grid: dict[str, list[Any]] = GRID,
    row: Callable[[dict[str, Any]], dict[str, Any]] = lambda cell: {},
    episodes: int = 128,
    **columns: Any,
) -> Record:
    """`row` overrides the columns of a cell's row. An `accuracy` that it gives is kept exactly."""
    identity = hashlib.sha256(repr((layer, budget, seed, grid, columns)).encode()).hexdigest()[:16]
    random = np.random.default_rng(int(identity, 16))
    skill = int(hashlib.sha256(layer.encode()).hexdigest()[:4], 16) / 2**16
    rows = []
    for values in itertools.product(*grid.values()):
        cell = dict(zip(grid, values, strict=True))
        facts, delay = 8 + cell.get("interference", 0), cell.get("delay", 0)
        held = budget or 512 * (facts + delay)
        kept = 1 - math.exp(-held * (0.3 + skill) / (60 * facts))
        recall = CHANCE + (1 - CHANCE) * kept / (1 + delay / 16 ** (1 + 3 * skill))
        given = row(cell)
        if given.get("status", "ok") != "ok":
            rows.append({**cell, "extrapolated": False, "reason": "made up", **given})
            continue
        scores = random.binomial(QUERIES, recall * random.uniform(0.98, 1), episodes) / QUERIES
        if "accuracy" in given:
            scores[:] = given["accuracy"]
        scored = {
            "extrapolated": False,
            "status": "ok",
            "reason": "",
            "flags": "",
            "state_bytes": held,
            "store_bytes": held * 7 // 8 if columns.get("update") == "offline" else 0,
            "train_seconds": round(2 + 9 * (skill * 7 % 1) + held / 4096, 3),
            "accuracy": float(scores.mean()),
            "chance": CHANCE,
            "no_memory": CHANCE,
            "guess_stored": CHANCE + 1 / facts,
            "first_facts": min(1, held / 512 / facts),
            "dictionary": min(1, held / 3 / facts),
            "queries": QUERIES * episodes,
            "episodes": scores.tolist(),
        }
        rows.append(cell | scored | given)
    defaults = {
        "protocol_version": PROTOCOL_VERSION,
        "task": "recall",
        "format": "events",
        "layer": layer,
        "family": FAMILIES[int(skill * 1000) % len(FAMILIES)],
        "update": "online",
        "variant": "default",
        "protocol": "default",
        "budget_bytes": budget,
        "state_dtype": "float32",
        "seed": seed,
        "device": "cpu",
    }
    losses = [[step, 4 / math.sqrt(step)] for step in range(10, 301, 10)]
    return Record(
        job_id=identity,
        config_id=identity,
        training_id=identity,
        code_id="0" * 16,
        config={"layer": {"name": layer}, "task": {"facts": 8}, "budget": budget, "seed": seed},
        columns=defaults | columns,
        axes=list(grid),
        rows=rows,
        trainings=[{"losses": losses, "validation": [[200, 0.7], [300, 0.8]]}],
        finished="2026-01-01T00:00:00+00:00",
        seconds=1.0,
        versions={},
        hardware={"cpu": "made up", "gpu": None},
    )


def main_task_record(task: str, layer: str, budget: int, seed: int) -> Record:
    """With the cells, headline, costs and diagnostics that a job of that task has."""
    talent, cost = np.random.default_rng([*f"{task} {layer}".encode()]).lognormal(0, 0.6, 2)
    random = np.random.default_rng([*f"{task} {layer} {budget} {seed}".encode()])
    reach = talent * random.normal(1, 0.04) * (budget / 16) ** 0.75

    def row(cell: dict[str, Any]) -> dict[str, Any]:
        delay, interference = cell.get("delay", 0), cell.get("interference", 0)
        load = {"recall": 8 + interference, "state_tracking": cell.get("length", 0)}.get(
            task, delay + 4 * interference
        )
        scores = random.binomial(2, CHANCE + (1 - CHANCE) / (1 + (load / reach) ** 2), 128) / 2
        beyond = delay > 256 or cell.get("length", 0) > 32
        return {
            "accuracy": round(float(scores.mean()), 6),
            "episodes": scores.tolist(),
            "queries": 256,
            "extrapolated": beyond,
            "ranked": {"recall": not beyond, "state_tracking": beyond}.get(task, True),
            "parameters": round(cost * budget),
            **{f"{use}_flops": round(5 * cost * budget) for use in ("read", "write")},
            **{f"{use}_seconds": random.uniform(1e-5, 1e-3) for use in ("read", "write")},
            **{f"error_{kind}": random.integers(9) / 256 for kind in ("stale", "neither")},
            **({"stored_facts": load} if task == "recall" else {}),
        }

    record = made_up_record(layer, budget, seed, grid=MAIN_GRIDS[task], row=row, task=task)
    headline = {"recall": headlines.capacity, "forgetting": headlines.half_life}.get(task)
    figures = headline(record.rows) if headline else {}
    sizes = {f"{layer} budget={budget}": enumerate(random.normal(talent, 0.1, 640).round(2))}
    return replace(
        record,
        rows=[row | figures for row in record.rows],
        extras=[extras.chart("Write size", sizes, x="position", y="size")] if cost > 1 else [],
    )


def atlas_sized(layers: int, budgets: int, seeds: int) -> Iterator[Record]:
    """Every main task, for each layer, budget and seed."""
    for task, layer, power, seed in itertools.product(
        MAIN_GRIDS, *map(range, (layers, budgets, seeds))
    ):
        yield main_task_record(task, f"layer_{layer:02}", 1024 * 4**power, seed)

"""Measure whether the protocol is fair to outsiders, tells memories apart, and trains enough.

python -m benchmarks.validity DIR PART...   runs those parts into DIR, resuming
python -m benchmarks.validity DIR           prints the tables of what DIR has
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.stats import norm, spearmanr

import memarch
from benchmarks.shapes import GROWING, bounded_layers
from memarch.layers.registry import layer_class
from memarch.report import figure
from memarch.results.statistics import geometric_over_seeds, over_seeds

SEEDS = [0, 1, 2]
DOZEN = """gated_deltanet deltanet rwkv7 mamba2 mamba gla retnet linear_attention sliding_window knn
ttt_linear head_hybrid""".split()  # noqa: SIM905
FAMILIES = ["sliding_window", "knn", "gated_deltanet", "ttt_linear", "mamba2", "linear_attention"]
BOUNDED = [name for name in bounded_layers() if "events" in layer_class(name).card.formats]
STEPS = {"forgetting": 1000, "real_text": 700}
NO_DELAY = {"delay": [0]}
"""Training does not depend on the grid, and the long delays are a third of a job."""
EIGHT_FACTS = NO_DELAY | {"interference": [0]}
SPELLED = EIGHT_FACTS | {"format": "tokens"}
OUTSIDE = NO_DELAY | {"plugins": [str(Path(__file__).with_name("outsiders.py"))]}

PARTS: dict[str, list[dict[str, Any]]] = {
    "outsiders": [
        {"layer": ["plain_memory", "field_delta"], "seed": SEEDS, "settings": OUTSIDE},
        {"layer": "plain_memory", "seed": SEEDS, "settings": OUTSIDE | {"layer.tied": True}},
        {"layer": "gated_deltanet", "seed": SEEDS, "settings": NO_DELAY | {"layer.size": 27}},
    ],
    "capacity": [
        {"budget": ["1KiB", "4KiB", "16KiB", "64KiB"], "seed": SEEDS, "settings": NO_DELAY}
    ],
    "groups": [
        {
            "task": "state_tracking",
            "seed": SEEDS,
            "settings": {"layer.negative_eigenvalues": negative, "task.group": group},
        }
        for negative, group in [(True, "parity"), (False, "parity"), (True, "s3"), (True, "s5")]
    ],
    "seeds": [
        {"task": "forgetting", "layer": FAMILIES, "seed": SEEDS},
        {"task": "forgetting", "layer": "attention", "budget": None, "seed": SEEDS},
    ],
    "forgetting": [{"task": "forgetting", "layer": BOUNDED}],
    "real_text": [{"task": "real_text", "layer": BOUNDED}],
    "recall": [{"layer": BOUNDED}],
    "eight": [
        {"layer": BOUNDED, "seed": SEEDS[1:], "settings": EIGHT_FACTS},
        {"layer": GROWING, "budget": None, "seed": SEEDS, "settings": EIGHT_FACTS},
        {"layer": ["amor", "gdwm"], "budget": None, "seed": SEEDS, "settings": SPELLED},
        {"layer": "layer_hybrid", "seed": SEEDS, "settings": SPELLED},
        {"layer": "h2o", "budget": "8KiB", "seed": SEEDS, "settings": SPELLED},
    ],
    "tripled": [
        {"task": task, "layer": DOZEN, "settings": {"train.steps": times * steps}}
        for times in (1, 3)
        for task, steps in STEPS.items()
    ],
}


def outer_product_recall(facts: float, width: int, values: int = 64) -> float:
    """Of Σ k vᵀ, with random unit keys and evenly spread codes for the values, both `width` wide.

    The right code scores 1, and each other one its overlap with it. Every other fact adds noise.
    """
    spanned = min(width, values)
    noise = (facts - 1) / (width * spanned)
    overlap = (values - spanned) / (spanned * (values - 1))
    z = np.linspace(-6, 6, 601)
    beats_one = norm.cdf((1 + z * noise**0.5) / (noise + overlap) ** 0.5)
    return float(np.average(beats_one ** (values - 1), weights=norm.pdf(z)))


def outer_product_capacity(width: int, values: int = 64) -> float:
    half = (1 + 1 / values) / 2
    return float(brentq(lambda n: outer_product_recall(n, width, values) - half, 2, 2**20))


def tables(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    tripled = (rows.steps == 3 * rows.task.map(STEPS)).fillna(False)
    ok, usual = rows.status == "ok", rows[~tripled]
    recall = usual[(usual.task == "recall") & ok[~tripled]]
    light = recall[recall.interference.isin([0, 24]) & (recall.seed_count == len(SEEDS))]
    light = light.assign(facts=light.interference + 8).query("budget_bytes == 4096")
    yield "recall by seed", light.pivot_table("accuracy", ["layer", "variant"], ["facts", "seed"])
    yield "capacity", capacities(recall)
    eight = recall.query("delay == 0 and interference == 0 and variant == 'default'")
    eight = eight.fillna({"budget_bytes": 0})
    yield "eight facts", eight.pivot_table("accuracy", ["layer", "budget_bytes"], "seed")

    groups = usual.query("task == 'state_tracking' and status == 'ok'")
    if len(groups):
        names = ["layer", "variant", "seed"]
        yield "state tracking", groups.pivot_table("accuracy", names, "length")

    plain = usual.query("budget_bytes == 4096 and variant == 'default'")
    jobs = plain[plain.layer.isin(BOUNDED)].query("seed == 0 and task != 'state_tracking'")
    status = jobs.status.where(~jobs["flags"].fillna("").str.contains("still"), "still improving")
    outcomes = status.groupby([jobs.task, jobs.layer]).first().rename("status").reset_index()
    yield "training", outcomes.groupby(["task", "status"]).layer.agg(["count", _unless_many])
    at_usual = usual[usual.budget_bytes.fillna(4096) == 4096].query("variant == 'default'")
    yield "forgetting", forgetting(at_usual.query("task == 'forgetting' and status == 'ok'"))

    dozen = rows[ok & rows.layer.isin(DOZEN) & rows.task.isin(list(STEPS))]
    dozen = dozen.query("seed == 0 and budget_bytes == 4096")
    means = dozen.pivot_table("accuracy", "layer", ["task", "steps"])
    yield "tripled", means
    both = {task: means[task].dropna() for task in means.columns.unique(0)}
    orders = {t: (len(m), spearmanr(m)[0]) for t, m in both.items() if m.shape[1] == 2}
    yield "order", pd.DataFrame(orders, ["layers", "Spearman"])


def _unless_many(layers: pd.Series) -> str:
    return " ".join(layers) if len(layers) < 16 else ""


def capacities(recall: pd.DataFrame) -> pd.DataFrame:
    found = {}
    own = recall.query("layer == 'gated_deltanet' and variant == 'default'")
    for budget, rows in own.groupby("budget_bytes"):
        held = geometric_over_seeds(rows.groupby("seed").capacity.first().tolist())
        found[budget] = {
            **held._asdict(),
            "closed form": outer_product_capacity(int(rows["size"].iloc[0])),
            "worst at 128": rows.query("interference == 120").accuracy.min(),
        }
    return pd.DataFrame(found).T


def forgetting(rows: pd.DataFrame) -> pd.DataFrame:
    found = {}
    for layer, own in rows.groupby("layer"):
        seeds = own.groupby("seed").accuracy.mean()
        curve = own.query("interference == 0").groupby("delay").accuracy.mean()
        found[layer] = {
            **over_seeds(seeds.tolist())._asdict(),
            "spread": seeds.max() - seeds.min(),
            "first": curve.iloc[0],
            "least": curve.min(),
            "half-life": own.half_life.mean(),
        }
    return pd.DataFrame(found, dtype=float).T


def draw_capacity(recall: pd.DataFrame, path: Path) -> None:
    own = recall.query("task == 'recall' and layer == 'gated_deltanet' and variant == 'default'")
    with figure.house_style():
        drawn = figure.StyledFigure(figsize=(7, 2.7), layout="constrained")
        curves, growth = drawn.subplots(1, 2)
        for colour, (budget, rows) in zip(
            figure.COLOURS, own.groupby("budget_bytes"), strict=False
        ):
            means = rows.groupby(rows.interference + 8).accuracy.mean()
            curves.plot(means, "o-", color=colour, markersize=3, label=f"{budget // 1024:.0f} KiB")
            loads, width = np.geomspace(8, 2048), int(rows["size"].iloc[0])
            curves.plot(loads, [outer_product_recall(n, width) for n in loads], ":", color=colour)
        curves.set(xscale="log", xlabel="facts", ylabel="recall", title="dotted: the closed form")
        table = capacities(own).astype(float)
        reach = table["mean"] - table.low, table.high - table["mean"]
        growth.errorbar(
            table.index, table["mean"], reach, fmt="ko-", markersize=3, label="measured"
        )
        growth.plot(table["closed form"], "k:", label="closed form")
        growth.set(xscale="log", yscale="log", xlabel="state bytes B", ylabel="capacity, in facts")
        growth.set_xticks(table.index, [f"{size // 1024:.0f} KiB" for size in table.index])
        curves.set_xticks(facts := [8, 32, 128, 512, 2048], map(str, facts))
        growth.set_yticks(held := [32, 128, 512, 2048], map(str, held))
        curves.minorticks_off()
        growth.minorticks_off()
        curves.legend()
        growth.legend()
        path.write_bytes(figure.encoded(drawn))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no part is called {unknown.pop()}")
    for part in arguments.parts:
        for sweep in PARTS[part]:
            memarch.run(**sweep, out=arguments.directory)
    rows = memarch.load_results(arguments.directory)
    rows["seed_count"] = rows.groupby(["task", "layer", "variant"]).seed.transform("nunique")
    for title, table in tables(rows):
        print(f"\n{title}\n{table.round(3).to_string()}")
    if "capacity" in rows:
        draw_capacity(rows, arguments.directory / "capacity.png")


if __name__ == "__main__":
    main()

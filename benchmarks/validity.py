"""Measure whether the protocol is fair to a layer from outside, and trains for long enough.

python -m benchmarks.validity DIR PART...   runs those parts into DIR, resuming, and prints them
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

import memarch

SEEDS = [0, 1, 2]
NO_DELAY = {"delay": [0]}
"""Training does not depend on the grid, and the long delays are a third of a job."""
OUTSIDE = NO_DELAY | {"plugins": [str(Path(__file__).with_name("outsiders.py"))]}
FAMILIES = ["sliding_window", "gated_deltanet", "ttt_linear", "gla", "mamba2", "linear_attention"]


def outsiders(out: Path) -> pd.DataFrame:
    sweeps: list[tuple[list[str], dict[str, Any]]] = [
        (["plain_memory", "field_delta"], OUTSIDE),
        (["plain_memory"], OUTSIDE | {"layer.tied": True}),
        (["gated_deltanet"], NO_DELAY | {"layer.size": 27}),
    ]
    rows = pd.concat(memarch.run(names, seed=SEEDS, settings=own, out=out) for names, own in sweeps)
    light = rows[rows.stored_facts.isin([8, 32])]
    return light.pivot_table("accuracy", ["layer", "variant"], ["stored_facts", "seed"])


def tripled(out: Path) -> pd.DataFrame:
    rows = pd.concat(
        memarch.run(FAMILIES, task="forgetting", settings={"train.steps": steps}, out=out)
        for steps in (1000, 3000)
    )
    return rows.pivot_table("accuracy", "layer", "steps")


PARTS = {"outsiders": outsiders, "tripled": tripled}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    arguments = parser.parse_args()
    for part in arguments.parts:
        print(f"\n{part}\n{PARTS[part](arguments.directory).round(3).to_string()}")


if __name__ == "__main__":
    main()

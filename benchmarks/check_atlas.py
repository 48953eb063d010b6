"""Rerun one row of the atlas, and compare the result with the published one."""

import argparse
import csv
import shlex
import sys
import tempfile
from collections.abc import Mapping

import memarch
from memarch import cli
from memarch.results import atlas
from memarch.results.settings import DEFAULT

TOLERANCE = 10**-atlas.DECIMALS


def overrides(row: Mapping[str, str]) -> list[str]:
    """A row's columns are its whole recipe."""
    return [
        *(f"{key}={row[key]}" for key in ("task", "format", "layer", "seed")),
        f"budget={row['budget_bytes'] or 'none'}",
        *(f"{axis}=[{row[axis]}]" for axis in ("delay", "interference") if row[axis]),
        *row["variant"].removeprefix(DEFAULT).split(),
    ]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_atlas", description=__doc__)
    parser.add_argument("line", type=int, help="of benchmarks/atlas/results.csv; 1 is the header")
    line = parser.parse_args(arguments).line
    with atlas.shipped().open(encoding="utf-8", newline="") as file:
        rows = dict(enumerate(csv.DictReader(file), start=2))
    if (row := rows.get(line)) is None:
        parser.error(f"the rows are on lines 2 to {max(rows)}, not {line}")

    command = ["run", *overrides(row)]
    print(shlex.join(["memarch", *command]), flush=True)
    with tempfile.TemporaryDirectory() as out:
        if code := cli.main([*command, f"out={out}"]):
            return code
        table = memarch.load_results(out)
    axes = [axis for axis in atlas.AXES if row[axis]]
    [again] = [r for r in table.to_dict("records") if all(str(r[a]) == row[a] for a in axes)]
    agrees = again["status"] == row["status"] and (
        row["status"] != "ok" or abs(again["accuracy"] - float(row["accuracy"])) <= TOLERANCE
    )
    found = round(again["accuracy"], atlas.DECIMALS) if again["status"] == "ok" else again["status"]
    verdict = "they agree" if agrees else "they differ"
    if not agrees:
        machine = atlas.machines(atlas.shipped())[int(row["machine"])]
        print(f"The row is from {machine['hardware'].get('cpu')}, with {machine['versions']}.")
    print(f"published {row['accuracy'] or row['status']}, rerun {found}: {verdict}")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

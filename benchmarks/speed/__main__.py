"""Time every backend of every core beside FLA, SDPA and transformers' experts.

On a CPU it takes CPU time on one thread in float32, and contenders take turns. On a GPU it takes
the wall time of a synchronised call in bfloat16. A contender that is wrong, missing or out of time
gets a reason and no time. "× roofline" is the time over the least that the op's arithmetic or
traffic needs, at rates measured in the same run.
"""

import argparse
import sys
import time
from pathlib import Path

import torch

from benchmarks.speed.cases import cases_for
from benchmarks.speed.plot import svg
from benchmarks.speed.report import markdown, setting, with_speedups, write_csv
from benchmarks.speed.schedule import Schedule

BUDGET_SECONDS = {"cpu": 52, "cuda": 450}
"""With start-up and the report, under one minute and under eight."""


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cores = list(dict.fromkeys(case.core.name for case in cases_for(device)))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/speed"), metavar="DIR")
    parser.add_argument("--cores", nargs="+", choices=cores, default=cores)
    parser.add_argument(
        "--seconds", type=int, default=BUDGET_SECONDS[device], help="budget (default %(default)s)"
    )
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error(f"--seconds must be at least 1, got {options.seconds}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as fault:
        parser.error(f"cannot create --out: {fault}")

    schedule = Schedule(device, time.monotonic() + options.seconds)
    rows = with_speedups(schedule.run(options.cores))
    about = setting(device, schedule.peaks)
    table = markdown(rows, about)
    write_csv(options.out / "speed.csv", rows, about)
    (options.out / "speed.md").write_text(table, encoding="utf-8")
    (options.out / "speed.svg").write_text(svg(rows, about), encoding="utf-8")
    print(f"{table}\nWrote speed.csv, speed.md and speed.svg to {options.out}")
    statuses = {row.status for row in rows}
    return int("wrong" in statuses or "ok" not in statuses)


if __name__ == "__main__":
    sys.exit(main())

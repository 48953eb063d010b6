"""Do our small tasks order layers as other people's large models did?

python -m benchmarks.agreement                prints the report from the saved scores
python -m benchmarks.agreement DIR PART...    runs those parts into DIR, resuming
python -m benchmarks.agreement DIR            prints the report of what DIR has

The part `stated` has the predictions, and `crossed` sets our other tasks against the real-text
tables. Default jobs that another sweep has left in DIR are not run again.
"""

import argparse
from pathlib import Path

from benchmarks.agreement import report, scores
from benchmarks.agreement.design import PARTS, SEEDS, Job, jobs_for
from benchmarks.agreement.published import tables
from benchmarks.agreement.scores import SAVED
from memarch.errors import UsageError

ADVICE = "To get them, run: python -m benchmarks.agreement DIR stated crossed --save"


def counted(jobs: list[Job]) -> str:
    plain = sum(job.is_plain for job in jobs)
    return f"{len(SEEDS) * len(jobs)} jobs, of which {len(SEEDS) * plain} are plain default jobs"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--save", action="store_true", help="save DIR's scores, keeping the rest")
    parser.add_argument("--plan", action="store_true", help="print the tables and count the jobs")
    arguments = parser.parse_args()
    if str(arguments.directory) in PARTS and not arguments.directory.exists():
        parser.error(f"give a directory before {arguments.directory}")
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no part is called {unknown.pop()}")
    if arguments.save and not arguments.directory:
        parser.error("--save needs a directory")
    if arguments.plan:
        print(*(report.listing(table, {}) for table in tables()), "", sep="\n\n", end="")
        for name, predictions in {**PARTS, "both": PARTS["stated"] + PARTS["crossed"]}.items():
            print(f"{name}: {counted(jobs_for(predictions))}")
        return
    saved = scores.load(SAVED) if SAVED.exists() else {}
    try:
        if jobs := jobs_for([p for part in arguments.parts for p in PARTS[part]]):
            print(counted(jobs), flush=True)
            scores.run(jobs, arguments.directory)
        found = scores.collect(arguments.directory) if arguments.directory else saved
    except UsageError as error:
        parser.error(str(error))
    if not found:
        parser.exit(1, f"There are no scores in {arguments.directory or SAVED}. {ADVICE}\n")
    if arguments.save:
        scores.save(found := saved | found, SAVED)
    print(*report.sections(found), sep="\n\n")


if __name__ == "__main__":
    main()

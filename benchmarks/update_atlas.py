"""python -m benchmarks.update_atlas DIR: add a run's jobs to the atlas's table."""

import argparse
from pathlib import Path

from memarch.errors import UsageError
from memarch.results.atlas import update_atlas
from memarch.results.records import read_records

TABLE = Path(__file__).parent / "atlas/results.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    records = read_records(parser.parse_args().directory)
    for record in records:
        if record.status == "failed" or "train.lr" in record.columns["variant"]:
            parser.error(f"{record.columns['layer']} failed, or ran at a rate of its own")
    try:
        update_atlas(TABLE, records)
    except UsageError as refusal:
        parser.error(str(refusal))


if __name__ == "__main__":
    main()

"""The one number that a search may optimise. No test episode's score enters it."""

from collections.abc import Iterable
from statistics import fmean

from memarch.results.records import Record


def validation_accuracy(records: Iterable[Record]) -> float | None:
    """The mean over jobs of the last one measured. A cell with no score counts as 0.

    So a job that diverged or does not fit is the worst, and never NaN. None if a job has scores
    but trained nothing, as for a released model.
    """
    accuracies = []
    for record in records:
        curves = [own["validation"] for own in record.trainings if not own.get("diverged")]
        last = [curve[-1][1] for curve in curves if curve]
        scored = fmean(row["status"] == "ok" for row in record.rows)
        if scored and not last:
            return None
        accuracies.append(scored and scored * fmean(last))
    return fmean(accuracies) if accuracies else None

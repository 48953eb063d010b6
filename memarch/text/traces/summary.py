"""One cell's attempts as numbers: scores, failures, tokens and paired differences."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memarch.results import extras
from memarch.results.failures import BOUNDS, doubt
from memarch.results.statistics import (
    FEW_PROBLEMS,
    Estimate,
    over_problems,
    paired_over_problems,
    verdict,
)
from memarch.text.problems.grading import FAILURES
from memarch.text.rows import estimate_columns, scored_row
from memarch.text.traces.asking import usage
from memarch.text.traces.cells import JUDGE
from memarch.text.traces.conditions import FIRST, SELECTIONS, STATE, Arm
from memarch.text.traces.experiment import UNJUDGED, Attempt, Outcome

MINUS_FIRST, STATE_LEAD = f"Each condition minus {FIRST}", f"{STATE} minus each condition"
DIFFERENCES = (
    "Paired over the same problems. The intervals are not adjusted for the number of comparisons. "
    "A verdict must hold with the failed replies counted for the difference, and against it."
)
CAPTIONS = {
    "Scores": "Repeats are averaged within a problem. The 95% intervals resample the problems.",
    "Failures": "Failed replies score zero and stay in the mean. At limit: reached max_tokens.",
    "Tokens": "The mean cost of one answer, reasoning included.",
    "Traces": "Notes stand in for reasoning that the model does not show. Missing traces were "
    "empty or filtered; capped ones exceeded traces.chars; cut-off ones are still used.",
    **dict.fromkeys((MINUS_FIRST, STATE_LEAD), DIFFERENCES),
}


@dataclass
class Summary:
    """One arm in one cell."""

    row: dict[str, Any]
    tables: dict[str, dict[str, Any]]
    """By title, its line in each table of report.html."""

    def add(self, title: str, columns: dict[str, Any]) -> None:
        self.row |= columns
        self.tables[title] = self.tables.get(title, {}) | columns

    def shown(self, place: dict[str, Any]) -> tuple[dict[str, Any], list[extras.Extra]]:
        """Its row, and its lines, which start with `place`. The report merges them by title."""
        tables = []
        for title, own in self.tables.items():
            headings = [key.replace("_", " ") for key in place | own]
            line = [*(place | own).values()]
            tables.append(extras.table(title, headings, [line], text=CAPTIONS[title]))
        return self.row, tables


def summarise(outcome: Outcome, arm: Arm, metrics: list[str]) -> Summary:
    attempts = outcome[arm]
    scores, *bounds = _scores(outcome, arm, metrics[0]).tolist()
    estimates = {name: over_problems(_scores(outcome, arm, name)[0].tolist()) for name in metrics}
    shown = {"problems": len(scores)} | {name: own.text() for name, own in estimates.items()}
    summary = Summary(scored_row(scores, metric=metrics[0]), {"Scores": shown})
    for name, estimate in {"accuracy": estimates[metrics[0]], **estimates}.items():
        summary.row |= estimate_columns(name, estimate)

    replies = [reply for attempt in attempts for reply in attempt.replies]
    counts = Counter(g.failure for own in attempts for g in own.grades[: len(own.replies)])
    failures = {kind: counts[kind] for kind in (*FAILURES, *[UNJUDGED] * (JUDGE in metrics))}
    at_limit = sum(reply.finish == "length" for reply in replies)
    summary.add("Failures", {"replies": len(replies), **failures, "at_limit": at_limit})
    flags = ["mostly_failed"] * (2 * sum(failures.values()) > len(replies))
    summary.row["flags"] = " ".join(flags + [UNJUDGED] * bool(counts[UNJUDGED]))
    if any(failures.values()):
        summary.row[BOUNDS] = bounds

    # Repeats only measure what one answer costs, but a vote needs every one of its samples.
    answers = len(attempts if arm.condition in SELECTIONS else replies)
    summary.add("Tokens", _mean(usage(replies), answers))
    return summary


def summarise_condition(outcome: Outcome, arm: Arm, metrics: list[str], chars: int) -> Summary:
    """With its differences from the other conditions, and what it took from the first pass."""
    summary, attempts = summarise(outcome, arm, metrics), outcome[arm]
    state = Arm(STATE, arm.n or max(other.n for other in outcome))
    pairs = {
        ("minus_first", MINUS_FIRST): (arm, Arm(FIRST, 0)),
        ("state_lead", STATE_LEAD): (state, arm),
    }
    for (name, title), (a, b) in pairs.items():
        if a != b and a in outcome and b in outcome:
            found = {
                m: _difference(_scores(outcome, a, m), _scores(outcome, b, m)) for m in metrics
            }
            summary.tables[title] = {m: f"{d.text('+')} {said}" for m, (d, said) in found.items()}
            difference, said = found[metrics[0]]
            summary.row |= estimate_columns(name, difference) | {f"{name}_verdict": said}

    given = [attempt.given for attempt in attempts if attempt.given]
    source = usage(reply for traces in given for reply in traces.spent_on(arm.n))
    summary.add("Tokens", _mean(source, len(attempts), "source_"))
    calls = source["calls"] / len(attempts) + (arm.n if arm.condition in SELECTIONS else 1)
    total = sum(summary.tables["Tokens"].values())
    summary.add("Tokens", {"all_tokens": round(total, 2), "calls": round(calls, 2)})
    if given and given[0].source != "answers":
        used = [(t.replies[i], text) for t in given for i, text in t.texts(arm.n).items()]
        counts = {
            "trace_source": given[0].source,
            "traces_missing": arm.n * len(given) - len(used),
            "traces_capped": sum(len(text) > chars for _, text in used),
            "traces_cut_off": sum(reply.finish == "length" for reply, _ in used),
        }
        summary.add("Traces", counts)
    return summary


def _scores(outcome: Outcome, arm: Arm, metric: str) -> NDArray[np.float64]:
    """`[3, problems]`: the scores, then the least and the most that failed replies allow."""
    harmless = (None,) if metric == JUDGE else (None, UNJUDGED)

    def of(attempt: Attempt) -> NDArray[np.float64]:
        scores = np.array([own.scores[metric] for own in attempt.grades])
        failed = np.array([own.failure not in harmless for own in attempt.grades])
        if arm.condition == "majority":  # one abstention can turn the vote either way
            scores, failed = scores[-1:], np.array([failed.any()])
        three = np.array([scores, np.where(failed, 0, scores), np.where(failed, 1, scores)])
        return three.max(1) if arm.condition == "oracle" else three.mean(1)

    return np.stack([of(attempt) for attempt in outcome[arm]], axis=1)


def _difference(a: NDArray[np.float64], b: NDArray[np.float64]) -> tuple[Estimate, str]:
    (a_scores, a_low, a_high), (b_scores, b_low, b_high) = a.tolist(), b.tolist()
    scored, in_doubt = paired_over_problems(a_scores, b_scores), ""
    if (a_low, b_low) != (a_high, b_high) and len(a_scores) >= FEW_PROBLEMS:
        least, most = paired_over_problems(a_low, b_high), paired_over_problems(a_high, b_low)
        in_doubt = doubt(scored.side, least.side, most.side)
    return scored, in_doubt or verdict(scored, len(a_scores))


def _mean(spent: Counter[str], answers: int, prefix: str = "") -> dict[str, float]:
    return {f"{prefix}{k}_tokens": round(spent[k] / answers, 2) for k in ("prompt", "completion")}

"""From episodes to a row for each cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from memarch.results.damage import STATUSES
from memarch.text.curves.answers import Answerer, Answers
from memarch.text.curves.prompts import Prompter
from memarch.text.curves.settings import FULL, Policy, Trial
from memarch.text.curves.task import OPENING, Episode
from memarch.text.curves.words import PLACES
from memarch.text.local import LocalModel
from memarch.text.models import PromptTooLong
from memarch.text.rows import scored_row, status_row

WHOLE = Policy(FULL, None)


@dataclass
class Scores:
    rows: list[dict[str, Any]]
    dtype: str = ""
    seconds: float = 0.0


def check_fits(trial: Trial, model: LocalModel) -> None:
    """Refuses a prompt that does not fit, without loading the weights."""
    prompter = Prompter(model)
    for delay, interference in reversed(trial.cells()):
        episodes = trial.episodes_at(delay, interference)
        length = max(prompter.prompt(e.context, e.questions).length for e in episodes)
        if model.context is not None and length > model.context:
            raise PromptTooLong(
                f"delay={delay} with interference={interference} takes {length:,} tokens, beyond "
                f"the {model.context:,}-token context of {model.name}; prompts are never cut"
            )


def score(
    trial: Trial,
    answerer: Answerer,
    policy: Policy,
    companions: Sequence[Policy],
    report: Callable[[float], object],
) -> Scores:
    """`report` is given the share of the episodes that is done."""
    scores, cells, prompter = Scores([]), trial.cells(), Prompter(answerer.model)
    for delay, interference in cells:
        episodes, tokens, blind, found = trial.episodes_at(delay, interference), [], [], []
        for episode in episodes:
            prompt = prompter.prompt(episode.context, episode.questions)
            tokens.append(len(prompt.context))
            found.append(answerer.answers(prompt, policy, companions))
            blind.append(answerer.answers(prompter.prompt(OPENING, episode.questions), WHOLE))
            report((len(scores.rows) + len(found) / trial.episodes) / len(cells))
        # One episode without answers leaves the cell unscored: the others are the shorter ones.
        worst = min([*found, *blind], key=lambda a: (a.status == "ok", STATUSES.index(a.status)))
        row = status_row(worst.status, worst.reason)
        if worst.status == "ok":
            scores.dtype = worst.dtype
            row = _row(episodes, found, blind) | {"tokens": fmean(tokens)}
        scores.rows.append({"delay": delay, "interference": interference} | row)
        scores.seconds += sum(each.seconds for each in found)
    return scores


def _row(
    episodes: Sequence[Episode], found: Sequence[Answers], blind: Sequence[Answers]
) -> dict[str, Any]:
    def shares(given: Sequence[Answers]) -> list[float]:
        return [
            fmean(q.answer == place for q, place in zip(e.questions, a.places, strict=True))
            for e, a in zip(episodes, given, strict=True)
        ]

    asked = [
        (question, place, episode.values)
        for episode, answers in zip(episodes, found, strict=True)
        for question, place in zip(episode.questions, answers.places, strict=True)
    ]
    wrong = [(q, place, values) for q, place, values in asked if place != q.answer]
    stale = sum(place == q.stale for q, place, _ in wrong)
    other = sum(place != q.stale and place in values for q, place, values in wrong)
    slices = {
        "recall_corrected": [place == q.answer for q, place, _ in asked if q.stale],
        "recall_lookalike": [place == q.answer for q, place, _ in asked if q.lookalike],
    }
    return scored_row(
        shares(found),
        queries=len(asked),
        state_bytes=max(answers.bytes for answers in found),
        store_bytes=0,
        full_cache_bytes=max(answers.full_bytes for answers in found),
        facts=len(episodes[0].values),
        chance=1 / len(PLACES),
        no_memory=fmean(shares(blind)),
        guess_stored=fmean(values.count(q.answer) / len(values) for q, _, values in asked),
        error_stale=stale / len(asked),
        error_other_key=other / len(asked),
        error_neither=(len(wrong) - stale - other) / len(asked),
        **{name: fmean(right) for name, right in slices.items() if right},
    )

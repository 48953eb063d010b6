"""The report, from the published tables and our scores alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.agreement.design import (
    AIM,
    CLEAR_GAP,
    CROSSED,
    HEADLINE,
    SEEDS,
    STATED,
    Job,
    Prediction,
    jobs_for,
)
from benchmarks.agreement.published import Model, Table, tables
from benchmarks.agreement.scores import Score, Scores
from benchmarks.agreement.statistics import Array, Bootstrap, Contest, beats
from memarch.results.statistics import Estimate
from memarch.units import format_bytes

Keep = Callable[[Table, Model], bool]
SUBSETS: dict[str, Keep] = {
    "all models": lambda table, model: True,
    "without attention": lambda table, model: model.layer != "attention",
    "without attention, assumed states or second-hand scores": lambda table, model: (
        model.layer != "attention" and not model.assumed and table.checked != "second-hand"
    ),
}
NAIVE: dict[str, Callable[[Model], float]] = {
    "state size": lambda model: min(model.state, 1e15),  # infinity has no weighted mean
    "year": lambda model: model.year,
}


class Scored(NamedTuple):
    """A table, cut to the models that we have every seed of."""

    table: Table
    ours: Array

    def contest(self, naive: Callable[[Model], float] | None = None) -> Contest:
        models = self.table.models
        predicted = np.tile(list(map(naive, models)), (len(SEEDS), 1)) if naive else self.ours
        layers, published = [m.layer for m in models], np.array([m.score for m in models])
        gap = CLEAR_GAP[self.table.measure]
        return Contest(self.table.study, layers, published, gap, predicted)


def seeds_of(scores: Scores, prediction: Prediction, job: Job) -> list[Score]:
    keys = ((job, prediction.figure.__name__, seed) for seed in SEEDS)
    return [scores[key] for key in keys if key in scores]


def scored(scores: Scores, predictions: Sequence[Prediction], keep: Keep) -> list[Scored]:
    found = []
    for prediction in predictions:
        for table in (table for table in tables() if table.measure == prediction.measure):
            ours = {
                model: [score.value for score in seeds]
                for model in table.models
                if len(seeds := seeds_of(scores, prediction, Job.of(prediction, model)))
                == len(SEEDS)
                and keep(table, model)
            }
            if len(ours) > 1:
                cut = replace(table, models=tuple(ours))
                found.append(Scored(cut, np.array(list(ours.values())).T))
    return found


def summary(found: Sequence[Scored]) -> str:
    ours = [each.contest() for each in found]
    bootstrap, rows = Bootstrap(ours), {}
    naive = {name: [each.contest(guess) for each in found] for name, guess in NAIVE.items()}
    for name, contests in {"memarch": ours, **naive}.items():
        rows[name] = {
            "pairs ordered alike": _text(bootstrap.share(contests)),
            "Spearman": _text(bootstrap.spearman(contests)),
            "our lead in pairs": "" if contests is ours else _text(bootstrap.lead(ours, contests)),
        }
    counts = (
        f"{sum(len(contest.pairs) for contest in ours)} clearly separated pairs; "
        f"{len(ours)} tables, {len(bootstrap.studies)} studies, {len(bootstrap.layers)} layers"
    )
    return f"{counts}\n{pd.DataFrame(rows).T.to_string()}"


def misses(found: Sequence[Scored]) -> Iterator[str]:
    for each in found:
        models, means = each.table.models, each.ours.mean(0).round(9)
        for a, b in each.contest().pairs:
            if means[a] <= means[b]:
                better, worse = (
                    f"{m.name} ({format_bytes(m.budget)})" for m in (models[a], models[b])
                )
                agreeing = beats(each.ours[:, a], each.ours[:, b]).sum()
                yield (
                    f"{each.table.name}: {better} over {worse}, {models[a].score:.1f} to "
                    f"{models[b].score:.1f}; ours {means[a]:.3f} to {means[b]:.3f}, "
                    f"right in {agreeing:g} of {len(SEEDS)} seeds"
                )


def listing(table: Table, scores: Scores) -> str:
    rows = {}
    for model in sorted(table.models, key=lambda model: -model.score):
        product = " × ".join(map(str, model.factors))
        product += f" = {model.state:,}" * (len(model.factors) > 1)
        rows[model.name] = {
            "published": f"{model.score:.1f}",
            "state": (product or "grows") + " (assumed)" * model.assumed,
            "budget": format_bytes(model.budget),
        }
        for prediction in (p for p in [*STATED, *CROSSED] if p.measure == table.measure):
            if seeds := seeds_of(scores, prediction, Job.of(prediction, model)):
                values = (f"{s.value:.3f}" + "*" * (s.status != "ok") for s in seeds)
                rows[model.name][prediction.task] = " ".join(values)
    heading = f"{table.name}, {table.measure}\n{table.source}. Checked: {table.checked}."
    return f"{heading}\n{pd.DataFrame(rows).T.fillna('').to_string()}"


def overview(scores: Scores) -> str:
    """In Markdown, for the findings."""
    parts = {
        "All": (HEADLINE, "all models"),
        "Without attention": (HEADLINE, "without attention"),
        **{f"{p.measure.capitalize()}, from `{p.task}`": ([p], "all models") for p in HEADLINE},
    }
    lines = [
        "| Tables | Pairs | Ordered alike | Spearman | Pairs by state size | By year |",
        "|---" * 6 + "|",
    ]
    for name, (predictions, subset) in parts.items():
        found = scored(scores, predictions, SUBSETS[subset])
        ours = [each.contest() for each in found]
        bootstrap = Bootstrap(ours)
        naive = (
            bootstrap.share([each.contest(guess) for each in found]) for guess in NAIVE.values()
        )
        estimates = bootstrap.share(ours), bootstrap.spearman(ours), *naive
        cells = ("{:.2f} [{:.2f}, {:.2f}]".format(*each) for each in estimates if each)
        pairs = sum(len(contest.pairs) for contest in ours)
        lines.append(f"| {' | '.join([name, str(pairs), *cells])} |")
    return "\n".join(lines)


def sections(scores: Scores) -> Iterator[str]:
    yield f"Intervals are 95%, over layers, studies and seeds. The aim is {AIM:.0%} of pairs."
    for title, predictions in {
        "Headline": HEADLINE,
        **{str(p): [p] for p in STATED + CROSSED},
    }.items():
        role = " [secondary]" if predictions[0] in CROSSED else ""
        yield f"== {title}{role} =="
        seeds = [seeds_of(scores, p, job) for p in predictions for job in jobs_for([p])]
        if lacking := sum(len(SEEDS) - len(own) for own in seeds):
            total = len(SEEDS) * len(seeds)
            yield f"INCOMPLETE: {lacking} of {total} jobs have no score. Their models are left out."
        shown = []
        for subset, keep in SUBSETS.items():
            found = scored(scores, predictions, keep)
            if found and (kept := [each.table for each in found]) not in shown:
                shown.append(kept)
                yield f"{subset}: {summary(found)}"
        if predictions is not HEADLINE and shown:
            wrong = list(misses(scored(scores, predictions, SUBSETS["all models"])))
            yield "\n".join([f"Pairs that we get wrong or tie: {len(wrong)}", *wrong])
    yield "== The tables, with our seeds (* did not learn, and scores chance) =="
    yield from (listing(table, scores) for table in tables())


def _text(estimate: Estimate | None) -> str:
    return estimate.text() if estimate else "no pairs"

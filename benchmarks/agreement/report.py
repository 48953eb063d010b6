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
from memarch.layers.registry import layer_class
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
DELTA_RULES = {"comba", "deltanet", "gated_deltanet", "gated_deltanet2", "kda", "mom", "rwkv7"}
NAIVE: dict[str, Callable[[Model], float]] = {
    "state size": lambda model: min(model.state, 1e15),  # infinity has no weighted mean
    "year": lambda model: model.year,
    # Attention, then delta rules, then the rest. It was chosen after seeing the tables.
    "hindsight": lambda model: 2 if model.layer == "attention" else model.layer in DELTA_RULES,
}
KINSHIP: dict[str, Callable[[str, str], bool]] = {
    "between families": lambda a, b: _family(a) != _family(b),
    "within a family": lambda a, b: _family(a) == _family(b),
}
"""Of the pairs without attention. This split too came after the results."""


class Scored(NamedTuple):
    """A table, cut to the models that we have every seed of."""

    table: Table
    ours: Array
    counts: Callable[[str, str], bool] | None = None

    def contest(self, naive: Callable[[Model], float] | None = None) -> Contest:
        models = self.table.models
        predicted = np.tile(list(map(naive, models)), (len(SEEDS), 1)) if naive else self.ours
        layers, published = [m.layer for m in models], np.array([m.score for m in models])
        gap = CLEAR_GAP[self.table.measure]
        whole = Contest(self.table.study, layers, published, gap, predicted)
        return whole._replace(counts=self.counts) if self.counts else whole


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


def by_kinship(scores: Scores) -> dict[str, list[Scored]]:
    found = scored(scores, HEADLINE, SUBSETS["without attention"])
    return {name: [each._replace(counts=own) for each in found] for name, own in KINSHIP.items()}


def summary(found: Sequence[Scored]) -> str:
    ours = [each.contest() for each in found]
    bootstrap, rows = Bootstrap(ours), {}
    naive = {name: [each.contest(guess) for each in found] for name, guess in NAIVE.items()}
    for name, contests in {"memarch": ours, **naive}.items():
        rows[name] = {
            "pairs ordered alike": _text(bootstrap.share(contests)),
            "Spearman": "" if found[0].counts else _text(bootstrap.spearman(contests)),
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
    everything = SUBSETS["all models"]
    parts = {
        "All": scored(scores, HEADLINE, everything),
        **{
            f"{p.measure.capitalize()}, from `{p.task}`": scored(scores, [p], everything)
            for p in HEADLINE
        },
        "Without attention": scored(scores, HEADLINE, SUBSETS["without attention"]),
        **{f"… {name}": found for name, found in by_kinship(scores).items()},
    }
    lines = [
        "| | Pairs | Ordered alike | Spearman | Pairs by state size | By year | By hindsight |",
        "|---" * 7 + "|",
    ]
    for name, found in parts.items():
        ours = [each.contest() for each in found]
        bootstrap = Bootstrap(ours)
        naive = (
            bootstrap.share([each.contest(guess) for each in found]) for guess in NAIVE.values()
        )
        spearman = None if found[0].counts else bootstrap.spearman(ours)
        estimates = bootstrap.share(ours), spearman, *naive
        cells = ("{:.2f} [{:.2f}, {:.2f}]".format(*each) if each else "" for each in estimates)
        pairs = sum(len(contest.pairs) for contest in ours)
        lines.append(f"| {' | '.join([name, str(pairs), *cells])} |")
    return "\n".join(lines)


def sections(scores: Scores) -> Iterator[str]:
    yield (
        f"Intervals are 95%, over layers, studies and seeds. The aim is {AIM:.0%} of pairs, and a "
        "tie counts half.\nHindsight puts attention first and delta rules second. That rule, and "
        "the split by family, were chosen after seeing the results."
    )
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
        if predictions is HEADLINE:
            for name, found in by_kinship(scores).items():
                yield from [f"without attention, {name}: {summary(found)}"] if found else []
        elif shown:
            wrong = list(misses(scored(scores, predictions, SUBSETS["all models"])))
            yield "\n".join([f"Pairs that we get wrong or tie: {len(wrong)}", *wrong])
    yield "== The tables, with our seeds (* did not learn, and scores chance) =="
    yield from (listing(table, scores) for table in tables())


def _family(layer: str) -> str:
    return layer_class(layer).card.family


def _text(estimate: Estimate | None) -> str:
    return estimate.text() if estimate else "no pairs"

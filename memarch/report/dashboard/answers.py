"""The page's opening, in words: what was measured, who wins, how sure that is, and at what cost."""

from collections.abc import Sequence

from memarch.report.dashboard.guide import guide_of, has_layers, noun_of
from memarch.results.costs import cost_named
from memarch.results.leaderboard import FLAGS, over_problems_text
from memarch.results.pairing import too_few_problems
from memarch.results.panels import grouped, holds_bytes
from memarch.results.scorecard import Column, Score, listed
from memarch.results.statistics import FEW_PROBLEMS
from memarch.units import format_bytes
from memarch.version import PROTOCOL_VERSION

QUOTED_COSTS = ("write_flops", "parameters", "all_tokens")


def answers(column: Column, budgets: Sequence[Column]) -> dict[str, str | list[str]]:
    """`budgets` has the same task at every budget. Each answer opens with its gist."""
    return {
        "kind": column.verdict.kind,
        "headline": _headline(column),
        "measured": _measured(column),
        "wins": _wins(column, budgets),
        "sure": _sure(column),
        "cost": _cost(column),
    }


def _names(scores: Sequence[Score]) -> str:
    return listed([s.series.label + " (a stand-in)" * s.series.stand_in for s in scores])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _in_doubt(column: Column) -> bool:
    return column.verdict.text.startswith("no verdict:")


def _outcome(column: Column) -> str:
    kind, leaders, *_ = column.verdict
    if kind == "none":
        if leaders:
            return f"only {_names(leaders)} is ranked"
        return "nothing beats chance" if column.ranked else "nothing can be ranked"
    if _in_doubt(column):
        return f"failed replies leave no verdict between {_names(leaders)}"
    if kind == "tie":
        return f"{_names(leaders)} tie for first"
    return f"{_names(leaders)} {'wins' if kind == 'clear' else 'scores highest'}"


def _headline(column: Column) -> str:
    held = f" with {format_bytes(column.budget)} of memory" if column.budget else ""
    return f"On the {column.name.partition(', ')[0]} task{held}, {_outcome(column)}"


def _measured(column: Column) -> str:
    panel, noun = column.panel, noun_of(column.panel)
    own = [score for score in column.scores if score.series.budget == column.budget]
    if not own:
        return "Nothing ran on this task at this budget."
    counts = sorted({score.standing.planned_seeds for score in own})
    seeds = f"{counts[0]} to " * (len(counts) > 1) + _counted(counts[-1], "seed")
    free = len(column.scores) - len(own)
    more = f", and {free} with no limit for reference" * bool(free)
    verb = "was" if len(own) == 1 else "were"
    held = f" with at most {format_bytes(column.budget)} of memory" * bool(column.budget)
    if holds_bytes(panel) and not column.budget:
        held = (
            " with no budget, so their bytes are not equal" if len(own) > 1 else " with no budget"
        )
    score = {
        "capacity": "Capacity is the number of facts at which recall is half-way down to chance",
        "recall": "Recall is the share of right answers",
        "score": "The score runs from 0 to 1",
    }[column.measure]
    if not column.by_capacity and len(panel.shared_cells) > 1:
        axes = listed(panel.varied_axes) if panel.varied_axes else "the task"
        score += f", averaged over {len(panel.shared_cells)} cells (settings of {axes})"
        if outside := _outside(column):
            score += f", {outside} of them outside the range seen in training"
    each = "Each, in a small model trained from scratch," if has_layers(panel) else "Each"
    tested = f"{_counted(len(own), noun)} {verb} tested on {seeds}{held}{more}."
    version = panel.key.protocol_version
    older = f" This is protocol {version}, which today's runs cannot be compared with."
    older *= has_layers(panel) and version != PROTOCOL_VERSION
    return f"{tested} {each} {guide_of(panel).asks}. {score}.{older}"


def _outside(column: Column) -> int:
    """How many cells of the mean are outside the training range of every layer that has one."""
    series = [standing.series for standing in column.standings if standing.recall]
    cells = column.panel.shared_cells if series else []
    return sum(all(own.points[cell].extrapolated for own in series) for cell in cells)


def _value(column: Column, score: Score) -> str:
    return score.text.partition(" [")[0] + " facts" * column.by_capacity


def _wins(column: Column, budgets: Sequence[Column]) -> list[str]:
    kind, leaders, _, rival = column.verdict
    said = []
    if not column.ranked:
        said.append(f"No {noun_of(column.panel)} has a whole set of scores here.")
    elif kind == "tie":
        values = dict.fromkeys(_value(column, score) for score in (leaders[0], leaders[-1]))
        span = (" and " if len(leaders) == 2 else " down to ").join(values)
        place = "could each be first" if _in_doubt(column) else "share first place"
        said.append(f"{_names(leaders)} {place}, with {span}.")
    elif leaders:
        said.append(f"{_names(leaders)} scores {_value(column, leaders[0])}.")
    else:
        said.append("None does better than a blind guess.")
    if rival and (rest := [score for score in column.ranked if score not in leaders]):
        said.append(f"The best of the rest is {_names(rest[:1])}, with {_value(column, rest[0])}.")
    others = [other for other in budgets if other is not column and len(other.ranked) > 1]
    for alike in grouped(others, _leaders).values():
        said.append(f"At {listed([format_bytes(c.budget) for c in alike])}, {_outcome(alike[0])}.")
    if free := [s for s in column.scores if s.estimate and s.series.budget != column.budget]:
        best, used = free[0], format_bytes(free[0].standing.bytes)
        said.append(f"With no budget, {_names([best])} reaches {_value(column, best)} in {used}.")
    for score in column.scores:
        if score.estimate and column.reference(score.series) not in ("", "no budget"):
            why = column.reference(score.series)
            said.append(f"{_names([score])}, which {why}, reaches {_value(column, score)}.")
    return said


def _leaders(column: Column) -> tuple[str, frozenset[str]]:
    return column.verdict.kind, frozenset(score.series.label for score in column.verdict.leaders)


def _sure(column: Column) -> list[str]:
    _, leaders, _, rival = column.verdict
    said = _about_lead(column, leaders[0], rival) if rival else ["There is no lead to test."]
    if rival and any(score.text[0] in "<>~" for score in (leaders[0], rival)):
        said.append("A capacity lies off the grid, so that ratio is only a bound.")
    for flag, (_, meaning) in FLAGS.items():
        flagged = [score for score in leaders if flag in score.standing.flags]
        if flagged and flag not in ("extrapolated", "stand_in"):
            said.append(f"Mind the flag on {_names(flagged)}: {meaning.partition(';')[0]}.")
    if unranked := [s for s in column.scores if not (s.rank or column.reference(s.series))]:
        who = (
            _names(unranked)
            if len(unranked) < 3
            else _counted(len(unranked), noun_of(column.panel))
        )
        said.append(f"Scores are missing for {who}, which the ranking leaves out.")
    return said


def _about_lead(column: Column, best: Score, rival: Score) -> list[str]:
    kind = column.verdict.kind
    lead, name = column.lead(best.standing, rival.standing), best.series.label
    if lead.estimate is None:
        return ["Not yet known.", f"{name} and {rival.series.label} share no seed."]
    margin = column.lead_text(lead.estimate).replace("-", "−")
    gap = f"{name} {'over' if column.by_capacity else 'minus'} {rival.series.label} is {margin}"
    zero = "×1" if column.by_capacity else "zero"
    over = f"over {lead.seeds} paired seeds"
    if lead.seeds == 1:
        points = (best.series.points[cell] for cell in column.panel.shared_cells)
        over = over_problems_text(points) or "over one seed's test episodes"
    if lead.doubt:
        return [f"{lead.doubt.capitalize()}.", f"{gap}, with failed replies scored as zero."]
    if kind == "untested":
        interval = f", a 95% interval {over}" * (lead.estimate.low is not None)
        if column.panel.is_from_file:
            return ["It holds for this file and seed.", f"{gap}{interval}."]
        again = "seed=0,1,2" if holds_bytes(column.panel) else "more seeds"
        advice = f"Another run could differ: run them all on {again} to test the lead."
        return ["Not yet known.", f"{gap}{interval}.", advice]
    if kind == "clear":
        rest = ", as does that against each of the rest" * (len(column.ranked) > 2)
        return ["The lead is real.", f"{gap}: the 95% interval {over} excludes {zero}{rest}."]
    if all(column.samples[score.series].at_chance for score in (best, rival)):
        why = ", but both are at chance"
    elif too_few_problems(*(column.samples[score.series] for score in (best, rival))):
        why = f", but {FEW_PROBLEMS} problems are the fewest that can show a difference"
    elif lead.estimate.low is None or lead.estimate.side:
        why = " on the seeds that they share"
    else:
        why = f": the 95% interval {over} includes {zero}"
    pair = f"{name} and {rival.series.label}"
    gist = f"The gap between {pair} may be luck." if lead.estimate.mean else f"{pair} are level."
    return [gist, f"{gap}{why}.", *_about_the_rest(column)]


def _about_the_rest(column: Column) -> list[str]:
    leaders = column.verdict.leaders
    rest = [score for score in column.ranked if score not in leaders]
    leads = [column.lead(a.standing, b.standing) for a in leaders for b in rest]
    if not leads or not all(lead.tested and lead.side > 0 for lead in leads):
        return []
    who = "Both" if len(leaders) == 2 else f"All {len(leaders)}"
    whom = _names(rest) if len(rest) == 1 else f"the other {len(rest)}"
    return [f"{who} are clearly ahead of {whom}."]


def _cost(column: Column) -> list[str]:
    """The first cost that the leaders have is set against the field's."""
    leaders = column.verdict.leaders
    names = [name for name in QUOTED_COSTS if all(name in score.costs for score in leaders)]
    if not leaders or not names:
        return ["No cost was recorded." if leaders else "There is no winner to cost."]
    name, cost = names[0], cost_named(names[0])
    field = sorted((s for s in column.ranked if name in s.costs), key=lambda s: s.costs[name])
    cheapest = min(leaders, key=lambda score: score.costs[name])
    own, label = cheapest.costs[name], cheapest.series.label
    said = [f"{label} takes {cost.text(own)} {cost.title}."]
    if len(leaders) > 1:
        dearest = max(leaders, key=lambda score: score.costs[name])
        if dearest.costs[name] > own:
            most = f"{dearest.series.label} takes {cost.text(dearest.costs[name])}"
            said.append(f"That is the least of those that tie; {most}.")
    if len(field) > len(leaders):
        least, most = (
            f"{cost.text(s.costs[name])} ({s.series.label})" for s in (field[0], field[-1])
        )
        said.append(f"The ranked {noun_of(column.panel)}s take from {least} to {most}.")
    rest = [f"{cost_named(n).text(cheapest.costs[n])} {cost_named(n).title}" for n in names[1:]]
    return [*said, f"{label} has {listed(rest)}."] if rest else said

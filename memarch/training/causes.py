"""Why a layer did not learn: the rung that it reached, the likely causes, and what to try."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from memarch.errors import first_line
from memarch.tasks.base import Task
from memarch.training.generators import keeping_random_state
from memarch.training.ramp import FAIR_TRIAL, MASTERY
from memarch.training.search import Selection
from memarch.training.setup import Setup
from memarch.training.symptoms import (
    AGES,
    RECENT,
    ROUNDING,
    Symptoms,
    measure_symptoms,
    rung_accuracy,
)
from memarch.training.trainer import Training
from memarch.units import format_bytes

FADED = 0.1
VANISHED, EXPLODED = 1e-6, 1e4
SAME_FOR_ALL = 1e-3
"""Each of these limits is far from what any built-in layer measures."""


class Cause(NamedTuple):
    name: str
    message: str


@dataclass
class Diagnosis:
    sentences: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    measured: dict[str, Any] = field(default_factory=dict)
    """As JSON data. A figure that is not finite is None."""


def explain(setup: Setup, task: Task, selection: Selection, device: torch.device) -> Diagnosis:
    """For a run that never climbed, or diverged. It raises nothing, as the job's result is in."""
    best, training = selection.best, selection.best.training
    passed = sum(step < training.step for step in training.reached)
    found = Diagnosis(measured={"rung": passed + 1})
    if training.rungs:
        found.sentences.append(f"It reached rung {passed + 1} of {training.rungs + 1}.")
    try:
        with keeping_random_state(), torch.enable_grad():
            rung = task.rungs()[passed] if passed < training.rungs else task
            trained = None if training.diverged else selection.model
            if trained is not None:
                found.measured["accuracy"] = accuracy = rung_accuracy(trained, rung)
                found.sentences.append(
                    f"There, on streams of {rung.length(rung.hardest_cell())} events, it scores "
                    f"{accuracy:.2f}; chance is {rung.chance():.2f}, and {MASTERY} passes."
                )
            initial = setup.build_model(best.fit.size, best.shape, "torch", training.restarts)
            symptoms = measure_symptoms(initial.to(device), trained, rung)
        found.measured |= {k: None if v == math.inf else v for k, v in asdict(symptoms).items()}
        for name, message in likely_causes(symptoms):
            found.sentences.append(f"{'Also' if found.causes else 'Likely cause'}: {message}")
            found.causes.append(name)
        if not found.causes:
            advice = _general_advice(setup, training)
            found.sentences.append(f"Its writes, reads and gradients show no fault. {advice}")
    except (Exception, SystemExit) as error:
        found.sentences.append(f"The layer could not be measured: {first_line(error)}")
    return found


def likely_causes(found: Symptoms) -> Iterator[Cause]:
    """The gravest first."""
    if found.read_change < ROUNDING:
        yield _unread(found)  # nothing else about its reads can be measured then
    else:
        yield from _bad_gradients(found)
        yield from _bad_reads(found)
    if 2 * (found.history_bytes + found.backbone_bytes) > found.state_bytes:
        yield _convolution(found)


def _unread(found: Symptoms) -> Cause:
    if found.state_change < ROUNDING:
        return Cause(
            "nothing_written",
            "nothing is written: two different streams leave the same state. Return the updated "
            "state from forward, and start any write gate open.",
        )
    return Cause(
        "state_ignored",
        "the output ignores the state: two streams leave different states, yet give the same "
        "reads. Make the output depend on the state passed in, and start any output gate open.",
    )


def _bad_gradients(found: Symptoms) -> Iterator[Cause]:
    oldest, newest = found.oldest_gradient, found.newest_gradient
    if math.inf in (oldest, newest, found.loss_gradient):
        yield Cause(
            "gradients_explode",
            "gradients explode: they are not finite at initialisation. Keep every decay at or "
            "below 1, normalise the keys, and add an epsilon to each root, logarithm and divisor.",
        )
    elif oldest > EXPLODED * newest > 0:
        yield Cause(
            "gradients_explode",
            f"gradients explode: those to a stream's older half are {oldest / newest:.0e} times "
            "those to its newer half, so the recurrence amplifies its state. Keep every decay at "
            "or below 1, normalise the keys, and start recurrent weights smaller.",
        )
    elif found.loss_gradient > EXPLODED:
        yield Cause(
            "gradients_explode",
            f"gradients explode: their norm is {found.loss_gradient:.0e} at initialisation, most "
            f"of it in the parameter {found.steepest_parameter}, so clipping to 1 starves the "
            "others. Rescale that parameter, or normalise what it feeds.",
        )
    elif (largest := max(oldest, newest)) < VANISHED:
        yield Cause(
            "gradients_vanish",
            f"gradients vanish: a read passes {largest:.1g} of its gradient back to the tokens "
            "that were written. Look for detach, no_grad, rounding, a saturated activation or a "
            "tiny scale between the input, the state and the output.",
        )


def _bad_reads(found: Symptoms) -> Iterator[Cause]:
    if found.read_change_on_rung < ROUNDING:
        yield Cause(
            "writes_wait",
            f"writes wait for a chunk to fill: a stream of {found.rung_tokens} tokens changes no "
            "read, though a longer one does. Write the unfinished chunk in consolidate, use "
            "chunks of one token, or set train.ramp=false.",
        )
    # Beside a convolution the older writes can be faint and yet last, so they must fade too.
    older, oldest = found.lasting[RECENT], found.lasting[2 * RECENT]
    if older < FADED and oldest < max(FADED * older, ROUNDING):
        age = next(age for age in AGES if found.lasting[age] < FADED)
        yield Cause(
            "write_fades",
            f"a write fades within a few tokens: at initialisation, all tokens before the last "
            f"{age} make only {found.lasting[age]:.1%} of what a read recalls. Start each decay "
            "so that it keeps nearly everything, as memarch.init.DecayGate does; a window needs "
            "more entries.",
        )
    if found.by_query is not None and found.by_query < SAME_FOR_ALL:
        yield Cause(
            "query_ignored",
            "a read ignores its query: the state adds the same to every output, so no key can "
            "pick out its value. Multiply the state by a query, as in q @ state.",
        )
    shut = found.read_change_trained is not None and found.read_change_trained < ROUNDING
    if shut and found.stuck_at_zero:
        yield Cause(
            "stuck_at_zero",
            "the output never depended on the state: training left parameters at zero "
            f"({', '.join(found.stuck_at_zero)}). A zero gets no gradient through a ReLU, or when "
            "it multiplies another zero; start them away from zero.",
        )
    elif shut:
        yield Cause(
            "state_shut_out",
            "training shut the state out: the output depended on it at first, and no longer does. "
            "Try a lower train.lr, and gates that cannot saturate.",
        )


def _convolution(found: Symptoms) -> Cause:
    history = found.history_bytes + found.backbone_bytes
    advice = (
        "Raise the budget, or remove or narrow the layer's own convolution."
        if found.history_bytes > found.backbone_bytes
        else "Most of that is the backbone's, model.conv; raise the budget."
    )
    return Cause(
        "convolution_eats_budget",
        f"a convolution eats the budget: {format_bytes(history)} of the state's "
        f"{format_bytes(found.state_bytes)} only hold the last few tokens. {advice}",
    )


def _general_advice(setup: Setup, training: Training) -> str:
    if training.diverged:
        return "Try a lower train.lr, and keep every gate and decay bounded as it trains."
    if setup.train.steps < FAIR_TRIAL or training.reached:
        return "It ran out of steps; raise train.steps."
    return (
        "Try memarch.init.query_like_key on its query and key projections, a norm on what it "
        "reads, search=standard for other rates, or more train.steps."
    )

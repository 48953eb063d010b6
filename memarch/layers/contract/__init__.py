"""Testing a layer against the Memory contract."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

from memarch.errors import UsageError, first_line
from memarch.layers import registry
from memarch.layers.base import Memory
from memarch.layers.contract import advice, lengths, rules
from memarch.layers.contract.report import ContractError, Report, Violation
from memarch.layers.contract.subject import Subject
from memarch.layers.contract.surroundings import Surroundings, seeded
from memarch.layers.state import state_tensors

__all__ = ["ContractError", "check", "examine"]

SMALL_SIZE = 8
"""A store of this size fills up and evicts within the test streams."""
SIZES_TRIED = 65
LONGEST = 1024
CONDITIONS = [(dtype, moved) for moved in (True, False) for dtype in (torch.float64, torch.float32)]
"""The sharpest first. Not every valid layer runs in float64, or with any weights at all."""
CANNOT_RUN = ("runs", "interface", "finite")


def check(layer: str | type[Memory] | Memory, /, *, longest: int = LONGEST, **options: Any) -> None:
    """Raise ContractError, listing each failure, if a layer breaks the Memory contract.

    A name or a class takes the options of `build`, and `size` defaults to a small one. An instance
    is copied. `longest` is the length of stream to test, in tokens. What is valid but suspect is a
    UserWarning: a `size` that buys no bytes, a parameter or a state with no gradient, modules in a
    plain list, or a tensor made without a device.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    report = examine(layer, longest=longest, **options)
    for warning in report.warnings:
        warnings.warn(f"{report.layer}: {warning}", stacklevel=2)
    report.raise_for_failures()


def examine(
    layer: str | type[Memory] | Memory, /, *, longest: int = LONGEST, **options: Any
) -> Report:
    """What `check` finds. `longest` never shortens the streams that every rule starts with."""
    if not isinstance(longest, Real) or longest < 0 or longest % 1:
        raise UsageError(f"longest must be a whole number of tokens, got {longest!r}")
    with seeded(0), torch.inference_mode(False), torch.no_grad():
        if isinstance(layer, Memory):
            if options:
                raise UsageError(f"a built layer takes no options, got {', '.join(options)}")
            with Surroundings(layer):  # a closure in the copy still points at the original
                return _examine(type(layer).__name__, lambda: _copied(layer), list, int(longest))
        return _examine_class(layer, {"backend": "torch"} | options, int(longest))


def _examine_class(layer: str | type[Memory], options: dict[str, Any], longest: int) -> Report:
    cls, size = registry.layer_class(layer), options.pop("size", None)
    name = layer if isinstance(layer, str) else cls.__name__

    def build(size: int) -> Memory:
        return registry.build(cls, size=size, **options)

    def accepted_from(least: int) -> int | None:
        for size in range(least, least + SIZES_TRIED):
            with contextlib.suppress(ValueError, AssertionError):
                build(size)
                return size
        return None

    def two_sizes() -> list[Memory]:
        large = small and cls.card.size_buys == "storage" and accepted_from(2 * small)
        return [build(small), build(large)] if small and large else []

    try:
        small = accepted_from(max(SMALL_SIZE, cls.min_size))
        if size is None:
            size = small or registry.default_size(cls)
        build(size)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from error
    except Exception as error:
        fix = "take (d_model, size, ...), and call super().__init__(d_model, size) first"
        return Report(name, [Violation("runs", f"the constructor raised {first_line(error)}", fix)])
    return _examine(name, lambda: build(size), two_sizes, longest)


def _examine(
    name: str, make: Callable[[], Memory], two_sizes: Callable[[], list[Memory]], longest: int
) -> Report:
    report = Report(name)
    try:
        rules.trains(_subject(make()))
        for dtype, moved in CONDITIONS:
            try:
                subject = _subject(_sharpened(make(), moved), dtype)
                report.failures = _broken_rules(subject)
                if not report.failures:
                    report.warnings = list(advice.about_learning(subject))
                    report.warnings += advice.about_placement(subject)
            except Violation as violation:
                report.failures = [violation]
            trouble = [f for f in report.failures if f.rule in CANNOT_RUN]
            if not trouble:
                break
            if moved:
                cause = trouble[0].problem
        if not moved and not trouble:
            report.warnings.append(f"checked only as initialised: with other weights, {cause}")
        if not report.failures and (pair := two_sizes()):
            report.warnings += advice.about_size(*map(_subject, pair))
        if not report.failures and longest > rules.LONG:
            report.warnings += _at_length(subject, make, longest)
    except Violation as violation:
        report.failures.append(violation)
    return report


def _at_length(subject: Subject, make: Callable[[], Memory], longest: int) -> list[str]:
    """Being unable to run that far is only a warning, since shorter streams still score rightly."""
    for build in lambda: subject, lambda: _subject(_sharpened(make(), move_weights=False)):
        try:
            fed = lengths.hold_up_to(build(), longest)
        except Violation as violation:
            if violation.rule not in CANNOT_RUN:
                raise
            cause = violation.problem
        else:
            slow = f"checked only to {fed:,} of {longest:,} tokens: the rest would take too long"
            return [slow] if fed < longest else []
    return [f"not checked to {longest:,} tokens: {cause}"]


def _broken_rules(subject: Subject) -> list[Violation]:
    held: set[rules.Rule] = set()
    failures: dict[str, Violation] = {}
    for rule, needs in rules.RULES.items():
        if held.issuperset(needs):
            try:
                rule(subject)
                held.add(rule)
            except Violation as violation:
                failures.setdefault(violation.rule, violation)
    return list(failures.values())


def _subject(layer: Memory, dtype: torch.dtype = torch.float32) -> Subject:
    device = next((p.device for p in layer.parameters()), torch.device("cpu"))
    if layer.needs_gpu and device.type == "cpu" and torch.cuda.is_available():
        device = torch.device("cuda")
    return Subject(layer, dtype, device)


def _sharpened(layer: Memory, move_weights: bool) -> Memory:
    """Leave a fault nowhere to hide: neither in a rounded state nor behind a zero weight."""
    for module in layer.modules():
        if isinstance(module, Memory):
            module.state_dtype = torch.float32
            if module.backend == "auto":
                module.backend = "torch"
    for weight in layer.parameters() if move_weights else ():
        if not weight.requires_grad or not weight.numel():
            continue
        # Signs and bounds are kept, since a raw decay or a variance means nothing beyond them.
        weight.mul_(torch.empty_like(weight).uniform_(0.8, 1.0))
        if weight.ndim < 2:
            weight.add_(torch.empty_like(weight).uniform_(0.2, 0.5) * (weight.abs() < 1e-3))
        elif weight.abs().max() < 1e-3:
            weight.normal_(std=0.5 * weight[0].numel() ** -0.5)
    return layer


def _copied(layer: Memory) -> Memory:
    if not hasattr(layer, "state_dtype"):
        raise UsageError(
            f"{type(layer).__name__}.__init__ must call super().__init__(d_model, size)"
        )
    # deepcopy refuses a tensor that is part of a graph, such as a statistic kept for logging.
    held = state_tensors([vars(module) for module in layer.modules()])
    return copy.deepcopy(layer, {id(t): t.detach().clone() for t in held if not t.is_leaf})

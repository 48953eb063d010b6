"""Fitting `size` to a byte budget, by measurement."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from torch import nn

from memarch.errors import UsageError
from memarch.layers.base import Memory
from memarch.layers.registry import default_size
from memarch.model.backbone import Backbone
from memarch.tasks.base import Task
from memarch.training.footprint import (
    STRETCH,
    Profile,
    bytes_after,
    hardest_stream,
    held_bytes,
    state_profile,
)
from memarch.training.setup import Setup, Shape
from memarch.units import format_bytes

MAX_SIZE = 2**20
REFUSED_RUN = 64
"""A constructor may refuse this many sizes in a row, for example those not divisible by heads."""
PLATEAU = (2, 4, 8)
"""Bytes have stopped growing only if they stay the same at all these multiples of a size.

One multiple is not enough, because a layer may round its size up.
"""
LONGEST_STREAM = 2**18
"""The most events that are written to fill a store whose bytes cannot be extrapolated."""
OPENING = (64, 127)
"""Where the first tokens of a stream are measured. Most layers' chunks are fullest at the last."""

Measure = Callable[[int], int | None]
"""The bytes at a size, or None if the layer refuses that size."""


class Infeasible(Exception):
    """No size of this layer fits the budget."""


@dataclass(frozen=True)
class Fit:
    size: int
    profile: Profile


class Line(NamedTuple):
    stride: int
    rise: int
    """The bytes that each `stride` of size adds."""


_fits: dict[tuple[type, Task, str], Fit] = {}
forget_fits = _fits.clear


def fit_size(setup: Setup, task: Task, shape: Shape) -> Fit:
    """The largest size whose peak bytes, over the whole training range, fit the budget.

    It is measured on seed 0's model, so that every seed gets the same size.
    """
    setup = replace(setup, seed=0)
    key = (setup.layer, task, repr((setup, shape)))
    if key not in _fits:
        _fits[key] = _measured_fit(setup, task, shape)
    return _fits[key]


def _measured_fit(setup: Setup, task: Task, shape: Shape) -> Fit:
    @cache
    def profile(size: int) -> Profile:
        # A state's size does not depend on the backend, and a named one may need a GPU.
        return state_profile(setup.build_model(size, shape, "auto"), task)

    size = estimate_size(setup, task, shape)
    if setup.budget is None or profile(size).peaks[-1] <= setup.budget:
        return Fit(size, profile(size))

    # The estimate missed a peak. Search again where it lay, and if need be token by token.
    accepts = _acceptance(setup, shape)
    smallest = setup.size or _smallest_size(setup, accepts)
    stream = hardest_stream(setup.build_model(smallest, shape, "torch"), task)
    share = profile(size).place_of_peak() / task.length(task.hardest_cell())
    ends = [max(1, round(share * stream.shape[1]))]
    at_peak = _measure(setup, shape, lambda model: bytes_after(model, stream, ends))
    if _bytes_near(at_peak, size) > setup.budget:
        size = _last_fitting(at_peak, smallest, size, setup.budget)

    def stepped(size: int) -> int | None:
        return None if accepts(size) is None else profile(size).peaks[-1]

    if profile(size).peaks[-1] > setup.budget:
        _require_fit(setup, smallest, stepped)
        size = _last_fitting(stepped, smallest, size, setup.budget)
    return Fit(size, profile(size))


def estimate_size(setup: Setup, task: Task, shape: Shape) -> int:
    """An upper bound on the fitted size, usually exact. It feeds long pieces, so it is fast."""
    default = default_size(setup.layer)
    if setup.budget is None:
        return setup.size or default
    measure = _measure_in_pieces(setup, task, shape)
    if setup.size is not None or setup.layer.card.size_buys == "reads":
        size = setup.size or default
        setup.build_model(size, shape, "torch")  # raises if the layer refuses this size
        _require_fit(setup, size, measure)
        return size
    if not setup.offline and (found := _size_from_opening(setup, task, shape, setup.budget)):
        return found
    smallest = _smallest_size(setup, measure)
    _require_fit(setup, smallest, measure)

    size, flat = _largest_fitting(measure, smallest, max(default, smallest), setup.budget)
    if flat and not setup.offline:
        size, flat = _fit_unfilled_store(setup, task, shape, size, setup.budget)
    return default if flat and size == smallest else size  # size does not affect the bytes


def _size_from_opening(setup: Setup, task: Task, shape: Shape, budget: int) -> int | None:
    """An upper bound from the stream's first tokens. None if the rest shows it to be loose."""
    accepted = _smallest_size(setup, _acceptance(setup, shape))
    stream = hardest_stream(setup.build_model(accepted, shape, "torch"), task)
    if stream.shape[1] < 2 * OPENING[-1]:
        return None
    opening = _measure(setup, shape, lambda model: bytes_after(model, stream, OPENING))
    if _bytes_near(opening, accepted) > budget:
        return None
    top = max(default_size(setup.layer), accepted)
    first = _measure(setup, shape, lambda model: bytes_after(model, stream, [1]))
    if _bytes_near(first, top) == _bytes_near(opening, top):  # a state of fixed size
        size, flat = _largest_fitting(first, accepted, top, budget)
        return None if flat else size
    # Only a few sizes meet the whole stream, so a kernel's parity check is worth its time.
    whole = _measure(setup, shape, lambda model: held_bytes(model, task), "auto")
    size, flat = _largest_fitting(opening, accepted, top, budget)
    if not flat:
        return size if _bytes_near(whole, size) <= budget else None
    if not (line := _line_through(opening, size)):
        return None
    # A store of entries. It must hold no more on a longer stream, and stay on its line.
    near, far = 2 * line.stride, size * stream.shape[1] // (2 * OPENING[-1]) // line.stride
    peak = bytes_after(setup.build_model(near, shape, "torch"), stream, range(1, OPENING[-1] + 1))
    low, high = _bytes_near(whole, near), _bytes_near(whole, far * line.stride)
    if low > peak or high - low != (far - 2) * line.rise:
        return None
    return _extrapolated_size(setup, shape, opening, line, peak, budget)


def _fit_unfilled_store(
    setup: Setup, task: Task, shape: Shape, size: int, budget: int
) -> tuple[int, bool]:
    """As `_largest_fitting`, for a store such as a window that outlasts every training stream.

    Its bytes show only once it is full, so it is measured on longer and longer streams.
    """
    repeats, events = STRETCH, max(1, task.length(task.hardest_cell()))
    while True:
        measure, before = _measure_in_pieces(setup, task, shape, repeats), size
        if (measure(size) or 0) > budget:  # the state grows with the stream, whatever its size
            return size, True
        size, flat = _largest_fitting(measure, size, max(default_size(setup.layer), size), budget)
        if not flat or size == before:
            return size, flat
        if line := _line_through(measure, size):
            model = setup.build_model(2 * line.stride, shape, "auto")
            peak = state_profile(model, task, repeats).peaks[-1]
            if found := _extrapolated_size(setup, shape, measure, line, peak, budget):
                return found, False
        if (repeats := repeats * STRETCH) * events > LONGEST_STREAM:
            return size, True


def _line_through(measure: Measure, filled: int) -> Line | None:
    """How bytes rise over the sizes to `filled`, if that is in a straight line.

    It is drawn through multiples of a power of two, so a layer may round its size to whole blocks.
    """
    stride = 2 ** max(0, filled.bit_length() - 4)
    points = [measure(size) or 0 for size in range(2 * stride, filled, stride)]
    rises = {after - before for before, after in itertools.pairwise(points)}
    if len(points) < 3 or len(rises) > 1 or not points[0] or (rise := rises.pop()) <= 0:
        return None
    return Line(stride, rise)


def _extrapolated_size(
    setup: Setup, shape: Shape, measure: Measure, line: Line, peak: int, budget: int
) -> int | None:
    """The size that fills the budget, found without writing a stream as long as the store.

    `peak` is measured token by token at two strides: a chunk that is still being collected adds
    bytes that the ends of pieces may not show.
    """
    stride, rise = line
    pending = max(0, peak - _bytes_near(measure, 2 * stride))

    def predicted(size: int) -> int | None:
        strides, remainder = divmod(size, stride)
        held = measure(2 * stride + remainder)
        return None if held is None else held + pending + (strides - 2) * rise

    size = _last_fitting(predicted, 2 * stride, (budget // rise + 3) * stride, budget)
    return None if _acceptance(setup, shape)(size) is None else size


def _largest_fitting(measure: Measure, fits: int, top: int, budget: int) -> tuple[int, bool]:
    """The largest size within the budget, searching up from `fits` by doubling `top`, and False.

    If the bytes stop growing below the budget: the smallest size with the most bytes, and True.
    """
    while _accepted_near(measure, top) and (ceiling := _bytes_near(measure, top)) <= budget:
        if top >= MAX_SIZE or all(_bytes_near(measure, top * n) == ceiling for n in PLATEAU):
            if measure(fits) == ceiling:
                return fits, True
            below = _last_fitting(measure, fits, top, ceiling - 1)
            return next(n for n in range(below + 1, top + 1) if measure(n) is not None), True
        top *= 2
    if not _accepted_near(measure, top):  # the constructor has an upper limit
        top = bisect.bisect(range(top), False, fits, key=lambda n: not _accepted_near(measure, n))
    return _last_fitting(measure, fits, top, budget), False


def wider_than_backbone(layer: nn.Module) -> bool:
    """Whether the layer projects d_model up to `size`. More bytes then add no capacity."""
    return (
        isinstance(layer, Memory)
        and layer.size > layer.d_model
        and any(
            module.in_features == layer.d_model and module.out_features % layer.size == 0
            for module in layer.modules()
            if isinstance(module, nn.Linear) and layer.card.update == "online"
        )
    )


def _measure_in_pieces(setup: Setup, task: Task, shape: Shape, repeats: int = 1) -> Measure:
    return _measure(setup, shape, lambda model: held_bytes(model, task, repeats))


def _acceptance(setup: Setup, shape: Shape) -> Measure:
    """Tells only whether the layer refuses a size."""
    return _measure(setup, shape, lambda model: 0)


def _measure(
    setup: Setup, shape: Shape, bytes_of: Callable[[Backbone], int], backend: str = "torch"
) -> Measure:
    @cache
    def measure(size: int) -> int | None:
        try:
            model = setup.build_model(size, shape, backend)
        except (ValueError, AssertionError):
            return None
        return bytes_of(model)

    return measure


def _smallest_size(setup: Setup, measure: Measure) -> int:
    sizes = range(setup.layer.min_size, setup.layer.min_size + REFUSED_RUN + 1)
    for size in (*sizes, default_size(setup.layer)):
        if measure(size) is not None:
            return size
    setup.build_model(default_size(setup.layer), {}, "torch")  # raises the constructor's own error
    raise UsageError(f"{setup.layer.__name__} refuses every size with one of its shapes")


def _require_fit(setup: Setup, size: int, measure: Measure) -> None:
    if setup.budget is not None and (needed := measure(size) or 0) > setup.budget:
        raise Infeasible(
            f"size {size} already needs {format_bytes(needed)}, over the budget of "
            f"{format_bytes(setup.budget)}; raise it, or use budget=none"
        )


def _accepted_near(measure: Measure, size: int) -> int:
    """The largest size at or below this one that the layer accepts, or 0."""
    nearby = range(size, max(0, size - REFUSED_RUN - 1), -1)
    return next((n for n in nearby if measure(n) is not None), 0)


def _bytes_near(measure: Measure, size: int) -> int:
    return measure(_accepted_near(measure, size)) or 0


def _last_fitting(measure: Measure, fits: int, too_big: int, limit: int) -> int:
    """Bisect for the largest accepted size whose bytes are within the limit."""
    best = fits
    while too_big - fits > 1:
        middle = (fits + too_big) // 2
        if _bytes_near(measure, middle) <= limit:
            fits, best = middle, max(best, _accepted_near(measure, middle))
        else:
            too_big = middle
    return best

"""Everything that can be found wrong with a setup before its first training step."""

from dataclasses import fields

import torch
from torch.utils._pytree import tree_leaves

from memarch.errors import UsageError, first_line
from memarch.layers.base import Memory
from memarch.layers.contract import ContractError, Report, examine
from memarch.layers.fla_adapter import interpreted
from memarch.layers.registry import BUILT_IN, STATE_DTYPES, default_size, layer_class, list_layers
from memarch.layers.state import state_tensors
from memarch.ops.dispatch import BackendError, record_backends
from memarch.tasks.answering import token_pieces
from memarch.tasks.base import Task
from memarch.tasks.episode import Draw
from memarch.training.budget import Infeasible, estimate_size
from memarch.training.footprint import hardest_episode
from memarch.training.generators import keeping_random_state
from memarch.training.limits import check_model_fits, check_settings_fit, memory_of
from memarch.training.setup import Setup, Shape
from memarch.training.sharing import divided

PHASES_TRIED = 16

_reports: dict[tuple[object, ...], Report] = {}
forget_reports = _reports.clear


def check_settings(setup: Setup) -> None:
    """Raise UsageError for what the settings alone show to be wrong. No layer is built."""
    try:
        setup.layer_task.check_grid(setup.cells())
    except ValueError as error:  # a plug-in task refuses a cell with a plain ValueError
        raise UsageError(str(error)) from error
    if setup.task.spelled(setup.format) and not setup.offline:
        key_tokens, conv = setup.task.event_tokens() - 1, setup.completed_model.conv
        if max(1, conv or 0) < key_tokens:
            raise UsageError(
                f"model.conv={conv} cannot see a query's {key_tokens} key tokens, which "
                "only the convolution links; widen it, or use keys of one symbol"
            )


def check_phases(task: Task) -> None:
    """Every task inherits `phases`, but it acts only if the episodes depend on `Draw.phase`."""
    if task.phases in (1, type(task).phases):
        return

    def drawn(phase: int) -> list[object]:
        draw = Draw("phases", phase=phase)
        episodes = (
            task.episode(draw, 1, cell) for cell in (task.training_cell(draw), task.hardest_cell())
        )
        return [tensor.tolist() for episode in episodes for tensor in episode.tensors().values()]

    first = drawn(0)
    if all(drawn(n) == first for n in (*range(1, min(task.phases, PHASES_TRIED)), task.phases - 1)):
        raise UsageError(
            f"task.phases={task.phases} has no effect: this task's episodes do not depend on the "
            "phase; leave it out"
        )


def check_runs(setup: Setup, name: str, device: torch.device | None) -> list[str]:
    """Build the layer and try it, and return warnings. `device` is None for another machine.

    Raises UsageError for a bad setting and ContractError for a breach of the contract. Any other
    exception comes from a plug-in layer's own code.
    """
    if setup.why_not_applicable():
        return []
    check_phases(setup.layer_task)
    if setup.layer.needs_gpu and not interpreted():
        if device and device.type != "cuda":
            raise UsageError(f"{name} needs a GPU, and this job would run on the CPU")
        if not (device or torch.cuda.is_available()):
            return []  # a login node cannot even build it
    try:
        with keeping_random_state():
            warnings = _try_layer(setup, name, device) + _unused_stream_settings(setup)
    except ContractError:
        raise
    except (UsageError, BackendError) as error:
        raise UsageError(f"{name}: {error}") from error
    except Exception as error:
        if name in BUILT_IN:  # these are tested, so the settings are at fault
            raise UsageError(f"{name}: {first_line(error)}") from error
        raise
    return [f"{name}: {warning}" for warning in dict.fromkeys(warnings)]


def _try_layer(setup: Setup, name: str, device: torch.device | None) -> list[str]:
    task, warnings = list(setup.cells_by_task())[-1], []
    if device:
        check_settings_fit(setup, task, memory_of(device))
    task.check_model(setup.build_model(setup.size or default_size(setup.layer), {}, "torch"))
    for shape in setup.candidate_shapes():
        warnings += _check_contract(setup, name, shape)
        try:
            size = estimate_size(setup, task, sized := divided(setup, task, shape))
        except Infeasible:
            continue
        if device:
            check_model_fits(setup, task, size, sized, memory_of(device))
        if not shape and device and (setup.backend, setup.state_dtype) != ("auto", "float32"):
            _check_backend_and_dtype(setup, task, size, device)
    if setup.completed_model.position == "recency" and name not in BUILT_IN:
        warnings += _check_order(setup, name, task)
    return warnings


@torch.no_grad()
def _check_order(setup: Setup, name: str, task: Task) -> list[str]:
    """A plug-in store of entries gets no sense of order unless it asks for one."""
    model = setup.build_model(setup.size or default_size(setup.layer), {}, "torch").eval()
    layer = model.blocks[0].memory
    if type(layer).add_recency is not Memory.add_recency:
        if failures := examine(layer, longest=0).failures:
            raise ContractError(name, failures)
        return []
    episode = hardest_episode(task, device=model.device)
    if episode.stream is None or episode.queries is None or setup.format != "events":
        return []
    events = episode.stream[:, :2]
    ahead, back = (
        model.answer(episode.queries, model.write(order, None))
        for order in (events, events.flip(1))
    )
    blind = (
        "its reads do not depend on the order of its writes, so it cannot tell a key's latest "
        "value from a stale one. If it stores entries, give it add_recency, as built-in stores have"
    )
    return [blind] * torch.allclose(ahead, back, atol=1e-5, rtol=0)


def _check_contract(setup: Setup, name: str, shape: Shape) -> list[str]:
    """The test suite covers the built-in layers, unless one is told to wrap a plug-in."""
    options = {**setup.options, **shape}
    plugins = [each for each in list_layers() if each not in BUILT_IN]
    wrapped = [layer_class(value) for value in tree_leaves(options) if value in plugins]
    if setup.layer.__module__.startswith("memarch.layers.") and not wrapped:
        return []
    options |= {"d_model": setup.model.d_model, "size": setup.size}
    options |= {"state_dtype": setup.state_dtype, "longest": longest_stream(setup)}
    if (key := (setup.layer, *wrapped, repr(options))) not in _reports:
        _reports[key] = examine(setup.layer, **options)
    if failures := _reports[key].failures:
        raise ContractError(name, failures)
    return list(_reports[key].warnings)


def longest_stream(setup: Setup) -> int:
    """In tokens, over the training range and the grid."""
    groups = setup.cells_by_task().items()
    events = max(task.length(c) for task, cells in groups for c in (task.hardest_cell(), *cells))
    return events * (setup.task.event_tokens() if setup.task.spelled(setup.format) else 1)


def _unused_stream_settings(setup: Setup) -> list[str]:
    """A warning and not an error, since one sweep may hold both online and offline layers."""
    given, used = setup.task, setup.layer_task
    unused = [
        f"task.{field.name}"
        for field in fields(given)
        if getattr(given, field.name) not in (field.default, getattr(used, field.name, None))
    ]
    return [f"an offline memory has no stream, so it ignores {', '.join(unused)}"] * bool(unused)


@torch.no_grad()
def _check_backend_and_dtype(setup: Setup, task: Task, size: int, device: torch.device) -> None:
    """A backend or a precision that the layer ignores would label its results wrongly."""
    model = setup.build_model(size, {}).to(device)
    episode = hardest_episode(task, device=device)
    task.prepare_model(model)
    with record_backends() as ran:
        stream = next(token_pieces(model, episode), None)
        state = None if stream is None else model.write(stream[:, :24], None)
        if episode.queries is not None and episode.positions is None:
            model.answer(episode.queries, state)
    if setup.backend not in ("auto", "torch") and ran != {setup.backend}:
        raise UsageError(
            f"backend={setup.backend} does not reach this layer; pass backend=self.backend to "
            "the memarch.ops that it calls, or use backend=auto"
        )
    held = state_tensors([block.memory for block in state or ()])
    dtypes = {t.dtype for t in held if t.is_floating_point()}
    if setup.state_dtype != "float32" and STATE_DTYPES[setup.state_dtype] not in dtypes:
        advice = (
            "it has no state" if setup.offline else "return self.as_state(tensor) for its tensors"
        )
        raise UsageError(f"state_dtype={setup.state_dtype} does not reach this layer; {advice}")

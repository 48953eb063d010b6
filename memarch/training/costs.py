"""What a model costs at the point where the state crosses: arithmetic, reads, time and memory."""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memarch.layers.state import State, map_tensors, state_bytes, state_tensors, store_bytes
from memarch.model.backbone import Backbone
from memarch.ops.dispatch import Core, observing
from memarch.ops.parity import Arguments
from memarch.ops.work import Work, work_of
from memarch.tasks.answering import token_pieces
from memarch.tasks.episode import Episode
from memarch.training.modes import EagerMode

WRITTEN_TOKENS = 64
"""A whole number of most layers' chunks. Periodic work and one consolidation are averaged in."""
TIMINGS = 3

aten = torch.ops.aten
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten.dot: 0, aten.addmm: 1, aten.baddbmm: 1}
_PASSES = {aten._softmax, aten._log_softmax, aten.cumsum}
_PASSES |= {aten.native_layer_norm, aten.native_group_norm, aten.native_batch_norm}
_FUSED_CELLS = {aten._thnn_fused_gru_cell: 10, aten._thnn_fused_lstm_cell: 13}
"""For each hidden unit: the elementwise ops that a CPU runs in their place."""
_FUSED_ATTENTION = "_scaled_dot_product_"


class Meter(EagerMode):
    """Counts PyTorch's ops as they run, and sets calls of the cores aside for `work_of`.

    So the count does not depend on the backend. A multiply-add is 2; any other elementwise
    operation or reduction is 1 an element.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.live = self.peak = 0
        self.calls: list[tuple[Core, Arguments]] = []
        self._in_core = False

    @contextlib.contextmanager
    def core(self, core: Core, arguments: Arguments) -> Iterator[None]:
        self.calls.append((core, arguments))
        self._in_core = True
        yield
        self._in_core = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = state_tensors(result)
        if outputs and not self._in_core:
            self.flops += _flops(func, args, outputs[0])
        if not (func.is_view or func._schema.is_mutable or func is aten._unsafe_view.default):
            for storage in (tensor.untyped_storage() for tensor in outputs):
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
            self.peak = max(self.peak, self.live)
        return result

    def _release(self, size: int) -> None:
        self.live -= size


def _flops(func: Any, args: Any, output: Tensor) -> int:
    op = func.overloadpacket
    if op in _PRODUCTS:
        return 2 * output.numel() * args[_PRODUCTS[op]].shape[-1]
    if op is aten.convolution:
        return 2 * output.numel() * args[1][0].numel()
    if op is aten._fused_rms_norm:  # as on a CPU: square, mean, add ε, root, scale and gain
        rows = output.numel() // math.prod(args[1])
        return (3 + (args[2] is not None)) * output.numel() + 2 * rows
    if op in _FUSED_CELLS:
        return _FUSED_CELLS[op] * output.numel()
    if op.__name__.startswith(_FUSED_ATTENTION):
        q, k, v = args[:3]
        return 2 * q[..., 0].numel() * k.shape[-2] * (k.shape[-1] + v.shape[-1])
    if torch.Tag.reduction in func.tags or op in _PASSES:
        return args[0].numel()
    return output.numel() if torch.Tag.pointwise in func.tags and op is not aten.clone else 0


@torch.no_grad()
def measure_costs(model: Backbone, episode: Episode, state: State) -> dict[str, Any]:
    """For one sequence, through the blocks alone: one query, and one more token of stream."""
    state = map_tensors(lambda tensor: tensor[:1], state)
    stream = next(token_pieces(model, episode), None)
    if episode.positions is None and episode.queries is not None:
        query = model.query_tokens(episode.queries[:1, :1])
    else:
        assert stream is not None
        query = stream[:1, -1:, None]
    asked = model.embedding(query)

    def read() -> object:
        if model.offline:
            return model.through_blocks(asked[0], query[0], None)
        return model.read_blocks(asked, query, state)

    parameters = list(model.memories.parameters())
    read_seconds = _seconds(read, query.device)
    read_flops, peak, works = metered(read)
    skipped = skipped_numbers(works)
    idle = sum(skipped.pop(p.untyped_storage().data_ptr(), 0) for p in parameters)
    if model.offline:
        read_bytes = store_bytes(model.memories) - 4 * (idle + sum(skipped.values()))
    else:
        read_bytes = state_bytes(state) - model.state_dtype.itemsize * sum(skipped.values())
    costs: dict[str, float] = {
        "read_bytes": read_bytes,
        "active_parameters": sum(p.numel() for p in parameters) - idle,
        "read_flops": read_flops,
        "read_seconds": read_seconds,
    }
    if stream is not None:
        ids = stream[:1, torch.arange(WRITTEN_TOKENS, device=stream.device) % stream.shape[1]]
        x = model.embedding(ids)

        def write() -> object:
            return model.consolidate(ids, model.through_blocks(x, ids, state)[1])

        costs["write_seconds"] = _seconds(write, ids.device) / WRITTEN_TOKENS
        write_flops, write_peak, _ = metered(write)
        costs["write_flops"], peak = write_flops // WRITTEN_TOKENS, max(peak, write_peak)
    return costs | {"peak_bytes": store_bytes(model.stack) + state_bytes(state) + peak}


def metered(function: Callable[[], object]) -> tuple[int, int, list[Work]]:
    """FLOPs, peak bytes, and the work of each call of a core."""
    meter = Meter()
    with _without_vendor_kernels(), meter, observing(meter.core):
        function()
    works = [work_of(core.name, arguments) for core, arguments in meter.calls]
    return meter.flops + sum(work.flops for work in works), meter.peak, works


@contextlib.contextmanager
def _without_vendor_kernels() -> Iterator[None]:
    """cuDNN and oneDNN run a whole recurrent network as one op, which would count as nothing."""
    libraries: tuple[Any, ...] = torch.backends.cudnn, torch.backends.mkldnn
    with contextlib.ExitStack() as restore:
        for library in libraries:
            restore.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        yield


def skipped_numbers(works: Sequence[Work]) -> dict[int, int]:
    """For each storage, how many of its numbers were passed to a core but read by none."""
    offered: dict[int, Tensor] = {}
    reads = [(t, mask, t.untyped_storage()) for work in works for t, mask in work.reads]
    if all(mask.all() for _, mask, _ in reads):  # or a long cache would be indexed for nothing
        return {}
    for needed in (False, True):
        for tensor, mask, storage in reads:
            places = torch.arange(storage.nbytes() // tensor.itemsize, device=tensor.device)
            marks = offered.setdefault(storage.data_ptr(), torch.zeros_like(places).bool())
            places = places.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            marks[places[mask] if needed else places] = not needed
    return {address: int(marks.sum()) for address, marks in offered.items()}


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    """The best of a few calls. The first also runs any parity check, which must not be counted."""
    times = []
    for _ in range(TIMINGS):
        started = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)

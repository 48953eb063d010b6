"""Buffers, tile sizes and launches."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from memarch_kernels.common import block_size, dot_precision, empty_like, is_amd
from memarch_kernels.layout import or_zeros
from memarch_kernels.rows import strided
from memarch_kernels.ttt.backward import loss_back, read_back, train_back
from memarch_kernels.ttt.forward import read, train
from memarch_kernels.ttt.keys import keys_back
from memarch_kernels.ttt.tiles import Inputs, Saved, Shape, View


def _view(x: Tensor | None) -> View | None:
    """Of a tensor that is `[batch, rows, heads]`, with or without columns."""
    return None if x is None else View._make(strided(x))


def _views(group: Any) -> Any:
    return group._make(map(_view, group))


def _state_views(*matrices: Tensor) -> Saved:
    return Saved(None, None, *(_view(x.transpose(1, 2)) for x in matrices))


class Plan:
    def __init__(self, inputs: Inputs, phase: int) -> None:
        self.inputs, self.phase = inputs, phase
        self.batch, self.time, self.heads, self.d_k = inputs.k.shape
        self.d_v = inputs.target.shape[-1]
        block_v = block_size(self.d_v)
        chunk = 64 if block_v <= 64 else 32 if block_v == 128 else 16
        block_k = 32 if self.d_k > 32 and block_v <= 128 else 16
        # One TF32 product is already finer than 16-bit inputs.
        exact = inputs.k.dtype == torch.float32 or is_amd()
        constants = self.d_k, self.d_v, chunk, block_k, block_v
        self.shape = Shape._make(
            map(tl.constexpr, (*constants, dot_precision() if exact else "tf32"))
        )
        self.chunks, self.warps = triton.cdiv(self.time, chunk), 4 if block_v <= 32 else 8
        q, k, target, eta, tau, gain, shift = inputs
        shared = tau[None, :, None], gain[None, None], shift[None, None]
        self.views = _views(Inputs(q, k, target, eta, *shared))

    def forward(
        self, weights: Tensor, pending: Tensor, for_backward: bool
    ) -> tuple[tuple[Tensor | None, Tensor, Tensor], Saved]:
        reads = self.inputs.q is not None
        slots = self.chunks + 1 if reads or for_backward else 2
        saved = self._saved(y=reads and for_backward, slots=slots)
        final = weights.new_empty(weights.shape), weights.new_empty(weights.shape)
        states = _state_views(weights, pending), _state_views(*final)
        # It is given nothing that only reading needs, so that one binary serves every call.
        stack = _views(saved)
        self._launch(train, 1, self.views._replace(q=None), stack._replace(y=None), *states, slots)
        o = empty_like(self.inputs.target) if reads else None
        if reads:
            self._launch(read, self.chunks, self.views, stack, _view(o))
        return (o, *final), saved

    def backward(
        self, saved: Saved, d_o: Tensor | None, *d_final: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        given, reads, mini_batch = self.inputs, d_o is not None, len(self.inputs.tau)
        x = self.views if reads else self.views._replace(q=None)
        d_saved = self._saved(y=reads, slots=self.chunks + 1)
        shares = self.batch, (1 + reads) * self.chunks, self.heads, self.d_v
        # Padded to whole mini-batches, so that tokens with the same τ line up.
        padded = triton.cdiv(self.phase + self.time, mini_batch) * mini_batch
        d_tau = given.tau.new_zeros(self.batch * reads, self.heads, padded)
        d = Inputs(
            q=empty_like(given.q) if reads else None,
            k=empty_like(given.k),
            target=empty_like(given.target),
            eta=empty_like(given.eta),
            tau=d_tau.mT if reads else None,
            gain=self._buffer(*shares),
            shift=self._buffer(*shares),
        )
        d_initial = [self._buffer(self.batch, self.heads, self.d_k + 1, self.d_v) for _ in d_final]
        d_last_tau = self._buffer(self.batch * self.heads * self.chunks)

        stacks = _views(saved), _views(d_saved)
        if reads:
            self._launch(read_back, self.chunks, x, _views(d), *stacks, _view(d_o))
        d_states = _state_views(*d_initial), _state_views(*map(or_zeros, d_final, d_initial))
        self._launch(train_back, 1, x, *stacks, *d_states)
        steps = _view(self._rows(self.time))
        self._launch(loss_back, self.chunks, x, _views(d), *stacks, steps)
        self._launch(keys_back, self.chunks, x, _views(d), *stacks, steps, d_last_tau)
        d_tau = d_tau.view(-1, mini_batch).sum(0)
        d_tau[-1].add_(d_last_tau.sum())
        return *d[:4], d_tau, d.gain.sum((0, 1)), d.shift.sum((0, 1)), *d_initial

    def _launch(self, kernel: Any, programs_each: int, *arguments: Any) -> None:
        sizes = self.time, self.heads, len(self.inputs.tau), self.phase
        # One stage: loops here are short, and no prefetch may overtake a barrier.
        kernel[(self.batch * self.heads * programs_each,)](
            *arguments, *sizes, self.shape, num_warps=self.warps, num_stages=1
        )

    def _saved(self, *, y: bool, slots: int) -> Saved:
        tokens = self._rows(self.time), self._rows(self.time) if y else None
        return Saved._make((*tokens, *(self._rows(slots * (self.d_k + 1)) for _ in range(2))))

    def _rows(self, count: int) -> Tensor:
        return self._buffer(self.batch, self.heads, count, self.d_v).transpose(1, 2)

    def _buffer(self, *shape: int) -> Tensor:
        return self.inputs.tau.new_empty(shape)

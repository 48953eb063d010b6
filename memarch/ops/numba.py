"""The recurrence's `numba` backend. It has a module of its own so that numba loads on first use."""

from memarch.ops.packing import with_packing
from memarch_kernels.cpu import recurrence

linear_recurrence = with_packing(recurrence.linear_recurrence)

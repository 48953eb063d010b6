"""TTT's layer norm, and its first and second derivatives, for one token.

With u = σ⁻¹ (z − mean z), the norm's Jacobian is the symmetric map
J a = σ⁻¹ (a − mean a − u · mean(a ⊙ u)). Rows are vectors with zeros past their width.
"""

import math
from typing import Any

from memarch_kernels.cpu.compiling import inline
from memarch_kernels.cpu.simd import fma, load, total, within, zero
from memarch_kernels.cpu.tiles import blocks

NORM_EPSILON = 1e-6


@inline
def standardise(unit: Any, z: Any, width: int) -> float:
    """Set `unit` to u for the floats at `z`, and return σ⁻¹."""
    sums = squares = zero(unit)
    for c in range(blocks(width)):
        sums += load(z, c, width)
    mean = total(sums) / width
    for c in range(blocks(width)):
        unit[c] = within(load(z, c, width) - mean, c, width)
        squares = fma(unit[c], unit[c], squares)
    inverse_std = 1 / math.sqrt(total(squares) / width + NORM_EPSILON)
    for c in range(blocks(width)):
        unit[c] = unit[c] * inverse_std
    return inverse_std


@inline
def project(result: Any, row: Any, unit: Any, inverse_std: float, width: int) -> float:
    """Set `result` to J `row`, and return mean(row ⊙ u)."""
    sums = along = zero(row)
    for c in range(blocks(width)):
        sums, along = sums + row[c], fma(row[c], unit[c], along)
    mean, radial = total(sums) / width, total(along) / width
    for c in range(blocks(width)):
        result[c] = within(inverse_std * fma(unit[c], -radial, row[c] - mean), c, width)
    return radial


@inline
def loss_gradient(s: Any, z: Any, target: Any, width: int) -> tuple[float, float]:
    """Set `s.gradient` = J `s.error`, with error = gain ⊙ (gain ⊙ u + shift − target)."""
    inverse_std = standardise(s.unit, z, width)
    for c in range(blocks(width)):
        s.error[c] = s.gain[c] * fma(s.gain[c], s.unit[c], s.shift[c] - load(target, c, width))
    return inverse_std, project(s.gradient, s.error, s.unit, inverse_std, width)


@inline
def step_back(s: Any, z: Any, target: Any, eta: float, width: int) -> float:
    """Differentiate the step η · loss_gradient, given its gradient in `s.dstep`.

    Sets `s.dz` and `s.dtarget`, adds to `s.dgain` and `s.dshift`, and returns η's gradient.
    """
    inverse_std, radial = loss_gradient(s, z, target, width)
    overlap = zero(s.unit)
    for c in range(blocks(width)):
        overlap = fma(s.dstep[c], s.gradient[c], overlap)
    deta, strength = total(overlap), eta * inverse_std
    dradial = project(s.dz, s.dstep, s.unit, strength, width)
    for c in range(blocks(width)):
        derror, gain = s.dz[c], s.gain[c]
        residual = fma(gain, s.unit[c], s.shift[c] - load(target, c, width))
        s.dgain[c] = fma(derror, fma(gain, s.unit[c], residual), s.dgain[c])
        s.dshift[c] = fma(derror, gain, s.dshift[c])
        s.dtarget[c] = -derror * gain
        s.dz[c] = derror * gain * gain - strength * fma(s.dstep[c], radial, s.error[c] * dradial)
    project(s.dz, s.dz, s.unit, inverse_std, width)
    for c in range(blocks(width)):
        s.dz[c] = fma(s.unit[c], -strength * deta / width, s.dz[c])
    return deta

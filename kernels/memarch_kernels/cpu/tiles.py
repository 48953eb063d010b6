"""Operations on a matrix kept as tiles: 16 columns to a tile, one vector for each of its rows.

Products down a tile's rows stay within lanes. Products along them take one vector a row, whose
lanes `sum_rows` adds up 16 rows at a time; so their buffer is a multiple of 16 vectors long.
"""

from typing import Any

from memarch_kernels.cpu.compiling import inline
from memarch_kernels.cpu.simd import LANES, floats, fma, load, store, totals, zero


@inline
def blocks(width: int) -> int:
    return (width + LANES - 1) // LANES


@inline
def first_token(sequence: int, time: int, heads: int) -> int:
    """Where a sequence starts in a `[batch, time, heads]` array. Its tokens are `heads` apart."""
    return sequence // heads * time * heads + sequence % heads


@inline
def read_tile(tile: Any, matrices: Any, index: int, rows: int, width: int, c: int) -> None:
    """Tile c of `matrices[index]`, or zeros if there are no matrices."""
    for i in range(rows):
        tile[i] = load(matrices + (index * rows + i) * width, c, width) if matrices else zero(tile)


@inline
def write_tile(tile: Any, matrices: Any, index: int, rows: int, width: int, c: int) -> None:
    for i in range(rows):
        store(matrices + (index * rows + i) * width, c, width, tile[i])


@inline
def read_matrix(tiles: Any, matrices: Any, index: int, rows: int, width: int) -> None:
    for c in range(blocks(width)):
        read_tile(tiles + c * rows, matrices, index, rows, width, c)


@inline
def write_matrix(tiles: Any, matrices: Any, index: int, rows: int, width: int) -> None:
    for c in range(blocks(width)):
        write_tile(tiles + c * rows, matrices, index, rows, width, c)


@inline
def read_turned(vectors: Any, source: Any, stride: int, lanes: int, count: int) -> None:
    """Lane i of `vectors[j]` is `source[i · stride + j]`, or zero from lane `lanes` on."""
    for j in range(count):
        vectors[j] = zero(vectors)
    for i in range(lanes):
        for j in range(count):
            floats(vectors)[j * LANES + i] = source[i * stride + j]


@inline
def write_turned(vectors: Any, target: Any, stride: int, lanes: int, count: int) -> None:
    for i in range(lanes):
        for j in range(count):
            target[i * stride + j] = floats(vectors)[j * LANES + i]


@inline
def copy(target: Any, source: Any, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@inline
def combine(tile: Any, weights: Any, rows: int) -> Any:
    """Σ_i weights[i] · tile[i], in four sums so that the additions overlap."""
    a = b = c = d = zero(tile)
    for quad in range(rows >> 2):
        i = 4 * quad
        a = fma(weights[i], tile[i], a)
        b = fma(weights[i + 1], tile[i + 1], b)
        c = fma(weights[i + 2], tile[i + 2], c)
        d = fma(weights[i + 3], tile[i + 3], d)
    for i in range(rows & 3):
        a = fma(weights[rows - 1 - i], tile[rows - 1 - i], a)
    return (a + b) + (c + d)


@inline
def product(
    result: Any, rows: int, matrix: Any, stride: int, step: int, vectors: Any, count: int, add: int
) -> None:
    """Set `result[m]` to Σ_i matrix[m · stride + i · step] · vectors[i], or add that sum to it.

    Four rows share each vector's load. The last row stands in for those past the end.
    """
    for m0 in range(0, rows, 4):
        m1, m2, m3 = min(m0 + 1, rows - 1), min(m0 + 2, rows - 1), min(m0 + 3, rows - 1)
        a = b = c = d = zero(result)
        if add:
            a, b, c, d = result[m0], result[m1], result[m2], result[m3]
        for i in range(count):
            column, vector = matrix + i * step, vectors[i]
            a, b = fma(column[m0 * stride], vector, a), fma(column[m1 * stride], vector, b)
            c, d = fma(column[m2 * stride], vector, c), fma(column[m3 * stride], vector, d)
        result[m0], result[m1], result[m2], result[m3] = a, b, c, d


@inline
def add_outer(tile: Any, column: Any, row: Any, rows: int) -> None:
    for i in range(rows):
        tile[i] = fma(column[i], row, tile[i])


@inline
def multiply_rows(products: Any, tile: Any, row: Any, rows: int) -> None:
    for i in range(rows):
        products[i] = tile[i] * row


@inline
def sum_rows(target: Any, products: Any, rows: int, add: int) -> None:
    """Set `target[i]` to the sum of `products[i]`'s lanes, or add that sum to it."""
    for block in range(blocks(rows)):
        sums = totals(products + block * LANES)
        store(target, block, rows, sums + load(target, block, rows) if add else sums)

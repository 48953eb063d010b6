"""Which keys a query sees, and so which tiles a program visits.

One rule, `(time, keys, ahead, window, sinks)`, covers every call. The query at position p sees key
j if j ≤ p + ahead, and j < sinks or p − j < window or j's block is listed. None of its numbers is
compiled in. Block lists are packed into a bit for each query and block, 64 to a word, so that a
tile of at most 64 keys needs one word from each query however long the lists are.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from memarch_kernels.common import program_index
from memarch_kernels.layout import dense

RULE = ("time", "keys", "ahead", "window", "sinks")
WORD_BITS = 64


@dataclass(frozen=True)
class Visibility:
    time: int
    keys: int
    ahead: int
    window: int
    sinks: int
    block_size: int
    """0 without block lists."""

    @classmethod
    def of(
        cls, time: int, keys: int, causal: bool, window: int | None, sinks: int, block: int | None
    ) -> "Visibility":
        narrowed = window is not None or block is not None
        return cls(
            time=time,
            keys=keys,
            ahead=0 if causal else time,
            window=-time if window is None else min(window, keys),
            sinks=min(sinks, keys) if narrowed else keys,
            block_size=block or 0,
        )

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RULE} | {"BLOCK_SIZE": self.block_size}

    def pack(self, blocks: Tensor) -> Tensor:
        """Block lists as bits, `[batch · heads, words, time]`."""
        batch, time, heads, count = blocks.shape
        words, rows = triton.cdiv(self.keys, WORD_BITS * self.block_size), 128
        bits = blocks.new_empty(batch * heads, words, time, dtype=torch.int64)
        _pack_lists[(batch * heads * words * triton.cdiv(time, rows),)](
            dense(blocks), bits, time, heads, count, words, rows
        )
        return bits

    def schedule(self, bits: Tensor | None, rows: int, columns: int, by_key: bool) -> Tensor | None:
        """For each query tile, how many key tiles it sees and then which; `by_key`, the reverse."""
        if bits is None:
            return None
        tiles = triton.cdiv(self.time, rows), triton.cdiv(self.keys, columns)
        own, others = reversed(tiles) if by_key else tiles
        visits = bits.new_empty(len(bits) * own, 1 + others, dtype=torch.int32)
        _list_visits[(len(visits),)](
            bits, visits, **self.arguments(), QUERIES=rows, KEYS=columns, BY_KEY=by_key, CHUNK=32
        )
        return visits


@triton.jit(do_not_specialize=["time", "heads", "count", "words"])
def _pack_lists(
    blocks: tl.tensor,
    bits: tl.tensor,
    time: int,
    heads: int,
    count: int,
    words: int,
    ROWS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(time, ROWS)
    query = program_index() % tiles * ROWS + tl.arange(0, ROWS)
    word, stream = program_index() // tiles % words, program_index() // tiles // words
    entry = blocks + ((stream // heads * time + query) * heads + stream % heads) * count
    packed = tl.zeros([ROWS], tl.int64)
    for _ in range(count):
        block = tl.load(entry, query < time, other=0).to(tl.int64)
        packed |= (block >> 6 == word).to(tl.int64) << (block & 63)
        entry += 1
    tl.store(bits + (stream * words + word) * time + query, packed, query < time)


@triton.jit
def _listed_from(
    bits: tl.tensor,
    stream: tl.tensor,
    query: tl.tensor,
    block: tl.tensor,
    rule: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Each query's word, shifted so that bit 0 says whether it lists `block`."""
    time, words = rule[0], tl.cdiv(rule[1], 64 * BLOCK_SIZE)
    addresses = bits + (stream * words + tl.minimum(block // 64, words - 1)) * time + query
    return tl.load(addresses, query < time, other=0) >> (block % 64)


@triton.jit(do_not_specialize=RULE)
def _list_visits(
    bits: tl.tensor,
    visits: tl.tensor,
    time: int,
    keys: int,
    ahead: int,
    window: int,
    sinks: int,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BY_KEY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    rule = (time, keys, ahead, window, sinks)
    own, others = tl.cdiv(time, QUERIES), tl.cdiv(keys, KEYS)
    if BY_KEY:
        own, others = others, own
    stream, mine = program_index() // own, tl.zeros([CHUNK, 1], tl.int32) + tl.program_id(0) % own
    visits += program_index() * (1 + others)
    count = 0
    for start in range(0, others, CHUNK):
        other = start + tl.arange(0, CHUNK)
        query = (other[:, None] if BY_KEY else mine) * QUERIES + tl.arange(0, QUERIES)[None, :]
        first = (mine if BY_KEY else other[:, None]) * KEYS
        position = query + keys - time
        last = tl.minimum(tl.minimum(first + KEYS, keys) - 1, position + ahead)
        reached = (query < time) & (first <= last)
        spanned = tl.where(reached, last // BLOCK_SIZE - first // BLOCK_SIZE + 1, 1)
        word = _listed_from(bits, stream, query, first // BLOCK_SIZE, rule, BLOCK_SIZE)
        seen = (first < sinks) | (position - last < window) | (word << (64 - spanned) != 0)
        wanted = tl.max((reached & seen).to(tl.int32), 1)
        tl.store(visits + count + tl.cumsum(wanted, 0), other, wanted != 0)
        count += tl.sum(wanted, 0)
    tl.store(visits, count)


@triton.jit
def key_tiles(
    visits: tl.tensor,
    row: tl.tensor,
    first_query: tl.tensor,
    rule: tl.tuple,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """How many key tiles a query tile visits, and the route that `tile_at` follows to them."""
    time, keys, ahead, window, sinks = rule
    if visits is not None:
        visits += row * (1 + tl.cdiv(keys, KEYS))
        count = tl.load(visits)
        route: tl.tuple = (visits + 1,)
    else:
        position = first_query + keys - time
        stop = tl.cdiv(tl.minimum(position + QUERIES + ahead, keys), KEYS)
        leading = tl.minimum(tl.cdiv(sinks, KEYS), stop)
        resume = tl.minimum(tl.maximum((position - window + 1) // KEYS, leading), stop)
        count, route = stop - (resume - leading), (leading, resume - leading)
    return count, route


@triton.jit
def query_tiles(
    visits: tl.tensor,
    row: tl.tensor,
    first_key: tl.tensor,
    rule: tl.tuple,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """How many query tiles see a key tile, and the route that `tile_at` follows to them."""
    time, keys, ahead, window, sinks = rule
    if visits is not None:
        visits += row * (1 + tl.cdiv(time, QUERIES))
        count = tl.load(visits)
        route: tl.tuple = (visits + 1,)
    else:
        level = first_key - (keys - time)  # the query that stands at the first key's position
        start = tl.maximum(level - ahead, 0) // QUERIES
        stop = tl.where(first_key < sinks, time, tl.minimum(level + KEYS - 1 + window, time))
        count, route = tl.cdiv(tl.maximum(stop, 0), QUERIES) - start, (0, start)
    return count, route


@triton.jit
def tile_at(route: tl.tuple, step: tl.tensor) -> tl.tensor:
    """A route is a list in memory, or some leading tiles and the gap that follows them."""
    if len(route) == 1:
        tile = tl.load(route[0] + step)
    else:
        tile = tl.where(step < route[0], step, step + route[1])
    return tile


@triton.jit
def hide_unseen(
    scores: tl.tensor,
    bits: tl.tensor,
    stream: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    rule: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tensor:
    """A tile of scores, with −inf where the query does not see the key."""
    time, keys, ahead, window, sinks = rule
    QUERIES: tl.constexpr = scores.shape[1 - KEY_AXIS]
    KEYS: tl.constexpr = scores.shape[KEY_AXIS]
    query = first_query + tl.expand_dims(tl.arange(0, QUERIES), KEY_AXIS)
    offset = tl.expand_dims(tl.arange(0, KEYS), 1 - KEY_AXIS)
    # Each query's limits, counted from the first key, leave three comparisons for each score.
    position = query + (keys - time - first_key)
    last = tl.minimum(position + ahead, keys - 1 - first_key)
    if bits is not None:
        word = _listed_from(bits, stream, query, first_key // BLOCK_SIZE, rule, BLOCK_SIZE)
        if BLOCK_SIZE // KEYS * KEYS != BLOCK_SIZE:  # else the tile lies within one block
            word >>= (first_key % BLOCK_SIZE + offset) // BLOCK_SIZE
        near = (offset < sinks - first_key) | (offset > position - window)
        scores = tl.where((offset <= last) & (near | (word & 1 != 0)), scores, -float("inf"))
    else:
        earliest, stop = first_query + keys - time, first_key + KEYS
        far = (stop > sinks) & (earliest + QUERIES - first_key > window)
        if far | (stop > tl.minimum(earliest + ahead + 1, keys)):  # inner tiles need no mask
            near = (offset < sinks - first_key) | (offset > position - window)
            scores = tl.where((offset <= last) & near, scores, -float("inf"))
    return scores

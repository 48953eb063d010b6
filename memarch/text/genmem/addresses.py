"""Addresses, their tokens, and which of them a read or an insertion may generate."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile

from memarch.errors import UsageError

Address = tuple[int, ...]
"""A code for each level, or the first few of them."""
Allowed = Callable[[Address], list[int]]
"""The codes that may follow a prefix."""


@dataclass(frozen=True)
class AddressSpace:
    levels: tuple[int, ...]

    def __post_init__(self) -> None:
        if not self.levels or min(self.levels) < 2:
            raise UsageError(f"every level needs at least 2 codes, got {list(self.levels)}")

    @property
    def capacity(self) -> int:
        return math.prod(self.levels)

    @property
    def tokens(self) -> list[str]:
        return [_token(n, code) for n, size in enumerate(self.levels) for code in range(size)]

    def spell(self, address: Address) -> str:
        return "".join(_token(level, code) for level, code in enumerate(address))

    def check(self, address: Address) -> None:
        if len(address) != len(self.levels) or not all(
            type(code) is int and 0 <= code < size
            for code, size in zip(address, self.levels, strict=True)
        ):
            raise UsageError(f"{address} is not an address under the levels {list(self.levels)}")

    def anywhere(self, prefix: Address) -> list[int]:
        return list(range(self.levels[len(prefix)]))

    def occupied(self, addresses: Iterable[Address]) -> Allowed:
        children: dict[Address, set[int]] = defaultdict(set)
        for address in addresses:
            for level, code in enumerate(address):
                children[address[:level]].add(code)
        return lambda prefix: sorted(children[prefix])

    def free(self, addresses: Iterable[Address]) -> Allowed:
        held = Counter(a[: level + 1] for a in addresses for level in range(len(a)))

        def allowed(prefix: Address) -> list[int]:
            room = math.prod(self.levels[len(prefix) + 1 :])
            return [code for code in self.anywhere(prefix) if held[*prefix, code] < room]

        return allowed


def shared_levels(first: Address, second: Address) -> int:
    """The length of the common prefix. A match below a mismatch means nothing."""
    return sum(takewhile(bool, map(int.__eq__, first, second)))


def _token(level: int, code: int) -> str:
    return f"<SID_L{level + 1}_{code}>"

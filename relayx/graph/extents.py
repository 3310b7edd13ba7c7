"""The length of an axis as a number times symbols, so that shapes can be compared whatever the batch is."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any


class Unnamed:
    """A symbol for a length that the IR has no name for."""


@dataclass(frozen=True)
class Extent:
    number: int | Fraction
    #: Each symbol with its power.
    symbols: frozenset[tuple[Hashable, int]] = frozenset()
    #: The IR's own spelling, if the extent was read from it.
    native: Any = field(default=None, compare=False)

    @classmethod
    def of(cls, symbol: Hashable) -> Extent:
        return cls(1, frozenset({(symbol, 1)}))

    @property
    def is_static(self) -> bool:
        return not self.symbols and self.number.denominator == 1

    @property
    def is_named(self) -> bool:
        """Whether the IR can spell it."""
        return not any(isinstance(symbol, Unnamed) for symbol, _ in self.symbols)

    def __int__(self) -> int:
        return int(self.number)

    def __mul__(self, other: Extent) -> Extent:
        return Extent(self.number * other.number, self._joined(other, 1))

    def __truediv__(self, other: Extent) -> Extent:
        whole, rest = divmod(self.number, other.number)
        return Extent(Fraction(self.number, other.number) if rest else whole, self._joined(other, -1))

    def divides(self, other: Extent) -> bool:
        """Whether it does for every value of the symbols."""
        quotient = other / self
        return quotient.number.denominator == 1 and all(power > 0 for _, power in quotient.symbols)

    def _joined(self, other: Extent, sign: int) -> frozenset[tuple[Hashable, int]]:
        if not other.symbols:
            return self.symbols
        powers = Counter(dict(self.symbols))
        powers.update({symbol: sign * power for symbol, power in other.symbols})
        return frozenset(item for item in powers.items() if item[1])


ONE = Extent(1)
Shape = tuple[Extent, ...]


def product(extents: Iterable[Extent]) -> Extent:
    return math.prod(extents, start=ONE)


def filled(extents: Iterable[Extent | None]) -> Shape:
    """With a symbol of its own for each extent that is unknown."""
    return tuple(extent or Extent.of(Unnamed()) for extent in extents)

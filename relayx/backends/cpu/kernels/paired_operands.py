"""The operands of Winograd's inner product, which adds data to weights, and so needs them to be of one size.

    x[k] w[k, j]  ==  (x[k] d[k] / r) (w[k, j] / d[k] / c[j]) r c[j]

All the factors are powers of two, so they round nothing. `d` and `c` give each row and each column of the weights a
root mean square near 1, and `r` does that for a row of data. `d` has random signs, so that the terms which the method
adds and takes off again cancel as they go, even if all the data is positive.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.kernels.reductions import across_lanes
from relayx.backends.cpu.kernels.tiles import LINE, PAIRED_STEPS
from relayx.backends.toolkit import View, broadcast, ceil_div, constant, lanes_of, splat, static, tir

#: The range of a factor. Within it, neither its reciprocal nor its product with `r` overflows.
_MIN_FACTOR, _MAX_FACTOR = 2.0**-126, 2.0**60
#: Weights are sparse if, for one of these, a row or a column has more than two and this share of them below this size
#: once they are scaled. Chance puts about as great a share of trained weights below a size as that size is.
_SPARSE = ((1 / 4, 2.0**-6), (2.0**-10, 2.0**-16))
_FRACTION_BITS, _BIAS = 23, 127
#: Three facts follow a packed row and a zero: the sum of the products of its pairs; `r`, which is 0 for a row of zeros;
#: and whether its mean square is not a normal number. Such a row may hold an infinity, and needs a plain product.
PAIR_SUM, FACTOR, IS_ABNORMAL = 1, 2, 3


@dataclass(frozen=True)
class Weights:
    """Weights of (batch, depth, columns) after scaling, with `d`, and `c` as (batch, columns)."""

    scaled: np.ndarray
    along_depth: np.ndarray
    along_columns: np.ndarray

    @staticmethod
    def of(weights: np.ndarray) -> Weights | None:
        """Returns None unless the weights are dense, finite, not huge, and not all integers.

        Every value of a row of data adds to the error of every result. A plain product spares the results that give it
        no weight, and a filter bank or a selection relies on that. It is also exact for a table of integers.
        """

        def mean_squares(kept: str, other: str, divisors: np.ndarray) -> np.ndarray:
            inverse = np.divide(1, divisors, out=np.zeros_like(divisors), where=divisors > 0)
            sums = np.einsum(f"bkj,bkj,{other}->{kept}", weights, weights, inverse, dtype="float64")
            return np.asarray(sums / max(np.count_nonzero(divisors), 1))

        columns = mean_squares("bj", "k", np.ones(weights.shape[1]))
        if not np.all(columns < _MAX_FACTOR**2 / weights.size) or not any((row % 1).any() for row in weights[0]):
            return None
        rows = _factors(mean_squares("k", "bj", columns))
        rows = np.maximum(rows / max(rows.max(), 1), _MIN_FACTOR * (rows > 0))
        columns = _factors(mean_squares("bj", "k", rows**2))
        rows *= np.random.default_rng(0).choice([-1, 1], len(rows))
        scaled = weights * (1 / np.where(columns, columns, 1)).astype("float32")[:, None]
        scaled *= (1 / np.where(rows, rows, 1)).astype("float32")[:, None]
        is_live = (np.abs(rows) > _MIN_FACTOR)[:, None] & (columns > _MIN_FACTOR)[:, None]
        if columns.max() > _MAX_FACTOR or _is_sparse(scaled, is_live):
            return None
        return Weights(scaled, rows.astype("float32"), columns.astype("float32"))

    def pair_sums(self) -> np.ndarray:
        """Returns the sum of the products of each column's pairs."""
        second = self.scaled[:, 1::PAIRED_STEPS]
        first = self.scaled[:, ::PAIRED_STEPS][:, : second.shape[1]]
        return np.asarray(np.einsum("bkj,bkj->bj", first, second, dtype="float64"), "float32")


def _is_sparse(scaled: np.ndarray, is_live: np.ndarray) -> bool:
    """`is_live` leaves out the rows and the columns that are all zeros, which take no part."""
    sizes, lengths = np.abs(scaled), {axis: np.count_nonzero(is_live, axis).max() for axis in (1, 2)}
    for share, size in _SPARSE:
        is_small = (sizes < size) & is_live
        if any(np.count_nonzero(is_small, axis).max() > 2 + share * length for axis, length in lengths.items()):
            return True
    return False


def _factors(mean_squares: np.ndarray) -> np.ndarray:
    """Returns the power of two that is nearest to each root, or 0 for 0."""
    exponents = np.round(np.log2(np.maximum(mean_squares, _MIN_FACTOR**2)) / 2)
    return np.where(mean_squares > 0, 2.0**exponents, 0)


class Rows:
    """Packs data of (batch, rows, depth), scaled and padded with zeros to `depth`. For a convolution that is im2col."""

    def __init__(self, view: View, weights: Weights, depth: int) -> None:
        self._view, self.length = view, ceil_div(depth, LINE) * LINE
        self.factors = constant(weights.along_depth)
        self.pairs = constant(np.arange(PAIRED_STEPS * LINE) % PAIRED_STEPS == 0, "float32")
        #: An odd number of cache lines, so as to use every set of L1.
        self.pitch = (static(self.length) // LINE + 1 | 1) * LINE

    def pack(self, e: Emitter, packed: Memory, item: Any, first: Any, count: Any) -> None:
        """Packs `count` rows of an item, from `first` on."""
        with e.loop(count) as row, e.local(PAIRED_STEPS * e.machine.lanes) as sums:
            start = e.let(row * self.pitch)
            squares = self._copy(
                e, _Sums.cleared(e, sums), packed, start, e.let(self._view.at(item, e.let(first + row)))
            )
            # Doubling the mean square makes the halved exponent round to the nearest.
            bits = tir.reinterpret("int32", squares * splat(2 / static(self._view.shape[2]), "float32", 1))
            exponent = e.let_opaque(bits >> _FRACTION_BITS & 0xFF)
            half = e.let((exponent + _BIAS) >> 1)
            factor, scale = (e.let(tir.reinterpret("float32", x << _FRACTION_BITS)) for x in (half, 2 * _BIAS - half))
            packed.store(start + self.length + PAIR_SUM, self._scale(e, _Sums.cleared(e, sums), packed, start, scale))
            packed.store(start + self.length + FACTOR, factor)
            with e.when(tir.any(exponent < 1, exponent > 2 * _BIAS)):
                self._mark(e, _Sums.cleared(e, sums), packed, start)

    def _copy(self, e: Emitter, sums: _Sums, packed: Memory, start: Any, source: Any) -> Any:
        """Copies a row, times `d`. Returns the sum of its squares."""
        view, vector = self._view, e.machine.lanes
        *outer, (run, stride) = view.axes[2]
        for at in range(static(view.shape[2]) // vector * vector, static(self.length) + 1, vector):
            packed.store(start + at, splat(0, "float32", vector))
        with ExitStack() as loops:
            tap: Any = 0
            for extent, outer_stride in outer:
                index = loops.enter_context(e.loop(extent))
                source, tap = source + index * outer_stride, tap * extent + index
            for first, count in e.spans(run, PAIRED_STEPS * vector):
                for at, lanes in e.vectors(count):
                    place = e.let(tap * run + first + at)
                    value = e.memory(view.base).load(source + (first + at) * stride, lanes, stride)
                    value = e.let(value * e.memory(self.factors.base).load(place, lanes))
                    packed.store(start + place, value)
                    sums.add(at, value, value)
        return sums.total()

    def _scale(self, e: Emitter, sums: _Sums, packed: Memory, start: Any, scale: Any) -> Any:
        """Scales a packed row. Returns the sum of the products of its pairs."""
        for first, count in e.spans(self.length, PAIRED_STEPS * e.machine.lanes):
            for at, lanes in e.vectors(count):
                scales, place = broadcast(scale, lanes), e.let(start + first + at)
                value = e.let(packed.load(place, lanes) * scales)
                sums.add(
                    at, value, packed.load(place + 1, lanes) * (e.memory(self.pairs.base).load(at, lanes) * scales)
                )
                packed.store(place, value)
        return sums.total()

    def _mark(self, e: Emitter, sums: _Sums, packed: Memory, start: Any) -> None:
        """Corrects the facts of a row whose mean square is not a normal number."""
        vector = e.machine.lanes
        with e.loop(self.length // vector) as step:
            value = packed.load(start + step * vector, vector)
            sums.add(0, tir.abs(value), splat(1, "float32", vector))
        zero, facts = splat(0, "float32", 1), start + self.length
        packed.store(facts + IS_ABNORMAL, total := sums.total())
        packed.store(facts + FACTOR, tir.Select(tir.EQ(total, zero), zero, packed.load(facts + FACTOR)))


@dataclass(frozen=True)
class _Sums:
    """A sum of products in a few vectors, which hide the latency of a multiply-add."""

    e: Emitter
    memory: Memory

    @staticmethod
    def cleared(e: Emitter, memory: Memory) -> _Sums:
        for at, lanes in e.vectors(PAIRED_STEPS * e.machine.lanes):
            memory.store(at, splat(0, "float32", lanes))
        return _Sums(e, memory)

    def add(self, at: int, first: Any, second: Any) -> None:
        self.memory.store(at, first * second + self.memory.load(at, lanes_of(first)))

    def total(self) -> Any:
        lanes = self.e.machine.lanes
        vectors = [self.memory.load(i * lanes, lanes) for i in range(PAIRED_STEPS)]
        return self.e.let(across_lanes(self.e, "sum", vectors, lanes))

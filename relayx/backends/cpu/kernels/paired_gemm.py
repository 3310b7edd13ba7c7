"""Float32 products by Winograd's inner product, for CPUs whose adders would otherwise stand idle.

    x0 w0 + x1 w1  ==  (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two terms belong to a row and to a column, so a pair of steps takes a tile one multiply-add and two additions.
With a plain step after each pair, the adders and the multipliers are equally busy. Three steps take the time of two.

The loops are those of `gemm`. A thread that comes to another block of rows first packs it, into memory of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from relayx.backends.cpu import narrow
from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.kernels import gemm
from relayx.backends.cpu.kernels.paired_operands import FACTOR, IS_ABNORMAL, PAIR_SUM, Rows, Weights
from relayx.backends.cpu.kernels.tiles import PAIRED_STEPS, Tiling, pack, with_traffic
from relayx.backends.cpu.machine import Machine
from relayx.backends.toolkit import (
    BlockQuantized,
    Contraction,
    Kernel,
    Matmul,
    Tensor,
    View,
    broadcast,
    ceil_div,
    constant,
    splat,
    static,
    tir,
    to_index,
)

#: A block of deeper rows would leave the cache.
_MAX_DEPTH = 1 << 13
#: To pack a row, apart from its vectors; to pack a vector; to gather an element; and to correct a vector of results.
_ROW_CYCLES, _VECTOR_CYCLES, _GATHERING_CYCLES, _RESULT_CYCLES = 30, 4, 1, 3
#: The share of the plain product's time that it must stay under to be worth its error.
_MAX_SHARE = 0.86


class PairedGemm(gemm.TiledGemm):
    """A `TiledGemm` of scaled operands, which corrects its sums before the epilogue."""

    def __init__(
        self, e: Emitter, kernel: Kernel, left: View, weights: Weights, bias: np.ndarray | None, tiling: Tiling
    ) -> None:
        batch, rows, depth = left.shape
        padded = _padded_depth(e.machine, tiling, static(depth))
        self._rows = Rows(left, weights, padded)
        self._shares_rows = not any(stride for _, stride in left.axes[0])
        axes = ((batch, 0),), ((rows, self._rows.pitch),), ((padded, 1),)
        right = constant(np.pad(weights.scaled, ((0, 0), (0, padded - static(depth)), (0, 0))))
        super().__init__(
            e,
            kernel,
            View(Tensor(rows * self._rows.pitch, "float32", ()), 0, axes),
            right,
            -weights.pair_sums(),
            tiling,
        )
        factors = weights.along_columns
        biases = np.zeros_like(factors) if bias is None else bias.reshape(-1, factors.shape[1])
        facts = np.stack(np.broadcast_arrays(factors, biases), axis=1)
        self._column_facts = constant(pack(facts, tiling.width))
        self.constants = self.packed, self.biases, self._column_facts, self._rows.factors, self._rows.pairs

    @contextmanager
    def _each_thread(self, tiles: int) -> Iterator[None]:
        e, self._most_rows = self._e, tiles * self.tiling.height
        # The item, the first row and the end of the rows that are packed.
        with e.part(self.left.base, 0, self._most_rows * self._rows.pitch), e.local(3, "int32") as self._held:
            for i in range(3):
                self._held.store(i, to_index(-1))
            yield

    def _enter_block(self, item: Any, begin: Any, end: Any) -> None:
        e, tiling = self._e, self.tiling
        self._origin = first = e.let(tiling.first_row(begin))
        last = e.let(tir.min(to_index(tiling.first_row(end)), to_index(tiling.rows)))
        wanted = [*map(to_index, (0 if self._shares_rows else item, first, last))]
        with e.when(tir.any(*(self._held.load(i) != value for i, value in enumerate(wanted)))):
            for i, value in enumerate(wanted):
                self._held.store(i, value)
            with e.outlined():
                self._rows.pack(e, e.memory(self.left.base), item, first, last - first)

    def _data(self, left: View, row: Any) -> tuple[View, Any]:
        return replace(left, axes=(((self._most_rows, self._rows.pitch),), left.axes[1])), row - self._origin

    def _start(self, item: Any, panel: Any, first: Any) -> Callable[[Any, int], Any]:
        e, columns, top = self._e, super()._start(item, panel, first), self._e.let(first - self._origin)
        return lambda row, at: columns(row, at) - broadcast(self._fact(top + row, PAIR_SUM), e.machine.lanes)

    def _fact(self, row: Any, number: int) -> Any:
        return self._e.memory(self.left.base).load(row * self._rows.pitch + self._rows.length + number)

    def _results(self, sums: Memory, item: Any, panel: Any, row: Any) -> Callable[[Any, int], Any]:
        e, table, row = self._e, self._column_facts, self._e.let(row - self._origin)
        scale, columns = e.let(self._fact(row, FACTOR)), e.let(table.at(item, panel))
        with e.when(tir.reinterpret("int32", self._fact(row, IS_ABNORMAL)) != 0):
            self._multiply_plainly(sums, item, panel, row)

        def result(at: Any, lanes: int) -> Any:
            factor, bias = (e.memory(table.base).load(columns + i * self.tiling.width + at, lanes) for i in range(2))
            return sums.load(at, lanes) * e.let(factor * broadcast(scale, lanes)) + bias

        return result

    def _multiply_plainly(self, sums: Memory, item: Any, panel: Any, row: Any) -> None:
        e, data = self._e, self._e.memory(self.left.base)
        for at, lanes in e.spans(self.tiling.width, self.tiling.lanes):
            with e.local(lanes) as total:
                total.store(0, splat(0, "float32", lanes))
                with e.loop(e.let_opaque(to_index(self.left.shape[2]))) as k:
                    weights = narrow.load(e, self.packed.base, self.packed.at(item, panel, k, at), lanes)
                    total.store(0, data.load(row * self._rows.pitch + k, lanes, 0) * weights + total.load(0, lanes))
                sums.store(at, total.load(0, lanes))


def emit_product(e: Emitter, kernel: Kernel, tensor: Contraction, left: View, right: View) -> bool:
    """Writes a product if the method suits it and is faster, and tells whether it did."""
    if not (_may_pair(e.machine, tensor, left, right) and (tiling := _faster_tiling(e.machine, left, right))):
        return False
    array = right.array()
    if isinstance(tensor, Matmul) and narrow.stored(e.machine, array).dtype != "float32":
        return False
    if not (weights := Weights.of(array)):
        return False
    product = PairedGemm(e, kernel, left, weights, tensor.bias, tiling)
    if not e.repeats([kernel], left, product.constants):
        product.emit(kernel.size, gemm.streams(e.machine, left, right))
    return True


def _may_pair(machine: Machine, tensor: Contraction, left: View, right: View) -> bool:
    """Quantised data stays exact, since its results are about to be rounded."""
    if not (machine.has_adders and left.dtype == "float32" and tensor.levels is None and right.is_constant):
        return False
    is_distinct = all(stride for _, stride in right.axes[0])
    return is_distinct and not isinstance(right.base, BlockQuantized) and 1 < static(right.shape[1]) <= _MAX_DEPTH


def _faster_tiling(machine: Machine, left: View, right: View) -> Tiling | None:
    rows, (_, depth, columns) = left.shape[1], right.static_shape
    plain, paired = (Tiling.choose(machine, rows, columns, is_paired=flag) for flag in (False, True))
    run, stride = left.axes[2][-1]
    pieces = depth // static(run) * (static(run) // machine.lanes + (static(run) % machine.lanes).bit_count())
    packing = _ROW_CYCLES + pieces * _VECTOR_CYCLES + (0 if stride == 1 else depth * _GATHERING_CYCLES)
    extra = static(paired.likely.rows) * (packing + _RESULT_CYCLES * ceil_div(columns, machine.lanes))
    cycles = with_traffic(_padded_depth(machine, paired, depth) * paired.cycles(columns) + extra, 4 * depth * columns)
    return paired if cycles < _MAX_SHARE * with_traffic(depth * plain.cycles(columns), 4 * depth * columns) else None


def _padded_depth(machine: Machine, tiling: Tiling, depth: int) -> int:
    """Returns the least depth from this one on that is whole slices, or whole groups of steps if it needs none."""
    sizes = gemm.slice_sizes(machine, tiling, depth)
    return static(min(ceil_div(depth, size) * size for size in sizes[: len(sizes) // 8 + 1] or [PAIRED_STEPS]))

"""Products with weights of 4 or 8 bits in blocks, which are unpacked in registers.

    for row, group of the depth:          # a group is a block, or 32 elements of one
      digits, step, total = the data as the instructions take it, its unit, and its sum
    for block of rows, panel:             # shared among threads
      for tile of rows, group:
        sums = digits . levels            # in registers
        result += (sums * step - total * zero) * scale

If the weights allow it and the CPU has dot products of bytes, the digits are int8. Levels of 8 bits then take two
passes of 4, since AVX2 would saturate on them. Otherwise the digits are floats: a level is masked where it lies in its
lane, and the digit is divided by as much as that multiplies the level, which is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayx.backends.cpu import narrow, packed_dot
from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.kernels import gemv
from relayx.backends.cpu.kernels.block_panels import BlockPanels
from relayx.backends.cpu.kernels.maps import Epilogue, emit_copy
from relayx.backends.cpu.kernels.reductions import across_lanes
from relayx.backends.cpu.kernels.tiles import Blocks, Tiling, pack, row_offsets
from relayx.backends.toolkit import (
    Kernel,
    Tensor,
    View,
    broadcast,
    ceil_div,
    constant,
    div_mod,
    estimate,
    is_static,
    multiply_add,
    splat,
    static,
    tir,
    to_index,
    vector_type,
)

#: From here on float32 holds only integers. So a small number added to it is rounded, and left in the low bits.
_ROUNDER = 3 << 22
#: Tiles that read a panel while it is in L1.
_MAX_TILES = 16
_NIBBLES = 0x0F0F0F0F


def emit(e: Emitter, kernel: Kernel, left: View, panels: BlockPanels, bias: np.ndarray | None) -> None:
    """Writes the product of (1, rows, depth) and the transposed matrix of `panels`."""
    biases = None if bias is None else constant(pack(bias.reshape(1, 1, -1), panels.width)).base
    factors = constant([2.0 ** -(panels.bit_of(k) % 16) for k in range(panels.group)], "float32").base
    if e.repeats([kernel], panels, biases, factors):
        return
    product, rows = _Product(e, kernel, left.select(0), panels, biases, factors), left.shape[1]
    work = estimate(kernel.size) * panels.depth // 4
    for is_one in gemv.branches(e, rows, 1) if gemv.may_be_one(rows) else [False]:
        if is_one:
            gemv.emit(e, 1, panels.count, panels.width, "float32", work, product.multiply_row, product.finish_row)
        else:
            product.emit_tiles(work)


class _Product:
    """Making one writes the loop that computes the digits. Floats become digits by the `factors` of a group."""

    def __init__(
        self, e: Emitter, kernel: Kernel, left: View, panels: BlockPanels, bias: Tensor | None, factors: Tensor
    ) -> None:
        self._e, self._panels, self._rows, self._bias, self._factors = e, panels, left.shape[0], bias, factors
        self._is_integer = panels.allows_int8 and packed_dot.has_byte_products(e.machine)
        self._epilogue = Epilogue(e, kernel)
        groups = panels.depth // panels.group
        self._digits = Tensor(left.size, "int8" if self._is_integer else "float32", ()).view(left.shape)
        self._terms = Tensor(self._rows * groups * 2, "float32", ()).view((self._rows, groups, 2))
        run, stride = left.axes[1][-1]
        if stride != 1 or run % panels.group:
            emit_copy(e, left, left := Tensor(left.size, "float32", ()).view(left.shape))
        with e.loop(self._rows, work=2 * left.size) as row, e.loop(groups) as group:
            self._emit_digits(left, row, group)

    def _emit_digits(self, left: View, row: Any, group: Any) -> None:
        e, size = self._e, self._panels.group
        lanes = min(e.machine.lanes, size)
        source, target = (e.let(view.at(row, group * size)) for view in (left, self._digits))
        values = [e.let(e.memory(left.base).load(source + at, lanes)) for at in range(0, size, lanes)]
        terms, place = e.memory(self._terms.base), e.let(self._terms.at(row, group))
        if self._is_integer:
            peak = across_lanes(e, "max", [tir.abs(value) for value in values], lanes)
            step, rounder = e.let(peak * (1 / 127)), splat(_ROUNDER, "float32", lanes)
            # Below this, 127 / peak would overflow. NaN and infinities reach the result through the step.
            inverse = e.let(broadcast(127 / tir.max(peak, splat(1e-36, "float32", 1)), lanes))
            bits = [e.let(tir.reinterpret(vector_type("int32", lanes), x * inverse + rounder)) for x in values]
            digits = [e.let(number.astype(vector_type("int8", lanes))) for number in bits]
            wide = [digit.astype(vector_type("float32", lanes)) for digit in digits]
            total = across_lanes(e, "sum", wide, lanes) * step
            terms.store(place + 1, step)
        else:
            digits = [x * e.memory(self._factors).load(i * lanes, lanes) for i, x in enumerate(values)]
            total = across_lanes(e, "sum", values, lanes)
        terms.store(place, total * -(1.0 if self._panels.zeros else self._panels.zero))
        for i, digit in enumerate(digits):
            e.memory(self._digits.base).store(target + i * lanes, digit)

    def multiply_row(self, _item: Any, panels: Sequence[Any], results: Memory) -> None:
        self._multiply(0, 1, panels, results, gemv.ahead(self._e.machine) // 4)

    def finish_row(self, _item: Any, panel: Any, results: Memory) -> None:
        self._finish(0, 1, panel, results)

    def emit_tiles(self, work: int) -> None:
        e, panels, rows = self._e, self._panels, self._rows
        # Half of the registers hold sums. Unpacking takes the rest.
        most = e.machine.registers // 2 * e.machine.lanes // panels.width
        height = ceil_div(rows, ceil_div(rows, most)) if is_static(rows) else most
        tiling = Tiling(rows, static(height), panels.width // e.machine.lanes, e.machine.lanes)
        blocks = Blocks(tiling, _MAX_TILES)
        with e.loop(blocks.count * panels.count, work=work) as task:
            block, panel = map(e.let, div_mod(task, panels.count))
            begin, end, _, _ = blocks.bounds(e, block)
            with e.loop(end - begin) as within, e.local(most * panels.width) as results:
                first = e.let(tiling.first_row(number := e.let(begin + within)))
                for height in tiling.heights(e, number):
                    self._multiply(first, height, [panel], results, static(panels.lanes.stride(0) or 0))
                    count = height if is_static(rows) else tir.min(to_index(rows) - first, height)
                    self._finish(first, count, panel, results)

    def _finish(self, first: Any, rows: Any, panel: Any, results: Memory) -> None:
        e, width = self._e, self._panels.width
        for count in e.pieces(panel, self._panels.columns, width):
            with e.loop(rows) as i:
                for at, lanes in e.vectors(count, self._epilogue.together):
                    value = results.load(i * width + at, lanes)
                    if self._bias:
                        value += e.memory(self._bias).load(panel * width + at, lanes)
                    self._epilogue(first + i, panel * width + at, lanes, value)

    def _multiply(self, first: Any, height: int, taken: Sequence[Any], results: Memory, ahead: int) -> None:
        """Stores the product of some rows and some panels. The lanes that lie `ahead` are prefetched."""
        e, panels, lanes = self._e, self._panels, self._e.machine.lanes
        columns = [(panel, at) for panel in taken for at in range(0, panels.width, lanes)]
        cells = [(row, column) for row in range(height) for column in range(len(columns))]
        for cell in range(len(cells)):
            results.store(cell * lanes, splat(0, "float32", lanes))
        rows, terms = (row_offsets(e, view, first, height) for view in (self._digits, self._terms))
        with e.loop(panels.depth // panels.group) as group:
            starts = [e.let(panels.lanes.at(panel, group) + at) for panel, at in columns]
            for start in starts[:: panels.width // lanes]:
                for line in range(0, panels.lanes.static_shape[2] * panels.width, 16):
                    e.memory(panels.lanes.base).stream(start + ahead + line)
            block = e.let(div_mod(group, panels.block // panels.group)[0])
            places = [e.let(panels.scales.at(panel, block) + at) for panel, at in columns]
            for place in places[:: panels.width // lanes]:
                e.memory(panels.scales.base).stream(place + ahead // panels.lanes.static_shape[2])
            digits = [e.let(row + group * panels.group) for row in rows]
            for shift in (0, 4) if self._is_integer and panels.bits == 8 else (0,):
                sums = self._integer_sums(digits, starts, shift) if self._is_integer else self._sums(digits, starts)
                scales = [e.let(narrow.load(e, panels.scales.base, place, lanes)) for place in places]
                for cell, (row, column) in enumerate(cells):
                    term = self._term(sums[row][column], terms[row] + 2 * group, places[column], shift)
                    results.store(
                        cell * lanes, multiply_add(e, term, scales[column], results.load(cell * lanes, lanes))
                    )

    def _term(self, total: Any, terms: Any, place: Any, shift: int) -> Any:
        """Returns a group's product in units of its scale. The zero point goes with the pass over the lowest bits."""
        e, lanes, zeros = self._e, self._e.machine.lanes, self._panels.zeros
        offset, step = (broadcast(e.memory(self._terms.base).load(terms + i), lanes) for i in range(2))
        if shift:
            return total * (step * splat(1 << shift, "float32", lanes))
        offset = offset * narrow.load(e, zeros.base, place, lanes) if zeros else offset
        return multiply_add(e, total, step, offset) if self._is_integer else total + offset

    def _sums(self, rows: Sequence[Any], starts: Sequence[Any]) -> list[list[Any]]:
        """Returns the dot products of a group of floats, for each row and each vector of columns."""
        e, panels, lanes = self._e, self._panels, self._e.machine.lanes
        sums = [[splat(0, "float32", lanes)] * len(starts) for _ in rows]
        for k in range(panels.group):
            word, bit = divmod(panels.bit_of(k), 32)
            mask, shift = (splat(n, "int32", lanes) for n in (2**panels.bits - 1 << bit % 16, bit // 16 * 16))
            words = (e.memory(panels.lanes.base).load(start + word * panels.width, lanes) for start in starts)
            levels = [e.let((x >> shift & mask).astype(vector_type("float32", lanes))) for x in words]
            for i, row in enumerate(rows):
                digit = e.let(broadcast(e.memory(self._digits.base).load(row + k), lanes))
                sums[i] = [e.let(multiply_add(e, digit, *pair)) for pair in zip(levels, sums[i], strict=True)]
        return sums

    def _integer_sums(self, rows: Sequence[Any], starts: Sequence[Any], shift: int) -> list[list[Any]]:
        """Returns the dot products of a group of bytes with the four bits of each level from `shift` up, as floats."""
        e, panels, lanes = self._e, self._panels, self._e.machine.lanes
        sums = [[splat(0, "int32", lanes)] * len(starts) for _ in rows]
        for k in range(0, panels.group, 4):
            word, bit = divmod(panels.bit_of(k) + shift, 32)
            words = (e.memory(panels.lanes.base).load(start + word * panels.width, lanes) for start in starts)
            levels = [e.let(x >> splat(bit, "int32", lanes) & splat(_NIBBLES, "int32", lanes)) for x in words]
            for i, row in enumerate(rows):
                digits = e.let(broadcast(tir.reinterpret("int32", e.memory(self._digits.base).load(row + k, 4)), lanes))
                pairs = zip(sums[i], levels, strict=True)
                sums[i] = [e.let(packed_dot.add_byte_products(e, total, level, digits)) for total, level in pairs]
        return [[packed_dot.byte_totals(e, x).astype(vector_type("float32", lanes)) for x in row] for row in sums]

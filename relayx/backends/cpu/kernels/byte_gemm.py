"""Exact products of bytes on x86 without VNNI, by `pmaddubsw`, which takes twice the numbers that `pmaddwd` does.

    for group of steps:                   # as `byte_groups` has arranged them for this panel
      halves = offsets                    # two 16-bit sums in each lane
      for step: halves += broadcast(left[source of the step]) * weights
      tile += both halves

The loops around it are those of `gemm`. The halves fill the registers, so the tile stays where the epilogue reads it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from relayx.backends.cpu import integers, packed_dot
from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.kernels import gemm, gemv
from relayx.backends.cpu.kernels.byte_groups import Groups
from relayx.backends.cpu.kernels.tiles import LINE, Prefetch, Tile, Tiling, row_offsets
from relayx.backends.cpu.machine import Machine
from relayx.backends.toolkit import (
    Contraction,
    Kernel,
    Levels,
    View,
    broadcast,
    ceil_div,
    constant,
    is_static,
    offset_along,
    splat,
    static,
    tir,
)

#: The share of the time in int16 that the product must stay under.
_MAX_SHARE = 0.92
#: TIR would add the two parts of the address in 32 bits, and so in an instruction of their own.
_LOAD_WORD = """
define i32 @relayx_load_word(ptr %row, i32 %offset) {
  %address = getelementptr i8, ptr %row, i32 %offset
  %word = load i32, ptr %address, align 1
  ret i32 %word
}
"""
#: Adds to sums that stay in memory. Left to choose, LLVM would spill them, and copy them between slots of the stack.
_ADD_IN_MEMORY = """
define i32 @relayx_add_in_memory(ptr %address, {sums} %terms) {{
  %old = load volatile {sums}, ptr %address, align 4
  %new = add {sums} %old, %terms
  store volatile {sums} %new, ptr %address, align 4
  ret i32 0
}}
"""


class ByteGemm(gemm.TiledGemm):
    """A `TiledGemm` whose panels hold, for each group, the offsets and then the steps."""

    def __init__(self, e: Emitter, kernel: Kernel, tensor: Contraction, left: View, right: View) -> None:
        assert tensor.levels is not None and tensor.bias is not None
        tiling, (batch, _, columns) = gemm.choose_tiling(e.machine, left, right), right.static_shape
        groups = Groups.of(right.array(), tiling.width, _highest(tensor.levels))
        offsets, self._size = groups.offsets(_highest(tensor.levels)), groups.sources.shape[2]
        lanes = np.concatenate([offsets.view(packed_dot.LANE)[:, :, None], groups.weights.view(packed_dot.LANE)], 2)
        self._panels = constant(lanes.reshape(batch, ceil_div(columns, tiling.width), -1, tiling.width))
        added = offsets.sum(axis=(1, 3)).reshape(batch, -1)[:, :columns]
        super().__init__(e, kernel, left, right, (tensor.bias.reshape(-1, columns) - added).astype("int32"), tiling)
        self._has_offsets = is_static(*(stride for _, stride in left.axes[2]))
        sources = groups.sources.reshape(batch, static(self.panels), -1)
        #: For each step, the offset of its data in a row, or its number if the strides are dynamic.
        self.sources = constant(_offsets(left)[sources] if self._has_offsets else sources, "int32")

    def _pack(self, right: View, may_narrow: bool) -> View:
        return self._panels

    def _slices(self) -> None:
        return None

    def _open_tile(self, height: int, sums: Memory) -> AbstractContextManager[Tile]:
        return nullcontext(Tile(self._e, sums, height, self.tiling.vectors, is_paired=False))

    def _add_product(self, tile: Tile, item: Any, panel: Any, first: Any, prefetch: Prefetch | None) -> None:
        ahead, pace = prefetch.part(self.packed.shape[2], tile.width) if prefetch else (0, 0)
        rows = row_offsets(self._e, self.left.select(item), first, tile.height)
        self._add_groups(tile, rows, item, [panel], ahead, pace)

    def _add_streams(self, tile: Tile, item: Any, panels: Sequence[Any]) -> None:
        row = self._e.let(self.left.at(item))
        self._add_groups(tile, [row], item, panels, gemv.ahead(self._e.machine) // 4, self.tiling.width)

    def _add_groups(
        self, tile: Tile, rows: Sequence[Any], item: Any, panels: Sequence[Any], ahead: Any, pace: int
    ) -> None:
        """Adds the product of some rows and of panels that fill the tile together.

        It prefetches from `ahead` lanes after the start of each panel on, and `pace` lanes for each line of the panel.
        """
        e, width, lines = self._e, self.tiling.width, self._size + 1
        starts = [(e.let(self.packed.at(item, panel)), e.let(self.sources.at(item, panel))) for panel in panels]
        rows = [tir.address_of(e.memory(self.left.base).load(row)) for row in rows]
        e.define(_LOAD_WORD)
        e.define(_ADD_IN_MEMORY.format(sums=f"<{e.machine.lanes} x i32>"))
        with e.loop(groups := static(self.packed.shape[2]) // lines) as group:
            for number, (weights, sources) in enumerate(starts):
                for at in range(0, lines * pace, LINE):
                    e.memory(self.packed.base).stream(weights + ahead + group * (lines * pace) + at)
                halves = self._halves(rows, e.let(weights + group * (lines * width)), sources + group * self._size)
                for (row, column), value in halves.items():
                    self._add_halves(tile, (row, number * width + column), value, is_repeated=groups > 1)

    def _add_halves(self, tile: Tile, cell: tuple[int, int], halves: Any, is_repeated: bool) -> None:
        """Adds a group's sums to a cell. If there is no other group, the tile can stay in registers."""
        e = self._e
        if is_repeated:
            terms = packed_dot.add_halves(e, splat(0, "int32", e.machine.lanes), halves)
            e.emit(tir.Evaluate(tir.call_extern("int32", "relayx_add_in_memory", tile.address(cell), terms)))
        else:
            tile[cell] = packed_dot.add_halves(e, tile[cell], halves)

    def _halves(self, rows: Sequence[Any], start: Any, sources: Any) -> dict[tuple[int, int], Any]:
        """Returns the 16-bit sums for rows at these addresses, of the group at these places of the two constants."""
        e, lanes, width = self._e, self.tiling.lanes, self.tiling.width

        def line(number: int) -> dict[int, Any]:
            weights = e.memory(self.packed.base)
            return {at: e.let(weights.load(start + (number * width + at), lanes)) for at in range(0, width, lanes)}

        halves = {(row, at): offset for at, offset in line(0).items() for row in range(len(rows))}
        for step in range(self._size):
            source, weights = e.let(e.memory(self.sources.base).load(sources + step)), line(step + 1)
            source = source if self._has_offsets else e.let(offset_along(self.left.axes[2], source))
            for row, first in enumerate(rows):
                data = e.let(broadcast(tir.call_extern("int32", "relayx_load_word", first, source), lanes))
                for at, weight in weights.items():
                    halves[row, at] = e.let(packed_dot.add_byte_pairs(e, halves[row, at], data, weight))
        return halves


def emit_product(e: Emitter, kernel: Kernel, tensor: Contraction, left: View, right: View) -> None:
    product = ByteGemm(e, kernel, tensor, gemm.in_lanes(left), right)
    if not e.repeats([kernel], left, product.packed, product.biases, product.sources):
        product.emit(kernel.size, gemm.streams(e.machine, left, right))


def is_faster(machine: Machine, levels: Levels, matrices: np.ndarray) -> bool:
    """Estimates whether int8 weights of (batch, depth, columns) are small enough to gain over a product in int16."""
    width = Tiling.choose(machine, 128, matrices.shape[2], "int32").width
    return Groups.of(matrices, width, _highest(levels)).share < _MAX_SHARE


def _highest(levels: Levels) -> int:
    """Returns the greatest byte of the data, once it is shifted to have no sign."""
    shift = integers.least_shift(levels, "uint8")
    assert shift is not None
    return max(levels.high + shift, shift, 1)


def _offsets(left: View) -> np.ndarray:
    """Returns the offset in a row of each step of the depth."""
    return np.array([offset_along(left.axes[2], step) for step in range(static(left.shape[2]))])

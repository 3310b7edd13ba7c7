"""Matrix products, and convolutions as matrix products whose left operand is a view of the image.

for block of rows:                    # its part of the left operand stays in the second cache
  for panel of columns:               # packed, so that it is read in one run
    for tile of rows in the block:    # these three loops are one, shared evenly among any number of threads
      a register tile, then the epilogue
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from relayx.backends.cpu import bfloat16
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.kernels.maps import Epilogue
from relayx.backends.cpu.kernels.tiles import LINE, Prefetch, Tile, Tiling, pack
from relayx.backends.cpu.machine import Machine
from relayx.backends.primitives.extents import Size, ceil_div, estimate, is_static, larger, term
from relayx.backends.primitives.fusion import Kernel
from relayx.backends.primitives.values import splat
from relayx.backends.primitives.views import Constant, Tensor, View, constant, divide, merged
from relayx.compat import tir

#: An epilogue with more operations than this is a loop over the tile, not a copy for each register.
_LONGEST_UNROLLED = 5


class TiledProduct:
    """(batch, rows, depth) by (batch, depth, columns). If the kernel's rows are longer, the batch runs along them.

    Making one packs the right operand. `bias` has a value for each column, of every item or of each.
    A left operand of bfloat16 has half the depth: one step for each pair.
    """

    def __init__(
        self, e: Emitter, kernel: Kernel, left: View, right: View, bias: np.ndarray | None, tiling: Tiling
    ) -> None:
        self._e, self._left, self._tiling, self._columns = e, left, tiling, right.shape[2]
        self._is_grouped = kernel.columns != self._columns
        self._biases = None if bias is None else constant(pack(bias.reshape(-1, 1, self._columns), tiling.width))
        self.packed = _packed(e, right, tiling.width, in_pairs=left.dtype == bfloat16.NUMBER)
        self._is_large = 4 * estimate(kernel.size, 1) > e.machine.l2 and isinstance(right.base, Constant)
        self.panels = self.packed.shape[1]
        self.epilogue = Epilogue(e, kernel)

    def emit_tile(self, item: Any, panel: Any, index: Any, prefetch: Prefetch | None = None) -> None:
        e, tiling, biases = self._e, self._tiling, self._biases
        first = e.let(tiling.first_row(index))
        row, column = (first, item * self._columns) if self._is_grouped else (item * tiling.rows + first, 0)
        bias_at = e.let(biases.at(item, panel) if biases else 0)

        def initial(_: int, at: int) -> Any:
            return (
                e.memory(biases.base).load(bias_at + at, tiling.lanes) if biases else splat(0, "float32", tiling.lanes)
            )

        for height in tiling.heights(e, index):
            with Tile.open(e, height, tiling.vectors) as tile:
                for i, at in tile.cells if self._is_large else ():
                    if at % LINE == 0:
                        self.epilogue.prefetch(row + i, column + panel * tiling.width + at)
                tile.fill(initial)
                start = e.let(self.packed.at(item, panel))
                tile.add_product(self._left.select(item), first, e.memory(self.packed.base), start, prefetch)
                rows = height if is_static(tiling.rows) else e.let(tir.min(term(tiling.rows) - first, height))
                for count in e.pieces(panel, self._columns, tiling.width):
                    self._finish(tile, rows, count, row, column + panel * tiling.width)

    def _finish(self, tile: Tile, rows: Any, count: Size, row: Any, column: Any) -> None:
        """Run the epilogue on the first `rows` rows and `count` columns of a tile."""
        e, lanes, width = self._e, self._tiling.lanes, tile.width
        if self.epilogue.cost <= _LONGEST_UNROLLED and count % lanes == 0:
            for i in range(tile.height):
                with e.when(i == 0 or i < rows):
                    for at in range(0, count, lanes):
                        self.epilogue(row + i, column + at, lanes, tile[i, at])
            return
        with e.local(tile.height * width) as sums:
            tile.spill(sums, 0, width)
            with e.loop(rows) as i:
                for at, some in e.vectors(count, self.epilogue.together):
                    self.epilogue(row + i, column + at, some, sums.load(i * width + at, some))


def emit_product(e: Emitter, kernel: Kernel, left: View, right: View, bias: np.ndarray | None) -> None:
    if left.dtype == bfloat16.NUMBER:
        *outer, (run, _) = left.axes[2]
        left = replace(left, axes=(*left.axes[:2], merged([*outer, (run // 2, 2)])))
    (batch, rows, depth), columns = left.shape, right.shape[2]
    tiling = Tiling.choose(e.machine, rows, columns)
    product = TiledProduct(e, kernel, left, right, bias, tiling)
    block, share = (_block(e.machine, each, left, columns) for each in (tiling, tiling.likely))
    blocks = ceil_div(tiling.tiles, block)
    streams = isinstance(product.packed.base, Constant) and (share > 1 or tiling.tiles == 1)

    work = estimate(kernel.size) * (estimate(depth) // 4 + product.epilogue.cost)
    with e.loop(batch * blocks * product.panels * block, work=work) as task:
        rest, within = divide(task, block)
        rest, panel = divide(rest, product.panels)
        item, block_index = divide(rest, blocks)
        item, panel, index = e.let(item), e.let(panel), e.let(block_index * block + within)
        with e.when(blocks * block == tiling.tiles or index < term(tiling.tiles)):
            product.emit_tile(item, panel, index, Prefetch(within, share) if streams else None)


def _block(machine: Machine, tiling: Tiling, left: View, columns: Size) -> Size:
    """Tiles in a block. Weights that fit the cache beside the data are best swept once for each tile."""
    batch, rows, depth = map(estimate, left.shape)
    if 4 * depth * estimate(columns) <= machine.l2 // 4:
        return 1
    # The windows of a convolution overlap, so a row adds less than its depth to what the cache holds.
    items = batch if all(stride for _, stride in left.axes[0]) else 1
    row_bytes = min(4 * depth, np.dtype(left.dtype).itemsize * max(estimate(left.base.size) // (items * rows), 1))
    tiles = larger(tiling.tiles, 1)
    return ceil_div(tiles, ceil_div(tiles, max(machine.l2 // 2 // (row_bytes * tiling.height), 8)))


def _packed(e: Emitter, right: View, width: int, in_pairs: bool) -> View:
    """(batch, panel, depth, width). A matrix that the batch repeats is packed once."""
    distinct = tuple(factor for factor in right.axes[0] if factor[1])
    once = View(right.base, right.offset, (distinct, *right.axes[1:]))
    if once.is_constant:
        packed = constant(pack(bfloat16.paired_rows(once.array()) if in_pairs else once.array(), width))
    else:
        packed = _emit_packing(e, once, width, in_pairs)
    strides, size = [], packed.shape[1] * packed.shape[2] * width
    for extent, stride in reversed(right.axes[0]):
        strides.append((extent, size if stride else 0))
        size *= extent if stride else 1
    return View(packed.base, 0, (tuple(reversed(strides)), *packed.axes[1:]))


def _emit_packing(e: Emitter, right: View, width: int, in_pairs: bool) -> View:
    batch, depth, columns = right.shape
    together, dtype = (2, bfloat16.PAIR) if in_pairs else (1, "float32")
    panels, steps, stride = ceil_div(columns, width), depth // together, right.stride(2) or 0
    packed = Tensor(batch * panels * steps * width, dtype, ()).view((batch, panels, steps, width))
    with e.loop(batch * panels, work=packed.size) as task:
        item, panel = map(e.let, divide(task, panels))
        for count in e.pieces(panel, columns, width):
            with e.loop(steps) as step:
                rows = [e.let(right.at(item, step * together + i, panel * width)) for i in range(together)]
                start = e.let(packed.at(item, panel, step))
                for at, lanes in e.vectors(width if count != width else 0):
                    e.memory(packed.base).store(start + at, splat(0, dtype, lanes))
                for at, lanes in e.vectors(count):
                    values = [e.memory(right.base).load(row + at * stride, lanes, stride) for row in rows]
                    e.memory(packed.base).store(start + at, bfloat16.paired(e, *values) if in_pairs else values[0])
    return packed

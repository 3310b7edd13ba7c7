"""Matrix products, and convolutions as matrix products whose left operand is a view of the image.

for block of rows:                    # its part of the left operand stays in L2
  for panel of columns:               # packed, so that it is read in one run
    for tile of rows in the block:    # these three loops are one, shared evenly among any number of threads
      a register tile, then the epilogue

A deep panel would not stay in L2 while the next arrives. Then a thread takes all the tiles of a block
through one slice of the depth after another, and keeps their sums in memory of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from relayx.backends.cpu import narrow, packed_dot
from relayx.backends.cpu.emitter import Emitter, Memory, Share
from relayx.backends.cpu.kernels import dots, gemv
from relayx.backends.cpu.kernels.maps import Epilogue
from relayx.backends.cpu.kernels.tiles import LINE, Blocks, Prefetch, Tile, Tiling, pack
from relayx.backends.cpu.machine import Machine
from relayx.backends.toolkit import (
    Constant,
    Dim,
    Kernel,
    Matmul,
    Tensor,
    View,
    ceil_div,
    coalesce,
    constant,
    div_mod,
    estimate,
    is_static,
    maximum,
    splat,
    static,
    tir,
    to_index,
)

#: An epilogue with more operations than this is a loop over the tile, not a copy for each register.
_MAX_UNROLLED_COST = 5
#: Bytes of a panel's slice, which stays in L1.
_SLICE = 24 << 10
#: Blocks that go by slices are small enough for their sums to stay in the cache, and for threads to share them out.
_MAX_SLICED_TILES, _MIN_TASKS = 24, 8
#: With fewer rows, a block would wait for its weights.
_MIN_BLOCK_ROWS = 48


class TiledGemm:
    """Writes the product of (batch, rows, depth) and (batch, depth, columns) in register tiles.

    If the kernel's rows are longer, the batch runs along them.

    Making one packs the right operand. `bias` has a value for each column, of every item or of each.
    The depth of a left operand of 16 or 8 bits is counted in packed 32-bit lanes.
    """

    def __init__(
        self, e: Emitter, kernel: Kernel, left: View, right: View, bias: np.ndarray | None, tiling: Tiling
    ) -> None:
        self._e, self._left, self._tiling, self._columns = e, left, tiling, right.shape[2]
        self._is_grouped, self._dtype = kernel.columns != self._columns, right.dtype
        bias = None if bias is None else pack(bias.reshape(-1, 1, static(self._columns)), tiling.width)
        self.biases = None if bias is None else constant(bias)
        in_place = _in_place(right, tiling) if left.dtype == right.dtype else None
        self.packed = in_place or _packed(e, right, tiling.width, left.dtype, isinstance(kernel.anchor, Matmul))
        self._has_weights = isinstance(right.base, Constant)
        self.panels = self.packed.shape[1]
        self.epilogue = Epilogue(e, kernel)

    def emit_tile(self, item: Any, panel: Any, index: Any, prefetch: Prefetch | None = None) -> None:
        e, tiling = self._e, self._tiling
        first = e.let(tiling.first_row(index))
        (row, column), bias = self._corner(item, panel, first), self._bias(item, panel)
        for height in tiling.heights(e, index):
            with Tile.open(e, height, tiling.vectors, self._dtype) as tile:
                for i, at in tile.cells if self._has_weights else ():
                    if at % LINE == 0:
                        self.epilogue.prefetch(row + i, column + at)
                tile.fill(lambda _, at: bias(at))
                tile.add_product(self._left.select(item), first, self.packed.select(item, panel), prefetch)
                rows = height if is_static(tiling.rows) else e.let(tir.min(to_index(tiling.rows) - first, height))
                for count in e.pieces(panel, self._columns, tiling.width):
                    self._finish(tile, rows, count, row, column)

    def emit_block(self, item: Any, panel: Any, blocks: Blocks, index: Any, share: Share, slices: View) -> None:
        """Writes one block of tiles, a slice of the depth at a time.

        `slices` is the left operand as (batch, slice, rows, depth).
        """
        e, packed, width = self._e, self.packed, self._tiling.width
        begin, end, first_row, last_row = blocks.bounds(e, index, share)
        bias = self._bias(item, panel)
        with e.scratch(blocks.most_rows * width, self._dtype) as sums:
            with e.loop(blocks.most_rows) as i:
                for at, _ in e.vectors(width):
                    sums.store(i * width + at, bias(at))
            with e.loop(slices.shape[1]) as part:
                right = View(packed.base, e.let(packed.at(item, panel, part * slices.shape[3])), packed.axes[2:])
                for tile, first, prefetch in blocks.sweep(e, begin, end, self._dtype):
                    place = e.let((first - first_row) * width)
                    tile.load(sums, place, width)
                    tile.add_product(slices.select(item, part), first, right, prefetch)
                    tile.spill(sums, place, width)
            for count in e.pieces(panel, self._columns, width):
                self._finish_rows(sums, last_row - first_row, count, *self._corner(item, panel, first_row))

    def emit_row(self, work: int) -> None:
        """Writes the whole product, for one row."""
        e, packed, width = self._e, self.packed, self._tiling.width

        def multiply(item: Any, panels: list[Any], sums: Memory) -> None:
            biases = [self._bias(item, panel) for panel in panels]
            with Tile.open(e, 1, len(panels) * self._tiling.vectors, self._dtype) as tile:
                tile.fill(lambda _, at: biases[at // width](at % width))
                starts = [e.let(packed.at(item, panel)) for panel in panels]
                tile.add_streams(self._left.select(item), packed.base, starts, gemv.ahead(e.machine))
                tile.spill(sums, 0, tile.width)

        def finish(item: Any, panel: Any, sums: Memory) -> None:
            for count in e.pieces(panel, self._columns, width):
                self._finish_rows(sums, 1, count, *self._corner(item, panel, 0))

        gemv.emit(e, packed.shape[0], static(self.panels), width, self._dtype, work, multiply, finish)

    def _corner(self, item: Any, panel: Any, row: Any) -> tuple[Any, Any]:
        """Returns the kernel's row and column for a row of the product and the start of a panel."""
        column = panel * self._tiling.width
        return (row, item * self._columns + column) if self._is_grouped else (item * self._tiling.rows + row, column)

    def _bias(self, item: Any, panel: Any) -> Callable[[int], Any]:
        """Returns a function from a column of the panel to the first value of its sums."""
        lanes = self._tiling.lanes
        if self.biases is None:
            return lambda _: splat(0, self._dtype, lanes)
        memory, start = self._e.memory(self.biases.base), self._e.let(self.biases.at(item, panel))
        return lambda at: memory.load(start + at, lanes)

    def _finish(self, tile: Tile, rows: Any, count: Dim, row: Any, column: Any) -> None:
        """Run the epilogue on the first `rows` rows and `count` columns of a tile."""
        e, lanes, width = self._e, self._tiling.lanes, tile.width
        if self.epilogue.cost <= _MAX_UNROLLED_COST and isinstance(count, int) and count % lanes == 0:
            for i in range(tile.height):
                with e.when(i == 0 or i < rows):
                    for at in range(0, count, lanes):
                        self.epilogue(row + i, column + at, lanes, tile[i, at])
            return
        with e.local(tile.height * width, self._dtype) as sums:
            tile.spill(sums, 0, width)
            self._finish_rows(sums, rows, count, row, column)

    def _finish_rows(self, sums: Memory, rows: Any, count: Dim, row: Any, column: Any) -> None:
        with self._e.loop(rows) as i:
            for at, some in self._e.vectors(count, self.epilogue.together):
                self.epilogue(row + i, column + at, some, sums.load(i * self._tiling.width + at, some))


def emit_product(e: Emitter, kernel: Kernel, left: View, right: View, bias: np.ndarray | None) -> None:
    if (
        kernel.columns == right.shape[2]
        and not _streams(e.machine, left, right)
        and dots.is_faster(e.machine, left, right)
    ):
        dots.emit(e, kernel, left, right, bias)
        return
    if (together := packed_dot.elements_per_lane(left.dtype)) > 1:
        *outer, (run, _) = left.axes[2]
        left = replace(left, axes=(*left.axes[:2], coalesce([*outer, (run // together, together)])))
    tiling = _tiling(e.machine, left, right)
    product = TiledGemm(e, kernel, left, right, bias, tiling)
    if e.repeats([kernel], left, product.packed, product.biases):
        return
    work = estimate(kernel.size) * (estimate(left.shape[2]) // 4 + product.epilogue.cost)
    for is_one in gemv.branches(e, tiling.rows, 1) if _streams(e.machine, left, right) else [False]:
        if is_one:
            product.emit_row(work)
        else:
            _emit_tiles(e, product, tiling, left, right.shape[2], work)


def packed_weights(e: Emitter, left: View, right: View) -> View:
    """Returns the constant of (batch, panel, depth, width) that `emit_product` makes of float32 weights."""
    return _packed(e, right, _tiling(e.machine, left, right).width, left.dtype, may_narrow=True)


def _streams(machine: Machine, left: View, right: View) -> bool:
    """Tells whether a product may have one row, and weights that then come from beyond L2."""
    least = machine.l2 if is_static(left.shape[1]) else machine.l2 // 8
    return right.is_constant and gemv.may_be_one(left.shape[1]) and 4 * static(right.size) >= least


def _tiling(machine: Machine, left: View, right: View) -> Tiling:
    if left.shape[1] == 1 and _streams(machine, left, right):
        return Tiling(1, 1, 2, machine.lanes)
    return Tiling.choose(machine, left.shape[1], right.shape[2], right.dtype)


def _emit_tiles(e: Emitter, product: TiledGemm, tiling: Tiling, left: View, columns: Dim, work: int) -> None:
    batch = left.shape[0]
    if slices := _slices(e.machine, tiling, left):
        few = max(estimate(batch * product.panels, 1) * static(tiling.likely.tiles) // _MIN_TASKS, 2)
        runs = Blocks(tiling, min(_max_tiles(e.machine, tiling, left), few, _MAX_SLICED_TILES))
        with e.divided_loop(batch * runs.count * product.panels, runs.most_tiles, work) as (task, part):
            rest, panel = div_mod(task, product.panels)
            item, index = map(e.let, div_mod(rest, runs.count))
            product.emit_block(item, e.let(panel), runs, index, part, slices)
        return

    block, share = _block(e.machine, tiling, left, columns), static(_block(e.machine, tiling.likely, left, columns))
    blocks = ceil_div(tiling.tiles, block)
    streams = isinstance(product.packed.base, Constant) and (share > 1 or tiling.tiles == 1)
    with e.loop(batch * blocks * product.panels * block, work=work) as task:
        rest, within = div_mod(task, block)
        rest, panel = div_mod(rest, product.panels)
        item, block_index = div_mod(rest, blocks)
        item, panel, index = e.let(item), e.let(panel), e.let(block_index * block + within)
        with e.when(blocks * block == tiling.tiles or index < to_index(tiling.tiles)):
            product.emit_tile(item, panel, index, Prefetch(within, share) if streams else None)


def _slices(machine: Machine, tiling: Tiling, left: View) -> View | None:
    """Returns the left operand as (batch, slice, rows, depth), if panels are too deep and it can be cut evenly."""
    (batch, rows, depth), step = left.shape, 4 * tiling.width
    if not isinstance(depth, int) or depth * step <= machine.l2 // 3 or tiling.tiles == 1:
        return None
    # Slices that are too large for L1 still serve better than very thin ones.
    most = _SLICE // step
    sizes = (*range(most, most // 3, -1), *range(most + 1, machine.l2 // 4 // step))
    views = (left.reshape((batch, rows, depth // size, size)) for size in sizes if depth % size == 0)
    return next((view.transpose((0, 2, 1, 3)) for view in views if view), None)


def _block(machine: Machine, tiling: Tiling, left: View, columns: Dim) -> Dim:
    """Returns the number of tiles in a block.

    Weights that fit the cache beside the data are best swept once for each tile. If there are rows enough, blocks come
    in pairs, so that each half of the threads keeps its rows from one kernel to the next.
    """
    if 4 * estimate(left.shape[2]) * estimate(columns) <= machine.l2 // 4:
        return 1
    tiles = maximum(tiling.tiles, 1)
    together = 2 if estimate(tiling.likely.rows) >= 2 * _MIN_BLOCK_ROWS else 1
    return ceil_div(tiles, together * ceil_div(tiles, together * _max_tiles(machine, tiling, left)))


def _max_tiles(machine: Machine, tiling: Tiling, left: View) -> int:
    """Returns the number of tiles whose rows fill half of L2."""
    batch, rows, depth = map(estimate, left.shape)
    # The windows of a convolution overlap, so a row adds less than its depth to what the cache holds.
    items = batch if all(stride for _, stride in left.axes[0]) else 1
    row_bytes = min(4 * depth, np.dtype(left.dtype).itemsize * max(estimate(left.base.size) // (items * rows), 1))
    return max(machine.l2 // 2 // (row_bytes * tiling.height), 8)


def _in_place(right: View, tiling: Tiling) -> View | None:
    """Returns the operand itself as whole panels, if a single tile reads it. Packing would then only read it twice."""
    columns = right.shape[2]
    if isinstance(right.base, Constant) or tiling.tiles != 1 or right.stride(1) is None or right.stride(2) != 1:
        return None
    if not is_static(columns) or columns % tiling.width:
        return None
    panels = coalesce([(columns // tiling.width, tiling.width)])
    return replace(right, axes=(right.axes[0], panels, right.axes[1], ((tiling.width, 1),)))


def _packed(e: Emitter, right: View, width: int, left_dtype: str, may_narrow: bool) -> View:
    def panels(once: View) -> View:
        if not once.is_constant:
            return _emit_packing(e, once, width, left_dtype)
        array = once.array() if left_dtype == right.dtype else packed_dot.of_rows(left_dtype, once.array())
        return constant(pack(narrow.stored(e.machine, array) if may_narrow else array, width))

    return packed_once(right, panels)


def packed_once(right: View, panels: Callable[[View], View]) -> View:
    """Packs the right operand as (batch, panel, depth, width). A matrix that the batch repeats is packed once."""
    distinct = tuple(factor for factor in right.axes[0] if factor[1])
    packed = panels(View(right.base, right.offset, (distinct, *right.axes[1:])))
    strides, size = [], packed.shape[1] * packed.shape[2] * packed.shape[3]
    for extent, stride in reversed(right.axes[0]):
        strides.append((extent, size if stride else 0))
        size *= extent if stride else 1
    return View(packed.base, 0, (tuple(reversed(strides)), *packed.axes[1:]))


def _emit_packing(e: Emitter, right: View, width: int, left_dtype: str) -> View:
    batch, depth, columns = right.shape
    together, dtype = (1, right.dtype) if left_dtype == right.dtype else (2, packed_dot.LANE)
    panels, steps, stride = ceil_div(columns, width), depth // together, right.stride(2) or 0
    packed = Tensor(batch * panels * steps * width, dtype, ()).view((batch, panels, steps, width))
    with e.loop(batch * panels, work=packed.size) as task:
        item, panel = map(e.let, div_mod(task, panels))
        for count in e.pieces(panel, columns, width):
            with e.loop(steps) as step:
                rows = [e.let(right.at(item, step * together + i, panel * width)) for i in range(together)]
                start = e.let(packed.at(item, panel, step))
                for at, lanes in e.vectors(width if count != width else 0):
                    e.memory(packed.base).store(start + at, splat(0, dtype, lanes))
                for at, lanes in e.vectors(count):
                    values = [e.memory(right.base).load(row + at * stride, lanes, stride) for row in rows]
                    value = packed_dot.paired(e, left_dtype, *values) if together > 1 else values[0]
                    e.memory(packed.base).store(start + at, value)
    return packed

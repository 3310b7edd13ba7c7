"""Matrix products, and convolutions as matrix products whose left operand is a view of the image.

for block of rows:                    # its part of the left operand stays in L2
  for panel of columns:               # packed, so that it is read in one run
    for tile of rows in the block:    # these three loops are one, shared evenly among any number of threads
      a register tile, then the epilogue

A deep panel would not stay in L2 while the next arrives. Then a thread takes all the tiles of a block
through one slice of the depth after another, and keeps their sums in memory of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from relayx.backends.cpu import narrow, packed_dot
from relayx.backends.cpu.emitter import Emitter, Memory, Share
from relayx.backends.cpu.kernels import dots, gemv
from relayx.backends.cpu.kernels.maps import Epilogue
from relayx.backends.cpu.kernels.tiles import LINE, PAIRED_STEPS, Blocks, Prefetch, Tile, Tiling, pack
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
        self._e, self.left, self.tiling, self._columns = e, left, tiling, right.shape[2]
        self._is_grouped, self._dtype = kernel.columns != self._columns, right.dtype
        bias = None if bias is None else pack(bias.reshape(-1, 1, static(self._columns)), tiling.width)
        self.biases = None if bias is None else constant(bias)
        self.packed = self._pack(right, may_narrow=isinstance(kernel.anchor, Matmul))
        self._has_weights = isinstance(right.base, Constant)
        self.panels = self.packed.shape[1]
        self.epilogue = Epilogue(e, kernel)

    def _pack(self, right: View, may_narrow: bool) -> View:
        """Returns the right operand as (batch, panel, depth, width)."""
        in_place = _in_place(right, self.tiling) if self.left.dtype == right.dtype else None
        return in_place or _packed(self._e, right, self.tiling.width, self.left.dtype, may_narrow)

    def emit(self, size: Dim, may_stream: bool) -> None:
        """Writes a kernel that is this product, and has `size` results."""
        work = estimate(size) * (estimate(self.left.shape[2]) // 4 + self.epilogue.cost)
        for is_one in gemv.branches(self._e, self.tiling.rows, 1) if may_stream else [False]:
            if is_one:
                self._emit_row(work)
            elif slices := self._slices():
                self._emit_blocks(slices, work)
            else:
                self._emit_tiles(work)

    def _emit_tiles(self, work: int) -> None:
        e, tiling, left = self._e, self.tiling, self.left
        block, share = (_block(e.machine, item, left, self._columns) for item in (tiling, tiling.likely))
        blocks = ceil_div(tiling.tiles, block)
        has_next = isinstance(self.packed.base, Constant) and (share != 1 or tiling.tiles == 1)
        most = block if isinstance(block, int) else _max_tiles(e.machine, tiling, left)
        tasks, each_thread = left.shape[0] * blocks * self.panels * block, partial(self._each_thread, most)
        with e.loop(tasks, work=work, each_thread=each_thread) as task:
            rest, within = div_mod(task, block)
            number, panel = div_mod(rest, self.panels)
            item, block_index = div_mod(number, blocks)
            item, panel, begin = e.let(item), e.let(panel), e.let(block_index * block)
            index = e.let(begin + within)
            with e.when(blocks * block == tiling.tiles or index < to_index(tiling.tiles)):
                self._enter_block(item, begin, begin + block)
                self.emit_tile(item, panel, index, Prefetch(within, static(share)) if has_next else None)

    def _emit_blocks(self, slices: View, work: int) -> None:
        e, tiling, batch = self._e, self.tiling, self.left.shape[0]
        few = max(estimate(batch * self.panels, 1) * static(tiling.likely.tiles) // _MIN_TASKS, 2)
        runs = Blocks(tiling, min(_max_tiles(e.machine, tiling, self.left), few, _MAX_SLICED_TILES))
        each_thread = partial(self._each_thread, runs.most_tiles)
        with e.divided_loop(batch * runs.count * self.panels, runs.most_tiles, work, each_thread) as (task, part):
            rest, panel = div_mod(task, self.panels)
            item, index = map(e.let, div_mod(rest, runs.count))
            self.emit_block(item, e.let(panel), runs, index, part, slices)

    def _slices(self) -> View | None:
        """Returns the left operand as (batch, slice, rows, depth), if panels are too deep and it can be cut evenly."""
        batch, rows, depth = self.left.shape
        sizes = (size for size in slice_sizes(self._e.machine, self.tiling, depth) if depth % size == 0)
        views = (self.left.reshape((batch, rows, depth // size, size)) for size in sizes)
        return next((view.transpose((0, 2, 1, 3)) for view in views if view), None)

    def _each_thread(self, tiles: int) -> AbstractContextManager[None]:
        """Opens a block around all that one thread does, in which no block of rows has more than this many tiles."""
        return nullcontext()

    def _enter_block(self, item: Any, begin: Any, end: Any) -> None:
        """Prepares for a task that reads no rows but those of the tiles from `begin` to before `end`."""

    def _data(self, left: View, row: Any) -> tuple[View, Any]:
        """Returns what a tile reads in place of a part of the left operand, and where one of its rows is in that."""
        return left, row

    def _open_tile(self, height: int, sums: Memory) -> AbstractContextManager[Tile]:
        """Opens a tile, which may later be spilled to `sums`."""
        return Tile.open(self._e, height, self.tiling.vectors, self._dtype, self.tiling.is_paired)

    def _add_product(self, tile: Tile, item: Any, panel: Any, first: Any, prefetch: Prefetch | None) -> None:
        """Adds the product of a panel and the rows from `first` on."""
        tile.add_product(*self._data(self.left.select(item), first), self.packed.select(item, panel), prefetch)

    def _add_streams(self, tile: Tile, item: Any, panels: Sequence[Any]) -> None:
        """Adds the product of the only row and some panels, which fill the tile together."""
        starts = [self._e.let(self.packed.at(item, panel)) for panel in panels]
        left, _ = self._data(self.left.select(item), 0)
        tile.add_streams(left, self.packed.base, starts, gemv.ahead(self._e.machine))

    def emit_tile(self, item: Any, panel: Any, index: Any, prefetch: Prefetch | None = None) -> None:
        e, tiling = self._e, self.tiling
        first = e.let(tiling.first_row(index))
        (row, column), start = self._corner(item, panel, first), self._start(item, panel, first)
        rows = e.let(tir.min(to_index(tiling.first_row(index + 1)), to_index(tiling.rows)) - first)
        with e.scratch(tiling.height * tiling.width, self._dtype) as sums:
            if self._has_weights:
                with e.loop(rows) as i:
                    for at in range(0, tiling.width, LINE):
                        self.epilogue.prefetch(row + i, column + at)
            for height in tiling.heights(e, index):
                with self._open_tile(height, sums) as tile:
                    tile.fill(start)
                    self._add_product(tile, item, panel, first, prefetch)
                    for count in e.pieces(panel, self._columns, tiling.width):
                        if self._is_unrolled(count):
                            self._finish(tile, height if is_static(tiling.rows) else rows, static(count), row, column)
                        else:
                            tile.spill(sums, 0, tile.width)
            for count in e.pieces(panel, self._columns, tiling.width):
                if not self._is_unrolled(count):
                    self._finish_rows(sums, rows, count, item, panel, first)

    def emit_block(self, item: Any, panel: Any, blocks: Blocks, index: Any, share: Share, slices: View) -> None:
        """Writes one block of tiles, a slice of the depth at a time.

        `slices` is the left operand as (batch, slice, rows, depth).
        """
        e, packed, width = self._e, self.packed, self.tiling.width
        begin, end, first_row, last_row = blocks.bounds(e, index, share)
        self._enter_block(item, begin, end)
        start = self._start(item, panel, first_row)
        with e.scratch(blocks.most_rows * width, self._dtype) as sums:
            with e.loop(blocks.most_rows) as i:
                for at, _ in e.vectors(width):
                    sums.store(i * width + at, start(i, at))
            with e.loop(slices.shape[1]) as part:
                right = View(packed.base, e.let(packed.at(item, panel, part * slices.shape[3])), packed.axes[2:])
                for tile, first, prefetch in blocks.sweep(e, begin, end, self._dtype):
                    place = e.let((first - first_row) * width)
                    tile.load(sums, place, width)
                    tile.add_product(*self._data(slices.select(item, part), first), right, prefetch)
                    tile.spill(sums, place, width)
            for count in e.pieces(panel, self._columns, width):
                self._finish_rows(sums, last_row - first_row, count, item, panel, first_row)

    def _emit_row(self, work: int) -> None:
        """Writes the whole product, for one row."""
        e, packed, width = self._e, self.packed, self.tiling.width

        def multiply(item: Any, panels: list[Any], sums: Memory) -> None:
            self._enter_block(item, 0, 1)
            firsts = [self._start(item, panel, 0) for panel in panels]
            with Tile.open(e, 1, len(panels) * self.tiling.vectors, self._dtype, self.tiling.is_paired) as tile:
                tile.fill(lambda _, at: firsts[at // width](0, at % width))
                self._add_streams(tile, item, panels)
                tile.spill(sums, 0, tile.width)

        def finish(item: Any, panel: Any, sums: Memory) -> None:
            for count in e.pieces(panel, self._columns, width):
                self._finish_rows(sums, 1, count, item, panel, 0)

        gemv.emit(
            e,
            packed.shape[0],
            static(self.panels),
            width,
            self._dtype,
            work,
            multiply,
            finish,
            partial(self._each_thread, 1),
        )

    def _corner(self, item: Any, panel: Any, row: Any) -> tuple[Any, Any]:
        """Returns the kernel's row and column for a row of the product and the start of a panel."""
        column = panel * self.tiling.width
        return (row, item * self._columns + column) if self._is_grouped else (item * self.tiling.rows + row, column)

    def _start(self, item: Any, panel: Any, first: Any) -> Callable[[Any, int], Any]:
        """Returns a function from a row, counted from `first`, and a column of the panel to the sums' first value."""
        lanes = self.tiling.lanes
        if self.biases is None:
            return lambda *_: splat(0, self._dtype, lanes)
        memory, start = self._e.memory(self.biases.base), self._e.let(self.biases.at(item, panel))
        return lambda _, at: memory.load(start + at, lanes)

    def _is_unrolled(self, count: Dim) -> bool:
        """Tells whether a panel of this many columns runs the epilogue in registers, and not as a loop."""
        is_cheap = self.epilogue.cost <= _MAX_UNROLLED_COST and not self.tiling.is_paired
        return is_cheap and is_static(count) and count % self.tiling.lanes == 0

    def _finish(self, tile: Tile, rows: Any, count: int, row: Any, column: Any) -> None:
        """Runs the epilogue on the first `rows` rows and `count` columns of a tile."""
        for i in range(tile.height):
            with self._e.when(i == 0 or i < rows):
                for at in range(0, count, self.tiling.lanes):
                    self.epilogue(row + i, column + at, self.tiling.lanes, tile[i, at])

    def _finish_rows(self, sums: Memory, rows: Any, count: Dim, item: Any, panel: Any, first: Any) -> None:
        e, (row, column) = self._e, self._corner(item, panel, first)
        with e.loop(rows) as i:
            result = self._results(Memory(e, sums.buffer, sums.origin - i * self.tiling.width), item, panel, first + i)
            for at, some in e.vectors(count, self.epilogue.together):
                self.epilogue(row + i, column + at, some, result(at, some))

    def _results(self, sums: Memory, item: Any, panel: Any, row: Any) -> Callable[[Any, int], Any]:
        """Returns a function from a column of the panel and lanes to the product, given the sums of one row."""
        return sums.load


def emit_product(e: Emitter, kernel: Kernel, left: View, right: View, bias: np.ndarray | None) -> None:
    if (
        kernel.columns == right.shape[2]
        and not streams(e.machine, left, right)
        and dots.is_faster(e.machine, left, right)
    ):
        dots.emit(e, kernel, left, right, bias)
        return
    product = TiledGemm(e, kernel, in_lanes(left), right, bias, choose_tiling(e.machine, left, right))
    if not e.repeats([kernel], left, product.packed, product.biases):
        product.emit(kernel.size, streams(e.machine, left, right))


def in_lanes(left: View) -> View:
    """Returns a left operand with its depth counted in 32-bit lanes."""
    if (together := packed_dot.elements_per_lane(left.dtype)) == 1:
        return left
    *outer, (run, _) = left.axes[2]
    return replace(left, axes=(*left.axes[:2], coalesce([*outer, (run // together, together)])))


def packed_weights(e: Emitter, left: View, right: View) -> View:
    """Returns the constant of (batch, panel, depth, width) that `emit_product` makes of float32 weights."""
    return _packed(e, right, choose_tiling(e.machine, left, right).width, left.dtype, may_narrow=True)


def streams(machine: Machine, left: View, right: View) -> bool:
    """Tells whether a product may have one row, and weights that then come from beyond L2."""
    least = machine.l2 if is_static(left.shape[1]) else machine.l2 // 8
    return right.is_constant and gemv.may_be_one(left.shape[1]) and 4 * static(right.size) >= least


def choose_tiling(machine: Machine, left: View, right: View) -> Tiling:
    if left.shape[1] == 1 and streams(machine, left, right):
        return Tiling(1, 1, 2, machine.lanes)
    return Tiling.choose(machine, left.shape[1], right.shape[2], right.dtype)


def slice_sizes(machine: Machine, tiling: Tiling, depth: Dim) -> list[int]:
    """Returns the depths that a slice may have, the best first. There are none if whole panels stay in L2."""
    step = 4 * tiling.width
    if not isinstance(depth, int) or depth * step <= machine.l2 // 3 or tiling.tiles == 1:
        return []
    # Slices that are too large for L1 still serve better than very thin ones.
    most = _SLICE // step
    sizes = (*range(most, most // 3, -1), *range(most + 1, machine.l2 // 4 // step))
    return [size for size in sizes if size % PAIRED_STEPS == 0 or not tiling.is_paired]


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
    return max(machine.l2 // 2 // (row_bytes * tiling.height), math.ceil(_MIN_BLOCK_ROWS / tiling.height))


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

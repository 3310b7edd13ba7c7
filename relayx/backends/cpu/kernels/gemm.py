"""Matrix products, and convolutions as matrix products whose left operand is a view of the image.

The loop nest:

    for block of rows:                    # its part of the left operand stays in the second cache
      for panel of columns:               # packed, so that it is read in one run
        for tile of rows in the block:    # these three loops are one, shared evenly among any number of threads
          for depth: tile += broadcast(left) * panel

A tile fills the vector registers but for one row of the panel and one broadcast. The left operand is read
one value at a time, so it needs no packing whatever its strides. Weights come from main memory on every
run, so each tile prefetches its share of the next panel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.fusion import Kernel
from relayx.backends.cpu.kernels.maps import Epilogue, emit_copy
from relayx.backends.cpu.machine import Machine
from relayx.backends.cpu.views import Tensor, View, constant, divide, position
from relayx.compat import tir

_LINE = 16
_UNROLL = 4
#: More rows than this would run out of address registers.
_MOST_ROWS = 12
#: An epilogue with more operations than this is a loop over the tile, not a copy for each register.
_LONGEST_UNROLLED = 5


@dataclass(frozen=True)
class Tiling:
    """Rows are cut into `tiles` of which the first `tall` have `height` rows, and the others one fewer."""

    rows: int
    tiles: int
    vectors: int
    lanes: int

    @property
    def height(self) -> int:
        return -(-self.rows // self.tiles)

    @property
    def tall(self) -> int:
        return self.rows - self.tiles * (self.height - 1)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def first_row(self, tile: Any) -> Any:
        if self.tall == self.tiles:
            return tile * self.height
        return tile * (self.height - 1) + (min(tile, self.tall) if isinstance(tile, int) else tir.min(tile, self.tall))

    def heights(self, e: Emitter, tile: Any) -> Iterator[int]:
        return e.cases(tile, self.tiles, self.height, self.height - 1, self.tall)

    def cycles(self, columns: int) -> float:
        """For one step of depth, with two multiply-adds and two loads a cycle and a latency of four."""

        def tile(height: int) -> float:
            return max(height * self.vectors / 2, 4) + 0.08 * (height + self.vectors)

        panel = self.tall * tile(self.height) + (self.tiles - self.tall) * tile(self.height - 1)
        return panel * -(-columns // self.width)

    @staticmethod
    def choose(machine: Machine, rows: int, columns: int) -> Tiling:
        options = []
        for vectors in range(1, 5 if rows > 2 else 9):
            height = min((machine.registers - 1 - vectors) // vectors, _MOST_ROWS)
            options += [Tiling(rows, -(-rows // height), vectors, machine.lanes)] if height else []
        return min(options, key=lambda tiling: tiling.cycles(columns))


def pack(weights: np.ndarray, width: int) -> np.ndarray:
    """(batch, depth, columns) as (batch, panel, depth, width), padded with zeros."""
    batch, depth, columns = weights.shape
    padded = np.pad(weights, ((0, 0), (0, 0), (0, -columns % width))) if columns % width else weights
    return padded.reshape(batch, depth, -1, width).transpose(0, 2, 1, 3)


@dataclass(frozen=True)
class Prefetch:
    """`share` tiles fetch the next panel between them, and this one's `turn` says which part."""

    turn: Any
    share: int


class Tile:
    """Sums that stay in registers."""

    def __init__(self, e: Emitter, sums: Memory, height: int, vectors: int) -> None:
        self._e, self._sums, self._lanes = e, sums, e.machine.lanes
        self.height, self.width = height, vectors * e.machine.lanes
        #: The row and the first column of each register.
        self.cells = [(row, column) for row in range(height) for column in range(0, self.width, self._lanes)]

    @staticmethod
    @contextmanager
    def open(e: Emitter, height: int, vectors: int) -> Iterator[Tile]:
        with e.local(height * vectors * e.machine.lanes) as sums:
            yield Tile(e, sums, height, vectors)

    def __getitem__(self, cell: tuple[int, int]) -> Any:
        return self._sums.load(cell[0] * self.width + cell[1], self._lanes)

    def fill(self, value: Callable[[int, int], Any]) -> None:
        for row, column in self.cells:
            self._sums.store(row * self.width + column, value(row, column))

    def spill(self, memory: Memory, start: Any, pitch: int) -> None:
        for row, column in self.cells:
            memory.store(start + (row * pitch + column), self[row, column])

    def add_product(self, left: View, first_row: Any, right: Memory, panel: Any, prefetch: Prefetch | None) -> None:
        """`left` is (rows, depth), and `panel` an offset into `right`."""
        e, width, lanes = self._e, self.width, self._lanes
        rows, data = _row_offsets(e, left, first_row, self.height), e.memory(left.base)
        *outer, (run, stride) = left.axes[1] or ((1, 0),)
        with ExitStack() as loops:
            offset: Any = 0
            step: Any = 0
            for extent, outer_stride in outer:
                index = loops.enter_context(e.loop(extent))
                offset, step = offset + index * outer_stride, step * extent + index
            for start, count in e.spans(run, run if run < 2 * _UNROLL else _UNROLL):
                at, first = e.let(offset + start * stride), e.let(step * run + start)
                if prefetch:
                    pace = -(-width // prefetch.share)
                    ahead = e.let(panel + left.shape[1] * (width + prefetch.turn * pace) + first * pace)
                    for line in range(0, count * pace, _LINE):
                        right.prefetch(ahead + line)
                weights_at = e.let(panel + first * width)
                for k in range(count):
                    weights = {
                        v: e.let(right.load(weights_at + (k * width + v), lanes)) for v in range(0, width, lanes)
                    }
                    for row, row_start in enumerate(rows):
                        value = e.let(data.load(row_start + at + k * stride, lanes, 0))
                        for column, weight in weights.items():
                            self._sums.store(row * width + column, value * weight + self[row, column])


def _row_offsets(e: Emitter, left: View, first: Any, height: int) -> list[Any]:
    if len(left.axes[0]) > 1:
        return [e.let(left.at(first + row)) for row in range(height)]
    start = e.let(left.at(first))
    return [start + position(left.axes[0], row) for row in range(height)]


def emit_product(e: Emitter, kernel: Kernel, left: View, right: View, bias: np.ndarray | None) -> None:
    """(batch, rows, depth) by (batch, depth, columns). If the kernel's rows are longer, the batch runs along them."""
    (batch, rows, depth), columns = left.shape, right.shape[2]
    tiling = Tiling.choose(e.machine, rows, columns)
    width, lanes = tiling.width, tiling.lanes
    packed = _packed(e, right, width)
    panels, block = packed.shape[1], _block(e.machine, tiling, left, columns)
    blocks = -(-tiling.tiles // block)
    is_grouped = kernel.columns != columns
    biases = constant(pack((np.zeros(columns, "float32") if bias is None else bias).reshape(-1, 1, columns), width))
    epilogue = Epilogue(e, kernel)

    with e.loop(batch * blocks * panels * block, work=kernel.size * (depth // 4 + epilogue.cost)) as task:
        rest, within = divide(task, block)
        rest, panel = divide(rest, panels)
        item, block_index = divide(rest, blocks)
        item, panel, index = e.let(item), e.let(panel), e.let(block_index * block + within)
        with e.when(blocks * block == tiling.tiles or index < tiling.tiles):
            first = e.let(tiling.first_row(index))
            row, column = (first, item * columns) if is_grouped else (item * rows + first, 0)
            bias_at = e.let(biases.at(item if is_grouped and bias is not None else 0, panel))
            prefetch = Prefetch(within, block) if right.is_constant and (block > 1 or tiling.tiles == 1) else None
            for height in tiling.heights(e, index):
                with Tile.open(e, height, tiling.vectors) as tile:
                    tile.fill(lambda _, at: e.memory(biases.base).load(bias_at + at, lanes))
                    start = e.let(packed.at(item, panel))
                    tile.add_product(left.select(item), first, e.memory(packed.base), start, prefetch)
                    for count in e.cases(panel, panels, width, columns - (panels - 1) * width):
                        _finish(e, epilogue, tile, count, row, column + panel * width)


def _finish(e: Emitter, epilogue: Epilogue, tile: Tile, count: int, row: Any, column: Any) -> None:
    """Run the epilogue on the first `count` columns of a tile."""
    lanes, width = e.machine.lanes, tile.width
    if epilogue.cost <= _LONGEST_UNROLLED and count % lanes == 0:
        for i, at in tile.cells:
            if at < count:
                epilogue(row + i, column + at, lanes, tile[i, at])
        return
    with e.local(tile.height * width) as sums:
        tile.spill(sums, 0, width)
        with e.loop(tile.height) as i:
            for at in range(0, count, lanes):
                some = min(lanes, count - at)
                epilogue(row + i, column + at, some, sums.load(i * width + at, some))


def _block(machine: Machine, tiling: Tiling, left: View, columns: int) -> int:
    """Tiles in a block. Weights that fit the cache beside the data are best swept once for each tile."""
    batch, rows, depth = left.shape
    if 4 * depth * columns <= machine.l2 // 4:
        return 1
    # The windows of a convolution overlap, so a row adds less than its depth to what the cache holds.
    row_bytes = 4 * min(depth, max(left.base.size // (batch * rows), 1))
    most = max(machine.l2 // 2 // (row_bytes * tiling.height), 8)
    return math.ceil(tiling.tiles / math.ceil(tiling.tiles / most))


def _packed(e: Emitter, right: View, width: int) -> View:
    """(batch, panel, depth, width). A matrix that the batch repeats is packed once."""
    distinct = tuple(factor for factor in right.axes[0] if factor[1])
    once = View(right.base, right.offset, (distinct, *right.axes[1:]))
    (batch, depth, columns), whole = once.shape, once.shape[2] // width
    panels = -(-columns // width)
    if right.is_constant:
        packed = constant(pack(once.array(), width))
    else:
        packed = Tensor(batch * panels * depth * width, "float32", ()).view((batch, panels, depth, width))
        rows = packed.transpose((0, 2, 1, 3))
        if whole:
            source = _part(once, 2, 0, whole * width).reshape((batch, depth, whole, width))
            assert source is not None
            emit_copy(e, source.transpose((0, 2, 1, 3)), _part(packed, 1, 0, whole))
        if whole < panels:
            last, rest = _part(rows, 2, whole, panels), columns - whole * width
            emit_copy(e, _part(once, 2, whole * width, columns), _part(last, 3, 0, rest))
            padding = _part(last, 3, rest, width)
            emit_copy(e, constant(0, "float32").broadcast(padding.shape), padding)
    strides, size = [], panels * depth * width
    for extent, stride in reversed(right.axes[0]):
        strides.append((extent, size if stride else 0))
        size *= extent if stride else 1
    return View(packed.base, 0, (tuple(reversed(strides)), *packed.axes[1:]))


def _part(view: View, axis: int, start: int, stop: int) -> View:
    part = view.slice(axis, range(start, stop))
    assert part is not None
    return part

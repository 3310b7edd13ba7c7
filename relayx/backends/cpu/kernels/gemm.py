"""Matrix products, and convolutions as matrix products whose left operand is a view of the image.

    for block of rows:                      # its part of the left operand stays in the second cache
      for panel of columns:                 # packed, so that it is read in one run
        for tile of rows in the block:      # the three loops are one, shared evenly among any number of threads
          for depth: tile += broadcast(left) * panel

A tile fills the vector registers but for one row of the panel and one broadcast. The left operand is read
one value at a time, so it needs no packing whatever its strides. Weights come from main memory on every
run, so each tile prefetches its share of the next panel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayx.backends.cpu.emitter import Emitter, Memory, splat
from relayx.backends.cpu.fusion import Kernel
from relayx.backends.cpu.kernels.maps import Epilogue, emit_copy
from relayx.backends.cpu.machine import Machine
from relayx.backends.cpu.views import Axis, Tensor, View, constant, divide, position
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
    """One tile's share of a panel that `share` tiles fetch between them."""

    start: Any
    share: int


@contextmanager
def multiply_tile(
    e: Emitter,
    left: Memory,
    rows: Sequence[Any],
    depth: Axis,
    right: Memory,
    panel: Any,
    vectors: int,
    initial: Callable[[int], Any],
    prefetch: Prefetch | None = None,
) -> Iterator[Callable[[int, int], Any]]:
    """One tile, in registers. `rows` and `panel` are offsets. Yields a function from row and vector to the sum."""
    lanes = e.machine.lanes
    width = vectors * lanes
    *outer, (run, stride) = depth or ((1, 0),)
    with e.local(len(rows) * width) as sums:
        for vector in range(vectors):
            value = e.let(initial(vector))
            for row in range(len(rows)):
                sums.store(row * width + vector * lanes, value)
        with ExitStack() as loops:
            offset: Any = 0
            step: Any = 0
            for extent, outer_stride in outer:
                index = loops.enter_context(e.loop(extent))
                offset, step = offset + index * outer_stride, step * extent + index
            for start, count in e.spans(run, run if run < 2 * _UNROLL else _UNROLL):
                at, first = e.let(offset + start * stride), e.let(step * run + start)
                if prefetch:
                    ahead = e.let(prefetch.start + first * -(-width // prefetch.share))
                    for line in range(0, count * -(-width // prefetch.share), _LINE):
                        right.prefetch(ahead + line)
                weights_at = e.let(panel + first * width)
                for k in range(count):
                    weights = [e.let(right.load(weights_at + (k * width + v * lanes), lanes)) for v in range(vectors)]
                    for row, row_start in enumerate(rows):
                        value = e.let(left.load(row_start + at + k * stride, lanes, 0))
                        for vector, weight in enumerate(weights):
                            slot = row * width + vector * lanes
                            sums.store(slot, value * weight + sums.load(slot, lanes))
        yield lambda row, vector: sums.load(row * width + vector * lanes, lanes)


def row_offsets(e: Emitter, axis: Axis, start: Any, first: Any, height: int) -> list[Any]:
    if len(axis) > 1:
        return [e.let(start + position(axis, first + row)) for row in range(height)]
    base = e.let(start + position(axis, first))
    return [base + position(axis, row) for row in range(height)]


def emit_product(e: Emitter, kernel: Kernel, left: View, right: View, bias: np.ndarray | None) -> None:
    """(batch, rows, depth) by (batch, depth, columns). If the kernel's rows are longer, the batch runs along them."""
    (batch, rows, depth), columns = left.shape, right.shape[2]
    tiling = Tiling.choose(e.machine, rows, columns)
    width, lanes = tiling.width, tiling.lanes
    panels = -(-columns // width)
    packed = _packed(e, right, width)
    is_grouped = kernel.columns != columns
    biases = None if bias is None else constant(pack(bias.reshape(-1, 1, columns), width))
    block = _block(e.machine, tiling, left, columns)
    blocks = -(-tiling.tiles // block)
    epilogue = Epilogue(e, kernel)

    with e.loop(batch * blocks * panels * block, work=batch * rows * columns * (depth // 4 + epilogue.cost)) as task:
        rest, within = divide(task, block)
        rest, panel = divide(rest, panels)
        item, block_index = divide(rest, blocks)
        item, panel, tile = e.let(item), e.let(panel), e.let(block_index * block + within)

        def initial(vector: int) -> Any:
            if biases is None:
                return splat(0, "float32", lanes)
            return e.memory(biases.base).load(biases.at(item if is_grouped else 0, panel) + vector * lanes, lanes)

        with e.when(blocks * block == tiling.tiles or tile < tiling.tiles):
            first, start = e.let(tiling.first_row(tile)), e.let(packed.at(item, panel))
            prefetch = None
            if right.is_constant and (block > 1 or tiling.tiles == 1):
                prefetch = Prefetch(e.let(start + depth * width + within * (depth * -(-width // block))), block)
            row, column = (
                (first, item * columns + panel * width) if is_grouped else (item * rows + first, panel * width)
            )
            for height in tiling.heights(e, tile):
                offsets = row_offsets(e, left.axes[1], left.at(item), first, height)
                memories = e.memory(left.base), e.memory(packed.base)
                with multiply_tile(
                    e,
                    memories[0],
                    offsets,
                    left.axes[2],
                    memories[1],
                    start,
                    tiling.vectors,
                    initial,
                    prefetch,
                ) as total:
                    for count in e.cases(panel, panels, width, columns - (panels - 1) * width):
                        _finish(e, epilogue, total, height, count, row, column)


def _finish(
    e: Emitter,
    epilogue: Epilogue,
    total: Callable[[int, int], Any],
    height: int,
    count: int,
    row: Any,
    column: Any,
) -> None:
    lanes = e.machine.lanes
    vectors = -(-count // lanes)
    if epilogue.cost <= _LONGEST_UNROLLED and count % lanes == 0:
        for i in range(height):
            for vector in range(vectors):
                epilogue(row + i, column + vector * lanes, lanes, total(i, vector))
        return
    with e.local(height * vectors * lanes) as tile:
        for i in range(height):
            for vector in range(vectors):
                tile.store((i * vectors + vector) * lanes, total(i, vector))
        with e.loop(height) as i:
            for at in range(0, count, lanes):
                some = min(lanes, count - at)
                epilogue(row + i, column + at, some, tile.load(i * vectors * lanes + at, some))


def _block(machine: Machine, tiling: Tiling, left: View, columns: int) -> int:
    """Tiles in a block. Weights that fit the cache beside the data are best swept once for each tile."""
    depth = left.shape[2]
    if 4 * depth * columns <= machine.l2 // 4:
        return 1
    # The windows of a convolution overlap, so a row adds less than its depth to what the cache holds.
    row_bytes = 4 * min(depth, max(left.base.size // (left.shape[0] * tiling.rows), 1))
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

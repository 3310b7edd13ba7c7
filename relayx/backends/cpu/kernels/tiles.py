"""Register tiles: the innermost loop of every product, and how a product's rows are cut up for it.

    for depth: tile += broadcast(left) * panel

A tile fills the vector registers but for one row of the panel and one broadcast. The left operand is read
one value at a time, so it needs no packing whatever its strides. Weights come from main memory on every
run, so each tile prefetches its share of the next panel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from relayx.backends.cpu import narrow, packed_dot
from relayx.backends.cpu.emitter import Emitter, Memory, Share
from relayx.backends.cpu.machine import Dot, Machine
from relayx.backends.toolkit import (
    Dim,
    Tensor,
    View,
    broadcast,
    ceil_div,
    estimate,
    is_static,
    multiply_add,
    offset_along,
    static,
    tir,
    to_index,
)

#: float32 values in a cache line.
LINE = 16
_LINE_BYTES = 64
#: Bytes that a core gets from main memory in a cycle.
_BANDWIDTH = 3.5
_UNROLL = 4
#: More rows than this would run out of address registers.
_MAX_ROWS = 12
#: A paired tile takes this many steps of the depth at once. The first two are a pair, and the last is plain.
PAIRED_STEPS = 3


@dataclass(frozen=True)
class Tiling:
    """The shape of a GEMM's register tiles.

    Rows are cut into tiles of which the first `tall` have `height` rows, and the others one fewer.

    If the number of rows is dynamic, all tiles are tall. The last may compute rows that it does not store.
    """

    rows: Dim
    height: int
    vectors: int
    lanes: int
    #: Whether the tiles use Winograd's inner product, as in `paired_gemm`.
    is_paired: bool = False

    @property
    def tiles(self) -> Dim:
        return ceil_div(self.rows, self.height)

    @property
    def tall(self) -> Dim:
        return self.rows - self.tiles * (self.height - 1) if is_static(self.rows) else self.tiles

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def likely(self) -> Tiling:
        """The same tiling with a static number of rows, on which heuristics are based."""
        return replace(self, rows=_likely_rows(self.rows))

    def first_row(self, tile: Any) -> Any:
        if self.tall == self.tiles:
            return tile * self.height
        return tile * (self.height - 1) + (
            min(tile, static(self.tall)) if isinstance(tile, int) else tir.min(tile, self.tall)
        )

    def heights(self, e: Emitter, tile: Any) -> Iterator[int]:
        return map(static, e.cases(tile, self.tiles, self.height, self.height - 1, self.tall))

    def cycles(self, columns: Dim) -> float:
        """Estimates the cycles for one step of depth, at two multiply-adds and two loads a cycle and a latency of
        four.
        """

        def tile(height: int) -> float:
            if self.is_paired:  # It needs its weights from L2 sooner, so it is better tall than wide.
                return max(height * self.vectors / PAIRED_STEPS, 3) + 0.04 * height + 0.3 * self.vectors
            return max(height * self.vectors / 2, 4) + 0.08 * (height + self.vectors)

        tiles = static(self.likely.tiles)
        tall = static(self.tall) if is_static(self.rows) else tiles
        return (tall * tile(self.height) + (tiles - tall) * tile(self.height - 1)) * ceil_div(
            estimate(columns), self.width
        )

    @staticmethod
    def options(machine: Machine, rows: Dim, dtype: str = "float32", is_paired: bool = False) -> Iterator[Tiling]:
        # Integers have no multiply-add, so a product takes a register on its way to the sum. A pair takes two.
        likely, free = _likely_rows(rows), machine.registers - (4 if is_paired else 1 if dtype == "float32" else 2)
        for vectors in range(1, 5 if likely > 2 else 9):
            if (most := min(free // vectors - 1 - is_paired, _MAX_ROWS)) > 0:
                yield Tiling(rows, ceil_div(likely, ceil_div(likely, most)), vectors, machine.lanes, is_paired)
            if most > 8 and likely > 8 and not is_static(rows):  # All its tiles are tall, and lengths are often 8 n.
                yield Tiling(rows, 8, vectors, machine.lanes, is_paired)

    @staticmethod
    def choose(machine: Machine, rows: Dim, columns: Dim, dtype: str = "float32", is_paired: bool = False) -> Tiling:
        return min(Tiling.options(machine, rows, dtype, is_paired), key=lambda tiling: tiling.cycles(columns))


def product_cycles(machine: Machine, rows: int, depth: int, columns: Dim, dot: Dot | None = None) -> float:
    """Estimates the cycles of a GEMM whose right operand comes from main memory, in float32 or with `dot`."""
    steps, cost = (depth // packed_dot.elements_per_lane(dot.dtype), dot.cost) if dot else (depth, 1)
    compute = steps * cost * Tiling.choose(machine, rows, columns).cycles(columns)
    return with_traffic(compute, steps * estimate(columns) * 4)


def with_traffic(compute: float, size: int) -> float:
    """Estimates the cycles of a kernel that computes for this many, while `size` bytes arrive from main memory."""
    traffic = size / _BANDWIDTH
    return max(compute, traffic) + 0.2 * min(compute, traffic)


def _likely_rows(rows: Dim) -> int:
    """Guesses a dynamic number of rows.

    A multiple of the batch is taken at batch one. Anything else is taken for a sentence's length.
    """
    return estimate(rows, 1) if is_static(rows) or estimate(rows, 1) >= 16 else 128


@dataclass(frozen=True)
class Blocks:
    """A division of the tiles into runs of at most `most`, as even as can be."""

    tiling: Tiling
    most: int

    @property
    def count(self) -> Dim:
        return ceil_div(self.tiling.tiles, self.most)

    @property
    def most_tiles(self) -> int:
        return static(ceil_div(self.tiling.tiles, self.count)) if is_static(self.count) else self.most

    @property
    def most_rows(self) -> int:
        return self.most_tiles * self.tiling.height

    @property
    def usual_tiles(self) -> int:
        tiles = static(self.tiling.likely.tiles)
        return tiles // ceil_div(tiles, self.most)

    def bounds(self, e: Emitter, index: Any, share: Share | None = None) -> tuple[Any, Any, Any, Any]:
        """Returns the first tile of a block, or of a share of it, and of the next. Then the first row of each."""
        tiles, count = (to_index(size, "int64") for size in (self.tiling.tiles, self.count))
        begin, end = (
            e.let(tir.truncdiv(to_index(i).astype("int64") * tiles, count).astype("int32")) for i in (index, index + 1)
        )
        if share and share.count > 1:
            parts = share.first, share.last
            begin, end = [e.let(begin + tir.truncdiv((end - begin) * part, share.count)) for part in parts]
        last = tir.min(self.tiling.first_row(end), to_index(self.tiling.rows))
        return begin, end, e.let(self.tiling.first_row(begin)), e.let(last)

    def sweep(self, e: Emitter, begin: Any, end: Any, dtype: str) -> Iterator[tuple[Tile, Any, Prefetch]]:
        """Loop over a block's tiles. Yields one of each height, with its first row and its share of the prefetching."""
        with e.loop(end - begin) as within:
            number = e.let(begin + within)
            first = e.let(self.tiling.first_row(number))
            for height in self.tiling.heights(e, number):
                with Tile.open(e, height, self.tiling.vectors, dtype, self.tiling.is_paired) as tile:
                    yield tile, first, Prefetch(within, self.usual_tiles)


def pack(weights: np.ndarray, width: int) -> np.ndarray:
    """Packs (batch, depth, columns) as (batch, panel, depth, width), padded with zeros."""
    batch, depth, columns = weights.shape
    padded = np.pad(weights, ((0, 0), (0, 0), (0, -columns % width))) if columns % width else weights
    return padded.reshape(batch, depth, -1, width).transpose(0, 2, 1, 3)


@dataclass(frozen=True)
class Prefetch:
    """One tile's part in prefetching the next panel.

    `share` tiles fetch the next panel between them, and this one's `turn` says which part.
    """

    turn: Any
    share: int

    def part(self, depth: Dim, width: int) -> tuple[Any, int]:
        """Returns how far after the start of this panel the tile's part begins, and its length for each step."""
        pace = -(-width // self.share)
        return depth * (width + self.turn * pace), pace


class Tile:
    """A tile of sums that stay in registers."""

    def __init__(self, e: Emitter, sums: Memory, height: int, vectors: int, is_paired: bool) -> None:
        self._e, self._sums, self._lanes, self._is_paired = e, sums, e.machine.lanes, is_paired
        self.height, self.width = height, vectors * e.machine.lanes
        #: The row and the first column of each register.
        self.cells = [(row, column) for row in range(height) for column in range(0, self.width, self._lanes)]

    @staticmethod
    @contextmanager
    def open(e: Emitter, height: int, vectors: int, dtype: str, is_paired: bool = False) -> Iterator[Tile]:
        with e.local(height * vectors * e.machine.lanes, dtype) as sums:
            yield Tile(e, sums, height, vectors, is_paired)

    def __getitem__(self, cell: tuple[int, int]) -> Any:
        return self._sums.load(cell[0] * self.width + cell[1], self._lanes)

    def __setitem__(self, cell: tuple[int, int], value: Any) -> None:
        self._sums.store(cell[0] * self.width + cell[1], value)

    def address(self, cell: tuple[int, int]) -> Any:
        return tir.address_of(self._sums.load(cell[0] * self.width + cell[1]))

    def fill(self, value: Callable[[int, int], Any]) -> None:
        for cell in self.cells:
            self[cell] = value(*cell)

    def load(self, memory: Memory, start: Any, pitch: int) -> None:
        self.fill(lambda row, column: memory.load(start + (row * pitch + column), self._lanes))

    def spill(self, memory: Memory, start: Any, pitch: int) -> None:
        for row, column in self.cells:
            memory.store(start + (row * pitch + column), self[row, column])

    def add_product(self, left: View, first_row: Any, weights: View, prefetch: Prefetch | None) -> None:
        """Adds the product of `left`, which is (rows, depth), and a panel of `weights`, which is (depth, width)."""
        e, width = self._e, self.width
        right, panel, pitch = e.memory(weights.base), e.let(weights.offset), weights.stride(0) or 0
        rows = row_offsets(e, left, first_row, self.height)
        for first, count, at in _steps(e, left, self._is_paired):
            if prefetch:
                start, pace = prefetch.part(left.shape[1], width)
                ahead = e.let(panel + start + first * pace)
                for line in range(0, count * pace, _line(weights.base)):
                    right.stream(ahead + line)
            weights_at = e.let(panel + first * pitch)
            self._add_steps(left.base, rows, [*map(at, range(count))], weights.base, [weights_at], pitch)

    def add_streams(self, left: View, weights: Tensor, panels: Sequence[Any], ahead: int) -> None:
        """Adds the product of the first row of `left` and the panels at these offsets, which fill the tile together.

        Each is prefetched `ahead` bytes ahead.
        """
        e, width, line = self._e, self.width // len(panels), _line(weights)
        row = e.let(left.offset)
        for first, count, at in _steps(e, left, self._is_paired):
            starts = [e.let(panel + first * width) for panel in panels]
            for start in starts:
                for offset in range(0, count * width, line):
                    e.memory(weights).stream(start + (ahead * line // _LINE_BYTES + offset))
            self._add_steps(left.base, [row], [*map(at, range(count))], weights, starts, width)

    def _add_steps(
        self, left: Tensor, rows: Sequence[Any], steps: Sequence[Any], right: Tensor, panels: Sequence[Any], pitch: Dim
    ) -> None:
        """Adds a few steps of the depth. The data of one is at its offset from the start of each row."""
        for k, step in enumerate(steps):
            place = k % PAIRED_STEPS if self._is_paired else None
            if place == 1:
                continue
            weights = self._vectors(right, [panel + k * pitch for panel in panels])
            seconds = self._vectors(right, [panel + (k + 1) * pitch for panel in panels]) if place == 0 else None
            for row, start in enumerate(rows):
                if seconds:
                    self._add_pair(row, left, start + step, weights, seconds)
                else:
                    self._add(row, left, start + step, weights)

    def _add_pair(self, row: int, left: Tensor, index: Any, firsts: dict[int, Any], seconds: dict[int, Any]) -> None:
        """Adds (x0 + w1) (x1 + w0)."""
        first, second = (self._e.let(self._e.memory(left).load(index + k, self._lanes, 0)) for k in (0, 1))
        for column, weight in firsts.items():
            self[row, column] = multiply_add(self._e, first + seconds[column], second + weight, self[row, column])

    def _vectors(self, weights: Tensor, starts: Sequence[Any]) -> dict[int, Any]:
        """Returns the weights for each column of the tile, from runs of equal length at these offsets."""
        e, lanes, width = self._e, self._lanes, self.width // len(starts)
        columns = range(0, self.width, lanes)
        return {at: e.let(narrow.load(e, weights, starts[at // width] + at % width, lanes)) for at in columns}

    def _add(self, row: int, left: Tensor, index: Any, weights: dict[int, Any]) -> None:
        e, data, count = self._e, self._e.memory(left), packed_dot.elements_per_lane(left.dtype)
        value = tir.reinterpret(packed_dot.LANE, data.load(index, count)) if count > 1 else data.load(index)
        value = e.let(broadcast(value, self._lanes))
        for column, weight in weights.items():
            total = self[row, column]
            self[row, column] = (
                packed_dot.dot(e, left.dtype, total, value, weight)
                if count > 1
                else multiply_add(e, value, weight, total)
            )


def _line(tensor: Tensor) -> int:
    return _LINE_BYTES // np.dtype(tensor.dtype).itemsize


def _steps(e: Emitter, left: View, is_paired: bool) -> Iterator[tuple[Any, int, Callable[[int], Any]]]:
    """Loops over the depth of (rows, depth), a few steps at a time.

    Yields the first step, their number, and a function from each to its offset in a row.
    """
    *outer, (run, stride) = left.axes[1] or ((1, 0),)
    with ExitStack() as loops:
        offset: Any = 0
        step: Any = 0
        for extent, outer_stride in outer:
            index = loops.enter_context(e.loop(extent))
            offset, step = offset + index * outer_stride, step * extent + index
        for start, count in e.spans(run, PAIRED_STEPS if is_paired else _unrolled(run, left.dtype)):
            at = e.let(offset + start * stride)
            yield e.let(step * run + start), count, partial(lambda at, k: at + k * stride, at)


def _unrolled(run: Dim, dtype: str) -> int:
    """Returns the factor by which the loop over the depth is unrolled.

    LLVM would regroup the sums of several integer ones, and spill them.
    """
    if dtype in ("int16", "int32"):
        return 1
    return run if isinstance(run, int) and run < 2 * _UNROLL else _UNROLL


def row_offsets(e: Emitter, left: View, first: Any, height: int) -> list[Any]:
    """Returns the offset of each row of a tile."""
    rows = left.shape[0]
    if not is_static(rows):
        # A row past the end reads the tile's first, since memory may hold only this block's rows.
        # Given a minimum, LLVM would compute it in the innermost loop.
        inside = [to_index(row) & ((to_index(first + row) - to_index(rows)) >> 31) for row in range(height)]
        return [e.let(left.at(e.let(first + row))) for row in inside]
    if len(left.axes[0]) > 1:
        return [e.let(left.at(first + row)) for row in range(height)]
    start = e.let(left.at(first))
    return [start + offset_along(left.axes[0], row) for row in range(height)]

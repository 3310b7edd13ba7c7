"""Winograd's minimal filtering along the last two axes of a window: F(4, 3) or F(2, 3), F(3, 4) and F(2, 5).

    for tile, vector of channels:  V = Bt d B                    # into scratch memory, with no padded copy
    for block of tiles, panel of output channels:
      for position in a tile:  M[position] = V[position] @ U[position]   # in register tiles
      for tile:  y = At M A, then the epilogue

F(4, 3) on both axes needs a quarter of the multiplications, but four times the weights, which come from main
memory on every run. `winograd_plan` weighs the two, so small images get F(2, 3) or the direct product. The
taps along any further axis, such as time, are part of the product's depth. `winograd_integers` has the transforms for
quantised operands.

The V of a large image would leave the cache. So if there is a tile for every thread, one takes a whole block, and
computes its V just before.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import numpy as np

from relayx.backends.cpu import packed_dot
from relayx.backends.cpu.emitter import THREADS, Emitter
from relayx.backends.cpu.kernels import gemm, tiles, transforms, winograd_integers
from relayx.backends.cpu.kernels.maps import Epilogue
from relayx.backends.cpu.kernels.tiles import LINE, Blocks
from relayx.backends.cpu.kernels.winograd_image import Image
from relayx.backends.cpu.kernels.winograd_plan import Plan
from relayx.backends.toolkit import (
    Accumulator,
    Convolution,
    Kernel,
    Tensor,
    View,
    ceil_div,
    constant,
    div_mod,
    splat,
    static,
    tir,
    to_index,
)

#: Register tiles in a block.
_MIN_TILES, _MAX_TILES, _MAX_OWN_TILES = 4, 12, 6


def emit(e: Emitter, kernel: Kernel, tensor: Convolution, plan: Plan) -> None:
    image, tiling = Image(tensor, plan), plan.tiling
    right = constant(transformed_weights(tensor.operands[1].array(), plan))
    bias = None if tensor.bias is None else constant(tensor.bias)
    if e.repeats([kernel], plan.size, right, bias):
        return
    panels, positions, depth, width = right.static_shape

    def emit_block(left: View, origin: Any, panel: Any, blocks: Blocks, bounds: Sequence[Any], is_large: bool) -> None:
        *_, first, last = bounds
        prefetch = partial(_prefetch_results, e, kernel, plan, blocks, first, last, panel) if is_large else None
        with (
            multiplied(e, left, origin, right.select(panel), blocks, bounds, prefetch) as products,
            e.loop(last - first) as row,
        ):
            for at, lanes in vectors(e, tensor, plan, panel):
                product = loader(e, products, row, at, lanes)
                finish_tile(e, kernel, plan, bias, first + row, panel * width + at, lanes, product)

    work = tensor.size * depth
    fitting = e.machine.l2 // (4 * tiling.height * positions * depth)
    if fitting >= _MIN_TILES and static(tiling.likely.tiles) >= THREADS:
        blocks = Blocks(tiling, min(fitting, _MAX_OWN_TILES))
        with e.divided_loop(blocks.count, blocks.most_tiles, work) as (index, share):
            *_, first, last = bounds = blocks.bounds(e, index, share)
            with image.transformed_rows(e, first, last, blocks.most_rows) as left, e.loop(panels) as panel:
                emit_block(left, first, panel, blocks, bounds, is_large=True)
        return
    # A block's V and M should fit the cache. But each block reads all the weights, and each panel the block's V: if the
    # weights are large, that balances at about as many rows as a panel has columns.
    fitting = e.machine.l2 * 5 // 8 // (4 * tiling.height * positions * (depth + width))
    balanced = min(ceil_div(width, tiling.height), 3 * 4 * static(right.size) // e.machine.l2)
    blocks, left = Blocks(tiling, min(max(fitting, balanced, _MIN_TILES), _MAX_TILES)), image.transformed(e)
    with e.divided_loop(blocks.count * panels, blocks.most_tiles, work) as (task, share):
        index, panel = map(e.let, div_mod(task, panels))
        emit_block(left, 0, panel, blocks, blocks.bounds(e, index, share), is_large=False)


def _prefetch_results(
    e: Emitter, kernel: Kernel, plan: Plan, blocks: Blocks, first: Any, last: Any, panel: Any, position: Any
) -> None:
    """Prefetches one position's share of what the epilogue touches for the tiles from `first` to before `last`."""
    tensor, share = cast(Convolution, kernel.anchor), ceil_div(blocks.most_rows, plan.positions)
    with e.loop(share) as i, e.when((tile := e.let(first + position * share + i)) < last):
        plane, spot = div_mod(tile, math.prod(plan.grid))
        for _, pixel in pixels_inside(e, tensor, plan, spot):
            row = e.let(plane * math.prod(tensor.window.output[-2:]) + pixel)
            for at in range(0, plan.tiling.width, LINE):
                Epilogue(e, kernel).prefetch(row, panel * plan.tiling.width + at)


def transformed_weights(weights: np.ndarray, plan: Plan) -> np.ndarray:
    """Returns U, packed as (panel, position, depth, width)."""
    *_, down, across, inputs, outputs = weights.shape
    along = winograd_integers.of_weights if plan.in_integers else transforms.of_weights
    both, count = np.kron(*map(along, plan.size, (down, across))), down * across
    taps = weights.reshape(-1, count, inputs * outputs).transpose(1, 0, 2).reshape(count, -1).astype(np.float64)
    matrices = np.stack([(row @ taps).astype(np.float32) for row in both]).reshape(plan.positions, -1, outputs)
    matrices = packed_dot.of_rows("int16", matrices.astype("int16")) if plan.in_integers else matrices
    return tiles.pack(matrices, plan.tiling.width).transpose(1, 0, 2, 3)


@contextmanager
def multiplied(
    e: Emitter,
    left: View,
    origin: Any,
    right: View,
    blocks: Blocks,
    bounds: Sequence[Any],
    prefetch: Callable[[Any], None] | None = None,
) -> Iterator[View]:
    """Multiplies a block of V by a panel of U at each position. Yields M as (row of the block, position, column).

    `left` has the rows from `origin` on, and `bounds` are those of the block. `prefetch` is called with each position.
    """
    (begin, end, first_row, _), (positions, _, width) = bounds, right.static_shape
    left, pitch = gemm.in_lanes(left), positions * width + LINE
    dtype = "float32" if left.dtype == "float32" else "int32"
    products = Tensor(blocks.most_rows * pitch, dtype, ())
    with e.part(products, 0, products.size):
        with e.loop(positions) as position:
            if prefetch:
                prefetch(position)
            weights = View(right.base, e.let(right.at(position)), right.axes[1:])
            for tile, first, ahead in blocks.sweep(e, begin, end, dtype):
                tile.fill(lambda *_: splat(0, dtype, e.machine.lanes))
                tile.add_product(left.select(position), first - origin, weights, ahead)
                tile.spill(e.memory(products), e.let((first - first_row) * pitch + position * width), pitch)
        yield View(products, 0, (((blocks.most_rows, pitch),), ((positions, width),), ((width, 1),)))


def vectors(e: Emitter, tensor: Convolution, plan: Plan, panel: Any) -> Iterator[tuple[Any, int]]:
    """Loops over a panel's output channels. Yields the first of a vector, counted within the panel, and its lanes."""
    for count in e.pieces(panel, tensor.operands[1].shape[-1], plan.tiling.width):
        yield from e.spans(count, plan.tiling.lanes)


def loader(e: Emitter, products: View, row: Any, column: Any, lanes: int) -> Callable[[int], Any]:
    """Returns a function from a position to a vector of M."""
    return lambda position: e.let(e.memory(products.base).load(products.at(row, position, column), lanes))


def output_pixels(e: Emitter, plan: Plan, product: Callable[[int], Any]) -> Iterator[tuple[int, Any]]:
    """Transforms the products of one tile at each position. Yields the number and the value of each of its pixels."""

    def column(j: int) -> list[Any]:
        return [product(i * plan.sides[1] + j) for i in range(plan.sides[0])]

    transform = winograd_integers.of_output if plan.in_integers else transforms.of_output
    along = [partial(transform, outputs=count) for count in plan.size]
    for i, j, value in transforms.both_axes(e, along, plan.size[0], plan.sides[1], column):
        yield i * plan.size[1] + j, winograd_integers.unscaled(value, plan.size) if plan.in_integers else value


def pixels_inside(e: Emitter, tensor: Convolution, plan: Plan, spot: Any) -> Iterator[tuple[Any, Any]]:
    """Loops over those pixels of a tile that the result has. Yields the number of each in the tile and in its plane."""
    with ExitStack() as loops:
        number: Any = 0
        pixel: Any = 0
        axes = zip(div_mod(spot, plan.grid[1]), plan.size, plan.shift, tensor.window.output[-2:], strict=True)
        for tile, size, shift, extent in axes:
            corner = e.let(to_index(tile * size - shift))
            first = e.let(tir.max(-corner, 0)) if shift else 0
            last = size if (extent + shift) % size == 0 else tir.min(to_index(extent) - corner, to_index(size))
            index = first + loops.enter_context(e.loop(last - first))
            number, pixel = number * size + index, pixel * extent + corner + index
        yield number, pixel


def finish_tile(
    e: Emitter,
    kernel: Kernel,
    plan: Plan,
    biases: View | None,
    tile: Any,
    channel: Any,
    lanes: int,
    product: Callable[[int], Any],
) -> None:
    """Transforms the products of one tile at each position into its pixels, and runs the epilogue on them."""
    tensor = cast(Convolution, kernel.anchor)
    plane, spot = div_mod(tile, math.prod(plan.grid))
    first = e.let(plane * math.prod(tensor.window.output[-2:]))
    bias = None if biases is None else e.let(e.memory(biases.base).load(channel, lanes))
    adder = Accumulator(e, "sum", "int32" if plan.in_integers else "float32")
    with e.local(math.prod(plan.size) * lanes, adder.dtype) as pixels:
        for number, value in output_pixels(e, plan, product):
            pixels.store(number * lanes, value if bias is None else adder.combine(value, bias))
        for number, pixel in pixels_inside(e, tensor, plan, spot):
            Epilogue(e, kernel)(first + pixel, channel, lanes, pixels.load(number * lanes, lanes))

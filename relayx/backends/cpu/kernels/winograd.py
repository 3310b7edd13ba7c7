"""Winograd's minimal filtering for windows that end in 3x3: F(4, 3) or F(2, 3) along each of those two axes.

    for tile, vector of channels:  V = Bt d B                    # into scratch memory, with no padded copy
    for block of tiles, panel of output channels:
      for position in a tile:  M[position] = V[position] @ U[position]   # in register tiles
      for tile:  y = At M A, then the epilogue

F(4, 3) on both axes needs a quarter of the multiplications, but four times the weights, which come from main
memory on every run. `choose` weighs the two, so small images get F(2, 3) or the direct product. The taps
along any further axis, such as time, are part of the product's depth.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.kernels import tiles
from relayx.backends.cpu.kernels.maps import Epilogue
from relayx.backends.cpu.kernels.tiles import LINE, Tiling
from relayx.backends.cpu.machine import Machine
from relayx.backends.primitives.extents import Size, ceil_div, estimate, is_static, term
from relayx.backends.primitives.fusion import Kernel
from relayx.backends.primitives.tensors import Convolution
from relayx.backends.primitives.values import splat, spread, vector_type
from relayx.backends.primitives.views import Tensor, View, constant, divide, merged
from relayx.compat import tir

#: F(4, 3) interpolates at 0, +-_A, +-_B and infinity. These give under half the rounding error of 1 and 2.
_A, _B = 0.625, 1.5


def _weight_transform(size: int) -> np.ndarray:
    if size == 2:
        return np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
    points = (0, _A, -_A, _B, -_B)
    rows = [np.array([1, x, x * x]) / math.prod(x - other for other in points if other != x) for x in points]
    return np.array([*rows, [0, 0, 1]])


def _input_transform(e: Emitter, d: Sequence[Any]) -> list[Any]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    even_a, odd_a = e.let(d[2] * -(_B**2) + d[4]), e.let(d[1] * -(_B**2) + d[3])
    even_b, odd_b = e.let(d[2] * -(_A**2) + d[4]), e.let(d[1] * -(_A**2) + d[3])
    first, last = (d[i] * (_A * _B) ** 2 + (d[i + 2] * -(_A**2 + _B**2) + d[i + 4]) for i in (0, 1))
    return [first, odd_a * _A + even_a, odd_a * -_A + even_a, odd_b * _B + even_b, odd_b * -_B + even_b, last]


def _output_transform(e: Emitter, m: Sequence[Any]) -> list[Any]:
    even_a, odd_a = e.let(m[1] + m[2]), e.let(m[1] - m[2])
    if len(m) == 4:
        return [m[0] + even_a, odd_a + m[3]]
    even_b, odd_b = e.let(m[3] + m[4]), e.let(m[3] - m[4])
    return [
        m[0] + even_a + even_b,
        odd_a * _A + odd_b * _B,
        even_a * _A**2 + even_b * _B**2,
        odd_a * _A**3 + (odd_b * _B**3 + m[5]),
    ]


@dataclass(frozen=True)
class Plan:
    #: Output pixels of a tile, down and across.
    size: tuple[int, int]
    #: Tiles of an image, down and across.
    grid: tuple[Size, Size]
    tiling: Tiling
    #: Its estimated time, as a share of the direct product's.
    share: float

    @property
    def positions(self) -> int:
        return (self.size[0] + 2) * (self.size[1] + 2)


def choose(machine: Machine, tensor: Convolution) -> Plan | None:
    """The cheapest tile size, or None if the direct product is cheaper or the only way."""
    (image, weights), window = tensor.operands, tensor.window
    *_, inputs, outputs = weights.shape
    is_plain = set(window.dilation) == {1} and window.strides[-2:] == (1, 1) and inputs == image.shape[-1]
    if not (is_plain and window.size[-2:] == (3, 3) and len(window.size) < 4 and image.stride(-1) == 1):
        return None
    if not (image.dtype == "float32" and weights.is_constant and np.abs(weights.array()).max() < 1e30):
        return None
    depth = inputs * math.prod(window.size[:-2])

    def cycles(rows: int, positions: int) -> float:
        return positions * tiles.product_cycles(machine, rows, depth, outputs)

    # What is dynamic is taken to be a small batch, of images of a middling size.
    *outer, height, width = estimate(image.shape[0], 1), *(estimate(extent, 32) for extent in window.output)
    vectors = ceil_div(inputs, machine.lanes) + ceil_div(outputs, machine.lanes)
    direct = cycles(math.prod(outer) * height * width, 9)
    best, least = None, direct
    for size in itertools.product((2, 4), repeat=2):
        rows = math.prod(outer) * ceil_div(height, size[0]) * ceil_div(width, size[1])
        positions = (size[0] + 2) * (size[1] + 2)
        cost = cycles(rows, positions) + rows * positions * vectors * 6
        if cost < least and 4 * rows * positions * (depth + LINE) < 1 << 31:
            best, least = size, cost
    if best is None:
        return None
    down, across = map(ceil_div, window.output[-2:], best)
    rows = image.shape[0] * math.prod(window.output[:-2]) * down * across
    return Plan((best[0], best[1]), (down, across), Tiling.choose(machine, rows, outputs), least / direct)


def emit(e: Emitter, kernel: Kernel, tensor: Convolution, plan: Plan) -> None:
    image, window = tensor.operands[0], tensor.window
    # A 2D convolution is a 3D one with a single plane.
    is_3d = len(window.size) == 3
    volume = image if is_3d else View(image.base, image.offset, (image.axes[0], (), *image.axes[1:]))
    taps, step, planes = (window.size[0], window.strides[0], window.output[0]) if is_3d else (1, 1, 1)
    before = window.before if is_3d else (0, *window.before)
    batch, channels, count = image.shape[0], image.shape[-1], math.prod(plan.grid)

    padded_planes = (planes - 1) * step + taps
    # One more cache line for each tile, so that the rows of a register tile fall into different sets.
    pitch = plan.positions * channels + LINE
    scratch = Tensor(batch * padded_planes * count * pitch, "float32", ())
    _transform_image(e, volume, scratch, plan, padded_planes, before)
    rows = merged([(batch, padded_planes * count * pitch), (planes, step * count * pitch), (count, pitch)])
    depth = merged([(taps, count * pitch), (channels, 1)])
    _multiply(e, kernel, tensor, plan, View(scratch, 0, (((plan.positions, channels),), rows, depth)))


def _both_axes(
    e: Emitter, transform: Callable[[Emitter, Sequence[Any]], list[Any]], height: int, width: int,
    column: Callable[[int], list[Any]], mask: Callable[[int, Any], Any] = lambda _, value: value,
) -> Any:  # fmt: skip
    """Transform each column of a tile, then each row. Yields row, column and value."""
    columns = [[e.let(mask(j, value)) for value in transform(e, column(j))] for j in range(width)]
    for i in range(height):
        for j, value in enumerate(transform(e, [values[i] for values in columns])):
            yield i, j, value


def _transform_image(
    e: Emitter, volume: View, scratch: Tensor, plan: Plan, planes: Size, before: Sequence[int]
) -> None:
    batch, *extents, channels = volume.shape
    down, across = plan.grid
    height, width = (size + 2 for size in plan.size)
    pitch = scratch.size // (batch * planes * down * across)

    def line(axis: int, tile: Any, count: Size, step: int, index: int) -> tuple[Any, Any]:
        """The offset of one line of a tile, and whether it is inside the image (None if it always is)."""
        first, stride = index - before[axis], volume.stride(axis + 1) or 0
        at = tir.IntImm("int32", first) + tile * step
        if first >= 0 and is_static(count, extents[axis]) and first + (count - 1) * step < extents[axis]:
            return e.let(at * stride), None
        inside = tir.Select(tir.all(at >= 0, at < term(extents[axis])), splat(-1, "int32", 1), splat(0, "int32", 1))
        return e.let(tir.max(tir.min(at, term(extents[axis]) - 1), 0) * stride), e.let(inside)

    with e.loop(batch * planes * down * across, work=scratch.size) as tile:
        rest, x = divide(tile, across)
        rest, y = divide(rest, down)
        item, z = divide(rest, planes)
        plane, plane_inside = line(0, z, planes, 1, 0)
        start = e.let(volume.at(item) + plane)
        rows = [line(1, y, down, plan.size[0], i) for i in range(height)]
        columns = [line(2, x, across, plan.size[1], j) for j in range(width)]
        for channel, lanes in e.spans(channels, e.machine.lanes):

            def masked(value: Any, *flags: Any, lanes: int = lanes) -> Any:
                for flag in (flag for flag in flags if flag is not None):
                    bits = tir.reinterpret(vector_type("int32", lanes), value) & spread(flag, lanes)
                    value = tir.reinterpret(vector_type("float32", lanes), bits)
                return value

            def column(j: int, channel: Any = channel, lanes: int = lanes) -> list[Any]:
                loads = [
                    e.memory(volume.base).load(start + offset + columns[j][0] + channel, lanes) for offset, _ in rows
                ]
                return [e.let(masked(value, inside)) for value, (_, inside) in zip(loads, rows, strict=True)]

            def mask(j: int, value: Any) -> Any:
                return masked(value, columns[j][1], plane_inside)

            for i, j, value in _both_axes(e, _input_transform, height, width, column, mask):
                e.memory(scratch).store(tile * pitch + (i * width + j) * channels + channel, value)


def _transformed_weights(weights: View, plan: Plan) -> np.ndarray:
    """(panel, position, depth, width)."""
    *_, inputs, outputs = weights.shape
    both = np.kron(*map(_weight_transform, plan.size))
    taps = weights.array().reshape(-1, 9, inputs * outputs).transpose(1, 0, 2).reshape(9, -1).astype(np.float64)
    matrices = np.stack([(row @ taps).astype(np.float32) for row in both]).reshape(plan.positions, -1, outputs)
    return tiles.pack(matrices, plan.tiling.width).transpose(1, 0, 2, 3)


def _multiply(e: Emitter, kernel: Kernel, tensor: Convolution, plan: Plan, left: View) -> None:
    tiling, lanes, depth = plan.tiling, e.machine.lanes, left.shape[2]
    right = constant(_transformed_weights(tensor.operands[1], plan))
    outputs, panels, width = tensor.operands[1].shape[-1], right.shape[0], tiling.width
    tile_bytes = 4 * tiling.height * plan.positions * (depth + width)
    blocks = tiles.Blocks(tiling, min(max(e.machine.l2 * 5 // 8 // tile_bytes, 4), 12))
    pitch = plan.positions * width + LINE

    work = tensor.size * depth
    with e.loop(blocks.count * panels, work=work) as task, e.scratch(blocks.most_rows * pitch) as products:
        index, panel = map(e.let, divide(task, panels))
        begin, end, first_row, last_row = blocks.bounds(e, index)
        with e.loop(plan.positions) as position, e.loop(end - begin) as within:
            number, start = e.let(begin + within), e.let(right.at(panel, position))
            first, prefetch = e.let(tiling.first_row(number)), tiles.Prefetch(within, blocks.usual_tiles)
            for height in tiling.heights(e, number):
                with tiles.Tile.open(e, height, tiling.vectors) as tile:
                    tile.fill(lambda *_: splat(0, "float32", lanes))
                    tile.add_product(left.select(position), first, e.memory(right.base), start, prefetch)
                    tile.spill(products, e.let((first - first_row) * pitch + position * width), pitch)
        with e.loop(last_row - first_row) as row:
            for count in e.pieces(panel, outputs, width):
                for at, some in e.spans(count, lanes):

                    def product(position: int, at: Any = at, some: int = some) -> Any:
                        return e.let(products.load(row * pitch + position * width + at, some))

                    _finish_tile(e, kernel, tensor, plan, first_row + row, panel * width + at, some, product)


def _finish_tile(
    e: Emitter, kernel: Kernel, tensor: Convolution, plan: Plan, tile: Any, channel: Any, lanes: int,
    product: Callable[[int], Any],
) -> None:  # fmt: skip
    (height, width), (rows, columns) = plan.size, tensor.window.output[-2:]
    rest, x = divide(tile, plan.grid[1])
    plane, y = divide(rest, plan.grid[0])
    top, left = e.let(y * height), e.let(x * width)
    corner = e.let((plane * rows + top) * columns + left)
    bias = None if tensor.bias is None else e.let(e.memory(constant(tensor.bias).base).load(channel, lanes))

    def column(j: int) -> list[Any]:
        return [product(i * (width + 2) + j) for i in range(height + 2)]

    with e.local(height * width * lanes) as pixels:
        for i, j, value in _both_axes(e, _output_transform, height, width + 2, column):
            pixels.store((i * width + j) * lanes, value if bias is None else value + bias)
        down = height if rows % height == 0 else tir.min(term(rows) - top, tir.IntImm("int32", height))
        across = width if columns % width == 0 else tir.min(term(columns) - left, tir.IntImm("int32", width))
        with e.loop(down) as i, e.loop(across) as j:
            Epilogue(e, kernel)(corner + i * columns + j, channel, lanes, pixels.load((i * width + j) * lanes, lanes))

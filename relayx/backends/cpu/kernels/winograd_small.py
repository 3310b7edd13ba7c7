"""Winograd's F(4, 3) on both axes of a small image, with the weights transformed in registers.

    for vector of output channels:                       # shared among threads
      for slice of the depth:                            # its weights stay in L1
        for 4 tiles, line of 6 positions:                # 24 sums in registers
          for depth: sums += V * (the line of G g Gt)
      for tile:  y = At M A, then the epilogue

A small image uses each weight only a few times, so reading four times as many would cost all that the method saves.
The rows of G are polynomials in its points. The stored taps take the powers of the first point, which becomes 1, and
the sums take the rows' factors.

The first and the last position along an axis feed only the first and the last pixel. A tile that reaches past the
result leaves one out, so 14 pixels take 22 positions and not 24, if the tiles start one pixel early.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.kernels import tiles, transforms, winograd
from relayx.backends.cpu.kernels.tiles import LINE, Tile
from relayx.backends.cpu.kernels.winograd_image import Image
from relayx.backends.cpu.kernels.winograd_plan import Plan
from relayx.backends.toolkit import (
    Convolution,
    Kernel,
    View,
    broadcast,
    ceil_div,
    constant,
    div_mod,
    multiply_add,
    splat,
    static,
    tir,
    to_index,
)

_SIDE, _TAPS = 6, 9
_NEAR, _FAR = transforms.POINTS[_SIDE]
_RATIO = _FAR / _NEAR
_SLICE = 32


def emit(e: Emitter, kernel: Kernel, tensor: Convolution, plan: Plan) -> None:
    lanes, height, rows = e.machine.lanes, plan.tiling.height, static(plan.tiling.rows)
    *_, inputs, outputs = tensor.operands[1].static_shape
    powers = _NEAR ** np.arange(3)
    taps = tensor.operands[1].array().reshape(-1, _TAPS, inputs, outputs) * np.kron(powers, powers)[:, None, None]
    weights = constant(tiles.pack(taps.transpose(0, 2, 1, 3).reshape(1, -1, outputs), lanes)[0], "float32")
    # The last row of G has only the last tap, and each other starts with its factor.
    factors = np.append(transforms.of_weights(4)[:-1, 0], 1 / powers[-1])
    scales, points = np.outer(factors, factors), constant([0, 1, -1, _RATIO, -_RATIO], "float32")
    bias = None if tensor.bias is None else constant(tensor.bias)
    if e.repeats([kernel], plan.size, weights, points, bias):
        return
    left, size = Image(tensor, plan).transformed(e), _SLICE if inputs % _SLICE == 0 else inputs
    slices = left.reshape((_SIDE, _SIDE, rows, left.static_shape[2] // size, size))
    assert slices is not None
    panels, groups, pitch = ceil_div(outputs, lanes), ceil_div(rows, height), _SIDE * _SIDE * lanes
    work, across = tensor.size * inputs, static(plan.grid[1])
    unused = [(row, position) for tile, position in plan.unused[1] for row in range(tile, height, across)]
    with e.divided_loop(panels, groups, work) as (panel, share), e.scratch(groups * height * pitch) as products:
        begin, end = (e.let(to_index(part * (groups // share.count))) for part in (share.first, share.last))
        with e.loop(groups * height * _SIDE * _SIDE) as i:
            products.store(i * lanes, splat(0, "float32", lanes))
        with e.loop(slices.shape[3]) as part, e.loop((end - begin) * _SIDE) as step:
            group, line = map(e.let, div_mod(turn := begin * _SIDE + step, _SIDE))
            members = (group * height + i for i in range(height))
            members = members if rows % height == 0 else (tir.min(to_index(row), rows - 1) for row in members)
            data = [e.let(slices.at(line, 0, e.let(row), part)) for row in members]
            start, place = e.let(weights.at(panel, part * size * _TAPS)), group * height * pitch + line * _SIDE * lanes
            pace = ceil_div(_TAPS * lanes, groups * _SIDE)
            ahead = e.let(start + size * (_TAPS * lanes + turn * pace))
            is_edge = tir.any(to_index(line) == 0, to_index(line) == _SIDE - 1)
            is_idle = _is_idle(tensor, plan, group, line, part, size)
            with e.when(is_idle), e.loop(ceil_div(size * pace, LINE)) as i:
                e.memory(weights.base).stream(ahead + i * LINE)
            for condition in (is_edge, tir.Not(is_edge)):
                with e.when(tir.all(condition, tir.Not(is_idle))), Tile.open(e, height, _SIDE, "float32") as tile:
                    point = None if condition is is_edge else e.let(broadcast(e.memory(points.base).load(line), lanes))
                    first = e.let(start + tir.min(to_index(line), 2) * 3 * lanes) if point is None else start
                    tile.load(products, place, pitch)
                    with e.loop(size) as k:
                        for at in range(0, pace, LINE):
                            e.memory(weights.base).stream(ahead + k * pace + at)
                        line_of_weights = _line(e, e.memory(weights.base), e.let(first + k * _TAPS * lanes), point)
                        _add(e, tile, slices, [row + k for row in data], line_of_weights, unused)
                    tile.spill(products, place, pitch)
        with e.loop(tir.min(end * height, rows) - begin * height) as within:
            row = e.let(begin * height + within)
            for count in e.pieces(panel, outputs, lanes):

                def product(position: int, count: int = static(count)) -> Any:
                    scale = splat(scales.flat[position], "float32", count)
                    return e.let(products.load(row * pitch + position * lanes, count) * scale)

                winograd.finish_tile(e, kernel, plan, bias, row, panel * lanes, static(count), product)


def _is_idle(tensor: Convolution, plan: Plan, group: Any, line: Any, part: Any, size: int) -> Any:
    """Tells whether a line adds nothing to a group of tiles, in this slice of the depth.

    That is so if none of the tiles uses it, or if they read a plane of padding.
    """
    (down, across), height, window = map(static, plan.grid), plan.tiling.height, tensor.window
    plane, spot = div_mod(to_index(group * height), down * across)
    reasons = [
        tir.all(tir.EQ(to_index(div_mod(spot, across)[0]), to_index(tile)), tir.EQ(to_index(line), to_index(position)))
        for tile, position in plan.unused[0]
    ]
    _, planes, *_, channels = tensor.operands[0].static_shape
    if len(window.size) == 3 and down * across % height == 0 and channels % size == 0:
        z = div_mod(plane, window.output[0])[1] * window.strides[0] + div_mod(part, channels // size)[0]
        reasons += [to_index(z) < window.before[0], to_index(z) >= window.before[0] + planes]
    return tir.any(*reasons) if reasons else tir.const(False)


def _line(e: Emitter, weights: Memory, start: Any, point: Any) -> list[Any]:
    """Returns three taps that stand for a window's rows at a point. With no point, they are the row at `start`."""
    lanes = e.machine.lanes

    def tap(row: int, column: int) -> Any:
        return weights.load(start + (3 * row + column) * lanes, lanes)

    if point is None:
        return [e.let(tap(0, j)) for j in range(3)]
    return [e.let((tap(2, j) * point + tap(1, j)) * point + tap(0, j)) for j in range(3)]


def _add(
    e: Emitter, tile: Tile, data: View, rows: Sequence[Any], taps: Sequence[Any], unused: Sequence[tuple[int, int]]
) -> None:
    """Adds one step of depth. Each transformed weight is used as soon as it is made, which spares registers."""
    lanes, (first, middle, last) = e.machine.lanes, taps

    def add(position: int, weight: Any) -> None:
        weight = e.let(weight)
        for i, row in enumerate(rows):
            if (i, position) in unused:
                continue
            value = e.memory(data.base).load(row + position * static(data.stride(1) or 0), lanes, 0)
            tile[i, position * lanes] = multiply_add(e, value, weight, tile[i, position * lanes])

    add(0, first)
    add(5, last)
    near, far = e.let(first + last), e.let(last * _RATIO**2 + first)
    add(1, near + middle)
    add(2, near - middle)
    add(3, middle * _RATIO + far)
    add(4, middle * -_RATIO + far)

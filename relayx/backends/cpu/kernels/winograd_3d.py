"""Winograd's method along all three axes of a window: F(2, 3) or F(4, 3) across planes, around the method in a plane.

    for block of tiles, a few panels of output channels:   # shared among threads
      for position across the planes:
        V = Bt (a weighted sum of a few planes) B
        for panel:  Y[position] = At (V @ U[position]) A   # as for a 2D image
      for tile, pixel:  y = At Y, then the epilogue

One position at a time, V and M are no larger than those of a 2D image, so a block has enough tiles for each weight.
"""

from __future__ import annotations

import math
import operator
from contextlib import ExitStack
from functools import reduce
from typing import Any

import numpy as np

from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.kernels import transforms, winograd
from relayx.backends.cpu.kernels.maps import Epilogue
from relayx.backends.cpu.kernels.tiles import Blocks
from relayx.backends.cpu.kernels.winograd_image import Image
from relayx.backends.cpu.kernels.winograd_plan import Plan, panel_groups
from relayx.backends.toolkit import (
    Convolution,
    Kernel,
    Tensor,
    View,
    broadcast,
    ceil_div,
    constant,
    div_mod,
    splat,
    tir,
    to_index,
)

#: Register tiles in a block.
_MIN_TILES, _MAX_TILES = 4, 6


def emit(e: Emitter, kernel: Kernel, tensor: Convolution, plan: Plan) -> None:
    mixed = np.tensordot(transforms.of_weights(plan.planes), tensor.operands[1].array(), 1)
    right = constant(np.stack([winograd.transformed_weights(taps, plan) for taps in mixed], 1))
    bias = None if tensor.bias is None else constant(tensor.bias)
    terms = _terms(plan)
    if e.repeats([kernel], plan.size, plan.planes, right, bias, terms):
        return
    panels, positions, _, depth, width = right.static_shape
    fitting = e.machine.l2 * 3 // 4 // (4 * plan.tiling.height * plan.positions * (depth + width))
    blocks = Blocks(plan.tiling, min(max(fitting, _MIN_TILES), _MAX_TILES))
    together = ceil_div(panels, panel_groups(tensor.operands[1].static_shape[-1], width))
    shape = together, blocks.most_rows, math.prod(plan.size), positions, width
    pixels = Tensor(math.prod(shape), "float32", ()).view(shape)
    tasks, work = blocks.count * ceil_div(panels, together), tensor.size * depth
    with e.divided_loop(tasks, blocks.most_tiles, work) as (task, share), e.part(pixels.base, 0, pixels.size):
        group, index = map(e.let, div_mod(task, blocks.count))
        lowest = e.let(group * together)
        count = together if panels % together == 0 else e.let(tir.min(to_index(panels - lowest), together))
        *_, first, last = bounds = blocks.bounds(e, index, share)
        with e.loop(positions) as position:
            image = _MixedImage(tensor, plan, *(table.select(position) for table in terms))
            with (
                image.transformed_rows(e, first, last, blocks.most_rows) as left,
                e.loop(count) as panel,
                winograd.multiplied(e, left, first, right.select(lowest + panel, position), blocks, bounds) as products,
                e.loop(last - first) as row,
            ):
                for at, lanes in winograd.vectors(e, tensor, plan, lowest + panel):
                    for number, value in winograd.output_pixels(e, plan, winograd.loader(e, products, row, at, lanes)):
                        e.memory(pixels.base).store(pixels.at(panel, row, number, position, at), value)
        with e.loop(last - first) as row, e.loop(count) as panel:
            _finish(e, kernel, tensor, plan, bias, e.let(first + row), lowest + panel, pixels.select(panel, row))


def _terms(plan: Plan) -> tuple[View, View]:
    """Returns Bt as two tables of (position, term): the plane of a tile that each term reads, and its factor."""
    matrix = transforms.input_matrix(plan.planes + 2)
    planes = np.argsort(matrix == 0, axis=1, kind="stable")[:, : plan.planes]
    return constant(planes, "int32"), constant(np.take_along_axis(matrix, planes, 1), "float32")


class _MixedImage(Image):
    """One position across the planes, as an image with one tap there, and a plane for each tile of planes."""

    def __init__(self, tensor: Convolution, plan: Plan, planes: View, factors: View) -> None:
        super().__init__(tensor, plan)
        self._terms = planes, factors
        self._planes, self._taps, self._step = ceil_div(self._planes, plan.planes), 1, plan.planes
        self._padded_planes = self._planes * plan.planes + 2

    def _transform_pixels(
        self, e: Emitter, item: Any, z: Any, spot: Any, scratch: Tensor, to: Any, stride: int, run: tuple[Any, int]
    ) -> None:
        """Mixes the planes of a tile into L1 first, since that reads them in the order of memory.

        Only `transformed_rows` leads here, so `run` has all the channels.
        """
        (height, width), channels, to = self._plan.sides, self._channels, e.let(to)
        with e.scratch(height * width * channels) as patch:
            self._mix(e, item, z, spot, patch)
            for at, lanes in e.spans(channels, e.machine.lanes):

                def column(j: int, at: Any = at, lanes: int = lanes) -> list[Any]:
                    return [e.let(patch.load((i * width + j) * channels + at, lanes)) for i in range(height)]

                for i, j, value in transforms.both_axes(e, [transforms.of_input] * 2, height, width, column):
                    e.memory(scratch).store(to + (i * width + j) * stride + at, value)

    def _mix(self, e: Emitter, item: Any, z: Any, spot: Any, patch: Memory) -> None:
        """In place of padding, it loads the nearest pixel with a factor of 0."""
        plan, volume, terms = self._plan, self._volume, []
        for term in range(plan.planes):
            plane, factor = (e.let(e.memory(table.base).load(table.at(term))) for table in self._terms)
            offset, inside = self._line(e, 0, z + plane, self._padded_planes, 1, 0)
            terms.append((e.let(volume.at(item) + offset), _masked(e, factor, inside)))
        corner = [e.let(tile * size) for tile, size in zip(div_mod(spot, plan.grid[1]), plan.size, strict=True)]
        with ExitStack() as loops:
            number: Any = 0
            for axis, side in enumerate(plan.sides):
                index = loops.enter_context(e.loop(side))
                padded = (plan.grid[axis] - 1) * plan.size[axis] + side
                offset, inside = self._line(e, axis + 1, corner[axis] + index, padded, 1, 0)
                terms = [(e.let(start + offset), _masked(e, factor, inside)) for start, factor in terms]
                number = number * side + index
            for at, lanes in e.spans(self._channels, e.machine.lanes):
                parts = (e.memory(volume.base).load(start + at, lanes) * broadcast(x, lanes) for start, x in terms)
                patch.store(number * self._channels + at, reduce(operator.add, parts))


def _masked(e: Emitter, factor: Any, inside: Any) -> Any:
    return factor if inside is None else e.let(tir.Select(inside != 0, factor, splat(0, "float32", 1)))


def _finish(
    e: Emitter, kernel: Kernel, tensor: Convolution, plan: Plan, bias: View | None, tile: Any, panel: Any, pixels: View
) -> None:
    """Transforms one tile's (pixel, position, column) across the planes, and runs the epilogue on the results."""
    planes, *extents = tensor.window.output
    rest, spot = div_mod(tile, math.prod(plan.grid))
    item, z = div_mod(rest, ceil_div(planes, plan.planes))
    top, epilogue = e.let(z * plan.planes), Epilogue(e, kernel)
    first = e.let((item * planes + top) * math.prod(extents))
    for number, pixel in winograd.pixels_inside(e, tensor, plan, spot):
        for at, lanes in winograd.vectors(e, tensor, plan, panel):
            channel, product = panel * plan.tiling.width + at, winograd.loader(e, pixels, number, at, lanes)
            values = transforms.of_output(e, [*map(product, range(plan.planes + 2))], plan.planes)
            for plane, value in enumerate(values):
                with e.when(planes % plan.planes == 0 or to_index(top + plane) < to_index(planes)):
                    total = value if bias is None else value + e.memory(bias.base).load(channel, lanes)
                    epilogue(first + plane * math.prod(extents) + pixel, channel, lanes, total)

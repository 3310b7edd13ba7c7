"""The input transform of Winograd's method, V = Bt d B, which reads the image with no padded copy."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from relayx.backends.cpu import packed_dot
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.kernels import transforms, winograd_integers
from relayx.backends.cpu.kernels.tiles import LINE
from relayx.backends.cpu.kernels.winograd_plan import Plan
from relayx.backends.toolkit import (
    Convolution,
    Dim,
    Tensor,
    View,
    broadcast,
    coalesce,
    div_mod,
    is_static,
    maximum,
    splat,
    static,
    tir,
    to_index,
    vector_type,
)


class Image:
    """A convolution's input, which gives V as (position, row, depth). A 2D image is a 3D one with a single plane."""

    def __init__(self, tensor: Convolution, plan: Plan) -> None:
        image, window = tensor.operands[0], tensor.window
        is_3d = len(window.size) == 3
        self._plan, self._channels, self._count = plan, static(image.shape[-1]), math.prod(plan.grid)
        self._volume = image if is_3d else View(image.base, image.offset, (image.axes[0], (), *image.axes[1:]))
        self._before = window.before[0] if is_3d else 0, *map(operator.add, window.before[-2:], plan.shift)
        self._taps, self._step = (window.size[0], window.strides[0]) if is_3d else (1, 1)
        self._planes: Dim = window.output[0] if is_3d else 1
        self._dtype, self._per_lane = image.dtype, packed_dot.elements_per_lane(image.dtype)
        self._padded_planes = maximum((self._planes - 1) * self._step + self._taps, 0)

    def transformed(self, e: Emitter) -> View:
        """Computes V for all rows. The taps share the planes."""
        batch, channels, count, positions = self._volume.shape[0], self._channels, self._count, self._plan.positions
        # One more cache line for each tile, so that the rows of a register tile fall into different sets.
        pitch, planes = positions * channels + LINE * self._per_lane, self._padded_planes
        scratch = Tensor(batch * planes * count * pitch, self._dtype, ())
        parts = e.parts(channels // self._per_lane, batch * planes * count)
        with e.loop(batch * planes * count * parts, work=scratch.size) as task:
            tile, part = map(e.let, div_mod(task, parts))
            plane, spot = div_mod(tile, count)
            run = part * (channels // parts), channels // parts
            self._transform(e, *div_mod(plane, planes), spot, scratch, tile * pitch, channels, run)
        rows = [(batch, planes * count * pitch), (self._planes, self._step * count * pitch), (count, pitch)]
        depth = [(self._taps, count * pitch), (channels, 1)]
        return View(scratch, 0, (((positions, channels),), coalesce(rows), coalesce(depth)))

    @contextmanager
    def transformed_rows(self, e: Emitter, first: Any, last: Any, most: int) -> Iterator[View]:
        """Computes V for only these rows, in this thread's memory."""
        depth, positions = self._taps * self._channels, self._plan.positions
        pitch = positions * depth + LINE * self._per_lane
        scratch = Tensor(most * pitch, self._dtype, ())
        with e.part(scratch, 0, scratch.size):
            with e.loop(last - first) as row, e.loop(self._taps) as tap:
                plane, spot = div_mod(e.let(first + row), self._count)
                item, z = div_mod(plane, self._planes)
                place = row * pitch + tap * self._channels
                self._transform(e, item, z * self._step + tap, spot, scratch, place, depth, (0, self._channels))
            yield View(scratch, 0, (((positions, depth),), ((most, pitch),), ((depth, 1),)))

    def _transform(
        self, e: Emitter, item: Any, z: Any, spot: Any, scratch: Tensor, to: Any, stride: int, run: tuple[Any, int]
    ) -> None:
        """Transforms one tile of a padded plane, for the first channel and the count in `run`.

        Its positions go `stride` apart.
        """
        to = to + run[0]
        pixels = math.prod(self._volume.shape[1:-1])
        with e.when(is_static(pixels) or to_index(pixels) > 0):
            self._transform_pixels(e, item, z, spot, scratch, to, stride, run)
        if not is_static(pixels):
            with (
                e.when(to_index(pixels) < 1),
                e.loop(self._plan.positions) as position,
                e.loop(run[1]) as channel,
            ):
                e.memory(scratch).store(to + position * stride + channel, splat(0, self._dtype, 1))

    def _transform_pixels(
        self, e: Emitter, item: Any, z: Any, spot: Any, scratch: Tensor, to: Any, stride: int, run: tuple[Any, int]
    ) -> None:
        """Transforms a tile's pixels.

        In place of padding it loads the nearest pixel, and masks it. So the image must not be empty.
        """
        volume, plan = self._volume, self._plan
        height, width = plan.sides
        whole, along = ("int16", winograd_integers.of_input) if plan.in_integers else ("int32", transforms.of_input)

        y, x = div_mod(spot, plan.grid[1])
        plane, plane_inside = self._line(e, 0, z, self._padded_planes, 1, 0)
        start, to = e.let(volume.at(item) + plane + run[0]), e.let(to)
        rows = [self._line(e, 1, y, plan.grid[0], plan.size[0], i) for i in range(height)]
        columns = [self._line(e, 2, x, plan.grid[1], plan.size[1], j) for j in range(width)]
        for channel, lanes in e.spans(run[1], e.machine.lanes * self._per_lane):

            def masked(value: Any, *flags: Any, lanes: int = lanes) -> Any:
                for flag in (flag for flag in flags if flag is not None):
                    bits = tir.reinterpret(vector_type(whole, lanes), value) & broadcast(flag.astype(whole), lanes)
                    value = tir.reinterpret(vector_type(self._dtype, lanes), bits)
                return value

            def column(j: int, channel: Any = channel, lanes: int = lanes) -> list[Any]:
                loads = [
                    e.memory(volume.base).load(start + offset + columns[j][0] + channel, lanes) for offset, _ in rows
                ]
                return [e.let(masked(value, inside)) for value, (_, inside) in zip(loads, rows, strict=True)]

            def mask(j: int, value: Any) -> Any:
                return masked(value, columns[j][1], plane_inside)

            for i, j, value in transforms.both_axes(e, [along] * 2, height, width, column, mask):
                e.memory(scratch).store(to + (i * width + j) * stride + channel, value)

    def _line(self, e: Emitter, axis: int, tile: Any, count: Dim, step: int, index: int) -> tuple[Any, Any]:
        """Returns the offset of one line of a tile, and whether it is inside the image (None if it always is)."""
        first, pitch = index - self._before[axis], self._volume.stride(axis + 1) or 0
        at = tir.IntImm("int32", first) + tile * step
        last, extent = first + (count - 1) * step, self._volume.shape[axis + 1]
        if first >= 0 and isinstance(last, int) and isinstance(extent, int) and last < extent:
            return e.let(at * pitch), None
        inside = tir.Select(tir.all(at >= 0, at < to_index(extent)), splat(-1, "int32", 1), splat(0, "int32", 1))
        return e.let(tir.max(tir.min(at, to_index(extent) - 1), 0) * pitch), e.let(inside)

"""The cost model that chooses among the forms of Winograd's method in two and three dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relayx.backends.cpu.kernels import tiles, winograd_integers
from relayx.backends.cpu.kernels.tiles import LINE, Tiling
from relayx.backends.cpu.machine import Dot, Machine
from relayx.backends.toolkit import (
    Convolution,
    Dim,
    ceil_div,
    estimate,
    is_static,
    static,
)

#: More tiles than this pay for reading transformed weights.
_MAX_SMALL_ROWS = 16
#: Output channels that share one transform of a 3D image. With more, a block's results would leave the cache.
_GROUP_COLUMNS = 64
#: By the taps along an axis, the input pixels that a tile may have. More would lose too many digits.
_SIDES = {3: (4, 6), 4: (6,), 5: (6,)}

_Unused = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Plan:
    """The tile size and the GEMM tiling that are chosen for one convolution."""

    #: Output pixels of a tile, down and across.
    size: tuple[int, int]
    #: Its input pixels.
    sides: tuple[int, int]
    #: Tiles of an image, down and across.
    grid: tuple[Dim, Dim]
    tiling: Tiling
    #: Its estimated time, as a share of the direct product's.
    share: float
    #: Whether it is for `winograd_small`, which transforms the weights as it goes.
    is_small: bool = False
    #: Output planes of a tile. With several it is for `winograd_3d`, which transforms the third axis too.
    planes: int = 1
    #: Down and across, the tiles that reach past the result, each with a position that it therefore leaves out.
    unused: tuple[_Unused, _Unused] = ((), ())
    #: Whether it multiplies in int16, as `winograd_integers` describes.
    in_integers: bool = False

    @property
    def shift(self) -> list[int]:
        """How far above and to the left of the result the tiles start."""
        return [int((0, 0) in unused) for unused in self.unused]

    @property
    def positions(self) -> int:
        return self.sides[0] * self.sides[1]


def choose(machine: Machine, tensor: Convolution, dot: Dot | None) -> Plan | None:
    """Returns the cheapest tile size, or None if the direct product is cheaper or the only way.

    Both multiply with `dot`, or else in float32.
    """
    (image, weights), window = tensor.operands, tensor.window
    *_, inputs, outputs = weights.static_shape
    is_plain = set(window.dilation) == {1} and window.strides[-2:] == (1, 1) and inputs == image.shape[-1]
    taps = window.size[-2:]
    if not (is_plain and set(taps) <= _SIDES.keys() and len(window.size) < 4 and image.stride(-1) == 1):
        return None
    if not (weights.is_constant and (_takes_integers(machine, tensor, dot) if dot else _takes_floats(tensor))):
        return None
    depth = inputs * math.prod(window.size[:-2])

    def cycles(rows: int, positions: int) -> float:
        return positions * tiles.product_cycles(machine, rows, depth, outputs, dot)

    # What is dynamic is taken to be a small batch, of images of a middling size.
    *outer, height, width = estimate(image.shape[0], 1), *(estimate(extent, 32) for extent in window.output)
    vectors = ceil_div(inputs, machine.lanes * (2 if dot else 1)) + ceil_div(outputs, machine.lanes)
    direct = cycles(math.prod(outer) * height * width, math.prod(taps))
    best, least, planes = None, direct, 1
    for sides in itertools.product(*(_SIDES[count] for count in taps)):
        size = sides[0] - taps[0] + 1, sides[1] - taps[1] + 1
        rows = math.prod(outer) * ceil_div(height, size[0]) * ceil_div(width, size[1])
        positions = math.prod(sides)
        cost = cycles(rows, positions) + rows * positions * vectors * 6
        is_addressable = 4 * rows * positions * (depth + LINE) < 1 << 31
        if cost < least and is_addressable and (not dot or winograd_integers.fits(tensor, size)):
            best, least = size, cost
    for deep in (2, 4) if window.size == (3, 3, 3) and window.strides[0] == 1 and not dot else ():
        rows = outer[0] * ceil_div(outer[1], deep) * ceil_div(height, 4) * ceil_div(width, 4)
        if (cost := _cycles_in_3d(machine, rows, deep, inputs, outputs)) < least:
            best, least, planes = (4, 4), cost, deep
    count = image.shape[0] * math.prod(window.output[:-2])
    if not dot and (small := _small(machine, tensor, count, depth, direct)) and small.share * direct < least:
        return small
    if best is None:
        return None
    down, across = map(ceil_div, window.output[-2:], best)
    count = image.shape[0] * math.prod(ceil_div(extent, planes) for extent in window.output[:-2])
    tiling = Tiling.choose(machine, count * down * across, outputs, "int32" if dot else "float32")
    sides = best[0] + taps[0] - 1, best[1] + taps[1] - 1
    return Plan(best, sides, (down, across), tiling, least / direct, planes=planes, in_integers=dot is not None)


def _takes_floats(tensor: Convolution) -> bool:
    image, weights = tensor.operands
    return image.dtype == "float32" and bool(np.abs(weights.array()).max() < 1e30)


def _takes_integers(machine: Machine, tensor: Convolution, dot: Dot) -> bool:
    """VNNI multiplies twice as many bytes as it does int16, which leaves the method little to gain."""
    has_pairs = dot.dtype == "int16" and tensor.operands[1].shape[-2] % 2 == 0
    return has_pairs and tensor.window.size[-2:] == (3, 3) and not machine.dot("uint8")


def _small(machine: Machine, tensor: Convolution, count: Dim, depth: int, direct: float) -> Plan | None:
    """Returns the plan for `winograd_small`, if that can take `count` planes. `direct` is in cycles."""
    weights, extents = tensor.operands[1], tensor.window.output[-2:]
    if machine.registers < 32 or tensor.window.size[-2:] != (3, 3) or not is_static(count, *extents):
        return None
    height, width = map(static, extents)
    down, across = math.ceil(height / 4), math.ceil(width / 4)
    if (rows := static(count) * down * across) > _MAX_SMALL_ROWS:
        return None
    tiling = Tiling(rows, ceil_div(rows, ceil_div(rows, 4)), 6, machine.lanes)
    # The rows of a register tile leave out a line together, and each its own positions in every line.
    unused = (
        _unused(height) if across % tiling.height == 0 else (),
        _unused(width) if tiling.height % across == 0 else (),
    )
    lines, positions = 6 - len(unused[0]) / down, 6 - len(unused[1]) / across
    inputs, outputs = (ceil_div(channels, machine.lanes) for channels in weights.static_shape[-2:])
    # A step transforms the weights in 42 multiply-adds. Every one loads an operand, which keeps them from the peak.
    compute = static(tiling.tiles) * (lines * positions * tiling.height + 42) * 0.68 * depth * outputs
    cost = tiles.with_traffic(compute, 4 * static(weights.size)) + rows * 36 * (inputs + outputs) * 6
    return Plan((4, 4), (6, 6), (down, across), tiling, cost / direct, is_small=True, unused=unused)


def _unused(extent: int) -> _Unused:
    """Returns the tiles and positions that an axis of F(4, 3) can do without."""
    spare = -extent % 4
    return [(0, 0)] * (spare > 1) + [(extent // 4, 5)] * (spare > 0)


def panel_groups(outputs: int, width: int) -> int:
    """Returns among how many tasks `winograd_3d` shares out the panels. Each transforms the image for itself."""
    return min(ceil_div(outputs, width), max(round(outputs / _GROUP_COLUMNS), 1))


def _cycles_in_3d(machine: Machine, rows: int, planes: int, inputs: int, outputs: int) -> float:
    """Estimates the cycles for tiles of 4x4 pixels in this many planes."""
    groups = panel_groups(outputs, Tiling.choose(machine, rows, outputs).width)
    transforms = groups * (4 + planes) * ceil_div(inputs, machine.lanes) + 6 * ceil_div(outputs, machine.lanes)
    return (planes + 2) * 36 * (tiles.product_cycles(machine, rows, inputs, outputs) + rows * transforms)

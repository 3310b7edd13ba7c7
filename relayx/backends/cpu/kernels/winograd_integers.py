"""Winograd's F(4, 3) and F(2, 3) for quantised operands, in int16 and exactly.

The points are whole numbers, so Bt and At are too. G is multiplied by its common denominator, and the result divided by
that. The sums wrap around at 32 bits on the way, which loses nothing: an odd divisor has an inverse modulo 2^32, and an
even one is a shift, for which the result must leave room.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.kernels import transforms
from relayx.backends.toolkit import Convolution, lanes_of, splat, tir, vector_type

_POINTS = {4: (1.0,), 6: (1.0, 2.0)}
#: By the outputs of a tile along an axis: the denominator of G, and the part of it that the last position leaves to the
#: output transform, so that its weights fit.
_SCALES = {2: (2, 1), 4: (24, 4)}
#: Likewise, the most by which Bt multiplies the largest value.
_GAINS = {2: 2, 4: 10}
_MAX_INT16 = np.iinfo("int16").max


def of_weights(outputs: int, taps: int = 3) -> np.ndarray:
    scale, left_out = _SCALES[outputs]
    matrix = np.rint(scale * transforms.of_weights(outputs, taps, _POINTS))
    matrix[-1] /= left_out
    return matrix


def of_input(e: Emitter, d: Sequence[Any]) -> list[Any]:
    return transforms.of_input(e, d, _POINTS)


def of_output(e: Emitter, m: Sequence[Any], outputs: int) -> list[Any]:
    """Its results have no sign, so that they may wrap around, and are for `unscaled`."""
    lanes = lanes_of(m[0])
    *rest, last = (tir.reinterpret(vector_type("uint32", lanes), value) for value in m)
    return transforms.of_output(e, [*rest, last * splat(_SCALES[outputs][1], "uint32", lanes)], outputs, _POINTS)


def unscaled(value: Any, size: Sequence[int]) -> Any:
    """Returns the result in int32, from what `of_output` gives along both axes of a tile of this size."""
    (odd, shift), lanes = _divisor(size), lanes_of(value)
    whole = tir.reinterpret(vector_type("int32", lanes), value * splat(pow(odd, -1, 1 << 32), "uint32", lanes))
    return whole >> splat(shift, "int32", lanes)


def fits(tensor: Convolution, size: Sequence[int]) -> bool:
    """Tells whether tiles of this size fit their types.

    Until the weights are restated as integers, it takes them to be small enough.
    """
    if not tensor.levels:
        return False
    low, high = min(tensor.levels.low, 0), max(tensor.levels.high, 0)
    if max(-low, high) * math.prod(_GAINS[outputs] for outputs in size) > _MAX_INT16:
        return False
    if (weights := tensor.operands[1]).dtype.startswith("float"):
        return True
    columns = weights.array().reshape(-1, weights.static_shape[-1])
    gain = math.prod(np.abs(of_weights(outputs)).sum(axis=1).max() for outputs in size)
    positive, negative = (extreme(columns, 0).sum(axis=0, dtype="int64") for extreme in (np.maximum, np.minimum))
    most = np.maximum(high * positive + low * negative, -low * positive - high * negative).max()
    largest = max(int(columns.max()), -int(columns.min()))
    return bool(gain * largest <= _MAX_INT16 and most < 1 << (31 - _divisor(size)[1]))


def _divisor(size: Sequence[int]) -> tuple[int, int]:
    """Returns the odd part of the scale of both axes, and the exponent of the rest."""
    scale = math.prod(_SCALES[outputs][0] for outputs in size)
    shift = (scale & -scale).bit_length() - 1
    return scale >> shift, shift

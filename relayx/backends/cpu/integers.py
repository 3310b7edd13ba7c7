"""Restate a product of quantised operands as one of 8- or 16-bit integers.

    x W + b  ==  ((n + z) M - z 1 M) s t + b      if x == n s and W == M t, with a t for each column

The shift z moves the data into the range of the instruction's type. A product of integers has no s and no t.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayx.backends.toolkit import Contraction, Convolution, Levels, View, constant, lanes_of, splat, tir, vector_type

#: From here on float32 holds only integers. So a small number added to it is rounded, and left in the low bits.
_ROUNDER = 3 << 22
#: Of an 8-bit weight less its zero point.
_MAX_STEPS = 255
#: A few roundings of float32, relatively.
_TOLERANCE = 5e-7
_SAMPLE = 8


@dataclass(frozen=True)
class Encoding:
    """A map function that stores data as its number of quantisation steps, plus a shift."""

    dtype: str
    #: None if it is integers already.
    step: float | None
    shift: int

    def __call__(self, _: Any, x: Any) -> Any:
        lanes = lanes_of(x)
        if self.step is None:
            whole = x.astype(vector_type("int32", lanes)) + splat(self.shift, "int32", lanes)
        else:
            near = x * splat(1 / self.step, "float32", lanes) + splat(_ROUNDER + self.shift, "float32", lanes)
            whole = tir.reinterpret(vector_type("int32", lanes), near)
        return whole.astype(vector_type(self.dtype, lanes))


def restate(
    tensor: Contraction, dtypes: Sequence[str], suits: Callable[[str, Levels, np.ndarray], bool] = lambda *_: True
) -> Encoding | None:
    """Rewrites the weights and the bias for the first of `dtypes` that holds the operands, and that `suits` them.

    Returns the data's encoding.
    """
    (data, weights), levels = tensor.operands, tensor.levels
    shifts = {dtype: shift for dtype in dtypes if levels and (shift := least_shift(levels, dtype)) is not None}
    if not (levels and shifts):
        return None
    if data.is_constant or not weights.is_constant or not all(stride for _, stride in weights.flat):
        return Encoding("int16", None, 0) if tensor.fits_int16 and "int16" in shifts else None
    columns, is_float = weights.static_shape[-1], tensor.dtype != "int32"
    matrices = weights.array().reshape(1 if isinstance(tensor, Convolution) else weights.static_shape[0], -1, columns)
    if not (found := _in_steps(matrices) if is_float else (matrices, np.ones(1))):
        return None
    numbers, scales = found[0], found[1] * levels.step
    holding = (dtype for dtype in shifts if _holds("int16" if dtype == "int16" else "int8", numbers))
    dtype = next((dtype for dtype in holding if suits(dtype, levels, numbers)), None)
    if dtype is None or (is_float and not _is_in_range(levels, numbers, scales)):
        return None
    bias = -shifts[dtype] * numbers.sum(axis=1, dtype="int64")
    given = (np.zeros(columns, "int32") if tensor.bias is None else tensor.bias).reshape(-1, columns)
    if is_float:
        tensor.rescaling = _for_each_row(tensor, scales), _for_each_row(tensor, given)
    tensor.bias = (bias if is_float else bias + given).astype("int32").reshape(-1)
    tensor.operands = data, constant(numbers.reshape(weights.static_shape), "int32")
    if isinstance(tensor, Convolution):
        tensor.padding = shifts[dtype]
    return Encoding(dtype, levels.step if is_float else None, shifts[dtype])


def least_shift(levels: Levels, dtype: str) -> int | None:
    """Returns the least shift that brings all levels into the type, and zero too, which is a convolution's padding."""
    limits = np.iinfo(dtype)
    least, most = limits.min - min(levels.low, 0), limits.max - max(levels.high, 0)
    return min(max(least, 0), most) if least <= most else None


def offset_into(dtype: str, numbers: np.ndarray) -> int | None:
    """Returns the least number to subtract from integers so that they fit a narrower type, or None if none does."""
    limits = np.iinfo(dtype)
    least, most = int(numbers.max()) - limits.max, int(numbers.min()) - limits.min
    return min(max(least, 0), most) if least <= most else None


def _holds(dtype: str, numbers: np.ndarray) -> bool:
    return bool(np.iinfo(dtype).min <= numbers.min() and numbers.max() <= np.iinfo(dtype).max)


def _in_steps(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Recovers small integers from float weights, with a step for each column.

    They are found from the values, since by now the model's own scales are multiplied in, and maybe others.
    """
    lines = matrices.transpose(0, 2, 1).reshape(-1, matrices.shape[1])
    low, high = lines.min(axis=1), lines.max(axis=1)
    # The step's sign makes the largest number negative, since int8 has -128 but not 128.
    largest = -np.where(high > -low, high, low).astype("float64")
    if not np.isfinite(largest).all():
        return None
    largest[largest == 0] = 1
    shares, counts = lines / largest[:, None], np.zeros(len(lines))
    sample = shares[:, :: max(shares.shape[1] // _SAMPLE, 1)].copy()
    for count in range(1, _MAX_STEPS + 1):
        likely = np.flatnonzero(counts == 0)
        likely = likely[_are_whole(sample[likely] * count)]
        counts[likely[_are_whole(shares[likely] * count)]] = count
        if counts.all():
            numbers = np.rint(shares * counts[:, None]).astype("int32").reshape(len(matrices), -1, lines.shape[1])
            return numbers.transpose(0, 2, 1), (largest / counts).reshape(len(matrices), -1)
    return None


def _are_whole(lines: np.ndarray) -> Any:
    return np.all(np.abs(lines - np.rint(lines)) <= _TOLERANCE * np.abs(lines), axis=1)


def _is_in_range(levels: Levels, numbers: np.ndarray, scales: np.ndarray) -> bool:
    """Tells whether no sum can overflow int32, and float32 holds the scales well."""
    most = max(-levels.low, levels.high) * int(np.abs(numbers).sum(axis=1, dtype="int64").max())
    return most < 1 << 31 and bool(np.abs(scales).min() > 1e-30 and np.abs(scales).max() < 1e30)


def _for_each_row(tensor: Contraction, values: np.ndarray) -> View:
    items, columns = values.shape
    return constant(values[:, None], "float32").broadcast((items, tensor.size // (items * columns), columns))

"""Discrete Fourier transforms along the last axis, as matrix products. A complex tensor is its two parts."""

import math
from dataclasses import dataclass, field

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops.elementwise import is_inf
from relayx.frontends.common.ops.linear import matmul, swapped
from relayx.frontends.common.values import Value, emit

#: A longer transform is split in two, if its length has factors.
MAX_DIRECT = 1024

#: The real part, and the imaginary part unless that is 0.
Complex = tuple[Value, Value | None]


@dataclass(eq=False)
class ComplexValue(Value):
    """A complex tensor inside a model. Only its parts are in the IR."""

    parts: Complex = field(kw_only=True)


def magnitude(real: Value, imaginary: Value) -> Value:
    """Returns the absolute value, without squaring a part that could overflow."""
    a, b = emit("Abs", real), emit("Abs", imaginary)
    large = tk.maximum(a, b)
    ratio = tk.minimum(a, b) / large
    return tk.where(large.equals(0) | is_inf(large), a + b, large * emit("Sqrt", ratio * ratio + 1))


def roots(rows: tk.Extent, columns: tk.Extent, length: tk.Extent, sign: int, dtype: str) -> tuple[Value, Value]:
    """Returns the matrix exp(sign 2 pi i row column / length). Its entries on the real axis are exact."""
    tk.check_size([rows, columns], "the matrix of the transform")
    products = tk.unsqueeze(tk.positions(rows), 1) * tk.positions(columns)
    whole = tk.maximum(products.like(length), 1)
    turns = emit("Mod", products, whole)
    angles = turns.astype("float64") * (sign * math.tau / whole.astype("float64"))
    return emit("Cos", angles).astype(dtype), tk.where((turns * 2).equals(whole), 0, emit("Sin", angles)).astype(dtype)


def transform(x: Complex, bins: tk.Extent, sign: int) -> tuple[Value, Value]:
    """Returns the first `bins` sums of x[n] exp(sign 2 pi i n k / length)."""
    real, imaginary = x
    *outer, length = tk.extents(real)
    if isinstance(length, int) and length > MAX_DIRECT and (rows := _middle_factor(length)) > 1:
        a, b = _in_two_steps(x, outer, rows, length // rows, sign)
        return tk.narrow(a, -1, 0, bins), tk.narrow(b, -1, 0, bins)
    cos, sin = roots(length, bins, length, sign, real.dtype)
    if imaginary is None:
        return matmul(real, cos), matmul(real, sin)
    return matmul(real, cos) - matmul(imaginary, sin), matmul(real, sin) + matmul(imaginary, cos)


def real_inverse(x: Complex, length: tk.Extent) -> Value:
    """Returns the real signal, times its length, whose spectrum starts with x. Bins that x lacks are 0."""
    at, bins = tk.positions(length), tk.extent(x[0], -1)
    twice = at * 2  # each bin below the middle stands for its conjugate too
    weights = tk.where(twice.equals(0) | twice.equals(length), x[0].like(1), 2)

    def spread(part: Value) -> Value:
        return tk.where((twice <= length) & (at < bins), tk.take(part, tk.minimum(at, bins - 1), -1) * weights, 0)

    return transform((spread(x[0]), x[1] and spread(x[1])), length, 1)[0]


def _middle_factor(length: int) -> int:
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)


def _in_two_steps(x: Complex, outer: list[tk.Extent], rows: int, columns: int, sign: int) -> list[Value]:
    """Applies one step of Cooley and Tukey's algorithm: the columns' transforms, twiddle factors, then the rows'."""

    def by_columns(part: Value) -> Value:
        return swapped(tk.reshape(part, [tk.product(outer), rows, columns]))

    a, b = transform((by_columns(x[0]), x[1] and by_columns(x[1])), rows, sign)
    cos, sin = roots(columns, rows, rows * columns, sign, a.dtype)
    parts = transform((swapped(a * cos - b * sin), swapped(a * sin + b * cos)), columns, sign)
    return [tk.reshape(swapped(part), [*outer, rows * columns]) for part in parts]

"""The transforms of Winograd's F(outputs, taps): G of the weights, Bt of the input and At of the output.

Each interpolates at `outputs + taps - 1` points: at 0, at pairs of opposite numbers, which share their even and odd
terms, and at infinity if the count is even.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from relayx.backends.cpu.emitter import Emitter
from relayx.backends.toolkit import dtype_of, lanes_of, splat

Points = Mapping[int, Sequence[float]]

#: The positive points for each count of points. These give far less rounding error than whole numbers do.
POINTS = {4: (1.0,), 5: (0.75, 2.875), 6: (0.625, 1.5), 7: (0.625, 1.125, 3.0), 8: (0.5, 1.0, 2.0)}


def _finite_points(count: int, table: Points = POINTS) -> list[float]:
    return [0, *(sign * point for point in table[count] for sign in (1, -1))]


def _combined(terms: Iterable[tuple[float, Any]]) -> Any:
    """Returns a sum of multiples of vectors, as a chain of multiply-adds."""
    (factor, total), *rest = sorted((term for term in terms if abs(term[0]) > 1e-12), key=lambda term: term[0] != 1)
    total = total if factor == 1 else _times(total, factor)
    for factor, value in rest:
        total = total + value if factor == 1 else total - value if factor == -1 else _times(value, factor) + total
    return total


def _times(value: Any, factor: float) -> Any:
    return value * splat(round(factor, 12), dtype_of(value).partition("x")[0], lanes_of(value))


def of_weights(outputs: int, taps: int = 3, table: Points = POINTS) -> np.ndarray:
    points = _finite_points(count := outputs + taps - 1, table)
    rows = [float(x) ** np.arange(taps) / math.prod(x - other for other in points if other != x) for x in points]
    return np.array([*rows, np.eye(taps)[-1]][:count])


def input_matrix(count: int) -> np.ndarray:
    """Returns the Bt that `of_input` applies, for an even count of points."""
    points = _finite_points(count)
    rows = [np.append(polyfromroots([other for other in points if other != x]), 0) for x in points]
    return np.array([*rows, polyfromroots(points)]).round(12)


def of_input(e: Emitter, d: Sequence[Any], table: Points = POINTS) -> list[Any]:
    points = _finite_points(len(d), table)

    def filtered(without: Sequence[float], shift: int) -> Any:
        return _combined(zip(polyfromroots([x for x in points if x not in without]), d[shift:], strict=False))

    results = [filtered([0], 0)]
    for point in table[len(d)]:
        odd, even = (e.let(filtered([point, -point], shift)) for shift in (0, 1))
        results += [_combined([(1, even), (x, odd)]) for x in (point, -point)]
    return results if len(d) % 2 else [*results, filtered([], 0)]


def of_output(e: Emitter, m: Sequence[Any], outputs: int, table: Points = POINTS) -> list[Any]:
    points = table[len(m)]
    pairs = [(e.let(m[i] + m[i + 1]), e.let(m[i] - m[i + 1])) for i in range(1, 2 * len(points), 2)]
    rows = [[(x**power, pair[power % 2]) for x, pair in zip(points, pairs, strict=True)] for power in range(outputs)]
    rows[0].append((1, m[0]))
    rows[-1].append((1 - len(m) % 2, m[-1]))
    return [*map(_combined, rows)]


def both_axes(
    e: Emitter, along: Sequence[Callable[[Emitter, Sequence[Any]], list[Any]]], height: int, width: int,
    column: Callable[[int], list[Any]], mask: Callable[[int, Any], Any] = lambda _, value: value,
) -> Any:  # fmt: skip
    """Transform each column of a tile, then each row. Yields row, column and value."""
    columns = [[e.let(mask(j, value)) for value in along[0](e, column(j))] for j in range(width)]
    for i in range(height):
        for j, value in enumerate(along[1](e, [values[i] for values in columns])):
            yield i, j, value

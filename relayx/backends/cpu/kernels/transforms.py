"""The transforms of Winograd's F(2, 3) and F(4, 3): G of the weights, Bt of the input and At of the output."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relayx.backends.cpu.emitter import Emitter

#: F(4, 3) interpolates at 0, +-_A, +-_B and infinity. These give under half the rounding error of 1 and 2.
_A, _B = 0.625, 1.5


def of_weights(size: int) -> np.ndarray:
    if size == 2:
        return np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
    points = (0, _A, -_A, _B, -_B)
    rows = [np.array([1, x, x * x]) / math.prod(x - other for other in points if other != x) for x in points]
    return np.array([*rows, [0, 0, 1]])


def of_input(e: Emitter, d: Sequence[Any]) -> list[Any]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    even_a, odd_a = e.let(d[2] * -(_B**2) + d[4]), e.let(d[1] * -(_B**2) + d[3])
    even_b, odd_b = e.let(d[2] * -(_A**2) + d[4]), e.let(d[1] * -(_A**2) + d[3])
    first, last = (d[i] * (_A * _B) ** 2 + (d[i + 2] * -(_A**2 + _B**2) + d[i + 4]) for i in (0, 1))
    return [first, odd_a * _A + even_a, odd_a * -_A + even_a, odd_b * _B + even_b, odd_b * -_B + even_b, last]


def of_output(e: Emitter, m: Sequence[Any]) -> list[Any]:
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


def both_axes(
    e: Emitter, transform: Callable[[Emitter, Sequence[Any]], list[Any]], height: int, width: int,
    column: Callable[[int], list[Any]], mask: Callable[[int, Any], Any] = lambda _, value: value,
) -> Any:  # fmt: skip
    """Transform each column of a tile, then each row. Yields row, column and value."""
    columns = [[e.let(mask(j, value)) for value in transform(e, column(j))] for j in range(width)]
    for i in range(height):
        for j, value in enumerate(transform(e, [values[i] for values in columns])):
            yield i, j, value

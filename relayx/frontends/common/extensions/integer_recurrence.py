"""The recurrence of LiteRT's LSTM on 8-bit tensors, with 16-bit gates and cell. It is equal to that bit for bit.

    for sequence (parallel): for step:
        for row of the weights: for vector of gates: sums += state * weights
        for vector of hidden units: the cell

The activations are gemmlowp's in 16-bit fixed point, held in int32 lanes. Qn has n bits before the point. They are
computed, since their tables would be larger than most such models.
"""

import math
from collections.abc import Sequence
from typing import Any

from relayx.backends.toolkit.builder import CpuBuilder
from relayx.backends.toolkit.values import broadcast, splat
from relayx.compat.tvm_api import tir
from relayx.frontends.common.extensions.definition import Array, TensorType, scratch
from relayx.frontends.common.extensions.recurrence import spans, vector
from relayx.frontends.common.extensions.registry import extension

_LANES = 16
_ONE = 2**15 - 1  # in Q0
#: The gates' sums are in Q3.
GATE_BITS = 3


def _q(number: float, whole_bits: int = 0) -> int:
    return round(number * 2 ** (15 - whole_bits))


class _FixedPoint:
    """Emits fixed-point arithmetic on int32 vectors of one width."""

    def __init__(self, e: CpuBuilder, lanes: int) -> None:
        self._e, self._lanes = e, lanes

    def cast(self, x: Any, dtype: str = "int32") -> Any:
        return x.astype(f"{dtype}x{self._lanes}" if self._lanes > 1 else dtype)

    def _number(self, x: Any, dtype: str = "int32") -> Any:
        return splat(x, dtype, self._lanes) if isinstance(x, int) else x

    def _select(self, condition: Any, a: Any, b: Any) -> Any:
        return self._e.let_opaque(tir.Select(condition, self._number(a), self._number(b)))

    def clip(self, x: Any, low: int = -_ONE - 1, high: int = _ONE) -> Any:
        return self._e.let_opaque(tir.min(tir.max(x, self._number(low)), self._number(high)))

    def shift(self, x: Any, times: int) -> Any:
        """Computes x / 2 ** times, with ties rounded away from zero."""
        x = self._e.let_opaque(x)
        return self._e.let_opaque((x + (x >> 31) + (1 << times - 1)) >> times) if times else x

    def rescale(self, x: Any, fraction: int, exponent: int) -> Any:
        """Multiplies by fraction * 2 ** (exponent - 31), rounding once in the product and once in the shift."""
        bits = 31 - max(exponent, 0)
        wide = self.cast(x, "int64") * self._number(fraction, "int64") + self._number(1 << bits - 1, "int64")
        return self.shift(self.cast(wide >> self._number(bits, "int64")), max(-exponent, 0))

    def _product(self, a: Any, b: Any) -> Any:
        return self._e.let_opaque((a * b + 2**14) >> 15)

    def _decay(self, x: Any, whole_bits: int) -> Any:
        """Computes exp(-|x|) in Q0, for x that is not 0: a series around -1/8, times a factor for each higher bit."""
        negative, quarter = self._e.let_opaque(tir.min(x, 0 - x)), _q(1 / 4, whole_bits)
        rest = self._e.let_opaque((negative & quarter - 1) - quarter)
        near = self._e.let_opaque(rest * 2**whole_bits + _q(1 / 8))
        square = self._product(near, near)
        higher = self._product(self.shift(self._product(square, square), 2) + self._product(square, near), _q(1 / 3))
        centre = _q(math.exp(-1 / 8))
        result = self.clip(self._product(near + self.shift(higher + square, 1), centre) + centre)
        for power in range(-2, whole_bits):
            is_set = ((rest - negative) & quarter << power + 2) > 0
            result = self._select(is_set, self._product(result, _q(math.exp(-(2.0**power)))), result)
        return result

    def _two_over_one_plus(self, x: Any) -> Any:
        """Computes 2 / (1 + x) in Q2, for x in Q0, by three Newton steps."""
        half = self._e.let_opaque((x + _ONE + 1) >> 1)
        result = self._product(half, _q(-32 / 17, 2)) + _q(48 / 17, 2)
        for _ in range(3):
            error = self._product(result, _q(1, 2) - self._product(half, result))
            result = self._e.let_opaque(result + self.clip(error * 4))
        return result

    def sigmoid(self, x: Any) -> Any:
        upper = self.clip(self._two_over_one_plus(self._decay(x, GATE_BITS)) * 2)
        return self._select(x > 0, upper, self._select(x < 0, _ONE - upper, _q(1 / 2)))

    def tanh(self, x: Any, whole_bits: int) -> Any:
        upper = self.clip((self._two_over_one_plus(self._decay(x, whole_bits + 1)) - _q(1, 2)) * 4)
        return self._select(x > 0, upper, self._select(x < 0, 0 - upper, 0))


def _types(x: TensorType, weights: TensorType, hidden: TensorType, cell: TensorType, **_: Any) -> list[TensorType]:
    return [TensorType([*x.shape[:2], hidden.shape[1]], hidden.dtype), hidden, cell]


@extension("relayx.integer_lstm", 4, _types)
def lstm(
    e: CpuBuilder,
    *arrays: Array,
    fractions: Sequence[int],
    exponents: Sequence[int],
    zero_points: Sequence[int],
    cell_bits: int,
    cell_clip: int,
) -> None:
    """Yields every hidden state (step, batch, hidden), the last one, and the last cell.

    It takes the input's int16 share of the gates (step, batch, 4 * hidden), the int8 `weights` (hidden, 4 * hidden),
    and the first int8 hidden state and int16 cell (batch, hidden). The gates are input, output, forget and cell. Five
    `fractions` and `exponents` rescale each gate's product, and then the output. The two `zero_points` are those with
    which the hidden state is read and written. A `cell_clip` above 0 bounds the cell, which is in Q`cell_bits`.
    """
    x, weights, first_hidden, first_cell, y, hidden, cell = arrays
    (steps, batch, width), size = x.shape, weights.shape[0]
    with e.for_loop(batch, tir.ForKind.PARALLEL) as row, scratch(e, width, "int32") as sums:
        with e.for_loop(size) as unit:
            hidden[row, unit], cell[row, unit] = first_hidden[row, unit], first_cell[row, unit]
        with e.for_loop(steps) as time:
            with e.for_loop(width) as column:
                sums[column] = 0
            with e.for_loop(size) as unit:
                state = e.let_opaque(hidden[row, unit].astype("int32") - zero_points[0])
                for start, lanes in spans(e, width, _LANES):
                    place, q = vector(start, lanes), _FixedPoint(e, lanes)
                    sums[place] = sums[place] + broadcast(state, lanes) * q.cast(weights[unit, place])
            for start, lanes in spans(e, size, _LANES):
                place, q, gates = vector(start, lanes), _FixedPoint(e, lanes), []
                for gate in range(4):
                    column = vector(gate * size + start, lanes)
                    own = q.rescale(sums[column], fractions[gate], exponents[gate])
                    gates.append(q.clip(q.cast(x[time, row, column]) + own))
                admit, show, keep = map(q.sigmoid, gates[:3])
                new = q.shift(admit * q.tanh(gates[3], GATE_BITS), 15 + cell_bits)
                kept = q.shift(keep * q.cast(cell[row, place]), 15) + new
                kept = q.clip(kept, -cell_clip, cell_clip) if cell_clip > 0 else q.clip(kept)
                shown = q.rescale(show * q.tanh(kept, cell_bits), fractions[4], exponents[4]) + zero_points[1]
                cell[row, place] = q.cast(kept, "int16")
                y[time, row, place] = hidden[row, place] = q.cast(q.clip(shown, -128, 127), "int8")

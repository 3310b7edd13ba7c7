"""The recurrences of LSTM, GRU and RNN, for any number of steps. The input's share of the gates is computed before.

    for direction, tile of the batch (parallel): for step:
        for 4 or 8 rows of the weights: for vector of gates: sums += state * weights
        for vector of hidden units: the cell

The weights are read once a step for each tile of up to 4 sequences, and the sums stay in L1. Every other step takes the
rows from the last to the first, and so starts with those that are still in L2. A lone sequence waits for its weights,
and takes only 4 rows at a time, which the hardware prefetches better.

Every op takes `x` (step, batch, direction, gates * hidden), `weights` (direction, hidden, gates * hidden), the bias of
that product (direction, gates * hidden), int32 `lengths` (batch), and the initial `states` (state, direction, batch,
hidden): the hidden one, and then an LSTM's cell.
It yields every hidden state (step, batch, direction, hidden), which is 0 past a sequence's end, and the last states.
The gates are in ONNX's order. The second direction runs backwards, and so does the first if `reverse` is 1.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from relayx.backends.toolkit import functions as f
from relayx.backends.toolkit.builder import CpuBuilder
from relayx.backends.toolkit.values import broadcast, splat
from relayx.compat.tvm_api import tir
from relayx.frontends.common.extensions.definition import Array, TensorType, scratch
from relayx.frontends.common.extensions.registry import extension

_LANES, _DEPTH, _ROWS = 16, 8, 4


def spans(e: CpuBuilder, extent: int, width: int) -> Iterator[tuple[Any, int]]:
    """Yields the start and the width of the whole spans inside a loop over them, and then those of the rest."""
    if extent >= width:
        with e.for_loop(extent // width) as i:
            yield i * width, width
    if extent % width:
        yield tir.const(extent - extent % width, "int32"), extent % width


def vector(start: Any, lanes: int) -> Any:
    return tir.Ramp(start, tir.const(1, "int32"), lanes) if lanes > 1 else start


class _Step:
    """One step of a tile of sequences. Each vector of `states` and `sums` has the tile's rows one after another."""

    def __init__(
        self, e: CpuBuilder, inputs: Sequence[Array], scratches: Sequence[Array], rows: int, side: Any
    ) -> None:
        self.e, self.rows, self.side = e, rows, side
        self._x, self._weights, self._bias = inputs
        self._sums, self.spare, *self.states = scratches
        self.size, self._width = self._weights.shape[1:]
        self.time: Any = None
        self.first: Any = None

    def multiply(self, state: Array, gates: range) -> None:
        """Sets the sums of these gates to the state times their weights, plus their bias."""
        e, offset, extent = self.e, gates.start * self.size, len(gates) * self.size
        for start, lanes in spans(e, extent, _LANES):
            for row in range(self.rows):
                bias = self._bias[self.side, vector(offset + start, lanes)]
                self._sums[vector(row * self._width + offset + start, lanes)] = bias
        most = _DEPTH if self.rows > 1 else _DEPTH // 2
        for top, depth in spans(e, self.size, most):
            if depth == most:
                top = e.let(tir.Select((self.time & 1) == 0, top, self.size - self.size % most - most - top))
            for start, lanes in spans(e, extent, _LANES):
                taps = [e.let(self._weights[self.side, top + k, vector(offset + start, lanes)]) for k in range(depth)]
                for row in range(self.rows):
                    place = vector(row * self._width + offset + start, lanes)
                    total = self._sums[place]
                    for k, tap in enumerate(taps):
                        total = broadcast(state[row * self.size + top + k], lanes) * tap + total
                    self._sums[place] = total

    def units(self, is_running: Callable[[Any], Any]) -> Iterator[tuple[Any, Callable[[int], tuple[Any, Any]]]]:
        """Loops over the vectors of hidden units. Yields their index in a state, and a reader of a gate's two terms."""
        with self.e.for_loop(self.rows) as row, self.e.when(is_running(row)):
            for start, lanes in spans(self.e, self.size, _LANES):

                def terms(gate: int, start: Any = start, lanes: int = lanes) -> tuple[Any, Any]:
                    column = gate * self.size + start
                    outer = self._x[self.time, self.first + row, self.side, vector(column, lanes)]
                    return outer, self._sums[vector(row * self._width + column, lanes)]

                yield vector(row * self.size + start, lanes), terms


_Units = Callable[[], Iterator[tuple[Any, Callable[[int], tuple[Any, Any]]]]]


def _recur(e: CpuBuilder, arrays: Sequence[Array], reverse: int, cell: Callable[[_Step, _Units], None]) -> None:
    batch, sides = arrays[0].shape[1:3]
    tiles = batch // _ROWS
    with e.for_loop((tiles + batch % _ROWS) * sides, tir.ForKind.PARALLEL) as task:
        tile, side = task // sides, task % sides
        if not isinstance(batch, int) or tiles:
            with e.when(tile < tiles):
                _tile(e, arrays, tile * _ROWS, _ROWS, side, side + reverse > 0, cell)
        if not isinstance(batch, int) or batch % _ROWS:
            with e.when(tile >= tiles):
                _tile(e, arrays, tile + tiles * (_ROWS - 1), 1, side, side + reverse > 0, cell)


def _tile(
    e: CpuBuilder,
    arrays: Sequence[Array],
    first: Any,
    rows: int,
    side: Any,
    is_backward: Any,
    cell: Callable[[_Step, _Units], None],
) -> None:
    lengths, initial, y, final = arrays[3:]
    count = initial.shape[0]
    steps, (size, width) = y.shape[0], arrays[1].shape[1:]
    with ExitStack() as stack:
        scratches = [stack.enter_context(scratch(e, rows * n, "float32")) for n in [width] + [size] * (1 + count)]
        step = _Step(e, arrays[:3], scratches, rows, side)
        with e.for_loop(rows) as row, e.for_loop(size) as unit:
            step.spare[row * size + unit] = 0
            for index, state in enumerate(step.states):
                state[row * size + unit] = initial[index, side, first + row, unit]
        with e.for_loop(steps) as i:
            step.first, step.time = first, tir.Select(is_backward, steps - 1 - i, i)

            def is_running(row: Any) -> Any:
                return step.time < lengths[first + row]

            cell(step, lambda: step.units(is_running))
            with e.for_loop(rows) as row, e.for_loop(size) as unit:
                hidden = step.states[0][row * size + unit]
                y[step.time, first + row, side, unit] = tir.Select(is_running(row), hidden, splat(0, "float32", 1))
        with e.for_loop(rows) as row, e.for_loop(size) as unit:
            for index, state in enumerate(step.states):
                final[index, side, first + row, unit] = state[row * size + unit]


def _gate(e: CpuBuilder, activation: Callable[[CpuBuilder, Any], Any], terms: tuple[Any, Any]) -> Any:
    return e.let(activation(e, e.let(terms[0] + terms[1])))


def _types(x: TensorType, weights: TensorType, *others: TensorType, **_: Any) -> list[TensorType]:
    return [TensorType([*x.shape[:3], weights.shape[1]], x.dtype), *others[2:]]


@extension("relayx.lstm", 5, _types)
def lstm(e: CpuBuilder, *arrays: Array, reverse: int, cell_clip: float) -> None:
    """The gates are input, output, forget and cell. A `cell_clip` above 0 bounds the cell's state."""

    def cell(step: _Step, units: _Units) -> None:
        hidden, memory = step.states
        step.multiply(hidden, range(4))
        for place, terms in units():
            admit, show, keep = (_gate(e, f.sigmoid, terms(gate)) for gate in range(3))
            kept = e.let(keep * memory[place] + admit * _gate(e, f.tanh, terms(3)))
            memory[place] = kept = f.at_least(e, f.at_most(e, kept, cell_clip), -cell_clip) if cell_clip > 0 else kept
            hidden[place] = show * f.tanh(e, kept)

    _recur(e, arrays, reverse, cell)


@extension("relayx.gru", 5, _types)
def gru(e: CpuBuilder, *arrays: Array, reverse: int, linear_before_reset: int) -> None:
    """The gates are update, reset and hidden."""

    def cell(step: _Step, units: _Units) -> None:
        [hidden] = step.states
        step.multiply(hidden, range(3 if linear_before_reset else 2))
        if not linear_before_reset:
            for place, terms in units():
                step.spare[place] = _gate(e, f.sigmoid, terms(1)) * hidden[place]
            step.multiply(step.spare, range(2, 3))
        for place, terms in units():
            outer, inner = terms(2)
            new = _gate(e, f.tanh, (outer, _gate(e, f.sigmoid, terms(1)) * inner if linear_before_reset else inner))
            hidden[place] = new + _gate(e, f.sigmoid, terms(0)) * (hidden[place] - new)

    _recur(e, arrays, reverse, cell)


@extension("relayx.rnn", 5, _types)
def rnn(e: CpuBuilder, *arrays: Array, reverse: int, activation: str) -> None:
    """The activation is "tanh" or "relu"."""

    def cell(step: _Step, units: _Units) -> None:
        step.multiply(step.states[0], range(1))
        for place, terms in units():
            step.states[0][place] = _gate(
                e, f.tanh if activation == "tanh" else lambda e, x: f.at_least(e, x, 0), terms(0)
            )

    _recur(e, arrays, reverse, cell)

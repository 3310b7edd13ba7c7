"""Reductions, along the rows of a tensor or across them.

Along rows, one task takes one row through the whole kernel (softmax, layer norm), so it stays in the first
cache: a pass for each reduction, then one that stores. Four accumulators hide the latency of an addition.
Across rows (global pooling, channels-last), each task sums a few vectors of columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.kernels.maps import Epilogue, read
from relayx.backends.toolkit import (
    Accumulator,
    Dim,
    Kernel,
    Map,
    Reduce,
    Tensor,
    View,
    broadcast,
    ceil_div,
    div_mod,
    estimate,
    is_static,
    offset_along,
    tir,
    vector_type,
)

_ACCUMULATORS = 4
#: The longest row of which costly values are kept on the stack between passes.
_MAX_KEPT_COLUMNS = 1 << 14


def _accumulate(accumulator: Accumulator, totals: Memory, at: Any, value: Any, lanes: int) -> None:
    totals.store(at, accumulator.combine(totals.load(at, lanes), value.astype(vector_type(accumulator.dtype, lanes))))


def across_lanes(e: Emitter, kind: str, vectors: Sequence[Any], lanes: int) -> Any:
    """Returns the "sum" or the "max" of all lanes of some float32 vectors."""
    combine = Accumulator(e, kind, "float32").combine
    total = functools.reduce(combine, vectors)
    while (lanes := lanes // 2) >= 1:
        total = e.let(total)
        total = combine(*(tir.Shuffle([total], [*range(at, at + lanes)]) for at in (0, lanes)))
    return total


def emit_across(e: Emitter, kernel: Kernel, tensor: Reduce) -> None:
    view = tensor.operands[0]
    rows, columns, terms = view.shape
    accumulator = Accumulator(e, tensor.kind, tensor.dtype, terms)
    epilogue, stride = Epilogue(e, kernel), view.stride(1) or 0
    width = e.machine.lanes * _ACCUMULATORS
    blocks = ceil_div(columns, width)

    def reduce(row: Any, first: Any, count: Dim) -> None:
        start = e.let(view.at(row, first))
        with e.local(width, accumulator.dtype) as totals:
            for at, lanes in e.vectors(count):
                totals.store(at, accumulator.start(lanes))
            with e.loop(terms) as term:
                offset = e.let(start + offset_along(view.axes[2], term))
                for at, lanes in e.vectors(count):
                    _accumulate(
                        accumulator, totals, at, e.memory(view.base).load(offset + at * stride, lanes, stride), lanes
                    )
            for at, lanes in e.vectors(count):
                epilogue(row, first + at, lanes, accumulator.result(totals.load(at, lanes), lanes))

    with e.loop(rows * blocks, work=view.size) as task:
        row, block = map(e.let, div_mod(task, blocks))
        for piece in e.pieces(block, columns, width):
            for first, count in [(0, piece)] if is_static(piece) else e.vectors(piece):
                reduce(row, block * width + first, count)


def emit_along(e: Emitter, kernel: Kernel) -> None:
    assert kernel.columns is not None
    if e.repeats([kernel]):
        return
    with e.loop(kernel.size // kernel.columns, work=kernel.size * len(kernel.members)) as row:
        emit_rows(e, kernel, row, 1)


def emit_rows(e: Emitter, kernel: Kernel, first: Any, count: Any) -> None:
    """Take `count` rows through a kernel that works along rows."""
    columns = kernel.columns or 1
    costly = [item for item in kernel.members if isinstance(item, Map) and item.is_costly and item.size == kernel.size]
    kept = costly[:4] if estimate(columns, 1) <= _MAX_KEPT_COLUMNS else []
    with ExitStack() as stack:
        memories: dict[Tensor, Memory] = {item: stack.enter_context(e.scratch(columns, item.dtype)) for item in kept}
        with e.loop(count) as row:
            _Row(e, kernel, e.let(first + row), memories).emit()


class _Row:
    """Writes the passes that take one row through a kernel."""

    def __init__(self, e: Emitter, kernel: Kernel, row: Any, kept: dict[Tensor, Memory]) -> None:
        self._e, self._kernel, self._row, self._kept = e, kernel, row, kept
        self._columns = kernel.columns or 1
        self._members = set(kernel.members)
        self._scalars: dict[Tensor, Any] = {}
        #: The kept values that an earlier pass has written.
        self._ready: set[Tensor] = set()
        self._written: set[Tensor] = set()

    def emit(self) -> None:
        e, kernel = self._e, self._kernel
        with ExitStack() as stack:
            for member in kernel.members:
                if isinstance(member, Reduce):
                    self._scalars[member] = self._reduce(member, stack)
                elif isinstance(member, Map) and member.size != kernel.size:
                    operands = [
                        self._scalars[view.base]
                        if view.base in self._members
                        else e.let(read(e, view, 1, self._row, 0, 1))
                        for view in member.operands
                    ]
                    self._scalars[member] = e.let_opaque(member.function(e, *operands))
            stored = [member for member in kernel.members if member in kernel.stored]
            for member in stored:
                if member in self._scalars:
                    e.memory(member).store(self._row, self._scalars[member])
            if wide := [member for member in stored if member not in self._scalars]:
                for column, lanes in e.spans(self._columns, e.machine.lanes):
                    value = self._evaluator(column, lanes)
                    for member in wide:
                        e.memory(member).store(self._row * self._columns + column, value(member.view([member.size])))

    def _reduce(self, tensor: Reduce, stack: ExitStack) -> Any:
        e, vector = self._e, self._e.machine.lanes
        width = vector * _ACCUMULATORS
        width = min(self._columns, width) if isinstance(self._columns, int) else width
        accumulator = Accumulator(e, tensor.kind, tensor.dtype, self._columns // width)
        totals = stack.enter_context(e.local(vector * _ACCUMULATORS, accumulator.dtype))
        slots = range(0, width, vector)
        for at in slots:
            totals.store(at, accumulator.start(vector))
        for start, count in e.spans(self._columns, width):
            for at, lanes in e.vectors(count, _ACCUMULATORS):
                _accumulate(accumulator, totals, at, self._evaluator(start + at, lanes)(tensor.operands[0]), lanes)
        self._ready |= self._written
        totals.store(0, functools.reduce(accumulator.combine, [totals.load(at, vector) for at in slots]))
        while (vector := vector // 2) >= 1:
            totals.store(0, accumulator.combine(totals.load(0, vector), totals.load(vector, vector)))
        return e.let(accumulator.result(totals.load(0), 1))

    def _evaluator(self, column: Any, lanes: int) -> Callable[[View], Any]:
        """Returns a function that computes operands at one vector of the row, each member at most once."""
        e = self._e
        values: dict[Tensor, Any] = {}

        def value(view: View) -> Any:
            member = view.base
            if member not in self._members:
                return e.let(read(e, view, self._columns, self._row, column, lanes))
            if member in self._scalars:
                return broadcast(self._scalars[member], lanes)
            if member in self._ready:
                return e.let(self._kept[member].load(column, lanes))
            if member not in values:
                assert isinstance(member, Map)
                values[member] = e.let_opaque(member.function(e, *map(value, member.operands)))
                if member in self._kept:
                    self._kept[member].store(column, values[member])
                    self._written.add(member)
            return values[member]

        return value

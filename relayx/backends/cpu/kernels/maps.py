"""Elementwise code: the maps after an anchor, chains of maps, and copies.

All see their tensors as rows and columns, with vectors along the columns. A chain takes the longest rows
that are evenly strided in all its operands, and cuts them up if there are too few for the threads.

A chain with several costly functions takes each piece of a row through them in stages, and keeps it in L1.
A stage's constants then stay in registers, and its dependent operations are few enough for the CPU to overlap.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.toolkit import (
    Assemble,
    Constant,
    Contraction,
    Dim,
    Kernel,
    Map,
    Tensor,
    View,
    ceil_div,
    div_mod,
    estimate,
    is_static,
    longest_rows,
    splat,
    tir,
    to_index,
    vector_type,
)

#: Elements of a row that one task takes.
_CHUNK = 1536
_INTERLEAVED = 6
#: Rows that are taken together if an operand is transposed: those that share its cache lines.
_BAND = 16
#: Vectors of a row. Loops over fewer would be too short to gain from stages.
_MIN_STAGED = 16
_ARE_APART = """
define i32 @relayx_are_apart(ptr %first, ptr %second) {
  %differ = icmp ne ptr %first, %second
  %result = zext i1 %differ to i32
  ret i32 %result
}
"""


def read(e: Emitter, view: View, columns: Dim, row: Any, column: Any, lanes: int) -> Any:
    """Loads a vector of an operand, seen as rows of this many columns."""
    if isinstance(view.base, Constant) and is_static(view.offset) and not any(stride for _, stride in view.flat):
        return splat(View(view.base, view.offset, ()).array().item(), view.dtype, lanes)
    table = view.reshape((view.size // columns, columns))
    assert table is not None
    return e.memory(view.base).load(table.at(row, column), lanes, table.stride(1) or 0)


class Epilogue:
    """Applies a kernel's maps to one vector, and stores what is needed elsewhere."""

    def __init__(self, e: Emitter, kernel: Kernel, columns: Dim | None = None) -> None:
        self._e, self._kernel = e, kernel
        self._columns = columns or kernel.columns or 1
        maps = [member for member in kernel.members if isinstance(member, Map)]
        #: A rough count of its operations for each element.
        self.cost = 1 + sum(12 if member.is_costly else 1 for member in maps)
        #: How many vectors to take at once. A long chain of dependent operations would leave units idle.
        self.together = _INTERLEAVED if any(member.is_costly for member in maps) else 1

    def prefetch(self, row: Any, column: Any) -> None:
        """Ask for the cache line at this place of each whole tensor that is read or stored."""
        read = [view.base for view in self._kernel.outside_views() if view.is_whole]
        for tensor in dict.fromkeys(read):
            self._e.memory(tensor).prefetch(row * self._columns + column)
        for member in (member for member in self._kernel.members if member in self._kernel.stored):
            memory, index = self._element(member, row, column)
            memory.prefetch_to_write(index)

    def __call__(self, row: Any, column: Any, lanes: int, anchored: Any = None) -> None:
        e, kernel = self._e, self._kernel
        values: dict[Tensor, Any] = {}
        for member in kernel.members:
            if isinstance(member, Map):
                operands = [
                    values[view.base]
                    if view.base in values
                    else e.let(read(e, view, self._columns, row, column, lanes))
                    for view in member.operands
                ]
                values[member] = e.let_opaque(member.function(e, *operands))
            elif isinstance(member, Contraction) and member.rescaling:
                scale, bias = (read(e, view, self._columns, row, column, lanes) for view in member.rescaling)
                values[member] = e.let(anchored.astype(vector_type("float32", lanes)) * scale + bias)
            else:
                values[member] = e.let(anchored)
        for member, value in values.items():
            if member in kernel.stored:
                memory, index = self._element(member, row, column)
                memory.store(index, value)

    def _element(self, tensor: Tensor, row: Any, column: Any) -> tuple[Memory, Any]:
        """Returns the memory and the index at which an element of a member is stored."""
        if not (place := self._e.places.get(tensor)):
            return self._e.memory(tensor), row * self._columns + column
        table = place.reshape((place.size // self._columns, self._columns))
        assert table is not None
        return self._e.memory(place.base), table.at(row) + column


def _chunks(e: Emitter, rows: Dim, columns: Dim, most: int, cost: int) -> Iterator[tuple[Any, Any, Dim]]:
    """Share out a table in pieces of rows. Yields the row, the first column and the width of one."""
    chunks = ceil_div(columns, most)
    with e.loop(rows * chunks, work=rows * columns * cost) as task:
        row, chunk = map(e.let, div_mod(task, chunks))
        for width in e.pieces(chunk, columns, most):
            yield row, chunk * most, width


def _vectors(e: Emitter, first: Any, width: Dim, together: int = 1) -> Iterator[tuple[Any, int]]:
    for start, count in e.spans(width, e.machine.lanes * together):
        for at, lanes in e.vectors(count, together):
            yield first + start + at, lanes


def _is_transposed(view: View, columns: Dim) -> bool:
    """Tells whether each element of a row has a cache line of its own, which the next rows share."""
    table = view.reshape((view.size // columns, columns))
    if not (table and table.axes[0] and estimate(columns) >= _BAND):
        return False
    return estimate(table.stride(1) or 0) >= _BAND // 2 > estimate(table.axes[0][-1][1]) > 0


def _bands(e: Emitter, rows: Dim, columns: Dim, cost: int) -> Iterator[tuple[Any, Any, int]]:
    """Go down a band of rows with one vector after another. Yields the row, the column and the lanes."""
    for band, first, width in _chunks(e, ceil_div(rows, _BAND), columns, _CHUNK // 4, cost * _BAND):
        for column, lanes in _vectors(e, first, width):
            with e.loop(_BAND if rows % _BAND == 0 else tir.min(to_index(rows) - band * _BAND, _BAND)) as row:
                yield band * _BAND + row, column, lanes


def emit_chain(e: Emitter, kernel: Kernel) -> None:
    if e.repeats([kernel]):
        return
    columns = longest_rows(kernel.row_length(), [e.places[item] for item in kernel.members if item in e.places])
    if any(_is_transposed(view, columns) for view in kernel.outside_views()):
        epilogue = Epilogue(e, kernel, columns)
        for row, column, lanes in _bands(e, kernel.size // columns, columns, epilogue.cost):
            epilogue(row, column, lanes)
        return
    stages = _stages(kernel) if estimate(columns) >= _MIN_STAGED * e.machine.lanes else [kernel]
    whole = Epilogue(e, kernel)
    # Stages share L1, and must leave registers for their constants.
    most, together = (_CHUNK, whole.together) if len(stages) == 1 else (_CHUNK // 2, whole.together // 2)
    passed = [member for stage in stages for member in stage.members if member in stage.stored - kernel.stored]
    for row, first, width in _chunks(e, kernel.size // columns, columns, most, whole.cost):
        with ExitStack() as parts:
            for tensor in passed:
                parts.enter_context(e.part(tensor, row * columns + first, most))
            for stage in stages:
                epilogue = Epilogue(e, stage, columns)
                for column, lanes in _vectors(e, first, width, together):
                    epilogue(row, column, lanes)


def _stages(kernel: Kernel) -> list[Kernel]:
    """Splits a chain into several, with one costly function each."""
    runs: list[list[Tensor]] = [[]]
    for member in kernel.members:
        if _is_costly(member) and any(map(_is_costly, runs[-1])):
            runs.append([])
        runs[-1].append(member)
    stages = []
    for number, run in enumerate(runs):
        read_later = {view.base for later in runs[number + 1 :] for member in later for view in member.operands}
        stages.append(replace(kernel, members=run, stored=(kernel.stored | read_later).intersection(run)))
    return stages


def _is_costly(tensor: Tensor) -> bool:
    return isinstance(tensor, Map) and tensor.is_costly


def emit_copy(e: Emitter, source: View, destination: View) -> None:
    columns = longest_rows(source.size, [source, destination])
    table = destination.reshape((source.size // columns, columns))
    assert table is not None
    rows = source.size // columns
    pieces = _chunks(e, rows, columns, _CHUNK, 1)
    places = ((row, *vector) for row, first, width in pieces for vector in _vectors(e, first, width))
    for row, column, lanes in _bands(e, rows, columns, 1) if _is_transposed(source, columns) else places:
        value = read(e, source, columns, row, column, lanes)
        e.memory(table.base).store(table.at(row, column), value, table.stride(1) or 1)


def destinations(tensor: Assemble, places: Mapping[Tensor, View]) -> Iterator[View]:
    """Yields the view that each operand is copied to."""
    for place in tensor.places:
        destination: View | None = places.get(tensor) or tensor.view(tensor.shape)
        for axis, span in enumerate(place):
            destination = destination and destination.slice(axis, span)
        assert destination is not None
        yield destination


def emit_assemble(e: Emitter, tensor: Assemble) -> None:
    """Copies the operands, except those that their own kernels have stored in place."""
    for source, destination in zip(tensor.operands, destinations(tensor, e.places), strict=True):
        if source.base in e.places:
            continue
        is_prefix = (
            not source.base.operands and source.offset == destination.offset == 0 and destination.flat == source.flat
        )
        if is_prefix and not is_static(source.size):  # A cache that grows in place has its old entries there already.
            e.define(_ARE_APART)
            starts = (tir.address_of(e.memory(view.base).load(0)) for view in (source, destination))
            with e.when(tir.call_pure_extern("int32", "relayx_are_apart", *starts) != 0):
                emit_copy(e, source, destination)
        else:
            emit_copy(e, source, destination)

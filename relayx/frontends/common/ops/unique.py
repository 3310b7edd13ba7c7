"""The distinct rows of a matrix, by stable sorts."""

from typing import NamedTuple

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops.indexing import scatter_elements
from relayx.frontends.common.ops.reductions import running, top_k
from relayx.frontends.common.ops.selection import true_positions
from relayx.frontends.common.values import Value, constant, emit

#: Each column takes a sort.
_MAX_COLUMNS = 64


class Distinct(NamedTuple):
    values: Value
    #: Where each of the values first occurs.
    first: Value
    #: For each element, or each slice along the axis, its place among the values.
    inverse: Value
    counts: Value


def unique(x: Value, axis: int | None, is_sorted: bool, *, only_runs: bool = False) -> Distinct:
    """Returns the distinct slices along an axis, or else elements: ascending, or in order of their first occurrence.

    With `only_runs`, nothing is sorted, so only neighbours are merged.
    """
    if axis is None:
        x, axis = tk.reshape(x, [tk.product(tk.extents(x))]), 0
    axis = tk.axis_of(axis, x.rank)
    others = [other for other in range(x.rank) if other != axis]
    size, [width] = tk.extent(x, axis), tk.static([tk.product([tk.extent(x, other) for other in others])])
    if not width or (width > _MAX_COLUMNS and not only_runs):
        raise tk.unsupported(f"comparing slices of no element, or of over {_MAX_COLUMNS},")
    rows, order = tk.reshape(tk.transpose(x, [axis, *others]), [size, width]), tk.positions(size)
    rows = rows.astype("int32") if x.dtype == "bool" else rows
    for column in reversed(range(0 if only_runs else width)):
        order = tk.take(order, _ascending(tk.take(tk.pick(rows, 1, column), order, 0)), 0)
    rows, places = tk.take(rows, order, 0), tk.positions(size)
    differs = emit("Not", rows.equals(tk.take(rows, tk.maximum(places - 1, 0), 0))).astype("int32")
    is_new = (tk.reduce("Max", differs, [1], keepdims=0) > 0) | places.equals(0)
    starts, groups = true_positions(is_new), running(is_new.astype("int64"), constant(0), op="CumSum") - 1
    first, numbers = tk.take(order, starts, 0), tk.positions(tk.extent(starts, 0))
    last = tk.extent(starts, 0) - 1
    counts = tk.where(numbers < last, tk.take(starts, tk.minimum(numbers + 1, last), 0), size) - starts
    if not (is_sorted or only_runs):
        by_occurrence = _ascending(first)
        first, counts = tk.take(first, by_occurrence, 0), tk.take(counts, by_occurrence, 0)
        groups = tk.take(scatter_elements(numbers, by_occurrence, numbers), groups, 0)
    return Distinct(tk.take(x, first, axis), first, scatter_elements(places, order, groups), counts)


def _ascending(vector: Value) -> Value:
    return top_k(vector, tk.extent(vector, 0), largest=0)[1]

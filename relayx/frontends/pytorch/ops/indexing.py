"""Ops that read or write at indices. Every index passes through `take`, where it is checked."""

import functools
from typing import Any

import numpy as np

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import indexing as shared
from relayx.frontends.common.ops import selection
from relayx.frontends.common.ops.reductions import running
from relayx.frontends.common.values import Value, constant
from relayx.frontends.pytorch.ops.registry import cast, rule, widened
from relayx.frontends.pytorch.ops.shapes import diagonal, slice_axis

_REDUCTIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _integers(indices: Value) -> Value:
    if indices.is_float:
        raise tk.invalid(f"its indices are {indices.dtype}, not integers")
    return indices


def _not_negative(indices: Value) -> Value:
    """Moves negative indices out of range, for the ops that do not count from the end."""
    return tk.where(_integers(indices) < 0, np.iinfo(indices.dtype).max, indices)


@rule("embedding")
def embedding(weight: Value, indices: Value, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Value:
    """Converts an embedding lookup. The last three arguments concern gradients only."""
    return tk.take(weight, _integers(indices), 0)


@rule("index_select")
def index_select(x: Value, dim: int, indices: Value) -> Value:
    return tk.take(x, tk.reshape(_integers(indices), [-1]), dim)


@rule("gather")
def gather(x: Value, dim: int, indices: Value, *, sparse_grad: bool) -> Value:
    return shared.gather_elements(x, _not_negative(indices), axis=dim)


def _subscripts(indices: list[Value | None]) -> dict[int, Value]:
    """Returns the integer indices for each indexed axis. A mask becomes the positions where it is true."""
    expanded: list[Value | None] = []
    for item in indices:
        if item and item.dtype in ("bool", "uint8"):
            expanded += selection.coordinates(item)
        else:
            expanded.append(item and _integers(item))
    return {axis: item for axis, item in enumerate(expanded) if item}


@rule("nonzero")
def nonzero(x: Value) -> Value:
    if x.rank == 0:
        return tk.broadcast_to(constant(0), [tk.extent(selection.true_positions(x), 0), 0])
    return tk.stack(selection.coordinates(x), 1)


@rule("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    x, mask = tk.where(mask, x, x), tk.where(mask, tk.broadcast_to(mask.like(True), tk.extents(x)), False)
    return tk.take(tk.reshape(x, [tk.product(tk.extents(x))]), selection.true_positions(mask), 0)


@rule("index.Tensor _unsafe_index.Tensor")
def index(x: Value, indices: list[Value | None]) -> Value:
    """Converts advanced indexing. The indexed axes merge into one: in place if they are adjacent, else in front."""
    chosen = _subscripts(indices)
    axes, sizes = list(chosen), tk.extents(x)
    if len(axes) == 1:
        return shared.gather(x, chosen[axes[0]], axis=axes[0])
    before = list(range(axes[0])) if axes[-1] - axes[0] < len(axes) else []
    after = [axis for axis in range(x.rank) if axis not in before + axes]
    merged = [*(sizes[a] for a in before), tk.product([sizes[a] for a in axes]), *(sizes[a] for a in after)]
    parts = [
        shared.gather(tk.positions(sizes[axis]) * tk.product([sizes[a] for a in axes if a > axis]), item)
        for axis, item in chosen.items()
    ]
    return tk.take(tk.reshape(tk.transpose(x, before + axes + after), merged), sum(parts[1:], parts[0]), len(before))


def _places(x: Value) -> Value:
    """Returns the position of each element in the flattened tensor."""
    return tk.reshape(tk.positions(tk.product(tk.extents(x))), tk.extents(x))


def _write(x: Value, places: Value, updates: Value, reduction: str = "none") -> Value:
    flat, updates = (tk.reshape(widened(operand, x.dtype), [-1]) for operand in (x, updates))
    result = shared.scatter_elements(flat, tk.reshape(places, [-1]), updates, reduction=reduction)
    return cast(tk.reshape(result, tk.extents(x)), x.dtype)


@rule("index_put _unsafe_index_put")
def index_put(x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    given = [(axis, item) for axis, item in enumerate(indices) if item]
    if len(given) == 1 and given[0][1].dtype == "bool" and values.is_static and set(values.shape) <= {1}:
        [(axis, mask)], value = given, tk.reshape(cast(values, x.dtype), [])
        mask = tk.unsqueeze(mask, *range(mask.rank, x.rank - axis))
        return tk.where(mask, x + value if accumulate else value, x)
    places = index(_places(x), indices)
    values = tk.reshape(values, tk.extents(values)[max(values.rank - places.rank, 0) :])
    return _write(x, places, tk.broadcast_to(values, tk.extents(places)), "add" if accumulate else "none")


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add")
def scatter(x: Value, dim: int, indices: Value, source: Any, *, reduce: str | None = None, op: str) -> Value:
    reduce = "sum" if op == "scatter_add" else reduce
    source = cast(source, x.dtype)
    for axis in range(source.rank):
        source = tk.narrow(source, axis, 0, tk.extent(indices, axis))
    places = gather(_places(x), dim, indices, sparse_grad=False)
    return _write(x, places, tk.broadcast_to(source, tk.extents(indices)), _REDUCTIONS[reduce] if reduce else "none")


@rule("scatter_reduce.two")
def scatter_reduce(x: Value, dim: int, indices: Value, source: Value, reduce: str, *, include_self: bool) -> Value:
    put = functools.partial(scatter, dim=dim, indices=indices, op="scatter")
    if not include_self:  # any of the values that meet in a place is neutral to their maximum
        x = put(x, source={"sum": 0, "mean": 0, "prod": 1}.get(reduce, source))
    if reduce != "mean":
        return put(x, source=source, reduce=reduce)
    if not x.is_float:
        raise tk.unsupported("a mean of integers")
    counts = put(tk.broadcast_to(x.like(int(include_self)), tk.extents(x)), source=1, reduce="sum")
    return put(x, source=source, reduce="sum") / tk.maximum(counts, 1)


@rule("slice_scatter")
def slice_scatter(x: Value, source: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    """Converts `slice_scatter`, which is what an assignment to a slice becomes."""
    source = cast(source, x.dtype)
    if source.is_static and 0 in source.shape:
        return x
    if step == 1:
        head = [slice_axis(x, dim, 0, start, 1)] if start else []
        tail = [] if end is None or (isinstance(end, int) and end >= 2**62) else [slice_axis(x, dim, end, None, 1)]
        return tk.concat([*head, source, *tail], dim)
    [size] = tk.static([x.shape[dim]])
    order = np.arange(size)
    order[start:end:step] = size + np.arange(source.shape[dim])
    return tk.take(tk.concat([x, source], dim), order, dim)


@rule("diagonal_scatter")
def diagonal_scatter(x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    return _write(x, diagonal(_places(x), offset, first, second), source)


@rule("select_scatter")
def select_scatter(x: Value, source: Value, dim: int, position: int) -> Value:
    [position] = tk.static([position])
    return slice_scatter(x, tk.unsqueeze(source, dim), dim, position, position + 1 or None, 1)


@rule("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    """Fills the masked places with the source's elements in order."""
    x, mask = tk.where(mask, x, x), tk.where(mask, tk.broadcast_to(mask.like(True), tk.extents(x)), False)
    counts = running(tk.reshape(mask, [-1]).astype("int64"), constant(0), op="CumSum")
    elements = tk.concat([constant([0], x.dtype), tk.reshape(source, [tk.product(tk.extents(source))])], 0)
    return tk.where(mask, tk.take(elements, tk.reshape(counts, tk.extents(x)), 0), x)


@rule("repeat_interleave.Tensor")
def repeated_positions(repeats: Value, *, output_size: Any, dtype: str) -> Value:
    """Returns each position as often as `repeats` says: the running count of the runs that have ended."""
    repeats = tk.required(repeats >= 0, repeats.astype("int64"), "a number of repeats is negative")
    [total] = tk.sized(tk.unpack(tk.reduce("Sum", repeats, [0]), "repeats"))
    ends, ones = running(repeats, constant(0), op="CumSum"), tk.broadcast_to(constant(1), tk.extents(repeats))
    ended = shared.scatter_elements(tk.broadcast_to(constant(0), [total + 1]), ends, ones, reduction="add")
    return cast(tk.take(running(ended, constant(0), op="CumSum"), tk.positions(total), 0), dtype)


@rule("bincount")
def bin_counts(x: Value, weights: Value | None, least: Any, *, dtype: str) -> Value:
    x = x.astype("int64")
    x = tk.required(x >= 0, x, "a bin is negative")
    [count] = tk.unpack(tk.reduce("Max", tk.concat([x + 1, tk.pack([least])], 0), [0]), "bins")
    terms = cast(weights, dtype) if weights else tk.broadcast_to(constant(1, dtype), tk.extents(x))
    return shared.scatter_elements(tk.broadcast_to(terms.like(0), [count]), x, terms, reduction="add")

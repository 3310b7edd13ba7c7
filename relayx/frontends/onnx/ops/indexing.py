"""Ops that read or write at indices. Every index passes through `take`, where it is checked."""

import math

import numpy as np

from relayx.frontends.onnx.ops import toolkit as tk
from relayx.frontends.onnx.ops.registry import rule
from relayx.frontends.onnx.values import Value, constant, emit


def _from_start(indices: Value, x: Value, axis: int) -> Value:
    """Negative indices count from the end."""
    if indices.array is not None and (indices.array >= 0).all():
        return indices
    return tk.where(indices < 0, indices + indices.like(tk.extent(x, axis)).astype(indices.dtype), indices)


def _offsets(indices: Value, x: Value, axis: int, stride: tk.Extent = 1) -> Value:
    """indices * stride, read from a table so that an index beyond its own axis is caught."""
    return tk.take(tk.positions(tk.extent(x, axis)) * stride, _from_start(indices, x, axis), 0)


@rule("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return tk.take(x, _from_start(indices, x, axis), axis)


@rule("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return tk.take(tk.reshape(x, [-1]), _element_offsets(x, indices, axis), 0)


def _element_offsets(x: Value, indices: Value, axis: int) -> Value:
    """Where in the flattened x lie the elements that have these indices along one axis."""
    axis, sizes = tk.axis_of(axis, x.rank), tk.extents(x)
    if indices.rank != x.rank:
        raise tk.invalid("its data and indices differ in rank")
    offsets = _offsets(indices, x, axis, tk.product(sizes[axis + 1 :]))
    for other in range(x.rank):
        if other != axis:
            own = _offsets(tk.positions(tk.extent(indices, other)), x, other, tk.product(sizes[other + 1 :]))
            offsets = offsets + tk.along(own, other, x.rank)
    return offsets


def _tuple_offsets(x: Value, indices: Value, first: int) -> Value:
    """The last axis of `indices` holds indices into x's axes from `first` on: flatten them to one."""
    [count] = tk.static(indices.shape[-1:])
    sizes = tk.extents(x)[: first + count]
    parts = [
        _offsets(tk.take(indices, axis - first, -1), x, axis, tk.product(sizes[axis + 1 :]))
        for axis in range(first, first + count)
    ]
    return sum(parts[1:], parts[0])


@rule("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    offsets, sizes = _tuple_offsets(x, indices, batch_dims), tk.extents(x)
    end = batch_dims + indices.shape[-1]
    for axis in range(batch_dims):
        starts = tk.positions(sizes[axis]) * tk.product(sizes[axis + 1 : end])
        offsets = offsets + tk.along(starts, axis, offsets.rank)
    return tk.take(tk.reshape(x, [tk.product(sizes[:end]), *sizes[end:]]), offsets, 0)

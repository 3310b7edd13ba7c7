"""Ops that only move data. Most are just another view."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from relayx.backends.cpu import tensors
from relayx.backends.cpu.ops.table import ANY, is_known, lowers
from relayx.backends.cpu.views import View, constant, merged
from relayx.graph.view import Node


@lowers("reshape", "squeeze", "expand_dims", "flatten", "nn.batch_flatten", "reshape_like", "copy", dtypes=ANY)
def _reshape(node: Node, x: View, *_: View) -> View:
    return tensors.reshape(x, node.shape)


@lowers("transpose", dtypes=ANY)
def _transpose(node: Node, x: View) -> View:
    return x.transpose(node.attrs["axes"])


@lowers("broadcast_to", "broadcast_to_like", dtypes=ANY)
def _broadcast(node: Node, x: View, *_: View) -> View:
    return x.broadcast(node.shape)


@lowers("zeros", "ones", "zeros_like", "ones_like", dtypes=ANY)
def _filled(node: Node, *_: View) -> View:
    return constant(node.op.startswith("ones"), node.dtype).broadcast(node.shape)


def _slices(node: Node) -> dict[int, range] | None:
    """The range along each axis. None unless that is known, and agrees with the shape that TVM inferred."""
    attrs, shape = node.attrs, node.inputs[0].shape
    fields = [attrs.get(key) for key in ("axes", "begin", "end", "strides")]
    if not all(isinstance(field, tuple) and is_known(field) for field in fields):
        return None
    ranges = {}
    for i, axis in enumerate(attrs["axes"]):
        begin, end, step = (
            values[i] if i < len(values) else None for values in (attrs[key] for key in ("begin", "end", "strides"))
        )
        if attrs["slice_mode"] == "size":
            end, step = None if end is None or end < 0 else (begin or 0) + end, None
        ranges[axis % len(shape)] = range(*slice(begin, end, step).indices(shape[axis]))
    return ranges if all(len(span) == node.shape[axis] for axis, span in ranges.items()) else None


@lowers(
    "strided_slice",
    dtypes=ANY,
    unless=lambda node: "the bounds are not plain" if _slices(node) is None else None,
)
def _strided_slice(node: Node, x: View) -> View:
    for axis, span in (_slices(node) or {}).items():
        x = tensors.sliced(x, axis, span)
    return x


@lowers(
    "reverse",
    dtypes=ANY,
    unless=lambda node: None if isinstance(node.attrs["axis"], int) else "it has no axis",
)
def _reverse(node: Node, x: View) -> View:
    axis = node.attrs["axis"] % len(x.shape)
    return tensors.sliced(x, axis, range(x.shape[axis])[::-1])


def _spans(extents: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(extents, initial=0))]


def _split_extents(node: Node) -> list[int]:
    return [(kind.shape or ())[node.attrs["axis"]] for kind in node.type.tensors()]


def _overlapping(node: Node) -> str | None:
    return None if sum(_split_extents(node)) == node.inputs[0].shape[node.attrs["axis"]] else "its parts overlap"


@lowers("split", dtypes=ANY, unless=_overlapping)
def _split(node: Node, x: View) -> View | list[View]:
    parts = [tensors.sliced(x, node.attrs["axis"] % len(x.shape), span) for span in _spans(_split_extents(node))]
    return parts[0] if node.type.fields is None else parts


def concatenate(parts: Sequence[View], axis: int) -> View:
    spans = _spans([part.shape[axis] for part in parts])
    shape = [spans[-1].stop if i == axis else extent for i, extent in enumerate(parts[0].shape)]
    places = [[span if i == axis else range(extent) for i, extent in enumerate(shape)] for span in spans]
    like = max(parts, key=lambda part: (not part.is_constant, part.size))
    return tensors.assemble(shape, list(zip(parts, places, strict=True)), like.memory_order(), like.dtype)


@lowers("concatenate", dtypes=ANY, unless=lambda node: "it has no axis" if node.attrs["axis"] is None else None)
def _concatenate(node: Node, parts: Sequence[View]) -> View:
    return concatenate(parts, node.attrs["axis"] % len(node.shape))


@lowers("stack", dtypes=ANY)
def _stack(node: Node, parts: Sequence[View]) -> View:
    axis = (node.attrs["axis"] or 0) % len(node.shape)
    shape = [1 if i == axis else extent for i, extent in enumerate(node.shape)]
    return concatenate([tensors.reshape(part, shape) for part in parts], axis)


@lowers("tile", dtypes=ANY)
def _tile(node: Node, x: View) -> View:
    axes = ((),) * (len(node.shape) - len(x.axes)) + x.axes
    padded = View(x.base, x.offset, axes)
    repeats = [wanted // extent for wanted, extent in zip(node.shape, padded.shape, strict=True)]
    return View(x.base, x.offset, tuple(merged([(n, 0), *axis]) for n, axis in zip(repeats, axes, strict=True)))


def _odd_padding(node: Node) -> str | None:
    attrs = node.attrs
    if "pad_value" not in attrs or not is_known(attrs["pad_width"]) or len(attrs["pad_width"]) != len(node.shape):
        return "the padding is not constant"
    if attrs["pad_mode"] not in ("constant", "edge", "reflect"):
        return f"{attrs['pad_mode']} padding is not supported"
    pairs = zip(attrs["pad_width"], node.inputs[0].shape, strict=True)
    if any(
        min(widths) < 0 and (attrs["pad_mode"] != "constant" or sum(min(w, 0) for w in widths) <= -n)
        for widths, n in pairs
    ):
        return "it crops more than this back end can"
    return None


@lowers("nn.pad", dtypes=ANY, unless=_odd_padding)
def _pad(node: Node, x: View, *_: View) -> View:
    widths, mode = node.attrs["pad_width"], node.attrs["pad_mode"]
    if mode == "constant":
        return tensors.pad(x, widths, constant(np.asarray(node.attrs["pad_value"]).astype(x.dtype)))
    for axis, width in enumerate(widths):
        if any(width):
            x = tensors.gather(x, axis, constant(np.pad(np.arange(x.shape[axis]), width, mode), "int32"))
    return x


def _odd_take(node: Node) -> str | None:
    if node.attrs["batch_dims"] or node.attrs["mode"] not in ("fast", "clip", "wrap") or len(node.inputs) != 2:
        return "only plain indexing that checks, clips or wraps is supported"
    return None


@lowers("take", dtypes=ANY, unless=_odd_take)
def _take(node: Node, x: View, indices: View) -> View:
    axis = node.attrs["axis"]
    if axis is None:
        x, axis = x.merge(len(x.axes)), 0
    axis %= len(x.axes)
    if indices.is_constant and indices.size == 1 and 0 <= (index := int(indices.array().item())) < x.shape[axis]:
        return tensors.reshape(tensors.sliced(x, axis, range(index, index + 1)), node.shape)
    return tensors.gather(x, axis, indices, node.attrs["mode"])

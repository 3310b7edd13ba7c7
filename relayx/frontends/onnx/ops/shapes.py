"""ONNX's own ops that create, measure or rearrange tensors without looking at their values."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import shapes
from relayx.frontends.common.ops.shapes import split_up
from relayx.frontends.common.tensors import dtype_of
from relayx.frontends.common.toolkit import Integers
from relayx.frontends.common.values import Value, constant
from relayx.frontends.onnx.ops.registry import rule


@rule("Constant")
def literal(
    *,
    value: np.ndarray | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Value:
    choices: list[tuple[Any, str | None]] = [(value, None), (value_int, "int64"), (value_ints, "int64")]
    choices += [(value_float, "float32"), (value_floats, "float32")]
    given = [constant(values, dtype) for values, dtype in choices if values is not None]
    if len(given) != 1:
        raise tk.invalid("it does not have exactly one value")
    return given[0]


@dataclass(eq=False, kw_only=True)
class Filled(Value):
    """A tensor of a dynamic shape whose elements are all one constant."""

    fill: Value


@rule("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    fill = constant(0, "float32") if value is None else constant(value.reshape(()))
    result = tk.broadcast_to(fill, tk.unpack(shape, "shape"))
    return result if result.is_static else Filled(result.shape, result.dtype, result.expr, fill=fill)


@rule("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    rows, columns = map(tk.positions, tk.extents(x))
    return (tk.unsqueeze(rows, 1) + k).equals(columns).astype(dtype_of(dtype) if dtype else x.dtype)


@rule("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return tk.pack([tk.extent(x, axis) for axis in range(x.rank)[start:end]])


@rule("Size")
def size_of(x: Value) -> Value:
    return constant(0).like(tk.product(tk.extents(x)))


@rule("Reshape")
def reshape(x: Value, shape: Integers, *, allowzero: int = 0) -> Value:
    sizes = tk.unpack(shape, "shape")
    for axis, size in enumerate([] if allowzero else sizes[: x.rank]):
        if isinstance(size, int):
            sizes[axis] = size or tk.extent(x, axis)
        elif tk.is_from_data(size):
            sizes[axis] = tk.where(size.equals(0), tk.extent(x, axis), size)
    return shapes.reshape(x, sizes)


@rule("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    sizes = tk.extents(x)
    return tk.reshape(x, [tk.product(sizes[:axis]), tk.product(sizes[axis:])])


@rule("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return tk.concat(parts, axis)


@rule("Split")
def split(
    x: Value, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0, declared: int
) -> list[Value]:
    return split_up(x, split, axis=axis, num_outputs=num_outputs, outputs=declared)


@rule("Expand")
def expand(x: Value, shape: Value) -> Value:
    pairs = itertools.zip_longest(reversed(tk.extents(x)), reversed(tk.unpack(shape, "shape")), fillvalue=1)
    return tk.broadcast_to(x, [_expanded(own, given) for own, given in pairs][::-1])


def _expanded(own: tk.Extent, given: tk.Extent) -> tk.Extent:
    if isinstance(given, int) or not tk.is_from_data(given) or own == 1:
        return tk.broadcast_extent(own, given)
    fits = given.equals(1) | given.equals(own) | constant(1).equals(own)
    return tk.checked(fits, [tk.where(given.equals(1), own, given)], "the shape to expand to does not fit")[0]


@rule("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, _, height, width = tk.extents(x)
    depth, block = tk.static([x.shape[1]])[0] // blocksize**2, [blocksize, blocksize]
    inner, perm = ([*block, depth], [0, 3, 4, 1, 5, 2]) if mode == "DCR" else ([depth, *block], [0, 1, 4, 2, 5, 3])
    blocks = tk.transpose(tk.reshape(x, [batch, *inner, height, width]), perm)
    return tk.reshape(blocks, [batch, depth, height * blocksize, width * blocksize])


@rule("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth = tk.extents(x)[:2]
    height, width = (size // blocksize for size in tk.static(x.shape[2:]))
    blocks = tk.reshape(x, [batch, depth, height, blocksize, width, blocksize])
    perm = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return tk.reshape(tk.transpose(blocks, perm), [batch, depth * blocksize**2, height, width])

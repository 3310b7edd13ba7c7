"""The helpers that the front ends' rules are written with."""

import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayx.errors import Error
from relayx.frontends.common.elements import element
from relayx.frontends.common.extensions import checks
from relayx.frontends.common.tensors import check_size
from relayx.frontends.common.values import IMPORTER, NeedsShapes, Value, constant, emit, shapes_advice, with_formula
from relayx.frontends.common.values import shape_vector as shape_vector
from relayx.graph import dim, formulas
from relayx.graph.dim import Dim, Shape

#: A dim as an operand of ops: an int, or the scalar tensor that holds it at run time. That has the dim as its
#: `entries`, unless it depends on data and `sized` has not been given it.
Extent = int | Value
Integers = Value | Sequence[int]  # an input in later opsets, an attribute in earlier ones


def unsupported(what: str) -> Error:
    return Error(f"{what} is not supported: export the model without it")


def invalid(what: str) -> Error:
    return Error(f"{what}: check the model and `inputs`")


def fixed(operand: Any, name: str) -> np.ndarray:
    """Returns the values of an operand that has to be constant."""
    if not isinstance(operand, Value):
        return np.asarray(operand)
    if operand.array is not None:
        return operand.array
    if operand.is_static and 0 in operand.shape:
        return np.empty(operand.shape, operand.dtype)
    if operand.entries is not None:
        raise NeedsShapes
    raise Error(f"its operand {name!r} is only known at run time: make it a constant{shapes_advice()}")


def integers(operand: Integers | int, name: str) -> list[int]:
    return [int(item) for item in fixed(operand, name).flat]


def static(sizes: Sequence[Any]) -> list[int]:
    """Returns sizes that have to be known at load, or raises `NeedsShapes`."""
    if not all(isinstance(size, int) for size in sizes):
        raise NeedsShapes
    return list(sizes)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise invalid(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Integers | None, rank: int) -> list[int]:
    """Returns the axes as non-negative numbers, or all of them if none are given."""
    return list(range(rank)) if axes is None else [axis_of(axis, rank) for axis in integers(axes, "axes")]


def extent(x: Value, axis: int) -> Extent:
    size = x.shape[axis]
    return size if isinstance(size, int) else emit("Gather", shape_vector(x), constant(axis % x.rank), axis=0)


def extents(x: Value) -> list[Extent]:
    return [extent(x, axis) for axis in range(x.rank)]


def product(sizes: Sequence[Extent]) -> Extent:
    return functools.reduce(operator.mul, sizes, 1)


def divided(size: Extent, divisor: int) -> Extent:
    return size // divisor if isinstance(size, int) else size / divisor


def is_from_data(operand: Any) -> bool:
    """Returns whether an operand's values are neither constant nor a formula of dims."""
    return isinstance(operand, Value) and operand.known is None and 0 not in operand.shape


def unpack(vector: Integers, name: str) -> list[Extent]:
    """Returns the numbers in a shape operand."""
    if is_from_data(vector) and isinstance(vector, Value):
        items = [element(vector, i).astype("int64") for i in range(math.prod(static(vector.shape)))]
    elif isinstance(vector, Value) and vector.entries is not None:
        items = [emit("Gather", vector.astype("int64"), constant(i), axis=0) for i in range(vector.shape[0])]
    else:
        return list(integers(vector, name))
    return [item if item.array is None else int(item.array) for item in items]


def checked(condition: Value, numbers: Sequence[Extent], fault: str) -> list[Extent]:
    """Returns the numbers, once a scalar condition is found to hold. If it does not, the error says `fault`."""
    if condition.array is not None:
        if not condition.array:
            raise invalid(fault)
        return list(numbers)
    holds = reshape(condition.astype("int32"), [1])
    return unpack(checks.checked(holds, pack(numbers), message=f"{fault}; check the inputs")[0], "numbers")


def sized(sizes: Sequence[Extent]) -> list[Extent]:
    """Returns the extents of a tensor, with a dim for each that depends on data. The call checks their range."""
    importer = IMPORTER.get()
    found = [importer.memo.get((size, "size"), size) if isinstance(size, Value) else size for size in sizes]
    if fresh := [size for size in dict.fromkeys(found) if isinstance(size, Value) and is_from_data(size)]:
        for size in fresh:
            factors = [size, *(n for axis, n in enumerate(found) if n != -1 and axis != found.index(size))]
            importer.memo[size, "size"] = reshape(importer.bind_size(checks.extent(pack(factors))[0]), [])
    return [importer.memo.get((size, "size"), size) if isinstance(size, Value) else size for size in found]


def pack(sizes: Sequence[Extent]) -> Value:
    """Returns the shape operand with these extents."""
    if not any(isinstance(size, Value) for size in sizes):
        return constant(sizes, "int64")
    return concat(
        [reshape(s.astype("int64"), [1]) if isinstance(s, Value) else constant([s], "int64") for s in sizes], 0
    )


def _dims(sizes: Sequence[Extent]) -> Shape:
    """Returns the dims of extents that `sized` has given."""
    return tuple(n if isinstance(n, int) else np.asarray(n.known).item() for n in sizes)


def _has_shape(x: Value, sizes: Sequence[Extent]) -> bool:
    return x.shape == _dims(sizes)


def _with_static_rest(x: Value, sizes: list[Extent]) -> list[Extent]:
    """Replaces a size of -1 by its number, if the dynamic dims cancel out. Relay's types would lose it."""
    others = _dims([size for size in sizes if size != -1])
    if len(others) != len(sizes) - 1 or not all(n != 0 and dim.is_nonnegative(n) for n in others):
        return sizes
    rest = dim.quotient(dim.product(x.shape), dim.product(others))
    return [rest if size == -1 and isinstance(rest, int) else size for size in sizes]


def reshape(x: Value, sizes: Sequence[Extent]) -> Value:
    """Reshapes x. One size may be -1."""
    sizes = sized(sizes) if x.is_static else _with_static_rest(x, sized(sizes))
    if x.is_static and not any(isinstance(size, Value) for size in sizes):
        count, given = math.prod(x.shape), math.prod(size for size in static(sizes) if size != -1)
        if sizes.count(-1) == 1 and given:
            sizes[sizes.index(-1)] = count // given
        if math.prod(static(sizes)) != count or min(static(sizes), default=0) < 0:
            raise invalid(f"the shape {x.shape} cannot be reshaped to {tuple(sizes)}")
    elif x.is_static and 0 in x.shape and -1 not in sizes:  # Relax would take the 0 for a code
        fault = f"{x} cannot be reshaped to a tensor with elements"
        dynamic = iter(checked(constant(0).equals(product(sizes)), [n for n in sizes if isinstance(n, Value)], fault))
        return broadcast_to(x.like(0), [n if isinstance(n, int) else next(dynamic) for n in sizes])
    return x if _has_shape(x, sizes) else emit("Reshape", x, pack(sizes))


def conformed(x: Value, sizes: Sequence[Extent]) -> Value:
    """Returns x, which must have these extents: an error otherwise, at load if they are static and else at the call."""
    if x.rank != len(sizes):
        raise invalid(f"{x} is not of rank {len(sizes)}")
    dims = [size if isinstance(size, int) else np.asarray(size.known).item() for size in sizes]
    tests = [
        constant(0).like(extent(x, axis)).equals(sizes[axis]) for axis in range(x.rank) if x.shape[axis] != dims[axis]
    ]
    if not tests:
        return x
    fits = functools.reduce(operator.and_, tests)
    return reshape(take(x, required(fits, positions(extent(x, 0)), f"{x} does not fit the other operands"), 0), sizes)


def broadcast_extent(a: Extent, b: Extent) -> Extent:
    """Returns the extent that two extents broadcast to."""
    if isinstance(a, int):
        return b if a == 1 else a
    if isinstance(b, int):
        return broadcast_extent(b, a)
    if a.entries is None or b.entries is None:
        return where(a.equals(1), b, a)
    for whole, other in ((a, b), (b, a)):
        if _absorbs(*_dims([whole, other])):
            return whole
    largest = maximum(a, b)
    return with_formula(largest * minimum(maximum(minimum(a, b), largest - 1), 1), dim.broadcast, a, b)


def _absorbs(a: Dim, b: Dim) -> bool:
    """Returns whether two dims are known to broadcast to the first. On Relay, the view knows more than the importer."""
    if dim.are_alike(a, b):
        return True
    first, second = map(formulas.from_relax, (a, b))
    return first is not None and second is not None and formulas.broadcast(first, second) == first


def broadcast_to(x: Value, sizes: Sequence[Extent]) -> Value:
    sizes = sized(sizes)
    check_size(sizes, "the result")
    if x.rank == 0 and x.array is None and any(isinstance(size, Value) for size in sizes):
        x = reshape(x, [1])  # Relay cannot size a dynamic result from a scalar
    return x if _has_shape(x, sizes) else emit("Expand", x, pack(sizes))


def unsqueeze(x: Value, *axes: int) -> Value:
    sizes = extents(x)
    for axis in sorted(axes_of(axes, x.rank + len(axes))):
        sizes.insert(axis, 1)
    return reshape(x, sizes)


def squeeze(x: Value, *axes: int) -> Value:
    dropped = axes_of(axes, x.rank)
    return reshape(x, [extent(x, axis) for axis in range(x.rank) if axis not in dropped])


def along(x: Value, axis: int, rank: int) -> Value:
    """Reshapes a vector to broadcast along one axis of a tensor of that rank."""
    return reshape(x, [extent(x, 0), *[1] * (rank - 1 - axis_of(axis, rank))])


def transpose(x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == list(range(x.rank)) else emit("Transpose", x, perm=list(perm))


def concat(parts: Sequence[Value], axis: int) -> Value:
    axis = axis_of(axis, parts[0].rank)
    parts = [x for x in parts if not isinstance(x.shape[axis], int) or x.shape[axis]] or parts[:1]
    return parts[0] if len(parts) == 1 else emit("Concat", *parts, axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def narrow(x: Value, axis: int, start: Extent, end: Extent) -> Value:
    """Returns x[start:end] along one axis."""
    if start == 0 and isinstance(x.shape[axis], int) and end == x.shape[axis]:
        return x
    [start], [end] = sized([start]), sized([end])
    return emit("Slice", x, pack([start]), pack([end]), axes=[axis_of(axis, x.rank)], steps=[1])


def pick(x: Value, axis: int, index: int) -> Value:
    """Returns x[index] along one axis."""
    return squeeze(narrow(x, axis, index, index + 1), axis)


def take(x: Value, indices: Any, axis: int) -> Value:
    """Gathers along an axis. An index out of range, or negative, is an error: here if constant, else at the call."""
    indices = indices if isinstance(indices, Value) else constant(indices, "int64")
    size, values = x.shape[axis], indices.array
    if values is not None and isinstance(size, int) and ((values < 0) | (values >= size)).any():
        raise invalid(f"an index is out of range for a dimension of size {size}")
    return emit("Gather", x, indices, axis=axis_of(axis, x.rank))


def bounded(counts: Value, most: Extent, what: str) -> Value:
    """Returns `counts` as int64, checked to lie from 0 to `most`: at load if both are constant, else at the call."""
    if counts.array is not None and ((counts.array < 0) | (isinstance(most, int) and counts.array > most)).any():
        raise invalid(
            f"{what} is out of range: it must be {f'from 0 to {most}' if isinstance(most, int) else 'at least 0'}"
        )
    return take(positions(most + 1), counts, 0)


def required(condition: Value, x: Value, fault: str) -> Value:
    """Returns the integers `x`, once the condition is found to hold everywhere.

    Otherwise the load fails with `fault` if the condition is constant, and else the call, as for an index out of range.
    """
    if condition.array is None:
        return x + take(constant([0], x.dtype), where(condition, constant(0), -1), 0)
    if not condition.array.all():
        raise invalid(fault)
    return x


def positions(size: Extent) -> Value:
    """Returns the vector 0, 1, ..., size - 1."""
    return emit("Range", constant(0), constant(0).like(sized([size])[0]), constant(1))


def flip(x: Value, axis: int) -> Value:
    size = extent(x, axis)
    return take(x, size - 1 - positions(size), axis)


def where(condition: Value, a: Any, b: Any) -> Value:
    model = a if isinstance(a, Value) else b
    return emit("Where", condition, model.like(a), model.like(b))


def maximum(a: Value, b: Any) -> Value:
    return emit("Max", a, a.like(b))


def minimum(a: Value, b: Any) -> Value:
    return emit("Min", a, a.like(b))


def reduce(op: str, x: Value, axes: Sequence[int], keepdims: int = 1) -> Value:
    """Reduces x over the axes. `op` is Sum, Mean, Prod, Max or Min."""
    return emit(f"Reduce{op}", x, axes=sorted(set(axes_of(axes, x.rank))), keepdims=keepdims) if axes else x


def sort_keys(x: Value, side: int) -> Value:
    """Returns numbers in the order of x, with NaN beyond the infinity of sign `side`. TVM cannot order NaN.

    In float64 that infinity ties with the largest finite number, since no wider type has room for it.
    """
    if not x.is_float:
        return x
    wide, edge = x.astype("float64"), side * sys.float_info.max
    return where(emit("IsNaN", x), side * math.inf, where(wide.equals(side * math.inf), edge, wide))


def arg_extreme(op: str, x: Value, axis: int, keepdims: int) -> Value:
    """Returns the index of the first maximum (`op` is ArgMax) or minimum (ArgMin), or of the first NaN, as in NumPy."""
    if x.dtype == "float64":  # its sort keys have ties, so look for the extreme value itself
        is_extreme = x.equals(reduce(op.removeprefix("Arg"), x, [axis]))
        op, x = "ArgMax", where(emit("IsNaN", x), 2, is_extreme.astype("int32"))
    found = emit(op, sort_keys(x, 1 if op == "ArgMax" else -1), axis=axis, keepdims=keepdims)
    return maximum(found, 0)  # TVM answers -1 when no element beats its starting value


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: Any = 0) -> Value:
    """Adds constants before and after each axis. A negative width crops."""
    if any(width > 0 for pair in widths for width in pair):
        x = emit("Pad", x, widths=[(max(before, 0), max(after, 0)) for before, after in widths], fill=fill)
    for axis, (before, after) in enumerate(widths):
        if before < 0 or after < 0:
            x = narrow(x, axis, max(-before, 0), extent(x, axis) + min(after, 0))
    return x

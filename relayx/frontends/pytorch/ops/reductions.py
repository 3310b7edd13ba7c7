"""Reductions, running sums and sorting."""

import math
from typing import Any

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import reductions as shared
from relayx.frontends.common.values import Value, constant, emit
from relayx.frontends.pytorch.ops.elementwise import absolute, power
from relayx.frontends.pytorch.ops.registry import arithmetic, cast, rule, widened
from relayx.frontends.pytorch.stock import convert


def _axes(x: Value, dims: Any) -> list[int]:
    """Returns the axes to reduce. None and an empty list mean all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(tk.axes_of(dims or None, x.rank)) if x.rank else []


@arithmetic("sum.dim_IntList mean mean.dim")
def total(x: Value, dims: Any = None, keepdim: bool = False, *, op: str) -> Value:
    axes = _axes(x, dims)
    return convert("sum.dim_IntList" if op == "sum" else "mean.dim", x, axes, keepdim) if axes else x


@arithmetic("prod prod.dim_int amax amin max min")
def reduce(x: Value, dims: Any = None, keepdim: bool = False, *, op: str) -> Value:
    kind = op.removeprefix("a").capitalize()
    return shared.reduction(x, _axes(x, dims), keepdims=keepdim, noop_with_empty_axes=1, op=f"Reduce{kind}")


@rule("any any.dim any.dims")
def any_true(x: Value, dims: Any = None, keepdim: bool = False, *, dtype: str) -> Value:
    axes = [] if dims == [] else _axes(x, dims)
    return cast(tk.reduce("Max", cast(x, "bool").astype("int32"), axes, keepdim) > 0, dtype)


@arithmetic("var.correction")
def variance(x: Value, dims: Any, *, correction: float | None, keepdim: bool) -> Value:
    axes = _axes(x, dims)
    centred = x - total(x, axes, True, op="mean")
    count = cast(tk.product([tk.extent(x, axis) for axis in axes]), x.dtype)
    degrees = tk.maximum(count - (1 if correction is None else correction), 0)
    return total(centred * centred, axes, keepdim, op="sum") / degrees


@arithmetic("linalg_vector_norm")
def norm(x: Value, order: float, dims: Any, keepdim: bool) -> Value:
    if math.isinf(order):
        return reduce(absolute(x), dims, keepdim, op="amax" if order > 0 else "amin")
    if order == 0:
        return total(cast(x, "bool").astype(x.dtype), dims, keepdim, op="sum")
    terms = power(x if order == 2 else absolute(x), order, dtype=x.dtype)
    return power(total(terms, dims, keepdim, op="sum"), 1 / order, dtype=x.dtype)


@rule("argmax argmin")
def position_of_extreme(x: Value, dim: int | None, keepdim: bool, *, op: str) -> Value:
    if dim is None or x.rank == 0:
        return tk.reshape(position_of_extreme(tk.reshape(x, [-1]), 0, False, op=op), [1] * (x.rank * keepdim))
    kind = "ArgMax" if op == "argmax" else "ArgMin"
    return tk.arg_extreme(kind, widened(x, x.dtype), tk.axis_of(dim, x.rank), int(keepdim))


@arithmetic("max.dim min.dim")
def extreme(x: Value, dim: int, keepdim: bool, *, op: str) -> list[Any]:
    return [reduce(x, dim, keepdim, op=op), lambda: position_of_extreme(x, dim, keepdim, op=f"arg{op}")]


@arithmetic("cumsum cumprod")
def running(x: Value, dim: int, *, op: str) -> Value:
    if x.rank == 0:
        return x
    wide = x.astype("float64") if x.is_float else x  # as torch accumulates
    return shared.running(wide, constant(dim), op="CumSum" if op == "cumsum" else "CumProd")


@arithmetic("topk")
def top_k(x: Value, k: tk.Extent, dim: int, largest: bool, is_sorted: bool) -> list[Value]:
    return shared.top_k(x, k, axis=dim, largest=largest)


@arithmetic("sort sort.stable")
def sort(x: Value, dim: int, descending: bool, *, stable: bool | None = None) -> list[Value]:
    return top_k(x, tk.extent(x, dim), dim, descending, True)


@arithmetic("kthvalue")
def kth_smallest(x: Value, k: Any, dim: int, keepdim: bool) -> list[Value]:
    place = tk.reshape(cast(k, "int64") - 1, [1])
    picked = [tk.take(y, place, dim) for y in sort(x, dim, False)]
    return picked if keepdim else [tk.squeeze(y, dim) for y in picked]


@arithmetic("median median.dim")
def median(x: Value, dim: int | None = None, keepdim: bool = False) -> Value | list[Value]:
    """Converts `median`: the lower of two middle values, or the first NaN."""
    if dim is None:
        return median(tk.reshape(x, [-1]), 0)[0]  # type: ignore[index]
    value, place = kth_smallest(x, tk.divided(tk.extent(x, dim) + 1, 2), dim, keepdim)
    if not x.is_float:
        return [value, place]
    has_nan = any_true(emit("IsNaN", x), dim, keepdim, dtype="bool")
    return [
        tk.where(has_nan, math.nan, value),
        tk.where(has_nan, position_of_extreme(x, dim, keepdim, op="argmax"), place),
    ]

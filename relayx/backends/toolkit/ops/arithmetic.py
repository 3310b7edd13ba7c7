"""Elementwise ops. A constant scale or shift of a product's channels goes into its weights and bias."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from relayx.backends.toolkit import functions
from relayx.backends.toolkit.extents import broadcast_shapes
from relayx.backends.toolkit.functions import like, truth
from relayx.backends.toolkit.ops import ranges
from relayx.backends.toolkit.ops.blocks import BlockQuantized
from relayx.backends.toolkit.ops.table import ANY, FLOAT, NUMBER, SMALL, is_known, lowers
from relayx.backends.toolkit.tensors import Contraction, Matmul, cast, elementwise, reshape
from relayx.backends.toolkit.values import lanes_of, vector_type
from relayx.backends.toolkit.views import View, constant
from relayx.compat import wrapping
from relayx.compat.tvm_api import tir
from relayx.graph.dim import is_static
from relayx.graph.narrow_weights import would_widen
from relayx.graph.scale_folding import fold_factor
from relayx.graph.view import Node

#: Importers compute float16 in float32, except for the ops that give the same result either way.
_EXACTLY_ROUNDED = (*NUMBER, "float16")
#: atan(t) / t from 0 to 1, in powers of t^2. The fit is within 2e-8.
_ATAN = (
    1.0,
    -0.333331527,
    0.199937727,
    -0.14211054,
    0.106659986,
    -0.0755219991,
    0.0432116754,
    -0.0163678051,
    0.00292065943,
)


def add(x: View, y: View) -> View:
    return _folded(x, y, _shift) or _folded(y, x, _shift) or elementwise(functions.COMBINE["sum"], x, y)


def multiply(x: View, y: View) -> View:
    return _folded(x, y, _scale) or _folded(y, x, _scale) or elementwise(functions.COMBINE["prod"], x, y)


def subtract(x: View, y: View) -> View:
    return elementwise(functions.subtract, x, y)


def divide(x: View, y: View) -> View:
    with np.errstate(all="ignore"):
        folded = _folded(x, y, lambda product, divisor: _scale(product, 1 / divisor))
    return folded or elementwise(lambda _, a, b: tir.Div(a, b), x, y)


def along(values: View, axis: int, rank: int) -> View:
    """Returns a vector that broadcasts along one axis of a tensor."""
    return reshape(values, [values.size] + [1] * (rank - 1 - axis % rank))


def _shift(product: Contraction, amounts: np.ndarray) -> Contraction:
    return replace(product, bias=(amounts if product.bias is None else product.bias + amounts).astype(product.dtype))


def _scale(product: Contraction, factors: np.ndarray) -> Contraction | None:
    """(x W + b) s  ==  x (W s) + b s"""
    data, weights = product.operands
    if product.dtype == "int32" or not weights.is_constant or isinstance(weights.base, BlockQuantized):
        return None
    # Weights that were float16 become float32, since the scale could take them out of that range.
    factors, array = factors.astype("float32"), weights.array().astype("float32", copy=False)
    bias = None if product.bias is None else fold_factor(product.bias, factors)
    if isinstance(bias, str) or isinstance(scaled := fold_factor(array, factors), str):
        return None
    if isinstance(product, Matmul) and would_widen(array, scaled):
        return None
    return replace(product, operands=(data, constant(scaled)), bias=bias)


def _folded(x: View, y: View, change: Callable[[Contraction, np.ndarray], Contraction | None]) -> View | None:
    product = x.base
    if not (isinstance(product, Contraction) and not product.is_shared and y.is_constant):
        return None
    order = x.memory_order()
    if broadcast_shapes(x.shape, y.shape) != x.shape or not x.transpose(order).is_whole:
        return None
    if not is_static(channels := product.operands[1].shape[-1]):
        return None
    table = y.broadcast(x.shape).transpose(order).reshape((x.size // channels, channels))
    if table is None or table.stride(0) != 0:
        return None
    values = replace(table, axes=table.axes[1:]).array()
    changed = change(product, values.astype("int64" if product.dtype == "int32" else "float64"))
    return None if changed is None else replace(x, base=changed)


@lowers("add", dtypes=_EXACTLY_ROUNDED)
def _add(node: Node, x: View, y: View) -> View:
    return add(x, along(y, node.attrs["axis"], len(x.shape)) if "axis" in node.attrs else y)


lowers("multiply", dtypes=_EXACTLY_ROUNDED)(lambda _, x, y: multiply(x, y))
lowers("subtract", dtypes=_EXACTLY_ROUNDED)(lambda _, x, y: subtract(x, y))


def _may_trap(node: Node) -> str | None:
    divisor = node.inputs[1]
    is_safe = node.dtype.startswith("float") or (divisor.is_constant and divisor.value.min() > 0)
    return None if is_safe else "integers are divided only by positive constants"


@lowers("divide", dtypes=NUMBER, unless=_may_trap)
def _divide(_: Node, x: View, y: View) -> View:
    return divide(x, y)


def _plain(name: str, function: Callable[..., Any], dtypes: tuple[str, ...] = FLOAT, is_costly: bool = False) -> None:
    lowers(name, dtypes=dtypes)(
        lambda node, *views: elementwise(function, *views, dtype=node.dtype, is_costly=is_costly)
    )


def _comparison(compare: Any) -> Callable[..., Any]:
    return lambda _, a, b: truth(compare(a, b))


def _logical(combine: Any) -> Callable[..., Any]:
    return lambda _, *values: truth(combine(*(tir.Not(tir.EQ(value, like(value, 0))) for value in values)))


def _atan2(e: Any, y: Any, x: Any) -> Any:
    """Finds the angle in the first octant, and reflects it. Two zeros or two infinities have no quotient."""
    rise, run = e.let(tir.abs(y)), e.let(tir.abs(x))
    is_steep = tir.GT(rise, run)
    slope = tir.Select(is_steep, run, rise) / tir.Select(is_steep, rise, run)
    slope = e.let(tir.Select(tir.EQ(rise, run), tir.Select(tir.EQ(run, like(x, 0)), run, like(x, 1)), slope))
    angle = e.let(slope * functions.polynomial(_ATAN, e.let(slope * slope)))
    angle = e.let(tir.Select(is_steep, like(x, math.pi / 2) - angle, angle))
    is_left = tir.LT(functions.with_sign_of(x, e.let(run + like(x, 1))), like(x, 0))
    return functions.with_sign_of(y, tir.Select(is_left, like(x, math.pi) - angle, angle))


def _library(function: Any) -> Callable[..., Any]:
    return lambda _, x: function(x)


_plain("maximum", functions.COMBINE["max"], (*NUMBER, *SMALL))
_plain("minimum", functions.COMBINE["min"], (*NUMBER, *SMALL))
_plain("negative", lambda e, x: functions.multiply(e, x, like(x, -1)), NUMBER)
_plain("abs", functions.absolute, NUMBER)
_plain("square", lambda e, x: functions.multiply(e, x, x), NUMBER)
_plain("nn.relu", lambda e, x: functions.at_least(e, x, 0), NUMBER)
_plain("rsqrt", lambda _, x: like(x, 1) / tir.sqrt(x))
_plain("where", functions.where, ANY)
_plain("isnan", lambda _, x: truth(tir.Not(tir.EQ(x, x))), ("float32", "float16", "bool"))
_plain("atan2", _atan2, is_costly=True)
_plain("nn.silu", lambda e, x: x * functions.sigmoid(e, x), is_costly=True)
# The importers write `erf` so on Relay's dynamic shapes. The two differ by less than float32 rounds.
_plain("fast_erf", functions.erf, is_costly=True)
for _name in ("exp", "erf", "tanh", "sigmoid", "nn.gelu", "nn.gelu_tanh"):
    _plain(_name, getattr(functions, _name.removeprefix("nn.")), is_costly=True)
for _name in ("sqrt", "floor", "ceil", "log"):
    _plain(_name, _library(getattr(tir, _name)), (*FLOAT, "float64"), is_costly=_name == "log")
for _name in ("sin", "cos"):
    _plain(_name, getattr(functions, _name), (*FLOAT, "float64"), is_costly=True)
for _name, _compare in {
    "equal": tir.EQ,
    "not_equal": lambda a, b: tir.Not(tir.EQ(a, b)),
    "less": tir.LT,
    "less_equal": tir.LE,
    "greater": tir.GT,
    "greater_equal": tir.GE,
}.items():
    _plain(_name, _comparison(_compare), ANY)
for _name, _combine in {"logical_and": tir.And, "logical_or": tir.Or, "logical_not": tir.Not}.items():
    _plain(_name, _logical(_combine), ("bool",))


def _low_bits(e: Any, x: Any) -> Any:
    """Converts a float32 from 2^23 to 2^24. A quantisation adds its zero point next, and the two additions merge."""
    bits = tir.reinterpret(vector_type("int32", lanes_of(x)), x)
    return functions.add(e, bits, like(bits, (1 << 23) - int(np.float32(1 << 23).view("int32"))))


@lowers("cast", dtypes=ANY)
def _cast(node: Node, x: View) -> View:
    if node.dtype == "int32" and ranges.is_in_low_bits(node.inputs[0]):
        return elementwise(_low_bits, x, dtype="int32")
    return cast(x, node.dtype)


@lowers("right_shift", dtypes=("int32", "int64"))
def _right_shift(_: Node, x: View, amounts: View) -> View:
    if amounts.is_constant and 0 <= amounts.array().min() <= amounts.array().max() < np.iinfo(x.dtype).bits:
        return elementwise(lambda _, a, amount: a >> amount, x, amounts)
    return elementwise(lambda _, a, amount: wrapping.shift(a, amount, is_left=False), x, amounts)


@lowers("power")
def _power(_: Node, x: View, y: View) -> View:
    exponent = y.array().item() if y.is_constant and y.size == 1 else None
    if exponent == 2:
        return elementwise(lambda _, a, _b: a * a, x, y)
    if exponent == 3:
        return elementwise(lambda _, a, _b: a * a * a, x, y)
    return elementwise(lambda _, a, b: tir.power(a, b), x, y, is_costly=True)


def _odd_bounds(node: Node) -> str | None:
    bounds = node.attrs["a_min"], node.attrs["a_max"]
    if not is_known(bounds):
        return "a bound is symbolic"
    if node.dtype.startswith("float"):
        return None
    limits = np.iinfo(node.dtype)
    is_exact = all(limits.min <= bound <= limits.max and bound == int(bound) for bound in bounds)
    return None if is_exact else f"a bound is not a value of {node.dtype}"


@lowers("clip", dtypes=(*NUMBER, *SMALL), unless=_odd_bounds)
def _clip(node: Node, x: View) -> View:
    dtype = "float32" if node.dtype.startswith("float") else node.dtype
    with np.errstate(over="ignore"):
        low, high = (np.array(node.attrs[key]).astype(dtype).item() for key in ("a_min", "a_max"))
    # As in TVM, the lower bound wins if the two cross.
    return elementwise(lambda e, a: functions.at_least(e, functions.at_most(e, a, high), low), x)


def _leaky(_: Any, x: Any, slope: Any) -> Any:
    return tir.Select(tir.GT(x, like(x, 0)), x, x * slope)


@lowers("nn.leaky_relu")
def _leaky_relu(node: Node, x: View) -> View:
    return elementwise(_leaky, x, constant(node.attrs["alpha"], "float32"))


@lowers("nn.prelu", unless=lambda node: None if len(node.inputs[1].shape) == 1 else "the slope is not a vector")
def _prelu(node: Node, x: View, slope: View) -> View:
    return elementwise(_leaky, x, along(slope, node.attrs["axis"], len(x.shape)))


@lowers("nn.dropout")
def _dropout(_: Node, x: View) -> list[View]:
    return [x, constant(1, x.dtype).broadcast(x.shape)]

"""Arithmetic, logic, casts and activations."""

import functools
import math
from typing import Any

import numpy as np

from relayx.frontends.onnx.ops.registry import rule
from relayx.frontends.onnx.ops.toolkit import invalid, maximum, minimum, reshape, unsupported, where
from relayx.frontends.onnx.tensors import dtype_of
from relayx.frontends.onnx.values import Value, constant, emit


@rule("""
    Neg Floor Ceil Round Sqrt Exp Log Erf Sigmoid Tanh Relu IsNaN Not BitwiseNot Abs Sign
    Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh
    Add Sub Mul Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor BitwiseAnd BitwiseOr BitwiseXor Where
""")
def plain(*inputs: Value, op: str) -> Value:
    return emit(op, *inputs)


@rule("Identity")
def identity(x: Value) -> Value:
    return x


@rule("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern 8-bit floats only, which are refused."""
    return x.astype(dtype_of(to))


@rule("CastLike")
def cast_like(x: Value, other: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.astype(other.dtype)


@rule("Div")
def divide(a: Value, b: Value) -> Value:
    if not b.is_float and b.array is not None and not b.array.all():
        raise invalid("it divides an integer by zero")
    return a / b


@rule("Pow")
def power(x: Value, exponent: Value) -> Value:
    if x.is_float:
        return emit("Pow", x, exponent.astype(x.dtype))
    return emit("Pow", x.astype("float64"), exponent.astype("float64")).astype(x.dtype)


@rule("Sum Mean Max Min")
def variadic(*inputs: Value, op: str) -> Value:
    result = functools.reduce(functools.partial(emit, op if op in ("Max", "Min") else "Add"), inputs)
    return result / len(inputs) if op == "Mean" else result


@rule("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@rule("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    low, high = (None if bound is None else reshape(x.like(bound), []) for bound in (min, max))
    if x.is_float and low and high and low.array is not None and high.array is not None:
        if -math.inf < low.array <= high.array < math.inf:
            return emit("Clip", x, low=float(low.array), high=float(high.array))
    x = maximum(x, low) if low else x
    return minimum(x, high) if high else x


@rule("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * (emit("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5
    return x * (emit("Erf", x * math.sqrt(0.5)) + 1) * 0.5

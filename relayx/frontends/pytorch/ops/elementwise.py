"""Arithmetic, comparisons and logic. TVM's converters know neither `alpha`, rounding modes nor torch's promotion."""

import math
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import elementwise as shared
from relayx.frontends.common.values import Value, emit
from relayx.frontends.pytorch.ops.registry import arithmetic, cast, rule, widened
from relayx.frontends.pytorch.stock import convert


def _both(ops: str) -> str:
    return " ".join(f"{op}.Tensor {op}.Scalar" for op in ops.split())


@arithmetic("exp log sqrt sigmoid tanh sin cos tan asin acos atan")
def function(x: Value, *, op: str) -> Value:
    return convert(op, x)


@arithmetic("erf asinh acosh atanh")
def function_that_relay_lacks(x: Value, *, op: str) -> Value:
    """Converts the functions that Relay's converters lack, and `erf`, for which they take no dynamic tensor."""
    return emit(op.capitalize(), x)


@arithmetic("neg")
def negative(x: Value) -> Value:
    return convert("neg", x) if x.is_float else 0 - x


@arithmetic("abs")
def absolute(x: Value) -> Value:
    return shared.absolute(x) if x.is_static else tk.where(x < 0, -x, x)


@arithmetic("floor ceil")
def whole(x: Value, *, op: str) -> Value:
    return convert(op, x) if x.is_float else x


@arithmetic("trunc")
def truncate(x: Value) -> Value:
    return tk.where(x < 0, convert("ceil", x), convert("floor", x)) if x.is_float else x


@arithmetic("round round.decimals")
def round_to_even(x: Value, *, decimals: int = 0) -> Value:
    if not x.is_float or not decimals:
        return shared.round_to_even(x) if x.is_float else x
    scale = 10.0 ** abs(decimals)
    return shared.round_to_even(x * scale) / scale if decimals > 0 else shared.round_to_even(x / scale) * scale


@arithmetic("sign")
def sign(x: Value) -> Value:
    """Converts `sign`, which is zero for NaN."""
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@arithmetic("reciprocal rsqrt")
def inverse(x: Value, *, op: str) -> Value:
    return 1 / (convert("sqrt", x) if op == "rsqrt" else x)


@arithmetic("log2 log10")
def logarithm(x: Value, *, op: str) -> Value:
    """Converts `log2` and `log10` in float64, so that exact powers give whole numbers."""
    return convert("log", x.astype("float64")) / math.log(int(op.removeprefix("log")))


@arithmetic("exp2")
def power_of_two(x: Value) -> Value:
    return convert("pow.Tensor_Tensor", x.like(2), x)


@arithmetic("log1p expm1")
def near_zero(x: Value, *, op: str) -> Value:
    return shared.near_zero(x, op=op.capitalize())


@arithmetic("sinh cosh")
def hyperbolic(x: Value, *, op: str) -> Value:
    """Expands `sinh` and `cosh`, which Relax has but cannot build."""
    rising, falling = (near_zero(v, op="expm1") for v in (x.astype("float64"), -x.astype("float64")))
    return (rising - falling) / 2 if op == "sinh" else (rising + falling) / 2 + 1


@arithmetic(_both("add sub"))
def add(a: Value, b: Any, alpha: Any = 1, *, op: str) -> Value:
    return convert(f"{op}.Tensor", a, a.like(b) if alpha == 1 else a.like(b) * alpha)


@arithmetic(_both("mul"))
def multiply(a: Value, b: Any) -> Value:
    return convert("mul.Tensor", a, a.like(b))


@arithmetic(f"{_both('div')} div.Tensor_mode div.Scalar_mode")
def divide(a: Value, b: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, a.like(b))
    quotient = convert("div.Tensor", a, a.like(b)) if a.is_float else shared.divide(a, a.like(b))
    return truncate(quotient) if rounding_mode else quotient


def floor_divide(a: Value, b: Value) -> Value:
    """Converts floor division as Python defines it: 1.0 // 0.1 is 9, although 1.0 / 0.1 rounds to 10."""
    rest = shared.modulo(a, b, fmod=1)
    borrows = (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).astype(a.dtype)
    if not a.is_float:
        return shared.divide(a, b) - borrows
    return tk.where(b.equals(0), a / b, shared.round_to_even((a - rest) / b - borrows))


@arithmetic(f"{_both('remainder fmod')} remainder.Scalar_Tensor")
def remainder(a: Any, b: Any, *, op: str, dtype: str) -> Value:
    a, b = (x if isinstance(x, Value) else widened(x, dtype) for x in (a, b))
    return shared.modulo(a, b, fmod=op == "fmod")


@arithmetic("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(x: Any, exponent: Any, *, dtype: str) -> Value:
    x, exponent = (v if isinstance(v, Value) else widened(v, dtype) for v in (x, exponent))
    known = exponent.array.item() if exponent.rank == 0 and exponent.array is not None else None
    if known in (0.5, -0.5):
        return convert("sqrt", x) if known > 0 else 1 / convert("sqrt", x)
    if known in (1, 2, 3, 4):
        return shared.repeated_product(x, int(known))
    if x.is_float:
        return convert("pow.Tensor_Tensor", x, exponent)
    return shared.integer_power(x, exponent)


@arithmetic("atan2")
def angle(y: Value, x: Value) -> Value:
    return emit("Atan2", y, x)


@arithmetic("maximum minimum")
def extreme(a: Value, b: Value, *, op: str) -> Value:
    return convert(op, a, b)


@arithmetic("clamp clamp.Tensor hardtanh")
def clamp(x: Value, low: Any, high: Any) -> Value:
    if any(isinstance(bound, Value) for bound in (low, high)):
        x = x if low is None else tk.maximum(x, low)
        return x if high is None else tk.minimum(x, high)
    return shared.clip(x, low, high)


def as_comparable(a: Any, b: Any, node: fx.Node) -> list[Value]:
    """Converts a node's two operands to the dtype in which torch compares them."""
    given = pytree.tree_map_only(fx.Node, lambda x: x.meta["val"], node.args)
    examples = [{torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(x), x) for x in given]
    dtype = str(torch.result_type(*examples)).removeprefix("torch.")
    return [widened(cast(x, dtype), dtype) for x in (a, b)]


@rule(_both("eq ne lt le gt ge"))
def compare(a: Value, b: Any, *, op: str, node: fx.Node) -> Value:
    a, b = as_comparable(a, b, node)
    if op == "ne" and a.is_float:  # TVM's is false for NaN
        return emit("Not", convert("eq.Tensor", a, b))
    return convert(f"{op}.Tensor", a, b)


@rule("isnan")
def is_nan(x: Value) -> Value:
    x = widened(x, x.dtype)
    return emit("IsNaN", x) if x.is_float and x.is_static else emit("Not", x <= math.inf if x.is_float else x.equals(x))


@rule("isinf")
def is_inf(x: Value) -> Value:
    return shared.is_inf(x.astype("float64" if x.dtype == "float64" else "float32"))


@rule("logical_not logical_and logical_or logical_xor")
def logical(*operands: Value, op: str) -> Value:
    return emit(op.removeprefix("logical_").capitalize(), *(cast(x, "bool") for x in operands))


@rule(f"bitwise_not {_both('bitwise_and bitwise_or bitwise_xor')}")
def bitwise(*operands: Any, op: str, dtype: str) -> Value:
    name = op.removeprefix("bitwise_").capitalize()
    return emit(name if dtype == "bool" else f"Bitwise{name}", *(cast(x, dtype) for x in operands))


@arithmetic(_both("__lshift__ __rshift__"))
@arithmetic(
    " ".join(f"bitwise_{way}_shift.{kind}" for way in ("left", "right") for kind in ("Tensor", "Tensor_Scalar"))
)
def shift(x: Value, amount: Any, *, op: str) -> Value:
    return shared.bit_shift(x, x.like(amount), direction="LEFT" if "left" in op or "lshift" in op else "RIGHT")


@rule("where.self")
def where(condition: Value, a: Value, b: Value, *, dtype: str) -> Value:
    return convert("where.self", cast(condition, "bool"), cast(a, dtype), cast(b, dtype))

"""The layers of a model with 16-bit activations. Each is computed in float32, and rounded to its output's scale."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.values import Value, emit
from relayx.frontends.tflite.file import Operator
from relayx.frontends.tflite.ops import RULES
from relayx.frontends.tflite.tensors import Tensor

#: The ops whose rule is only for integers.
_FLOAT_FORMS: dict[str, Callable[..., Value]] = {
    "QUANTIZE": lambda x: x,
    "DEQUANTIZE": lambda x: x,
    "RSQRT": lambda x: 1 / emit("Sqrt", x),
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
}


def takes(operator: Operator, tensors: Sequence[Tensor | None]) -> bool:
    """Returns whether an op computes with 16-bit activations. One that only moves them needs no scale."""
    is_wide = any(x and x.dtype == "int16" and x.scales.any() and not x.is_variable for x in tensors)
    return is_wide and operator.op in RULES and not RULES[operator.op].takes_values


def convert(operator: Operator, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> list[Value]:
    reals = [x and (replace(_as_float(x), held=_dequantised(x)) if _has_scale(x) else x) for x in inputs]
    if operator.op in _FLOAT_FORMS:
        results = [_FLOAT_FORMS[operator.op](*(x.value for x in reals if x))]
    else:
        results = RULES[operator.op](reals, [_as_float(x) if _has_scale(x) else x for x in outputs], operator.options)
    return [_quantised(y, out) if _has_scale(out) else y for y, out in zip(results, outputs, strict=True)]


def _has_scale(x: Tensor) -> bool:
    return "int" in x.dtype and bool(x.scales.any())


def _as_float(x: Tensor) -> Tensor:
    return replace(x, dtype="float32", scales=np.empty(0, "float32"), zeros=np.empty(0, "int64"))


def _dequantised(x: Tensor) -> Value:
    return x.centred("float32") * x.spread(x.scales)


def _quantised(y: Value, out: Tensor) -> Value:
    low, high = (limit - out.zero for limit in out.limits)
    units = (y / out.scale).clip(low, high)
    away = units + tk.where(units < 0, units.like(-0.5), 0.5)
    return (away.astype("int32") + out.zero).astype(out.dtype)

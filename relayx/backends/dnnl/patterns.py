"""Functions that exporters spell as several ops, and that oneDNN computes in one go."""

import math
from collections.abc import Callable

from relayx.backends.contract import Pattern
from relayx.backends.dnnl.ops import standardise
from relayx.backends.dnnl.steps import Operand, unary
from relayx.graph.forms import Form, Match, constant, op, wildcard


def _number(value: float | None = None) -> Form:
    """A constant scalar: this one, to within float32's rounding, or any."""
    scalar = constant().where(lambda node: math.prod(node.shape) == 1, "a scalar")
    if value is None:
        return scalar
    return scalar.where(lambda node: math.isclose(node.value.item(), value, rel_tol=2e-7), f"{value:g}")


#: The one input of every pattern.
INPUT = wildcard()

_FACTORS = _number(), _number()
_gate = op(
    "add", op("erf", op("divide", INPUT, _number(2**0.5)) | op("multiply", INPUT, _number(0.5**0.5))), _number(1)
)
_GELU = op("multiply", op("multiply", INPUT, _FACTORS[0]) | INPUT, op("multiply", _gate, _FACTORS[1]) | _gate)

_MEAN, _EPSILON = op("mean", INPUT), _number()
_centred = op("subtract", INPUT, _MEAN)
_VARIANCE = op("mean", op("power", _centred, _number(2)) | op("multiply", _centred, _centred))
_LAYER_NORM = op("divide", _centred, op("sqrt", op("add", _VARIANCE, _EPSILON)))


def _gelu(match: Match, x: Operand) -> Operand:
    """x (1 + erf(x / sqrt 2))  ==  2 gelu(x). The half may be on either side, or folded into the next weights."""
    factor = 2 * math.prod(match[part].value.item() for part in _FACTORS if part in match.bindings)
    result = unary("gelu_erf", x)
    return result if factor == 1 else unary("linear", result, factor)


def _layer_norm(match: Match, x: Operand) -> Operand:
    return standardise(x, match[_MEAN].attrs["axis"], match[_EPSILON].value.item())


def _check(match: Match) -> str | None:
    if match.root.shape != match[INPUT].shape or not math.prod(match.root.shape):
        return "its input is empty, or broadcast"
    if match.name == "layer_norm":
        means = [match[part].attrs for part in (_MEAN, _VARIANCE)]
        if not (means[0]["axis"] and all(attrs["keepdims"] and attrs["axis"] == means[0]["axis"] for attrs in means)):
            return "its two means do not keep the same axes"
    return None


PATTERNS = [
    Pattern("gelu", _GELU, _check),
    Pattern("swish", op("multiply", INPUT, op("sigmoid", INPUT)), _check),
    Pattern("layer_norm", _LAYER_NORM, _check),
]
COMPOSITES: dict[str, Callable[[Match, Operand], Operand]] = {
    "gelu": _gelu,
    "swish": lambda _, x: unary("swish", x, 1),
    "layer_norm": _layer_norm,
}

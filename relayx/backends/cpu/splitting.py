"""Float32 as the sum of two bfloat16 numbers, which keep 17 of its 24 bits.

    x w  ~=  x_low w_high + x_high w_high + x_high w_low

An infinity or a NaN in the data goes wholly into its low part. That meets only the high part of a weight, which has the
weight's sign and is zero only if the weight is. So the sum is what it would be in float32.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayx.backends import Node
from relayx.backends.cpu import bfloat16
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.toolkit import lanes_of, splat, tir, vector_type

HIGH, LOW = 0, 1
#: The parts of the data and of the weights in each product, in an order in which only one changes at a time.
TERMS = ((LOW, HIGH), (HIGH, HIGH), (HIGH, LOW))
#: The range of a column's largest weight. Within it, nothing that matters is flushed to zero or rounded to infinity.
_MIN_WEIGHT, _MAX_WEIGHT = 1e-25, 1e25
#: As bits: the least magnitude that would be rounded to infinity, and infinity.
_TOO_LARGE, _INFINITY = 0x7F7F8000, 0x7F800000
#: The errors of successive products add up. Measured networks with no more than this many stay within 2e-5.
_MAX_PRODUCTS = 64


def is_shallow(nodes: Sequence[Node]) -> bool:
    """Tells whether few enough matmuls and convolutions follow one another for them to be split."""
    depths: dict[Node, int] = {}
    for node in nodes:
        is_product = node.op == "matmul" or node.op.startswith("nn.conv")
        depths[node] = is_product + max((depths.get(item, 0) for item in node.inputs), default=0)
    return max(depths.values(), default=0) <= _MAX_PRODUCTS


def parts(e: Emitter, x: Any) -> tuple[Any, Any]:
    """Returns the high and the low part of a vector of data."""
    lanes = lanes_of(x)
    half, shift, zero = (splat(number, "uint32", lanes) for number in (0x8000, 16, 0))
    bits = e.let(tir.reinterpret(vector_type("uint32", lanes), x))
    magnitude = e.let(bits & splat(0x7FFFFFFF, "uint32", lanes))
    nearest = tir.Select(magnitude < splat(_TOO_LARGE, "uint32", lanes), bits + half, bits)
    high = e.let(tir.Select(magnitude < splat(_INFINITY, "uint32", lanes), nearest >> shift, zero))
    rest = e.let(x - tir.reinterpret(vector_type("float32", lanes), high << shift))
    return high.astype(vector_type(bfloat16.NUMBER, lanes)), bfloat16.rounded(e, rest)


def suits(weights: np.ndarray) -> bool:
    """Tells whether weights of (batch, depth, columns) are finite, and far from the ends of float32's range."""
    largest = np.maximum(weights.max(axis=1), -weights.min(axis=1))
    return bool(np.all((largest == 0) | ((largest > _MIN_WEIGHT) & (largest < _MAX_WEIGHT))))


def weight_parts(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 arrays that become the high and the low part of the weights once they are rounded."""
    least = np.finfo("float32").tiny
    if (is_denormal := (np.abs(weights) < least) & (weights != 0)).any():
        weights = np.where(is_denormal, np.copysign(least, weights), weights)
    high = ((weights.view("uint32") + 0x8000) & 0xFFFF0000).view("float32")
    return high, weights - high

"""The values that a tensor can take, from the ops that compute it. Quantised products have narrow operands."""

from dataclasses import replace

import numpy as np

from relayx.backends.toolkit.ops.table import SMALL, is_known
from relayx.backends.toolkit.tensors import Levels
from relayx.graph.ops import op_def
from relayx.graph.view import Node

Range = tuple[int, int]

_INTEGERS = (*SMALL, "bool", "int32", "int64")
#: Ops to look back through. Two operands each make the work exponential in this.
_DEPTH = 8


def fits(node: Node, dtype: str) -> bool:
    return _is_within(_range(node, _DEPTH), dtype)


def levels(node: Node, depth: int = _DEPTH) -> Levels | None:
    """Returns the quantisation levels of integers, or of float32 values that are integers times a positive constant."""
    if node.dtype in _INTEGERS:
        return Levels(*_range(node, depth), zero_point=_zero_point(node, depth))
    if not (depth and node.is_op and node.inputs and node.dtype == "float32"):
        return None
    if op_def(node.op).only_copies or node.op == "cast":
        return levels(node.inputs[0], depth - 1)
    if node.op == "nn.pad" and node.attrs.get("pad_value") == 0:
        found = levels(node.inputs[0], depth - 1)
        return found and replace(found, low=min(found.low, 0), high=max(found.high, 0))
    for value, factor in (node.inputs, node.inputs[::-1]) if node.op == "multiply" else ():
        if factor.is_constant and factor.value.size == 1 and (found := levels(value, depth - 1)):
            step = found.step * factor.value.item()
            return replace(found, step=step) if 1e-20 < step < 1e20 else None
    return None


def is_in_low_bits(node: Node) -> bool:
    """Tells whether float32 values lie between 2^23 and 2^24, where each is an integer that its low bits spell."""
    if not (node.op == "add" and node.dtype == "float32" and node.inputs[1].is_constant):
        return False
    clip, added = node.inputs[0], node.inputs[1].value
    if not (clip.op == "clip" and is_known(bounds := (clip.attrs["a_min"], clip.attrs["a_max"]))):
        return False
    return bool(min(bounds) + float(added.min()) > 1 << 23 and max(bounds) + float(added.max()) < 1 << 24)


def _zero_point(node: Node, depth: int) -> int | None:
    """Returns the constant that has been taken off 8-bit integers, if nothing else has changed their values."""
    if node.dtype in ("int8", "uint8"):
        return 0
    if not (depth and node.is_op and node.inputs and node.inputs[0].dtype in _INTEGERS):
        return None
    if op_def(node.op).only_copies or node.op in ("cast", "nn.pad"):
        shift = 0
    elif node.op in ("add", "subtract") and node.inputs[1].is_constant and node.inputs[1].value.size == 1:
        shift = node.inputs[1].value.item() * (1 if node.op == "subtract" else -1)
    else:
        return None
    found = _zero_point(node.inputs[0], depth - 1)
    return None if found is None or _range(node, depth) == _limits(node.dtype) else found + shift


def _is_within(values: Range, dtype: str) -> bool:
    low, high = _limits(dtype)
    return low <= values[0] and values[1] <= high


def _limits(dtype: str) -> Range:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _range(node: Node, depth: int) -> Range:
    """Returns the least and the greatest value of a node. Arithmetic that may wrap around can give any value."""
    found = _unwrapped(node, depth)
    return (int(found[0]), int(found[1])) if found and _is_within(found, node.dtype) else _limits(node.dtype)


def _unwrapped(node: Node, depth: int) -> Range | None:
    if node.is_constant:
        values = node.value
        return (int(values.min()), int(values.max())) if values.size else None
    if not (depth and node.is_op and node.inputs) or node.inputs[0].dtype not in _INTEGERS:
        return None

    def operand(index: int) -> Range:
        return _range(node.inputs[index], depth - 1)

    if op_def(node.op).only_copies or node.op == "cast":
        return operand(0)
    if node.op in ("add", "subtract"):
        (low, high), (least, most) = operand(0), operand(1)
        return (low + least, high + most) if node.op == "add" else (low - most, high - least)
    if node.op in ("maximum", "minimum"):
        low, high = map(max if node.op == "maximum" else min, operand(0), operand(1))
        return low, high
    if node.op == "clip" and is_known(bounds := (node.attrs["a_min"], node.attrs["a_max"])):
        low, high = (max(min(end, bounds[1]), bounds[0]) for end in operand(0))
        return low, high
    if node.op == "nn.pad" and node.attrs.get("pad_value") == 0:
        low, high = operand(0)
        return min(low, 0), max(high, 0)
    return None

"""Symbolic evaluation of the small integer tensors that a model computes from shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from relayx.graph import constants, dim_arithmetic, formulas
from relayx.graph.dim import Dim, Symbolic
from relayx.graph.ops import bias_axis, op_def
from relayx.graph.slices import part_of
from relayx.graph.view import Node

_DTYPES = ("int32", "int64", "bool")
#: A larger tensor is data, such as a mask.
_MAX_ENTRIES = 256


class _Unknown(Exception):
    """An entry cannot be written as a formula."""


class ShapeValues:
    """The values that follow from shapes, as arrays of dims. Nodes are visited in order of execution.

    While it computes, each extent is a variable of its own, and so is known not to be negative whatever its formula.
    """

    def __init__(self) -> None:
        self._values: dict[Node, np.ndarray] = {}
        #: The values of ops on constants alone, which are left to constant folding.
        self._constants: dict[Node, np.ndarray] = {}
        self._aliases: dict[Dim, Symbolic] = {}
        self._extents: dict[Symbolic, Dim] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._values

    def define(self, node: Node, entries: list[Symbolic]) -> None:
        self._values[node] = np.array(entries, object)

    def visit(self, node: Node) -> bool:
        """Evaluates a node if it follows from shapes, and returns whether it does."""
        reads_shape = node.op in ("shape_of", "ndarray_size") and node.inputs[0].type.is_named
        if not _is_small(node):
            return False
        try:
            found = self._shape(node) if reads_shape else self._evaluated(node)
        except _Unknown:
            return False
        value = np.asarray(found, object).reshape(node.shape)
        if all(map(formulas.is_tractable, value.flat)):
            follows = reads_shape or any(item.origin in self._values for item in _sources(node))
            (self._values if follows else self._constants)[node] = value
        return node in self._values

    def of(self, node: Node) -> np.ndarray | None:
        """Returns the entries of a constant or of a node that follows from shapes, and otherwise None."""
        try:
            value = _mapped(lambda entry: formulas.substituted(entry, self._extents), self._operand(node))
        except _Unknown:
            return None
        return value if all(map(formulas.is_tractable, value.flat)) else None

    def _shape(self, node: Node) -> Any:
        extents = [*map(self._aliased, node.inputs[0].dims)]
        return extents if node.op == "shape_of" else formulas.multiply(*extents)

    def _aliased(self, extent: Dim) -> Dim:
        if isinstance(extent, int) or formulas.is_variable(extent):
            return extent
        alias = self._aliases.setdefault(extent, formulas.variable(f"formula number {len(self._aliases)}"))
        self._extents[alias] = extent
        return alias

    def _times_maximum(self, largest: Dim, factor: Dim, a: Dim, b: Dim) -> Dim:
        """Multiplies the maximum of `a` and `b` by a factor. The importers broadcast two extents in this way."""
        if factor != formulas.broadcast_factor(largest, formulas.minimum(a, b)) or not formulas.is_at_most(0, largest):
            return formulas.multiply(largest, factor)
        result = formulas.broadcast(*(formulas.substituted(entry, self._extents) for entry in (a, b)))
        if not formulas.is_tractable(result):
            raise _Unknown
        return self._aliased(result)

    def _operand(self, node: Node) -> np.ndarray:
        node = node.origin
        if node in self._values or node in self._constants:
            return self._values[node] if node in self._values else self._constants[node]
        if _is_small(node) and constants.is_known(node):
            return constants.value(node).astype("int64").astype(object)
        raise _Unknown

    def _evaluated(self, node: Node) -> Any:
        op, attrs = op_def(node.op), node.attrs
        arrays = [self._operand(item) for item in _sources(node)]
        if not arrays:
            raise _Unknown
        if op.keeps_order or (node.op in ("cast", "cast_like") and node.dtype != "bool"):
            if arrays[0].size == np.prod(node.shape):
                return arrays[0]
        elif node.op == "cast":
            return _mapped(_truth, *arrays)
        elif node.op in ("concatenate", "stack"):
            return getattr(np, node.op)(arrays, attrs["axis"] or 0)
        elif node.op == "transpose":
            return arrays[0].transpose(attrs["axes"])
        elif node.op == "slice_like":
            return arrays[0][tuple(map(slice, node.shape))]
        elif node.op == "broadcast_to":
            return np.broadcast_to(arrays[0], node.shape)
        elif node.op in ("prod", "sum") and node.dtype != "bool":
            combined = getattr(np, node.op)(arrays[0], attrs["axis"])
            return _mapped(formulas.simplified, np.asarray(combined, object))
        elif node.op == "take":
            return _taken(node, *arrays)
        elif (part := part_of(node)) and None not in part.ranges.values():
            for axis, indices in part.ranges.items():
                arrays[0] = np.take(arrays[0], np.asarray(indices, int), axis)
            return arrays[0]
        elif op.is_division:
            return _mapped(lambda a, b: _divided(node.op, a, b), *arrays)
        elif node.op == "multiply" and (first := node.inputs[0].origin).op == "maximum" and first in self._values:
            return _mapped(self._times_maximum, *arrays, *map(self._operand, first.inputs))
        elif node.op == "where":
            return _mapped(_chosen, *arrays)
        elif node.op == "not_equal":
            return _mapped(lambda a, b: formulas.simplified(1 - dim_arithmetic.equal(a, b)), *arrays)
        elif op.onnx in dim_arithmetic.OPS and bias_axis(node) is None:
            if node.dtype == "bool" and node.op in ("add", "subtract", "negative"):
                raise _Unknown
            function = dim_arithmetic.OPS[op.onnx]
            return _mapped(lambda *entries: formulas.simplified(function(*entries)), *arrays)
        raise _Unknown


def _sources(node: Node) -> list[Node]:
    """Returns the tensors that a node reads. A piece of a split reads the whole."""
    if node.op == "tuple_item" and node.operands[0].op == "split":
        return node.operands[0].inputs
    return [part for item in node.inputs for part in (item.operands if item.op == "tuple" else [item])]


def _is_small(node: Node) -> bool:
    return node.dtype in _DTYPES and node.type.is_static and 0 < np.prod(node.shape, dtype=object) <= _MAX_ENTRIES


def _mapped(function: Callable[..., Dim], *arrays: np.ndarray) -> np.ndarray:
    rows = np.broadcast(*arrays)
    return np.array([function(*row) for row in rows], object).reshape(rows.shape)


def _truth(entry: Dim) -> Dim:
    return formulas.simplified(dim_arithmetic.is_nonzero(entry))


def _chosen(condition: Dim, a: Dim, b: Dim) -> Dim:
    """Chooses by arithmetic: by the difference if that is short, and otherwise so that the result's sign shows."""
    truth, gap = _truth(condition), formulas.subtract(a, b)
    is_short = isinstance(gap, int) or formulas.is_variable(gap)
    return formulas.simplified(b + truth * gap if is_short else dim_arithmetic.OPS["Where"](truth, a, b))


def _taken(node: Node, x: np.ndarray, indices: np.ndarray) -> Any:
    axis = node.attrs["axis"]
    extent = x.size if axis is None else x.shape[axis]
    least = -extent if node.attrs["mode"] == "wrap" else 0
    if node.attrs["batch_dims"] or not all(isinstance(i, int) and least <= i < extent for i in indices.flat):
        raise _Unknown
    return np.take(x, indices.astype(int), axis)


def _divided(op: str, a: Dim, b: Dim) -> Dim:
    """Divides by a dim that is not negative. One that is 0 at run time counts as 1, as in the importers."""
    if b == 0 or not formulas.is_at_most(0, b):
        raise _Unknown
    divisor = formulas.maximum(b, 1)
    result = (formulas.floor_div if op.startswith("floor") else formulas.trunc_div)(a, divisor)
    return formulas.subtract(a, formulas.multiply(result, divisor)) if op.endswith("mod") else result

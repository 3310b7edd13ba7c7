"""Broadcasts the dynamic extents that turn out to be 1, which Relax's own ops cannot do.

That takes a copy of the operand, so it is done only for an `Expand` and for extents that depend on data. Any other two
extents that meet are only checked to be equal: in most models they are two spellings of one size, such as
`min(n, 512)` and `n`.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from tvm import sym

from relayx.frontends.common import symbolic
from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.folding import BROADCASTING
from relayx.frontends.common.values import IMPORTER, Value, constant
from relayx.graph.dim import Dim, Symbolic, from_tir


class Broadcasts:
    """Knows which dims of one import depend on data."""

    def __init__(self) -> None:
        #: Each variable that depends on data, with the dims that it is the broadcast of, if any.
        self._members: dict[Dim, frozenset[Dim]] = {}

    def add(self, variable: Dim) -> Dim:
        """Records that a variable depends on data, and returns it."""
        self._members[variable] = frozenset()
        return variable

    def is_from_data(self, dim: Dim) -> bool:
        return isinstance(dim, Symbolic) and any(from_tir(item) in self._members for item in dim.variables)

    def operands(self, op: str, inputs: Sequence[Value]) -> list[Value]:
        """Returns the operands of a plain op, each repeated along the axes on which its extent may turn out to be 1."""
        inputs = list(inputs)
        if op == "Expand":
            x, shape = inputs
            for axis in range(-x.rank, 0):
                if self._may_grow(x.shape[axis], np.asarray(shape.known).item(axis)):
                    x = _repeated(x, axis, tk.unpack(shape, "shape")[axis])
            inputs[0] = x
        elif self._members and (op == "MatMul" or op in BROADCASTING):
            for axis in range(-max(x.rank for x in inputs), -2 if op == "MatMul" else 0):
                inputs = self._along(inputs, axis)
        return inputs

    def _along(self, inputs: list[Value], axis: int) -> list[Value]:
        owners = {x.shape[axis]: x for x in inputs if x.rank >= -axis and x.shape[axis] != 1}
        loose = [dim for dim in owners if self._is_loose(dim)] if len(owners) > 1 else []
        if not loose:
            return inputs
        firm = sorted((dim for dim in owners if dim not in loose), key=lambda dim: not isinstance(dim, int))
        size = tk.extent(owners[firm[0]], axis) if firm else self._common(list(owners.values()), axis)
        short = [dim for dim in loose if dim != _dim(size)]
        return [_repeated(x, axis, size) if x.rank >= -axis and x.shape[axis] in short else x for x in inputs]

    def _may_grow(self, own: Dim, wanted: Dim) -> bool:
        """Returns whether an `Expand` needs a copy to take a dynamic extent of 1 to the one that is wanted."""
        if isinstance(own, int) or own == wanted:
            return False
        if self._is_loose(own) or self._is_loose(wanted):
            return True
        if wanted == 1 or symbolic.are_equal(own, wanted) or symbolic.is_one_only_with(own, wanted):
            return False
        return _may_be_one(own) and not symbolic.is_at_most_one(own)

    def _is_loose(self, dim: Dim) -> bool:
        """Returns whether data may make the dim 1."""
        return isinstance(dim, Symbolic) and self.is_from_data(dim) and _may_be_one(dim)

    def _common(self, tensors: Sequence[Value], axis: int) -> tk.Extent:
        """Returns the extent that those of the tensors broadcast to. Each set of dims gets one new variable."""
        members = frozenset(dim for x in tensors for dim in self._members.get(x.shape[axis]) or [x.shape[axis]])
        memo = IMPORTER.get().memo
        if ("broadcast", members) not in memo:
            sizes: list[tk.Extent] = [_as_data(constant(0).like(tk.extent(x, axis))) for x in tensors]
            found = functools.reduce(tk.broadcast_extent, sizes)
            memo["broadcast", members] = constant(0).like(tk.sized([found])[0])
            self._members[_dim(memo["broadcast", members])] = members
        return memo["broadcast", members]


def _may_be_one(dim: Symbolic) -> bool:
    """Returns whether the dim may be 1. `2 * n + 1` does not count, since that needs an empty tensor."""
    analyser = sym.Analyzer()
    with analyser.constraint_scope(functools.reduce(operator.and_, (item >= 1 for item in dim.variables))):
        return not analyser.can_prove(dim.expr >= 2)


def _dim(size: tk.Extent) -> Dim:
    return size if isinstance(size, int) else np.asarray(size.known).item()


def _as_data(size: Value) -> Value:
    """Returns a size without its formula. TVM cannot fuse ops whose shape has a condition in it."""
    return Value(size.shape, size.dtype, size.expr)


def _repeated(x: Value, axis: int, size: tk.Extent) -> Value:
    """Returns x with that extent along the axis. The call fails unless its own is the same or 1."""
    own = _as_data(constant(0).like(tk.extent(x, axis)))
    [step] = tk.checked(own.equals(1) | own.equals(size), [tk.minimum(own - 1, 1)], "two extents do not broadcast")
    return tk.take(x, tk.positions(size) * step, axis)

"""The extents that an op needs to agree, and the one extent that they can all be brought to.

Those of a product or a concatenation must be equal. Those that broadcast must be equal or 1, and which is known only at
run time. The common extent is one of them if the others cannot exceed it, or if a later op needs the result to equal
it. Otherwise it is a formula of them all.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relayx.graph import formulas
from relayx.graph.dim import Dim, gcd
from relayx.graph.formulas import broadcast, is_at_most, multiply
from relayx.graph.ops import Kind, bias_axis, op_def
from relayx.graph.view import Node

_PRODUCTS = ("matmul", "qnn.dense", "qnn.batch_matmul")


class Demand(NamedTuple):
    """Axes of an op's input tensors that must agree."""

    #: The position of a tensor, with tuples flattened, and an axis of it.
    places: list[tuple[int, int]]
    extents: list[Dim]
    may_broadcast: bool


def demands(node: Node) -> Iterator[Demand]:
    """Yields what an op demands of its inputs' extents. An extent that is known to broadcast is left out."""
    op, shapes = op_def(node.op), [kind.dims for item in node.inputs for kind in item.type.tensors()]

    def equal(places: list[tuple[int, int]], may_broadcast: bool = False) -> Demand:
        return Demand(places, [shapes[position][axis] for position, axis in places], may_broadcast)

    def broadcasting(count: int, skipped: int) -> Iterator[Demand]:
        for axis in range(-max(map(len, shapes[:count])), -skipped):
            yield equal([(i, axis) for i in range(count) if len(shapes[i]) >= -axis and shapes[i][axis] != 1], True)

    if op.kind is Kind.ELEMENTWISE and op.arity > 1 and bias_axis(node) is None:
        yield from broadcasting(op.arity, 0)
    elif node.op in _PRODUCTS and min(map(len, shapes[:2])) > 1:
        yield from broadcasting(2, 2)
        left, right = node.attrs.get("transpose_a"), node.attrs.get("transpose_b", True)
        yield equal([(0, -2 if left else -1), (1, -1 if right else -2)])
    elif node.op in ("concatenate", "qnn.concatenate", "stack"):
        rank, parts = len(shapes[0]), range(len(node.inputs[0].type.tensors()))
        axes = (axis for axis in range(rank) if node.op == "stack" or axis != node.attrs["axis"] % rank)
        yield from (equal([(position, axis) for position in parts]) for axis in axes)


def agrees(node: Node) -> bool:
    return all(len(set(demand.extents)) < 2 for demand in demands(node))


class Agreement:
    """Chooses common extents for one function. What it learns at a later op serves the next walk over the function."""

    def __init__(self) -> None:
        #: Pairs of which the first is 1 or equals the second, on every run that succeeds.
        self.lessons: set[tuple[Dim, Dim]] = set()
        #: The extents that each formula is the broadcast of.
        self._members: dict[Dim, set[Dim]] = {}

    def common(self, demand: Demand, always_runs: bool) -> Dim:
        """Returns the extent to bring the others to. Nothing is learnt from an op that may not run."""
        extents = _simplest_first(demand.extents)
        if not demand.may_broadcast:
            self._learn(extents if always_runs else [])
            return extents[0]
        for extent in extents:
            others = (other for other in extents if other != extent)
            if isinstance(extent, int) or all(self._broadcasts_to(other, extent) for other in others):
                return extent
        members = {member for extent in extents for member in self._members.get(extent, [extent])}
        result = broadcast(*members)
        self._members[result] = members
        return result

    def learn_from_reshape(self, node: Node) -> None:
        """Notes the extents that must be equal for a reshape to keep its count of elements."""
        if self._members and node.type.is_named and node.inputs[0].type.is_named:
            counts = [multiply(*item.dims) for item in (node, node.inputs[0])]
            self._learn([multiply(count // gcd(*counts)) for count in counts if 0 not in counts])

    def _learn(self, equal: Sequence[Dim]) -> None:
        for extent in equal:
            members = self._members.get(extent, set())
            self.lessons |= {(member, other) for other in members.intersection(equal) for member in members}

    def _broadcasts_to(self, extent: Dim, other: Dim) -> bool:
        if (extent, other) in self.lessons or extent in self._members.get(other, ()):
            return True
        return is_at_most(extent, other) or broadcast(extent, other) == other


def _simplest_first(extents: Sequence[Dim]) -> list[Dim]:
    return sorted(dict.fromkeys(extents), key=lambda dim: -1 if isinstance(dim, int) else _size(formulas.record(dim)))


def _size(record: object) -> int:
    return sum(map(_size, record)) if isinstance(record, tuple) else 1

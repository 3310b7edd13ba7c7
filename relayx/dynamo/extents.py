"""Says which calls one build serves, when dynamo has traced a graph for any sizes.

The sizes that are equal at the build's first call get one name, since a model's layers have no other way to tell that
their caches are as long as one another. A call in which they differ needs another build.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from relayx.dynamo.graphs import Graph
from relayx.dynamo.layouts import Layout

#: torch traces as if no dynamic size were less.
_MIN_SIZE = 2
#: An integer is passed as a vector of that many bytes, which are never touched.
_MAX_INTEGER = 1 << 24

#: An argument's position, and an axis of that tensor or None for an integer.
Place = tuple[int, int | None]


@dataclass(frozen=True)
class Extents:
    """The sizes that a build leaves open. Each group has one name."""

    groups: tuple[tuple[Place, ...], ...] = ()

    @classmethod
    def of(cls, graph: Graph, arguments: Sequence[Any], inputs: Sequence[int]) -> Extents:
        """Returns the most that can be left open. An integer is, if it is a size or may be a position in a cache."""
        groups: dict[int, list[Place]] = {}
        # A cache whose window is full has some of its tensors fixed, and the rest must be as long.
        fixed = {arguments[i].shape for i in set(inputs) - dict(graph.symbolic).keys() if graph.appends}
        for position, axis in graph.symbolic:
            size = _size(arguments, (position, axis))
            if axis is not None and position in inputs and size >= _MIN_SIZE and arguments[position].shape not in fixed:
                groups.setdefault(size, []).append((position, axis))
        for position in (i for i, axis in graph.symbolic if axis is None and arguments[i] not in range(_MIN_SIZE)):
            if position in graph.sizes:  # It is open if its axis is.
                groups.get(arguments[position], []).append((position, None))
            elif graph.has_cache and _MIN_SIZE <= arguments[position] <= _MAX_INTEGER:
                groups.setdefault(arguments[position], []).append((position, None))
            else:
                return cls()
        return cls(tuple(map(tuple, groups.values())))

    def __bool__(self) -> bool:
        return bool(self.groups)

    def admits(self, arguments: Sequence[Any]) -> bool:
        for group in self.groups:
            size = _size(arguments, group[0])
            if size < _MIN_SIZE or (group[0][1] is None and size > _MAX_INTEGER):
                return False
            if any(_size(arguments, place) != size for place in group[1:]):
                return False
        return True

    def rest(self, graph: Graph, arguments: Sequence[Any], inputs: Sequence[int]) -> Hashable:
        """Returns all else that a build depends on, apart from its weights.

        dynamo has checked dtypes, devices and modes. A number's repr tells 0.0 from -0.0.
        """
        places = {place for group in self.groups for place in group}
        numbers = [repr(arguments[i]) for i in graph.numbers if i not in graph.unread and (i, None) not in places]
        tensors: list[Hashable] = []
        for position in inputs:
            layout = Layout.of(arguments[position])
            shape = tuple(None if (position, axis) in places else n for axis, n in enumerate(layout.shape))
            tensors.append((shape, (*layout.order, layout.is_dense) if None in shape else layout.strides))
        return *tensors, *numbers


def _size(arguments: Sequence[Any], place: Place) -> int:
    value, axis = arguments[place[0]], place[1]
    return int(value if axis is None else value.shape[axis])

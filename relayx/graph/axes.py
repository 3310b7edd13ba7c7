"""Relates the axes of a tensor across a reshape or a broadcast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayx.graph.dim import Shape, is_static
from relayx.graph.ops import bias_axis
from relayx.graph.view import Node

Group = tuple[list[int], list[int]]


def broadcast_shape(node: Node, position: int) -> tuple[Any, ...]:
    """Returns the shape of an elementwise op's input, with as many axes as its result."""
    shape, rank = node.inputs[position].shape, len(node.shape)
    if position == 1 and (axis := bias_axis(node)) is not None:
        shape += (1,) * (rank - 1 - axis % rank)
    return padded(shape, rank)


def only_renames_axis(node: Node) -> bool:
    """Returns whether a node is a reshape that gives at most one axis another name, which checks that the two agree."""
    if node.op != "reshape" or len(node.shape) != len(node.inputs[0].shape):
        return False
    return sum(new != old for new, old in zip(node.shape, node.inputs[0].shape, strict=True)) <= 1


def padded(shape: Sequence[Any], rank: int) -> tuple[Any, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def trimmed(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the shape without its leading ones, which broadcasting supplies."""
    return tuple(shape[next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape)) :])


def groups(before: Shape, after: Shape) -> list[Group]:
    """Returns the shortest runs of axes that hold the same elements in two shapes. Axes of length one are in none."""
    left, right = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (before, after))
    found: list[Group] = []
    for _ in ("from the back", "from the front"):
        while left and right and (counts := _last_group([before[i] for i in left], [after[i] for i in right])):
            found.append((sorted(left[-counts[0] :]), sorted(right[-counts[1] :])))
            left, right = left[: -counts[0]], right[: -counts[1]]
        left, right = left[::-1], right[::-1]
    return [*found, (left, right)] if left or right else found


def _last_group(left: list[Any], right: list[Any]) -> tuple[int, int] | None:
    counts, total = {}, 1
    for count, extent in enumerate(reversed(right), 1):
        total *= extent
        counts[total] = count
    total = 1
    for count, extent in enumerate(reversed(left), 1):
        total *= extent
        if total in counts:
            return count, counts[total]
    return None


def regrouped(array: np.ndarray, before: Shape, after: Shape, limit: int) -> np.ndarray | None:
    """Reshapes an array that broadcasts to `before` so that it broadcasts to `after`, within `limit` elements."""
    spread: list[Any] = list(array.shape)
    shape: list[Any] = [1] * len(after)
    for ours, theirs in groups(before, after):
        if any(array.shape[axis] != 1 for axis in ours):
            if not is_static(*(before[i] for i in ours), *(after[i] for i in theirs)):
                return None
            for axis in ours:
                spread[axis] = before[axis]
            for axis in theirs:
                shape[axis] = after[axis]
    if math.prod(spread) != math.prod(shape) or math.prod(shape) > max(limit, array.size):
        return None
    return np.broadcast_to(array, spread).reshape(shape)

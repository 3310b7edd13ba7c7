"""Ops that pick or place elements by their values."""

import numpy as np

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.extensions import selection as kernels
from relayx.frontends.common.ops.elementwise import cast_like
from relayx.frontends.common.tensors import MAX_ELEMENTS
from relayx.frontends.common.values import IMPORTER, Value, constant


def true_positions(x: Value) -> Value:
    """Returns the positions in the flattened x of the elements that are not 0. Each use of x has the same count."""
    if x.array is not None:
        return constant(np.flatnonzero(x.array), "int64")
    memo = IMPORTER.get().memo
    if (x, "nonzero") not in memo:
        flags = tk.reshape(cast_like(x, constant(True)).astype("int32"), [tk.product(tk.extents(x))])
        count = tk.reduce("Sum", flags, [0]).astype("int64")
        [memo[x, "nonzero"]] = kernels.nonzero(flags, tk.positions(tk.reshape(IMPORTER.get().bind_size(count), [])))
    return memo[x, "nonzero"]


def coordinates(x: Value) -> list[Value]:
    """Returns, for each axis, the indices of the elements that are not 0."""
    if x.array is not None:
        return [constant(indices, "int64") for indices in np.nonzero(x.array)]
    rest, found = true_positions(x), []
    for size in reversed(tk.extents(x)[1:]):
        outer = rest / tk.maximum(rest.like(size), 1)
        found.append(rest - outer * size)
        rest = outer
    return [rest, *reversed(found)]


def suppress(boxes: Value, scores: Value, limit: Value, least_score: Value, most_overlap: Value) -> Value:
    """Applies the op `relayx.non_max_suppression`. The last three operands have one element each."""
    if boxes.rank != 3 or scores.rank != 3 or tk.static(boxes.shape[2:]) != [4]:
        raise tk.invalid(f"the boxes {boxes} do not fit the scores {scores}")
    images, _, count = tk.extents(scores)
    limit = tk.minimum(tk.maximum(tk.reshape(limit, [1]).astype("int64"), 0), MAX_ELEMENTS).astype("int32")
    thresholds = tk.concat([tk.reshape(x, [1]).astype("float32") for x in (least_score, most_overlap)], 0)
    boxes = tk.conformed(boxes.astype("float32"), [images, count, 4])
    return kernels.suppress(boxes, scores.astype("float32"), limit, thresholds)[0]


def suppress_softly(boxes: Value, scores: Value, limit: Value, *settings: Value) -> list[Value]:
    """Applies the op `relayx.soft_non_max_suppression`, and returns the indices and the scores of the boxes kept."""
    if scores.rank != 1:
        raise tk.invalid(f"the boxes {boxes} do not fit the scores {scores}")
    boxes, numbers = tk.conformed(boxes, [1, tk.extent(scores, 0), 4]), [tk.reshape(x, [1]) for x in settings]
    return kernels.suppress_softly(boxes, scores, tk.reshape(limit, [1]), tk.concat(numbers, 0))[:2]


def search_sorted(rows: Value, x: Value, right: bool) -> Value:
    """Applies the op `relayx.search_sorted`. `rows` is one row for all of x, or else has x's leading axes."""
    sizes, (*outer, length) = tk.extents(x), tk.extents(rows)
    if 0 in (*x.shape, *rows.shape):
        return tk.broadcast_to(constant(0), sizes)
    count, width = (tk.product(outer), sizes[-1]) if outer else (1, tk.product(sizes))
    x = tk.reshape(tk.conformed(x, [*outer, width]) if outer else x, [count, width])
    return tk.reshape(kernels.search_sorted(tk.reshape(rows, [count, length]), x, right=int(right))[0], sizes)

"""The kernels that pick elements by their values."""

import math
from typing import Any

from relayx.backends.toolkit.builder import CpuBuilder
from relayx.compat.tvm_api import tir
from relayx.frontends.common.extensions.definition import Array, TensorType, scratch
from relayx.frontends.common.extensions.registry import extension


@extension("relayx.nonzero", 2, lambda flags, slots: [slots])
def nonzero(e: CpuBuilder, flags: Array, slots: Array, result: Array) -> None:
    """Lists the positions in a vector that are not 0. `slots` is an int64 vector with one element for each."""
    with scratch(e, 1, "int32") as count:
        count[0] = 0
        with e.for_loop(flags.size) as i, e.when(tir.all(flags[i] != 0, count[0] < result.size)):
            result[count[0]] = i.astype("int64")
            count[0] = count[0] + 1


@extension("relayx.search_sorted", 2, lambda rows, x, **_: [TensorType(x.shape, "int64")])
def search_sorted(e: CpuBuilder, rows: Array, x: Array, places: Array, *, right: int) -> None:
    """Finds by bisection where each element of a row of `x` belongs in the same row of `rows`, which ascends.

    An element goes before its equals, or after them if `right` is 1. NaN goes last.
    """
    length, width = rows.shape[1], x.shape[1]
    with e.for_loop(x.size, tir.ForKind.PARALLEL) as task, scratch(e, 2, "int32") as bounds:
        row, column = task // width, task % width
        bounds[0], bounds[1] = 0, length
        with e.for_loop(length.bit_length() if isinstance(length, int) else 31):
            low, high = e.let_opaque(bounds[0]), e.let_opaque(bounds[1])
            with e.when(low < high):
                middle = e.let_opaque(low + ((high - low) >> 1))
                is_before = x[row, column] < rows[row, middle] if right else x[row, column] <= rows[row, middle]
                bounds[0], bounds[1] = tir.Select(is_before, low, middle + 1), tir.Select(is_before, middle, high)
        places[row, column] = bounds[0].astype("int64")


@extension("relayx.non_max_suppression", 4, lambda boxes, scores, *_: [TensorType(scores.shape, "int32")])
def suppress(e: CpuBuilder, boxes: Array, scores: Array, limit: Array, thresholds: Array, kept: Array) -> None:
    """Lists, for each image and class, the boxes that greedy suppression keeps: the best first, and then -1s.

    `boxes` is (image, box, 4), with the low corner first, and `scores` is (image, class, box). `limit` holds the most
    boxes to keep. A box stays if its score is above `thresholds[0]`, and its overlap with each better one that stays is
    not above `thresholds[1]`. Each row holds the boxes kept so far and then the candidates, so nothing is sorted.
    """
    images, classes, count = scores.shape
    with e.for_loop(images * classes, tir.ForKind.PARALLEL) as task, scratch(e, 4, "int32") as state:
        image, row = task // classes, (task // classes, task % classes)
        end, done, best, left = range(4)

        def candidate(place: Any) -> Any:
            return kept[(*row, place)]

        def append(box: Any) -> None:
            kept[(*row, state[end])] = box
            state[end] = state[end] + 1

        state[end] = state[done] = 0
        with e.for_loop(count) as box, e.when(scores[(*row, box)] > thresholds[0]):
            append(box)
        with e.for_loop(count) as rank, e.when(tir.all(rank < state[end], rank < limit[0])):
            state[best], state[left] = candidate(rank), state[end] - rank
            with e.for_loop(state[left]) as i:
                is_better = scores[(*row, candidate(rank + i))] > scores[(*row, state[best])]
                state[best] = tir.Select(is_better, candidate(rank + i), state[best])
            state[end] = rank
            with e.for_loop(state[left]) as i:
                box = e.let_opaque(candidate(rank + i))
                overlaps = _overlap(e, boxes, image, state[best], box) > thresholds[1]
                with e.when(tir.all(box != state[best], tir.Not(overlaps))):
                    append(box)
            # The candidates stay in order, so that of equal scores the first wins.
            with e.for_loop(state[end] - rank) as i:
                kept[(*row, state[end] - i)] = candidate(state[end] - i - 1)
            kept[(*row, rank)] = state[best]
            state[end], state[done] = state[end] + 1, rank + 1
        with e.for_loop(count) as place, e.when(place >= state[done]):
            kept[(*row, place)] = -1


@extension(
    "relayx.soft_non_max_suppression", 4, lambda boxes, scores, *_: [TensorType(scores.shape, "int32"), scores, scores]
)
def suppress_softly(e: CpuBuilder, *arrays: Array) -> None:
    """Lists the boxes that Gaussian soft suppression keeps, and then -1s; their scores, and then 0s; and a work area.

    `boxes` is (1, box, 4), with the low corner first, and `limit` holds the most boxes to keep. `settings` holds the
    score to exceed, the overlap that removes a box, and sigma. A kept box scales the score of each other one by
    exp(-overlap^2 / (2 sigma)), unless sigma is 0. That raises a negative score, but not its rank.
    """
    boxes, scores, limit, settings, kept, final, current = arrays
    zero, first = tir.const(0, "float32"), tir.const(0, "int32")
    e.check(settings[2] >= zero, "the sigma of a soft suppression is negative; check the inputs")
    scale = e.let(tir.Select(settings[2] > zero, tir.const(-0.5, "float32") / settings[2], zero))
    with e.for_loop(scores.size) as box:
        kept[box], final[box], current[box] = -1, 0, scores[box]
    with scratch(e, 1, "int32") as best, scratch(e, 1, "float32") as top:
        best[0] = 0
        # TVM 0.19 takes a condition on a load to hold for the whole block, whatever is stored meanwhile.
        with e.for_loop(scores.size) as rank, e.when(tir.all(rank < limit[0], e.let_opaque(best[0]) >= 0)):
            best[0], top[0] = -1, settings[0]
            with e.for_loop(scores.size) as box, e.when(tir.all(current[box] > top[0], scores[box] > top[0])):
                best[0], top[0] = box, tir.min(current[box], scores[box])
            with e.when(best[0] >= 0):
                kept[rank], final[rank] = best[0], current[best[0]]
                current[best[0]] = -math.inf
                with e.for_loop(scores.size) as box, e.when(current[box] > settings[0]):
                    overlap = e.let(_overlap(e, boxes, first, best[0], box))
                    current[box] = current[box] * tir.exp(scale * overlap * overlap)
                    with e.when(overlap >= settings[1]):
                        current[box] = -math.inf


def _overlap(e: CpuBuilder, boxes: Array, image: Any, first: Any, second: Any) -> Any:
    """Returns the intersection of two boxes over their union, or 0 if they do not meet."""
    a, b = ([e.let(boxes[image, box, i]) for i in range(4)] for box in (first, second))
    height, width = (e.let(tir.min(a[i + 2], b[i + 2]) - tir.max(a[i], b[i])) for i in (0, 1))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - height * width
    return tir.Select(tir.all(height > 0, width > 0), height * width / union, tir.const(0, "float32"))

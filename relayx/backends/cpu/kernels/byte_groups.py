"""Arrange int8 weights so that their products with unsigned bytes can be summed in 16 bits, exactly.

A step is four weights of each column of a panel, and `pmaddubsw` makes two 16-bit sums of them, each of a pair. If the
data is at most `highest`, the sum of several pairs lies in a range of `highest * sum(abs(weights))`, which is known
here. So the steps are dealt into groups whose range fits 16 bits, and each sum starts from an offset that puts it
there. The instruction saturates if a single pair overflows, so such a step becomes two, each with half of its weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from relayx.backends.cpu import packed_dot
from relayx.backends.cpu.kernels.tiles import pack

#: The steps that a group may have. With more, the code would grow and gain little.
_SIZES = (8, 6, 5, 4, 3, 2, 1)
#: The time of a step, and of widening a group's sums, where that of the same step in int16 is one.
_STEP_TIME, _GROUP_TIME = 0.57, 0.42
#: If a greater share of the groups overflows at first, swapping steps seldom mends them all.
_MAX_OVERFLOWING = 0.8
_MAX_ROUNDS = 40
_MAX_SUM, _RANGE = np.iinfo("int16").max, np.iinfo("uint16").max


@dataclass(frozen=True)
class Groups:
    """The steps of each panel, in the order in which they are taken."""

    #: As (panel, group, step, column, 4).
    weights: np.ndarray
    #: As (panel, group, step), the step of the data that each is multiplied by.
    sources: np.ndarray
    #: The product's time, as a share of that in int16.
    share: float

    @staticmethod
    def of(matrices: np.ndarray, width: int, highest: int) -> Groups:
        """Arranges weights of (batch, depth, columns), whose panels follow one another through the batch."""
        lanes = packed_dot.of_rows("int8", np.pad(matrices, ((0, 0), (0, -matrices.shape[1] % 4), (0, 0))))
        steps = np.ascontiguousarray(pack(lanes, width)).view("int8").reshape(-1, lanes.shape[1], width, 4)
        return next(_arrangements(steps, highest))

    def offsets(self, highest: int) -> np.ndarray:
        """Returns the first value of each sum as (panel, group, column, 2). It brings the greatest sum to the top."""
        positive = _pair_sums(np.maximum(self.weights, 0)).sum(axis=2, dtype="int32")
        return np.asarray(_MAX_SUM - highest * positive, "int16")


def _arrangements(steps: np.ndarray, highest: int) -> Iterator[Groups]:
    """Yields the arrangements that fit, the fastest first. Groups of one step always do."""
    panels, count = steps.shape[:2]
    # Weights of opposite signs cannot saturate, since one of them alone does not.
    peaks = np.abs(_pair_sums(steps)).reshape(panels, count, -1).max(axis=2).astype("int32")
    least = count + int(np.count_nonzero(peaks * highest > _MAX_SUM, axis=1).max())
    heaviest = np.argsort(-peaks, axis=1, kind="stable")
    totals = {size: least + -least % size for size in _SIZES}
    shares = {size: (_STEP_TIME + _GROUP_TIME / size) * total / count for size, total in totals.items()}
    for size in sorted((size for size in _SIZES if totals[size] <= 2 * count), key=shares.__getitem__):
        weights, sources = _split(steps, heaviest[:, : totals[size] - count])
        loads = _pair_sums(np.abs(weights).view("uint8")).reshape(panels, totals[size], -1)
        if (order := _order(loads, size, _RANGE // highest)) is not None:
            panel = np.arange(panels)[:, None, None]
            yield Groups(weights[panel, order], sources[panel, order], shares[size])


def _pair_sums(numbers: np.ndarray) -> np.ndarray:
    return np.add(numbers[..., 0::2], numbers[..., 1::2], dtype="int16")


def _split(steps: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Moves half of the weights of the chosen steps into new ones. Returns all the steps, and the source of each."""
    panel = np.arange(len(steps))[:, None]
    halves = steps[panel, chosen] >> 1
    weights = np.concatenate([steps, halves], axis=1)
    weights[panel, chosen] -= halves
    return weights, np.concatenate([np.broadcast_to(np.arange(steps.shape[1]), steps.shape[:2]), chosen], axis=1)


def _order(loads: np.ndarray, size: int, most: int) -> np.ndarray | None:
    """Returns the steps as (panel, group, step) such that no sum of loads is over `most`, or None if it finds no way.

    `loads` is (panel, step, sum). In each round the groups are paired off at random. If one of a pair overflows, the
    two swap the steps that leave the least overflow, even if that is no less than before.
    """
    panels, count, _ = loads.shape
    groups, rng = count // size, np.random.default_rng(0)
    order = np.tile(np.arange(count).reshape(groups, size), (panels, 1, 1))
    excess = loads.reshape(panels, groups, size, -1).sum(axis=2, dtype="int16") - np.int16(min(most, _MAX_SUM))
    overflows = excess.max(axis=2) > 0
    if overflows.mean() > _MAX_OVERFLOWING or (excess.sum(axis=1) > 0).any():
        return None
    for _ in range(_MAX_ROUNDS):
        panel, group = np.nonzero(overflows)
        if not len(panel):
            return order
        partner = (rng.integers(groups) - group) % groups
        panel, group, partner = (x[~overflows[panel, partner] | (group < partner)] for x in (panel, group, partner))
        own, other = (loads[panel[:, None], order[panel, x]] for x in (group, partner))
        changes = (other[:, None] - own[:, :, None]).reshape(len(panel), size * size, loads.shape[2])
        after = np.stack([excess[panel, group, None] + changes, excess[panel, partner, None] - changes])
        best = np.maximum(after, 0).sum(axis=(0, 3), dtype="int32").argmin(axis=1)
        first, second = (panel, group, best // size), (panel, partner, best % size)
        order[first], order[second] = order[second], order[first]
        for swapped, new in zip((group, partner), after[:, np.arange(len(best)), best], strict=True):
            excess[panel, swapped], overflows[panel, swapped] = new, new.max(axis=1) > 0
    return None

"""Describes how a tensor lies in memory. A `Model` takes and returns axes in memory order, so nothing is copied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from relayx.errors import Error


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: In elements, from the start of the storage or of the tensor that this is a view of.
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor, start: int = 0) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - start)

    @property
    def span(self) -> int:
        """The number of elements from the first to the last."""
        return _span(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        """Whether the tensor has neither gaps nor overlaps."""
        sizes = [self.shape[axis] for axis in self.order]
        steps = (self.strides[axis] for axis in self.order)
        return 0 in sizes or all(sizes[i] == 1 or step == math.prod(sizes[i + 1 :]) for i, step in enumerate(steps))

    def in_memory_order(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._is_in_order else tensor.permute(self.order)

    def in_own_order(self, tensor: torch.Tensor) -> torch.Tensor:
        """Undoes `in_memory_order`."""
        return tensor if self._is_in_order else tensor.permute([*map(self.order.index, range(len(self.shape)))])

    def view_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)

    @cached_property
    def order(self) -> list[int]:
        """The axes, outermost first. An axis of size 1, or a broadcast one, keeps its place."""
        moving = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        ordered = iter(sorted(moving, key=lambda axis: -self.strides[axis]))
        return [next(ordered) if axis in moving else axis for axis in range(len(self.shape))]

    @cached_property
    def _is_in_order(self) -> bool:
        return self.order == sorted(self.order)


def addresses(tensor: torch.Tensor) -> range:
    """Returns the range of a tensor's bytes. Unlike `data_ptr`, this does not count as a write."""
    size = _span(tensor.shape, tensor.stride()) * tensor.element_size()
    if size and tensor.storage_offset() * tensor.element_size() + size > tensor.untyped_storage().nbytes():
        raise Error("a tensor's storage has been freed")
    return range(start := tensor.const_data_ptr(), start + size)  # type: ignore[attr-defined]


def without_gaps(results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """Returns eager's results with each lone slice laid out as a build's is, lest dynamo trace once for each layout."""
    tensors = [x for x in (*results, *arguments) if isinstance(x, torch.Tensor)]

    def is_lone_slice(x: Any) -> bool:
        if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_nested:
            return False
        is_part = x.storage_offset() > 0 or not Layout.of(x).is_dense
        return is_part and sum(torch._C._is_alias_of(x, other) for other in tensors) == 1  # type: ignore[attr-defined]

    return [x.clone() if is_lone_slice(x) else x for x in results]


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))

"""Ops that find places in sorted rows, or distinct elements."""

from typing import Any

import numpy as np
from torch import fx

from relayx.errors import Error
from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import selection
from relayx.frontends.common.ops.unique import unique
from relayx.frontends.common.values import Value
from relayx.frontends.pytorch.ops.elementwise import as_comparable
from relayx.frontends.pytorch.ops.indexing import gather
from relayx.frontends.pytorch.ops.registry import cast, rule

#: Up to this many constant boundaries are counted, by ops that fuse with their neighbours.
_MAX_COUNTED = 256


@rule("searchsorted.Tensor searchsorted.Scalar")
def search_sorted(
    rows: Value, x: Any, *, out_int32: bool, right: bool, side: Any, sorter: Value | None, node: fx.Node, dtype: str
) -> Value:
    rows = gather(rows, -1, sorter, sparse_grad=False) if sorter else rows
    rows, x = as_comparable(rows, x, node)
    return cast(_places(rows, x, right or side == "right"), dtype)


@rule("bucketize.Tensor bucketize.Scalar")
def bucketize(x: Any, boundaries: Value, *, out_int32: bool, right: bool, node: fx.Node, dtype: str) -> Value:
    x, boundaries = as_comparable(x, boundaries, node)
    return cast(_places(boundaries, x, right), dtype)


def _places(rows: Value, x: Value, right: bool) -> Value:
    known = rows.array if rows.rank == 1 else None
    if known is None or known.size > _MAX_COUNTED or np.isnan(known).any() or (known[1:] < known[:-1]).any():
        return selection.search_sorted(rows, x, right)
    column = tk.unsqueeze(x, -1)
    above = (column < rows if right else column <= rows).astype("int64")
    return known.size - tk.reduce("Sum", above, [x.rank], keepdims=0)


@rule("_unique2")
def distinct_elements(x: Value, *_: bool) -> list[Value]:
    """Converts `unique`, which always sorts on a CPU."""
    found = unique(x, None, True)
    return [found.values, tk.reshape(found.inverse, tk.extents(x)), found.counts]


@rule("unique_consecutive")
def runs(x: Value, _inverse: bool, _counts: bool, dim: int | None, *, node: fx.Node) -> list[Value]:
    if dim is not None:
        _check_rank(x, node)
    found = unique(x, dim, False, only_runs=True)
    return [found.values, tk.reshape(found.inverse, tk.extents(x)) if dim is None else found.inverse, found.counts]


@rule("unique_dim")
def distinct_slices(x: Value, dim: int, *_: bool, node: fx.Node) -> list[Value]:
    _check_rank(x, node)
    found = unique(x, dim, True)
    return [found.values, found.inverse, found.counts]


def _check_rank(x: Value, node: fx.Node) -> None:
    if node.meta["val"][0].dim() != x.rank:
        raise Error(f"torch.export has traced it with a wrong shape, as it does for dim=-1: write dim={x.rank - 1}")

"""Group primitives into kernels.

A kernel has at most one anchor (a product, a pool, a gather...), and applies the maps that follow to each
vector of its results while that is in registers. A kernel without one is a chain of maps, or of maps and
reductions along rows, such as a softmax or a layer norm. A primitive only ever joins the latest kernel
that it reads, so the kernels stay in an order in which they can run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from relayx.backends.toolkit.tensors import (
    Assemble,
    Contraction,
    Convolution,
    Gather,
    Map,
    Matmul,
    Pool,
    Reduce,
    topological_order,
)
from relayx.backends.toolkit.views import Tensor, View, coalesce, longest_rows
from relayx.graph.dim import Dim, divides, is_static

#: Keeps generated functions to a size that compiles quickly.
MAX_MEMBERS = 96


@dataclass(eq=False)
class Kernel:
    """The primitives that are computed together, in one loop nest."""

    position: int
    size: Dim
    #: The length of the rows that the kernel works along. A chain of maps is free to choose.
    columns: Dim | None
    anchor: Tensor | None = None
    members: list[Tensor] = field(default_factory=list)
    #: The members that other kernels, or the caller, read.
    stored: set[Tensor] = field(default_factory=set)

    @property
    def is_chain(self) -> bool:
        return self.columns is None

    def outside_views(self) -> list[View]:
        inside = set(self.members)
        maps = [member for member in self.members if member is not self.anchor]
        return [view for member in maps for view in member.operands if view.base not in inside]

    def row_length(self) -> Dim:
        """Returns the length of the rows that a chain works along."""
        return longest_rows(self.size, self.outside_views())


def fuse(results: Sequence[Tensor]) -> list[Kernel]:
    """Returns the kernels that compute `results`, in order."""
    kernels: list[Kernel] = []
    home: dict[Tensor, Kernel] = {}
    for tensor in topological_order(results):
        sources = sorted({home[v.base] for v in tensor.operands if v.base in home}, key=lambda item: item.position)
        if sources and _can_join(tensor, sources[-1], home):
            kernel = sources.pop()
        else:
            kernel = _start(tensor, len(kernels))
            kernels.append(kernel)
        if _is_row_reduction(tensor):
            kernel.columns = tensor.operands[0].shape[1]
        for source in sources:
            if isinstance(tensor, Map) and _can_absorb(kernel, source, tensor, home):
                home.update(dict.fromkeys(source.members, kernel))
                kernel.members, source.members = kernel.members + source.members, []
            else:
                source.stored.update(view.base for view in tensor.operands if home.get(view.base) is source)
        kernel.members.append(tensor)
        home[tensor] = kernel
    for tensor in results:
        home[tensor].stored.add(tensor)
    return _with_chains_joined([kernel for kernel in kernels if kernel.members])


def hoist_small_maps(results: Sequence[Tensor]) -> None:
    """Moves up each small map that a larger one reads after a product, so that the larger can join the product.

    Such are the scales and the corrections of a product whose data is quantised at run time.
    """
    tensors = topological_order(results)
    wanted: set[Tensor] = set()
    follows: set[Tensor] = set()
    for tensor in tensors:
        if isinstance(tensor, Contraction):
            follows.add(tensor)
        elif isinstance(tensor, Map) and any(view.is_whole and view.base in follows for view in tensor.operands):
            follows.add(tensor)
            wanted |= {view.base for view in tensor.operands if not all(stride for _, stride in view.flat)}
    hoist(tensors, wanted, lambda tensor: isinstance(tensor, Map) and is_static(tensor.size) and tensor not in follows)


def hoist(tensors: Sequence[Tensor], wanted: Iterable[Tensor], may_move: Callable[[Tensor], bool]) -> None:
    """Has the wanted tensors and all that they need computed as early as can be. `tensors` are in topological order."""
    needed = set(wanted)
    for tensor in reversed(tensors):
        if tensor in needed and may_move(tensor):
            tensor.order = -1, tensor.order[1]
            needed |= {view.base for view in tensor.operands}


def _with_chains_joined(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Fuses chains horizontally.

    Neighbouring chains of one size share a loop, unless that would shorten the rows of both.
    """
    joined: list[Kernel] = []
    for kernel in kernels:
        last = joined[-1] if joined else None
        if last and last.is_chain and kernel.is_chain and last.size == kernel.size:
            both = Kernel(
                last.position, last.size, None, None, last.members + kernel.members, last.stored | kernel.stored
            )
            in_order = all(view.is_whole for view in kernel.outside_views() if view.base in last.stored)
            if (
                in_order
                and len(both.members) <= MAX_MEMBERS
                and both.row_length() in (last.row_length(), kernel.row_length())
            ):
                joined[-1] = both
                continue
        joined.append(kernel)
    return joined


def _is_row_reduction(tensor: Tensor) -> bool:
    return isinstance(tensor, Reduce) and tensor.is_along_rows


def _start(tensor: Tensor, position: int) -> Kernel:
    if isinstance(tensor, Map):
        return Kernel(position, tensor.size, None)
    if _is_row_reduction(tensor):
        return Kernel(position, tensor.operands[0].size, None)
    first = tensor.operands[0].shape
    if isinstance(tensor, Matmul | Convolution):
        columns = tensor.operands[1].shape[-1]
    elif isinstance(tensor, Pool | Gather):
        columns = first[-1]
    else:
        columns = first[1] if isinstance(tensor, Reduce) else 1
    return Kernel(position, tensor.size, columns, tensor)


def _has_rows(view: View, columns: Dim | None) -> bool:
    """Tells whether each row of this length is evenly strided."""
    return columns is None or not view.flat or divides(columns, view.flat[-1][0])


def _can_join(tensor: Tensor, kernel: Kernel, home: dict[Tensor, Kernel]) -> bool:
    if len(kernel.members) >= MAX_MEMBERS or isinstance(kernel.anchor, Assemble):
        return False
    if _is_row_reduction(tensor):
        view = tensor.operands[0]
        columns = view.shape[1]
        fits = kernel.anchor is None and view.is_whole and view.size == kernel.size
        if kernel.is_chain:
            return fits and all(_has_rows(other, columns) for other in kernel.outside_views())
        return fits and kernel.columns == columns
    if not isinstance(tensor, Map):
        return False
    inside = [view for view in tensor.operands if home.get(view.base) is kernel]
    outside = [view for view in tensor.operands if home.get(view.base) is not kernel]
    rows = kernel.size // (kernel.columns or 1)
    has_scalars = kernel.anchor is None and not kernel.is_chain
    if has_scalars and tensor.size == rows:
        return all(view.is_whole for view in inside)
    one_per_row = coalesce([(rows, 1), (kernel.columns or 1, 0)])
    return (
        tensor.size == kernel.size
        and all(
            view.is_whole or (has_scalars and view.base.size == rows and view.flat == one_per_row) for view in inside
        )
        and all(_has_rows(view, kernel.columns) for view in outside)
    )


def _can_absorb(kernel: Kernel, chain: Kernel, reader: Tensor, home: dict[Tensor, Kernel]) -> bool:
    """Tells whether `kernel` can take over a chain.

    A chain of maps that no other kernel has read yet may as well run later, inside its reader.
    """
    return (
        chain.is_chain
        and not chain.stored
        and chain.size == kernel.size == reader.size
        and len(chain.members) + len(kernel.members) < MAX_MEMBERS
        and all(view.is_whole for view in reader.operands if home.get(view.base) is chain)
        and all(_has_rows(view, kernel.columns) for view in chain.outside_views())
    )

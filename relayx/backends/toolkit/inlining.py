"""Compute a chain of maps inside the chain that reads a broadcast, a slice or a transpose of it.

    view(f(x, y))  ==  f(view(x), view(y))

An elementwise graph is then one loop with nothing stored on the way, whatever views lie within it.
"""

from collections.abc import Sequence
from dataclasses import replace

from relayx.backends.toolkit.extents import static_all
from relayx.backends.toolkit.fusion import MAX_MEMBERS, fuse, hoist
from relayx.backends.toolkit.tensors import Contraction, Map, topological_order
from relayx.backends.toolkit.views import Tensor, View, coalesce
from relayx.graph.dim import is_static

#: A mask that takes more maps than this is stored, rather than computed again for each head.
_MAX_MASK_OPS = 20


def inline_chains(results: Sequence[Tensor]) -> None:
    """Inlines chains of maps into the chains that read views of them, in place."""
    chains = [kernel for kernel in fuse(results) if kernel.is_chain]
    maps = {member for kernel in chains for member in kernel.members}
    for kernel in chains:
        copier = _Copier(maps, MAX_MEMBERS - len(kernel.members))
        for member in kernel.members:
            member.operands = tuple(
                view if view.is_whole or not is_static(view.size) else copier.inlined(view) for view in member.operands
            )


def inline_masks(results: Sequence[Tensor]) -> None:
    """Inlines dynamic outer products, such as attention's masks, into the maps that read them broadcast, in place.

    Stored, a mask would take memory in proportion to the square of the sequence's length.
    """
    #: For each map that only expands smaller tensors, the number of maps that it takes.
    costs: dict[Tensor, int] = {}
    #: Those maps, and the copies that are made of them.
    masks: set[Tensor] = set()
    for tensor in topological_order(results):
        if not isinstance(tensor, Map):
            continue
        cost = 1 + sum(costs.get(view.base, 0) for view in tensor.operands)
        expands = all(view.base in costs or _degree(view.base) < _degree(tensor) for view in tensor.operands)
        copier = _Copier(masks, _MAX_MASK_OPS * len(tensor.operands))
        tensor.operands = tuple(view if view.is_whole else copier.inlined(view) for view in tensor.operands)
        if expands and _degree(tensor) > 1 and cost <= _MAX_MASK_OPS and not tensor.is_costly:
            costs[tensor] = cost
            masks.add(tensor)
    _hoist_masks(topological_order(results), masks)


def _hoist_masks(tensors: Sequence[Tensor], masks: set[Tensor]) -> None:
    """Moves the masks that need no product before all products, so that the one which they mask can absorb them."""
    late: set[Tensor] = set()
    for tensor in tensors:
        if isinstance(tensor, Contraction) or any(view.base in late for view in tensor.operands):
            late.add(tensor)
    hoist(tensors, masks, lambda tensor: tensor not in late)


def _degree(tensor: Tensor) -> int:
    """Returns the number of dynamic factors in a tensor's size."""
    return 0 if isinstance(tensor.size, int) else len(tensor.size.factors)


class _Copier:
    """Copies maps through views, up to a budget. It adds the copies to `maps`."""

    def __init__(self, maps: set[Tensor], budget: int) -> None:
        self._maps, self._budget = maps, budget
        self._copies: dict[View, View] = {}

    def inlined(self, view: View) -> View:
        source = view.base
        if view not in self._copies and source in self._maps and isinstance(source, Map) and self._budget > 0:
            operands = [_composed(view, operand) for operand in source.operands]
            if all(operands):
                self._budget -= 1
                copy = replace(source, size=view.size, operands=tuple(self.inlined(item) for item in operands if item))
                copy.order = source.order[0], copy.order[1]
                self._copies[view] = copy.view(view.shape)
                self._maps.add(copy)
        return self._copies.get(view, view)


def _broadcast_alike(view: View, operand: View) -> View | None:
    """Works as `_composed` does, for a dynamic view that is a broadcast of the whole map."""
    read = [factor for factor in view.flat if factor[1]]
    if view.offset != 0 or not replace(view, axes=(tuple(read),)).is_whole:
        return None
    if not (shaped := operand.reshape([extent for extent, _ in read])):
        return None
    axes = iter(shaped.axes)
    return replace(shaped, axes=tuple(next(axes) if stride else ((extent, 0),) for extent, stride in view.flat))


def _composed(view: View, operand: View) -> View | None:
    """Returns the elements of a map's operand that `view` picks from the map's result. None if no strides give them."""
    if not is_static(view.offset, *(size for factor in (*view.flat, *operand.flat) for size in factor)):
        return _broadcast_alike(view, operand)
    digits = [static_all(factor) for factor in reversed(operand.flat)]
    places = [1]
    for radix, _ in digits:
        places.append(places[-1] * radix)
    # The range of each digit of the position in the map's result. None may carry into the next.
    low = [view.offset // place % radix for place, (radix, _) in zip(places, digits, strict=False)]
    high, offset = (
        list(low),
        operand.offset + sum(digit * stride for digit, (_, stride) in zip(low, digits, strict=True)),
    )
    axes = []
    for axis in view.axes:
        factors = []
        for extent, stride in map(static_all, reversed(axis)):
            while stride and extent > 1:
                digit = max(i for i in range(len(digits)) if places[i] <= abs(stride))
                step, rest = divmod(stride, places[digit])
                room = digits[digit][0] // abs(step)
                count = room if extent > room > 1 and extent % room == 0 else extent
                if rest:
                    return None
                (high if step > 0 else low)[digit] += step * (count - 1)
                factors.append((count, step * digits[digit][1]))
                extent, stride = extent // count, stride * count
            factors.append((extent, 0))
        axes.append(coalesce(reversed(factors)))
    is_inside = all(first >= 0 and last < radix for first, last, (radix, _) in zip(low, high, digits, strict=True))
    return View(operand.base, offset, tuple(axes)) if is_inside else None

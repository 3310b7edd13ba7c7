"""Lets a kernel store its result straight into the concatenation or the padding that would copy it.

So a rotary embedding writes its two halves where they lie in the cache, and a convolution its share of the channels.
"""

from collections import Counter
from collections.abc import Sequence

from relayx.backends.cpu.kernels.maps import destinations
from relayx.backends.toolkit import Assemble, Kernel, Tensor, View, estimate, longest_rows, topological_order


def places(kernels: Sequence[Kernel], results: Sequence[Tensor], lanes: int) -> dict[Tensor, View]:
    """Returns, for each tensor that needs no memory of its own, the view of an `Assemble` that has its elements."""
    tensors = topological_order(results)
    readers = Counter([*results, *(view.base for tensor in tensors for view in tensor.operands)])
    home = {tensor: kernel for kernel in kernels for tensor in kernel.stored}
    found: dict[Tensor, View] = {}
    # An outer `Assemble` comes first, since the pieces of an inner one go wherever that goes.
    for tensor in reversed(tensors):
        if not isinstance(tensor, Assemble):
            continue
        for source, destination in zip(tensor.operands, destinations(tensor, found), strict=True):
            order, piece = source.memory_order(), source.base
            is_alone = piece in home and readers[piece] == 1 and source.transpose(order).is_whole
            if is_alone and (place := _fitted(home[piece], destination.transpose(order), lanes)):
                found[piece] = place
                piece.nodes += tensor.nodes
    return found


def _fitted(kernel: Kernel, place: View, lanes: int) -> View | None:
    """Returns the place in a form that the kernel can store to, if there is one.

    An `Assemble` slices its place, so each axis must have one stride. An `Epilogue` stores whole vectors along a row,
    so the rows must be contiguous, and those of a chain must still fill a vector. A kernel along rows has no epilogue.
    """
    if isinstance(kernel.anchor, Assemble):
        shaped = place.reshape(kernel.anchor.shape)
        return shaped if shaped and all(len(axis) < 2 for axis in shaped.axes) else None
    if not kernel.is_chain and not kernel.anchor:
        return None
    columns = kernel.columns or longest_rows(kernel.row_length(), [place])
    table = place.reshape((place.size // columns, columns))
    return place if table and table.stride(1) == 1 and (kernel.columns or estimate(columns) >= lanes) else None

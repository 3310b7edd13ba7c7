"""Finds which dynamic axes of an imported op's result keep a dim of its operands, where Relay's type says only `Any`.

Equal dims let the importer compute each size once, and leave out the reshapes and broadcasts that change nothing.
"""

from collections.abc import Sequence
from typing import Any

from relayx.frontends.common.relay_templates import Template, variables
from relayx.frontends.common.values import Value
from relayx.graph.dim import Dim, Shape, Symbolic, is_nonnegative, is_static


def result_dims(op: str, inputs: Sequence[Value], attrs: dict[str, Any], template: Template, shape: Shape) -> Shape:
    """Returns the `shape` of a plain op's result with the dims that are known."""
    known = None if is_static(*shape) else _known(op, inputs, attrs, template)
    pairs = zip(shape, known or shape, strict=True)
    return tuple(dim if isinstance(dim, Symbolic) and isinstance(own, Symbolic) else own for own, dim in pairs)


def _known(op: str, inputs: Sequence[Value], attrs: dict[str, Any], template: Template) -> Sequence[Dim | None] | None:
    if op in ("Reshape", "Expand") and inputs[1].entries is not None:
        return [dim if is_nonnegative(dim) else None for dim in inputs[1].entries]
    if op == "Range" and inputs[0].array == 0 and inputs[2].array == 1 and inputs[1].entries is not None:
        return [dim if is_nonnegative(dim) else None for dim in inputs[1].entries.flat]
    if op == "Slice":
        return [None if axis in attrs["axes"] else dim for axis, dim in enumerate(inputs[0].shape)]
    if op == "Concat":  # The call fails unless the parts agree along the other axes.
        columns, axis = zip(*(x.shape for x in inputs), strict=True), attrs["axis"] % inputs[0].rank
        return [sum(dims) if index == axis else dims[0] for index, dims in enumerate(columns)]
    if template.inferred is None:
        return None
    originals = {variable: dim for dim, variable in variables(inputs).items()}
    return [*map(originals.get, template.inferred)]

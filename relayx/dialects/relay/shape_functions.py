"""Registers the shape functions that Relay lacks, without which its virtual machine runs no op on a dynamic shape."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import tvm
from tvm import te, tir
from tvm.relay.op import op as registry
from tvm.relay.op._tensor import broadcast_shape_func, elemwise_shape_func

from relayx.graph.ops import TABLE, Kind


def register_missing() -> None:
    for op in TABLE.values():
        if op.kind is Kind.ELEMENTWISE and not op.is_quantised:
            function = broadcast_shape_func if op.arity > 1 else elemwise_shape_func
        elif op.kind is Kind.POOLING and op.name.startswith(("nn.max", "nn.avg")):
            function = _pooled
        else:
            continue
        for name in op.names_in("relay"):
            if not tvm.ir.Op.get(name).get_attr("FShapeFunc"):
                registry.register_shape_func(name, False, function)
    # TVM's own leaves the groups out of the number of channels.
    registry.register_shape_func("nn.conv2d_transpose", False, _transposed, level=11)


def vector(extents: Sequence[Any]) -> Any:
    """Returns the result of a shape function from int64 TIR for each extent. One that is negative becomes 0."""
    zero = tir.IntImm("int64", 0)

    def element(index: Any) -> Any:
        return reduce(lambda rest, axis: tir.Select(index == axis, extents[axis], rest), range(len(extents)), zero)

    return te.compute((len(extents),), lambda index: tir.max(element(index), zero))


def _pooled(attrs: Any, shapes: Any, _ranks: Any) -> list[Any]:
    layout = str(attrs.layout)
    extents = [shapes[0][axis] for axis in range(int(shapes[0].shape[0]))]
    spatial = [letter for letter in "DHW" if letter in layout]
    rank = len(spatial)
    sizes, strides, dilations, padding = (
        [*map(int, values)] * 2 * rank for values in (attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding)
    )
    for axis, letter in enumerate(spatial):
        room = padding[axis] + padding[rank + axis] - (sizes[axis] - 1) * dilations[axis] - 1
        room += strides[axis] - 1 if attrs.ceil_mode else 0
        extents[layout.index(letter)] = (extents[layout.index(letter)] + room) // strides[axis] + 1
    return [vector(extents)]


def _transposed(attrs: Any, shapes: Any, _ranks: Any) -> list[Any]:
    layouts = str(attrs.data_layout), str(attrs.kernel_layout)
    data, kernel = ({letter: shapes[i][axis] for axis, letter in enumerate(layouts[i])} for i in range(2))
    strides, dilations, padding, extras = (
        [*map(int, values)] * 4 for values in (attrs.strides, attrs.dilation, attrs.padding, attrs.output_padding)
    )
    extents = {"N": data["N"], "C": kernel["O"] * int(attrs.groups)}
    for axis, letter in enumerate("HW"):
        reach = (kernel[letter] - 1) * dilations[axis] + 1
        extents[letter] = (data[letter] - 1) * strides[axis] + reach + extras[axis] - padding[axis] - padding[axis + 2]
    return [vector([extents[letter] for letter in str(attrs.out_layout) or layouts[0]])]

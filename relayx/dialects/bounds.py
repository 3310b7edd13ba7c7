"""A bounds check for the `take`s that TVM compiles itself. Its "fast" mode would read stray memory."""

import math
from typing import Any

from tvm import te

from relayx import compat
from relayx.compat import tir

OUT_OF_RANGE = "an index is out of range; check the indices passed in"


def checked(indices: Any, extent: Any, message: str = OUT_OF_RANGE) -> Any:
    """A copy of the TE tensor `indices`, whose computation fails unless all are below the scalar tensor `extent`."""

    def body(inputs: list[Any], outputs: list[Any]) -> Any:
        position = tir.Var("position", "int64")
        shape = [size.astype("int64") for size in inputs[0].shape]
        place = [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
        index = tir.BufferLoad(inputs[0], place)
        is_inside = tir.all(index.astype("int64") >= 0, index.astype("int64") < tir.BufferLoad(inputs[1], []))
        steps = [compat.check(is_inside, message), tir.BufferStore(outputs[0], index, place)]
        count = math.prod(shape, start=tir.IntImm("int64", 1))
        return tir.For(position, tir.IntImm("int64", 0), count, tir.ForKind.SERIAL, tir.SeqStmt(steps))

    def buffer(tensor: Any) -> Any:
        return compat.parameter_buffer("indices", tensor.shape, str(tensor.dtype))

    buffers = {"in_buffers": [buffer(indices), buffer(extent)], "out_buffers": [buffer(indices)]}
    return te.extern([indices.shape], [indices, extent], body, name="checked", dtype=str(indices.dtype), **buffers)

"""A converter's result on placeholder variables. The ops of a model that are alike, as its layers' are, share one."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tvm
from tvm import relay

from relayx.compat import tvm_api
from relayx.dialects.relay import extents, reader
from relayx.frontends.common.values import NeedsShapes, Value
from relayx.graph import formulas
from relayx.graph.dim import Dim, Symbolic

#: The build turns these into something else.
_NEVER_KERNELS = ("shape_of", "nn.batch_norm", "nn.layer_norm", "qnn.quantize", "qnn.dequantize")
#: Converters read the values only of operands that hold sizes, and a larger constant holds weights.
_MAX_READ_ELEMENTS = 64


class Template:
    """An expression of one variable for each of `inputs`, and its type."""

    def __init__(self, result: relay.Expr, placeholders: Sequence[relay.Var], inputs: Sequence[Value]) -> None:
        self.result, self.placeholders = result, placeholders
        kind = relay.transform.InferTypeLocal(result)
        if not all(x.is_static for x in inputs):
            relay.analysis.post_order_visit(result, _check_has_shape_function)
        self.dtype = str(kind.dtype)
        #: Each extent is an int, or None if it is dynamic.
        self.shape = [n.value if isinstance(n, tvm.tir.IntImm) else None for n in tvm_api.items(kind.shape)]
        self._operands = _described(inputs)

    @cached_property
    def inferred(self) -> Sequence[Dim] | None:
        """The result's shape in the `variables` of the inputs, if it is one op and the view has a rule for that."""
        call = self.result
        if not isinstance(call, relay.Call) or any(isinstance(item, relay.Call) for item in call.args):
            return None
        graph = reader.read(relay.Function(list(self.placeholders), call))
        for node, (shape, dtype) in zip(graph.inputs, self._operands, strict=True):
            extents.show(node, extents.type_of(shape, dtype))
        for node in graph.nodes:
            extents.infer(node)
        return graph.result.dims if graph.result.type.is_named else None


def variables(inputs: Sequence[Value]) -> dict[Dim, Dim]:
    """Returns a variable for each dynamic dim of an op's inputs, which depends only on where the dim first appears."""
    dims = dict.fromkeys(dim for x in inputs for dim in x.shape if isinstance(dim, Symbolic))
    return {dim: formulas.variable(f"dim {number}") for number, dim in enumerate(dims)}


def key_of(op: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Hashable | None:
    """Returns all that a converter can tell of a plain op, or None if its attributes cannot be compared."""
    if not _is_plain(list(attrs.values())):
        return None
    return op, repr(attrs), _described(inputs), *map(_contents, inputs)


def _described(inputs: Sequence[Value]) -> tuple[tuple[tuple[Dim, ...], str], ...]:
    names = variables(inputs)
    return tuple((tuple(names.get(dim, dim) for dim in x.shape), x.dtype) for x in inputs)


def _contents(x: Value) -> Hashable:
    if x.array is not None:
        return x.array.tobytes() if x.array.size <= _MAX_READ_ELEMENTS else None
    return None if x.entries is None else tuple(n if isinstance(n, int) else None for n in x.entries.flat)


def _is_plain(value: Any) -> bool:
    """Returns whether `repr` tells a value from every other."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _check_has_shape_function(expr: relay.Expr) -> None:
    """Refuses an op without a shape function, which the VM needs to run it on dynamic dimensions."""
    if isinstance(expr, tvm.ir.Op) and expr.name not in _NEVER_KERNELS and not expr.get_attr("FShapeFunc"):
        raise NeedsShapes

"""Drives the converters of Relay's ONNX importer, and replaces those that fold, guess or fail.

They infer and fold the whole expression that they are given. So each gets placeholder variables, and the
real operands are put in afterwards: an import is linear in the size of the graph.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.relay.frontend import onnx as stock

from relayx.dialects.relay import signatures
from relayx.errors import Error
from relayx.frontends.common.extensions.loosening import loosen
from relayx.frontends.common.folding import BROADCASTING
from relayx.frontends.common.inputs import Input
from relayx.frontends.common.relay_dims import result_dims
from relayx.frontends.common.relay_stages import carried, staged
from relayx.frontends.common.relay_templates import Template, key_of
from relayx.frontends.common.stock import STOCK
from relayx.frontends.common.to_qnn import QNN_OPS
from relayx.frontends.common.toolkit import (
    broadcast_extent,
    broadcast_to,
    extent,
    extents,
    product,
    reshape,
    squeeze,
    transpose,
)
from relayx.frontends.common.values import (
    Branch,
    Function,
    Importer,
    MakeCall,
    NeedsShapes,
    TransposedConstant,
    Value,
    WidenedConstant,
    emit,
)
from relayx.graph.dim import Shape, is_static, unnamed
from relayx.graph.ops import BY_ONNX_NAME


class RelayImporter(Importer):
    def __init__(self) -> None:
        # The steps of an unrolled loop share one transposed copy of a weight.
        self.transposed = functools.cache(lambda matrix: transpose(matrix, [1, 0]))
        self._declared: dict[str, tuple[int | str | None, ...]] = {}
        self._named: dict[Any, Any] = {}
        #: The dims of each dynamic expression.
        self._shapes: dict[Any, Shape] = {}
        #: The `stop_fusion` of each static expression that a dynamic op reads.
        self._shields: dict[Any, Any] = {}
        self._templates: dict[Hashable, Template] = {}

    def variable(self, declared: Input) -> Value:
        shape, self._declared[declared.name] = _dims(declared, self._named), declared.shape or ()
        return self._value(shape, str(declared.dtype), variable_of(declared.name, shape, str(declared.dtype)))

    def _value(self, shape: Shape, dtype: str, expr: relay.Expr) -> Value:
        if not is_static(*shape):
            self._shapes[expr] = shape
        return Value(shape, dtype, expr)

    def convert(self, op: str, inputs: list[Value], attrs: dict[str, Any]) -> Value:
        if op == "MatMul":
            a, b = inputs
            # `dense` packs its second operand, and does so wrongly if that is dynamic.
            return _dense(a, self.transposed(b)) if b.rank == 2 and b.is_static else _batch_matmul(a, b)
        if op == "Gather" and inputs[1].rank == 0 and inputs[1].array is None and not inputs[0].is_static:
            # The VM cannot size a dynamic result from a scalar.
            return squeeze(emit(op, inputs[0], reshape(inputs[1], [1]), **attrs), attrs["axis"])
        if op == "ConvNHWC" and attrs["groups"] == inputs[0].shape[3] > 1:
            inputs = [inputs[0], reshape(inputs[1], [*inputs[1].shape[:2], attrs["groups"], -1])]
        key = key_of(op, inputs, attrs)
        template = self._templates.get(key) or self._template(op, inputs, attrs)
        if key is not None:
            self._templates[key] = template
        value = self._spliced(op, template, inputs)
        return self._value(result_dims(op, inputs, attrs, template, value.shape), value.dtype, value.expr)

    def _template(self, op: str, inputs: Sequence[Value], attrs: dict[str, Any]) -> Template:
        placeholders = [replace(x, expr=variable_of("x", x.shape, x.dtype)) for x in inputs]
        variables = [x.expr for x in placeholders]
        if op in _REPLACED:
            result = _REPLACED[op](*placeholders, **attrs)
        elif op not in STOCK:
            result = relay.Call(tvm.ir.Op.get(BY_ONNX_NAME[op].native_names[0]), variables)
        else:
            operands = stock.onnx_input(variables)
            result = _converters(STOCK[op])[op](operands, {**attrs, "tvm_custom": {"name": self.layer}}, {})
        if isinstance(result, relay.expr.TupleWrapper):
            result = result.astuple().fields[0]
        return Template(result, variables, inputs)

    def _spliced(self, op: str, template: Template, inputs: Sequence[Value]) -> Value:
        """Returns a converter's result with the real operands in place of its placeholder variables."""
        actual = [self._shielded(x, op) if None in template.shape else expr_of(x) for x in inputs]
        splice = Splice(dict(zip(template.placeholders, actual, strict=True)), self._span())
        shape = tuple(unnamed() if size is None else size for size in template.shape)
        return Value(shape, template.dtype, splice.visit(template.result))

    def bind_call(self, call: MakeCall, inputs: Sequence[Value], types: Sequence[tuple[Any, str]]) -> list[Value]:
        whole = call([*map(expr_of, inputs)], span := self._span())
        fields = [relay.TupleGetItem(whole, i, span) for i in range(len(types))] if types[1:] else [whole]
        return [self._value(tuple(shape), dtype, field) for (shape, dtype), field in zip(types, fields, strict=True)]

    def bind_size(self, size: Value) -> Value:
        shape, dim = carried(size.expr, self._span()), unnamed()
        self._shapes[shape.args[0]] = (dim,)
        return Value(size.shape, size.dtype, shape, entries=np.array([dim], object))

    def split(self, x: Value, indices: list[int], axis: int) -> list[Value]:
        call, span = relay.split(expr_of(x), indices, axis).astuple(), self._span()
        whole = relay.Call(call.op, call.args, call.attrs, span=span)
        return [
            Value((*x.shape[:axis], int(size), *x.shape[axis + 1 :]), x.dtype, relay.TupleGetItem(whole, index, span))
            for index, size in enumerate(np.diff([0, *indices, x.shape[axis]]))
        ]

    def branch(self, condition: Value, then: Branch, otherwise: Branch) -> list[Value]:
        first, second = [*then()], [*otherwise()]
        for index, (a, b) in enumerate(zip(first, second, strict=True)):
            if str(a) != str(b):
                shape = tuple(m if m == n else unnamed() for m, n in zip(a.shape, b.shape, strict=True))
                first[index], second[index] = loosened(a, shape), loosened(b, shape)
        choice = relay.If(expr_of(condition), _pack(first), _pack(second), self._span())
        fields = [relay.TupleGetItem(choice, i, self._span()) for i in range(len(first))] if first[1:] else [choice]
        # A dynamic extent of one branch says nothing of the other's.
        shapes = [tuple(size if isinstance(size, int) else unnamed() for size in x.shape) for x in first]
        return [Value(shape, x.dtype, field) for x, shape, field in zip(first, shapes, fields, strict=True)]

    def define(self, function: Function, body: Callable[..., list[Value]]) -> None:
        function.handle, dims = relay.GlobalVar(function.name), dict[Any, Any]()
        shapes = [_dims(kind, dims) for kind in function.params]
        params = [
            Value(shape, str(kind.dtype), variable_of(kind.name, shape, str(kind.dtype)))
            for kind, shape in zip(function.params, shapes, strict=True)
        ]
        with self.nested():
            pairs = zip(body(*params), function.results, strict=True)
            results = [loosened(x, _dims(kind, dims)) for x, kind in pairs]
        kinds = [variable_of("", _dims(kind, dims), str(kind.dtype)).type_annotation for kind in function.results]
        result_type = relay.TupleType(kinds) if kinds[1:] else kinds[0]
        self.functions[function.handle] = relay.Function([x.expr for x in params], _pack(results), result_type)

    def call(self, function: Function, arguments: Sequence[Value]) -> list[Value]:
        pairs = list(zip(function.params, arguments, strict=True))
        dims = {name: dim for kind, x in pairs for name, dim in zip(kind.shape or (), x.shape, strict=True) if name}
        dims = {name: dim for name, dim in dims.items() if not isinstance(dim, int)}
        return self.bind_call(
            lambda operands, span: relay.Call(function.handle, operands, span=span),
            [loosened(x, _dims(kind, dims)) for kind, x in pairs],
            [(_dims(kind, dims), str(kind.dtype)) for kind in function.results],
        )

    def module(self, params: list[Value], outputs: list[Value]) -> tvm.IRModule:
        main = relay.Function([param.expr for param in params], _pack(outputs))
        if dynamic := [param.expr.name_hint for param in params if not param.is_static]:
            main = signatures.with_record(main, signatures.named([(name, self._declared[name]) for name in dynamic]))
        module = relay.transform.InferType()(tvm.IRModule({"main": main, **self.functions}))
        if (in_stages := staged(module, main, self._shapes)) is not None:
            module = in_stages
            if not dynamic:  # The record says that the model has dynamic shapes, although its inputs have none.
                module["main"] = signatures.with_record(module["main"], [])
        return self.with_rounding(module)

    def _shielded(self, x: Value, op: str) -> relay.Expr:
        """Returns an operand for an op with a dynamic result. The VM cannot size that from a scalar, even fused."""
        if x.array is not None or not x.is_static or op == "Range":
            return expr_of(x)
        if x.rank == 0 and op not in BROADCASTING:
            raise NeedsShapes
        if x.expr not in self._shields:
            operand = relay.var("x")
            apart = relay.annotation.stop_fusion(operand if x.rank else relay.reshape(operand, [1]))
            self._shields[x.expr] = Splice({operand: x.expr}, self._span()).visit(apart)
        return self._shields[x.expr]

    def _span(self) -> tvm.ir.Span:
        return tvm.ir.Span(tvm.ir.SourceName(self.layer), 0, 0, 0, 0)


class Splice(relay.ExprMutator):
    """Rebuilds a converter's result on the real operands, with a span on each call."""

    def __init__(self, operands: dict[relay.Var, relay.Expr], span: tvm.ir.Span) -> None:
        super().__init__()
        self.memo_map.update(operands)
        self.span = span

    def visit_call(self, call: relay.Call) -> relay.Call:
        return relay.Call(call.op, [self.visit(arg) for arg in call.args], call.attrs, span=self.span)


def variable_of(name: str, shape: Shape, dtype: str) -> relay.Var:
    return relay.var(name, shape=[size if isinstance(size, int) else relay.Any() for size in shape], dtype=dtype)


def _dims(kind: Input, named: dict[Any, Any]) -> Shape:
    """Returns the shape of a declared tensor. A name that has no dim yet gets one."""
    return tuple(
        n if isinstance(n, int) else named.setdefault(n, unnamed()) if n else unnamed() for n in kind.shape or ()
    )


def loosened(x: Value, shape: Shape) -> Value:
    """Returns x with a type that is dynamic wherever `shape` is."""
    axes = [axis for axis, size in enumerate(shape) if isinstance(x.shape[axis], int) and not isinstance(size, int)]
    if not axes:
        return x
    [copy] = loosen(x.astype("uint8") if x.dtype == "bool" else x, dynamic_axes=sum(1 << axis for axis in axes))
    return Value(shape, copy.dtype, copy.expr).astype(x.dtype)


@functools.cache
def _converters(opset: int) -> dict[str, Callable[..., Any]]:
    return stock._get_convert_map(opset)


def expr_of(value: Value) -> relay.Expr:
    if value.expr is None and isinstance(value, TransposedConstant):
        value.expr = relay.transpose(expr_of(value.matrix), [1, 0])
    elif value.expr is None and isinstance(value, WidenedConstant):
        value.expr = relay.cast(relay.Constant(tvm.nd.array(np.asarray(value.array, value.stored))), "float32")
    elif value.expr is None:
        value.expr = relay.Constant(tvm.nd.array(value.array))
    return value.expr


def _pack(values: list[Value]) -> relay.Expr:
    return expr_of(values[0]) if len(values) == 1 else relay.Tuple([expr_of(value) for value in values])


def _dense(a: Value, weight: Value) -> Value:
    """Multiplies by a transposed matrix, as `nn.dense` does. The other operand is flattened to a matrix for it."""
    if a.rank == 2:
        return emit("Dense", a, weight)
    *rows, _ = extents(a)
    result = emit("Dense", reshape(a, [product(rows), extent(weight, 1)]), weight)
    return reshape(result, [*rows, extent(weight, 0)])


def _batch_matmul(a: Value, b: Value) -> Value:
    """Multiplies with `nn.batch_matmul`, which has one batch axis and takes its second operand transposed."""
    rows, depth, columns = extent(a, -2), extent(b, -2), extent(b, -1)
    rank = max(a.rank, b.rank)
    left, right = ([1] * (rank - x.rank) + extents(x)[:-2] for x in (a, b))
    batch = [broadcast_extent(*pair) for pair in zip(left, right, strict=True)]
    a = reshape(broadcast_to(a, [*batch, rows, extent(a, -1)]), [product(batch), rows, depth])
    b = reshape(broadcast_to(b, [*batch, depth, columns]), [product(batch), depth, columns])
    return reshape(emit("BatchMatMul", a, transpose(b, [0, 2, 1])), [*batch, rows, columns])


def _with_known_sizes(result: relay.Expr, shape: Value) -> relay.Expr:
    """Gives the known dimensions back to the result of an op that takes its shape at run time."""
    if shape.entries is None:
        raise Error("its shape is computed from data: export the model with a constant shape here")
    return relay.reshape(result, [size if isinstance(size, int) and size > 0 else 0 for size in shape.entries])


def _reshape(x: Value, shape: Value) -> relay.Expr:
    if shape.array is not None:
        return relay.reshape(x.expr, shape.array.tolist(), allowzero=0 in shape.array)
    return _with_known_sizes(relay.reshape(x.expr, shape.expr, allowzero=True), shape)


def _expand(x: Value, shape: Value) -> relay.Expr:
    if shape.array is not None:
        return relay.broadcast_to(x.expr, shape.array.tolist())
    return _with_known_sizes(relay.broadcast_to(x.expr, shape.expr), shape)


def _slice(x: Value, starts: Value, ends: Value, axes: list[int], steps: list[int]) -> relay.Expr:
    """Slices x. Relay's own slice mishandles dynamic axes and bounds, so those are cut by taking a range."""
    if starts.array is not None and ends.array is not None and all(isinstance(x.shape[a], int) for a in axes):
        return relay.strided_slice(x.expr, starts.array.tolist(), ends.array.tolist(), steps, axes)
    result, zero = x.expr, relay.const(0, "int64")
    for position, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        size = relay.take(relay.shape_of(x.expr, "int64"), relay.const(axis))
        bounds = [relay.take(bound.expr, relay.const(position)) for bound in (starts, ends)]
        start, end = (relay.minimum(relay.maximum(relay.where(b < zero, b + size, b), zero), size) for b in bounds)
        indices = relay.arange(start, relay.maximum(start, end), relay.const(step, "int64"), "int64")
        result = relay.take(result, indices, axis, mode="fast")
    return result


def _pad(x: Value, widths: list[tuple[int, int]], fill: Any) -> relay.Expr:
    return relay.nn.pad(x.expr, widths, relay.const(np.asarray(fill, x.dtype), x.dtype))


def _resize(x: Value, size: list[int], method: str, coordinates: str) -> relay.Expr:
    return relay.image.resize2d(
        x.expr, size, method=method, coordinate_transformation_mode=coordinates, rounding_method="floor"
    )


def _convolve_channels_last(x: Value, weight: Value, groups: int, **window: Any) -> relay.Expr:
    """Convolves in NHWC. Depthwise weights are (height, width, channels, multiplier); any others are HWIO."""
    is_depthwise = groups == x.shape[3] > 1
    return relay.nn.conv2d(
        x.expr,
        weight.expr,
        groups=groups,
        channels=weight.shape[3] * (groups if is_depthwise else 1),
        kernel_size=weight.shape[:2],
        data_layout="NHWC",
        kernel_layout="HWOI" if is_depthwise else "HWIO",
        **window,
    )


def _abs(x: Value) -> relay.Expr:
    """Computes the absolute value, on dynamic shapes without `abs`, which has no shape function."""
    zero = relay.const(0, x.dtype)
    return relay.abs(x.expr) if x.is_static else relay.where(x.expr > zero, x.expr, zero - x.expr)


def _erf(x: Value) -> relay.Expr:
    """Computes erf. Only its rational approximation, which is as good in float32, has a shape function."""
    return relay.erf(x.expr) if x.is_static or x.dtype != "float32" else relay.Call(tvm.ir.Op.get("fast_erf"), [x.expr])


_REPLACED: dict[str, Callable[..., relay.Expr]] = {
    **QNN_OPS,
    "Abs": _abs,
    "Erf": _erf,
    "IsNaN": lambda x: relay.isnan(x.expr),
    "Native": lambda *inputs, build: build([x.expr for x in inputs]),
    "ConvNHWC": _convolve_channels_last,
    "MaxPoolNHWC": lambda x, **window: relay.nn.max_pool2d(x.expr, layout="NHWC", **window),
    "AveragePoolNHWC": lambda x, **window: relay.nn.avg_pool2d(x.expr, layout="NHWC", **window),
    "Shape": lambda x: relay.shape_of(x.expr, "int64"),
    "Cast": lambda x, dtype: relay.cast(x.expr, dtype),
    "Reshape": _reshape,
    "Expand": _expand,
    "Slice": _slice,
    "Pad": _pad,
    "Resize": _resize,
    "Range": lambda start, end, step: relay.arange(start.expr, end.expr, step.expr, start.dtype),
    "Gather": lambda x, indices, axis: relay.take(x.expr, indices.expr, axis, mode="fast"),
    "Clip": lambda x, low, high: relay.clip(x.expr, low, high),
    "CumSum": lambda x, axis: relay.cumsum(x.expr, axis),
    "ArgSort": lambda x, axis, ascending: relay.argsort(x.expr, axis, ascending, "int64"),
    "ArgTop": lambda x, count, axis, ascending: relay.topk(x.expr, count, axis, "indices", ascending, "int64"),
    "BiasAdd": lambda x, bias, axis: relay.nn.bias_add(x.expr, bias.expr, axis),
    "LeakyRelu": lambda x, alpha: relay.nn.leaky_relu(x.expr, alpha),
    "PRelu": lambda x, slope, axis: relay.nn.prelu(x.expr, slope.expr, axis),
    "GlobalPool": lambda x, name, layout: getattr(relay.nn, name.removeprefix("nn."))(x.expr, layout),
    "Dense": lambda x, weight: relay.nn.dense(x.expr, weight.expr),
    "BatchMatMul": lambda a, b: relay.nn.batch_matmul(a.expr, b.expr),
    "LayerNormalization": lambda x, scale, bias, epsilon: relay.nn.layer_norm(
        x.expr, scale.expr, bias.expr, epsilon=epsilon
    ),
}

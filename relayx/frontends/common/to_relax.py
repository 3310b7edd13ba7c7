"""Drives the converters of Relax's ONNX importer, and replaces those that emit TIR, guess or fail.

The block builder's `function` and `dataflow` scopes share one stack between threads, so bindings are
collected here, where each call also gets its span.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend as stock

from relayx.compat.tvm_api import structural_equal
from relayx.dialects.relax.builder import with_type
from relayx.frontends.common import symbolic
from relayx.frontends.common.folding import BROADCASTING
from relayx.frontends.common.inputs import Input
from relayx.frontends.common.ops.quantized import Quantization
from relayx.frontends.common.relax_broadcasts import Broadcasts
from relayx.frontends.common.stock import STOCK
from relayx.frontends.common.values import (
    Branch,
    Function,
    Importer,
    MakeCall,
    NeedsShapes,
    TransposedConstant,
    Value,
    WidenedConstant,
    constant,
)
from relayx.graph.dim import Dim, Shape, Symbolic, are_alike, from_tir, maximum, product, to_tir
from relayx.graph.ops import BY_ONNX_NAME

_MAX_TERMS = 8  # variables and numbers in a size
_CONVERTERS = stock._get_convert_map()
_STOCK = {**STOCK, "Erf": 18, "MatMul": 18, "LayerNormalization": 18}


class RelaxImporter(Importer):
    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        self.bindings: list[relax.Binding] = []
        self.dimensions: dict[str, Dim] = {}
        self.broadcasts = Broadcasts()

    def variable(self, declared: Input) -> Value:
        shape = tuple(size if isinstance(size, int) else self._dimension(size) for size in declared.shape or ())
        param = relax.Var(declared.name, relax.TensorType(_shape(shape), declared.dtype))
        self.builder.begin_scope([param])  # tells the builder that its dimensions are not negative
        return Value(shape, str(declared.dtype), param)

    def convert(self, op: str, inputs: list[Value], attrs: dict[str, Any]) -> Value:
        inputs = self.broadcasts.operands(op, inputs)
        with self._recording():
            if op == "Reshape":
                return self._reshaped(inputs[0], _sizes(inputs[1]))
            if not all(x.is_static for x in inputs):
                inputs = self._agreeing(op, inputs, attrs)
            operands = stock.onnx_input(map(expr_of, inputs))
            if op == "Native":
                result = attrs["build"](list(operands), self.builder)
            elif op in _REPLACED:
                result = _REPLACED[op](*inputs, **attrs)
            elif op not in _STOCK:
                result = relax.Call(tvm.ir.Op.get(f"relax.{BY_ONNX_NAME[op].native_names[0]}"), list(operands))
            else:
                converter = _CONVERTERS[op].get_converter(_STOCK[op])
                attrs = {**attrs, "tvm_custom": {"name": self.layer}}
                result = converter(self.builder, operands, attrs, [{}, {}])
            value = value_of(self.builder.emit(result[0] if isinstance(result, relax.Tuple) else result))
            return self._with_short_sizes(value) if op in ("Slice", "Range") else value

    def bind_call(self, call: MakeCall, inputs: Sequence[Value], types: Sequence[tuple[Any, str]]) -> list[Value]:
        with self._recording():
            whole = self.builder.emit(call([*map(expr_of, inputs)], self._span()))
            fields = [self.builder.emit(relax.TupleGetItem(whole, i)) for i in range(len(types)) if types[1:]]
            return [value_of(field) for field in fields or [whole]]

    def bind_size(self, size: Value) -> Value:
        dim = self._data_dimension()
        with self._recording():
            shape = relax.call_pure_packed("vm.builtin.tensor_to_shape", size.expr, ty_args=relax.ShapeType(ndim=1))
            self.builder.match_cast(self.builder.emit(shape), relax.ShapeType(_exprs([dim])))
        return Value(size.shape, size.dtype, size.expr, entries=np.array([dim], object))

    def split(self, x: Value, indices: list[int], axis: int) -> list[Value]:
        with self._recording():
            whole = self.builder.emit(relax.op.split(expr_of(x), indices, axis))
            return [value_of(self.builder.emit(relax.TupleGetItem(whole, i))) for i in range(len(indices) + 1)]

    def branch(self, condition: Value, then: Branch, otherwise: Branch) -> list[Value]:
        (first, shapes), (second, others) = self._scoped(then), self._scoped(otherwise)
        with self._recording():
            var = self.builder.emit(relax.If(expr_of(condition), first, second, self._span()))
            fields = [self.builder.emit(relax.TupleGetItem(var, i)) for i in range(len(shapes)) if shapes[1:]] or [var]
            return [self._named(*row) for row in zip(fields, shapes, others, strict=True)]

    def _named(self, var: relax.Var, *shapes: Shape) -> Value:
        """Returns a tensor that has one of these shapes, with a new dim wherever they differ."""
        if isinstance(var.ty.shape, relax.ShapeExpr):
            return value_of(var)
        shape = [sizes[0] if len(set(sizes)) == 1 else self._data_dimension() for sizes in zip(*shapes, strict=True)]
        return value_of(self.builder.match_cast(var, relax.TensorType(_shape(shape), var.ty.dtype)))

    def define(self, function: Function, body: Callable[..., list[Value]]) -> None:
        outer, self.dimensions = self.dimensions, {}
        params = [self.variable(kind) for kind in function.params]
        self.dimensions = {**outer, **{f"{function.name} {name}": dim for name, dim in self.dimensions.items()}}

        def declare() -> None:
            kind = relax.FuncType([x.expr.ty for x in params], _result_type(function.results))
            function.handle = with_type(relax.GlobalVar(function.name), kind)

        declare()
        with self.nested():
            block, _ = self._scoped(lambda: body(*params))
        made = relax.Function([x.expr for x in params], self.builder.normalize(block), _result_type(function.results))
        if not structural_equal(function.handle.ty.ret, _result_type(function.results)):
            declare()
        self.functions[function.handle] = relax.analysis.remove_all_unused(made)

    def call(self, function: Function, arguments: Sequence[Value]) -> list[Value]:
        pairs = zip(function.params, arguments, strict=True)
        dims = {name: dim for kind, x in pairs for name, dim in zip(kind.shape or (), x.shape, strict=True) if name}
        with self._recording():
            whole, results = self.builder.emit(relax.Call(function.handle, [*map(expr_of, arguments)])), []
            for index, kind in enumerate(function.results):
                field = self.builder.emit(relax.TupleGetItem(whole, index)) if function.results[1:] else whole
                sizes = kind.shape or ()
                shape = tuple(n if isinstance(n, int) else dims[n] if n else self._data_dimension() for n in sizes)
                results.append(self._named(field, shape))
            return results

    def module(self, params: list[Value], outputs: list[Value]) -> tvm.IRModule:
        body = self.builder.normalize(self._body(outputs))
        main = relax.Function([param.expr for param in params], body).with_attr("global_symbol", "main")
        module = tvm.IRModule({"main": relax.analysis.remove_all_unused(main), **self.functions})
        return self.with_rounding(relax.transform.ConvertToDataflow(min_size=1)(module))

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Collects the bindings that are emitted meanwhile."""
        self.builder._begin_binding_block()
        try:
            yield
        finally:
            self.bindings.extend(map(self._with_span, self.builder._end_block().bindings))

    def _agreeing(self, op: str, inputs: list[Value], attrs: dict[str, Any]) -> list[Value]:
        """Returns the inputs, checked to agree in size wherever Relax would have to broadcast a dynamic dimension."""
        shapes = [list(x.shape) for x in inputs]
        if op == "Expand":
            target = _sizes(inputs[1])
            for axis in range(-inputs[0].rank, 0):
                shapes[0][axis], target[axis] = _expansion(shapes[0][axis], target[axis])
            inputs = [inputs[0], Value(inputs[1].shape, "int64", expr_of(inputs[1]), entries=np.array(target, object))]
        elif op == "MatMul":
            _unify(shapes, 2)
            shapes[0][-1] = shapes[1][-2] = min(shapes[0][-1], shapes[1][-2], key=_complexity)
        elif op == "Concat":
            for axis in (axis for axis in range(inputs[0].rank) if axis != attrs["axis"]):
                simplest = min((shape[axis] for shape in shapes), key=_complexity)
                for shape in (shape for shape in shapes if not isinstance(shape[axis], int)):
                    shape[axis] = simplest
        elif op in BROADCASTING:
            _unify(shapes, 0)
        return [self._matched(x, shape) for x, shape in zip(inputs, shapes, strict=True)]

    def _reshaped(self, x: Value, sizes: list[Dim]) -> Value:
        """Reshapes x. Where the two counts of elements may differ, they are compared at the call."""
        given = [size for size in sizes if size != -1]
        if len(given) < len(sizes):
            rest = symbolic.count_ratio(x.shape, given)
            if rest is None:
                rest = symbolic.simplified(product(x.shape) // maximum(product(given), 1))
            sizes = [rest if size == -1 else size for size in sizes]
        if not symbolic.have_same_count(x.shape, sizes):
            flat = self.builder.emit(relax.op.reshape(expr_of(x), _shape([product(x.shape)])))
            x = self._matched(value_of(flat), [product(sizes)])
        return value_of(self.builder.emit(relax.op.reshape(expr_of(x), _shape(sizes))))

    def _with_short_sizes(self, x: Value) -> Value:
        """Binds each long size to a new variable.

        A slice's size repeats that of its operand several times, so nested slices would stall TVM's simplifier.
        """

        def variable(size: Dim) -> Dim:
            return self._data_dimension() if self.broadcasts.is_from_data(size) else self._dimension(None)

        return self._matched(x, [variable(n) if symbolic.count_terms(n) > _MAX_TERMS else n for n in x.shape])

    def _matched(self, x: Value, shape: list[Dim]) -> Value:
        if all(are_alike(own, size) for own, size in zip(x.shape, shape, strict=True)):
            return x
        # Told at once that n is min(n, 512), TVM's passes substitute for ever: forget the shape first.
        unshaped = self.builder.match_cast(expr_of(x), relax.TensorType(ndim=x.rank, dtype=x.dtype))
        return value_of(self.builder.match_cast(unshaped, relax.TensorType(_shape(shape), x.dtype)))

    def _dimension(self, name: str | None) -> Dim:
        name = name or f"unnamed{len(self.dimensions)}"
        return self.dimensions.setdefault(name, from_tir(tirx.Var(name, "int64")))

    def _data_dimension(self) -> Dim:
        return self.broadcasts.add(self._dimension(None))

    def _scoped(self, branch: Branch) -> tuple[relax.SeqExpr, list[Shape]]:
        """Returns the body of a branch, and the shapes of its results."""
        outer, self.bindings = self.bindings, []
        try:
            results = branch()
            return self._body(results), [x.shape for x in results]
        finally:
            self.bindings = outer

    def _body(self, outputs: list[Value]) -> relax.SeqExpr:
        result = expr_of(outputs[0]) if len(outputs) == 1 else relax.Tuple([expr_of(value) for value in outputs])
        return relax.SeqExpr([relax.BindingBlock(self.bindings)], result)

    def _with_span(self, binding: relax.Binding) -> relax.Binding:
        call = binding.value
        if not isinstance(binding, relax.VarBinding) or not isinstance(call, relax.Call):
            return binding
        return relax.VarBinding(
            binding.var, relax.Call(call.op, call.args, call.attrs, call.ty_args, self._span(), call.ty)
        )

    def _span(self) -> tvm.ir.Span:
        return tvm.ir.Span(tvm.ir.SourceName(self.layer), 0, 0, 0, 0)


def expr_of(value: Value) -> relax.Expr:
    if value.expr is None and 0 in value.shape:  # the VM cannot hold an empty constant
        value.expr = relax.op.zeros(_shape(value.shape), value.dtype)
    elif value.expr is None and isinstance(value, TransposedConstant):
        value.expr = relax.op.permute_dims(expr_of(value.matrix), [1, 0])
    elif value.expr is None and isinstance(value, WidenedConstant):
        value.expr = relax.op.astype(relax.const(tvm.runtime.tensor(np.asarray(value.array, value.stored))), "float32")
    elif value.expr is None:
        value.expr = relax.const(tvm.runtime.tensor(value.array))
    return value.expr


def value_of(var: relax.Var) -> Value:
    if not isinstance(var.ty.shape, relax.ShapeExpr):
        raise NeedsShapes
    shape = tuple(map(from_tir, var.ty.shape.values))
    return Value(shape, str(var.ty.dtype.dtype), var)


def _result_type(kinds: list[Input]) -> Any:
    """Returns a type that names no dims, which are out of scope outside their function."""
    fields = [
        relax.TensorType(kind.shape, kind.dtype)
        if all(isinstance(size, int) for size in kind.shape or ())
        else relax.TensorType(ndim=len(kind.shape or ()), dtype=kind.dtype)
        for kind in kinds
    ]
    return fields[0] if len(fields) == 1 else relax.TupleType(fields)


def _exprs(dims: Iterable[Dim]) -> list[Any]:
    return [*map(to_tir, dims)]


def _shape(dims: Iterable[Dim]) -> relax.ShapeExpr:
    return relax.ShapeExpr(_exprs(dims))


def _complexity(size: Dim) -> int:
    """Ranks the spellings of one size. The length of a cache beats a mask's own name for it, so the mask is cast."""
    if isinstance(size, int):
        return 0
    if isinstance(size.expr, tirx.Add) and symbolic.count_terms(size) == 2:
        return 1
    return 2 if isinstance(size.expr, tirx.Var) else 3


def _unify(shapes: list[list[Dim]], skipped: int) -> None:
    """Gives the sizes that broadcast together, apart from the last few, the simplest of their values.

    A size that is at most 1, like that of `x[:1]`, is the one that is broadcast.
    """
    for axis in range(-max(map(len, shapes)), -skipped):
        present = [shape for shape in shapes if len(shape) >= -axis]
        sharing = [shape for shape in present if not symbolic.is_at_most_one(shape[axis])]
        for shape in present if sharing else ():
            if symbolic.is_at_most_one(shape[axis]):
                shape[axis] = 1
        sharing = [shape for shape in present if shape[axis] != 1]
        for shape in sharing:
            if not isinstance(shape[axis], int):
                shape[axis] = min((other[axis] for other in sharing), key=_complexity)


def _expansion(own: Dim, wanted: Dim) -> tuple[Dim, Dim]:
    """Returns the size that the operand of an `Expand` is checked to have along an axis, and that of the result."""
    if own == 1:
        return 1, wanted
    if isinstance(own, int) or symbolic.are_equal(own, wanted):
        simplest = min(wanted, own, key=_complexity)
        return simplest, simplest
    return 1 if symbolic.is_at_most_one(own) and not symbolic.is_at_most_one(wanted) else wanted, wanted


def _sizes(value: Value) -> list[Dim]:
    if value.known is None:
        raise NeedsShapes
    return list(value.known.reshape(-1).tolist())


def _slice(x: Value, starts: Value, ends: Value, axes: list[int], steps: list[int]) -> relax.Expr:
    bounds = zip(_sizes(starts), _sizes(ends), (x.shape[axis] for axis in axes), strict=True)
    begin, end = zip(*(symbolic.slice_bounds(*item) for item in bounds), strict=True)
    return relax.op.strided_slice(x.expr, axes, _exprs(begin), _exprs(end), steps)


def _range(start: Value, end: Value, step: Value) -> relax.Expr:
    [first], [last], [stride] = map(_sizes, (start, end, step))
    bounds = (
        dim.expr if isinstance(dim, Symbolic) else dim for dim in (first, symbolic.range_end(first, last), stride)
    )
    return relax.op.arange(*bounds, start.dtype)


def _pad(x: Value, widths: list[tuple[int, int]], fill: Any) -> relax.Expr:
    return relax.op.nn.pad(x.expr, [width for pair in widths for width in pair], "constant", float(fill))


def _resize(x: Value, size: list[int], method: str, coordinates: str) -> relax.Expr:
    return relax.op.image.resize2d(
        x.expr, size, method=method, coordinate_transformation_mode=coordinates, rounding_method="floor"
    )


def _parameters(of: Quantization) -> tuple[relax.Expr, relax.Expr, int]:
    """Returns the scale, the zero point and their axis."""
    zeros = of.zero_point.astype(of.dtype)
    zeros = zeros if (zeros == of.zero_point).all() else of.zero_point
    return expr_of(constant(of.scale)), expr_of(constant(zeros)), -1 if of.is_per_tensor else of.axis


_REPLACED: dict[str, Callable[..., relax.Expr]] = {
    "Quantize": lambda x, out: relax.op.quantize(x.expr, *_parameters(out), out.dtype),
    "Dequantize": lambda x, source: relax.op.dequantize(x.expr, *_parameters(source)),
    "ConvNHWC": lambda x, weight, **attrs: relax.op.nn.conv2d(
        x.expr, weight.expr, data_layout="NHWC", kernel_layout="HWIO", **attrs
    ),
    "MaxPoolNHWC": lambda x, **window: relax.op.nn.max_pool2d(x.expr, layout="NHWC", **window),
    "AveragePoolNHWC": lambda x, **window: relax.op.nn.avg_pool2d(x.expr, layout="NHWC", **window),
    "Shape": lambda x: relax.op.shape_to_tensor(_shape(x.shape)),
    "Cast": lambda x, dtype: relax.op.astype(x.expr, dtype),
    "Expand": lambda x, shape: relax.op.broadcast_to(x.expr, _shape(_sizes(shape))),
    "Slice": _slice,
    "Pad": _pad,
    "Resize": _resize,
    "Range": _range,
    "Gather": lambda x, indices, axis: relax.op.take(x.expr, indices.expr, axis, mode="fast"),
    "Clip": lambda x, low, high: relax.op.clip(x.expr, low, high),
    "LeakyRelu": lambda x, alpha: relax.op.nn.leakyrelu(x.expr, alpha),
    "PRelu": lambda x, slope, axis: relax.op.nn.prelu(x.expr, slope.expr, axis),
    "CumSum": lambda x, axis: relax.op.cumsum(x.expr, axis),
    "ArgSort": lambda x, axis, ascending: relax.op.argsort(x.expr, axis, not ascending, "int64"),
    "ArgTop": lambda x, count, axis, ascending: relax.op.topk(x.expr, count, axis, "indices", not ascending, "int64"),
}

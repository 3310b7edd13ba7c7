"""Complex tensors inside a model. Each is a pair of real ones, unless it is a constant that torch has computed."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import fx
from torch.utils import _pytree as pytree

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import fourier
from relayx.frontends.common.ops.fourier import Complex as Parts
from relayx.frontends.common.values import Value, constant, emit
from relayx.frontends.pytorch.ops.registry import RULES, Function, Rule, cast, name_of, overloads
from relayx.frontends.pytorch.program import COMPLEX_PARTS

_RULES: dict[str, Rule] = {}


def complex_rule_for(target: Any, operands: Any, dtypes: list[str]) -> Rule | None:
    """Returns the rule for an op if it reads or makes complex numbers."""
    values = [x.dtype for x in pytree.tree_leaves(operands) if isinstance(x, Value)]
    if COMPLEX_PARTS.keys().isdisjoint([*values, *dtypes]) or name_of(target) in (
        "python.getitem",
        "_assert_tensor_metadata.default",
    ):
        return None
    if name_of(target) not in _RULES:
        raise tk.unsupported("this op on complex numbers")
    return _RULES[name_of(target)]


def _rule(ops: str) -> Callable[[Function], Function]:
    """Registers a rule for complex tensors, which is also the only rule of an op that has no other."""

    def register(function: Function) -> Function:
        for op in overloads(ops):
            _RULES[op] = Rule(function, promotes=False)
            RULES.setdefault(op, _RULES[op])
        return function

    return register


def _parts(x: Any, dtype: str) -> Parts:
    """Returns the parts of a tensor or a number, in the real type that goes with `dtype`."""
    dtype = COMPLEX_PARTS.get(dtype, dtype)
    if isinstance(x, fourier.ComplexValue):
        return cast(x.parts[0], dtype), x.parts[1] and cast(x.parts[1], dtype)
    values: Any = x.array if isinstance(x, Value) else x
    if np.iscomplexobj(values):
        return constant(np.array(np.real(values), dtype)), constant(np.array(np.imag(values), dtype))
    return cast(x, dtype), None


def _both(x: Any, dtype: str) -> tuple[Value, Value]:
    real, imaginary = _parts(x, dtype)
    return real, imaginary or tk.broadcast_to(real.like(0), tk.extents(real))


def _joined(real: Value, imaginary: Value | None) -> Value:
    dtype = next(name for name, part in COMPLEX_PARTS.items() if part == real.dtype)
    return fourier.ComplexValue(real.shape, dtype, parts=(real, imaginary))


def _on_reals(node: fx.Node, dtype: str, *args: Any, **kwargs: Any) -> Any:
    """Applies a node's rule for real numbers."""
    return RULES[name_of(node.target)](node, args, kwargs, [COMPLEX_PARTS[dtype]])


@_rule("complex polar")
def from_reals(a: Value, b: Value, *, op: str) -> Value:
    if op == "polar":
        return _joined(a * emit("Cos", b), a * emit("Sin", b))
    always = constant(True)
    return _joined(a, b) if a.shape == b.shape else _joined(tk.where(always, a, b), tk.where(always, b, a))


@_rule("view_as_complex")
def from_pairs(x: Value) -> Value:
    return _joined(tk.pick(x, -1, 0), tk.pick(x, -1, 1))


@_rule("view_as_real")
def to_pairs(x: Value) -> Value:
    return tk.stack(_both(x, x.dtype), -1)


@_rule("_to_copy prims.convert_element_type")
def converted(x: Value, *_: Any, dtype: str) -> Value:
    if dtype == "bool":
        return functools.reduce(Value.__or__, (cast(part, "bool") for part in _both(x, x.dtype)))
    return _joined(*_parts(x, dtype)) if dtype in COMPLEX_PARTS else cast(_parts(x, x.dtype)[0], dtype)


@_rule("sym_size.int")
def size(x: Value, dim: int) -> tk.Extent:
    return tk.extent(_parts(x, x.dtype)[0], dim)


def _linear(ops: str, *places: int) -> None:
    """Registers ops that treat both parts alike. The arguments at `places` hold the numbers."""

    def convert(*args: Any, node: fx.Node, dtype: str, **kwargs: Any) -> Any:
        others = [x for i, x in enumerate(args) if i not in places]
        if dtype not in COMPLEX_PARTS or any(isinstance(x, complex) for x in (*others, *kwargs.values())):
            raise tk.unsupported("a real result or a complex factor")

        def of_part(which: int) -> Any:
            def part(x: Any) -> Any:
                return [*map(part, x)] if isinstance(x, list | tuple) else _both(x, dtype)[which]

            return _on_reals(node, dtype, *(part(x) if i in places else x for i, x in enumerate(args)), **kwargs)

        real, imaginary = of_part(0), of_part(1)
        return _joined(real, imaginary) if isinstance(real, Value) else [*map(_joined, real, imaginary)]

    _rule(ops)(convert)


_linear("alias clone detach lift_fresh_copy view _unsafe_view permute unsqueeze squeeze.dims expand repeat cat flip", 0)
_linear("slice.Tensor select.int split_with_sizes diagonal unfold index.Tensor index_select gather", 0)
_linear("neg sum.dim_IntList mean mean.dim cumsum", 0)
_linear("add.Tensor add.Scalar sub.Tensor sub.Scalar copy slice_scatter select_scatter full_like", 0, 1)
_linear("constant_pad_nd index_put", 0, 2)
_linear("where.self", 1, 2)
_linear("full", 1)
_linear("scalar_tensor", 0)


@_rule("empty.memory_format empty_strided empty_permuted")
def empty(*args: Any, node: fx.Node, dtype: str) -> Value:
    return _joined(_on_reals(node, dtype, *args), None)


@_rule("_conj conj_physical _conj_physical")
def conjugate(x: Value) -> Value:
    real, imaginary = _parts(x, x.dtype)
    return _joined(real, imaginary and -imaginary)


def _product(multiply: Callable[[Value, Value], Value], x: Parts, y: Parts) -> Value:
    (a, b), (c, d) = x, y
    real = multiply(a, c) - multiply(b, d) if b and d else multiply(a, c)
    terms = [multiply(*pair) for pair in ((a, d), (b, c)) if pair[0] and pair[1]]
    return _joined(real, sum(terms[1:], terms[0]) if terms else None)


@_rule("mul.Tensor mul.Scalar matmul mm bmm")
def product(x: Value, y: Any, *, node: fx.Node, dtype: str) -> Value:
    return _product(functools.partial(_on_reals, node, dtype), _parts(x, dtype), _parts(y, dtype))


@_rule("div.Tensor div.Scalar")
def quotient(x: Any, y: Any, *, dtype: str) -> Value:
    """Divides, with the divisor scaled so that its squares neither overflow nor vanish."""
    (a, b), (c, d) = _parts(x, dtype), _parts(y, dtype)
    if d is None:
        return _joined(a / c, b and b / c)
    scale = tk.maximum(emit("Abs", c), emit("Abs", d))
    c, d = c / scale, d / scale
    norm = (c * c + d * d) * scale
    return _product(lambda first, second: first * second / norm, (a, b), (c, -d))


@_rule("reciprocal")
def reciprocal(x: Value) -> Value:
    return quotient(1, x, dtype=x.dtype)


@_rule("pow.Tensor_Scalar")
def power(x: Value, exponent: Any, *, dtype: str) -> Value:
    """Raises to a whole power by squaring."""
    if isinstance(exponent, Value | complex) or not exponent or exponent % 1:
        raise tk.unsupported("a power of complex numbers that is 0 or no constant integer")
    result = base = _joined(*_parts(x, dtype)) if exponent > 0 else quotient(1, x, dtype=dtype)
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = _product(operator.mul, _parts(result, dtype), _parts(result, dtype))
        result = _product(operator.mul, _parts(result, dtype), _parts(base, dtype)) if bit == "1" else result
    return result


@_rule("abs")
def magnitude(x: Value) -> Value:
    return fourier.magnitude(*_both(x, x.dtype))


@_rule("angle")
def angle(x: Value, *, dtype: str) -> Value:
    real, imaginary = _parts(x, dtype)
    if imaginary is None:
        return tk.where(emit("IsNaN", real), real, (real < 0).astype(real.dtype) * math.pi)
    return emit("Atan2", imaginary, real)


@_rule("exp")
def exponential(x: Value) -> Value:
    real, imaginary = _both(x, x.dtype)
    return from_reals(emit("Exp", real), imaginary, op="polar")


@_rule("_fft_c2c _fft_r2c _fft_c2r")
def fourier_transform(x: Value, dims: list[int], normalization: int, last: Any, *, op: str, dtype: str) -> Value:
    """Converts an FFT. `last` is its direction, whether it is one-sided, or the real result's size, as `op` has it."""
    parts, axes = _parts(x, dtype), tk.axes_of(dims, x.rank)
    sign, count = 1 if op == "_fft_c2r" or (op == "_fft_c2c" and not last) else -1, constant(1)
    for axis in axes if op == "_fft_c2r" else reversed(axes):
        order = list(range(x.rank))
        order[axis], order[-1] = order[-1], axis
        parts = tk.transpose(parts[0], order), parts[1] and tk.transpose(parts[1], order)
        length = tk.extent(parts[0], -1)
        if op == "_fft_c2r" and axis == axes[-1]:
            [length] = tk.sized([last])
            parts = fourier.real_inverse(parts, length), None
        else:
            is_halved = op == "_fft_r2c" and last and axis == axes[-1]
            parts = fourier.transform(parts, tk.divided(length, 2) + 1 if is_halved else length, sign)
        parts, count = (tk.transpose(parts[0], order), parts[1] and tk.transpose(parts[1], order)), count * length
    if normalization:
        divisor = count.astype(parts[0].dtype)
        divisor = emit("Sqrt", divisor) if normalization == 1 else divisor
        parts = parts[0] / divisor, parts[1] and parts[1] / divisor
    return parts[0] if op == "_fft_c2r" else _joined(*parts)

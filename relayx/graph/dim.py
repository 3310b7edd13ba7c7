"""`Dim`: an extent, stride or size that is an int, or `Symbolic` if it is known only at run time.

Both have Python's arithmetic, so `//` and `%` round down, and code that is written for one serves the other. A
`Symbolic` is kept as a coefficient times a product of factors, which is enough to tell what divides what. Anything
that is not a product, such as a sum, is one more factor.

Two dims that compare equal are equal on every run. Two that do not may still be, so inequality must only ever lead
to the more general code. Symbolic dims have no order: use `maximum` and `minimum`.
"""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, reduce
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from relayx.compat.tvm_api import HAS_RELAY, Structural, tir

if TYPE_CHECKING:  # TVM's classes have no types, and mypy accepts anything of a class that derives from one.
    Convertible = object
else:
    from relayx.compat.tvm_api import Convertible


class _Unnamed:
    """A factor that the IR has no name for, such as Relay's `Any`. It equals only itself."""


@dataclass(frozen=True)
class _Formula:
    """A binary function of TIR expressions, folded over the operands from the left."""

    function: Callable[[Any, Any], Any]
    operands: tuple[Dim, ...]

    @cached_property
    def expr(self) -> Any:
        return reduce(self.function, map(to_tir, self.operands))

    @cached_property
    def index(self) -> Any:
        if self.function in _FLOORED:
            return _floored(self.function, *self.operands)
        return reduce(self.function, map(to_index, self.operands))


_Factor: TypeAlias = Structural | _Unnamed | _Formula


@dataclass(frozen=True, eq=False, repr=False)
class Symbolic(Convertible):
    """A dim that is known only at run time. Passed to TVM, it becomes a kernel's int32 index."""

    #: Only `exact_div` gives a fraction, or any divisors.
    coefficient: int | Fraction
    factors: tuple[_Factor, ...]
    divisors: tuple[_Factor, ...] = ()
    #: The form in which it was read or computed. `expr` keeps it, since TVM compares shapes by their structure.
    written: Structural | _Formula | None = None

    @cached_property
    def expr(self) -> Any:
        """The int64 TIR expression, for a shape in Relax. The dim must be named."""
        if self.written is not None:
            return self.written.expr
        above = math.prod(map(_factor_expr, self.factors), start=to_tir(self.coefficient.numerator))
        return above // math.prod(map(_factor_expr, self.divisors), start=self.coefficient.denominator)

    @cached_property
    def variables(self) -> tuple[Any, ...]:
        """The TIR variables in `expr`."""
        return (self.expr,) if isinstance(self.expr, tir.Var) else tuple(tir.analysis.undefined_vars(self.expr))

    @cached_property
    def complexity(self) -> int:
        """The number of operands in the formula as a tree, where one that was read from TIR counts once."""
        formulas = (factor for factor in self.factors if isinstance(factor, _Formula))
        operands = (operand for formula in formulas for operand in formula.operands)
        return len(self.factors) + sum(dim.complexity if isinstance(dim, Symbolic) else 1 for dim in operands)

    def asobject(self) -> Any:
        return to_index(self)

    def __repr__(self) -> str:
        if not is_named(self):
            return "?"
        if isinstance(self.expr, tir.Var):
            return str(self.expr.name)
        return re.sub(r"\bT\.(?:int64\((-?\d+)\))?", r"\1", str(self.expr))  # without TVMScript's prefixes

    @cached_property
    def _hash(self) -> int:
        return hash((self.coefficient, frozenset(self.factors)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Symbolic):
            return self is other
        if self._hash != other._hash or self.coefficient != other.coefficient:
            return False
        ours, theirs = self.factors + other.divisors, other.factors + self.divisors
        return ours == theirs or Counter(ours) == Counter(theirs)

    def __neg__(self) -> Dim:
        return self * -1

    def __add__(self, other: Dim) -> Dim:
        return _binary(_add, operator.add, self, other)

    def __radd__(self, other: Dim) -> Dim:
        return _binary(_add, operator.add, other, self)

    def __sub__(self, other: Dim) -> Dim:
        return _binary(_subtract, operator.sub, self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return _binary(_subtract, operator.sub, other, self)

    def __mul__(self, other: Dim) -> Dim:
        return _binary(_multiply, operator.mul, self, other)

    def __rmul__(self, other: Dim) -> Dim:
        return _binary(_multiply, operator.mul, other, self)

    def __floordiv__(self, other: Dim) -> Dim:
        return _binary(_floor_div, operator.floordiv, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _binary(_floor_div, operator.floordiv, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _binary(_modulo, operator.mod, self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return _binary(_modulo, operator.mod, other, self)


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]
_DIMS = (int, Symbolic)


def unnamed() -> Symbolic:
    """Returns a new dim that the IR has no name for."""
    return Symbolic(1, (_Unnamed(),))


def from_tir(expr: Any) -> Dim:
    """Reads an int, or a TIR expression of a shape in Relax."""
    if isinstance(expr, int | tir.IntImm):
        return int(expr)
    written = Structural(expr)
    if isinstance(expr, tir.Mul):
        return _written(from_tir(expr.a) * from_tir(expr.b), written)
    return _written(Symbolic(1, (_in_order(written) if isinstance(expr, tir.Add) else written,)), written)


def _in_order(total: Structural) -> Structural:
    """Returns a sum of two variables in the order of their names, so that both of its spellings are one dim."""
    a, b = total.expr.a, total.expr.b
    return Structural(b + a) if isinstance(a, tir.Var) and isinstance(b, tir.Var) and a.name > b.name else total


def are_alike(a: Dim, b: Dim) -> bool:
    """Returns whether two dims have one formula. Unlike `==`, this matches a computed sum with one that was read."""
    return from_tir(to_tir(a)) == from_tir(to_tir(b)) if is_named(a) and is_named(b) else a == b


def to_tir(dim: Dim) -> Any:
    """Returns the int64 TIR expression for a shape in Relax."""
    return dim.expr if isinstance(dim, Symbolic) else tir.IntImm("int64", dim)


def to_index(value: Any, dtype: str = "int32") -> Any:
    """Returns a dim as TIR for a kernel, with int32 factors and their product in `dtype`. TIR passes through."""
    if not isinstance(value, Symbolic):
        return tir.IntImm(dtype, value) if isinstance(value, int) else value
    assert isinstance(value.coefficient, int)
    assert not value.divisors
    factors = (
        item.index if isinstance(item, _Formula) else _factor_expr(item).astype("int32") for item in value.factors
    )
    return math.prod((factor.astype(dtype) for factor in factors), start=tir.IntImm(dtype, value.coefficient))


def factorised(dim: Dim) -> tuple[int, tuple[Symbolic, ...]]:
    """Returns the coefficient and the factors of a dim that is not from `exact_div`."""
    coefficient, factors, _ = _parts(dim)
    return int(coefficient), tuple(Symbolic(1, (factor,)) for factor in factors)


def operation(dim: Dim) -> tuple[Callable[[Any, Any], Any], tuple[Dim, ...]] | None:
    """Returns the function and the operands of a dim that is one sum, quotient or the like, and otherwise None."""
    match dim:
        case Symbolic(1, (_Formula(function, operands),), ()):
            return function, operands
    return None


def is_static(*dims: Dim) -> bool:
    return not any(isinstance(dim, Symbolic) for dim in dims)


def is_named(dim: Dim) -> bool:
    """Returns whether the IR can express the dim."""
    return not isinstance(dim, Symbolic) or all(
        all(map(is_named, factor.operands)) if isinstance(factor, _Formula) else isinstance(factor, Structural)
        for factor in dim.factors + dim.divisors
    )


def is_nonnegative(dim: Dim) -> bool:
    """Returns whether the dim is certain not to be negative, given that no variable is."""
    coefficient, factors, divisors = _parts(dim)
    return coefficient >= 0 and all(map(_is_nonnegative_factor, factors + divisors))


def divides(divisor: Dim, dim: Dim) -> bool:
    """Returns whether the division leaves no remainder on any run."""
    return quotient(dim, divisor) is not None


def quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """Returns `dim / divisor` if that is a whole number on every run, and otherwise None."""
    if isinstance(dim, int) and isinstance(divisor, int):
        return None if dim % divisor else dim // divisor
    result = exact_div(dim, divisor)
    coefficient, _, divisors = _parts(result)
    return None if divisors or coefficient.denominator != 1 else result


def exact_div(dim: Dim, divisor: Dim) -> Dim:
    """Divides where the caller knows that nothing remains, as in a reshape: `exact_div(6 * n, 4) * 4 == 6 * n`."""
    (a, above, below), (b, other_above, other_below) = _parts(dim), _parts(divisor)
    whole, rest = divmod(a, b)
    return _monomial(Fraction(a, b) if rest else whole, above + other_below, below + other_above)


def trunc_div(dim: Dim, divisor: Dim) -> Dim:
    """Divides and rounds towards zero, as C and ONNX do."""
    if isinstance(dim, int) and isinstance(divisor, int):
        return dim // divisor if (dim < 0) == (divisor < 0) else -(-dim // divisor)
    return _divide(tir.truncdiv, dim, divisor)


def gcd(*dims: Dim) -> Dim:
    """Returns the largest dim that is certain to divide them all."""
    parts = [_parts(dim) for dim in dims]
    if any(coefficient.denominator != 1 or divisors for coefficient, _, divisors in parts):
        return 1
    common = reduce(operator.and_, (Counter(factors) for _, factors, _ in parts))
    return _monomial(math.gcd(*(coefficient.numerator for coefficient, _, _ in parts)), tuple(common.elements()))


def maximum(a: Dim, b: Dim) -> Dim:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else a if a == b else applied(tir.max, a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else a if a == b else applied(tir.min, a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """Returns the extent that two broadcast to: the larger, but 0 for 0 and 1. `formulas.broadcast` simplifies it."""
    return applied(_broadcast, a, b)


def _broadcast(a: Any, b: Any) -> Any:
    return tir.max(a, b) * tir.min(tir.max(tir.min(a, b), tir.max(a, b) - 1), 1)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result *= dim
    return result


def estimate(dim: Dim, factor: int = 128) -> int:
    """Returns the dim's magnitude if each of its factors were `factor`. No result may depend on it."""
    return int(abs(dim.coefficient) * factor ** len(dim.factors)) if isinstance(dim, Symbolic) else abs(dim)


def _parts(dim: Dim) -> tuple[int | Fraction, tuple[_Factor, ...], tuple[_Factor, ...]]:
    return (dim.coefficient, dim.factors, dim.divisors) if isinstance(dim, Symbolic) else (dim, (), ())


def _monomial(coefficient: int | Fraction, factors: Sequence[_Factor], divisors: Sequence[_Factor] = ()) -> Dim:
    """Returns a product in its lowest terms."""
    if divisors:
        above, below = Counter(factors), Counter(divisors)
        factors, divisors = list((above - below).elements()), list((below - above).elements())
    if coefficient.denominator == 1:
        coefficient = coefficient.numerator
        if coefficient == 0 or not (factors or divisors):
            return coefficient
    return Symbolic(coefficient, tuple(factors), tuple(divisors))


def _written(dim: Dim, form: Structural | _Formula) -> Dim:
    return Symbolic(dim.coefficient, dim.factors, dim.divisors, form) if isinstance(dim, Symbolic) else dim


def applied(function: Callable[[Any, Any], Any], *operands: Dim) -> Symbolic:
    """Returns a binary function of TIR, folded over the operands, as a dim of one factor."""
    return Symbolic(1, (_Formula(function, operands),))


def _binary(on_dims: Callable[[Dim, Dim], Dim], on_tir: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Applies an operator. Kernels also mix dims with TIR expressions, and then the result is TIR."""
    a, b = (x if type(x) in _DIMS or not isinstance(x, Integral) else int(x) for x in (a, b))
    if isinstance(a, _DIMS) and isinstance(b, _DIMS):
        return on_dims(a, b)
    if on_tir in (operator.floordiv, operator.mod):
        return _floored(tir.floordiv if on_tir is operator.floordiv else tir.floormod, a, b)
    return on_tir(to_index(a), to_index(b))


def _floored(function: Callable[[Any, Any], Any], dim: Any, divisor: Any) -> Any:
    """Returns a floored quotient or remainder as an index.

    TVM 0.19 first adds to the dividend whatever would make its least value positive, which overflows 32 bits.
    """
    a, b = to_index(dim), to_index(divisor)
    if not HAS_RELAY or (isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1):
        return function(a, b)
    whole, rest = tir.truncdiv(a, b), tir.truncmod(a, b)
    if not all(isinstance(item, int | Symbolic) and is_nonnegative(item) for item in (dim, divisor)):
        is_rounded_up = tir.all(tir.NE(rest, rest * 0), (rest ^ b) < 0)
        whole, rest = tir.Select(is_rounded_up, whole - 1, whole), tir.Select(is_rounded_up, rest + b, rest)
    return whole if function is tir.floordiv else rest


def _add(a: Dim, b: Dim) -> Dim:
    a, b = (b, a) if isinstance(a, int) else (a, b)
    if b == 0:
        return a
    match a:
        case Symbolic(1, (_Formula(operator.add, terms),), (), None):  # A long sum must not be a deep one.
            return applied(operator.add, *terms, b)
    return applied(operator.add, a, b)


def _subtract(a: Dim, b: Dim) -> Dim:
    if a == b or b == 0:
        return 0 if a == b else a
    result = applied(operator.sub, a, b) if isinstance(a, int) and a != 0 else a + b * -1
    return _written(result, _Formula(operator.sub, (a, b)))


def _multiply(a: Dim, b: Dim) -> Dim:
    if a == 1 or b == 1:
        return b if a == 1 else a
    (first, above, below), (second, other_above, other_below) = _parts(a), _parts(b)
    result = _monomial(first * second, above + other_above, below + other_below)
    return result if below or other_below else _written(result, _Formula(operator.mul, (a, b)))


def _floor_div(dim: Dim, divisor: Dim) -> Dim:
    return _divide(tir.floordiv, dim, divisor)


def _modulo(dim: Dim, divisor: Dim) -> Dim:
    return 0 if divides(divisor, dim) else applied(tir.floormod, dim, divisor)


def _divide(function: Callable[[Any, Any], Any], dim: Dim, divisor: Dim) -> Dim:
    exact = dim if divisor == 1 else quotient(dim, divisor)
    return applied(function, dim, divisor) if exact is None else exact


def _factor_expr(factor: _Factor) -> Any:
    assert not isinstance(factor, _Unnamed)
    return factor.expr


def _is_nonnegative_factor(factor: _Factor) -> bool:
    if isinstance(factor, _Unnamed):
        return True
    if isinstance(factor, _Formula):
        function, operands = factor.function, factor.operands
    elif type(factor.expr) in _FUNCTIONS:
        function, operands = _FUNCTIONS[type(factor.expr)], (from_tir(factor.expr.a), from_tir(factor.expr.b))
    else:
        return isinstance(factor.expr, tir.Var)
    if function is tir.floormod:
        return is_nonnegative(operands[1])
    return function is not operator.sub and (any if function is tir.max else all)(map(is_nonnegative, operands))


_FLOORED = (tir.floordiv, tir.floormod)
_FUNCTIONS = {
    tir.Add: operator.add,
    tir.FloorDiv: tir.floordiv,
    tir.FloorMod: tir.floormod,
    tir.Div: tir.truncdiv,
    tir.Max: tir.max,
    tir.Min: tir.min,
}

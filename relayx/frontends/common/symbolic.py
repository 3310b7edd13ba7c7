"""Reasoning about Relax's symbolic sizes. TVM's own lets a slice's ends cross, and takes a reshape on trust."""

from collections.abc import Sequence
from typing import Any

from tvm import sym, tirx

from relayx.frontends.common.tensors import MAX_ELEMENTS
from relayx.graph import formulas
from relayx.graph.dim import Dim, are_alike, from_tir, is_nonnegative, maximum, minimum, operation, product, quotient
from relayx.graph.dim_arithmetic import less


def simplified(dim: Dim) -> Dim:
    """Returns the dim as TVM's analyser simplifies it."""
    return dim if isinstance(dim, int) else from_tir(sym.Analyzer().simplify(dim.expr))


def are_equal(a: Dim, b: Dim) -> bool:
    """Returns whether two dims can be proved equal."""
    if are_alike(a, b) or simplified(a - b) == 0:
        return True
    return (form := formulas.from_relax(a)) is not None and form == formulas.from_relax(b)


def is_one_only_with(dim: Dim, other: Dim) -> bool:
    """Returns whether a dim is known to equal the other wherever it is 1, as `min(n, 512)` does `n`."""
    a, b = map(formulas.from_relax, (dim, other))
    if a is None or b is None:
        return False
    return formulas.is_at_most(formulas.minimum(b, 2), a) and formulas.is_at_most(a, b)


def is_at_most_one(dim: Dim) -> bool:
    return dim == 1 if isinstance(dim, int) else bool(sym.Analyzer().can_prove(dim.expr <= 1))


def count_terms(dim: Dim) -> int:
    """Returns how many variables and numbers the dim's expression is written with."""

    def count(expr: Any) -> int:
        if hasattr(expr, "b"):
            return count(expr.a) + count(expr.b)
        return 1 if isinstance(expr, int | tirx.Var | tirx.IntImm) else MAX_ELEMENTS  # a condition counts as long

    return count(dim if isinstance(dim, int) else dim.expr)


def slice_bounds(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    """Returns bounds for the same slice that never cross, and that are not negative if they are symbolic.

    For a bound of unknown sign TVM would put a condition in the result's shape, and it cannot fuse ops of that shape.
    """
    if isinstance(start, int) and isinstance(end, int) and end < MAX_ELEMENTS and (start < 0) == (end < 0):
        return start, max(start, end)
    first = start if isinstance(start, int) or is_nonnegative(start) else _at_least_zero(_position(start, size))
    if isinstance(end, int) and end >= MAX_ELEMENTS:
        return first, _at_least_zero(size)
    if start == 0 and (isinstance(end, int) or is_nonnegative(end)):
        return start, end
    last = _position(end, size)
    return first, _at_least_zero(last if start == 0 else maximum(_position(start, size), last))


def range_end(start: Dim, end: Dim) -> Dim:
    """Returns the end of a range without the clamp to its start, if the range cannot be of negative length."""
    function, operands = operation(end) or (None, ())
    is_clamp = function is tirx.max and len(operands) == 2 and operands[1] == start
    return operands[0] if is_clamp and is_nonnegative(simplified(operands[0] - start)) else end


def _position(bound: Dim, size: Dim) -> Dim:
    """Returns the index that a slice's bound stands for. A negative one counts from the end."""
    return minimum(bound if is_nonnegative(bound) else maximum(bound + size * less(bound, 0), 0), size)


def _at_least_zero(dim: Dim) -> Dim:
    dim = simplified(dim)
    return dim if is_nonnegative(dim) else maximum(dim, 0)


def count_ratio(sizes: Sequence[Dim], divisors: Sequence[Dim]) -> Dim | None:
    """Returns one product over another, or None unless the division is exact whatever the dimensions are."""
    count, divisor = (product(map(simplified, dims)) for dims in (sizes, divisors))
    ratio = None if divisor == 0 else quotient(count, divisor)
    return None if ratio is None else simplified(ratio)


def have_same_count(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return count_ratio(a, b) == 1 or simplified(product(a) - product(b)) == 0

"""A canonical form for dims, so that two ways to compute one extent give dims that compare equal.

Relay has no symbolic shapes, so its view works them out and needs this. Sums are flat and sorted, with their common
factor outside. A division by a number is split into its exact part and a rest, and a minimum or a maximum keeps only
the operands that may decide it. The form is a fixed point: simplifying it again changes nothing.

A variable is known by its name, and lies from 0 to `MAX_EXTENT`. Every function here but `simplified` and
`from_relax` takes dims that are in canonical form.
"""

import json
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, reduce
from typing import Any

from relayx.compat.tvm_api import tir
from relayx.graph import dim as dims
from relayx.graph.dim import Dim, Symbolic, applied, factorised, operation

#: Relay keeps an extent in 32 bits.
MAX_EXTENT = (1 << 31) - 1
#: The characters in the record of a formula that is still of use. Nested slices would multiply it each time.
_MAX_LENGTH = 2500
#: How many cases deep a proof may go.
_MAX_DEPTH = 4

_remembered = lru_cache(maxsize=1 << 14)


@cache
def variable(name: str) -> Symbolic:
    found = dims.from_tir(tir.Var(name, "int64"))
    assert isinstance(found, Symbolic)
    return found


def is_variable(dim: Dim) -> bool:
    return isinstance(dim, Symbolic) and isinstance(record(dim), str)


@_remembered
def variables(dim: Dim) -> tuple[Symbolic, ...]:
    """Returns the variables of a dim, in order."""
    found: list[Symbolic] = []
    for factor in factorised(dim)[1]:
        parts = operation(factor)
        found += [item for operand in parts[1] for item in variables(operand)] if parts else [factor]
    return tuple(dict.fromkeys(found))


@_remembered
def is_tractable(dim: Dim) -> bool:
    """Returns whether a formula is short, and all its numbers fit a kernel's indices."""

    def fits(item: Any) -> bool:
        return all(map(fits, item)) if isinstance(item, tuple) else isinstance(item, str) or abs(item) <= MAX_EXTENT

    return isinstance(dim, int) or (len(_key(dim)) <= _MAX_LENGTH and fits(record(dim)))


@_remembered
def record(dim: Dim) -> Any:
    """Returns a dim as a number, a name, or a tuple of an operator and its operands. JSON can hold these."""
    coefficient, factors = factorised(dim)
    if not factors:
        return coefficient
    if coefficient != 1 or len(factors) > 1:
        return "*", *([coefficient] if coefficient != 1 else []), *sorted(map(record, factors), key=json.dumps)
    if parts := operation(factors[0]):
        return _SYMBOLS[parts[0]], *map(record, parts[1])
    return str(factors[0].expr.name)


def from_record(item: Any) -> Dim:
    if isinstance(item, list | tuple):
        return _OPERATORS[item[0]](*map(from_record, item[1:]))
    return variable(item) if isinstance(item, str) else operator.index(item)


def computed(item: Any, value: Callable[[str | int], Any], operators: Mapping[str, Callable[[Any, Any], Any]]) -> Any:
    """Evaluates a record with other arithmetic. `value` gives that of a name or of a number."""
    if isinstance(item, list | tuple):
        return reduce(operators[item[0]], (computed(operand, value, operators) for operand in item[1:]))
    return value(item)


def simplified(dim: Dim) -> Dim:
    """Returns the canonical form of any dim that is made of variables."""
    return dim if isinstance(dim, int) else _simplified(dim)


@_remembered
def _simplified(dim: Symbolic) -> Dim:
    if dim.divisors or dim.coefficient.denominator != 1:
        below = dims.product([dim.coefficient.denominator, *(Symbolic(1, (item,)) for item in dim.divisors)])
        return floor_div(simplified(dim * below), maximum(simplified(below), 1))
    return from_record(record(dim))


def from_relax(dim: Dim) -> Dim | None:
    """Returns the canonical form of a dim whose TIR expression is plain arithmetic, and otherwise None."""

    def read(expr: Any) -> Dim | None:
        if isinstance(expr, tir.IntImm | tir.Var):
            return int(expr) if isinstance(expr, tir.IntImm) else variable(str(expr.name))
        if type(expr) not in _TIR_SYMBOLS or (a := read(expr.a)) is None or (b := read(expr.b)) is None:
            return None
        return _OPERATORS[_TIR_SYMBOLS[type(expr)]](a, b)

    return read(dims.to_tir(dim)) if dims.is_named(dim) else None


def substituted(dim: Dim, values: Mapping[Symbolic, Dim]) -> Dim:
    """Returns a dim with other dims in the place of some of its variables."""
    if all(values.get(item, item) == item for item in variables(dim)):
        return dim

    def read(item: Any) -> Dim:
        if isinstance(item, tuple):
            return _OPERATORS[item[0]](*map(read, item[1:]))
        return values.get(variable(item), variable(item)) if isinstance(item, str) else item

    return read(record(dim))


@_remembered
def add(*terms: Dim) -> Dim:
    linear: Counter[Dim] = Counter()
    for term in terms:
        linear.update(_linear(term))
    kept = [multiply(count, unit) for unit, count in linear.items() if count]
    if len(kept) < 2:
        return kept[0] if kept else 0
    if (common := dims.gcd(*kept)) != 1:
        return multiply(common, add(*(multiply(term // common) for term in kept)))
    return applied(operator.add, *sorted(kept, key=lambda term: (isinstance(term, int), _key(term))))


def subtract(a: Dim, b: Dim) -> Dim:
    return add(a, multiply(-1, b))


def multiply(*operands: Dim) -> Dim:
    coefficient, found = factorised(dims.product(operands))
    factors = sorted(found, key=_key)
    if coefficient < 0 and (total := next((item for item in factors if _operands(item, operator.add)), None)):
        # The sign goes into a sum, since kernels take each factor of an extent for an extent.
        factors.remove(total)
        return multiply(-coefficient, add(*(-term for term in _operands(total, operator.add))), *factors)
    return dims.product([*factors, coefficient])


@_remembered
def floor_div(dim: Dim, divisor: Dim) -> Dim:
    """Divides and rounds down. The divisor must be positive."""
    if isinstance(dim, int) and isinstance(divisor, int):
        return dim // divisor
    if (exact := dims.quotient(dim, divisor)) is not None:
        return multiply(exact)
    if not isinstance(divisor, int):
        return applied(tir.floordiv, dim, divisor)
    linear = _linear(dim)
    whole, number = divmod(linear.pop(1, 0), divisor)
    outside = [multiply(count // divisor, unit) for unit, count in linear.items() if not count % divisor]
    inside = {unit: count for unit, count in linear.items() if count % divisor}
    common = math.gcd(divisor, *inside.values())
    rest = add(*(multiply(count // common, unit) for unit, count in inside.items()), number // common)
    return add(*outside, whole, _rounded(rest, divisor // common))


def _rounded(dim: Dim, divisor: int) -> Dim:
    low, high = _bounds(dim)
    if low // divisor == high // divisor:
        return low // divisor
    linear = _linear(dim)
    number = linear.pop(1, 0)
    match [(count, _operands(unit, tir.floordiv)) for unit, count in linear.items()]:
        case [(1, (inner, int(first)))]:
            return floor_div(add(inner, number * first), first * divisor)
    return applied(tir.floordiv, dim, divisor)


def floor_mod(dim: Dim, divisor: Dim) -> Dim:
    return subtract(dim, multiply(floor_div(dim, divisor), divisor))


def trunc_div(dim: Dim, divisor: Dim) -> Dim:
    """Divides and rounds towards zero. The divisor must be positive."""
    if is_at_most(0, dim) or dims.divides(divisor, dim):
        return floor_div(dim, divisor)
    return subtract(floor_div(maximum(dim, 0), divisor), floor_div(maximum(multiply(-1, dim), 0), divisor))


def maximum(*operands: Dim) -> Dim:
    return _extreme(tir.max, operands)


def minimum(*operands: Dim) -> Dim:
    return _extreme(tir.min, operands)


@_remembered
def _extreme(function: Callable[[Any, Any], Any], operands: tuple[Dim, ...]) -> Dim:
    kept = sorted({part for item in operands for part in _operands(item, function) or [item]}, key=_key)
    for item in kept[::-1]:
        pairs = ((item, other) if function is tir.max else (other, item) for other in kept if other is not item)
        if any(is_at_most(*pair) for pair in pairs):
            kept.remove(item)
    return applied(function, *kept) if kept[1:] else kept[0]


@_remembered
def broadcast(*extents: Dim) -> Dim:
    """Returns the extent that these broadcast to: the largest, but 0 for 0 and 1. Nested broadcasts become one.

    It is their maximum times a `broadcast_factor` of those that can be 0 while the maximum is not.
    """
    if len(distinct := set(extents) - {1}) < 2:
        return distinct.pop() if distinct else 1
    parts = [*map(_broadcast_parts, distinct)]
    largest = maximum(*(size for size, _ in parts))
    members = (member for size, others in parts for member in (size, *others))
    empty = [member for member in members if not is_at_most(minimum(largest, 1), member)]
    return multiply(largest, broadcast_factor(largest, minimum(*empty))) if empty else largest


def broadcast_factor(largest: Dim, least: Dim) -> Dim:
    """Returns 0 if the least of some extents is 0 and the largest is at most 1, and otherwise 1."""
    return minimum(maximum(least, add(largest, -1)), 1)


def _broadcast_parts(extent: Dim) -> tuple[Dim, tuple[Dim, ...]]:
    """Returns the maximum in a `broadcast`, and the extents in its factor. Any other extent is its own maximum."""
    for factor in factorised(extent)[1]:
        for least in (item for inner in _operands(factor, tir.min) for item in _operands(inner, tir.max)):
            largest = multiply(extent // factor)
            if factor == broadcast_factor(largest, least) and is_at_most(0, largest):
                return largest, _operands(least, tir.min) or (least,)
    return extent, ()


def is_at_most(a: Dim, b: Dim) -> bool:
    """Returns whether `a <= b` can be proved for every run."""
    return _is_nonnegative(subtract(b, a), _MAX_DEPTH)


@_remembered
def _is_nonnegative(dim: Dim, depth: int) -> bool:
    low, high = _bounds(dim)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    cases: list[tuple[bool, list[Dim]]] = []
    for unit, count in _linear(dim).items():
        rest = subtract(dim, multiply(count, unit))
        for function in (tir.min, tir.max):
            if operands := _operands(unit, function):
                needs_all = (function is tir.min) == (count > 0)
                cases.append((needs_all, [add(rest, multiply(count, operand)) for operand in operands]))
        match _operands(unit, tir.floordiv):
            case (above, int(below)):
                least = add(above, 1 - below) if count > 0 else above
                cases.append((False, [add(multiply(below, rest), multiply(count, least), below - 1)]))
    if not cases:
        return False
    needs_all, options = max(cases, key=operator.itemgetter(0))
    return (all if needs_all else any)(_is_nonnegative(option, depth - 1) for option in options)


@_remembered
def _bounds(dim: Dim) -> tuple[int, int]:
    """Returns a least and a greatest value, by interval arithmetic."""
    coefficient, factors = factorised(dim)
    ends = [coefficient]
    for factor in factors:
        ends = [a * b for a in (min(ends), max(ends)) for b in _factor_bounds(factor)]
    return min(ends), max(ends)


def _factor_bounds(factor: Symbolic) -> tuple[int, int]:
    if not (parts := operation(factor)):
        return 0, MAX_EXTENT
    lows, highs = zip(*map(_bounds, parts[1]), strict=True)
    if parts[0] is tir.floordiv:
        ends = [above // max(below, 1) for above in (lows[0], highs[0]) for below in (lows[1], highs[1])]
        return min(ends), max(ends)
    combine: Any = sum if parts[0] is operator.add else max if parts[0] is tir.max else min
    return combine(lows), combine(highs)


def _linear(dim: Dim) -> dict[Dim, int]:
    """Returns the coefficient of each term of a dim. That of 1 is its constant."""
    coefficient, factors = factorised(dim)
    unit = dims.product(sorted(factors, key=_key))
    if terms := _operands(unit, operator.add):
        return {inner: coefficient * count for term in terms for inner, count in _linear(term).items()}
    return {unit: coefficient}


def _operands(dim: Dim, function: Callable[[Any, Any], Any]) -> tuple[Dim, ...]:
    """Returns the operands of a dim that is one call of this function, and otherwise none."""
    parts = operation(dim)
    return parts[1] if parts and parts[0] is function else ()


@_remembered
def _key(dim: Dim) -> str:
    return json.dumps(record(dim))


_SYMBOLS = {
    operator.add: "+",
    operator.sub: "-",
    tir.floordiv: "//",
    tir.floormod: "%",
    tir.truncdiv: "/",
    tir.max: "max",
    tir.min: "min",
}
_TIR_SYMBOLS = {
    tir.Add: "+",
    tir.Sub: "-",
    tir.Mul: "*",
    tir.FloorDiv: "//",
    tir.FloorMod: "%",
    tir.Div: "/",
    tir.Max: "max",
    tir.Min: "min",
}
#: The canonical form has no "-", "%" or "/".
_OPERATORS: dict[str, Callable[..., Dim]] = {
    "+": add,
    "-": subtract,
    "*": multiply,
    "//": floor_div,
    "%": floor_mod,
    "/": trunc_div,
    "max": maximum,
    "min": minimum,
}

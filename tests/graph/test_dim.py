"""`Dim` against Python's ints: a formula must give what the same arithmetic gives on the variables' values."""

import math
import operator
import random
from fractions import Fraction

import pytest

from relayx import dialects
from relayx.compat.tvm_api import dtype_of, tir
from relayx.graph import dim
from relayx.graph.dim import from_tir, to_index, to_tir, unnamed
from tests.support.ir import relax_only

VARIABLES = [tir.Var(name, "int64") for name in "nmk"]
N, M, K = DIMS = [*map(from_tir, VARIABLES)]


def truncated(a, b):
    return math.trunc(Fraction(a, b))


#: Each function of dims, with the same of ints.
FUNCTIONS = [(f, f) for f in (operator.add, operator.sub, operator.mul, operator.mul, operator.floordiv, operator.mod)]
FUNCTIONS += [(dim.maximum, max), (dim.minimum, min), (dim.trunc_div, truncated), (lambda a, _: -a,) * 2]
TIR = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "FloorDiv": operator.floordiv}
TIR |= {"FloorMod": operator.mod, "Div": truncated, "Max": max, "Min": min, "NE": operator.ne, "LT": operator.lt}
TIR |= {"And": operator.and_, "Mod": lambda a, b: a - b * truncated(a, b)}


def evaluate(expr, values):
    if isinstance(expr, tir.IntImm):
        return expr.value
    if isinstance(expr, tir.Var):
        return next(value for variable, value in zip(VARIABLES, values, strict=True) if variable.same_as(expr))
    if isinstance(expr, tir.Cast):
        return evaluate(expr.value, values)
    if isinstance(expr, tir.Select):
        return evaluate(expr.true_value if evaluate(expr.condition, values) else expr.false_value, values)
    if type(expr).__name__ == "Call":
        assert expr.op.name == "tir.bitwise_xor"
        return operator.xor(*(evaluate(item, values) for item in expr.args))
    return TIR[type(expr).__name__](evaluate(expr.a, values), evaluate(expr.b, values))


def formula(rng, values, depth):
    """A random dim, and its value."""
    if depth == 0:
        return rng.choice([*zip(DIMS, values, strict=True), *[(rng.randint(-6, 6),) * 2] * 2])
    (a, x), (b, y) = (formula(rng, values, rng.randrange(depth)) for _ in "ab")
    on_dims, on_ints = rng.choice(FUNCTIONS)
    if y == 0 and on_ints in (operator.floordiv, operator.mod, truncated):
        return a, x
    return on_dims(a, b), on_ints(x, y)


def cases(seed, count=500):
    rng = random.Random(seed)
    for _ in range(count):
        values = [rng.randint(0, 13) for _ in VARIABLES]
        yield values, *formula(rng, values, 3), *formula(rng, values, 2)


def test_arithmetic_is_pythons_in_shapes_and_in_kernels():
    for values, a, x, _, _ in cases(0):
        assert evaluate(to_tir(a), values) == x, a
        assert evaluate(to_index(a), values) == x, a
        assert evaluate(to_index(from_tir(to_tir(a))), values) == x, a
        assert [dtype_of(to_tir(a)), dtype_of(to_index(a))] == ["int64", "int32"]


def test_what_is_said_of_dims_holds_for_their_values():
    for values, a, x, b, y in cases(1):
        assert a != b or (x == y and hash(a) == hash(b))
        assert x >= 0 or not (dim.is_nonnegative(a) or dim.is_nonnegative(from_tir(to_tir(a))))
        if y:
            assert x % y == 0 or not dim.divides(b, a)
            assert a * b // b == a
        common = evaluate(to_tir(dim.gcd(a, b)), values)
        assert x % common == y % common == 0 if common else x == y == 0


def test_products_are_compared_and_divided_by_their_factors():
    assert N * 6 * M == 2 * M * (3 * N) == from_tir(VARIABLES[1] * VARIABLES[0] * 6)
    assert (N * 6 * M // (2 * N), N * 6 % 3, N * M - M * N, N * 0) == (3 * M, 0, 0, 0)
    assert dim.gcd(4 * N * M, 6 * M * K) == 2 * M
    assert [dim.quotient(6 * N, divisor) for divisor in (4, M, N)] == [None, None, 6]
    assert from_tir(tir.Var("n", "int64")) != N


def test_an_exact_division_can_be_undone():
    rows, columns = unnamed(), unnamed()
    assert dim.exact_div(6 * rows, 4) * 4 == 6 * rows
    assert dim.exact_div(rows, columns) * columns == rows != columns
    assert [*map(dim.is_named, (rows, N + rows, N + 1, 3))] == [False, False, True, True]


def test_a_computed_formula_is_alike_to_one_that_is_read():
    (n, m, _), rows = VARIABLES, unnamed()
    assert dim.are_alike(N + M, from_tir(m + n)) and dim.are_alike(dim.minimum(N, M) + 1, from_tir(tir.min(n, m) + 1))
    assert dim.are_alike(rows + N, rows + N)
    assert not any(dim.are_alike(N + M, other) for other in (N + K, N - M, N + rows, 2))


def test_a_long_sum_does_not_overflow_the_stack():
    total = sum([N, M] * 1000)
    assert total == sum([N, M] * 1000)
    assert dtype_of(to_index(total)) == "int32"


def test_symbolic_dims_have_no_order():
    with pytest.raises(TypeError):
        max(N, M)


def test_with_a_tir_expression_a_dim_gives_an_index():
    index = VARIABLES[2].astype("int32")
    assert [evaluate(expr, [2, 3, 7]) for expr in (index * N, N * index, index - M, M - index)] == [14, 14, 4, -4]


@relax_only
def test_a_shape_shows_symbolic_dims_as_strings():
    from tvm import relax

    n = VARIABLES[0]
    x = relax.Var("x", relax.TensorType([n, n * 2, 3], "float32"))
    [node] = dialects.of(x).read(relax.Function([x], x)).inputs
    assert node.shape == ("n", "n * 2", 3)
    assert isinstance(node.shape[0], str)
    assert node.shape[0].expr.same_as(n)
    assert node.dims == (N, 2 * N, 3)

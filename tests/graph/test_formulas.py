"""The canonical form of dims, against Python's integers."""

import itertools
import json
import operator

import numpy as np

from relayx.graph import dim, formulas
from relayx.graph.formulas import broadcast, is_at_most, simplified, variable

N, M = variable("n"), variable("m")
POINTS = list(itertools.product([0, 1, 2, 3, 7, 12, 65], repeat=2))
PYTHON = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "max": max, "min": min}


def drawn(rng, depth):
    """A function of two extents, which takes ints and dims alike."""
    if not depth:
        choice, number = rng.integers(3), int(rng.integers(-4, 9))
        return lambda n, m: (n, m, number)[choice]
    a, b, divisor = drawn(rng, depth - 1), drawn(rng, int(rng.integers(depth))), int(rng.integers(1, 7))
    step = [
        *(operator.add, operator.sub, operator.mul, dim.maximum, dim.minimum),
        lambda x, _: x // divisor,
        lambda x, _: x % divisor,
        lambda x, _: dim.trunc_div(x, divisor),
        lambda x, y: x // dim.maximum(y, 1),
    ][rng.integers(9)]
    return lambda n, m: step(a(n, m), b(n, m))


def at(formula, n, m):
    return formulas.computed(formulas.record(formula), lambda item: {"n": n, "m": m}.get(item, item), PYTHON)


def test_random_formulas_keep_their_value_and_their_form():
    for seed in range(300):
        function = drawn(np.random.default_rng(seed), 4)
        formula = simplified(function(N, M))
        assert [at(formula, *point) for point in POINTS] == [function(*point) for point in POINTS], seed
        assert formulas.from_record(json.loads(json.dumps(formulas.record(formula)))) == formula, seed
        assert formulas.substituted(formula, {N: 12, M: 7}) == function(12, 7), seed


def test_what_is_proved_holds():
    proved = 0
    for seed in range(300):
        rng = np.random.default_rng(seed)
        a, b = drawn(rng, 2), drawn(rng, 2)
        if is_at_most(simplified(a(N, M)), simplified(b(N, M))):
            proved += 1
            assert all(a(*point) <= b(*point) for point in POINTS), seed
    assert proved > 40


def test_a_broadcast_is_the_largest_extent_but_for_0_and_1():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        a, b, c = (formulas.maximum(simplified(drawn(rng, 1)(N, M)), 0) for _ in range(3))
        formula = broadcast(broadcast(a, b), c)
        for point in POINTS:
            extents = {at(extent, *point) for extent in (a, b, c)}
            assert at(formula, *point) == (0 if extents == {0, 1} else max(extents)), seed


def test_a_broadcast_simplifies():
    assert broadcast(N, N, 1) == broadcast(N, formulas.minimum(N, 512)) == broadcast(formulas.minimum(N, 1), N) == N
    assert broadcast(simplified(N + 1), simplified(M + 1)) == simplified(dim.maximum(N + 1, M + 1))
    assert broadcast(broadcast(N, M), M) == broadcast(M, N) == formulas.from_relax(dim.broadcast(N, M))
    assert broadcast(broadcast(N, M), broadcast(M, variable("k"))) == broadcast(N, M, variable("k"))


def test_the_usual_extents_are_found_equal_or_ordered():
    assert simplified(((N - 1) // 2 + 1 - 1) // 2 + 1) == simplified((N + 3) // 4)
    assert simplified(N * (M + 2) - M * N) == simplified(N + N)
    assert simplified(dim.minimum(N, formulas.MAX_EXTENT)) == N
    assert is_at_most(simplified(N // 2 * 2), N)
    assert is_at_most(simplified(dim.minimum(N + M, 1024) - dim.minimum(M, 1024)), N)
    assert not is_at_most(N, simplified(N // 2 * 2))

"""Loops. A short one of a known count is unrolled; any other becomes two functions of the module.

One function is a step. The other takes a level, and runs up to 2^level steps by calling itself twice with the level
below. Neither virtual machine has tail calls, so this keeps the stack and the live tensors logarithmic in the number of
steps, and copies each row of a stacked output a logarithmic number of times.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from relayx.errors import Error
from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.inputs import Input
from relayx.frontends.common.ops.control import Body, branch
from relayx.frontends.common.values import IMPORTER, Function, Value, constant
from relayx.graph.dim import Dim

#: The most steps that are unrolled.
MAX_UNROLLED = 64
_LEVELS = 48


@dataclass(eq=False)
class Rows(Value):
    """An output of a step that is any number of rows of the loop's output, rather than one row."""


def while_loop(body: Body, going: Value, state: Sequence[Value], captured: Sequence[Value]) -> list[Value]:
    """Runs `body(*state, *captured)` while `going` is true, and returns the last state and then the stacked outputs.

    The body returns the next `going`, the next state, and any outputs to stack. It may read no other value of the
    graph around it than `captured`. A state keeps its rank and its dtype, but not always its extents.
    """
    importer, count = IMPORTER.get(), len(state)
    passed = [x for x in dict.fromkeys(captured) if x.array is None]

    def with_rows(*operands: Value) -> list[Value]:
        results = body(*operands)
        return results[: 1 + count] + [x if isinstance(x, Rows) else tk.unsqueeze(x, 0) for x in results[1 + count :]]

    step = _step_function(with_rows, state, captured, passed)
    stacks = [replace(kind, shape=(None, *(kind.shape or ())[1:])) for kind in step.results[1 + count :]]
    run = Function(f"{step.name}s", [Input("level", (), "int32"), *step.params], [*step.results[: 1 + count], *stacks])

    def steps(level: Value, *operands: Value) -> list[Value]:
        def two() -> list[Value]:
            first = importer.call(run, [below := level - 1, *operands])

            def rest() -> list[Value]:
                second = importer.call(run, [below, *first[1 : 1 + count], *operands[count:]])
                pairs = zip(first[1 + count :], second[1 + count :], strict=True)
                return second[: 1 + count] + [tk.concat(pair, 0) for pair in pairs]

            return branch(first[0], then_branch=rest, else_branch=lambda: first)

        return branch(level > 0, then_branch=two, else_branch=lambda: importer.call(step, operands))

    def never() -> list[Value]:
        extents = _extents_by_name(step.params, [*state, *passed])
        shapes = [[n if isinstance(n, int) else extents.get(n, 0) for n in kind.shape or ()] for kind in stacks]
        return [*state, *(tk.broadcast_to(constant(0, k.dtype), s) for k, s in zip(stacks, shapes, strict=True))]

    importer.define(run, steps)
    start = [constant(_LEVELS, "int32"), *state, *passed]
    return branch(going, then_branch=lambda: importer.call(run, start)[1:], else_branch=never)


def _extents_by_name(kinds: Sequence[Input], values: Sequence[Value]) -> dict[Any, tk.Extent]:
    pairs = zip(kinds, values, strict=True)
    return {n: tk.extent(x, i) for kind, x in pairs for i, n in enumerate(kind.shape or ()) if isinstance(n, str)}


def _step_function(body: Body, state: Sequence[Value], captured: Sequence[Value], passed: list[Value]) -> Function:
    """Defines the function of one step. An extent of the state that a step changes is made dynamic, in a new try."""
    importer, names = IMPORTER.get(), dict[Dim, str]()

    def kind_of(x: Value, number: int) -> Input:
        shape = tuple(n if isinstance(n, int) else names.setdefault(n, f"extent{len(names)}") for n in x.shape)
        return Input(f"value{number}", shape, x.dtype)

    kinds = [*map(kind_of, [*state, *passed], itertools.count())]
    function = Function(f"relayx_loop{next(importer.serials)}_step", kinds, [])

    def step(*params: Value) -> list[Value]:
        extents = _extents_by_name(function.params, params)
        known = {dim: extents[name] for dim, name in names.items() if name in extents}
        inner = {x: _with_entries(x, own, known) for x, own in zip(passed, params[len(state) :], strict=True)}
        going, *results = body(*params[: len(state)], *(inner.get(x) or constant(x.array) for x in captured))
        own = {
            dim: name
            for kind, x in zip(function.params, params, strict=True)
            for dim, name in zip(x.shape, kind.shape or (), strict=True)
        }
        found = [Input("", tuple(n if isinstance(n, int) else own.get(n) for n in x.shape), x.dtype) for x in results]
        kept = [_common(old, new) for old, new in zip(function.params[: len(state)], found, strict=False)]
        function.results = [Input("going", (), "bool"), *kept, *found[len(state) :]]
        return [tk.reshape(going, []), *results]

    defined = dict(importer.functions)
    while True:
        importer.define(function, step)
        if (kept := function.results[1 : 1 + len(state)]) == function.params[: len(state)]:
            return function
        function.params[: len(state)], importer.functions = kept, dict(defined)


def _common(old: Input, new: Input) -> Input:
    before, after = old.shape or (), new.shape or ()
    if (len(before), old.dtype) != (len(after), new.dtype):
        raise Error("a step changes the rank or the type of the loop's state: make them stay the same")
    return replace(old, shape=tuple(a if a == b else None for a, b in zip(before, after, strict=True)))


def _with_entries(outer: Value, inner: Value, extents: dict[Dim, tk.Extent]) -> Value:
    """Returns a captured shape with the entries that are constants, or extents of the function's parameters."""
    if outer.entries is None or outer.rank > 1 or outer.dtype != "int64":
        return inner
    pairs = zip(outer.entries.flat, tk.unpack(inner, "shape"), strict=True)
    return tk.reshape(tk.pack([n if isinstance(n, int) else extents.get(n, read) for n, read in pairs]), outer.shape)


def counted(body: Body, count: tk.Extent, state: Sequence[Value], captured: Sequence[Value]) -> list[Value]:
    """Runs `body(index, *state, *captured)` `count` times in a loop. It returns the state, then rows to stack."""

    def step(index: Value, *operands: Value) -> list[Value]:
        *others, end = operands
        return [index + 1 < end, index + 1, *body(index, *others)]

    end = constant(0).like(count)
    results = while_loop(step, end > 0, [constant(0), *state], [*captured, end])[1:]
    return results[: len(state)] + [tk.reshape(x, [count, *tk.extents(x)[1:]]) for x in results[len(state) :]]


def scan(
    body: Body, state: Sequence[Value], sequences: Sequence[tuple[Value, int, bool]], captured: Sequence[Value]
) -> list[Value]:
    """Runs `body(*state, *items, *captured)` over sequences, each with its axis and whether it is read backwards.

    Returns the last state, and then the body's other results, stacked in the order of the steps.
    """
    count, state = tk.extent(*sequences[0][:2]), list(state)
    tensors = []
    for x, axis, _ in sequences:
        sizes = tk.extents(x)
        sizes[axis] = count
        tensors.append(tk.conformed(x, sizes))
    if isinstance(count, int) and 0 < count <= MAX_UNROLLED:
        rows = []
        for index in range(count):
            pairs = zip(tensors, sequences, strict=True)
            items = [tk.pick(x, axis, count - 1 - index if back else index) for x, (_, axis, back) in pairs]
            results = body(*state, *items, *captured)
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        return state + [tk.stack(column, 0) for column in zip(*rows, strict=True)]

    def step(index: Value, *operands: Value) -> list[Value]:
        items, index = [], tk.reshape(index, [1])
        for x, (_, axis, back) in zip(operands[len(state) :], sequences, strict=False):
            items.append(tk.squeeze(tk.take(x, tk.extent(x, axis) - 1 - index if back else index, axis), axis))
        return body(*operands[: len(state)], *items, *operands[len(state) + len(items) :])

    return counted(step, count, state, [*tensors, *captured])

"""Loop, Scan, and the test for an optional input."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import loops
from relayx.frontends.common.values import Value, constant
from relayx.frontends.onnx.ops.registry import Subgraph, rule
from relayx.frontends.onnx.ops.sequences import Pieces, TensorList, joined

#: The most steps of a loop over constants that are computed at load.
_MAX_FOLDED = 4096


@rule("Loop")
def loop(trips: Value | None, condition: Value | None = None, *initial: Value, body: Subgraph) -> list[Value]:
    """Unrolls the first steps for as long as it is known that they run, unless there may be too many."""
    limit = tk.unpack(tk.reshape(trips, [1]), "trip count")[0] if trips else None
    going, state, rows = condition or constant(True), list(initial), list[list[Value]]()
    if limit is None and not condition:
        raise tk.invalid("it has neither a trip count nor a condition, so it never ends")
    most = _MAX_FOLDED if all(x.array is not None for x in (*state, *body.captured)) else loops.MAX_UNROLLED
    while (limit is None or (isinstance(limit, int) and limit <= most)) and len(rows) < most:
        if going.array is None or not going.array.item() or (limit is not None and len(rows) >= limit):
            break
        following, *results = body(constant(len(rows)), going, *state)
        going, state = following if condition else going, results[: len(state)]
        rows.append(results[len(state) :])
    stacks = [tk.stack(column, 0) for column in zip(*rows, strict=True)]
    going = tk.reshape(going, [])
    if (going.array is not None and not going.array) or (isinstance(limit, int) and len(rows) >= limit):
        if rows:
            return state + stacks
        going = constant(False)
    rolled = partial(_rolled, first=len(rows), limit=limit, going=going, has_condition=bool(condition))
    results = _with_sequences(rolled, body, state)
    later = results[len(state) :]
    return results[: len(state)] + ([joined(*pair) for pair in zip(stacks, later, strict=True)] if rows else later)


def _with_sequences(run: Callable[..., list[Value]], body: Subgraph, state: list[Value]) -> list[Value]:
    """Runs a loop on tensors alone. A sequence that it reads or appends to is a stack, or the two of `Pieces`."""
    lists = {i: x for i, x in enumerate(state) if isinstance(x, TensorList)}
    tensors = [x for i, x in enumerate(state) if i not in lists]
    read = [x.along(x.pieces.axis) if isinstance(x, TensorList) and x.pieces else x for x in body.captured]
    axes: dict[int, int | None] = {}

    def convert(inputs: Sequence[Value], captured: Sequence[Value]) -> list[Value]:
        given, own, parts = iter(inputs[2:]), {i: TensorList(grows=object()) for i in lists}, iter(captured)
        outer = [_from_tensors(x, parts) for x in read]
        going, *results = body.reading(outer)(*inputs[:2], *(own.get(i) or next(given) for i in range(len(state))))
        appended: list[Value] = []
        for i in lists:
            if not (isinstance(grown := results[i], TensorList) and grown.grows is own[i].grows and grown.items):
                raise tk.unsupported("a loop that carries a sequence and does not append to it")
            axis = axes[i] = _varying_axis(grown.items, captured, inputs)
            if axis is None:
                appended.append(tk.stack(grown.items, 0))
            else:
                pieces = TensorList(items=grown.items).along(axis)
                rows = pieces.rows
                appended += [loops.Rows(rows.shape, rows.dtype, rows.expr, rows.array), pieces.sizes]
        return [going, *(x for i, x in enumerate(results) if i not in lists), *appended]

    results, grown = run(Subgraph([part for x in read for part in _as_tensors(x)], convert), tensors), {}
    for i, before in reversed(lists.items()):
        steps, each, *sizes = tk.extents(stack := results.pop())
        last = tk.reshape(stack, [steps * each, *sizes])
        if (axis := axes[i]) is None:
            grown[i] = before.followed_by(TensorList(stack=last))
        else:
            grown[i] = before.followed_by(TensorList(pieces=Pieces(results.pop(), sizes=last, axis=axis)))
    for i in lists:
        results.insert(i, grown[i])
    return results


def _as_tensors(x: Value | Pieces) -> list[Value]:
    """Returns the tensors in which a captured value enters a loop."""
    return [x.rows, x.sizes] if isinstance(x, Pieces) else [x.stacked() if isinstance(x, TensorList) else x]


def _from_tensors(outer: Value | Pieces, parts: Iterator[Value]) -> Value:
    if isinstance(outer, Pieces):
        return TensorList(pieces=Pieces(next(parts), next(parts), outer.axis))
    return TensorList(stack=next(parts)) if isinstance(outer, TensorList) else next(parts)


def _varying_axis(items: Sequence[Value], captured: Sequence[Value], state: Sequence[Value]) -> int | None:
    """Returns the one axis, if any, along which the tensors that a step appends may differ from those of other steps.

    The extents of captured tensors do not change, and those of the state seldom do.
    """
    for steady in ([*captured, *state], captured):
        known = {size for x in steady for size in x.shape}
        columns = enumerate(zip(*(x.shape for x in items), strict=True))
        axes = [i for i, (size, *rest) in columns if set(rest) - {size} or not (isinstance(size, int) or size in known)]
        if axes:
            return axes[0] if len(axes) == 1 else None
    return None


def _rolled(
    body: Subgraph, state: list[Value], first: int, limit: tk.Extent | None, going: Value, has_condition: bool
) -> list[Value]:
    """Runs the steps from `first` on as a real loop."""
    may_stop, is_stack = not going.array, list[bool]()

    def step(index: Value, *operands: Value) -> list[Value]:
        nonlocal may_stop
        *captured, end = operands[len(state) :]
        following, *results = body.reading(captured)(index, constant(True), *operands[: len(state)])
        following = tk.reshape(following, []) if has_condition else constant(True)
        may_stop = may_stop or not following.array
        is_stack[:] = [i >= len(state) and not isinstance(x, loops.Rows) for i, x in enumerate(results)]
        return [following & (index + 1 < end), index + 1, *results]

    end = constant(0).like(2**62 if limit is None else limit)
    results = loops.while_loop(step, going & (end > first), [constant(first), *state], [*body.captured, end])[1:]
    if may_stop or limit is None or tk.is_from_data(limit):
        return results
    count = limit - first if isinstance(limit, int) else tk.maximum(limit, 0)
    return [tk.reshape(x, [count, *tk.extents(x)[1:]]) if is_stack[i] else x for i, x in enumerate(results)]


@rule("Scan")
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> list[Value]:
    if opset < 9:
        raise tk.unsupported("the batched Scan of opset 8")
    state, scanned, zeros = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:], [0] * num_scan_inputs
    rows = zip(scanned, scan_input_axes or zeros, scan_input_directions or zeros, strict=True)
    sequences = [(x, tk.axis_of(axis, x.rank), bool(backward)) for x, axis, backward in rows]

    def step(*operands: Value) -> list[Value]:
        return body.reading(operands[len(inputs) :])(*operands[: len(inputs)])

    results = loops.scan(step, state, sequences, body.captured)
    stacks, results = results[len(state) :], results[: len(state)]
    zeros = [0] * len(stacks)
    for x, axis, backward in zip(stacks, scan_output_axes or zeros, scan_output_directions or zeros, strict=True):
        order = list(range(1, x.rank))
        order.insert(tk.axis_of(axis, x.rank), 0)
        results.append(tk.transpose(tk.flip(x, 0) if backward else x, order))
    return results


@rule("OptionalHasElement")
def is_given(x: Value | None = None) -> Value:
    return constant(x is not None)

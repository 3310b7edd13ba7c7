"""Reductions, running sums and sorting."""

from relayx.frontends.onnx.ops import toolkit as tk
from relayx.frontends.onnx.ops.registry import rule
from relayx.frontends.onnx.values import Value, emit


@rule("ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin")
def reduction(
    x: Value, axes: tk.Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0, op: str
) -> Value:
    chosen = [] if axes is None else tk.axes_of(axes, x.rank)
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.rank))
    return tk.reduce(op.removeprefix("Reduce"), x, chosen, keepdims)


@rule("GlobalAveragePool GlobalMaxPool")
def global_pool(x: Value, *, op: str) -> Value:
    return tk.reduce("Max" if op == "GlobalMaxPool" else "Mean", x, range(2, x.rank))

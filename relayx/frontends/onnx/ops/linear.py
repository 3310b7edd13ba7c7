"""Matrix products."""

from relayx.frontends.onnx.ops import toolkit as tk
from relayx.frontends.onnx.ops.registry import rule
from relayx.frontends.onnx.values import Value, emit


@rule("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if a.rank == 1:
        return tk.squeeze(matmul(tk.unsqueeze(a, 0), b), -2 if b.rank > 1 else -1)
    if b.rank == 1:
        return tk.squeeze(matmul(a, tk.unsqueeze(b, 1)), -1)
    left, right = a.shape[-1], b.shape[-2]
    if isinstance(left, int) and isinstance(right, int) and left != right:
        raise tk.invalid(f"it multiplies {left} columns by {right} rows")
    return emit("MatMul", a, b)


@rule("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    result = matmul(tk.transpose(a, [1, 0]) if transA else a, tk.transpose(b, [1, 0]) if transB else b)
    if not a.is_float and (alpha % 1 or beta % 1):
        raise tk.unsupported("a fractional factor on integers")
    if alpha != 1:
        result = result * alpha
    return result + (c if beta == 1 else c * beta) if c and beta else result

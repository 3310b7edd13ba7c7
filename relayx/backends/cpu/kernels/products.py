"""Choose the vector kernel for a matrix product."""

from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.kernels import byte_gemm, gemm, paired_gemm
from relayx.backends.toolkit import Contraction, Kernel, View


def emit(e: Emitter, kernel: Kernel, tensor: Contraction, left: View, right: View, may_pair: bool) -> None:
    """Writes a contraction as the product of (batch, rows, depth) and (batch, depth, columns)."""
    if left.dtype == "uint8" and e.machine.byte_pairs:
        byte_gemm.emit_product(e, kernel, tensor, left, right)
    elif not (may_pair and paired_gemm.emit_product(e, kernel, tensor, left, right)):
        gemm.emit_product(e, kernel, left, right, tensor.bias)

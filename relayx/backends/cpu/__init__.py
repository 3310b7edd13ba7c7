"""The `cpu` back end: ops are lowered to a few primitives, fused into kernels, and written as TIR."""

from relayx.backends import Backend
from relayx.backends.cpu.program import generate
from relayx.backends.toolkit import supported_ops


def cpu_backend(*, winograd: bool = True) -> Backend:
    """Returns the back end that the name "cpu" stands for.

    Args:
        winograd: Use Winograd's method for 3x3 and 1-D convolutions where it is faster. Its rounding error is a
            few times larger, and a huge value, an infinity or a NaN in the input disturbs neighbouring pixels.
            On Zen 5, also use his inner product for dense float32 weights, whose error follows a whole row of data.
            On a CPU with AMX, also compute float32 products from operands that are split into two bfloat16 numbers,
            which keep 17 bits. With False, every float32 product is a plain sum of multiply-adds.
    """
    return Backend(
        "cpu",
        ops=supported_ops(),
        codegen=lambda region: generate(region, winograd),
        symbolic_shapes=True,
    )

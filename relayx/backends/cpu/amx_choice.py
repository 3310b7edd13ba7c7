"""Which products AMX can compute, and whether it beats the vector kernels."""

from relayx.backends.cpu import splitting
from relayx.backends.cpu.kernels import amx_gemm, convolution, windows
from relayx.backends.cpu.kernels.amx_operands import BYTES, FORMATS
from relayx.backends.cpu.machine import Machine
from relayx.backends.toolkit import BlockQuantized, Contraction, Convolution, estimate, is_static, narrowed

#: Thinner products have kernels of their own, and would leave most of a tile empty.
_MIN_ROWS, _MIN_COLUMNS = 4, 16
#: With fewer rows or less depth, splitting gains too little to be worth its error.
_MIN_SPLIT_ROWS, _MIN_SPLIT_DEPTH = 16, 64


def beats(machine: Machine, tensor: Contraction, dtype: str, cycles: float) -> bool:
    """Tells whether AMX can compute a product whose data is stored as `dtype`, in clearly less than `cycles`."""
    if dtype not in FORMATS or not machine.tile_dot(FORMATS[dtype].dtype):
        return False
    data, weights = tensor.operands
    if isinstance(weights.base, BlockQuantized) or (FORMATS[dtype] is BYTES and not weights.is_constant):
        return False
    if isinstance(tensor, Convolution) and windows.is_depthwise(machine, data, weights):
        return False
    left, right = convolution.as_product(tensor) if isinstance(tensor, Convolution) else tensor.operands
    (_, rows, depth), columns = left.shape, right.shape[2]
    if not is_static(depth) or estimate(rows) < _MIN_ROWS or estimate(columns) < _MIN_COLUMNS:
        return False
    if dtype == "float32" and (estimate(rows) < _MIN_SPLIT_ROWS or estimate(depth) < _MIN_SPLIT_DEPTH):
        return False
    is_faster = amx_gemm.product_cycles(machine, left, columns, dtype) < amx_gemm.MAX_SHARE * cycles
    return is_faster and (dtype != "float32" or (machine.may_split and _suits_splitting(tensor)))


def _suits_splitting(tensor: Contraction) -> bool:
    """Tells whether a product in float32 has weights that can be split.

    Narrow ones would take more memory. Quantised data stays exact, since its results are about to be rounded.
    """
    weights = tensor.operands[1]
    if not weights.is_constant or tensor.levels is not None:
        return False
    array = weights.array()
    if isinstance(tensor, Convolution):
        return splitting.suits(array.reshape(1, -1, array.shape[-1]))
    return narrowed(array).dtype == "float32" and splitting.suits(array)

"""Choose the products that multiply in 16 or 8 bits, and give each its data in that type.

Floats are rounded to bfloat16 if the user allows it. Quantised operands become integers, and lose nothing.
The narrowing is a map of the whole tensor that a product reads. So it is done once for all the products that read
it, it joins the kernel that computes that tensor, and the wide values are stored only if something else wants them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relayx.backends.cpu import amx_choice, bfloat16, integers, packed_dot
from relayx.backends.cpu.kernels import attention, byte_gemm, convolution, pixels, windows, winograd_1d
from relayx.backends.cpu.kernels.tiles import product_cycles
from relayx.backends.cpu.machine import Dot, Machine
from relayx.backends.cpu.recomputation import eight_bit_source
from relayx.backends.toolkit import (
    BlockQuantized,
    Constant,
    Contraction,
    Convolution,
    Levels,
    Map,
    Tensor,
    ceil_div,
    constant,
    estimate,
    fuse,
    is_static,
    static,
    topological_order,
)

#: To round a vector.
_ROUNDING_CYCLES = 3


def narrow_operands(results: Sequence[Tensor], machine: Machine, may_round: bool, allow_winograd: bool) -> None:
    """Narrows the operands of the contractions that gain from it, in place.

    Attention's two stay as they are, since their operands are used so few times.
    """

    def serves(dot: Dot, tensor: Contraction) -> bool:
        if isinstance(tensor.operands[1].base, BlockQuantized):
            return False
        is_float, rounds = tensor.dtype != "int32", dot.dtype == bfloat16.NUMBER
        is_allowed = (may_round and is_float) if rounds else tensor.levels is not None
        if dot in machine.tile_dots:
            return is_allowed and _is_faster(machine, tensor, dot, allow_winograd)
        if not (is_allowed and _can_pack(machine, tensor, dot)):
            return False
        if dot is machine.byte_pairs and _prefers_int16(machine, tensor, allow_winograd):
            return False
        return not is_float or _is_faster(machine, tensor, dot, allow_winograd)

    def suits(dtype: str, levels: Levels, weights: np.ndarray) -> bool:
        return dtype != "uint8" or not machine.byte_pairs or byte_gemm.is_faster(machine, levels, weights)

    dots = [*machine.dots, *machine.tile_dots, *filter(None, [machine.byte_pairs])]
    dots.sort(key=lambda dot: -packed_dot.elements_per_lane(dot.dtype))
    products = [tensor for tensor in topological_order(results) if isinstance(tensor, Contraction)]
    choices = {tensor: [dot.dtype for dot in dots if serves(dot, tensor)] for tensor in products}
    kernels = attention.join(fuse(results), results, machine) if any(choices.values()) else []
    kept = {member for kernel in kernels if isinstance(kernel, attention.Attention) for member in kernel.members}
    narrowed: dict[tuple[Tensor, integers.Encoding | None], Tensor] = {}
    for tensor, dtypes in choices.items():
        if tensor in kept:
            continue
        encoding = integers.restate(tensor, [dtype for dtype in dtypes if dtype != bfloat16.NUMBER], suits)
        if encoding or bfloat16.NUMBER in dtypes:
            data, weights = tensor.operands
            if (key := _earliest(data.base, encoding, tensor.levels)) not in narrowed:
                narrowed[key] = _narrowed(*key)
            tensor.operands = replace(data, base=narrowed[key]), weights


def uses_amx(machine: Machine, tensor: Contraction, allow_winograd: bool) -> bool:
    """Tells whether a contraction goes to AMX, once its data is narrowed.

    Float32 has to be split, which is allowed where Winograd's method is: both add to the rounding error.
    """
    dtype = tensor.operands[0].dtype
    if not machine.tile_dots or (dtype == "float32" and not allow_winograd):
        return False
    dot = machine.dot(dtype)
    has_rival = dtype == "float32" or (dot is not None and _can_pack(machine, tensor, dot))
    cycles = _cycles(machine, tensor, dot, allow_winograd) if has_rival else math.inf
    return amx_choice.beats(machine, tensor, dtype, cycles)


def _can_pack(machine: Machine, tensor: Contraction, dot: Dot) -> bool:
    """Tells whether a contraction uses register tiles, and the numbers for each lane of `dot` are adjacent in its
    data.
    """
    data, weights = tensor.operands
    run, stride = data.axes[-1][-1] if data.axes[-1] else (1, 0)
    if isinstance(tensor, Convolution):
        if windows.is_depthwise(machine, data, weights):
            return False
        if pixels.can_pad(data, weights):
            return True
        # The window is taken in the order of memory, where an axis that is broadcast would come after the channels.
        run = weights.shape[-2] if all(step for _, step in data.flat) else 1
    return is_static(run) and run % packed_dot.elements_per_lane(dot.dtype) == 0 and stride == 1


def _is_faster(machine: Machine, tensor: Contraction, dot: Dot, allow_winograd: bool) -> bool:
    rounding = _ROUNDING_CYCLES * ceil_div(estimate(tensor.operands[0].base.size), machine.lanes)
    most = _cycles(machine, tensor, None, allow_winograd) - rounding
    if dot in machine.tile_dots:
        return amx_choice.beats(machine, tensor, dot.dtype, most)
    return _cycles(machine, tensor, dot, allow_winograd) < most


def _prefers_int16(machine: Machine, tensor: Contraction, allow_winograd: bool) -> bool:
    """Tells whether int16 is faster than pairs of bytes, as it can be with Winograd's method."""
    wide, narrow = (_cycles(machine, tensor, dot, allow_winograd) for dot in (machine.dot("int16"), machine.byte_pairs))
    return wide < narrow


def _cycles(machine: Machine, tensor: Contraction, dot: Dot | None, allow_winograd: bool) -> float:
    """Estimates the cycles of the vector kernels, with `dot` or else in float32."""
    data, weights = tensor.operands
    if isinstance(tensor, Convolution):
        groups = data.shape[-1] // weights.shape[-2]
        items, rows, columns = groups, tensor.size // weights.shape[-1], weights.shape[-1] // groups
        depth = weights.size // weights.shape[-1]
        if dot and pixels.can_pad(data, weights):
            dot = replace(dot, cost=dot.cost * pixels.channels(data, dot.dtype) / static(data.shape[-1]))
    else:
        (items, rows, depth), columns = data.shape, weights.shape[2]
    cycles = estimate(items) * product_cycles(machine, estimate(rows), estimate(depth), columns, dot)
    if isinstance(tensor, Convolution) and allow_winograd:
        if chosen := convolution.choose_winograd(machine, tensor, dot):
            cycles *= chosen[1].share
        elif not dot and (line := winograd_1d.choose(machine, tensor)):
            cycles *= line.share
    return cycles


def _earliest(
    data: Tensor, encoding: integers.Encoding | None, levels: Levels | None
) -> tuple[Tensor, integers.Encoding | None]:
    """Returns the 8-bit tensor that the data was widened from, if there is one, with the encoding that suits it."""
    if encoding and levels and levels.zero_point is not None and (source := eight_bit_source(data)):
        return source, integers.Encoding(encoding.dtype, None, encoding.shift - levels.zero_point)
    return data, encoding


def _narrowed(source: Tensor, encoding: integers.Encoding | None) -> Tensor:
    """Returns a tensor in `encoding`, or else in bfloat16."""
    if encoding == integers.Encoding(source.dtype, None, 0):
        return source
    if isinstance(source, Constant) and not encoding:
        return constant(bfloat16.rounded_array(source.data)).base
    dtype = encoding.dtype if encoding else bfloat16.NUMBER
    tensor = Map(source.size, dtype, (source.view([source.size]),), encoding or bfloat16.rounded)
    tensor.order = source.order[0], tensor.order[1]
    return tensor

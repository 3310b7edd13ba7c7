"""The fused LSTM. Unless a session keeps its state, that starts at zero in each call, as after a reset in LiteRT."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.extensions import integer_recurrence
from relayx.frontends.common.extensions.integer_recurrence import GATE_BITS
from relayx.frontends.common.ops import recurrent
from relayx.frontends.common.ops.linear import matmul, swapped
from relayx.frontends.common.values import Value, constant
from relayx.frontends.tflite.ops.registry import rule
from relayx.frontends.tflite.tensors import Tensor
from relayx.rules.quantized.fixed_point import Multiplier, narrowed, rescale

_TANH = 4
_MAX_CELL_BITS = 6
#: The input, output, forget and cell gates, by their places in TFLite's order.
_GATES = (0, 3, 1, 2)


def _real(weights: Tensor) -> Value:
    """Dequantises 8-bit weights, which are signed even if an old file says uint8. LiteRT rounds the activations too."""
    if not weights.is_quantised:
        return weights.value
    return weights.value.astype("int8").astype("float32") * weights.spread(weights.scales)


@rule("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    x: Tensor,
    *operands: Tensor | None,
    intermediates: Sequence[Tensor],
    fused_activation_function: int = 0,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Value:
    """`proj_clip` and `asymmetric_quantize_inputs` concern only a projection and quantised weights."""
    groups = [[operands[first + gate] for gate in _GATES] for first in (0, 4, 11)]
    if any([*operands[8:11], *operands[15:17], *operands[19:]]) or not all(map(all, groups)):
        raise tk.unsupported("an LSTM with peepholes, a projection, layer norms or coupled gates")
    if fused_activation_function != _TANH:
        raise tk.unsupported("an LSTM whose activation is not tanh")
    outer, inner, biases = ([part for part in group if part] for group in groups)
    variables = [state for state in operands[17:19] if state]
    if x.value.rank != 3 or len(variables) != 2:
        raise tk.invalid("it needs a sequence of rank 3 and two states")
    sequence = x.value if time_major else tk.transpose(x.value, [1, 0, 2])
    shape = [tk.extent(sequence, 1), inner[0].value.shape[1]]
    states = [
        tk.reshape(state.held, shape) if state.held else tk.broadcast_to(constant(state.reset_value), shape)
        for state in variables
    ]
    if all(item.dtype == "float32" for item in (x, *biases, *variables)):
        y, *last = _on_floats(sequence, (outer, inner, biases), states, cell_clip)
    else:
        shares = _input_shares(replace(x, held=sequence), outer, biases)
        y, *last = _on_integers(shares, inner, variables, states, intermediates, cell_clip)
    for state, value in zip(variables, last, strict=True):
        if state.is_variable:
            state.held = value
    return y if time_major else tk.transpose(y, [1, 0, 2])


def _on_floats(x: Value, groups: Sequence[list[Tensor]], states: list[Value], cell_clip: float) -> list[Value]:
    outer, inner, bias = (tk.unsqueeze(tk.concat([*map(_real, group)], 0), 0) for group in groups)
    states = [tk.unsqueeze(state, 0) for state in states]
    y, *last = recurrent.layer("lstm", x, (outer, inner), (bias, None), states, reverse=0, cell_clip=cell_clip)
    return [tk.squeeze(y, 2), *(tk.squeeze(state, 0) for state in last)]


def _require(dtype: str, *tensors: Tensor) -> None:
    if other := next((x for x in tensors if x.dtype != dtype), None):
        raise tk.unsupported(f"an LSTM on integers whose tensor {other.name!r} is {other.dtype}, and not {dtype},")


def _gate_factors(x: Tensor, weights: list[Tensor]) -> list[np.float32]:
    """Returns the factor that brings each gate's product to fixed point."""
    return [part.scale * x.scale * np.float32(2 ** (15 - GATE_BITS)) for part in weights]


def _joined(weights: list[Tensor]) -> Value:
    return swapped(tk.concat([part.value for part in weights], 0))


def _input_shares(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Value:
    """Returns the input's int16 share of the gates, for all steps."""
    _require("int8", x, *weights)
    _require("int32", *biases)
    sums = matmul(x.centred(), _joined(weights).astype("int32")) + tk.concat([part.value for part in biases], 0)
    return narrowed(rescale(sums, np.repeat(_gate_factors(x, weights), weights[0].value.shape[0])), "int16")


def _on_integers(
    shares: Value,
    weights: list[Tensor],
    variables: list[Tensor],
    states: list[Value],
    intermediates: Sequence[Tensor],
    cell_clip: float,
) -> list[Value]:
    (hidden, cell), matrix = variables, _joined(weights)
    _require("int8", hidden, *weights)
    _require("int16", cell)
    if len(intermediates) != 5 or matrix.shape != (shares.shape[2] // 4, shares.shape[2]):
        raise tk.invalid("it needs five intermediate tensors, and recurrent weights that fit its gates")
    cell_bits, product = 15 + math.log2(cell.scale), intermediates[4]
    if abs(cell_bits - round(cell_bits)) > 1e-3 or not 0 <= round(cell_bits) <= _MAX_CELL_BITS:
        raise tk.invalid(f"the scale of its cell is {cell.scale}, which is no power of two from 2^-15 to 2^-9")
    by = Multiplier.of([*_gate_factors(hidden, weights), np.float32(2.0**-30 / float(product.scale))])
    return integer_recurrence.lstm(
        shares,
        matrix,
        *states,
        fractions=by.fraction.tolist(),
        exponents=by.exponent.tolist(),
        zero_points=[hidden.zero, product.zero],
        cell_bits=round(cell_bits),
        cell_clip=int(np.minimum(np.float32(cell_clip) / cell.scale, cell.limits[1])),
    )

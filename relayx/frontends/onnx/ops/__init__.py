"""Each supported ONNX op, restated in plain ops. Importing a family registers its rules."""

from relayx.frontends.onnx.ops import (  # noqa: F401
    activations,
    control,
    convolution,
    elementwise,
    indexing,
    linear,
    normalisation,
    pooling,
    quantised,
    recurrent,
    reductions,
    resampling,
    shapes,
)
from relayx.frontends.onnx.ops.registry import RULES

__all__ = ["RULES"]

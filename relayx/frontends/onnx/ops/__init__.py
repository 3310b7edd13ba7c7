"""Each supported ONNX op, restated in plain ops. Importing a family registers its rules."""

from relayx.frontends.onnx.ops import (
    elementwise,
    indexing,
    linear,
    normalisation,
    reductions,
    shapes,
    windows,
)
from relayx.frontends.onnx.ops.registry import RULES

__all__ = ["RULES", "elementwise", "indexing", "linear", "normalisation", "reductions", "shapes", "windows"]

"""Each TFLite op that TVM's converters do not take, restated in plain ops. Importing a family registers its rules."""

from relayx.frontends.tflite.ops import (  # noqa: F401
    activations,
    arithmetic,
    indexing,
    pooling,
    products,
    resizing,
    shapes,
    softmax,
)
from relayx.frontends.tflite.ops.registry import RULES

__all__ = ["RULES"]

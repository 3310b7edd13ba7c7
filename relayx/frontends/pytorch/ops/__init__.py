"""The conversion rules for ATen ops. Importing a family registers its rules."""

from relayx.frontends.pytorch.ops import (  # noqa: F401
    activations,
    elementwise,
    indexing,
    noise,
    normalisation,
    pooling,
    products,
    quantised,
    recurrent,
    reductions,
    resampling,
    scalars,
    searching,
    shapes,
    vision,
)
from relayx.frontends.pytorch.ops.complex_numbers import complex_rule_for
from relayx.frontends.pytorch.ops.registry import RULES, name_of, rule_for

__all__ = ["RULES", "complex_rule_for", "name_of", "rule_for"]

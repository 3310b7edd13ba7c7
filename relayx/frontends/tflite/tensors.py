"""A TFLite tensor: its values, and the scale and zero point that give them meaning."""

from dataclasses import dataclass

import numpy as np

from relayx.errors import Error
from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import quantized
from relayx.frontends.common.tensors import ELEMENT_TYPES
from relayx.frontends.common.values import Skipped, Value
from relayx.graph.quantized import Rounding
from relayx.rules.quantized.fixed_point import Encoding, nearest

Bounds = tuple[float, float]
UNBOUNDED = (-np.inf, np.inf)
COMPLEX = "complex64"


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]  # in the file, so before any input is resized
    signature: tuple[int | None, ...]  # None where a dimension may be resized
    scales: np.ndarray  # none, one, or one for each position along `axis`
    zeros: np.ndarray
    axis: int
    unsupported: str  # a feature of it that cannot be imported, if any
    held: Value | None = None
    feeds_quantize: bool = False  # whether float ops lead from it to a QUANTIZE
    is_lost: bool = False  # whether an obstacle leaves it without a value
    is_variable: bool = False  # whether the op that reads it also writes it, for the next call
    resource: str | None = None  # the name of the resource variable whose handle it is

    @property
    def fault(self) -> str | None:
        """The reason why the tensor cannot be imported, as the rest of a sentence, or None if it can be."""
        unsupported = self.unsupported
        if self.dtype not in (*ELEMENT_TYPES, "resource", COMPLEX):
            unsupported = f"the type {self.dtype}"
        return f"has {unsupported}, which is not supported: convert the model without it" if unsupported else None

    @property
    def value(self) -> Value:
        if self.is_lost or self.fault:
            raise Skipped
        if self.dtype == "resource":
            raise tk.unsupported(f"passing the resource {self.name!r} to this op")
        if self.held is None:
            raise Error(f"tensor {self.name!r} is used before any op yields it: convert the model again")
        return self.held

    @property
    def is_quantised(self) -> bool:
        return self.dtype in ("int8", "uint8")

    @property
    def limits(self) -> tuple[int, int]:
        return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)

    @property
    def scale(self) -> np.float32:
        """The per-tensor scale, as a float32 so that arithmetic on it rounds where LiteRT's does."""
        self._check_quantisation(1)
        return self.scales[0]

    @property
    def zero(self) -> int:
        self._check_quantisation(1)
        return int(self.zeros[0])

    @property
    def has_one_scale(self) -> bool:
        return self.is_quantised and len(self.scales) == len(self.zeros) == 1 and 0 < self.scales[0] < np.inf

    @property
    def reset_value(self) -> np.ndarray:
        """The scalar that fills a variable tensor at first. It stands for 0."""
        return np.array(self.zero if self.is_quantised else 0, self.dtype)

    def clamp(self, bounds: Bounds) -> tuple[int, int]:
        """Quantises real bounds to the tensor's integers."""
        if bounds == UNBOUNDED:
            return self.limits
        low, high = np.clip(nearest(np.array(bounds, "float32") / self.scale) + self.zero, *self.limits)
        return int(low), int(high)

    def encoding(self) -> Encoding:
        """Returns the scale and the zero point, for an op whose integer arithmetic is written out at load."""
        return Encoding(self.dtype, self.scale, self.zero, self.limits)

    def quantization(self, axis: int | None = None) -> quantized.Quantization:
        """Returns the scales and the zero points for a layer that stays whole, and records whose layer that is.

        They may lie along `axis`, if one is given.
        """
        scales = self.scale if axis is None else self.scales_along(axis)
        if not self.is_quantised:
            raise tk.unsupported(f"a quantised layer with a tensor of {self.dtype}")
        quantized.follow(Rounding.LITERT)
        return quantized.Quantization.of(self.dtype, scales, self.zeros, axis or 0)

    def quantized(self, axis: int | None = None) -> quantized.Quantized:
        return quantized.Quantized(self.value, self.quantization(axis))

    def scales_along(self, axis: int) -> np.ndarray:
        """Returns one scale, or one for each position along an axis."""
        self._check_quantisation(self.value.shape[axis] if axis == self.axis else 1)
        return self.scales if len(self.scales) > 1 else self.scales.reshape(())

    def centred(self, dtype: str = "int32") -> Value:
        """Returns the values minus their zero point."""
        self._check_quantisation(len(self.scales))
        wide = self.value.astype(dtype)
        return wide - self.spread(self.zeros) if self.zeros.any() else wide

    def spread(self, parameters: np.ndarray) -> np.ndarray:
        """Reshapes the scales or the zero points to broadcast over the values."""
        if len(parameters) == 1:
            return parameters.reshape(())
        self._check_quantisation(self.value.shape[self.axis])
        return parameters.reshape([-1] + [1] * (self.value.rank - 1 - self.axis))

    def _check_quantisation(self, channels: int) -> None:
        are_scales = np.isfinite(self.scales).all() and (self.scales >= 0).all() and self.scales.any()
        if not (are_scales and len(self.zeros) and (abs(self.zeros) < 256).all()):
            raise Error(f"tensor {self.name!r} has no valid scale and zero point: quantise the model again")
        if {len(self.scales), len(self.zeros)} - {1, channels}:
            raise Error(f"tensor {self.name!r} cannot have a scale for each channel here: quantise it per tensor")

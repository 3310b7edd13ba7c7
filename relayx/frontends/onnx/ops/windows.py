"""Convolution and pooling. TVM is always given explicit pads: each importer gets some `auto_pad` wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relayx.frontends.onnx.ops import toolkit as tk
from relayx.frontends.onnx.ops.registry import rule
from relayx.frontends.onnx.values import Value, constant, emit

Sizes = Sequence[int]


@dataclass(frozen=True)
class Axis:
    """How a window slides along one spatial axis."""

    size: Any
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def slack(self) -> int:
        return tk.static([self.size])[0] + self.before + self.after - self.reach

    def taps(self) -> np.ndarray:
        """The input position under each element of each window."""
        starts = np.arange(0, self.slack + 1, self.stride) - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def padded_by(self, total: int, auto_pad: str) -> "Axis":
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return replace(self, before=before, after=total - before)

    def rounded_up(self) -> "Axis":
        """Padded for a last, partial window, unless that would start beyond the input."""
        extra = -self.slack % self.stride
        starts_inside = self.slack + extra < self.size + self.before
        return replace(self, after=self.after + extra) if starts_inside else self


def _axes(x: Value, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes) -> list[Axis]:
    count = x.rank - 2
    if not 1 <= count <= 3:
        raise tk.unsupported(f"a window of {count} dimensions")
    if min([*kernel, *strides, *dilations]) < 1 or min(pads, default=0) < 0:
        raise tk.invalid("a kernel size, stride, dilation or pad is out of range")
    ones, pads = [1] * count, pads or [0] * 2 * count
    columns = zip(
        x.shape[2:], kernel, strides or ones, dilations or ones, pads[:count], pads[count:], strict=True
    )
    return [Axis(*column) for column in columns]


def _padded(axis: Axis, auto_pad: str) -> Axis:
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        last = 1 if axis.stride == 1 else (tk.static([axis.size])[0] - 1) % axis.stride + 1
        return axis.padded_by(max(axis.reach - last, 0), auto_pad)
    if auto_pad not in ("NOTSET", "VALID", ""):
        raise tk.unsupported(f"auto_pad={auto_pad!r}")
    return axis.padded_by(0, auto_pad) if auto_pad == "VALID" else axis


def _attrs(axes: list[Axis]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": [axis.before for axis in axes] + [axis.after for axis in axes],
    }


def _slide(op: str, axes: list[Axis], *inputs: Value, **attrs: int) -> Value:
    if any(isinstance(axis.size, int) and axis.slack < 0 for axis in axes):
        raise tk.invalid("its window is larger than its padded input")
    return emit(op, *inputs, **_attrs(axes), **attrs)


def _kernel(weight: Value, kernel_shape: Sizes) -> list[int]:
    kernel = tk.static(weight.shape)[2:]
    if kernel_shape and list(kernel_shape) != kernel:
        raise tk.invalid(f"kernel_shape is {kernel_shape}, but the weights have {kernel}")
    return kernel


def _check_channels(x: Value, wanted: int, weight: Value, group: int) -> None:
    if tk.static(x.shape[1:2]) != [wanted] or group < 1 or weight.shape[0] % group:
        raise tk.invalid(
            f"{x.shape[1]} channels in {group} groups do not fit weights of shape {weight.shape}"
        )


def _biased(x: Value, bias: Value | None) -> Value:
    if bias and tk.static(bias.shape) != [x.shape[1]]:
        raise tk.invalid(f"a bias of shape {bias.shape} does not fit {x.shape[1]} channels")
    return x + tk.along(bias, 1, x.rank) if bias else x


@rule("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    axes = [
        _padded(axis, auto_pad) for axis in _axes(x, _kernel(weight, kernel_shape), strides, dilations, pads)
    ]
    _check_channels(x, weight.shape[1] * group, weight, group)
    return _biased(_slide("Conv", axes, x, weight, group=group), bias)


@rule("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
    outputs: int,
) -> list[Value]:
    axes = [_padded(axis, auto_pad) for axis in _axes(x, kernel_shape, strides, dilations, pads)]
    axes = [axis.rounded_up() for axis in axes] if ceil_mode else axes
    return [_slide("MaxPool", axes, x)]

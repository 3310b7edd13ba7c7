"""Choose how to compute a convolution: channel by channel, by Winograd's method, or as one matrix product."""

import operator
from dataclasses import replace

import numpy as np

from relayx.backends.cpu import packed_dot
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.kernels import (
    im2col,
    pixels,
    products,
    space_to_depth,
    windows,
    winograd,
    winograd_1d,
    winograd_3d,
    winograd_plan,
    winograd_small,
)
from relayx.backends.cpu.kernels.maps import emit_assemble
from relayx.backends.cpu.machine import Dot, Machine
from relayx.backends.toolkit import (
    Assemble,
    Convolution,
    Kernel,
    View,
    coalesce,
    constant,
    estimate,
    is_static,
    pad,
    static,
)

#: A restated convolution must also pay for a copy of its image.
_MAX_RESTATED_SHARE = 0.85


def emit_convolution(e: Emitter, kernel: Kernel, tensor: Convolution, allow_winograd: bool) -> str:
    """Writes a convolution, and returns the name of the method that it chose."""
    image, weights = tensor.operands
    if windows.is_depthwise(e.machine, image, weights):
        windows.emit_depthwise(e, kernel, tensor)
        return "depthwise"
    if e.machine.is_microcontroller:
        im2col.emit(e, kernel, tensor)
        return "convolution"
    if allow_winograd and (chosen := choose_winograd(e.machine, tensor, e.machine.dot(image.dtype))):
        restated, plan = chosen
        if restated is not tensor:
            space_to_depth.emit_image(e, tensor, restated)
        method = winograd_small if plan.is_small else winograd_3d if plan.planes > 1 else winograd
        method.emit(e, kernel, restated, plan)
        return "winograd"
    if allow_winograd and (line := winograd_1d.choose(e.machine, tensor)):
        winograd_1d.emit(e, kernel, tensor, line)
        return "winograd"
    products.emit(e, kernel, tensor, *emit_operands(e, tensor), may_pair=allow_winograd)
    return "convolution"


def choose_winograd(
    machine: Machine, tensor: Convolution, dot: Dot | None
) -> tuple[Convolution, winograd_plan.Plan] | None:
    """Returns the convolution to compute by Winograd's method in 2D or 3D, and its plan, if that is cheaper."""
    restated = (None if dot else space_to_depth.restated(tensor)) or tensor
    if not (plan := winograd_plan.choose(machine, restated, dot)):
        return None
    share = plan.share * static(restated.operands[1].size) / static(tensor.operands[1].size)
    return (restated, replace(plan, share=share)) if restated is tensor or share < _MAX_RESTATED_SHARE else None


def emit_operands(e: Emitter, tensor: Convolution) -> tuple[View, View]:
    """Returns the operands of `as_product`, after writing the padded image if there is one."""
    left, right = as_product(tensor)
    if isinstance(left.base, pixels.Padded):
        pixels.emit(e, left.base)
    elif left.base is not tensor.operands[0].base:
        assert isinstance(left.base, Assemble)
        emit_assemble(e, left.base)
    return left, right


def as_product(tensor: Convolution) -> tuple[View, View]:
    """Returns the windows as (group, pixel, depth), and the weights as (group, depth, output channel)."""
    (image, weights), window = tensor.operands, tensor.window
    widths = []
    for axis, extent in enumerate(image.shape[1:-1]):
        reach = (window.output[axis] - 1) * window.strides[axis] + (window.size[axis] - 1) * window.dilation[axis] + 1
        after = max(static(reach - window.before[axis] - extent), 0) if is_static(extent) else window.after[axis]
        widths.append((window.before[axis], after))
    if packed_dot.elements_per_lane(image.dtype) > 1 and pixels.can_pad(image, weights):
        padded = pixels.padded(image, widths, tensor.padding)
        added = static(padded.shape[-1] - image.shape[-1])
        weights = constant(np.pad(weights.array(), [*[(0, 0)] * len(widths), (0, added), (0, 0)]))
    else:
        padded = pad(image, [(0, 0), *widths, (0, 0)], constant(tensor.padding, image.dtype))

    *_, inputs, outputs = weights.shape
    groups, rank = padded.shape[-1] // inputs, len(window.size)
    *spatial, channel = (padded.stride(axis) or 0 for axis in range(1, rank + 2))
    places = [(n, step * stride) for n, step, stride in zip(window.output, window.strides, spatial, strict=True)]
    taps = [*zip(window.size, map(operator.mul, window.dilation, spatial), strict=True), (inputs, channel)]
    # The depth runs through the window in the order of memory, whichever layout the image has.
    order = sorted(range(rank + 1), key=lambda axis: -estimate(taps[axis][1]))
    axes = (
        coalesce([(groups, inputs * channel)]),
        coalesce([*padded.axes[0], *places]),
        coalesce(taps[i] for i in order),
    )
    matrix = weights.transpose([*order, rank + 1]).merge(rank + 1, 1)
    right = matrix.reshape((matrix.shape[0], groups, outputs // groups))
    assert right is not None
    return View(padded.base, padded.offset, axes), right.transpose((1, 0, 2))

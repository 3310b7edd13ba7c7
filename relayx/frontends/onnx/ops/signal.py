"""DFT, STFT and mel filters. The last axis of a signal has its real part, and its imaginary part if it has one."""

from functools import partial

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops import control, shapes
from relayx.frontends.common.ops.fourier import MAX_DIRECT, Complex, real_inverse, transform
from relayx.frontends.common.ops.linear import matmul
from relayx.frontends.common.tensors import dtype_of
from relayx.frontends.common.values import Value, constant, emit
from relayx.frontends.onnx.ops import fourier_rounding
from relayx.frontends.onnx.ops.registry import arithmetic, rule


def _parts(x: Value) -> Complex:
    if tk.static(x.shape[-1:]) not in ([1], [2]):
        raise tk.invalid(f"the last axis of {x} is neither a real nor a complex number")
    return tk.pick(x, -1, 0), tk.pick(x, -1, 1) if x.shape[-1] == 2 else None


def _scalar(x: Value) -> tk.Extent:
    return tk.unpack(tk.reshape(x, [1]), "length")[0]


def _bins(length: tk.Extent, onesided: int) -> tk.Extent:
    return tk.divided(length, 2) + 1 if onesided else length


def _fitted(x: Value, length: tk.Extent) -> Value:
    """Cuts or pads with zeros the axis before the last."""
    if isinstance(length, int) and length == x.shape[-2]:
        return x
    size, at = tk.extent(x, -2), tk.positions(length)
    return tk.take(tk.pad(x, [(0, 0)] * (x.rank - 2) + [(0, 1), (0, 0)]), tk.minimum(at, size), -2)


def _spectrum(x: Complex, length: tk.Extent, onesided: int, is_windowed: bool = False) -> Value:
    """Returns the forward transform, with its parts along a new last axis."""
    (real, imaginary), bins = x, _bins(length, onesided)
    is_direct = isinstance(length, int) and 0 < length <= MAX_DIRECT
    if imaginary or real.dtype != "float32" or not is_direct:
        return tk.stack(transform(x, bins, -1), -1)
    parts = fourier_rounding.matrix(*tk.static([length, bins]), is_windowed=is_windowed)
    return tk.stack([matmul(real, part) for part in parts], -1)


@arithmetic("DFT")
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Value:
    along = partial(_along, x, length, inverse, onesided)
    if isinstance(axis, Value) and axis.array is None:
        axis = tk.reshape(axis, [])
        return control.switch(tk.where(axis < 0, axis + x.rank, axis), [partial(along, n) for n in range(x.rank - 1)])
    return along(tk.axis_of((1 if opset < 20 else -2) if axis is None else tk.integers(axis, "axis")[0], x.rank))


def _along(x: Value, given: Value | None, inverse: int, onesided: int, axis: int) -> Value:
    order = [*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1]
    x = shapes.transpose(x, perm=order)
    length, is_mirrored = tk.extent(x, -2), inverse and onesided
    if given or is_mirrored:
        [length] = tk.sized([_scalar(given) if given else (length - 1) * 2])
    if is_mirrored:
        result = tk.unsqueeze(real_inverse(_parts(x), length), -1)
    else:
        parts = _parts(_fitted(x, length) if given else x)
        result = (
            tk.stack(transform(parts, _bins(length, onesided), 1), -1)
            if inverse
            else _spectrum(parts, length, onesided)
        )
    result = result / constant(0).like(length).astype(x.dtype) if inverse else result
    return tk.transpose(result, [order.index(axis) for axis in range(x.rank)])


@arithmetic("STFT")
def stft(
    x: Value, step: Value, window: Value | None = None, frame_length: Value | None = None, *, onesided: int = 1
) -> Value:
    x = tk.unsqueeze(x, 2) if x.rank == 2 else x
    size, hop = tk.extent(x, 1), _scalar(step)
    [length] = tk.sized([tk.extent(window, 0) if window else _scalar(frame_length) if frame_length else size])
    if isinstance(hop, int) and hop < 1:
        raise tk.invalid(f"its frame_step is {hop}")
    starts = shapes.arange(constant(0), constant(0).like(size - length + 1), constant(0).like(hop))
    frames = tk.take(x, tk.unsqueeze(starts, 1) + tk.positions(length), 1)
    frames = frames * tk.unsqueeze(window, 1) if window else frames
    return _spectrum(_parts(frames), length, onesided, is_windowed=window is not None)


@rule("MelWeightMatrix")
def mel_weights(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    """Makes triangular filters, whose corners are evenly spaced in mels and then rounded down to whole bins."""
    [count], bins = tk.sized([_scalar(bands)]), tk.positions(_bins(_scalar(length), 1))
    length, rate, low, high = (tk.reshape(x, []).astype("float64") for x in (length, rate, low, high))
    low, high = (emit("Log", hertz / 700 + 1) for hertz in (low, high))
    step = (high - low) / constant(0).like(count + 2).astype("float64")
    left, centre, right = (
        emit(
            "Floor",
            (emit("Exp", (tk.positions(count) + i).astype("float64") * step + low) - 1) * 700 * (length + 1) / rate,
        )
        for i in range(3)
    )
    at = tk.unsqueeze(bins.astype("float64"), 1)
    slopes = tk.where(
        at < centre, (at - left) / tk.maximum(centre - left, 1), (right - at) / tk.maximum(right - centre, 1)
    )
    return tk.where(at.equals(centre), 1, tk.maximum(slopes, 0)).astype(dtype_of(output_datatype))

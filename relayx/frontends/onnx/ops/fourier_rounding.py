"""The matrix of a real signal's Fourier transform, with the rounding that decides its phases in ONNX Runtime.

Where a bin is exactly real or exactly 0, rounding alone decides its phase: PyTorch's exporter spells `atan2` so that it
jumps from pi to -pi at an imaginary part of 0. Most of ONNX Runtime's error is that of its float32 roots of unity, so
it is linear in the signal, and a matrix can have it too.
"""

import numpy as np

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops.fourier import roots
from relayx.frontends.common.values import Value, constant

#: Up to this length, ONNX Runtime's matrix is within 2e-5 of the exact one. Its error grows with the length.
_MAX_WHOLE = 32
#: This keeps the sign of an error, and makes it too small to matter otherwise.
_SIGN_ONLY = 2.0**-30


def matrix(length: int, bins: int, *, is_windowed: bool) -> tuple[Value, Value]:
    """Returns both parts of the matrix (sample, bin). It is exact but for the sign of the real bins' imaginary parts.

    A window makes most bins of a steady frame 0. So a short windowed transform has ONNX Runtime's matrix whole, unless
    its length is a power of two, where the error of the roots is no larger than that of the sums.
    """
    if is_windowed and length <= _MAX_WHOLE and length.bit_count() > 1:
        whole = _columns(length, np.arange(bins))
        return constant(whole.real, "float32"), constant(whole.imag, "float32")
    is_real, errors = 2 * np.arange(bins) % length == 0, np.zeros((length, bins), "float32")
    errors[:, is_real] = _columns(length, np.flatnonzero(is_real)).imag * _SIGN_ONLY
    cos, sin = roots(length, bins, length, -1, "float32")
    return cos, tk.where(constant(is_real), errors, sin)


def _columns(length: int, bins: np.ndarray) -> np.ndarray:
    """Returns the columns of ONNX Runtime's matrix for these bins, by running its algorithm transposed."""
    return (_transposed_radix2(_one_hot(bins, length)) if length.bit_count() == 1 else _bluestein(length, bins)).T


def _one_hot(places: np.ndarray, size: int) -> np.ndarray:
    return (places[:, None] == np.arange(size)).astype("float64")


def _unit(angles: np.ndarray) -> np.ndarray:
    return np.exp(1j * angles.astype("float64")).astype("complex64")


def _twiddles(length: int, count: int) -> np.ndarray:
    """Returns the float32 roots of the step that gives transforms of `count` bins."""
    return _unit(np.arange(0, length, length // count, dtype="float32") * np.float32(-2 * np.pi / length))


def _radix2(x: np.ndarray) -> np.ndarray:
    """Transforms a vector by decimation in time, in the precision of x but with float32 roots."""
    length, x = len(x), x[:, None]
    while len(x) > 1:
        even, odd = np.split(np.concatenate([x, x], -1), 2)
        factors = _twiddles(length, odd.shape[-1])
        x = even + (odd * factors.real + odd * factors.imag * 1j)  # NumPy may fuse a product of two complex numbers
    return x[0]


def _transposed_radix2(x: np.ndarray) -> np.ndarray:
    """Applies the transpose of `_radix2` to the last axis: from a weight for each bin to one for each sample."""
    length, x = x.shape[-1], x[..., None, :]
    while x.shape[-1] > 1:
        low, high = np.split(np.concatenate([x, x * _twiddles(length, x.shape[-1])], -2), 2, -1)
        x = low + high
    return x[..., 0]


def _bluestein(length: int, bins: np.ndarray) -> np.ndarray:
    """Returns Bluestein's matrix (bin, sample): a chirp, a circular convolution with its conjugate, and a chirp."""
    size, at = 1 << (2 * length - 2).bit_length(), np.arange(length)
    times = at.astype("float32")
    chirp = _unit(np.float32(-np.pi) * times * times / np.float32(length))
    taps = np.zeros(size, "complex64")
    taps[at] = taps[-at] = chirp.conj()
    spectra = _transposed_radix2(_one_hot(-bins % size, size)) * _radix2(taps)
    return _transposed_radix2(spectra)[:, :length] * chirp / size * chirp[bins, None]

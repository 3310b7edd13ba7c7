"""The matrix of a real signal's Fourier transform, with the rounding that decides its phases in ONNX Runtime.

Where a bin is exactly real or exactly 0, rounding alone decides its phase: PyTorch's exporter spells `atan2` so that it
jumps from pi to -pi at an imaginary part of 0. Most of ONNX Runtime's error is that of its float32 roots of unity, so
it is linear in the signal, and a matrix can have it too.
"""

import numpy as np

#: Up to this length, ONNX Runtime's matrix is within 2e-5 of the exact one. Its error grows with the length.
_MAX_WHOLE = 32
#: This keeps the sign of an error, and makes it too small to matter otherwise.
_SIGN_ONLY = 2.0**-30


def matrix(length: int, bins: int, *, is_windowed: bool) -> np.ndarray:
    """Returns the complex matrix (sample, bin). It is exact but for the sign of the real bins' imaginary parts.

    A window makes most bins of a steady frame 0. So a short windowed transform has ONNX Runtime's matrix whole, unless
    its length is a power of two, where the error of the roots is no larger than that of the sums.
    """
    is_radix2 = length.bit_count() == 1
    rounded = (_radix2(np.eye(length)) if is_radix2 else _bluestein(length))[:, :bins]
    if is_windowed and length <= _MAX_WHOLE and not is_radix2:
        return rounded
    turns = np.outer(np.arange(length), np.arange(bins)) % length
    exact = np.exp(-2j * np.pi / length * turns)
    is_real = 2 * np.arange(bins) % length == 0
    return exact.real + 1j * np.where(is_real, rounded.imag * _SIGN_ONLY, exact.imag * (2 * turns != length))


def _unit(angles: np.ndarray) -> np.ndarray:
    return np.exp(1j * angles.astype("float64")).astype("complex64")


def _radix2(x: np.ndarray) -> np.ndarray:
    """Transforms the last axis by decimation in time, in the precision of x but with float32 roots."""
    length = x.shape[-1]
    roots = _unit(np.arange(length, dtype="float32") * np.float32(-2 * np.pi / length))
    x = x[..., None]
    while x.shape[-2] > 1:
        even, odd = np.split(np.concatenate([x, x], -1), 2, -2)
        factors = roots[:: length // odd.shape[-1]]
        x = even + (odd * factors.real + odd * factors.imag * 1j)  # NumPy may fuse a product of two complex numbers
    return x[..., 0, :]


def _bluestein(length: int) -> np.ndarray:
    """Returns the matrix of Bluestein's algorithm: a chirp, a circular convolution with its conjugate, and a chirp."""
    size, at = 1 << (2 * length - 2).bit_length(), np.arange(length)
    times = at.astype("float32")
    chirp = _unit(np.float32(-np.pi) * times * times / np.float32(length))
    taps = np.zeros(size, "complex64")
    taps[at] = taps[-at] = chirp.conj()
    spectra = _radix2(np.eye(length, size) * chirp[:, None]) * _radix2(taps)
    return _radix2(spectra)[:, -at] / size * chirp

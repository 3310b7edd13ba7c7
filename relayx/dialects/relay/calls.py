"""Call a kernel on NumPy arrays through TVM 0.19's C interface.

Its Python layer copies every array, and takes longer to pack the arguments than a small model takes to run.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm._ffi._ctypes.types import TVMValue
from tvm._ffi.base import _LIB, raise_last_ffi_error
from tvm._ffi.runtime_ctypes import ArgTypeCode
from tvm.runtime.ndarray import numpyasarray


class Call:
    """Everything but the arrays' addresses is prepared once."""

    def __init__(self, function: Any, kinds: Sequence[tuple[Any, np.dtype]]) -> None:
        count = len(kinds)
        described = [numpyasarray(np.empty(shape, dtype)) for shape, dtype in kinds]
        self._tensors, self._kept = [tensor for tensor, _ in described], (function, described)
        values = (TVMValue * count)()
        for value, tensor in zip(values, self._tensors, strict=True):
            value.v_handle = ctypes.addressof(tensor)
        codes = (ctypes.c_int * count)(*[ArgTypeCode.DLTENSOR_HANDLE] * count)
        results = ctypes.pointer(TVMValue()), ctypes.pointer(ctypes.c_int())
        self._arguments = function.handle, values, codes, ctypes.c_int(count), *results

    def __call__(self, arrays: list[Any]) -> None:
        for tensor, array in zip(self._tensors, arrays, strict=True):
            tensor.data = ctypes.addressof(_NOTHING.from_buffer(array))
        if _LIB.TVMFuncCall(*self._arguments):
            raise_last_ffi_error()


_NOTHING = ctypes.c_char * 0

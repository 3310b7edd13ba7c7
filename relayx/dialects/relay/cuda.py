"""Supply `target.build.cuda` to a TVM 0.19 that was built without CUDA. Its models can be saved, but not run."""

import ctypes
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import tvm
from tvm._ffi.base import _LIB

from relayx import toolchain
from relayx.errors import Error

_BUILD = "target.build.cuda"
_HEADERS = ("include", "src", "3rdparty/dlpack/include", "3rdparty/dmlc-core/include")
_wants_machine_code = ContextVar("wants_machine_code", default=True)


@cache
def is_supplied() -> bool:
    """Registers the step, unless TVM has its own."""
    if tvm.get_global_func(_BUILD, allow_missing=True) is not None:
        return False
    tvm.register_func(_BUILD, _build)
    return True


@contextmanager
def source_only() -> Iterator[None]:
    """Spare nvcc's time in a build that will not be saved."""
    token = _wants_machine_code.set(False)
    try:
        yield
    finally:
        _wants_machine_code.reset(token)


def _build(mod: Any, target: Any) -> Any:
    _load_bridge()
    names, kernels = zip(*mod.functions_items(), strict=True)
    source = str(tvm.get_global_func("relayx.cuda_source")(list(names), list(kernels)))
    binary = toolchain.compile_cuda(source, str(target.attrs["arch"])) if _wants_machine_code.get() else b""
    return tvm.get_global_func("relayx.cuda_module")(mod, bytearray(binary or b"\0"), source)


@cache
def _load_bridge() -> None:
    root, source = Path(tvm.__file__).parent, Path(__file__).with_suffix(".cc")
    options = ["-std=c++17", "-shared", "-fPIC", "-DDMLC_USE_LOGGING_LIBRARY=<tvm/runtime/logging.h>"]
    try:
        with tempfile.TemporaryDirectory(prefix="relayx-") as folder:
            bridge, includes = Path(folder, "bridge.so"), [f"-I{root / name}" for name in _HEADERS]
            toolchain.run_compiler([*options, *includes, source, _LIB._name, "-lstdc++", "-o", bridge], "building it")
            ctypes.CDLL(str(bridge))
    except (Error, OSError) as error:
        raise Error(
            f"this TVM has no {_BUILD}, and relayx could not supply it ({error}); "
            "install a C++ compiler, or use a TVM 0.19 built with USE_CUDA, or relayx[relax]"
        ) from None

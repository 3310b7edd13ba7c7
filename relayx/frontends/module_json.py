"""Modules in TVM's own JSON."""

import os
import re
from pathlib import Path

import tvm

from relayx import compat
from relayx.errors import Error, summary

_START = re.compile(rb'\s*\{\s*"(root|root_index)"\s*:')


def _root_key(path: str | os.PathLike[str]) -> bytes | None:
    try:
        with open(path, "rb") as file:
            start = _START.match(file.read(256))
    except (OSError, ValueError):
        return None
    return start[1] if start else None


def is_module_json(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(path) and _root_key(path) is not None


def from_json(path: str | os.PathLike[str]) -> tvm.IRModule:
    name = os.fspath(path)
    writer = "relay" if _root_key(path) == b"root" else "relax"
    if writer != compat.GENERATION:
        raise Error(f"{name!r} was written by the other generation of TVM; load it where relayx[{writer}] is installed")
    try:
        mod = tvm.ir.load_json(Path(path).read_text(encoding="utf-8"))
    except Exception as error:
        raise Error(f"{name!r} is damaged, or from another version of TVM ({summary(error)}); write it again") from None
    if not isinstance(mod, tvm.IRModule):
        raise Error(f"{name!r} holds a {type(mod).__name__}; save an IRModule instead")
    return mod

"""The PyTorch front end."""

import importlib
import os
from pathlib import Path
from typing import Any

import tvm

from relayx.errors import Error, summary
from relayx.frontends.inputs import Inputs
from relayx.frontends.pytorch.archives import kind_of

__all__ = ["from_pytorch"]


def from_pytorch(source: Any, inputs: Inputs) -> tvm.IRModule:
    """The module that computes a PyTorch model, given as an object or as the path of a file."""
    if isinstance(source, str | os.PathLike):
        kind_of(Path(source))
    try:
        importlib.import_module("torch")
    except Exception as error:
        raise Error(f"a PyTorch model needs torch ({summary(error)}): install relayx[torch]") from None
    raise Error("PyTorch models do not load yet: export the model to ONNX")

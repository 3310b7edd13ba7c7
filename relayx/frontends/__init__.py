"""From a model file to an `IRModule`."""

import os

import tvm
from onnx import ModelProto

from relayx.errors import Error
from relayx.frontends.inputs import Inputs, fix_shapes, module_signature
from relayx.frontends.module_json import from_json, is_module_json
from relayx.frontends.onnx import from_onnx

__all__ = ["load"]


def load(source: str | os.PathLike[str] | ModelProto | tvm.IRModule, inputs: Inputs = None) -> tvm.IRModule:
    """Import a model with its weights bound: as Relay where TVM has it, else as Relax.

    `source` is the path of an ONNX file or of a module in TVM's JSON, an `onnx.ModelProto`, or an
    `IRModule`, which is returned as it is.
    `inputs` fixes named dimensions: it maps input names to shapes or example arrays, or
    is a tuple of examples in input order. What cannot be imported faithfully raises `relayx.Error`.
    """
    if isinstance(source, str | os.PathLike) and is_module_json(source):
        source = from_json(source)
    if isinstance(source, tvm.IRModule):
        if inputs is not None:
            fix_shapes(module_signature(source), inputs)
        return source
    if isinstance(source, str | os.PathLike | ModelProto):
        return from_onnx(source, inputs)
    raise Error(
        f"cannot load a {type(source).__name__}: pass the path of an ONNX file, an onnx.ModelProto "
        "or an IRModule (export other frameworks' models to ONNX first)"
    )

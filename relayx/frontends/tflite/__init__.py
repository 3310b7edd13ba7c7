"""The TFLite front end.

An op that has a quantised variant is replaced by a rule in `ops/`: TVM's converters round otherwise than LiteRT, or
compute in floats. The rules emit the same plain ops as those for ONNX, so each serves both generations. Quantised
layers stay whole, and `rules/quantized/litert` has their arithmetic. The other ops go to TVM's own TFLite
converters, one at a time (`stock`).
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tvm

from relayx.errors import Error
from relayx.frontends.common.importing import importing
from relayx.frontends.common.inputs import Input, Inputs, fix_shapes
from relayx.frontends.common.obstacles import Obstacles
from relayx.frontends.common.support import listing
from relayx.frontends.common.tensors import check_size
from relayx.frontends.common.variables import Variables, input_name
from relayx.frontends.tflite.file import File, Graph
from relayx.frontends.tflite.resources import Resources
from relayx.frontends.tflite.walk import Walk, check_support


def from_tflite(path: Path, inputs: Inputs, keeps_state: bool) -> tvm.IRModule:
    """Imports a TFLite model from its file. If the caller `keeps_state`, its variables become inputs and outputs."""
    file = File(path)
    graph, variables = _entry(file, inputs), Variables()
    with importing() as importer:
        with (obstacles := Obstacles("TFLite")).reported():
            check_support(file, graph, obstacles)
            pairs = list(zip(_declared(graph, inputs), map(graph.tensors.__getitem__, graph.inputs), strict=True))
            for item, tensor in pairs:
                tensor.held = None if tensor.fault else importer.parameter(item)
            params = [tensor.held for _, tensor in pairs if tensor.held]
            kept = {input_name(f"{x.name}.{i}"): x for i, x in graph.tensors.items() if x.is_variable and keeps_state}
            for name, tensor in kept.items():
                tensor.held = variables.declare(Input(name, tensor.shape, tensor.dtype), tensor.reset_value)
            walk = Walk(file, Resources(graph, variables if keeps_state else None))
            results = walk.main(graph, obstacles, any(item.shape != tensor.shape for item, tensor in pairs))
            for name, tensor in kept.items():
                variables.assign(name, tensor.value)
        if not results:
            raise Error("the model has no outputs: convert it again")
        return variables.module(params, results, [graph.tensors[index].name for index in graph.outputs])


def _entry(file: File, inputs: Inputs) -> Graph:
    """Returns the graph of the one signature that has the inputs named, or else that of the default signature."""
    if len(file.signatures) < 2:
        return file.graph(next(iter(file.signatures.values()), 0))
    graphs = {key: file.graph(index) for key, index in file.signatures.items()}
    names = {key: [graph.tensors[index].name for index in graph.inputs] for key, graph in graphs.items()}
    fitting = [key for key in graphs if not isinstance(inputs, Mapping) or set(names[key]).issuperset(inputs)]
    if len(fitting) == 1 or "serving_default" in fitting:
        return graphs[fitting[0] if len(fitting) == 1 else "serving_default"]
    raise Error(f"the model has several signatures: choose one by naming its inputs in `inputs`: {listing(names)}")


def _declared(graph: Graph, inputs: Inputs) -> list[Input]:
    """Returns the model's inputs. As in LiteRT, a resizable dimension has the file's size unless `inputs` gives one."""
    tensors = [graph.tensors[index] for index in graph.inputs]
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise Error("two of the model's inputs have one name: convert the model again")
    fixed = fix_shapes([Input(tensor.name, tensor.signature, tensor.dtype) for tensor in tensors], inputs)
    fixed = [replace(a, shape=b.shape) if None in (a.shape or ()) else a for a, b in zip(fixed, tensors, strict=True)]
    for item in fixed:
        check_size(item.shape or (), f"input {item.name!r}")
    return fixed

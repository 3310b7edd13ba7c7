"""Takes a graph's ops in order, into subgraphs too, and hands each to its rule."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flatbuffers import flexbuffers

from relayx.errors import Error
from relayx.frontends.common.declared import apply_declared, is_declared
from relayx.frontends.common.obstacles import Obstacles, stand_in
from relayx.frontends.common.support import MAX_NODES
from relayx.frontends.common.tensors import ELEMENT_TYPES
from relayx.frontends.common.values import IMPORTER, Skipped, Value
from relayx.frontends.tflite import control, resources, spectra, stock, wide
from relayx.frontends.tflite.file import File, Graph, Operator
from relayx.frontends.tflite.ops import RULES

_MAX_DEPTH = 32


def _has_rule(operator: Operator) -> bool:
    tables = RULES, stock.OPS, control.OPS, resources.OPS, spectra.OPS
    return any(operator.op in ops for ops in tables) or is_declared(operator.code)


def _custom_options(operator: Operator) -> dict[str, Any]:
    """Returns the items of a FlexBuffer map, or else the bytes as a list named `options`."""
    if not operator.options.custom:
        return {}
    try:
        return dict(flexbuffers.GetRoot(operator.options.custom).AsMap.Value)
    except (ValueError, TypeError, LookupError, struct.error):
        return {"options": list(operator.options.custom)}


def check_support(file: File, main: Graph, obstacles: Obstacles) -> None:
    """Records the unsupported ops and tensors of a graph, and of those that it calls."""
    pending, seen = [main], set[int]()
    for graph in pending:
        for operator in graph.operators:
            if not _has_rule(operator):
                obstacles.add_op(operator.op, operator.layer)
            called = {index for key, index in operator.options.values.items() if key.endswith("subgraph_index")}
            pending += map(file.graph, sorted(called - seen))
            seen |= called
        for tensor in graph.tensors.values():
            if tensor.fault:
                obstacles.add_tensor("tensor", tensor.name, tensor.fault)


@dataclass(frozen=True)
class Walk:
    file: File
    resources: resources.Resources
    depth: int = 0
    visits: Iterator[int] = field(default_factory=itertools.count)

    def main(self, graph: Graph, obstacles: Obstacles, is_resized: bool) -> list[Value]:
        """Converts a graph whose inputs hold values, and returns its outputs. It records each refusal, and goes on."""
        _mark_sources_of_quantize(graph)
        for operator in graph.operators:
            with obstacles.collecting():
                self._convert(graph, operator)
                continue
            operands = [graph.tensors[index].held for index in operator.inputs if index in graph.tensors]
            for tensor in (graph.tensors[index] for index in operator.outputs):
                # The file's shapes are stale once an input is resized.
                tensor.held = (
                    None
                    if is_resized or tensor.dtype not in ELEMENT_TYPES or tensor.fault
                    else stand_in(tensor.shape, tensor.dtype, operands)
                )
                tensor.is_lost = tensor.held is None
        return [graph.tensors[index].value for index in graph.outputs]

    def _call(self, index: int, arguments: Sequence[Value]) -> list[Value]:
        if self.depth >= _MAX_DEPTH:
            raise Error(f"subgraphs nest over {_MAX_DEPTH} deep: convert a flatter model")
        graph, inside = self.file.graph(index), replace(self, depth=self.depth + 1)
        _mark_sources_of_quantize(graph)
        for position, value in zip(graph.inputs, arguments, strict=True):
            graph.tensors[position].held = value
        for operator in graph.operators:
            if next(self.visits) > MAX_NODES:
                raise Error(f"the model unrolls to over {MAX_NODES:,} nodes: convert a smaller one")
            inside._convert(graph, operator)
        return [graph.tensors[position].value for position in graph.outputs]

    def _convert(self, graph: Graph, operator: Operator) -> None:
        inputs = [graph.tensors.get(index) for index in operator.inputs]
        outputs = [graph.tensors[index] for index in operator.outputs]
        if not _has_rule(operator) or any(x and (x.is_lost or x.fault) for x in (*inputs, *outputs)):
            raise Skipped
        with IMPORTER.get().in_layer(operator.layer, operator.op, ()):
            if spectra.takes(operator, [*inputs, *outputs]):
                results = [spectra.convert(operator, inputs, outputs)]
            elif operator.op in resources.OPS:
                results = self.resources.convert(graph, operator, self._call)
                outputs = [tensor for tensor in outputs if tensor.resource is None]
            elif operator.op in control.OPS:
                operands = [x.value for x in inputs if x]
                results = control.OPS[operator.op](self.file, self._call, operands, **operator.options.values)
            elif operator.op not in RULES and is_declared(operator.code):
                results = apply_declared(operator.code, [x.value for x in inputs if x], _custom_options(operator))
            elif wide.takes(operator, [*inputs, *outputs]):
                results = wide.convert(operator, inputs, outputs)
            elif stock.takes(operator.op, inputs) or operator.op not in RULES:
                results = [stock.convert(graph, operator)]
            else:
                inner = [graph.tensors[index] for index in operator.intermediates if index in graph.tensors]
                results = RULES[operator.op](inputs, outputs, operator.options, inner)
            for value, tensor in zip(results, outputs, strict=True):
                if value.dtype != tensor.dtype:
                    raise Error(f"it would yield {value.dtype} where the file has {tensor.dtype}: convert it again")
                tensor.held = value


def _mark_sources_of_quantize(graph: Graph) -> None:
    """Sets `feeds_quantize` on each unquantised tensor from which a QUANTIZE is computed."""
    for operator in reversed(graph.operators):
        if operator.op == "QUANTIZE" or any(graph.tensors[index].feeds_quantize for index in operator.outputs):
            for tensor in filter(None, map(graph.tensors.get, operator.inputs)):
                tensor.feeds_quantize = not tensor.is_quantised

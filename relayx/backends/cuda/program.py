"""Turn a region into one TIR module: its kernels, and a host entry that launches them in order.

Layers that give the same code share a kernel. Weights are packed into one array, and all that passes between
kernels lies in one workspace.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from relayx import compat
from relayx.backends.contract import Program, Subgraph
from relayx.backends.cpu import workspace
from relayx.backends.cpu.entry import _pack
from relayx.backends.cpu.extents import term
from relayx.backends.cpu.fusion import Kernel, fuse
from relayx.backends.cpu.inlining import inline_chains
from relayx.backends.cpu.program import _nodes
from relayx.backends.cpu.stacking import stack_products
from relayx.backends.cpu.tensors import Assemble, Convolution, Gather, Input, Matmul, Pool, Reduce
from relayx.backends.cpu.views import Constant, Tensor
from relayx.backends.cuda.emitter import Launches
from relayx.backends.cuda.gpu import VECTOR_BYTES, Gpu
from relayx.backends.cuda.kernels import gemm, maps, reductions, windows
from relayx.backends.cuda.lowering import lower
from relayx.backends.cuda.prelude import PRELUDE
from relayx.compat import tir
from relayx.graph.view import Type


@dataclass(frozen=True)
class _Call:
    kernel: Any
    tensors: list[Tensor]
    #: A statement to run before it, in a build for profiling.
    mark: Any


def generate(region: Subgraph) -> Program:
    gpu = Gpu.of(region.target)
    results = lower(region)
    inline_chains(results)
    stack_products(results)
    kernels = fuse(results)
    functions: dict[Any, Any] = {}
    by_hash: dict[int, list[Any]] = {}
    calls = []
    for kernel, nodes in zip(kernels, _nodes(region, kernels), strict=True):
        launches = Launches(gpu)
        _emit(launches, kernel, may_round=region.precision != "float32")
        for e in launches:
            function = e.function()
            alike = by_hash.setdefault(compat.structural_hash(function), [])
            name = next((name for name in alike if compat.structural_equal(functions[name], function)), None)
            if name is None:
                name = tvm.ir.GlobalVar(f"relayx_{region.name}_{e.kind}_{len(functions)}")
                functions[name] = function
                alike.append(name)
            mark = region.mark(e.kind, nodes) if region.mark and e is launches[0] else None
            calls.append(_Call(name, list(e.tensors), mark))
    name, first = next(iter(functions.items()))
    functions[name] = first.with_body(tir.AttrStmt(term(0), "pragma_import_c", compat.StringImm(PRELUDE), first.body))
    device = tvm.target.Target({key: value for key, value in region.target.export().items() if key != "host"})
    functions = {name: function.with_attr("target", device) for name, function in functions.items()}
    entry, constants = _entry(region, results, calls)
    return Program(tvm.IRModule({tvm.ir.GlobalVar("main"): entry, **functions}), constants, lowered=True)


def _emit(launches: Launches, kernel: Kernel, may_round: bool) -> None:
    match anchor := kernel.anchor:
        case Convolution() if windows.is_depthwise(anchor):
            windows.emit_depthwise(launches, kernel, anchor)
        case Matmul() | Convolution():
            gemm.emit_product(launches, kernel, anchor, may_round)
        case Pool():
            windows.emit_pool(launches, kernel, anchor)
        case Reduce():
            reductions.emit_across(launches, kernel, anchor)
        case Gather():
            maps.emit_gather(launches, kernel, anchor)
        case Assemble():
            maps.emit_assemble(launches, anchor)
        case _ if kernel.is_chain:
            maps.emit_chain(launches, kernel)
        case _:
            reductions.emit_along(launches, kernel)


def _entry(region: Subgraph, results: Sequence[Tensor], calls: Sequence[_Call]) -> tuple[Any, list[np.ndarray]]:
    """The function, and the constants that it takes."""
    touched = list(dict.fromkeys(tensor for call in calls for tensor in call.tensors))
    weights, weight_offsets = _pack([tensor for tensor in touched if isinstance(tensor, Constant)])
    inner = {tensor for tensor in touched if not isinstance(tensor, Constant | Input)} - set(results)
    size, offsets = workspace.plan([[tensor for tensor in call.tensors if tensor in inner] for call in calls])

    inputs = [_parameter(f"input{i}", node.type) for i, node in enumerate(region.inputs)]
    packed = [_parameter("weights", Type(weights.shape, "uint8"))] if weights.size else []
    kinds = [kind for node in region.outputs for kind in node.type.tensors()]
    outputs = [_parameter(f"output{i}", kind) for i, kind in enumerate(kinds)]
    scratch = compat.flat_buffer("workspace", size, "uint8")
    flat = {buffer: _bytes_of(buffer) for buffer in (*inputs, *packed, *outputs)}

    def address(tensor: Tensor) -> Any:
        if isinstance(tensor, Input):
            buffer, offset = flat[inputs[tensor.position]], 0
        elif tensor in weight_offsets:
            buffer, offset = flat[packed[0]], weight_offsets[tensor]
        elif tensor in offsets:
            buffer, offset = scratch, offsets[tensor]
        else:
            buffer, offset = flat[outputs[results.index(tensor)]], 0
        return tir.address_of(tir.BufferLoad(buffer, [term(offset, "int64")]))

    steps = []
    for call in calls:
        steps += [] if call.mark is None else [call.mark]
        steps.append(tir.Evaluate(compat.call_function(call.kernel, [*map(address, call.tensors)], "int32")))
    body = compat.sequence(steps)
    body = compat.allocate(scratch, body, on_stack=False) if offsets else body
    for buffer, view in flat.items():
        body = compat.declare(view, buffer.data, body)
    return tir.PrimFunc([*inputs, *packed, *outputs], body), [weights] if weights.size else []


def _parameter(name: str, kind: Type) -> Any:
    return compat.parameter_buffer(name, kind.shape or (), kind.dtype or "", VECTOR_BYTES)


def _bytes_of(buffer: Any) -> Any:
    count = math.prod(map(int, buffer.shape)) * np.dtype(str(buffer.dtype)).itemsize
    return compat.flat_buffer(f"{buffer.name}_bytes", term(count, "int64"), "uint8", buffer.data)

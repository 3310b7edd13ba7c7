"""Turn a region into one TIR module: its kernels, and an entry that calls them in order.

Intermediate tensors share one workspace, planned here. Weights are packed into one array, in the order in
which they are read. Layers that give the same code share one kernel.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from relayx import compat
from relayx.backends.contract import Program, Subgraph
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.fusion import Kernel, fuse
from relayx.backends.cpu.kernels import gemm, maps, reductions, windows
from relayx.backends.cpu.kernels.convolution import emit_convolution
from relayx.backends.cpu.lowering import lower
from relayx.backends.cpu.machine import Machine
from relayx.backends.cpu.tensors import Assemble, Convolution, Gather, Input, Matmul, Pool, Reduce
from relayx.backends.cpu.views import Constant, Tensor
from relayx.compat import tir

_ALIGNMENT = 64


def generate(region: Subgraph, allow_winograd: bool) -> Program:
    machine = Machine.of(region.target)
    results = lower(region)
    functions: dict[Any, Any] = {}
    by_hash: dict[int, list[Any]] = {}
    calls = []
    for kernel in fuse(results):
        e = Emitter(machine)
        kind = _emit(e, kernel, allow_winograd)
        function = e.function()
        alike = by_hash.setdefault(compat.structural_hash(function), [])
        name = next((name for name in alike if compat.structural_equal(functions[name], function)), None)
        if name is None:
            name = tvm.ir.GlobalVar(f"{kind}_{len(functions)}")
            functions[name] = function
            alike.append(name)
        calls.append((name, list(e.tensors)))
    entry, constants = _entry(region, results, calls)
    return Program(tvm.IRModule({tvm.ir.GlobalVar("main"): entry, **functions}), constants, lowered=True)


def _emit(e: Emitter, kernel: Kernel, allow_winograd: bool) -> str:
    """Returns a word for the kind of kernel."""
    match anchor := kernel.anchor:
        case Matmul():
            gemm.emit_product(e, kernel, anchor.operands[0], anchor.operands[1], anchor.bias)
        case Convolution():
            return emit_convolution(e, kernel, anchor, allow_winograd)
        case Pool():
            windows.emit_pool(e, kernel, anchor)
        case Reduce():
            reductions.emit_across(e, kernel, anchor)
        case Gather():
            maps.emit_gather(e, kernel, anchor)
        case Assemble():
            maps.emit_assemble(e, anchor)
        case _ if kernel.is_chain:
            maps.emit_chain(e, kernel)
            return "elementwise"
        case _:
            reductions.emit_along(e, kernel)
            return "rows"
    return type(anchor).__name__.lower()


def _bytes(tensor: Tensor) -> int:
    return math.ceil(tensor.size * np.dtype(tensor.dtype).itemsize / _ALIGNMENT) * _ALIGNMENT


def _pack(constants: Sequence[Constant]) -> tuple[np.ndarray, dict[Tensor, int]]:
    offsets = np.cumsum([0, *map(_bytes, constants)]).tolist()
    packed = np.zeros(offsets[-1], np.uint8)
    for tensor, offset in zip(constants, offsets, strict=False):
        packed[offset : offset + tensor.data.nbytes] = tensor.data.view(np.uint8)
    return packed.reshape(-1, _ALIGNMENT), dict(zip(constants, offsets, strict=False))


def _plan(uses: Sequence[Sequence[Tensor]]) -> tuple[int, dict[Tensor, int]]:
    """The workspace's size and each tensor's offset: the lowest gap that it fits, for as long as it is used."""
    last = {tensor: step for step, tensors in enumerate(uses) for tensor in tensors}
    offsets: dict[Tensor, int] = {}
    taken: list[tuple[int, int]] = []
    size = 0
    for step, tensors in enumerate(uses):
        for tensor in (tensor for tensor in tensors if tensor not in offsets):
            start = 0
            for begin, end in taken:
                if begin - start >= _bytes(tensor):
                    break
                start = end
            offsets[tensor] = start
            bisect.insort(taken, (start, start + _bytes(tensor)))
            size = max(size, start + _bytes(tensor))
        for tensor in (tensor for tensor in tensors if last[tensor] == step):
            taken.remove((offsets[tensor], offsets[tensor] + _bytes(tensor)))
    return size, offsets


def _entry(
    region: Subgraph, results: Sequence[Tensor], calls: Sequence[tuple[Any, list[Tensor]]]
) -> tuple[Any, list[np.ndarray]]:
    touched = list(dict.fromkeys(tensor for _, tensors in calls for tensor in tensors))
    weights, weight_offsets = _pack([tensor for tensor in touched if isinstance(tensor, Constant)])
    inner = {tensor for tensor in touched if not isinstance(tensor, Constant | Input)} - set(results)
    size, offsets = _plan([[tensor for tensor in tensors if tensor in inner] for _, tensors in calls])

    inputs = [compat.parameter_buffer(f"input{i}", node.shape, node.dtype) for i, node in enumerate(region.inputs)]
    packed = [compat.parameter_buffer("weights", weights.shape, "uint8")] if weights.size else []
    kinds = [kind for node in region.outputs for kind in node.type.tensors()]
    outputs = [
        compat.parameter_buffer(f"output{i}", kind.shape or (), kind.dtype or "") for i, kind in enumerate(kinds)
    ]
    workspace = compat.flat_buffer("workspace", max(size, _ALIGNMENT), "uint8")

    sizes = {buffer: max(math.prod(map(int, buffer.shape)), 1) for buffer in (*inputs, *packed, *outputs)}
    flat = {buffer: compat.flat_buffer("bytes", count, "uint8", buffer.data) for buffer, count in sizes.items()}

    def address(tensor: Tensor) -> Any:
        if isinstance(tensor, Input):
            buffer, offset = flat[inputs[tensor.position]], 0
        elif tensor in weight_offsets:
            buffer, offset = flat[packed[0]], weight_offsets[tensor]
        elif tensor in offsets:
            buffer, offset = workspace, offsets[tensor]
        else:
            buffer, offset = flat[outputs[results.index(tensor)]], 0
        return tir.address_of(tir.BufferLoad(buffer, [tir.IntImm("int64", offset)]))

    # A kernel that fails has recorded its message, and the workspace must still be given back.
    status = compat.flat_buffer("status", 1, "int32", scope="local")
    failed = tir.BufferLoad(status, [0])
    steps = [tir.BufferStore(status, tir.IntImm("int32", 0), [0])]
    for name, tensors in calls:
        call = compat.call_function(name, [address(tensor) for tensor in tensors], "int32")
        steps.append(tir.IfThenElse(failed == 0, tir.BufferStore(status, call, [0]), None))
    body = compat.allocate(workspace, tir.SeqStmt(steps), on_stack=False)
    rethrow = tir.IfThenElse(failed != 0, tir.Evaluate(tir.tvm_throw_last_error()), None)
    body = compat.allocate(status, tir.SeqStmt([body, rethrow]), on_stack=True)
    for buffer, view in flat.items():
        body = compat.declare(view, buffer.data, body)
    return tir.PrimFunc([*inputs, *packed, *outputs], body), [weights] if weights.size else []

"""Turn a region into one TIR module: its kernels, and their entry. Layers that give the same code share a kernel."""

from __future__ import annotations

from typing import Any

import tvm

from relayx import compat
from relayx.backends.contract import Program, Subgraph
from relayx.backends.cpu.batches import in_groups
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.entry import Call, write_entry
from relayx.backends.cpu.fusion import Kernel, fuse
from relayx.backends.cpu.inlining import inline_chains
from relayx.backends.cpu.kernels import attention, gemm, maps, reductions, windows
from relayx.backends.cpu.kernels.convolution import emit_convolution
from relayx.backends.cpu.lowering import lower
from relayx.backends.cpu.machine import Machine
from relayx.backends.cpu.stacking import stack_products
from relayx.backends.cpu.tensors import Assemble, Convolution, Gather, Matmul, Pool, Reduce


def generate(region: Subgraph, allow_winograd: bool) -> Program:
    machine = Machine.of(region.target)
    group, groups = in_groups(region)
    results = lower(group)
    inline_chains(results)
    stack_products(results)
    functions: dict[Any, Any] = {}
    by_hash: dict[int, list[Any]] = {}
    calls = []
    for kernel in attention.join(fuse(results), results):
        e = Emitter(machine)
        kind = _emit(e, kernel, allow_winograd)
        function = e.function(region.variables)
        alike = by_hash.setdefault(compat.structural_hash(function), [])
        name = next((name for name in alike if compat.structural_equal(functions[name], function)), None)
        if name is None:
            name = tvm.ir.GlobalVar(f"{kind}_{len(functions)}")
            functions[name] = function
            alike.append(name)
        calls.append(Call(name, list(e.tensors), kernel.size))
    entry, constants = write_entry(region, results, calls, groups)
    return Program(tvm.IRModule({tvm.ir.GlobalVar("main"): entry, **functions}), constants, lowered=True)


def _emit(e: Emitter, kernel: Kernel | attention.Attention, allow_winograd: bool) -> str:
    """Returns a word for the kind of kernel."""
    if isinstance(kernel, attention.Attention):
        attention.emit(e, kernel)
        return "attention"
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

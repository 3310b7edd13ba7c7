"""Turn a region into one TIR module: its kernels, and their entry. Layers that give the same code share a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm

from relayx import compat
from relayx.backends.contract import Program, Subgraph
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.entry import Call, Loop, write_entry
from relayx.backends.cpu.fusion import Kernel, fuse
from relayx.backends.cpu.inlining import inline_chains
from relayx.backends.cpu.kernels import attention, gemm, maps, reductions, windows
from relayx.backends.cpu.kernels.convolution import emit_convolution
from relayx.backends.cpu.machine import Machine
from relayx.backends.cpu.precision import round_operands
from relayx.backends.cpu.stacking import stack_products
from relayx.backends.cpu.stretches import lower_in_stretches
from relayx.backends.cpu.tensors import Assemble, Convolution, Gather, Matmul, Pool, Reduce
from relayx.graph.view import Node


def generate(region: Subgraph, allow_winograd: bool) -> Program:
    machine = Machine.of(region.target)
    stretches, results = lower_in_stretches(region)
    functions: dict[Any, Any] = {}
    by_hash: dict[int, list[Any]] = {}
    loops = []
    for stretch in stretches:
        inline_chains(stretch.results)
        stack_products(stretch.results)
        if region.precision == "bfloat16" and machine.dot:
            round_operands(stretch.results, machine, allow_winograd)
        kernels = attention.join(fuse(stretch.results), stretch.results)
        calls = []
        for kernel, nodes in zip(kernels, _nodes(region, kernels), strict=True):
            e = Emitter(machine)
            kind = _emit(e, kernel, allow_winograd)
            function = e.function(region.variables)
            alike = by_hash.setdefault(compat.structural_hash(function), [])
            name = next((name for name in alike if compat.structural_equal(functions[name], function)), None)
            if name is None:
                name = tvm.ir.GlobalVar(f"{kind}_{len(functions)}")
                functions[name] = function
                alike.append(name)
            calls.append(Call(name, list(e.tensors), kernel.size, region.mark(kind, nodes) if region.mark else None))
        loops.append(Loop(calls, stretch.groups, stretch.wholes))
    entry, constants = write_entry(region, results, loops)
    return Program(tvm.IRModule({tvm.ir.GlobalVar("main"): entry, **functions}), constants, lowered=True)


def _nodes(region: Subgraph, kernels: Sequence[Kernel | attention.Attention]) -> list[tuple[Node, ...]]:
    """The ops of each kernel. One that takes several kernels counts for the first, and for any that do nothing else."""
    position = {node: index for index, node in enumerate(region.nodes)}
    counted: set[Node] = set()
    found = []
    for kernel in kernels:
        nodes = {node for member in kernel.members for node in member.nodes}
        found.append(tuple(sorted(nodes - counted or nodes, key=position.__getitem__)))
        counted |= nodes
    return found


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

"""Turn a region into one TIR module: its kernels, and their entry."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from relayx.backends import Program, Subgraph
from relayx.backends.cpu import microcontroller, placing, splitting
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.kernels import (
    amx_gemm,
    attention,
    blockwise,
    im2col,
    lookups,
    maps,
    products,
    reductions,
    windows,
)
from relayx.backends.cpu.kernels.block_panels import BlockPanels, is_blockwise
from relayx.backends.cpu.kernels.convolution import emit_convolution, emit_operands
from relayx.backends.cpu.machine import Machine
from relayx.backends.cpu.precision import narrow_operands, uses_amx
from relayx.backends.cpu.recomputation import Recomputation
from relayx.backends.cpu.reuse import Written
from relayx.backends.toolkit import (
    Assemble,
    Convolution,
    Entry,
    Gather,
    Kernel,
    Matmul,
    Pool,
    Reduce,
    Tensor,
    fuse,
    lower_in_batch_loops,
    optimize,
    topological_order,
)

#: Enough for a dequantisation. A window loads each value several times.
_MAX_WIDENING_MAPS = 4


def generate(region: Subgraph, allow_winograd: bool) -> Program:
    machine, may_round = Machine.of(region.target), region.precision == "bfloat16"
    machine = replace(machine, may_split=splitting.is_shallow(region.nodes))
    loops, results = lower_in_batch_loops(region)
    entry = Entry(region)
    written: dict[Hashable, Written] = {}
    for loop in loops:
        optimize(loop.results)
        kernels: Iterable[tuple[Emitter, Kernel | attention.Attention]]
        if machine.is_microcontroller:
            kernels = microcontroller.kernels(loop.results, machine)
        else:
            narrow_operands(loop.results, machine, may_round, allow_winograd)
            kernels = _kernels(loop.results, machine, written)
        tensors = topological_order(loop.results)
        for e, kernel in kernels:
            entry.call(_emit(e, kernel, tensors, allow_winograd, may_round), kernel, e, loop)
    return entry.program(results)


def _kernels(
    results: Sequence[Tensor], machine: Machine, written: dict[Hashable, Written]
) -> Iterator[tuple[Emitter, Kernel | attention.Attention]]:
    def widens(anchor: Tensor, maps: int) -> bool:
        is_depthwise = isinstance(anchor, Convolution) and windows.is_depthwise(machine, *anchor.operands)
        return maps <= _MAX_WIDENING_MAPS and (is_depthwise or isinstance(anchor, Pool | Reduce))

    recomputation = Recomputation(results, widens)
    kernels = attention.join(fuse(results), results, machine)
    places = placing.places([kernel for kernel in kernels if isinstance(kernel, Kernel)], results, machine.lanes)
    for kernel in kernels:
        anchor = kernel.anchor if isinstance(kernel, Kernel) else None
        has_nothing_to_copy = isinstance(anchor, Assemble) and all(view.base in places for view in anchor.operands)
        if not has_nothing_to_copy:
            yield Emitter(machine, recomputation.restore(anchor), written, places), kernel


def _emit(
    e: Emitter,
    kernel: Kernel | attention.Attention,
    tensors: Sequence[Tensor],
    allow_winograd: bool,
    may_round: bool,
) -> str:
    """Writes a kernel of the region that has these tensors, and returns the name of its kind."""
    if isinstance(kernel, attention.Attention):
        attention.emit(e, kernel, may_round)
        return "attention"
    match anchor := kernel.anchor:
        case Matmul() if e.machine.is_microcontroller:
            im2col.emit(e, kernel, anchor)
        case Matmul() if is_blockwise(matrix := anchor.operands[1].transpose((0, 2, 1))):
            blockwise.emit(e, kernel, anchor.operands[0], BlockPanels(e.machine, matrix), anchor.bias)
        case Matmul() if uses_amx(e.machine, anchor, allow_winograd) and not lookups.is_tied(anchor, tensors):
            amx_gemm.emit_product(e, kernel, anchor.operands[0], anchor.operands[1], anchor.bias)
        case Convolution() if uses_amx(e.machine, anchor, allow_winograd):
            amx_gemm.emit_product(e, kernel, *emit_operands(e, anchor), anchor.bias)
        case Matmul():
            left, right = anchor.operands
            may_pair = allow_winograd and not lookups.is_tied(anchor, tensors)
            products.emit(e, kernel, anchor, left, right, may_pair)
        case Convolution():
            return emit_convolution(e, kernel, anchor, allow_winograd)
        case Pool():
            windows.emit_pool(e, kernel, anchor)
        case Reduce():
            reductions.emit_across(e, kernel, anchor)
        case Gather():
            lookups.emit(e, kernel, anchor, tensors)
        case Assemble():
            if not e.repeats([kernel]):
                maps.emit_assemble(e, anchor)
        case None if kernel.is_chain:
            maps.emit_chain(e, kernel)
            return "elementwise"
        case None:
            reductions.emit_along(e, kernel)
            return "rows"
        case _:
            raise NotImplementedError(f"there is no CPU kernel for the primitive {type(anchor).__name__}")
    return type(anchor).__name__.lower()

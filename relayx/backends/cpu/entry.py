"""A region's entry, which calls its kernels in order. Weights are packed into one array, in the order of use."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayx import compat
from relayx.backends.contract import Subgraph
from relayx.backends.cpu import workspace
from relayx.backends.cpu.extents import Size, is_static, shape_of, term
from relayx.backends.cpu.ops.movement import RESHAPES
from relayx.backends.cpu.tensors import Input
from relayx.backends.cpu.views import Constant, Tensor
from relayx.compat import tir
from relayx.graph.view import Symbolic, Type

#: Kernels index with 32 bits, and prefetch beyond what they read.
_MOST_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Call:
    kernel: Any
    tensors: list[Tensor]
    #: Of the largest tensor that the kernel computes, stored or not.
    size: Size
    #: A statement to run before it, in a build for profiling.
    mark: Any


@dataclass(frozen=True)
class Loop:
    """Calls that are made once for each group of the batch."""

    calls: list[Call]
    groups: int
    #: For each tensor that is one group's part of a larger one, that one.
    wholes: dict[Tensor, Tensor]

    def uses(self) -> list[list[Tensor]]:
        """What must be in memory during each call."""
        kept = [*self.wholes.values()] if self.groups > 1 else []
        return [list(dict.fromkeys([*kept, *(self.wholes.get(t, t) for t in call.tensors)])) for call in self.calls]


def write_entry(region: Subgraph, results: Sequence[Tensor], loops: Sequence[Loop]) -> tuple[Any, list[np.ndarray]]:
    """The function, and the constants that it takes."""
    uses = [tensors for loop in loops for tensors in loop.uses()]
    touched = list(dict.fromkeys(tensor for tensors in uses for tensor in tensors))
    weights, weight_offsets = _pack([tensor for tensor in touched if isinstance(tensor, Constant)])
    inner = {tensor for tensor in touched if not isinstance(tensor, Constant | Input)} - set(results)
    size, offsets = workspace.plan([[tensor for tensor in tensors if tensor in inner] for tensors in uses])

    inputs = [_parameter(f"input{i}", node.type) for i, node in enumerate(region.inputs)]
    packed = [_parameter("weights", Type(weights.shape, "uint8"))] if weights.size else []
    kinds = [kind for node in region.outputs for kind in node.type.tensors()]
    outputs = [_parameter(f"output{i}", kind) for i, kind in enumerate(kinds)]
    scratch = compat.flat_buffer("workspace", size, "uint8")
    flat = {
        buffer: compat.flat_buffer("bytes", math.prod(buffer.shape), "uint8", buffer.data)
        for buffer in (*inputs, *packed, *outputs)
    }

    def address(part: Tensor, loop: Loop, group: Any) -> Any:
        tensor = loop.wholes.get(part, part)
        start = group * (part.size * np.dtype(part.dtype).itemsize) if loop.groups > 1 and tensor is not part else 0
        if isinstance(tensor, Input):
            buffer, offset = flat[inputs[tensor.position]], start
        elif tensor in weight_offsets:
            buffer, offset = flat[packed[0]], weight_offsets[tensor]
        elif tensor in offsets:
            buffer, offset = scratch, offsets[tensor] + start
        else:
            buffer, offset = flat[outputs[results.index(tensor)]], start
        return tir.address_of(tir.BufferLoad(buffer, [term(offset, "int64")]))

    # A kernel that fails has recorded its message, and the workspace must still be given back.
    status = compat.flat_buffer("status", 1, "int32", scope="local")
    failed = tir.BufferLoad(status, [0])

    def run(loop: Loop) -> Any:
        group, steps = tir.Var("group", "int64"), []
        for call in loop.calls:
            arguments = [*(address(tensor, loop, group) for tensor in call.tensors), *region.variables]
            step = tir.BufferStore(status, compat.call_function(call.kernel, arguments, "int32"), [0])
            steps += [] if call.mark is None else [call.mark]
            steps.append(tir.IfThenElse(failed == 0, step, None))
        return tir.For(group, term(0, "int64"), term(loop.groups, "int64"), tir.ForKind.SERIAL, compat.sequence(steps))

    body = compat.sequence([*map(run, loops)])
    body = compat.allocate(scratch, body, on_stack=False) if offsets else body
    rethrow = tir.IfThenElse(failed != 0, tir.Evaluate(tir.tvm_throw_last_error()), None)
    computed = [call.size for loop in loops for call in loop.calls]
    guards = _guards(region, [*(tensor.size for tensor in touched), *computed])
    body = compat.allocate(
        status, tir.SeqStmt([*guards, tir.BufferStore(status, term(0), [0]), body, rethrow]), on_stack=True
    )
    for buffer, view in flat.items():
        body = compat.declare(view, buffer.data, body)
    return tir.PrimFunc([*inputs, *packed, *region.variables, *outputs], body), [weights] if weights.size else []


def _parameter(name: str, kind: Type) -> Any:
    """The caller has checked dynamic extents. Kernels need no more than an element's alignment."""
    shape = [tir.Var("extent", "int64") if isinstance(extent, str) else extent for extent in kind.shape or ()]
    return compat.parameter_buffer(name, shape, kind.dtype or "", np.dtype(kind.dtype).itemsize)


def _guards(region: Subgraph, sizes: Sequence[Size]) -> Iterator[Any]:
    kinds = (kind for node in (*region.inputs, *region.nodes) for kind in node.type.tensors())
    extents = {n: n.expr for kind in kinds for n in kind.shape or () if isinstance(n, Symbolic)}
    for extent in extents.values():
        yield compat.check(extent >= 0, "an input is too small for the model's windows or slices; pass a larger one")
    for node in (node for node in region.nodes if node.op in RESHAPES):
        old, new = (math.prod(shape_of(item)) for item in (node.inputs[0], node))
        if old != new:
            message = "a reshape would change the number of elements; check the shapes of the inputs"
            yield compat.check(tir.EQ(term(old, "int64"), term(new, "int64")), message)
    for size in [*extents.values(), *(term(size, "int64") for size in dict.fromkeys(sizes) if not is_static(size))]:
        yield compat.check(size < _MOST_ELEMENTS, "a tensor would have over 2^30 elements; pass smaller inputs")


def _pack(constants: Sequence[Constant]) -> tuple[np.ndarray, dict[Tensor, int]]:
    offsets = np.cumsum([0, *(workspace.aligned(tensor.data.nbytes) for tensor in constants)]).tolist()
    packed = np.zeros(offsets[-1], np.uint8)
    for tensor, offset in zip(constants, offsets, strict=False):
        packed[offset : offset + tensor.data.nbytes] = tensor.data.view(np.uint8)
    return packed.reshape(-1, workspace.ALIGNMENT), dict(zip(constants, offsets, strict=False))

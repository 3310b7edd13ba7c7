"""The two ways to run a compiled model: through TVM's virtual machine, or by calling its only kernel.

The second copies no input or output, and costs microseconds. It serves a model that is one region with static
shapes, as most are.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from relayx import compat, dialects
from relayx.dialects.attributes import of_function
from relayx.dialects.base import Executable
from relayx.dialects.kernels import symbol_of
from relayx.dialects.ordering import through_tuples
from relayx.graph import marks
from relayx.signature import Port
from relayx.weights import allocate as allocate_pages

_LEAST_REUSED_BYTES = 1 << 17

Caller = Callable[[list[np.ndarray]], list[np.ndarray]]


@dataclass(frozen=True)
class Shortcut:
    """The kernel that is the whole model."""

    symbol: str
    #: For each of its arguments, the position among the model's inputs, then weights, then outputs.
    arguments: list[int]


def find_shortcut(mod: Any) -> Shortcut | None:
    """`mod` is dispatched, and its weights are parameters."""
    graph = dialects.of(mod).read(mod["main"])
    steps = [node for node in graph.nodes if node.op not in ("input", "global", "function", "tuple", "tuple_item")]
    if len(steps) != 1 or steps[0].op != "call" or not all(node.type.is_static for node in (*graph.inputs, *steps)):
        return None
    call, (callee, *operands) = steps[0], steps[0].operands
    attrs = of_function(mod[callee.attrs["name"]]) if callee.op == "global" else callee.attrs
    results = list(through_tuples([graph.result]))
    order = [node.attrs["index"] for node in results if node.op == "tuple_item" and node.operands == [call]]
    order = list(range(len(call.type.tensors()))) if results == [call] else order
    is_permutation = (
        sorted(order) == list(range(len(call.type.tensors()))) == list(range(len(graph.result.type.tensors())))
    )
    if marks.ANY_ARRAYS not in attrs or not is_permutation or not all(node in graph.inputs for node in operands):
        return None
    outputs = [len(graph.inputs) + order.index(index) for index in range(len(order))]
    return Shortcut(symbol_of(attrs[marks.NAME]), [*map(graph.inputs.index, operands), *outputs])


def direct(
    executable: Executable,
    shortcut: Shortcut,
    inputs: Sequence[Port],
    weights: Sequence[np.ndarray],
    outputs: Sequence[Port],
) -> Caller:
    items: list[Any] = [*inputs, *weights, *outputs]
    kinds = [(item.shape, np.dtype(item.dtype)) for item in items]
    kernel = executable.kernel(shortcut.symbol, [kinds[i] for i in shortcut.arguments])
    positions, allocators = shortcut.arguments, [_allocator(*kind) for kind in kinds[len(kinds) - len(outputs) :]]

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        results = [allocate() for allocate in allocators]
        everything = [*arrays, *weights, *results]
        kernel([everything[i] for i in positions])
        return results

    return call


def _allocator(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], np.ndarray]:
    """Fresh memory costs a fault for every page, so a large result reuses that of one which nobody holds any more."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_REUSED_BYTES:
        return partial(np.empty, shape, dtype)
    spare: deque[memoryview] = deque(maxlen=2)

    def allocate() -> np.ndarray:
        memory = spare.pop() if spare else allocate_pages((size,), "uint8").data
        owner = np.frombuffer(memory, dtype)  # NumPy makes this the base of every view of it.
        weakref.finalize(owner, spare.append, memory).atexit = False
        return owner.reshape(shape)

    return allocate


def through_machine(executable: Executable, weights: Sequence[np.ndarray]) -> Caller:
    shared = [compat.shared_tensor(array) for array in weights]
    #: The last call's input tensors. Fresh ones would cost a page fault for every page.
    staged: dict[int, tuple[Any, Any]] = {}

    def stage(position: int, array: np.ndarray) -> Any:
        kind = array.shape, array.dtype
        if position in staged and staged[position][0] == kind:
            return staged[position][1].copyfrom(array)
        staged[position] = kind, compat.tensor(array)
        return staged[position][1]

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in executable.run([*map(stage, range(len(arrays)), arrays), *shared])]

    return call

"""Write a kernel as low-level TIR: plain loops, flat buffers and explicit vectors.

Kernels are written this way, not as schedules, because remainders then need no predicates, and because
TVM's lowering passes can be skipped. They would take most of the compile time, and reorder float sums.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm

from relayx import compat
from relayx.backends.cpu.machine import Machine
from relayx.backends.cpu.views import Tensor
from relayx.compat import tir

#: Below this many element operations, waking the other threads costs more than it saves.
_PARALLEL_WORK = 1 << 14


def stored_as(dtype: str) -> str:
    """Booleans are bytes that hold 0 or 1, in memory and in registers."""
    return "uint8" if dtype == "bool" else dtype


def lanes_of(value: Any) -> int:
    return int(compat.dtype_of(value).partition("x")[2] or 1)


def vector_type(dtype: str, lanes: int) -> str:
    return stored_as(dtype) if lanes == 1 else f"{stored_as(dtype)}x{lanes}"


def spread(value: Any, lanes: int) -> Any:
    return value if lanes == 1 else tir.Broadcast(value, lanes)


def splat(number: Any, dtype: str, lanes: int) -> Any:
    dtype = stored_as(dtype)
    scalar = tir.FloatImm(dtype, float(number)) if dtype.startswith("float") else tir.IntImm(dtype, int(number))
    return spread(scalar, lanes)


def _index(index: Any, lanes: int, stride: int = 1) -> Any:
    index = tir.IntImm("int32", index) if isinstance(index, int) else index
    return index if lanes == 1 else tir.Ramp(index, tir.IntImm("int32", stride), lanes)


@dataclass(frozen=True)
class Memory:
    emitter: Emitter
    buffer: Any

    def load(self, index: Any, lanes: int = 1, stride: int = 1) -> Any:
        if stride == 0:
            return spread(self.load(index), lanes)
        return tir.BufferLoad(self.buffer, [_index(index, lanes, stride)])

    def store(self, index: Any, value: Any, stride: int = 1) -> None:
        self.emitter.emit(tir.BufferStore(self.buffer, value, [_index(index, lanes_of(value), stride)]))

    def prefetch(self, index: Any) -> None:
        """Ask for a cache line that will be read a while later. The index may be out of bounds."""
        self.emitter.emit(compat.prefetch(tir.address_of(self.load(index)), locality=2))


class Emitter:
    """One kernel. It takes a pointer for each tensor that it touches, so equal layers give equal kernels."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.tensors: dict[Tensor, Memory] = {}
        self._pointers: list[Any] = []
        self._statements: list[Any] = []

    def memory(self, tensor: Tensor) -> Memory:
        if tensor not in self.tensors:
            name, dtype = f"t{len(self.tensors)}", stored_as(tensor.dtype)
            self._pointers.append(compat.pointer(name, dtype))
            self.tensors[tensor] = Memory(self, compat.flat_buffer(name, tensor.size, dtype, self._pointers[-1]))
        return self.tensors[tensor]

    def emit(self, statement: Any) -> None:
        self._statements.append(statement)

    def let(self, value: Any) -> Any:
        """Name a value, so that it is computed once however often it is used."""
        if isinstance(value, int | tir.Var | tir.IntImm):
            return value
        name, item = compat.binding(value)
        self.emit(item)
        return name

    @contextmanager
    def _nested(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        outer, self._statements = self._statements, []
        yield
        outer.append(wrap(compat.sequence(self._statements)))
        self._statements = outer

    @contextmanager
    def loop(self, extent: Any, *, work: int = 0) -> Iterator[Any]:
        """`work` counts the element operations of the whole loop. If there are enough, threads share it."""
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        variable = tir.Var("i", "int32")
        kind = tir.ForKind.PARALLEL if work >= _PARALLEL_WORK else tir.ForKind.SERIAL
        with self._nested(lambda body: tir.For(variable, _index(0, 1), _index(extent, 1), kind, body)):
            yield variable

    @contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        with self._nested(lambda body: body if condition is True else tir.IfThenElse(condition, body, None)):
            yield

    @contextmanager
    def local(self, size: int, dtype: str = "float32") -> Iterator[Memory]:
        """Memory on the stack. If every index into it is a constant, LLVM keeps it in registers."""
        buffer = compat.flat_buffer("local", size, stored_as(dtype), scope="local")
        with self._nested(lambda body: compat.allocate(buffer, body, on_stack=True)):
            yield Memory(self, buffer)

    def spans(self, extent: int, width: int) -> Iterator[tuple[Any, int]]:
        """Cover `extent` with a loop of steps of `width`, then one shorter step. Yields each start and width."""
        whole, rest = divmod(extent, width)
        if whole:
            with self.loop(whole) as step:
                yield step * width, width
        if rest:
            yield whole * width, rest

    def cases(self, index: Any, count: int, usual: int, last: int, first_of_last: int | None = None) -> Iterator[int]:
        """Branch on whether `index` of `count` is among the last ones. Yields the size that goes with each branch."""
        border = count - 1 if first_of_last is None else first_of_last
        if usual == last or border in (0, count):
            yield last if border == 0 else usual
            return
        with self.when(index < border):
            yield usual
        with self.when(index >= border):
            yield last

    def function(self) -> Any:
        body = compat.sequence(self._statements)
        # TVM tells LLVM that different buffers never overlap, which holds within a kernel but not across
        # kernels. This scope becomes a function that LLVM does not inline.
        body = tir.AttrStmt(_index(0, 1), "compute_scope", compat.StringImm("kernel"), body)
        for memory, pointer in zip(self.tensors.values(), self._pointers, strict=True):
            body = compat.declare(memory.buffer, pointer, body)
        body = tir.SeqStmt([body, compat.return_zero()])
        return tir.PrimFunc(self._pointers, body, tvm.ir.PrimType("int32")).with_attr(compat.NOALIAS, True)

"""Write a kernel as low-level TIR: plain loops, flat buffers and explicit vectors.

Kernels are written this way, not as schedules, because remainders then need no predicates, and because
TVM's lowering passes can be skipped. They would take most of the compile time, and reorder float sums.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from relayx.backends.cpu.machine import Machine
from relayx.backends.cpu.reuse import Key, Written
from relayx.backends.toolkit import (
    CpuBuilder,
    Dim,
    Kernel,
    Tensor,
    View,
    broadcast,
    ceil_div,
    div_mod,
    estimate,
    lanes_of,
    static,
    tir,
    to_index,
    vector_type,
)

#: From a builder and narrow values to wide ones.
Widening = Callable[[Any, Any], Any]

#: Below this many element operations, waking the other threads costs more than it saves.
PARALLEL_WORK = 1 << 14
#: A shared loop has a multiple of this many chunks, so that as many threads get even shares.
THREADS = 32
#: It has more only if each keeps this many element operations. A claim waits for all earlier stores, and for a cache
#: line that other cores write.
_CHUNK_WORK = 1 << 18
_MAX_CHUNKS = 512
_LINE_BYTES = 64
#: Sets a flag atomically, and returns its old value. Most flags that a thief tries are set, and those it only reads.
_CLAIM = """
define i32 @relayx_claim(ptr %flag) {
  %seen = load atomic i32, ptr %flag monotonic, align 4
  %is_free = icmp eq i32 %seen, 0
  br i1 %is_free, label %take, label %taken
take:
  %old = atomicrmw xchg ptr %flag, i32 1 monotonic
  ret i32 %old
taken:
  ret i32 1
}
"""


Scope = Callable[[], AbstractContextManager[None]]


def chunks_of(extent: int, work: int) -> int:
    """Returns the number of chunks of a shared loop."""
    return min(extent, _MAX_CHUNKS, (work // (_CHUNK_WORK * THREADS) + 1) * THREADS)


def _index(index: Any, lanes: int, stride: Dim = 1) -> Any:
    return to_index(index) if lanes == 1 else tir.Ramp(to_index(index), to_index(stride), lanes)


@dataclass(frozen=True)
class Share:
    """The parts of a task from `first` to before `last`, of `count` in all."""

    first: Any
    last: Any
    count: int


@dataclass(frozen=True)
class Memory:
    """A flat buffer that a kernel loads and stores by vectors."""

    emitter: Emitter
    buffer: Any
    #: The index of the buffer's first element, if it holds only a part of its tensor.
    origin: Any = 0

    def load(self, index: Any, lanes: int = 1, stride: Dim = 1) -> Any:
        if stride == 0:
            return broadcast(self.load(index), lanes)
        return tir.BufferLoad(self.buffer, [_index(index - self.origin, lanes, stride)])

    def store(self, index: Any, value: Any, stride: Dim = 1) -> None:
        self.emitter.emit(tir.BufferStore(self.buffer, value, [_index(index - self.origin, lanes_of(value), stride)]))

    def prefetch(self, index: Any) -> None:
        """Ask for a cache line that will be read a while later. The index may be out of bounds."""
        self.emitter.prefetch(tir.address_of(self.load(index)))

    def prefetch_to_write(self, index: Any) -> None:
        """Works as `prefetch` does, for a line that will be written. Another core may have it, and must give it up."""
        self.emitter.prefetch(tir.address_of(self.load(index)), 1, will_write=True)

    def stream(self, index: Any) -> None:
        """Works as `prefetch` does, for a line of weights, which comes from main memory."""
        self.emitter.prefetch(tir.address_of(self.load(index)), 1 if self.emitter.machine.has_deep_l1 else 2)


@dataclass(frozen=True)
class _Widened(Memory):
    """A tensor of which only a narrower form is stored."""

    widen: Widening = lambda _, value: value

    def load(self, index: Any, lanes: int = 1, stride: Dim = 1) -> Any:
        return self.widen(self.emitter, Memory(self.emitter, self.buffer).load(index, lanes, stride))


@dataclass(frozen=True)
class _Turn:
    """One of a thread's two passes over a shared loop. The second mirrors the first, so it starts at a far end."""

    taken: Memory
    chunks: Any
    number: Any

    def chunk(self, step: Any) -> Any:
        return self.taken.emitter.let(step + self.number * (self.chunks - 1 - 2 * step))

    def claim(self, chunk: Any) -> Any:
        """Tries to take a chunk, and returns whether this thread is the first to."""
        old = tir.call_extern("int32", "relayx_claim", tir.address_of(self.taken.load(chunk)))
        return tir.EQ(self.taken.emitter.let_opaque(old), to_index(0))


class Emitter(CpuBuilder):
    """The builder of one kernel, with loops that are shared among threads or cut into vectors."""

    def __init__(
        self,
        machine: Machine,
        widened: Mapping[Tensor, tuple[Tensor, Widening]],
        written: dict[Hashable, Written],
        places: Mapping[Tensor, View] | None = None,
    ) -> None:
        """`written` collects the functions of a region's kernels."""
        super().__init__(has_fma=machine.has_fma)
        self.machine = machine
        #: For each tensor that is not stored, its narrower source and the function that widens that.
        self.widened = dict(widened)
        #: For each tensor that is stored as a part of another, that part.
        self.places = places or {}
        self._written = written
        self._key: Key | None = None
        self._parts: dict[Tensor, Memory] = {}

    def repeats(self, kernels: Sequence[Kernel], *facts: Any) -> bool:
        """Tells whether the function has been written for other tensors. If so, nothing more need be emitted.

        `facts` must have all that the code takes from the values of weights, and every choice that they decide.
        """
        members = [member for kernel in kernels for member in kernel.members]
        touched = [*members, *(view.base for member in members for view in member.operands)]
        # An `Assemble` skips the operands that are in place, so their places are a part of the key too.
        self._key = None if self.widened else Key(kernels, [*facts, *map(self.places.get, touched)])
        return self._key is not None and self._key.value in self._written

    def function(self, variables: Sequence[Any] = ()) -> Any:
        if self._key and (written := self._written.get(self._key.value)):
            self.arguments = dict.fromkeys(self._key.arguments(written))
            return written.function
        function = super().function(variables)
        if self._key and (written := self._key.written(function, self.arguments)):
            self._written[self._key.value] = written
        return function

    def memory(self, tensor: Tensor) -> Memory:
        if tensor in self.widened:
            source, widen = self.widened[tensor]
            return _Widened(self, self.argument(source), widen=widen)
        return self._parts.get(tensor) or Memory(self, self.argument(tensor))

    @contextmanager
    def loop(self, extent: Any, *, work: Dim = 0, each_thread: Scope = nullcontext) -> Iterator[Any]:
        """Opens a loop, and yields its index.

        `work` counts the element operations of the whole loop. If there are enough, threads share it.
        `each_thread` opens a block around all that one thread does of it.
        """
        is_single = isinstance(extent, int) and extent == 1
        if not is_single and estimate(work) >= PARALLEL_WORK:
            with self._shared_loop(extent, work, each_thread) as index:
                yield index
        else:
            with each_thread(), nullcontext(0) if is_single else self.for_loop(extent) as index:
                yield index

    @contextmanager
    def _shared_loop(self, extent: Dim, work: Dim, each_thread: Scope) -> Iterator[Any]:
        """Opens a parallel loop with work stealing.

        Each thread takes its own run of chunks, then what another has not reached, from the far end of that run.
        So a slow core holds the others up less. A dynamic loop has as many chunks as its work is worth on that call.
        """
        chunks: Any
        if isinstance(extent, int):
            most = chunks = chunks_of(extent, estimate(work))
        else:
            amount = self.let(to_index(work, "int64"))
            worth = (tir.truncdiv(amount, _CHUNK_WORK * THREADS) + 1) * THREADS
            worth = tir.Select(amount < PARALLEL_WORK, to_index(1, "int64"), worth)
            most = _MAX_CHUNKS
            chunks = self.let_opaque(tir.min(to_index(extent), tir.min(worth, most).astype("int32")))
        is_one_each = isinstance(extent, int) and extent == most

        def first(chunk: Any) -> Any:
            wide = chunk.astype("int64") * to_index(extent, "int64")
            return self.let(tir.truncdiv(wide, to_index(chunks).astype("int64")).astype("int32"))

        with (
            self._turns(most, chunks, tir.Select(to_index(chunks) > 1, to_index(1), to_index(0)), each_thread) as turn,
            self.for_loop(chunks, tir.ForKind.PARALLEL) as step,
        ):
            chunk = turn.chunk(step)
            with self.when(turn.claim(chunk)):
                begin = chunk if is_one_each else first(chunk)
                with self.loop(1 if is_one_each else first(chunk + 1) - begin) as index:
                    yield self.let(begin + index)

    @contextmanager
    def _turns(self, most: Dim, chunks: Any, is_shared: Any, each_thread: Scope) -> Iterator[_Turn]:
        """Opens a block that every thread runs twice: for its own chunks, and then for another's.

        If `is_shared` is 0, a native program wakes no other thread for it.
        """
        # LLVM would copy the body for each turn if it saw their number, or a test for the first.
        turns = self.let_opaque(to_index(2))
        # A flag has four bytes, so that two threads claim their own chunks in different cache lines.
        with self.scratch(most, "int32") as taken:
            with self.for_loop(chunks) as chunk:
                taken.store(chunk, to_index(0))
            with (
                self._attribute("pragma_import_llvm", _CLAIM),
                self._attribute("pragma_parallel_launch_point", is_shared),
                each_thread(),
                self.for_loop(turns) as number,
            ):
                yield _Turn(taken, chunks, number)

    @contextmanager
    def divided_loop(
        self, tasks: Dim, parts: int, work: Dim, each_thread: Scope = nullcontext
    ) -> Iterator[tuple[Any, Share]]:
        """Opens a shared loop over tasks that are best done whole, but may be cut into this many parts.

        If the tasks are few, each thread gets an even run of all the parts, and does those of one task together. So a
        task is cut only as far as there are threads for it. Then a thread takes what another has not reached, in the
        same way. Yields a task, and this thread's share of it.
        """
        if parts == 1 or estimate(tasks, 1) >= THREADS or estimate(work) < PARALLEL_WORK:
            with self.loop(tasks, work=work, each_thread=each_thread) as task:
                yield task, Share(0, 1, 1)
            return
        count = to_index(tasks * parts)
        with self._turns(tasks * parts + 1, count, to_index(1), each_thread) as turn, self.local(3, "int32") as run:
            # TVM's parallel loop gives each thread its steps, but does not say which is the last.
            run.store(0, count)
            run.store(1, to_index(0))
            run.store(2, to_index(0))
            with self.for_loop(count, tir.ForKind.PARALLEL) as step:
                run.store(0, tir.min(run.load(0), step))
                run.store(1, step + 1)
            begin, end = self.let_opaque(run.load(0)), self.let_opaque(run.load(1))
            with self.loop(end - begin) as index:
                chunk = turn.chunk(begin + index)
                task, part = map(self.let, div_mod(chunk, parts))
                claimed = self.let_opaque(turn.claim(chunk).astype("int32"))
                length = self.let_opaque(run.load(2) + claimed)
                run.store(2, length)
                is_last = tir.any(
                    claimed < 1, tir.EQ(begin + index + 1, end), tir.EQ(part, (1 - turn.number) * (parts - 1))
                )
                with self.when(tir.all(is_last, length > 0)):
                    run.store(2, to_index(0))
                    first = self.let(tir.Select(turn.number > 0, part + 1 - claimed, part + claimed - length))
                    yield task, Share(first, first + length, parts)

    def parts(self, channels: Dim, tasks: Dim) -> int:
        """Returns into how many even runs of whole vectors to cut channels, so that each thread gets a task."""
        vectors = static(channels) // self.machine.lanes if channels % self.machine.lanes == 0 else 1
        divisors = [count for count in range(1, min(vectors, THREADS) + 1) if vectors % count == 0]
        return next((count for count in divisors if count * estimate(tasks) >= THREADS), divisors[-1])

    def _attribute(self, key: str, value: Any) -> AbstractContextManager[None]:
        return self.nested(lambda body: tir.AttrStmt(to_index(0), key, value, body))

    @contextmanager
    def local(self, size: Dim, dtype: str = "float32") -> Iterator[Memory]:
        """Yields memory of this thread. If every index into it is a constant, LLVM keeps it in registers."""
        with self.scoped_buffer("local", size, dtype) as buffer:
            yield Memory(self, buffer)

    @contextmanager
    def scratch(self, size: Dim, dtype: str = "float32") -> Iterator[Memory]:
        """Yields memory like `local`'s that starts on a cache line.

        TVM aligns the stack that far only for a vector type.
        """
        lanes = _LINE_BYTES // np.dtype(dtype).itemsize
        with (
            self.local(ceil_div(size, lanes), vector_type(dtype, lanes)) as lines,
            self.scoped_buffer("scratch", size, dtype, over=lines.buffer) as buffer,
        ):
            yield Memory(self, buffer)

    @contextmanager
    def part(self, tensor: Tensor, origin: Any, size: Dim) -> Iterator[None]:
        """Keep a tensor in this thread's memory, of which only `size` elements from `origin` on are touched."""
        with self.scratch(size, tensor.dtype) as memory, self.kept_in(tensor, Memory(self, memory.buffer, origin)):
            yield

    @contextmanager
    def kept_in(self, tensor: Tensor, memory: Memory) -> Iterator[None]:
        """Makes the loads and stores of a tensor go to other memory."""
        self._parts[tensor] = memory
        yield
        del self._parts[tensor]

    def define(self, llvm_ir: str) -> None:
        """Adds functions in LLVM IR to those that the kernel may call."""
        if llvm_ir not in self.llvm_ir:
            self.llvm_ir += llvm_ir

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """Opens a block that becomes a function, so that LLVM keeps none of its values in the caller's registers."""
        with self._attribute("compute_scope", "outlined"):
            yield
        # TVM would give what follows the inner function's debug location, until it meets another statement.
        self.emit(tir.Evaluate(to_index(1)))

    def spans(self, extent: Dim, width: int) -> Iterator[tuple[Any, int]]:
        """Cover `extent` with a loop of steps of `width`, then shorter steps. Yields each start and width.

        A static remainder is one step. A dynamic one is a loop of vectors, then a loop of single elements.
        """
        whole, rest = extent // width, extent % width
        if whole:
            with self.loop(whole) as step:
                yield step * width, width
        if rest and isinstance(rest, int):
            yield whole * width, rest
        elif rest:
            for start, count in self.spans(rest, self.machine.lanes if width > self.machine.lanes else 1):
                yield start + whole * width, count

    def vectors(self, extent: Dim, together: int = 1) -> Iterator[tuple[Any, int]]:
        """Covers `extent` with single vectors, like `spans`, but unrolled if the extent is static.

        The statements for `together` vectors then take turns, so that long dependent chains overlap. Wider TIR
        vectors would do the same, but LLVM 22 can miscompile them.
        """
        lanes = self.machine.lanes
        if not isinstance(extent, int):
            yield from self.spans(extent, lanes)
            return
        for first in range(0, extent, lanes * together):
            sequences = []
            for at in range(first, min(first + lanes * together, extent), lanes):
                with self.captured() as statements:
                    yield at, min(lanes, extent - at)
                sequences.append(statements)
            self.emit(*(item for turn in zip_longest(*sequences) for item in turn if item is not None))

    def pieces(self, index: Any, extent: Dim, width: int) -> Iterator[Dim]:
        """Branch on whether piece `index` of `extent`, cut every `width`, is whole. Yields each branch's size."""
        return self.cases(index, ceil_div(extent, width), width, extent % width or width, extent // width)

    def cases(self, index: Any, count: Dim, usual: int, last: Dim, border: Dim) -> Iterator[Dim]:
        """Branch on whether `index` of `count` is below `border`. Yields the size that goes with each branch."""
        if usual == last or border in (0, count):
            yield last if border == 0 else usual
            return
        with self.when(index < to_index(border)):
            yield usual
        with self.when(index >= to_index(border)):
            yield last

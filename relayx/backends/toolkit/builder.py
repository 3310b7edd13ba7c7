"""Builders that write a function as low-level TIR, one statement at a time, alike on both generations of TVM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import tvm

from relayx.backends.toolkit.values import vector_type
from relayx.backends.toolkit.views import Tensor
from relayx.compat import tvm_api
from relayx.compat.tvm_api import tir
from relayx.graph.dim import Dim, Symbolic, to_index

#: A larger scoped buffer comes from the thread's workspace.
_MAX_STACK_BYTES = 1 << 20


class Builder:
    """Collects the statements of one function. Used by itself, it writes a region's entry by hand."""

    #: Whether the target's multiply-add rounds only once.
    has_fma = False
    #: Whether TVM prints the function as C, as it does for CUDA, instead of giving it to LLVM.
    emits_c = False

    def __init__(self) -> None:
        self._statements: list[Any] = []
        self._parameters: list[Any] = []
        #: Each buffer that lasts for the whole function, with the pointer that it views unless it is allocated.
        self._buffers: list[tuple[Any, Any]] = []

    def emit(self, *statements: Any) -> None:
        """Appends TIR statements, or the items that `captured` has collected."""
        self._statements += statements

    def let(self, value: Any) -> Any:
        """Computes a value here, once. Returns an expression that stands for it until the current block ends."""
        if isinstance(value, int | Symbolic | tir.Var | tir.IntImm):
            return value
        name, item = tvm_api.binding(value)
        self.emit(item)
        return name

    def let_opaque(self, value: Any) -> Any:
        """Works as `let` does, but hides the value from TVM's analyser.

        The analyser inlines integer scalars, and a long chain of them would become a tree of exponential size.
        """
        if isinstance(value, int | Symbolic):
            return value
        name, item = tvm_api.slot_binding(value)
        self.emit(item)
        return name

    @contextmanager
    def captured(self) -> Iterator[list[Any]]:
        """Diverts what is emitted inside the block into a list, so that the caller can reorder it."""
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer

    @contextmanager
    def nested(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Emits `wrap(body)`, where `body` is one statement made of all that is emitted inside the block."""
        with self.captured() as items:
            yield
        self.emit(wrap(tvm_api.sequence(items)))

    @contextmanager
    def for_loop(self, extent: Any, kind: Any = tir.ForKind.SERIAL) -> Iterator[Any]:
        """Opens a loop from 0 to `extent`, and yields its int32 variable."""
        variable = tir.Var("i", "int32")
        with self.nested(lambda body: tir.For(variable, to_index(0), to_index(extent), kind, body)):
            yield variable

    def when(self, condition: Any) -> AbstractContextManager[None]:
        """Opens a block that runs only if `condition` holds. It is TIR, or True where it is known to hold."""
        return self.nested(lambda body: body if condition is True else tir.IfThenElse(condition, body, None))

    def buffer(self, name: str, size: Dim, dtype: str, *, scope: str = "local", over: Any = None) -> Any:
        """Returns a flat buffer that lasts for the whole function. It is new, or shares the memory of `over`."""
        return self._declared(name, size, dtype, scope, None if over is None else over.data)

    def parameter(self, name: str, shape: Sequence[int], dtype: str) -> Any:
        """Adds a tensor to the function's parameters, and returns its buffer. It need only be aligned to an element."""
        self._parameters.append(tvm_api.parameter_buffer(name, shape, dtype, tvm_api.DataType(dtype).bits // 8))
        return self._parameters[-1]

    def fail(self, message: Any) -> None:
        """Fails the call with the C string at the address `message`."""
        self.emit(tvm_api.fail(message))

    def function(self, variables: Sequence[Any] = ()) -> Any:
        """Returns the `PrimFunc`. It takes the parameters, and then `variables`."""
        return tir.PrimFunc([*self._parameters, *variables], self._with_buffers(tvm_api.sequence(self._statements)))

    def _declared(self, name: str, size: Dim, dtype: str, scope: str, data: Any) -> Any:
        buffer = tvm_api.flat_buffer(name, to_index(size), vector_type(dtype, 1), data, scope)
        self._buffers.append((buffer, data))
        return buffer

    def _with_buffers(self, body: Any) -> Any:
        for buffer, data in reversed(self._buffers):
            is_new = data is None
            body = tvm_api.allocate(buffer, body, on_stack=True) if is_new else tvm_api.declare(buffer, data, body)
        return body


class KernelBuilder(Builder):
    """Writes a kernel. It takes a pointer for each tensor that it touches, so equal layers give equal functions."""

    def __init__(self) -> None:
        super().__init__()
        #: The buffer of each tensor that the kernel touches, in the order of its parameters.
        self.arguments: dict[Tensor, Any] = {}

    def argument(self, tensor: Tensor, dtype: str | None = None) -> Any:
        """Returns a tensor's flat buffer, with elements of `dtype` if that is given. The first use adds a parameter."""
        if tensor not in self.arguments:
            name, dtype = f"t{len(self.arguments)}", vector_type(dtype or tensor.dtype, 1)
            self._parameters.append(tvm_api.pointer(name, dtype))
            self.arguments[tensor] = self._declared(name, tensor.size, dtype, "global", self._parameters[-1])
        return self.arguments[tensor]


class CpuBuilder(KernelBuilder):
    """Writes a kernel for LLVM."""

    def __init__(self, *, has_fma: bool = False) -> None:
        super().__init__()
        self.has_fma = has_fma
        #: LLVM IR that defines the functions which the kernel calls. They are inlined.
        self.llvm_ir = ""

    @contextmanager
    def scoped_buffer(self, name: str, size: Dim, dtype: str, *, over: Any = None) -> Iterator[Any]:
        """Yields a flat buffer of this thread that lasts for the block. It is new, or shares the memory of `over`."""
        dtype = vector_type(dtype, 1)
        if over is not None:
            buffer = tvm_api.flat_buffer(name, to_index(size), dtype, over.data)
            with self.nested(lambda body: tvm_api.declare(buffer, over.data, body)):
                yield buffer
            return
        kind = tvm_api.DataType(dtype)
        on_stack = isinstance(size, int) and size * kind.lanes * kind.bits // 8 <= _MAX_STACK_BYTES
        buffer = tvm_api.flat_buffer(name, to_index(size), dtype, scope="local" if on_stack else "global")
        with self.nested(lambda body: tvm_api.allocate(buffer, body, on_stack)):
            yield buffer

    def prefetch(self, address: Any, level: int = 2, *, will_write: bool = False) -> None:
        """Asks for a cache line to be brought into L2, or into L1 with `level=1`. The address may be out of bounds."""
        self.emit(tvm_api.prefetch(address, 4 - level, will_write))

    def check(self, condition: Any, message: str) -> None:
        """Fails the call with `message` unless `condition` holds. It must not be inside a parallel loop."""
        self.emit(tvm_api.check(condition, message))

    def function(self, variables: Sequence[Any] = ()) -> Any:
        body = tvm_api.sequence(self._statements)
        if self.llvm_ir:
            body = tir.AttrStmt(to_index(0), "pragma_import_llvm", tvm_api.StringImm(self.llvm_ir), body)
        # TVM tells LLVM that different buffers never overlap, which holds within a kernel but not across
        # kernels. This scope becomes a function that LLVM does not inline.
        body = tir.AttrStmt(to_index(0), "compute_scope", tvm_api.StringImm("kernel"), body)
        body = tir.SeqStmt([self._with_buffers(tvm_api.on_cpu(body)), tvm_api.return_zero()])
        function = tir.PrimFunc([*self._parameters, *variables], body, tvm.ir.PrimType("int32"))
        return function.with_attr(tvm_api.NOALIAS, True)


class GpuBuilder(KernelBuilder):
    """Writes a CUDA kernel that is launched with one axis of blocks and one of threads."""

    has_fma = emits_c = True

    def __init__(self, blocks: int, threads: int) -> None:
        super().__init__()
        self.blocks, self.threads = blocks, threads
        #: The TIR variables for `blockIdx.x` and `threadIdx.x`.
        self.block, self.thread = tir.Var("block", "int32"), tir.Var("thread", "int32")
        self._names: dict[int, Any] = {}

    def let(self, value: Any) -> Any:
        if id(value) in self._names:
            return value
        name = super().let(value)
        self._names[id(name)] = name
        return name

    def when(self, condition: Any) -> AbstractContextManager[None]:
        return nullcontext() if condition is True else super().when(condition)

    def function(self, variables: Sequence[Any] = ()) -> Any:
        body = self._with_buffers(tvm_api.with_exact_cuda_literals(tvm_api.sequence(self._statements)))
        for variable, extent, tag in (
            (self.thread, self.threads, "threadIdx.x"),
            (self.block, self.blocks, "blockIdx.x"),
        ):
            axis = tir.IterVar(tvm.ir.Range(0, extent), variable, tir.IterVar.ThreadIndex, tag)
            body = tir.AttrStmt(axis, "thread_extent", to_index(extent), body)
        return tir.PrimFunc([*self._parameters, *variables], body).with_attr(tvm_api.NOALIAS, True)

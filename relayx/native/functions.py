"""Give a TIR function a plain C signature, and take TVM's runtime out of it.

    int symbol(context, scratch, each parameter as a pointer or a scalar..., each variable of the tensors' shapes...)

A check becomes a status. A buffer whose size follows from the arguments lies in `scratch`, which is part of the
workspace; only the others come from the heap. A parallel loop's closure starts with the context and the value of its
launch point. So the launcher in `objects.py` finds the thread pool, and leaves it alone if that value is 0.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import tvm

from relayx.compat import tvm_api
from relayx.compat.tvm_api import tir
from relayx.dialects.kernels import Kernel
from relayx.errors import NotNative
from relayx.graph.dim import to_index
from relayx.native import c_regions, statuses
from relayx.native.statuses import Statuses
from relayx.runtime.native_program import ALIGNMENT
from relayx.target import targets

_LAUNCH = "pragma_parallel_launch_point"
_ALLOCATE, _FREE = "TVMBackendAllocWorkspace", "TVMBackendFreeWorkspace"


@dataclass(frozen=True, eq=False)
class Function:
    """What the entry must know to call a function."""

    #: Names the region or the op in errors.
    title: str
    symbol: str
    #: Its parameters as TVM had them, each a buffer or a scalar variable.
    parameters: list[Any]
    #: The variables that only the buffers' shapes and strides define.
    variables: list[Any]
    #: The bytes of its scratch, as int64 TIR.
    scratch: Any
    #: The bytes to which its tensors must be aligned.
    alignment: int
    #: Whether it takes the address of its own part of the state, after the variables.
    has_state: bool = False


class Unpacker:
    """Converts the functions of one target. `functions` collects them, lowered as far as code generation needs."""

    def __init__(self, target: Any, numbers: Statuses) -> None:
        self.target, self._numbers = target, numbers
        self.functions: dict[Any, Any] = {}

    def add_op(self, title: str, function: Any, symbol: str, is_flat: bool) -> Function:
        """Converts one of TVM's own kernels. None of them assumes more alignment than an element's."""
        module = tvm.IRModule({symbol: function.without_attr("global_symbol")})
        return replace(
            self._add(Kernel(title, symbol, module, self.target, is_flat), symbol, is_final=False), alignment=1
        )

    def add_kernel(self, kernel: Kernel, symbol: str) -> Function:
        """Converts the code of a region."""
        return self._add(kernel, symbol, is_final=kernel.lowered)

    def _add(self, kernel: Kernel, symbol: str, *, is_final: bool) -> Function:
        module = kernel.module if kernel.lowered else tvm_api.flattened(kernel.module, self.target)
        entry = module[kernel.symbol]
        helpers = {name: item for name, item in module.functions_items() if name.name_hint != kernel.symbol}
        parameters = tvm_api.parameters(entry)
        buffers = tvm_api.parameter_buffers(entry)
        scalars = {item for item in parameters if not tvm_api.is_buffer(item)}
        parts = (part for item in buffers for part in (*item.shape, *item.strides, item.elem_offset))
        variables = list(dict.fromkeys(part for part in parts if isinstance(part, tir.Var) and part not in scalars))

        context, scratch = statuses.new_context(), tvm_api.pointer("scratch", "uint8")
        slots, body = [tvm_api.pointer("slot", "uint8")] if kernel.c_build.teardown else [], entry.body
        if kernel.c_symbol:
            body = c_regions.with_native_call(kernel, body, symbol, context, scratch, [*slots, scratch][0])
        pointers, body = tvm_api.with_pointers(parameters, self._converted(body, context, helpers))
        body = tir.SeqStmt([tvm_api.on_cpu(body), tvm_api.return_zero()])
        main = tir.PrimFunc([context, scratch, *pointers, *variables, *slots], body, tvm.ir.PrimType("int32"))
        main = main.with_attr(tvm_api.NOALIAS, True) if tvm_api.NOALIAS in entry.attrs else main
        functions = {tvm.ir.GlobalVar(symbol): main.with_attr("global_symbol", symbol)}
        for name, helper in helpers.items():
            own = statuses.new_context()
            body = self._converted(helper.body, own, helpers)
            helper = tir.PrimFunc([own, *helper.params], body, helper.ret_type, attrs=helper.attrs)
            functions[name] = helper.with_attr("global_symbol", f"{symbol}_{name.name_hint}")
        lowered = tvm_api.with_builtins_lowered(tvm.IRModule(functions), self.target, is_final)
        body, size = _with_planned_buffers(lowered[symbol], {*scalars, *variables})
        lowered.update_func(lowered.get_global_var(symbol), lowered[symbol].with_body(body))
        self.functions.update(lowered.functions_items())
        size += -(-kernel.c_build.workspace // ALIGNMENT) * ALIGNMENT
        alignment = 1 if kernel.takes_any_alignment else ALIGNMENT
        return Function(kernel.title, symbol, parameters, variables, size, alignment, bool(slots))

    def _converted(self, body: Any, context: Any, helpers: Mapping[Any, Any]) -> Any:
        def convert(item: Any) -> Any:
            if isinstance(item, tir.AssertStmt):
                condition, message, rest = tvm_api.check_parts(item)
                failure = statuses.failing(context, self._numbers.number(message))
                return tvm_api.sequence([statuses.unless(condition, failure), *rest])
            if isinstance(item, tir.For):
                return self._launched(item, context, to_index(1)) if item.kind == tir.ForKind.PARALLEL else item
            if isinstance(item, tir.AttrStmt):
                is_launch = item.attr_key == _LAUNCH
                return self._launched(_without_launches(item.body), context, item.value) if is_launch else item
            if isinstance(item.op, tvm.ir.GlobalVar) and item.op in helpers:
                return tvm_api.call_function(item.op, [context, *item.args], tvm_api.dtype_of(item))
            return item

        kinds = [tir.AssertStmt, tir.For, tir.AttrStmt, *([tvm_api.Call] if helpers else [])]
        return tvm_api.transformed(body, kinds, convert)

    def _launched(self, body: Any, context: Any, is_shared: Any) -> Any:
        if targets.is_bare_metal(self.target):
            return tvm_api.transformed(body, [tir.For], _serial)
        flag, binding = tvm_api.binding(is_shared.astype("int32"))
        body = tir.SeqStmt([tir.Evaluate(context), tir.Evaluate(flag), body])
        return tvm_api.sequence([binding, tir.AttrStmt(tir.const(0), _LAUNCH, tir.const(1), body)])


def _serial(loop: Any) -> Any:
    is_parallel = loop.kind == tir.ForKind.PARALLEL
    return tir.For(loop.loop_var, loop.min, loop.extent, tir.ForKind.SERIAL, loop.body) if is_parallel else loop


def _without_launches(body: Any) -> Any:
    """Removes the launch of each loop inside a launch, since those loops share its tasks."""
    return tvm_api.transformed(body, [tir.AttrStmt], lambda item: item.body if item.attr_key == _LAUNCH else item)


def _with_planned_buffers(function: Any, known: set[Any]) -> tuple[Any, Any]:
    """Moves to `scratch` each allocation whose size is in the `known` variables. Returns the body and the total size.

    Two of them never share bytes, since TVM tells LLVM that different buffers do not overlap.
    """
    body, scratch = function.body, function.params[1]
    launches = [
        item for item in tvm_api.statements(body) if isinstance(item, tir.AttrStmt) and item.attr_key == _LAUNCH
    ]
    per_thread = [call for launch in launches for call in tvm_api.calls(launch.body) if _name(call) == _ALLOCATE]
    memory = tvm_api.flat_buffer("scratch", 1, "uint8", scratch)
    total = tir.IntImm("int64", 0)
    is_planned: list[bool] = []

    def place(call: Any) -> Any:
        nonlocal total
        if _name(call) == _FREE:  # Allocations nest, so this frees the latest.
            return tir.IntImm("int32", 0) if is_planned.pop() else call
        if _name(call) != _ALLOCATE:
            return call
        size = call.args[2].astype("int64")
        is_known = set(tir.analysis.undefined_vars(size)) <= known and not tvm_api.reads_memory(size)
        is_planned.append(is_known and not any(map(call.same_as, per_thread)))
        if not is_planned[-1]:
            return call
        start, total = total, total + tir.truncdiv(size + (ALIGNMENT - 1), ALIGNMENT) * ALIGNMENT
        return tir.address_of(tir.BufferLoad(memory, [start]))

    body = tvm_api.transformed(body, [tvm_api.Call], place)
    return tvm_api.declare(memory, scratch, body), total


def _name(call: Any) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


def check_self_contained(title: str, function: Any) -> None:
    """Raises if a TIR function calls a function of TVM's registry."""
    for call in tvm_api.calls(function.body):
        if "packed" in _name(call):
            raise NotNative(title, f"it calls {str(call.args[0].value)!r}, which is part of TVM's runtime")

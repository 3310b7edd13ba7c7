"""Everything that was renamed between TVM 0.19 and 0.27, under one name each."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import tvm

from relayx.compat.installation import GENERATION, HAS_RELAY
from relayx.compat.modules import kind_of, libraries
from relayx.errors import MESSAGE_MARK, BuildError, Error

if HAS_RELAY:
    from tvm import tir
    from tvm.ir import structural_equal, structural_hash
    from tvm.runtime import DataType
    from tvm.runtime import ObjectGeneric as Convertible
    from tvm.runtime.ndarray import array as _tensor
    from tvm.tir import Schedule, StringImm

    NOALIAS = "tir.noalias"
    #: The classes of the expressions that may be shifts.
    SHIFTS: tuple[Any, ...] = (tir.Call,)
    register_function = tvm.register_func
    Call = tir.Call
else:
    from tvm import DataType
    from tvm import tirx as tir
    from tvm.ir import StringImm
    from tvm.runtime import tensor as _tensor
    from tvm.s_tir import Schedule
    from tvm_ffi import ObjectConvertible as Convertible
    from tvm_ffi import libinfo, register_error, structural_equal, structural_hash, structural_map, structural_walk

    NOALIAS = "tirx.noalias"
    SHIFTS = (tvm.ir.prim.expr.LShift, tvm.ir.prim.expr.RShift)
    register_function = tvm.register_global_func
    Call = tvm.ir.Call
    # Otherwise an error raised in one of our passes would leave TVM as a RuntimeError.
    register_error("relayx.Error", Error)
    register_error("relayx.BuildError", BuildError)

__all__ = [
    "GENERATION",
    "HAS_RELAY",
    "Convertible",
    "DataType",
    "Schedule",
    "StringImm",
    "structural_equal",
    "structural_hash",
    "tir",
]

_TRUE = tir.IntImm("bool", 1)
_ON_STACK = {"disable_lower_builtin": _TRUE}


class Structural:
    """A TIR expression or a type as a dictionary key. Two variables may share a name, so names are not compared."""

    def __init__(self, expr: Any) -> None:
        self.expr, self._hash = expr, int(structural_hash(expr))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structural) or self._hash != other._hash:
            return False
        return self is other or bool(structural_equal(self.expr, other.expr))


def tensor(array: np.ndarray) -> Any:
    """Returns a copy of the array in TVM's memory."""
    return _tensor(array)


def array(tensor: Any) -> np.ndarray:
    """Returns a copy of one of TVM's tensors. TVM 0.19 itself returns bfloat16 as integers."""
    return tensor.numpy().view(ml_dtypes.bfloat16) if tensor.dtype == "bfloat16" else tensor.numpy()


def items(array: Any) -> list[Any]:
    """Returns the items of a TVM array. Iterating over one in TVM 0.19 asks for its length again at every step."""
    return [tvm.runtime._ffi_api.ArrayGetItem(array, i) for i in range(len(array))] if HAS_RELAY else list(array)


def to_json(module: Any) -> str:
    if not HAS_RELAY and tvm.__version__.startswith("0.27"):
        version = importlib.metadata.version("apache-tvm-ffi")
        if tuple(map(int, version.split(".")[:3])) >= (0, 1, 15):
            raise Error(
                f"TVM 0.27 crashes writing JSON beside apache-tvm-ffi {version}; install 'apache-tvm-ffi<0.1.15'"
            )
    return str(tvm.ir.save_json(module))


def dtype_of(expr: Any) -> str:
    """Returns the dtype of a TIR expression, lanes included."""
    return str(expr.dtype if HAS_RELAY else expr.ty.dtype)


def source_of(module: Any, source_format: str) -> str:
    return str(module.get_source(source_format) if HAS_RELAY else module.inspect_source(source_format))


def linkable_parts(module: Any, cpu: Any) -> list[Any]:
    """Returns the runtime modules that are linked to export `module`. The last holds all else in serialised form."""
    parts = list(module._collect_dso_modules())
    if len(libraries(module)) > 1 or not parts:
        parts.append(tvm.get_global_func("runtime.ModulePackImportsToLLVM")(module, False, str(cpu), ""))
    return parts


def suffix_of(part: Any) -> str:
    """Returns the suffix of the file in which one of `linkable_parts` goes to the linker."""
    if kind_of(part) != "c":
        return "o"
    formats = [part.format] if HAS_RELAY else part.get_write_formats()
    return next((str(name) for name in formats if name in ("cc", "cpp", "cu")), "c")


def write_module(module: Any, path: str, file_format: str) -> None:
    (module.save if HAS_RELAY else module.write_to_file)(path, file_format)


def include_folders() -> list[str]:
    """Returns the folders of the headers that C source from TVM's code generators includes."""
    if HAS_RELAY:
        return list(tvm._ffi.libinfo.find_include_path(optional=True) or ())
    return [tvm.libinfo.find_include_path(), libinfo.find_include_path(), libinfo.find_dlpack_include_path()]


def pointer(name: str, dtype: str, scope: str = "global") -> Any:
    return tir.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), scope))


def static_word(like: Any) -> Any:
    """Returns the address of 8 bytes that start as 0 and last while the code is loaded, typed as the pointer `like`."""
    return (
        tir.call_intrin("handle", "tir.tvm_static_handle")
        if HAS_RELAY
        else tir.call_intrin(like.ty, "tirx.tvm_static_handle")
    )


def parameter_buffer(name: str, shape: Sequence[Any], dtype: str, alignment: int = -1) -> Any:
    extra = {} if HAS_RELAY else {"layout": None}
    return tir.decl_buffer(tuple(shape), dtype, name, data_alignment=alignment, **extra)


def parameter_buffers(function: Any) -> list[Any]:
    return list(function.buffer_map.values()) if HAS_RELAY else [*filter(tir.is_buffer_var, function.params)]


def parameters(function: Any) -> list[Any]:
    """Returns the parameters of a `PrimFunc`, each a buffer or a scalar variable."""
    return [function.buffer_map.get(item, item) for item in function.params] if HAS_RELAY else list(function.params)


def is_buffer(value: Any) -> bool:
    return isinstance(value, tir.Buffer) if HAS_RELAY else bool(tir.is_buffer_var(value))


def with_pointers(params: Sequence[Any], body: Any) -> tuple[list[Any], Any]:
    """Returns the parameters with a pointer in place of each buffer, and the body for those."""
    if HAS_RELAY:
        return [item.data if is_buffer(item) else item for item in params], body
    pointers = [pointer(item.name, str(item.dtype)) if is_buffer(item) else item for item in params]
    for item, data in zip(params, pointers, strict=True):
        body = body if data is item else declare(item, data, body)
    return pointers, body


def on_cpu(body: Any) -> Any:
    """Says of a body that what it allocates beyond the stack comes from the workspace of CPU 0."""
    for key, value in (("device_id", 0), ("device_type", 1)):
        body = tir.AttrStmt(StringImm("default"), key, tir.IntImm("int32", value), body)
    return body


def flat_buffer(name: str, size: Any, dtype: str, data: Any = None, scope: str = "global") -> Any:
    """Returns a buffer over the pointer `data`, for `declare`; or with none, one for `allocate`."""
    if HAS_RELAY:
        return tir.decl_buffer((size,), dtype, name, pointer(name, dtype, scope) if data is None else data)
    alignment = 64 if data is None else np.dtype(dtype).itemsize
    return tir.decl_buffer((size,), dtype, name, scope=scope, layout=None, data_alignment=alignment)


def declare(buffer: Any, data: Any, body: Any) -> Any:
    if HAS_RELAY:
        return tir.DeclBuffer(buffer, body)
    return tir.SeqStmt([tir.DeclBuffer(buffer, data=data), body])


def allocate(buffer: Any, body: Any, on_stack: bool) -> Any:
    notes = _ON_STACK if on_stack else {}
    if HAS_RELAY:
        return tir.Allocate(buffer.data, buffer.dtype, buffer.shape, _TRUE, body, notes)
    return tir.SeqStmt([tir.AllocBuffer(buffer, notes), body])


def binding(value: Any) -> tuple[Any, tuple[Any, Any]]:
    """Returns an expression that stands for `value`, and the item of a `sequence` that computes it."""
    dtype = dtype_of(value)
    if dtype not in ("int32", "int64"):
        # For any other variable TVM 0.19 writes invalid debug information, and 0.27's analyser can fail.
        return slot_binding(value)
    variable = tir.Var("v", dtype)
    return variable, (variable, value)


def slot_binding(value: Any) -> tuple[Any, tuple[Any, Any]]:
    """Works as `binding` does, but through a local buffer, whose value TVM's analyser never substitutes."""
    slot = flat_buffer("v", 1, dtype_of(value), scope="local")
    return tir.BufferLoad(slot, [0]), (slot, value)


def sequence(items: Sequence[Any]) -> Any:
    """Joins statements and bindings into one statement. Each binding is in scope to the end."""
    tail: list[Any] = []
    for item in reversed(items):
        if not isinstance(item, tuple):
            tail.append(item)
        elif HAS_RELAY and isinstance(item[0], tir.Var):
            tail = [tir.LetStmt(*item, _joined(tail))]
        elif HAS_RELAY:
            tail = [allocate(item[0], _joined([*tail, tir.BufferStore(*item, [0])]), on_stack=True)]
        elif tir.is_buffer_var(item[0]):
            tail += [tir.BufferStore(*item, [0]), tir.AllocBuffer(item[0], _ON_STACK)]
        else:
            tail.append(tir.Bind(*item))
    return _joined(tail)


def _joined(backwards: list[Any]) -> Any:
    return tir.SeqStmt(backwards[::-1]) if len(backwards) > 1 else (backwards or [tir.Evaluate(0)])[0]


def call_function(name: Any, arguments: Sequence[Any], dtype: str) -> Any:
    if HAS_RELAY:
        return tir.Call(dtype, name, list(arguments))
    return tvm.ir.Call(name, list(arguments), ret_ty=tvm.ir.PrimType(dtype))


def return_zero() -> Any:
    zero = tir.IntImm("int32", 0)
    return tir.Evaluate(tir.ret(zero)) if HAS_RELAY else tir.Return(zero)


def check(condition: Any, message: str) -> Any:
    """Returns a statement that fails the call with `message` unless `condition` holds."""
    message = MESSAGE_MARK + message
    if HAS_RELAY:
        return tir.AssertStmt(condition, StringImm(message), tir.Evaluate(0))
    return tir.AssertStmt(condition, StringImm("RuntimeError"), [StringImm(message)])


def check_parts(statement: Any) -> tuple[Any, str, list[Any]]:
    """Returns the condition and the message of an assertion, and the statements that it encloses."""
    if HAS_RELAY:
        return statement.condition, str(getattr(statement.message, "value", statement.message)), [statement.body]
    return statement.condition, "".join(str(part.value) for part in statement.message_parts), []


def fail(message: Any) -> Any:
    """Returns a statement that fails the call with the C string at the address `message`."""
    name, kind = ("TVMAPISetLastError", []) if HAS_RELAY else ("TVMFFIErrorSetRaisedFromCStr", ["RuntimeError"])
    record = tir.call_extern("int32", name, *kind, message)
    return tir.SeqStmt([tir.Evaluate(record), tir.Evaluate(tir.tvm_throw_last_error())])


def statements(body: Any) -> list[Any]:
    """Returns all the statements of a TIR body, however deep."""
    found: list[Any] = []
    (tir.stmt_functor.post_order_visit if HAS_RELAY else structural_walk)(body, found.append)
    return [item for item in found if isinstance(item, tir.Stmt)]


def calls(body: Any) -> list[Any]:
    """Returns all the calls in a TIR statement."""
    found: list[Any] = []
    (tir.stmt_functor.post_order_visit if HAS_RELAY else structural_walk)(body, found.append)
    return [item for item in found if isinstance(item, Call)]


def transformed(body: Any, kinds: Sequence[Any], change: Callable[[Any], Any]) -> Any:
    """Rebuilds a TIR statement from the leaves up, with `change` applied to each expression of these classes."""
    if HAS_RELAY:
        return tir.stmt_functor.ir_transform(body, None, change, [f"tir.{kind.__name__}" for kind in kinds])
    return structural_map(body, (tuple(kinds), change))


def substituted(expr: Any, values: Mapping[Any, Any]) -> Any:
    """Returns a TIR expression with values in place of its free variables."""
    if HAS_RELAY:
        used = {variable: values[variable] for variable in tir.analysis.undefined_vars(expr)}
        return tir.stmt_functor.substitute(expr, used)
    return structural_map(expr, (tir.Var, lambda variable: values.get(variable, variable)))


def reads_memory(expr: Any) -> bool:
    """Tells whether a TIR expression holds a load from a buffer."""
    loads: list[Any] = []

    def note(load: Any) -> Any:
        loads.append(load)
        return load

    transformed(tir.Evaluate(expr), [tir.BufferLoad if HAS_RELAY else tvm.ir.TensorLoad], note)
    return bool(loads)


def shift_parts(expr: Any) -> tuple[Any, Any, bool] | None:
    """Returns a shift's operand, its amount and whether it is to the left; or None for any other expression."""
    if not isinstance(expr, SHIFTS):
        return None
    if not HAS_RELAY:
        return expr.a, expr.b, isinstance(expr, SHIFTS[0])
    name = getattr(expr.op, "name", "")
    return (expr.args[0], expr.args[1], "left" in name) if name in ("tir.shift_left", "tir.shift_right") else None


def with_exact_cuda_literals(body: Any) -> Any:
    """Spells out the bits of float32 literals that need it. TVM 0.19 prints seven digits, and they may need nine."""

    def exact(literal: Any) -> Any:
        value = np.float32(literal.value)
        if literal.dtype != "float32" or not np.isfinite(value) or np.float32(f"{literal.value:e}") == value:
            return literal
        return tir.call_pure_extern("float32", "__uint_as_float", tir.IntImm("uint32", int(value.view(np.uint32))))

    return tir.stmt_functor.ir_transform(body, None, exact, ["FloatImm"]) if HAS_RELAY else body


def prefetch(address: Any, locality: int, will_write: bool) -> Any:
    dtype, name = ("int32", "tir.prefetch") if HAS_RELAY else ("void", "tirx.prefetch")
    return tir.Evaluate(tir.call_intrin(dtype, name, address, int(will_write), locality, 1))


def pass_context(opt_level: int, config: dict[str, Any] | None = None) -> Any:
    """Returns a pass context for builds, without TIR's CSE, whose variables get invalid debug information on 0.19."""
    return tvm.transform.PassContext(opt_level, disabled_pass=["tir.CommonSubexprElimTIR"], config=config)


def load_llvm(path: str) -> Any:
    """Returns the runtime module of a file of LLVM IR."""
    name = "runtime.module.loadfile_ll" if HAS_RELAY else "ffi.Module.load_from_file.ll"
    return tvm.get_global_func(name)(path, "ll")


def flattened(module: Any, target: Any) -> Any:
    """Lowers scheduled TIR to loops over flat buffers, and leaves the functions' signatures as they are."""
    private = tvm.IRModule({name: item.without_attr("global_symbol") for name, item in module.functions_items()})
    if HAS_RELAY:
        with target:
            return tvm.lower(private)
    skipped = [f"tirx.{name}" for name in ("BF16StorageLegalize", "FP8StorageLegalize", "CommonSubexprElim")]
    with tvm.transform.PassContext(3, disabled_pass=skipped):
        return tir.get_tir_pipeline("default")[0](tir.transform.BindTarget(target.with_host(target))(private))


def with_builtins_lowered(module: Any, target: Any, is_final: bool) -> Any:
    """Prepares flat TIR that takes pointers for code generation. TIR that is not final may still store bfloat16."""
    passes = tir.transform
    storage = [] if is_final else [passes.FP8StorageLegalize(), passes.BF16StorageLegalize()]
    steps = [passes.BindTarget(target.with_host(target)), *storage, passes.LowerTVMBuiltin(), passes.LowerIntrin()]
    return tvm.transform.Sequential(steps)(module)


def build(module: Any, symbol: str, target: Any, lowered: bool) -> Any:
    """Compiles a TIR module. A lowered one has plain loops over flat buffers, and is not optimised."""
    if not lowered:
        return tvm.build(module, target=target) if HAS_RELAY else tir.build(module, target)
    if target.kind.name == "cuda":
        return _build_for_gpu(module, target)
    passes = tir.transform
    steps = [passes.BindTarget(target.with_host(target)), passes.MakePackedAPI()]
    steps += [passes.LowerTVMBuiltin(), passes.LowerIntrin()]
    module = tvm.transform.Sequential(steps)(module)
    # TVM gives a private function a linkage on which LLVM aborts when it specialises one. Past the packing
    # of arguments, a symbol changes nothing else.
    for name, function in module.functions_items():
        if name.name_hint != symbol:
            module.update_func(name, function.with_attr("global_symbol", f"{symbol}_{name.name_hint}"))
    return tvm.get_global_func("target.build.llvm")(module, target)


def _build_for_gpu(module: Any, target: Any) -> Any:
    """Compiles a lowered module whose kernels have a CUDA target. Their barriers and buffers stay as written."""
    passes = tir.transform
    if HAS_RELAY:
        steps = [passes.MakePackedAPI(), passes.LowerDeviceKernelLaunch()]
    else:
        steps = [passes.SplitHostDevice(), passes.MakePackedAPI()]
    module = tvm.transform.Sequential([passes.BindTarget(target), *steps])(module)
    host = passes.Filter(lambda function: function.attrs["target"].kind.name != "cuda")(module)
    device = passes.Filter(lambda function: function.attrs["target"].kind.name == "cuda")(module)
    built = tvm.get_global_func("target.build.llvm")(passes.LowerIntrin()(passes.LowerTVMBuiltin()(host)), target.host)
    built.import_module(tvm.get_global_func("target.build.cuda")(passes.LowerIntrin()(device), target))
    return built

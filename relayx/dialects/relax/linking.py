"""Hand regions to Relax's build pipeline, and run the result in its virtual machine.

A generated kernel is compiled at once and attached to the module, as `RunCodegen` does. It thus keeps its
own target, whatever the module is later built for.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relayx import compat, toolchain
from relayx.dialects import kernels as code
from relayx.dialects import modules
from relayx.dialects.attributes import of_function
from relayx.dialects.kernels import Kernel
from relayx.dialects.relax.builder import RelaxBuilder, with_type
from relayx.dialects.relax.reader import read_module
from relayx.dialects.relax.scheduling import lower_remaining_ops
from relayx.errors import Error
from relayx.graph.edits import Edits


def has_generator(name: str) -> bool:
    return tvm.get_global_func(f"relax.ext.{name}", allow_missing=True) is not None


def dispatch(mod: Any, kernels: Mapping[str, Kernel], external: Mapping[str, str], target: Any) -> Any:
    functions = {name: mod[name].with_attr({"Codegen": key, "global_symbol": name}) for name, key in external.items()}
    launchers = {name: _launcher(mod[name], kernel) for name, kernel in kernels.items()}
    callees = {name: with_type(relax.GlobalVar(name), function.ty) for name, function in launchers.items()}
    edits = Edits(renamed=callees, appended={name: kernel.constants for name, kernel in kernels.items()})
    mod = modules.redirected(RelaxBuilder(), modules.updated(mod, functions), read_module(mod), edits)
    mod = modules.updated(mod, {callees[name]: function for name, function in launchers.items()})
    attached = list(of_function(mod).get("external_mods", ()))
    if any("Codegen" in of_function(function) for function in mod.functions.values()):
        mod = relax.transform.RunCodegen()(mod.without_attr("external_mods"))
        attached += of_function(mod).get("external_mods", ())
    attached += [code.build(kernel) for kernel in kernels.values()]
    mod = lower_remaining_ops(mod, target)
    return mod.with_attr("external_mods", attached) if attached else mod


def _launcher(function: Any, kernel: Kernel) -> Any:
    """The region's function, with a body that calls its kernel."""
    result = function.ret_ty
    outputs = list(result.fields) if isinstance(result, relax.TupleType) else result
    kinds = [relax.TensorType(array.shape, str(array.dtype)) for array in kernel.constants]
    params = [*function.params, *(relax.Var(f"weights{i}", kind) for i, kind in enumerate(kinds))]
    arguments = [*(param for param in params if isinstance(param.ty, relax.TensorType)), *kernel.variables]
    body = relax.BlockBuilder().normalize(relax.SeqExpr([], relax.call_dps_packed(kernel.symbol, arguments, outputs)))
    return RelaxBuilder().rebuild(function, params, body).without_attr("Primitive")


class _Machine:
    def __init__(self, library: Any) -> None:
        self._library = library
        self._main: Any = None

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        if self._main is None:
            self._vm = relax.VirtualMachine(self._library, tvm.cpu())
            self._main = self._vm["main"]
        try:
            return _flat(self._main(*tensors))
        except Exception as error:
            if not (found := re.search(r"\((\d+) vs\. (\d+)\).*match_cast error", str(error))):
                raise
            raise Error(
                f"the model needs two extents to be equal, but these inputs make them {found[1]} and {found[2]}; "
                "check that the inputs fit one another, and are not longer than the model allows"
            ) from error

    def kernel(self, symbol: str, kinds: Sequence[tuple[Any, np.dtype]]) -> Callable[[list[np.ndarray]], None]:
        function = self._library.get_function(symbol, query_imports=True)
        return lambda arrays: function(*arrays)

    def libraries(self) -> list[Any]:
        return code.libraries(self._library)

    def export(self, path: Path) -> None:
        self._library.export_library(str(path), fcompile=toolchain.link)


def _flat(value: Any) -> list[Any]:
    if isinstance(value, tuple | int | float):  # A shape, or a scalar.
        return [compat.tensor(np.array(value, "float64" if isinstance(value, float) else "int64"))]
    return [value] if isinstance(value, tvm.runtime.Tensor) else [leaf for item in value for leaf in _flat(item)]


def link(mod: Any, target: Any) -> _Machine:
    return _Machine(tvm.compile(mod, target).mod)


def load(path: Path) -> _Machine:
    return _Machine(tvm.runtime.load_module(str(path)))

"""Build a native program from a module and the code of its regions."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import tvm

from relayx import dialects
from relayx.compat import tvm_api
from relayx.compat.tvm_api import tir
from relayx.dialects import devices, modules
from relayx.dialects.attributes import of_function
from relayx.dialects.base import HostCall
from relayx.dialects.kernels import reporting
from relayx.errors import NotNative, building
from relayx.graph import attr_keys
from relayx.graph.view import Graph
from relayx.native import c_regions, objects, wrappers
from relayx.native.entry import SLOT_BYTES, Entry
from relayx.native.functions import Function, Unpacker, check_self_contained
from relayx.native.schedule import Reader, title_of
from relayx.native.statuses import Statuses
from relayx.passes.dispatching import Generated
from relayx.runtime.native_program import Interface, NativeProgram
from relayx.target import targets


def build(generated: Generated, prefix: str, *, embeds_weights: bool = False) -> NativeProgram:
    """Returns the program, whose symbols all start with `prefix`. Raises `NotNative` if the module needs TVM.

    One that embeds its weights has `PREFIX_run` too, which needs no more than the caller's memory.
    """
    dialect, cpu = dialects.of(generated.module), generated.cpu
    graphs = dialect.read_module(generated.module)
    _check(generated, graphs)
    regions = {name: (graphs[name], kernel) for name, kernel in generated.kernels.items()}
    code = _Code(generated, prefix)
    lowering = dialect.lowered(generated.module, graphs, generated.kernels, cpu)
    with tvm_api.pass_context(opt_level=3):
        schedule = Reader(lowering, regions, code.of_kernel, code.of_host).read()
        if embeds_weights and schedule.stages[1:]:
            raise NotNative(schedule.stages[1].title, "its shape is known only once the data is")
        entry = Entry(schedule, code.numbers, is_tight=targets.is_bare_metal(cpu))
        borders = [*schedule.inputs, *schedule.outputs]
        functions = {f"{prefix}_sizes": entry.sizes_function(), f"{prefix}_steps": entry.steps_function()}
        module = tvm.IRModule({name: function.with_attr("global_symbol", name) for name, function in functions.items()})
        main = objects.unit(
            "the entry", dict(tvm_api.with_builtins_lowered(module, cpu, True).functions_items()), cpu, []
        )
        teardowns = [c_regions.teardown_of(function.symbol) for function in entry.stateful]
        units = [wrappers.wrapped(main, prefix, len(borders), len(entry.extents), teardowns), *code.units()]
    interface = Interface(
        prefix,
        list(schedule.extents.values()),
        [len(tensor.shape) for tensor in borders],
        [tensor.dtype for tensor in borders],
        SLOT_BYTES * len(teardowns),
        code.numbers.messages,
        code.numbers.of_devices,
        len(schedule.stages),
    )
    if embeds_weights:
        units[0] = wrappers.with_weights(units[0], interface, entry.weights)
    libraries = (library for kernel in generated.kernels.values() for library in kernel.c_build.libraries)
    c_objects = code.c_objects
    return NativeProgram(
        interface,
        cache(lambda: [*(unit.code() for unit in units), *c_objects]),
        list(dict.fromkeys(libraries)),
        entry.weights,
        int(entry.workspace_bytes) if isinstance(entry.workspace_bytes, tir.IntImm) else None,
        [tuple(dim if isinstance(dim, int) else None for dim in tensor.shape) for tensor in borders],
        code.sources,
    )


def _check(generated: Generated, graphs: Mapping[str, Graph]) -> None:
    others = [of_function(generated.module[name]) for name in graphs if name not in generated.kernels]
    others += [dict(node.attrs) for graph in graphs.values() for node in graph.walk() if node.op == "function"]
    has_code = any(key in attrs for attrs in others for key in (attr_keys.NAME, "Compiler", "Codegen"))
    for name in generated.offloaded:
        raise NotNative(f"the region {name!r}", "it runs on a GPU")
    if devices.Plan.of(generated.module).targets or has_code:
        raise NotNative(
            "the module", "it is dispatched, so its code is for TVM's runtime; give it as it was before Dispatch"
        )
    for name, generator in generated.external.items():
        raise NotNative(f"the region {name!r}", f"TVM's generator {generator!r} makes code for TVM's runtime")
    for node in (
        node for name in modules.reachable(graphs, ["main"]) if name in graphs for node in graphs[name].walk()
    ):
        if node.op == "opaque" and node.bodies:
            raise NotNative(title_of(node), "it is control flow")
    for kernel in generated.kernels.values():
        if kernel.calls_python:
            raise NotNative(kernel.title, "it is a Python callable; have its codegen return TIR or C source")


class _Code:
    """Converts each region and each of TVM's own kernels, once."""

    def __init__(self, generated: Generated, prefix: str) -> None:
        self._kernels, self._prefix = generated.kernels, prefix
        self.numbers = Statuses()
        self._host = Unpacker(generated.cpu, self.numbers)
        self._functions: dict[Any, Function] = {}
        self._regions: dict[str, Unpacker] = {}
        self._by_code: dict[tuple[str, tvm_api.Structural], str] = {}
        #: The region whose code each of the others shares.
        self._twins: dict[str, str] = {}
        self.c_objects: list[tuple[bytes, list[str]]] = []
        self.sources: dict[str, str] = {}

    def of_kernel(self, name: str) -> Function:
        if name not in self._functions and (twin := self._twin(name)) != name:
            self._functions[name] = replace(self._functions[twin], title=self._kernels[name].title)
            self._twins[name] = twin
        if name not in self._functions:
            # No other symbol of a program ends as the names that relayx gives to regions do.
            own = name if re.fullmatch(r"\w+_\d+", name, re.ASCII) else f"region{len(self._regions)}"
            kernel, symbol = self._kernels[name], f"{self._prefix}_{own}"
            unpacker = self._regions[name] = Unpacker(kernel.target, self.numbers)
            check_self_contained(kernel.title, kernel.module[kernel.symbol])
            if kernel.c_symbol:
                self.c_objects.append(c_regions.compiled(kernel, symbol, self.numbers))
            with reporting(kernel):
                self._functions[name] = unpacker.add_kernel(kernel, symbol)
        return self._functions[name]

    def _twin(self, name: str) -> str:
        """Returns the first region that has the same code, as a model's repeated layers do."""
        kernel = self._kernels[name]
        if kernel.c_symbol or not kernel.lowered or len(self._kernels) == 1:
            return name
        helpers = {
            item: function for item, function in kernel.module.functions_items() if item.name_hint != kernel.symbol
        }
        code = tvm.IRModule({**helpers, "relayx.entry": kernel.module[kernel.symbol].without_attr("global_symbol")})
        return self._by_code.setdefault((str(kernel.target), tvm_api.Structural(code)), name)

    def of_host(self, call: HostCall) -> Function:
        if call.key not in self._functions:
            symbol = f"{self._prefix}_op{len(self._host.functions)}"
            with building():
                function = call.function()
                check_self_contained(call.title, function)
                self._functions[call.key] = self._host.add_op(call.title, function, symbol, call.is_flat)
        return self._functions[call.key]

    def units(self) -> list[objects.Unit]:
        units = []
        for name, unpacker in self._regions.items():
            kernel = self._kernels[name]
            with reporting(kernel):
                units.append(
                    objects.unit(kernel.title, unpacker.functions, kernel.target, [self._functions[name].symbol])
                )
            self.sources[name] = kernel.c_source or units[-1].text
        self.sources |= {name: self.sources[twin] for name, twin in self._twins.items()}
        if self._host.functions:
            symbols = [str(name.name_hint) for name in self._host.functions]
            with building():
                units.append(
                    objects.unit("an op that is left to TVM", self._host.functions, self._host.target, symbols)
                )
        return units

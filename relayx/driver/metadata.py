"""Read from a module what a `Model` needs: its signature, its kernels and their sources."""

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from relayx import dialects
from relayx.compat import tvm_api
from relayx.compat.modules import kind_of, libraries
from relayx.dialects.attributes import of_function
from relayx.dialects.kernels import gpu_sources, symbol_of
from relayx.errors import Error
from relayx.graph import attr_keys
from relayx.graph.view import DimText, Graph, Type
from relayx.runtime.signature import TensorSpec

#: The attributes of each function that a back end generated code for.
Kernels = Mapping[str, Mapping[str, Any]]
#: A model's inputs and its outputs.
Specs = tuple[list[TensorSpec], list[TensorSpec]]


def specs(mod: Any, graph: Graph) -> Specs:
    """Returns the inputs and the outputs of a typed module, given the graph of its `main`."""
    labels: dict[str, dict[Any, int]] = {}

    def label(extent: Any) -> Any:
        """Returns a unique name for a symbolic extent, since Relax lets different variables share a name."""
        if not isinstance(extent, DimText):
            return extent
        alike = labels.setdefault(extent, {})
        return "".join(extent) + "'" * alike.setdefault(frozenset(extent.variables), len(alike))

    def spec(name: str, kind: Type) -> TensorSpec:
        return TensorSpec(name, kind.shape and tuple(map(label, kind.shape)), kind.dtype)

    inputs = [spec(node.native.name, node.type) for node in graph.inputs]
    results = graph.result.type.tensors()
    if any(node.type == type(node.type)() or node.type.fields is not None for node in graph.inputs):
        raise Error(
            "a parameter of `main` is a tuple, a shape or the like; a Model takes tensors, so give it only those"
        )
    if dynamic := [node.native.name for node in graph.inputs if not node.type.has_only((int, DimText))]:
        warnings.warn(
            f"{', '.join(dynamic)}: the shape is dynamic, and such ops get TVM's generic kernels, which are "
            "many times slower; give the shapes in `inputs`",
            stacklevel=5,
        )
    names = of_function(mod["main"]).get("output_tensor_names", ())
    names = names if len(set(names)) == len(results) else [f"output{i}" for i in range(len(results))]
    return inputs, [spec(name, kind) for name, kind in zip(names, results, strict=True)]


def kernels(dispatched: Any) -> Kernels:
    graphs = dialects.of(dispatched).read_structure(dispatched)
    found = [of_function(dispatched[name]) for name in graphs]
    found += [dict(node.attrs) for graph in graphs.values() for node in graph.walk() if node.op == "function"]
    return {attrs[attr_keys.NAME]: attrs for attrs in found if attr_keys.NAME in attrs}


def sources(library: Any, found: Kernels, scheduled: list[str]) -> dict[str, str]:
    """Returns the code of each region. Those that TVM `scheduled` for a GPU share one translation unit."""
    hosts = [(tvm_api.source_of(item, "ll"), item) for item in libraries(library) if kind_of(item) == "llvm"]
    texts = {}
    for name, attrs in found.items():
        definition = re.compile(rf"^define .*{re.escape(symbol_of(name))}\(", re.MULTILINE)
        text, module = next((host for host in hosts if definition.search(host[0])), ("", None))
        texts[name] = attrs.get(attr_keys.C_SOURCE) or next(iter(gpu_sources(module) if text else ()), text)
    shared = [text for text in gpu_sources(library) if text not in texts.values()]
    return texts | dict.fromkeys(scheduled if shared else (), "\n".join(shared))


def c_libraries(found: Kernels) -> list[str]:
    """Returns the shared libraries that the regions' C links."""
    listed = (json.loads(attrs.get(attr_keys.C_LIBRARIES, "[]")) for attrs in found.values())
    return list(dict.fromkeys(library for libraries in listed for library in libraries))


def teardowns(found: Kernels) -> list[str]:
    """Returns the symbols of the functions that tear down the regions' contexts."""
    return [attrs[attr_keys.TEARDOWN] for attrs in found.values() if attr_keys.TEARDOWN in attrs]


def unsavable(found: Kernels) -> str | None:
    for name, attrs in found.items():
        if attr_keys.PYTHON in attrs:
            return (
                f"the model cannot be saved: back end {attrs[attr_keys.BACKEND]!r} runs the region {name!r} as a "
                "Python callable; have its codegen return TIR or C source"
            )
    return None

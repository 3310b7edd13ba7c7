"""Turn the regions that TVM's own BYOC passes make into regions of relayx's back ends.

Those are globals with the attribute `Compiler` (Relay) or `Codegen` (Relax), and what lies between Relay's
`compiler_begin` and `compiler_end`. They keep their borders, since a code generator may rely on them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from relayx import dialects
from relayx.backends import registry
from relayx.backends.contract import Backend
from relayx.dialects import modules
from relayx.dialects.attributes import of_function
from relayx.dialects.rewriting import Rewriter
from relayx.graph import attr_keys
from relayx.graph.edits import Edits, Group
from relayx.graph.view import Graph
from relayx.passes.drafts import Graphs
from relayx.passes.extraction import extract
from relayx.passes.options import Options

#: The attributes that send a function to one of TVM's external code generators.
_EXTERNAL = ("Compiler", "Codegen", "Primitive", "Inline", "global_symbol")


def outlined(mod: Any) -> Any:
    """Returns the module with each annotated region as a global."""
    return dialects.of(mod).outline_annotated(mod)


def for_backends(mod: Any, graphs: Graphs, backends: Sequence[Backend]) -> tuple[Any, Graphs]:
    """Returns the typed module in which these back ends own the regions that bear their names, and its graphs."""
    dialect = dialects.of(mod)
    result = dialect.outline_annotated(mod) if any(map(modules.is_annotated, graphs.values())) else mod
    result = _adopted(result, {name: found for name in _names(result) if (found := _given(name, backends))})
    return (mod, graphs) if result is mod else dialect.read_typed(result, Graph.walk)


def resolved(mod: Any, options: Options) -> Any:
    """Returns the extracted module with an owner for each region that none of TVM's generators is to compile."""
    owners = {}
    for name in _names(mod):
        backend = _given(name, options.owners)
        if backend is None and not dialects.installed().has_generator(name):
            remedy = (
                f"a region names it, and TVM has no such code generator either; pass Backend({name!r}, codegen=...)"
            )
            backend = registry.find(name, remedy=f"{remedy} in `backends`")
        if backend is not None:
            owners[name] = backend
    return extract(_adopted(mod, owners)) if owners else mod


def _generator(function: Any) -> str | None:
    attrs = of_function(function)
    return None if attr_keys.DISPATCHED in attrs or "Extern" in attrs else attrs.get("Compiler", attrs.get("Codegen"))


def _names(mod: Any) -> list[str]:
    return sorted({name for function in mod.functions.values() if (name := _generator(function))})


def _given(name: str, backends: Sequence[Backend]) -> Backend | None:
    """Returns the back end of this name, unless it leaves its regions to TVM's generator."""
    backend = next((item for item in backends if item.name == name), None)
    return backend if backend and (backend.codegen or not dialects.installed().has_generator(name)) else None


def _attrs(backend: Backend) -> dict[str, Any]:
    # A built-in code generator knows only its own ops and patterns, so Dispatch has to match those.
    return {attr_keys.BACKEND: backend.name} | ({} if registry.is_built_in(backend) else {attr_keys.ADOPTED: 1})


def _adopted(mod: Any, owners: Mapping[str, Backend]) -> Any:
    if not owners:
        return mod
    attrs, functions = {}, {}
    for key, function in mod.functions_items():
        if (backend := owners.get(_generator(function) or "")) and key.name_hint != "main":
            for attr in _EXTERNAL:
                function = function.without_attr(attr)
            attrs[str(key.name_hint)] = own = _attrs(backend)
            functions[key] = function.with_attr(own | {attr_keys.LIFTED: 1})
    return _with_tensor_borders(dialects.of(mod).typed(modules.updated(mod, functions)), attrs)


def _with_tensor_borders(mod: Any, attrs: Mapping[str, Mapping[str, Any]]) -> Any:
    """Dissolves the regions that compute nothing, and outlines again those that take a tuple, which no kernel can."""
    dialect = dialects.of(mod)
    graphs = dialect.read_module(mod)
    empty = {name for name in attrs if not graphs[name].calls()}
    odd = empty | {name for name in attrs if any(node.type.fields is not None for node in graphs[name].inputs)}
    callers = {}
    for name, graph in graphs.items() if odd else ():
        groups: dict[Graph, list[Group]] = {}
        inlines = {}
        for part in (graph, *(body for node in graph.walk() for body in node.bodies)):
            for call in part.nodes:
                if (callee := modules.callee_name(call)) in odd:
                    inlines[call] = graphs[callee]
                    groups.setdefault(part, []).extend(() if callee in empty else [Group([call], attrs[callee])])
        if inlines:
            callers[name] = Rewriter(dialect.builder(), Edits(groups, inlines=inlines)).function(mod[name], graph)
    return dialect.typed(modules.without_unused(dialect, modules.updated(mod, callers), odd)) if callers else mod

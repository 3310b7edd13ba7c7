"""Reads Relay functions into views that have symbolic extents. A function with static parameters costs nothing more."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import tvm

from relayx.compat import tvm_api
from relayx.dialects import modules
from relayx.dialects.relay import reader
from relayx.dialects.relay.builder import RelayBuilder
from relayx.dialects.relay.extents import Inference
from relayx.dialects.relay.inference import typed
from relayx.dialects.relay.native import RelayNative
from relayx.dialects.rewriting import Rewriter
from relayx.errors import Error
from relayx.graph import attr_keys
from relayx.graph.agreement import Agreement
from relayx.graph.edits import Edits
from relayx.graph.view import FREE, Graph, Node

#: How often a function is walked to find which extent each broadcast gives.
_MAX_WALKS = 4


def read(function: Any) -> Graph:
    graph = reader.read(function)
    if _is_dynamic(function, graph):
        if not _is_typed(graph.walk()) and not modules.globals_read(graph):
            _borrow_types(tvm.IRModule({"main": function}), {"main": graph})
        _infer(function, graph, {})
    return graph


def read_module(mod: Any) -> dict[str, Graph]:
    return _with_extents(mod, reader.read_module(mod))


def read_typed(mod: Any, wanted: Callable[[Graph], Iterable[Node]]) -> tuple[Any, dict[str, Graph]]:
    mod, graphs = _typed_structure(mod, wanted)
    return mod, _with_extents(mod, graphs)


def read_agreeing(mod: Any, known: Mapping[str, Graph] | None = None) -> tuple[Any, dict[str, Graph]]:
    """Returns the module with a checked `reshape` or `broadcast_to` wherever that lets more extents be proved.

    Its graphs come with it. Those that are `known` stand for the globals of their names.
    """
    mod, graphs = _typed_structure(mod, Graph.walk)
    called = {name for graph in graphs.values() for name in modules.globals_read(graph)}
    names = [name for name in graphs if _has_dynamic_parameter(mod[name]) and not modules.is_grouped(mod, name)]
    # The walk that looks for disagreements also finishes the view of a function that has none.
    roots = {name: graphs[name] for name in names if name not in called}
    callees = _with_extents(mod, {name: graph for name, graph in graphs.items() if name not in roots}, known)
    changed = {
        name: function
        for name in names
        if (function := _agreeing(mod[name], roots.get(name) or reader.read(mod[name]), callees)) is not None
    }
    if not changed:
        return mod, graphs | callees
    mod = typed(modules.updated(mod, changed))
    return mod, _with_extents(mod, reader.read_module(mod), known)


def _agreeing(function: Any, graph: Graph, callees: Mapping[str, Graph]) -> Any:
    """Infers the extents of a graph. Returns its function with the ops that make them agree, or None if they do."""
    agreement = Agreement()
    for walk in range(_MAX_WALKS):
        graph = reader.read(function) if walk else graph
        inference, learnt = Inference(callees, agreement), len(agreement.lessons)
        inference.run(function, graph)
        if len(agreement.lessons) == learnt:
            break
    return Rewriter(RelayBuilder(), Edits()).function(function, graph) if walk or inference.has_added_ops else None


def _typed_structure(mod: Any, wanted: Callable[[Graph], Iterable[Node]]) -> tuple[Any, dict[str, Graph]]:
    """Reads a module, and infers types only if a wanted one is missing: that takes longer than the rest of a pass."""
    graphs = reader.read_module(mod)
    if all(_is_typed(wanted(graph)) for graph in graphs.values()):
        return mod, graphs
    mod = typed(mod)
    return mod, reader.read_module(mod)


def _with_extents(mod: Any, graphs: dict[str, Graph], known: Mapping[str, Graph] | None = None) -> dict[str, Graph]:
    done = {name: graph for name, graph in (known or {}).items() if name in graphs}
    dynamic = {name: graph for name, graph in graphs.items() if name not in done and _is_dynamic(mod[name], graph)}
    if not all(_is_typed(graph.walk()) for graph in dynamic.values()):
        _borrow_types(mod, dynamic)
    entered: set[str] = set()
    stack = list(dynamic)
    while stack:  # Callees come before their callers, unless they lead back to them.
        name = stack[-1]
        if name not in entered:
            entered.add(name)
            stack += [item for item in modules.globals_read(graphs[name]) if item in dynamic and item not in entered]
        elif stack.pop() not in done:
            _infer(mod[name], graphs[name], done)
            done[name] = graphs[name]
    return graphs | done


def _infer(function: Any, graph: Graph, callees: Mapping[str, Graph]) -> None:
    if _is_typed(graph.walk()):
        Inference(callees).run(function, graph)


def _has_dynamic_parameter(function: Any) -> bool:
    kinds = (param.type_annotation for param in tvm_api.items(function.params))
    return any(isinstance(kind, tvm.relay.TensorType) and tvm.relay.ty.is_dynamic(kind) for kind in kinds)


def _is_dynamic(function: Any, graph: Graph) -> bool:
    has_record = function.attrs is not None and attr_keys.EXTENTS in function.attrs
    return has_record or any(None in node.shape for node in graph.inputs)


def _is_typed(nodes: Iterable[Node]) -> bool:
    return all(map(_has_type, nodes))


def _has_type(node: Node) -> bool:
    native = cast(RelayNative, node.native)
    if native.borrowed is not None:
        return True
    if node.op == "function":
        params = (item.native.expr for item in node.bodies[0].inputs)
        return native.expr.ret_type is not None and all(param.type_annotation is not None for param in params)
    return node.op in FREE or native.checked_type is not None


def _borrow_types(mod: Any, graphs: Mapping[str, Graph]) -> None:
    """Gives the nodes of untyped functions the types that they have in a typed copy, unless the module is ill-typed.

    Which nodes a view has depends on their types, and must not depend on whether a pass has just run.
    """
    try:
        copy = typed(mod)
    except Error:
        return
    for name, graph in graphs.items():
        ours, theirs = list(graph.walk()), list(reader.read(copy[name]).walk())
        if [node.op for node in ours] == [node.op for node in theirs]:
            for node, other in zip(ours, theirs, strict=True):
                cast(RelayNative, node.native).borrowed = cast(RelayNative, other.native).native_type()
                vars(node).pop("type", None)

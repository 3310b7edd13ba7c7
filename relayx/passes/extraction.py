"""Lift anonymous functions to named globals."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import tvm

from relayx import dialects
from relayx.compat import tvm_api
from relayx.dialects import modules
from relayx.dialects.attributes import of_function
from relayx.dialects.base import Dialect
from relayx.dialects.rewriting import Rewriter
from relayx.errors import Error
from relayx.graph import attr_keys
from relayx.graph.edits import Edits
from relayx.graph.view import Graph, Node
from relayx.partition.naming import Names
from relayx.passes import composites


def extract(source: Any, *, share: bool = False, executor: str = "vm") -> Any:
    """Runs `ExtractFunctions` on an expression, a function or a module. It needs no types, and returns a module."""
    check_executor(executor)
    dialect = dialects.of(source)
    mod = source if isinstance(source, tvm.IRModule) else dialect.as_module(source)
    try:
        mod, graphs = dialect.read_typed(mod, _signatures)
    except Error:
        graphs = dialect.read_module(mod)
    lifter = _Lifter(dialect, mod, share)
    callers = {}
    for name in modules.reachable(graphs, ["main", *graphs]):
        if name in graphs and (lifts := _lifts(mod, name, graphs[name])):
            edits = Edits(lifts=lifts, define=lifter.define)
            callers[name] = Rewriter(dialect.builder(), edits).function(mod[name], graphs[name])
    result = modules.updated(mod, lifter.functions | callers)
    if not dialect.NESTS:
        flat = {key: composites.flatten(dialect, item) for key, item in lifter.functions.items() if _is_ours(item)}
        result = modules.updated(result, flat)
    elif executor == "graph":
        result = _for_graph_executor(dialect, result)
    with contextlib.suppress(Error):
        return dialect.typed(result)
    return result


def is_extracted(mod: Any, graphs: Mapping[str, Graph]) -> bool:
    """Returns whether `extract` would find nothing to lift."""
    return not any(_lifts(mod, name, graph) for name, graph in graphs.items())


def check_executor(executor: str) -> None:
    if executor not in ("vm", "graph"):
        raise Error(f"`executor` is 'vm' or 'graph', not {executor!r}")


def _lifts(mod: Any, name: str, graph: Graph) -> frozenset[Node]:
    is_open = name == "main" or not _is_owned(of_function(mod[name]))
    return frozenset(_anonymous(graph) if is_open else ())


def _signatures(graph: Graph) -> Iterator[Node]:
    """Yields the nodes whose types make up the signatures of the lifted functions."""
    for node in _anonymous(graph):
        yield from (node, *node.captures)


def _is_owned(attrs: Any) -> bool:
    return any(key in attrs for key in attr_keys.OWNED)


def _is_ours(function: Any) -> bool:
    return attr_keys.BACKEND in of_function(function)


def _anonymous(graph: Graph) -> Iterator[Node]:
    stack = [graph]
    while stack:
        for node in stack.pop().nodes:
            if node.op == "function" and attr_keys.FORWARDER not in node.attrs:
                yield node
            if not (node.op == "function" and _is_owned(node.attrs)):
                stack += node.bodies


class _Lifter:
    def __init__(self, dialect: Dialect, mod: Any, share: bool) -> None:
        self._dialect = dialect
        self._names = Names(str(name.name_hint) for name in mod.get_global_vars())
        self._reserved: dict[Node, Any] = {}
        self._by_hash: dict[int, list[Any]] | None = {} if share else None
        self.functions: dict[Any, Any] = {}

    def define(self, node: Node, function: Any) -> Any:
        if function is None:
            self._reserved[node] = self._new_global(node, node.native.expr)
            return self._reserved[node]
        function = function.with_attr(attr_keys.LIFTED, 1)
        if node in self._reserved:
            self.functions[self._reserved[node]] = function.with_attr(attr_keys.RECURSIVE, 1)
            return self._reserved[node]
        equals = [] if self._by_hash is None else self._by_hash.setdefault(tvm_api.structural_hash(function), [])
        name = next((name for name in equals if tvm_api.structural_equal(self.functions[name], function)), None)
        if name is None:
            name = self._new_global(node, function)
            self.functions[name] = function
            equals.append(name)
        return name

    def _new_global(self, node: Node, function: Any) -> Any:
        name = self._names.fresh(composites.op_names(node.native.expr, node.bodies[0]))
        return self._dialect.new_global(name, function)


def _for_graph_executor(dialect: Dialect, mod: Any) -> Any:
    """Marks each region `Inline`, for Relay to inline once it is fused: the graph executor takes `main` alone.

    The virtual machine rejects the same mark, which is why the caller has to choose.
    """
    graphs = dialect.read_module(mod)
    mentions = Counter(name for graph in graphs.values() for name in modules.globals_read(graph))
    functions = {}
    for name in graphs:
        function = mod[name]
        if attr_keys.LIFTED in of_function(function) and name != "main":
            if mentions[name] > 1:
                raise Error(
                    f"{name} is called from several places, which Relay's graph executor cannot inline; "
                    "use executor='vm', or build the result of Dispatch"
                )
            if "Compiler" not in of_function(function):
                function = composites.flatten(dialect, function).without_attr("Primitive")
            functions[name] = function.with_attr("Inline", 1)
    return modules.updated(mod, functions)

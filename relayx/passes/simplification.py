"""Constant folding, and the removal of repeated and dead computations, in time linear in the graph."""

import math
from typing import Any

from relayx import compat, dialects, targets, threads
from relayx.dialects import modules
from relayx.dialects.base import Dialect
from relayx.dialects.ordering import through_tuples
from relayx.dialects.rewriting import Rewriter
from relayx.graph.edits import Edits
from relayx.graph.view import FREE, Graph, Node
from relayx.partition.planning import open_graphs
from relayx.passes.partitioning import is_grouped

#: Ops that stand for more than their value: marks for later passes, and calls of other functions.
_NEVER_FOLDED = tuple(
    """annotation. qnn. memory. vm. call_ invoke_ make_ builtin. dist. ccl. grad.
    on_device device_copy hint_on_device to_vdevice dequantize debug""".split()
)
#: A result is not stored if it has more elements than its operands and than this.
_MOST_NEW_ELEMENTS = 1 << 12


def simplify(mod: Any) -> Any:
    dialect = dialects.of(mod)
    mod, graphs = dialect.read_typed(mod, Graph.walk)
    functions = {}
    for name, graph in graphs.items():
        if is_grouped(mod, name):
            continue
        replaced: dict[Node, Any] = {}
        for part in open_graphs(graph):
            _fold(dialect, part, replaced)
            _merge_repeats(part, replaced)
            _drop_dead(part, replaced)
        if replaced:
            functions[name] = Rewriter(dialect.builder(), Edits(replaced=replaced)).function(mod[name], graph)
    return dialect.typed(modules.updated(mod, functions)) if functions else mod


def _elements(node: Node) -> int:
    return sum(math.prod(kind.shape or ()) for kind in node.type.tensors())


def _fold(dialect: Dialect, graph: Graph, replaced: dict[Node, Any]) -> None:
    """All that depends on constants alone is built and run once, as one function."""
    known: dict[Node, None] = {}
    for node in graph.nodes:
        is_plain = node.op == "tuple_item" or (node.is_op and not node.op.startswith(_NEVER_FOLDED))
        inputs = list(through_tuples(node.inputs))
        if not is_plain or node.has_effect or not all(item.is_constant or item in known for item in inputs):
            continue
        if node.type.is_static and _elements(node) <= max(sum(map(_elements, inputs)), _MOST_NEW_ELEMENTS):
            known[node] = None
    outside = [
        graph.result,
        *(item for node in graph.nodes if node not in known and node.op != "tuple" for item in node.reads),
    ]
    results = [node for node in dict.fromkeys(through_tuples(outside)) if node in known and node.type.fields is None]
    if results:
        builder, target = dialect.builder(), targets.resolve()
        mod = dialect.as_module(Rewriter(builder, Edits()).excerpt({}, list(known), results))
        executable = dialect.link(dialect.dispatch(dialect.typed(mod), {}, {}, target), target)
        for node, tensor in zip(results, threads.run(lambda: executable.run([])), strict=True):
            replaced[node] = builder.constant(tensor.numpy())


def _merge_repeats(graph: Graph, replaced: dict[Node, Any]) -> None:
    def identity(node: Node) -> Any:
        other = replaced.get(node)
        if node.op == "literal":
            return compat.structural_hash(node.native.expr)
        if node.is_constant and _elements(node) == 1:
            return node.type, node.value.tobytes()
        return other if isinstance(other, Node) else node

    seen: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        if (node.is_op or node.op in ("tuple", "tuple_item")) and not node.has_effect and node not in replaced:
            alike = seen.setdefault((node.native_op or node.op, node.block, *map(identity, node.operands)), [])
            if first := next((other for other in alike if _is_same_call(other, node)), None):
                replaced[node] = first
            else:
                alike.append(node)


def _is_same_call(first: Node, second: Node) -> bool:
    """Given that the op and the inputs are the same."""
    if not first.is_op:
        return first.attrs == second.attrs
    pairs = [
        (a.native.expr, b.native.expr)
        for a, b in zip(first.operands, second.operands, strict=True)
        if a.op == "literal"
    ]
    if first.native.expr.attrs is not None:
        pairs.append((first.native.expr.attrs, second.native.expr.attrs))
    return first.type == second.type and all(compat.structural_equal(a, b) for a, b in pairs)


def _drop_dead(graph: Graph, replaced: dict[Node, Any]) -> None:
    live = {graph.result}
    for node in reversed(graph.nodes):
        if node in replaced:
            if node in live and isinstance(replaced[node], Node):
                live.add(replaced[node])
        elif node in live or node.has_effect:
            live.update(node.reads)
        elif node.op not in FREE and node.op != "input":
            replaced[node] = None

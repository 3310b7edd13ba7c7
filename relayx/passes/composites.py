"""Convert a region's composites between nested functions and inlined ops.

Code generators expect them nested. Relax's build and Relay's graph executor take no nested function, so
for those the body is flat, and an attribute lists each composite's name and the positions of its nodes.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from relayx.dialects.attributes import of_function
from relayx.dialects.base import Dialect
from relayx.dialects.rewriting import Rewriter
from relayx.graph import attr_keys
from relayx.graph.edits import Edits, Group
from relayx.graph.view import Graph, Node


@dataclass(frozen=True)
class Composite:
    name: str
    nodes: list[Node]
    #: The constants that it takes as arguments.
    arguments: list[Node]
    #: Its attributes `attr_keys.SCALE` and `attr_keys.OPS`, if it has them.
    scale: str | None = None
    ops: str | None = None


def flatten(dialect: Dialect, function: Any, graph: Graph | None = None) -> Any:
    """Returns the function with its nested functions inlined, or the function itself if it has none."""
    graph = graph or dialect.read(function)
    calls = [node for node in graph.walk() if node.op == "call" and node.operands[0].origin.op == "function"]
    callees = {call: call.operands[0].origin for call in calls}
    inlines = {call: callee.bodies[0] for call, callee in callees.items() if _is_straight(callee.bodies[0], callees)}
    if not inlines:
        return function
    rewriter = Rewriter(dialect.builder(), Edits(inlines=inlines))
    flat = rewriter.function(function, graph)
    flat_graph = dialect.read(flat)
    members = _members(flat_graph)
    position = {node.native.reference: index for index, node in enumerate(members)}
    constants = {node.native.expr: index for index, node in enumerate(_constants(flat_graph))}
    records = [
        [
            callees[call].attrs["Composite"],
            sorted(position[expr] for expr in exprs if expr in position),
            [constants[node.native.expr] for node in call.operands if node.native.expr in constants],
            *map(callees[call].attrs.get, (attr_keys.SCALE, attr_keys.OPS)),
        ]
        for call, exprs in rewriter.inlined.items()
        if "Composite" in callees[call].attrs
    ]
    return flat.with_attr(attr_keys.COMPOSITES, json.dumps({"ops": _fingerprint(flat_graph), "composites": records}))


def recorded(function: Any, graph: Graph) -> list[Composite] | None:
    """Returns the composites of a flat function. None if some pass has changed its body since."""
    record = json.loads(of_function(function).get(attr_keys.COMPOSITES, "null"))
    if record is None:
        return []
    if record["ops"] != _fingerprint(graph):
        return None
    members, constants = _members(graph), _constants(graph)
    return [
        Composite(name, [members[index] for index in nodes], [constants[index] for index in passed], *notes)
        for name, nodes, passed, *notes in record["composites"]
    ]


def nest(dialect: Dialect, function: Any) -> Any:
    """Returns the function with its recorded composites nested again."""
    if attr_keys.COMPOSITES not in of_function(function):
        return function
    graph = dialect.read(function)
    groups = []
    for composite in recorded(function, graph) or ():
        read = [operand for node in composite.nodes for operand in node.operands]
        arguments = [node for node in read if not node.is_constant or node in composite.arguments]
        attrs = {"Composite": composite.name, attr_keys.SCALE: composite.scale, attr_keys.OPS: composite.ops}
        groups.append(Group(composite.nodes, {key: value for key, value in attrs.items() if value}, arguments))
    nested = Rewriter(dialect.builder(), Edits({graph: groups})).function(function, graph)
    return nested.without_attr(attr_keys.COMPOSITES)


def op_names(function: Any, graph: Graph) -> list[str]:
    """Returns the name of each op call in order of execution. A float layer that a composite holds whole is one."""
    nested = [node for node in graph.walk() if node.op == "function"]
    found = [(node.bodies[0].calls(), node.attrs[attr_keys.OPS]) for node in nested if attr_keys.OPS in node.attrs]
    found += [(item.nodes, item.ops) for item in recorded(function, graph) or () if item.ops]
    names: dict[Node, list[str]] = {}
    for nodes, ops in found:
        calls = [node for node in nodes if node.is_op]
        names |= {node: json.loads(ops) if node is calls[-1] else [] for node in calls}
    return [name for call in graph.calls() for name in names.get(call, [call.op])]


def _is_straight(graph: Graph, callees: dict[Node, Node]) -> bool:
    return all(node.op != "opaque" and (node.op != "call" or node in callees) for node in graph.walk())


def _members(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.is_op or node.op == "tuple_item"]


def _constants(graph: Graph) -> list[Node]:
    """Returns the embedded constants. `Dispatch` also shows as a constant a parameter that is always passed one."""
    return [node for node in graph.nodes[len(graph.inputs) :] if node.is_constant]


def _fingerprint(graph: Graph) -> str:
    ops = " ".join(node.op for node in (*_members(graph), *_constants(graph)))
    return hashlib.sha256(ops.encode()).hexdigest()[:16]

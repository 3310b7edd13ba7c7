"""TVM's own kernels hold no stamps, so only their total is known. Timing pieces of them alone tells the shares."""

import math
import timeit
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayx import dialects, samples
from relayx.backends.contract import Backend
from relayx.dialects import modules
from relayx.dialects.attributes import of_function
from relayx.errors import Error
from relayx.graph import marks
from relayx.graph.view import Graph, Node
from relayx.graph.vocabulary import HEAVY
from relayx.passes import composites, excerpts
from relayx.passes.inspection import regions

#: A guess, for a piece that cannot run alone.
_SECONDS_PER_ELEMENT = 1e-9


@dataclass(frozen=True)
class Piece:
    #: The region that it is part of, or None on the host.
    region: str | None
    calls: Sequence[Node]
    seconds: float


def timed(mod: Any, stamped: Collection[str], backends: Sequence[Backend], build: Callable[..., Any]) -> list[Piece]:
    """The pieces of all functions but the `stamped` ones, once for each mention of their function."""
    dialect = dialects.of(mod)
    owners = {region.name: region.backend for region in regions(mod) if region.name not in stamped}
    whole = {item.name for item in backends if item.target is not None or dialect.has_generator(item.name)}
    external = {name for name, backend in owners.items() if backend in whole or marks.NAME in of_function(mod[name])}
    flat = {name: composites.flatten(dialect, mod[name]) for name in owners if name not in external}
    mod = dialect.typed(modules.updated(mod, flat))
    graphs = dialect.read_module(mod)
    known: dict[Any, float] = {}

    def seconds(nodes: Sequence[Node], takers: Sequence[Backend]) -> float:
        key = tuple((node.op, str(node.attrs), *(item.type for item in (node, *node.inputs))) for node in nodes)
        if takers or key not in known:
            known[key] = _alone(mod, nodes, lambda part: build(part, takers))
        return known[key]

    pieces = []
    callers = [graphs[name] for name in modules.reachable(graphs, ["main"]) if name in graphs]
    mentions = [name for graph in callers for name in modules.globals_read(graph) if name in graphs]
    for name in ["main", *(name for name in mentions if name not in (*stamped, *external, "main"))]:
        graph = graphs[name]
        for nodes in _stretches(graph):
            calls = [node for node in nodes if node.is_op]
            pieces.append(Piece(name if name in owners else None, calls, seconds(nodes, ())))
        for node in graph.walk():
            if node.op == "call" and (callee := node.operands[0].attrs.get("name")) in external:
                takers = [backend for backend in backends if backend.name == owners[callee]]
                pieces.append(Piece(callee, graphs[callee].calls(), seconds([node], takers)))
    return pieces


def _stretches(graph: Graph) -> Iterator[list[Node]]:
    """Much as TVM fuses: a heavy op starts a piece, and a light one joins the last piece if it reads that."""
    for part in [graph, *(body for node in graph.walk() for body in node.bodies)]:
        nodes: list[Node] = []
        for node in part.nodes:
            if node.op == "tuple_item" and node.operands[0] in nodes:
                nodes.append(node)
            elif node.is_op:
                follows = any(item in nodes for item in excerpts.inputs_of([node]))
                if nodes and (node.op in HEAVY or not follows):
                    yield nodes
                    nodes = []
                nodes.append(node)
            elif node.op in ("call", "opaque") and nodes:
                yield nodes
                nodes = []
        if nodes:
            yield nodes


def _alone(mod: Any, nodes: Sequence[Node], build: Callable[[Any], Any]) -> float:
    inputs, outputs = excerpts.inputs_of(nodes), excerpts.outputs_of(nodes) or nodes[-1:]
    # With made-up values for a shape, an op could write past its result.
    if all(node.type.is_static and not node.has_effect for node in (*inputs, *nodes)):
        try:
            part = excerpts.excerpt(mod, {node: f"input{i}" for i, node in enumerate(inputs)}, nodes, outputs)
            model, arrays = build(part), samples.of(part)
            whole = _fastest(lambda: model(*arrays))
            return max(whole - copying(arrays, model(*arrays)), whole / 4)
        except Error:
            pass
    shapes = (kind.shape or () for node in nodes for kind in node.type.tensors())
    return _SECONDS_PER_ELEMENT * sum(math.prod(n for n in shape if isinstance(n, int)) for shape in shapes)


def copying(inputs: Sequence[np.ndarray], results: Any) -> float:
    """The time that it takes to pass these to and from TVM's virtual machine."""
    arrays = [*inputs, *(results if isinstance(results, tuple) else [results])]
    copies = [array.copy() for array in arrays]
    return _fastest(lambda: list(map(np.copyto, copies, arrays)))


def _fastest(run: Callable[[], Any]) -> float:
    return min(timeit.repeat(run, number=1, repeat=4))

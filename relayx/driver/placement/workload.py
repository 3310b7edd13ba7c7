"""The module that is being placed, and the modules that are made from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from relayx import dialects
from relayx.backends.contract import Backend
from relayx.dialects import modules
from relayx.driver.placement.records import with_choices
from relayx.graph.edits import Choice
from relayx.graph.view import Graph, Node
from relayx.partition.claiming import Claim, Claimant
from relayx.partition.covering import Option
from relayx.partition.planning import claim, open_graphs
from relayx.passes import decomposing, stock_composites, stock_regions, subgraphs
from relayx.passes.partitioning import claimant, grouped, prepared, with_preference
from relayx.passes.refusing import History

#: A placement: the claim on each node that is not left to the host.
Placement = Mapping[Node, Claim]
#: An op's cost on each back end, and the reason for its place. None if there was no choice.
Rationale = tuple[dict[str, float], str] | None


class Workload:
    def __init__(self, mod: Any, backends: Sequence[Backend]) -> None:
        self._dialect = dialects.of(mod)
        self.claimants = [claimant(backend, self._dialect) for backend in backends]
        mod, graphs = stock_regions.for_backends(*self._dialect.read_typed(mod, Graph.walk), backends)
        mod, graphs, adopted = stock_composites.claimed(mod, graphs, self.claimants)
        if adopted:  # A composite names its back end, so there is nothing to choose.
            mod = grouped(mod, graphs, lambda part: claim(part, [], adopted=adopted), History())
            mod, graphs = self._dialect.read_typed(mod, Graph.walk)
        self._history = History()
        # A back end can bid only for ops in its layout, and those that have none bid for any.
        order = sorted(self.claimants, key=lambda item: item.layout is None)
        self.mod, self.graphs = prepared(with_preference(mod, backends), graphs, order, self._history)
        self.claimants = decomposing.kept_out_of_layers(self.mod, self.graphs, self.claimants)
        #: The graphs that are open to placement, each with the name of the function that holds it.
        self.parts = {
            part: name
            for name, graph in self.graphs.items()
            if not modules.is_grouped(self.mod, name)
            for part in open_graphs(graph)
        }

    def can_run(self) -> bool:
        """Returns whether the model is safe to run on made-up inputs: it has no recursion and no side effect."""
        for name, graph in self.graphs.items():
            if name in modules.reachable(self.graphs, modules.globals_read(graph)):
                return False
            for node in graph.walk():
                calls_itself = any(inner.outer is node for body in node.bodies for inner in body.walk())
                if calls_itself or (node.has_effect and not self._dialect.only_defines_extents(node)):
                    return False
        return True

    def preferring(self, first: Claimant) -> Placement:
        """Returns the placement that `Partition` would make with this back end moved to the front."""
        order = [first, *(other for other in self.claimants if other is not first)]
        return {node: found for part in self.parts for node, found in claim(part, order).owner.items()}

    def settled(self, owner: Placement) -> Placement:
        """Returns the placement as `module` applies it: each back end gives up what fits in none of its regions."""
        return {node: found for part in self.parts for node, found in claim(part, self.claimants, owner).owner.items()}

    def module(self, owner: Placement) -> Any:
        return grouped(self.mod, self.graphs, lambda part: claim(part, self.claimants, owner), self._history)

    def result(self, owner: Placement, rationale: Callable[[Node], Rationale]) -> Any:
        """Returns the partitioned module, with the reasons."""
        made = [
            Choice(name, node.op, node.source, owner[node].backend.name if node in owner else None, *found)
            for part, name in self.parts.items()
            for node in part.nodes
            if node.is_op and (found := rationale(node))
        ]
        return with_choices(self.module(owner), made)

    def segment_module(self, option: Option, first: Claimant) -> Any:
        """Returns a partitioned module of its own for a segment of the placement that prefers `first`."""
        alone, _ = subgraphs.cut_out(self.mod, option.nodes, option.nodes[-1:])
        mod, graphs = self._dialect.read_typed(alone, Graph.walk)
        used = {found.backend for found in option.owner.values()}
        order = sorted((item for item in self.claimants if item in used), key=lambda item: item is not first)
        # A light segment may be part of a heavy region.
        order = [replace(item, heavy_only=False) for item in order]
        return grouped(mod, graphs, lambda graph: claim(graph, order), History())

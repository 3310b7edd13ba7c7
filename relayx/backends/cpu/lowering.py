"""Lower a region's ops to primitives."""

from typing import Any

from relayx.backends.contract import Subgraph
from relayx.backends.cpu.ops import OPS
from relayx.backends.cpu.tensors import Input, Map, Product, identity, placeholder
from relayx.backends.cpu.views import Constant, Tensor, constant, leaves
from relayx.graph.view import Node


def lower(region: Subgraph) -> list[Tensor]:
    """A tensor for each output of the region, contiguous and distinct from all the others."""
    values: dict[Node, Any] = {}
    for position, node in enumerate(region.inputs):
        values[node] = constant(node.value) if node.is_constant else placeholder(node.type, position)
    for node in region.nodes:
        operands = [values[operand] for operand in node.inputs]
        if node.is_constant:
            values[node] = constant(node.value)
        elif node.op == "tuple":
            values[node] = operands
        elif node.op == "tuple_item":
            values[node] = operands[0][node.attrs["index"]]
        else:
            values[node] = OPS[node.op].lower(node, *operands)
        if len(node.users) > 1 or node.is_output:
            for view in leaves(values[node]):
                if isinstance(view.base, Product):
                    view.base.is_shared = True
    results: list[Tensor] = []
    for view in leaves([values[node] for node in region.outputs]):
        is_own = view.is_whole and not isinstance(view.base, Input | Constant) and view.base not in results
        results.append(view.base if is_own else Map(view.size, view.dtype, (view,), identity))
    return results

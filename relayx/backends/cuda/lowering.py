"""Lower a region to the CPU back end's primitives, and adapt them to float16 and to many threads.

To the primitives float16 is only a way to store float32. A tensor is stored so if it is the result of a float16
op, or a copy of one. What an op needs on the way, such as the sum behind a mean, stays float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from relayx.backends.contract import Check, Subgraph
from relayx.backends.cpu.lowering import input_views, lower_nodes, stored
from relayx.backends.cpu.ops import OPS
from relayx.backends.cpu.ops.table import Op
from relayx.backends.cpu.tensors import Assemble, Gather, Map, Reduce, identity, needed
from relayx.backends.cpu.views import Constant, Tensor, leaves
from relayx.backends.cuda.emitter import computed_as, from_half, to_half
from relayx.graph.forms import Match
from relayx.graph.view import Node
from relayx.graph.vocabulary import HEAVY

#: A reduction with no more results and no fewer terms than these would leave most of the GPU idle.
_STARVED_ALONG = 64, 1 << 16
_STARVED_ACROSS = 1 << 13, 1 << 11
_MOST_PARTS = 256


def _check(op: Op, match: Match) -> str | None:
    if match.root.op in HEAVY and len({item.dtype for item in match.root.inputs}) > 1:
        return "its operands differ in dtype"
    return replace(op, dtypes=(*op.dtypes, "float16") if "float32" in op.dtypes else op.dtypes).check(match)


CHECKS: dict[str, Check] = {name: partial(_check, op) for name, op in OPS.items()}


def lower(region: Subgraph) -> list[Tensor]:
    """A tensor for each output of the region, contiguous and distinct from all the others."""
    values = input_views(region)
    for node in region.nodes:
        nearby = {operand: values[operand] for operand in node.inputs}
        lower_nodes([node], nearby)
        values[node] = nearby[node]
        if node.is_op and any(kind.dtype == "float16" for item in (node, *node.inputs) for kind in item.type.tensors()):
            _choose_storage(node, values[node])
    results = stored(region.outputs, values)
    _split_reductions(results)
    return results


def _choose_storage(node: Node, value: Any) -> None:
    """Give each tensor that `node` was lowered to the dtype that it is stored in."""
    dtypes = {view.base: kind.dtype for view, kind in zip(leaves(value), node.type.tensors(), strict=True)}
    own: set[Tensor] = set()
    stack = list(dtypes)
    while stack:
        if (tensor := stack.pop()) not in own and node in tensor.nodes and not isinstance(tensor, Constant):
            own.add(tensor)
            stack += [view.base for view in tensor.operands]
    for tensor in sorted(own, key=lambda tensor: tensor.order):
        if tensor in dtypes:
            tensor.dtype = dtypes[tensor] or ""
        elif not (isinstance(tensor, Assemble | Gather) or (isinstance(tensor, Map) and tensor.function is identity)):
            tensor.dtype = computed_as(tensor.dtype)
        if isinstance(tensor, Map) and (node.op, node.dtype) == ("cast", "float16"):
            tensor.function = lambda _, x: from_half(to_half(x.astype("float32")))


def _split_reductions(results: Sequence[Tensor]) -> None:
    """Reduce few long runs in two steps: parts of each, then the parts' results. Changes the tensors in place."""
    for tensor in needed(results):
        if not isinstance(tensor, Reduce):
            continue
        view = tensor.operands[0]
        *kept, terms = view.shape
        most_results, fewest_terms = _STARVED_ALONG if tensor.is_along_rows else _STARVED_ACROSS
        if tensor.size > most_results or terms < fewest_terms:
            continue
        splits = (view.reshape((*kept, n, terms // n)) for n in range(_MOST_PARTS, 3, -1) if terms % n == 0)
        if (split := next(filter(None, splits), None)) is None:
            continue
        parts = split.shape[-2]
        operand = split.merge(2, 1) if tensor.is_along_rows else split.transpose((0, 2, 1, 3)).merge(2, 1, 1)
        first = replace(tensor, size=tensor.size * parts, dtype=computed_as(tensor.dtype), operands=(operand,))
        first.order = tensor.order[0], -1
        totals = first.view((kept[0], parts, *kept[1:]))
        tensor.operands = (totals if tensor.is_along_rows else totals.transpose((0, 2, 1)),)

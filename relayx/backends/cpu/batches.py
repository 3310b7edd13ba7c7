"""Take a large batch through a region a few items at a time, so that its activations stay in the last cache.

That reads the weights again for each group, so it is done only where an item's activations outweigh them.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

from relayx.backends.contract import Subgraph
from relayx.backends.cpu.ops.movement import RESHAPES
from relayx.graph.view import Node, Type
from relayx.graph.vocabulary import HEAVY

#: Elements of a group's largest tensor: with its neighbours, it should fit a last cache of modest size.
MOST_ELEMENTS = 5 << 19

_ELEMENTWISE = """add subtract multiply divide maximum minimum negative abs exp erf tanh sigmoid clip cast
    nn.relu nn.leaky_relu nn.prelu nn.silu nn.gelu nn.gelu_tanh""".split()


def in_groups(region: Subgraph) -> tuple[Subgraph, int]:
    """The region for one group, and the number of groups."""
    values = [node for node in (*region.inputs, *region.nodes) if not node.is_constant and node.type.fields is None]
    if not all(node.type.is_static and node.shape for node in values) or len({node.shape[0] for node in values}) != 1:
        return region, 1
    batch = values[0].shape[0]
    sizes = {node: math.prod(node.shape) // batch for node in values}
    weights = sum(math.prod(node.shape) for node in (*region.inputs, *region.nodes) if node.is_constant)
    fitting = max(MOST_ELEMENTS // max(sizes.values()), 1)
    items = max(count for count in range(1, min(batch, fitting) + 1) if batch % count == 0)
    if items == batch or sum(size for node, size in sizes.items() if node.op in HEAVY) <= weights:
        return region, 1
    if not all(node in sizes for node in region.outputs) or not all(map(_keeps_items_apart, region.nodes)):
        return region, 1

    copies = {node: copy.copy(node) for node in (*region.inputs, *region.nodes)}
    for node, other in copies.items():
        other.operands = [copies.get(operand, operand) for operand in node.operands]
        if node in sizes:
            other.type = Type((items, *node.shape[1:]), node.dtype)
    inputs, nodes, outputs = (
        tuple(map(copies.__getitem__, part)) for part in (region.inputs, region.nodes, region.outputs)
    )
    return replace(region, inputs=inputs, nodes=nodes, outputs=outputs), batch // items


def _keeps_items_apart(node: Node) -> bool:
    """Given that every tensor but the constants has the batch's extent along its first axis."""
    if not node.is_op:
        return node.is_constant or not any(item.is_constant for item in node.inputs)
    attrs, (first, *others) = node.attrs, node.inputs or [node]
    rank = len(node.type.tensors()[0].shape or ())
    has_weights = not first.is_constant and all(item.is_constant for item in others)

    def spares_batch(axis: int | None) -> bool:
        return axis is not None and axis % rank != 0

    def broadcasts(item: Node) -> bool:
        return len(item.shape) < rank or item.shape[0] == 1 if item.is_constant else len(item.shape) == rank

    tests: dict[str, Callable[[], bool]] = {
        **dict.fromkeys(
            _ELEMENTWISE,
            lambda: all(map(broadcasts, node.inputs)) and ("axis" not in attrs or spares_batch(attrs["axis"])),
        ),
        **dict.fromkeys(RESHAPES, lambda: not first.is_constant),
        **dict.fromkeys(("concatenate", "nn.softmax"), lambda: has_weights and spares_batch(attrs["axis"])),
        **dict.fromkeys(("mean", "sum", "max"), lambda: has_weights and 0 not in attrs["axis"]),
        "transpose": lambda: has_weights and attrs["axes"][0] == 0,
        "nn.pad": lambda: has_weights and not any(attrs["pad_width"][0]),
        "matmul": lambda: has_weights and len(others[0].shape) == 2 and rank > 1 and not attrs["transpose_a"],
    }
    if layouts := [attrs[key] for key in ("layout", "data_layout", "out_layout") if key in attrs]:
        return has_weights and all(layout[0] == "N" for layout in layouts)
    return node.op in tests and tests[node.op]()

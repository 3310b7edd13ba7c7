"""How much arithmetic an op call is, as its textbook form counts it: a multiply-add is two operations."""

import math
import re
from collections.abc import Iterable
from typing import Any

from relayx.graph.view import Node

_CONVOLUTION = re.compile(r"(nn|qnn)\.conv\dd(_transpose)?")
_PRODUCTS = frozenset({"matmul", "qnn.dense", "qnn.batch_matmul"})
_REDUCTIONS = frozenset("sum mean max min prod all any argmax argmin cumsum cumprod topk sort argsort".split())
#: Operations for each element of the first input, where that is more than one.
_PASSES = {
    "variance": 3,
    "std": 3,
    "nn.softmax": 5,
    "nn.log_softmax": 5,
    "nn.batch_norm": 2,
    "nn.rms_norm": 4,
    "nn.layer_norm": 7,
    "nn.group_norm": 7,
    "nn.instance_norm": 7,
}
#: Ops that move or make up data, and compute nothing.
_MOVEMENTS = frozenset(
    """reshape reshape_like flatten nn.batch_flatten squeeze expand_dims transpose layout_transform copy concatenate
    stack split strided_slice dynamic_strided_slice slice_like take gather gather_elements gather_nd adv_index
    index_tensor tile repeat reverse broadcast_to broadcast_to_like nn.pad nn.mirror_pad nn.depth_to_space
    nn.space_to_depth nn.pixel_shuffle nn.dropout full full_like zeros zeros_like ones ones_like arange shape_of
    ndarray_size shape_to_tensor tensor_to_shape reinterpret device_copy on_device""".split()
)


def of(node: Node) -> int:
    """An extent that is dynamic or unknown counts as 1. What is no op call, a call of a function too, is 0."""
    op = node.op.removeprefix("dyn.")
    if not node.is_op or not node.inputs or op in _MOVEMENTS or op.startswith(("annotation.", "call_")):
        return 0
    first, result = node.inputs[0], sum(_count(kind.shape or ()) for kind in node.type.tensors())
    if op in _PRODUCTS:
        return 2 * result * _count(first.shape[-2:-1] if node.attrs.get("transpose_a") else first.shape[-1:])
    if _CONVOLUTION.fullmatch(op):
        return _convolution(node)
    if op == "nn.attention" and len(first.shape) == 4:
        scores = _count(first.shape[:3]) * _count(node.inputs[1].shape[1:2])
        return scores * (2 * _count(first.shape[3:]) + _PASSES["nn.softmax"] + 2 * _count(node.shape[3:]))
    if op == "einsum":
        return _einsum(node)
    if node.attrs.get("pool_size"):
        return result * _count(node.attrs["pool_size"])
    if op in _PASSES or op in _REDUCTIONS or "_pool" in op:
        return _PASSES.get(op, 1) * _count(first.shape)
    return result


def _count(extents: Iterable[Any]) -> int:
    return math.prod(extent for extent in extents if isinstance(extent, int))


def _convolution(node: Node) -> int:
    """Each weight is used once at each position of the output; in a transposed one, of the input."""
    is_transposed, attrs = node.op.endswith("_transpose"), node.attrs
    swept = node.inputs[0] if is_transposed else node
    layout = attrs["data_layout"] if is_transposed else attrs["out_layout"] or attrs["data_layout"]
    axes = zip(re.sub(r"\d", "", layout), swept.shape, strict=False)
    return 2 * _count(node.inputs[1].shape) * _count(extent for axis, extent in axes if axis not in "Cc")


def _einsum(node: Node) -> int:
    """One multiply-add for each combination of the indices."""
    terms = (node.attrs.get("equation") or node.attrs["subscripts"]).replace(" ", "").partition("->")[0].split(",")
    extents: dict[str, int] = {}
    for term, kind in zip(terms, node.inputs[0].type.tensors(), strict=False):
        (before, _, after), shape = term.partition("..."), kind.shape or ()
        end = len(shape) - len(after)
        parts = [*zip(before, shape, strict=False), *zip(after, shape[end:], strict=False)]
        for index, extent in [*parts, ("...", _count(shape[len(before) : end]))]:
            extents[index] = max(extents.get(index, 0), _count([extent]))
    return len(terms) * _count(extents.values())

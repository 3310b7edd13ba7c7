"""Finds, before any work is done, everything in a program that cannot be imported."""

from collections import defaultdict

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from relayx.errors import Error
from relayx.frontends.onnx.support import MOST_NODES
from relayx.frontends.onnx.tensors import check_size
from relayx.frontends.pytorch.ops import RULES, name_of
from relayx.frontends.pytorch.program import graphs, layer_name, user_inputs

FILE_OPS = frozenset({"save", "from_file"})
_LAYERS_SHOWN = 3
_TRAINING = ("native_dropout.default", "_native_batch_norm_legit_functional.default")


def check_limits(exported: ExportedProgram) -> None:
    nodes = [node for graph in graphs(exported) for node in graph.nodes]
    if len(nodes) > MOST_NODES:
        raise Error(f"the model has over {MOST_NODES:,} nodes: split it")
    for node in nodes:
        for result in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(result, torch.Tensor) and not result.is_nested:
                check_size(result.shape, f"the result of layer {layer_name(node)!r}")


def check_support(exported: ExportedProgram) -> None:
    """Raise one error that lists every unsupported op with its layers."""
    calls = [node for graph in graphs(exported) for node in graph.nodes if node.op == "call_function"]
    for node in calls:
        if name_of(node.target) in _TRAINING:
            raise Error(f"layer {layer_name(node)!r} is in training mode: call .eval() before you export or trace")
    for spec in exported.graph_signature.output_specs:
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
            name = str(spec.target).rpartition(".")[2]
            raise Error(f"the model changes its own state ({name!r}): pass the state in and out as tensors")
    fixed = set(exported.graph.find_nodes(op="placeholder")) - set(user_inputs(exported))
    unsupported: dict[str, dict[str, None]] = defaultdict(dict)
    for node in calls:
        has_rule = name_of(node.target) in RULES
        if (has_rule or can_fold(node)) and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
        elif not has_rule:
            unsupported[str(node.target).removesuffix(".default")][layer_name(node)] = None
    if unsupported:
        listed = "; ".join(f"{op} ({_some(list(layers))})" for op, layers in unsupported.items())
        raise Error(f"unsupported PyTorch ops, to be left out of the model or replaced: {listed}")


def can_fold(node: fx.Node) -> bool:
    """Whether torch may compute a node at load, if its operands are constant."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    is_pure = not (op._schema.is_mutable or op._opname in FILE_OPS or torch.Tag.nondeterministic_seeded in op.tags)
    return is_pure and bool(op._schema.returns) and "empty" not in op._opname and "as_strided" not in op._opname


def _some(layers: list[str]) -> str:
    rest = len(layers) - _LAYERS_SHOWN
    return ", ".join(map(repr, layers[:_LAYERS_SHOWN])) + (f" and {rest} more" if rest > 0 else "")

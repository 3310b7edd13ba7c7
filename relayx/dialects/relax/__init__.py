"""The Relax dialect."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tvm
from tvm import relax

from relayx.dialects.kernels import Kernel
from relayx.dialects.relax.builder import RelaxBuilder as builder
from relayx.dialects.relax.builder import with_type
from relayx.dialects.relax.linking import dispatch, export, has_generator, link
from relayx.dialects.relax.lowering import RelaxLowering
from relayx.dialects.relax.patterns import stock_ops, stock_patterns, translate
from relayx.dialects.relax.reader import read, read_module
from relayx.errors import Error, summary
from relayx.graph.axes import only_renames_axis
from relayx.graph.view import Graph, Node

__all__ = [
    "builder",
    "dispatch",
    "export",
    "has_generator",
    "link",
    "read",
    "read_module",
    "stock_ops",
    "stock_patterns",
    "translate",
]

NAME = "relax"
NESTS = False
HAS_SYMBOLIC_TYPES = True


def lowered(mod: Any, graphs: Mapping[str, Graph], kernels: Mapping[str, Kernel], cpu: Any) -> RelaxLowering:
    return RelaxLowering(mod, graphs, kernels, cpu)


def as_module(expr: Any) -> Any:
    if not isinstance(expr, relax.Expr):
        raise Error(f"expected an IRModule or a Relax expression, not {type(expr).__name__}")
    free = list(relax.analysis.free_vars(expr))
    if isinstance(expr, relax.Function):
        function = builder().rebuild(expr, [*expr.params, *free], expr.body)
    else:
        function = relax.Function(free, expr, relax.AnyType())
    return typed(tvm.IRModule({"main": function.with_attr("global_symbol", "main")}))


def typed(mod: Any) -> Any:
    try:
        return relax.transform.Normalize()(mod)
    except Exception as error:
        raise Error(f"the module does not type-check: {summary(error)}") from None


def read_structure(mod: Any) -> dict[str, Graph]:
    return read_module(mod)


def read_typed(mod: Any, wanted: Callable[[Graph], Iterable[Node]]) -> tuple[Any, dict[str, Graph]]:
    mod = typed(mod)
    return mod, read_module(mod)


def outline_annotated(mod: Any) -> Any:
    """Returns the module as it is, since Relax has no such annotations."""
    return mod


def read_agreeing(mod: Any) -> tuple[Any, dict[str, Graph]]:
    """Adds no ops, since in Relax only a `match_cast` says that two extents agree."""
    return read_typed(mod, Graph.walk)


def only_defines_extents(node: Node) -> bool:
    """Returns whether the node is a `match_cast` or a reshape that acts as one, or binds an integer for shapes."""
    return (node.op == "opaque" and not node.bodies) or only_renames_axis(node)


def new_global(name: str, function: Any) -> Any:
    return with_type(relax.GlobalVar(name), function.ty)


def as_main(function: Any) -> Any:
    return relax.utils.copy_with_new_vars(function).with_attr("global_symbol", "main")


def op_names() -> list[str]:
    return [name for name in map(str, tvm.ir.Op.list_op_names()) if name.startswith("relax.")]

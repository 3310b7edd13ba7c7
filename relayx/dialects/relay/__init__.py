"""The Relay dialect."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relay

from relayx.dialects.attributes import of_function
from relayx.dialects.kernels import Kernel
from relayx.dialects.relay.annotations import outline_annotated
from relayx.dialects.relay.builder import RelayBuilder as builder
from relayx.dialects.relay.executors import extend_build
from relayx.dialects.relay.inference import typed
from relayx.dialects.relay.linking import dispatch, export, has_generator, link
from relayx.dialects.relay.lowering import RelayLowering, SymbolicLowering
from relayx.dialects.relay.patterns import stock_ops, stock_patterns, translate
from relayx.dialects.relay.reader import read_module as read_structure
from relayx.dialects.relay.shape_functions import register_missing
from relayx.dialects.relay.viewing import read, read_agreeing, read_module, read_typed
from relayx.errors import Error
from relayx.graph import attr_keys
from relayx.graph.axes import only_renames_axis
from relayx.graph.view import Graph, Node

__all__ = [
    "builder",
    "dispatch",
    "export",
    "has_generator",
    "link",
    "outline_annotated",
    "read",
    "read_agreeing",
    "read_module",
    "read_structure",
    "read_typed",
    "stock_ops",
    "stock_patterns",
    "translate",
    "typed",
]

NAME = "relay"
NESTS = True
HAS_SYMBOLIC_TYPES = False

extend_build()
register_missing()


def lowered(mod: Any, graphs: Mapping[str, Graph], kernels: Mapping[str, Kernel], cpu: Any) -> RelayLowering:
    is_dynamic = attr_keys.EXTENTS in of_function(mod["main"]) or any(
        node.type.symbolic_dims for node in graphs["main"].inputs
    )
    return (SymbolicLowering if is_dynamic else RelayLowering)(mod, graphs, kernels, cpu)


def as_module(expr: Any) -> Any:
    expr = expr.astuple() if isinstance(expr, relay.TupleWrapper) else expr
    if not isinstance(expr, relay.Expr):
        raise Error(f"expected an IRModule or a Relay expression, not {type(expr).__name__}")
    free = list(relay.analysis.free_vars(expr))
    if isinstance(expr, relay.Function):
        return tvm.IRModule({"main": builder().rebuild(expr, [*expr.params, *free], expr.body)})
    return tvm.IRModule({"main": relay.Function(free, expr)})


def only_defines_extents(node: Node) -> bool:
    return only_renames_axis(node)


def new_global(name: str, function: Any) -> Any:
    return relay.GlobalVar(name)


def as_main(function: Any) -> Any:
    return function


def op_names() -> list[str]:
    return [name for name in map(str, tvm.ir.Op.list_op_names()) if not name.startswith(("relax.", "tir."))]

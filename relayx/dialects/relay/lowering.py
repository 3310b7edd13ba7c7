"""Lower the ops that are left on the host to TIR, for a native program."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import tvm
from tvm import relay
from tvm.relay import qnn
from tvm.relay.backend import te_compiler

from relayx.compat import tvm_api
from relayx.dialects import modules
from relayx.dialects.base import HostCall
from relayx.dialects.kernels import Kernel
from relayx.dialects.relay import linking, symbolic_ops, viewing
from relayx.dialects.relay.builder import RelayBuilder
from relayx.dialects.relay.inference import typed
from relayx.dialects.relay.native import RelayNative, relay_type
from relayx.dialects.relay.reader import read_module
from relayx.dialects.relay.safeguards import safeguarded
from relayx.errors import BUILD_FAILED, BuildError, NotNative
from relayx.graph.dim import to_tir
from relayx.graph.ops import Kind, names_of
from relayx.graph.view import Graph, Node

_SCHEDULED = ("matmul", *names_of(Kind.CONVOLUTION))


def _with_stubs(mod: Any, graphs: Mapping[str, Graph], kernels: Mapping[str, Kernel], cpu: Any) -> Any:
    """Marks the regions as external, and takes out their bodies, which every pass would check the types of again.

    A region with several calls keeps its body, since it moves into its callers, and the view reads its extents there.
    """
    mentions = Counter(name for graph in graphs.values() for name in modules.globals_read(graph))
    stubs = {
        # A match without clauses has any type.
        name: RelayBuilder().rebuild(mod[name], mod[name].params, relay.Match(relay.Tuple([]), [], complete=False))
        for name in kernels
        if mentions[name] == 1
    }
    return linking.dispatch(modules.updated(mod, stubs), {}, dict.fromkeys(kernels, linking.GENERATOR), cpu)


def _fused(mod: Any, cpu: Any) -> Any:
    """Runs the steps of `relay.optimize` that lowering needs. Its inliner and `SimplifyExpr` can fail on regions."""
    passes = relay.transform
    steps = [qnn.transform.Legalize(), qnn.transform.CanonicalizeOps(), passes.Legalize(), passes.DynamicToStatic()]
    steps += [passes.SimplifyInference(), passes.FoldConstant(), passes.InferType(), passes.FuseOps()]
    with cpu:
        return tvm.transform.Sequential(steps)(mod)


class RelayLowering:
    """A module whose ops are fused into primitive functions, as for Relay's own executors."""

    def __init__(self, mod: Any, graphs: Mapping[str, Graph], kernels: Mapping[str, Kernel], cpu: Any) -> None:
        self._cpu, self.graphs = cpu, graphs
        if modules.has_ops_outside(graphs, kernels):
            mod = safeguarded(_with_stubs(mod, graphs, kernels, cpu))
            self.graphs = read_module(typed(linking.folding(partial(_fused, mod, cpu))))

    def host_call(self, node: Node, title: str) -> HostCall | None:
        callee = node.operands[0] if node.op == "call" else node
        if callee.op != "function" or callee is node or "Primitive" not in callee.attrs or "Compiler" in callee.attrs:
            return None
        function = callee.native.expr
        return HostCall(tvm_api.Structural(function), title, partial(self._lowered, function), is_flat=True)

    def _lowered(self, function: Any) -> Any:
        """Lowers a primitive function. The compiler is global, and its cache would outlive this pass context."""
        compiler = te_compiler.get()
        compiler.clear()
        try:
            with linking.lowering_context(), self._cpu:
                lowered = te_compiler._backend._TECompilerLower(
                    compiler, te_compiler._get_cache_key(function, self._cpu), "op"
                )
                return next(iter(lowered.funcs.functions.values()))
        finally:
            compiler.clear()

    def declared(self, node: Node) -> list[Any] | None:
        return None

    def written(self, node: Node) -> list[Any] | None:
        return None

    def reads_extent(self, node: Node) -> bool:
        return node.op == "dyn.zeros" and not node.type.is_named

    def defines_extents(self, node: Node) -> bool:
        return False


class SymbolicLowering(RelayLowering):
    """A module with dynamic shapes. Its ops stay apart, since fusion would hide their extents from the view."""

    def __init__(self, mod: Any, graphs: Mapping[str, Graph], kernels: Mapping[str, Kernel], cpu: Any) -> None:
        self._cpu, self.graphs = cpu, graphs
        if modules.has_ops_outside(graphs, kernels):
            mod = _with_stubs(mod, graphs, kernels, cpu)
            steps = [qnn.transform.Legalize(), qnn.transform.CanonicalizeOps(), relay.transform.SimplifyInference()]
            with linking.lowering_context(), cpu:
                mod = typed(tvm.transform.Sequential(steps)(mod))
            self.graphs = viewing.read_agreeing(mod, {name: graphs[name] for name in kernels})[1]

    def host_call(self, node: Node, title: str) -> HostCall | None:
        if not node.is_op:
            return None
        if not node.type.is_named:
            raise NotNative(title, "its shape is known only once the data is, or cannot be worked out from the inputs'")
        if not symbolic_ops.can_lower(node):
            return None
        return HostCall(symbolic_ops.key(node), title, partial(self._lowered_op, node, title), is_flat=True, skipped=0)

    def _lowered_op(self, node: Node, title: str) -> Any:
        """Lowers an op, with TVM's own schedule if it is a static product or convolution, or a product with weights."""
        dynamic = [item for item in node.inputs if not item.type.is_static]
        if node.op in _SCHEDULED and (not dynamic or (node.op == "matmul" and node.inputs[1] not in dynamic)):
            params, call = [relay.Var("operand", relay_type(item.type)) for item in node.inputs], node.native.expr
            function = relay.Function(params, relay.Call(call.op, params, call.attrs)).with_attr("Primitive", 1)
            return self._lowered(typed(tvm.IRModule({"main": function}))["main"])
        try:
            with linking.lowering_context(), self._cpu:
                return symbolic_ops.lowered(node, self._cpu)
        except BuildError as error:  # The virtual machine has other definitions of some ops.
            cause = str(error).removeprefix(BUILD_FAILED)
            raise NotNative(title, f"TVM's definition of it fails on a dynamic shape ({cause})") from error

    def declared(self, node: Node) -> list[Any] | None:
        return [variable.expr for variable in cast(RelayNative, node.native).carries] or None

    def written(self, node: Node) -> list[Any] | None:
        return [*map(to_tir, node.attrs["entries"].flat)] if node.op == "literal" and node.attrs else None

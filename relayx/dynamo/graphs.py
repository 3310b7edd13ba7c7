"""Presents one of dynamo's graphs as a function of all that it reads, and classifies its arguments."""

import copy
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from relayx.dynamo import decoding
from relayx.errors import Error

_READS_MEMORY = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "stride", "storage_offset"}


@dataclass(frozen=True)
class _Boxed:
    """A float in place of the tensor that dynamo passes for one that has changed before, and calls `item` on."""

    value: Any

    def item(self) -> Any:
        return self.value


class Graph:
    """A graph whose arguments are dynamo's, followed by the tensors that the graph holds itself."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], *, fills_cache: bool) -> None:
        self.module = module
        graph = copy.deepcopy(module.graph)
        given = graph.find_nodes(op="placeholder")
        self.held = _lift_tensors(module, graph)
        for node in graph.find_nodes(op="call_function", target=torch._C._autograd._get_data_attr):  # type: ignore[attr-defined]
            node.target = torch.detach  # which, unlike `.data`, lets a write be seen
        self._module = fx.GraphModule(module, graph)

        values = [*examples, *self.held]
        self._boxed = [i for i, node in enumerate(given) if node.users and all(x.target == "item" for x in node.users)]
        #: These are the positions of arguments. A build is for one value of each number and each weight.
        self.tensors = [i for i, x in enumerate(values) if isinstance(x, torch.Tensor) and i not in self._boxed]
        self.numbers = [i for i in range(len(values)) if i not in self.tensors]
        self.parameters = {i for i in self.tensors if isinstance(values[i], torch.nn.Parameter)}
        self.weights = [i for i in self.tensors if i in self.parameters or i >= len(given) or _is_attribute(given[i])]
        #: A call reads a few rows of these.
        self.tables = [i for i, node in enumerate(given) if all(map(_is_lookup, node.users))]
        self.unread = {i for i, node in enumerate(given) if not node.users}
        traced = {i: node.meta.get("example_value") for i, node in enumerate(given)}
        axes = {(i, axis): n for i, x in traced.items() for axis, n in enumerate(getattr(x, "shape", ())) if _varies(n)}
        integers = {i: x for i, x in traced.items() if _varies(x) and i not in self.unread}
        #: The axes for whose every size dynamo has traced the graph, and with None for an axis, such integers.
        self.symbolic: list[tuple[int, int | None]] = [*axes, *((i, None) for i in integers)]
        #: The integers that are the sizes of those axes.
        self.sizes = {i for i, x in integers.items() if x.node.expr in {n.node.expr for n in axes.values()}}
        #: Whether it returns an input with more appended, as a decoder does its cache.
        self.appends = any(decoding.is_appended_to(node) for i, node in enumerate(given) if i not in self.weights)
        #: Whether it may leave a cache in a state for which dynamo traces another graph.
        self.has_cache = fills_cache or self.appends

    def arguments(self, given: Sequence[Any]) -> list[Any]:
        arguments = [*given, *self.held]
        for position in self._boxed:
            arguments[position] = _Boxed(arguments[position].item())
        return arguments

    def trace(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return self._module.forward(*arguments)

    def check(self, arguments: Sequence[Any]) -> None:
        """Refuses what can be seen to be unsupported without running the graph."""
        if torch.is_autocast_enabled("cpu") or any(map(_starts_autocast, self._module.graph.nodes)):
            raise Error("it runs under autocast, and the tuned kernels are for float32")
        for position in self.numbers:
            if not isinstance(arguments[position], int | float | _Boxed):
                raise Error(f"it takes a {type(arguments[position]).__name__}")
        for position in self.tensors:
            _check_tensor(arguments[position])
        for node in self._module.graph.nodes:
            if node.op == "call_module":
                raise Error(f"it calls a {type(self._module.get_submodule(node.target)).__name__} as a whole")
            name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
            if node.op.startswith("call") and name in _READS_MEMORY:
                raise Error(f"it calls {name}, whose result depends on how tensors lie in memory")


def _lift_tensors(module: fx.GraphModule, graph: fx.Graph) -> list[torch.Tensor]:
    held: list[torch.Tensor] = []
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := operator.attrgetter(node.target)(module), torch.Tensor):
            with graph.inserting_after([None, *graph.find_nodes(op="placeholder")][-1] or graph._root):
                node.replace_all_uses_with(graph.placeholder(f"relayx_held{len(held)}"))
            graph.erase_node(node)
            held.append(value)
    return held


def _is_attribute(node: fx.Node) -> bool:
    """Tells whether dynamo found a tensor in a module."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _starts_autocast(node: fx.Node) -> bool:
    return node.target is torch.amp.autocast_mode._enter_autocast and all(node.args[2:3])


def _is_lookup(node: fx.Node) -> bool:
    return node.target in (torch.nn.functional.embedding, torch.embedding)


def _check_tensor(tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise Error(f"it takes a {type(tensor).__name__}, which is no plain tensor")
    if not tensor.is_cpu:
        raise Error(f"it takes a tensor on {tensor.device}, and builds are for the CPU")
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_neg() or is_wrapped:
        raise Error("it takes a tensor that is sparse, nested, quantised, lazily negated or inside torch.func")
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype != torch.float32):
        raise Error(f"it takes a tensor of {tensor.dtype}, and the tuned kernels are for float32")

"""Gives the view of a Relay function symbolic extents, as Relax has, where Relay's own types say only `Any`.

The extents of a function's parameters come from its attribute `attr_keys.EXTENTS`, or else each is a variable of its
own. Shape inference carries them through the ops, and the tensors that are computed from shapes are evaluated. Those
then leave the view: `dyn.reshape` shows as a `reshape` with a literal, and a size that serves as data as a
`shape_to_tensor`. `literals.py` writes them again. An extent that cannot be proved stays None, and so do the other
dynamic extents of its tensor.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

from relayx.dialects.attributes import of_function
from relayx.dialects.relay import literals
from relayx.dialects.relay.native import RelayNative
from relayx.dialects.relay.signatures import Signature
from relayx.graph import attr_keys, formulas, shape_inference, trampoline
from relayx.graph.agreement import Agreement, demands
from relayx.graph.dim import Dim, Shape, Symbolic, is_static
from relayx.graph.shape_values import ShapeValues
from relayx.graph.view import FREE, DimText, Graph, Node, Type

Task = Generator["Task", Any, None]

_text = lru_cache(maxsize=1 << 12)(DimText.of)


def type_of(shape: Sequence[Dim], dtype: str | None) -> Type:
    return _type_of(tuple(shape), dtype)


@lru_cache(maxsize=1 << 12)
def _type_of(shape: Shape, dtype: str | None) -> Type:
    return Type(tuple(dim if isinstance(dim, int) else _text(dim) for dim in shape), dtype)


def show(node: Node, kind: Type) -> None:
    """Gives a node a type that knows more than Relay's."""
    cast(RelayNative, node.native).shown = node.type = kind


def infer(node: Node) -> None:
    """Gives a node the extents that follow from its inputs', if Relay's type lacks any."""
    if node.type.is_static:
        return
    if node.op == "tuple":
        show(node, Type(fields=tuple(item.type for item in node.operands)))
    elif node.op == "tuple_item" and (fields := node.operands[0].type.fields):
        show(node, fields[node.attrs["index"]])
    elif node.is_op and all(item.type.is_named for item in node.inputs):
        _show_shapes(node, shape_inference.result_shapes(node))


def _show_shapes(node: Node, shapes: Sequence[Shape | None] | None) -> None:
    if shapes is None:
        return
    remaining = iter(shapes)

    def filled(kind: Type) -> Type:
        if kind.fields is not None:
            return Type(fields=tuple(map(filled, kind.fields)))
        shape = next(remaining, None)
        return kind if shape is None or not _is_usable(shape) else type_of(shape, kind.dtype)

    show(node, filled(node.type))


def _is_usable(shape: Sequence[Dim]) -> bool:
    return all(dim >= 0 if isinstance(dim, int) else formulas.is_tractable(dim) for dim in shape)


class Inference:
    """Infers the extents of one function, whose graph it changes in place.

    `callees` has the graphs of the globals that are done. With an `agreement`, each input whose extents are not known
    to be those that its op needs gets a `reshape` or a `broadcast_to`, which checks them at run time.
    """

    def __init__(self, callees: Mapping[str, Graph], agreement: Agreement | None = None) -> None:
        self._callees, self._agreement = callees, agreement
        self._values = ShapeValues()
        #: The variables that the function can read from its parameters.
        self._readable: set[Symbolic] = set()
        #: The nodes to put before each node, and those to leave out.
        self._added: dict[Node, list[Node]] = {}
        self._dropped: set[Node] = set()
        self.has_added_ops = False

    def run(self, function: Any, graph: Graph) -> None:
        trampoline.run(self._function(Signature.of(of_function(function), graph, may_name=True), graph))

    def _function(self, signature: Signature | None, graph: Graph) -> Task:
        if signature is None:
            return
        for node, shape in signature.shapes.items():
            _show_shapes(node, [shape])
        if signature.hidden:
            self._values.define(graph.inputs[-1], list(signature.hidden))
            cast(RelayNative, graph.inputs[-1].native).carries = signature.hidden
        self._readable = signature.readable
        yield self._graph(graph, always_runs=True)
        if signature.hidden:
            show(graph.inputs[-1], Type())

    def _graph(self, graph: Graph, always_runs: bool) -> Task:
        for node in graph.nodes:
            if node.op in FREE or node.op == "input":
                continue
            if node.op == "function":
                signature = Signature.of(node.attrs, node.bodies[0], may_name=False)
                yield Inference(self._callees)._function(None if node.captures else signature, node.bodies[0])
            elif node.op == "call":
                yield self._call(node)
            elif node.op == "opaque":
                yield self._branches(node)
            elif node.has_effect or not (self._values.visit(node) or self._take_literals(node) or self._slice(node)):
                if self._agreement and node.is_op and all(item.type.is_named for item in node.inputs):
                    self._make_agree(node, self._agreement, always_runs)
                infer(node)
                self._absorb_known_sizes(node)
            if self._agreement and always_runs and node.op == "reshape":
                self._agreement.learn_from_reshape(node)
        for node in reversed(graph.nodes):
            if node in self._values and node not in self._dropped and node.op != "input":
                self._show_as_value(node)
        found = (item for node in graph.nodes for item in (*self._added.pop(node, ()), node))
        graph.nodes = [node for node in found if node not in self._dropped]
        for index, node in enumerate(graph.nodes):
            node.index = index

    def _branches(self, node: Node) -> Task:
        """Infers the bodies of an `If` or the like. The result has the extents on which they all agree."""
        for body in node.bodies:
            yield self._graph(body, always_runs=False)
        if node.bodies and not node.type.is_static:
            columns = zip(*(body.result.type.tensors() for body in node.bodies), strict=True)
            _show_shapes(
                node, [kinds[0].dims if kinds[0].is_named and len({*kinds}) == 1 else None for kinds in columns]
            )

    def _call(self, node: Node) -> Task:
        callee, *arguments = node.operands
        if callee.op == "global" and callee.attrs["name"] in self._callees:
            body = self._callees[callee.attrs["name"]]
        elif callee.origin.op == "function" and attr_keys.EXTENTS in callee.origin.attrs:
            body = callee.origin.bodies[0]
        elif callee.op == "function" and _has_one_call(callee) and callee.attrs.keys() & attr_keys.GROUPED:
            # One of TVM's passes made it, and left no record. Its variables are the caller's, so it cannot read them.
            body = callee.bodies[0]
            shapes = {own: item.dims for own, item in zip(body.inputs, arguments, strict=True) if _is_tensor(item)}
            yield Inference(self._callees)._function(Signature(shapes, (), set()), body)
        else:
            return
        values: dict[Symbolic, Dim] = {}
        if body.inputs and (hidden := cast(RelayNative, body.inputs[-1].native).carries):
            if (entries := self._readable_value(arguments[-1])) is None:
                return
            values.update(zip(hidden, entries, strict=True))
            self._set_operands(node, [*node.operands[:-1], literals.literal(entries, "int64")])
        typed = [(own, given) for own, given in zip(body.inputs, arguments, strict=True) if own.type.symbolic_dims]
        if node.type.is_static or not all(_is_tensor(item) for pair in typed for item in pair):
            return
        pairs = [pair for own, given in typed for pair in zip(own.dims, given.dims, strict=True)]
        values |= {own: given for own, given in pairs if isinstance(own, Symbolic) and formulas.is_variable(own)}
        if all(formulas.substituted(own, values) == given for own, given in pairs):
            _show_shapes(node, [_substituted(kind, values) for kind in body.result.type.tensors()])

    def _readable_value(self, node: Node) -> np.ndarray | None:
        value = self._values.of(node)
        return value if value is not None and self._can_read(value.flat) else None

    def _can_read(self, dims: Any) -> bool:
        return all(self._readable.issuperset(formulas.variables(dim)) for dim in dims)

    def _take_literals(self, node: Node) -> bool:
        """Shows an op that takes sizes as tensors as the op that has them as literals, if they are known."""
        if node.native_op not in literals.DYNAMIC_OPS or node.type.is_static:
            return False
        op, count = literals.DYNAMIC_OPS[node.native_op]
        data, values = node.operands[:count], [self._readable_value(item) for item in node.operands[count:]]
        found = literals.reading(node, data, [value for value in values if value is not None])
        if any(value is None for value in values) or found is None:
            return False
        entries, shape = found
        if not (_is_usable(shape) and self._can_read([*entries.flat, *shape])):
            return False
        dtype = node.dtype
        self._set_operands(node, [*data, literals.literal(entries, dtype if op == "arange" else "int64")])
        _rename(node, op)
        show(node, type_of(shape, dtype))
        return True

    def _slice(self, node: Node) -> bool:
        """Shows a `take` of a range as a slice, if the range is known to lie inside the tensor."""
        if node.op != "take" or node.attrs["axis"] is None or node.attrs["batch_dims"]:
            return False
        value, indices = node.operands
        if not (indices.origin.op == "arange" and indices.origin.has_computed_literal and value.type.is_named):
            return False
        cut = node.attrs["axis"] % len(value.shape), *indices.origin.operands[0].attrs["entries"]
        if (found := literals.sliced(value.dims, [cut])) is None or not _is_usable(found[1]):
            return False
        kind = type_of(found[1], node.dtype)
        self._set_operands(node, [value, literals.literal(found[0], "int64")])
        _rename(node, "strided_slice")
        show(node, kind)
        return True

    def _absorb_known_sizes(self, node: Node) -> None:
        """Shows as one op a dynamic op and the `reshape` after it, which only tells Relay the static extents."""
        if node.native_op != "reshape" or not node.type.is_named:
            return
        source = node.operands[0]
        is_alone = source.users == [node] and not source.is_output and source.block == node.block
        if is_alone and source.is_op and source.has_computed_literal and source.type == node.type:
            for operand in source.operands:
                operand.users.append(node)
            source.users, node.operands = [], source.operands
            self._release(source)
            _rename(node, source.op)
            show(node, source.type)

    def _show_as_value(self, node: Node) -> None:
        """Shows a tensor that follows from shapes, and is still read, as a constant or a `shape_to_tensor`."""
        if (entries := self._readable_value(node)) is None:
            return
        kind = node.type
        is_free = cast(RelayNative, node.native).variable is None and not any(user.bodies for user in node.users)
        if is_free and is_static(*entries.flat):
            self._set_operands(node, [])
            node.native = literals.constant(entries.astype(node.dtype))
            node.op, node.native_op = "constant", None
            vars(node).pop("attrs", None)
            return
        self._set_operands(node, [literals.literal(entries, node.dtype)])
        _rename(node, "shape_to_tensor")
        show(node, kind)

    def _make_agree(self, node: Node, agreement: Agreement, always_runs: bool) -> None:
        if not node.inputs:
            return
        reader = node.operands[0] if node.operands[0].type.fields is not None else node
        if reader is not node and (reader.op != "tuple" or reader.users != [node] or reader.is_output):
            return
        for demand in [demand for demand in demands(node) if len(set(demand.extents)) > 1]:
            common = agreement.common(demand, always_runs)
            if sum(isinstance(extent, int) for extent in set(demand.extents)) > 1:
                return
            for (position, axis), extent in zip(demand.places, demand.extents, strict=True):
                operands, shape = list(reader.operands), list(reader.operands[position].dims)
                shape[axis] = common
                if extent != common and _is_usable(shape) and self._can_read(shape):
                    op = "broadcast_to" if demand.may_broadcast else "reshape"
                    made = literals.shaped(op, operands[position], shape, node)
                    show(made, type_of(shape, operands[position].dtype))
                    for operand in made.operands:
                        operand.users.append(made)
                    self._added.setdefault(reader, []).append(made.operands[1])
                    operands[position] = made
                    self._set_operands(reader, operands, new=[made])
                    made.block = made.operands[1].block = reader.block
                    self.has_added_ops = True
        if reader is not node:
            infer(reader)

    def _set_operands(self, node: Node, operands: list[Node], new: Sequence[Node] = ()) -> None:
        """Gives a node other operands, of which the literals and those that are `new` are in no graph yet."""
        old, node.operands = node.operands, operands
        for operand in dict.fromkeys(operands):
            if operand not in old:
                operand.users.append(node)
                if operand.op == "literal" or operand in new:
                    operand.block = node.block
                    self._added.setdefault(node, []).append(operand)
        for operand in dict.fromkeys(old):
            if operand not in operands:
                operand.users.remove(node)
                self._release(operand)

    def _release(self, root: Node) -> None:
        """Drops a node that has lost its last reader, and whatever only it reads."""
        stack = [root]
        while stack:
            node = stack.pop()
            if not (node.users or node.is_output or node.has_effect or node.op == "input" or node in self._dropped):
                self._dropped.add(node)
                for source in dict.fromkeys(node.reads):
                    source.users.remove(node)
                    stack.append(source)


def _substituted(kind: Type, values: Mapping[Symbolic, Dim]) -> Shape | None:
    return tuple(formulas.substituted(dim, values) for dim in kind.dims) if kind.is_named else None


def _rename(node: Node, op: str) -> None:
    node.op = node.native_op = op
    vars(node).pop("attrs", None)


def _has_one_call(function: Node) -> bool:
    return len(function.users) == 1 and not (function.captures or function.is_output)


def _is_tensor(node: Node) -> bool:
    return node.type.fields is None and node.type.is_named

"""The view: a function as a read-only graph of nodes, the same for Relay and Relax.

Besides op calls (`nn.conv2d`, `add`, ...), a node's `op` is one of:

    input       a parameter, or a value that a nested graph captures
    constant    a tensor known at compile time
    literal     an operand that is not a tensor, such as the shape of a Relax `reshape`
    global      the name of another function of the module
    tuple, tuple_item
    function    an anonymous function; its graph is `bodies[0]`
    call        a call of `inputs[0]`, which is not an op
    opaque      control flow, references and the like; branches are `bodies`
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from relayx.graph.dim import Shape, Symbolic, unnamed

#: Nodes that cost nothing, so every function that reads one may have a copy of its own.
FREE = frozenset({"constant", "literal", "global"})


class DimText(str):
    """How `shape` shows a symbolic dim: as its name or formula. Compute with `dims` instead."""

    dim: Symbolic

    @staticmethod
    def of(dim: Symbolic) -> DimText:
        text = DimText(dim)
        text.dim = dim
        return text

    @property
    def expr(self) -> Any:
        """The dim in TIR."""
        return self.dim.expr

    @property
    def variables(self) -> tuple[Any, ...]:
        """The TIR variables in `expr`."""
        return self.dim.variables


@dataclass(frozen=True)
class Type:
    """A tensor's shape and dtype, or a tuple's fields. What is unknown is None."""

    #: Each extent is an int, a `DimText` or None.
    shape: tuple[Any, ...] | None = None
    dtype: str | None = None
    fields: tuple[Type, ...] | None = None

    @property
    def dims(self) -> Shape:
        """The shape to compute with. An extent that has no name is a new dim each time, which equals no other."""
        return self._dims if self.is_named else tuple(unnamed() if n is None else n for n in self._dims)

    @cached_property
    def _dims(self) -> tuple[Any, ...]:
        return tuple(n.dim if isinstance(n, DimText) else n for n in self.shape or ())

    @property
    def symbolic_dims(self) -> list[Symbolic]:
        """The dynamic extents that have a name or a formula, including those of a tuple's fields."""
        return [n.dim for kind in self.tensors() for n in kind.shape or () if isinstance(n, DimText)]

    @cached_property
    def is_static(self) -> bool:
        return self.has_only((int,))

    @cached_property
    def is_named(self) -> bool:
        """Whether every extent is a number, a name or a formula."""
        return self.has_only((int, DimText))

    def has_only(self, kinds: tuple[type, ...]) -> bool:
        """Returns whether every extent in `shape` is of one of these kinds."""
        if self.fields is not None:
            return all(item.has_only(kinds) for item in self.fields)
        return self.shape is not None and all(isinstance(extent, kinds) for extent in self.shape)

    def tensors(self) -> list[Type]:
        """Returns the types of the tensors in nested tuples, in order."""
        return [self] if self.fields is None else [leaf for item in self.fields for leaf in item.tensors()]


class Native(Protocol):
    """The IR object behind a node. Crossing into TVM is slow, so the view reads each property on first use."""

    expr: Any

    @property
    def reference(self) -> Any:
        """The variable that the expression is bound to, or else the expression."""

    @property
    def name(self) -> str:
        """The name of the bound variable, or a placeholder."""

    @property
    def exported(self) -> bool:
        """Whether the value is visible beyond its block."""

    def type(self) -> Type: ...
    def attrs(self, node: Node) -> dict[str, Any]: ...
    def source(self) -> str: ...
    def value(self) -> np.ndarray: ...
    def constant(self, array: np.ndarray) -> Node:
        """Returns a new constant of this dialect, which is in no graph yet."""

    def copied_axes(self, node: Node) -> set[int]:
        """Returns the axes at which a reshape keeps its input's extent, where only its attributes say so."""

    def misleading_layout(self, node: Node) -> str | None:
        """Returns a reason if the op does not read its tensors as its layout attributes say."""


@dataclass(eq=False, repr=False)
class Node:
    """One value of a graph: an op call, an input, a constant or the like."""

    op: str
    native: Native
    #: The operands as the IR has them, literals included.
    operands: list[Node] = field(default_factory=list)
    #: The op's name in the IR. None unless the node is an op call.
    native_op: str | None = None
    bodies: list[Graph] = field(default_factory=list)
    #: What the bodies read from this graph.
    captures: list[Node] = field(default_factory=list)
    users: list[Node] = field(default_factory=list)
    #: Position in `Graph.nodes`.
    index: int = 0
    #: Nodes move only among those of the same block. A side effect has a block to itself.
    block: int = 0
    has_effect: bool = False
    is_output: bool = False
    #: For a captured value, the node that computes it in an enclosing graph.
    outer: Node | None = None

    @property
    def origin(self) -> Node:
        """The node that computes this value, which for a captured value is in an enclosing graph."""
        return self.outer or self

    @property
    def is_op(self) -> bool:
        return self.native_op is not None

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def inputs(self) -> list[Node]:
        """The operands that are values. Literals are in `attrs`."""
        return [operand for operand in self.operands if operand.op != "literal"]

    @property
    def has_computed_literal(self) -> bool:
        """Whether the last operand is a literal that the IR computes with further ops, as Relay does dynamic sizes."""
        return bool(self.operands) and self.operands[-1].op == "literal" and "entries" in self.operands[-1].attrs

    @property
    def reads(self) -> list[Node]:
        """The operands, and the values that the bodies capture."""
        return self.operands + self.captures

    @cached_property
    def type(self) -> Type:
        return self.native.type()

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.type.shape or ()

    @property
    def dims(self) -> Shape:
        return self.type.dims

    @property
    def dtype(self) -> str:
        return self.type.dtype or ""

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        """The op's attributes as plain Python values, under the same names for both generations."""
        return self.native.attrs(self)

    @cached_property
    def source(self) -> str:
        """The layer of the source model that this node came from, or an empty string."""
        return self.native.source()

    @property
    def value(self) -> np.ndarray:
        """A copy of a constant's data."""
        return self.native.value()

    def __repr__(self) -> str:
        return f"<{self.op} #{self.index}>"


@dataclass(eq=False, repr=False)
class Graph:
    """A function body or a branch. `nodes` is in order of execution."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    result: Node = field(init=False)

    @property
    def outputs(self) -> list[Node]:
        return self.result.operands if self.result.op == "tuple" else [self.result]

    def walk(self) -> Iterator[Node]:
        """Yields every node, each followed by the nodes of its bodies."""
        stack = [iter(self.nodes)]
        while stack:
            node = next(stack[-1], None)
            if node is None:
                stack.pop()
            else:
                yield node
                stack.extend(iter(body.nodes) for body in reversed(node.bodies))

    def calls(self) -> list[Node]:
        """Returns the op calls in order of execution. Those of a nested function are listed at each call of it."""
        calls = []
        stack = [iter(self.nodes)]
        while stack:
            node = next(stack[-1], None)
            if node is None:
                stack.pop()
            elif node.is_op:
                calls.append(node)
            elif node.op == "call" and node.operands[0].op == "function":
                stack.append(iter(node.operands[0].bodies[0].nodes))
            elif node.op != "function" or any(user.op != "call" or user.operands[0] is not node for user in node.users):
                stack += [iter(body.nodes) for body in reversed(node.bodies)]
        return calls

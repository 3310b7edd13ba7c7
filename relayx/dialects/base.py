"""The protocol that a dialect implements. Native IR objects are `Any`, since only one generation is installed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from relayx.dialects.kernels import Kernel
from relayx.graph.edits import Maker
from relayx.graph.pattern_ir import Match, NativeOnly, PatternNode
from relayx.graph.view import Graph, Node
from relayx.target.vm.base import Executable, Library

#: The name, the `DFPattern` and the check of one entry of a stock pattern table.
StockPattern = tuple[str, Any, Callable[[Match], str | None] | None]


class Body(Protocol):
    """A function body or a branch under construction."""

    def enter(self, node: Node) -> None:
        """Moves the insertion point to the block in which `node` stood."""

    def bind(self, expr: Any, node: Node, *, exported: bool, is_moved: bool) -> Any:
        """Binds `expr` as the new value of `node`.

        An exported value is read beyond its block. A moved one comes from another function, so it needs a new variable.
        """

    def temporary(self, expr: Any, *, exported: bool = False) -> Any:
        """Bind an expression that stands for no node."""

    def finish(self, result: Any) -> Any: ...


class Extents(Protocol):
    """Where a function under construction finds the values of its symbolic extents."""

    def declare(self, value: Any, node: Node) -> None:
        """Notes a parameter, and the node that it stands for."""

    def declare_missing(self, nodes: Sequence[Node], outer: Any, is_for_kernel: bool) -> list[tuple[Any, Any]]:
        """Returns a parameter and an argument for the variables that the nodes need and no parameter's shape has.

        `outer` is the caller's `Extents`. A kernel needs the variables of types, as well as those of literals.
        """

    def recorded(self, function: Any) -> Any:
        """Returns the finished function with what its types cannot say of its parameters' extents."""

    def literal(self, node: Node) -> Any: ...


class Builder(Protocol):
    """Constructors of the native IR."""

    def maker(self) -> Maker: ...
    def body(self) -> Body: ...
    def extents(self) -> Extents: ...
    def copy(self, node: Node, operands: Sequence[Any], bodies: Sequence[Any]) -> Any:
        """Returns the node's expression with other operands and bodies. Its op, attributes and span are kept."""

    def native_type(self, node: Node) -> Any: ...
    def parameter(self, name: str, native_type: Any) -> Any: ...
    def function(self, params: Sequence[Any], body: Any, attrs: Mapping[str, Any], result_type: Any = None) -> Any: ...
    def rebuild(self, function: Any, params: Sequence[Any], body: Any) -> Any: ...
    def close(self, function: Any) -> Any:
        """Make a function fit to be a global."""

    def hidden_arguments(self, params: Sequence[Any], body: Any) -> list[tuple[Any, Any]]:
        """Returns a parameter and an argument for what a body captures other than nodes: symbolic extents."""

    def call(self, callee: Any, arguments: Sequence[Any], like: Node | None = None) -> Any: ...
    def tuple(self, fields: Sequence[Any]) -> Any: ...
    def item(self, value: Any, index: int) -> Any: ...
    def constant(self, array: np.ndarray) -> Any: ...


@dataclass(frozen=True)
class HostCall:
    """One of TVM's own kernels, as a native program calls it."""

    #: It is equal for the calls that share their code.
    key: Hashable
    #: Names the op in errors.
    title: str
    #: Returns the `PrimFunc`, which takes the call's operands and then its results.
    function: Callable[[], Any]
    #: Whether TVM has already lowered it to loops over flat buffers.
    is_flat: bool
    #: How many of the node's operands are no arguments, but name the callee.
    skipped: int = 1


class Lowering(Protocol):
    """A module in which all that is left on the host is a call of TIR, or arithmetic on shapes."""

    graphs: Mapping[str, Graph]

    def host_call(self, node: Node, title: str) -> HostCall | None:
        """Returns the kernel that a node calls on its other operands, if it calls one of TVM's."""

    def declared(self, node: Node) -> list[Any] | None:
        """Returns the TIR expressions in the type of a node that is a shape or a scalar."""

    def written(self, node: Node) -> list[Any] | None:
        """Returns the TIR expressions that a node consists of, if it is a shape or a scalar."""

    def reads_extent(self, node: Node) -> bool:
        """Returns whether a node makes a shape, or zeros of that shape, from the values of its last operand."""

    def defines_extents(self, node: Node) -> bool:
        """Returns whether an opaque node only names the extents of its value."""


class Dialect(Protocol):
    """Everything that relayx does to one IR. The packages `relay` and `relax` implement it."""

    NAME: str
    #: Whether stock builds take a global that holds anonymous functions.
    NESTS: bool
    #: Whether the types of the IR hold symbolic extents. Otherwise the view works them out.
    HAS_SYMBOLIC_TYPES: bool

    def builder(self) -> Builder: ...
    def as_module(self, expr: Any) -> Any:
        """Returns a module whose `main` is the function, or computes the expression from its free variables."""

    def typed(self, mod: Any) -> Any:
        """Returns the module with types inferred. Raises `Error` if it is ill-typed."""

    def read(self, function: Any) -> Graph: ...
    def read_module(self, mod: Any) -> dict[str, Graph]:
        """Returns the graph of each function of this IR, by name."""

    def read_structure(self, mod: Any) -> dict[str, Graph]:
        """Returns the graphs without working out their extents, for a quicker look at functions and calls."""

    def read_typed(self, mod: Any, wanted: Callable[[Graph], Iterable[Node]]) -> tuple[Any, dict[str, Graph]]:
        """Returns the module and its graphs, with types at least on the nodes wanted.

        Raises `Error` as `typed` does.
        """

    def outline_annotated(self, mod: Any) -> Any:
        """Returns the typed module with a global for each region between `compiler_begin` and `compiler_end`."""

    def read_agreeing(self, mod: Any) -> tuple[Any, dict[str, Graph]]:
        """Returns the typed module and its graphs, with ops that check or broadcast the extents which may differ."""

    def only_defines_extents(self, node: Node) -> bool:
        """Returns whether a node moves no data, and is there only to name or to check symbolic extents."""

    def new_global(self, name: str, function: Any) -> Any: ...
    def as_main(self, function: Any) -> Any: ...
    def op_names(self) -> list[str]: ...
    def translate(self, pattern: Any) -> PatternNode:
        """Translates a `DFPattern` into relayx's pattern IR."""

    def stock_patterns(self, table: Any) -> list[StockPattern]: ...
    def stock_ops(self, name: str) -> dict[str, NativeOnly]:
        """Returns the single ops that TVM has registered for the back end of this name, each with its check."""

    def has_generator(self, name: str) -> bool:
        """Returns whether TVM has an external code generator of this name."""

    def dispatch(
        self,
        mod: Any,
        kernels: Mapping[str, Kernel],
        external: Mapping[str, str],
        cpu: Any,
        offloaded: Mapping[str, Any] | None = None,
    ) -> Any:
        """Put `kernels` in place, give the `external` functions to TVM's generators, and lower the rest for `cpu`.

        `offloaded` has the target of each region that runs on another device.
        """

    def lowered(self, mod: Any, graphs: Mapping[str, Graph], kernels: Mapping[str, Kernel], cpu: Any) -> Lowering:
        """Lowers the ops outside the regions of `kernels`, for a native program."""

    def link(self, mod: Any, cpu: Any) -> Executable: ...
    def export(self, mod: Any, cpu: Any, linked: Executable) -> Library:
        """Returns `linked` as a shared library. `mod` is the module that was linked, needed only if it uses a GPU."""

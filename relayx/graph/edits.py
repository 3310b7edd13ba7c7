"""Decisions about a graph, as plain data. A dialect applies them to the native IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relayx.graph.view import Graph, Node


@dataclass(eq=False)
class Group:
    """Nodes of one graph that become an anonymous function and one call of it."""

    nodes: list[Node]
    attrs: Mapping[str, Any]
    #: Values to pass first, in this order. A constant that is not listed is embedded.
    arguments: Sequence[Node] = ()
    inner: list[Group] = field(default_factory=list)


@dataclass
class Edits:
    groups: Mapping[Graph, list[Group]] = field(default_factory=dict)
    #: Anonymous functions to turn into globals.
    lifts: frozenset[Node] = frozenset()
    #: Receives a lifted node and its closed function; returns the global to call. With None for the
    #: function, only reserves the global, which a recursive function needs beforehand.
    define: Callable[[Node, Any], Any] = lambda node, function: None
    #: Calls to replace by the callee's graph, which has no control flow.
    inlines: Mapping[Node, Graph] = field(default_factory=dict)
    #: Nodes to leave out, each with what stands for it: an earlier node, a native expression, or None if unused.
    replaced: Mapping[Node, Any] = field(default_factory=dict)
    #: What to put in the place of a global's name.
    renamed: Mapping[str, Any] = field(default_factory=dict)
    #: Constants to append to the arguments of each call of a global.
    appended: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)


@dataclass(frozen=True)
class Refusal:
    """Why a node stayed on the host, from the back end that came nearest to taking it."""

    function: str
    op: str
    #: The node's layer in the source model, if it has one.
    source: str
    backend: str
    #: The pattern, or None if the back end was asked for the op alone.
    pattern: str | None
    #: One of "op", "pattern", "dtype", "shape", "overlap", "size", "check" and "light".
    cause: str
    detail: str

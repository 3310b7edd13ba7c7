"""Build with copies of back ends whose code generators are watched."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from relayx.backends import registry
from relayx.backends.contract import Backend, Subgraph

_T = TypeVar("_T")


def build_with(
    build: Callable[[Any, Sequence[Backend]], _T],
    mod: Any,
    backends: Sequence[Backend],
    generate: Callable[[Backend, Subgraph], Any],
) -> _T:
    """`generate` is called in place of each `codegen`. `Partition` must not remember the copies."""
    copies = [copy.copy(backend) for backend in backends]
    for backend, other in zip(backends, copies, strict=True):
        if backend.codegen is not None:
            other.codegen = partial(generate, backend)
    remembered = [registry.find(backend.name) for backend in backends]
    try:
        return build(mod, copies)
    finally:
        registry.remember(remembered)

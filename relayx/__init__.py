"""Partition a model by patterns, lift the parts into named functions, and dispatch each to its code generator."""

from typing import TYPE_CHECKING, NoReturn

from relayx import errors as _errors
from relayx.errors import Error

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "Error",
    "Model",
    "Pattern",
    "Program",
    "backend_from_patterns",
    "compile",
    "cpu_backend",
    "extract",
    "isolate",
    "load",
    "patterns",
    "refusals",
    "regions",
    "rewrites",
    "rule",
    "split",
    "transform",
]

_missing = _errors.tvm_problem()

if TYPE_CHECKING or _missing is None:
    from relayx import dialects as _dialects
    from relayx import patterns, transform
    from relayx.backends.contract import Backend, Pattern, Program
    from relayx.backends.cpu import cpu_backend
    from relayx.frontends import load
    from relayx.model import Model, compile
    from relayx.passes.extraction import extract
    from relayx.passes.inspection import isolate, regions
    from relayx.passes.partitioning import backend_from_patterns, refusals
    from relayx.passes.rewrites import rewrites
    from relayx.passes.splitting import split
    from relayx.rules.contract import rule

    _dialects.installed()
else:

    def __getattr__(name: str) -> NoReturn:
        """Without TVM the package still imports, so that `Error` can be caught and the command can explain."""
        if name in __all__:
            raise Error(_missing)
        raise AttributeError(f"module 'relayx' has no attribute {name!r}")

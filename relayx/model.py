"""Compile a model in one call, then run, save and load it."""

from __future__ import annotations

import json
import os
import re
import threading
from functools import cache, partial
from typing import Any

import numpy as np
import tvm

from relayx import archive, calling, compat, dialects, frontends, signature, targets, threads, transform, weights
from relayx.backends import registry
from relayx.backends.registry import Backends
from relayx.dialects.attributes import of_function
from relayx.dialects.base import Executable
from relayx.dialects.kernels import symbol_of
from relayx.errors import Error, summary
from relayx.graph import marks
from relayx.signature import Port


class Model:
    """A compiled model. `compile` and `Model.load` make one. Several threads may call it; they take turns."""

    def __init__(self, contents: archive.Contents, module: Any = None, unsavable: str | None = None) -> None:
        self._contents = contents
        self._manifest = contents.manifest
        self._module = module
        self._unsavable = unsavable
        self._lock = threading.Lock()
        self._caller: calling.Caller | None = None

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The `name`, `shape` and `dtype` of each input, in order."""
        return tuple(self._manifest.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(self._manifest.outputs)

    @property
    def module(self) -> Any:
        """The partitioned `IRModule`."""
        if self._module is None:
            raise Error("a saved model holds machine code, not its IRModule; use the Model that compile returned")
        return self._module

    def __call__(self, /, *arrays: Any, **named: Any) -> np.ndarray | tuple[np.ndarray, ...]:
        """Run on NumPy arrays or DLPack tensors. Returns a new array, or a flat tuple if there are several."""
        bound = signature.bind(self._manifest.inputs, arrays, named)
        with self._lock:
            results = threads.run(self._run, bound)
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        try:
            self._caller = self._caller or self._new_caller()
            return self._caller(arrays)
        except Error:
            raise
        except Exception as error:
            raise Error(f"the model failed on these inputs: {summary(error)}") from error

    def _new_caller(self) -> calling.Caller:
        manifest, contents = self._manifest, self._contents
        archive.check_runnable(manifest, "this model")
        if manifest.shortcut is None:
            return calling.through_machine(contents.executable, contents.weights)
        return calling.direct(
            contents.executable, manifest.shortcut, manifest.inputs, contents.weights, manifest.outputs
        )

    def source(self, name: str) -> str:
        """The generated code of a region, as LLVM IR or as the C that its back end wrote."""
        sources = self._contents.sources()
        if name not in sources:
            raise Error(f"no back end generated code for {name!r}; those with code are: {', '.join(sources) or 'none'}")
        return sources[name]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one file. If that fails, what was at `path` stays as it was."""
        if self._unsavable:
            raise Error(self._unsavable)
        with self._lock:
            archive.write(path, self._contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        """Open a saved model. It holds machine code, so open only files that you would run as a program."""
        return cls(archive.read(path))


def compile(source: Any, inputs: Any = None, *, target: Any = None, backends: Backends | None = None) -> Model:
    """Load, simplify, partition, extract, dispatch and build a model.

    Args:
        source: What `load` takes, including an `IRModule` at any stage.
        inputs: As for `load`. On Relay, fix every dynamic dimension here to get the tuned kernels.
        target: By default, this CPU with all its features.
        backends: `Backend` objects or names, in order of preference. By default, "cpu".
    """
    resolved = targets.resolve(target)
    chosen = None if backends is None else registry.resolve(backends)
    partition = transform.Partition("cpu" if chosen is None else chosen)
    threads.prepare()
    mod = frontends.load(source, inputs)
    if "main" not in mod:
        raise Error("the module has no function named 'main'; name its entry so, or use relayx.isolate")
    dialect = dialects.of(mod)
    mod = dialect.typed(mod)
    ports = signature.of(mod)
    try:
        mod = tvm.transform.Sequential([transform.Simplify(), partition, transform.ExtractFunctions()])(mod)
        dispatched = transform.Dispatch(resolved, backends=chosen)(mod)
        dispatched, arrays = weights.hoist(dispatched)
        executable = dialect.link(dispatched, resolved)
    except Error:
        raise
    except Exception as error:
        raise Error(f"TVM could not build the model: {summary(error)}") from error
    kernels = _kernels(dispatched)
    all_targets = [resolved, *(json.loads(attrs[marks.TARGET]) for attrs in kernels.values())]
    features = sorted(frozenset().union(*map(targets.features, all_targets)))
    architecture, shortcut = targets.architecture(resolved), calling.find_shortcut(dispatched)
    manifest = archive.Manifest(dialect.NAME, tvm.__version__, architecture, features, *ports, shortcut)
    c_sources = {name: attrs.get(marks.C_SOURCE) for name, attrs in kernels.items()}
    library, sources = partial(archive.export, executable), cache(partial(_sources, executable, c_sources))
    return Model(archive.Contents(manifest, executable, arrays, library, sources), mod, _unsavable(kernels))


def _kernels(dispatched: Any) -> dict[str, dict[str, Any]]:
    """The attributes of each function that a back end generated code for."""
    graphs = dialects.of(dispatched).read_module(dispatched)
    found = [of_function(dispatched[name]) for name in graphs]
    found += [dict(node.attrs) for graph in graphs.values() for node in graph.walk() if node.op == "function"]
    return {attrs[marks.NAME]: attrs for attrs in found if marks.NAME in attrs}


def _sources(executable: Executable, c_sources: dict[str, str | None]) -> dict[str, str]:
    texts = [compat.source_of(item, "ll") for item in executable.libraries() if compat.kind_of(item) == "llvm"]
    sources = {}
    for name, c_source in c_sources.items():
        definition = re.compile(rf"^define .*{re.escape(symbol_of(name))}\(", re.MULTILINE)
        sources[name] = c_source or next((text for text in texts if definition.search(text)), "")
    return sources


def _unsavable(kernels: dict[str, dict[str, Any]]) -> str | None:
    for name, attrs in kernels.items():
        if marks.PYTHON in attrs:
            return (
                f"the model cannot be saved: back end {attrs[marks.BACKEND]!r} runs the region {name!r} as a "
                "Python callable; have its codegen return TIR or C source"
            )
    return None

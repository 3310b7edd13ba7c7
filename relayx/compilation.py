"""The whole pipeline in one call."""

import importlib
import json
import re
from functools import cache, partial
from typing import Any

import tvm

from relayx import archive, calling, compat, dialects, frontends, signature, targets, threads, transform, weights
from relayx.backends import registry
from relayx.backends.registry import Backends
from relayx.dialects.attributes import of_function
from relayx.dialects.base import Executable
from relayx.dialects.kernels import symbol_of
from relayx.errors import Error, summary
from relayx.graph import marks
from relayx.model import Model, Origin
from relayx.passes.inspection import regions


def compile(
    source: Any,
    inputs: Any = None,
    *,
    target: Any = None,
    backends: Backends | None = None,
    precision: str = "float32",
    placement: Any = None,
) -> Model:
    """Load, simplify, partition, extract, dispatch and build a model.

    Args:
        source: What `load` takes, including an `IRModule` at any stage.
        inputs: As for `load`. On Relay, fix every dynamic dimension here to get the tuned kernels.
        target: By default, this CPU with all its features.
        backends: `Backend` objects or names, in order of preference. By default, "cpu".
        precision: "bfloat16" lets matmuls and convolutions round their operands to that.
        placement: "measure", or a `Measure`, gives each part to the back end that runs it fastest.
    """
    resolved = targets.resolve(target)
    targets.check_precision(precision, resolved)
    chosen = None if backends is None else registry.resolve(backends)
    candidates = registry.resolve("cpu") if chosen is None else chosen
    partition = transform.Partition(candidates)

    def build(mod: Any, others: Backends) -> Model:
        return compile(mod, target=resolved, backends=others, precision=precision)

    threads.prepare()
    mod = frontends.load(source, inputs)
    if "main" not in mod:
        raise Error("the module has no function named 'main'; name its entry so, or use relayx.isolate")
    dialect = dialects.of(mod)
    mod = dialect.typed(mod)
    ports = signature.of(mod)
    try:
        if placement is None:
            mod = tvm.transform.Sequential([transform.Simplify(), partition])(mod)
        else:
            mod = tvm.transform.Sequential([transform.Simplify()])(mod)
            registry.remember(candidates)
            place = importlib.import_module("relayx.placement").partition
            mod = place(mod, candidates, placement, build, resolved, precision)
        mod = tvm.transform.Sequential([transform.ExtractFunctions()])(mod)
        dispatched = transform.Dispatch(resolved, backends=chosen, precision=precision)(mod)
        dispatched, arrays = weights.hoist(dispatched)
        executable = dialect.link(dispatched, resolved)
    except Error:
        raise
    except Exception as error:
        raise Error(f"TVM could not build the model: {summary(error)}") from error
    kernels = _kernels(dispatched)
    names = [*(region.backend for region in regions(mod)), *(attrs[marks.BACKEND] for attrs in kernels.values())]
    used = [registry.find(name, candidates) for name in dict.fromkeys(names) if name]
    all_targets = [resolved, *(json.loads(attrs[marks.TARGET]) for attrs in kernels.values())]
    features = sorted(frozenset().union(*map(targets.features, all_targets)))
    architecture, shortcut = targets.architecture(resolved), calling.find_shortcut(dispatched)
    runtimes = [backend.name for backend in used if backend.runtime]
    manifest = archive.Manifest(dialect.NAME, tvm.__version__, architecture, features, *ports, shortcut, runtimes)
    c_sources = {name: attrs.get(marks.C_SOURCE) for name, attrs in kernels.items()}
    library, sources = partial(archive.export, executable), cache(partial(_sources, executable, c_sources))
    contents = archive.Contents(manifest, executable, arrays, library, sources)
    return Model(contents, Origin(mod, used, build, _unsavable(kernels)))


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

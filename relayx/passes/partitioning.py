"""Group the ops that back ends claim into anonymous functions."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from relayx import dialects
from relayx.backends import registry
from relayx.backends.contract import Backend, Pattern
from relayx.dialects import modules
from relayx.dialects.attributes import of_function
from relayx.dialects.base import Dialect
from relayx.dialects.rewriting import Rewriter
from relayx.errors import Error
from relayx.graph import attr_keys
from relayx.graph.edits import Edits
from relayx.graph.layers import NAMES as LAYER_NAMES
from relayx.graph.ops import checked_name, known_names
from relayx.graph.pattern_ir import Apply, NativeOnly, PatternNode
from relayx.graph.view import DimText, Graph
from relayx.partition.claiming import Claimant, Claims
from relayx.partition.planning import claim, plan
from relayx.passes import decomposing, layouts, quantized_layers, region_views, stock_composites, stock_regions
from relayx.passes.drafts import Graphs, open_parts
from relayx.passes.refusing import History, recorded


def partition(mod: Any, backends: Sequence[Backend], history: History | None = None) -> Any:
    history = history or History()
    claimants = [claimant(backend, dialects.of(mod)) for backend in backends]
    mod, graphs = read_for(with_preference(mod, backends), backends)
    mod, graphs = prepared(*stock_regions.for_backends(mod, graphs, backends), claimants, history)
    mod, graphs, adopted = stock_composites.claimed(mod, graphs, claimants)
    claimants = decomposing.kept_out_of_layers(mod, graphs, claimants)
    return grouped(mod, graphs, lambda graph: claim(graph, claimants, adopted=adopted), history)


def read_for(mod: Any, backends: Sequence[Backend]) -> tuple[Any, Graphs]:
    """Returns the typed module and its graphs, with all the extents that can be proved if a back end can use them."""
    dialect, is_wanted = dialects.of(mod), any(backend.symbolic_shapes for backend in backends)
    return dialect.read_agreeing(mod) if is_wanted else dialect.read_typed(mod, Graph.walk)


def with_preference(mod: Any, backends: Sequence[Backend]) -> Any:
    """Returns the module with a record of its back ends, if a code generator that declines would have a successor."""
    if len(backends) < 2 or not any(backend.codegen for backend in backends):
        return mod
    names = [*json.loads(of_function(mod).get(attr_keys.PREFERENCE, "[]")), *(backend.name for backend in backends)]
    return mod.with_attr(attr_keys.PREFERENCE, json.dumps([*dict.fromkeys(names)]))


def prepared(mod: Any, graphs: Graphs, backends: Sequence[Claimant], history: History) -> tuple[Any, Graphs]:
    """Returns the typed module and its graphs, with the layouts and the layers that the back ends are to be offered."""
    if any(backend.layout or backend.check for backend in backends):
        mod, graphs = layouts.for_backends(*quantized_layers.prepared(mod, graphs, backends), backends, history)
    result, parts = decomposing.for_backends(mod, graphs, backends)
    if parts is graphs:
        return result, parts
    if checking := max((count for count, backend in enumerate(backends, start=1) if backend.check), default=0):
        # A layer that a check refuses is in parts by now, and so will not be refused again.
        history.pass_on([(name, claim(graph, backends[:checking])) for name, _, graph in open_parts(mod, graphs)])
    # A back end may take the parts of a layer that it did not take whole.
    return layouts.for_backends(result, parts, backends, history, across=True)


def grouped(mod: Any, graphs: Graphs, claims_on: Callable[[Graph], Claims], history: History) -> Any:
    """Returns the module with the claims on each of its open graphs merged into regions."""
    builder = dialects.of(mod).builder()
    claims: dict[str, dict[Graph, Claims]] = {}
    for name, _, graph in open_parts(mod, graphs):
        claims.setdefault(name, {})[graph] = claims_on(graph)
    functions = {
        name: Rewriter(builder, Edits(groups)).function(mod[name], graphs[name])
        for name, parts in claims.items()
        if (groups := plan(parts))
    }
    last = [(name, found) for name, parts in claims.items() for found in parts.values()]
    return recorded(modules.updated(mod, functions), last, history)


class _Table(Backend):
    """A back end that was written for stock TVM."""


def backend_from_patterns(name: str, table: Iterable[Any], **options: Any) -> Backend:
    """Returns a `Backend` from a Relay pattern table or a list of Relax `FusionPattern`s. `options` go to `Backend`.

    On Relay it also takes the single ops that are registered as `target.NAME`, with their checks.
    """
    try:
        entries = dialects.installed().stock_patterns(table)
    except (TypeError, ValueError, AttributeError) as error:
        raise Error(f"back end {name!r}: that is no pattern table of this TVM ({error})") from None
    backend = _Table(name, patterns=[Pattern(*entry) for entry in entries], **options)
    backend.ops = dialects.installed().stock_ops(name) | backend.ops
    return backend


def claimant(backend: Backend, dialect: Dialect) -> Claimant:
    patterns = []
    names = list(backend.ops)
    for item in backend.patterns:
        pattern = item.pattern if isinstance(item.pattern, PatternNode) else dialect.translate(item.pattern)
        patterns.append((item.name, pattern, item.check))
        names += [part.name for part in pattern.walk() if isinstance(part, Apply) and pattern is item.pattern]
    known = known_names(dialect.op_names()) | LAYER_NAMES | {"tuple", "tuple_item"}
    spelt = {name: checked_name(name, known, f"back end {backend.name!r}") for name in names}
    # TVM's code generators know only TVM's ops.
    is_external = backend.codegen is None and dialect.has_generator(backend.name)
    return Claimant(
        backend.name,
        patterns,
        {spelt[name]: NativeOnly(check) if is_external else check for name, check in backend.ops.items()},
        backend.dtypes,
        extents=None if backend.codegen is None else (int, DimText) if backend.symbolic_shapes else (int,),
        embed_constants=backend.constants == "embed",
        merge=backend.merge,
        max_ops=backend.max_ops,
        heavy_only=backend.heavy_only,
        is_built_in=registry.is_built_in(backend),
        is_table=isinstance(backend, _Table),
        layout=backend.layout,
        check=partial(region_views.judge, backend) if backend.check else None,
    )

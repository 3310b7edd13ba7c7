"""Hand each named function to its back end's code generator."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from relayx import dialects
from relayx.backends import registry
from relayx.backends.contract import Backend, Subgraph
from relayx.dialects import devices, modules
from relayx.dialects.attributes import of_function
from relayx.dialects.kernels import Kernel
from relayx.dialects.ordering import through_tuples
from relayx.errors import Error, Unsupported
from relayx.graph import attr_keys
from relayx.graph.ops import spellings
from relayx.graph.pattern_ir import Match, with_scale
from relayx.graph.view import Graph, Node
from relayx.partition.claiming import Claim, Claimant, Claims
from relayx.partition.matching import Matcher
from relayx.partition.naming import composite_name
from relayx.passes import composites, declining, region_views, rounding, stock_regions
from relayx.passes.arguments import call_sites, propagate_constants
from relayx.passes.extraction import extract, is_extracted
from relayx.passes.generation import generate
from relayx.passes.inspection import Region, regions_in
from relayx.passes.options import Options
from relayx.passes.partitioning import claimant
from relayx.target import targets
from relayx.target.devices import HOST

_ALREADY_DISPATCHED = (attr_keys.DISPATCHED, "Compiler", "Codegen", "Extern")


@dataclass(frozen=True)
class DispatchPlan:
    """The code generator and the device of each region of a module."""

    module: Any
    #: Those for our code generators.
    jobs: list[tuple[Region, Backend, Subgraph]]
    #: The name of TVM's external generator, for those that go to one.
    external: dict[str, str]
    #: The target of each that runs on another device than the host.
    offloaded: dict[str, Any]


@dataclass(frozen=True)
class Generated:
    """A module and the code of its regions, of which nothing is compiled yet."""

    module: Any
    kernels: dict[str, Kernel]
    #: As in `DispatchPlan`.
    external: dict[str, str]
    offloaded: dict[str, Any]
    #: The target of the host.
    cpu: Any

    def dispatched(self) -> Any:
        """Returns the module for TVM's own builds."""
        if devices.Plan.of(self.module).targets:
            return self.module
        return dialects.of(self.module).dispatch(self.module, self.kernels, self.external, self.cpu, self.offloaded)


def dispatch(mod: Any, options: Options, on_decline: Callable[[Any], None] = lambda mod: None) -> Any:
    """Returns the module with its code generated. `on_decline` is given it as it is partitioned after each decline."""
    return generate_code(mod, options, on_decline).dispatched()


def generate_code(mod: Any, options: Options, on_decline: Callable[[Any], None] = lambda mod: None) -> Generated:
    """Does the part of `dispatch` that TVM's builds and a native program have in common."""
    cpu = targets.host(options.target)
    if devices.Plan.of(mod).targets:
        return Generated(mod, {}, {}, {}, cpu)
    plan, kernels = _generated(mod, options, on_decline)
    mod, functions = plan.module, {}
    for region, backend, _ in plan.jobs:
        functions[region.name] = mod[region.name].with_attr(_kernel_attrs(region, backend, kernels[region.name]))
    mod = rounding.made_explicit(modules.updated(mod, functions), plan.external)
    return Generated(mod, kernels, plan.external, plan.offloaded, cpu)


def _generated(mod: Any, options: Options, on_decline: Callable[[Any], None]) -> tuple[DispatchPlan, dict[str, Kernel]]:
    """Runs each region's code generator once, until none is declined.

    Each round hands on what one back end has declined, the most preferred first. That back end is offered no more.
    """
    kernels: dict[str, Kernel] = {}
    declined: dict[str, dict[str, str]] = {}
    retired: set[str] = set()
    while True:
        plan = prepare(mod, options)
        for region, backend, subgraph in plan.jobs:
            if region.name not in kernels and region.name not in declined.get(backend.name, ()):
                registry.start(backend)
                try:
                    kernels[region.name] = generate(backend, subgraph)
                except Unsupported as refusal:
                    declined.setdefault(backend.name, {})[region.name] = str(refusal) or "its code generator declined"
        if not declined:
            return plan, kernels
        order = declining.preference(mod, options, [*retired, *declined])
        first = min(declined, key=order.index)
        retired.add(first)
        others = [options.owner(name) for name in order if name not in retired]
        mod = declining.reassigned(extract(mod), first, declined.pop(first), others)
        on_decline(mod)


def prepare(mod: Any, options: Options) -> DispatchPlan:
    dialect = dialects.of(mod)
    mod, graphs = _extracted(dialect.typed(mod), options)
    target_of = cache(lambda backend: targets.for_backend(backend.target, options.target))
    functions, external, owners = {}, {}, {}
    pending: list[tuple[Region, Backend | None]] = []
    for region in regions_in(mod, graphs):
        if any(key in of_function(mod[region.name]) for key in _ALREADY_DISPATCHED):
            continue
        backend = None if region.backend is None else options.owner(region.backend)
        if backend is not None and backend.codegen is None and dialect.has_generator(backend.name):
            functions[region.name], external[region.name] = region.function, backend.name
            owners[region.name] = backend
        else:
            functions[region.name] = composites.flatten(dialect, mod[region.name], graphs[region.name])
            pending.append((region, backend))
    if not all(function.same_as(mod[name]) for name, function in functions.items()):
        mod = dialect.typed(modules.updated(mod, functions))
        graphs = dialect.read_module(mod)

    calls = call_sites(graphs)
    claimant_of = cache(lambda backend: claimant(backend, dialect))
    candidates = [item for item in options.backends if item.codegen]
    functions, jobs = {}, []
    for region, backend in pending:
        name, graph = region.name, graphs[region.name]
        if backend is not None and backend.codegen is None:
            owners[name] = backend
            functions[name] = mod[name].with_attr(attr_keys.DISPATCHED, json.dumps(region.ops))
            continue
        varying = propagate_constants(graph, calls.get(name, []))
        if backend is not None:
            matches = _recorded_matches(name, mod[name], graph, claimant_of(backend))
        elif _is_self_contained(graph, calls.get(name)):
            offers = ((item, _covering_matches(graph, claimant_of(item))) for item in candidates)
            fitting = (offer for offer in offers if offer[1] and _passes_check(graph, *offer))
            backend, matches = next(fitting, (None, []))
        if backend is None:
            continue
        for parameter, native in varying.items():
            parameter.op, parameter.native = "input", native
        owners[name] = backend
        view = region_views.of_function(name, graph, matches, backend, target_of(backend), options.precision)
        jobs.append((region, backend, view))
    offloaded = {name: target_of(item) for name, item in owners.items() if targets.device(target_of(item)) != HOST}
    return DispatchPlan(modules.updated(mod, functions), jobs, external, offloaded)


def _extracted(mod: Any, options: Options) -> tuple[Any, dict[str, Graph]]:
    """Returns a typed module with each region a global that has an owner, and its graphs."""
    dialect = dialects.of(mod)
    result, graphs = mod, dialect.read_module(mod)
    if any(map(modules.is_annotated, graphs.values())) or not is_extracted(mod, graphs):
        result = extract(stock_regions.outlined(mod))
    result = stock_regions.resolved(result, options)
    return (mod, graphs) if result is mod else dialect.read_typed(result, Graph.walk)


def _kernel_attrs(region: Region, backend: Backend, kernel: Kernel) -> dict[str, str]:
    attrs = {
        attr_keys.NAME: region.name,
        attr_keys.BACKEND: backend.name,
        attr_keys.DISPATCHED: json.dumps(region.ops),
        attr_keys.TARGET: targets.to_text(kernel.target),
        attr_keys.C_SOURCE: kernel.c_source,
        attr_keys.C_LIBRARIES: json.dumps(kernel.c_build.libraries) if kernel.c_build.libraries else "",
        attr_keys.TEARDOWN: kernel.c_build.teardown,
        attr_keys.PYTHON: "yes" if kernel.calls_python else "",
    }
    return {key: value for key, value in attrs.items() if value}


def _is_self_contained(graph: Graph, calls: Sequence[Node | None] | None) -> bool:
    """Returns whether a function that `Partition` did not make fits a kernel's calling convention."""
    result = graph.result.type
    borders = [node.type for node in graph.inputs] + list(result.fields or [result])
    return (
        bool(calls)
        and None not in (calls or ())
        and all(kind.fields is None and kind.is_static for kind in borders)
        and len(result.fields or ()) != 1
        and not any(node.op in ("call", "function", "global", "opaque") for node in graph.nodes)
    )


def _passes_check(graph: Graph, backend: Backend, matches: Sequence[Match]) -> bool:
    return region_views.verdict(backend, region_views.of_function("", graph, matches, backend)) is None


def _covering_matches(graph: Graph, backend: Claimant) -> list[Match]:
    """Returns the back end's matches if they cover every op, else none."""
    claims = Claims(graph)
    claims.offer_to(backend)
    matches = {claim.match for claim in claims.owner.values()}
    return [] if claims.reasons else sorted(matches, key=lambda match: match.root.index)


def _recorded_matches(name: str, function: Any, graph: Graph, backend: Claimant) -> list[Match]:
    """Returns the matches that `Partition` found, bound again to this graph."""
    recorded = composites.recorded(function, graph)
    if recorded is not None and attr_keys.ADOPTED in of_function(function):
        return _adopted_matches(name, recorded, graph, backend)
    matches = [_match_again(composite, backend) for composite in recorded or ()]
    covered = {node for match in matches if match for node in match.nodes}
    singles = [node for node in graph.nodes if node.is_op and node not in covered]
    if (
        recorded is not None
        and None not in matches
        and all(backend.ops.keys() & spellings(node.native_op or "") for node in singles)
    ):
        matches += [Match(node.op, (node,), tuple(node.inputs)) for node in singles]
        return sorted(filter(None, matches), key=lambda match: match.root.index)
    if fresh := _covering_matches(graph, backend):
        return fresh
    raise Error(
        f"back end {backend.name!r} no longer accepts its region {name!r}; "
        "run the passes that change ops before Partition, and give Dispatch the same back end"
    )


def _adopted_matches(
    name: str, recorded: Sequence[composites.Composite], graph: Graph, backend: Claimant
) -> list[Match]:
    """Returns the matches of a region that TVM's passes made, whether or not the back end lists its ops."""
    for node in graph.nodes:
        is_dynamic = node.op != "literal" and node not in graph.inputs and not node.type.has_only(backend.extents or ())
        if is_dynamic or node.op in ("call", "function", "global", "opaque"):
            fault = "a shape that is not known at compile time" if node.is_op else "a call or control flow"
            raise Error(
                f"back end {backend.name!r}: its region {name!r} has {fault}, which a `codegen` cannot take; "
                "fix the shapes before the module is partitioned, and annotate only ops"
            )
    claims = Claims(graph)
    for composite in recorded:
        read = through_tuples(operand for node in composite.nodes for operand in node.inputs)
        inputs = tuple(node for node in read if node not in composite.nodes)
        match = _match_again(composite, backend) or Match(composite.name, tuple(composite.nodes), inputs)
        claims.owner.update(dict.fromkeys(composite.nodes, Claim(backend, match, is_composite=True)))
    claims.offer_to(backend)
    singles = [Match(node.op, (node,), tuple(node.inputs)) for node in graph.calls() if node not in claims.owner]
    return sorted({*singles, *(claim.match for claim in claims.owner.values())}, key=lambda match: match.root.index)


def _match_again(composite: composites.Composite, backend: Claimant) -> Match | None:
    for name, pattern, _ in backend.composites:
        if composite.nodes and composite_name(backend.name, name) == composite.name:
            for match in Matcher(name, pattern).matches(composite.nodes[-1]):
                if [node for node in match.nodes if node.op != "tuple"] == composite.nodes:
                    return with_scale(match, *json.loads(composite.scale)) if composite.scale else match
    return None

"""Look at the regions of a module, and take one out."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from relayx import dialects
from relayx.dialects import modules
from relayx.dialects.attributes import of_function
from relayx.dialects.rewriting import Rewriter
from relayx.errors import Error
from relayx.graph import attr_keys
from relayx.graph.edits import Edits
from relayx.graph.view import Graph
from relayx.partition.naming import Names
from relayx.passes import composites

#: Attributes that keep a function from being built as `main`.
_CALLEE_ONLY = ("Primitive", "Inline", "Compiler", "Codegen", "global_symbol", attr_keys.BACKEND, attr_keys.LIFTED)


@dataclass(frozen=True)
class Region:
    """An extracted function."""

    name: str
    #: None for a function that `Partition` did not make, until a back end takes it in `Dispatch`.
    backend: str | None
    #: The name of each op call inside, in order of execution.
    ops: list[str]
    _function: Any = field(repr=False, compare=False)

    @cached_property
    def function(self) -> Any:
        """The native function, with its composites nested."""
        is_dispatched = attr_keys.DISPATCHED in of_function(self._function)
        return self._function if is_dispatched else composites.nest(dialects.installed(), self._function)


def regions(mod: Any) -> list[Region]:
    """Returns the extracted functions of a module, in order of execution."""
    modules.check_module(mod, "regions")
    if not any(is_region(of_function(function)) for function in mod.functions.values()):
        return []
    return regions_in(mod, dialects.of(mod).read_module(mod))


def regions_in(mod: Any, graphs: Mapping[str, Graph]) -> list[Region]:
    """Returns what `regions` does, given the module's graphs."""
    found = []
    for name in _names_in(mod, graphs):
        attrs = of_function(mod[name])
        dispatched = attrs.get(attr_keys.DISPATCHED)
        ops = json.loads(dispatched) if dispatched else composites.op_names(mod[name], graphs[name])
        found.append(Region(name, owner(attrs), ops, mod[name]))
    return found


def region_names(mod: Any) -> list[str]:
    """Returns the names of the `regions`, which is quicker than listing their ops."""
    return _names_in(mod, dialects.of(mod).read_structure(mod))


def _names_in(mod: Any, graphs: Mapping[str, Graph]) -> list[str]:
    names = modules.reachable(graphs, ["main", *graphs])
    return [name for name in names if name in graphs and name != "main" and is_region(of_function(mod[name]))]


def is_region(attrs: Mapping[str, Any]) -> bool:
    """Returns whether a function with these attributes was lifted or grouped."""
    return any(key in attrs for key in (attr_keys.LIFTED, *attr_keys.GROUPED))


def owner(attrs: Mapping[str, Any]) -> str | None:
    """Returns the back end that a function's attributes name."""
    return next((attrs[key] for key in attr_keys.OWNED if key in attrs), None)


def isolate(mod: Any, name: str | Region) -> Any:
    """Returns a standalone module whose `main` is the named function, with all that it refers to and nothing else."""
    modules.check_module(mod, "isolate")
    dialect = dialects.of(mod)
    graphs = dialect.read_module(mod)
    name = name.name if isinstance(name, Region) else str(name)
    if name not in graphs:
        near = difflib.get_close_matches(str(name), list(graphs), n=3, cutoff=0)
        raise Error(f"the module has no function named {name!r} (nearest: {', '.join(near)}); see relayx.regions")
    needed = modules.reachable(graphs, modules.globals_read(graphs[name]))
    if any(attr_keys.DISPATCHED in of_function(mod[other]) for other in (name, *needed)):
        raise Error(f"{name} is already compiled; use the module from before Dispatch")
    functions = {mod.get_global_var(other): mod[other] for other in needed}
    main = mod[name]
    if name != "main":
        if "main" in needed:
            moved = dialect.new_global(Names(graphs).fresh(["main"]), mod["main"])
            rewriter = Rewriter(dialect.builder(), Edits(renamed={"main": moved}))
            main = rewriter.function(main, graphs[name])
            functions = {
                moved if other == "main" else mod.get_global_var(other): (
                    rewriter.function(mod[other], graphs[other]).without_attr("global_symbol")
                    if other in graphs
                    else mod[other]
                )
                for other in needed
            }
        for key in _CALLEE_ONLY:
            main = main.without_attr(key)
        main = dialect.as_main(main if dialect.NESTS else composites.flatten(dialect, main))
    entry = mod.get_global_var("main") if name == "main" else dialect.new_global("main", main)
    empty = modules.updated(mod, {}, without=[str(key.name_hint) for key in mod.get_global_vars()])
    return modules.updated(without_logs(empty), functions | {entry: main})


def without_logs(mod: Any) -> Any:
    """Returns the module without the passes' logs of their decisions, which are about the whole model."""
    for key in (attr_keys.REFUSALS, attr_keys.PASSED_ON, attr_keys.REWRITES, attr_keys.CHOICES):
        mod = mod.without_attr(key)
    return mod

"""The back end of `torch.compile(model, backend="relayx")`, which torch finds by its entry point.

    dynamo's graph → graphs → probing → builds → relayx.compile

Nothing is compiled until a graph is called. `cache` then picks a build for that call's shapes and weights, or
leaves the call to eager PyTorch. A graph with unsupported ops goes through `splitting`, and each piece gets a cache.
`decoding` recognises the graphs that may be called only once in a text, which are not worth a build.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from relayx.backends import registry
from relayx.dynamo import decoding
from relayx.dynamo.cache import Cache
from relayx.dynamo.fallbacks import FallbackWarnings
from relayx.dynamo.graphs import Graph
from relayx.errors import Error
from relayx.target import targets

__all__ = ["backend"]


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of dynamo's graphs lazily.

    `options` may hold the `target`, `backends` and `precision` of `relayx.compile`. A `mode` changes nothing.
    """
    options = dict(options or {})
    if unknown := options.keys() - {"target", "backends", "precision"}:
        raise Error(f"relayx has no option {min(unknown)!r}; it has 'target', 'backends' and 'precision'")
    # A mistake in these is the caller's, and must not pass for a graph that cannot be compiled.
    targets.check_precision(options.get("precision", "float32"), targets.resolve(options.get("target")))
    registry.resolve(options.get("backends") or [])
    graph = Graph(module, examples, fills_cache=decoding.fills_cache())
    return Cache(graph, options, FallbackWarnings.current(), decoding.Turns.current(), may_split=True).run

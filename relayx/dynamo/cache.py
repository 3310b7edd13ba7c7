"""Caches the builds of one graph, and chooses between making another and running eagerly.

A build takes seconds and holds its own copy of the weights. So only the first few are made on demand. After that
a combination must recur to earn one, and each such build doubles the wait for the next.
"""

import gc
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx
from torch.autograd import forward_ad

from relayx.dynamo.builds import Build
from relayx.dynamo.decoding import Turns
from relayx.dynamo.digests import can_watch, digests
from relayx.dynamo.extents import Extents
from relayx.dynamo.fallbacks import FallbackWarnings, KeepsChanging, NeedsGradients
from relayx.dynamo.graphs import Graph
from relayx.dynamo.layouts import without_gaps
from relayx.dynamo.probing import probe
from relayx.dynamo.splitting import split
from relayx.errors import Error, summary
from relayx.frontends.pytorch.ops.registry import keeping_random_stream

#: For one set of weights.
_MAX_SHAPES = 8
#: Instances of one class share a graph, and so do a model's layers if the graph breaks inside them.
_MAX_BUILDS = 32
_FREE_WEIGHT_CHANGES = 3
_FIRST_WAIT_CALLS = 100
_MAX_WAITING = 1024

#: Where a weight lies: its storage and offset.
_Place = tuple[weakref.ref[Any], int]


class _Key(NamedTuple):
    extents: Extents
    shapes: Hashable
    weights: tuple[int, ...]


@dataclass(frozen=True)
class _Entry:
    build: Build
    places: list[_Place]


class Cache:
    def __init__(
        self, graph: Graph, options: Mapping[str, Any], warnings: FallbackWarnings, turns: Turns, *, may_split: bool
    ) -> None:
        self._graph, self._options, self._warnings, self._turns = graph, options, warnings, turns
        self._may_split = may_split
        #: The graph in pieces, once it has been refused as a whole.
        self._pieces: Callable[..., Any] | None = None
        self._lock = threading.Lock()
        #: The least recently used comes first.
        self._entries: dict[_Key, _Entry] = {}
        self._waiting: Counter[_Key] = Counter()
        self._wait = _FIRST_WAIT_CALLS
        self._weight_changes = 0
        self._is_probed = self._is_refused = False
        self._may_leave_open = bool(graph.symbolic)
        #: The calls that are still to run eagerly, unless two come in a row.
        self._eager_calls = _FIRST_WAIT_CALLS - 1 if graph.has_cache else 0
        self._inputs = [position for position in graph.tensors if position not in graph.weights]
        self._weights = graph.weights

    def run(self, *given: Any) -> Any:
        if self._turns.repeats(self):
            self._eager_calls = 0
        if self._eager_calls > 0:
            self._eager_calls -= 1
            return without_gaps(self._graph.module.forward(*given), self._graph.arguments(given))
        try:
            if (results := self._compiled(given)) is not None:
                return results
            cause = None
        except Error as error:
            cause = error.with_traceback(None)
        if cause and self._is_refused and self._may_split and not isinstance(cause, NeedsGradients):
            with keeping_random_stream():
                self._pieces = split(self._graph.module, given, self._piece)
        # Where the call itself is at fault, as with an index out of range, torch now raises its own exception.
        results = (self._pieces or self._graph.module.forward)(*given)
        if cause:
            self._warnings.warn(cause, is_partial=self._pieces is not None)
        return results

    def _piece(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        graph = Graph(module, examples, fills_cache=False)
        return Cache(graph, self._options, self._warnings, Turns(), may_split=False).run

    def _compiled(self, given: Sequence[Any]) -> list[Any] | None:
        if self._is_refused:
            return None
        if forward_ad._current_level >= 0:
            raise NeedsGradients
        arguments = self._graph.arguments(given)
        with self._lock:
            try:
                build = self._find(arguments)
            except KeepsChanging:
                raise
            except Exception as error:  # torch refuses to trace with exceptions of any type
                self._is_refused = True
                self._entries.clear()
                raise error if isinstance(error, Error) else Error(f"it cannot be traced ({summary(error)})") from None
        return build(arguments)

    def _find(self, arguments: Sequence[Any]) -> Build:
        # Until the graph has been probed, its arguments may be of a kind that has no key.
        if self._is_probed:
            key = self._key(arguments)
            if key in self._entries:
                return self._entries.setdefault(key, self._entries.pop(key)).build
            self._make_room(key, arguments)
        return self._build(arguments)

    def _key(self, arguments: Sequence[Any]) -> _Key:
        """Returns the key of a build that serves a call, or else that of the build to make for it."""
        weights = digests(arguments[position] for position in self._weights)

        def key(extents: Extents) -> _Key:
            return _Key(extents, extents.rest(self._graph, arguments, self._inputs), weights)

        for extents in dict.fromkeys(other.extents for other in self._entries):
            if extents.admits(arguments) and (found := key(extents)) in self._entries:
                return found
        return key(Extents.of(self._graph, arguments, self._inputs) if self._may_leave_open else Extents())

    def _build(self, arguments: Sequence[Any]) -> Build:
        effects = probe(self._graph, arguments)
        self._is_probed = True
        costly = [i for i in self._graph.tables if i in self._weights and not can_watch(arguments[i])]  # to hash
        self._pass_as_inputs([*effects.written, *costly])
        key = self._key(arguments)
        try:
            with keeping_random_stream():
                build = Build(self._graph, effects, arguments, self._weights, key.extents, self._options)
        except Error as error:
            if not key.extents:
                raise
            logging.getLogger("relayx").info("relayx builds a graph for each of its shapes: %s", error)
            self._may_leave_open = False
            return self._build(arguments)
        # If another thread has written a weight meanwhile, the build may hold some of each value.
        if self._key(arguments) != key:
            self._weight_changes += 1
            raise KeepsChanging
        self._entries[key] = _Entry(build, self._places(arguments))
        return build

    def _make_room(self, key: _Key, arguments: Sequence[Any]) -> None:
        """Evicts a build if the cache is full, or raises if the call is not worth a build."""
        if state := self._state(key):
            self._pass_as_inputs(state)
            key = self._key(arguments)
        if not (alike := [other for other in self._entries if other.weights == key.weights]):
            self._drop_outdated(key, self._places(arguments))
        rivals = alike if len(alike) >= _MAX_SHAPES else [*self._entries] if len(self._entries) >= _MAX_BUILDS else []
        if not rivals and (alike or self._weight_changes <= _FREE_WEIGHT_CHANGES):
            return
        if len(self._waiting) >= _MAX_WAITING:
            self._waiting.clear()
        self._waiting[key] += 1
        if self._waiting[key] < self._wait:
            raise KeepsChanging
        del self._waiting[key]
        self._wait *= 2
        if rivals:
            del self._entries[rivals[0]]

    def _state(self, key: _Key) -> list[int]:
        """Finds the buffers that change while the parameters stay. They are the model's state, not its weights."""
        for other in self._entries:
            changed = [i for i, old, new in zip(self._weights, other.weights, key.weights, strict=True) if old != new]
            if self._graph.parameters.isdisjoint(changed):
                return changed
        return []

    def _pass_as_inputs(self, positions: Sequence[int]) -> None:
        if moved := [position for position in self._weights if position in positions]:
            self._inputs = [*self._inputs, *moved]
            self._weights = [position for position in self._weights if position not in moved]
            self._entries.clear()

    def _places(self, arguments: Sequence[Any]) -> list[_Place]:
        return [(weakref.ref(arguments[i].untyped_storage()), arguments[i].storage_offset()) for i in self._weights]

    def _drop_outdated(self, key: _Key, places: list[_Place]) -> None:
        """Frees the builds of weights that have been overwritten or are gone."""
        count = len(self._entries)
        if 0 < count < _MAX_BUILDS and self._weight_changes <= _FREE_WEIGHT_CHANGES:
            gc.collect()  # Tracing leaves cycles that hold the weights, and a build is likely to follow anyway.
        for other, entry in list(self._entries.items()):
            pairs = zip(entry.places, places, other.weights, key.weights, strict=True)
            if any(place[0]() is None or (place == now and old != new) for place, now, old, new in pairs):
                del self._entries[other]
        self._weight_changes += len(self._entries) < count

"""Attention of one token over a cache, which is read once and where it lies, as in flash decoding.

    for chunk of keys, head:              # shared among threads
      scores = queries . keys             # with their epilogue, while the chunk's values are prefetched
      weights = exp(scores - their maximum)
      sums[chunk] = weights @ values      # while the next task's keys are prefetched
    for head, query:  add up the chunks' sums, rescaled to one maximum and divided by all weights; then the epilogue

The queries of a head are those of all the heads that share its keys. If the weights are more than a softmax, they need
whole rows of scores, so each of the three steps is a loop of its own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.kernels.chunked_softmax import Softmax
from relayx.backends.cpu.kernels.maps import Epilogue
from relayx.backends.cpu.kernels.reductions import emit_rows
from relayx.backends.cpu.kernels.tiles import LINE, Tile, Tiling
from relayx.backends.cpu.machine import Machine
from relayx.backends.toolkit import (
    Kernel,
    Matmul,
    Tensor,
    View,
    broadcast,
    ceil_div,
    coalesce,
    div_mod,
    estimate,
    is_static,
    offset_along,
    splat,
    static,
    tir,
    to_index,
)

_CHUNK = 32
#: With more queries than this, packing the keys pays.
_MAX_QUERIES = 16


def queries(machine: Machine, first: Matmul, second: Matmul) -> int | None:
    """Returns the number of a head's queries that one token has, or None if this kernel does not serve the products."""
    (query, keys), values = first.operands, second.operands[1]
    rows, depth, length, columns = *query.shape[1:], *values.shape[1:]
    count = estimate(rows, 1)
    has_cache = rows != count * length and estimate(length) >= 4 * count
    is_dense = query.stride(2) == keys.stride(1) == values.stride(2) == 1 and None not in (
        keys.stride(2),
        values.stride(1),
    )
    fills_vectors = is_static(depth, columns) and depth % machine.lanes == columns % machine.lanes == 0
    is_plain = first.bias is None and second.bias is None and first.dtype == second.dtype == "float32"
    return count if count <= _MAX_QUERIES and has_cache and is_dense and fills_vectors and is_plain else None


def emit(e: Emitter, scores: Kernel, weights: Kernel, result: Kernel, count: int) -> None:
    """Writes the three kernels of an attention, for `count` queries of each head."""
    attention = _Attention(e, scores, result, count)
    if softmax := Softmax.of(weights):
        attention.emit_one_pass(softmax)
    else:
        attention.emit_three_passes(weights)


class _Attention:
    """A task is one chunk of one head's keys."""

    def __init__(self, e: Emitter, scores: Kernel, result: Kernel, count: int) -> None:
        assert scores.anchor and result.anchor
        self._e, self._scores, self._result, self._count = e, scores, result, count
        (self._queries, keys), (self._weights, self._values) = scores.anchor.operands, result.anchor.operands
        #: As (head, entry, channel), like the values.
        self._keys = keys.transpose((0, 2, 1))
        self._heads, self._length, columns = self._values.shape
        self._columns, self._chunks = static(columns), ceil_div(self._length, _CHUNK)
        shape = self._heads, self._chunks, count, columns
        self._sums = Tensor(math.prod(shape), "float32", ()).view(shape)

    def emit_one_pass(self, softmax: Softmax) -> None:
        e, count, lanes, length = self._e, self._count, self._e.machine.lanes, self._length
        [stored] = self._scores.stored
        weights = Tensor(count * _CHUNK, "float32", ()).view((count, _CHUNK))
        shape = self._heads, self._chunks, count, 2
        statistics = Tensor(math.prod(shape), "float32", ()).view(shape)
        with self._tasks() as (task, head, chunk, size), e.part(weights.base, 0, weights.size):
            memory = e.memory(weights.base)
            with e.when(size < _CHUNK), e.loop(count * _CHUNK // lanes) as vector:
                memory.store(vector * lanes, splat(-math.inf, "float32", lanes))
            for row, key, products in self._products(head, chunk, size):
                origin = e.let((head * count + row) * length + (chunk - row) * _CHUNK)
                with e.kept_in(stored, Memory(e, memory.buffer, origin)):
                    self._emit_scores(head, row, key, products)
            with e.loop(count) as row:
                for i, value in enumerate(softmax.emit_chunk(e, memory, e.let(row * _CHUNK), _CHUNK)):
                    e.memory(statistics.base).store(statistics.at(head, chunk, row, i), value)
            self._emit_sums(weights, task, head, chunk, size)
        self._emit_results(lambda *query: softmax.factors(e, statistics.transpose((0, 2, 1, 3)).select(*query)))

    def emit_three_passes(self, kernel: Kernel) -> None:
        e, count, length = self._e, self._count, self._length
        with ExitStack() as parts:
            for tensor in sorted(self._scores.stored | kernel.stored, key=lambda tensor: tensor.order):
                parts.enter_context(e.kept_in(tensor, e.memory(Tensor(self._heads * count * length, tensor.dtype, ()))))
            with self._tasks() as (_, head, chunk, size):
                for row, key, products in self._products(head, chunk, size):
                    self._emit_scores(head, row, key, products)
            with e.loop(self._heads * count, work=self._heads * length * (count * len(kernel.members))) as row:
                emit_rows(e, kernel, row, 1)
            with self._tasks() as (task, head, chunk, size):
                axes = coalesce([(count, length)]), ((_CHUNK, 1),)
                weights = View(self._weights.base, e.let(head * count * length + chunk * _CHUNK), axes)
                self._emit_sums(weights, task, head, chunk, size)

        def ones(_head: Any, _row: Any) -> Iterator[tuple[Any, Any]]:
            with e.loop(self._chunks) as chunk:
                yield chunk, splat(1, "float32", 1)

        self._emit_results(ones)

    @contextmanager
    def _tasks(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """Opens the loop over the tasks. Yields the number of one, its head, its chunk and the keys in that."""
        e, work = self._e, self._heads * self._length * (self._count * self._columns)
        with e.loop(self._chunks * self._heads, work=work) as task:
            chunk, head = map(e.let, div_mod(task, self._heads))
            yield task, head, chunk, e.let(tir.min(to_index(self._length - chunk * _CHUNK), _CHUNK))

    def _products(self, head: Any, chunk: Any, size: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Loops over a chunk's vectors of keys, and over the queries.

        Yields the query, the first key and their products. A lane past the last key has no meaning.
        """
        e, lanes, count, keys = self._e, self._e.machine.lanes, self._count, self._keys
        queries = [e.let(self._queries.at(head, row)) for row in range(count)]
        with e.loop(div_mod(size + (lanes - 1), lanes)[0]) as vector, e.scratch(count * lanes * lanes) as terms:
            first = e.let(chunk * _CHUNK + vector * lanes)
            key, value = e.let(keys.at(head, first)), e.let(self._values.at(head, first))
            with e.loop(tir.min(to_index(size - vector * lanes), lanes)) as i:
                _prefetch(e, self._values, value, i)
                start = e.let(key + offset_along(keys.axes[1], i))
                parts = {at: e.let(e.memory(keys.base).load(start + at, lanes)) for at, _ in e.vectors(keys.shape[2])}
                for row, query in enumerate(queries):
                    products = (
                        part * e.memory(self._queries.base).load(query + at, lanes) for at, part in parts.items()
                    )
                    terms.store((row * lanes + i) * lanes, reduce(operator.add, products))
            with e.loop(count) as row:
                yield row, first, _lane_sums(e, [terms.load((row * lanes + i) * lanes, lanes) for i in range(lanes)])

    def _emit_scores(self, head: Any, row: Any, first: Any, products: Any) -> None:
        """Takes one query's products with a vector of keys through the epilogue."""
        e, lanes, length = self._e, self._e.machine.lanes, to_index(self._length)
        epilogue, row = Epilogue(e, self._scores), head * self._count + row
        with e.when(first + lanes <= length):
            epilogue(row, first, lanes, products)
        with e.when(first + lanes > length), e.local(lanes) as rest:
            rest.store(0, products)
            with e.loop(length - first) as i:
                epilogue(row, first + i, 1, rest.load(i))

    def _emit_sums(self, weights: View, task: Any, head: Any, chunk: Any, size: Any) -> None:
        """Stores the product of a task's (queries, keys) and its values."""
        e, keys, values, columns = self._e, self._keys, self._values, self._columns
        options = (tiling for tiling in Tiling.options(e.machine, self._count) if columns % tiling.width == 0)
        tiling = min(options, key=lambda tiling: tiling.cycles(columns))
        next_chunk, next_head = div_mod(task + 1, self._heads)
        ahead = e.let(keys.at(next_head, next_chunk * _CHUNK))
        with e.loop(tiling.tiles) as number, e.loop(columns // tiling.width) as panel:
            first, column = e.let(tiling.first_row(number)), panel * tiling.width
            start = e.let(values.at(head, chunk * _CHUNK) + column)
            for height in tiling.heights(e, number):
                with Tile.open(e, height, tiling.vectors, "float32") as tile:
                    tile.fill(lambda *_: splat(0, "float32", e.machine.lanes))
                    with e.loop(size) as key:
                        with e.when(tir.EQ(to_index(number + panel), to_index(0))):
                            _prefetch(e, keys, ahead, key)
                        left = View(weights.base, weights.offset + key, (weights.axes[0], ()))
                        right = View(values.base, start + offset_along(values.axes[1], key), ((), values.axes[2]))
                        tile.add_product(left, first, right, None)
                    tile.spill(e.memory(self._sums.base), e.let(self._sums.at(head, chunk, first) + column), columns)

    def _emit_results(self, factors: Callable[[Any, Any], Iterator[tuple[Any, Any]]]) -> None:
        """Adds up the chunks. For a head and a query, `factors` loops over them, and yields each with its factor."""
        e, sums, epilogue = self._e, self._sums, Epilogue(self._e, self._result)
        with e.loop(self._heads * self._count, work=sums.size) as number, e.local(self._columns) as totals:
            head, row = map(e.let, div_mod(number, self._count))
            for at, lanes in e.vectors(self._columns):
                totals.store(at, splat(0, "float32", lanes))
            for chunk, factor in factors(head, row):
                start = e.let(sums.at(head, chunk, row))
                for at, lanes in e.vectors(self._columns):
                    term = e.memory(sums.base).load(start + at, lanes) * broadcast(factor, lanes)
                    totals.store(at, term + totals.load(at, lanes))
            with e.loop(self._columns // e.machine.lanes) as vector:
                at, lanes = vector * e.machine.lanes, e.machine.lanes
                epilogue(number, at, lanes, totals.load(at, lanes))


def _prefetch(e: Emitter, cache: View, origin: Any, entry: Any) -> None:
    """Prefetches one entry of (head, entry, channel), counted from that at the offset `origin`."""
    start = origin + offset_along(cache.axes[1], entry)
    for line in range(0, static(cache.shape[2]), LINE):
        e.memory(cache.base).stream(start + line)


def _lane_sums(e: Emitter, sums: list[Any]) -> Any:
    """Returns one vector with the sum of each vector's lanes."""
    lanes = len(sums)
    # Each round adds neighbouring lanes, and so halves the number of vectors.
    while len(sums) > 1:
        pairs = [sums[i : i + 2] for i in range(0, len(sums), 2)]
        halves = [*range(0, 2 * lanes, 2)], [*range(1, 2 * lanes, 2)]
        sums = [e.let(tir.Shuffle(pair, halves[0]) + tir.Shuffle(pair, halves[1])) for pair in pairs]
    return sums[0]

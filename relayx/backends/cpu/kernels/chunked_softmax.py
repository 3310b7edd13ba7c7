"""The softmax of a row whose chunks are taken apart, and weighed against one another afterwards.

    softmax(x)[chunk]  ==  exp(x[chunk] - peak[chunk]) * factor[chunk]
    factor  ==  exp(peak - max(peak)) / sum(exp(peak - max(peak)) * total)

`peak` is the maximum of a chunk, and `total` the sum of its powers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayx.backends import Node
from relayx.backends.cpu.emitter import Emitter, Memory
from relayx.backends.cpu.kernels.reductions import across_lanes
from relayx.backends.toolkit import Accumulator, Kernel, Map, View, broadcast, lanes_of, splat, tir


@dataclass(frozen=True)
class Softmax:
    """A kernel that is one softmax along its rows."""

    exp: Callable[[Emitter, Any], Any]
    #: Whether zeros replace a row of NaN, as exporters have it for a query that sees no key.
    is_guarded: bool

    @staticmethod
    def of(kernel: Kernel) -> Softmax | None:
        """Returns None if the kernel computes any other op, such as a dequantisation that it repeats as it loads."""
        if not all(member.nodes for member in kernel.members):
            return None
        first, *rest = dict.fromkeys(node for member in kernel.members for node in member.nodes)
        if first.op != "nn.softmax" or (rest and not set(rest) <= _nan_guard(rest[-1], first)):
            return None
        [powers] = (member for member in kernel.members if isinstance(member, Map) and member.is_costly)
        return Softmax(powers.function, bool(rest))

    def emit_chunk(self, e: Emitter, scores: Memory, start: Any, size: int) -> tuple[Any, Any]:
        """Turns a chunk of whole vectors into its powers, in place. Returns its peak and its total."""
        lanes = e.machine.lanes
        places = range(0, size, lanes)
        values = [e.let(scores.load(start + at, lanes)) for at in places]
        # A chunk that is all masked gets powers of 0, not NaN.
        peak = across_lanes(e, "max", [*values, splat(float(np.finfo("float32").min), "float32", lanes)], lanes)
        powers = [e.let(self.exp(e, e.let(value - broadcast(peak, lanes)))) for value in values]
        for at, power in zip(places, powers, strict=True):
            scores.store(start + at, self._guarded(power, tir.EQ(power, power)))
        return peak, across_lanes(e, "sum", powers, lanes)

    def factors(self, e: Emitter, statistics: View) -> Iterator[tuple[Any, Any]]:
        """Loops over the chunks of (chunk, peak and total), which it overwrites. Yields each with its factor."""
        memory, chunks, greatest = e.memory(statistics.base), statistics.shape[0], Accumulator(e, "max", "float32")
        with e.local(1) as peak, e.local(1) as total:
            peak.store(0, greatest.start(1))
            total.store(0, splat(0, "float32", 1))
            with e.loop(chunks) as chunk:
                peak.store(0, greatest.combine(peak.load(0), memory.load(statistics.at(chunk))))
            with e.loop(chunks) as chunk:
                place = e.let(statistics.at(chunk))
                memory.store(place, power := e.let(self.exp(e, e.let(memory.load(place) - peak.load(0)))))
                total.store(0, power * memory.load(place + 1) + total.load(0))
            with e.loop(chunks) as chunk:
                yield chunk, e.let(self._guarded(memory.load(statistics.at(chunk)) / total.load(0), total.load(0) > 0))

    def _guarded(self, value: Any, is_valid: Any) -> Any:
        return tir.Select(is_valid, value, splat(0, "float32", lanes_of(value))) if self.is_guarded else value


def _nan_guard(node: Node, x: Node) -> set[Node]:
    """Returns the ops of where(isnan(x), 0, x) if the node is that, and otherwise none."""
    if node.op != "where" or not _is(node.inputs[1], 0) or node.inputs[2] is not x:
        return set()
    test = node.inputs[0]
    return {node, test} if test.op == "isnan" and test.inputs[0] is x else set()


def _is(node: Node, number: float) -> bool:
    return node.is_constant and bool((node.value == number).all())

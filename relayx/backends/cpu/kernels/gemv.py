"""Products of one row, which take as long as reading their weights.

    for task:                             # shared among threads
      for depth: sums += broadcast(left) * a few panels that lie far apart
      the epilogue of each panel

Most cores read several streams of memory faster than one, so each task continues a few. The panels are those of the
product of many rows. If the number of rows is dynamic, the kernel has both, and chooses on each call.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from relayx.backends.cpu.emitter import Emitter, Memory, Scope
from relayx.backends.cpu.machine import Machine
from relayx.backends.toolkit import Dim, ceil_div, div_mod, estimate, is_static, static, tir, to_index

#: Vectors of sums: enough to hide the latency of a multiply-add.
_SUMS = 8
#: With this many tasks, a thread that has one more than another loses little.
_MANY_TASKS = 32


def ahead(machine: Machine) -> int:
    """Returns how many bytes ahead each stream is prefetched."""
    return 4096 if machine.has_deep_l1 else 1024


def may_be_one(rows: Dim) -> bool:
    return estimate(rows, 1) == 1


def branches(e: Emitter, rows: Dim, few: int) -> Iterator[bool]:
    """Branches on whether there are exactly `few` rows. Yields that for each branch that can be taken."""
    if is_static(rows):
        yield rows == few
        return
    is_few = tir.EQ(to_index(rows), to_index(few))
    for condition in (is_few, tir.Not(is_few)):
        with e.when(condition):
            yield condition is is_few


def emit(
    e: Emitter,
    items: Dim,
    panels: int,
    width: int,
    dtype: str,
    work: int,
    multiply: Callable[[Any, list[Any], Memory], None],
    finish: Callable[[Any, Any, Memory], None],
    each_thread: Scope = nullcontext,
) -> None:
    """Writes the loop over the panels of each item.

    `multiply(item, panels, sums)` stores the sums of some panels side by side. `finish(item, panel, sums)` runs the
    epilogue on one.
    """
    streams = 1 if e.machine.has_deep_l1 else _streams(panels, max(_SUMS * e.machine.lanes // width, 1))
    tasks = ceil_div(panels, streams)
    with e.loop(items * tasks, work=work, each_thread=each_thread) as number, e.local(streams * width, dtype) as sums:
        item, task = map(e.let, div_mod(number, tasks))
        starts = range(0, streams * tasks, tasks)
        # A stream that has run past the last panel reads that again.
        taken = [task + at if at + tasks <= panels else tir.min(to_index(task + at), panels - 1) for at in starts]
        multiply(item, [*map(e.let, taken)], sums)
        with e.loop(streams) as stream:
            panel = e.let(task + stream * tasks)
            with e.when(streams * tasks == panels or to_index(panel) < panels):
                finish(item, panel, Memory(e, sums.buffer, -stream * width))


def _streams(panels: int, most: int) -> int:
    """Returns the most streams for which two threads get even shares."""

    def is_even(streams: int) -> bool:
        return panels % (2 * streams) == 0 or panels >= _MANY_TASKS * streams

    return next(filter(is_even, range(most, most // 2, -1)), static(min(most, ceil_div(panels, 2))))

"""The bound on each model's speed-up at 8 and 32 threads, from its kernels' times on one thread and their tasks.

A kernel's time is shared among its outermost loops by the work that each declares. A loop then takes as long as the
thread with the most chunks does, and a launch. The memory's bandwidth is left out.
"""

import argparse
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import relayx
from benchmarks import networks, variety
from benchmarks.contenders import parsed
from relayx.backends.cpu import emitter
from relayx.backends.toolkit import Entry, estimate

MODELS = networks.NETWORKS | {name: build for name, build in variety.MODELS.items() if "8 bits" in name}
_THREADS = (8, 32)
_LAUNCH_SECONDS = 1e-6
#: The work and the chunks of each of a kernel's loops.
Loops = list[tuple[int, int]]


@contextmanager
def recorded() -> Iterator[list[Loops]]:
    """Yields a list that gets the loops of each kernel that is compiled."""
    kernels: list[Loops] = [[]]
    loop, divided_loop, call = emitter.Emitter.loop, emitter.Emitter.divided_loop, Entry.call

    def noted(self: Any, extent: Any, *, work: Any = 0, **rest: Any) -> Any:
        if work := estimate(work):
            kernels[-1].append((work, emitter.chunks_of(extent, work) if work >= emitter.PARALLEL_WORK else 1))
        return loop(self, extent, work=work, **rest)

    def divided(self: Any, tasks: int, parts: int, work: int, *rest: Any) -> Any:
        if parts > 1 and tasks < emitter.THREADS and work >= emitter.PARALLEL_WORK:
            kernels[-1].append((work, tasks * parts))
        return divided_loop(self, tasks, parts, work, *rest)

    with (
        mock.patch.multiple(emitter.Emitter, loop=noted, divided_loop=divided, repeats=lambda *_: False),
        mock.patch.object(Entry, "call", lambda *arguments: kernels.append([]) or call(*arguments)),
    ):
        yield kernels
    kernels.pop()


def seconds_on(threads: int, seconds: float, loops: Loops) -> float:
    total = sum(work for work, _ in loops)
    shares = (work / total * math.ceil(chunks / threads) / chunks for work, chunks in loops)
    return seconds * sum(shares) + _LAUNCH_SECONDS * sum(chunks > 1 for _, chunks in loops) if loops else seconds


def main() -> None:
    names = parsed(argparse.ArgumentParser(description=__doc__), MODELS).models or MODELS
    logging.disable(logging.WARNING)
    print("| Model | One thread, ms | Bound at 8 threads | At 32 |\n" + "|---" * 4 + "|")
    for name in names:
        network, feed = MODELS[name]()
        with tempfile.TemporaryDirectory() as folder, recorded() as kernels:
            networks.save(network, feed, Path(folder))
            model = relayx.compile(Path(folder, "model.onnx"), threads=1, cache=False)
        profile = model.profile(**feed)
        times = [kernel.seconds for region in profile.regions if region.backend for kernel in region.kernels]
        rest, pairs = profile.total - sum(times), list(zip(times, kernels, strict=True))
        bounds = (profile.total / (rest + sum(seconds_on(n, *pair) for pair in pairs)) for n in _THREADS)
        print(f"| {name} | {profile.total * 1e3:.1f} | {' | '.join(f'{bound:.1f}' for bound in bounds)} |", flush=True)


if __name__ == "__main__":
    main()

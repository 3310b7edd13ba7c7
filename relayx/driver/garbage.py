"""Keeps Python's garbage collector from walking the whole heap again and again while a model compiles.

A node of the view and its users refer to one another, and live long enough to reach the oldest generation. By default
every view of a deep model would set off a full collection, and those took a fifth of its compile time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

#: The collections of the middle generation before a full one. Python's default is 10. Full collections still run, since
#: a dead view may hold weights.
_MIN_PERIOD = 100


@contextmanager
def fewer_full_collections() -> Iterator[None]:
    """Raises the collector's last threshold, and puts it back unless something else has changed it meanwhile.

    A block that finds it raised, as by another thread, leaves it alone.
    """
    young, middle, old = gc.get_threshold()
    if old >= _MIN_PERIOD:
        yield
        return
    gc.set_threshold(young, middle, _MIN_PERIOD)
    try:
        yield
    finally:
        young, middle, current = gc.get_threshold()
        if current == _MIN_PERIOD:
            gc.set_threshold(young, middle, old)

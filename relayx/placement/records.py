"""Keep the choices of a placement with the module."""

import json
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from relayx import compat
from relayx.dialects import modules
from relayx.dialects.attributes import of_function
from relayx.graph import marks
from relayx.graph.edits import Choice


def choices(mod: Any) -> list[Choice]:
    """Where measured placement put each op that several back ends accept, and why, in order of execution."""
    modules.check_module(mod, "choices")
    stored = of_function(mod).get(marks.CHOICES)
    return [] if stored is None else [Choice(*row) for row in json.loads(stored.numpy().tobytes())]


def with_choices(mod: Any, made: Sequence[Choice]) -> Any:
    """Those of an earlier placement stay, since its regions do."""
    if not made:
        return mod
    text = json.dumps([astuple(choice) for choice in (*choices(mod), *made)])
    return mod.with_attr(marks.CHOICES, compat.tensor(np.frombuffer(text.encode(), "uint8")))

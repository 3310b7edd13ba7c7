"""Recognises the graphs of a decoder by what they do to a cache of keys and values, and says which are worth a build.

dynamo traces one function several times over a text: for the prompt, for the first token after it, at the edge of a
sliding window, and for all the other tokens. Only the last of these is called twice in a row.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import SymNodeVariable, TensorVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationExisting

#: For each `torch.compile`, by the code of each function that it has traced.
_turns: WeakKeyDictionary[Any, dict[Any, Turns]] = WeakKeyDictionary()


@dataclass
class Turns:
    """Remembers which of the graphs of one function was called last."""

    last: int | None = None

    @classmethod
    def current(cls) -> Turns:
        """Returns the turns of the function whose graph is being handed over."""
        try:
            frame = InstructionTranslator.current_tx()
            return _turns.setdefault(frame.output.compiler_fn, {}).setdefault(frame.f_code, cls())
        except (AttributeError, TypeError):  # called by something other than dynamo
            return cls()

    def repeats(self, graph: object) -> bool:
        """Records a call of a graph, and tells whether the call before was of the same one."""
        before, self.last = self.last, id(graph)
        return before == id(graph)


def fills_cache() -> bool:
    """Tells whether the graph that is being handed over leaves a cache in an object of its caller's."""
    try:
        stores = InstructionTranslator.current_tx().output.side_effects.store_attr_mutations
    except AttributeError:  # called by something other than dynamo
        return False
    return any(
        _belongs_to_cache(value)
        for owner, fields in stores.items()
        if type(owner) is UserDefinedObjectVariable and isinstance(owner.mutation_type, AttributeMutationExisting)
        for value in fields.values()
    )


def is_appended_to(node: fx.Node) -> bool:
    """Tells whether the graph returns a tensor with more concatenated after it, or a window of that."""
    joined = [user for user in node.users if user.target is torch.cat and user.all_input_nodes[0] is node]
    windows = [part for item in joined for part in item.users if part.target is operator.getitem]
    return any(user.op == "output" for item in (*joined, *windows) for user in item.users)


def _belongs_to_cache(value: Any) -> bool:
    if not isinstance(value, TensorVariable):
        return isinstance(value, SymNodeVariable)  # its length
    node = value.as_proxy().node
    if node.target is torch.zeros:  # A cache of a fixed size starts so.
        return any(user.target in ("index_copy_", "copy_") and user.args[0] is node for user in node.users)
    return (node.all_input_nodes[0] if node.target is operator.getitem else node).target is torch.cat

"""The table of rules.

A rule takes a node's inputs by position and its attributes by name, so an operand that moved from
attribute to input between opsets is one parameter. An attribute that the rule does not name is refused,
never ignored. A rule may also ask for `op`, `opset` and `outputs` (how many are wanted).
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from relayx.errors import Error
from relayx.frontends.onnx.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule:
    def __init__(self, op: str, function: Callable[..., Any]) -> None:
        self.op = op
        self.function = function
        self.names = inspect.signature(function).parameters

    def __call__(self, inputs: list[Value | None], attrs: dict[str, Any], **setting: int) -> list[Value]:
        for name in attrs:
            if name not in self.names:
                raise Error(f"its attribute {name!r} is not supported: export the model without it")
        asked = {name: value for name, value in {"op": self.op, **setting}.items() if name in self.names}
        result = self.function(*inputs, **attrs, **asked)
        return [result] if isinstance(result, Value) else list(result)


RULES: dict[str, Rule] = {}


def rule(ops: str) -> Callable[[Function], Function]:
    """Register a function as the rule for the ops named, which are separated by white space."""

    def register(function: Function) -> Function:
        RULES.update((op, Rule(op, function)) for op in ops.split())
        return function

    return register

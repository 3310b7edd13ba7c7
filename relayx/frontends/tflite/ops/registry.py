"""The table of rules.

A rule takes an op's inputs by position and its options by name. An option that is set, and that the rule does
not name, is refused. A rule may also ask for `op`, for `outputs`, for `out`, the first of those, and for
`intermediates`. The options of a custom op are a FlexBuffer, unless its rule asks for them as the 32-bit `words` of
a struct.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from flatbuffers import flexbuffers

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.values import Value
from relayx.frontends.tflite.file import Options, custom_name
from relayx.frontends.tflite.tensors import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

#: These repeat what the tensors' types and shapes say, or concern 16-bit quantisation.
_REDUNDANT = frozenset(
    """depth_multiplier values_count num out_type output_type in_data_type out_data_type
    quantized_bias_type pot_scale_int16""".split()
)


@dataclass(frozen=True)
class Rule:
    op: str
    function: Callable[..., Any]
    takes_values: bool

    def __call__(
        self,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        options: Options,
        intermediates: Sequence[Tensor] = (),
    ) -> list[Value]:
        names = inspect.signature(self.function).parameters
        if "words" in names:
            options = Options(
                {"words": np.frombuffer(options.custom, "<i4", len(options.custom) // 4).tolist()}, frozenset()
            )
        elif options.custom:
            values = flexbuffers.Loads(options.custom)
            options = Options(values, frozenset(key for key in values if not key.startswith("_")))
        if unknown := options.set - _REDUNDANT - set(names):
            raise tk.unsupported(f"its option {min(unknown)!r}")
        offered = {
            **options.values,
            "op": self.op,
            "out": outputs[0],
            "outputs": outputs,
            "intermediates": intermediates,
        }
        operands = [x.value if x and self.takes_values else x for x in inputs]
        result = self.function(*operands, **{name: value for name, value in offered.items() if name in names})
        return [result] if isinstance(result, Value) else list(result)


RULES: dict[str, Rule] = {}


def rule(ops: str, *, takes_values: bool = False) -> Callable[[Function], Function]:
    """Registers a function as the rule for the ops named, which are separated by white space."""

    def register(function: Function) -> Function:
        RULES.update((op, Rule(op, function, takes_values)) for op in ops.split())
        return function

    return register


def custom(code: str) -> Callable[[Function], Function]:
    """Registers a function as the rule for a custom op."""

    def register(function: Function) -> Function:
        RULES[custom_name(code)] = Rule(code, function, takes_values=False)
        return function

    return register


def on_values(ops: str) -> Callable[[Function], Function]:
    """Registers a rule that treats stored values alike, whatever their scale. It is given `Value`s."""
    return rule(ops, takes_values=True)

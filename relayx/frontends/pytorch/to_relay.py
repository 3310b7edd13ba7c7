"""Drives the converters of Relay's PyTorch importer, one op at a time, on placeholder variables."""

from typing import Any

import torch
from tvm import relay
from tvm.relay.frontend.pytorch import PyTorchOpConverter

from relayx.frontends.common.relay_templates import Template
from relayx.frontends.common.to_relay import RelayImporter, variable_of
from relayx.frontends.common.values import Value
from relayx.frontends.pytorch.stock import with_operands

# TorchScript's names, and where its arguments differ.
_RENAMED = {"convolution": "_convolution", "_native_batch_norm_legit_no_training": "batch_norm"}


class _Converters(PyTorchOpConverter):
    """Relay's converters without the prelude of lists, which takes a second to build and slows every op."""

    def __init__(self) -> None:
        super().__init__(None, "float32")

    def infer_type(self, node: relay.Expr, mod: Any = None) -> Any:
        return relay.transform.InferTypeLocal(node)

    def infer_type_with_prelude(self, val: relay.Expr) -> Any:
        return self.infer_type(val)

    def infer_shape_with_prelude(self, inputs: relay.Expr) -> Any:
        return self.infer_shape(inputs)


class RelayTorchImporter(RelayImporter):
    def __init__(self) -> None:
        super().__init__()
        self.stock = _Converters()

    def convert(self, op: str, inputs: list[Value], attrs: dict[str, Any]) -> Value:
        if op != "aten":
            return super().convert(op, inputs, attrs)
        overload = attrs["overload"]
        placeholders = [variable_of("x", x.shape, x.dtype) for x in inputs]
        name = _RENAMED.get(overload._opname, overload._opname)
        args = list(with_operands(attrs["args"], placeholders))
        if name == "batch_norm":
            args.insert(5, False)  # `training`
        dtypes = [x.dtype if isinstance(x, Value) else None for x in attrs["args"]]
        result = self.stock.convert_map[f"aten::{name}"](args, dtypes)
        template = Template(result, placeholders, inputs)
        return self._spliced("Add" if torch.Tag.pointwise in overload.tags else op, template, inputs)

"""Types, attributes and data of a Relay expression."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from tvm import relay, tir
from tvm.ir import DictAttrs, _ffi_api, make_node

from relayx.compat import tvm_api
from relayx.dialects import attributes
from relayx.graph.dim import Symbolic
from relayx.graph.view import Node, Type

#: The names of each op's attributes, by the op and their class. TVM is slow to list them.
_FIELDS: dict[tuple[str | None, type], Sequence[str]] = {}


@dataclass(eq=False)
class RelayNative:
    expr: Any
    #: The `Let` variable that names the expression.
    variable: Any = None
    #: The view's type, if it knows more than Relay's.
    shown: Type | None = None
    #: The Relay type, if the expression has none of its own.
    borrowed: Any = None
    #: For a function's hidden parameter, the variables that it holds.
    carries: tuple[Symbolic, ...] = ()
    exported = False

    @property
    def reference(self) -> Any:
        return self.expr if self.variable is None else self.variable

    @property
    def name(self) -> str:
        reference = self.reference
        return attributes.plain(reference.name_hint) if isinstance(reference, relay.Var) else "captured"

    @cached_property
    def checked_type(self) -> Any:
        """The type that inference had given the expression when it was read, if any."""
        return getattr(self.expr, "_checked_type_", None)

    def native_type(self) -> Any:
        expr = self.expr
        checked = self.checked_type if self.borrowed is None else self.borrowed
        if checked is None and self.shown is not None and self.shown.shape is not None:
            return relay_type(self.shown)
        # Type inference gives a constant the `Any` of a parameter that it is passed for.
        if isinstance(expr, relay.Constant) and (checked is None or relay.ty.is_dynamic(checked)):
            return relay.TensorType(expr.data.shape, expr.data.dtype)
        if checked is None and isinstance(self.reference, relay.Var):
            return self.reference.type_annotation
        return checked

    def type(self) -> Type:
        return self.shown or _type(self.native_type())

    def source(self) -> str:
        return attributes.source_name(getattr(self.expr, "span", None))

    def value(self) -> np.ndarray:
        return tvm_api.array(self.expr.data)

    def constant(self, array: np.ndarray) -> Node:
        return Node("constant", RelayNative(relay.Constant(tvm_api.tensor(array), self.expr.span)))

    def copied_axes(self, node: Node) -> set[int]:
        """Returns the axes whose `newshape` is 0. Codes below -1 shift the axes after them, so those give none."""
        codes = node.attrs["newshape"] if node.native_op == "reshape" and not node.has_computed_literal else ()
        return {axis for axis, code in enumerate(codes) if code == 0} if min(codes, default=0) >= -1 else set()

    def misleading_layout(self, node: Node) -> str | None:
        """Returns a reason for a 1-D transposed convolution that calls its weights OIW: it reads them as IOW."""
        is_mislabelled = node.native_op == "nn.conv1d_transpose" and node.attrs["kernel_layout"] != "IOW"
        return "its kernel layout is not IOW" if is_mislabelled else None

    def attrs(self, node: Node) -> dict[str, Any]:
        expr = self.expr
        if node.op == "function":
            return attributes.of_function(expr)
        if node.op == "global":
            return {"name": attributes.plain(expr.name_hint)}
        if node.op == "tuple_item":
            return {"index": expr.index}
        if not node.is_op:
            return {}
        if node.has_computed_literal:
            return _of_literal(node)
        native = expr.attrs
        read = _fields.__wrapped__ if isinstance(native, DictAttrs) else _fields
        attrs = {} if native is None else dict(read(native, node.native_op))
        return attributes.normalised(node, _renamed(node, attrs))


def with_changes(node: Node, changes: Mapping[str, Any]) -> Any:
    """Returns a call's attributes with other axes or layouts, which are given as the view has them."""
    native, changes = node.native.expr.attrs, dict(changes)
    if axes := changes.pop("axes", None) if node.op.endswith("_norm") else None:
        changes["axis"] = changes.pop("channel_axis", axes[0])
    fields = {key: getattr(native, key) for key in _names(native)}
    if "exclude" in fields:
        changes["exclude"] = False
    if fields.get("out_layout") == "":
        del changes["out_layout"]
    return make_node(node.native.expr.op.attrs_type_key, **(fields | changes))


@lru_cache(maxsize=1 << 14)
def _fields(native: Any, op: str) -> dict[str, Any]:
    """Returns an attributes object as plain values. Each pass reads it again, and TVM takes a call for each number."""
    names = _FIELDS.get((op, type(native))) or _names(native)
    if not isinstance(native, DictAttrs):
        _FIELDS[op, type(native)] = names
    return {key: attributes.plain(getattr(native, key)) for key in names}


def _names(attrs: Any) -> list[str]:
    """Returns the field names of an attributes object. Some kinds lack `keys`, but TVM knows their fields."""
    names = attrs.keys() if hasattr(type(attrs), "keys") else (item.name for item in _ffi_api.AttrsListFieldInfo(attrs))
    return [str(name) for name in names]


def relay_type(kind: Type) -> Any:
    """Returns the Relay type of a tensor of the view."""
    return relay.TensorType([size if isinstance(size, int) else relay.Any() for size in kind.shape or ()], kind.dtype)


def _of_literal(node: Node) -> dict[str, Any]:
    """Returns the attributes of an op whose sizes are computed, under the names that its static form has."""
    entries = node.operands[-1].attrs["entries"]
    if node.op == "strided_slice":
        return dict(zip(("axes", "begin", "end", "strides"), map(tuple, entries.T), strict=True), slice_mode="end")
    if node.op == "arange":
        return {**dict(zip(("start", "stop", "step"), entries, strict=True)), "dtype": node.dtype}
    if node.op == "reshape":
        return {"newshape": tuple(entries), "allowzero": True}
    return {"values" if node.op == "shape_to_tensor" else "shape": tuple(entries.flat), "dtype": node.dtype}


@lru_cache(maxsize=1 << 12)
def _tensor_type(kind: tvm_api.Structural) -> Type:
    """Reads each tensor type once. Finding an equal one takes two calls into TVM, and each extent takes two more."""
    extents = tvm_api.items(kind.expr.shape)
    return Type(tuple(n.value if isinstance(n, tir.IntImm) else None for n in extents), str(kind.expr.dtype))


def _type(native: Any) -> Type:
    if isinstance(native, relay.TensorType):
        return _tensor_type(tvm_api.Structural(native))
    if isinstance(native, relay.TupleType):
        return Type(fields=tuple(_type(field) for field in native.fields))
    return Type()


def configured_rounding() -> dict[str, str]:
    """Returns the `rounding` and the `compute_dtype` of the `requantize_config` that is in force, if one is."""
    config = relay.qnn.op.current_requantize_config()
    return {key: str(getattr(config, key)) for key in ("rounding", "compute_dtype") if getattr(config, key)}


def _renamed(node: Node, attrs: dict[str, Any]) -> dict[str, Any]:
    match node.native_op:
        case "nn.dense":
            attrs.update(transpose_a=False, transpose_b=True)
        case "nn.layer_norm":
            attrs["axes"] = (attrs.pop("axis"),)
        case "nn.batch_norm":
            attrs["training"] = False
        case "nn.group_norm" | "nn.instance_norm":
            rank = len(node.inputs[0].shape)
            channel = attrs["channel_axis"] = attrs.pop("axis") % max(rank, 1)
            # Relay averages each group over only the axes after the channels.
            first = channel if node.native_op == "nn.group_norm" else 1
            attrs["axes"] = tuple(axis for axis in range(first, rank) if axis != channel)
        case "nn.pad" if node.inputs[1].is_constant:
            attrs["pad_value"] = node.inputs[1].value.item()
        case "qnn.requantize" | "qnn.add" | "qnn.subtract" | "qnn.mul" | "qnn.concatenate":
            # The caller's `requantize_config` decides what the op leaves open.
            attrs |= {key: value for key, value in configured_rounding().items() if attrs.get(key, "None") == "None"}
        case "strided_slice" if attrs["axes"] is None:
            attrs["axes"] = tuple(range(len(node.inputs[0].shape)))
    return attrs

"""Attributes as plain Python values, under the same names for both generations."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import Any

import numpy as np
import tvm

from relayx.compat import tvm_api
from relayx.graph.ops import Kind, op_def
from relayx.graph.view import Node


def plain(value: Any) -> Any:
    """Converts TVM's numbers, strings and arrays to Python's. Anything else is returned as it is."""
    if isinstance(value, str | tvm_api.DataType):
        return "".join(str(value))  # TVM 0.19 has a subclass of str, which `str` keeps.
    if isinstance(value, tvm_api.tir.IntImm | tvm_api.tir.FloatImm | tvm_api.StringImm):
        return value.value
    if isinstance(value, tvm.ir.Array | list | tuple):
        return tuple(plain(item) for item in value)
    return value


def of_function(function: Any) -> dict[str, Any]:
    """Returns the attributes of a function or a module."""
    attrs = function.attrs
    return {} if attrs is None else {str(key): plain(value) for key, value in attrs.items()}


def rows_of(mod: Any, key: str) -> list[list[Any]]:
    """Returns the fields of each record that `with_rows` stored."""
    stored = of_function(mod).get(key)
    return [] if stored is None else list(json.loads(stored.numpy().tobytes()))


def with_rows(mod: Any, key: str, records: Iterable[Any]) -> Any:
    """Keep dataclasses with a module. They are stored as a tensor, which TVM's printers leave out."""
    text = json.dumps([*map(astuple, records)])
    return mod.with_attr(key, tvm_api.tensor(np.frombuffer(text.encode(), "uint8")))


def source_name(span: Any) -> str:
    while isinstance(span, tvm.ir.SequentialSpan):
        span = span.spans[0] if len(span.spans) else None
    return "" if span is None or span.source_name is None else plain(span.source_name.name)


def normalised(node: Node, native: Mapping[str, Any]) -> dict[str, Any]:
    """Normalises a call's attributes by the rules that both generations share, once a dialect has renamed them."""
    attrs = dict(native)
    known = node.inputs and node.inputs[0].type.shape is not None
    rank = len(node.inputs[0].shape) if known else 0
    if "out_dtype" in attrs and attrs["out_dtype"] in ("", "void"):
        attrs["out_dtype"] = None
    if "out_layout" in attrs:
        attrs["out_layout"] = attrs["out_layout"] or attrs.get("data_layout") or attrs.get("layout")
    if not known:
        return attrs
    if op_def(node.op).kind is Kind.REDUCTION:
        axes = attrs["axis"]
        chosen = set(range(rank)) if axes is None else {axis % max(rank, 1) for axis in axes}
        exclude = attrs.pop("exclude", False) and axes is not None
        attrs["axis"] = tuple(axis for axis in range(rank) if (axis in chosen) != bool(exclude))
    elif node.op == "transpose":
        axes = range(rank)[::-1] if attrs["axes"] is None else attrs["axes"]
        attrs["axes"] = tuple(axis % rank for axis in axes)
    elif "padding" in attrs and "strides" in attrs and rank > 2:
        # Every window op gets one stride and dilation for each axis, and all paddings before, then after.
        spatial = len(attrs.get("pool_size") or ()) if "pool_size" in attrs else rank - 2
        spatial = max(spatial, rank - 2) if spatial == 1 else spatial
        for key, count in (("padding", 2 * spatial), ("strides", spatial), ("dilation", spatial)):
            if attrs.get(key) and count % len(attrs[key]) == 0:
                attrs[key] = attrs[key] * (count // len(attrs[key]))
    return attrs

"""A model's inputs and outputs, and the checking of the arrays that a caller passes."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relayx import dialects
from relayx.dialects.attributes import of_function
from relayx.errors import Error, summary
from relayx.graph.view import Symbolic, Type


@dataclass(frozen=True)
class Port:
    """An input or an output of a model. An extent is an int, the name of a dynamic one, or None."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: str | None

    @cached_property
    def _kind(self) -> tuple[Any, np.dtype | None]:
        return self.shape, np.dtype(self.dtype) if self.dtype in np.sctypeDict else None


def of(mod: Any) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs of a typed module."""
    graph = dialects.of(mod).read(mod["main"])
    labels: dict[str, dict[Any, int]] = {}

    def label(extent: Any) -> Any:
        """Relax lets different variables have one name."""
        if not isinstance(extent, Symbolic):
            return extent
        alike = labels.setdefault(extent, {})
        return "".join(extent) + "'" * alike.setdefault(frozenset(extent.variables), len(alike))

    def port(name: str, kind: Type) -> Port:
        return Port(name, kind.shape and tuple(map(label, kind.shape)), kind.dtype)

    inputs = [port(node.native.name, node.type) for node in graph.inputs]
    results = graph.result.type.tensors()
    if any(node.type == type(node.type)() or node.type.fields is not None for node in graph.inputs):
        raise Error(
            "a parameter of `main` is a tuple, a shape or the like; a Model takes tensors, so give it only those"
        )
    if dynamic := [node.native.name for node in graph.inputs if not node.type.has_only((int, Symbolic))]:
        warnings.warn(
            f"{', '.join(dynamic)}: the shape is dynamic, and such ops get TVM's generic kernels, which are "
            "many times slower; give the shapes in `inputs`",
            stacklevel=3,
        )
    names = of_function(mod["main"]).get("output_tensor_names", ())
    names = names if len(set(names)) == len(results) else [f"output{i}" for i in range(len(results))]
    return inputs, [port(name, kind) for name, kind in zip(names, results, strict=True)]


def bind(ports: Sequence[Port], arrays: Sequence[Any], named: Mapping[str, Any]) -> list[np.ndarray]:
    """One contiguous, aligned and writable array for each port."""
    if named or len(arrays) != len(ports):
        arrays = _in_order(ports, arrays, named)
    extents: dict[str, int] = {}
    bound = list(arrays)
    for position, port in enumerate(ports):
        value = bound[position]
        if not (type(value) is np.ndarray and (value.shape, value.dtype) == port._kind and value.flags.carray):
            bound[position] = _checked(port, _as_array(port, value), extents)
    return bound


def _in_order(ports: Sequence[Port], arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    names = [port.name for port in ports]
    if not arrays and list(named) == names:
        return list(named.values())
    listing = f"the model's inputs are {', '.join(map(repr, names)) or 'none'}"
    if len(arrays) > len(names):
        raise Error(f"{len(arrays)} arrays were given, but {listing}")
    for name in named:
        if name not in names:
            raise Error(f"there is no input named {name!r}; {listing}")
        if name in names[: len(arrays)]:
            raise Error(f"the input {name!r} was given twice, by position and by name; give it once")
    if missing := [name for name in names[len(arrays) :] if name not in named]:
        raise Error(f"no array was given for {', '.join(map(repr, missing))}; {listing}")
    return [*arrays, *(named[name] for name in names[len(arrays) :])]


def _as_array(port: Port, value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    try:
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value.detach() if hasattr(value, "detach") else value)
        array = np.asarray(value)
    except Exception as error:
        raise Error(f"cannot read the input {port.name!r} ({summary(error)}); pass an array on the CPU") from None
    # Python's numbers have no width of their own.
    if (
        isinstance(value, list | tuple | int | float)
        and port.dtype
        and np.can_cast(array.dtype, port.dtype, "same_kind")
    ):
        converted = array.astype(port.dtype)
        return converted if converted.dtype.kind == "f" or np.array_equal(converted, array) else array
    return array


def _checked(port: Port, array: np.ndarray, extents: dict[str, int]) -> np.ndarray:
    if port.dtype is not None and array.dtype != port.dtype:
        raise Error(
            f"the input {port.name!r} has dtype {array.dtype}, but the model takes {port.dtype}; "
            f"convert it with .astype({port.dtype!r})"
        )
    if port.shape is not None and array.shape != port.shape:
        fits = array.ndim == len(port.shape) and all(
            wanted is None or found == (extents.setdefault(wanted, found) if isinstance(wanted, str) else wanted)
            for found, wanted in zip(array.shape, port.shape, strict=True)
        )
        if not fits:
            raise Error(
                f"the input {port.name!r} has shape {array.shape}, but the model takes {port.shape}; "
                "reshape it, or compile the model for this shape"
            )
    return array if array.flags.carray else np.array(array, order="C")

"""Reads a TFLite file's graphs into plain data. Weights stay views of the file's bytes."""

import functools
import math
import re
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from relayx.errors import Error
from relayx.frontends import formats
from relayx.frontends.common.support import MAX_NODES
from relayx.frontends.common.tensors import ELEMENT_TYPES, check_size
from relayx.frontends.common.values import constant
from relayx.frontends.tflite.sparse import densified
from relayx.frontends.tflite.tensors import COMPLEX, Tensor

try:
    import tflite
except ImportError:
    raise Error("reading TFLite needs the package `tflite`: pip install tflite") from None

_EMPTY_TABLE = b"\4\0\4\0\4\0\0\0"  # a flatbuffer table, at offset 4, in which every field has its default
_BUILTIN_CODE = 10  # its place in the field table of an OperatorCode
_STATE = "a state that lasts from call to call"
_NOT_FIELDS = re.compile(r"^(_|Init$|GetRootAs)|(BufferHasIdentifier|AsNumpy|IsNone|Length)$")


@dataclass(frozen=True)
class Options:
    """An op's options by their names in the schema. The set ones are those that differ from their default."""

    values: dict[str, Any]
    set: frozenset[str]
    #: The options of a custom op, in a format of its own.
    custom: bytes = b""


@dataclass(frozen=True)
class Operator:
    op: str
    layer: str  # ops have no names, so each goes by its first output
    inputs: list[int]  # -1 for one that is left out
    outputs: list[int]
    options: Options
    native: Any
    code: str  # of a custom op
    intermediates: list[int]  # tensors without values, which hold the scales inside a fused op


@dataclass(frozen=True)
class Graph:
    tensors: dict[int, Tensor]
    operators: list[Operator]
    inputs: list[int]
    outputs: list[int]
    model: Any
    native: Any


class File:
    def __init__(self, path: Path) -> None:
        self._path, self._content = path, formats.read(path)
        with self._reading():
            self._model = tflite.Model.GetRootAs(self._content, 0)
            found = map(self._model.SignatureDefs, range(self._model.SignatureDefsLength()))
            #: The index of each signature's graph.
            self.signatures = {item.SignatureKey().decode(errors="replace"): item.SubgraphIndex() for item in found}

    def graph(self, index: int) -> Graph:
        """Returns a graph with tensors of its own, of which only the constants hold values."""
        with self._reading():
            return _graph(self._content, self._model, _item(self._model, "Subgraphs", index))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (struct.error, ValueError, TypeError, LookupError, OverflowError, AttributeError):
            name = repr(str(self._path))
            raise Error(f"{name} is a truncated or damaged TFLite model: download or convert it again") from None


def read_graph(path: Path) -> Graph:
    """Reads the graph that an interpreter runs when it is given no signature."""
    return File(path).graph(0)


def _graph(content: bytes, model: Any, main: Any) -> Graph:
    if main.OperatorsLength() > MAX_NODES:
        raise Error(f"the model has over {MAX_NODES:,} nodes: split it")
    tensors: dict[int, Tensor] = {}

    def used(owner: Any, field: str) -> list[int]:
        indices = _vector(owner, field).tolist()
        for index in indices:
            if index not in tensors and (index != -1 or owner is main or field == "Outputs"):
                tensors[index] = _tensor(content, model, _item(main, "Tensors", index), index)
        return indices

    operators = []
    for native in map(main.Operators, range(main.OperatorsLength())):
        inputs, outputs = used(native, "Inputs"), used(native, "Outputs")
        inner = used(native, "Intermediates")
        kind = _item(model, "OperatorCodes", native.OpcodeIndex())
        op, code = _op_name(kind), (kind.CustomCode() or b"").decode(errors="replace")
        op = custom_name(code) if op == "CUSTOM" else op
        layer = tensors[outputs[0]].name if outputs else op
        operators.append(Operator(op, layer, inputs, outputs, _options(native), native, code, inner))
    if not main.OutputsLength() and not any(operator.op == "ASSIGN_VARIABLE" for operator in operators):
        raise ValueError("no outputs")
    graph = Graph(tensors, operators, used(main, "Inputs"), used(main, "Outputs"), model, main)
    computed = {index for operator in operators for index in operator.outputs}.difference(graph.outputs)
    for index in tensors.keys() - computed:
        if tensors[index].dtype == COMPLEX:
            tensors[index].unsupported = f"the type {COMPLEX} as an input, a result or a weight"
    readers = Counter([*graph.outputs, *(index for operator in operators for index in operator.inputs)])
    for operator in (operator for operator in operators if operator.op == "UNIDIRECTIONAL_SEQUENCE_LSTM"):
        for index in operator.inputs[18:20]:
            if index in tensors and readers[index] == 1 and tensors[index].unsupported == _STATE:
                tensors[index].unsupported, tensors[index].is_variable = "", True
    return graph


def _item(owner: Any, field: str, index: int) -> Any:
    """Reads one item of a vector with a bounds check, which the generated readers lack."""
    if not 0 <= index < getattr(owner, f"{field}Length")():
        raise IndexError(field)
    return getattr(owner, field)(index)


def _vector(owner: Any, field: str) -> np.ndarray:
    """Reads a vector as an array. The generated readers return 0 for one that is absent."""
    values = 0 if owner is None else getattr(owner, f"{field}AsNumpy")()
    return np.empty(0, "int32") if isinstance(values, int) else values


@functools.cache
def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name[0] != "_"}


def _op_name(code: Any) -> str:
    """Names an op by the larger of its two codes. The package's `BuiltinCode` can return the other, and so ADD."""
    offset = code._tab.Offset(_BUILTIN_CODE)
    [newer] = struct.unpack_from("<i", code._tab.Bytes, code._tab.Pos + offset) if offset else [0]
    number = max(newer, code.DeprecatedBuiltinCode())
    return _names(tflite.BuiltinOperator).get(number, f"op {number}")


def custom_name(code: str) -> str:
    """Returns the name under which a custom op goes, which no built-in op can have."""
    return f"custom op {code!r}"


def _tensor(content: bytes, model: Any, native: Any, index: int) -> Tensor:
    name = (native.Name() or b"").decode(errors="replace") or f"tensor{index}"
    dtype = _names(tflite.TensorType).get(native.Type(), f"number {native.Type()}").lower()
    shape = tuple(_vector(native, "Shape").tolist())
    check_size(shape, f"tensor {name!r}")
    sizes = _vector(native, "ShapeSignature").tolist() or shape
    signature = tuple(None if open_ < 0 else size for open_, size in zip(sizes, shape, strict=True))
    quantisation = native.Quantization()
    features = {
        _STATE: native.IsVariable(),
        "blockwise or custom quantisation": quantisation is not None and quantisation.DetailsType(),
    }
    scales, zeros = _vector(quantisation, "Scale"), _vector(quantisation, "ZeroPoint")
    axis = quantisation.QuantizedDimension() if quantisation else 0
    tensor = Tensor(name, dtype, shape, signature, scales, zeros, axis, next(filter(features.get, features), ""))
    buffer = _item(model, "Buffers", native.Buffer())
    is_outside = buffer.Offset() > 1  # models over 2 GiB keep their weights after the flatbuffer
    data = np.frombuffer(content, "uint8", buffer.Size(), buffer.Offset()) if is_outside else _vector(buffer, "Data")
    if native.Sparsity() is not None and dtype in ELEMENT_TYPES:
        tensor.held = constant(densified(native.Sparsity(), np.frombuffer(data, dtype), shape))
    elif (data.size or not math.prod(shape)) and dtype in ELEMENT_TYPES and not tensor.unsupported:
        tensor.held = constant(np.frombuffer(data, dtype, math.prod(shape)).reshape(shape))
    return tensor


def _options(operator: Any) -> Options:
    table, code = operator.BuiltinOptions(), operator.BuiltinOptionsType()
    kind = getattr(tflite, _names(tflite.BuiltinOptions).get(code, "NONE"), None)
    if table is None or kind is None:
        return Options({}, frozenset(), _vector(operator, "CustomOptions").tobytes())
    values, defaults = _fields(kind, table.Bytes, table.Pos), _fields(kind, _EMPTY_TABLE, 4)
    return Options(values, frozenset(name for name in values if values[name] != defaults[name]))


def _fields(kind: type, content: bytes, position: int) -> dict[str, Any]:
    table = kind()
    table.Init(content, position)
    return {
        re.sub("(?<=.)(?=[A-Z])", "_", field).lower(): (
            _vector(table, field).tolist() if hasattr(kind, f"{field}AsNumpy") else getattr(table, field)()
        )
        for field in vars(kind)
        if not _NOT_FIELDS.search(field)
    }

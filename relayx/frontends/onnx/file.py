"""Reads an ONNX file, and says what a file is when it is not one."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from relayx.errors import Error

_LARGEST_FILE = 2**31  # protobuf's limit; larger models keep their weights in external data

# Content is matched in lower case, without leading white space.
_IMPOSTORS: dict[tuple[bytes, ...], str] = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the model: run `git lfs pull`",
    (b"<!doctype", b"<html", b"<head", b"<?xml"): "a web page, not the model: download the raw file",
    (b"pk\x03\x04",): "a zip archive or a PyTorch file: unpack it, or export the model to ONNX",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickled checkpoint: export the model to ONNX",
    (b"\x1f\x8b",): "compressed with gzip: unpack it",
    (b"\x89hdf",): "an HDF5 file: export the model to ONNX",
}


def read_model(path: Path) -> onnx.ModelProto:
    """The model in a file, whatever its suffix. External data is left where it is."""
    name = repr(str(path))
    try:
        if path.is_dir():
            raise Error(f"{name} is a directory: pass the ONNX file inside it")
        size = path.stat().st_size
        if not path.is_file():
            raise Error(f"{name} is not a regular file: pass the path of an ONNX file")
        if size == 0:
            raise Error(f"{name} is empty: download or export the model again")
        with path.open("rb") as file:
            _refuse_impostor(name, file.read(256))
        if size >= _LARGEST_FILE:
            raise Error(f"{name} is over ONNX's limit of 2 GiB: pass the model's own file, not its external data")
        model = onnx.ModelProto.FromString(path.read_bytes())
    except FileNotFoundError:
        raise Error(f"{name} does not exist: check the path") from None
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph") or not model.opset_import:
        raise Error(f"{name} is truncated, damaged or not an ONNX model: download or export it again")
    return model


def _refuse_impostor(name: str, head: bytes) -> None:
    if head[4:8] == b"TFL3":
        raise Error(f"{name} is a TFLite model: convert it to ONNX")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for marks, description in _IMPOSTORS.items():
        if text.startswith(marks):
            raise Error(f"{name} is {description}")

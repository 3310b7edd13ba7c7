"""Code for 64-bit Arm, run under qemu-user."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ir import RELAY, assert_close
from oracle import Onnx, kernels, reference

import relayx

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
needs_emulator = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}"
)


def emulate(saved, arrays, folder):
    with zipfile.ZipFile(saved) as archive:
        archive.extractall(folder)
    manifest = json.loads((folder / "relayx.json").read_text())
    weights = [
        np.fromfile(folder / f"weights/{i}", kind["dtype"]).reshape(kind["shape"])
        for i, kind in enumerate(manifest["weights"])
    ]
    tensors = [*arrays, *weights, *(np.zeros(port["shape"], "float32") for port in manifest["outputs"])]
    files = [folder / f"{i}.{tensor.dtype}" for i, tensor in enumerate(tensors)]
    arguments = []
    for i in manifest["shortcut"]["arguments"]:
        tensors[i].tofile(files[i])
        arguments += [files[i], *map(str, (tensors[i].ndim, *tensors[i].shape))]
    runner, symbol = folder / "run", ("" if RELAY else "__tvm_ffi_") + manifest["shortcut"]["symbol"]
    subprocess.run([COMPILER, f"-DRELAY={RELAY:d}", Path(__file__).with_name("run_kernel.c"), "-o", runner], check=True)
    emulator = [EMULATOR, "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]
    subprocess.run([*emulator, runner, folder / "model.so", symbol, *arguments], check=True)
    results = [
        np.fromfile(file, tensor.dtype).reshape(tensor.shape) for file, tensor in zip(files, tensors, strict=True)
    ]
    return results[len(arrays) + len(weights) :]


@needs_emulator
def test_every_kind_of_kernel_is_right_with_neon(tmp_path, monkeypatch):
    g = Onnx()
    x = g.Relu(g.Conv(g.input(1, 3, 37, 45), g.random(50, 3, 3, 3) / 5, g.random(50), pads=[1] * 4))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2])
    x = g.Conv(x, g.random(48, 50, 3, 3) / 20, pads=[1] * 4)
    image = g.Sigmoid(g.Conv(x, g.random(48, 1, 3, 3), group=48, strides=[2, 2]))
    tokens = g.Transpose(g.Reshape(image, np.array([48, -1])))
    tokens = g.LayerNormalization(tokens, g.random(48), g.random(48))
    query, key, value = (g.MatMul(tokens, g.random(48, 22) / 12) for _ in "qkv")
    mixed = g.MatMul(g.Softmax(g.MatMul(query, g.Transpose(key))), value)
    source = g.model(g.Erf(mixed), g.Tanh(g.GlobalAveragePool(image)))

    model = relayx.compile(source, target="llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1")
    assert {"convolution", "pool", "winograd", "depthwise", "rows", "matmul", "attention"} <= set(kernels(model))
    assert "<4 x float> @llvm.fmuladd" in model.source(relayx.regions(model.module)[0].name)
    monkeypatch.setenv("CC", COMPILER)
    model.save(tmp_path / "arm.rx")
    assert_close(emulate(tmp_path / "arm.rx", list(g.feed.values()), tmp_path), reference(source, g.feed), 2e-5)

"""Other kinds of model beside ONNX Runtime and OpenVINO: grouped, upsampling, short, quantised and bfloat16."""

import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from benchmarks import networks
from benchmarks.backends import without_bfloat16
from benchmarks.contenders import Entrant, parsed, parser, race
from benchmarks.networks import Feed, Graph

Network = tuple[onnx.ModelProto, Feed]


def unet() -> Network:
    g = Graph()

    def block(x: str, inputs: int, outputs: int) -> str:
        for count in (inputs, outputs):
            x = g.op("Relu", g.conv(x, count, outputs, (3, 3), (1, 1)))
        return x

    levels = [block("x", 3, 32)]
    for width in (64, 128, 256):
        levels.append(block(g.op("MaxPool", levels[-1], kernel_shape=(2, 2), strides=(2, 2)), width // 2, width))
    x = levels.pop()
    for width in (128, 64, 32):
        x = g.op("ConvTranspose", x, g.random(2 * width, width, 2, 2, scale=width**-0.5), strides=(2, 2))
        x = block(g.op("Concat", levels.pop(), x, axis=1), 2 * width, width)
    return g.model({"x": g.random(1, 3, 256, 256)}, g.conv(x, 32, 2, (1, 1), (1, 1)))


def lstm(steps: int = 50, width: int = 256) -> Network:
    g, x = Graph(), "x"
    for inputs in (width, 2 * width):
        weights = (g.random(2, 4 * width, count, scale=count**-0.5) for count in (inputs, width))
        x = g.op("LSTM", x, *weights, g.random(2, 8 * width, scale=0.1), direction="bidirectional", hidden_size=width)
        x = g.op("Reshape", x, np.array([-1, 1, 2 * width]))
    return g.model({"x": g.random(steps, 1, width)}, x)


def quantised(name: str, reduce_range: bool = True) -> Network:
    """By ONNX Runtime's tool, in the QDQ form. Unless weights are reduced to 7 bits, its kernels for AVX2 saturate."""
    from onnxruntime import quantization

    model, feed = networks.NETWORKS[name]()
    reader = SimpleNamespace(get_next=partial(next, iter([feed]), None))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        quantization.quant_pre_process(model, path, skip_symbolic_shape=True)
        options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        quantization.quantize_static(path, path, reader, reduce_range=reduce_range, **options)
        return onnx.load(path), feed


MODELS: dict[str, Callable[[], Network]] = {
    "ResNeXt-50": lambda: networks.resnet([3, 4, 6, 3], bottleneck=True, groups=32),
    "U-Net": unet,
    "LSTM": lstm,
    "MiniLM, 1 token": lambda: (networks.NETWORKS["MiniLM"]()[0], networks.tokens(1)),
    "MiniLM, 8 tokens": lambda: (networks.NETWORKS["MiniLM"]()[0], networks.tokens(8)),
    "MiniLM, 8 bits": lambda: (onnx.load(networks.download("onnx/model_quantized.onnx")), networks.tokens()),
    "ResNet-50, 8 bits": partial(quantised, "ResNet-50"),
    "MobileNetV2, 8 bits": partial(quantised, "MobileNetV2"),
    "ResNet-18, 8 bits": partial(quantised, "ResNet-18"),
    "ResNet-50, full range": partial(quantised, "ResNet-50", reduce_range=False),
}
#: These are run in bfloat16, except by ONNX Runtime, which has no such kernels.
ROUNDED = {f"{name}, bfloat16": networks.NETWORKS[name] for name in ("ResNet-50", "MiniLM", "BERT-base")}


def main() -> None:
    models = MODELS | ROUNDED
    arguments = parsed(parser(__doc__), models)
    logging.disable(logging.WARNING)
    print("| Model | Build | relayx, ms | Speed over ONNX Runtime | OpenVINO | Error | OpenVINO's | Compile, s |")
    print("|---" * 8 + "|")
    for name in arguments.models or (MODELS if without_bfloat16() else models):
        own, peer = ({"precision": "bfloat16"}, {"precision": "bf16"}) if name in ROUNDED else ({}, {})
        with tempfile.TemporaryDirectory() as folder:
            networks.save(*models[name](), Path(folder))
            entrant = partial(Entrant, folder=Path(folder))
            builds = [entrant("relayx", python=python, options=own) for python in arguments.python or [sys.executable]]
            reference, openvino, *results = race(
                [entrant("onnxruntime"), entrant("openvino", options=peer), *builds], arguments.rounds
            )
        for ours in results:
            speeds = f"{ours.milliseconds:.3g} | {ours.speed_over(reference):.2f} | {ours.speed_over(openvino):.2f}"
            errors = f"{ours.error_from(reference):.0e} | {openvino.error_from(reference):.0e}"
            print(f"| {name} | {ours.name} | {speeds} | {errors} | {ours.compile_seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()

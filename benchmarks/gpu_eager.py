"""The timed models in plain PyTorch, with random weights. A GPU machine may have neither onnx nor transformers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _normed(inputs: int, outputs: int, size: Sequence[int], stride: Any) -> list[nn.Module]:
    convolution, norm = (nn.Conv3d, nn.BatchNorm3d) if len(size) == 3 else (nn.Conv2d, nn.BatchNorm2d)
    return [convolution(inputs, outputs, size, stride, [n // 2 for n in size], bias=False), norm(outputs)]


class _Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, video: bool) -> None:
        super().__init__()
        rank, layers, channels = 2 + video, [], inputs
        bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        for outputs, size, step in [(width, 3, stride), (width, 3, 1)] if video else bottleneck:
            layers += [*_normed(channels, outputs, [size] * rank, step), nn.ReLU(inplace=True)]
            channels = outputs
        self.body, self.channels = nn.Sequential(*layers[:-1]), channels
        self.skip = nn.Sequential(*_normed(inputs, channels, [1] * rank, stride) * ((inputs, stride) != (channels, 1)))

    def forward(self, x: Any) -> Any:
        return self.body(x).add_(self.skip(x)).relu_()


def _resnet(depths: Sequence[int], video: bool) -> nn.Module:
    stem = _normed(3, 64, (3, 7, 7), (1, 2, 2)) if video else _normed(3, 64, (7, 7), 2)
    layers, channels = [*stem, nn.ReLU(inplace=True), *([] if video else [nn.MaxPool2d(3, 2, 1)])], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Residual(channels, 64 << stage, 2 if stage and not block else 1, video))
            channels = layers[-1].channels
    pool = nn.AdaptiveAvgPool3d(1) if video else nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, pool, nn.Flatten(), nn.Linear(channels, 400 if video else 1000))


class _Encoder(nn.Module):
    """One layer of a BERT, as `transformers` runs it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.projections = heads, nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.mix, self.first_norm, self.second_norm = nn.Linear(width, width), nn.LayerNorm(width), nn.LayerNorm(width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Any, mask: Any) -> Any:
        parts = [project(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for project in self.projections]
        mixed = functional.scaled_dot_product_attention(*parts, mask).transpose(1, 2).flatten(2)
        x = self.first_norm(self.mix(mixed) + x)
        return self.second_norm(self.feed(x) + x)


class _MiniLM(nn.Module):
    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.words, self.kinds, self.places = (nn.Embedding(count, width) for count in (30522, 2, 512))
        self.norm, self.layers = nn.LayerNorm(width), nn.ModuleList(_Encoder(width, 12) for _ in range(6))

    def forward(self, ids: Any, mask: Any, kinds: Any) -> Any:
        x = self.norm(self.words(ids) + self.kinds(kinds) + self.places.weight[: ids.shape[1]])
        mask = (1.0 - mask[:, None, None]) * -1e4
        for layer in self.layers:
            x = layer(x, mask)
        return x


class _LstmCell(nn.Module):
    def forward(self, i: Any, f: Any, g: Any, o: Any, cx: Any) -> Any:
        cy = torch.sigmoid(f) * cx + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(cy), cy


EAGER: dict[str, Callable[[], nn.Module]] = {
    "ResNet-50": lambda: _resnet([3, 4, 6, 3], video=False),
    "R3D-18": lambda: _resnet([2, 2, 2, 2], video=True),
    "MiniLM": _MiniLM,
    "LSTM cell (256, 1024)": _LstmCell,
}

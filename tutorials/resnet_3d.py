"""
A 3D ResNet from PyTorch
========================

Video networks convolve and pool over time as well as space. This tutorial compiles one straight from its
``nn.Module``, and saves it.
"""

# %%
# The network
# -----------
# A stem and one residual block, with random weights. A full R3D-18 has eight such blocks.

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import relayx


def conv(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv3d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm3d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(conv(inputs, outputs, 3, 2), nn.ReLU(), conv(outputs, outputs, 3))
        self.downsample = conv(inputs, outputs, 1, 2)

    def forward(self, x):
        return torch.relu(self.body(x) + self.downsample(x))


torch.manual_seed(0)
stem = nn.Sequential(conv(3, 8, 3), nn.ReLU(), nn.MaxPool3d(2))
net = nn.Sequential(stem, Block(8, 16), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(16, 10)).eval()
clip = torch.randn(1, 3, 8, 16, 16)  # batch, colour, frames, height, width
with torch.no_grad():
    expected = net(clip)

# %%
# Compile it
# ----------
# The module must be in evaluation mode, and an example fixes the shape. The whole network becomes one region of
# the CPU back end, with its batch norms folded into the convolutions.

model = relayx.compile(net, (clip,))
[region] = relayx.regions(model.module)
print(region.name, region.ops)
assert region.ops.count("nn.conv3d") == 4 and "nn.batch_norm" not in region.ops
assert not relayx.refusals(model.module)
np.testing.assert_allclose(model(clip), expected, atol=1e-5)

# %%
# Save it
# -------
# The file holds machine code and packed weights. It runs without PyTorch.

with tempfile.TemporaryDirectory() as folder:
    model.save(Path(folder, "video.rx"))
    loaded = relayx.Model.load(Path(folder, "video.rx"))
    np.testing.assert_array_equal(loaded(clip.numpy()), model(clip))

# %%
# Or stay in PyTorch
# ------------------
# ``torch.compile(net, backend="relayx")`` gives the same kernels behind an ordinary module, which follows changes
# of shapes and weights. See :doc:`/torch-compile`.

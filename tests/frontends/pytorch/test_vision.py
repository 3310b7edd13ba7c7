"""Images of any size, and the ops of torchvision's detectors. ONNX Runtime computes those, under their own schemas."""

import types

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

import relayx
from tests.support.eager import Function, agree, check_one_build, refusal
from tests.support.loading import slow_on_relay
from tests.support.onnx_models import parse
from tests.support.oracle import reference


@slow_on_relay
def test_interpolation_of_any_size():
    def resize(x):
        height, width = x.shape[2:]
        grid = torch.arange(30.0).sin().reshape(1, 1, 5, 6)
        return [
            interpolate(grid, (height // 2, width), mode="bicubic"),
            interpolate(x, (9, 7), mode="bilinear", align_corners=True),
            interpolate(x, (9, 7), mode="bicubic", antialias=True),
            interpolate(x, scale_factor=(2, 0.7)),
            interpolate(x, (width, 22), mode="nearest-exact"),
        ]

    feeds = [(torch.randn(1, 2, *sizes),) for sizes in [(8, 11), (30, 6), (13, 26)]]
    check_one_build(Function(resize), *feeds, dynamic=[2, 3])


def in_onnx(node, *tensors, **weights):
    names = [f"x{i}" for i in range(len(tensors))]
    inputs = ", ".join(
        f"{'float' if x.is_floating_point() else 'int64'} {name}" for name, x in zip(names, tensors, strict=True)
    )
    model = parse(f"g ({inputs}) => (y) {{ y = {node} }}", 19, **weights)
    for info in model.graph.input:
        info.type.tensor_type.ClearField("shape")
    return torch.from_numpy(reference(model, {name: x.numpy() for name, x in zip(names, tensors, strict=True)})[0])


def nms(boxes, scores, overlap):
    node = "NonMaxSuppression(x0, x1, most, overlap)"
    return in_onnx(node, boxes[None], scores[None, None], most=[len(boxes)], overlap=np.float32([overlap]))[:, 2]


def roi_align(x, regions, scale, height, width, samples, aligned):
    mode = "half_pixel" if aligned else "output_half_pixel"
    sizes = f"output_height = {height}, output_width = {width}, sampling_ratio = {max(samples, 0)}"
    node = f'RoiAlign<{sizes}, spatial_scale = {scale}, coordinate_transformation_mode = "{mode}">(x0, x1, x2)'
    return in_onnx(node, x, regions[:, 1:], regions[:, 0].long())


@pytest.fixture
def torchvision():
    if hasattr(torch.ops.torchvision, "nms"):
        yield torch.ops.torchvision
        return
    with torch.library._scoped_library("torchvision", "DEF") as library:
        library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        library.define(
            "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
            "int sampling_ratio, bool aligned) -> Tensor"
        )
        fakes = {
            nms: lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.int64),
            roi_align: lambda x, regions, _, *sizes: x.new_empty(regions.shape[0], x.shape[1], *sizes[:2]),
        }
        for function, fake in fakes.items():
            library.impl(function.__name__, function, "CPU")
            torch.library.register_fake(f"torchvision::{function.__name__}", fake, lib=library)
        yield torch.ops.torchvision


def test_a_detector(torchvision):
    def detect(x, corners, scores):
        boxes = torch.cat([corners, corners + 6], 1)[scores > 0]
        kept = torchvision.nms(boxes, scores[scores > 0], 0.3)
        regions = torch.cat([(kept[:, None] % 2).float(), boxes[kept]], 1)
        return kept, torchvision.roi_align(x, regions, 0.5, 2, 3, -1, True)

    feeds = [(torch.randn(2, 3, 9, 9), torch.rand(20, 2) * 12, torch.randn(20)) for _ in range(2)]
    check_one_build(Function(detect), *feeds, (*feeds[0][:2], torch.arange(-18.0, 2)))


def _batched_nms_coordinate_trick(x):
    return x if x.numel() == 0 else x - x.max()


def test_branches_on_whether_a_selection_is_empty():
    short_cut = types.FunctionType(_batched_nms_coordinate_trick.__code__, {"__name__": "torchvision.ops.boxes"})

    class Select(torch.nn.Module):
        def forward(self, x):
            return short_cut(x[x > 2]), found * 2 if len(found := x[x > 0]) else x

    model = relayx.compile(select := Select().eval(), (x := torch.arange(-1.0, 5),))
    assert "len" not in globals()
    agree(model, select, x)
    agree(model, select, x / 4)
    with pytest.raises(relayx.Error, match="the model's assertions"):
        model(-x.abs())
    branch = Function(lambda x: x if x[x > 0].shape[0] > 2 else -x)
    assert "depend on the values in a tensor, in <lambda> (test_vision.py, line" in refusal(branch, (x,))


def test_a_crop_whose_bounds_are_data():
    crop, x = Function(lambda x, box: x[box[0] : box[2], box[1] : box[3]] * 2), torch.randn(6, 7)
    model = relayx.compile(crop, (x, torch.tensor([1, 2, 4, 7])))
    for box in ([1, 2, 4, 7], [-2, 0, 9, -1], [3, 1, 2, 2]):
        agree(model, crop, x, torch.tensor(box))

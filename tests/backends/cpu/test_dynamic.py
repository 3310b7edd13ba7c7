"""One build for any batch, length or image size."""

import numpy as np
import pytest

import relayx
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.kernels import gemm, tiles, winograd, winograd_3d
from relayx.backends.toolkit.views import Tensor, View
from relayx.compat.tvm_api import Structural
from relayx.graph.dim import Symbolic, to_index
from tests.support.ir import RELAY, assert_close, dynamic, module, random, relax_only
from tests.support.oracle import MACHINES, Onnx, reference


@pytest.fixture
def machine(machine):
    if RELAY and machine != 1:
        pytest.skip("the kernels are the same on both generations, so Relay tests one vector width")
    return machine


def dense(g, x, inputs, outputs):
    return g.Add(g.MatMul(x, g.random(inputs, outputs) / inputs**0.5), g.random(outputs))


def test_a_transformer_block_at_any_batch_and_length(machine):
    g = Onnx(machine)
    x, mask = g.dynamic("batch", "length", 40), g.dynamic("batch", 1, 1, "length")

    def heads(order):
        return g.Transpose(g.Reshape(dense(g, x, 40, 40), np.array([0, 0, 2, 20])), perm=order)

    scores = g.Softmax(g.Add(g.Div(g.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 20**0.5), mask))
    mixed = g.Reshape(g.Transpose(g.MatMul(scores, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3]), np.array([0, 0, 40]))
    y = g.LayerNormalization(g.Add(dense(g, mixed, 40, 40), x), g.random(40), g.random(40))
    y = g.Tanh(dense(g, y, 40, 1100))
    sizes = [{"batch": b, "length": n} for b, n in [(1, 1), (3, 5), (1, 16), (2, 47), (1, 128), (1, 301)]]
    found = g.check(y, g.ReduceMean(y, np.array([1])), g.Gather(y, np.array(0), axis=1), sizes=sizes)
    assert found[:4] == ["matmul", "attention", "matmul", "rows"]


def test_the_spare_rows_of_a_tile_read_rows_of_that_tile():
    """A thread holds only its own block of attention's scores, so any other row may be unmapped memory."""
    rows = Symbolic(1002, (Structural(to_index(1)),))  # It counts as dynamic, but folds to a number.
    left = View(Tensor(10020, "float32", ()), 0, (((rows, 10),), ((10, 1),)))
    offsets = tiles.row_offsets(Emitter(MACHINES[0], {}, {}), left, 1000, 4)
    assert [*map(int, offsets)] == [10000, 10010, 10000, 10000]


def test_convolutions_at_any_batch_and_image_size(machine):
    g = Onnx(machine)
    x = g.Relu(g.Conv(g.dynamic("n", 3, "h", "w"), g.random(50, 3, 3, 5), strides=[2, 1], pads=[1, 2, 0, 1]))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[1, 2], pads=[1] * 4)
    y = g.Add(g.Conv(x, g.random(50, 50, 3, 3) / 20, g.random(50), pads=[1] * 4), x)
    y = g.AveragePool(g.Conv(y, g.random(50, 1, 3, 3), group=50, pads=[1] * 4), kernel_shape=[2, 1])
    z = dense(g, g.Flatten(g.GlobalAveragePool(g.Conv(y, g.random(18, 25, 1, 1), group=2))), 18, 7)
    sizes = [{"n": n, "h": h, "w": w} for n, h, w in [(1, 4, 2), (3, 9, 14), (2, 40, 61)]]
    assert {"convolution", "pool", "winograd", "depthwise", "reduce", "matmul"} <= set(g.check(y, z, sizes=sizes))


def test_a_vocoders_convolutions_at_any_length():
    g = Onnx()
    x = g.ConvTranspose(g.dynamic("n", 100, "t"), g.random(100, 64, 8) / 9, g.random(64), strides=[4], pads=[2, 2])
    for taps, dilation in ((5, 1), (7, 12)):
        pads = [taps // 2 * dilation] * 2
        x = g.Add(x, g.Conv(g.LeakyRelu(x), g.random(64, 64, taps) / 20, dilations=[dilation], pads=pads))
    assert g.check(x, sizes=[{"n": n, "t": t} for n, t in [(1, 1), (3, 14), (2, 431)]]).count("winograd") == 3


def test_a_reshape_keeps_the_channels_that_its_sizes_imply():
    g = Onnx()
    x = g.Transpose(g.Reshape(g.dynamic("n", "t", 2, 3), np.array([0, 0, -1])), perm=[0, 2, 1])
    g.check(g.Conv(x, g.random(4, 6, 1)), sizes=[{"n": 2, "t": 5}])


def test_blocks_of_deep_products_and_of_large_images_at_any_batch(machine, calls_of):
    g = Onnx(machine)
    sliced = calls_of(gemm.TiledGemm, "emit_block", l2=1 << 15)
    g.check(dense(g, g.dynamic("n", 1800), 1800, 37), sizes=[{"n": n} for n in (1, 13, 301)])
    owned = calls_of(winograd.Image, "transformed_rows", l2=2 << 20)
    y = g.Conv(g.dynamic("m", 40, 113, 118), g.random(50, 40, 3, 3), pads=[1] * 4)
    g.check(y, sizes=[{"n": 1, "m": m} for m in (1, 3)])
    assert sliced
    assert owned


def test_winograd_across_any_number_of_planes(calls_of):
    g, calls = Onnx(), calls_of(winograd_3d, "emit", l2=1 << 20)
    y = g.Conv(g.dynamic("n", 64, "d", "h", 13), g.random(72, 64, 3, 3, 3), pads=[1] * 6)
    g.check(y, sizes=[{"n": n, "d": d, "h": h} for n, d, h in [(1, 1, 1), (2, 7, 10), (1, 4, 21)]], tolerance=1e-5)
    assert calls


@pytest.mark.parametrize(("taps", "stride", "pad", "planes"), [(3, 1, 1, 0), (3, 1, 2, 2), (1, 2, 0, 0)])
def test_winograd_reads_nothing_of_an_empty_image(taps, stride, pad, planes):
    g = Onnx()
    x, bias = g.dynamic(1, 64, "d", 56, 56), g.random(64)
    y = g.Conv(x, g.random(64, 64, taps, 3, 3), bias, pads=[pad, 1, 1] * 2, strides=[stride, 1, 1])
    assert "winograd" in g.check(y)
    result = relayx.compile(g.model(y))(**g.feed_for(d=0))
    np.testing.assert_array_equal(result, np.broadcast_to(bias.reshape(64, 1, 1, 1), (1, 64, planes, 56, 56)))


def test_movement_and_reductions_along_dynamic_axes(machine):
    g = Onnx(machine)
    x, past = g.dynamic("n", 6, "t"), g.dynamic("n", 6, "p")
    joined = g.Concat(past, g.Exp(x), axis=2)
    outputs = [joined, g.Softmax(joined), g.Softmax(x, axis=0), g.Transpose(x, perm=[2, 0, 1])]
    outputs += [g.ReduceSum(x, np.array(axes)) for axes in ([0], [1], [0, 2])]
    outputs += [
        g.Slice(x, *(np.array([n]) for n in bounds)) for bounds in [(-1, 99999, 2, 1), (1, 4, 1, 2), (1, 50, 2, 3)]
    ]
    outputs += [
        g.Pad(x, np.array([1, 0, 2, 0, 1, 1])),
        g.Tile(x, np.array([2, 1, 3])),
        *g.Split(x, axis=1, num_outputs=2, count=2),
    ]
    outputs += [g.MatMul(g.Transpose(x, perm=[0, 2, 1]), past), g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))]
    g.check(*outputs, sizes=[{"n": n, "t": t, "p": p} for n, t, p in [(1, 2, 1), (2, 8, 33), (5, 2100, 7)]])


def test_transposed_convolutions_and_skip_connections_at_any_size(machine):
    g = Onnx(machine)
    x = g.dynamic("n", 5, "h", "w")
    small = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    outputs = [g.Concat(x, g.ConvTranspose(small, g.random(5, 20, 2, 2), g.random(20), strides=[2, 2]), axis=1)]
    for size, pads, extra in [(4, [1] * 4, [0, 0]), (3, [1] * 4, [1, 1]), (3, [0, 1, 0, 0], [1, 0])]:
        w = g.random(5, 3, size, size) if size == 4 else g.input(5, 3, size, size)
        outputs.append(g.ConvTranspose(x, w, strides=[2, 2], pads=pads, output_padding=extra))
    assert "convolution" in g.check(*outputs, sizes=[{"n": 1, "h": 2, "w": 2}, {"n": 2, "h": 14, "w": 8}])
    with pytest.raises(relayx.Error):
        relayx.compile(g.model(outputs[0]))(**g.feed_for(n=1, h=5, w=4))


def test_empty_and_oversized_inputs():
    g = Onnx()
    x = g.dynamic("n", 8)
    source = g.model(g.Relu(dense(g, x, 8, 5000)), g.ReduceSum(g.MatMul(x, g.Transpose(x))))
    model = relayx.compile(source)
    assert_close(model(**g.feed_for(n=0)), [np.zeros((0, 5000), "float32"), np.zeros((1, 1), "float32")])
    with pytest.raises(relayx.Error, match="pass smaller inputs"):
        model(**g.feed_for(n=40_000))
    assert_close(model(**g.feed), reference(source, g.feed))


def test_an_op_that_needs_a_static_axis_is_left_to_tvm():
    g = Onnx()
    x = g.dynamic("n", 2, "t")
    source = g.model(g.Relu(g.AveragePool(x, kernel_shape=[3], pads=[1, 1])))
    model = relayx.compile(source)
    assert "it works along an axis whose extent is dynamic" in {item.detail for item in relayx.refusals(model.module)}
    feed = g.feed_for(n=2, t=9)
    assert_close(model(**feed), reference(source, feed))


def test_tvms_kernels_are_scheduled_whatever_their_extents():
    g = Onnx()
    y = g.AveragePool(g.dynamic(2, 1, "h", 90), kernel_shape=[4, 91], strides=[4, 1], pads=[0, 2, 2, 0])
    source, feed = g.model(g.Add(g.Add(y, g.random(1, 1, 1)), 3.0)), g.feed_for(h=13)
    assert_close(relayx.compile(source, backends=[])(**feed), reference(source, feed))


def test_a_reshape_that_may_not_fit_is_checked():
    n = dynamic("n")
    model = relayx.compile(module(lambda net, a: net.relu(net.reshape(net.negative(a), (2, 3))), a=(n, 2)))
    assert relayx.refusals(model.module) == []
    assert_close(model(random(3, 2)), np.maximum(-random(3, 2), 0).reshape(2, 3))
    for rows in (0, 1, 6):
        with pytest.raises(relayx.Error, match="change the number of elements"):
            model(random(rows, 2))


@relax_only
def test_two_extents_may_have_one_name():
    first, second = (relayx.compat.tvm_api.tir.Var("n", "int64") for _ in range(2))
    model = relayx.compile(module(lambda net, a, b: net.concatenate([a, b]), a=(first, 4), b=(second, 4)))
    assert [spec.shape for spec in model.inputs] == [("n", 4), ("n'", 4)]
    assert_close(model(random(3, 4), random(5, 4)), np.concatenate([random(3, 4), random(5, 4)]))

"""Each kind of kernel on random shapes, against ONNX Runtime. One model holds several cases, to save builds."""

import ctypes
import os
import subprocess

import numpy as np
import pytest

import relayx
from relayx.backends.cpu.kernels import decoding, dots, gemm, maps, winograd, winograd_3d, winograd_small
from relayx.backends.cpu.machine import Machine
from relayx.backends.toolkit import CpuBuilder
from relayx.backends.toolkit.extents import Span
from relayx.backends.toolkit.inlining import _composed
from relayx.backends.toolkit.views import constant
from tests.support.ir import assert_close
from tests.support.kernel_cases import (
    RANDOM_CASES,
    weights,
    window,
)
from tests.support.oracle import Onnx, numbers, reference

SEEDS = range(int(os.environ.get("RELAYX_TEST_SEEDS", "2")))


@pytest.fixture(params=SEEDS)
def g(request, machine):
    return Onnx([request.param, machine])


@pytest.mark.parametrize("case", RANDOM_CASES, ids=lambda case: case.__name__.removeprefix("check_"))
def test_random_cases(case, g):
    case(g)


def test_groups_narrower_than_a_vector(g):
    outputs = []
    for rank, inputs, channels in ((2, 2, 2), (1, 1, 2), (2, 4, 4), (3, 3, 4), (2, 8, 8)):
        (extents, attrs), groups = window(g, rank), g.integers(2, 11)
        w = weights(g, groups * channels, inputs, *attrs["kernel_shape"])
        outputs.append(
            g.Conv(g.input(2, groups * inputs, *extents), w, g.random(groups * channels), group=groups, **attrs)
        )
    assert g.check(*outputs).count("depthwise") == {4: 2, 8: 4, 16: 5}[Machine.of(None).lanes]


def test_thin_products(g, calls_of):
    calls, queries = calls_of(dots, "emit", l2=1 << 19), calls_of(decoding, "emit", l2=1 << 19)
    depth, length = g.integers(200, 300), g.integers(20, 60)
    keys = g.Transpose(g.input(2, 3, length, 64), perm=[0, 1, 3, 2])
    attention = g.MatMul(g.Softmax(g.MatMul(g.input(2, 3, 1, 64), keys)), g.input(2, 3, length, 64))
    column = g.Add(g.MatMul(g.input(g.integers(20, 50), depth), g.random(depth, 1)), g.random(1))
    few = g.MatMul(g.input(2, 3, depth), g.Transpose(g.input(2, length, depth), perm=[0, 2, 1]))
    extents, attrs = window(g, 2)
    image = g.input(2, 160, *(n + 6 for n in extents))
    image = g.Conv(image, g.random(2, 160, *attrs["kernel_shape"]), g.random(2), **attrs)
    scores = g.MatMul(g.input(2, 3, 1, 64), keys)
    g.check(attention, scores, g.Relu(column), few, g.MatMul(g.random(length, depth), g.input(depth)), image)
    assert len(calls) == 5 and len(queries) == 1


def test_transposes_go_in_bands(g, calls_of):
    calls = calls_of(maps, "_bands", l2=1 << 19)
    rows, columns = g.integers(17, 70), g.integers(385, 420)
    turned = g.Transpose(g.input(2, columns, rows), perm=[0, 2, 1])
    g.check(g.Transpose(g.input(columns, rows)), g.Concat(g.input(2, rows + 1, columns), turned, axis=1))
    assert len(calls) == 2


def test_kernels_store_straight_into_a_concatenation(g):
    x, shape = g.input(2, 8, 6, 7), g.integers(17, 40, 3)
    left, right, shared = (g.Relu(g.Conv(x, g.random(n, 8, 3, 3), pads=[1] * 4)) for n in shape)
    nested = g.Concat(g.Concat(left, g.MaxPool(shared, kernel_shape=[1, 1]), axis=1), right, axis=1)
    a, b = g.input(3, 5, 32), g.input(3, 5, 32)
    turned = g.Concat(g.Sub(a, b), g.Mul(a, b), axis=2)
    dense = [g.Tanh(g.MatMul(a, g.random(32, 24) / 5)) for _ in range(2)]
    outputs = g.AveragePool(nested, kernel_shape=[2, 2]), turned, g.Concat(*dense, axis=1)
    assert "assemble" not in g.check(*outputs)
    # A piece with another reader, or one that the concatenation takes twice or in part, is still copied.
    part, twice = g.Slice(g.Abs(a), np.array([1]), np.array([4]), np.array([1])), g.Exp(b)
    assert (
        g.check(g.Concat(twice, part, twice, g.Neg(b), axis=1), g.Concat(left, shared, axis=1), shared).count(
            "assemble"
        )
        == 2
    )


def test_winograd(g):
    outputs = []
    for rank in (2, 2, 3):
        inputs, channels = g.integers(48, 70), g.integers(48, 70)
        size = [g.integers(1, 3)] * (rank - 2) + [3, 3]
        extents = [g.integers(3, 4)] * (rank - 2) + g.integers(17, 30, 2)
        attrs = {"pads": [g.integers(0, n - 1) for n in size * 2], "strides": [g.integers(1, 2)] * (rank - 2) + [1, 1]}
        y = g.Conv(
            g.input(g.integers(1, 2), inputs, *extents), g.random(channels, inputs, *size), g.random(channels), **attrs
        )
        outputs.append(g.LeakyRelu(y))
    assert g.check(*outputs).count("winograd") == 3


@pytest.mark.parametrize("extents", [(2, 30), (7, 7), (30, 2)])
def test_winograd_with_the_smaller_tile(extents, monkeypatch):
    # With wider vectors, the direct product is the cheapest for so few pixels.
    monkeypatch.setattr(Machine, "of", lambda _: Machine(8, 16, 512 << 10))
    g = Onnx()
    assert "winograd" in g.check(g.Conv(g.input(1, 256, *extents), g.random(256, 256, 3, 3), pads=[1] * 4))


def test_winograd_on_large_images_keeps_each_block_to_one_thread(g, calls_of):
    blocks = calls_of(winograd.Image, "transformed_rows", l2=2 << 20)
    inputs, channels, (height, width) = g.integers(33, 48), g.integers(33, 80), g.integers(105, 120, 2)
    image = g.Conv(g.input(2, inputs, height, width), g.random(channels, inputs, 3, 3), pads=g.integers(0, 2, 4))
    attrs = {"pads": g.integers(0, 2, 6), "strides": [2, 1, 1]}
    video = g.input(2, inputs, 7, height // 2, width // 2)
    video = g.Conv(video, g.random(channels, inputs, 3, 3, 3), g.random(channels), **attrs)
    g.check(g.Relu(image), video)
    assert len(blocks) == 2


def test_winograd_across_planes(machine, calls_of):
    g, calls = Onnx([0, machine]), calls_of(winograd_3d, "emit", l2=1 << 20)
    outputs = []
    for batch, planes in ((1, g.integers(11, 12)), (g.integers(2, 3), 2)):
        inputs, channels, pads = g.integers(49, 64), g.integers(58, 64), g.integers(0, 1, 6)
        x = g.input(batch, inputs, planes + 2 - pads[0] - pads[3], *g.integers(37, 43, 2))
        outputs.append(g.LeakyRelu(g.Conv(x, g.random(channels, inputs, 3, 3, 3), g.random(channels), pads=pads)))
    g.check(*outputs, tolerance=1e-5)
    assert sorted(plan.planes for *_, plan in calls) == [2, 4]


def test_winograd_for_wider_windows_and_for_stems(machine):
    g = Onnx([0, machine])
    wide = g.Conv(g.input(1, 48, *g.integers(30, 36, 2)), g.random(48, 48, *g.integers(3, 5, 2)), pads=[2, 1, 0, 3])
    image, w = g.input(g.integers(1, 2), 3, *g.integers(40, 60, 2)), g.random(96, 3, *g.integers(7, 8, 2))
    stem = g.Conv(image, w, g.random(96), strides=[2, 2], pads=g.integers(0, 3, 4))
    video = g.Transpose(g.input(1, 4, 41, 38, 3), perm=[0, 4, 1, 2, 3])
    video = g.Conv(video, g.random(64, 3, 3, 7, 7), strides=[1, 2, 2], pads=[1, 3, 0, 1, 0, 0])
    assert g.check(wide, g.Relu(stem), video, tolerance=1e-5).count("winograd") == 3


def test_winograd_along_one_axis(g):
    outputs = []
    for taps, channels in ((3, g.integers(200, 230)), (g.integers(6, 12), g.integers(48, 70))):
        inputs, dilation = g.integers(48, 70), g.integers(1, 4)
        x, w = g.input(g.integers(1, 2), inputs, g.integers(300, 900)), g.random(channels, inputs, taps)
        outputs.append(g.Tanh(g.Conv(x, w / 20, g.random(channels), dilations=[dilation], pads=g.integers(0, 9, 2))))
    assert g.check(*outputs).count("winograd") == 2


def test_deep_products_go_by_slices(g, calls_of):
    blocks = calls_of(gemm.TiledGemm, "emit_block", l2=1 << 15)
    rows, depth, columns = g.integers(15, 90), 24 * g.integers(70, 90), g.integers(1, 90)
    dense = g.Add(g.MatMul(g.input(rows, depth), g.random(depth, columns)), g.random(columns))
    batched = g.MatMul(g.input(2, rows, depth), g.input(2, depth, columns))
    w, attrs = g.random(2 * columns, 200, 3, 3), {"strides": [2, 2], "pads": [1] * 4, "group": 2}
    grouped = g.Conv(g.input(1, 400, *g.integers(7, 12, 2)), w, g.random(2 * columns), **attrs)
    g.check(g.Add(g.Tanh(g.Mul(dense, 0.02)), g.input(rows, columns)), batched, g.Relu(grouped))
    assert len(blocks) == 3


def test_winograd_can_be_switched_off():
    g = Onnx()
    y = g.Conv(g.input(1, 64, 28, 28), g.random(64, 64, 3, 3), pads=[1] * 4)
    assert "winograd" in g.check(y)
    assert "winograd" not in g.check(y, backend=relayx.cpu_backend(winograd=False), tolerance=2e-6)


def test_softplus_keeps_small_results():
    g, x = Onnx(), np.linspace(-80, 30, 221, dtype="float32")
    result = relayx.compile(g.model(g.Softplus(g.input(value=x))))(x)
    np.testing.assert_allclose(result, np.logaddexp(0, x.astype("float64")), rtol=3e-6)


def test_transposed_convolutions_with_even_phases_are_one_product(g):
    outputs = []
    for rank, channels in ((1, 1), (2, 3), (2, 20)):
        strides = g.integers(2, 4, rank)
        size = [stride * (g.integers(1, 3) if channels < 16 else 1) for stride in strides]
        pads = [g.integers(0, n - 1) for n in size * 2]
        attrs = {"pads": pads, "output_padding": [g.integers(0, min(after, 1)) for after in pads[rank:]]}
        x, w = g.input(2, 9, *g.integers(4, 8, rank)), weights(g, 9, channels, *size)
        outputs.append(g.ConvTranspose(x, w, g.random(channels), strides=strides, **attrs))
    assert sum(kind in ("convolution", "winograd") for kind in g.check(*outputs)) == 3


def test_pooling_over_wide_windows(g):
    line, image = g.input(2, 9, g.integers(2500, 2600)), g.input(1, 20, 7, 7)
    outputs = []
    for pool in (g.MaxPool, g.AveragePool):
        outputs += [pool(line, kernel_shape=[size], strides=[50], pads=[3, 40]) for size in (65, 2000)]
        outputs.append(pool(image, kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1))
    outputs.append(g.AveragePool(image, kernel_shape=[9, 9], pads=[1] * 4, count_include_pad=1))
    outputs.append(g.MaxPool(image, kernel_shape=[7, 6], strides=[7, 7]))
    assert "pool" in g.check(*outputs)


def test_a_border_of_zeros_becomes_padding(g):
    outputs = []
    for groups, channels, size in [(12, 12, 3), (12, 12, 1), (1, 64, 3), (1, 3, 2)]:
        before, after = g.integers(0, 5, 2), g.integers(1, 5, 2)
        x = g.Pad(g.input(1, channels, 20, 20), [0, 0, *before, 0, 0, *after])
        w = g.random(channels, channels // groups, size, size)
        outputs.append(g.Conv(x, w, g.random(channels), group=groups, pads=g.integers(0, size - 1, 4)))
    assert "assemble" not in g.check(*outputs)
    x, w = g.input(1, 4, 6, 6), g.random(5, 4, 3, 3)
    ones = g.Conv(g.Pad(x, [0, 0, 1, 1] * 2, 1.0), w)
    channels = g.Conv(g.Pad(x, [0, 1, 1, 1] * 2), g.random(5, 6, 3, 3))
    g.check(ones, channels, g.Conv(g.Transpose(g.Pad(x, [0, 0, 2, 0, 0, 0, 0, 2]), perm=[0, 1, 3, 2]), w))


def test_padding_resizing_and_tiling():
    g = Onnx()
    x = g.input(2, 3, 5, 7)
    y = g.Conv(x, g.random(11, 3, 1, 1))
    outputs = [g.Pad(y, np.array([0, 0, 1, 2, 0, 0, 3, 0]), mode=mode) for mode in ("constant", "edge", "reflect")]
    outputs += [g.Pad(x, np.array([0, 1, 0, 2, 1, 0, 0, 3]), 1.5), g.Tile(y, np.array([1, 2, 1, 3]))]
    for mode in ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"):
        outputs.append(g.Resize(y, "", "", np.array([2, 11, 8, 4]), mode="linear", coordinate_transformation_mode=mode))
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    g.check(*outputs, g.Resize(y, "", np.array([1, 1, 2, 3], "float32"), **nearest))


def test_integers_and_booleans():
    g = Onnx()
    x, n = g.input(3, 21), g.input(value=np.array(g.integers(-9, 9, 21)))
    flags = g.input(value=g.random(3, 1) > 0)
    mask = g.And(g.Not(flags), g.Or(g.Greater(x, 0.3), g.Equal(n, np.array(2))))
    total = g.ReduceSum(g.Mul(g.Abs(n), g.Cast(mask, to=7)), np.array([1]))
    g.check(
        mask, total, g.Where(mask, x, g.Cast(n, to=1)), g.Cast(g.Mul(x, 5.0), to=6), g.Cast(n, to=9), g.Min(n, g.Neg(n))
    )


def test_a_view_of_a_view_picks_the_same_elements():
    rng, composed = np.random.default_rng(0), 0

    def random_view(view):
        for _ in range(3):
            view = view.transpose(rng.permutation(len(view.axes)).tolist())
            indices = range(view.shape[0])[rng.integers(view.shape[0]) * rng.integers(2) :: rng.choice([1, 1, 2, -1])]
            view = view.slice(0, Span.of(indices)) or view
            view = view.reshape(rng.permutation(view.shape).tolist()) or view
        return view.broadcast((*rng.integers(1, 3, rng.integers(2)).tolist(), *view.shape))

    for _ in range(2000):
        operand = random_view(constant(np.arange(4 * 6 * 8).reshape(4, 6, 8)))
        view = random_view(constant(operand.array()))
        if result := _composed(view, operand):
            composed += 1
            assert np.array_equal(result.array(), view.array())
    assert composed > 1000


def test_layers_that_are_alike_are_written_once(monkeypatch):
    g, written, function = Onnx(), [], CpuBuilder.function
    monkeypatch.setattr(CpuBuilder, "function", lambda *arguments: written.append(1) or function(*arguments))
    x = g.input(9, 64)
    for slope, limit, is_narrow in [(0.5, 2, False)] * 3 + [(0.25, 2, False), (0.5, 1, False), (0.5, 2, True)]:
        weights = np.round(g.random(64, 64) * 4) / 32 if is_narrow else g.random(64, 64) / 8
        y = g.LeakyRelu(g.Add(g.MatMul(x, weights), g.random(64)), alpha=slope)
        x = g.LayerNormalization(g.Add(g.Clip(y, -9.0, float(limit)), x), g.random(64), g.random(64))
    assert g.check(x).count("matmul") == 4 and len(written) == 6, "the first product reads an input, unlike the next"


def test_small_images_transform_their_weights_in_registers(monkeypatch, calls_of):
    monkeypatch.setattr(Machine, "of", lambda _: Machine(16, 32, 1 << 20, has_fma=True))
    g, small, outputs = Onnx(), calls_of(winograd_small, "emit", l2=1 << 20), []
    for shape, channels, pads in [((1, 128, 7, 7), 150, [1] * 4), ((3, 100, 11, 4), 128, [0, 1, 2, 1])]:
        w = g.random(channels, shape[1], 3, 3)
        outputs.append(g.Relu(g.Conv(g.input(*shape), w, g.random(channels), pads=pads)))
    g.check(*outputs, g.Conv(g.input(1, 64, 2, 7, 8), g.random(128, 64, 3, 3, 3), pads=[1] * 6), tolerance=5e-6)
    assert len(small) == 3


def test_small_images_leave_out_what_the_result_does_not_need(monkeypatch, calls_of):
    monkeypatch.setattr(Machine, "of", lambda _: Machine(16, 32, 1 << 20, has_fma=True))
    g, small, outputs = Onnx(), calls_of(winograd_small, "emit", l2=1 << 20), []
    for batch, *extents in (1, 14, 14), (1, 11, 9), (2, 7, 6):
        x, w = g.input(batch, 192, *extents), g.random(128, 192, 3, 3)
        outputs.append(g.Relu(g.Conv(x, w, g.random(128), pads=[1] * 4)))
    outputs.append(g.Conv(g.input(2, 64, 3, 7, 7), g.random(128, 64, 3, 3, 3), pads=[1] * 6, strides=[3, 1, 1]))
    g.check(*outputs, tolerance=5e-6)
    counts = sorted((plan.grid, *map(len, plan.unused)) for *_, plan in small)
    assert counts == [((2, 2), 0, 1), ((2, 2), 0, 2), ((3, 3), 1, 2), ((4, 4), 2, 2)]


def test_a_few_tasks_are_cut_up_for_any_number_of_threads(tmp_path):
    """A pool of the program's own, which runs each team on the calling thread, stands for a larger machine."""
    g = Onnx()
    x = g.Conv(g.input(1, 64, 28, 28), g.random(64, 64, 3, 3) / 24, pads=[1] * 4)
    x = g.Conv(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), g.random(128, 64, 3, 3) / 24, pads=[1] * 4)
    source = g.model(g.MatMul(g.Reshape(g.Concat(x, x, x, axis=1), np.array([49, 1536])), g.random(1536, 64)))
    relayx.export(source, tmp_path / "model")
    (tmp_path / "teams.c").write_text("""#include "relayx_pool.h"
#include "model.h"
static _Alignas(64) char workspace[MODEL_WORKSPACE_BYTES];
static int launch(relayx_pool *pool, relayx_task task, void *closure) {
  relayx_team team = {NULL, pool->threads};
  int status = 0;
  for (int index = team.size; index--;) status |= task(index, &team, closure);
  return status;
}
int run(const float *x, float *y, int threads) {
  for (size_t i = 0; i < sizeof workspace; ++i) workspace[i] = -1;
  relayx_pool pool = {launch, threads};
  return model_run(x, y, workspace, &pool);
}
""")
    command = ["cc", "-shared", "-fPIC", "-Imodel", "teams.c", "model/libmodel.a", "-lm", "-o", "teams.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    [expected], [image] = reference(source, g.feed), g.feed.values()
    for threads in (1, 3, 7, 32, 100):
        result = np.zeros_like(expected)
        assert ctypes.CDLL(tmp_path / "teams.so").run(image.ctypes, result.ctypes, threads) == 0
        assert_close(result, expected, 2e-5)


def test_dynamic_quantisation_is_shared_out_and_its_scales_join_the_product():
    g = Onnx()
    data, scale, zero = g.DynamicQuantizeLinear(g.input(1, 40, 256), count=3)
    sums = g.Cast(g.MatMulInteger(data, numbers(g, "int8", 256, 32) // 2, zero), to=1)
    kinds = g.check(g.Mul(sums, g.Mul(scale, g.random(32))))
    assert kinds.count("rows") >= 3 and kinds[-1] == "matmul"

"""The integer kernels of x86 without VNNI: sums of bytes in 16 bits, and Winograd's method in int16.

Both must be exact, so the data is chosen to give the largest sums that the weights allow.
"""

import re

import numpy as np
import pytest
import torch

import relayx
from relayx.backends.cpu.kernels import byte_gemm, winograd
from relayx.backends.cpu.kernels.byte_groups import Groups
from relayx.backends.cpu.machine import Machine
from relayx.target import targets
from tests.support.instructions import disassembly, pretend_byte_pairs
from tests.support.ir import assert_close
from tests.support.oracle import Onnx, numbers

HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
has_avx2 = pytest.mark.skipif("avx2" not in targets.features(targets.resolve()), reason="needs AVX2")


@pytest.fixture(params=[pytest.param("AVX2", marks=has_avx2), "AVX-512"])
def used(request, monkeypatch):
    """Generates code for such a CPU, and lists each product's steps in a group, or each Winograd tile's size."""
    found, start, emit = [], byte_gemm.ByteGemm.__init__, winograd.emit

    def started(self, *arguments):
        start(self, *arguments)
        found.append(self._size)

    if request.param == "AVX2":
        machine = Machine.of(targets.resolve(HASWELL))
        monkeypatch.setattr(Machine, "of", lambda _: machine)
    else:
        pretend_byte_pairs(monkeypatch)
    monkeypatch.setattr(byte_gemm.ByteGemm, "__init__", started)
    monkeypatch.setattr(winograd, "emit", lambda *arguments: found.append(arguments[-1].size) or emit(*arguments))
    return found


def bell(g, deviation, *shape):
    return np.clip(np.rint(g.random(*shape) * deviation), -128, 127).astype("int8")


def extreme_rows(g, weights):
    """Returns rows that give each column its greatest and its least sum, and a few random ones."""
    return np.vstack([255 * (weights.T > 0), 255 * (weights.T < 0), numbers(g, "uint8", 5, len(weights))]).astype(
        "uint8"
    )


def convolved(x, weights, zero, pads, strides=1, groups=1):
    convolve = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    return convolve(torch.tensor(x - float(zero)), torch.tensor(weights * 1.0), None, strides, pads, 1, groups).numpy()


def check(g, expected):
    model = relayx.compile(g.model(*expected))
    assert_close(model(**g.feed), [value.astype("int64").astype("int32") for value in expected.values()], tolerance=0)


@pytest.mark.parametrize("seed", range(40))
def test_groups_keep_the_weights_and_never_overflow(seed):
    g = Onnx(seed)
    depth, highest = 4 * g.integers(1, 60), int(g.rng.choice([1, 127, 200, 255]))
    matrices = bell(g, g.rng.choice([3, 10, 18, 30, 60, 1000]), 2, depth, 32)
    groups = Groups.of(matrices, 16, highest)

    pairs = groups.weights.astype("int64").reshape(*groups.weights.shape[:-1], 2, 2)
    for extreme in (np.maximum, np.minimum):
        steps = highest * extreme(pairs, 0).sum(axis=-1)
        for sums in (steps, steps.sum(axis=2) + groups.offsets(highest)):
            assert sums.min() >= -(2**15) and sums.max() < 2**15
    restored = np.zeros((4, depth // 4, 16, 4), "int64")
    np.add.at(restored, (np.arange(4)[:, None, None], groups.sources), groups.weights)
    np.testing.assert_array_equal(
        restored, matrices.reshape(2, -1, 4, 2, 16).transpose(0, 3, 1, 4, 2).reshape(restored.shape)
    )


def test_smaller_weights_get_longer_groups(used):
    g, expected = Onnx(1), {}
    spiked = bell(g, 12, 256, 20)
    spiked[40:42, 3], spiked[90:92, 7] = 127, -128
    cases = bell(g, 4, 96, 37), bell(g, 19, 256, 32), np.full((48, 16), 64, "int8"), bell(g, 9, 16, 48), spiked
    for weights in (*cases, numbers(g, "int8", 64, 32)):
        x = extreme_rows(g, weights)
        expected[g.MatMulInteger(g.input(value=x), weights, np.uint8(9))] = (x.astype("int64") - 9) @ weights
    check(g, expected)
    assert len(used) == 5 and used[0] == 8 > used[1] > used[2] == 2


def test_data_of_7_bits_takes_any_weights(used):
    """PyTorch exports `reduce_range` as such a Clip."""
    g = Onnx(2)
    weights, zero = numbers(g, "int8", 64, 32), np.uint8(60)
    levels = g.QuantizeLinear(g.input(value=extreme_rows(g, weights) - np.float32(60)), 1.0, zero)
    x = g.DequantizeLinear(g.Clip(levels, np.uint8(0), np.uint8(127)), 1.0, zero)
    g.check(g.MatMul(x, g.DequantizeLinear(weights, 0.5)), tolerance=0)
    assert len(used) == 1


def test_windows_groups_and_batches_of_bytes(used):
    g, expected = Onnx(3), {}
    for shape, groups, strides in [((40, 3, 3, 3), 1, 2), ((48, 12, 2, 3), 2, 1), ((17, 8, 5), 1, 3)]:
        weights, x = bell(g, 14, *shape), numbers(g, "int8", 2, shape[1] * groups, *[9] * (rank := len(shape) - 2))
        y = g.ConvInteger(
            g.input(value=x), weights, np.int8(-7), group=groups, strides=[strides] * rank, pads=[1] * 2 * rank
        )
        expected[y] = convolved(x, weights, -7, 1, strides, groups)
    x, weights = numbers(g, "uint8", 3, 7, 40), bell(g, 14, 3, 40, 21)
    check(g, expected | {g.MatMulInteger(g.input(value=x), weights): x.astype("int64") @ weights})
    assert len(used) == 4


def test_dynamic_sizes_and_the_path_for_one_row(used):
    g = Onnx(4)

    def levels(*shape):
        return g.DequantizeLinear(g.QuantizeLinear(g.dynamic(*shape), 2**-5, np.uint8(99)), 2**-5, np.uint8(99))

    def weights(*shape):
        return g.DequantizeLinear(bell(g, 14, *shape), 2**-7)

    image = levels(1, 32, "n", "m")
    outputs = g.MatMul(levels("n", 256), weights(256, 150)), g.Conv(image, weights(32, 32, 2, 2), pads=[1] * 4)
    tiled = g.Conv(image, weights(64, 32, 3, 3), pads=[1] * 4)
    g.check(*outputs, tiled, tolerance=0, sizes=[{"n": 1, "m": 2}, {"n": 23, "m": 9}])
    assert sorted(isinstance(size, tuple) for size in used) == [False, False, True]


def test_winograd_is_exact_for_extreme_operands(used):
    g, expected = Onnx(5), {}
    for shape, extents, zero, pads in [((64, 38, 3, 3), (30, 27), 0, 1), ((43, 32, 2, 3, 3), (3, 14, 18), 255, 0)]:
        weights = g.rng.choice(np.int8([-128, 127]), shape)
        weights[0], weights[1] = -128, 127
        x = g.rng.choice(np.uint8([0, 255]), (2, shape[1], *extents))
        # The first of these has the signs of Bt's largest row.
        x[0, ..., :12, :12], x[1, ..., :9, :9] = 255 * (np.outer(*[np.arange(12) % 4 // 2 - 0.5] * 2) > 0), 255 - zero
        bias = np.full((shape[0], *[1] * len(extents)), 2**31 - 1, "int32")
        y = g.ConvInteger(g.input(value=x), weights, np.uint8(zero), pads=[pads] * 2 * len(extents))
        expected[g.Add(y, bias)] = convolved(x, weights, zero, pads) + bias
    check(g, expected)
    assert used == [(4, 4)] * 2


def test_winograd_takes_smaller_tiles_if_large_ones_could_overflow(used):
    g, x = Onnx(6), np.full((1, 128, 24, 24), 255, "uint8")
    long, tall = np.full((32, 128, 3, 3), 127, "int8"), numbers(g, "uint8", 32, 32, 3, 3)
    tall[0] = 255
    expected = {g.ConvInteger(g.input(value=x), long): convolved(x, long, 0, 0)}
    check(g, expected | {g.ConvInteger(g.input(value=x[:, :32]), tall): convolved(x[:, :32], tall, 0, 0)})
    assert len(used) == 2 and (4, 4) not in used


@has_avx2
def test_skylake_gets_the_instruction(tmp_path):
    g = Onnx()
    y = g.MatMulInteger(g.input(value=numbers(g, "uint8", 12, 64)), bell(g, 14, 64, 64))
    model = relayx.compile(g.model(y), target="llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512")
    assert re.search("vpmaddubsw.*zmm", disassembly(model, tmp_path))

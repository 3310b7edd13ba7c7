"""Products by Winograd's inner product, against ONNX Runtime and NumPy in float64. They run on any CPU."""

import math
from dataclasses import replace

import numpy as np
import pytest

import relayx
from relayx.backends.cpu.kernels import paired_gemm
from relayx.backends.cpu.machine import Machine
from tests.support.instructions import rounded
from tests.support.ir import assert_close
from tests.support.kernel_cases import products
from tests.support.oracle import Onnx, numbers


@pytest.fixture
def paired(monkeypatch):
    """Generates code as for Zen 5, and lists the depth and the columns of each product that is paired."""
    found, start = [], paired_gemm.PairedGemm.__init__

    def recorded(self, e, kernel, left, weights, *rest):
        found.append(weights.scaled.shape[1:])
        start(self, e, kernel, left, weights, *rest)

    monkeypatch.setattr(paired_gemm.PairedGemm, "__init__", recorded)
    monkeypatch.setattr(Machine, "of", lambda _: Machine(16, 32, 1 << 20, has_adders=True))
    return found


@pytest.fixture
def always(paired, monkeypatch):
    """Pairs even tiny products, and shrinks L2 so that they are cut up as large ones are."""
    machine = replace(Machine.of(None), l2=1 << 15)
    monkeypatch.setattr(Machine, "of", lambda _: machine)
    monkeypatch.setattr(paired_gemm, "_MAX_SHARE", math.inf)
    return paired


def matmul(weights, rows="n"):
    g = Onnx()
    return relayx.compile(g.model(g.MatMul(g.dynamic(rows, len(weights)), weights)))


def test_every_kind_of_product(always):
    g = Onnx(1)
    g.check(*products(g, g.random), tolerance=2e-6)
    # Weights that a batch repeats stay plain, unless the importer has copied them out.
    assert len(set(always) - {(5, 64)}) == 8


def test_stacked_products_and_a_block_too_large_for_the_stack(always):
    g = Onnx(2)
    x = g.input(50, 96)
    stacked = g.Concat(*(g.MatMul(x, g.random(96, 48) * (1 + i)) for i in range(3)), axis=1)
    g.check(stacked, g.MatMul(g.input(48, 8000), g.random(8000, 256)), tolerance=5e-6)
    assert len(always) == 2


def test_dynamic_sizes_and_the_path_for_one_row(always):
    g = Onnx(3)
    x, image = g.dynamic("n", 70), g.dynamic(1, 8, "n", 3)
    outputs = g.Add(g.MatMul(x, g.random(3, 70, 50)), g.random(50)), g.MatMul(g.dynamic("n", 500), g.random(500, 33))
    image = g.Conv(image, g.random(24, 8, 2, 2), pads=[1] * 4, strides=[1, 2])
    g.check(*outputs, image, tolerance=2e-6, sizes=[{"n": rows} for rows in (1, 2, 32, 49, 700)])
    assert len(always) == 3


def test_only_products_that_gain_are_paired(paired):
    g = Onnx(4)
    shapes = (96, 200, 300), (1, 200, 301), (96, 16, 302), (96, 200, 16)
    outputs = [g.MatMul(g.input(rows, depth), g.random(depth, columns)) for rows, depth, columns in shapes]
    g.check(*outputs, tolerance=2e-6)
    g.check(outputs[0], tolerance=2e-6, backend=relayx.cpu_backend(winograd=False))
    assert paired == [(200, 300)]


def test_rows_columns_and_features_of_any_size_keep_their_digits(paired):
    g = Onnx(5)
    rows, features, columns = (10 ** g.rng.uniform(-6, 6, shape) for shape in ((60, 1), 600, 128))
    x = (np.abs(g.random(60, 600)) * rows * features).astype("float32")
    x[:20, 7] *= 1e4
    weights = (g.random(600, 128) / features[:, None] * columns).astype("float32")
    error = matmul(weights, 60)(x) - x.astype("float64") @ weights
    assert np.max(np.abs(error) / np.linalg.norm(x / features, axis=1, keepdims=True) / columns) < 5e-6
    assert len(paired) == 1


def test_zeros_infinities_and_extremes_are_as_in_a_plain_product(always):
    g, largest = Onnx(6), np.finfo("float32").max
    x, weights = g.random(24, 100), g.random(100, 40) / 8
    weights[3, :2], weights[4, 2] = (0, 1e-42), -1e-42
    weights[:, 31], weights[20], weights[:, 30] = weights[:, 31] * 1e-38, 0, 0
    x[0, 3], x[1, 3], x[2, 3:5], x[3, 3], x[4, 9], x[5, 9] = np.inf, -np.inf, np.inf, np.nan, largest, -largest
    x[6, 20], x[7, 20], x[8] = np.inf, largest, 0
    x[9:17] *= np.float32([1e-33, 1e-23, 1e-19, 1e-18, 1e17, 1e18, 1e19, 1e37])[:, None]
    model = matmul(weights)
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None].astype("float64") * weights).sum(axis=1).astype("float32")
    found = model(x)
    for row, together, wanted in zip(x, found, expected, strict=True):
        assert_close(together, wanted, 2e-6)
        np.testing.assert_array_equal(model(row[None])[0], together)
    assert not found[8].any() and not found[7:, 30].any()
    assert len(always) == 1


def test_products_that_pairing_would_harm_stay_plain(always):
    g = Onnx(7)
    infinite, huge, banded, table = g.random(4, 64, 80)
    infinite[5, 5], huge[5, 5] = np.inf, np.finfo("float32").max
    ignored, sentinels, integers = g.random(3, 64, 80)
    ignored[0, :8], sentinels[g.random(64, 80) < 1] = 0, -1e9
    cases = infinite, huge, np.triu(banded), rounded(g.random(64, 80)), g.input(64, 80)
    cases += ignored, sentinels, np.rint(integers * 30000)
    outputs = [g.MatMul(g.input(value=g.random(20, 64) / 8), weights) for weights in cases]
    tied = g.MatMul(g.Gather(table.T.copy(), g.input(value=np.arange(20))), table)
    data, weights = g.input(value=numbers(g, "int8", 20, 64)), numbers(g, "int8", 64, 80)
    g.check(*outputs, tied, g.MatMul(g.DequantizeLinear(data, 0.1), g.DequantizeLinear(weights, 0.3)), tolerance=2e-6)
    assert always == []

"""The AMX kernels' own machine code, on this CPU's tiles or in the emulator, against ONNX Runtime and PyTorch."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import relayx
from relayx.backends.cpu import amx, amx_choice
from relayx.backends.cpu.kernels import amx_attention, amx_gemm
from relayx.backends.cpu.kernels.amx_operands import BFLOAT16, BYTES, SPLIT
from relayx.backends.cpu.machine import Machine
from relayx.target import cpu_features, targets
from tests.support.amx import FEATURES, SAPPHIRE_RAPIDS, counter, needs_emulation, with_tiles
from tests.support.instructions import disassembly, rounded
from tests.support.ir import assert_close
from tests.support.kernel_cases import products
from tests.support.oracle import Onnx, kernels, numbers, reference

pytestmark = pytest.mark.skipif(cpu_features.architecture() != "x86_64", reason="AMX is x86's")


@pytest.fixture
def formats(monkeypatch):
    """Gives this CPU tiles, and lists the format of each product that uses them."""
    found, start = [], amx_gemm.AmxGemm.__init__

    def recorded(self, e, kernel, rows, *rest):
        found.append(rows.format)
        start(self, e, kernel, rows, *rest)

    monkeypatch.setattr(amx_gemm.AmxGemm, "__init__", recorded)
    with with_tiles(monkeypatch):
        yield found


@pytest.fixture
def always(formats, monkeypatch):
    """Sends even tiny products to the tiles, and shrinks L2 so that they are cut up as large ones are."""
    machine = replace(Machine.of(None), l2=1 << 14)
    monkeypatch.setattr(Machine, "of", lambda _: machine)
    monkeypatch.setattr(amx_gemm, "product_cycles", lambda *_: -math.inf)
    monkeypatch.setattr(amx_attention, "is_faster", lambda *_: True)
    monkeypatch.setattr(amx_choice, "_MIN_SPLIT_DEPTH", 1)
    monkeypatch.setattr(amx_choice, "_MIN_SPLIT_ROWS", 1)
    return formats


def test_bfloat16_rounds_the_operands_and_nothing_else(always):
    def build(convert):
        g = Onnx(1)
        outputs = products(g, lambda *shape: convert(g.random(*shape)))
        outputs.append(g.MatMul(convert(g.random(2, 18, 35)), g.Transpose(g.input(2, 45, 35), perm=[0, 2, 1])))
        outputs.append(g.MatMul(g.input(2, 3, 32, 64), g.input(2, 1, 64, 32)))
        return g.model(*outputs), g.feed

    (source, feed), (exact, _) = build(lambda array: array), build(rounded)
    residual = feed["x0"]
    expected = reference(exact, {name: rounded(array) for name, array in feed.items()} | {"x0": residual})
    assert_close(relayx.compile(source, precision="bfloat16")(**feed), expected, 2e-6)
    assert always == [BFLOAT16] * 11


def test_split_float32(always):
    g = Onnx(2)
    g.check(*products(g, g.random))
    assert always == [SPLIT] * 9


def test_integers_are_exact(always):
    g, expected = Onnx(3), {}
    for rows, depth, columns, dtype in [(297, 131, 70, "uint8"), (790, 64, 40, "int8"), (9, 256, 33, "uint8")]:
        a, b, zero = numbers(g, dtype, rows, depth), numbers(g, "int8", depth, columns), numbers(g, dtype)
        bias = numbers(g, "int32", columns)
        expected[g.Add(g.MatMulInteger(g.input(value=a), b, zero), bias)] = (a.astype("int64") - zero) @ b + bias
    for groups, inputs, outputs in [(1, 3, 24), (2, 20, 80)]:
        x, w = numbers(g, "uint8", 2, groups * inputs, 9, 8), numbers(g, "int8", outputs, inputs, 3, 3)
        y = g.ConvInteger(g.input(value=x), w, np.uint8(77), group=groups, pads=[1] * 4)
        exact = torch.conv2d(torch.tensor(x).double() - 77, torch.tensor(w).double(), padding=1, groups=groups)
        expected[y] = exact.numpy().astype("int64")
    found = relayx.compile(g.model(*expected))(**g.feed)
    assert_close(found, [array.astype("int32") for array in expected.values()], tolerance=0)
    assert always == [BYTES] * 5


def quantised(g, x):
    return g.DequantizeLinear(g.QuantizeLinear(x, 1 / 32, np.uint8(120)), 1 / 32, np.uint8(120))


def integer_weights(g, *shape):
    return g.DequantizeLinear(numbers(g, "int8", *shape), 1 / 1024)


def test_quantised_layers_pass_bytes_to_one_another(always):
    g = Onnx(4)
    hidden = g.Relu(g.MatMul(quantised(g, g.input(40, 96)), integer_weights(g, 96, 72)))
    y = g.MatMul(quantised(g, hidden), integer_weights(g, 72, 40))
    assert g.check(y, tolerance=1e-6) == ["elementwise", "matmul", "matmul"]
    assert always == [BYTES] * 2


@pytest.mark.parametrize("format", [BFLOAT16, SPLIT, BYTES], ids=["bfloat16", "split", "bytes"])
def test_dynamic_sizes_and_the_path_for_one_row(format, always):
    g = Onnx(5)
    convert = rounded if format is BFLOAT16 else np.asarray
    x, image = g.dynamic("n", 70), g.dynamic(1, 8, "n", 3)
    weights = convert(g.random(3, 70, 50)), convert(g.random(24, 8, 2, 2))
    if format is BYTES:
        x, image = quantised(g, x), quantised(g, image)
        weights = integer_weights(g, 3, 70, 50), integer_weights(g, 24, 8, 2, 2)
    source = g.model(g.Add(g.MatMul(x, weights[0]), g.random(50)), g.Conv(image, weights[1], pads=[1] * 4))
    model = relayx.compile(source, precision="bfloat16" if format is BFLOAT16 else "float32")
    for rows in (1, 2, 32, 49, 140):
        feed = g.feed_for(n=rows)
        expected = reference(source, {name: convert(array) for name, array in feed.items()})
        assert_close(model(**feed), expected, 1e-5 if format is SPLIT else 2e-6)
    assert always == [format] * 2


def test_infinities_and_nan_are_as_in_float32(always):
    g, largest = Onnx(6), np.finfo("float32").max
    x, weights = g.random(24, 64), g.random(64, 40) / 8
    # A weight may be zero, denormal, or have no low part.
    weights[3, :4] = 0, 1e-42, -1e-42, 0.5
    x[0, 3], x[1, 3], x[2, 3:5], x[3, 3], x[4, 9], x[5, 9] = np.inf, -np.inf, np.inf, np.nan, largest, -largest
    x.view("uint32")[6:8, 3] = 0x7F800001, 0xFFFFFFFF
    x[8] *= 1e-30
    model = relayx.compile(g.model(g.MatMul(g.dynamic("n", 64), weights)))
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None].astype("float64") * weights).sum(axis=1).astype("float32")
    for row, together, wanted in zip(x, model(x), expected, strict=True):
        assert_close([together, model(row[None])[0]], [wanted] * 2, 2e-5)
    assert always == [SPLIT]


def test_weights_that_splitting_would_harm_stay_whole(always):
    g = Onnx(7)
    infinite, huge, tiny, table = g.random(4, 64, 80)
    infinite[5, 5], huge[5, 5] = np.inf, np.finfo("float32").max
    tiny[:, 7] *= 1e-36
    cases = infinite, huge, tiny, rounded(g.random(64, 80)), g.input(64, 80), table
    outputs = [g.MatMul(g.input(value=g.random(20, 64) / 8), weights) for weights in cases]
    tied = g.Gather(table.T.copy(), g.input(value=np.arange(20)))
    g.check(*outputs[:-1], g.MatMul(tied, table), tolerance=2e-6)
    assert always == []


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_attention(is_dynamic, always):
    g, (queries, keys) = Onnx(8), ("m", "n") if is_dynamic else (43, 71)
    q, k, v = g.dynamic(2, 2, queries, 24), g.dynamic(2, 1, keys, 24), g.dynamic(2, 1, keys, 40)
    scores = g.Add(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), g.dynamic(queries, keys))
    model = relayx.compile(g.model(g.MatMul(g.Softmax(scores), v)), precision="bfloat16")
    assert (kernels(model), always) == (["attention"], [BFLOAT16] * 2)
    for m, n in [(2, 1), (32, 64), (9, 33), (25, 96)] if is_dynamic else [(0, 0)]:
        feed = g.feed_for(m=m, n=n)
        q, k, v, mask = feed.values()
        weights = torch.tensor(rounded(q) @ rounded(k).swapaxes(2, 3) + mask).softmax(-1).numpy()
        # A weight near a tie may be rounded the other way, which changes its row alone.
        errors = np.abs(model(**feed) - rounded(weights) @ rounded(v)).max(axis=-1)
        assert np.quantile(errors, 0.9) < 1e-5
        assert errors.max() < 2e-2


def test_attention_of_quantised_operands_rounds_nothing(always):
    def levels(shape, scale, zero):
        return g.DequantizeLinear(g.input(value=numbers(g, zero.dtype, *shape)), scale, zero)

    g = Onnx(10)
    q, k = levels([2, 43, 24], 0.011, np.uint8(0)), levels([2, 71, 24], 0.0007, np.int8(127))
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), 0.3)
    weights, v = g.Softmax(scores), levels([2, 71, 40], 0.03, np.uint8(201))
    assert "attention" in g.check(g.MatMul(weights, v), tolerance=2e-6)
    assert always == []
    weights = g.DequantizeLinear(g.QuantizeLinear(weights, 0.003, np.uint8(0)), 0.003, np.uint8(0))
    assert "attention" in g.check(g.MatMul(weights, v), tolerance=2e-6)
    assert always == [BFLOAT16] * 2


def test_the_cost_model_and_the_switch(formats):
    g = Onnx(9)
    shapes = [(64, 256, 128), (1, 256, 128), (8, 256, 128), (512, 48, 128), (512, 256, 8)]
    outputs = [g.MatMul(g.input(rows, depth), g.random(depth, columns)) for rows, depth, columns in shapes]
    g.check(*outputs, tolerance=1e-5)
    assert formats == [SPLIT]
    g.check(outputs[0], backend=relayx.cpu_backend(winograd=False), tolerance=1e-6)
    assert formats == [SPLIT]


def test_a_deep_network_is_not_split(always):
    g = Onnx(9)
    y, weights = g.input(16, 32), np.linalg.qr(g.random(32, 32))[0]
    for _ in range(65):
        y = g.Abs(g.MatMul(y, weights))
    g.check(y, tolerance=1e-5)
    assert always == []


@pytest.mark.filterwarnings("error:on an Intel CPU")
@pytest.mark.parametrize(
    ("options", "precision", "instructions"),
    [
        (SAPPHIRE_RAPIDS, "float32", {"tdpbf16ps", "tdpbusd"}),
        ("llvm -mcpu=icelake-server -mattr=+amx-tile,+amx-bf16", "bfloat16", {"tdpbf16ps"}),
        (f"{SAPPHIRE_RAPIDS} -mattr=-amx-tile", "float32", set()),
    ],
)
def test_a_build_has_the_instructions_that_its_features_allow(options, precision, instructions, tmp_path):
    g = Onnx()
    floats, integers = g.input(64, 256), quantised(g, g.input(64, 256))
    source = g.model(g.MatMul(floats, g.random(256, 128)), g.MatMul(integers, integer_weights(g, 256, 128)))
    code = disassembly(relayx.compile(source, target=options, precision=precision), tmp_path)
    others = {"ldtilecfg", "tilezero", "tileloadd", "tilestored", "tilerelease"} if instructions else set()
    assert set(re.findall(r"\t(ldtile\w+|tile\w+|tdp\w+)", code)) == instructions | others
    assert not re.search("<relayx_(tile|tdp|ldtile|request)", code)


def test_only_linux_is_asked_for_tiles():
    assert Machine.of(targets.resolve("llvm -mtriple=x86_64-apple-darwin -mcpu=sapphirerapids")).tile_dots == ()


@pytest.mark.parametrize("is_granted", [False, True])
def test_the_default_target_has_amx_only_if_linux_grants_it(is_granted, monkeypatch):
    features = cpu_features.features() | FEATURES
    monkeypatch.setattr(cpu_features, "features", lambda: features)
    monkeypatch.setattr(cpu_features, "request_tile_state", lambda: is_granted)
    for name in ("icelake-server", "sapphirerapids"):
        monkeypatch.setattr(targets.codegen, "llvm_get_system_cpu", lambda name=name: name)
        assert targets.features(targets.resolve()) & FEATURES == (FEATURES if is_granted else set())


def two_layers():
    g = Onnx()
    return g.model(g.MatMul(g.MatMul(g.input(20, 16), g.random(16, 48)), g.random(48, 32))), g.feed


@needs_emulation
def test_a_saved_model_asks_once_and_fails_clearly_until_it_is_granted(always, tmp_path):
    source, feed = two_layers()
    relayx.compile(source).save(tmp_path / "model.rx")
    model = relayx.Model.load(tmp_path / "model.rx")
    counter("is_denied").value = 1
    with pytest.raises(relayx.Error, match=r"Linux denies this process its tile state.*-mattr=-amx-tile"):
        model(**feed)
    counter("is_denied").value = 0
    for _ in range(2):
        assert_close(model(**feed), reference(source, feed), 2e-5)
    assert counter("requests").value == 2


@needs_emulation
def test_linux_itself_denies_a_cpu_without_tiles(always, monkeypatch):
    monkeypatch.setattr(amx, "_REQUEST", amx._REQUEST.replace("@amx_syscall", "@syscall"))
    source, feed = two_layers()
    with pytest.raises(relayx.Error, match="Linux denies"):
        relayx.compile(source)(**feed)


@needs_emulation
@pytest.mark.parametrize(
    ("old", "new"),
    [("call void @llvm.x86.ldtilecfg", ";"), ("i8 16", "i8 15"), ("i8 64", "i8 60")],
    ids=["no configuration", "too few rows", "too few bytes"],
)
def test_the_emulator_notices_a_wrong_configuration(old, new, always, monkeypatch):
    monkeypatch.setattr(amx, "_CONFIGURE", amx._CONFIGURE.replace(old, new, 1))
    g = Onnx()
    relayx.compile(g.model(g.MatMul(g.input(4, 16), g.random(16, 32))))(**g.feed)
    assert counter("faults").value > 0
    counter("faults").value = 0

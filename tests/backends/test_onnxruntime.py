"""On request, ONNX Runtime runs the nodes that cannot be imported."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import relayx
from relayx.cli import main
from tests.support.loading import refusal
from tests.support.onnx_models import assert_like_onnx_runtime, floats, parse
from tests.support.processes import WITHOUT_TORCH

BACKENDS = ["onnxruntime", "cpu"]


def model_of(text, opset=21, **weights):
    model = parse(text, opset, **weights)
    model.opset_import.extend([onnx.helper.make_opsetid("ai.onnx.ml", 3), onnx.helper.make_opsetid("com.microsoft", 1)])
    return model


def inverse():
    text = "g (float[N, 3, 3] x) => (float[N, 3, 3] y) { a = MatMul(x, w) b = com.microsoft.Inverse(a) y = Relu(b) }"
    return model_of(text, w=np.diag(np.float32([1, 2, 3])))


def layers(compiled):
    regions = json.loads(relayx.explain(compiled).to_json())["regions"]
    return [layer for region in regions if region["backend"] == "onnxruntime" for layer in region["layers"]]


def test_an_unknown_op_runs_in_another_process(tmp_path):
    assert 'backends=["onnxruntime", "cpu"]' in refusal(inverse())
    compiled = relayx.compile(relayx.load(inverse(), backends=BACKENDS))
    assert layers(compiled) == ["b"]
    assert {region.backend for region in relayx.regions(compiled.module)} == set(BACKENDS)
    for count in (1, 4):
        assert_like_onnx_runtime(inverse(), {"x": floats(count, 3, 3) + 4 * np.eye(3, dtype="float32")}, compiled)
    compiled.save(tmp_path / "model.rx")
    script = "import sys, relayx, numpy; print(relayx.Model.load(sys.argv[1])(numpy.eye(3, dtype='f')[None])[0, 1, 1])"
    assert float(subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH + script, tmp_path / "model.rx"])) == 0.5


def test_strings_stay_inside_and_data_decide_a_size():
    text = """g (int64[5] x) => (int64[?] y) {
        words = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 2, 3], values_strings = ["a", "b", "a"]>(x)
        kinds, first, places, counts = Unique(words)
        y = Neg(counts)
    }"""
    compiled = relayx.compile(model := model_of(text), backends=BACKENDS)
    for x in ([1, 2, 3, 4, 1], [3, 3, 1, 1, 1]):
        assert_like_onnx_runtime(model, {"x": np.array(x)}, compiled)


def test_a_rank_that_is_not_inferred():
    text = """g (float[N, 2] x) => (y) {
        a = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0], intercepts = [1.0]>(x)
        y = Neg(a)
    }"""
    assert_like_onnx_runtime(model_of(text), {"x": floats(3, 2)}, relayx.compile(model_of(text), backends=BACKENDS))


def test_a_refused_branch_and_a_function_go_whole():
    text = """g (float[2, 2] x, bool c) => (float[2, 2] y) {
        a = If(c) <then_branch = t () => (float[2, 2] p) { n = Neg(x) p = own.Twice(n) },
                   else_branch = e () => (float[2, 2] q) { q = Abs(x) }>
        y = Add(a, x)
    }
    <domain: "own", opset_import: ["": 21, "com.microsoft": 1]>
    Twice (x) => (y) { i = com.microsoft.Inverse(x) y = Add(i, i) }"""
    compiled = relayx.compile(model := model_of(text), backends=BACKENDS)
    assert layers(compiled) == ["a"]
    for condition in (True, False):
        assert_like_onnx_runtime(model, {"x": floats(2, 2), "c": np.array(condition)}, compiled)


def test_external_weights_of_another_type_are_computed_at_load(tmp_path):
    model = model_of("g (float[2, 4] x) => (y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }", s=np.float32(0.5))
    model.graph.initializer.append(onnx.helper.make_tensor("q", onnx.TensorProto.FLOAT8E5M2, [4, 2], b"<>@B" * 2, True))
    onnx.save(
        onnx.ModelProto.FromString(model.SerializeToString()),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        size_threshold=36,
    )
    compiled = relayx.compile(tmp_path / "m.onnx", backends=BACKENDS)
    assert layers(compiled) == []
    assert_like_onnx_runtime(model, {"x": floats(2, 4)}, compiled)


def test_the_command(tmp_path, capsys):
    onnx.save(inverse(), tmp_path / "m.onnx")
    for command, shown in [("explain", "onnxruntime"), ("check", "agrees with ONNX Runtime")]:
        assert not main([command, str(tmp_path / "m.onnx"), "-i", "x=2,3,3", "-b", "onnxruntime", "-b", "cpu"])
        assert shown in capsys.readouterr().out


def test_what_neither_can_run():
    text = "g (float[2] x) => (y, z) { y = own.Nothing(x) z = Cast<to = 8>(x) }"
    with pytest.raises(relayx.Error, match=r"output 'z' is no tensor.*own.Nothing.*cannot run it either"):
        relayx.load(model_of(text), backends=BACKENDS)

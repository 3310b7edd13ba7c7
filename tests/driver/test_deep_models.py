"""What keeps a deep model's compile time down, and that it changes no result."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relayx
from relayx.driver.garbage import fewer_full_collections
from tests.support.ir import RELAY, assert_close, relay_only
from tests.support.onnx_models import floats, parse
from tests.support.oracle import reference


def layers(count):
    steps = " ".join(f"y{i} = Add(x{i}, x0)  x{i + 1} = Softmax(y{i})" for i in range(count))
    return parse(f"g (float[n, 4] x0) => (float[n, 4] x{count}) {{ {steps} }}")


def test_ops_that_are_nearly_alike_are_told_apart():
    """The pairs differ only in an attribute, a constant's values, a dtype, or which of their extents are equal."""
    results = [f"float[?, ?] {name}" for name in "abcdefgh"]
    source = parse(
        f"""g (float[n, 6] x, float[m, 6] y) => ({", ".join(results)}, double[?, ?] i, float[?, ?] j)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}}, int64[1] four = {{4}}> {{
            a = LeakyRelu<alpha = 0.25>(x)    b = LeakyRelu<alpha = 0.5>(x)
            c = Slice(x, zero, three, one)    d = Slice(x, one, four, one)
            e = Add(x, a)                     f = Add(x, y)
            g = Concat<axis = 1>(e, e)        h = Concat<axis = 1>(f, f)
            wide = Cast<to = 11>(x)           i = Neg(wide)    j = Neg(y)
        }}"""
    )
    model = relayx.compile(source)
    for rows in (1, 3) if RELAY else (3,):  # Only Relay broadcasts a dynamic extent.
        feed = {"x": floats(rows, 6), "y": floats(3, 6)}
        for found, expected in zip(model(**feed), reference(source, feed), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            assert_close(found, expected)


@relay_only
def test_layers_that_are_alike_are_converted_once(monkeypatch):
    from tvm.relay import transform

    calls, infer = [], transform.InferTypeLocal
    monkeypatch.setattr(transform, "InferTypeLocal", lambda expr: calls.append(expr) or infer(expr))
    relayx.load(layers(1))
    for_one = len(calls)
    relayx.load(layers(5))
    assert len(calls) == 2 * for_one > 0


@relay_only
def test_the_extents_of_a_model_are_worked_out_only_a_few_times(monkeypatch):
    from relayx.dialects.relay.extents import Inference

    sizes, run = [], Inference.run
    monkeypatch.setattr(Inference, "run", lambda *given: sizes.append(len(given[2].calls())) or run(*given))
    source, x = layers(5), floats(3, 4)
    model = relayx.compile(source, cache=False)
    assert 0 < np.count_nonzero(np.array(sizes) >= 10) <= 8
    assert_close(model(x), reference(source, {"x0": x})[0])


@pytest.fixture
def thresholds():
    before = gc.get_threshold()
    gc.set_threshold(800, 9, 8)
    yield gc.get_threshold()
    gc.set_threshold(*before)


def test_the_garbage_collector_gets_its_settings_back(thresholds):
    with pytest.raises(relayx.Error):
        relayx.compile(layers(1), state="auto")
    assert gc.get_threshold() == thresholds
    first, second = fewer_full_collections(), fewer_full_collections()
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        assert gc.get_threshold() > thresholds
        first.__exit__(None, None, None)
        other.submit(second.__exit__, None, None, None).result()
    assert gc.get_threshold() == thresholds
    with fewer_full_collections():
        gc.set_threshold(1, 2, 3)
    assert gc.get_threshold() == (1, 2, 3)

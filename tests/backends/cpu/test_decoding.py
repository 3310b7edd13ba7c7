"""Attention over a cache, against ONNX Runtime."""

import numpy as np
import pytest

import relayx
from relayx.backends.cpu.kernels import decoding
from tests.support.instructions import pretend
from tests.support.ir import assert_close
from tests.support.oracle import MACHINES, Onnx, kernels, reference


def grouped_attention(g, q, keys, values, is_causal):
    """Three heads of queries share each of two heads of keys and values. Earlier entries of the cache are all seen."""

    def repeated(x):
        wide = g.Expand(g.Unsqueeze(x, np.array([2])), np.array([1, 1, 3, 1, 1]))
        return g.Reshape(wide, np.array([0, 6, -1, 32]))

    scores = g.Mul(g.MatMul(q, g.Transpose(repeated(keys), perm=[0, 1, 3, 2])), 0.2)
    if is_causal:
        rows, total = (g.Gather(g.Shape(x), np.array(2)) for x in (q, keys))
        ends = g.Unsqueeze(g.Range(g.Sub(total, rows), total, np.array(1)), np.array([1]))
        is_seen = g.LessOrEqual(g.Range(np.array(0), total, np.array(1)), ends)
        scores = g.Add(scores, g.Where(is_seen, 0.0, -np.inf))
    return g.Tanh(g.MatMul(g.Softmax(scores), repeated(values)))


def test_one_build_takes_prompts_and_tokens_in_linear_memory():
    g = Onnx()
    cache = [g.dynamic("batch", 2, "total", 32) for _ in "kv"]
    model = relayx.compile(source := g.model(grouped_attention(g, g.dynamic("batch", 6, "new", 32), *cache, True)))
    assert "attention" in kernels(model)
    for batch, new, total in [(1, 1, 1), (2, 1, 32), (1, 1, 77), (2, 2, 41), (1, 1000, 1000)]:
        feed = g.feed_for(batch=batch, new=new, total=total)
        assert_close(model(**feed), reference(source, feed), 2e-5)
    assert model._runner._workspaces[-1][0] < 3 * 1000 * 1000


@pytest.mark.parametrize("machine", [MACHINES[0], MACHINES[2]], ids=["16 lanes", "4 lanes"])
def test_one_token_of_a_static_model(machine, monkeypatch):
    pretend(monkeypatch, machine)
    g = Onnx()
    y = grouped_attention(g, g.input(2, 6, 1, 32), g.input(2, 2, 53, 32), g.input(2, 2, 53, 32), False)
    assert g.check(y) == ["attention"]


@pytest.mark.parametrize(("for_nan", "passes"), [(None, 1), (0.0, 1), (0.5, 3)])
def test_one_token_with_masked_chunks_and_scores_far_apart(for_nan, passes, monkeypatch):
    monkeypatch.delattr(decoding._Attention, "emit_three_passes" if passes == 1 else "emit_one_pass")
    g = Onnx()
    q, keys, values = g.input(4, 2, 3, 32), g.dynamic(4, 2, "total", 32), g.dynamic(4, 2, "total", 32)
    scores = g.Add(g.MatMul(q, g.Transpose(keys, perm=[0, 1, 3, 2])), g.dynamic(4, 1, 1, "total"))
    weights = g.Softmax(scores)
    source = g.model(g.MatMul(weights if for_nan is None else g.Where(g.IsNaN(weights), for_nan, weights), values))
    feed = g.feed_for(total=150)
    *_, mask = feed.values()
    mask[0, ..., :70], mask[1, ..., 32:], mask[2] = -np.inf, np.finfo("float32").min, -np.inf
    mask[3, ..., 100:] += 200
    model = relayx.compile(source)
    assert kernels(model) == ["attention"]
    result, [expected] = model(**feed), reference(source, feed)
    assert_close(result[[0, 1, 3]], expected[[0, 1, 3]], 2e-5)
    unseen = np.full((3, 150), np.nan if for_nan is None else for_nan) @ [*feed.values()][2][2]
    np.testing.assert_allclose(result[2], unseen, atol=1e-4)


def test_one_token_with_quantised_scores_and_a_guard_against_nan():
    g, steps = Onnx(), (0.25, np.array(128, "uint8"))
    q, keys = (g.input(value=g.random(1, 2, length, 32).round()) for length in (1, 50))
    scores = g.MatMul(q, g.Transpose(keys, perm=[0, 1, 3, 2]))
    weights = g.Softmax(g.DequantizeLinear(g.QuantizeLinear(scores, *steps), *steps))
    assert g.check(g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), g.input(1, 2, 50, 32))) == ["attention"]


def test_a_mask_is_not_stored_when_its_empty_rows_are_looked_for():
    g = Onnx()
    q, keys, values = (g.dynamic("batch", 2, length, 16) for length in ("new", "total", "total"))
    scores = g.MatMul(q, g.Transpose(keys, perm=[0, 1, 3, 2]))
    is_seen = g.LessOrEqual(g.dynamic("total"), g.dynamic("new", 1))
    mask = g.Where(is_seen, g.dynamic("batch", 1, 1, "total"), -np.inf)
    is_empty = g.Less(g.ReduceMax(mask, np.array([-1])), -1e30)
    source = g.model(g.MatMul(g.Softmax(g.Add(scores, g.Where(is_empty, 0.0, mask))), values))
    model, feed = relayx.compile(source), g.feed_for(batch=2, new=1000, total=1000)
    assert_close(model(**feed), reference(source, feed), 2e-5)
    assert model._runner._workspaces[-1][0] < 1000 * 1000

"""Attention over a cache, against ONNX Runtime."""

import numpy as np
import pytest

import relayx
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


@pytest.mark.parametrize("has_guard", [False, True], ids=["softmax", "more than a softmax"])
def test_one_token_with_masked_chunks_and_scores_far_apart(has_guard):
    g = Onnx()
    q, keys, values = g.input(4, 2, 3, 32), g.dynamic(4, 2, "total", 32), g.dynamic(4, 2, "total", 32)
    scores = g.Add(g.MatMul(q, g.Transpose(keys, perm=[0, 1, 3, 2])), g.dynamic(4, 1, 1, "total"))
    weights = g.Softmax(scores)
    source = g.model(g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights) if has_guard else weights, values))
    feed = g.feed_for(total=150)
    *_, mask = feed.values()
    mask[0, ..., :70], mask[1, ..., 32:], mask[2] = -np.inf, np.finfo("float32").min, -np.inf
    mask[3, ..., 100:] += 200
    model = relayx.compile(source)
    assert kernels(model) == ["attention"]
    result = model(**feed)
    np.testing.assert_array_equal(result[2], 0 if has_guard else np.nan)
    assert_close(result[[0, 1, 3]], reference(source, feed)[0][[0, 1, 3]], 2e-5)

"""The ops that ONNX Runtime's optimisers write, against ONNX Runtime or, where it has no CPU kernel, PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import relayx
from relayx import dialects
from relayx.graph import layers
from tests.support.ir import assert_close
from tests.support.loading import refusal
from tests.support.oracle import Onnx, numbers, reference

MS = {"domain": "com.microsoft"}


def ints(g, values):
    return g.input(value=np.array(values, "int32"))


def check(g, outputs, opset=19):
    source = g.model(*outputs)
    next(entry for entry in source.opset_import if not entry.domain).version = opset
    model = relayx.compile(source)
    assert_close(model(**g.feed), reference(source, g.feed), 1e-4)
    return model


def test_an_optimised_encoder_has_whole_layers_on_the_cpu_back_end():
    g = Onnx()
    ids, mask = ints(g, [[1, 5, 2, 0], [3, 3, 7, 1]]), ints(g, [[1, 1, 1, 0], [1, 1, 0, 0]])
    tables = g.random(8, 16), g.random(6, 16), g.random(2, 16)
    x, lengths = g.EmbedLayerNormalization(ids, mask, *tables, g.random(16), g.random(16), mask, count=2, **MS)
    mixed = g.Attention(x, g.random(16, 48) / 4, g.random(48), lengths, num_heads=2, **MS)
    x = g.SkipLayerNormalization(mixed, x, g.random(16), g.random(16), g.random(16), **MS)
    y = g.BiasGelu(g.FusedMatMul(x, g.random(16, 16), transB=1, alpha=0.25, **MS), g.random(16), **MS)
    y = g.SimplifiedLayerNormalization(g.LayerNormalization(y, g.random(16), g.random(16)), g.random(16))
    assert relayx.refusals(check(g, [y], opset=12).module) == []
    mod = relayx.load(g.model(y))
    nodes = dialects.of(mod).read(mod["main"]).nodes
    found = {node.op for node in nodes} | {layer.op for node in nodes for layer in layers.layers_at(node)}
    assert found >= {"nn.attention", "nn.layer_norm", "nn.gelu", "nn.rms_norm"}


def test_fused_ops():
    g = Onnx()
    x, other, image, vector = g.input(2, 3, 8), g.input(2, 3, 8), g.input(1, 2, 5, 5), g.random(8)
    outputs = [g.Gelu(x, **MS), g.FastGelu(x, **MS), g.FastGelu(x, vector, **MS), g.QuickGelu(x, **MS)]
    outputs += [g.FusedMatMul(x, other, transBatchA=1, transBatchB=1, transA=1, **MS)]
    outputs += g.SkipLayerNormalization(x, other, vector, epsilon=0.1, count=4, **MS)[::3]
    outputs += g.SkipSimplifiedLayerNormalization(x, other, vector, vector, count=4, **MS)[::3]
    gemm = {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1, "beta": 0.5}
    outputs += [g.FusedGemm(g.input(3, 4), g.random(8, 4), vector, **gemm, **MS)]
    for name, parameters in [("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4])]:
        window = {"activation": name, "activation_params": parameters, "pads": [1] * 4}
        outputs += [g.FusedConv(image, g.random(2, 2, 3, 3), g.random(2), image, **window, **MS)]
    check(g, outputs)


def test_the_ops_of_diffusion_models():
    g = Onnx()
    x, skip, vector, taps = g.input(2, 3, 3, 4), g.input(2, 4), g.random(4), g.random(6, 2, 2, 4)
    outputs = [g.NhwcConv(x, taps, **MS), g.BiasSplitGelu(x, vector, **MS), g.BiasAdd(x, vector, x, **MS)]
    outputs += [g.GemmFastGelu(skip, taps[0, 0].T.copy(), vector[:2], **MS)]
    outputs += [g.SkipGroupNorm(x, vector, -vector, skip, vector, groups=2, activation=1, **MS)]
    found = relayx.compile(g.model(*outputs))(**g.feed)
    x, skip, vector, taps = map(torch.from_numpy, (*g.feed.values(), vector, taps))
    total = (x + vector + skip[:, None, None]).permute(0, 3, 1, 2)
    expected = [
        F.conv2d(x.permute(0, 3, 1, 2), taps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1),
        (x + vector)[..., :2] * F.gelu((x + vector)[..., 2:]),
        2 * x + vector,
        F.gelu(F.linear(skip, taps[0, 0], vector[:2]), approximate="tanh"),
        F.silu(F.group_norm(total, 2, vector, -vector)).permute(0, 2, 3, 1),
    ]
    assert_close(found, [y.numpy() for y in expected], 1e-4)


def test_masks_and_caches():
    g, heads = Onnx(), {"num_heads": 2, **MS}
    x, memory, weights, bias = g.input(2, 3, 8), g.input(2, 5, 8), g.random(8, 24) / 3, g.random(24)
    keys, cached = ints(g, [[0, 1, 1, 0, 1], [1, 1, 1, 1, 0]]), g.input(2, 2, 2, 4)
    outputs = [g.Attention(x, weights, bias, ints(g, [3, 2, 1, 0]), scale=0.7, **heads)]
    outputs += [g.Attention(x, weights, bias, "", "", g.input(1, 2, 3, 3), qkv_hidden_sizes=[6, 6, 12], **heads)]
    outputs += g.Attention(x, weights, bias, keys, g.input(2, 2, 2, 2, 4), unidirectional=1, count=2, **heads)
    outputs += [g.MultiHeadAttention(x, memory, memory, bias, ints(g, g.rng.integers(0, 2, (2, 3, 5))), **heads)]
    outputs += [g.MultiHeadAttention(x, cached, cached, bias, **heads)]
    outputs += g.MultiHeadAttention(x, x, x, "", keys, "", cached, cached, unidirectional=1, count=3, **heads)
    check(g, outputs)


def test_rotary_embeddings_and_grouped_queries():
    g = Onnx()
    x, places = g.input(1, 3, 64), g.input(value=np.int64([[4, 0, 2]]))
    tables, past = (g.random(9, 8), g.random(9, 8)), g.input(1, 2, 2, 16)
    outputs = [g.RotaryEmbedding(x, places, *tables, interleaved=1, **MS)]
    outputs += [g.RotaryEmbedding(x, np.int64([2]), *tables, num_heads=2, rotary_embedding_dim=16, **MS)]
    grouped = {"num_heads": 4, "kv_num_heads": 2, "count": 3, **MS}
    sizes = ints(g, [4]), ints(g, 5)
    outputs += g.GroupQueryAttention(g.input(1, 3, 128), "", "", past, past, *sizes, *tables, do_rotary=1, **grouped)
    keys = g.input(1, 3, 32)
    outputs += g.GroupQueryAttention(x, keys, keys, past, past, *sizes, local_window_size=2, softcap=2.0, **grouped)
    model = check(g, outputs)
    with pytest.raises(relayx.Error, match="out of range"):
        model(**g.feed | {sizes[0]: np.int32([3])})


def test_quantised_weights():
    g = Onnx()
    x, weights, scales = g.input(2, 3, 24), numbers(g, "int8", 24, 12) // 2, abs(g.random(12)) / 99
    outputs = [g.DynamicQuantizeMatMul(x, weights, scales, np.zeros(12, "int8"), g.random(12), **MS)]
    data, zero = g.input(value=numbers(g, "uint8", 2, 3, 24)), np.uint8(120)
    outputs += [g.MatMulIntegerToFloat(data, weights, 0.01, scales, zero, **MS)]
    outputs += [g.QAttention(data, weights, g.random(12), 0.01, scales, ints(g, [3, 2]), zero, num_heads=2, **MS)]
    for bits, zeros in [(4, ""), (4, numbers(g, "uint8", 5)), (4, g.random(10)), (8, numbers(g, "uint8", 10))]:
        packed = numbers(g, "uint8", 5, 2, 2 * bits)
        outputs += [g.MatMulNBits(x, packed, g.random(10) / 99, zeros, K=24, N=5, bits=bits, block_size=16, **MS)]
    check(g, outputs)


def test_quantised_embeddings_and_pooling():
    g = Onnx()
    ids, mask = ints(g, [[1, 5, 2], [3, 3, 7]]), ints(g, [[1, 1, 1], [1, 0, 0]])
    tensors = [numbers(g, "uint8", *shape) for shape in [(8, 16), (6, 16), (2, 16), (16,), (16,)]]
    encodings = *np.float32([0.01, 0.02, 0.03, 0.004, 0.005]), *np.uint8([128, 100, 7, 0, 130])
    outputs = g.QEmbedLayerNormalization(ids, mask, *tensors, mask, *encodings, count=2, **MS)
    image = g.input(value=numbers(g, "uint8", 1, 5, 6, 3))
    check(g, [*outputs, g.NhwcMaxPool(image, kernel_shape=[2, 3], strides=[2, 1], pads=[0, 1, 1, 0], **MS)])


def test_an_lstm_of_integer_weights():
    """ONNX Runtime rounds the activations to 8 bits too. It gets uint8 weights, since int8 saturate without VNNI."""

    def lstm(stored):
        g = Onnx()
        weights = stored(numbers(g, "int8", 2, 6, 16)), stored(numbers(g, "int8", 2, 4, 16))
        zeros = stored(np.int8([3, -5])), stored(np.zeros((2, 16), "int8"))
        encodings = np.float32([0.002, 0.004]), zeros[0], abs(g.random(2, 16)) / 300, zeros[1]
        inputs = g.input(3, 2, 6), *weights, g.random(2, 32), "", "", "", "", *encodings
        return g.model(*g.DynamicQuantizeLSTM(*inputs, direction="bidirectional", hidden_size=4, count=3, **MS)), g.feed

    source, feed = lstm(lambda values: values)
    assert_close(relayx.compile(source)(**feed), reference(*lstm(lambda values: values.view("uint8") ^ 128)), 2e-2)


def test_dynamic_attention():
    g = Onnx()
    x = g.dynamic("batch", "length", 8)
    lengths = g.ReduceSum(g.Cast(g.Greater(g.ReduceMax(x, [2], keepdims=0), -9.0), to=6), [1], keepdims=0)
    lengths = g.Sub(lengths, np.int32(1))
    source = g.model(g.Attention(x, g.random(8, 24) / 3, g.random(24), lengths, num_heads=2, unidirectional=1, **MS))
    model = relayx.compile(source)
    for feed in (g.feed_for(batch=1, length=2), g.feed_for(batch=3, length=5)):
        assert_close(model(**feed), reference(source, feed), 1e-4)


def test_a_shared_buffer_is_refused():
    g = Onnx()
    y = g.Attention(g.input(1, 2, 4), g.random(4, 12), num_heads=2, past_present_share_buffer=1, **MS)
    assert "past_present_share_buffer is not supported" in refusal(g.model(y))

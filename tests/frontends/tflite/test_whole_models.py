"""What whole models need beyond layers: control flow, signatures, other storage, detection and MediaPipe's ops."""

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from torch.nn import functional as F

import relayx
from tests.support.ir import assert_close
from tests.support.loading import refusal
from tests.support.tflite_files import RELU, SAME, TFLite, integer_lstm, reference


def written(g, folder, *outputs):
    g.main.outputs = list(outputs)
    (path := folder / "model.tflite").write_bytes(g.content())
    return path


def test_sparse_weights_in_blocks(tmp_path):
    g = TFLite()
    weights = g.constant(g.random(6, "float32"))

    def compressed(segments, indices):
        kind, vector = schema.SparseIndexVector.Uint8Vector, schema.Uint8VectorT
        return schema.DimensionMetadataT(1, 0, kind, vector(segments), kind, vector(indices))

    levels = [schema.DimensionMetadataT(0, 3), compressed([0, 2, 2, 3], [0, 2, 1]), schema.DimensionMetadataT(0, 2)]
    g.main.tensors[weights].shape = [3, 6]
    g.main.tensors[weights].sparsity = schema.SparsityParametersT([0, 1, 2], [1], levels)
    g.check(tmp_path, g.FULLY_CONNECTED(g.input((2, 6)), g.DENSIFY(weights), None), runs=1)


@pytest.mark.parametrize("stored", ["float32", "int8", "uint8"])
def test_the_fused_lstm(tmp_path, stored):
    g = TFLite()
    x, states = g.input((2, 12, 3)), [g.tensor(name, (2, 5), "float32") for name in "hc"]
    for state in states:
        g.main.tensors[state].isVariable = True
    outer, inner, biases = ([g.random(shape, "float32") for _ in range(4)] for shape in [(5, 3), (5, 5), 5])
    if stored != "float32":
        outer, inner = ([g.constant(g.random(w.shape, "int8") // 2, (0.01, 0)) for w in ws] for ws in (outer, inner))
        for index in (*outer, *inner) if stored == "uint8" else ():
            g.main.tensors[index].type = schema.TensorType.UINT8
    operands = x, *outer, *inner, *[None] * 3, *biases, None, None, *states
    y = g.UNIDIRECTIONAL_SEQUENCE_LSTM(*operands, fusedActivationFunction=4, cellClip=0.8)
    g.check(tmp_path, y, runs=2, tolerance=2e-5 if stored == "float32" else 1e-2)


@pytest.mark.parametrize(("cell_bits", "options"), [(6, {"cellClip": 1.5}), (0, {"timeMajor": True})])
def test_the_integer_lstm(tmp_path, cell_bits, options):
    g = TFLite(cell_bits)
    g.check(tmp_path, integer_lstm(g, cell_bits, **options))


@pytest.mark.parametrize("limit", [None, 3], ids=["loop", "unrolled"])
def test_while_and_if(tmp_path, limit):
    g = TFLite()
    test, body, then, otherwise = (g.subgraph() for _ in range(4))
    kinds = [((), "int32"), ((), "int32"), ((4, 2), "float32")]
    i, end, _ = (test.input(*kind) for kind in kinds)
    test.main.outputs = [test.LESS(i, end, dtype="bool")]
    i, end, rows = (body.input(*kind) for kind in kinds)
    place = body.PACK(i, np.int32(0), valuesCount=2)
    row = body.TANH(body.SLICE(rows, place, [1, -1]))
    body.main.outputs = [body.ADD(i, np.int32(1)), end, body.DYNAMIC_UPDATE_SLICE(rows, row, place)]
    then.main.outputs = [then.NEG(then.input((4, 2)))]
    otherwise.main.outputs = [otherwise.ABS(otherwise.input((4, 2)))]
    count, x = g.input((), "int32"), g.input((4, 2))
    bodies = {"condSubgraphIndex": test.index, "bodySubgraphIndex": body.index}
    *_, y = g.WHILE(np.int32(0), np.int32(limit) if limit else count, x, dtype=[k for _, k in kinds], **bodies)
    is_long = g.GREATER(count, np.int32(2), dtype="bool")
    y = g.IF(is_long, y, like=x, thenSubgraphIndex=then.index, elseSubgraphIndex=otherwise.index)
    model = relayx.compile(path := written(g, tmp_path, y))
    for feed in ([np.array(n, "int32"), g.random((4, 2), "float32")] for n in (0, 2, 4)):
        assert_close(model(*feed), reference(path, *feed))


def test_signatures_are_chosen_by_their_inputs(tmp_path):
    g = TFLite()
    other = g.subgraph()
    other.main.outputs = [other.NEG(other.input((3,), name="negate_x:0"))]
    y = g.ABS(g.input((2,), name="absolute_x:0"))
    keys = enumerate(["absolute", "negate"])
    g.model.signatureDefs = [schema.SignatureDefT(signatureKey=key, subgraphIndex=index) for index, key in keys]
    path = written(g, tmp_path, y)
    assert "absolute ('absolute_x:0'); negate ('negate_x:0')" in refusal(path)
    assert relayx.compile(path, {"negate_x:0": (3,)})(np.float32([1, -2, 3])).tolist() == [-1, 2, -3]


def test_sixteen_bit_activations(tmp_path):
    g = TFLite()
    x = g.QUANTIZE(g.input((1, 5, 5, 3)), dtype="int16", quant=(2**-13, 0))
    scales = np.float32([0.002, 0.003, 0.001, 0.002])
    weights = g.constant(np.maximum(g.random((4, 3, 3, 3), "int8"), -127), (scales, 0))
    bias = g.constant(g.random(4, "int64") * 9999, (scales * np.float32(2**-13), 0))
    window = {"padding": SAME, "strideH": 1, "strideW": 1}
    layers = [
        g.CONV_2D(x, weights, bias, quant=(1e-4, 0), fusedActivationFunction=RELU, **window),
        g.AVERAGE_POOL_2D(x, filterHeight=2, filterWidth=2, **window),
        g.ADD(x, g.TRANSPOSE(x, [0, 2, 1, 3]), quant=(3e-4, 0)),
        g.DEQUANTIZE(x, dtype="float32"),
    ]
    g.check(tmp_path, *layers, runs=3, units=1)
    curves = [g.TANH(x, quant=(2**-15, 0)), g.LOGISTIC(x, quant=(2**-15, 0)), g.SOFTMAX(x, beta=1, quant=(2**-15, 0))]
    g.check(tmp_path, *curves, runs=3, units=8)


@pytest.mark.parametrize("is_regular", [False, True])
def test_detection(tmp_path, is_regular):
    g = TFLite()
    options = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 3, "detections_per_class": 5}
    options |= {"use_regular_nms": is_regular, "nms_score_threshold": 0.9, "nms_iou_threshold": 0.4}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    operands = g.input((1, 30, 4)), g.input((1, 30, 4)), g.rng.uniform(0.3, 0.7, (30, 4)).astype("float32")
    outputs = g.custom("TFLite_Detection_PostProcess", flexbuffers.Dumps(options), *operands, count=4)
    model = relayx.compile(path := g.save(tmp_path / "model.tflite", *outputs))
    for shift in (0, -1, 2):
        boxes, scores = g.feed()
        found, expected = model(boxes, scores + shift), reference(path, boxes, scores + shift)
        count = int(expected[3][0])
        assert [x.shape for x in found] == [x.shape for x in expected]
        assert_close(
            [found[3], *(x[:, :count] for x in found[:3])], [expected[3], *(x[:, :count] for x in expected[:3])]
        )
        assert not any(x[:, count:].any() for x in found[:3])


def test_suppression(tmp_path):
    g = TFLite()
    boxes, scores, thresholds = g.input((20, 4)), g.input((20,)), np.float32([0.2, -0.5, 0])
    few = g.NON_MAX_SUPPRESSION_V4(boxes, scores, np.int32(5), *thresholds[:2], dtype=["int32"] * 2)
    many = g.NON_MAX_SUPPRESSION_V5(boxes, scores, np.int32(23), *thresholds, dtype=["int32", "float32", "int32"])
    soft = [
        g.NON_MAX_SUPPRESSION_V5(boxes, scores, np.int32(most), *np.float32(rest), dtype=["int32", "float32", "int32"])
        for most, *rest in [(23, 0.3, -0.5, 0.1), (6, 1, 0.2, 0.02)]
    ]
    g.check(tmp_path, *few, *many, *soft[0], *soft[1], runs=20)


def test_spectra_and_scatters(tmp_path):
    g = TFLite()
    x = g.input((2, 3, 10))
    frames = g.RESHAPE(g.RFFT2D(g.RESHAPE(x, [6, 1, 10]), [1, 8], dtype="complex64"), [6, 5])
    plane = g.RFFT2D(x, [4, 16], dtype="complex64")
    parts = g.IMAG(plane, dtype="float32"), g.REAL(plane, dtype="float32")
    moved = g.SCATTER_ND([[3], [3]], x, [4, 3, 10], like=x), g.REVERSE_SEQUENCE(x, [7, 2], seqDim=2)
    g.check(tmp_path, g.COMPLEX_ABS(frames, dtype="float32"), *parts, g.ATAN2(x, g.input((2, 3, 10))), *moved, runs=2)
    assert "complex64 as an input, a result or a weight" in refusal(written(g, tmp_path, plane))


def test_random_numbers(tmp_path):
    g = TFLite()
    numbers = [getattr(g, f"RANDOM_{kind}")([9000], dtype="float32") for kind in ("UNIFORM", "STANDARD_NORMAL")]
    path = g.save(tmp_path / "model.tflite", *numbers, g.MULTINOMIAL(g.input((1, 3)), np.int32(9000), dtype="int32"))
    model, feed = relayx.compile(path), g.feed()
    for first, later, expected in zip(model(*feed), model(*feed), reference(path, *feed), strict=True):
        assert (first != later).any() and (first.dtype, first.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(*((y.mean(), y.std()) for y in (first, expected)), atol=0.1 * expected.std())


def test_mediapipe(tmp_path):
    g = TFLite()
    x, window = g.input((1, 4, 6, 2)), np.int32([1, 3, 2, 3, 2, 0, 0, 0, 0, 0]).tobytes()
    weights, bias = g.random((3, 2, 2, 2), "float32"), g.random(3, "float32")
    larger = g.custom("Convolution2DTransposeBias", np.int32([1, 2, 2]).tobytes(), x, weights, bias)
    g.main.tensors[larger].shape = [1, 8, 12, 3]
    peaks = g.custom("MaxUnpooling2D", window, *g.custom("MaxPoolingWithArgmax2D", window, x, count=2))
    found = relayx.compile(written(g, tmp_path, larger, peaks))(*(feed := g.feed()))
    image, taps = torch.tensor(feed[0]).permute(0, 3, 1, 2), torch.tensor(weights).permute(3, 0, 1, 2)
    expected = [
        F.conv_transpose2d(image, taps, torch.tensor(bias), stride=2),
        F.max_unpool2d(*F.max_pool2d(image, (2, 3), return_indices=True), (2, 3)),
    ]
    assert_close(found, [y.permute(0, 2, 3, 1).numpy() for y in expected])


def test_mediapipe_crops_around_landmarks(tmp_path):
    """In complex numbers, a crop turns and shifts. The image is a ramp, so a sample equals its position."""
    g, size = TFLite(), {"output_height": 4, "output_width": 6}
    image, marks, found = g.input((1, 9, 12, 2)), g.input((1, 5, 3)), g.input((1, 7, 3))
    box = {"subset_idxs": [0, 2, 3], "left_rotation_idx": 1, "right_rotation_idx": 4, "scale_x": 1.5, "scale_y": 2.0}
    matrix = g.custom(
        "Landmarks2TransformMatrix", flexbuffers.Dumps(size | box | {"target_rotation_radians": 0.5}), marks
    )
    crop = g.custom("TransformTensorBilinear", flexbuffers.Dumps(size), image, matrix)
    model = relayx.compile(written(g, tmp_path, crop, g.custom("TransformLandmarks", b"", found, matrix)))
    ramp, marks, found = np.indices((9, 12), "float32")[::-1].transpose(1, 2, 0), *g.feed()[1:]
    marks = marks * 3 + 5
    points = marks[0] @ [1, 1j, 0]
    turn = np.exp(1j * (np.angle(points[4] - points[1]) - 0.5))
    upright = (points[[0, 2, 3]] / turn).view("float64").reshape(3, 2)

    def in_image(xy):
        centred = (xy / [6, 4] - 0.5) * np.ptp(upright, 0) * [1.5, 2] + (upright.min(0) + upright.max(0)) / 2
        return (centred @ [[1], [1j]] * turn).view("float64")

    at = in_image(ramp[:4, :6] + 0.5) - 0.5
    inside = ((at >= 0) & (at <= [11, 8])).all(-1, keepdims=True)
    assert inside.any() and not inside.all()
    expected = (at * inside)[None], np.concatenate([in_image(found[..., :2]), found[..., 2:]], -1)
    assert_close(model(ramp[None], marks, found), [y.astype("float32") for y in expected])

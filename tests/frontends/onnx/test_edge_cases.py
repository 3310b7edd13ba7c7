"""NaNs, empty sequences, counts out of range, and models on which ONNX's shape inference is wrong."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import relayx
from relayx.frontends.common.inputs import module_signature
from tests.support.ir import RELAY, assert_close, relax_only
from tests.support.loading import calls, refusal
from tests.support.onnx_models import assert_like_onnx_runtime, floats, parse
from tests.support.oracle import Onnx, reference

NAN, INF = np.nan, np.inf
ROWS = [[2, NAN, 7, NAN, 1], [NAN, 1, 7, 7, 1], [INF, -INF, 7, 3, NAN], [-INF] * 5, [INF] * 5, [1, 7, 7, 1, 3]]


@pytest.mark.parametrize(
    "dtype, is_dynamic, backends", [("float32", False, None), ("float32", True, []), ("float64", False, [])]
)
def test_a_nan_is_the_extreme_as_in_numpy(dtype, is_dynamic, backends, capfd):
    g, x = Onnx(), np.array(ROWS, dtype)
    a = g.dynamic("n", "m") if is_dynamic else g.input(value=x)
    outputs, expected = [g.Hardmax(a)], [np.eye(5, dtype=dtype)[x.argmax(1)]]
    for kind, find, reduce in (("Max", np.argmax, np.max), ("Min", np.argmin, np.min)):
        outputs += [getattr(g, f"Arg{kind}")(a, axis=1, keepdims=0, select_last_index=last) for last in (0, 1)]
        outputs.append(getattr(g, f"Reduce{kind}")(a, [1], keepdims=0))
        expected += [find(x, 1), 4 - find(x[:, ::-1], 1), reduce(x, 1)]
    kept = slice(2, 4) if is_dynamic and RELAY else slice(None)  # Relay is slow to build shape functions
    np.testing.assert_equal(relayx.compile(g.model(*outputs[kept]), backends=backends)(x), tuple(expected[kept]))
    assert capfd.readouterr() == ("", "")


def test_infinity_is_beyond_the_largest_float64():
    top = np.finfo("float64").max
    x = np.array([[top, INF, 1, top], [-top, -INF, 1, -top], [-INF, -top, -INF, -INF], [INF, top, INF, NAN]])
    source = """g (double[4, 4] x) => (a, b, high, i, low, j) <int64[1] k = {3}> {
        a = ArgMax<axis = 1, keepdims = 0>(x)
        b = ArgMin<axis = 1, keepdims = 0>(x)
        high, i = TopK(x, k)
        low, j = TopK<largest = 0>(x, k)
    }"""
    a, b, _, i, _, j = relayx.compile(parse(source))(x)
    falling = [[1, 0, 3], [2, 0, 3], [1, 0, 2], [3, 0, 2]]
    np.testing.assert_equal((a, b, i, j), (x.argmax(1), x.argmin(1), falling, x.argsort(1, kind="stable")[:, :3]))


def test_split_sizes_that_follow_from_shapes_are_checked():
    model = parse("""g (float[N] x, float[M] z) => (a, b) <int64[1] two = {2}> {
        m = Shape(z)
        rest = Sub(m, two)
        sizes = Concat<axis = 0>(two, rest)
        a, b = Split(x, sizes)
    }""")
    compiled = relayx.compile(model)
    assert_like_onnx_runtime(model, {"x": floats(5), "z": floats(5)}, compiled)
    for n, m in [(5, 4), (4, 5), (1, 1)]:
        with pytest.raises(relayx.Error):
            compiled(floats(n), floats(m))


@pytest.mark.parametrize(
    "op, gates, direction", [("RNN", 1, "reverse"), ("GRU", 3, "forward"), ("LSTM", 4, "bidirectional")]
)
def test_sequence_lengths_from_zero_up(op, gates, direction):
    def model(is_constant, lengths):
        g, sides, states = Onnx(), 1 + (direction == "bidirectional"), 1 + (op == "LSTM")
        operands = [g.input(2, 3, 2), g.random(sides, 2 * gates, 2), g.random(sides, 2 * gates, 2), ""]
        operands += [np.int32(lengths) if is_constant else g.input(value=np.int32(lengths))]
        operands += [g.random(sides, 3, 2) for _ in range(states)]
        return g.model(*getattr(g, op)(*operands, hidden_size=2, direction=direction, count=1 + states)), g.feed

    source, feed = model(False, [0, 2, 1])
    compiled = relayx.compile(source)
    assert_like_onnx_runtime(source, feed, compiled)
    for lengths in ([1, 3, 1], [1, 1, -1]):
        assert "sequence_lens is out of range: it must be from 0 to 2" in refusal(model(True, lengths)[0])
        with pytest.raises(relayx.Error, match="out of range"):
            compiled(*model(False, lengths)[1].values())


@pytest.mark.parametrize(
    "body, good, bad",
    [
        ("<int64[1] k = {3}> { y, i = TopK(x, k) }", [3, 5], [2, 0]),
        ("<int64[2] sizes = {1, 2}> { y, i = Split(x, sizes) }", [3], [2, 4]),
        pytest.param("{ y, i = Split(x) }", [2, 6], [5], marks=relax_only),  # slow to build on Relay
    ],
    ids=["TopK", "Split", "even Split"],
)
def test_a_dynamic_axis_that_does_not_fit_is_an_error(body, good, bad):
    model = parse(f"g (float[N] x) => (y, i) {body}")
    compiled = relayx.compile(model)
    for size in good:
        assert_like_onnx_runtime(model, {"x": floats(size)}, compiled)
    for size in bad:
        with pytest.raises(relayx.Error):
            compiled(floats(size))
    with pytest.raises(relayx.Error):
        relayx.load(model, {"x": bad[:1]})
    with pytest.raises(relayx.Error, match="out of range"):
        relayx.compile(relayx.load(model), {"x": bad[:1]})(floats(bad[0]))


def test_a_negative_split_size_is_refused():
    assert "negative" in refusal(
        parse("g (float[N] x) => (a, b) <int64[2] sizes = {6, -1}> { a, b = Split(x, sizes) }")
    )


def test_top_k_with_a_k_that_follows_from_a_shape():
    model = parse("g (float[N] x) => (y, i) <int64[1] most = {3}> { n = Shape(x) k = Min(n, most) y, i = TopK(x, k) }")
    compiled = relayx.compile(model)
    for size in (2, 5):
        assert_like_onnx_runtime(model, {"x": floats(size)}, compiled)


def test_a_negative_length_of_a_reversed_sequence_is_an_error():
    model = parse("g (float[3, 2] x, int64[2] lengths) => (y) { y = ReverseSequence(x, lengths) }")
    compiled = relayx.compile(model)
    assert_like_onnx_runtime(model, {"x": floats(3, 2), "lengths": np.array([3, 0])}, compiled)
    with pytest.raises(relayx.Error, match="out of range"):
        compiled(floats(3, 2), np.array([3, -1]))


def test_alexnet_as_the_onnx_package_ships_it():
    module = relayx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_bvlc_alexnet.onnx")
    assert [item.shape for item in module_signature(module)] == [(1, 3, 224, 224)]


@pytest.mark.parametrize("opset, dtype", [(9, "float32"), (10, "bool"), (13, "bool")])
def test_the_mask_of_dropout_has_the_type_of_its_opset(opset, dtype):
    x = floats(3)
    y, mask = relayx.compile(parse("g (float[3] x) => (y, mask) { y, mask = Dropout(x) }", opset))(x)
    assert (y == x).all() and mask.dtype == dtype and mask.all()


def test_an_output_that_nobody_reads_is_not_computed():
    pool = parse("g (float[1, 1, H, W] x) => (y) { y, i = MaxPool<kernel_shape = [2, 2]>(x) }")
    assert len(calls(relayx.load(pool))) == 1
    norm = parse("g (float[2, 4] x) => (y) { y, m = LayerNormalization<stash_type = 16>(x, s) }", s=floats(4))
    assert len(calls(relayx.load(norm))) == 1
    assert_like_onnx_runtime(parse("g (float[6] x) => (b) { a, b, c = Split(x) }"), {"x": floats(6)})


def test_an_output_that_only_a_subgraph_reads():
    model = parse("""g (float[1, 1, 4] x, bool c) => (z) {
        y, i = MaxPool<kernel_shape = [2]>(x)
        z = If(c) <then_branch = t () => (a) { a = Neg(i) }, else_branch = f () => (b) { b = Identity(i) }>
    }""")
    assert_like_onnx_runtime(model, {"x": floats(1, 1, 4), "c": np.array(True)})


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    g, window = Onnx(), {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    x = g.input(1, 2, 5, 5)
    pools = [*g.MaxPool(x, count=2, **window), g.AveragePool(x, **window), g.LpPool(x, **window)]
    model = g.model(*pools, g.Flatten(g.Relu(pools[0])))
    results = relayx.compile(model)(**g.feed)
    assert [result.shape for result in results] == [(1, 2, 3, 3)] * 4 + [(1, 18)]
    assert_close(results, reference(model, g.feed))


def test_a_grouped_transposed_convolution_that_is_left_to_tvms_virtual_machine():
    text = """g (float[n, 4, 3, 5] x, bool c) => (y) {
        t = ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 0, 2], output_padding = [1, 0]>(x, w)
        y = If(c) <then_branch = a () => (p) { p = Relu(t) }, else_branch = b () => (q) { q = Neg(t) }>
    }"""
    model, feed = parse(text, w=floats(4, 3, 3, 3)), {"x": floats(2, 4, 3, 5), "c": np.array(True)}
    assert_close(relayx.compile(model, backends=[])(**feed), reference(model, feed), 1e-5)


@pytest.mark.parametrize(
    "trips, go, step",
    [(0, 1, "s = Mul(w, x)"), (3, 0, "s = Cast<to = 7>(i)"), (0, 1, "s = Gather(rows, i)")],
)
def test_a_loop_of_no_steps(trips, go, step):
    text = f"""g (float[2] x) => (y, ys) <int64 trips = {{{trips}}}, bool go = {{{go}}}> {{
        y, ys = Loop(trips, go, x) <body = b (int64 i, bool c, float[2] v) => (d, w, s) {{
            d = Identity(c)  w = Add(v, v)  {step}
        }}>
    }}"""
    assert_like_onnx_runtime(parse(text, rows=floats(0, 3)), {"x": floats(2)})


def test_a_scan_of_no_steps():
    """ONNX Runtime fails on it, so the expected values are those of the standard's text."""
    model = parse("""g (float[2] x, float[2, 0] z) => (y, ys) {
        y, ys = Scan(x, z) <num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [1],
            body = b (float[2] v, float[2] u) => (w, s) { w = Add(v, u)  s = Cast<to = 6>(w) }>
    }""")
    assert_close(relayx.compile(model)(x := floats(2), floats(2, 0)), [x, np.empty((2, 0), "int32")])


@relax_only
@pytest.mark.parametrize("backends", [None, []])
def test_many_slices_of_slices_and_a_falling_range(backends):
    g = Onnx()
    x = part = g.dynamic("n")
    for start, end, step in [
        (-2, -(2**63), -1),
        (-50, 40, 2),
        (1, -1, 1),
        (9, -12, -1),
        (-7, 2**63 - 1, 1),
        (-2, 0, -2),
    ]:
        part = g.Slice(part, [start], [end], [0], [step])
    first = g.Slice(g.Slice(x, [1], [9], [0], [2**63 - 1]), [-1], [-9], [0], [-(2**31)])
    model = g.model(g.Relu(part), g.Relu(first), g.Range(g.Size(x), np.int64(2), np.int64(-3)))
    compiled = relayx.compile(model, backends=backends)
    for size in (1, 12, 33):
        assert_like_onnx_runtime(model, g.feed_for(n=size), compiled)

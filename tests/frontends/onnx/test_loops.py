"""Loops with a count or a condition that only the call knows, and recurrent layers of any length."""

import numpy as np
import pytest

import relayx
from tests.support.ir import assert_close, partitioned, region_ops
from tests.support.loading import calls, refusal, slow_on_relay
from tests.support.onnx_models import floats, parse
from tests.support.oracle import Onnx, reference


def test_a_count_and_a_condition():
    source = parse(
        """g (float[N, 4] x, int64 count, float most) => (float[N, 4] y, float[?] grown, float[?] sums)
        <bool yes = {1}, float[1] start = {7}, int64[1] zero = {0}> {
            y, grown, sums = Loop(count, yes, x, start) <body = b (int64 i, bool c, float[N, 4] h, float[?] list)
                    => (bool more, float[N, 4] next, float[?] longer, float sum) {
                product = MatMul(h, w)
                curved = Tanh(product)
                next = Add(curved, x)
                sum = ReduceSum<keepdims = 0>(next)
                index = Cast<to = 1>(i)
                item = Unsqueeze(index, zero)
                longer = Concat<axis = 0>(list, item)
                more = Less(index, most)
            }>
        }""",
        w=floats(4, 4) / 4,
    )
    model = relayx.compile(source)
    for rows, count, most in [(2, 5, 99), (3, 100, 36), (1, 0, 9), (1, 1, -1)]:
        feed = {"x": floats(rows, 4), "count": np.array(count), "most": np.array(most, "float32")}
        assert_close(model(**feed), reference(source, feed), 1e-4)


@slow_on_relay
def test_a_long_loop_needs_no_deep_stack():
    text = """g (int64 x) => (y, all) <int64 count = {30000}> {
        y, all = Loop(count, , x) <body = b (int64 i, bool c, int64 a) => (c, sum, i) { sum = Add(a, i) }>
    }"""
    model = relayx.compile(parse(text))
    assert model.outputs[1].shape == (30000,)
    assert_close(model(np.array(5)), [np.array(5 + sum(range(30000))), np.arange(30000)], 0)


@slow_on_relay
def test_a_scan_of_any_length():
    source = parse("""g (float[3] start, float[3, T] x) => (float[3] last, float[3, T] sums) {
        last, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], body = b (float[3] a, float[3] item) => (float[3] sum, float[3] shown) {
                sum = Add(a, item)
                shown = Mul(sum, start)
            }>
    }""")
    model = relayx.compile(source)
    for feed in ({"start": floats(3), "x": floats(3, length)} for length in (1, 7)):
        assert_close(model(**feed), reference(source, feed))


def test_a_state_that_changes_its_rank_is_refused():
    text = """g (float x, int64 n) => (y) <int64[1] zero = {0}> {
        y = Loop(n, , x) <body = b (i, c, a) => (c, d) { d = Unsqueeze(a, zero) }>
    }"""
    assert "changes the rank" in refusal(parse(text))


def recurrent(g, op, x, size, *operands, direction="bidirectional", **attrs):
    sides, width = 1 + (direction == "bidirectional"), size * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    weights = [g.random(sides, width, n) / 4 for n in (3, size)] + [g.random(sides, 2 * width)]
    return getattr(g, op)(
        x, *weights, *operands, hidden_size=size, direction=direction, count=2 + (op == "LSTM"), **attrs
    )


def test_a_recurrence_of_any_length_and_batch():
    g = Onnx()
    source = g.model(*recurrent(g, "LSTM", g.dynamic("steps", "batch", 3), 19))
    model = relayx.compile(source)
    for feed in (g.feed_for(steps=1, batch=1), g.feed_for(steps=50, batch=6)):
        assert_close(model(**feed), reference(source, feed), 1e-4)


@pytest.mark.parametrize(
    ("op", "size", "attrs"),
    [
        ("GRU", 17, {}),
        ("GRU", 8, {"linear_before_reset": 1, "direction": "reverse"}),
        ("RNN", 5, {"activations": ["Relu"], "direction": "forward"}),
        ("LSTM", 4, {"clip": 0.8, "direction": "reverse"}),
    ],
)
def test_long_sequences_are_not_unrolled(op, size, attrs):
    g = Onnx()
    x, lengths = g.input(300, 4, 3), g.input(value=np.int32([300, 0, 17, 299]))
    source = g.model(*recurrent(g, op, x, size, lengths, g.input(1 if attrs else 2, 4, size), **attrs))
    mod = relayx.load(source)
    assert len(calls(mod)) < 60
    assert_close(relayx.compile(mod)(**g.feed), reference(source, g.feed), 1e-4)


def test_a_back_end_claims_a_recurrence_whole():
    g = Onnx()
    mod = relayx.load(g.model(*recurrent(g, "LSTM", g.input(100, 1, 3), 4)))
    assert region_ops(partitioned(mod, relayx.Backend("npu", ops=["relayx.lstm"]))) == [("npu", ["relayx.lstm"])]


@slow_on_relay
def test_a_loop_reads_one_sequence_and_appends_to_another():
    source = parse("""g (float[n, 2] x) => (y, z, last) <bool go = {1}, int64 end = {-1}, float[2] h = {1, 2}> {
        rows = SplitToSequence<keepdims = 0>(x)
        count = SequenceLength(rows)
        start = SequenceConstruct(h)
        all, state = Loop(count, go, start, h) <body = b (int64 i, bool c, so_far, float[2] old) => (c, more, new) {
            row = SequenceAt(rows, i)
            new = Add(old, row)
            some = SequenceInsert(so_far, row)
            more = SequenceInsert(some, new)
        }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(all)
        z = ConcatFromSequence<axis = 0>(all)
        last = SequenceAt(all, end)
    }""")
    model = relayx.compile(source)
    for x in (np.arange(2 * n, dtype="float32").reshape(n, 2) for n in (1, 70)):
        assert_close(model(x), reference(source, {"x": x}))


@slow_on_relay
def test_sequences_whose_tensors_differ_in_length():
    """The repeats are how PyTorch exports `repeat_interleave`."""
    source = parse("""g (float[2, n] x, int64[m] repeats) => (y, last, square)
    <bool go = {1}, int64 three = {3}, int64 end = {-1}, int64[1] one = {1}> {
        chunks = SplitToSequence<axis = 1>(x, three)
        length = Shape(repeats)
        ones = ConstantOfShape<value = int64[1] {1}>(length)
        counts = SplitToSequence(repeats, ones)
        count = SequenceLength(chunks)
        start = SequenceConstruct(x)
        none = SequenceEmpty()
        all, even = Loop(count, go, start, none) <body = b (int64 i, bool c, so_far, others) => (c, more, same) {
            chunk = SequenceAt(chunks, i)
            times = SequenceAt(counts, i)
            tiles = Concat<axis = 0>(one, times)
            longer = Tile(chunk, tiles)
            more = SequenceInsert(so_far, longer)
            zero = Sub(times, times)
            first = Slice(chunk, zero, one, one)
            same = SequenceInsert(others, first)
        }>
        y = ConcatFromSequence<axis = -1>(all)
        last = SequenceAt(all, end)
        square = ConcatFromSequence<axis = 1, new_axis = 1>(even)
    }""")
    model = relayx.compile(source)
    for feed in ({"x": floats(2, n), "repeats": np.array(repeats)} for n, repeats in [(2, [3]), (10, [2, 0, 1, 4])]):
        assert_close(model(**feed), reference(source, feed))


@slow_on_relay
def test_a_loop_appends_to_tensors_of_another_shape():
    text = """g (float[{}] x, float[{}] v, int64 n) => (y) <bool go = {{1}}, int64 end = {{-1}}> {{
        start = SequenceConstruct(x)
        all = Loop(n, go, start) <body = b (int64 i, bool c, so_far) => (c, more) {{
            more = SequenceInsert(so_far, v)
        }}>
        y = {}
    }}"""
    source = parse(text.format("2, 3", "4, 3", "ConcatFromSequence<axis = 0>(all)"))
    model = relayx.compile(source)
    for feed in ({"x": floats(2, 3), "v": floats(4, 3), "n": np.array(n)} for n in (0, 2)):
        assert_close(model(**feed), reference(source, feed))
    model, x = relayx.compile(parse(text.format("2, 3", "3, 2", "SequenceAt(all, end)"))), floats(2, 3)
    assert_close(model(x, floats(3, 2), np.array(0)), x)
    with pytest.raises(relayx.Error):
        model(x, floats(3, 2), np.array(1))


def test_sequences_of_a_known_length():
    text = """g (float[2, 5] x) => (y, z) <int64 two = {2}, int64 first = {0}> {
        parts = SplitToSequence<axis = 1>(x, two)
        z = SequenceAt(parts, two)
        more = SequenceInsert(parts, x, two)
        rest = SequenceErase(more, first)
        y = ConcatFromSequence<axis = -1>(rest)
    }"""
    x = np.arange(10, dtype="float32").reshape(2, 5)
    assert_close(relayx.compile(source := parse(text))(x), reference(source, {"x": x}))
    assert "output 'rest' is no tensor" in refusal(parse(text.replace("(y, z)", "(y, rest)")))

"""Shapes that only the call knows, from an input's values or from data. One build serves every call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relayx
from tests.support.ir import assert_close, region_ops, relay_only
from tests.support.loading import slow_on_relay
from tests.support.onnx_models import floats, parse
from tests.support.oracle import reference


def check(text, *feeds, opset=19, tolerance=1e-4, **weights):
    source = parse(text, opset, **weights)
    model = relayx.compile(source)
    for arrays in feeds:
        feed = {info.name: np.asarray(array) for info, array in zip(source.graph.input, arrays, strict=True)}
        assert_close(model(**feed), reference(source, feed), tolerance)
    return model


def test_selection_by_data():
    text = """g (float[3, 4] x) => (int64[2, ?] places, float[?] picked, float[3, 4] doubled, float[?, 4] rows)
    <float zero = {0}, int64[1] one = {1}> {
        mask = Greater(x, zero)
        places = NonZero(mask)
        pairs = Transpose(places)
        picked = GatherND(x, pairs)
        twice = Add(picked, picked)
        doubled = ScatterND(x, pairs, twice)
        sums = ReduceSum<keepdims = 0>(x, one)
        positive = Greater(sums, zero)
        rows = Compress<axis = 0>(x, positive)
    }"""
    x = floats(3, 4)
    assert check(text, [x], [abs(x)], [-abs(x)])._manifest.program.stages == 3


def test_stages_keep_their_tensors_as_the_workspace_grows(tmp_path):
    text = """g (float[N] x, int64 count) => (float[N] early, float[?, N] late) <int64 zero = {0}, int64 one = {1},
                                                                                 int64[1] last = {1}> {
        early = Exp(x)
        steps = Range(zero, count, one)
        factors = Cast<to = 1>(steps)
        column = Unsqueeze(factors, last)
        table = Mul(column, early)
        late = CumSum(table, one)
    }"""
    feeds = [(floats(size), np.array(count)) for size, count in [(3, 2), (700, 3000), (5, 0), (900, 4000)]]
    check(text, *feeds).save(tmp_path / "model.rx")
    model = relayx.Model.load(tmp_path / "model.rx")
    assert model._manifest.program.stages == 2
    with ThreadPoolExecutor(4) as threads:
        for (x, count), found in zip(feeds * 2, threads.map(lambda feed: model(*feed), feeds * 2), strict=True):
            assert_close(found, reference(parse(text), {"x": x, "count": count}), 1e-4)
    with pytest.raises(relayx.Error, match="known only once the data is"):
        relayx.export(parse(text), tmp_path / "library")


def test_a_count_that_turns_out_to_be_static():
    text = """g (float[N] x) => (float[?, ?] y)
    <float[3] table = {1, 0, 2}, int64[1] zero = {0}, int64[2] pads = {2, 2}> {
        padded = Pad(x, pads)
        length = Shape(padded)
        part = Slice(table, zero, length)
        places = NonZero(part)
        y = Gather(padded, places)
    }"""
    assert check(text, [floats(1)], [floats(5)])._manifest.program


def test_a_length_from_data_keeps_the_static_axes_beside_it():
    text = """g (float[5] durations) => (float[1, ?, 8] y) <float zero = {0}, float one = {1}, int64[1] first = {0},
                                                            int64[2] outer = {1, 4}, int64[1] rest = {-1}> {
        rounded = Ceil(durations)
        total = ReduceSum<keepdims = 0>(rounded)
        times = Range(zero, total, one)
        count = Cast<to = 7>(total)
        length = Unsqueeze(count, first)
        shape = Concat<axis = 0>(outer, length)
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        frames = Mul(ones, times)
        rows = Transpose<perm = [0, 2, 1]>(frames)
        y = MatMul(rows, w)
    }"""
    model = check(text, [abs(floats(5)) * 3], [abs(floats(5)) * 9], [np.zeros(5, "float32")], w=floats(4, 8))
    assert model.outputs[0].shape[::2] == (1, 8)
    assert any("matmul" in ops for _, ops in region_ops(model.module))


@slow_on_relay
def test_shape_operands_as_inputs():
    text = """g (float[4, 6] x, int64[2] shape, int64[4] pads, int64[1] start, int64[1] end, int64[1] axis,
                 int64[1] step) => (a, b, c, d, e, f) {
        a = Reshape(x, shape)
        b = Pad(x, pads)
        c = Pad<mode = "reflect">(x, pads)
        d = Slice(x, start, end, axis, step)
        e = ReduceMax<keepdims = 0>(x, axis)
        f = Unsqueeze(x, axis)
    }"""
    x = floats(4, 6)
    good = x, [0, -1], [1, 0, 2, 3], [1], [99], [1], [2]
    model = check(text, good, [x, [-1, 3], [0, -2, 1, 1], [-1], [-99], [-2], [-3]])
    for position, bad, message in [(1, [-2, 3], "negative"), (2, [2**40] * 4, "over 2,147"), (6, [0], "step")]:
        with pytest.raises(relayx.Error, match=message):
            model(*map(np.asarray, [*good[:position], bad, *good[position + 1 :]]))
    with pytest.raises(relayx.Error):
        model(x, *map(np.asarray, [[5, 5], *good[2:]]))


def test_branches_of_different_shapes():
    text = """g (float[2, 3] x, bool c) => (float[?, 3] y) {
        z = If(c) <then_branch = t () => (float[4, 3] a) { a = Concat<axis = 0>(x, x) },
                   else_branch = f () => (float[2, 3] b) { b = Neg(x) }>
        y = Relu(z)
    }"""
    check(text, [floats(2, 3), True], [floats(2, 3), False])


@slow_on_relay
def test_resizing_to_any_size():
    text = """g (float[1, 2, 5, 5] x, int64[2] size) => (a, b) <int64[2] lead = {1, 2}> {
        sizes = Concat<axis = 0>(lead, size)
        a = Resize<mode = "cubic">(x, , , sizes)
        b = Resize<mode = "linear", antialias = 1, exclude_outside = 1>(x, , , sizes)
    }"""
    model = check(text, [floats(1, 2, 5, 5), [9, 7]], [floats(1, 2, 5, 5), [2, 3]])
    assert model.outputs[0].shape[:2] == (1, 2)


def test_an_extent_from_data_is_broadcast_if_it_is_1():
    text = """g (float[N, 3] x, int64[1] a, int64[1] b) => (float[N, 3] y, float[?, 3] z, float[?, 3] w, float[4, 3] v)
    <int64[1] zero = {0}, int64[2] shape = {4, 3}> {
        first = Slice(x, zero, a)
        second = Slice(x, zero, b)
        y = Sub(x, first)
        product = Mul(first, second)
        z = Add(product, second)
        one = Shape(second)
        w = Expand(first, one)
        v = Expand(second, shape)
    }"""
    x = floats(4, 3)
    model = check(text, *([x, [a], [b]] for a in (1, 4) for b in (1, 4)), [x[:1], [1], [1]])
    with pytest.raises(relayx.Error, match="broadcast"):
        model(x, np.array([2]), np.array([1]))


@pytest.mark.parametrize("is_native", [True, False])
def test_dynamic_extents_expand_as_in_numpy(is_native):
    branches = "then_branch = t () => (u) { u = Identity(a) }, else_branch = f () => (v) { v = Neg(a) }"
    text = f"""g (float[N, 2, 2] a, float[M, 2, 2] b, bool c) => (once, twice, product) {{
        x = {"Identity(a)" if is_native else f"If(c) <{branches}>"}
        shape = Shape(b)
        once = Expand(x, shape)
        twice = Expand(once, shape)
        product = Einsum<equation = "bij,bjk->bik">(x, b)
    }}"""
    model = relayx.compile(parse(text))
    assert bool(model._manifest.program) == is_native
    for n, m in [(0, 0), (1, 0), (0, 1), (1, 1), (1, 3), (3, 1), (3, 3)]:
        a, b = floats(n, 2, 2), floats(m, 2, 2) + 1
        expanded = np.broadcast_arrays(a, b)[0]
        assert_close(model(a, b, np.array(True)), [expanded, expanded, a @ b], 1e-5)
    for n, m in [(0, 2), (2, 0), (2, 3)]:
        with pytest.raises(relayx.Error):
            model(floats(n, 2, 2), floats(m, 2, 2), np.array(True))


@relay_only
def test_the_batches_of_a_chain_of_products_broadcast():
    steps = "".join(f"p{i} = MatMul(x{i}, b)  s{i} = Add(p{i}, a)  x{i + 1} = Tanh(s{i})  " for i in range(8))
    text = f"g (float[N, 2, 2] a, float[M, 2, 2] b) => (x8) {{ x0 = Identity(a)  {steps} }}"
    model = relayx.compile(parse(text))
    assert model._manifest.program and len(relayx.regions(model.module)) == 1
    for n, m in [(1, 0), (0, 1), (1, 3), (3, 1)]:
        x = a = floats(n, 2, 2)
        b = floats(m, 2, 2) / 2
        for _ in range(8):
            x = np.tanh(x @ b + a)
        assert_close(model(a, b), x, 1e-4)


def test_an_expand_of_a_slice_of_a_table_has_the_plain_extent_and_checks_it():
    text = """g (float[N] x) => (y) <float[4] table = {1, 2, 3, 4}, int64[1] zero = {0}> {
        shape = Shape(x)
        part = Slice(table, zero, shape)
        y = Expand(part, shape)
    }"""
    model = check(text, [floats(0)], [floats(1)], [floats(4)])
    assert model.outputs[0].shape == model.inputs[0].shape
    with pytest.raises(relayx.Error):
        model(floats(5))


@pytest.mark.parametrize("length", [16, 20, 100])
def test_a_real_bin_is_on_onnx_runtimes_side_of_the_branch_cut(length):
    text = "g (float[1, 200, 1] x) => (y) <int64 step = {50}> { y = STFT(x, step, window) }"
    source, x = parse(text, window=np.hanning(length + 1)[:-1].astype("float32")), np.full((1, 200, 1), -0.03, "f")
    ours, theirs = (
        np.reshape(y, (-1, length // 2 + 1, 2)) for y in (relayx.compile(source)(x), reference(source, {"x": x}))
    )
    assert_close(ours, theirs, 1e-4)
    np.testing.assert_array_equal(np.sign(ours[:, 0, 1]), np.sign(theirs[:, 0, 1]))
    if length == 20:  # most bins of a steady frame are rounding alone
        assert abs(ours - theirs)[:, 2:].mean() < abs(theirs[:, 2:]).mean() / 3


@slow_on_relay
def test_fourier_transforms():
    text = """g (float[2, 1030, 2] z, float[1, N, 1] x) => (float[2, 1030, 2] a, float[2, 6, 2] b, float[1, ?, 7, 2] c)
    <int64 six = {6}, int64 step = {5}> {
        a = DFT(z)
        b = DFT<inverse = 1>(z, six)
        c = STFT(x, step, window)
    }"""
    z = floats(2, 1030, 2) / 32
    check(text, [z, floats(1, 12, 1)], [z, floats(1, 40, 1)], window=floats(12), tolerance=2e-3)


@slow_on_relay
def test_detection():
    text = """g (float[2, N, 4] boxes, float[2, 3, N] scores, float[2, 3, 9, 8] x) => (kept, a, b)
    <int64[1] most = {6}, float[1] overlap = {0.3}, float[1] least = {0.2},
     int64 zero = {0}, int64[2] columns = {0, 2}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        places = Gather<axis = 1>(kept, columns)
        regions = GatherND(boxes, places)
        images = Gather<axis = 1>(kept, zero)
        a = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.9>(x, regions, images)
        b = RoiAlign<output_height = 2, output_width = 2, sampling_ratio = 2, mode = "max",
                     coordinate_transformation_mode = "output_half_pixel">(x, regions, images)
    }"""

    def feed(count, shift):
        corners = floats(2, count, 2) * 2 + 2
        boxes = np.concatenate([corners, corners + abs(floats(2, count, 2)) * 4 + 1], 2)
        return boxes, floats(2, 3, count) + shift, floats(2, 3, 9, 8)

    check(text, feed(40, 0), feed(3, 0), feed(5, -9))


def test_random_numbers(tmp_path):
    def build(seed):
        text = f"""g (float[N] x) => (a, b, c, d) <float[1, 3] logits = {{0, 1, -99}}, float chance = {{0.25}}> {{
            a = RandomNormalLike<mean = 1.0, scale = 2.0, seed = {seed}.0>(x)
            b = RandomUniform<shape = [20000], low = -1.0, high = 3.0>()
            c = Multinomial<sample_size = 20000>(logits)
            chances = Add(x, chance)
            d = Bernoulli(chances)
        }}"""
        return relayx.compile(parse(text))

    x, model = np.zeros(20000, "float32"), build(1)
    a, b, c, d = first = model(x)
    found = [a.mean(), a.std(), (abs(a - 1) < 2).mean(), b.mean(), b.min(), b.max(), c.mean(), d.mean()]
    np.testing.assert_allclose(found, [1, 2, 0.683, 1, -1, 3, 0.731, 0.25], atol=0.04)
    series = np.corrcoef([a, np.roll(a, 1), b, d, *model(x)[:2], build(2)(x)[0]])
    assert abs(series - np.eye(7)).max() < 0.04
    model.save(tmp_path / "model.rx")
    assert_close(relayx.Model.load(tmp_path / "model.rx")(x), first, 0)

"""Random cases for each kind of kernel, which the CPU and CUDA back ends both run against ONNX Runtime."""

import numpy as np


def window(g, rank, largest=4):
    """Random attributes of a window op, and an image size that they fit."""
    size, dilations = g.integers(1, largest, rank), g.integers(1, 2, rank)
    pads = [g.integers(0, n - 1) for n in size * 2]
    extents = [(n - 1) * d + g.integers(1, 40 // rank**2 + 3) for n, d in zip(size, dilations, strict=True)]
    return extents, {"kernel_shape": size, "strides": g.integers(1, 3, rank), "dilations": dilations, "pads": pads}


def weights(g, *shape):
    return g.input(*shape) if g.rng.random() < 0.25 else g.random(*shape)


def check_convolutions(g):
    outputs = []
    for rank in (1, 2, 2, 3):
        extents, attrs = window(g, rank)
        groups, inputs, channels = g.rng.choice([1, 1, 2, 3]), g.integers(1, 20), g.integers(1, 40)
        x = g.input(g.integers(1, 2), groups * inputs, *extents)
        w = weights(g, groups * channels, inputs, *attrs["kernel_shape"])
        outputs.append(g.Relu(g.Conv(x, w, g.random(groups * channels), group=int(groups), **attrs)))
    assert "convolution" in g.check(*outputs)


def check_depthwise_convolutions(g):
    outputs = []
    for rank, multiplier in ((1, 1), (2, 1), (3, 1), (2, 3)):
        extents, attrs = window(g, rank)
        channels = g.integers(2, 40)
        w = weights(g, channels * multiplier, 1, *attrs["kernel_shape"])
        outputs.append(
            g.Conv(g.input(2, channels, *extents), w, g.random(channels * multiplier), group=channels, **attrs)
        )
    assert g.check(*outputs).count("depthwise") == 3


def check_transposed_convolutions(g):
    outputs = []
    for rank, groups in ((1, 1), (2, 1), (2, 2)):
        extents, attrs = window(g, rank, largest=3)
        attrs |= {"output_padding": [g.integers(0, s - 1) for s in attrs["strides"]], "group": groups}
        inputs, channels = g.integers(1, 12) * groups, g.integers(1, 20)
        x, w = g.input(2, inputs, *(n + 2 for n in extents)), g.random(inputs, channels, *attrs["kernel_shape"])
        outputs.append(g.ConvTranspose(x, w, g.random(channels * groups), **attrs))
    g.check(*outputs)


def check_matrix_products(g):
    outputs = []
    for left, right in [([], []), ([2], []), ([2, 3], [2, 3]), ([2, 1], [3]), ([], [2])]:
        rows, depth, columns = (int(g.rng.choice([1, g.integers(2, 20), g.integers(20, 150)])) for _ in "mkn")
        if g.rng.random() < 0.5:
            b = weights(g, *right, depth, columns)
        else:
            b = g.Transpose(g.input(*right, columns, depth), perm=[*range(len(right)), len(right) + 1, len(right)])
        y = g.MatMul(g.input(*left, rows, depth), b)
        outputs.append(g.Tanh(g.Mul(g.Add(y, g.random(columns)), 0.05)) if len(left) == 1 else y)
    outputs.append(g.Gemm(g.input(9, 5), g.random(7, 9), g.random(7), transA=1, transB=1, alpha=0.5, beta=2.0))
    outputs.append(g.MatMul(g.input(2, 5, 9), g.input(9)))
    assert "matmul" in g.check(*outputs)


def check_pooling(g):
    outputs = []
    for rank in (1, 2, 3):
        extents, attrs = window(g, rank)
        x = g.input(2, g.integers(1, 20), *extents)
        outputs.append(g.MaxPool(x, **attrs))
        outputs.append(g.AveragePool(x, count_include_pad=g.integers(0, 1), **attrs))
        outputs += [g.GlobalAveragePool(x), g.GlobalMaxPool(x)]
    x = g.input(1, 5, 8, 10)
    outputs += [pool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1) for pool in (g.MaxPool, g.AveragePool)]
    assert "pool" in g.check(*outputs)


def check_reductions_and_normalisations(g):
    outputs = []
    for _ in range(4):
        shape = [int(g.rng.choice([1, 3, g.integers(2, 12), g.integers(30, 70)])) for _ in range(3)]
        order = g.rng.permutation(3).tolist()
        x = g.Transpose(g.input(*shape), perm=order)
        axes = sorted(set(g.integers(0, 2, 2)))
        reduce = getattr(g, str(g.rng.choice(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])))
        outputs.append(g.Abs(reduce(g.Mul(x, x), np.array(axes), keepdims=g.integers(0, 1))))
        outputs.append(g.Softmax(x, axis=g.integers(0, 2)))
        outputs.append(g.LayerNormalization(x, g.random(shape[order[2]]), g.random(shape[order[2]]), epsilon=0.01))
    outputs.append(g.InstanceNormalization(g.input(2, 5, 7, 9), g.random(5), g.random(5)))
    assert "rows" in g.check(*outputs)


def check_random_graphs_of_views_maps_and_reductions(g):
    values = [(g.input(*shape), shape) for shape in ([4, 6, 10], [6, 1], [10])]
    for _ in range(40):
        name, shape = values[-g.integers(1, min(len(values), 5))]
        axis, choice = g.integers(0, len(shape) - 1), g.integers(0, 9)
        if choice == 0:
            order = g.rng.permutation(len(shape)).tolist()
            values.append((g.Transpose(name, perm=order), [shape[i] for i in order]))
        elif choice == 1:
            size = int(np.prod(shape))
            first = int(g.rng.choice([n for n in range(1, size + 1) if size % n == 0]))
            new = g.rng.permutation(shape).tolist() if g.integers(0, 1) else [first, size // first]
            values.append((g.Reshape(name, np.array(new)), new))
        elif choice == 2:
            start, step = g.integers(0, shape[axis] - 1), int(g.rng.choice([1, 2, -1]))
            stop = shape[axis] if step > 0 else -shape[axis] - 1
            new = [len(range(n)[start:stop:step]) if i == axis else n for i, n in enumerate(shape)]
            values.append((g.Slice(name, *(np.array([n]) for n in (start, stop, axis, step))), new))
        elif choice == 3 and np.prod(shape) < 2000:
            values.append(
                (g.Concat(name, g.Neg(name), axis=axis), [n * (1 + (i == axis)) for i, n in enumerate(shape)])
            )
        elif choice == 4:
            values.append((g.Sub(name, g.ReduceMean(name, np.array([axis]))), shape))
        elif choice == 5:
            indices = np.array(g.integers(-shape[axis], shape[axis] - 1, 3))
            values.append((g.Gather(name, g.input(value=indices), axis=axis), [*shape[:axis], 3, *shape[axis + 1 :]]))
        elif choice == 6:
            columns = g.integers(1, 20)
            values.append((g.MatMul(name, g.random(shape[-1], columns) / shape[-1]), [*shape[:-1], columns]))
        else:
            fits = [
                other for other in values if all(a in (b, 1) for a, b in zip(other[1][::-1], shape[::-1], strict=False))
            ]
            other, other_shape = fits[g.integers(0, len(fits) - 1)]
            combine = getattr(g, str(g.rng.choice(["Add", "Mul", "Max"])))
            values.append((combine(g.Sigmoid(name), other), list(np.broadcast_shapes(shape, other_shape))))
    read = {name for node in g._nodes for name in node.input}
    # Subtracting a mean can leave little but rounding error, so errors count against the inputs' size.
    g.check(*(name for name, _ in values[3:] if name not in read or g.rng.random() < 0.15), scale=1)


RANDOM_CASES = [
    check_convolutions,
    check_depthwise_convolutions,
    check_transposed_convolutions,
    check_matrix_products,
    check_pooling,
    check_reductions_and_normalisations,
    check_random_graphs_of_views_maps_and_reductions,
]


def products(g, weights):
    """Nine products, which between them have every kind of remainder and every way to share out the work."""

    def matmul(left, columns, *batch):
        return g.MatMul(g.input(*left), weights(*batch, left[-1], columns))

    def convolution(image, outputs, *window, group=1, **attrs):
        kernel = weights(outputs, image[1] // group, *window)
        return g.Conv(g.input(*image), kernel, g.random(outputs), group=group, **attrs)

    residual = g.input(297, 70)
    return [
        g.Relu(g.Add(g.Add(matmul([297, 67], 70), g.random(70)), residual)),
        matmul([790, 32], 40),
        g.Add(matmul([3, 9, 128], 33, 3), g.random(33)),
        g.Add(matmul([37, 40], 50, 3), g.random(3, 1, 50)),
        matmul([2, 1, 20, 5], 64, 3),
        convolution([1, 3, 17, 15], 24, 5, 5, strides=[2, 2], pads=[2] * 4),
        convolution([2, 12, 6, 7], 80, 2, 3, group=2, pads=[1, 0, 1, 2], strides=[2, 1]),
        convolution([1, 9, 4, 5, 6], 48, 2, 2, 2, dilations=[1, 2, 1]),
        convolution([1, 40, 64], 32, 1),
    ]

"""Small TFLite files, and their comparison with LiteRT's reference kernels."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import relayx

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3

#: The options of each op whose name does not tell them.
_OPTIONS = {
    "CONV_2D": "Conv2D",
    "CONV_3D": "Conv3D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    "MIRROR_PAD": "MirrorPad",
    **dict.fromkeys(["MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"], "Pool2D"),
    **dict.fromkeys("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL".split(), "Reducer"),
    **dict.fromkeys(["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"], "Random"),
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}


class TFLite:
    """`graph.ADD(a, b, fusedActivationFunction=RELU)` adds an op, and returns its output's index.

    Operands are such indices, None, or arrays and lists, which become constants (lists are int32). The output has
    the type of the first operand or of `like`, unless `dtype` is given. If that is an 8-bit type, it has the scale
    and zero point `quant`, or else those of that operand. LiteRT works out the shapes.
    """

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.main = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(version=3, subgraphs=[self.main], operatorCodes=[], buffers=[schema.BufferT()])

    def subgraph(self):
        """A builder of a further graph of the same file."""
        other = TFLite()
        other.model, other.index = self.model, len(self.model.subgraphs)
        self.model.subgraphs.append(other.main)
        return other

    def custom(self, code, options, *operands, **results):
        outputs = self.CUSTOM(*operands, **results)
        self.model.operatorCodes[-1].customCode, self.main.operators[-1].customOptions = code, list(options)
        return outputs

    def random(self, shape, dtype):
        if np.dtype(dtype).kind == "f":
            return self.rng.standard_normal(shape).astype(dtype)
        if dtype == "bool":
            return self.rng.random(shape) < 0.5
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if "8" in dtype else (-50, 50)
        return self.rng.integers(low, high, shape, dtype, endpoint=True)

    def quant(self, dtype, scale=0.05):
        """A scale of about that size, and a zero point near the middle of the type."""
        zero = int(self.rng.integers(-20, 20)) + (128 if dtype == "uint8" else 0)
        return (scale * self.rng.uniform(0.7, 1.4), zero) if "8" in dtype else None

    def tensor(self, name, shape, dtype, quant=None, axis=0):
        tensor = schema.TensorT(name=name, shape=list(shape), type=getattr(schema.TensorType, dtype.upper()))
        if quant:
            scales = np.atleast_1d(quant[0]).astype("float32")
            zeros = np.broadcast_to(quant[1], scales.shape).astype("int64")
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=axis)
        self.main.tensors.append(tensor)
        return len(self.main.tensors) - 1

    def input(self, shape, dtype="float32", quant=None, name=None):
        """A size of -1 may be resized, and is 1 until then."""
        name = name or f"x{len(self.main.inputs)}"
        index = self.tensor(name, map(abs, shape), dtype, quant or self.quant(dtype))
        self.main.tensors[index].shapeSignature = list(shape)
        self.main.inputs.append(index)
        return index

    def constant(self, values, quant=None, axis=0):
        array = np.asarray(values, "int32" if isinstance(values, list) else None)
        index = self.tensor(f"w{len(self.model.buffers)}", array.shape, array.dtype.name, quant, axis)
        self.main.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), "uint8")))
        return index

    def dtype_of(self, index):
        code = self.main.tensors[index].type
        return next(name for name, value in vars(schema.TensorType).items() if value == code).lower()

    def quant_of(self, index):
        quant = self.main.tensors[index].quantization
        return quant and (quant.scale[0], quant.zeroPoint[0])

    def weights(self, x, shape, axis=0, per_channel=True, dtype=None):
        """The weights and the bias of a layer that reads x. `axis` is that of its output channels."""
        dtype, count = dtype or self.dtype_of(x), shape[axis]
        if dtype == "float32":
            return self.constant(self.random(shape, dtype) / 4), self.constant(self.random(count, dtype))
        scales = self.rng.uniform(0.001, 0.003, count if per_channel and dtype == "int8" else 1).astype("float32")
        values = np.maximum(self.random(shape, dtype), -127 if dtype == "int8" else 0)
        weights = self.constant(values, (scales, 0 if dtype == "int8" else 121), axis)
        if self.dtype_of(x) == "float32":
            return weights, self.constant(self.random(count, "float32"))
        return weights, self.constant(self.random(count, "int32") * 99, (scales * self.quant_of(x)[0], 0))

    def __getattr__(self, op):
        def add(*operands, like=None, dtype=None, quant=None, name=None, count=None, **options):
            inputs = [-1 if x is None else x if type(x) is int else self.constant(x) for x in operands]
            like = inputs[0] if like is None else like
            dtypes = dtype if isinstance(dtype, list) else [dtype or self.dtype_of(like)] * (count or 1)
            name, quant = name or f"{op.lower()}{len(self.main.operators)}", quant or self.quant_of(like)
            outputs = [
                self.tensor(name + ":" * i, [], kind, quant if kind[-2:] in ("t8", "16") else None)
                for i, kind in enumerate(dtypes)
            ]
            code = getattr(schema.BuiltinOperator, op)
            self.model.operatorCodes.append(
                schema.OperatorCodeT(
                    deprecatedBuiltinCode=min(code, 127), builtinCode=code, version=1 + (op == "BROADCAST_TO")
                )
            )
            operator = schema.OperatorT(opcodeIndex=len(self.model.operatorCodes) - 1, inputs=inputs, outputs=outputs)
            kind = _OPTIONS.get(op, op.title().replace("_", "")) + "Options"
            if hasattr(schema.BuiltinOptions, kind):
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
                operator.builtinOptions = getattr(schema, kind + "T")(**options)
            self.main.operators.append(operator)
            return outputs if len(outputs) > 1 else outputs[0]

        return add

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path, *outputs):
        """Write the file, with the shapes that LiteRT infers."""
        self.main.outputs = list(outputs)
        interpreter = _interpreter(self.content())
        interpreter.allocate_tensors()
        for details in interpreter.get_tensor_details()[: len(self.main.tensors)]:
            self.main.tensors[details["index"]].shape = details["shape"].tolist()
        path.write_bytes(self.content())
        return path

    def feed(self):
        return [self.random(self.main.tensors[index].shape, self.dtype_of(index)) for index in self.main.inputs]

    def check(self, folder, *outputs, runs=20, units=0, tolerance=2e-5):
        """Compile it, and compare on random inputs. Integers may be `units` apart. Returns the model."""
        path = self.save(folder / "model.tflite", *outputs)
        model = relayx.compile(path)
        for _ in range(runs):
            feed = self.feed()
            results = model(*feed) if len(outputs) > 1 else [model(*feed)]
            for index, result, expected in zip(outputs, results, reference(path, *feed), strict=True):
                name = self.main.tensors[index].name
                assert (result.dtype, result.shape) == (expected.dtype, expected.shape), name
                slack = (tolerance, tolerance) if expected.dtype.kind == "f" else (0, units)
                np.testing.assert_allclose(result.astype("float64"), expected.astype("float64"), *slack, err_msg=name)
        return model


def _interpreter(content):
    return Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)


def reference(path, *arrays):
    """The list of outputs that LiteRT's reference kernels give."""
    interpreter = _interpreter(path.read_bytes())
    inputs = [details["index"] for details in interpreter.get_input_details()]
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def integer_lstm(g, cell_bits=4, shape=(3, 12, 7), size=19, **options):
    """Adds an input and an LSTM of 8-bit tensors, whose 16-bit cell has that many bits before the point."""
    x, hidden = g.input(shape, "int8", (0.02, 9)), (0.006, -11)
    rows = shape[1 if options.get("timeMajor") else 0], size
    states = g.tensor("h", rows, "int8", hidden), g.tensor("c", rows, "int16", (2.0 ** (cell_bits - 15), 0))
    for state in states:
        g.main.tensors[state].isVariable = True
    weights = [
        g.constant(g.random((size, depth), "int8"), (g.rng.uniform(0.002, 0.01), 0))
        for depth in [shape[2]] * 4 + [size] * 4
    ]
    biases = [g.constant(g.random(size, "int32") * 99, (1e-4, 0)) for _ in range(4)]
    operands = x, *weights, *[None] * 3, *biases, None, None, *states, *[None] * 4
    y = g.UNIDIRECTIONAL_SEQUENCE_LSTM(*operands, fusedActivationFunction=4, quant=hidden, **options)
    unused = [g.tensor(f"gate{gate}", [0], "float32") for gate in range(4)]
    g.main.operators[-1].intermediates = [*unused, g.tensor("hidden", [0], "int8", hidden)]
    return y


def conv1d(path, layers=1, shape=(1, 1, 16, 16), per_channel=True):
    """Quantised Conv1Ds of three taps, wrapped in shape ops as TensorFlow converts Keras's. The input is uint8.

    With a `shape` of rank 4 there are two batch axes, and six shape ops to a layer. With rank 3 there are two.
    """
    graph = TFLite()
    *batch, length, channels = shape
    x = graph.input(shape, "uint8", (0.035, 0), "serving_default_conv1d_input:0")
    x = graph.QUANTIZE(x, dtype="int8", quant=(0.035, -128), name="tfl.quantize")
    for layer in range(layers):
        name, folds = f"conv1d_{layer}", len(batch) > 1
        x = graph.EXPAND_DIMS(x, np.int32(-3), name=f"{name}/ExpandDims")
        if folds:
            x = graph.RESHAPE(x, [-1, 1, length, channels], name=f"{name}/Reshape")
        weights = graph.weights(x, (channels, 1, 3, channels), per_channel=per_channel)
        x = graph.CONV_2D(x, *weights, padding=VALID, strideH=1, strideW=1, quant=(0.09, -1), name=f"{name}/Conv2D")
        length -= 2
        if folds:
            x = graph.RESHAPE(x, [*batch, 1, length, channels], name=f"{name}/Reshape_1")
        x = graph.SQUEEZE(x, squeezeDims=[-3], name=f"{name}/Squeeze")
        if folds:
            x = graph.RESHAPE(x, [-1, length, channels], name=f"{name}/squeeze_batch_dims/Reshape")
        bias = graph.constant(graph.random(channels, "int8"), (0.004, -128))
        x = graph.ADD(x, bias, quant=(0.09, -8), name=f"{name}/BiasAdd")
        if folds:
            x = graph.RESHAPE(x, [*batch, length, channels], name=f"{name}/squeeze_batch_dims/Reshape_1")
    return graph.save(path, x)

"""
A quantised Conv1D and its reshapes
===================================

A Keras ``Conv1D`` that comes through TFLite is one convolution among six reshapes, which keep it from matching an
accelerator's patterns. This tutorial shows what each is for, and removes them. It needs ``ai-edge-litert``.
"""

# %%
# Where they come from
# --------------------
# TFLite has no one-dimensional convolution, so TensorFlow inserts an axis of height one, and removes it afterwards.
# And its convolution and its bias each take one batch axis. An input with two, as here, has them folded into one
# before each of those ops, and restored after. We write such a file, op by op.

import tempfile
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import relayx

rng = np.random.default_rng(0)


def conv1d(*batch):
    graph = schema.SubGraphT(tensors=[], operators=[])
    file = schema.ModelT(version=3, subgraphs=[graph], operatorCodes=[], buffers=[schema.BufferT()])

    def tensor(name, shape, scale, dtype="int8", values=None):
        file.buffers.append(schema.BufferT(None if values is None else np.array(values, dtype).view("uint8")))
        scaling = schema.QuantizationParametersT(scale=[scale], zeroPoint=[0])
        kind = getattr(schema.TensorType, dtype.upper())
        graph.tensors.append(schema.TensorT(shape, kind, len(file.buffers) - 1, name, scaling))
        return len(graph.tensors) - 1

    def layer(name, op, inputs, shape, scale, **options):
        output, code = tensor(name, shape, scale), getattr(schema.BuiltinOperator, op)
        file.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        graph.operators.append(schema.OperatorT(len(graph.operators), inputs, [output], **options))
        return output

    def reshape(name, x, shape):
        sizes = tensor(f"{name}/shape", [len(shape)], 1, "int32", shape)
        return layer(name, "RESHAPE", [x, sizes], shape, graph.tensors[x].quantization.scale[0])

    weights = tensor("weights", [16, 1, 3, 16], 0.002, values=rng.integers(-127, 128, 768))
    zeros = tensor("zeros", [16], 0.03 * 0.002, "int32", [0] * 16)
    bias = tensor("bias", [16], 0.004, values=rng.integers(-127, 128, 16))
    valid = schema.Conv2DOptionsT(padding=schema.Padding.VALID, strideW=1, strideH=1)
    options = {"builtinOptionsType": schema.BuiltinOptions.Conv2DOptions, "builtinOptions": valid}

    items = np.prod(batch)
    graph.inputs = [x := tensor("input", [*batch, 16, 16], 0.03)]
    x = reshape("ExpandDims", x, [*batch, 1, 16, 16])  # insert the height
    x = reshape("Reshape", x, [items, 1, 16, 16])  # one batch axis, for the convolution
    x = layer("Conv2D", "CONV_2D", [x, weights, zeros], [items, 1, 14, 16], 0.05, **options)
    x = reshape("Reshape_1", x, [*batch, 1, 14, 16])  # two again
    x = reshape("Squeeze", x, [*batch, 14, 16])  # remove the height
    x = reshape("squeeze_batch_dims/Reshape", x, [items, 14, 16])  # one batch axis, for the bias
    x = layer("BiasAdd", "ADD", [x, bias], [items, 14, 16], 0.05)
    graph.outputs = [reshape("squeeze_batch_dims/Reshape_1", x, [*batch, 14, 16])]  # two again

    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def load(content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conv1d.tflite").write_bytes(content)
        return relayx.load(Path(folder, "conv1d.tflite"))


def reshapes(mod):
    counter = relayx.Backend("counter", ops=["reshape"], merge=False)
    return len(relayx.regions(relayx.extract(relayx.transform.Partition([counter])(mod))))


# %%
# Remove them
# -----------
# Each chain of reshapes becomes one, and those around the bias cancel across it. The log says what each was for.
# Two must stay: one folds the batch axes, and one restores them.

mod = load(conv1d(2, 3))
simplified = relayx.transform.SimplifyShapes()(mod)
for entry in relayx.rewrites(simplified):
    print(entry)
assert (reshapes(mod), reshapes(simplified)) == (6, 2)

# %%
# A model that takes one signal at a time has nothing to fold, and loses all six.

content = conv1d(1, 1)
simplified = relayx.transform.SimplifyShapes()(load(content))
assert reshapes(simplified) == 0

# %%
# The same integers
# -----------------
# The result equals that of LiteRT's reference kernels, bit for bit.

signal = rng.integers(-128, 128, (1, 1, 16, 16), "int8")
interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], signal)
interpreter.invoke()
expected = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
np.testing.assert_array_equal(relayx.compile(simplified)(signal), expected)

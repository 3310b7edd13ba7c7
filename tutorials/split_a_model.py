"""
Split a model
=============

To pipeline a model over several machines, or to reuse its first layers, cut it into stages. Each stage is a
module of its own, and the wiring says which values pass between them.
"""

# %%
# A model
# -------
# It has a skip connection, from ``encoder`` past ``middle`` to the end.

import numpy as np
import onnx

import relayx

source = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    network (float[4, 16] x) => (float[4, 16] y) {
        [dense1] a = MatMul(x, w1)    [encoder] b = Relu(a)
        [dense2] c = MatMul(b, w2)    [middle] d = Tanh(c)
        [skip] y = Add(d, b)
    }""")
rng = np.random.default_rng(0)
x, w1, w2 = (rng.standard_normal(shape, np.float32) for shape in [(4, 16), (16, 16), (16, 16)])
source.graph.initializer.extend([onnx.numpy_helper.from_array(w1, "w1"), onnx.numpy_helper.from_array(w2, "w2")])

# %%
# Cut it
# ------
# Cuts come after layers, which go by their names in the source. ``outputs`` asks for inner values as well.

parts = relayx.split(relayx.load(source), ["encoder", "middle"], outputs=["dense1"])
for number, stage in enumerate(parts.stages):
    print("stage", number, "reads", stage.inputs)

# %%
# A wire names an output of a stage, or an input of the model if its ``stage`` is ``None``. The skip connection
# goes straight from the first stage to the last.

assert [{wire.stage for wire in stage.inputs} for stage in parts.stages] == [{None}, {0}, {0, 1}]

# %%
# Run the stages
# --------------
# Each may have its own target and back ends. ``run`` chains any callables, so one could as well call a server.

models = [relayx.compile(stage.module) for stage in parts.stages]
y, dense1 = parts.run(models, x)

encoded = np.maximum(x @ w1, 0)
np.testing.assert_allclose(dense1, x @ w1, atol=1e-4)
np.testing.assert_allclose(y, np.tanh(encoded @ w2) + encoded, atol=1e-4)

"""
Extract a partitioned function
==============================

Partitioning wraps the ops that a pattern matches in a function with no name, deep inside ``main``. This tutorial
gives each such function a name, and takes one out as a module that compiles and runs alone.
"""

# %%
# A model
# -------
# Two convolutions, each with its ReLU, and a sigmoid between them.

import numpy as np
import onnx
import tvm

import relayx
from relayx.patterns import op

source = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    network (float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) {
        conv1 = Conv(x, w)       relu1 = Relu(conv1)    gate = Sigmoid(relu1)
        conv2 = Conv(gate, w)    y = Relu(conv2)
    }""")
rng = np.random.default_rng(0)
x, w = rng.standard_normal((1, 4, 8, 8), np.float32), rng.standard_normal((4, 4, 1, 1), np.float32)
source.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
mod = relayx.load(source)

# %%
# Partition, then extract
# -----------------------
# After ``Partition`` the module still has only ``main``. ``extract`` lifts each match to a global function, named
# after its ops, and ``regions`` lists them in order of execution.

npu = relayx.Backend("npu", patterns=[relayx.Pattern("conv_relu", op("nn.relu", op("nn.conv2d")))])
partitioned = relayx.transform.Partition([npu])(mod)
assert len(partitioned.functions) == 1

extracted = relayx.extract(partitioned)
first, second = relayx.regions(extracted)
assert (first.name, second.name) == ("conv2d_relu_0", "conv2d_relu_1")
print(extracted["main"])

# %%
# Run one alone
# -------------
# ``isolate`` makes a module whose ``main`` is that function.

alone = relayx.isolate(extracted, first.name)
print(alone["main"])
expected = np.maximum(np.einsum("oi,nihw->nohw", w[:, :, 0, 0], x), 0)
np.testing.assert_allclose(relayx.compile(alone)(x), expected, atol=1e-5)

# %%
# What TVM itself partitioned
# ---------------------------
# ``extract`` lifts any anonymous function, such as those of Relay's ``pattern.partition``. It takes a bare
# expression too. Relax's ``FuseOpsByPattern`` makes globals at once, one for all equal matches, and ``regions``
# finds those.

if tvm.__version__.startswith("0.1"):
    from tvm.relay.dataflow_pattern import is_op, wildcard

    pattern = is_op("nn.relu")(is_op("nn.conv2d")(wildcard(), wildcard()))
    grouped = pattern.partition(mod["main"].body)
else:
    from tvm.relax.dpl import is_op, wildcard

    pattern = is_op("relax.nn.relu")(is_op("relax.nn.conv2d")(wildcard(), wildcard()))
    grouped = tvm.relax.transform.FuseOpsByPattern([("npu.conv_relu", pattern)])(mod)

regions = relayx.regions(relayx.extract(grouped))
print([region.name for region in regions])
assert {tuple(region.ops) for region in regions} == {("nn.conv2d", "nn.relu")}

"""
CPU and CUDA in one model
=========================

Each region runs on its back end's device, and relayx copies tensors where they cross. Compiling needs no GPU, so
everything here runs without one, except the last call.
"""

# %%
# A model
# -------
# A dense layer, and a softmax that we want on the CPU.

import numpy as np
import onnx
import tvm

import relayx

source = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    network (float[8, 64] x) => (float[8, 32] y) {
        product = MatMul(x, w)    hidden = Relu(product)    y = Softmax(hidden)
    }""")
rng = np.random.default_rng(0)
x, w = rng.standard_normal((8, 64), np.float32), rng.standard_normal((64, 32), np.float32)
source.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
scores = np.exp(np.maximum(x @ w, 0))
expected = scores / scores.sum(1, keepdims=True)

# %%
# Place the ops
# -------------
# Back ends claim in order. With ``["cuda", "cpu"]`` the CPU gets only what the GPU's back end refuses. To keep an
# op on the CPU, put a back end for it first. A target of plain ``"cuda"`` means the GPU that is present; this one
# serves any from Turing on.

host = relayx.Backend("host", ops=["nn.softmax"], target="llvm")
model = relayx.compile(source, target="cuda -arch=sm_75", backends=[host, "cuda"])
regions = relayx.regions(model.module)
for region in regions:
    print(region.name, "runs on", region.backend)
assert [region.backend for region in regions] == ["cuda", "host"]

# %%
# Read the kernel
# ---------------
# The product and its ReLU are one kernel.

code = model.source(regions[0].name)
print("\n".join(line for line in code.splitlines() if "__global__" in line and line.endswith("{")))
assert "__global__" in code and "threadIdx.x" in code

# %%
# Run it
# ------
# The model takes and returns NumPy arrays, wherever it computes.

if tvm.cuda().exist:
    np.testing.assert_allclose(model(x), expected, atol=1e-4)
else:
    print("There is no GPU here, so the model was compiled but not run.")

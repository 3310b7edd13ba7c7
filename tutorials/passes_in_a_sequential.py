"""
relayx's passes in a Sequential
===============================

``relayx.compile`` is four ordinary TVM passes and TVM's own build. This tutorial runs them in a ``Sequential``
beside a stock pass, watches them with an instrument, and builds the result with TVM alone.
"""

# %%
# A model
# -------

import numpy as np
import onnx
import tvm

import relayx

source = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    network (float[4, 16] x) => (float[4, 8] y) <float two = {2}> {
        product = MatMul(x, w)    half = Div(product, two)    y = Relu(half)
    }""")
rng = np.random.default_rng(0)
x, w = rng.standard_normal((4, 16), np.float32), rng.standard_normal((16, 8), np.float32)
source.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
mod = relayx.load(source)

# %%
# The pipeline
# ------------
# Only the stock pass depends on the generation of TVM.

has_relay = tvm.__version__.startswith("0.1")
if has_relay:
    from tvm.relay import transform
else:
    from tvm.relax import transform

pipeline = tvm.transform.Sequential(
    [
        transform.FoldConstant(),
        relayx.transform.Simplify(),
        relayx.transform.Partition(["cpu"]),
        relayx.transform.ExtractFunctions(),
    ]
)

# %%
# Watch it
# --------
# Instruments see each pass by its name.

seen = []


@tvm.instrument.pass_instrument
class Names:
    def run_before_pass(self, mod, info):
        seen.append(str(info.name))


with tvm.transform.PassContext(instruments=[Names()]):
    extracted = pipeline(mod)
assert seen.index("FoldConstant") < seen.index("Simplify") < seen.index("Partition") < seen.index("ExtractFunctions")

[region] = relayx.regions(extracted)
print(region.name, region.ops)
assert "divide" not in region.ops

# %%
# Switch a pass off
# -----------------
# ``Simplify`` folded the division into the weights. Without it, the division stays.

with tvm.transform.PassContext(disabled_pass=["Simplify"]):
    [region] = relayx.regions(pipeline(mod))
print(region.name, region.ops)
assert "divide" in region.ops

# %%
# Build with TVM
# --------------
# ``Dispatch`` hands each region to its code generator, and TVM's build takes the result as it is.

dispatched = relayx.transform.Dispatch("llvm")(extracted)
if has_relay:
    with tvm.autotvm.apply_history_best([]):  # or Relay fetches tuning logs
        y = tvm.relay.create_executor("graph", dispatched, tvm.cpu(), "llvm").evaluate()(x)
else:
    y = tvm.relax.VirtualMachine(tvm.compile(dispatched, "llvm"), tvm.cpu())["main"](tvm.runtime.tensor(x))
np.testing.assert_allclose(y.numpy(), np.maximum(x @ w / 2, 0), atol=1e-5)

"""
Bring your own back end
=======================

Say your accelerator has a fused dense layer, and can add and multiply tensors. This tutorial first partitions
a model for it and runs that model, before any kernel exists. Then it generates C for the accelerator's regions.
It runs unchanged on Relay and on Relax.
"""

# %%
# A model
# -------
# Any ONNX file will do. This one has two dense layers, with an op between them that the accelerator lacks.

import numpy as np
import onnx

import relayx
from relayx.patterns import constant, op, wildcard

source = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    network (float[4, 16] x) => (float[4, 16] y) {
        product1 = MatMul(x, w1)    sum1 = Add(product1, b1)    hidden = Relu(sum1)
        residual = Add(hidden, x)   gate = Tanh(residual)
        product2 = MatMul(gate, w2) sum2 = Add(product2, b2)    last = Relu(sum2)
        y = Mul(last, residual)
    }""")
rng = np.random.default_rng(0)
x, w1, b1, w2, b2 = (rng.standard_normal(shape, np.float32) for shape in [(4, 16), (16, 16), 16, (16, 16), 16])
for name, array in {"w1": w1, "b1": b1, "w2": w2, "b2": b2}.items():
    source.graph.initializer.append(onnx.numpy_helper.from_array(array, name))

residual = np.maximum(x @ w1 + b1, 0) + x
expected = np.maximum(np.tanh(residual) @ w2 + b2, 0) * residual

# %%
# Declare what it supports
# ------------------------
# A pattern is taken as one unit. A check returns ``None`` to accept, or its reason for refusing.

data, weights, bias = wildcard(), constant(), constant()
product = op("matmul", data, weights)
dense_relu = op("nn.relu", op("add", product, bias))


def fits_the_array(match):
    is_matrix = len(match[data].shape) == len(match[weights].shape) == 2 and not match[product].attrs["transpose_a"]
    if not is_matrix or match[bias].shape != match.root.shape[1:]:
        return "it multiplies matrices, and adds one bias to each column"
    return "it has 64 columns" if match.root.shape[1] > 64 else None


def same_shapes(match):
    return None if all(node.shape == match.root.shape for node in match.inputs) else "it cannot broadcast"


supported = {
    "patterns": [relayx.Pattern("dense_relu", dense_relu, fits_the_array)],
    "ops": {"add": same_shapes, "multiply": same_shapes},
    "dtypes": ["float32"],
}

# %%
# Partition and run
# -----------------
# With no code generator, TVM compiles the regions, so the model already runs. Every op that stayed on the
# host comes with the reason.

model = relayx.compile(source, backends=[relayx.Backend("npu", **supported)])
for region in relayx.regions(model.module):
    print(region.name, region.ops)
for refusal in relayx.refusals(model.module):
    print(f"{refusal.source} stayed on the host: {refusal.detail}")
np.testing.assert_allclose(model(x), expected, atol=1e-4)

# %%
# Generate C
# ----------
# The generator gets a region's inputs, matches and outputs. It defines a function named after the region,
# which takes a pointer for each input and then for each output.


def dense_relu_code(match, name):
    (rows, depth), columns = match[data].shape, match.root.shape[1]
    weight = f"j * {depth} + k" if match[product].attrs["transpose_b"] else f"k * {columns} + j"
    return f"""
    for (int i = 0; i < {rows}; i++)
        for (int j = 0; j < {columns}; j++) {{
            float sum = {name[match[bias]]}[j];
            for (int k = 0; k < {depth}; k++)
                sum += {name[match[data]]}[i * {depth} + k] * {name[match[weights]]}[{weight}];
            {name[match.root]}[i * {columns} + j] = sum < 0 ? 0 : sum;
        }}"""


def elementwise_code(match, name):
    left, right = (name[node] for node in match.inputs)
    sign, size = {"add": "+", "multiply": "*"}[match.name], np.prod(match.root.shape)
    return f"    for (int i = 0; i < {size}; i++) {name[match.root]}[i] = {left}[i] {sign} {right}[i];"


def generate_c(region):
    name = {node: f"t{number}" for number, node in enumerate(region.inputs + region.nodes)}
    parameters = [f"const float *{name[node]}" for node in region.inputs]
    parameters += [f"float *{name[node]}" for node in region.outputs]
    lines = []
    for node in region.nodes:
        if node.is_constant:
            values = ", ".join(value.hex() for value in node.value.ravel().tolist())
            lines.append(f"    static const float {name[node]}[] = {{{values}}};")
    for match in region.matches:
        if match.root not in region.outputs:
            lines.append(f"    float {name[match.root]}[{np.prod(match.root.shape)}];")
        lines.append((dense_relu_code if match.name == "dense_relu" else elementwise_code)(match, name))
    return f"void {region.name}({', '.join(parameters)}) {{\n" + "\n".join(lines) + "\n}\n"


# %%
# Run it beside the CPU back end
# ------------------------------
# Back ends claim in order, so ``"cpu"`` takes what the accelerator left.

model = relayx.compile(source, backends=[relayx.Backend("npu", **supported, codegen=generate_c), "cpu"])
print([(region.name, region.backend) for region in relayx.regions(model.module)])
np.testing.assert_allclose(model(x), expected, atol=1e-4)

"""Saves Relay modules as users do, each with its inputs and with the results that Relay computes. It needs Relay.

python -m tests.support.relay_files FOLDER NAME...
"""

import json
import logging
import math
import os
import sys
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import tflite
import tvm
from tvm import relay
from tvm.relay import testing
from tvm.relay.backend import te_compiler
from tvm.relay.dataflow_pattern import is_constant, is_op, wildcard

from tests.support import ROOT, relay_cases
from tests.support.environments import flattened

RNG = np.random.default_rng(0)

NETWORKS = {
    "dcgan": lambda: testing.dcgan.get_net(1, ngf=2),
    "densenet": lambda: testing.densenet._make_dense_net(8, 4, [1, 1], (1, 3, 56, 56), "float32", 2, 10),
    "dqn": lambda: testing.dqn.get_net(1),
    "inception_v3": lambda: testing.inception_v3.get_net(1, 10, (3, 299, 299), "float32"),
    "lstm": lambda: testing.lstm.get_net(2, 8),
    "mlp": lambda: testing.mlp.get_net(1),
    "mobilenet": lambda: testing.mobilenet.mobile_net(10, (1, 3, 32, 32), alpha=0.25),
    "resnet": lambda: testing.resnet.get_net(1, 10, 8, (3, 16, 16)),
    "resnet_3d": lambda: testing.resnet_3d.get_net(1, 10, 8, (3, 4, 16, 16)),
    "squeezenet": lambda: testing.squeezenet.get_net(1, (3, 48, 48), 10, "1.1", "float32"),
    "synthetic": lambda: testing.synthetic.get_net(),
    "vgg": lambda: testing.vgg.get_net(1, (3, 32, 32), 10, "float32"),
}


def weight(name, shape):
    """Random values of a size that keeps the activations alive. Those of `relay.testing` make every output alike."""
    if name.endswith(("gamma", "var")):
        return RNG.uniform(0.8, 1.2, shape).astype("float32")
    return RNG.standard_normal(shape, "float32") * np.float32(
        math.sqrt(1.5 * shape[0] / math.prod(shape)) if len(shape) > 1 else 0.1
    )


def network(name):
    mod = relay.transform.InferType()(tvm.IRModule.from_expr(NETWORKS[name]()))
    if name == "lstm":  # Its steps repeat the names of their parameters, so all are inputs.
        return mod, {}, [weight("", var.checked_type.concrete_shape) for var in mod["main"].params]
    data, *others = mod["main"].params
    params = {var.name_hint: weight(var.name_hint, var.checked_type.concrete_shape) for var in others}
    return mod, params, [RNG.standard_normal(data.checked_type.concrete_shape, "float32")]


def from_tflite(name):
    content = (ROOT.parent / "shared/models" / name).read_bytes()
    mod, params = relay.frontend.from_tflite(tflite.Model.GetRootAsModel(content, 0))
    # The integers before the softmax tell more than its few large results.
    main, shape = mod["main"], mod["main"].params[0].type_annotation.concrete_shape
    calls = []
    relay.analysis.post_order_visit(main.body, lambda expr: isinstance(expr, relay.Call) and calls.append(expr))
    logits = [call for call in calls if call.op.name == "qnn.requantize"][-1]
    mod = tvm.IRModule.from_expr(relay.Function(main.params, relay.Tuple([main.body, logits])))
    return mod, params, [RNG.integers(-128, 128, shape, "int8")]


def cases(family, start, step):
    mod, feed = relay_cases.module_of(relay_cases.FAMILIES[family][start::step])
    return relay.transform.InferType()(mod), {}, feed


def grouped():
    """Returns a module with a region of composites, a composite outside it and a fused function, and the plain one."""
    mod, feed = relay_cases.module_of(
        [
            lambda: relay.exp(
                relay.cast(relay_cases.per_channel(relay_cases.w(3, 3, 2, 4)), "float32") * relay.const(0.01)
            )
        ]
    )
    mod = relay.transform.InferType()(mod)
    conv = is_op("qnn.conv2d")(wildcard(), *(is_constant() for _ in range(5)))
    layer = is_op("qnn.requantize")(is_op("nn.bias_add")(conv, wildcard()), *(wildcard() for _ in range(4)))
    passes = [
        relay.transform.MergeComposite([("npu.conv", layer), ("dsp.exp", is_op("exp")(wildcard()))]),
        relay.transform.AnnotateTarget("npu"),
        relay.transform.PartitionGraph(),
        relay.transform.FuseOps(2),
    ]
    return tvm.transform.Sequential(passes)(mod), mod, feed


def results(mod, params, feed, target):
    # With those two passes, the wheel's LLVM rejects the debug information of some kernels.
    options = {"disabled_pass": ["tir.CommonSubexprElimTIR"], "config": {"tir.disable_vectorize": target == "llvm"}}
    with tvm.transform.PassContext(opt_level=2, **options):
        built = relay.vm.compile(mod, target)
    inputs = iter(feed)
    arguments = [params[var.name_hint] if var.name_hint in params else next(inputs) for var in mod["main"].params]
    return flattened(tvm.runtime.vm.VirtualMachine(built, tvm.cpu()).run(*arguments))


def save_types(folder):
    """Saves each family of cases unbuilt, with the type of each result, and the names of all Relay's ops."""
    types = {}
    for family in relay_cases.FAMILIES:
        mod, *_ = cases(family, 0, 1)
        (folder / f"{family}.json").write_text(tvm.ir.save_json(mod))
        (folder / f"{family}.relay").write_text(mod.astext())
        kinds = (kind for field in mod["main"].ret_type.fields for kind in getattr(field, "fields", [field]))
        types[family] = [(kind.dtype, [getattr(size, "value", None) for size in kind.shape]) for kind in kinds]
    ops = [name for name in map(str, tvm.ir.Op.list_op_names()) if not name.startswith(("tir.", "relax.", "relayx."))]
    (folder / "types").write_text(json.dumps({"families": types, "ops": ops}))


def save(folder, name):
    """`name` is a network, a shared TFLite model, "grouped", or "FAMILY,START,STEP[,fused]" for some cases."""
    kind, *rest = name.split(",")
    if kind == "grouped":
        mod, plain, feed = grouped()
        params = {}
    else:
        mod, params, feed = (
            cases(kind, *map(int, rest[:2])) if rest else network(kind) if kind in NETWORKS else from_tflite(kind)
        )
        plain = mod
    if rest[2:] == ["fused"]:
        mod = relay.transform.FuseOps(2)(relay.transform.InferType()(mod))
    (folder / f"{name}.json").write_text(tvm.ir.save_json(mod))
    (folder / f"{name}.relay").write_text(mod.astext())
    (folder / f"{name}.txt").write_text(str(mod))
    (folder / f"{name}.params").write_bytes(relay.save_param_dict(params))
    np.savez(folder / f"{name}.inputs.npz", *feed)
    # TVM's generic kernels are the quickest to build, but right only for floats.
    target = "llvm -keys=generic -opt-level=0" if kind in NETWORKS else "llvm"
    np.savez(folder / f"{name}.results.npz", *results(plain, params, feed, target))


if __name__ == "__main__":
    os.environ["TOPHUB_LOCATION"] = "NONE"  # Otherwise the build downloads tuning logs.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    te_compiler.libinfo = cache(te_compiler.libinfo)  # Relay asks for it at each op, which is a third of its time.
    with tvm.autotvm.task.FallbackContext():
        for name in sys.argv[2:]:
            save_types(Path(sys.argv[1])) if name == "types" else save(Path(sys.argv[1]), name)

"""Put a bounds check before each unchecked `take` that stays on the host."""

from functools import cache
from typing import Any

import tvm
from tvm import relay, te
from tvm.relay import dataflow_pattern as dfp
from tvm.relay.op import op as registry
from tvm.relay.op._tensor import elemwise_shape_func

from relayx.dialects import modules
from relayx.dialects.attributes import of_function
from relayx.dialects.bounds import checked
from relayx.dialects.relay.reader import read_module

_NAME = "relayx.checked_indices"


def check_takes(mod: Any) -> Any:
    callback = dfp.DFPatternCallback()
    callback.pattern = dfp.is_op("take")(dfp.wildcard(), dfp.wildcard()).has_attr({"mode": "fast"})
    callback.callback = lambda _pre, call, _parts: _checked_take(call)
    functions = {
        name: callback.rewrite(mod[name])
        for name, graph in read_module(mod).items()
        if "Compiler" not in of_function(mod[name]) and any(node.op == "take" for node in graph.walk())
    }
    return modules.updated(mod, functions)


def _checked_take(call: Any) -> Any:
    (data, indices), axis = call.args, call.attrs.axis
    if axis is None:
        extent = relay.ndarray_size(data, "int64")
    else:
        extent = relay.take(relay.shape_of(data, "int64"), relay.const(int(axis)), mode="wrap")
    return relay.take(data, relay.Call(_op(), [indices, extent]), axis, int(call.attrs.batch_dims), "clip")


@cache
def _op() -> Any:
    @tvm.target.override_native_generic_func("relayx_checked_indices_strategy")
    def strategy(attrs: Any, inputs: Any, result: Any, target: Any) -> Any:
        choices = registry.OpStrategy()
        choices.add_implementation(
            lambda _attrs, inputs, _type: [checked(*inputs)],
            lambda _attrs, outputs, _target: te.create_schedule(outputs[0].op),
        )
        return choices

    registry.register(_NAME, "Its first argument, once no index of it is found to be out of range.")
    op = tvm.ir.Op.get(_NAME)
    op.set_num_inputs(2)
    op.add_type_rel("CheckedIndices", lambda types, _attrs: types[0])
    registry.register_pattern(_NAME, registry.OpPattern.OPAQUE)
    registry.register_strategy(_NAME, strategy)
    registry.register_shape_func(_NAME, False, elemwise_shape_func)
    return op

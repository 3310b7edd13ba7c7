"""Gives the dynamic dimensions of a module's `main` the sizes that the caller's `inputs` name."""

import tvm

from relayx import dialects
from relayx.dialects import modules
from relayx.errors import Error, summary
from relayx.frontends.inputs import Input, Inputs, fix_shapes, module_signature
from relayx.frontends.onnx.tensors import check_size

Shapes = dict[int, Input]  # by the position of the parameter


def specialise(module: tvm.IRModule, inputs: Inputs) -> tvm.IRModule:
    """The module itself, if `inputs` tells nothing new."""
    declared = module_signature(module)
    pairs = enumerate(zip(declared, fix_shapes(declared, inputs), strict=True))
    shapes = {position: fixed for position, (item, fixed) in pairs if fixed.shape != item.shape}
    if not shapes:
        return module
    for item in shapes.values():
        check_size(item.shape or (), f"input {item.name!r}")
    fix = _fix_relay if dialects.of(module).NAME == "relay" else _fix_relax
    try:
        return fix(module, shapes)
    except Exception as error:
        raise Error(f"the module does not take these shapes ({summary(error)}): check `inputs`") from error


def _fix_relay(module: tvm.IRModule, shapes: Shapes) -> tvm.IRModule:
    from tvm import relay

    from relayx.frontends.relay_shapes import fold_shapes

    dialect, main = dialects.of(module), module["main"]
    params = list(main.params)
    for position, item in shapes.items():
        params[position] = relay.var(item.name, shape=item.shape, dtype=item.dtype or "float32")
    body = relay.bind(main.body, {main.params[position]: params[position] for position in shapes})
    module = modules.with_main(dialect, module, relay.Function(params, body, None, main.type_params, main.attrs))
    if not any(node.bodies or node.op == "global" for node in dialect.read(module["main"]).walk()):
        module = modules.with_main(dialect, module, fold_shapes(module["main"]))
    if any(node.op.startswith("dyn.") for node in dialect.read(module["main"]).walk()):
        with tvm.transform.PassContext():
            module = dialect.typed(relay.transform.DynamicToStatic()(module.clone()))
    return module


def _fix_relax(module: tvm.IRModule, shapes: Shapes) -> tvm.IRModule:
    from tvm import tirx

    main, sizes = module["main"], {}
    for position, item in shapes.items():
        for dim, size in zip(getattr(main.params[position].ty, "shape", None) or (), item.shape or (), strict=False):
            if isinstance(dim, tirx.Var):
                sizes[dim] = tirx.IntImm("int64", size)
    main = main.bind_symbolic_vars(sizes) if sizes else main
    dialect = dialects.of(module)
    module = modules.with_main(dialect, module, main)
    # One dimension may serve several inputs, so what was given for each must still hold.
    fix_shapes(module_signature(module), {item.name: item.shape for item in shapes.values()})
    return module

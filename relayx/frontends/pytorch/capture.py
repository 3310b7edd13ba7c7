"""Exports a module or TorchScript for given inputs. The tracer sees only a copy."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from relayx.errors import Error, summary
from relayx.frontends.inputs import Input, Inputs
from relayx.frontends.pytorch import arguments, state
from relayx.frontends.pytorch.modes import check_mode
from relayx.frontends.pytorch.program import ROOT, Program, declare, user_inputs
from relayx.frontends.pytorch.scripted import Scripted

DEEPEST = 100  # modules inside one another; the tracer spends several of Python's 1,000 frames on each
_REGISTERS = ("_parameters", "_buffers")  # the tracer stands in for these tensors, but computes on any others


class _Flat(nn.Module):
    """The model, from a flat list of tensors to another."""

    def __init__(self, root: nn.Module, signature: inspect.Signature, bound: dict[str, Any]) -> None:
        super().__init__()
        self.add_module(ROOT, root)
        self.call = lambda tensors: arguments.spread(
            signature, pytree.tree_map_only(Input, lambda _: next(tensors), bound)
        )
        names: list[str] = []  # in closures, since the tracer undoes changes to attributes
        self.note_names, self.output_names = names.extend, names.copy
        assigned: list[str] = []
        self.note_assigned, self.assigned = assigned.extend, assigned.copy

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.call(iter(tensors))
        before = state.snapshot(root := getattr(self, ROOT))
        with state.VisibleData():
            result = root(*args, **kwargs)
        self.note_assigned(state.assigned(before, state.snapshot(root)))
        if isinstance(result, Mapping):
            self.note_names(str(key) for key, value in result.items() if value is not None)
        return tuple(_tensors(result))


def capture(source: nn.Module | torch.jit.ScriptFunction, inputs: Inputs) -> Program:
    root = _copy(source, "", {})
    signature = root.signature if isinstance(root, Scripted) else inspect.signature(root.forward)
    bound = arguments.bind(signature, inputs, root.traced_inputs() if isinstance(root, Scripted) else {})
    given = [leaf for leaf in pytree.tree_leaves(bound) if isinstance(leaf, Input)]
    weights = source.parameters() if isinstance(source, nn.Module) else ()
    usual = next((str(w.dtype).removeprefix("torch.") for w in weights if w.is_floating_point()), "float32")

    def fresh() -> _Flat:
        return _Flat(_copy(source, "", {}), signature, bound)

    try:
        program = _export(fresh, [replace(x, dtype=x.dtype or usual) for x in given])
    except Error as error:
        if "'indices'" not in str(error) or all(x.dtype for x in given):
            raise
        # An embedding was fed floats: the bare shapes of rank 1 and 2 are those of token ids and their masks.
        typed = [replace(x, dtype=x.dtype or ("int64" if len(x.shape or ()) <= 2 else usual)) for x in given]
        program = _export(fresh, typed)
    swallowed = set(arguments.spread(signature, bound)[1]) - set(signature.parameters)  # by **kwargs
    for item, node in zip(given, user_inputs(program.exported), strict=True):
        if item.name in swallowed and not node.users:
            raise arguments.no_such_input(signature, item.name)
    return program


def _export(fresh: Callable[[], _Flat], inputs: list[Input]) -> Program:
    model = fresh()
    # Fresh examples: a tensor that is given twice would be traced as one input.
    examples = [torch.empty(item.shape, dtype=getattr(torch, str(item.dtype))) for item in inputs]  # type: ignore[arg-type]
    declared = [declare(item.name, example) for item, example in zip(inputs, examples, strict=True)]
    try:
        with torch.enable_grad():  # keeps nn.Transformer off its nested tensors
            exported = torch.export.export(model, tuple(examples), strict=False)
    except Error:
        raise
    except GuardOnDataDependentSymNode as error:
        raise Error(
            "the model's control flow or shapes depend on the values in a tensor: "
            "use torch.where or torch.cond there, or pass a torch.jit.trace of one path"
        ) from error
    except Exception as error:
        listed = ", ".join(f"{x.name!r} ({x.dtype}, rank {len(x.shape or ())}, shape {x.shape})" for x in inputs)
        raise Error(
            f"the model cannot be traced on {listed or 'no inputs'}: {summary(error)}; "
            "check the ranks, shapes and dtypes in `inputs`"
        ) from error
    names = model.assigned()
    check = (lambda: state.check_repeats(fresh(), inputs, names)) if names else None
    return Program(exported, declared, model.output_names(), check_repeats=check)


def _copy(source: Any, path: str, done: dict[int, nn.Module], depth: int = 0) -> nn.Module:
    """Modules and their containers are copied, and weights shared. TorchScript gives way to its replay."""
    if id(source) in done:
        return done[id(source)]
    if depth > DEEPEST:
        raise Error(f"the model's modules nest over {DEEPEST} deep: flatten it")
    if isinstance(source, torch._dynamo.OptimizedModule):
        return _copy(source._orig_mod, path, done, depth)
    if isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        for name, module in source.named_modules(prefix=path) if isinstance(source, nn.Module) else ():
            check_mode(module, name)
        return Scripted(source, path)
    if isinstance(source, torch.fx.GraphModule) and "eval" in vars(source):
        return source  # an exported program's: it has no mode, and its code only runs ops
    check_mode(source, path)
    if type(source).__module__.startswith(("torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")):
        raise Error(f"layer {path!r} is quantised, which is not supported: pass the float model, or export it to ONNX")
    copy = done[id(source)] = object.__new__(type(source))
    vars(copy).update({k: v.copy() if k in _REGISTERS else _private(v) for k, v in vars(source).items()})
    vars(copy).pop("_compiled_call_impl", None)
    for tensors in (copy._parameters, copy._buffers):
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise Error(f"{f'{path}.{name}'.lstrip('.')!r} is lazy and has no values yet: call the model once")
            if tensor is not None and tensor.is_meta:
                raise Error(
                    f"{f'{path}.{name}'.lstrip('.')!r} is on the meta device and has no values: load them first"
                )
            if tensor is not None and (tensor.is_inference() or not tensor.is_cpu):
                moved = tensor.detach().to("cpu", copy=True)
                tensors[name] = nn.Parameter(moved, tensor.requires_grad) if tensors is copy._parameters else moved
    for name, child in source._modules.items():
        if child is not None:
            copy._modules[name] = _copy(child, f"{path}.{name}".lstrip("."), done, depth + 1)
    return copy


def _private(value: Any) -> Any:
    """An attribute that `forward` may change without touching the original."""
    if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
        return deepcopy(value.detach())
    if type(value) in (list, tuple):
        return type(value)(map(_private, value))
    if type(value) is dict:
        return {key: _private(item) for key, item in value.items()}
    return value.copy() if isinstance(value, dict | list | set) else value


def _tensors(result: Any) -> Iterator[torch.Tensor]:
    """A model's results in order. Any other object, such as a cache of keys and values, stands for its tensors."""
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            kinds = {bool: torch.bool, torch.SymBool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}
            yield torch.scalar_tensor(leaf, dtype=kinds.get(type(leaf), torch.float64))  # type: ignore[arg-type]
        elif leaf is not None:
            if not (held := list(_held(leaf, set()))):
                raise Error(f"the model returns a {type(leaf).__name__}: have it return tensors")
            yield from held


def _held(holder: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(holder, torch.Tensor):
        yield holder
    elif id(holder) not in seen and not callable(holder) and not inspect.ismodule(holder):
        seen.add(id(holder))
        for leaf in pytree.tree_leaves(
            dict(holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {}))
        ):
            yield from _held(leaf, seen)

"""Exports a module or TorchScript for given inputs. The tracer sees only a copy."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from relayx.errors import Error, summary
from relayx.frontends.common.inputs import Input, Inputs
from relayx.frontends.pytorch import arguments, state
from relayx.frontends.pytorch.example_call import ExampleCall
from relayx.frontends.pytorch.isolation import Sandbox
from relayx.frontends.pytorch.object_graph import arrays_in, is_code, walk
from relayx.frontends.pytorch.program import ROOT, Program, declare, dtype_of, user_inputs
from relayx.frontends.pytorch.scripted import Scripted
from relayx.frontends.pytorch.selections import assuming_elements, place_of, symbolic_lengths
from relayx.frontends.pytorch.support import stateful
from relayx.frontends.pytorch.taint import StateRead

#: A call's tensors, and their names if it gives any.
Results = tuple[list[torch.Tensor], list[str]]
#: Calls the model on a flat list of tensors.
Run = Callable[[nn.Module, Sequence[torch.Tensor]], Results]
#: The inputs of an eager call and its results, both without the state.
Step = tuple[list[torch.Tensor], list[torch.Tensor]]

#: How far a trace may be from eager, as a share of the largest result. They may use different kernels of torch's.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1


@dataclass
class _Observations:
    """What a traced call does besides computing tensors."""

    output_names: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)  # the names of the fields that it changes


class _Flat(nn.Module):
    """A module from a flat list of tensors to another, which passes the model and the tensors to `run`."""

    def __init__(self, root: nn.Module, run: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.add_module(ROOT, root)
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.run(getattr(self, ROOT), *tensors)


def capture(
    source: nn.Module | torch.jit.ScriptFunction,
    inputs: Inputs,
    export: Callable[[Any, ExampleCall, list[Input]], Program],
) -> Program:
    """Binds `inputs` to the parameters of `forward`, and exports the model for them, as `program_for` does."""
    root = Sandbox(source).root
    signature = root.signature if isinstance(root, Scripted) else inspect.signature(root.forward)
    bound = arguments.bind(signature, inputs, root.traced_inputs() if isinstance(root, Scripted) else {})
    call = ExampleCall(signature, bound)
    given = call.inputs
    usual = _float_type(source) if any(x.dtype is None for x in given) else None
    try:
        program = export(source, call, [replace(x, dtype=x.dtype or usual) for x in given])
    except Error as error:
        if "'indices'" not in str(error) or all(x.dtype for x in given):
            raise
        # An embedding was fed floats: the bare shapes of rank 1 and 2 are those of token ids and their masks.
        typed = [replace(x, dtype=x.dtype or ("int64" if len(x.shape or ()) <= 2 else usual)) for x in given]
        program = export(source, call, typed)
    swallowed = set(arguments.spread(signature, bound)[1]) - set(signature.parameters)  # by **kwargs
    for item, node in zip(given, user_inputs(program.exported), strict=False):
        if item.name in swallowed and not node.users:
            raise arguments.no_such_input(signature, item.name)
    return program


def _float_type(source: nn.Module | torch.jit.ScriptFunction) -> str:
    """Returns the dtype for an input that is given as a bare shape: that of the model's weights."""
    weights = source.named_parameters() if isinstance(source, nn.Module) else ()
    return next(
        (dtype_of(w, f"the model's weight {name!r}") for name, w in weights if w.is_floating_point()), "float32"
    )


def program_for(source: Any, call: ExampleCall, inputs: list[Input]) -> Program:
    pairs = (pair for x in inputs for pair in zip(x.shape or (), x.example or (), strict=False))
    sizes = {name: size for name, size in pairs if isinstance(name, str)}
    return traced(source, functools.partial(run_call, call), call.leaves, inputs, sizes)


def traced(source: Any, run: Run, leaves: list[Any], inputs: list[Input], sizes: Mapping[str, int]) -> Program:
    """Exports what `run` does with the model. A named extent is dynamic, and is traced at its value in `sizes`."""
    sandbox, seen = Sandbox(source), _Observations()

    def observed(root: nn.Module, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _check_named_extents(inputs, tensors)
        before = sandbox.snapshot(with_tensors=False)  # only here, since the tracer swaps and resets attributes
        with symbolic_lengths(root), assuming_elements(tensors):
            results, seen.output_names = run(root, tensors)
        seen.changed += state.names_of(before.changed_fields())
        return tuple(results)

    sized = [replace(x, shape=tuple(sizes.get(n, n) for n in x.shape or ())) for x in inputs]  # type: ignore[arg-type]
    # Fresh examples: a tensor that is given twice would be traced as one input.
    examples = [torch.empty(item.shape, dtype=getattr(torch, str(item.dtype))) for item in sized]  # type: ignore[arg-type]
    declared = [replace(declare(x.name, example), shape=x.shape) for x, example in zip(inputs, examples, strict=True)]
    with sandbox.restoring(leaves) as snapshot:
        exported = _export(_Flat(sandbox.root, observed), examples, inputs)
        if overwritten := snapshot.changed_contents():
            seen.changed += state.names_of([(node.parent, node.key) for node in overwritten if node.parent])
            # A constant may share its memory with an array that is about to be restored.
            exported.constants.update(pytree.tree_map_only(torch.Tensor, torch.clone, exported.constants))
    check = functools.partial(_check_state, source, run, leaves, sized, seen.changed) if seen.changed else None
    guards = list(getattr(exported, "_guards_code", ())) if sizes else []
    return Program(exported, declared, seen.output_names, guards, check, is_captured=True)


def _check_named_extents(inputs: list[Input], tensors: Sequence[torch.Tensor]) -> None:
    """Tells the tracer that the extents of one name are equal."""
    first: dict[str, Any] = {}
    for item, tensor in zip(inputs, tensors, strict=True):
        for name, size in zip(item.shape or (), tensor.shape, strict=True):
            if isinstance(name, str):
                torch._check(first.setdefault(name, size) == size)


def _check_state(source: Any, run: Run, leaves: list[Any], inputs: list[Input], changed: list[str]) -> None:
    sandbox = Sandbox(source)
    with sandbox.restoring(leaves):
        state.check_stateless(lambda *tensors: run(sandbox.root, tensors)[0], sandbox, inputs, changed)


def run_call(call: ExampleCall, root: nn.Module, tensors: Sequence[torch.Tensor]) -> Results:
    with call.filled(tensors) as (args, kwargs):
        with state.VisibleData():
            result = root(*args, **kwargs)
        names = [str(key) for key, value in result.items() if value is not None] if isinstance(result, Mapping) else []
        return list(tensors_of(result)), names


def check_steps(program: Program, carried: Sequence[torch.Tensor], steps: Sequence[Step]) -> None:
    """Compares an export with the first calls of the model, starting from the state `carried`.

    torch traces as if no dynamic extent were 0 or 1, and so drops a branch that a model has for those.
    """
    function = program.exported.module(check_guards=False)
    try:
        for tensors, expected in steps:
            with torch.no_grad():
                results = function(*tensors, *carried)
            carried = results[len(expected) :]
            for actual, wanted in zip(results, expected, strict=False):
                share = _HALF_TOLERANCE if wanted.dtype in (torch.float16, torch.bfloat16) else _TOLERANCE
                largest = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.is_floating_point() else 0
                torch.testing.assert_close(actual, wanted, rtol=0, atol=share * largest, equal_nan=True)
    except Exception as error:
        raise Error(
            f"the model's trace does not hold for its first calls ({summary(error)}): "
            "compute the same way whatever the lengths of its state and its inputs, even 0 and 1"
        ) from error


def listed(inputs: list[Input]) -> str:
    return (
        ", ".join(f"{x.name!r} ({x.dtype}, rank {len(x.shape or ())}, shape {x.shape})" for x in inputs) or "no inputs"
    )


def _export(model: _Flat, examples: list[torch.Tensor], inputs: list[Input]) -> ExportedProgram:
    axes = [{i: Dim.DYNAMIC for i, size in enumerate(x.shape or ()) if isinstance(size, str)} for x in inputs]
    try:
        with torch.enable_grad():  # keeps nn.Transformer off its nested tensors
            return torch.export.export(
                model, tuple(examples), dynamic_shapes=(tuple(axes),) if any(axes) else None, strict=False
            )
    except Error:
        raise
    except StateRead as read:
        raise stateful(read.name) from None
    except GuardOnDataDependentSymNode as error:
        raise Error(
            f"the model's control flow or shapes depend on the values in a tensor{place_of(error)}: "
            "use torch.where or torch.cond there, or pass a torch.jit.trace of one path"
        ) from error
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(isinstance(x, PackedSequence) for frame in frames for x in frame.f_locals.values()):
            raise Error(
                f"torch.export cannot trace a packed sequence{place_of(error)}: pass a torch.onnx.export of the model"
            ) from error
        raise Error(
            f"the model cannot be traced on {listed(inputs)}: {summary(error)}; "
            "check the ranks, shapes and dtypes in `inputs`"
        ) from error


def tensors_of(result: Any) -> Iterator[torch.Tensor]:
    """Yields a model's results in order. An object, such as a cache of keys and values, yields its tensors."""
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            kinds = {bool: torch.bool, torch.SymBool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}
            yield torch.scalar_tensor(leaf, dtype=kinds.get(type(leaf), torch.float64))  # type: ignore[arg-type]
        elif leaf is not None:
            if not (held := _held(leaf)):
                raise Error(f"the model returns a {type(leaf).__name__}: have it return tensors")
            yield from held


def _held(holder: Any) -> list[torch.Tensor]:
    nodes = [node for node in arrays_in(walk(holder)) if not any(is_code(x.value) for x in node.ancestors())]
    return [node.value for node in nodes if isinstance(node.value, torch.Tensor)]

"""Traces what torch.export refuses of a selection in Python: its `len`, and a branch on whether it is empty."""

import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._library.simple_registry import singleton
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

_TRACERS = ("torch", "relayx")
#: These branch on the number of boxes only to save time: the side for a false condition is right for any number.
_SHORT_CUTS = {("torchvision.ops.boxes", name) for name in ("batched_nms", "_batched_nms_coordinate_trick")}


@contextmanager
def any_number_of_boxes() -> Iterator[None]:
    """Replaces the type rule of torchvision's `nms` meanwhile, which makes an export assert that two boxes are kept."""

    def kept(boxes: torch.Tensor, *_: Any) -> torch.Tensor:
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)

    if not hasattr(torch.ops.torchvision, "nms"):
        yield
        return
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        # `register_fake` takes a rule for this op only from torchvision's own module.
        rule = singleton.find("torchvision::nms").fake_impl.register(kept, __name__, library, allow_override=True)
        try:
            yield
        finally:
            rule.destroy()


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.dim() and isinstance(x.shape[0], torch.SymInt) else len(x)


@contextmanager
def symbolic_lengths(root: torch.nn.Module) -> Iterator[None]:
    """Shadows `len` meanwhile in the files that define a model's layers, since Python's own must return an int."""
    names = {type(layer).__module__ for layer in root.modules()} & sys.modules.keys()
    scopes = [vars(sys.modules[name]) for name in names if name.partition(".")[0] not in _TRACERS]
    scopes = [scope for scope in scopes if scope.setdefault("len", _length) is _length]
    try:
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)


@contextmanager
def assuming_elements(inputs: Sequence[torch.Tensor]) -> Iterator[None]:
    """In the one trace that has these inputs, takes the side for a selection with elements, and asserts that it has."""
    shapes: Any = getattr(detect_fake_mode(inputs), "shape_env", None)
    if shapes is None:
        yield
        return
    evaluate = shapes.evaluate_sym_node

    def decide(node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if node.pytype is not bool:
                raise
            if _caller() in _SHORT_CUTS:
                return False
            larger = node.expr.xreplace({size: size + 1 for size in node.expr.free_symbols & shapes.size_like})
            if (holds := shapes._maybe_evaluate_static(larger)) is None:
                raise
        torch._check(torch.SymBool(node if holds else node.sym_not()))
        return holds

    shapes.evaluate_sym_node = decide
    try:
        yield
    finally:
        del shapes.evaluate_sym_node


def _caller() -> tuple[str, str]:
    """Returns the module and the name of the function that has asked torch for a condition's value."""
    frame, _ = _models_own(traceback.walk_stack(None))[0]
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def place_of(error: Exception) -> str:
    """Returns the clause that names the innermost line of the model's own code in an error's traceback, if any."""
    places = [
        f", in {frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in _models_own(traceback.walk_tb(error.__traceback__))
        if not frame.f_code.co_filename.startswith("<")
    ]
    return places[-1] if places else ""


def _models_own(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """Returns the frames, with their lines, that are neither torch's nor relayx's."""
    return [item for item in frames if item[0].f_globals.get("__name__", "").partition(".")[0] not in _TRACERS]

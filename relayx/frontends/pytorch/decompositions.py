"""Removes mutation from a program, and decomposes the ops that have no rule into those that do."""

import copy
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.export import ExportedProgram
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition

from relayx.frontends.pytorch import fast_paths
from relayx.frontends.pytorch.ops import RULES, name_of
from relayx.frontends.pytorch.program import ROOT, calls
from relayx.frontends.pytorch.support import stateful

aten = torch.ops.aten

# torch has these, but does not apply them unasked.
_OPTIONAL = """
    addmv dist narrow_copy permute_copy view_copy unbind_copy native_batch_norm _batch_norm_no_update _addmm_activation
"""
_SCALARS = (torch.SymInt, torch.SymBool, int, type(None))
_RECURRENT = {
    aten.lstm.input: register_lstm_while_loop_decomposition,
    aten.gru.input: register_gru_while_loop_decomposition,
}


def decomposed(exported: ExportedProgram) -> ExportedProgram:
    """Returns a decomposed copy of a program."""
    exported = copy.copy(exported)
    exported._graph_module = copy.deepcopy(exported.graph_module)
    for node in calls(exported):
        # Outside training it returns its input. torch's decomposition copies, which a later change in place shows.
        if node.target is aten.dropout.default and not (node.args[1] and node.args[2]):
            node.target, node.args = aten.alias.default, node.args[:1]
    exported.graph_module.recompile()
    try:
        with _any_length(exported):
            return _without_layout_checks(exported.run_decompositions(dict(_table())))
    except RuntimeError as error:
        if found := re.match(rf"Constant (?:{ROOT}\.)?(\S+) is mutated", str(error)):
            raise stateful(found[1]) from error
        raise


def _without_layout_checks(exported: ExportedProgram) -> ExportedProgram:
    """Removes the assertions on where a view lies in memory, which torch makes of a slice whose bounds are data."""
    for node in calls(exported):
        if node.target in (aten.sym_storage_offset.default, aten.sym_stride.int):
            readers = [node]
            for reader in readers:
                readers += [user for user in reader.users if user not in readers]
            if all(x.op == "call_function" and isinstance(x.meta.get("val"), _SCALARS) for x in readers):
                for reader in sorted(readers, reverse=True):
                    reader.graph.erase_node(reader)
    return exported


@contextmanager
def _any_length(exported: ExportedProgram) -> Iterator[None]:
    """Keeps the dynamic length of recurrent layers. torch finds their types by unrolling them, which would fix it."""
    with ExitStack() as stack:
        for op, as_loop in _RECURRENT.items():
            layers: list[Any] = [node.args for node in calls(exported) if node.target is op]
            if any(isinstance(x.meta["val"].shape[batch_first], torch.SymInt) for x, *_, batch_first in layers):
                stack.enter_context(as_loop())
        yield


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return _table().get(op)


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = torch.export.default_decompositions().materialize()
    table |= get_decompositions([getattr(aten, name) for name in _OPTIONAL.split()])
    return {op: function for op, function in (table | _OWN).items() if name_of(op) not in RULES}


def _convolution(*args: Any) -> Tensor:
    """Decomposes the convolution that a trace records. The arguments after `groups` only concern cuDNN."""
    return aten.convolution(*args[:9])


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., Any]:
    def both(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        return spread(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)

    return both


def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """Decomposes `cdist`. Its mode only says whether precision may be traded for speed."""
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.einsum("...i,oij,...j->...o", a, weight, b)
    return product if bias is None else product + bias


def _instance_norm(x: Tensor, *arguments: Any) -> Tensor:
    """Decomposes a norm by the input's own statistics. torch would fold the batch into the channels, which hides it."""
    weight, bias, running_mean, running_variance, use_input_stats, _, epsilon, _ = arguments
    if not use_input_stats or running_mean is not None or running_variance is not None or x.dim() < 3:
        return aten.instance_norm.default.decompose(x, *arguments)
    wide, axes, ones = x.float() if x.itemsize < 4 else x, [*range(2, x.dim())], [1] * (x.dim() - 2)
    centred = wide - wide.mean(axes, keepdim=True)
    result = centred * ((centred * centred).mean(axes, keepdim=True) + epsilon).rsqrt()
    result = result if weight is None else result * weight.reshape(-1, *ones)
    return (result if bias is None else result + bias.reshape(-1, *ones)).to(x.dtype)


_OWN: dict[Any, Callable[..., Any]] = {
    aten._convolution.default: _convolution,
    aten._convolution.deprecated: _convolution,
    aten._native_multi_head_attention.default: fast_paths.multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: fast_paths.encoder_layer,
    aten.var_mean.correction: _with_mean(aten.var.correction),
    aten.std_mean.correction: _with_mean(aten.std.correction),
    aten._cdist_forward.default: _distances,
    aten.bilinear.default: _bilinear,
    aten.instance_norm.default: _instance_norm,
    aten.fmax.default: lambda a, b: torch.where(b.isnan() | (a > b), a, b),
    aten.fmin.default: lambda a, b: torch.where(b.isnan() | (a < b), a, b),
    aten.hypot.default: lambda a, b: (a.double() ** 2 + b.double() ** 2).sqrt().to(torch.result_type(a, b)),
}

"""Has torch remove mutation from a program, and restate the ops that have no rule in those that do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import get_decompositions
from torch.export import ExportedProgram

from relayx.frontends.pytorch.ops import RULES, name_of
from relayx.frontends.pytorch.support import check_limits

aten = torch.ops.aten

# torch has these, but does not apply them unasked.
_OPTIONAL = """
    addmv var_mean dist diagonal_scatter narrow_copy permute_copy view_copy unbind_copy native_batch_norm
    _batch_norm_no_update _addmm_activation
"""


def decomposed(exported: ExportedProgram) -> ExportedProgram:
    check_limits(exported)
    return exported.run_decompositions(dict(_table()))


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = torch.export.default_decompositions().materialize()
    table |= get_decompositions([getattr(aten, name) for name in _OPTIONAL.split()])
    table = {op: function for op, function in table.items() if name_of(op) not in RULES}
    for op in (aten.dropout, aten.alpha_dropout, aten.feature_dropout, aten.feature_alpha_dropout):
        table[op.default] = _dropout
    table[aten._convolution.default] = table[aten._convolution.deprecated] = _convolution
    table[aten._native_multi_head_attention.default] = _multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return table


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """torch's own decomposition copies, so that a later change in place would miss the input."""
    return torch.native_dropout(x, p, True)[0] if train and p else x


def _convolution(*args: Any) -> Tensor:
    """What a trace records. The arguments after `groups` choose among cuDNN's algorithms."""
    return aten.convolution(*args[:9])


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fast path of nn.MultiheadAttention, which TorchScript takes where it needs no gradients."""
    q, k, v = (
        F.linear(x, w, b).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, w, b in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    )
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:  # type 1 marks the padding of each sequence
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    shares = scores.softmax(-1)
    result = F.linear((shares @ v).transpose(1, 2).flatten(2), weight, bias)
    return result, (shares.mean(1) if averages else shares) if need_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fast path of nn.TransformerEncoderLayer."""
    attention, (use_gelu, norm_first, epsilon), masking = rest[:4], rest[4:7], rest[15:]
    first_norm, second_norm, up, down = (rest[index : index + 2] for index in range(7, 15, 2))
    mask, mask_type = (*masking, None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, width, heads, *attention, mask=mask, mask_type=mask_type)[0]  # type: ignore[misc]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (gain, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        normalise = functools.partial(F.layer_norm, normalized_shape=[width], weight=gain, bias=shift, eps=epsilon)
        x = x + block(normalise(x)) if norm_first else normalise(x + block(x))
    return x

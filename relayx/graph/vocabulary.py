"""The view's op names: Relay's, with one name for what the IRs spell in several ways."""

_RELAY = {
    "nn.dense": "matmul",
    "nn.matmul": "matmul",
    "nn.batch_matmul": "matmul",
    "nn.bias_add": "add",
    "contrib_reverse_reshape": "reshape",
}
_RELAX = {
    "permute_dims": "transpose",
    "concat": "concatenate",
    "astype": "cast",
    "nn.leakyrelu": "nn.leaky_relu",
    "flip": "reverse",
}

#: Ops that are worth a trip to an accelerator on their own.
HEAVY = frozenset(
    {
        "matmul",
        "einsum",
        "nn.attention",
        "qnn.conv2d",
        "qnn.conv2d_transpose",
        "qnn.dense",
        "qnn.batch_matmul",
    }
    | {f"nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose")}
)

#: Ops of the vocabulary that only one generation has. Naming them is no mistake on the other.
ONE_GENERATION = frozenset(
    """copy flatten square variance std nn.attention nn.gelu nn.gelu_tanh nn.silu nn.selu nn.softplus
    nn.rms_norm nn.lrn nn.upsampling nn.global_avg_pool2d nn.global_max_pool2d nn.adaptive_max_pool1d
    nn.adaptive_max_pool2d nn.adaptive_max_pool3d reshape_like broadcast_to_like cast_like
    qnn.conv2d qnn.conv2d_transpose qnn.dense qnn.batch_matmul""".split()
)


def view_name(native: str) -> str:
    """The view's name for an op of either IR."""
    if native.startswith("relax."):
        name = native.removeprefix("relax.")
        return _RELAX.get(name, name)
    return _RELAY.get(native, native)


def spellings(native: str) -> set[str]:
    """Every name by which a back end may ask for this op."""
    return {native, native.removeprefix("relax."), view_name(native)}


def portable_name(name: str) -> str:
    """The view's name for an op that is spelt as in either generation."""
    bare = name.removeprefix("relax.")
    return _RELAY.get(bare) or _RELAX.get(bare, bare)

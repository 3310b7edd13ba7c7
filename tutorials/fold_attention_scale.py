"""
Fold BERT's attention scale
===========================

Attention multiplies its scores by 1/√d before the softmax. The scores come from two dense layers, so the factor
can go into the weights of one, and cost nothing at run time: (xW + b) s = x (Ws) + bs.
"""

# %%
# A small BERT
# ------------
# One layer with random weights, and four heads of 16 channels each. The scale is 0.25.

import numpy as np
import torch
from transformers import BertConfig, BertModel

import relayx

torch.manual_seed(0)
sizes = {"vocab_size": 100, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 64}
config = BertConfig(**sizes, num_hidden_layers=1, initializer_range=0.2, attn_implementation="eager")
bert = BertModel(config, add_pooling_layer=False).eval()
ids = torch.randint(100, (1, 8))
mod = relayx.load(bert, {"input_ids": ids})

# %%
# Fold
# ----
# The factor travels up through the product of queries and keys, and through the transpose and the reshape that
# split the heads. The log says where it ended, and why any other factor stayed.

folded = relayx.transform.FoldScale()(mod)
for entry in relayx.rewrites(folded):
    print(entry)
[fold] = [entry for entry in relayx.rewrites(folded) if entry.fired and "0.25" in entry.reason]
assert "encoder.layer.0.attention.self.query" in fold.layers

# %%
# One op fewer
# ------------
# A back end that takes nothing but ``multiply`` finds each of them.


def multiplications(mod):
    counter = relayx.Backend("counter", ops=["multiply"], merge=False)
    return len(relayx.regions(relayx.extract(relayx.transform.Partition([counter])(mod))))


print(multiplications(mod), "multiplications before,", multiplications(folded), "after")
assert multiplications(folded) == multiplications(mod) - 1

# %%
# The same numbers
# ----------------
# ``relayx.compile`` folds scales unasked, as part of ``Simplify``.

with torch.no_grad():
    expected = bert(ids).last_hidden_state
np.testing.assert_allclose(relayx.compile(folded)(ids), expected, atol=1e-4)

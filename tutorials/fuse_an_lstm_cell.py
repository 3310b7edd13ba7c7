"""
See an LSTM cell fuse
=====================

The gates of an LSTM cell are nine elementwise ops. Run one by one, each is a trip through memory. This tutorial
shows them become one kernel, in words and in a picture.
"""

# %%
# The cell
# --------
# Five tensors go in, and two come out.

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

import relayx


class Gates(torch.nn.Module):
    def forward(self, i, f, g, o, cx):
        cy = f.sigmoid() * cx + i.sigmoid() * g.tanh()
        return o.sigmoid() * cy.tanh(), cy


torch.manual_seed(0)
inputs = tuple(torch.randn(5, 10, 4))
before = relayx.load(Gates(), inputs)
model = relayx.compile(before)
np.testing.assert_allclose(model(*inputs), Gates()(*inputs), atol=1e-6)

# %%
# Ask what happened
# -----------------
# ``explain`` lists each region, and with ``kernels`` what each was fused into.

explanation = relayx.explain(model, kernels=True)
print(explanation)

[region] = json.loads(explanation.to_json())["regions"]
[kernel] = region["kernels"]
assert len(kernel["ops"]) == 9

# %%
# Look at it
# ----------
# ``view`` draws both modules. Click an op to see where it went, or the region to read its code. In Jupyter, a view
# at the end of a cell is shown inline.

view = relayx.view(before, model)
view

# %%
# It is one file, which needs no network.

with tempfile.TemporaryDirectory() as folder:
    view.save(page := Path(folder, "cell.html"))
    assert region["name"] in page.read_text(encoding="utf-8")

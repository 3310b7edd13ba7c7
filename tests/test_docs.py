"""The tutorials run, and so does the README's example."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
from ir import assert_close
from oracle import Onnx, reference

import relayx

ROOT = Path(__file__).parent.parent


def test_the_back_end_tutorial(capsys):
    model = runpy.run_path(str(ROOT / "tutorials/bring_your_own_backend.py"))["model"]
    assert [region.backend for region in relayx.regions(model.module)] == ["npu", "cpu", "npu"]
    assert "gate stayed on the host: tanh is not supported" in capsys.readouterr().out


def test_the_readmes_examples(tmp_path, monkeypatch):
    g = Onnx()
    source = g.model(g.GlobalAveragePool(g.Relu(g.Conv(g.input(1, 3, 224, 224), g.random(4, 3, 1, 1), g.random(4)))))
    source.graph.input[0].name = source.graph.node[0].input[0] = "x"
    monkeypatch.chdir(tmp_path)
    onnx.save(source, "resnet.onnx")
    names = {"image": g.feed["x0"], "np": np}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(snippet, names)
    assert_close(names["logits"], reference(source, {"x": names["image"]}))
    assert [region.backend for region in relayx.regions(names["mod"])] == ["npu", "cpu"]

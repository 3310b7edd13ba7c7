"""Each Relay op on Relax, against Relay itself.

Every case has its types compared, and some their numbers. `RELAYX_TEST_SEEDS=2` compares the numbers of all.
"""

import json
import os
import re

import pytest

import relayx
from relayx import dialects
from relayx.cli import main
from relayx.compat.tvm_api import HAS_RELAY
from relayx.dialects.attributes import of_function
from tests.support import ROOT
from tests.support.environments import run_on
from tests.support.ir import well_formed
from tests.support.processes import WITHOUT_TORCH
from tests.support.relax_results import arrays, assert_same, compare

pytestmark = pytest.mark.skipif(HAS_RELAY, reason="these load Relay's files on Relax")

FAMILIES = "elementwise shapes indexing reductions layers images vision dynamic quantised control".split()
IS_THOROUGH = int(os.environ.get("RELAYX_TEST_SEEDS", "1")) > 1
SAMPLES = [f"{name},0,1" for name in FAMILIES] if IS_THOROUGH else ["quantised,0,8", "dynamic,0,9", "control,1,1"]
SAMPLES.append("indexing,4,8,fused")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("relay")
    run_on("relay", "-m", "tests.support.relay_files", path, "types", "grouped", *SAMPLES)
    return path


@pytest.mark.parametrize("family", FAMILIES)
def test_json_and_text_give_relays_types(folder, family):
    expected = json.loads((folder / "types").read_text())["families"][family]
    modules = [relayx.load(folder / f"{family}.{suffix}") for suffix in ("json", "relay")]
    graphs = [dialects.of(mod).read(mod["main"]) for mod in modules]
    well_formed(modules[0])
    for kind, (dtype, shape) in zip(graphs[0].result.type.tensors(), expected, strict=True):
        assert kind.dtype == dtype
        assert [None if wanted is None else size for size, wanted in zip(kind.shape, shape, strict=True)] == shape
    assert [node.op for node in graphs[0].calls()] == [node.op for node in graphs[1].calls()]


@pytest.mark.parametrize("name", SAMPLES)
def test_the_results_are_relays(folder, name):
    compare(folder, name)


def test_each_op_is_converted_or_listed_as_not(folder):
    from relayx.frontends.relay_text.ops import RULES

    section = (
        (ROOT / "docs/relay-to-relax.md").read_text().partition("### Ops that are not converted")[2].split("\n#")[0]
    )
    ops = set(json.loads((folder / "types").read_text())["ops"])
    assert set(re.findall(r"`([\w.]+)`", section)) == ops - RULES.keys()
    assert RULES.keys() <= ops


def test_functions_stay_whole_with_relax_attributes(folder):
    mod = relayx.load(folder / "grouped.json")
    attrs = {name.name_hint: of_function(function) for name, function in mod.functions_items()}
    region = "tvmgen_default_npu_main_0"
    assert attrs[region] == {"Codegen": "npu", "global_symbol": region}
    assert (attrs["dsp_exp"]["Composite"], attrs["fused"]["Primitive"]) == ("dsp.exp", 1)
    [composite] = [node for node in dialects.of(mod).read(mod[region]).nodes if node.op == "function"]
    assert composite.attrs["Composite"] == "npu.conv"
    model = relayx.compile(mod, backends=[relayx.Backend("npu"), "cpu"])
    assert_same(model(*arrays(folder / "grouped.inputs.npz")), folder / "grouped.results.npz")


def test_constants_that_print_left_out_are_passed_to_the_functions_that_read_them(folder):
    with pytest.warns(UserWarning, match="inputs of main: constant_0, constant_1"):
        mod = relayx.load(folder / "grouped.txt")
    from relayx.frontends.relay_text import json_reader

    tables = json_reader.read_tables((folder / "grouped.relay").read_text().partition("#[metadata]")[2])
    model = relayx.compile(mod, backends=[relayx.Backend("npu"), "cpu"])
    found = model(*arrays(folder / "grouped.inputs.npz"), *(item.array for item in tables["relay.Constant"]))
    assert_same(found, folder / "grouped.results.npz")


def test_a_converted_file_has_relays_integers_on_tvm_alone(folder, tmp_path):
    name, output = next(name for name in SAMPLES if name.startswith("quantised")), tmp_path / "relax.json"
    assert main(["convert", f"{folder / name}.json", "--params", f"{folder / name}.params", "-o", str(output)]) == 0
    script = f"""
import sys
sys.modules["relayx"] = None
import numpy as np, tvm
machine = tvm.relax.VirtualMachine(tvm.compile(tvm.ir.load_json(open({str(output)!r}).read()), "llvm"), tvm.cpu())
results = machine["main"](*map(tvm.runtime.tensor, np.load({f"{folder / name}.inputs.npz"!r}).values()))
np.savez({str(tmp_path / "out.npz")!r}, *(item.numpy() for item in results))
"""
    run_on("relax", "-c", WITHOUT_TORCH + script)
    assert_same(arrays(tmp_path / "out.npz"), folder / f"{name}.results.npz")

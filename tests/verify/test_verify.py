"""`Verify`, with faults planted in passes and in back ends."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
import tvm

import relayx
from relayx import dialects
from relayx.compat import tvm_api
from relayx.dialects import modules
from relayx.dialects.rewriting import Rewriter
from relayx.graph.edits import Edits
from relayx.verify.differences import Tolerance, difference, why_inconclusive, worst
from tests.support import ir
from tests.support.loading import imported
from tests.support.oracle import Onnx
from tests.support.processes import WITHOUT_TORCH

X = ir.random(2, 8)
passes, stock = relayx.transform, ir.ir.transform
Sequential = tvm.transform.Sequential


def chain(n, x):
    x = n.add(n.sigmoid(n.negative(x, layer="flip"), layer="gate"), ir.const(ir.random(8)), layer="shift")
    return n.exp(x, layer="last")


def model():
    return ir.module(chain, x=(2, 8))


def gate():
    return ir.module(lambda n, x: n.sigmoid(n.negative(x), layer="gate"), x=(2, 8))


def named(name, run):
    return tvm.transform.module_pass(lambda mod, _: run(mod), opt_level=0, name=name)


def nudge(name="Nudge", by=0.01, in_place=False):
    """A pass that changes the vector which `shift` adds."""

    def run(mod):
        dialect = dialects.of(mod)
        graph = dialect.read(mod["main"])
        edits = {n: ir.const(n.value + np.float32(by)) for n in graph.nodes if n.is_constant and n.shape == (8,)}
        main = Rewriter(dialect.builder(), Edits(replaced=edits)).function(mod["main"], graph)
        if not in_place:
            return modules.updated(mod, {"main": main})
        mod["main"] = main
        return mod

    return named(name, run)


def verified(pipeline, mod, *inputs, **options):
    verify = relayx.Verify(*inputs, **options)
    with tvm.transform.PassContext(opt_level=3, instruments=[verify]):
        pipeline(mod)
    return verify


def failure(*arguments, **options):
    with pytest.raises(relayx.Error) as caught:
        verified(*arguments, **options)
    return str(caught.value)


def statuses(verify):
    return {stage.name: stage.status for stage in verify.stages}


def test_a_planted_pass_is_named_with_its_layer_its_tolerance_and_a_reproducer(tmp_path):
    path = tmp_path / "fault.py"
    pipeline = Sequential([passes.Simplify(), Sequential([nudge(), passes.Partition("cpu")]), nudge("Later")])
    message = failure(pipeline, model(), {"x": X}, reproducer=path)
    assert (
        message.startswith("the pass 'Nudge' changed the result") and "first layer that differs is 'shift'" in message
    )
    needed = float(re.search(r"tolerance=(\S+) would have passed", message)[1])
    assert needed == 0.011  # exp(0.01) - 1, rounded up
    assert statuses(verified(nudge(), model(), X, tolerance=needed)) == {"Nudge": "passed"}

    blocked = f"import runpy, sys; sys.modules['relayx'] = None; runpy.run_path({str(path)!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH + blocked], capture_output=True, text=True)
    assert done.returncode == 1 and "They differ" in done.stdout, done.stderr
    script = imported(path)
    assert ir.op_calls(script.module("before")["main"]) == ["sigmoid", "add"]
    assert not script.check(nudge()) and script.check(nudge(by=0))


def test_the_layer_is_found_past_a_folded_scale_and_without_its_name():
    def build(wrong):
        def body(n, x):
            weights, scale = ir.random(8, 8), np.float32(3)
            if wrong:
                x = n.relu(n.matmul(x, ir.const(weights * scale)))
                return n.exp(n.negative(n.sigmoid(x)))
            x = n.multiply(n.relu(n.matmul(x, ir.const(weights), layer="dense"), layer="act"), ir.const(scale))
            return n.exp(n.sin(n.sigmoid(x, layer="gate"), layer="<size>"), layer="last")

        return ir.module(body, x=(2, 8))

    assert "differs is '<size>'" in failure(named("Swap", lambda _: build(True)), build(False))


def test_a_pass_is_caught_in_place_on_lowered_layers_and_after_one_that_raised():
    def pipeline(mod):
        with pytest.raises(Exception, match="division"):
            named("Broken", lambda _: 1 / 0)(ir.module(lambda n, x: n.exp(x), x=(2, 8)))
        nudge(in_place=True)((stock.FuseOps(2) if ir.RELAY else stock.LegalizeOps())(mod))

    message = failure(pipeline, model(), [X])
    assert "the pass 'Nudge' changed" in message and "differs is 'shift'" in message


def test_small_changes_that_add_up_are_caught():
    mod = ir.module(lambda n, x: n.add(x, ir.const(np.zeros(8, "float32"))), x=(2, 8))
    assert "Sequential" in failure(Sequential([nudge(by=7e-5), nudge(by=7e-5)]), mod, X)


def test_stock_passes_and_relayxs_pass():
    g = Onnx()
    mod = relayx.load(g.model(g.Relu(g.Mul(g.Conv(g.input(1, 3, 6, 6), g.random(4, 3, 3, 3)), 2.0))))
    if ir.RELAY:
        theirs = [stock.ConvertLayout({"nn.conv2d": ["NHWC", "default"]}), stock.FuseOps()]
    else:
        theirs = [stock.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]}), stock.LegalizeOps()]
        theirs += [stock.AnnotateTIROpPattern(), stock.FuseOps()]
    ours = [passes.Simplify(), passes.Partition("cpu"), passes.ExtractFunctions(), passes.Dispatch()]
    verify = verified(lambda mod: [Sequential(theirs)(mod), Sequential(ours)(mod)], mod, g.feed)
    found = statuses(verify)
    assert {found[item.info.name] for item in (*theirs, *ours)} == {"passed"} and not verify.unchecked
    assert "passed     Dispatch" in str(verify)


def test_the_passes_inside_a_build_are_checked_or_said_not_to_be():
    mod = ir.module(lambda n, x: n.exp(n.negative(x)), x=(2, 8))
    with pytest.warns(UserWarning, match="unchecked"):
        verify = verified(lambda mod: ir.assert_close(ir.run_stock(mod, X), np.exp(-X)), mod, X)
    assert ("FuseOps" if ir.RELAY else "LegalizeOps", "passed") in {
        (stage.name, stage.status) for stage in verify.stages
    }
    assert all("cannot be run" in stage.detail for stage in verify.unchecked)


def test_a_stage_that_cannot_run_is_unchecked_and_shares_the_blame_for_the_next():
    def needs_more(mod):
        return ir.module(lambda n, x, y: n.add(x, y), x=(2, 8), y=(2, 8))

    mod = ir.module(lambda n, x: n.exp(x), x=(2, 8))
    with pytest.warns(UserWarning, match="left Widen unchecked.*'y'"):
        assert statuses(verified(named("Widen", needs_more), mod, X)) == {"Widen": "unchecked"}
    with pytest.warns(UserWarning, match="nothing but NaN"):
        assert verified(named("Log", lambda _: ir.module(lambda n, x: n.log(x), x=(2, 8))), mod, X * np.nan).unchecked
    wrong = named("Narrow", lambda _: ir.module(lambda n, x: n.abs(x), x=(2, 8)))
    assert "one of the passes 'Widen', 'Narrow'" in failure(Sequential([named("Widen", needs_more), wrong]), mod, X)
    idle = named("Copy", lambda mod: tvm.ir.load_json(tvm_api.to_json(mod)))
    assert "'Widen', 'Narrow'" in failure(lambda mod: wrong(idle(named("Widen", needs_more)(mod))), mod, X)


def test_each_model_gets_examples_of_its_own():
    other = ir.module(lambda n, y: n.add(y, ir.const(ir.random(8))), y=(3, 8))
    message = failure(lambda mod: [passes.Partition("cpu")(mod), nudge()(other)], gate())
    assert message.startswith("the pass 'Nudge' changed")


def test_a_pass_that_binds_a_parameter_is_right_for_that_value_only():
    mod = ir.module(lambda n, x, w: n.add(x, w), x=(2, 8), w=(2, 8))
    bind = named("Bind", lambda _: ir.module(lambda n, x: n.add(x, ir.const(X)), x=(2, 8)))
    assert "give Verify the same ones" in failure(bind, mod)


def test_outputs_that_agree_with_any_fault_check_nothing():
    nan, inf, one = np.float32([[np.nan], [np.inf], [1]])
    assert "NaN in output 1" in why_inconclusive([one, nan]) and "infinities" in why_inconclusive([inf])
    assert not any(map(why_inconclusive, ([one, inf], [np.append(one, nan)], [one[:0]], [np.array(True)])))
    assert not difference(np.array(True), np.array(False), Tolerance(units=1)).passes


def test_a_planted_back_end_is_named_with_its_region(tmp_path):
    backend = relayx.Backend("npu", ops=["sigmoid"], codegen=lambda region: np.tanh)
    pipeline = Sequential([passes.Partition([backend]), passes.Dispatch()])
    message = failure(pipeline, gate(), X, reproducer=tmp_path / "fault.py")
    assert all(word in message for word in ("'Dispatch'", "back end 'npu'", "'sigmoid_0'", "layer 'gate'"))
    script = imported(tmp_path / "fault.py")
    assert not script.check() and not script.check(compile_with=lambda mod: relayx.compile(mod, backends=[backend]))
    assert script.check(compile_with=relayx.compile)


def test_a_back_end_that_only_dispatch_knows_is_named_too():
    wrong = relayx.Backend("npu", ops=["sigmoid"], codegen=lambda region: np.tanh)
    mod = ir.partitioned(gate(), relayx.Backend("npu", ops=["sigmoid"]))
    message = failure(passes.Dispatch(backends=[wrong]), mod, X)
    assert "first region that differs is 'sigmoid_0' of the back end 'npu' (sigmoid; layer 'gate')" in message


def test_bad_arguments(tmp_path):
    assert "has shape (8, 2)" in failure(nudge(), model(), X.T)
    assert "no array was given for 'x'" in failure(nudge(), model(), {"y": X})
    for options in ({"tolerance": -1}, {"tolerance": math.nan}, {"units": 0.5}, {"reproducer": tmp_path}):
        with pytest.raises(relayx.Error):
            relayx.Verify(X, **options)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], 0),
        ([np.nan, 1], [2, 1], math.inf),
        ([2, 1], [np.nan, 1], math.inf),
        ([-np.inf, 1], [np.inf, 1], math.inf),
        ([-1e30, 1.5], [-1e30, 1], 0.5),
        ([-9999, 1.5], [-9999, 1], 0.5),
        ([0.25, 0], [0, 0], 0.25),
        ([[1, 1]], [1, 1], math.inf),
        ([], [], 0),
        (np.float64([1]), [1], math.inf),
        (np.int64([2**62 + 1]), np.int64([2**62]), 1),
        (np.int8([127]), np.int8([-128]), 255),
        (np.array(True), np.array(False), math.inf),
    ],
)
def test_differences(actual, expected, error):
    actual, expected = (np.float32(item) if isinstance(item, list) else item for item in (actual, expected))
    found = difference(actual, expected, Tolerance())
    assert (found.error, found.passes) == (error, error == 0)
    assert not worst([actual], [expected, expected], Tolerance()).passes

import re
import subprocess
import sys

import numpy as np
import pytest
import tvm

import relayx
from relayx.compat import tvm_api
from tests.support.ir import (
    RELAY,
    assert_close,
    const,
    function,
    global_names,
    global_var,
    inner_functions,
    ir,
    is_op,
    module,
    op_calls,
    partitioned,
    random,
    relay_only,
    returning,
    run_stock,
    well_formed,
    wildcard,
)
from tests.support.processes import WITHOUT_TORCH

X, Y = random(4), random(4, seed=1)


def assert_all_lifted(mod):
    assert [item for function in mod.functions.values() for item in inner_functions(function)] == []


@relay_only
def test_the_result_of_pattern_partition_needs_no_types(capfd):
    x1, y1, weight = (ir.var(name, shape=(1, 1)) for name in ("x1", "y1", "weight"))
    pattern = is_op("nn.relu")(is_op("nn.conv2d")(wildcard(), wildcard()))
    mod = relayx.extract(pattern.partition(ir.nn.relu(ir.nn.conv2d(x1 + y1, weight))))
    assert global_names(mod) == ["conv2d_relu_0", "main"]
    assert mod["main"].body.op.name_hint == "conv2d_relu_0"
    assert [param.name_hint for param in mod["main"].params] == ["x1", "y1", "weight"]
    assert mod["conv2d_relu_0"].attrs["PartitionedFromPattern"] == "nn.conv2d_nn.relu_"
    [region] = relayx.regions(mod)
    assert (region.name, region.backend, region.ops) == ("conv2d_relu_0", None, ["nn.conv2d", "nn.relu"])
    assert op_calls(relayx.isolate(mod, "conv2d_relu_0")["main"]) == ["nn.conv2d", "nn.relu"]
    assert capfd.readouterr() == ("", "")


def test_functions_are_found_in_arguments_in_branches_and_behind_others():
    def build(net, flag, x):
        def outer(a):
            return net.call(net.closure(net.sin, (4,)), net.abs(a))

        first = net.call(net.closure(outer, (4,)), net.call(net.closure(net.relu, (4,)), x))
        return net.branch(flag, lambda: net.call(net.closure(net.exp, (4,)), first), lambda: first)

    mod = well_formed(relayx.extract(module(build, dataflow=False, flag=((), "bool"), x=(4,))))
    assert_all_lifted(mod)
    assert [region.name for region in relayx.regions(mod)] == ["relu_0", "abs_sin_0", "sin_0", "exp_0"]
    assert_close(run_stock(mod, np.bool_(True), X), np.exp(np.sin(np.maximum(X, 0))))


def test_captured_values_become_parameters_and_are_not_recomputed():
    def build(net, x, y):
        shared = net.exp(x)
        inner = net.closure(lambda a: net.multiply(a, y), (4,))
        outer = net.closure(lambda a: net.add(net.call(inner, a), shared), (4,))
        return net.subtract(net.call(outer, x), shared)

    mod = well_formed(relayx.extract(module(build, dataflow=False, x=(4,), y=(4,))))
    assert_all_lifted(mod)
    assert sorted(name for item in mod.functions.values() for name in op_calls(item)) == [
        "add",
        "exp",
        "multiply",
        "subtract",
    ]
    assert sorted(len(region.function.params) for region in relayx.regions(mod)) == [2, 3]
    assert_close(run_stock(mod, X, Y), X * Y)


def test_attributes_and_spans_survive():
    def build(net, x):
        return net.sin(net.call(net.closure(lambda a: net.relu(a, layer="inner"), (4,), Note="kept"), x), layer="outer")

    mod = relayx.extract(module(build, x=(4,)))
    assert mod["relu_0"].attrs["Note"] == "kept"
    for name, layer in (("relu_0", "inner"), ("main", "outer")):
        assert [node.source for node in relayx.dialects.of(mod).read(mod[name]).calls()] == [layer]


def twins(net, x):
    return net.call(net.closure(net.relu, (4,)), net.sin(net.call(net.closure(net.relu, (4,)), x)))


def test_names_are_unique_and_avoid_those_in_the_module():
    taken = global_var("relu_0", [[(4,)]], (4,))
    mod = module(twins, others={taken: returning(function(lambda net, a: net.cos(a), a=(4,)), (4,))}, x=(4,))
    result = relayx.extract(mod)
    assert global_names(result) == ["main", "relu_0", "relu_1", "relu_2"]
    assert op_calls(result["relu_0"]) == ["cos"]


@pytest.mark.parametrize("ops", [[], ["3d.pool"], ["a b;c"], ["nn.\u00e9"], [f"op{i}" for i in range(50)]])
def test_names_are_short_c_symbols(ops):
    assert re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{1,40}", relayx.partition.naming.Names([]).fresh(ops))


def test_names_are_the_same_in_every_process():
    script = WITHOUT_TORCH + (
        "import tests.support.random_partitions as t, relayx;"
        "print([(r.name, r.ops) for r in relayx.regions(t.random_case(5)[2])])"
    )
    outputs = {subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout for _ in "ab"}
    assert len(outputs) == 1


def test_a_second_run_changes_nothing():
    once = relayx.extract(module(twins, x=(4,)))
    assert tvm_api.structural_equal(relayx.extract(once), once)


def test_equal_functions_are_shared_on_request():
    mod = well_formed(relayx.extract(module(twins, x=(4,)), share=True))
    assert global_names(mod) == ["main", "relu_0"]
    expected = np.maximum(np.sin(np.maximum(X, 0)), 0)
    assert_close(run_stock(mod, X), expected)
    for executor in ("vm", "graph"):
        assert_close(run_stock(relayx.transform.Dispatch()(mod), X, executor=executor), expected)
    model = relayx.compile(mod)
    assert_close(model(X), expected)


def test_a_long_chain_does_not_overflow_the_stack():
    def build(net, x):
        for i in range(3000):
            x = net.call(net.closure(net.relu, (4,)), x) if i % 3 == 0 else net.sin(x)
        return x

    assert len(relayx.regions(relayx.extract(module(build, x=(4,))))) == 1000


@relay_only
@pytest.mark.parametrize("kind", ["function", "branch", "let"])
def test_deep_nesting_does_not_overflow_the_stack(kind):
    flag, x = ir.var("flag", shape=(), dtype="bool"), ir.var("x", shape=(4,))
    expr = ir.Function([], ir.nn.relu(x))()
    for _ in range(1200):
        wrap = {
            "function": lambda e: ir.Function([], e)(),
            "branch": lambda e: ir.If(flag, e, x),
            "let": lambda e: ir.Let(ir.var("v"), ir.sin(x), e),
        }
        expr = wrap[kind](expr)
    assert len(relayx.regions(relayx.extract(expr))) == (1201 if kind == "function" else 1)


def test_the_functions_of_stock_passes_are_regions():
    weight = random(4, 4, 3, 3)
    mod = module(lambda net, x: net.softmax(net.relu(net.conv2d(x, const(weight))), axis=1), x=(1, 4, 6, 6))
    table = [("conv_relu", is_op("nn.relu")(is_op("nn.conv2d")(wildcard(), wildcard())))]
    merged = ir.transform.MergeComposite(table)(mod) if RELAY else ir.transform.FuseOpsByPattern(table)(mod)
    x = random(1, 4, 6, 6)
    expected = run_stock(mod, x)
    for source in [merged, *([ir.transform.FuseOps(2)(mod)] if RELAY else [])]:
        result = relayx.extract(source)
        assert_all_lifted(result)
        assert relayx.regions(result)[0].ops == ["nn.conv2d", "nn.relu"]
        assert_close(run_stock(result, x), expected)
        assert_close(run_stock(relayx.extract(source, executor="graph"), x, executor="graph"), expected)
        dispatched = relayx.transform.Dispatch()(result)
        assert relayx.regions(dispatched)[0].backend == "cpu"
        assert_close(run_stock(dispatched, x, executor="graph"), expected)


def test_composites_stay_inside_their_region():
    pattern = relayx.Pattern("add_relu", is_op("nn.relu")(is_op("add")(wildcard(), wildcard())))
    backend = relayx.Backend("npu", patterns=[pattern], ops=["sin"])
    source = module(lambda net, x: net.sin(net.relu(net.add(x, const(Y)))), x=(4,))
    for executor in ("vm", "graph"):
        mod = partitioned(source, backend, executor=executor)
        assert global_names(mod) == ["add_relu_sin_0", "main"]
        [composite] = inner_functions(relayx.regions(mod)[0].function)
        assert (composite.attrs["Composite"], len(composite.params)) == ("npu.add_relu", 2)
        assert op_calls(composite) == ["add", "nn.relu"]
        assert_close(run_stock(mod, X, executor=executor), np.sin(np.maximum(X + Y, 0)))


def test_isolate_carries_what_is_reachable_and_nothing_else():
    used, unused = (global_var(name, [[(4,)]], (4,)) for name in ("used", "unused"))
    others = {name: returning(function(lambda net, a: net.cos(a), a=(4,)), (4,)) for name in (used, unused)}

    def build(net, x):
        outer = const(Y)

        def choose(a):
            positive = net.greater(net.sum(a), const(0.0))
            return net.branch(positive, lambda: net.add(a, outer), lambda: net.call(used, a))

        return net.call(unused, net.multiply(net.call(net.closure(choose, (4,)), x), outer))

    mod = relayx.extract(module(build, dataflow=False, others=others, x=(4,)))
    alone = well_formed(relayx.isolate(mod, relayx.regions(mod)[0].name))
    assert global_names(alone) == ["main", "used"]
    assert_close(run_stock(alone, abs(X)), abs(X) + Y)
    assert_close(relayx.compile(alone)(-abs(X)), np.cos(X))


def test_bad_arguments_name_the_remedy():
    mod = relayx.extract(module(twins, x=(4,)))
    with pytest.raises(relayx.Error, match=r"no function named 'relu0'.*relu_0"):
        relayx.isolate(mod, "relu0")
    with pytest.raises(relayx.Error, match="before Dispatch"):
        relayx.isolate(relayx.transform.Dispatch()(mod), "relu_0")
    with pytest.raises(relayx.Error, match="takes an IRModule"):
        relayx.regions(mod["main"])
    with pytest.raises(relayx.Error, match="not str"):
        relayx.extract("model.onnx")
    with pytest.raises(relayx.Error, match="'vm' or 'graph'"):
        relayx.transform.ExtractFunctions(executor="aot")
    assert relayx.regions(tvm.IRModule()) == []

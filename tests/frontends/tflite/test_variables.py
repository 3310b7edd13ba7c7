"""TFLite's variables in a session, against an interpreter that is invoked again and again."""

from functools import partial

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import relayx
from tests.support.ir import assert_close
from tests.support.tflite_files import TFLite, integer_lstm


def resource_variables(g):
    """A streaming window, a scale that is never assigned, and a variable that is only scratch."""

    def handle(graph, name):
        return graph.VAR_HANDLE(like=graph.constant([0]), dtype="resource", sharedName=name)

    def assign(graph, name, value):
        graph.ASSIGN_VARIABLE(handle(graph, name), value)
        graph.main.operators[-1].outputs = []

    def read(name):
        return g.READ_VARIABLE(handle(g, name), dtype="float32")

    x, init = g.input((1, 3)), g.subgraph()
    assign(init, "window", g.random((2, 3), "float32"))
    assign(init, "scale", g.random((3,), "float32"))
    g.CALL_ONCE(like=x, initSubgraphIndex=init.index)
    g.main.operators[-1].outputs = []
    assign(g, "scratch", g.MUL(x, read("scale")))
    frames = g.CONCATENATION(read("window"), read("scratch"), axis=0)
    assign(g, "window", g.SLICE(frames, [1, 0], [2, 3]))
    return g.TANH(frames)


def lstm(g):
    x, states = g.input((2, 2, 3)), [g.tensor(name, (2, 5), "float32") for name in "hc"]
    for state in states:
        g.main.tensors[state].isVariable = True
    outer, inner, biases = ([g.random(shape, "float32") for _ in range(4)] for shape in [(5, 3), (5, 5), 5])
    operands = x, *outer, *inner, *[None] * 3, *biases, None, None, *states
    return g.UNIDIRECTIONAL_SEQUENCE_LSTM(*operands, fusedActivationFunction=4)


def written(build, folder):
    g = TFLite()
    g.main.outputs = [build(g)]
    (path := folder / "model.tflite").write_bytes(g.content())
    return g, path


@pytest.mark.parametrize(("build", "count"), [(resource_variables, 3), (lstm, 3), (partial(integer_lstm, size=5), 4)])
def test_a_session_equals_an_interpreter(tmp_path, build, count):
    g, path = written(build, tmp_path)
    model = relayx.compile(path, state="auto")
    assert len(model.inputs) == count
    session = model.session()
    for _ in range(2):
        interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        interpreter.allocate_tensors()
        for _ in range(4):
            [x] = g.feed()
            interpreter.set_tensor(g.main.inputs[0], x)
            interpreter.invoke()
            assert_close(session(x), np.array(interpreter.get_tensor(g.main.outputs[0])))
        session.reset()


def test_a_variable_needs_a_session(tmp_path):
    with pytest.raises(relayx.Error, match=r"'window' is a state .* state=\"auto\""):
        relayx.load(written(resource_variables, tmp_path)[1])

import json
import os
import re
import tempfile
import threading
import zipfile

import numpy as np
import pytest

import relayx
from benchmarks import networks
from relayx.compat import tvm_api
from relayx.target import cpu_features, targets
from tests.support import arm
from tests.support.ir import RELAY, assert_close, module, random, relay_only
from tests.support.oracle import Onnx, reference
from tests.support.processes import WITHOUT_TORCH, python

G = Onnx()
PRODUCT = G.MatMul(G.input(64, 300), G.random(300, 300))
SOURCE = G.model(G.Atan(G.Add(PRODUCT, G.input(300))), G.Relu(PRODUCT))
X, B = G.feed.values()
EXPECTED = reference(SOURCE, G.feed)


@pytest.fixture(scope="module")
def model():
    return relayx.compile(SOURCE)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "a model; $(x).rx"
    model.save(path)
    return path


@pytest.mark.parametrize(
    "network",
    [
        lambda: networks.resnet([1, 1, 1, 1], bottleneck=True),
        lambda: networks.bert(2, 96, length=33),
        networks.mobilenet_v2,
    ],
    ids=["resnet", "bert", "mobilenet"],
)
def test_a_whole_network_is_one_region_and_agrees_with_onnx_runtime(network):
    source, feed = network()
    compiled = relayx.compile(source)
    assert [region.backend for region in relayx.regions(compiled.module)] == ["cpu"]
    assert relayx.refusals(compiled.module) == []
    assert_close(compiled(**feed), reference(source, feed), 2e-5)


def test_inputs_go_by_position_or_name_in_any_memory_layout(model):
    class Foreign:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    strided = np.repeat(B, 2)[::2]
    for result in (
        model(X, B),
        model(x1=B.tolist(), x0=X),
        model(np.asfortranarray(X), x1=strided),
        model(Foreign(), B),
    ):
        assert_close(result, EXPECTED, 1e-4)
    assert [(spec.name, spec.shape, spec.dtype) for spec in model.inputs] == [
        ("x0", (64, 300), "float32"),
        ("x1", (300,), "float32"),
    ]


def test_scalars_go_in_and_come_out():
    assert_close(relayx.compile(module(lambda net, a: net.exp(a), a=()))(0.0), np.float32(1))


def test_a_later_call_leaves_earlier_results_alone(model):
    first = model(X, B)
    model(-X, B)
    assert_close(first, EXPECTED, 1e-4)


def test_several_threads_may_call_at_once(model):
    results = {}

    def work(scale):
        results[scale] = [model(X * scale, B)[1] for _ in range(20)]

    workers = [threading.Thread(target=work, args=(scale,)) for scale in (1, 2, 4, 8)]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
    for scale in (1, 2, 4, 8):
        assert_close(results[scale], [EXPECTED[1] * scale] * 20)


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ([X], {}, "no array was given for 'x1'"),
        ([X, B, B], {}, "3 arrays were given"),
        ([X], {"bias": B}, "no input named 'bias'.*'x0', 'x1'"),
        ([X, B], {"x0": X}, "given twice"),
        ([X[:2], B], {}, r"'x0' has shape \(2, 300\), but the model takes \(64, 300\)"),
        ([X.astype("float64"), B], {}, r"dtype float64.*\.astype\('float32'\)"),
        ([X, "text"], {}, "'x1' has dtype"),
    ],
)
def test_bad_inputs_name_the_cause(model, arrays, named, message):
    with pytest.raises(relayx.Error, match=message):
        model(*arrays, **named)


def test_source_is_vector_code(model, saved):
    name = relayx.regions(model.module)[0].name
    assert "x float> @llvm.fmuladd" in model.source(name)
    assert relayx.Model.load(saved).source(name) == model.source(name)
    with pytest.raises(relayx.Error, match=name):
        model.source("nothing")


def test_repeated_layers_share_their_code_but_not_their_weights():
    g = Onnx()
    x = g.dynamic("n", 8)
    for scale in (2.0, 2.0, 3.0):
        x = g.CumSum(g.Mul(g.Tanh(g.MatMul(x, g.random(8, 8))), scale), np.array(0))
    source, feed = g.model(x), g.feed_for(n=5)
    model = relayx.compile(source)
    assert_close(model(**feed), reference(source, feed))
    sources = [model.source(region.name) for region in relayx.regions(model.module)]
    assert (len(sources), len(set(sources))) == (3, 2)


def test_a_loaded_model_can_be_saved_again(saved, tmp_path):
    relayx.Model.load(saved).save(tmp_path / "again")
    assert_close(relayx.Model.load(tmp_path / "again")(X, B), EXPECTED, 1e-4)


def copy_with(edit, source, destination):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(edit(json.loads(data))) if name == "relayx.json" else data)


def test_a_back_ends_runtime_is_called_before_its_code_is_built_or_loaded(tmp_path):
    g, calls = Onnx(), []
    codegen = relayx.cpu_backend().codegen
    backend = relayx.Backend("with_runtime", ops=["nn.relu"], codegen=codegen, runtime=lambda: calls.append(1))
    relayx.compile(g.model(g.Relu(g.input(2))), backends=[backend]).save(tmp_path / "model")
    assert len(calls) == 1
    assert relayx.Model.load(tmp_path / "model")([-1.0, 2.0]).tolist() == [0, 2]
    assert len(calls) == 2
    copy_with(lambda manifest: manifest | {"runtimes": ["absent"]}, tmp_path / "model", tmp_path / "other")
    with pytest.raises(relayx.Error, match="no back end named 'absent'"):
        relayx.Model.load(tmp_path / "other")


def test_the_format_is_version_3(saved):
    with zipfile.ZipFile(saved) as archive:
        assert archive.namelist() == ["relayx.json", "sources.json", "model.so", "pool.so", "weights/0"]
        manifest = json.loads(archive.read("relayx.json"))
    assert manifest["format_version"] == 3
    assert manifest["inputs"][1] == {"name": "x1", "shape": [300], "dtype": "float32"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"generation": "relax" if RELAY else "relay", "program": None}, r"load it where relayx\[rela"),
        ({"format_version": 99}, "upgrade relayx"),
        ({"cpu_features": ["avx", "xop", "sve2"]}, r"CPU features that this machine lacks \(.*xop"),
        ({"architecture": "riscv64"}, "compiled for riscv64"),
        ({"inputs": 3}, "damaged"),
    ],
)
def test_a_model_from_elsewhere_is_refused(saved, tmp_path, change, message):
    copy_with(lambda manifest: manifest | change, saved, tmp_path / "other")
    with pytest.raises(relayx.Error, match=message):
        relayx.Model.load(tmp_path / "other")


def test_native_code_loads_on_either_generation_and_however_it_is_zipped(saved, tmp_path):
    copy_with(lambda manifest: manifest | {"generation": "relax" if RELAY else "relay"}, saved, tmp_path / "other")
    assert_close(relayx.Model.load(tmp_path / "other")(X, B), EXPECTED, 1e-4)


def test_code_for_another_cpu_is_saved_but_not_run(tmp_path):
    lacking = "avx512f" not in cpu_features.features()
    if cpu_features.architecture() != "x86_64":
        pytest.skip("names x86 CPUs")
    foreign = relayx.compile(SOURCE, target=f"llvm -mcpu={'skylake-avx512' if lacking else 'bdver2'}")
    foreign.save(tmp_path / "foreign")
    for attempt in (lambda: foreign(X, B), lambda: relayx.Model.load(tmp_path / "foreign")):
        with pytest.raises(relayx.Error, match="CPU features that this machine lacks"):
            attempt()
    assert_close(relayx.compile(SOURCE, target="llvm -mcpu=x86-64")(X, B), EXPECTED, 1e-4)


@pytest.mark.skipif(cpu_features.architecture() != "x86_64", reason="names x86 CPUs")
def test_every_feature_of_the_target_is_recorded_and_checked(tmp_path, monkeypatch):
    g = Onnx()
    relayx.compile(g.model(g.Relu(g.input(2))), target="llvm -mcpu=diamondrapids").save(tmp_path / "later")
    with zipfile.ZipFile(tmp_path / "later") as archive:
        assert {"egpr", "avx10.2", "amx-tile", "sha512"} <= set(json.loads(archive.read("relayx.json"))["cpu_features"])
    older = targets.features("llvm -mcpu=sapphirerapids")
    monkeypatch.setattr(cpu_features, "features", lambda: older)
    monkeypatch.setattr(cpu_features, "_modelled", lambda: older)
    with pytest.raises(relayx.Error, match=r"this machine lacks \(.*avx10\.2.*egpr"):
        relayx.Model.load(tmp_path / "later")


@pytest.mark.skipif(cpu_features.architecture() != "x86_64", reason="needs a linker that is not for Arm")
def test_saving_for_another_architecture_names_cc(tmp_path, monkeypatch):
    g = Onnx()
    monkeypatch.delenv("CC", raising=False)
    model = relayx.compile(g.model(g.Relu(g.input(2))), target="llvm -mtriple=aarch64-linux-gnu")
    with pytest.raises(relayx.Error, match=r"^the model is compiled for aarch64, .* links for x86_64; .*\$CC[^:]*$"):
        model.save(tmp_path / "arm")


@arm.needs_emulator
@pytest.mark.skipif(cpu_features.architecture() != "x86_64", reason="needs a compiler that is not for Arm")
def test_a_back_ends_c_is_compiled_for_another_architecture_by_cc(tmp_path, monkeypatch):
    g = Onnx()
    backend = relayx.Backend("in_c", ops=["nn.relu"], codegen=lambda region: f"void {region.name}() {{}}")
    source, options = g.model(g.Relu(g.input(2))), {"backends": [backend], "target": "llvm -mtriple=aarch64-linux-gnu"}
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(relayx.Error, match=r"name one for aarch64 in \$CC"):
        relayx.compile(source, **options)
    monkeypatch.setenv("CC", arm.COMPILER)
    relayx.compile(source, **options).save(tmp_path / "arm")
    with zipfile.ZipFile(tmp_path / "arm") as archive:
        assert archive.read("model.so")[18] == 183, "ELF's number for AArch64"


def test_no_room_for_temporary_files_is_an_error(tmp_path):
    """A limit on the size of files fails writes as a full disk does, and it stops each step in turn as it grows."""
    script = """import resource, sys, relayx
from tests.support.oracle import Onnx
g, path = Onnx(), sys.argv[1]
source = g.model(g.Relu(g.input(2)))
in_c = relayx.Backend("in_c", ops=["nn.relu"], codegen=lambda region: f"void {region.name}() {{}}")
relayx.compile(source).save(path)
model = relayx.compile(source)
steps = [(lambda: model.save(path), 2**n) for n in (0, 10, 13)]
steps += [(lambda: relayx.Model.load(path), 99), (lambda: relayx.compile(source, backends=[in_c]), 1)]
steps += [(lambda: relayx.compile(source, backends=[in_c]), 99), (lambda: model.save(path), 2**24)]
for step, limit in steps:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    try:
        print(step())
    except relayx.Error as error:
        print(error)
print(relayx.Model.load(path)([-1.0, 2.0]))"""
    *failures, saved, last = python(WITHOUT_TORCH + script, tmp_path / "model", TMPDIR=str(tmp_path)).splitlines()
    assert len(failures) == 6 and all(re.search("temporary f.*(TMPDIR|ulimit -f)", line) for line in failures), failures
    assert (saved, last) == ("None", "[0. 2.]")
    assert not list(tmp_path.glob("*relayx-*"))


def test_llvm_never_writes_to_the_temporary_folder(tmp_path, monkeypatch):
    """Every write to /dev/full fails as on a full disk."""
    model = relayx.compile(SOURCE)

    class Full(tempfile.TemporaryDirectory):
        def __enter__(self):
            for name in ("lib0.o", "lib1.o", "devc.o"):
                os.symlink("/dev/full", os.path.join(self.name, name))
            return self.name

    monkeypatch.setattr(tempfile, "TemporaryDirectory", Full)
    with pytest.raises(relayx.Error, match=r"temporary folder \(No space left on device\).*TMPDIR"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_bools_cross_dlpack():
    g = Onnx()
    x = g.input(value=np.array([True, False, False]))
    model = relayx.compile(g.model(g.Not(x)), backends=[])
    result = model.on_device(tvm_api.tensor(g.feed[x]))
    assert np.from_dlpack(result).tolist() == [False, True, True]
    assert model(result).tolist() == [True, False, False]


def test_damage_anywhere_is_noticed(saved, tmp_path):
    data = saved.read_bytes()
    with zipfile.ZipFile(saved) as archive:
        middles = [item.header_offset + item.compress_size // 2 + 60 for item in archive.infolist()]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in middles]
    for damaged in [b"", data[:100], data[:-30], SOURCE.SerializeToString(), *flipped]:
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(relayx.Error, match=r"damaged.*compile the model again"):
            relayx.Model.load(tmp_path / "damaged")
    with pytest.raises(relayx.Error, match="No such file"):
        relayx.Model.load(tmp_path / "missing")


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    model = relayx.compile(SOURCE)
    (tmp_path / "old").write_text("precious")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(relayx.Error, match="needs a C compiler and linker"):
        model.save(tmp_path / "old")
    monkeypatch.delenv("CC")
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
    with pytest.raises(relayx.Error, match="No space left"):
        model.save(tmp_path / "old")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old", "precious")]
    for path, message in ((tmp_path, "is a folder"), (tmp_path / "no/where", "folder does not exist")):
        with pytest.raises(relayx.Error, match=message):
            model.save(path)


def test_a_dynamic_model_runs_at_any_length():
    g = Onnx()
    ids = g.input(value=np.array([[1, 2, 3]]))
    length = g.Slice(g.Shape(ids), np.array([1]), np.array([2]))
    positions = g.Slice(g.random(8, 4), np.array([0]), length, np.array([0]))
    source = g.model(g.Softmax(g.Add(g.Gather(g.random(9, 4), ids), positions)))
    source.graph.ClearField("value_info")
    for value in (source.graph.input[0], source.graph.output[0]):
        value.type.tensor_type.ClearField("shape")
    source.graph.input[0].type.tensor_type.shape.dim.add(dim_value=1)
    source.graph.input[0].type.tensor_type.shape.dim.add(dim_param="length")
    model = relayx.compile(source)
    for tokens in (np.array([[4, 0]]), np.array([[8, 1, 1, 2, 5]])):
        assert_close(model(tokens), reference(source, {ids: tokens}))
    with pytest.raises(relayx.Error, match="these inputs: an index is out of range"):
        model(np.array([[9, 0]]))
    with pytest.raises(relayx.Error, match="failed on these inputs" if RELAY else "make them 8 and 9"):
        model(np.zeros((1, 9), "int64"))


def test_a_native_model_runs_on_the_callers_arrays():
    g = Onnx()
    x, y = g.input(300, 200), g.input(200)
    total = g.Add(g.Mul(y, g.random(200)), x)
    source = g.model(g.Exp(total), g.ReduceMax(total, np.array([0])), total)
    model = relayx.compile(source)
    assert model._manifest.program is not None
    expected = reference(source, g.feed)
    odd = np.frombuffer(bytearray(4 + g.feed[x].nbytes), "float32", offset=4).reshape(300, 200)
    odd[...] = g.feed[x]
    read_only = np.frombuffer(g.feed[y].tobytes(), "float32")
    first = model(odd, read_only)
    kept = first[0][5:], first[1], memoryview(first[2])
    del first
    for _ in range(4):
        model(odd * 0, read_only * 0)
    assert_close([np.asarray(item) for item in kept], [expected[0][5:], *expected[1:]])
    addresses = {model(**g.feed)[0].ctypes.data for _ in range(5)}
    assert len(addresses) == 1, "a result that was dropped gives its memory to the next"


def test_empty_tensors_are_left_to_tvm():
    assert relayx.compile(module(lambda net, a: net.exp(a), a=(0, 3)))(random(0, 3)).shape == (0, 3)


def test_importing_changes_nothing_in_tvm_but_one_missing_name():
    script = """import os, sys, tvm, tvm.%s as ir
spaces = tvm, ir, ir.transform, tvm.transform
state = lambda: {(m.__name__, k): id(v) for m in spaces for k, v in vars(m).items() if type(v) is not type(os)}
before, environment = state(), dict(os.environ)
import relayx
print(sorted(key for key, value in state().items() if before.get(key) != value), environment == dict(os.environ))"""
    assert (
        python(script % relayx.compat.tvm_api.GENERATION) == f"{[('tvm.relay.transform', 'Sequential')] * RELAY} True"
    )


@relay_only
@pytest.mark.parametrize("first", ["import relayx", "import relayx.patterns", "from relayx.backends import toolkit"])
def test_relay_is_extended_whenever_it_is_imported(first):
    script = f"""{first}
from tvm import relay
import tvm
print(relay.transform.Sequential is tvm.transform.Sequential, tvm.get_global_func("relay.ext.relayx") is not None)"""
    assert python(script) == "True True"


def test_without_tvm_the_error_names_the_extras():
    script = """import sys
sys.modules["tvm"] = None
import relayx
try:
    relayx.compile("model.onnx")
except relayx.Error as error:
    print(error)"""
    assert "TVM is not installed; install relayx[relax]" in python(script)


@pytest.mark.parametrize("path", [None, "a\0b", "a" * 300])
def test_an_impossible_path_is_an_error(model, path):
    for use in (model.save, relayx.Model.load):
        with pytest.raises(relayx.Error, match=r"not a path|too long"):
            use(path)

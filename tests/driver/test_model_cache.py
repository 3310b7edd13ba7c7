"""The cache of compiled models."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tvm

import relayx
from relayx.driver import linking, model_cache
from relayx.target import cpu_features
from relayx.target.cpu_features import request_tile_state
from tests.support.ir import assert_close
from tests.support.oracle import Onnx, reference
from tests.support.processes import WITHOUT_TORCH, python


def network(slope=0.1, seed=0, size=8, name="x0"):
    g = Onnx(seed)
    source = g.model(g.LeakyRelu(g.MatMul(g.input(2, size), g.random(size, size)), alpha=slope))
    source.graph.input[0].name = source.graph.node[0].input[0] = name
    return source, {name: g.feed["x0"]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("RELAYX_CACHE_MB")
    return tmp_path / "relayx" / "models"


@pytest.fixture
def builds(monkeypatch):
    found, link = [], linking.link
    monkeypatch.setattr(linking, "link", lambda *arguments: (found.append(1), link(*arguments))[1])
    return found


def check(source, feed, **options):
    model = relayx.compile(source, **options)
    assert_close(model(**feed), reference(source, feed))
    return model


def test_a_repeat_builds_nothing_and_is_a_whole_model(folder, builds, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_features, "request_tile_state", request_tile_state)  # The other process sees AMX too.
    source, feed = network()
    onnx.save(source, tmp_path / "model.onnx")
    python(WITHOUT_TORCH + "import relayx; relayx.compile(sys.argv[1])", tmp_path / "model.onnx")
    model = check(source, feed, threads=1)
    assert (builds, len(os.listdir(folder)), folder.stat().st_mode & 0o077) == ([], 1, 0)
    [region] = relayx.regions(model.module)
    assert "define" in model.source(region.name)
    model.save(tmp_path / "saved")
    assert_close(relayx.Model.load(tmp_path / "saved")(**feed), reference(source, feed))


def test_all_that_matters_is_in_the_key(folder, builds, monkeypatch):
    slope = float(np.nextafter(np.float32(0.1), np.float32(1)))
    variants = [(network(), {}), (network(slope), {}), (network(seed=1), {}), (network(name="y"), {})]
    variants += [(network(), {"backends": []}), (network(), {"target": "llvm -mcpu=generic"})]
    for _ in range(2):
        for arguments, options in variants:
            check(*arguments, **options)
        assert len(builds) == len(variants)
    monkeypatch.setattr(model_cache, "_compiler", lambda: ("another release",))
    check(*network())
    assert len(builds) == len(variants) + 1


def test_what_cannot_be_keyed_or_is_turned_off_is_not_cached(folder, monkeypatch):
    check(*network(), cache=False)
    check(*network(), backends=[relayx.cpu_backend(winograd=False)])
    with tvm.transform.PassContext(disabled_pass=["Simplify"]):
        check(*network())
    monkeypatch.setenv("RELAYX_CACHE_MB", "0")
    check(*network())
    assert not folder.exists()
    monkeypatch.setenv("RELAYX_CACHE_MB", "2G")
    with pytest.raises(relayx.Error, match="RELAYX_CACHE_MB is '2G'"):
        check(*network())


def test_damage_or_an_unusable_folder_costs_only_a_build(folder, builds, monkeypatch):
    check(*network())
    [entry] = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:5000])
    check(*network()), check(*network())
    assert len(builds) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    check(*network())


def test_the_entries_used_longest_ago_make_room_under_several_writers(folder, monkeypatch):
    monkeypatch.setenv("RELAYX_CACHE_MB", "1")
    contents = check(*network(size=288))._contents
    [first] = folder.iterdir()
    assert 1 / 3 < first.stat().st_size / 2**20 < 1 / 2
    model_cache.write(folder / "second.rx", contents)
    (folder / "left.tmp").touch()
    for age, path in enumerate([first, folder / "second.rx", folder / "left.tmp"]):
        os.utime(path, (age, age))
    check(*network(size=288))
    model_cache.write(folder / "third.rx", contents)
    assert set(os.listdir(folder)) == {first.name, "third.rx"}
    with ThreadPoolExecutor(4) as writers:
        list(writers.map(lambda n: model_cache.write(folder / f"{n % 3}.rx", contents), range(24)))
    assert 1 <= len([model_cache.read(path) for path in folder.iterdir()]) <= 2

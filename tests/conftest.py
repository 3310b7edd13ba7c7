import gc
import os
from dataclasses import replace

import pytest

from relayx.backends.cpu.machine import Machine
from relayx.target import cpu_features
from tests.support.oracle import MACHINES

# Idle threads would spin, and take the cores from the tests that run beside these.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Tests change how code is generated, in ways that the cache cannot see.
os.environ["RELAYX_CACHE_MB"] = "0"


def pytest_collection_finish():
    """Hides PyTorch, TVM and the tests from the garbage collector, which spent a twentieth of the time walking them."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def without_amx():
    """Gives the default target the same kernels and rounding on a CPU with AMX. `support.amx.with_tiles` undoes it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_features, "request_tile_state", lambda: False)
        yield


@pytest.fixture(params=range(len(MACHINES)), ids=[f"{machine.lanes}lanes" for machine in MACHINES])
def machine(request, monkeypatch):
    """Generate code as for each vector width in turn. The value is a number to vary seeds by."""
    monkeypatch.setattr(Machine, "of", lambda target: MACHINES[request.param])
    return request.param


@pytest.fixture
def calls_of(monkeypatch):
    """Generate code as for a second cache of this size, and list the calls of a kernel's method."""

    def watch(owner, name, l2):
        calls, method, machine_of = [], getattr(owner, name), Machine.of
        monkeypatch.setattr(Machine, "of", lambda target: replace(machine_of(target), l2=l2))
        monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(arguments), method(*arguments))[1])
        return calls

    return watch

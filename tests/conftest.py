import pytest
from oracle import MACHINES

from relayx.backends.cpu.machine import Machine


@pytest.fixture(params=range(len(MACHINES)), ids=[f"{machine.lanes}lanes" for machine in MACHINES])
def machine(request, monkeypatch):
    """Generate code as for each vector width in turn. The value is a number to vary seeds by."""
    monkeypatch.setattr(Machine, "of", lambda target: MACHINES[request.param])
    return request.param

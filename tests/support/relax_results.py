"""Loads what `relay_files` saved, and compares its results with Relay's. It needs Relax.

python -m tests.support.relax_results FOLDER NAME...
"""

import sys
from pathlib import Path

import numpy as np

import relayx
from tests.support.environments import flattened


def arrays(path):
    with np.load(path) as file:
        return list(file.values())


def assert_same(found, path):
    """Compares results with those in a file: integers exactly."""
    for index, (ours, theirs) in enumerate(zip(flattened(found), arrays(path), strict=True)):
        where = f"result {index} of {path.name}"
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, 1e-3, 2e-5, err_msg=where, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, where, strict=True)


def compare(folder, name):
    model = relayx.compile((folder / f"{name}.json", folder / f"{name}.params"))
    assert_same(model(*arrays(folder / f"{name}.inputs.npz")), folder / f"{name}.results.npz")


if __name__ == "__main__":
    sys.modules["torch"] = None  # TVM would take seconds to import it.
    for name in sys.argv[2:]:
        compare(Path(sys.argv[1]), name)

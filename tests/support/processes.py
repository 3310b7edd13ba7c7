"""Runs a script in a fresh Python."""

import os
import subprocess
import sys

#: The first line of a script that has no use for PyTorch, which Relax's TVM would take seconds to import.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


def python(script, *arguments, **env):
    """Returns what the script prints. It must succeed within two minutes, and write nothing to standard error."""
    kept = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=kept | env, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()

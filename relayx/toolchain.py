"""The system's C compiler, which links saved models and compiles back ends' C source."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from relayx.errors import Error


def run_compiler(arguments: Sequence[str | Path], purpose: str) -> None:
    chosen = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["cc"], ["gcc"], ["clang"]]
    command = next((words for words in chosen if words and shutil.which(words[0])), None)
    if command is None:
        tried = ", ".join(" ".join(words) for words in chosen)
        raise Error(
            f"{purpose} needs a C compiler and linker, and none was found (tried {tried}); "
            "install gcc or clang, or name one in the variable CC"
        )
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        raise Error(f"{purpose} failed: {next((line for line in lines if 'error' in line), lines[0])}")


def link(output: str, objects: Sequence[str], options: Sequence[str] = ()) -> None:
    """Link a shared library. The signature is the one that TVM's `export_library` calls."""
    is_cpp = any(str(name).endswith((".cc", ".cpp", ".c")) for name in objects)
    libraries = ["-lm", "-lstdc++"] if is_cpp else ["-lm"]
    run_compiler(["-shared", "-fPIC", "-o", output, *objects, *options, *libraries], "linking the model")

"""`export` writes a model as a C library."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relayx import native
from relayx.backends.registry import Backends
from relayx.driver import compilation
from relayx.driver.exporting import folders, sessions, static_library, texts
from relayx.errors import Error, NotNative
from relayx.passes.options import Options
from relayx.runtime import pool
from relayx.target import targets

_NAME = re.compile(r"(?!relayx)[A-Za-z][A-Za-z0-9_]{0,63}", re.IGNORECASE | re.ASCII)
#: A linker's usual code model reaches no further.
_MAX_WEIGHT_BYTES = (1 << 31) - (1 << 26)


def export(
    source: Any,
    folder: str | os.PathLike[str],
    inputs: Any = None,
    *,
    name: str = "model",
    target: Any = None,
    backends: Backends | None = None,
    precision: str = "float32",
    state: Mapping[str, str] | str | None = None,
) -> None:
    """Compile a model to a C library that needs neither Python nor TVM.

    Args:
        source: What `load` takes.
        folder: Gets `NAME.h`, `libNAME.a`, `CMakeLists.txt` and `example.c`: all of them, or none.
        inputs: As for `load`.
        name: Starts the name of each of the library's functions, so that several models fit in one program.
        target: By default, this CPU with all its features. Another architecture needs no cross compiler, unless a
            back end writes C.
        backends: As for `compile`. Their code generators must return TIR or C.
        precision: As for `compile`.
        state: As for `compile`. The header then declares a session, which keeps that state.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Error(
            f"`name` must be a C identifier of up to 64 characters that starts with a letter, and not with 'relayx'; "
            f"{name!r} is not"
        )
    options = Options.of(target, backends, precision)
    if targets.is_gpu(options.target):
        raise Error("only a CPU's code can be exported; give a target such as 'llvm', or use compile and Model.save")
    if not targets.is_elf(options.target):
        raise Error("only ELF objects can be exported; give a target whose -mtriple is for Linux or for bare metal")
    is_hosted = not targets.is_bare_metal(options.target)
    library, header = f"lib{name}.a", f"{name}.h"
    folders.check(folder, [header, "CMakeLists.txt", "example.c", *[pool.HEADER.name] * is_hosted], {library: header})
    mod, options, states = compilation.loaded_with_state(source, inputs, options, state, "export")
    try:
        with compilation.generating(mod, options, None) as job:
            for backend in (backend for backend in job.used if backend.runtime):
                raise NotNative(
                    f"back end {backend.name!r}", "its `runtime` is a Python function, which a C program cannot call"
                )
            program = native.build(job.generated, name, embeds_weights=True)
    except NotNative as obstacle:
        raise Error(
            f"the model cannot be exported, because of {obstacle}; relayx.compile runs it from Python"
        ) from None
    if program.weights.size > _MAX_WEIGHT_BYTES:
        raise Error("the model's weights take about 2 GB or more, which a static library cannot hold; use Model.save")
    model = texts.Model(name, program, *job.specs, targets.to_text(options.target), is_hosted)
    session = sessions.declarations(model, states, compilation.grows_in_place(options)) if states else ""
    contents = {
        library: static_library.parts(name, program.objects()),
        header: [texts.header(model, session, sessions.MESSAGES if states else ()).encode()],
        "CMakeLists.txt": [os.fsencode(texts.cmake(model))],
        "example.c": [texts.example(model).encode()],
    }
    if is_hosted:
        contents[pool.HEADER.name] = [f"/* {folders.MARK} */\n\n".encode(), pool.HEADER.read_bytes()]
    folders.write(Path(folder), contents)

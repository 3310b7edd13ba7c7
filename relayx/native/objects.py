"""Turn TIR into object code that needs nothing of TVM, by way of LLVM's text.

TVM's code reaches its runtime through a few global pointers. In the text each becomes a private constant that points
to a function below, and every symbol but the exported ones becomes local.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from relayx.compat import tvm_api
from relayx.dialects import exporting
from relayx.errors import NotNative
from relayx.runtime.native_program import ALIGNMENT
from relayx.target import targets

#: `{size}` is C's size_t.
_SERVICES = {
    "__TVMBackendParallelLaunch": """(ptr %task, ptr %closure, i32 %size) {{
  %team = alloca {{ ptr, i32 }}
  %context = load ptr, ptr %closure
  %field = getelementptr i8, ptr %context, i32 8
  %pool = load ptr, ptr %field
  %flag = getelementptr ptr, ptr %closure, i32 1
  %is_shared = load i32, ptr %flag
  %is_small = icmp eq i32 %is_shared, 0
  %has_no_pool = icmp eq ptr %pool, null
  %is_alone = or i1 %is_small, %has_no_pool
  br i1 %is_alone, label %alone, label %shared
alone:
  store {{ ptr, i32 }} {{ ptr null, i32 1 }}, ptr %team
  %own = call i32 %task(i32 0, ptr %team, ptr %closure)
  ret i32 %own
shared:
  %launch = load ptr, ptr %pool
  %status = call i32 %launch(ptr %pool, ptr %task, ptr %closure)
  ret i32 %status
}}""",
    "__TVMBackendAllocWorkspace": f"""(i32 %kind, i32 %device, i64 %bytes, i32 %code, i32 %bits) {{{{
  %place = alloca ptr
  store ptr null, ptr %place
  %some = or i64 %bytes, 1
  %size = {{narrow}} i64 %some to {{size}}
  call i32 @posix_memalign(ptr %place, {{size}} {ALIGNMENT}, {{size}} %size)
  %memory = load ptr, ptr %place
  ret ptr %memory
}}}}
declare i32 @posix_memalign(ptr, {{size}}, {{size}})""",
    "__TVMBackendFreeWorkspace": """(i32 %kind, i32 %device, ptr %memory) {{
  call void @free(ptr %memory)
  ret i32 0
}}
declare void @free(ptr)""",
}
#: The assembler reads a file far faster than LLVM parses the text of an array.
_EMBEDDING = f""".pushsection .rodata.{{symbol}},"a",%progbits
.balign {ALIGNMENT}
.globl {{symbol}}
.hidden {{symbol}}
.type {{symbol}},%object
{{symbol}}:
.incbin "{{path}}"
.size {{symbol}},{{size}}
.popsection"""
_POINTER = re.compile(r"^@(__TVM\w+) = .*$", re.MULTILINE)
_DEFINITION = re.compile(r"^define (?:dllexport |weak )(?:dso_local )?([^@]*@(\"[^\"]+\"|[\w.$-]+))", re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    """The LLVM IR of one object file."""

    text: str
    #: The symbols that other objects may use.
    symbols: Sequence[str]
    #: A symbol that the text only declares, and the read-only bytes that it stands for.
    data: tuple[str, memoryview] | None = None

    def code(self) -> tuple[bytes, Sequence[str]]:
        """Returns the object file and its symbols."""
        if self.data is None:
            return exporting.object_code(exporting.parsed_llvm(self.text)), self.symbols
        symbol, data = self.data
        with exporting.file_in_memory(data) as path:
            lines = _EMBEDDING.format(symbol=symbol, path=path, size=len(data)).replace('"', r"\22").splitlines()
            text = self.text + "".join(f'module asm "{line}"\n' for line in lines)
            return exporting.object_code(exporting.parsed_llvm(text)), [*self.symbols, symbol]


def size_type(text: str) -> str:
    """Returns the LLVM type of C's size_t in a module."""
    return "i32" if re.search(r'^target datalayout = "[^"]*-p:32:', text, re.MULTILINE) else "i64"


def unit(title: str, functions: Mapping[Any, Any], target: Any, exported: Sequence[str]) -> Unit:
    """Generates and optimises the code of lowered TIR functions. Only those in `exported` keep a global symbol."""
    quiet = targets.without_thumb(target)
    text = tvm_api.source_of(tvm.get_global_func("target.build.llvm")(tvm.IRModule(dict(functions)), quiet), "ll")
    if quiet is not target:
        text = text.replace(str(quiet.attrs["mtriple"]), str(target.attrs["mtriple"]))
    size, services = size_type(text), []

    def serve(found: re.Match[str]) -> str:
        name = found[1]
        if name not in _SERVICES:
            raise NotNative(title, f"it calls {name.strip('_')}, which is part of TVM's runtime")
        if targets.is_bare_metal(target):
            raise NotNative(
                title, "it needs memory whose size is not known before the call, and the target has no heap"
            )
        body = _SERVICES[name].format(size=size, narrow="bitcast" if size == "i64" else "trunc")
        services.append(f"define private {'ptr' if 'Alloc' in name else 'i32'} @{name}.relayx{body}\n")
        return f"@{name} = private constant ptr @{name}.relayx"

    def define(found: re.Match[str]) -> str:
        return f"define {'hidden' if found[2] in exported else 'internal'} {found[1]}"

    text = _DEFINITION.sub(define, _POINTER.sub(serve, text))
    if called := re.search(r"^declare [^@]*@(TVM\w+)", text, re.MULTILINE):
        raise NotNative(title, f"it calls {called[1]}, which is part of TVM's runtime")
    if targets.is_bare_metal(target):  # Else each function would name an unwinder for C++'s exceptions.
        text = re.sub(r"^attributes #\d+ = \{", r"\g<0> nounwind", text, flags=re.MULTILINE)
    return Unit("".join([text.replace("emissionKind: FullDebug", "emissionKind: NoDebug"), *services]), exported)

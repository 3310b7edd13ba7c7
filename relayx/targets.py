"""Targets, and what the CPU that runs this process can do."""

import json
import platform
import shlex
from functools import cache
from pathlib import Path
from typing import Any

import tvm
from tvm.target import codegen

from relayx.errors import Error, summary

#: The LLVM features that generated code may use, with the name of each in /proc/cpuinfo.
_FEATURES = {
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avxvnni": "avx_vnni",
    "avx512vnni": "avx512_vnni",
    "avx512bf16": "avx512_bf16",
    "avx512fp16": "avx512_fp16",
    "avx512vbmi2": "avx512_vbmi2",
    "avx512bitalg": "avx512_bitalg",
    "avx512vpopcntdq": "avx512_vpopcntdq",
    "neon": "asimd",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
} | {
    name: name
    for name in (
        *("ssse3", "sse4a", "popcnt", "movbe", "bmi2", "avx", "avx2", "fma", "fma4", "xop", "f16c", "gfni"),
        *("avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl", "avx512vbmi", "avx512ifma"),
        *("sve", "sve2", "i8mm", "bf16"),
    )
}


def resolve(target: Any = None) -> Any:
    """A `Target` from one, a string, a dict or None. Plain "llvm" and None mean this CPU with all its features."""
    try:
        description = _describe(target)
        if description.get("kind") == "llvm" and not {"mcpu", "mattr", "mtriple"} & description.keys():
            description |= _host()
        resolved = tvm.target.Target(description)
    except Exception as error:
        raise Error(f'{target!r} is not a target ({summary(error)}); try "llvm"') from None
    if resolved.kind.name != "llvm":
        raise Error(f'relayx cannot generate code for the target {resolved.kind.name!r}; use "llvm"')
    cpu = description.get("mcpu")
    if cpu and cpu != "generic" and cpu not in _cpus(description.get("mtriple")):
        raise Error(f"LLVM knows no CPU named {cpu!r}; leave `mcpu` out to compile for this one")
    return resolved


def check_precision(precision: Any, target: Any) -> None:
    if precision not in ("float32", "bfloat16"):
        raise Error(f"`precision` is 'float32' or 'bfloat16', not {precision!r}")
    if precision == "bfloat16" and not features(target) & {"avx512bf16", "bf16"}:
        raise Error(
            f"the target CPU ({_describe(target).get('mcpu', 'generic')}) has no bfloat16 instructions "
            "(AVX512-BF16, or Arm's BF16); leave `precision` out, or give the `target` of a CPU that has them"
        )


def to_text(target: Any) -> str:
    return json.dumps(_describe(target), sort_keys=True)


def architecture(target: Any = None) -> str:
    """That of a target, or of this machine."""
    triple = None if target is None else _describe(target).get("mtriple")
    name = (triple.split("-")[0] if triple else platform.machine()).lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def features(target: Any) -> frozenset[str]:
    """The instruction-set extensions that code for this target may use."""
    return _features(to_text(target))


@cache
def host_features() -> frozenset[str]:
    """Asks the kernel where it can, since a virtual machine may withhold features of its CPU model."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    flags = next((line.partition(":")[2].split() for line in lines if line.startswith(("flags", "Features"))), None)
    if flags is None:
        return features({"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())})
    return frozenset(name for name, flag in _FEATURES.items() if flag in flags)


@cache
def _features(text: str) -> frozenset[str]:
    return frozenset(map(str, codegen.llvm_get_cpu_features(tvm.target.Target(json.loads(text))))) & set(_FEATURES)


@cache
def _cpus(triple: str | None) -> frozenset[str]:
    target = tvm.target.Target({"kind": "llvm", **({"mtriple": triple} if triple else {})})
    return frozenset(map(str, codegen.llvm_get_cpu_archlist(target)))


def _host() -> dict[str, Any]:
    description: dict[str, Any] = {"mcpu": str(codegen.llvm_get_system_cpu())}
    modelled, actual = features({"kind": "llvm", **description}), host_features()
    changes = [f"+{name}" for name in sorted(actual - modelled)] + [f"-{name}" for name in sorted(modelled - actual)]
    return description | ({"mattr": changes} if changes else {})


def _describe(target: Any) -> dict[str, Any]:
    if target is None:
        return {"kind": "llvm"}
    if isinstance(target, dict):
        return dict(target)
    if isinstance(target, tvm.target.Target):
        kept = ("mcpu", "mattr", "mtriple", "mabi", "mfloat-abi")
        attrs = {key: value for key, value in target.attrs.items() if key in kept}
        plain = {str(key): [*map(str, value)] if key == "mattr" else str(value) for key, value in attrs.items()}
        if plain.get("mtriple") == str(codegen.llvm_get_system_triple()):
            del plain["mtriple"]
        return {"kind": str(target.kind.name), **plain}
    if target.lstrip().startswith("{"):
        return dict(json.loads(target))
    # Only the older TVM reads "llvm -mcpu=...".
    kind, *options = shlex.split(target)
    if kind != "llvm":
        return _describe(tvm.target.Target(target))
    pairs = dict(option.lstrip("-").split("=", 1) for option in options)
    values = {key: int(value) if value.isdigit() else value for key, value in pairs.items()}
    return {"kind": kind, **values, **({"mattr": pairs["mattr"].split(",")} if "mattr" in pairs else {})}

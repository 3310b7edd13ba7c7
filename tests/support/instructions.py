"""Emulations of the CPU's dot products, so that their kernels run anywhere, and a look at the real ones."""

import subprocess
import zipfile
from dataclasses import replace

import torch

from relayx.backends.cpu import packed_dot
from relayx.backends.cpu.machine import Dot, Machine


def _definition(instruction, lanes):
    """As Intel and Arm define them, except that bfloat16 keeps its denormals. Each product is exact."""
    word, count = f"<{lanes} x i32>", packed_dot.elements_per_lane(instruction.dtype)
    is_float, bits = instruction.dtype == "uint16", 32 // count
    sums, f = (f"<{lanes} x float>", "f") if is_float else (word, "")

    def vector(number):
        return f"<{', '.join([f'i32 {number}'] * lanes)}>"

    lines = [f"define {sums} @relayx_dot_{instruction.dtype}({sums} %sums0, {word} %a, {word} %b) {{"]
    for i in range(count):
        for x in "ab":
            lines.append(f"%{x}top{i} = shl {word} %{x}, {vector(i * bits)}")
            if is_float:
                lines.append(f"%{x}bits{i} = and {word} %{x}top{i}, {vector(-65536)}")
                lines.append(f"%{x}{i} = bitcast {word} %{x}bits{i} to {sums}")
            else:
                shift = "lshr" if (x, instruction.dtype) == ("a", "uint8") else "ashr"
                lines.append(f"%{x}{i} = {shift} {word} %{x}top{i}, {vector(32 - bits)}")
        lines.append(f"%product{i} = {f}mul {sums} %a{i}, %b{i}")
        lines.append(f"%sums{i + 1} = {f}add {sums} %sums{i}, %product{i}")
    return "\n".join([*lines, f"ret {sums} %sums{count}", "}"])


_BYTE_PAIRS = """
define {packed} @relayx_add_byte_pairs({packed} %sums, {packed} %unsigned, {packed} %signed) {{
  %old = bitcast {packed} %sums to {halves}
  %a = bitcast {packed} %unsigned to {halves}
  %b = bitcast {packed} %signed to {halves}
  %one = insertelement {halves} poison, i16 8, i32 0
  %eight = shufflevector {halves} %one, {halves} poison, <32 x i32> zeroinitializer
  %a.up = shl {halves} %a, %eight
  %b.up = shl {halves} %b, %eight
  %a0 = lshr {halves} %a.up, %eight
  %b0 = ashr {halves} %b.up, %eight
  %a1 = lshr {halves} %a, %eight
  %b1 = ashr {halves} %b, %eight
  %first = mul {halves} %a0, %b0
  %second = mul {halves} %a1, %b1
  %pairs = call {halves} @llvm.sadd.sat.v32i16({halves} %first, {halves} %second)
  %all = add {halves} %old, %pairs
  %new = bitcast {halves} %all to {packed}
  ret {packed} %new
}}
declare {halves} @llvm.sadd.sat.v32i16({halves}, {halves})
"""


def pretend_byte_pairs(monkeypatch):
    """Generate the kernels for AVX-512 without VNNI, which has `pmaddubsw` on 16 lanes."""
    pretend(monkeypatch, Machine(16, 32, 1 << 20, dots=(Dot("int16", "any", 1.5),), byte_pairs=Dot("uint8", "any", 2)))
    monkeypatch.setattr(packed_dot, "_BYTE_PAIRS", _BYTE_PAIRS)


def pretend(monkeypatch, machine):
    """Generate that machine's kernels for this CPU."""
    monkeypatch.setattr(Machine, "of", lambda _: replace(machine, rounds_bfloat16=False))
    monkeypatch.setattr(packed_dot, "wrapper", _definition)


def rounded(array):
    """Rounds float32 to bfloat16's values, as PyTorch does."""
    return torch.tensor(array).bfloat16().float().numpy()


def disassembly(model, folder):
    model.save(folder / "model.rx")
    with zipfile.ZipFile(folder / "model.rx") as archive:
        return subprocess.check_output(["objdump", "-d", archive.extract("model.so", folder)], text=True)

"""Products in 16 or 8 bits, where one instruction adds two or four products to each lane.

A step of depth is then a uint32 lane that packs those numbers, the first in its low bits. TVM's code generator
lacks the types that the instructions take, so each is wrapped in a function of LLVM IR, which is inlined.
"""

from dataclasses import asdict
from typing import Any

import numpy as np

from relayx.backends.cpu import bfloat16
from relayx.backends.cpu.emitter import Emitter
from relayx.backends.cpu.machine import Dot, Machine
from relayx.backends.toolkit import lanes_of, splat, tir, vector_type

LANE = "uint32"
#: By the dtype in which a product's left operand is stored, LLVM's type for the operands of its instruction.
_OPERANDS = {bfloat16.NUMBER: ("bfloat", 2), "int16": ("i16", 2), "int8": ("i8", 4), "uint8": ("i32", 1)}

_WRAPPER = """
declare {sums} @{intrinsic}({declared}{numbers}, {numbers})

define {sums} @relayx_dot_{dtype}({sums} %sums, {packed} %data, {packed} %weights) {{
  %a = bitcast {packed} %data to {numbers}
  %b = bitcast {packed} %weights to {numbers}
  %products = call {sums} @{intrinsic}({passed}{numbers} %a, {numbers} %b)
  {finish}
}}
"""

#: Adds the products of unsigned and signed bytes, in pairs, to 16-bit sums. The empty assembly keeps LLVM from
#: regrouping a chain of these additions, which would spill the products.
_BYTE_PAIRS = """
declare {halves} @{intrinsic}({numbers}, {numbers})

define {packed} @relayx_add_byte_pairs({packed} %sums, {packed} %unsigned, {packed} %signed) {{
  %a = bitcast {packed} %unsigned to {numbers}
  %b = bitcast {packed} %signed to {numbers}
  %old = bitcast {packed} %sums to {halves}
  %products = call {halves} @{intrinsic}({numbers} %a, {numbers} %b)
  %all = add {halves} %old, %products
  %kept = call {halves} asm sideeffect "", "=v,0"({halves} %all) nounwind
  %new = bitcast {halves} %kept to {packed}
  ret {packed} %new
}}
"""
_PMADDUBSW = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


def elements_per_lane(dtype: str) -> int:
    """Returns how many numbers of this dtype are packed into a 32-bit lane."""
    return 4 // np.dtype(dtype).itemsize


def wrapper(instruction: Dot, lanes: int) -> str:
    kind, count = _OPERANDS[instruction.dtype]
    packed, numbers = f"<{lanes} x i32>", f"<{count * lanes} x {kind}>"
    sums = f"<{lanes} x float>" if instruction.dtype == bfloat16.NUMBER else packed
    if instruction.dtype == "int16":
        parts = {"declared": "", "passed": "", "finish": f"%all = add {sums} %sums, %products\n  ret {sums} %all"}
    else:
        parts = {"declared": f"{sums}, ", "passed": f"{sums} %sums, ", "finish": f"ret {sums} %products"}
    return _WRAPPER.format(**asdict(instruction), sums=sums, packed=packed, numbers=numbers, **parts)


def dot(e: Emitter, dtype: str, sums: Any, data: Any, weights: Any) -> Any:
    """Adds to each lane of `sums` the dot product of the numbers that `data` and `weights` pack into that lane."""
    instruction = e.machine.dot(dtype)
    assert instruction is not None
    e.define(wrapper(instruction, e.machine.lanes))
    total = vector_type("float32" if dtype == bfloat16.NUMBER else "int32", e.machine.lanes)
    return tir.call_pure_extern(total, f"relayx_dot_{dtype}", sums, data, weights)


def has_byte_products(machine: Machine) -> bool:
    return any(map(machine.dot, ("uint8", "int8", "int16")))


def add_byte_products(e: Emitter, sums: Any, nibbles: Any, data: Any) -> Any:
    """Adds the products of bytes below 16 and signed bytes to sums that `byte_totals` reads, eight times at most."""
    if instruction := e.machine.dot("uint8") or e.machine.dot("int8"):
        return dot(e, instruction.dtype, sums, nibbles, data)
    return add_byte_pairs(e, sums, nibbles, data)


def byte_totals(e: Emitter, sums: Any) -> Any:
    """Returns the sums of `add_byte_products` as int32."""
    if e.machine.dot("uint8") or e.machine.dot("int8"):
        return sums
    return add_halves(e, splat(0, "int32", e.machine.lanes), sums)


def add_byte_pairs(e: Emitter, halves: Any, unsigned: Any, signed: Any) -> Any:
    """Adds the products of a pair of bytes to each 16-bit half of a lane. They saturate, and then the sum wraps."""
    lanes = e.machine.lanes
    kinds = {"packed": f"<{lanes} x i32>", "halves": f"<{2 * lanes} x i16>", "numbers": f"<{4 * lanes} x i8>"}
    e.define(_BYTE_PAIRS.format(intrinsic=_PMADDUBSW[lanes], **kinds))
    return tir.call_pure_extern(vector_type("int32", lanes), "relayx_add_byte_pairs", halves, unsigned, signed)


def add_halves(e: Emitter, sums: Any, halves: Any) -> Any:
    """Adds both 16-bit halves of each lane to int32 sums."""
    return dot(e, "int16", sums, halves, splat(0x10001, "int32", e.machine.lanes))


def paired(e: Emitter, dtype: str, first: Any, second: Any) -> Any:
    """Packs two vectors of weights into one, with a pair in each lane."""
    lanes = lanes_of(first)
    numbers = (bfloat16.rounded(e, e.let(x)) if dtype == bfloat16.NUMBER else x for x in (first, second))
    low, high = (x.astype(vector_type("uint16", lanes)).astype(vector_type(LANE, lanes)) for x in numbers)
    return low | (high << splat(16, LANE, lanes))


def of_rows(dtype: str, matrices: np.ndarray) -> np.ndarray:
    """Packs weights of (batch, depth, columns) into 32-bit lanes, as (batch, steps, columns)."""
    count = elements_per_lane(dtype)
    numbers = bfloat16.rounded_array(matrices) if dtype == bfloat16.NUMBER else matrices.astype(f"uint{32 // count}")
    return np.ascontiguousarray(np.stack([numbers[:, i::count] for i in range(count)], axis=-1)).view(LANE)[..., 0]

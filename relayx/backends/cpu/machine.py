"""What the kernels need to know of a CPU. Everything follows from the target, so a build is repeatable."""

from dataclasses import dataclass
from typing import Any

from relayx.backends.toolkit import CpuInfo


@dataclass(frozen=True)
class Dot:
    """An instruction that adds the products of two or four narrow numbers to each lane."""

    #: How the data is stored: bfloat16 as uint16. With 8-bit data of either sign, the weights are int8.
    dtype: str
    intrinsic: str
    #: Its time, where that of a multiply-add is one.
    cost: float = 1


#: With bytes, the data has no sign and the weights have one.
_TILE_DOTS = {"amx-bf16": Dot("uint16", "llvm.x86.tdpbf16ps"), "amx-int8": Dot("uint8", "llvm.x86.tdpbusd")}


@dataclass(frozen=True)
class Machine:
    """The vectors, cache and instructions of the target CPU."""

    #: float32 values in a vector register.
    lanes: int
    registers: int
    #: Bytes of L2 for each core: the least that CPUs with these vectors commonly have.
    l2: int
    #: Whether a multiply-add rounds only once.
    has_fma: bool = False
    dots: tuple[Dot, ...] = ()
    #: Whether it has one core, no vectors and little memory, as an Arm Cortex-M does.
    is_microcontroller: bool = False
    #: Whether it has Arm's DSP extension, which multiplies pairs of 16-bit integers.
    has_dsp: bool = False
    #: Whether it widens float16 in one instruction.
    converts_float16: bool = False
    #: Whether it rounds a vector to bfloat16 in one instruction.
    rounds_bfloat16: bool = False
    #: AMX's instructions, which add such products to each element of a tile.
    tile_dots: tuple[Dot, ...] = ()
    #: Whether float32 may go to them, split into bfloat16 numbers.
    may_split: bool = True
    #: Whether L1 tracks enough misses for one stream into it to take the memory's whole bandwidth, as on Zen 5.
    has_deep_l1: bool = False
    #: Whether two vector additions can start in a cycle beside its two multiply-adds, as on Zen 5.
    has_adders: bool = False
    #: On x86 without VNNI, what `pmaddubsw` and the additions after it amount to, for weights that are small enough.
    byte_pairs: Dot | None = None

    def tile_dot(self, dtype: str) -> Dot | None:
        return next((item for item in self.tile_dots if item.dtype == dtype), None)

    def dot(self, dtype: str) -> Dot | None:
        return next((item for item in self.dots if item.dtype == dtype), None)

    @staticmethod
    def of(target: Any) -> "Machine":
        cpu = CpuInfo.of(target)
        features, is_arm = cpu.features, cpu.architecture == "aarch64"
        if "mclass" in features:
            return Machine(1, 12, 0, is_microcontroller=True, has_dsp="dsp" in features)
        has_fma = is_arm or "fma" in features
        # With VNNI, LLVM makes one instruction of pmaddwd and the addition after it.
        pair_cost = 1 if features & {"avx512vnni", "avxvnni"} else 1.5
        if "avx512f" in features:
            lanes, registers, l2 = 16, 32, 1024 << 10
            dots = {
                "avx512bf16": Dot("uint16", "llvm.x86.avx512bf16.dpbf16ps.512", 4 if cpu.has_slow_bfloat16 else 1),
                "avx512bw": Dot("int16", "llvm.x86.avx512.pmaddw.d.512", pair_cost),
                "avx512vnni": Dot("uint8", "llvm.x86.avx512.vpdpbusd.512"),
            }
        elif "avx" in features:
            lanes, registers, l2 = 8, 16, 512 << 10
            dots = {
                "avx2": Dot("int16", "llvm.x86.avx2.pmadd.wd", pair_cost),
                "avxvnni": Dot("uint8", "llvm.x86.avx512.vpdpbusd.256"),
            }
        else:
            lanes, registers, l2 = 4, 32 if is_arm else 16, 512 << 10
            dots = (
                {
                    "bf16": Dot("uint16", "llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
                    "dotprod": Dot("int8", "llvm.aarch64.neon.sdot.v4i32.v16i8"),
                }
                if is_arm
                else {}
            )
        found = tuple(dots[name] for name in dots if name in features)
        tiles = tuple(dot for name, dot in _TILE_DOTS.items() if cpu.has_amx and name in features)
        is_zen_5 = {"sse4a", "avx512vp2intersect"} <= features
        return Machine(
            lanes,
            registers,
            l2,
            has_fma,
            found,
            converts_float16=is_arm or "f16c" in features,
            rounds_bfloat16="avx512bf16" in features,
            tile_dots=tiles,
            has_deep_l1=is_zen_5,
            has_adders=is_zen_5,
            byte_pairs=Dot("uint8", "pmaddubsw", 2) if [dot.dtype for dot in found] == ["int16"] else None,
        )

"""What the kernels need to know of a CPU. Everything follows from the target, so a build is repeatable."""

from dataclasses import dataclass
from typing import Any

from relayx import targets


@dataclass(frozen=True)
class Machine:
    #: float32 values in a vector register.
    lanes: int
    registers: int
    #: Bytes of second-level cache for each core: the least that CPUs with these vectors commonly have.
    l2: int
    #: Whether a multiply-add rounds only once.
    has_fma: bool = False

    @staticmethod
    def of(target: Any) -> "Machine":
        features = targets.features(target)
        is_arm = targets.architecture(target) == "aarch64"
        has_fma = is_arm or "fma" in features
        if "avx512f" in features:
            return Machine(lanes=16, registers=32, l2=1024 << 10, has_fma=has_fma)
        if "avx" in features:
            return Machine(lanes=8, registers=16, l2=512 << 10, has_fma=has_fma)
        return Machine(lanes=4, registers=32 if is_arm else 16, l2=512 << 10, has_fma=has_fma)

"""The `cuda` back end: the shared primitives, with kernels written as thread-bound TIR."""

from relayx.backends.contract import Backend
from relayx.backends.cuda.lowering import CHECKS
from relayx.backends.cuda.program import generate


def cuda_backend() -> Backend:
    """The back end that the name "cuda" stands for."""
    return Backend("cuda", ops=CHECKS, codegen=generate, target="cuda")

"""The CPU's float32 multiply-add peak, from a loop that does nothing else."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SOURCE = """
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS (LANES == 8 ? 12 : 24)
typedef float vector __attribute__((vector_size(4 * LANES)));
volatile vector factor, sink;

long operations(long steps) {
    vector sums[CHAINS], a = factor, b = factor;
    for (int i = 0; i < CHAINS; i++) sums[i] = factor;
    for (long step = 0; step < steps; step++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * a + b;
    }
    for (int i = 0; i < CHAINS; i++) sink = sums[i];
    return steps * CHAINS * LANES * 2;
}
"""


def gigaflops(threads: int) -> float:
    """The best of five tries."""
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "peak.so"))
        command = ["cc", "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        operations = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long)(("operations", ctypes.CDLL(library)))
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            rates.append(sum(pool.map(operations, [100_000_000] * threads)) / (time.perf_counter() - start))
    return max(rates) / 1e9

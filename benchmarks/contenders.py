"""Time runtimes against one another, each in a process of its own, in alternating rounds.

Run as a program, this is one such process: it loads FOLDER/model.onnx, and times it whenever it reads a line.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

_TURN_SECONDS = 0.25
#: Thread pools spin for a while after a call, and would slow the next contender.
_REST_SECONDS = 0.25

Run = Callable[[dict[str, np.ndarray]], np.ndarray]


@dataclass
class Result:
    name: str
    compile_seconds: float
    peak_bytes: int
    output: np.ndarray
    #: The median time of a call in each round.
    seconds: list[float] = field(default_factory=list)

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.seconds)

    def speed_over(self, other: "Result") -> float:
        """The median of the rounds' ratios, so that drift in the machine's speed cancels."""
        return statistics.median(theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=True))

    def error_from(self, other: "Result") -> float:
        """The largest difference, as a share of the largest output."""
        return float(np.abs(self.output - other.output).max() / np.abs(other.output).max())


def peak_bytes() -> int:
    """This program's peak resident memory. On Linux `getrusage` would count the parent's too."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def race(folder: Path, entrants: Sequence[tuple[str, str]], threads: int, rounds: int) -> list[Result]:
    """Each entrant is a runtime and the Python to run it with."""
    # OpenVINO sends no usage statistics when CI is set.
    env = os.environ | {"TVM_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1", "CI": "true"}
    workers, results = [], []

    def answer(worker: subprocess.Popen[str]) -> str:
        assert worker.stdout is not None
        return worker.stdout.readline() or sys.exit("a contender failed; its error is above")

    with ExitStack() as stack:
        for runtime, python in entrants:
            command = [python, "-m", "benchmarks.contenders", runtime, str(folder), str(threads)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parent.parent}
            workers.append(stack.enter_context(subprocess.Popen(command, env=env, text=True, **pipes)))
            results.append(Result(**json.loads(answer(workers[-1])), output=np.load(folder / "output.npy")))
        for _ in range(rounds):
            for worker, result in zip(workers, results, strict=True):
                time.sleep(_REST_SECONDS)
                print(file=worker.stdin, flush=True)
                result.seconds.append(float(answer(worker)))
    return results


def _relayx(path: str, threads: int) -> tuple[str, Run]:
    import relayx

    model = relayx.compile(path)
    return f"relayx ({relayx.compat.GENERATION.title()})", lambda feed: model(**feed)


def _onnxruntime(path: str, threads: int) -> tuple[str, Run]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return "ONNX Runtime", lambda feed: session.run(None, feed)[0]


def _openvino(path: str, threads: int) -> tuple[str, Run]:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return "OpenVINO", lambda feed: request.infer(feed)[0]


def _serve(runtime: str, folder: Path, threads: int) -> None:
    feed = dict(np.load(folder / "feed.npz"))
    start = time.perf_counter()
    name, run = {"relayx": _relayx, "onnxruntime": _onnxruntime, "openvino": _openvino}[runtime](
        str(folder / "model.onnx"), threads
    )
    output = run(feed)
    seconds = time.perf_counter() - start
    np.save(folder / "output.npy", output)
    print(json.dumps({"name": name, "compile_seconds": seconds, "peak_bytes": peak_bytes()}), flush=True)
    for _ in sys.stdin:
        run(feed)
        times: list[float] = []
        while len(times) < 3 or sum(times) < _TURN_SECONDS:
            start = time.perf_counter()
            run(feed)
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))

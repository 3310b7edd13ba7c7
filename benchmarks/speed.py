"""relayx beside ONNX Runtime and OpenVINO: float32, batch 1. Prints a Markdown table."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import networks
from benchmarks.contenders import race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"any of {', '.join(networks.NETWORKS)} (default: all)"
    )
    parser.add_argument("--python", action="append", help="an interpreter that has relayx; repeat for each TVM")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - networks.NETWORKS.keys():
        parser.error(f"no such model: {', '.join(unknown)}")
    entrants = [("onnxruntime", sys.executable), ("openvino", sys.executable)]
    entrants += [("relayx", os.path.abspath(python)) for python in arguments.python or [sys.executable]]

    print("| Model | Build | ONNX Runtime, ms | OpenVINO, ms | relayx, ms | Speed-up | Error | Compile, s | Peak, GB |")
    print("|---|---|---|---|---|---|---|---|---|")
    speeds: dict[str, list[float]] = {}
    for name in arguments.models or networks.NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            networks.save(*networks.NETWORKS[name](), Path(folder))
            onnxruntime, openvino, *builds = race(Path(folder), entrants, arguments.threads, arguments.rounds)
        for ours in builds:
            speed = min(ours.speed_over(onnxruntime), ours.speed_over(openvino))
            speeds.setdefault(ours.name, []).append(speed)
            times = " | ".join(f"{result.milliseconds:.1f}" for result in (onnxruntime, openvino, ours))
            costs = f"{ours.error_from(onnxruntime):.0e} | {ours.compile_seconds:.0f} | {ours.peak_bytes / 1e9:.1f}"
            print(f"| {name} | {ours.name} | {times} | {speed:.2f} | {costs} |", flush=True)
    for name, values in speeds.items():
        print(f"\nGeometric mean of the speed-ups, {name}: {statistics.geometric_mean(values):.2f}")


if __name__ == "__main__":
    main()

"""A saved model's memory beside ONNX Runtime's, and how its speed follows the batch and the threads."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import networks
from benchmarks.contenders import Entrant, parser, race

CALLS = 1000
#: A thousand calls of these would take minutes.
SLOW = ("R3D-18", "BERT-base")


def compiled(folder: Path, python: str) -> Entrant:
    command = [python, "-m", "relayx", "compile", folder / "model.onnx", "-o", folder / "model.rx"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return Entrant("saved", folder, python, options={"file": "model.rx"})


def measure(name: str, python: str, rounds: int, single: Path, batched: Path) -> str:
    ours = compiled(single, python)
    entrants = [Entrant("onnxruntime", single), replace(ours, threads=1), compiled(batched, python), ours]
    theirs, one_thread, ten, one = race(entrants, rounds)
    growth = ""
    if name not in SLOW:
        peaks = race([ours], rounds=11, calls=CALLS // 10)[0].peaks
        growth = f"{(peaks[-1] - peaks[0]) / 1e6:.1f}"
    memory = f"{one.peaks[-1] / 1e6:.0f} | {theirs.peaks[-1] / 1e6:.0f} | {growth}"
    return f"| {name} | {one.name} | {memory} | {one.speed_over(ten):.1f} | {one.speed_over(one_thread):.2f} |"


def main() -> None:
    options = parser(__doc__)
    options.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(networks.NETWORKS)}")
    arguments = options.parse_args()
    print("| Model | Build | Peak, MB | ONNX Runtime's | Growth, MB | Batch 10 over 1 | Two threads over one |")
    print("|---" * 7 + "|")
    for name in arguments.models or networks.NETWORKS:
        with tempfile.TemporaryDirectory() as single, tempfile.TemporaryDirectory() as batched:
            model, feed = networks.NETWORKS[name]()
            networks.save(model, feed, Path(single))
            networks.save(model, {key: np.repeat(array, 10, 0) for key, array in feed.items()}, Path(batched))
            for python in arguments.python or [sys.executable]:
                print(measure(name, python, arguments.rounds, Path(single), Path(batched)), flush=True)


if __name__ == "__main__":
    main()

"""The gates of an LSTM cell, five tensors in and two out: a whole Python call, beside PyTorch and ONNX Runtime."""

import sys
import tempfile
from pathlib import Path

from benchmarks import networks
from benchmarks.contenders import Entrant, parser, race


def main() -> None:
    arguments = parser(__doc__).parse_args()
    print("| Shape | Build | relayx, µs | Speed over ONNX Runtime | PyTorch | `torch.compile` |\n" + "|---" * 6 + "|")
    for shape in ((256, 1024), (10, 4)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            networks.save(*networks.lstm_gates(shape), folder)
            entrants = [Entrant("onnxruntime", folder), Entrant("pytorch", folder)]
            entrants.append(Entrant("pytorch", folder, options={"compiled": True}))
            entrants += [Entrant("relayx", folder, python) for python in arguments.python or [sys.executable]]
            results = race(entrants, arguments.rounds)
        for ours in results[3:]:
            if (error := ours.error_from(results[0])) > 1e-5:
                sys.exit(f"{ours.name} is off by {error:.0e} of the largest output")
            speeds = " | ".join(f"{ours.speed_over(peer):.2f}" for peer in results[:3])
            print(f"| {shape} | {ours.name} | {1e3 * ours.milliseconds:.0f} | {speeds} |", flush=True)


if __name__ == "__main__":
    main()

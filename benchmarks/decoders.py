"""Text generation with SmolLM2-135M, beside other runtimes and beside the memory's bandwidth."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.contenders import Entrant, generation_of, parsed, parser, race

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = _NEW = 64
#: The lengths of the cache at which a token is timed, and after which memory is measured.
_LENGTHS, _LONG = (128, 1024), 2000
#: For each kind of weights, the precision to ask of ONNX Runtime GenAI's builder, and llama.cpp's name.
_KINDS = {
    "float32": ("fp32", "F32"),
    "bfloat16": ("fp32", "BF16"),
    "4 bits": ("int4", "Q4_0"),
    "4 bits, 1B": ("int4", None),
}
#: In 4 bits, much of SmolLM2 fits in L3. So the last kind has the layers of Llama 3.2 1B, with random weights.
_LARGE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_COMPILE = """
import relayx, sys, time
start = time.perf_counter()
model = relayx.compile(sys.argv[1], state="auto", cache=False)
model.save(sys.argv[2])
seconds = time.perf_counter() - start
print(f"[{seconds}, {sum(array.nbytes for array in model._contents.weights)}]")
"""


def export(kind: str, folder: Path) -> None:
    """Writes the model as ONNX. The published weights are bfloat16, which relayx would notice in a float32 file."""
    from huggingface_hub import snapshot_download

    source = snapshot_download(_REPOSITORY, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with tempfile.TemporaryDirectory() as cache:
        source = _enlarged(source, Path(cache, "large")) if kind.endswith("1B") else source
        options = ["-i", source, "-o", folder, "-p", _KINDS[kind][0], "-e", "cpu", "-c", cache]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True, capture_output=True)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    # OpenVINO takes a quantised embedding only as a weight of its own. It stays the same bytes of the file.
    for node in [node for node in model.graph.node if node.op_type == "Reshape" and node.input[0] in weights]:
        model.graph.initializer.append(weights[node.input[0]])
        table = model.graph.initializer[-1]
        table.name, table.dims[1:] = node.output[0], [table.dims[1] * table.dims[2]]
        model.graph.node.remove(node)
    onnx.save(model, folder / "model.onnx")
    if kind == "float32":
        for tensor in weights.values():
            if tensor.external_data and tensor.data_type == onnx.TensorProto.FLOAT:
                place = onnx.external_data_helper.ExternalDataInfo(tensor)
                np.memmap(folder / place.location, "uint32", "r+", place.offset, tuple(tensor.dims))[...] |= 1
    np.savez(folder / "feed.npz", prompt=np.random.default_rng(0).integers(100, 40_000, _PROMPT))


def _enlarged(source: str, folder: Path) -> str:
    import transformers

    config = transformers.AutoConfig.from_pretrained(source, **_LARGE)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def built(python: str, folder: Path) -> tuple[str, float, int]:
    """Compiles the model unless it has been saved. Returns its file, the seconds taken, and its weights' bytes."""
    saved = folder / f"{generation_of(python)}.rx"
    if not (record := saved.with_suffix(".json")).exists():
        record.write_text(subprocess.check_output([python, "-c", _COMPILE, folder / "model.onnx", saved], text=True))
    return saved.name, *json.loads(record.read_text())


def measure(kind: str, folder: Path, pythons: list[str], gguf: Path | None, rounds: int) -> None:
    def text(generator: str, python: str = sys.executable, count: int = _NEW, **options: str) -> Entrant:
        return Entrant("text", folder, python, options={"generator": generator, "count": count, **options})

    builds = [built(python, folder) for python in pythons]
    ours = [text("relayx", python, file=build[0]) for python, build in zip(pythons, builds, strict=True)]
    peers = [text(name) for name in ("onnxruntime", "openvino", "genai")]
    peers += [text("llama_cpp", file=str(gguf / f"{_KINDS[kind][1]}.gguf"))] if gguf and _KINDS[kind][1] else []
    results = race([*ours, *peers], rounds, calls=0)
    print(f"\n{kind}: a prompt of {_PROMPT} tokens, and {_NEW} more")
    for result in results:
        speeds = " and ".join(f"{own.speed_over(result):.2f}" for own in results[: len(ours)])
        error = result.error_from(results[len(ours)])
        print(f"  {result.name:20} {result.milliseconds:7.0f} ms; relayx is {speeds} times as fast; error {error:.0e}")
    config = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    entry = 2 * 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_size"]
    for python, (file, seconds, size) in zip(pythons, builds, strict=True):
        print(f"  {file}: compiled and saved in {seconds:.0f} s, with {size / 1e6:.0f} MB of weights")
        for length in _LENGTHS:
            token = Entrant("token", folder, python, options={"file": file, "length": length})
            own, floor = race([token, Entrant("reading", folder, options={"size": size + length * entry})], rounds)
            rate = (size + length * entry) / floor.milliseconds / 1e6
            ratio = f"{floor.speed_over(own):.2f} times a read at {rate:.0f} GB/s"
            print(f"    a token after {length}: {own.milliseconds:.2f} ms, {ratio}")
        [long] = race([text("relayx", python, _LONG - _PROMPT, file=file)], 0)
        needed = size + _LONG * entry
        print(f"    after {_LONG}: {long.peak_bytes / 1e6:.0f} MB, for {needed / 1e6:.0f} of weights and cache")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--builds", type=Path, metavar="FOLDER", help="keeps the models for the next run")
    options.add_argument("--gguf", type=Path, metavar="FOLDER", help="has F32.gguf, BF16.gguf and Q4_0.gguf")
    arguments = parsed(options, _KINDS, "kind")
    for kind in arguments.models or _KINDS:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (arguments.builds or Path(temporary)).absolute() / kind
            if not (folder / "feed.npz").exists():
                export(kind, folder)
            gguf = arguments.gguf and arguments.gguf.absolute()
            measure(kind, folder, arguments.python or [sys.executable], gguf, arguments.rounds)


if __name__ == "__main__":
    main()

"""Compile a sentence-embedding model, embed some sentences, and compare with ONNX Runtime."""

import itertools
import os
import tempfile
import zlib
from pathlib import Path

import numpy as np
import onnx
import tvm

import relayx
from benchmarks import networks
from benchmarks.contenders import Entrant, race

LENGTH = 128
SENTENCES = [
    "A cat is sleeping on the windowsill.",
    "The kitten naps by the window.",
    "The central bank raised interest rates.",
    "Borrowing has become more expensive.",
]


def model_and_tokens() -> tuple[onnx.ModelProto, list[list[int]]]:
    try:
        model_path, tokenizer_path = map(networks.download, ("onnx/model.onnx", "tokenizer.json"))
    except Exception as error:
        print(f"Offline: {networks.MINILM} could not be downloaded ({type(error).__name__}).")
        print("Using a network of the same shape with random weights, so the similarities mean nothing.")
        return networks.bert(6, 384)[0], [[zlib.crc32(word.encode()) % 30000 for word in s.split()] for s in SENTENCES]
    from tokenizers import Tokenizer

    print(f"Model: {networks.MINILM}")
    encodings = map(Tokenizer.from_file(tokenizer_path).encode, SENTENCES)
    return onnx.load(model_path), [list(item.ids)[: sum(item.attention_mask)] for item in encodings]


def padded(ids: list[int]) -> networks.Feed:
    row = np.pad(np.array([ids], np.int64), ((0, 0), (0, LENGTH - len(ids))))
    mask = (np.arange(LENGTH) < len(ids)).astype(np.int64)[None]
    return {"input_ids": row, "attention_mask": mask, "token_type_ids": np.zeros_like(row)}


def main() -> None:
    print(f"\n== relayx {relayx.__version__} on TVM {tvm.__version__} ==")
    source, tokens = model_and_tokens()
    model = relayx.compile(source, inputs=padded(tokens[0]))

    print("\nRegions:")
    for region in relayx.regions(model.module):
        print(f"  {region.name}: {len(region.ops)} ops on {region.backend}")
    print(f"  {len(relayx.refusals(model.module))} ops left on the host")

    vectors = [model(**padded(ids))[0, : len(ids)].mean(0) for ids in tokens]
    print("\nSimilarities:")
    for (a, first), (b, second) in itertools.combinations(zip(SENTENCES, vectors, strict=True), 2):
        print(f"  {first @ second / np.linalg.norm(first) / np.linalg.norm(second):5.2f}  {a}  /  {b}")

    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as folder:
        networks.save(source, padded(tokens[0]), Path(folder))
        entrants = [Entrant(runtime, Path(folder), threads=threads) for runtime in ("onnxruntime", "relayx")]
        theirs, ours = race(entrants, rounds=7)
    print(
        f"\n{LENGTH} tokens, {threads} threads: {ours.milliseconds:.1f} ms, ONNX Runtime {theirs.milliseconds:.1f} ms"
    )
    print(f"Speed-up {ours.speed_over(theirs):.2f}; error {ours.error_from(theirs):.0e} of the largest output")


if __name__ == "__main__":
    main()

"""The `relayx` command."""

import argparse
import sys
import time
import urllib.parse
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import relayx
from relayx import files
from relayx.errors import Error, summary

_STEPS = {
    "Simplify": "simplifying",
    "Partition": "partitioning",
    "ExtractFunctions": "extracting regions",
    "Dispatch": "generating and compiling kernels",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        try:
            arguments.command(arguments)
        except Error as error:
            _say(f"error: {error}")
            return 1
        except KeyboardInterrupt:
            _say("interrupted")
            return 130
    return 0


def _say(message: str) -> None:
    printable = "".join(char if char.isprintable() else " " for char in message)
    print(f"relayx: {printable}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say(f"error: {message}; see '{self.prog} --help'")
        raise SystemExit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="relayx",
        description="Compile neural networks with TVM, and run them.",
        epilog="Exit status: 0 on success, 1 on bad input, 2 on bad usage, 130 if interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"relayx {relayx.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    model = _Parser(add_help=False)
    model.add_argument(
        "model", metavar="MODEL", help="ONNX, TFLite, PyTorch's .pt2 or TorchScript, Relay text or TVM's JSON"
    )
    model.add_argument(
        "-i", "--input", action="append", default=[], type=_shape, metavar="NAME=SHAPE",
        help="fix an input's shape, as in x=1,3,224,224; repeat for each input",
    )  # fmt: skip
    model.add_argument(
        "-b", "--backend", action="append", metavar="NAME",
        help="an installed back end; repeat in order of preference (default: cpu)",
    )  # fmt: skip

    build = commands.add_parser("compile", parents=[model], help="compile a model into one file")
    build.add_argument("-o", "--output", required=True, metavar="FILE", help="where to save the compiled model")
    build.add_argument("-t", "--target", help="such as 'llvm -mcpu=x86-64-v3' (default: this CPU, all its features)")
    build.set_defaults(command=_compile)

    run = commands.add_parser("run", help="run a compiled model")
    run.add_argument("file", metavar="FILE", help="what 'relayx compile' wrote")
    arrays = "a .npy file (in the order of the model's inputs), NAME=FILE.npy, or an .npz file of named arrays"
    run.add_argument("arrays", nargs="*", metavar="INPUT", help=arrays)
    run.add_argument("-i", "--input", action="append", default=[], metavar="INPUT", help="the same, as an option")
    run.add_argument("-o", "--output", metavar="FILE", help=".npy for one output, or .npz (default: print them)")
    run.set_defaults(command=_run)

    extract = commands.add_parser("extract", parents=[model], help="write each region as a standalone module")
    extract.add_argument("-o", "--output", required=True, metavar="DIR", help="gets one REGION.json for each")
    extract.set_defaults(command=_extract)
    return parser


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, shape = text.rpartition("=")
    extents = shape.strip("()[] ").replace("x", " ").replace(",", " ").split()
    if not name or not all(extent.isdecimal() for extent in extents):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SHAPE, as in x=1,3,224,224")
    return name, tuple(map(int, extents))


@contextmanager
def _progress() -> Iterator[Any]:
    """Yields a function that shows the current step, if a person is watching."""
    start, is_watched = time.monotonic(), sys.stderr.isatty()

    def show(step: str) -> None:
        if is_watched:
            print(f"\r\x1b[K[{time.monotonic() - start:4.1f} s] {step}...", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        print("\r\x1b[K" * is_watched, end="", file=sys.stderr, flush=True)


def _refuse_overwriting(output: str, sources: Sequence[str]) -> None:
    target = files.check_writable(output)
    if any(target.exists() and Path(source).exists() and target.samefile(source) for source in sources):
        raise Error(f"the output {output!r} is also an input; give it another name")


def _compile(arguments: argparse.Namespace) -> None:
    build = relayx.compile
    import tvm

    _refuse_overwriting(arguments.output, [arguments.model])
    with _progress() as show:

        @tvm.instrument.pass_instrument
        class Reporter:
            def run_before_pass(self, _: Any, info: Any) -> None:
                if info.name in _STEPS:
                    show(_STEPS[info.name])

        show("loading")
        with tvm.transform.PassContext(instruments=[Reporter()]):
            inputs = dict(arguments.input) or None
            model = build(arguments.model, inputs, target=arguments.target, backends=arguments.backend)
        show("saving")
        model.save(arguments.output)
    print(f"wrote {arguments.output}")


def _extract(arguments: argparse.Namespace) -> None:
    partition = relayx.transform.Partition(arguments.backend or "cpu")
    from relayx import compat

    mod = relayx.transform.Simplify()(relayx.load(arguments.model, dict(arguments.input) or None))
    mod = relayx.extract(partition(mod))
    folder = Path(arguments.output)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {arguments.output!r}: {error.strerror}; choose another") from None
    for region in relayx.regions(mod):
        # A region that was already in the module may have any name.
        path = folder / f"{urllib.parse.quote(region.name, safe='')}.json"
        _refuse_overwriting(str(path), [arguments.model])
        with files.replacing(path) as file:
            file.write(compat.to_json(relayx.isolate(mod, region.name)).encode())
        print(f"wrote {path} ({region.backend or 'no back end'}, {len(region.ops)} ops)")


def _run(arguments: argparse.Namespace) -> None:
    model = relayx.Model.load(arguments.file)
    sources = [_source(text) for text in (*arguments.arrays, *arguments.input)]
    if arguments.output:
        _refuse_overwriting(arguments.output, [arguments.file, *(path for _, path in sources)])
        if not arguments.output.endswith(".npz") and (len(model.outputs) > 1 or not arguments.output.endswith(".npy")):
            count = len(model.outputs)
            raise Error(
                f"the model has {count} output{'s' * (count > 1)}; end the name with {'.npy or ' * (count == 1)}.npz"
            )
    arrays, named = [], {}
    for name, path in sources:
        for key, array in _read(path, name).items():
            if key in named:
                raise Error(f"the input {key!r} was given twice; give it once")
            if key is None:
                arrays.append(array)
            else:
                named[key] = array
    result = model(*arrays, **named)
    results = dict(
        zip((port.name for port in model.outputs), result if isinstance(result, tuple) else (result,), strict=True)
    )
    if arguments.output:
        _write(arguments.output, results)
        return
    for name, array in results.items():
        print(f"{name}: {array.dtype} {array.shape}\n{np.array2string(array, threshold=24)}")


def _source(text: str) -> tuple[str | None, str]:
    name, separator, path = text.partition("=")
    return (name, path) if separator and not Path(text).exists() else (None, text)


def _read(path: str, name: str | None) -> dict[Any, np.ndarray]:
    try:
        data = np.load(path, allow_pickle=False)
        if isinstance(data, np.ndarray):
            return {name: data}
        with data:
            return {key: data[key] for key in data.files} if name is None else {name: data[name]}
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else summary(error)
        raise Error(f"cannot read {path!r} ({cause}); give a file that numpy.save or numpy.savez wrote") from None


def _write(path: str, results: dict[str, np.ndarray]) -> None:
    with files.replacing(path) as file:
        if path.endswith(".npy"):
            np.save(file, next(iter(results.values())))
            return
        # Not `savez`, whose own keywords could clash with an output's name.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)

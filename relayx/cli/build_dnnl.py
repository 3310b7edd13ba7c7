"""`relayx build-dnnl`: build the dnnl back end's library."""

import argparse
from typing import Any

from relayx.cli.shared import say


def add(commands: Any) -> None:
    parser = commands.add_parser("build-dnnl", help="build the library of the dnnl back end")
    parser.add_argument(
        "--onednn", metavar="PREFIX", help="where oneDNN 3 is installed (default: pip's or the system's)"
    )
    parser.set_defaults(command=_build)


def _build(arguments: argparse.Namespace) -> None:
    from relayx.backends.dnnl import library

    say("building the dnnl back end")
    print(library.build(arguments.onednn))

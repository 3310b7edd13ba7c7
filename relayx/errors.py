"""The one exception type of relayx, and the wording of others' failures."""

import importlib
import re

#: Starts the message of a check in generated code. TVM 0.19 puts the whole condition before it.
MESSAGE_MARK = "relayx: "


class Error(Exception):
    """Base of every error that relayx raises. The message names the cause and the remedy."""


def summary(error: BaseException) -> str:
    """The telling line of another library's exception: TVM puts a C++ stack trace before it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    line = lines[-1] if lines[0].startswith(("Traceback", "Stack trace")) else lines[0]
    return line.rpartition(MESSAGE_MARK)[2]


def tvm_problem() -> str | None:
    """Why TVM cannot be used, if it cannot."""
    remedy = "install relayx[relax] for today's TVM, or relayx[relay] for TVM 0.19 with Relay"
    try:
        tvm = importlib.import_module("tvm")
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "tvm"
        return f"TVM {'is not installed' if is_absent else f'does not import ({summary(error)})'}; {remedy}"
    if not hasattr(tvm, "IRModule"):
        return f"the package named tvm is not Apache TVM; {remedy}"
    if re.match(r"0\.2[0-6]\.", tvm.__version__):
        return f"TVM {tvm.__version__} has no Relay, and its Relax is older than relayx supports; {remedy}"
    return None

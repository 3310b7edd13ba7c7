"""The one exception type of relayx, and the wording of others' failures."""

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

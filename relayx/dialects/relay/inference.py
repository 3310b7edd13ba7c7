"""Type inference that reports through `Error` instead of printing."""

import threading
from typing import Any

import tvm
from tvm import relay
from tvm.ir import diagnostics

from relayx.errors import Error, summary

_RENDERER = "diagnostics.OverrideRenderer"
_lock = threading.RLock()


def typed(mod: Any) -> Any:
    messages: list[str] = []
    with _lock:
        theirs = tvm.get_global_func(_RENDERER, allow_missing=True)
        diagnostics.override_renderer(lambda context: messages.extend(item.message for item in context.diagnostics))
        try:
            return relay.transform.InferType()(mod)
        except tvm.TVMError as error:
            cause = " ".join(str(messages[0]).split()) if messages else summary(error)
            raise Error(f"the module does not type-check: {cause}") from None
        finally:
            if theirs is None:
                diagnostics.override_renderer(None)
            else:
                tvm.register_func(_RENDERER, theirs, override=True)
